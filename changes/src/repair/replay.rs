//! Making snapshots again from the vault, by repeating what the ledger says was done to main.

use std::collections::{BTreeMap, BTreeSet};

use icelock_base::{Digest, Result};
use icelock_lakehouse::{Edit, Rebuilder, RowRemover, Table};
use icelock_ledger::{Action, Dossier, Event, Kind, Recorded, Request, RequestId, State};
use icelock_site::TableName;

use super::survey::Survey;
use crate::Changer;
use crate::origin::origin_matcher;

/// What a repair cannot make again.
#[derive(Default)]
pub(super) struct Losses {
    /// The number of rows lost from each snapshot that main, a hold or the release history needs.
    pub rows: BTreeMap<i64, u64>,
    /// The snapshots that are dropped.
    pub snapshots: BTreeSet<i64>,
    /// Main's snapshot, if it has lost metadata. Nothing can then stand in for it, and it cannot be
    /// dropped.
    pub unreadable_main: Option<i64>,
}

/// How a snapshot was made, according to the ledger.
#[derive(Clone, Copy)]
struct Derivation {
    /// The snapshot that it was made from, or `None` for the empty table.
    parent: Option<i64>,
    /// The request that was published. If there is none, the snapshot has the same rows as
    /// `parent`.
    request: Option<RequestId>,
    /// The table's shape at the time.
    shape: Digest,
}

/// The state of one attempt to make a table's broken snapshots again.
struct Replay<'a, 'b> {
    changer: &'a Changer<'a>,
    rebuilder: Rebuilder<'b>,
    derivations: BTreeMap<i64, Derivation>,
    /// Each label that the table has had.
    labels: BTreeSet<String>,
    /// The snapshots that could not be made again.
    failed: BTreeSet<i64>,
}

/// Makes as many of the broken snapshots again as possible. This writes files into `folder` of the
/// table, and commits nothing.
pub(super) fn rebuild_snapshots<'a>(
    changer: &Changer<'_>,
    survey: &'a Survey,
    folder: &'a str,
) -> Result<(Rebuilder<'a>, Losses)> {
    let table = &survey.recorded;
    let commits = changer.ledger.read()?.commits(&table.name, None, None)?;
    let labels = commits
        .iter()
        .filter_map(|recorded| recorded.entry.commit.as_ref())
        .map(|commit| commit.label.clone());
    let mut session = changer.ledger.read()?;
    let drops = session.changes(Action::Drop, Some(&table.name))?;
    let erasures = session.changes(Action::Erase, Some(&table.name))?;
    drop(session);
    let mut replay = Replay {
        changer,
        rebuilder: Rebuilder::new(table, &survey.incomplete_snapshots, folder)?,
        derivations: derivations(&commits, &drops, &erasures),
        labels: labels.collect(),
        failed: BTreeSet::new(),
    };

    let mut needed = changer.exporter.snapshots_in_use(&table.name)?;
    needed.extend(table.holds().values().map(|hold| hold.snapshot));
    needed.extend(table.main());

    let mut losses = Losses::default();
    for snapshot in table.history() {
        let id = snapshot.id;
        if !survey.broken_snapshots.contains_key(&id) {
            continue;
        }
        let is_rebuilt = replay.rebuild(id, table)?;
        if is_rebuilt {
            continue;
        }

        match replay.rebuilder.rows_lost(id, &survey.broken_snapshots)? {
            Some(rows) if needed.contains(&id) => {
                losses.rows.insert(id, rows);
            }
            None if table.main() == Some(id) => losses.unreadable_main = Some(id),
            Some(_) | None => {
                losses.snapshots.insert(id);
            }
        }
    }
    Ok((replay.rebuilder, losses))
}

impl Losses {
    pub fn is_empty(&self) -> bool {
        self.rows.is_empty() && self.snapshots.is_empty() && self.unreadable_main.is_none()
    }

    /// Returns whether a snapshot is lost in part or in whole.
    pub fn affects(&self, snapshot: i64) -> bool {
        self.rows.contains_key(&snapshot)
            || self.snapshots.contains(&snapshot)
            || self.unreadable_main == Some(snapshot)
    }

    /// Returns the snapshots that are replaced by what is left of their rows.
    pub fn partial_snapshots(&self) -> BTreeSet<i64> {
        self.rows.keys().copied().collect()
    }
}

impl Replay<'_, '_> {
    /// Goes back from `target` to a snapshot that is intact, or to the empty table, and repeats
    /// each step from there. Returns whether `target` could be made again.
    fn rebuild(&mut self, target: i64, recorded: &Table) -> Result<bool> {
        let mut to_repeat = Vec::new();
        let mut next = Some(target);
        while let Some(id) = next
            && !self.rebuilder.has_snapshot(id)
        {
            if self.failed.contains(&id) {
                return Ok(false);
            }
            let Some(derivation) = self.derivations.get(&id) else {
                return Ok(false);
            };
            to_repeat.push(id);
            next = derivation.parent;
        }

        for id in to_repeat.into_iter().rev() {
            self.repeat(id)?;

            // The result is compared with what is left of the original, unless the original has
            // expired.
            let mut is_faithful = self.rebuilder.has_snapshot(id);
            if is_faithful && recorded.has_snapshot(id) {
                is_faithful = self.rebuilder.matches_surviving_rows(id)?;
            }
            if !is_faithful {
                self.rebuilder.forget(id);
                self.failed.insert(id);
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Repeats the step that made the snapshot `id`. If the step cannot be repeated, this makes
    /// nothing.
    fn repeat(&mut self, id: i64) -> Result<()> {
        let Derivation {
            parent,
            request,
            shape,
        } = self.derivations[&id];
        let Some(before) = self
            .rebuilder
            .earlier_version(parent, shape, &self.labels)?
        else {
            return Ok(());
        };
        let Some(request_id) = request else {
            return self.rebuilder.rebuild(id, &before, &Edit::compaction());
        };

        let request = self
            .changer
            .ledger
            .read()?
            .request(request_id)?
            .for_table(&before.name);
        let dossier = self.changer.ledger.read()?.dossier(&request)?;
        let edit = match request.id.kind {
            Kind::Import => self.repeat_delivery(&request, &dossier, &before)?,
            Kind::Change => self.repeat_change(&request, &dossier, &before)?,
            Kind::Export => None,
        };

        match edit {
            Some(edit) => self.rebuilder.rebuild(id, &before, &edit),
            None => Ok(()),
        }
    }

    /// Reads a delivery from the vault again, and returns what it did to `before`, if that can be
    /// worked out.
    fn repeat_delivery(
        &mut self,
        request: &Request,
        dossier: &Dossier,
        before: &Table,
    ) -> Result<Option<Edit>> {
        let Some(import) = dossier.import() else {
            return Ok(None);
        };
        let history = self.changer.ledger.read()?.history(request.id)?;
        let Some(shape) = shape_when_written(&history, &before.name) else {
            return Ok(None);
        };

        // A purged delivery is left out. That is impossible for a correction, since the rows it
        // removed are not known.
        if request.state == State::Purged {
            let is_correction = import.effect.is_some();
            return if is_correction {
                Ok(None)
            } else {
                Ok(Some(Edit::compaction()))
            };
        }

        let Some(staged) = self.rebuilder.earlier_version(None, shape, &self.labels)? else {
            return Ok(None);
        };
        let folder = self.rebuilder.folder;
        let Some((written, edit)) = self
            .changer
            .landing
            .rebuild_from_vault(request, dossier, &staged, before, folder)?
        else {
            return Ok(None);
        };
        self.rebuilder.add_files(&written);
        Ok(Some(edit))
    }

    /// Returns what a change did to `before`. Only a retraction can be repeated.
    fn repeat_change(
        &self,
        request: &Request,
        dossier: &Dossier,
        before: &Table,
    ) -> Result<Option<Edit>> {
        let Some(change) = dossier.change() else {
            return Ok(None);
        };
        if request.action() != Some(Action::Retract) {
            return Ok(None);
        }

        let mut retracted = Vec::new();
        for id in &change.deliveries {
            retracted.push(self.changer.ledger.read()?.request(*id)?);
        }

        let matches_origin = origin_matcher(self.changer, &retracted)?;
        let scratch = self.changer.site.layout.scratch();
        let edit = RowRemover::of_origins(&matches_origin, self.rebuilder.folder, &scratch)
            .prepare_edit(before, before.main())?;
        Ok(Some(edit))
    }
}

/// Returns the table's shape when a delivery's rows were written to its branch.
fn shape_when_written(history: &[Recorded], table: &TableName) -> Option<Digest> {
    for pair in history.windows(2).rev() {
        // After a lapse, a delivery is staged again with the same files, under whatever columns the
        // table has by then.
        let follows_lapse = matches!(pair[0].entry.event, Event::Lapsed { .. });
        if !follows_lapse
            && pair[1].entry.table.as_ref() == Some(table)
            && let Event::Staged { staging, .. } = &pair[1].entry.event
            && staging.branch.is_some()
        {
            return Some(staging.shape);
        }
    }
    None
}

/// Works out from a table's commits how each of main's snapshots was made.
fn derivations(
    commits: &[Recorded],
    drops: &[Request],
    erasures: &[Request],
) -> BTreeMap<i64, Derivation> {
    let mut derivations = BTreeMap::new();
    let mut seen = BTreeSet::new();
    let mut main = None;

    for entry in commits.iter().map(|recorded| &recorded.entry) {
        let Some(commit) = &entry.commit else {
            continue;
        };
        let shape = commit.shape;

        for id in commit.made.iter().map(|made| made.snapshot) {
            // A restore or a repair writes a snapshot again, so only the first entry that names it
            // counts.
            if !seen.insert(id) {
                continue;
            }

            let derivation = match &entry.event {
                Event::Published if commit.main == Some(id) => Derivation {
                    parent: main,
                    request: entry.request,
                    shape,
                },
                Event::Maintained(_) => Derivation {
                    parent: main,
                    request: None,
                    shape,
                },
                // Purged deliveries are left out of a replay, so the snapshot that was replaced is
                // cleansed already.
                Event::Cleansed { replaced, .. } => {
                    let Some([old, _]) = replaced.iter().find(|[_, new]| *new == id) else {
                        continue;
                    };
                    // The deletion of a dropped table leaves no row.
                    let is_emptied = drops.iter().any(|drop| Some(drop.id) == entry.request);
                    Derivation {
                        parent: if is_emptied { None } else { Some(*old) },
                        request: None,
                        shape,
                    }
                }
                _ => continue,
            };
            derivations.insert(id, derivation);
        }
        if erasures
            .iter()
            .any(|erasure| Some(erasure.id) == entry.request)
        {
            continue_from_copies(&mut derivations, entry.event.replaced());
        }
        main = commit.main;
    }
    derivations
}

/// Makes an erasure's copies stand for the snapshots that they replaced. The originals of the
/// deliveries that had the key are gone, so a replay must begin at a copy that has their other
/// rows.
fn continue_from_copies(derivations: &mut BTreeMap<i64, Derivation>, replaced: &[[i64; 2]]) {
    for [old, new] in replaced {
        match derivations.get(old).copied() {
            Some(derivation) => derivations.insert(*new, derivation),
            None => derivations.remove(new),
        };
    }
    let copies = BTreeMap::from_iter(replaced.iter().map(|[old, new]| (*old, *new)));
    for derivation in derivations.values_mut() {
        derivation.parent = derivation
            .parent
            .map(|parent| *copies.get(&parent).unwrap_or(&parent));
    }
}
