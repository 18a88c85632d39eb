//! Messages between a request's reviewers and its author.
//!
//! Each reviewer has a conversation of their own with the author. A reviewer who has yet to decide
//! sees no other, so that each still makes up their own mind.

use icelock_base::{Error, Result, clock, text};
use icelock_ledger::{Entry, Event, Panel, Request, RequestId, Session, Verdict};
use icelock_site::Site;
use icelock_trust::Person;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Caller, Gate};

const MAX_CHARACTERS: usize = 4000;

/// The value of `to` that sends an author's message to every reviewer.
pub const ALL_REVIEWERS: &str = "all";

/// A message on a request.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CommentBody {
    pub text: String,
    /// For the request's author, the reviewer to answer, or `all`. The default is the reviewer who
    /// wrote last, or all if none has.
    pub to: Option<String>,
}

/// The side on which someone takes part in a request's conversations.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Side {
    /// They asked for the request, or sign for its feed.
    Author,
    Reviewer,
}

/// Records a message. A refusal is recorded too.
pub fn comment(gate: &Gate, caller: &Caller<'_>, id: RequestId, body: &CommentBody) -> Result<()> {
    require_message(&body.text, "text")?;
    let person = caller.person;
    let gate = gate.recorder()?;
    let request = gate.visible_request(caller.viewer(), id, "comment")?;
    let recorded = gate.write(|transaction| {
        let request = transaction.request(id)?;
        if let Some(purge) = request
            .concealed_by()
            .or(gate.contents(transaction, &request)?.open_purge)
        {
            return Err(Error::refused(format!(
                "nothing can be written about {id}, because of the purge {purge}"
            ))
            .hint("write on the purge instead"));
        }
        let reviewer = match side_of(gate.site(), person, &request) {
            Some(Side::Author) => addressee(transaction, id, body.to.as_deref())?,
            Some(Side::Reviewer) if body.to.is_none() => Some(person.name.clone()),
            Some(Side::Reviewer) => {
                return Err(Error::invalid(
                    "a reviewer's message always goes to the request's author",
                )
                .hint("name no one")
                .in_field("to"));
            }
            None => {
                return Err(Error::refused(format!(
                    "{} is neither an author nor a reviewer of {id}",
                    person.name
                ))
                .hint("have one of them write"));
            }
        };
        let text = transaction.attach(Some(id), &body.text)?;
        transaction
            .append(Entry::about(&request, Event::Commented { text, reviewer }).by(&person.name))
    });
    gate.record_if_refused("comment", person, recorded, |entry| {
        Entry::about(&request, entry.event).by(&person.name)
    })
}

/// Someone who may both sign for a feed and review it counts as a reviewer, except of what they
/// sent themselves.
pub(crate) fn side_of(site: &Site, person: &Person, request: &Request) -> Option<Side> {
    if request.is_by(person) {
        return Some(Side::Author);
    }
    if Panel::empty(site, request)
        .is_ok_and(|panel| panel.require_may_decide(person, Verdict::Reject).is_ok())
    {
        return Some(Side::Reviewer);
    }
    let feed = site.feeds.get(request.import()?.feed.as_ref()?)?;
    if feed.has_signer(person, clock::now()) {
        Some(Side::Author)
    } else {
        None
    }
}

/// Fails if a message is blank or too long.
pub(crate) fn require_message(message: &str, field: &'static str) -> Result<()> {
    if message.trim().is_empty() {
        return Err(Error::invalid("the message is empty")
            .hint("write something")
            .in_field(field));
    }
    if message.chars().count() > MAX_CHARACTERS {
        return Err(Error::invalid(format!(
            "the message has more than {}",
            text::counted(MAX_CHARACTERS, "character")
        ))
        .hint("shorten it")
        .in_field(field));
    }
    Ok(())
}

/// Returns the reviewer to whom an author's message goes, or `None` if it goes to all.
fn addressee(session: &mut Session<'_>, id: RequestId, to: Option<&str>) -> Result<Option<String>> {
    let mut writers = Vec::new();
    for recorded in session.history(id)? {
        if let Event::Commented {
            reviewer: Some(reviewer),
            ..
        } = recorded.entry.event
            && recorded.entry.actor.as_ref() == Some(&reviewer)
        {
            writers.retain(|earlier| *earlier != reviewer);
            writers.push(reviewer);
        }
    }
    match to {
        None => Ok(writers.pop()),
        Some(name) if writers.iter().any(|writer| writer == name) => Ok(Some(name.to_owned())),
        Some(ALL_REVIEWERS) => Ok(None),
        Some(name) => {
            let choices = writers.iter().map(String::as_str).chain([ALL_REVIEWERS]);
            Err(Error::invalid(format!(
                "no reviewer {:?} has written on {id}",
                text::clipped(name)
            ))
            .hint(text::suggest(name, choices))
            .in_field("to"))
        }
    }
}
