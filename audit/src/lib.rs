//! Answering compliance staff: searching and verifying the ledger, tracing rows, and writing
//! evidence and reports.
//!
//! This crate may read the ledger, the tables and the vault, and may sign documents with the site's
//! key. It changes no table. It adds only views, rescans and requests for a document's release to
//! the ledger. It hides what is above a viewer's clearance, and leaves it to the `api` crate to
//! demand the role of auditor. Start with [`verify`].

pub mod documents;
mod entry_labels;
pub mod lineage;
mod period;
pub mod rescan;
pub mod search;
mod search_names;
pub mod verify;

pub use search_names::SearchNames;
