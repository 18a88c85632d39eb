//! What a sender or a recipient can do with no site: check files, pack them, and verify a delivery or a release.

mod check;
mod infer;
mod inputs;
mod pack;
mod sent_log;
mod verify;

pub use check::{Checker, Precheck, ShowRow, lint};
pub use infer::infer;
pub use pack::{Packed, Parcel};
pub use sent_log::{Sent, SentLog};
pub(crate) use verify::mismatches;
pub use verify::{Verification, verify};
