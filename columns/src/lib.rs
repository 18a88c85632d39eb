//! The loops that touch every value of typed rows: encoding them as Parquet, and computing their
//! statistics, profiles and hashes.
//!
//! This crate works in memory alone. It is apart from its callers because a release build optimises
//! it for speed, and them for size.

mod cell_hash;
mod encode;
mod profile;
mod row_hash;
mod statistics;

pub use cell_hash::{key_hashes, mix};
pub use encode::{Chunk, EncodedRowGroup, EncodingJob, is_misstated_by_crate, parquet_schema};
pub use profile::{ColumnProfile, Profile, Profiler, Spread};
pub use row_hash::{RowHash, Tally, row_hashes};
pub use statistics::Statistics;

/// The number of cores that this process may use. It is looked up once, because that reads several
/// cgroup files.
pub static CORES: std::sync::LazyLock<usize> =
    std::sync::LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
