//! The whole ledger, from one database into another of either kind.

use icelock_base::{Result, text};
use icelock_store::{Address, Database};

use crate::store::{Argument, MIGRATIONS, PART, create_database};
use crate::{Ledger, Session};

/// Each table's columns, and how many of the first make its key. A `#` marks a number.
const TABLES: [(&str, &str, usize); 8] = [
    ("entries", "#position #time_ms body", 1),
    ("entry_terms", "term #position", 2),
    ("head", "note frontier", 1),
    ("checkpoints", "#size note", 1),
    ("annexes", "digest request salt body", 1),
    ("requests", "#opened id kind #number state channel #sequence manifest made_by body seal blocked_on", 1),
    ("intents", "kind request body", 2),
    ("cursors", "name #position", 1),
];
const PAGE: usize = 200;

type Cell = Option<String>;
type Widest = (Cell, Cell, Cell, Cell, Cell, Cell, Cell, Cell, Cell, Cell, Cell, Cell);

impl Ledger {
    /// As it is at one moment, and in one transaction. A database that has a ledger already is left as it is.
    pub fn copy_to(&self, address: Address) -> Result<()> {
        let mut session = self.read()?;
        create_database(address)?.in_write_transaction(PART, |copy| match copy.migrate(PART, MIGRATIONS)? {
            0 => TABLES.into_iter().try_for_each(|table| session.copy_table(table, copy)),
            _ => Ok(()),
        })
    }

    pub fn exists_in(address: Address) -> Result<bool> {
        Ok(create_database(address)?.version(PART, MIGRATIONS)? > 0)
    }
}

impl Session<'_> {
    fn copy_table(&mut self, (table, columns, key): (&str, &str, usize), copy: &mut Database) -> Result<()> {
        let columns = Vec::from_iter(columns.split(' '));
        let names = Vec::from_iter(columns.iter().map(|column| column.trim_start_matches('#')));
        let places = |columns: &[&str], first: usize| {
            let place = |(column, n): (&&str, usize)| {
                if column.starts_with('#') { format!("CAST(${n} AS BIGINT)") } else { format!("${n}") }
            };
            format!("({})", text::list(columns.iter().zip(first..).map(place)))
        };
        let texts = text::list((0..12).map(|at| format!("CAST({} AS TEXT)", names.get(at).unwrap_or(&"NULL"))));
        let (order, mut last) = (text::list(names[..key].iter().map(|name| format!("t.{name}"))), Vec::new());
        loop {
            let after = if last.is_empty() {
                String::new()
            } else {
                format!("WHERE ({order}) > {}", places(&columns[..key], 1))
            };
            let page = self.rows::<Widest>(
                &format!("SELECT {texts} FROM {table} t {after} ORDER BY {order} LIMIT {PAGE}"),
                last,
            )?;
            let rows = text::list((0..page.len()).map(|row| places(&columns, 1 + row * names.len())));
            let cells = Vec::from_iter(
                page.into_iter()
                    .flat_map(|row| <[Cell; 12]>::from(row).into_iter().take(names.len()).map(Argument::Text)),
            );
            let Some(last_row) = cells.rchunks(names.len()).next() else { return Ok(()) };
            copy.execute(&format!("INSERT INTO {table} ({}) VALUES {rows}", names.join(", ")), &cells)?;
            last = last_row[..key].to_vec();
        }
    }
}
