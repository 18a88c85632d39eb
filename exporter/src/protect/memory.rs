//! Every cell of a table that has left, is pending, or was told to an agent. It is read from the ledger each time,
//! so a request that ends frees its cells by that alone.

use icelock_lakehouse::Table;
use icelock_ledger::{Event, Search, State};
use icelock_trust::{Check, Finding, Report, Result, text};
use serde::{Deserialize, Serialize};

use crate::Exporter;
use crate::inquiry::{Inquiry, Key};

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Told {
    pub inquiry: Inquiry,
    /// Each with, for each figure, whether it was told.
    pub cells: Vec<(Key, Vec<bool>)>,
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
        let mut entries = |event: &str| {
            session.search(&Search {
                table: Some(table.name.to_string()),
                event: Some(event.to_owned()),
                ..Search::default()
            })
        };
        let mut forgotten = Vec::new();
        for recorded in [entries("requested")?, entries("called")?].concat() {
            let (id, told) = match (recorded.entry.event, recorded.entry.request) {
                (Event::Called { told, .. }, _) => (format!("entry {}", recorded.position), told),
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
            let (told, name): (Told, _) = (
                session.annex(&told)?,
                if id.starts_with("E-") { id.clone() } else { format!("an agent's query ({id})") },
            );
            if memory.iter().all(|known| known.told != told) {
                memory.push(Remembered { name, id, has_expired: !table.has_snapshot(told.inquiry.snapshot), told });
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
        // Another engine may expire its snapshots. What was asked is still known, and the nearest rows must serve.
        let (history, mut blurred) = (table.history(), Vec::new());
        for Remembered { name, told, .. } in memory.iter_mut().filter(|known| known.has_expired) {
            told.inquiry.snapshot = history.first().map_or(told.inquiry.snapshot, |oldest| oldest.id);
            blurred.push(name.clone());
        }
        if !blurred.is_empty() {
            let problem = format!(
                "the snapshots that {} read have expired, so small changes since then may show",
                text::clipped(&text::list(blurred))
            );
            let finding = Finding::warning(Check::Disclosure, problem)
                .hint("compare with those releases yourself, and have their snapshots kept from now on");
            report.ran(Check::Disclosure, "the snapshots of earlier releases", [finding]);
        }
        Ok(memory)
    }
}
