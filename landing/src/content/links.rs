//! The other tables that a contract's checks read.

use std::collections::BTreeMap;

use icelock_base::{Error, Result};
use icelock_lakehouse::{Correction, Rows, Table, Written};
use icelock_site::TableName;

/// The tables that one object of a contract refers to.
#[derive(Default)]
pub struct Links {
    /// For each relationship, the table and the columns that it refers to.
    pub targets: Vec<(TableName, Vec<String>)>,
    /// The tables that the SQL rules read, each under the name that they use for it.
    pub queried: BTreeMap<String, TableName>,
}

/// The rows of each table that a delivery's checks may read.
#[derive(Default, Clone)]
pub struct LinkedTables(pub BTreeMap<TableName, LinkedTable>);

#[derive(Clone)]
pub struct LinkedTable {
    pub rows: Rows,
    /// The columns that the feed's label covers. A SQL rule sees no others, since its result is
    /// shown under that label.
    pub readable_columns: Vec<String>,
    /// Whether the rows are those that the table would have with the delivery.
    pub has_delivery: bool,
}

/// The other tables of one object, with their rows. The sender's side has none.
#[derive(Clone, Copy)]
pub struct Linked<'a> {
    pub links: &'a Links,
    pub tables: &'a LinkedTables,
}

impl Links {
    pub fn tables(&self) -> impl Iterator<Item = &TableName> {
        self.targets
            .iter()
            .map(|(table, _)| table)
            .chain(self.queried.values())
    }
}

impl LinkedTables {
    /// Gives one of the delivery's own tables the rows that it would have afterwards, so that
    /// relationships hold across the delivery.
    pub fn apply(
        &mut self,
        table: &Table,
        written: &Written,
        correction: Option<&Correction>,
    ) -> Result<()> {
        let Some(linked) = self.0.get_mut(&table.name) else {
            return Ok(());
        };
        linked.rows = match correction {
            Some(correction) => correction.fresh.clone().with(&correction.kept),
            None => table
                .written_rows(written)?
                .with(&table.rows(table.main())?),
        };
        linked.has_delivery = true;
        Ok(())
    }

    pub fn get(&self, table: &TableName) -> Result<&LinkedTable> {
        self.0
            .get(table)
            .ok_or_else(|| Error::fault(format!("the rows of {table} are not at hand")))
    }
}
