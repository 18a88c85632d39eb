//! Making snapshots again from the vault, by repeating what the ledger says was done to main.

use std::collections::{BTreeMap, BTreeSet};

use icelock_base::{Digest, Result};
use icelock_lakehouse::{Edit, Rebuilder, Sieve};
use icelock_ledger::{Action, Event, Kind, Recorded, RequestId, State};

use super::survey::Survey;
use crate::Changer;
use crate::retract::origin_test;

/// What cannot be made again.
#[derive(Default)]
pub(super) struct Losses {
    /// Snapshots that main, a hold or the exports' memory needs, with how many rows each has lost.
    pub rows: BTreeMap<i64, u64>,
    /// Snapshots that are dropped.
    pub snapshots: BTreeSet<i64>,
    /// It has lost metadata, so nothing can stand in for it, and it cannot be dropped.
    pub unreadable_main: Option<i64>,
}

/// How a snapshot came to be.
struct Making {
    from: Option<i64>,
    /// The request that was published. Without one, the snapshot has the rows of `from`.
    request: Option<RequestId>,
    shape: Digest,
}

struct Replay<'a, 'b> {
    changer: &'a Changer<'a>,
    rebuilder: Rebuilder<'b>,
    makings: BTreeMap<i64, Making>,
    /// Each label that the table has had.
    labels: BTreeSet<String>,
    failed: BTreeSet<i64>,
}

/// It writes files into `folder` of the table, and commits nothing.
pub(crate) fn rebuild<'a>(
    changer: &Changer<'_>,
    survey: &'a Survey,
    folder: &'a str,
) -> Result<(Rebuilder<'a>, Losses)> {
    let table = &survey.recorded;
    let commits = changer.ledger.read()?.commits(&table.name, None, None)?;
    let mut replay = Replay {
        changer,
        rebuilder: Rebuilder::new(table, &survey.absent, folder)?,
        makings: makings(&commits),
        labels: commits.iter().flat_map(|recorded| &recorded.entry.commit).map(|commit| commit.label.clone()).collect(),
        failed: BTreeSet::new(),
    };
    let mut needed = changer.exporter.snapshots_in_use(&table.name)?;
    needed.extend(table.holds().values().map(|hold| hold.snapshot).chain(table.main()));
    let mut losses = Losses::default();
    for id in table.history().iter().map(|snapshot| snapshot.id).filter(|id| survey.broken.contains_key(id)) {
        if replay.reach(id, survey)? {
            continue;
        }
        match replay.rebuilder.rows_lost(id, &survey.broken)? {
            Some(rows) if needed.contains(&id) => _ = losses.rows.insert(id, rows),
            None if table.main() == Some(id) => losses.unreadable_main = Some(id),
            _ => _ = losses.snapshots.insert(id),
        }
    }
    Ok((replay.rebuilder, losses))
}

impl Losses {
    pub fn is_empty(&self) -> bool {
        self.rows.is_empty() && self.snapshots.is_empty() && self.unreadable_main.is_none()
    }

    pub fn stand_ins(&self) -> BTreeSet<i64> {
        self.rows.keys().copied().collect()
    }
}

impl Replay<'_, '_> {
    /// Goes back to a snapshot that is intact, or to the empty table, and repeats each step from there.
    fn reach(&mut self, target: i64, survey: &Survey) -> Result<bool> {
        let mut path = Vec::new();
        let mut next = Some(target);
        while let Some(id) = next.filter(|id| !self.rebuilder.has(*id)) {
            let Some(making) = self.makings.get(&id).filter(|_| !self.failed.contains(&id)) else { return Ok(false) };
            path.push(id);
            next = making.from;
        }
        for id in path.into_iter().rev() {
            self.repeat(id)?;
            let is_known = survey.recorded.has_snapshot(id);
            if !self.rebuilder.has(id) || (is_known && !self.rebuilder.agrees_with_what_is_left(id)?) {
                self.rebuilder.forget(id);
                self.failed.insert(id);
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// It makes nothing if the step cannot be repeated.
    fn repeat(&mut self, id: i64) -> Result<()> {
        let Making { from, request, shape } = self.makings[&id];
        let Some(before) = self.rebuilder.as_it_was(from, shape, &self.labels)? else { return Ok(()) };
        let Some(request) = request else { return self.rebuilder.make(id, &before, &Edit::upkeep()) };
        let changer = self.changer;
        let request = changer.ledger.read()?.request(request)?;
        let dossier = changer.ledger.read()?.dossier(&request)?;
        let folder = self.rebuilder.folder;
        let edit = match (request.id.kind, dossier.import(), dossier.change()) {
            (Kind::Import, Some(import), _) => {
                let Some(written_as) = shape_when_written(&changer.ledger.read()?.history(request.id)?) else {
                    return Ok(());
                };
                if request.state == State::Purged {
                    // Which rows a purged correction removed is not known any more.
                    if import.effect.is_some() {
                        return Ok(());
                    }
                    Edit::upkeep()
                } else {
                    let Some(staged) = self.rebuilder.as_it_was(None, written_as, &self.labels)? else {
                        return Ok(());
                    };
                    let Some((written, edit)) = changer.landing.repeat(&request, &dossier, &staged, &before, folder)?
                    else {
                        return Ok(());
                    };
                    self.rebuilder.note(&written);
                    edit
                }
            }
            (Kind::Change, _, Some(change)) if request.action() == Some(Action::Retract) => {
                let retracted = change.deliveries.iter().map(|id| changer.ledger.read()?.request(*id));
                let is_from = origin_test(changer, &retracted.collect::<Result<Vec<_>>>()?)?;
                Sieve::new(&is_from, folder, &changer.site.layout.scratch()).edit(&before, before.main())?
            }
            _ => return Ok(()),
        };
        self.rebuilder.make(id, &before, &edit)
    }
}

/// The table's shape when a delivery's rows were written to its branch. After a lapse it is staged again with the same
/// files, under whatever columns the table has by then.
fn shape_when_written(history: &[Recorded]) -> Option<Digest> {
    history.windows(2).rev().find_map(|pair| match (&pair[0].entry.event, &pair[1].entry.event) {
        (Event::Lapsed { .. }, _) => None,
        (_, Event::Staged { staging, .. }) if staging.branch.is_some() => Some(staging.shape),
        _ => None,
    })
}

/// A restore or a repair writes a snapshot again, so only the first entry that names it counts.
fn makings(commits: &[Recorded]) -> BTreeMap<i64, Making> {
    let mut makings = BTreeMap::new();
    let mut seen = BTreeSet::new();
    let mut main = None;
    for entry in commits.iter().map(|recorded| &recorded.entry) {
        let Some(commit) = &entry.commit else { continue };
        let shape = commit.shape;
        for id in commit.made.iter().map(|made| made.snapshot).filter(|id| seen.insert(*id)) {
            let making = match &entry.event {
                Event::Published if commit.main == Some(id) => Making { from: main, request: entry.request, shape },
                Event::Maintained(_) => Making { from: main, request: None, shape },
                // Purged deliveries are left out of a replay, so the snapshot that was replaced is cleansed already.
                Event::Cleansed { replaced, .. } => {
                    let Some([old, _]) = replaced.iter().find(|[_, new]| *new == id) else { continue };
                    Making { from: Some(*old), request: None, shape }
                }
                _ => continue,
            };
            makings.insert(id, making);
        }
        main = commit.main;
    }
    makings
}
