//! The view of a change, which says what the change would do.

use icelock_base::{Result, text};
use icelock_ledger::{Action, ChangeDossier, Elsewhere, Event, Point, RequestId, Session, State};
use icelock_site::TableName;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::sight::{Contents, Sight};

/// What a change does.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct ChangeView {
    pub action: Action,
    /// The requester's reason. It is null for a change that follows from the configuration.
    pub reason: Option<String>,
    /// The conditions of an erasure, each like `COLUMN=VALUE`. Lists leave this out.
    #[serde(default)]
    pub key: Vec<String>,
    pub points: Vec<Point>,
    /// The diff of the configuration's files.
    pub diff: Vec<String>,
    /// The deliveries that the change retracts or purges, or whose originals an erasure deletes.
    pub deliveries: Vec<RequestId>,
    /// Where else the rows were when the change was asked for or, once it is carried out, where
    /// they were at that time.
    #[serde(flatten)]
    pub elsewhere: Elsewhere,
    pub can_withdraw: bool,
}

impl ChangeView {
    /// Returns a few words that say what the change does, such as `retract I-12`.
    pub fn subject(&self, tables: &[&TableName]) -> String {
        let table = text::list(tables);
        let deliveries = text::list(&self.deliveries);
        match self.action {
            Action::Alter => format!("alter {table}"),
            Action::Retract | Action::Purge => format!("{} {deliveries}", self.action),
            Action::Rollback => format!("roll back {table}"),
            Action::LiftHold => format!("lift a hold on {table}"),
            Action::Repair => format!("repair {table}"),
            Action::Policy => "widen access".to_owned(),
            Action::Erase => format!("erase rows of {table}"),
            Action::Unblock => format!("unblock a key of {table}"),
            Action::Drop | Action::Undrop => format!("{} {table}", self.action),
        }
    }

    /// Returns what the change leaves for people to deal with, as pairs of a heading and a list of
    /// names.
    pub fn leftovers(&self) -> Vec<(&'static str, String)> {
        let Elsewhere {
            releases,
            pending_exports,
            holds,
            backups,
            also_in,
            readers,
        } = &self.elsewhere;
        let mut sections = if matches!(self.action, Action::Purge | Action::Erase) {
            vec![
                ("Releases to recall, or to judge", text::list(releases)),
                (
                    "Waiting exports that it withdraws",
                    text::list(pending_exports),
                ),
                ("Holds that it overrides", holds.join(", ")),
                ("Backups to destroy, or to take again", backups.join(", ")),
                ("Deliveries that may have it too", text::list(also_in)),
                ("People who could have read it", text::list(readers)),
            ]
        } else {
            vec![
                ("Releases that drew on them", text::list(releases)),
                ("Waiting exports that it stops", text::list(pending_exports)),
                ("Holds that still contain them", holds.join(", ")),
                ("Backups to destroy, or to take again", backups.join(", ")),
                ("Deliveries that repeated them", text::list(also_in)),
            ]
        };
        sections.retain(|(_, names)| !names.is_empty());
        sections
    }
}

pub(super) fn change_view(
    session: &mut Session<'_>,
    sight: &Sight<'_>,
    contents: &Contents<'_>,
    change: &ChangeDossier,
) -> Result<Option<ChangeView>> {
    let request = &contents.request;
    let Some(action) = request.action() else {
        return Ok(None);
    };

    // Carrying out the change lists again where else the rows are, and the newest list counts.
    let mut elsewhere = change.elsewhere.clone();
    for recorded in session.history(request.id)? {
        if let Event::Listed(listed) = recorded.entry.event {
            elsewhere = listed;
        }
    }

    let reason = match change.reason {
        Some(annex) => sight.reveal_annex(session, contents.remark(annex))?,
        None => None,
    };
    Ok(Some(ChangeView {
        action,
        reason,
        key: Vec::new(),
        points: contents.points(sight),
        diff: contents.diff(sight),
        deliveries: change.deliveries.clone(),
        elsewhere,
        can_withdraw: request.state == State::Pending && sight.viewer.is_author_of(request),
    }))
}
