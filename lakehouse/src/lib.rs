//! Iceberg tables: writing a delivery's rows, committing them to a branch and to main, and querying them.
//!
//! The iceberg crate appends to main only, so commits are assembled here from its parts.

mod bounds;
mod branch;
mod catalog;
mod commit;
mod design;
mod partition;
mod snapshot;
mod sorter;
mod sql;
mod table;
mod types;
mod writer;

pub use branch::{OnMain, Publication};
pub use commit::Lakehouse;
pub use design::Design;
pub use snapshot::SnapshotInfo;
pub use sql::{Expression, QueryFailure, Rows, Sql, quoted, string_literal};
pub use table::Table;
pub use writer::{DataWriter, Written};
