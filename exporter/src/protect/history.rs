//! A table's release history: every cell that has left, is pending, was given to an agent, or was
//! shown to someone who may not see its rows.
//!
//! The history is read from the ledger each time, so a request that ends unseen frees its cells by
//! that alone.

use std::collections::BTreeSet;

use icelock_base::{Check, Digest, Finding, Report, Result, text};
use icelock_lakehouse::Table;
use icelock_ledger::{
    Entry, Event, EventKind, ExportDossier, Kind, Recorded, Request, RequestId, Search, Session,
    State,
};
use icelock_site::TableName;
use serde::{Deserialize, Serialize};

use super::purged::PurgedGroup;
use crate::Exporter;
use crate::inquiry::{CellKey, Inquiry};

/// The cells that one query released. The ledger keeps this in an annex.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ReleasedCells {
    pub inquiry: Inquiry,
    /// Each cell, with whether each of its figures was released.
    pub cells: Vec<(CellKey, Vec<bool>)>,
    /// Whether the inquiry's snapshot only approximates the one that was really read.
    pub is_approximate: bool,
    /// The rows that purges have taken out of these cells.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub purged: Vec<PurgedGroup>,
    /// The purges whose rows `purged` accounts for completely.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub purges: BTreeSet<RequestId>,
}

/// One item of the release history: a release, a pending export or an agent's query. Several that
/// have exactly the same inquiry and cells share one item.
pub struct PastRelease {
    /// The name by which a reviewer is told of it.
    pub name: String,
    /// The name by which the `forget` setting refers to it.
    pub id: String,
    pub standing: Standing,
    /// Whether its snapshot is gone or has lost rows without a record, so that it is protected less
    /// exactly.
    pub is_inexact: bool,
    pub released: ReleasedCells,
    /// The annexes that have these cells, except those of exports that may yet end unseen.
    pub lasting_annexes: Vec<Digest>,
}

/// Whether an item's cells will stay in the release history.
#[derive(Clone, Copy, PartialEq)]
pub enum Standing {
    Lasting,
    /// They belong to an export that may yet end unseen.
    Pending,
    /// They belong to the report that is being protected.
    OfThisRequest,
    /// They belong to that report too, and have yet to be decided.
    Announced,
}

/// The ledger's record that a query's cells were released, or may be.
struct ReleaseRecord {
    /// The name by which the `forget` setting refers to it.
    id: String,
    /// The annex that has the [`ReleasedCells`].
    annex: Digest,
    snapshot: Option<i64>,
    /// Whether the cells stay in the history for good. Those of an export that may yet end unseen
    /// do not.
    is_lasting: bool,
}

impl ReleasedCells {
    pub fn new(inquiry: Inquiry, cells: Vec<(CellKey, Vec<bool>)>) -> Self {
        Self {
            inquiry,
            cells,
            is_approximate: false,
            purged: Vec::new(),
            purges: BTreeSet::new(),
        }
    }
}

impl Exporter<'_> {
    /// Loads a table's release history, brought up to date with the table's column names and
    /// snapshots. Each gap in the history becomes a warning in `report`.
    pub(crate) fn load_release_history(
        &self,
        table: &Table,
        report: &mut Report,
    ) -> Result<Vec<PastRelease>> {
        let mut session = self.ledger.read()?;
        let replaced = session.snapshot_replacements(&table.name)?;
        let diminished = session.snapshots_that_lost_rows(&table.name)?;
        let former_names = table.former_names();

        let mut records = self.export_records(&mut session, &table.name)?;
        records.extend(records_without_request(&mut session, &table.name)?);

        let mut history: Vec<PastRelease> = Vec::new();
        let mut forgotten = Vec::new();
        for record in records {
            if self.site.exports.forget.contains(&record.id) {
                if !forgotten.contains(&record.id) {
                    forgotten.push(record.id);
                }
                continue;
            }
            let Some(mut released) = session.annex_unless_erased::<ReleasedCells>(&record.annex)?
            else {
                continue;
            };
            released.inquiry.follow_renames(&former_names);

            let snapshot = released.inquiry.snapshot;
            let lost_rows_unrecorded = diminished
                .get(&snapshot)
                .is_some_and(|changes| !changes.is_subset(&released.purges));
            if lost_rows_unrecorded {
                released.is_approximate = true;
                released.assume_that_every_cell_lost_rows();
            }
            released.inquiry.snapshot = replaced.get(&snapshot).copied().unwrap_or(snapshot);

            add_to_history(&mut history, record, released, table);
        }

        let with_purged_rows = history
            .iter_mut()
            .filter(|past| !past.released.purged.is_empty());
        for (version, past) in with_purged_rows.enumerate() {
            past.released.inquiry.version = Some(version);
        }
        substitute_missing_snapshots(&mut history, table);

        warn_of_forgotten_releases(&forgotten, report);
        warn_of_inexact_releases(&history, report);
        Ok(history)
    }

    /// Returns the snapshots of a table that the release history needs, and that no hold keeps.
    /// They are those of waiting exports, of abandoned exports that were disclosed, of agents'
    /// queries and of recalled releases.
    pub fn snapshots_in_use(&self, table: &TableName) -> Result<BTreeSet<i64>> {
        let forget = &self.site.exports.forget;
        let mut session = self.ledger.read()?;

        let mut exports = session.pending_or_approved(Kind::Export)?;
        for id in requested_ids(&mut session, table)? {
            let request = session.request(id)?;
            if request.was_given_up()
                && !forget.contains(&id.to_string())
                && let Some(export) = session.dossier(&request)?.export()
                && self.was_disclosed(&mut session, &request, export)?
            {
                exports.push(request);
            }
        }

        let mut used: Vec<i64> = Vec::new();
        for request in exports {
            if request.table.as_ref() == Some(table) {
                used.extend(request.snapshot);
            }
            let dossier = session.dossier(&request)?;
            if let Some(export) = dossier.export()
                && let Some(&snapshot) = export.joined.get(table)
            {
                used.push(snapshot);
            }
        }
        for record in records_without_request(&mut session, table)? {
            if !forget.contains(&record.id) {
                used.extend(record.snapshot);
            }
        }

        let replaced = session.snapshot_replacements(table)?;
        Ok(used
            .into_iter()
            .map(|snapshot| replaced.get(&snapshot).copied().unwrap_or(snapshot))
            .collect())
    }

    /// Returns whether an export's figures were shown, under review, to someone who may not see the
    /// rows behind them.
    pub(crate) fn was_disclosed(
        &self,
        session: &mut Session<'_>,
        request: &Request,
        export: &ExportDossier,
    ) -> Result<bool> {
        if request.state == State::Quarantined {
            return Ok(false);
        }
        let search = Search {
            request: Some(request.id),
            event: Some(EventKind::Viewed),
            ..Search::default()
        };
        let views = session.search(&search)?;
        Ok(views
            .iter()
            .any(|view| self.is_disclosure(&view.entry, request, export)))
    }

    /// Returns whether one view of an export showed its figures to someone who may not see the rows
    /// behind them.
    fn is_disclosure(&self, view: &Entry, request: &Request, export: &ExportDossier) -> bool {
        if let Event::Viewed {
            disclosed: Some(disclosed),
            ..
        } = view.event
        {
            return disclosed;
        }

        // Version 0.1.0 recorded neither that nor a source label. For its exports, today's
        // clearance must decide.
        if export.source_label.is_some() || view.actor == request.by {
            return false;
        }
        let Some(viewer) = view
            .actor
            .as_ref()
            .and_then(|name| self.site.people.get(name))
        else {
            return true;
        };
        let is_cleared = self
            .source_label(request, export)
            .is_some_and(|label| viewer.clearance.covers(&label));
        !is_cleared
    }

    /// Returns a record of each export from a table that has left, may still leave, or was
    /// disclosed under review.
    fn export_records(
        &self,
        session: &mut Session<'_>,
        table: &TableName,
    ) -> Result<Vec<ReleaseRecord>> {
        let mut records = Vec::new();
        for id in requested_ids(session, table)? {
            let request = session.request(id)?;
            let dossier = session.dossier(&request)?;
            let Some(export) = dossier.export() else {
                continue;
            };
            if export.told.is_none() {
                continue;
            }

            let is_lasting =
                request.has_begun_to_leave() || self.was_disclosed(session, &request, export)?;
            if is_lasting || !request.was_given_up() {
                records.extend(export.released_cells().map(|annex| ReleaseRecord {
                    id: id.to_string(),
                    annex,
                    snapshot: request.snapshot,
                    is_lasting,
                }));
            }
        }
        Ok(records)
    }
}

/// Returns the inquiry of each item of the release history, and then the current one.
pub(super) fn all_inquiries<'a>(
    history: &'a [PastRelease],
    current: &'a Inquiry,
) -> impl Iterator<Item = &'a Inquiry> {
    history
        .iter()
        .map(|past| &past.released.inquiry)
        .chain([current])
}

/// Returns the id of each export that has been requested from a table.
fn requested_ids(session: &mut Session<'_>, table: &TableName) -> Result<Vec<RequestId>> {
    let requested = session.all(EventKind::Requested, Some(table))?;
    Ok(requested
        .into_iter()
        .filter_map(|recorded| recorded.entry.request)
        .collect())
}

/// Returns a record of each agent's query that was given cells of a table, and then of each
/// recalled release.
fn records_without_request(
    session: &mut Session<'_>,
    table: &TableName,
) -> Result<Vec<ReleaseRecord>> {
    let mut entries = session.all(EventKind::Called, Some(table))?;
    entries.extend(session.all(EventKind::Recalled, Some(table))?);

    let mut records = Vec::new();
    for Recorded {
        position, entry, ..
    } in entries
    {
        let (id, annex) = match entry.event {
            Event::Called {
                told: Some(annex), ..
            } => (format!("entry {position}"), annex),
            Event::Recalled { name, told: annex } => (name, annex),
            _ => continue,
        };
        records.push(ReleaseRecord {
            id,
            annex,
            snapshot: entry.snapshot,
            is_lasting: true,
        });
    }
    Ok(records)
}

/// Adds released cells to the history. If an item has the very same ones, it only gains the
/// record's annex.
fn add_to_history(
    history: &mut Vec<PastRelease>,
    record: ReleaseRecord,
    released: ReleasedCells,
    table: &Table,
) {
    let ReleaseRecord {
        id,
        annex,
        is_lasting,
        ..
    } = record;
    let lasting_annexes = if is_lasting { vec![annex] } else { Vec::new() };

    if let Some(same) = history.iter_mut().find(|past| past.released == released) {
        if is_lasting {
            same.standing = Standing::Lasting;
        }
        same.lasting_annexes.extend(lasting_annexes);
        return;
    }

    let name = if id.starts_with("entry ") {
        format!("an agent's query ({id})")
    } else {
        id.clone()
    };
    let is_inexact = released.is_approximate || !table.has_snapshot(released.inquiry.snapshot);
    history.push(PastRelease {
        name,
        id,
        standing: if is_lasting {
            Standing::Lasting
        } else {
            Standing::Pending
        },
        is_inexact,
        released,
        lasting_annexes,
    });
}

/// Puts the table's oldest snapshot in the place of each one that is gone. Snapshots expire, and a
/// purge changes them. What was asked is still known, so it is applied to the nearest rows that
/// remain.
fn substitute_missing_snapshots(history: &mut [PastRelease], table: &Table) {
    let snapshots = table.history();
    let Some(oldest) = snapshots.first() else {
        return;
    };
    for past in history {
        if past.is_inexact && !table.has_snapshot(past.released.inquiry.snapshot) {
            past.released.inquiry.snapshot = oldest.id;
        }
    }
}

fn warn_of_forgotten_releases(forgotten: &[String], report: &mut Report) {
    if forgotten.is_empty() {
        return;
    }
    let problem = format!(
        "it is not protected against {}, as the site's `forget` says",
        text::clipped(&text::list(forgotten))
    );
    report.record_check(
        Check::Disclosure,
        "what the site has chosen to forget",
        [warning_about_method(problem)],
    );
}

fn warn_of_inexact_releases(history: &[PastRelease], report: &mut Report) {
    let mut names: Vec<&String> = history
        .iter()
        .filter(|past| past.is_inexact)
        .map(|past| &past.name)
        .collect();
    names.dedup();
    if names.is_empty() {
        return;
    }
    let problem = format!(
        "the snapshots that {} read have expired, lost rows to a purge or a repair, or were not \
         restored, so they are protected less exactly",
        text::clipped(&text::list(names))
    );
    let finding = warning_about_method(problem).hint(
        "compare with those releases yourself; agents are refused until `forget` under \
             [exports] names them",
    );
    report.record_check(
        Check::Disclosure,
        "the snapshots of earlier releases",
        [finding],
    );
}

/// Returns a warning that every reviewer is shown, because it says nothing about any row.
fn warning_about_method(problem: String) -> Finding {
    Finding {
        is_about_method: true,
        ..Finding::warning(Check::Disclosure, problem)
    }
}
