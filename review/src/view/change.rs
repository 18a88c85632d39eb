//! What a change would do.

use icelock_base::{Result, text};
use icelock_ledger::{Action, ChangeDossier, Elsewhere, Event, Point, RequestId, Session, State};
use icelock_site::TableName;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Viewer;
use crate::sight::{Contents, Sight};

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

pub(super) fn view(
    session: &mut Session<'_>,
    sight: &Sight<'_>,
    contents: &Contents<'_>,
    change: &ChangeDossier,
) -> Result<Option<ChangeView>> {
    let request = &contents.request;
    let Some(action) = request.action() else { return Ok(None) };
    let mut listed = session
        .history(request.id)?
        .into_iter()
        .filter_map(|recorded| if let Event::Listed(last) = recorded.entry.event { Some(last) } else { None });
    Ok(Some(ChangeView {
        action,
        reason: change.reason.map(|reason| sight.open(session, contents.remark(reason))).transpose()?.flatten(),
        points: contents.points(sight),
        diff: contents.diff(sight),
        deliveries: change.deliveries.clone(),
        elsewhere: listed.next_back().unwrap_or_else(|| change.elsewhere.clone()),
        can_withdraw: request.state == State::Pending
            && matches!(sight.viewer, Viewer::Person(person) if request.is_by(person)),
    }))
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
        let Elsewhere { releases, pending_exports, holds, backups, also_in } = &self.elsewhere;
        let is_purge = self.action == Action::Purge;
        let all = [
            (
                if is_purge { "Releases to recall, or to judge" } else { "Releases that drew on them" },
                text::list(releases),
            ),
            (
                if is_purge { "Waiting exports that it withdraws" } else { "Waiting exports that it stops" },
                text::list(pending_exports),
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
