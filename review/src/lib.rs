//! The one API behind every interface: who may see and do what, decisions, and the audit.

mod agents;
mod audit;
mod decide;
mod exports;
mod gate;
mod identity;
mod lineage;
mod papers;
mod permissions;
mod pool;
mod signing;
mod status;
mod tables;
mod view;
mod waive;

pub use agents::{CallRecord, ExportBody, Offer};
pub use audit::{Audit, AuditEntry, AuditQuery, Rescan, Rescanned, describe, entries_as_csv, entries_as_lines};
pub use decide::Ruling;
pub use gate::Gate;
pub use identity::Caller;
pub use lineage::{Lineage, Release, Stage, Trace, TracedDelivery, TracedRow};
pub use papers::{Bundle, EvidenceSummary, Reconciled, Sending, Span, reconcile, verify_evidence};
pub use permissions::Viewer;
pub use pool::Gates;
pub use signing::{Presigned, Signing};
pub use status::{DeliveryBrief, FeedStatus, Refusal};
pub use tables::{SnapshotView, TableView};
pub use view::{
    ApprovalsView, Bar, Batch, Choice, ColumnView, DecisionView, Details, EarlierRelease, ExportView, FindingView,
    NamedSheet, Page, ProfileView, Queue, RequestQuery, RequestView, Step, Usual, Waiting,
};
pub use waive::Plea;
