//! What a sender or a recipient can do without a site: check files, pack them, and verify a
//! delivery or a release.

mod check;
mod discs;
mod infer;
mod inputs;
mod pack;
mod sent_log;
mod verify;

pub use check::{Checker, Precheck, ShowRow, lint};
pub use infer::{Grouping, infer};
pub use pack::{OutgoingDelivery, Packed};
pub use sent_log::{Sent, SentLog};
pub(crate) use verify::find_mismatches;
pub use verify::{Verification, verify};
