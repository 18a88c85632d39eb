//! What a change would do, and what a correction would.

use icelock_exporter::Sheet;
use icelock_lakehouse::Difference;
use icelock_ledger::{Action, ChangeDossier, Dossier, Elsewhere, Event, Point, Request, RequestId, Session, State};
use icelock_site::TableName;
use icelock_trust::{Result, text};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Gate, Viewer};

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct ChangeView {
    pub action: Action,
    /// The requester's. Null for one that follows from the configuration.
    pub reason: Option<String>,
    pub points: Vec<Point>,
    /// Of the configuration's files.
    pub diff: Vec<String>,
    /// Those that it retracts or purges.
    pub deliveries: Vec<RequestId>,
    /// As it was when the change was asked for and, once that is carried out, as it was then.
    #[serde(flatten)]
    pub elsewhere: Elsewhere,
    pub can_withdraw: bool,
}

impl Gate {
    pub(super) fn change_view(
        &self,
        session: &mut Session<'_>,
        viewer: Viewer<'_>,
        request: &Request,
        change: &ChangeDossier,
    ) -> Result<Option<ChangeView>> {
        let Some(action) = request.action else { return Ok(None) };
        let mut listed = session
            .history(request.id)?
            .into_iter()
            .filter_map(|recorded| if let Event::Listed(last) = recorded.entry.event { Some(last) } else { None });
        Ok(Some(ChangeView {
            action,
            reason: change.reason.map(|reason| session.annex(&reason)).transpose()?,
            points: change.points.clone(),
            diff: change.diff.clone(),
            deliveries: change.deliveries.clone(),
            elsewhere: listed.next_back().unwrap_or_else(|| change.elsewhere.clone()),
            can_withdraw: request.state == State::Pending
                && matches!(viewer, Viewer::Person(person) if request.is_by(person)),
        }))
    }

    /// They show older deliveries' rows too, so a purge in their table hides them.
    pub(super) fn difference(
        &self,
        session: &mut Session<'_>,
        viewer: Viewer<'_>,
        request: &Request,
        dossier: &Dossier,
    ) -> Result<Option<Sheet>> {
        let Some(annex) = dossier.import().and_then(|import| import.difference) else {
            return Ok(None);
        };
        let Some(Difference { columns, samples, .. }) = session.kept(&annex)? else { return Ok(None) };
        if request.table.as_ref().map(|table| session.open_purge(table)).transpose()?.flatten().is_some() {
            return Ok(None);
        }
        let shown = Vec::from_iter(columns.iter().map(|column| self.sees_values(viewer, request, dossier, column)));
        let row = |(what, cells): (String, Vec<Option<String>>)| {
            [Some(what)]
                .into_iter()
                .chain(
                    cells
                        .into_iter()
                        .zip(&shown)
                        .map(|(cell, is_shown)| if *is_shown { cell } else { Some("[masked]".to_owned()) }),
                )
                .collect()
        };
        let sheet = Sheet {
            rows: samples.into_iter().map(row).collect(),
            columns: [String::new()].into_iter().chain(columns).collect(),
        };
        Ok(Some(sheet).filter(|sheet| !sheet.rows.is_empty()))
    }
}

impl ChangeView {
    /// `retract I-12`.
    pub fn subject(&self, table: Option<&TableName>) -> String {
        let (table, deliveries) = (text::or_blank(table), text::list(&self.deliveries));
        match self.action {
            Action::Alter => format!("alter {table}"),
            Action::Retract | Action::Purge => format!("{} {deliveries}", self.action),
            Action::Rollback => format!("roll back {table}"),
            Action::LiftHold => format!("lift a hold on {table}"),
            Action::Repair => format!("repair {table}"),
            Action::Policy => "widen access".to_owned(),
        }
    }

    /// What is left for people to see to, each under what it is.
    pub fn leftovers(&self) -> Vec<(&'static str, String)> {
        let Elsewhere { releases, holds, backups, also_in } = &self.elsewhere;
        let is_purge = self.action == Action::Purge;
        let all = [
            (
                if is_purge { "Releases to recall, or to judge" } else { "Releases that drew on them" },
                text::list(releases),
            ),
            (if is_purge { "Holds that it overrides" } else { "Holds that still contain them" }, holds.join(", ")),
            ("Backups to destroy, or to take again", backups.join(", ")),
            (
                if is_purge { "Deliveries that may have it too" } else { "Deliveries that repeated them" },
                text::list(also_in),
            ),
        ];
        all.into_iter().filter(|(_, names)| !names.is_empty()).collect()
    }
}
