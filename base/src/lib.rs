//! What every other crate shares: errors, findings, digests, the clock, progress, and helpers for
//! text.
//!
//! This crate may read the clock, the system's source of randomness, and a file that it is asked to
//! hash. It touches nothing else. Start with [`Error`] and [`Finding`], and the difference between
//! them.

pub mod child;
pub mod clock;
mod digest;
mod error;
mod finding;
pub mod formula;
mod lazy_map;
mod monitor;
mod rejected_row;
pub mod text;

pub use digest::{Digest, FileDigest, Hasher, Salt, random_bytes, random_hex};
pub use error::{Context, Error, ErrorKind, Result, refuse_newer};
pub use finding::{Check, CheckRecord, Finding, Outcome, Quote, Report, Severity};
pub use lazy_map::LazyMap;
pub use monitor::{Monitor, Progress, Task};
pub use rejected_row::{MAX_REJECTED_ROWS, Reason, RejectedRow};
#[doc(hidden)]
pub use schemars;
