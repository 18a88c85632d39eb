use icelock_trust::word_enum;
use serde::{Deserialize, Serialize};

word_enum! {
    /// What a feed can allow. A file's format is decided by its content.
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

/// The most that one delivery may have. The defaults lie well above what real feeds bring.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Limits {
    pub file_size: u64,
    /// Counting those inside archives.
    pub files: u64,
    /// Of all that is unpacked to all that was delivered.
    pub expansion_ratio: u64,
    /// Of archives and compression.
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
    /// Small files compress far better than large ones, and cannot do harm, so the ratio counts only beyond a size.
    pub fn most_unpacked(&self, delivered: u64) -> u64 {
        delivered.saturating_mul(self.expansion_ratio).max(256 << 20)
    }
}

/// The most that one request on the way out may take.
#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Exports {
    pub max_rows: u64,
    /// The finest groups into which it and the table's earlier releases split the rows.
    pub max_groups: u64,
    /// Of the arithmetic that holds it against them.
    pub max_steps: u64,
    /// Releases like `E-12`, and agents' queries like `entry 345`, that later ones are no longer protected against.
    pub forget: Vec<String>,
    /// The lowest `min_units` that a metric file may have.
    pub floor: u64,
    /// The metric files that may go below it, by their paths.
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
