//! Every cell of a table that has left, is pending, was told to an agent, or was shown to someone who may not see its
//! rows. It is read from the ledger each time, so a request that ends unseen frees its cells by that alone.

use std::collections::BTreeSet;

use icelock_base::{Check, Digest, Finding, Report, Result, text};
use icelock_lakehouse::Table;
use icelock_ledger::{Event, EventKind, ExportDossier, Kind, Recorded, Request, RequestId, Search, Session, State};
use icelock_site::TableName;
use serde::{Deserialize, Serialize};

use super::purged::PurgedGroup;
use crate::Exporter;
use crate::inquiry::{Inquiry, Key};

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct ReleasedCells {
    pub inquiry: Inquiry,
    /// Each with, for each figure, whether it was told.
    pub cells: Vec<(Key, Vec<bool>)>,
    /// Its snapshot only comes near the one that was read.
    pub is_approximate: bool,
    /// What purges have taken out of its cells.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub purged: Vec<PurgedGroup>,
    /// The purges for which that is complete.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub purges: BTreeSet<RequestId>,
}

pub struct Remembered {
    /// As a reviewer is told of it.
    pub name: String,
    /// As `forget` names it.
    pub id: String,
    pub has_expired: bool,
    pub told: ReleasedCells,
    /// The annexes that have this, but for those of exports that may yet end unseen.
    pub lasting_annexes: Vec<Digest>,
}

/// One entry by which cells were told.
struct Telling {
    id: String,
    annex: Digest,
    is_lasting: bool,
}

impl ReleasedCells {
    pub fn new(inquiry: Inquiry, cells: Vec<(Key, Vec<bool>)>) -> Self {
        Self { inquiry, cells, is_approximate: false, purged: Vec::new(), purges: BTreeSet::new() }
    }
}

impl Exporter<'_> {
    pub(crate) fn recall(&self, table: &Table, report: &mut Report) -> Result<Vec<Remembered>> {
        let (mut session, mut memory) = (self.ledger.read()?, Vec::<Remembered>::new());
        let (replaced, mut forgotten) = (session.replaced(&table.name)?, Vec::new());
        let diminished = session.diminished(&table.name)?;
        let former_names = table.former_names();
        for Telling { id, annex, is_lasting } in self.tellings(&mut session, &table.name)? {
            if self.site.exports.forget.contains(&id) {
                forgotten.push(id);
                continue;
            }
            let Some(mut told) = session.kept::<ReleasedCells>(&annex)? else { continue };
            told.inquiry.follow_renames(&former_names);
            if diminished.get(&told.inquiry.snapshot).is_some_and(|changes| !changes.is_subset(&told.purges)) {
                told.is_approximate = true;
                told.assume_that_every_cell_lost_rows();
            }
            told.inquiry.snapshot = replaced.get(&told.inquiry.snapshot).copied().unwrap_or(told.inquiry.snapshot);
            let lasting_annexes = Vec::from_iter(is_lasting.then_some(annex));
            match memory.iter_mut().find(|known| known.told == told) {
                Some(known) => known.lasting_annexes.extend(lasting_annexes),
                None => memory.push(Remembered {
                    name: if id.starts_with("entry ") { format!("an agent's query ({id})") } else { id.clone() },
                    id,
                    has_expired: told.is_approximate || !table.has_snapshot(told.inquiry.snapshot),
                    told,
                    lasting_annexes,
                }),
            }
        }
        for (version, known) in memory.iter_mut().filter(|known| !known.told.purged.is_empty()).enumerate() {
            known.told.inquiry.version = Some(version);
        }
        if !forgotten.is_empty() {
            let problem = format!(
                "it is not protected against {}, as the site's `forget` says",
                text::clipped(&text::list(forgotten))
            );
            report.record_check(Check::Disclosure, "what the site has chosen to forget", [on_method(problem)]);
        }
        // Snapshots expire, and a purge changes them. What was asked is still known, and the nearest rows must serve.
        let (history, mut blurred) = (table.history(), Vec::new());
        for Remembered { name, told, .. } in memory.iter_mut().filter(|known| known.has_expired) {
            if !table.has_snapshot(told.inquiry.snapshot) {
                told.inquiry.snapshot = history.first().map_or(told.inquiry.snapshot, |oldest| oldest.id);
            }
            blurred.push(name.clone());
        }
        if !blurred.is_empty() {
            let problem = format!(
                "the snapshots that {} read have expired, lost rows to a purge or a repair, or were not restored, so they are protected less exactly",
                text::clipped(&text::list(blurred))
            );
            let finding = on_method(problem).hint(
                "compare with those releases yourself; agents are refused until `forget` under [exports] names them",
            );
            report.record_check(Check::Disclosure, "the snapshots of earlier releases", [finding]);
        }
        Ok(memory)
    }

    /// Those of a table that the memory needs, and that no hold keeps: of waiting exports, and of what agents were told.
    pub fn snapshots_in_use(&self, table: &TableName) -> Result<BTreeSet<i64>> {
        let (mut session, mut used) = (self.ledger.read()?, Vec::new());
        let mut exports = session.awaiting(Kind::Export)?;
        for id in
            session.all(EventKind::Requested, Some(table))?.into_iter().filter_map(|recorded| recorded.entry.request)
        {
            let request = session.request(id)?;
            if request.was_given_up()
                && !self.site.exports.forget.contains(&id.to_string())
                && let Some(export) = session.dossier(&request)?.export()
                && self.was_disclosed(&mut session, &request, export)?
            {
                exports.push(request);
            }
        }
        for request in exports {
            used.extend(request.snapshot.filter(|_| request.table.as_ref() == Some(table)));
            used.extend(session.dossier(&request)?.export().and_then(|export| export.joined.get(table)));
        }
        for Recorded { position, entry, .. } in
            [session.all(EventKind::Called, Some(table))?, session.all(EventKind::Recalled, Some(table))?].concat()
        {
            let name = match entry.event {
                Event::Called { told: Some(_), .. } => format!("entry {position}"),
                Event::Recalled { name, .. } => name,
                _ => continue,
            };
            used.extend(entry.snapshot.filter(|_| !self.site.exports.forget.contains(&name)));
        }
        let replaced = session.replaced(table)?;
        Ok(used.into_iter().map(|snapshot| replaced.get(&snapshot).copied().unwrap_or(snapshot)).collect())
    }

    /// Whether an export's figures were shown, under review, to someone who may not see the rows behind them.
    pub(crate) fn was_disclosed(
        &self,
        session: &mut Session<'_>,
        request: &Request,
        export: &ExportDossier,
    ) -> Result<bool> {
        let views = Search { request: Some(request.id), event: Some(EventKind::Viewed), ..Search::default() };
        let discloses = |Recorded { entry, .. }: &Recorded| match entry.event {
            Event::Viewed { disclosed: Some(disclosed), .. } => disclosed,
            // Version 0.1.0 did not record it, so today's clearance must tell.
            _ => {
                let viewer = entry.actor.as_ref().and_then(|name| self.site.people.get(name));
                let is_cleared = viewer
                    .zip(self.source_label(request, export))
                    .is_some_and(|(viewer, label)| viewer.clearance.covers(&label));
                export.source_label.is_none() && entry.actor != request.by && !is_cleared
            }
        };
        Ok(request.state != State::Quarantined && session.search(&views)?.iter().any(discloses))
    }

    fn tellings(&self, session: &mut Session<'_>, table: &TableName) -> Result<Vec<Telling>> {
        let mut tellings = Vec::new();
        for id in
            session.all(EventKind::Requested, Some(table))?.into_iter().filter_map(|recorded| recorded.entry.request)
        {
            let request = session.request(id)?;
            let dossier = session.dossier(&request)?;
            let Some((export, annex)) = dossier.export().and_then(|export| Some((export, export.told?))) else {
                continue;
            };
            let is_lasting = request.has_begun_to_leave() || self.was_disclosed(session, &request, export)?;
            if is_lasting || !request.was_given_up() {
                tellings.push(Telling { id: id.to_string(), annex, is_lasting });
            }
        }
        for Recorded { position, entry, .. } in
            [session.all(EventKind::Called, Some(table))?, session.all(EventKind::Recalled, Some(table))?].concat()
        {
            match entry.event {
                Event::Called { told: Some(annex), .. } => {
                    tellings.push(Telling { id: format!("entry {position}"), annex, is_lasting: true })
                }
                Event::Recalled { name, told } => tellings.push(Telling { id: name, annex: told, is_lasting: true }),
                _ => {}
            }
        }
        Ok(tellings)
    }
}

/// Every reviewer is told, since it says nothing about any row.
fn on_method(problem: String) -> Finding {
    Finding { is_about_method: true, ..Finding::warning(Check::Disclosure, problem) }
}
