//! Runs queries in Trino. Each set of registered rows becomes a `WITH` clause over one snapshot.

mod client;
mod dialect;
mod values;
mod views;

use std::collections::{BTreeMap, HashMap};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, SchemaRef};
use icelock_base::{Digest, Error, Monitor, Result};
use icelock_site::TrinoSettings;

use self::client::Client;
pub use self::dialect::is_volatile;
use self::views::TemporarySnapshot;
use super::names::fold_case;
use super::{QueryFailure, Rows};
use crate::Lakehouse;

/// The columns of the queries that have been described, by the digest of each query. Every metric's
/// definition is described for every request, and each description would be a round trip.
static SCHEMA_CACHE: LazyLock<Mutex<HashMap<Digest, SchemaRef>>> = LazyLock::new(Mutex::default);
const MAX_CACHED_SCHEMAS: usize = 10_000;

/// A callback that receives each batch of a result.
pub type OnBatch<'a> = &'a mut dyn FnMut(&RecordBatch) -> Result<(), QueryFailure>;

/// A session in Trino.
pub struct Trino {
    client: Client,
    lakehouse: Lakehouse,
    views: BTreeMap<String, View>,
    /// The snapshots that views read, which are removed when the session ends.
    temporary_snapshots: Vec<TemporarySnapshot>,
}

/// The queries that stand for one registered name.
struct View {
    /// A query that gives the rows.
    with_rows: String,
    /// A query that gives the same columns and no rows.
    columns_only: String,
}

impl Trino {
    pub fn new(
        lakehouse: &Lakehouse,
        settings: &TrinoSettings,
        timeout: Duration,
        monitor: &Monitor,
    ) -> Self {
        let client = Client {
            settings: settings.clone(),
            timeout,
            monitor: monitor.clone(),
            other_type: DataType::Null,
        };
        Self {
            client,
            lakehouse: lakehouse.clone(),
            views: BTreeMap::new(),
            temporary_snapshots: Vec::new(),
        }
    }

    /// Registers rows under a name. Trino reads only snapshots, so rows that are in none get a
    /// temporary one.
    pub fn register(&mut self, name: &str, rows: &Rows) -> Result<()> {
        let catalog = &self.client.settings.catalog;
        let with_rows = if rows.is_empty() {
            views::select_no_rows(rows)
        } else if let Some(snapshot) = rows.snapshot {
            views::select_at_snapshot(catalog, rows, &rows.table, snapshot)?
        } else {
            let temporary = self
                .temporary_snapshots
                .push_mut(TemporarySnapshot::commit(&self.lakehouse, rows)?);
            views::select_at_snapshot(catalog, rows, &temporary.table, temporary.id)?
        };

        self.views.insert(
            fold_case(name),
            View {
                with_rows,
                columns_only: views::select_no_rows(rows),
            },
        );
        Ok(())
    }

    /// Works like [`Self::register`], and makes each column null whose field id is not `visible`.
    pub fn register_masked(&mut self, name: &str, rows: &Rows, visible: &[i32]) -> Result<()> {
        self.register(name, rows)?;
        if let Some(view) = self.views.get_mut(&fold_case(name)) {
            view.with_rows = views::select_masked(rows, visible, &view.with_rows);
        }
        Ok(())
    }

    /// Has a result's values come as text if they have a type that no metric or rule may give.
    pub fn keep_other_types_as_text(&mut self) {
        self.client.other_type = DataType::Utf8;
    }

    pub fn describe(&self, query: &str) -> Result<SchemaRef, QueryFailure> {
        let query = self.translate(query, |view| view.columns_only.as_str())?;
        let query = format!("SELECT * FROM ({query}\n) LIMIT 0");
        let key = Digest::of(&query);
        if let Some(schema) = lock_schema_cache().get(&key) {
            return Ok(schema.clone());
        }

        let schema = self.client.run(&query, &mut |_| Ok(()))?;

        let mut cache = lock_schema_cache();
        if cache.len() < MAX_CACHED_SCHEMAS {
            cache.insert(key, schema.clone());
        }
        Ok(schema)
    }

    pub fn run(&self, query: &str, on_batch: OnBatch<'_>) -> Result<SchemaRef, QueryFailure> {
        let query = self.translate(query, |view| view.with_rows.as_str())?;
        self.client.run(&query, on_batch)
    }

    /// Translates a query for Trino. `definition` chooses which of a view's queries stands for its
    /// name.
    fn translate(
        &self,
        query: &str,
        definition: fn(&View) -> &str,
    ) -> Result<String, QueryFailure> {
        let views: BTreeMap<&str, &str> = self
            .views
            .iter()
            .map(|(name, view)| (name.as_str(), definition(view)))
            .collect();
        dialect::translate(query, &views).map_err(QueryFailure::Query)
    }
}

fn lock_schema_cache() -> MutexGuard<'static, HashMap<Digest, SchemaRef>> {
    SCHEMA_CACHE.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Lakehouse {
    /// Checks that Trino has the configured catalog, and returns Trino's version. Returns `None` if
    /// the site uses no Trino.
    pub fn ping_trino(&self, monitor: &Monitor) -> Result<Option<String>> {
        let Some(settings) = &self.layout.storage().trino else {
            return Ok(None);
        };
        let client = Client {
            settings: settings.clone(),
            timeout: Duration::from_secs(60),
            monitor: monitor.clone(),
            other_type: DataType::Null,
        };
        let query = format!(
            "SELECT version(), count(*) FROM {}.information_schema.schemata",
            super::quoted(&settings.catalog)
        );

        let mut version = None;
        let outcome = client.run(&query, &mut |batch| {
            version = icelock_contracts::show_cell(batch.column(0), 0)?;
            Ok(())
        });

        match outcome {
            Ok(_) => Ok(version),
            Err(QueryFailure::Internal(error)) => Err(error),
            Err(QueryFailure::Query(cause)) => Err(Error::fault(cause)),
        }
    }
}
