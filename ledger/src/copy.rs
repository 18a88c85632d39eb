//! Copying the whole ledger from one database into another. Each may be SQLite or PostgreSQL.

use icelock_base::{Result, text};
use icelock_store::{Address, Database};

use crate::store::{Argument, MIGRATIONS, SCHEMA_NAME, create_database};
use crate::{Ledger, Session};

struct TableLayout {
    name: &'static str,
    /// The names of the columns, separated by spaces. A `#` marks a column of numbers.
    columns: &'static str,
    /// The number of leading columns that make up the table's key.
    key_length: usize,
}

const TABLES: [TableLayout; 8] = [
    TableLayout {
        name: "entries",
        columns: "#position #time_ms body",
        key_length: 1,
    },
    TableLayout {
        name: "entry_terms",
        columns: "term #position",
        key_length: 2,
    },
    TableLayout {
        name: "head",
        columns: "note frontier",
        key_length: 1,
    },
    TableLayout {
        name: "checkpoints",
        columns: "#size note",
        key_length: 1,
    },
    TableLayout {
        name: "annexes",
        columns: "digest request salt body",
        key_length: 1,
    },
    TableLayout {
        name: "requests",
        columns: "#opened id kind #number state channel #sequence manifest made_by body seal \
             blocked_on",
        key_length: 1,
    },
    TableLayout {
        name: "intents",
        columns: "kind request body",
        key_length: 2,
    },
    TableLayout {
        name: "cursors",
        columns: "name #position",
        key_length: 1,
    },
];

const ROWS_PER_PAGE: usize = 200;
const MAX_COLUMNS: usize = 12;

type Cell = Option<String>;

/// A row of any table, read as text and padded with nulls to [`MAX_COLUMNS`], so that one type
/// serves every table.
type PaddedRow = (
    Cell,
    Cell,
    Cell,
    Cell,
    Cell,
    Cell,
    Cell,
    Cell,
    Cell,
    Cell,
    Cell,
    Cell,
);

impl Ledger {
    /// Copies the ledger as it is at one moment, in one transaction. A database that has a ledger
    /// already is left as it is.
    pub fn copy_to(&self, address: Address) -> Result<()> {
        let mut session = self.read()?;
        create_database(address)?.in_write_transaction(SCHEMA_NAME, |target| {
            let previous_version = target.migrate(SCHEMA_NAME, MIGRATIONS)?;
            if previous_version == 0 {
                for table in &TABLES {
                    session.copy_table(table, target)?;
                }
            }
            Ok(())
        })
    }

    /// Returns whether the database at this address has a ledger.
    pub fn exists_in(address: Address) -> Result<bool> {
        Ok(create_database(address)?.version(SCHEMA_NAME, MIGRATIONS)? > 0)
    }
}

impl Session<'_> {
    /// Copies one table, a page at a time in the order of its key.
    fn copy_table(&mut self, layout: &TableLayout, target: &mut Database) -> Result<()> {
        let table = layout.name;
        let key_length = layout.key_length;
        let columns = Vec::from_iter(layout.columns.split(' '));
        let names = Vec::from_iter(columns.iter().map(|column| column.trim_start_matches('#')));

        let padded_names =
            (0..MAX_COLUMNS).map(|index| names.get(index).copied().unwrap_or("NULL"));
        let selected = text::list(padded_names.map(|name| format!("CAST({name} AS TEXT)")));
        let key = text::list(names[..key_length].iter().map(|name| format!("t.{name}")));

        let mut last_key: Vec<Argument> = Vec::new();
        loop {
            let after_last_key = if last_key.is_empty() {
                String::new()
            } else {
                format!(
                    "WHERE ({key}) > {}",
                    parameter_tuple(&columns[..key_length], 1)
                )
            };
            let sql = format!(
                "SELECT {selected} FROM {table} t {after_last_key} ORDER BY {key} LIMIT \
                 {ROWS_PER_PAGE}"
            );
            let page = self.rows::<PaddedRow>(&sql, last_key)?;
            if page.is_empty() {
                return Ok(());
            }

            let mut tuples = Vec::new();
            let mut cells: Vec<Argument> = Vec::new();
            for row in page {
                tuples.push(parameter_tuple(&columns, cells.len() + 1));
                cells.extend(
                    <[Cell; MAX_COLUMNS]>::from(row)
                        .into_iter()
                        .take(names.len())
                        .map(Argument::Text),
                );
            }
            let sql = format!(
                "INSERT INTO {table} ({}) VALUES {}",
                names.join(", "),
                text::list(tuples)
            );
            target.execute(&sql, &cells)?;

            let last_row = &cells[cells.len() - names.len()..];
            last_key = last_row[..key_length].to_vec();
        }
    }
}

/// Returns SQL such as `($1, CAST($2 AS BIGINT))`, with one parameter for each column, numbered
/// from `first`.
fn parameter_tuple(columns: &[&str], first: usize) -> String {
    let mut parameters = Vec::new();
    for (offset, column) in columns.iter().enumerate() {
        let number = first + offset;
        if column.starts_with('#') {
            parameters.push(format!("CAST(${number} AS BIGINT)"));
        } else {
            parameters.push(format!("${number}"));
        }
    }
    format!("({})", text::list(parameters))
}
