//! Read-only SQL over a table's rows, in DataFusion or in Trino.

mod depth;
mod grain;
mod local;
mod names;
mod overflow;
mod rows;
mod trino;

use std::path::Path;
use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use icelock_site::TableName;
use icelock_trust::{Error, Monitor, Result};
use tokio::runtime::Handle;

use self::depth::Bounds;
pub use self::grain::FIRST_DAY_OF;
use self::local::Local;
pub use self::names::{Expression, quoted, string_literal};
pub use self::rows::Rows;
use self::trino::Trino;
use crate::Lakehouse;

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
