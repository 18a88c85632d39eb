//! Lists the tables that a viewer may see, and the history of each.

use std::collections::{BTreeMap, BTreeSet};

use chrono::{DateTime, Utc};
use icelock_base::{Error, Result, text, word_enum};
use icelock_lakehouse::{RELEASE_PREFIX, Table};
use icelock_ledger::{
    Action, Entry, Event, Kind, Request, RequestFilter, RequestId, Session, State,
};
use icelock_site::TableName;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::holds::HoldView;
use crate::reading::readable_tables;
use crate::{Gate, Viewer};

word_enum! {
    /// What kind of table it is, and what has become of it.
    TableState {
        /// A feed fills it.
        Fed = "fed",
        /// A feed once filled it.
        Retired = "retired",
        /// It belongs to another engine.
        Foreign = "foreign",
        Dropped = "dropped",
        /// The ledger has it, and the catalog has lost it.
        Missing = "missing",
    }
}

/// A table, with its size and its holds. Someone who only reads the table is not told of its feeds,
/// its location or its pending deliveries, nor of its size if they have a row filter.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct TableView {
    pub table: TableName,
    pub state: TableState,
    /// The time until which a dropped table can be brought back.
    pub kept_until: Option<DateTime<Utc>>,
    /// Whether the viewer may see the table's lineage.
    pub has_lineage: bool,
    /// It is null for another engine's table that `[tables]` does not name.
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
    let site = gate.site();
    let readable = readable_by(gate, viewer)?;
    let mut names: BTreeSet<TableName> = site.labelled_tables().into_iter().cloned().collect();
    if viewer.name().is_none() {
        // A catalog that is lost must not keep its tables from being listed as missing.
        names.extend(gate.lakehouse().names().unwrap_or_default());
    }

    let mut views = Vec::new();
    for name in &names {
        let has_ended =
            site.feeds_of(name).next().is_none() && gate.ledger().read()?.is_deleted(name)?;
        if viewer.sees_table(site, name) && !has_ended {
            views.push(table_view(gate, name, &pending)?);
        } else if readable.contains(name) {
            views.push(table_view(gate, name, &[])?.for_reader(has_row_filter(gate, viewer, name)));
        }
    }
    Ok(views)
}

impl TableView {
    /// Says in a few words what is unusual about the table, if anything is.
    pub fn remark(&self) -> String {
        match self.state {
            TableState::Fed => String::new(),
            TableState::Retired => "its feed was removed".to_owned(),
            TableState::Foreign if self.label.is_none() => {
                "another engine's, not under [tables]".to_owned()
            }
            TableState::Foreign => "another engine's".to_owned(),
            TableState::Dropped => format!(
                "dropped, kept until {}",
                text::or_blank(self.kept_until.map(text::time))
            ),
            TableState::Missing => "missing from the catalog".to_owned(),
        }
    }

    fn for_reader(self, has_row_filter: bool) -> Self {
        let if_unfiltered = |count: Option<u64>| count.filter(|_| !has_row_filter);
        let mut holds = self.holds;
        holds.retain(|hold| !hold.name.starts_with(RELEASE_PREFIX));
        Self {
            has_lineage: false,
            feeds: Vec::new(),
            location: None,
            rows: if_unfiltered(self.rows),
            files: if_unfiltered(self.files),
            bytes: if_unfiltered(self.bytes),
            small_files: 0,
            metadata_bytes: 0,
            holds,
            properties: BTreeMap::new(),
            ..self
        }
    }
}

fn readable_by(gate: &Gate, viewer: Viewer<'_>) -> Result<Vec<TableName>> {
    match viewer {
        Viewer::Person(person) => readable_tables(gate, person),
        Viewer::Administrator | Viewer::Log => Ok(Vec::new()),
    }
}

fn has_row_filter(gate: &Gate, viewer: Viewer<'_>, name: &TableName) -> bool {
    let filters = viewer
        .name()
        .and_then(|person| gate.site().row_filters(name, person));
    filters.is_some_and(|filters| !filters.is_empty())
}

/// Finds one of icelock's tables, or another engine's.
fn find_table(gate: &Gate, name: &TableName) -> Result<Option<Table>> {
    if gate.site().managed_tables().contains(name) {
        gate.lakehouse().find(name)
    } else {
        gate.lakehouse().find_anywhere(name)
    }
}

/// Returns the snapshots of a table's main, oldest first.
pub fn table_history(
    gate: &Gate,
    viewer: Viewer<'_>,
    name: &TableName,
) -> Result<Vec<SnapshotView>> {
    let only_reads =
        !viewer.sees_table(gate.site(), name) && readable_by(gate, viewer)?.contains(name);
    let is_declared =
        gate.site().declared_tables.contains_key(name) && viewer.sees_table(gate.site(), name);
    if !only_reads && !is_declared {
        require_visible_table(gate, viewer, name, "table history")?;
    }
    let Some(table) = find_table(gate, name)? else {
        return Ok(Vec::new());
    };
    let mut session = gate.ledger().read()?;
    let mut holds = table.holds();
    holds.retain(|name, _| !only_reads || !name.starts_with(RELEASE_PREFIX));

    let mut views = Vec::new();
    for snapshot in table.history() {
        let (original, made_by) = before_erasures(&mut session, name, snapshot.id)?;
        let made_by = made_by.as_ref();
        let holds_on_it = holds
            .iter()
            .filter(|(_, hold)| hold.snapshot == snapshot.id);
        let mut view = SnapshotView {
            snapshot: snapshot.id,
            parent: snapshot.parent,
            time: snapshot.time,
            operation: snapshot.operation,
            added_rows: snapshot.added_rows.filter(|_| original == snapshot.id),
            total_rows: snapshot.total_rows,
            request: None,
            feed: None,
            sequence: None,
            approvers: Vec::new(),
            event: made_by.map(|entry| entry.event.kind().to_string()),
            is_main: table.main() == Some(snapshot.id),
            holds: holds_on_it.map(|(name, _)| name.clone()).collect(),
        };

        if !gate.site().managed_tables().contains(name) {
            view.event = Some("another engine".to_owned());
        }
        if only_reads && has_row_filter(gate, viewer, name) {
            view.added_rows = None;
            view.total_rows = None;
        }
        if !only_reads && let Some(id) = made_by.and_then(|entry| entry.request) {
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

/// Returns a snapshot with the entry that made it. For an erasure's copy, it returns the snapshot
/// that was copied, because the copy stands for that step of the table's history.
fn before_erasures(
    session: &mut Session<'_>,
    table: &TableName,
    mut snapshot: i64,
) -> Result<(i64, Option<Entry>)> {
    loop {
        let first = session
            .entries_that_made(table, snapshot)?
            .into_iter()
            .next();
        let entry = first.map(|recorded| recorded.entry);
        if let Some(Entry {
            event: Event::Cleansed { replaced, .. },
            request: Some(change),
            ..
        }) = &entry
            && session.request(*change)?.action() == Some(Action::Erase)
            && let Some([old, _]) = replaced.iter().find(|[_, new]| *new == snapshot)
        {
            snapshot = *old;
        } else {
            return Ok((snapshot, entry));
        }
    }
}

/// Returns the names of the tables that the viewer may see, among those that a feed fills or has
/// filled.
pub fn table_names<'g>(gate: &'g Gate, viewer: Viewer<'_>) -> BTreeSet<&'g TableName> {
    let mut names = gate.site().managed_tables();
    names.retain(|table| viewer.sees_table(gate.site(), table));
    names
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
    if viewer.name().is_none() && gate.lakehouse().find(name)?.is_some() {
        return Ok(());
    }
    if gate.site().declared_tables.contains_key(name) && viewer.sees_table(gate.site(), name) {
        let refusal = Error::refused(format!("{name} belongs to another engine"));
        return gate.refuse(viewer, action, refusal.hint("icelock only lets it be read"));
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
    let site = gate.site();
    let is_managed = site.managed_tables().contains(name);
    // Whatever is wrong with another engine's table must not hide the rest.
    let table = match find_table(gate, name) {
        Err(_) if !is_managed => None,
        found => found?,
    };

    // A table without a main is empty, unless the catalog has lost it. Its size is then unknown.
    let is_lost = table.is_none() && gate.ledger().read()?.last_commit(name)?.is_some();
    let dropped = gate.ledger().read()?.dropped(name)?;
    let state = if is_lost {
        TableState::Missing
    } else if dropped.is_some() {
        TableState::Dropped
    } else if site.feeds_of(name).next().is_some() {
        TableState::Fed
    } else if is_managed {
        TableState::Retired
    } else {
        TableState::Foreign
    };
    let size_without_main = if is_lost || table.is_none() && !is_managed {
        None
    } else {
        Some(0)
    };
    let mut view = TableView {
        table: name.clone(),
        state,
        kept_until: dropped.map(|dropped| dropped.until),
        has_lineage: is_managed,
        label: site.known_label_of(name).map(|label| label.to_string()),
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
    if is_managed {
        view.small_files = table
            .plan_compaction(site.maintenance.small_file)?
            .small_files;
        view.metadata_bytes = table.metadata_bytes()?;
    }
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
