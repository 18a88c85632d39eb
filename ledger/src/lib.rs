//! Requests, their states, and the audit log that records every step.
//!
//! The log is the truth: a request is what its entries add up to, and [`Ledger::verify`] adds them up again.

mod change;
mod checkpoint;
mod commit;
mod copy;
mod decision;
mod dossier;
mod entry;
mod erase;
mod event;
mod follow;
mod merkle;
mod originals;
mod policy;
mod proof;
mod quorum;
mod reach;
mod read;
mod replay;
mod request;
mod rotate;
mod server;
mod standing;
mod store;
mod verify;
mod waiver;
mod write;

pub use change::{Action, ChangeDossier, Effect, Elsewhere, Point};
pub use checkpoint::Checkpoint;
pub use commit::{Commit, Hold, Made, Maintained, metadata_in_note, new_folder, write_id, write_of};
pub use decision::{Countersigned, Decision, SignIn, Statement, Verdict, reason_digest};
pub use dossier::{
    ContractRef, DocumentKind, Dossier, ExportDossier, ImportDossier, Inspected, SecondScanner, Staging, Subject,
};
pub use entry::{Entry, Recorded};
pub use erase::Erasure;
pub use event::{Event, Media};
pub use follow::Count;
pub use originals::{Holder, Original, Originals};
pub use policy::{Enrolled, Policy};
pub use proof::Proved;
pub use quorum::{Approved, Panel};
pub use read::{Intent, RequestFilter, Search};
pub use replay::Replay;
pub use request::{Kind, Request, RequestId, State};
pub use server::ServerFacts;
pub use store::{Ledger, Session};
pub use verify::Verified;
pub use waiver::{WAIVER_SIGNERS, Waived, Waiver};
pub use write::Transaction;
