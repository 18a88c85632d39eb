//! Every cell of a table that has left, is pending, or was told to an agent. It is read from the ledger each time,
//! so a request that ends frees its cells by that alone.

use std::collections::BTreeSet;

use icelock_lakehouse::Table;
use icelock_ledger::{Event, Kind, Recorded, Session, State};
use icelock_site::TableName;
use icelock_trust::{Check, Finding, Report, Result, text};
use serde::{Deserialize, Serialize};

use crate::Exporter;
use crate::inquiry::{Inquiry, Key};

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Told {
    pub inquiry: Inquiry,
    /// Each with, for each figure, whether it was told.
    pub cells: Vec<(Key, Vec<bool>)>,
    /// Its snapshot only comes near the one that was read.
    pub is_approximate: bool,
}

pub struct Remembered {
    /// As a reviewer is told of it.
    pub name: String,
    /// As `forget` names it.
    pub id: String,
    pub has_expired: bool,
    pub told: Told,
}

impl Exporter<'_> {
    pub(crate) fn recall(&self, table: &Table, report: &mut Report) -> Result<Vec<Remembered>> {
        let (mut session, mut memory) = (self.ledger.read()?, Vec::<Remembered>::new());
        let (replaced, mut forgotten) = (session.replaced(&table.name)?, Vec::new());
        let diminished = session.diminished(&table.name)?;
        let former_names = table.former_names();
        for recorded in tellings(&mut session, &table.name)? {
            let (id, told) = match (recorded.entry.event, recorded.entry.request) {
                (Event::Called { told, .. }, _) => (format!("entry {}", recorded.position), told),
                (Event::Recalled { name, told }, _) => (name, Some(told)),
                (_, Some(id)) => {
                    let request = session.request(id)?;
                    let has_ended = matches!(
                        request.state,
                        State::Quarantined | State::Rejected | State::Withdrawn | State::Expired
                    );
                    (
                        id.to_string(),
                        if has_ended {
                            None
                        } else {
                            session.dossier(&request)?.export().and_then(|export| export.told)
                        },
                    )
                }
                _ => continue,
            };
            let Some(told) = told else { continue };
            if self.site.exports.forget.contains(&id) {
                forgotten.push(id);
                continue;
            }
            let mut told: Told = session.annex(&told)?;
            told.inquiry.follow_renames(&former_names);
            let name = if id.starts_with("entry ") { format!("an agent's query ({id})") } else { id.clone() };
            if let Some(purged) = replaced.get(&told.inquiry.snapshot) {
                told.is_approximate |= diminished.contains(&told.inquiry.snapshot);
                told.inquiry.snapshot = *purged;
            }
            if memory.iter().all(|known| known.told != told) {
                memory.push(Remembered {
                    name,
                    id,
                    has_expired: told.is_approximate || !table.has_snapshot(told.inquiry.snapshot),
                    told,
                });
            }
        }
        if !forgotten.is_empty() {
            let problem = format!(
                "it is not protected against {}, as the site's `forget` says",
                text::clipped(&text::list(forgotten))
            );
            report.ran(
                Check::Disclosure,
                "what the site has chosen to forget",
                [Finding::warning(Check::Disclosure, problem)],
            );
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
                "the snapshots that {} read have expired, lost rows to a purge or a repair, or were not restored, so small changes since then may show",
                text::clipped(&text::list(blurred))
            );
            let finding = Finding::warning(Check::Disclosure, problem)
                .hint("compare with those releases yourself, and have their snapshots kept from now on");
            report.ran(Check::Disclosure, "the snapshots of earlier releases", [finding]);
        }
        Ok(memory)
    }

    /// Those of a table that the memory needs, and that no hold keeps: of waiting exports, and of what agents were told.
    pub fn snapshots_in_use(&self, table: &TableName) -> Result<BTreeSet<i64>> {
        let (mut session, mut used) = (self.ledger.read()?, Vec::new());
        for request in session.awaiting(Kind::Export)? {
            used.extend(request.snapshot.filter(|_| request.table.as_ref() == Some(table)));
            used.extend(session.dossier(&request)?.export().and_then(|export| export.joined.get(table)));
        }
        for Recorded { position, entry, .. } in
            [session.all("called", Some(table))?, session.all("recalled", Some(table))?].concat()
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
}

/// The entries by which anything of a table was asked for, or told.
fn tellings(session: &mut Session<'_>, table: &TableName) -> Result<Vec<Recorded>> {
    Ok(["requested", "called", "recalled"]
        .map(|event| session.all(event, Some(table)))
        .into_iter()
        .collect::<Result<Vec<_>>>()?
        .concat())
}
