//! Answering compliance staff: searching and verifying the ledger, tracing rows, and writing evidence and reports.
//!
//! This crate may read the ledger, the tables and the vault, and may sign papers with the site's key. It changes no
//! table. It adds only views, rescans and requests for a paper's release to the ledger. It hides what is above a viewer's
//! clearance, and leaves it to the `api` crate to demand the role of auditor. Start with [`verify`].

mod entry_labels;
pub mod lineage;
pub mod papers;
pub mod rescan;
pub mod search;
pub mod verify;
