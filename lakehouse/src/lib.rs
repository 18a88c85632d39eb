//! Iceberg tables: writing a delivery's rows, committing them to a branch and to main, and querying
//! them.
//!
//! This crate may touch the catalog, the warehouse, Trino and the scratch folder. It records each
//! commit on the ledger. It never parses a delivered file, and never decides who may do what: see
//! `authority.rs` for the proofs that it demands instead. The iceberg crate can only append to
//! main, so commits are assembled here from that crate's parts. Start with `branch.rs` for staging
//! and publishing, and `transaction.rs` for how a commit is recorded.

mod authority;
mod branch;
mod bucket_io;
mod catalog;
mod catalog_copy;
mod commit;
mod compact;
mod correct;
mod deletes;
mod deletions;
mod design;
mod evolve;
mod garbage;
mod history;
mod holds;
mod key;
mod key_index;
mod manifests;
mod memo;
mod off_limits;
mod origin;
mod overlap;
mod partition;
mod presence;
mod properties;
mod published;
mod read;
mod rebuild;
mod relocate;
mod repair;
mod row_ids;
mod shipment;
mod sink;
mod snapshot;
mod sorter;
mod sql;
mod stored_file;
mod summary;
mod table;
mod table_change;
mod table_record;
mod timestamps;
mod together;
mod transaction;
mod transition;
mod types;
mod update;
mod versions;
mod watermark;
mod writer;

pub use authority::{Checked, DELIVERY_CHECKS, Maintenance};
pub use branch::{remove_written, staging_branch_name};
pub use catalog_copy::table_folder;
pub use commit::{Lakehouse, needs_repair};
pub use compact::Compaction;
pub use correct::{Correction, Difference, Merge};
pub use design::{Design, Labels};
pub use evolve::Evolution;
pub use garbage::{FilesInUse, Listing};
pub use history::History;
pub use holds::{RELEASE_PREFIX, require_hold_name};
pub use key::{KeyPart, RowKey, key_texts};
pub use off_limits::OffLimits;
pub use origin::{OriginCounter, RowRemover, origins_in};
pub use published::{PublishedFile, PublishedTable};
pub use rebuild::{Rebuilder, Rebuilt};
pub use shipment::{Shipment, Transfer};
pub use snapshot::{Edit, SnapshotInfo};
pub use sql::{
    Condition, Expression, FIRST_DAY_OF, PART_COLUMN, QueryFailure, Rows, Sql, quoted, reading,
    string_literal, tables_named_in,
};
pub use stored_file::StoredFile;
pub use table::Table;
pub use table_change::TableChange;
pub use table_record::{TableRecord, TableRecords, Versions};
pub use together::Transactions;
pub use transaction::TableTransaction;
pub use update::{SenderRows, Update};
pub use versions::MissingFiles;
pub use writer::{DataWriter, Written};
