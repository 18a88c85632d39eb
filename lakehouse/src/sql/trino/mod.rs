//! Queries in Trino. What is registered becomes a `WITH` clause over one snapshot.

mod client;
mod dialect;
mod pin;
mod values;

use std::collections::{BTreeMap, HashMap};
use std::sync::{LazyLock, Mutex, PoisonError};
use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use icelock_site::TrinoSettings;
use icelock_trust::{Digest, Monitor, Result};

use self::client::Client;
pub use self::dialect::varies;
use self::pin::Exposed;
use super::names::folded;
use super::{QueryFailure, Rows};
use crate::Lakehouse;

/// Each definition is described for every request, and each description is a round trip.
static DESCRIBED: LazyLock<Mutex<HashMap<Digest, SchemaRef>>> = LazyLock::new(Mutex::default);
const MOST_DESCRIBED: usize = 10_000;

pub type Take<'a> = &'a mut dyn FnMut(&RecordBatch) -> Result<(), QueryFailure>;

pub struct Trino {
    client: Client,
    lakehouse: Lakehouse,
    /// For each name: a query that gives its rows, and one that gives only its columns.
    views: BTreeMap<String, [String; 2]>,
    exposed: Vec<Exposed>,
}

impl Trino {
    pub fn new(lakehouse: &Lakehouse, settings: &TrinoSettings, timeout: Duration, monitor: &Monitor) -> Self {
        let client = Client { settings: settings.clone(), timeout, monitor: monitor.clone() };
        Self { client, lakehouse: lakehouse.clone(), views: BTreeMap::new(), exposed: Vec::new() }
    }

    pub fn register(&mut self, name: &str, rows: &Rows) -> Result<()> {
        let view = match (rows.snapshot, rows.is_empty()) {
            (_, true) => pin::no_rows(rows),
            (Some(snapshot), _) => pin::at_snapshot(&self.client.settings.catalog, rows, &rows.table, snapshot)?,
            (None, _) => {
                let exposed = self.exposed.push_mut(Exposed::commit(&self.lakehouse, rows)?);
                pin::at_snapshot(&self.client.settings.catalog, rows, &exposed.table, exposed.snapshot)?
            }
        };
        self.views.insert(folded(name), [view, pin::no_rows(rows)]);
        Ok(())
    }

    pub fn describe(&self, query: &str) -> Result<SchemaRef, QueryFailure> {
        let query = format!("SELECT * FROM ({}\n) LIMIT 0", self.whole(query, 1)?);
        let (key, known) = (Digest::of(&query), || DESCRIBED.lock().unwrap_or_else(PoisonError::into_inner));
        if let Some(schema) = known().get(&key) {
            return Ok(schema.clone());
        }
        let (schema, mut known) = (self.client.run(&query, &mut |_| Ok(()))?, known());
        if known.len() < MOST_DESCRIBED {
            known.insert(key, schema.clone());
        }
        Ok(schema)
    }

    pub fn run(&self, query: &str, take: Take<'_>) -> Result<(), QueryFailure> {
        self.client.run(&self.whole(query, 0)?, take).map(drop)
    }

    fn whole(&self, query: &str, which: usize) -> Result<String, QueryFailure> {
        dialect::over(query, &self.views.iter().map(|(name, views)| (name.as_str(), views[which].as_str())).collect())
            .map_err(QueryFailure::Query)
    }
}

impl Lakehouse {
    /// Its version, once it has shown that it has the catalog. `None` if the site uses none.
    pub fn ping_trino(&self, monitor: &Monitor) -> Result<Option<String>> {
        let Some(settings) = &self.layout.storage().trino else { return Ok(None) };
        let (client, mut version) =
            (Client { settings: settings.clone(), timeout: Duration::from_secs(60), monitor: monitor.clone() }, None);
        let query =
            format!("SELECT version(), count(*) FROM {}.information_schema.schemata", super::quoted(&settings.catalog));
        match client.run(&query, &mut |batch| {
            Ok(icelock_contracts::show_cell(batch.column(0), 0).map(|found| version = found)?)
        }) {
            Ok(_) => Ok(version),
            Err(QueryFailure::Ours(error)) => Err(error),
            Err(QueryFailure::Query(cause)) => Err(icelock_trust::Error::fault(cause)),
        }
    }
}
