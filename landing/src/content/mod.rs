//! The checks on what files contain. The site and a sender's `icelock check` run this same code.
//!
//! [`DeliveryChecker`] takes a delivery through them. It has a [`ContentChecker`] for each table.

use arrow::array::RecordBatch;
use icelock_base::{Digest, Finding, RejectedRow, Report, Result};
use icelock_contracts::Contract;
use icelock_lakehouse::{Correction, Sql, Table, Written};
use icelock_ledger::{Staging, Transferred, Upsert};
use icelock_site::{FeedTable, TableName};
use icelock_validators::{InputFile, Inspector, Landmarks};

use crate::Profile;
use crate::blocked::Blocklist;

mod assign;
mod delivered;
mod delivery;
mod fingerprints;
mod keys;
mod links;
mod queries;
mod read;
mod references;
mod rejections;
mod rows;
mod update;
mod whole_table;

pub use self::assign::is_table_file;
pub use self::delivered::Delivered;
pub use self::delivery::DeliveryChecker;
pub(crate) use self::keys::unique_keys;
pub use self::links::{Linked, LinkedTable, LinkedTables, Links};
pub use self::queries::{other_tables, require_sound_queries};
pub use self::rows::{RowFilter, RowWriter, parse_delete_when};

/// A function that starts a query session. It is called only when a query must run, so a contract
/// that needs none does not pay for a session.
pub type NewSql<'a> = &'a dyn Fn(QueryPurpose) -> Result<Sql>;

/// A function that is given each batch of rows, with its contract.
pub type Observe<'a> = &'a mut dyn FnMut(&Contract, &RecordBatch) -> Result<()>;

/// What a query session is for, which decides its engine.
#[derive(Clone, Copy)]
pub enum QueryPurpose {
    /// Our own queries on keys, which always run in the built-in engine.
    Keys,
    /// A contract's SQL rules, which run in the engine that the site has chosen.
    Rules,
}

/// Everything that is needed to check what a delivery brings to one table.
pub struct ContentChecker<'a> {
    pub contract: &'a Contract,
    pub settings: &'a FeedTable,
    pub table: &'a Table,
    pub links: &'a Links,
    pub blocklist: &'a Blocklist,
    /// The delivery's id, which is written into each of its rows.
    pub delivery: &'a str,
    /// The folder under the table's `data/` in which the data files are written.
    pub folder: &'a str,
    pub inspector: Inspector<'a>,
    pub sql: NewSql<'a>,
}

/// The result of checking a delivery's content, apart from the findings.
#[derive(Default)]
pub struct Outcome {
    /// One for each table, or none if the checks ended before any file was read.
    pub tables: Vec<TableOutcome>,
    pub sandboxed: bool,
    /// The name of the second scanner and the digest of its rules, if ClamAV was used.
    pub clamav: Option<(String, Digest)>,
}

/// What the checks have found out about the rows for one table.
#[derive(Default)]
pub struct TableOutcome {
    /// This is `None` if any check of the delivery failed.
    pub passed: Option<Passed>,
    /// The number of rows, if they could all be read. It does not count those that were set aside.
    pub rows: Option<u64>,
    /// The files that were read, if the delivery fills several tables.
    pub members: Option<Vec<InputFile>>,
    pub landmarks: Landmarks,
    pub profile: Profile,
    pub rejected: Vec<RejectedRow>,
    /// For each earlier shape in which files came, the columns that they lack.
    pub earlier_shapes: Vec<Vec<String>>,
    pub upsert: Option<Upsert>,
    /// The site that sent a transfer, and what came with it.
    pub transfer: Option<(String, Transferred)>,
}

/// What a delivery that passed every check on its content has become.
pub enum Passed {
    /// Data files that no snapshot lists yet, and what they would do to main if the delivery is a
    /// correction.
    Rows(Written, Option<Box<Correction>>),
    /// A whole table from another site.
    Table(Box<Staging>),
}

/// Adds the report on one of a delivery's several tables to that on the delivery.
pub fn add_table_report(report: &mut Report, table: &TableName, mut own: Report) {
    for record in &mut own.checks {
        record.detail = format!("{table}: {}", record.detail);
    }
    for finding in &mut own.findings {
        finding.table = Some(table.to_string());
    }
    report.extend(own);
}

/// Gives a finding the file and line of a record, or its number if those are unknown.
fn locate(landmarks: &Landmarks, finding: Finding, record: u64) -> Finding {
    match landmarks.locate(record) {
        Some((file, line)) => finding.in_file(file).on_line(line),
        None => Finding {
            problem: format!("{} (record {record})", finding.problem),
            ..finding
        },
    }
}
