//! The messages on a request that one viewer may read, and what else they may do about it.

use chrono::{DateTime, Utc};
use icelock_base::Result;
use icelock_ledger::{Action, Event, Kind, Panel, Recorded, Request, Session, State, Verdict};
use icelock_trust::Role;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Offers;
use super::request::{Depth, has_yet_to_decide};
use crate::changes::may_propose;
use crate::comments::{Side, side_of};
use crate::sight::{Contents, Sight};
use crate::{Gate, Viewer};

/// One message between a reviewer and a request's author.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct CommentView {
    pub by: String,
    /// The reviewer whose conversation it belongs to. It is null for a message to all reviewers.
    pub reviewer: Option<String>,
    pub at: DateTime<Utc>,
    /// It is null in a list, above the viewer's clearance, and once it is erased.
    pub text: Option<String>,
}

impl CommentView {
    /// Says whom the message was written to.
    pub fn addressee(&self) -> &str {
        match &self.reviewer {
            Some(reviewer) if *reviewer == self.by => "the author",
            Some(reviewer) => reviewer,
            None => "all reviewers",
        }
    }
}

/// Returns a request's messages. A reviewer who may yet decide gets none of another's conversation.
pub(super) fn comments(
    session: &mut Session<'_>,
    sight: &Sight<'_>,
    contents: &Contents<'_>,
    history: &[Recorded],
    depth: Depth,
) -> Result<Vec<CommentView>> {
    let viewer = sight.viewer;
    let request = &contents.request;
    // A quarantined delivery can come to its reviewers yet.
    let may_review_later = request.state == State::Quarantined
        && matches!(viewer, Viewer::Person(person)
            if person.is(Role::Reviewer) || !person.lent.is_empty());
    let is_blind = (may_review_later || has_yet_to_decide(viewer, request, history))
        && !viewer.is_author_of(request);

    let mut views = Vec::new();
    for Recorded { entry, time, .. } in history {
        let Event::Commented { text, reviewer } = &entry.event else {
            continue;
        };
        if is_blind && reviewer.is_some() && reviewer.as_deref() != viewer.name() {
            continue;
        }
        let text = match depth {
            Depth::Whole => {
                sight.reveal_annex(session, contents.comment(sight, *text, reviewer.as_deref()))?
            }
            Depth::Brief => None,
        };
        views.push(CommentView {
            by: entry.actor.clone().unwrap_or_default(),
            reviewer: reviewer.clone(),
            at: *time,
            text,
        });
    }
    Ok(views)
}

/// Returns what a viewer may do about a request. Each operation checks this again.
pub(super) fn offers(
    gate: &Gate,
    session: &mut Session<'_>,
    viewer: Viewer<'_>,
    contents: &Contents<'_>,
) -> Result<Offers> {
    let request = &contents.request;
    let Viewer::Person(person) = viewer else {
        return Ok(Offers::default());
    };
    if request.concealed_by().is_some() {
        return Ok(Offers::default());
    }

    let side = side_of(gate.site(), person, request).filter(|_| contents.open_purge.is_none());
    let mut offers = Offers {
        ask: side == Some(Side::Reviewer),
        answer: side == Some(Side::Author),
        ..Offers::default()
    };
    if request.id.kind != Kind::Import {
        return Ok(offers);
    }
    if let Ok(panel) = Panel::empty(gate.site(), request) {
        offers.waive = request.state == State::Quarantined
            && panel.require_may_decide(person, Verdict::Approve).is_ok();
        offers.waive_personally = panel.needs_personal_signatures();
    }
    offers.reopen = request.state == State::Rejected && side == Some(Side::Reviewer);
    if request.state == State::Published {
        offers.retraction = open_retraction(session, request)?
            .filter(|change| viewer.sees_request(gate.site(), change))
            .map(|change| change.id);
        offers.retract = offers.retraction.is_none()
            && may_propose(gate.site(), person, std::slice::from_ref(request));
    }
    Ok(offers)
}

fn open_retraction(session: &mut Session<'_>, delivery: &Request) -> Result<Option<Request>> {
    for change in session.pending_or_approved(Kind::Change)? {
        if change.action() == Some(Action::Retract)
            && session
                .dossier(&change)?
                .change()
                .is_some_and(|dossier| dossier.deliveries.contains(&delivery.id))
        {
            return Ok(Some(change));
        }
    }
    Ok(None)
}
