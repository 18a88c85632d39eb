//! Lists the tables that a viewer may see, and the history of each.

use std::collections::{BTreeMap, BTreeSet};

use chrono::{DateTime, Utc};
use icelock_base::{Error, Result};
use icelock_lakehouse::Table;
use icelock_ledger::{Event, Kind, Request, RequestFilter, RequestId, State};
use icelock_site::{Feed, TableName};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::holds::HoldView;
use crate::{Gate, Viewer};

/// A table, with its size and its holds.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct TableView {
    pub table: TableName,
    pub label: Option<String>,
    pub feeds: Vec<String>,
    /// Where the table's files are. It is null until the first delivery is staged.
    pub location: Option<String>,
    pub snapshot: Option<i64>,
    pub updated_at: Option<DateTime<Utc>>,
    pub rows: Option<u64>,
    pub files: Option<u64>,
    pub bytes: Option<u64>,
    pub snapshots: usize,
    /// The number of small files that share their partition with another small file.
    pub small_files: usize,
    pub metadata_bytes: u64,
    pub holds: Vec<HoldView>,
    pub properties: BTreeMap<String, String>,
    pub pending: usize,
}

/// A snapshot of main. Its request and approvers come from the ledger, and are absent if the ledger
/// does not know it.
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
    /// The ledger's event that made the snapshot, such as `published` or `maintained`.
    pub event: Option<String>,
    pub is_main: bool,
    pub holds: Vec<String>,
}

/// Returns a view of each table that the viewer may see.
pub fn list_tables(gate: &Gate, viewer: Viewer<'_>) -> Result<Vec<TableView>> {
    let filter = RequestFilter {
        state: Some(State::Pending),
        kind: Some(Kind::Import),
        ..RequestFilter::default()
    };
    let pending = gate.ledger().read()?.requests(&filter)?;
    table_names(gate, viewer)
        .into_iter()
        .map(|name| table_view(gate, name, &pending))
        .collect()
}

/// Returns the snapshots of a table's main, oldest first.
pub fn table_history(
    gate: &Gate,
    viewer: Viewer<'_>,
    name: &TableName,
) -> Result<Vec<SnapshotView>> {
    let Some(table) = visible_table(gate, viewer, name, "table history")? else {
        return Ok(Vec::new());
    };
    let mut session = gate.ledger().read()?;
    let holds = table.holds();

    let mut views = Vec::new();
    for snapshot in table.history() {
        let entries = session.entries_that_made(name, snapshot.id)?;
        let made_by = entries.first().map(|recorded| &recorded.entry);
        let holds_on_it = holds
            .iter()
            .filter(|(_, hold)| hold.snapshot == snapshot.id);
        let mut view = SnapshotView {
            snapshot: snapshot.id,
            parent: snapshot.parent,
            time: snapshot.time,
            operation: snapshot.operation,
            added_rows: snapshot.added_rows,
            total_rows: snapshot.total_rows,
            request: None,
            feed: None,
            sequence: None,
            approvers: Vec::new(),
            event: made_by.map(|entry| entry.event.kind().to_string()),
            is_main: table.main() == Some(snapshot.id),
            holds: holds_on_it.map(|(name, _)| name.clone()).collect(),
        };

        if let Some(id) = made_by.and_then(|entry| entry.request) {
            let request = session.request(id)?;
            let history = session.history(request.id)?;
            view.request = Some(request.id);
            view.feed = request.feed().cloned();
            view.sequence = request.sequence();
            view.approvers = Event::last_approvers(&history).to_vec();
        }
        views.push(view);
    }
    Ok(views)
}

/// Returns the names of the feeds' tables that the viewer may see.
pub fn table_names<'g>(gate: &'g Gate, viewer: Viewer<'_>) -> BTreeSet<&'g TableName> {
    gate.site()
        .feeds
        .values()
        .flat_map(Feed::table_names)
        .filter(|table| viewer.sees_table(gate.site(), table))
        .collect()
}

/// Opens a table that the viewer may see. Returns `None` if the table is declared, but has had no
/// delivery yet.
pub fn visible_table(
    gate: &Gate,
    viewer: Viewer<'_>,
    name: &TableName,
    action: &str,
) -> Result<Option<Table>> {
    require_visible_table(gate, viewer, name, action)?;
    gate.lakehouse().find(name)
}

/// Fails, and records a denial of `action`, unless the table exists and the viewer may see it.
pub(crate) fn require_visible_table(
    gate: &Gate,
    viewer: Viewer<'_>,
    name: &TableName,
    action: &str,
) -> Result<()> {
    // The catalog is not asked about a feed's table, so that such a table stays visible even while
    // it is lost.
    if table_names(gate, viewer).contains(name) {
        return Ok(());
    }
    if viewer.sees_table(gate.site(), name) && gate.lakehouse().find(name)?.is_some() {
        return Ok(());
    }

    let unknown = Error::unknown(format!("there is no table {name} that you may see"));
    gate.refuse(
        viewer,
        action,
        unknown.hint("`icelock table list` shows yours"),
    )
}

/// Describes one table. `pending` has the pending deliveries of all tables.
fn table_view(gate: &Gate, name: &TableName, pending: &[Request]) -> Result<TableView> {
    let table = gate.lakehouse().find(name)?;

    // A table without a main is empty, unless the catalog has lost it. Its size is then unknown.
    let is_lost = table.is_none() && gate.ledger().read()?.last_commit(name)?.is_some();
    let size_without_main = if is_lost { None } else { Some(0) };
    let mut view = TableView {
        table: name.clone(),
        label: gate
            .site()
            .feeds_of(name)
            .next()
            .map(|feed| feed.label.to_string()),
        feeds: gate
            .site()
            .feeds_of(name)
            .map(|feed| feed.name.clone())
            .collect(),
        location: None,
        snapshot: None,
        updated_at: None,
        rows: size_without_main,
        files: size_without_main,
        bytes: size_without_main,
        snapshots: 0,
        small_files: 0,
        metadata_bytes: 0,
        holds: Vec::new(),
        properties: BTreeMap::new(),
        pending: pending
            .iter()
            .filter(|request| request.has_table(name))
            .count(),
    };
    let Some(table) = table else { return Ok(view) };

    view.location = Some(table.location().to_owned());
    view.snapshots = table.history().len();
    view.small_files = table
        .plan_compaction(gate.site().maintenance.small_file)?
        .small_files;
    view.metadata_bytes = table.metadata_bytes()?;
    view.holds = HoldView::all(&table);
    view.properties = table.properties();

    if let Some(main) = table.main_info() {
        view.snapshot = Some(main.id);
        view.updated_at = Some(main.time);
        view.rows = main.total_rows;
        view.files = main.total_files;
        view.bytes = main.total_bytes;
    }
    Ok(view)
}
