//! The one API behind every interface: who may see and do what, decisions, and the audit.

mod agents;
mod audit;
mod changes;
mod configuration;
mod decide;
mod declare;
mod doctor;
mod exports;
mod forward;
mod gate;
mod health;
mod identity;
mod lineage;
mod papers;
mod permissions;
mod policy;
mod pool;
mod reload;
mod sight;
mod signing;
mod status;
mod tables;
mod upkeep;
mod view;
mod waive;

pub use agents::{CallRecord, ExportBody, Offer};
pub use audit::{Audit, AuditEntry, AuditQuery, Rescan, Rescanned, describe, entries_as_csv, entries_as_lines};
pub use changes::ChangeBody;
pub use decide::Ruling;
pub use declare::{Declaration, Declared};
pub use doctor::{Diagnosis, Opening, Probe};
pub use forward::Follower;
pub use gate::Gate;
pub use health::Meter;
pub use identity::Caller;
pub use lineage::{Lineage, Release, Stage, Trace, TracedDelivery, TracedRow};
pub use papers::{Bundle, EvidenceSummary, Reconciled, Sending, Span, reconcile, verify_evidence};
pub use permissions::Viewer;
pub use pool::Gates;
pub use reload::Unapplied;
pub use signing::{Presigned, Signing};
pub use status::{DeliveryBrief, FeedStatus, Refusal};
pub use tables::{SnapshotView, TableView};
pub use upkeep::{
    BackedUp, HoldBody, HoldView, Moved, Reconciliation, RestoreOptions, Restored, Rotated, VerifiedBackup,
};
pub use view::{
    ApprovalsView, Bar, Batch, ChangeView, Choice, ColumnView, DecisionView, Details, EarlierRelease, ExportView,
    FindingView, NamedSheet, Page, ProfileView, Queue, RequestQuery, RequestView, Step, Usual, Waiting,
};
pub use waive::Plea;
