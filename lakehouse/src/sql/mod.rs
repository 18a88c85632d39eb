//! Read-only SQL over a table's rows, in DataFusion or in Trino.

mod depth;
mod grain;
mod local;
mod names;
mod overflow;
mod parted;
mod rows;
mod trino;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::sql::TableReference;
use icelock_site::TableName;
use icelock_trust::{Error, Monitor, Result};
use tokio::runtime::Handle;

use self::depth::Bounds;
pub use self::grain::FIRST_DAY_OF;
use self::local::Local;
pub use self::names::{Expression, quoted, string_literal};
pub use self::parted::PART_COLUMN;
use self::parted::Parted;
pub use self::rows::Rows;
use self::trino::Trino;
use crate::{Lakehouse, Table};

/// A session that knows only the rows that were registered with it: no file, catalog or URL.
pub struct Sql(Engine);

enum Engine {
    Local(Local),
    Trino(Box<Trino>),
}

pub enum QueryFailure {
    /// The query is wrong, or cannot be computed on these rows. The text may quote a value.
    Query(String),
    Ours(Error),
}

impl From<Error> for QueryFailure {
    fn from(error: Error) -> Self {
        Self::Ours(error)
    }
}

impl Lakehouse {
    /// In the engine that the site has chosen for metrics and rules.
    pub fn sql(&self, timeout: Duration, monitor: &Monitor) -> Result<Sql> {
        match &self.layout.storage().trino {
            Some(settings) => Ok(Sql(Engine::Trino(Trino::new(self, settings, timeout, monitor).into()))),
            None => Sql::new(&self.runtime, &self.layout.scratch(), timeout, monitor),
        }
    }
}

impl Sql {
    /// In this process.
    pub fn new(runtime: &Handle, scratch: &Path, timeout: Duration, monitor: &Monitor) -> Result<Self> {
        Ok(Self(Engine::Local(Local::new(runtime, scratch, timeout, monitor)?)))
    }

    /// For queries whose time depends on how much the site holds, and not on what someone sent.
    pub fn with_timeout_as_fault(mut self) -> Self {
        if let Engine::Local(local) = &mut self.0 {
            local.is_timeout_a_fault = true;
        }
        self
    }

    pub fn is_trino(&self) -> bool {
        matches!(self.0, Engine::Trino(_))
    }

    pub fn dialect(&self) -> &'static str {
        if self.is_trino() { "Trino" } else { "DataFusion" }
    }

    pub fn register(&mut self, name: &str, rows: &Rows) -> Result<()> {
        match &mut self.0 {
            Engine::Local(local) => local.register(name, rows),
            Engine::Trino(trino) => trino.register(name, rows),
        }
    }

    /// Registers each row of these snapshots once, with the number of its part in [`PART_COLUMN`], and returns for each
    /// part which snapshots have it. `None` in Trino, and where rows have no identity. `cache` is a file.
    pub fn register_snapshots(
        &mut self,
        name: &str,
        table: &Table,
        snapshots: &[i64],
        cache: &Path,
    ) -> Result<Option<Vec<Vec<bool>>>> {
        let Engine::Local(local) = &mut self.0 else { return Ok(None) };
        let Some(presence) = table.presence(snapshots, cache)? else { return Ok(None) };
        let (parted, parts) = Parted::new(table, presence)?;
        local.add(TableReference::bare(name), Arc::new(parted))?;
        Ok(Some(parts))
    }

    /// Returns the table's name as SQL spells it.
    pub fn register_table(&mut self, name: &TableName, rows: &Rows) -> Result<String> {
        match &mut self.0 {
            Engine::Local(local) => local.register_table(name, rows),
            Engine::Trino(trino) => trino.register(&name.to_string(), rows),
        }?;
        Ok(format!("{}.{}", quoted(name.namespace()), quoted(name.name())))
    }

    /// The columns that a query from the configuration would give, without running it.
    pub fn describe(&self, query: &str) -> Result<SchemaRef, QueryFailure> {
        Bounds::WRITTEN.check_query(query)?;
        match &self.0 {
            Engine::Local(local) => local.describe(query),
            Engine::Trino(trino) => trino.describe(query),
        }
    }

    /// Whether it asks for the time, or for chance. What is wrong with a query is left to [`Sql::describe`].
    pub fn varies(&self, query: &str) -> bool {
        if let Err(QueryFailure::Query(_)) = Bounds::WRITTEN.check_query(query) {
            return false;
        }
        match &self.0 {
            Engine::Local(local) => local.varies(query),
            Engine::Trino(_) => trino::varies(query),
        }
    }

    pub fn run(
        &self,
        query: &str,
        mut take: impl FnMut(&RecordBatch) -> Result<(), QueryFailure>,
    ) -> Result<(), QueryFailure> {
        Bounds::BUILT.check_query(query)?;
        match &self.0 {
            Engine::Local(local) => local.run(query, take),
            Engine::Trino(trino) => trino.run(query, &mut take),
        }
    }
}
