//! The limits on what one delivery may contain and on what one export may take.

use icelock_base::word_enum;
use serde::{Deserialize, Serialize};

word_enum! {
    /// A file format that a feed can allow. A file's format is decided by its content.
    FileFormat {
        Csv = "csv",
        Json = "json",
        Parquet = "parquet",
        Arrow = "arrow",
        Avro = "avro",
        Xml = "xml",
        Xlsx = "xlsx",
        Gzip = "gzip",
        Zstd = "zstd",
        Zip = "zip",
        Tar = "tar",
    }
}

/// The limits on one delivery. Sizes are in bytes. The defaults are well above what real feeds
/// bring.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Limits {
    pub file_size: u64,
    /// The number of files, counting those inside archives.
    pub files: u64,
    /// The ratio of all unpacked bytes to all delivered bytes.
    pub expansion_ratio: u64,
    /// The depth to which archives and compression may be nested.
    pub nesting: u64,
    pub record_size: u64,
    pub cell_size: u64,
    pub columns: u64,
    pub partitions: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            file_size: 1 << 40,
            files: 10_000,
            expansion_ratio: 200,
            nesting: 4,
            record_size: 64 << 20,
            cell_size: 48 << 20,
            columns: 10_000,
            partitions: 10_000,
        }
    }
}

impl Limits {
    /// Returns how many bytes `delivered` bytes may unpack to. Small files compress far better than
    /// large ones and cannot do harm, so the ratio applies only beyond a minimum size.
    pub fn max_unpacked_bytes(&self, delivered: u64) -> u64 {
        delivered
            .saturating_mul(self.expansion_ratio)
            .max(256 << 20)
    }
}

/// The limits on one request on the way out.
#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Exports {
    pub max_rows: u64,
    /// The number of finest groups into which the request and the table's earlier releases may
    /// split the rows.
    pub max_groups: u64,
    /// The number of steps of arithmetic that comparing the request with the earlier releases may
    /// take.
    pub max_steps: u64,
    /// The releases (like `E-12`) and agents' queries (like `entry 345`) that later ones are no
    /// longer protected against.
    pub forget: Vec<String>,
    /// The lowest `min_units` that a metric file may have.
    pub floor: u64,
    /// The paths of the metric files that may go below `floor`.
    pub below_floor: Vec<String>,
}

impl Default for Exports {
    fn default() -> Self {
        Self {
            max_rows: 100_000,
            max_groups: 2_000_000,
            max_steps: 20_000_000_000,
            forget: Vec::new(),
            floor: 10,
            below_floor: Vec::new(),
        }
    }
}
