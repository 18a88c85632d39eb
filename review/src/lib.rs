//! The one API behind every interface: who may see and do what, decisions, and the audit.

mod audit;
mod decide;
mod gate;
mod permissions;
mod status;
mod tables;
mod view;
mod waive;

pub use audit::{Audit, AuditEntry};
pub use decide::Ruling;
pub use gate::Gate;
pub use permissions::Viewer;
pub use status::{DeliveryBrief, FeedStatus};
pub use tables::{SnapshotView, TableView};
pub use view::{ApprovalsView, DecisionView, Details, ExportView, FindingView, RequestView};
pub use waive::Plea;
