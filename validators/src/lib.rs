//! Untrusted bytes to typed Arrow batches and findings.
//!
//! [`Inspector`] runs in the caller's process and parses no delivered byte. Everything that does runs under
//! [`worker`], in a confined child process.

mod block;
mod builder;
mod csv;
mod format;
mod inspector;
mod parallel;
mod parquet;
mod protocol;
mod rules;
mod sandbox;
mod scan;
mod tally;
pub mod worker;

pub use inspector::{Inspection, Inspector};
pub use protocol::{InputFile, Landmarks};
pub use rules::RuleSet;
