//! Queries that people write themselves.
//!
//! Each runs in a child process, at a low priority and with limited memory, and is killed when its
//! time is up. The engine does not count the memory that a function such as `repeat` takes, and
//! cannot interrupt every operator, so a query inside `serve` could take the gate down with it.
//!
//! The caller decides what the person may see, and says so in the [`Job`]. The child's engine is
//! given those rows and nothing else: see `governed.rs`.

mod answer;
mod governed;
mod json;
mod process;
mod pruning;
mod text;
pub mod worker;

use std::collections::BTreeSet;
use std::time::Duration;

use icelock_base::Result;
use icelock_ledger::{Staging, Upsert};
use icelock_site::{Mode, TableName};
use serde::{Deserialize, Serialize};

pub use self::answer::{Answer, Batches};
pub use self::text::{
    WrittenName, described_table, tables_in, without_values, without_values_or_names,
};

/// A query, with the rows that each of its names stands for.
#[derive(Serialize, Deserialize)]
pub struct Job {
    /// The query. [`tables_in`] must have accepted it.
    pub sql: String,
    pub sources: Vec<Source>,
    pub form: Form,
    pub timeout: Duration,
    pub memory: u64,
    pub max_rows: u64,
}

/// The form of a job's answer.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Form {
    Arrow,
    Json,
    /// Arrow with no rows. Nothing is read.
    Schema,
}

/// What one name in a query stands for.
#[derive(Serialize, Deserialize)]
pub struct Source {
    pub name: WrittenName,
    pub table: TableName,
    /// The snapshot that is read, or that `staged` is applied to.
    pub snapshot: Option<i64>,
    pub staged: Option<Staged>,
    /// The field ids of the columns that may be seen. Every other column reads as null.
    pub visible: Vec<i32>,
    /// Conditions that a row must meet. They may use any column.
    pub filters: Vec<String>,
}

/// A delivery's staged rows.
#[derive(Serialize, Deserialize)]
pub struct Staged {
    pub staging: Staging,
    /// How the rows are merged into the snapshot. If this is `None`, they are added to it.
    pub merging: Option<Merging>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Merging {
    pub mode: Mode,
    pub key: Vec<String>,
    pub upsert: Option<Upsert>,
    pub sender_rows: Option<crate::SenderRows>,
}

/// What came of a job.
pub struct Outcome {
    /// For each source, the field ids of the columns that the query read, even if it then failed.
    pub fields_read: Vec<BTreeSet<i32>>,
    /// An error may quote values that the person may see.
    pub answer: Result<Answer>,
}
