//! Submitting files for release, and reviewing them one by one.
//!
//! A vote is a reviewer's view of one file. It stands for as long as that file keeps its name and
//! content. The release itself rests on signed approvals of the whole request, as any other does,
//! and those are possible only while no reviewer wants a file changed.

use std::collections::BTreeMap;

use icelock_base::{Digest, Error, FileDigest, Result, text};
use icelock_exporter::pipeline;
pub use icelock_exporter::{SubmissionBody, Upload, require_safe_name};
use icelock_ledger::{
    Entry, Event, Kind, Panel, Request, RequestId, Session, State, Transaction, Verdict, Vote,
};
use icelock_trust::{Person, Role};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::comments::require_message;
use crate::decide::require_unchanged_since_seen;
use crate::exports::begin_export;
use crate::sight::Sight;
use crate::{Caller, Gate, Viewer, Writer};

/// A reviewer's vote on some of a submission's files.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct VoteBody {
    /// The files' names.
    pub files: Vec<String>,
    /// What must change in them, which the requester reads. Without it, they are accepted.
    pub change: Option<String>,
    /// The request's digest, as it was shown. Without it, the vote is refused if the request has
    /// changed since the reviewer may have seen it.
    pub digest: Option<Digest>,
}

/// For each file, the latest vote of each reviewer: `None` accepts it, and a digest is that of an
/// annex which says what must change.
pub(crate) struct Votes(BTreeMap<(String, Digest), BTreeMap<String, Option<Digest>>>);

/// Returns whether a person has a role that may submit files.
pub fn may_submit(person: &Person) -> bool {
    person.is(Role::Analyst) || person.is(Role::Reader)
}

/// Returns the most bytes that any destination takes. Fails, and records that, unless the caller
/// may submit files at all.
pub fn upload_limit(gate: &Gate, caller: &Caller<'_>) -> Result<u64> {
    let taking_files = gate
        .site()
        .destinations
        .values()
        .filter(|destination| destination.files);
    let refusal = match taking_files.map(|destination| destination.max_size).max() {
        Some(bytes) if may_submit(caller.person) => return Ok(bytes),
        Some(_) => Error::refused(format!(
            "{} is neither an analyst nor a reader",
            caller.person.name
        ))
        .hint("have one of them submit the files"),
        None => Error::refused("no destination takes files")
            .hint("have one given the setting `files = true`"),
    };
    gate.refuse(caller.viewer(), "submit", refusal)
}

/// Opens a request to release files, or gives one a new version.
pub fn submit(
    gate: &Writer<'_>,
    caller: &Caller<'_>,
    mut body: SubmissionBody,
    uploads: &[Upload],
) -> Result<RequestId> {
    let person = caller.person;
    upload_limit(gate, caller)?;
    let _request_lock = body
        .revises
        .filter(|id| id.kind == Kind::Export)
        .map(|id| gate.site().layout.lock(id.lock_name()))
        .transpose()?;
    let earlier = body
        .revises
        .map(|id| gate.visible_request(caller.viewer(), id, "submit"))
        .transpose()?;

    let opened = open(gate, caller, &mut body, uploads, earlier.as_ref());
    gate.record_if_refused("submit", person, opened, |entry| Entry {
        request: body.revises,
        ..entry
    })
}

fn open(
    gate: &Writer<'_>,
    caller: &Caller<'_>,
    body: &mut SubmissionBody,
    uploads: &[Upload],
    earlier: Option<&Request>,
) -> Result<RequestId> {
    if let Some(earlier) = earlier {
        if !earlier.is_by(caller.person) {
            let problem = format!(
                "only the person who submitted {} can give it a new version",
                earlier.id
            );
            return Err(Error::refused(problem).hint("submit the files as a request of your own"));
        }
        gate.exporter().complete_revision(earlier, body)?;
    }

    let missing = |what: &'static str, flag: &str| {
        Error::invalid(format!("a submission needs a {what}"))
            .hint(format!("give one with {flag}"))
            .in_field(what)
    };
    let purpose = body.purpose.as_deref().unwrap_or_default();
    let rules = begin_export(gate, purpose)?;
    require_message(purpose, "purpose")?;
    let destination = body
        .destination
        .as_deref()
        .ok_or_else(|| missing("destination", "--to"))?;
    let label = body
        .label
        .as_deref()
        .ok_or_else(|| missing("label", "--label"))?;
    pipeline::export_files(
        &gate.exporter(),
        label,
        body,
        uploads,
        earlier,
        &caller.order(destination, purpose),
        rules,
    )
}

/// Records a reviewer's vote on each of some files.
pub fn vote(gate: &Gate, caller: &Caller<'_>, id: RequestId, body: &VoteBody) -> Result<()> {
    if let Some(change) = &body.change {
        require_message(change, "change")?;
    }
    if body.files.is_empty() {
        return Err(Error::invalid("a vote needs a file").hint("name it"));
    }
    let person = caller.person;
    as_reviewer(gate, caller, id, "vote", |transaction, request| {
        match body.digest {
            Some(seen) if Some(seen) != request.digest => {
                return Err(Error::refused(format!(
                    "{id} has a new version since you looked at it"
                ))
                .hint(format!("look again with `icelock show {id}`")));
            }
            Some(_) => {}
            None => require_unchanged_since_seen(transaction, id, &person.name)?,
        }
        let files = leaving_files(gate, transaction, request, person)?;
        let change = body
            .change
            .as_ref()
            .map(|change| transaction.attach(Some(id), change))
            .transpose()?;
        for name in &body.files {
            let Some(found) = files.iter().find(|candidate| candidate.file.name == *name) else {
                let hint = text::suggest(
                    name,
                    files.iter().map(|candidate| candidate.file.name.as_str()),
                );
                return Err(Error::invalid(format!(
                    "{id} would release no file {:?}",
                    text::clipped(name)
                ))
                .hint(hint));
            };
            if change.is_none() {
                found.require_seen()?;
            }
            let vote = Vote {
                file: found.file.clone(),
                change,
            };
            transaction.append(Entry::about(request, Event::Voted(vote)).by(&person.name))?;
        }
        Ok(())
    })
}

/// Sends a submission back to its requester, who can then give it a new version.
pub fn send_back(gate: &Gate, caller: &Caller<'_>, id: RequestId, reason: &str) -> Result<()> {
    require_message(reason, "reason")?;
    as_reviewer(gate, caller, id, "return", |transaction, request| {
        let reason = transaction.attach(Some(id), &reason)?;
        transaction
            .append(Entry::about(request, Event::Returned { reason }).by(&caller.person.name))
    })
}

/// Runs `act` in a transaction, if the request is a pending submission that the caller reviews. A
/// refusal is recorded.
fn as_reviewer(
    gate: &Gate,
    caller: &Caller<'_>,
    id: RequestId,
    action: &str,
    act: impl FnOnce(&mut Transaction<'_>, &Request) -> Result<()>,
) -> Result<()> {
    let person = caller.person;
    let gate = gate.writer()?;
    let request = gate.visible_request(caller.viewer(), id, action)?;
    let recorded = gate.write(|transaction| {
        let request = transaction.request(id)?;
        if !request.is_submission() || request.state != State::Pending {
            let problem = format!("{id} is not a pending request to release files");
            return Err(Error::refused(problem).hint(format!("see `icelock show {id}`")));
        }
        if request.is_by(person) {
            return Err(Error::refused(format!(
                "{} submitted {id}, and no one reviews their own files",
                person.name
            ))
            .hint("ask another reviewer"));
        }
        Panel::empty(gate.site(), &request)?.require_may_decide(person, Verdict::Reject)?;
        act(transaction, &request)
    });
    gate.record_if_refused(action, person, recorded, |entry| {
        Entry::about(&request, entry.event).by(&person.name)
    })
}

/// Fails if a reviewer wants one of a submission's files changed.
pub(crate) fn require_no_changes_wanted(
    gate: &Gate,
    session: &mut Session<'_>,
    request: &Request,
) -> Result<()> {
    let dossier = session.dossier(request)?;
    let Some(submission) = dossier.submission() else {
        return Ok(());
    };
    let votes = Votes::read(gate, session, request)?;
    for file in submission.leaving() {
        if let Some((reviewer, _)) = votes.on(file).find(|(_, change)| change.is_some()) {
            let id = request.id;
            return Err(
                Error::refused(format!("{reviewer} wants {} changed", file.name)).hint(format!(
                    "send it back with `icelock return {id}`, or have {reviewer} accept that file"
                )),
            );
        }
    }
    Ok(())
}

/// An approval accepts each file on which its reviewer has not voted. A file that has classified
/// values is never accepted in passing.
pub(crate) fn accept_remaining_files(
    gate: &Gate,
    transaction: &mut Transaction<'_>,
    request: &Request,
    person: &Person,
) -> Result<()> {
    let votes = Votes::read(gate, transaction, request)?;
    for candidate in leaving_files(gate, transaction, request, person)? {
        candidate.require_seen()?;
        let Candidate {
            file,
            has_classified_values,
            ..
        } = candidate;
        if votes
            .on(&file)
            .any(|(reviewer, _)| *reviewer == person.name)
        {
            continue;
        }
        if has_classified_values {
            let hint = format!(
                "if they are there by chance, accept that file by itself first: `icelock vote {} FILE --accept`",
                request.id
            );
            return Err(
                Error::refused(format!("{} has values of a classified column", file.name))
                    .hint(hint),
            );
        }
        transaction.append(
            Entry::about(request, Event::Voted(Vote { file, change: None })).by(&person.name),
        )?;
    }
    Ok(())
}

/// A file that would leave, as one reviewer meets it.
struct Candidate {
    file: FileDigest,
    is_seen: bool,
    has_classified_values: bool,
}

impl Candidate {
    fn require_seen(&self) -> Result<()> {
        if self.is_seen {
            return Ok(());
        }
        Err(Error::refused(format!(
            "you may not see {}, so you cannot accept it",
            self.file.name
        ))
        .hint("ask for a change, or leave it to a reviewer who is cleared for what it holds"))
    }
}

fn leaving_files(
    gate: &Gate,
    session: &mut Session<'_>,
    request: &Request,
    person: &Person,
) -> Result<Vec<Candidate>> {
    let sight = Sight::new(gate.site(), Viewer::Person(person));
    let files = gate
        .contents(session, request)?
        .submitted_files(&sight, session)?;
    let leaving = files
        .into_iter()
        .filter(|visible| !visible.file.is_supporting);
    let candidates = leaving.map(|visible| Candidate {
        is_seen: visible.screened.is_some(),
        has_classified_values: visible
            .screened
            .is_some_and(|screened| !screened.hits.is_empty()),
        file: visible.file.typed.file,
    });
    Ok(candidates.collect())
}

impl Votes {
    /// Reads the votes on every version of a request. While it waits, only those count whose
    /// reviewers may still decide it.
    pub fn read(gate: &Gate, session: &mut Session<'_>, request: &Request) -> Result<Self> {
        let site = gate.site();
        let panel = Panel::empty(site, request)
            .ok()
            .filter(|_| request.is_open());
        let counts = |name: &String| {
            panel.as_ref().is_none_or(|panel| {
                site.people
                    .get(name)
                    .is_some_and(|person| panel.require_may_decide(person, Verdict::Reject).is_ok())
            })
        };
        let mut votes = Self(BTreeMap::new());
        for recorded in session.history(request.id)? {
            if let (Event::Voted(Vote { file, change }), Some(reviewer)) =
                (recorded.entry.event, recorded.entry.actor)
                && counts(&reviewer)
            {
                votes
                    .0
                    .entry((file.name, file.digest))
                    .or_default()
                    .insert(reviewer, change);
            }
        }
        Ok(votes)
    }

    pub fn on(
        &self,
        file: &FileDigest,
    ) -> impl Iterator<Item = (&String, &Option<Digest>)> + use<'_> {
        self.0
            .get(&(file.name.clone(), file.digest))
            .into_iter()
            .flatten()
    }
}
