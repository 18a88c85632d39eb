//! Iceberg tables: writing a delivery's rows, committing them to a branch and to main, and querying them.
//!
//! The iceberg crate appends to main only, so commits are assembled here from its parts.

mod bounds;
mod branch;
mod bucket_io;
mod catalog;
mod commit;
mod compact;
mod copy;
mod correct;
mod dates;
mod design;
mod encode;
mod evolve;
mod garbage;
mod hash;
mod history;
mod holds;
mod manifests;
mod origin;
mod partition;
mod presence;
mod properties;
mod put_back;
mod read;
mod rebuild;
mod relocate;
mod row_ids;
mod shipment;
mod sink;
mod snapshot;
mod sorter;
mod sql;
mod table;
mod transition;
mod turn;
mod types;
mod versions;
mod writer;

pub use branch::{branch_of, remove_written};
pub use commit::{Lakehouse, needs_repair};
pub use compact::Compaction;
pub use copy::folder_in;
pub use correct::{Correction, Difference};
pub use design::{Design, Labels};
pub use evolve::Evolution;
pub use garbage::{Listing, Spared};
pub use history::History;
pub use holds::{RELEASE_PREFIX, require_hold_name};
pub use manifests::Stored;
pub use origin::{Census, Sieve, origins_in};
pub use rebuild::{Rebuilder, Rebuilt};

pub use shipment::Shipment;
pub use snapshot::{Edit, SnapshotInfo};
pub use sql::{Expression, FIRST_DAY_OF, PART_COLUMN, QueryFailure, Rows, Sql, quoted, string_literal};
pub use table::Table;
pub use turn::{Step, Turn};
pub use versions::Lacking;
pub use writer::{DataWriter, Written};

/// Asking reads several files of the control group.
static CORES: std::sync::LazyLock<usize> =
    std::sync::LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
