//! Read-only SQL over a table's rows, in DataFusion or in Trino.

mod condition;
mod decimals;
mod grain;
mod limits;
mod local;
mod names;
mod overflow;
pub mod reading;
mod rows;
mod snapshot_union;
mod times;
mod trino;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::sql::TableReference;
use icelock_base::{Error, Monitor, Result};
use icelock_site::TableName;
use tokio::runtime::Handle;

pub use self::condition::Condition;
pub use self::grain::FIRST_DAY_OF;
use self::limits::Limits;
use self::local::Local;
pub use self::names::{Expression, quoted, string_literal, tables_named_in};
pub use self::rows::Rows;
pub use self::snapshot_union::PART_COLUMN;
use self::snapshot_union::SnapshotUnion;
use self::trino::Trino;
use crate::{Lakehouse, Table};

/// A session that knows only the rows that were registered with it: no file, catalog or URL.
pub struct Sql(Engine);

enum Engine {
    Local(Local),
    Trino(Box<Trino>),
}

/// The reason why a query gave no result, divided by who is to blame.
pub enum QueryFailure {
    /// The query is wrong, or cannot be computed on these rows. The text may quote a value.
    Query(String),
    /// icelock could not do its job, which says nothing about the query or the rows.
    Internal(Error),
}

impl From<Error> for QueryFailure {
    fn from(error: Error) -> Self {
        Self::Internal(error)
    }
}

impl Lakehouse {
    /// Opens a session in the engine that the site has chosen for metrics and rules.
    pub fn sql(&self, timeout: Duration, monitor: &Monitor) -> Result<Sql> {
        match &self.layout.storage().trino {
            Some(settings) => {
                let trino = Trino::new(self, settings, timeout, monitor);
                Ok(Sql(Engine::Trino(Box::new(trino))))
            }
            None => Sql::new(&self.runtime, &self.layout.scratch(), timeout, monitor),
        }
    }
}

impl Sql {
    /// Opens a session in DataFusion, in this process.
    pub fn new(
        runtime: &Handle,
        scratch: &Path,
        timeout: Duration,
        monitor: &Monitor,
    ) -> Result<Self> {
        Ok(Self(Engine::Local(Local::new(
            runtime, scratch, timeout, monitor,
        )?)))
    }

    /// Makes a timeout a fault of icelock instead of the query's. This suits queries whose time
    /// depends on how much the site holds, and not on what someone sent.
    pub fn with_timeout_as_fault(mut self) -> Self {
        if let Engine::Local(local) = &mut self.0 {
            local.is_timeout_a_fault = true;
        }
        self
    }

    pub fn is_trino(&self) -> bool {
        matches!(self.0, Engine::Trino(_))
    }

    /// Returns the engine's name.
    pub fn dialect(&self) -> &'static str {
        if self.is_trino() {
            "Trino"
        } else {
            "DataFusion"
        }
    }

    /// Makes `rows` available to queries under a bare name.
    pub fn register(&mut self, name: &str, rows: &Rows) -> Result<()> {
        match &mut self.0 {
            Engine::Local(local) => local.register(name, rows),
            Engine::Trino(trino) => trino.register(name, rows),
        }
    }

    /// Registers each row of these snapshots once, with the number of its part in [`PART_COLUMN`],
    /// and returns for each part which snapshots have it. Returns `None` in Trino, and where rows
    /// have no identity. `cache` is the path of a file.
    pub fn register_snapshots(
        &mut self,
        name: &str,
        table: &Table,
        snapshots: &[i64],
        cache: &Path,
    ) -> Result<Option<Vec<Vec<bool>>>> {
        let Engine::Local(local) = &mut self.0 else {
            return Ok(None);
        };
        let Some(presence) = table.presence(snapshots, cache)? else {
            return Ok(None);
        };

        let (provider, parts) = SnapshotUnion::new(table, presence)?;
        local.register_provider(TableReference::bare(name), Arc::new(provider))?;
        Ok(Some(parts))
    }

    /// Makes `rows` available to queries under a table's full name, and returns that name as SQL
    /// spells it.
    pub fn register_table(&mut self, name: &TableName, rows: &Rows) -> Result<String> {
        match &mut self.0 {
            Engine::Local(local) => local.register_table(name, rows)?,
            Engine::Trino(trino) => trino.register(&name.to_string(), rows)?,
        }
        Ok(format!(
            "{}.{}",
            quoted(name.namespace()),
            quoted(name.name())
        ))
    }

    /// Returns the columns that a query from the configuration would give, without running it.
    pub fn describe(&self, query: &str) -> Result<SchemaRef, QueryFailure> {
        Limits::CONFIGURED.check_query(query)?;
        match &self.0 {
            Engine::Local(local) => local.describe(query),
            Engine::Trino(trino) => trino.describe(query),
        }
    }

    /// Returns whether the query depends on the time or on chance. Reporting what is wrong with a
    /// query is left to [`Sql::describe`].
    pub fn is_volatile(&self, query: &str) -> bool {
        if let Err(QueryFailure::Query(_)) = Limits::CONFIGURED.check_query(query) {
            return false;
        }
        match &self.0 {
            Engine::Local(local) => local.is_volatile(query),
            Engine::Trino(_) => trino::is_volatile(query),
        }
    }

    /// Runs a query, and passes each batch of its result to `on_batch`.
    pub fn run(
        &self,
        query: &str,
        mut on_batch: impl FnMut(&RecordBatch) -> Result<(), QueryFailure>,
    ) -> Result<(), QueryFailure> {
        Limits::GENERATED.check_query(query)?;
        match &self.0 {
            Engine::Local(local) => local.run(query, on_batch)?,
            Engine::Trino(trino) => trino.run(query, &mut on_batch)?,
        };
        Ok(())
    }
}
