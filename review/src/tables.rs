use std::collections::{BTreeMap, BTreeSet};

use chrono::{DateTime, Utc};
use icelock_base::{Error, Result};
use icelock_lakehouse::Table;
use icelock_ledger::{Event, Kind, RequestFilter, RequestId, State};
use icelock_site::TableName;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::holds::HoldView;
use crate::{Gate, Viewer};

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct TableView {
    pub table: TableName,
    pub label: Option<String>,
    pub feeds: Vec<String>,
    /// Null until the first delivery is staged.
    pub location: Option<String>,
    pub snapshot: Option<i64>,
    pub updated_at: Option<DateTime<Utc>>,
    pub rows: Option<u64>,
    pub files: Option<u64>,
    pub bytes: Option<u64>,
    pub snapshots: usize,
    /// Those that share their partition with another small one.
    pub small_files: usize,
    pub metadata_bytes: u64,
    pub holds: Vec<HoldView>,
    pub properties: BTreeMap<String, String>,
    pub pending: usize,
}

/// A snapshot of main. Its request and approvers come from the ledger, and are absent if the ledger does not know it.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct SnapshotView {
    pub snapshot: i64,
    pub parent: Option<i64>,
    pub time: DateTime<Utc>,
    pub operation: String,
    pub added_rows: Option<u64>,
    pub total_rows: Option<u64>,
    pub request: Option<RequestId>,
    pub feed: Option<String>,
    pub sequence: Option<u64>,
    pub approvers: Vec<String>,
    /// The ledger's event that made it, such as `published` or `maintained`.
    pub event: Option<String>,
    pub is_main: bool,
    pub holds: Vec<String>,
}

pub fn tables(gate: &Gate, viewer: Viewer<'_>) -> Result<Vec<TableView>> {
    let filter = RequestFilter { state: Some(State::Pending), kind: Some(Kind::Import), ..RequestFilter::default() };
    let pending = gate.ledger().read()?.requests(&filter)?;
    let view = |name: &TableName| {
        let table = gate.lakehouse().find(name)?;
        let is_lost = table.is_none() && gate.ledger().read()?.last_commit(name)?.is_some();
        let without_main = if is_lost { None } else { Some(0) };
        let history = table.as_ref().map(|table| table.history()).unwrap_or_default();
        let main = table.as_ref().and_then(Table::main_info);
        let (main, small) = (main.as_ref(), gate.site().maintenance.small_file);
        Ok(TableView {
            table: name.clone(),
            label: gate.site().feeds_of(name).next().map(|feed| feed.label.to_string()),
            feeds: gate.site().feeds_of(name).map(|feed| feed.name.clone()).collect(),
            location: table.as_ref().map(|table| table.location().to_owned()),
            snapshot: main.map(|main| main.id),
            updated_at: main.map(|main| main.time),
            rows: main.map_or(without_main, |main| main.total_rows),
            files: main.map_or(without_main, |main| main.total_files),
            bytes: main.map_or(without_main, |main| main.total_bytes),
            snapshots: history.len(),
            small_files: table
                .as_ref()
                .map_or(Ok(0), |table| table.plan_compaction(small).map(|plan| plan.small_files))?,
            metadata_bytes: table.as_ref().map_or(Ok(0), Table::metadata_bytes)?,
            holds: table.as_ref().map(HoldView::all).unwrap_or_default(),
            properties: table.as_ref().map(Table::properties).unwrap_or_default(),
            pending: pending.iter().filter(|request| request.table.as_ref() == Some(name)).count(),
        })
    };
    table_names(gate, viewer).into_iter().map(view).collect()
}

/// Oldest first.
pub fn table_history(gate: &Gate, viewer: Viewer<'_>, name: &TableName) -> Result<Vec<SnapshotView>> {
    let Some(table) = visible_table(gate, viewer, name, "table history")? else { return Ok(Vec::new()) };
    let (mut session, mut views, holds) = (gate.ledger().read()?, Vec::new(), table.holds());
    for snapshot in table.history() {
        let published = session.making(name, snapshot.id)?;
        let request =
            published.first().and_then(|recorded| recorded.entry.request).map(|id| session.request(id)).transpose()?;
        let history = request.as_ref().map(|request| session.history(request.id)).transpose()?.unwrap_or_default();
        views.push(SnapshotView {
            snapshot: snapshot.id,
            parent: snapshot.parent,
            time: snapshot.time,
            operation: snapshot.operation,
            added_rows: snapshot.added_rows,
            total_rows: snapshot.total_rows,
            request: request.as_ref().map(|request| request.id),
            sequence: request.as_ref().and_then(|request| request.sequence()),
            feed: request.and_then(|request| request.feed().cloned()),
            approvers: Event::last_approvers(&history).to_vec(),
            event: published.first().map(|recorded| recorded.entry.event.kind().to_string()),
            is_main: table.main() == Some(snapshot.id),
            holds: holds
                .iter()
                .filter(|(_, hold)| hold.snapshot == snapshot.id)
                .map(|(name, _)| name.clone())
                .collect(),
        });
    }
    Ok(views)
}

/// `None` for one that is declared and has had no delivery yet.
pub fn visible_table(gate: &Gate, viewer: Viewer<'_>, name: &TableName, action: &str) -> Result<Option<Table>> {
    require_visible_table(gate, viewer, name, action)?;
    gate.lakehouse().find(name)
}

/// It asks the catalog only about a table that no feed fills, so that a feed's table can be seen while that is lost.
pub(crate) fn require_visible_table(gate: &Gate, viewer: Viewer<'_>, name: &TableName, action: &str) -> Result<()> {
    if table_names(gate, viewer).contains(name)
        || (viewer.sees_table(gate.site(), name) && gate.lakehouse().find(name)?.is_some())
    {
        return Ok(());
    }
    let unknown = Error::unknown(format!("there is no table {name} that you may see"));
    gate.refuse(viewer, action, unknown.hint("`icelock table list` shows yours"))
}

pub fn table_names<'g>(gate: &'g Gate, viewer: Viewer<'_>) -> BTreeSet<&'g TableName> {
    gate.site().feeds.values().map(|feed| &feed.table).filter(|table| viewer.sees_table(gate.site(), table)).collect()
}
