//! Decides who may see and do what, records people's decisions, and builds the views of requests
//! that they are shown.
//!
//! A [`Gate`] is an open site. This crate may touch the ledger and the vault, read tables, and
//! place holds on them. When a request is approved, [`recovery`] hands it to the crate of its kind,
//! which carries it out. Whatever can quote data reaches a viewer only through [`sight`]. Start
//! with `gate.rs` and `writer.rs`, and then read `decide.rs`.

pub mod agents;
pub mod changes;
pub mod comments;
pub mod decide;
pub mod exports;
mod gate;
#[cfg(doctest)]
mod guarantees;
pub mod holds;
mod identity;
pub mod intake;
mod permissions;
mod pool;
pub mod reading;
pub mod recovery;
mod reload;
pub mod reports;
pub mod sight;
mod signing;
pub mod status;
pub mod submissions;
pub mod tables;
pub mod view;
pub mod waive;
mod writer;

pub use gate::{Gate, UNFINISHED_RESTORE};
pub use identity::Caller;
pub use permissions::Viewer;
pub use pool::GatePool;
pub use reload::Unapplied;
pub use signing::{Presigned, Signing};
pub use writer::{Recorder, Writer};
