//! Requests, their states and approvals, and the audit log that records every step.
//!
//! The log is the source of truth. A [`Request`] is what its entries add up to, and
//! [`Ledger::verify`] adds them up again. This crate may touch the ledger's database, the site's
//! key and, to keep the configuration, the vault. It never touches a table or a delivered file.
//! Start with `state.rs` for the life of a request and `quorum.rs` for approval.

mod author;
mod change;
mod checkpoint;
mod clients;
mod commit;
mod copy;
mod decision;
mod describe;
mod dossier;
mod dropped;
mod entry;
mod erase;
mod event;
mod event_kind;
mod files;
mod findings;
mod follow;
mod handover;
mod merkle;
mod originals;
mod policy;
mod postgres;
mod proof;
mod quorum;
mod reach;
mod read;
mod reads;
mod replay;
mod request;
mod request_id;
mod request_row;
mod rotate;
mod search;
mod state;
mod store;
mod verify;
mod waiver;
mod write;

pub use change::{Action, ChangeDossier, Effect, Elsewhere, ErasedKey, Point};
pub use checkpoint::Checkpoint;
pub use clients::Client;
pub use commit::{
    Commit, Hold, Made, Maintained, metadata_in_note, new_folder, write_id, write_id_of_file,
};
pub use decision::{
    Countersigned, Decision, SignIn, Statement, Verdict, message_salt, reason_digest,
};
pub use describe::describe;
pub use dossier::{
    ContractRef, DocumentKind, Dossier, ExportDossier, FurtherImport, ImportDossier, Inspected,
    Rejections, SecondScanner, Staging, Subject, Transferred, Upsert,
};
pub use dropped::Dropped;
pub use entry::{Entry, Recorded};
pub use erase::Erasure;
pub use event::{Event, Media, ReportRun};
pub use event_kind::EventKind;
pub use files::{FileSet, Submission, SubmittedFile, TypedFile, Vote};
pub use follow::Count;
pub use handover::{SignatureRecord, WithoutManifest};
pub use originals::{Holder, Original, Originals};
pub use policy::{Enrolled, Policy};
pub use postgres::ServerFacts;
pub use proof::ProvedEntry;
pub use quorum::{Approved, Panel};
pub use read::{Intent, RequestFilter};
pub use reads::{Read, Reader, TableRead, Via};
pub use replay::Replay;
pub use request::{
    ChangeRequest, ExportRequest, FurtherTable, ImportRequest, Request, RequestBody, UNSIGNED,
};
pub use request_id::{Kind, RequestId};
pub use search::Search;
pub use state::State;
pub use store::{Ledger, Session};
pub use verify::Verified;
pub use waiver::{WAIVER_SIGNERS, Waived, Waiver};
pub use write::Transaction;
