//! Replays the whole log, trusting nothing in the database but the site's signature.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use icelock_trust::{Digest, Error, ErrorKind, Result, text};
use serde::de::IgnoredAny;

use crate::merkle::Frontier;
use crate::read::parse_entry;
use crate::store::{Argument, from_json};
use crate::write::{RequestRow, request_row};
use crate::{Checkpoint, Decision, Dossier, Event, Ledger, Policy, Recorded, Request, RequestId, Session, Verdict};

const PAGE: u64 = 2000;

/// What [`Ledger::verify`] went through, and what is wrong.
#[derive(Debug, Default)]
pub struct Verified {
    pub entries: u64,
    pub checkpoints: usize,
    pub decisions: usize,
    /// As the entries have them.
    pub requests: BTreeMap<RequestId, Request>,
    pub problems: Vec<String>,
}

impl Ledger {
    /// Checks the tree against its signed head, the stored checkpoints and `outside`; every step against the
    /// transition table; every decision's signature; and all that is derived from the entries.
    /// `visit` sees each entry in order.
    pub fn verify(&self, outside: Option<&Checkpoint>, mut visit: impl FnMut(&Recorded)) -> Result<Verified> {
        let mut replay = Replay {
            session: self.read()?,
            verified: Verified::default(),
            policies: HashMap::new(),
            approvers: HashMap::new(),
        };
        let mut checkpoints = replay.checkpoints(outside)?;
        let mut frontier = Frontier::default();
        let mut first = i64::MIN;
        loop {
            let sql = "SELECT position, time_ms, body FROM entries WHERE position >= $1 ORDER BY position LIMIT $2";
            let page = replay
                .session
                .rows::<(i64, i64, String)>(sql, vec![Argument::number(first), Argument::number(PAGE)])?;
            let Some(last) = page.last().map(|row| row.0) else { break };
            let mut terms = replay.terms(first, last)?;
            for (position, time_ms, body) in page {
                frontier.push(body.as_bytes());
                for (name, checkpoint) in checkpoints.remove(&frontier.size()).unwrap_or_default() {
                    if checkpoint.root != frontier.root() {
                        replay.problem(format!(
                            "the first {} are not those that {name} signed",
                            text::counted(frontier.size(), "entry")
                        ));
                    }
                }
                let Some(recorded) = replay.note(format_args!("entry {position}"), parse_entry(&body))? else {
                    continue;
                };
                if recorded.position.cast_signed() != position
                    || recorded.time.timestamp_millis() != time_ms
                    || terms.remove(&position).unwrap_or_default() != recorded.entry.terms()
                {
                    replay.problem(format!("entry {position} is not indexed as it reads, so a search could miss it"));
                }
                let step = replay.step(&recorded);
                replay.note(format_args!("entry {position}"), step)?;
                visit(&recorded);
            }
            let Some(next) = last.checked_add(1) else { break };
            first = next;
        }
        replay.verified.entries = frontier.size();
        for (name, checkpoint) in checkpoints.into_values().flatten() {
            let (had, has) = (text::counted(checkpoint.size, "entry"), frontier.size());
            replay.problem(format!("the ledger was cut back: {name} signed {had}, and it now has {has}"));
        }
        if let Ok((_, head)) = replay.session.head()
            && head.size < frontier.size()
        {
            replay.problem(format!("the entries from {} on were added without the site's signature", head.size));
        }
        replay.compare_requests()?;
        Ok(replay.verified)
    }
}

struct Replay<'a> {
    session: Session<'a>,
    verified: Verified,
    /// By the digest of the configuration.
    policies: HashMap<Digest, Policy>,
    /// The people who validly approved each request.
    approvers: HashMap<RequestId, BTreeSet<String>>,
}

impl Replay<'_> {
    fn checkpoints(&mut self, outside: Option<&Checkpoint>) -> Result<BTreeMap<u64, Vec<(&'static str, Checkpoint)>>> {
        let head = self.session.head().map(|(_, head)| head);
        let mut all = Vec::from_iter(self.note("the head", head)?.map(|head| ("the ledger's head", head)));
        for (size, note) in self.session.rows::<(i64, String)>("SELECT size, note FROM checkpoints", Vec::new())? {
            let checkpoint = Checkpoint::verify(&note, &self.session.ledger.key);
            all.extend(
                self.note(format_args!("checkpoint {size}"), checkpoint)?.map(|stored| ("a stored checkpoint", stored)),
            );
        }
        all.extend(outside.map(|outside| ("the given checkpoint", outside.clone())));
        self.verified.checkpoints = all.len();
        let mut by_size: BTreeMap<u64, Vec<_>> = BTreeMap::new();
        all.into_iter().for_each(|named| by_size.entry(named.1.size).or_default().push(named));
        Ok(by_size)
    }

    fn terms(&mut self, first: i64, last: i64) -> Result<HashMap<i64, BTreeSet<String>>> {
        let sql = "SELECT position, term FROM entry_terms WHERE position >= $1 AND position <= $2";
        let mut terms: HashMap<i64, BTreeSet<String>> = HashMap::new();
        for (position, term) in self.session.rows(sql, vec![Argument::number(first), Argument::number(last)])? {
            terms.entry(position).or_default().insert(term);
        }
        Ok(terms)
    }

    fn step(&mut self, recorded: &Recorded) -> Result<()> {
        let entry = &recorded.entry;
        match &entry.event {
            Event::Configured { digest, policy, .. } => drop(self.policies.insert(*digest, policy.clone())),
            Event::Denied { reason, .. } => drop(self.session.annex::<IgnoredAny>(reason)?),
            _ => {}
        }
        let Some(id) = entry.request.filter(|_| entry.event.is_step()) else { return Ok(()) };
        let request = Request::after(self.verified.requests.get(&id).cloned(), id, recorded)?;
        self.verified.requests.insert(id, request.clone());
        match &entry.event {
            Event::Staged { .. } | Event::Frozen { .. } | Event::Quarantined { .. } | Event::Duplicate { .. } => {
                // Approvals were for the digest before this one.
                self.approvers.remove(&id);
                let dossier: Dossier = self.session.dossier(&request)?;
                dossier.annexes().iter().try_for_each(|annex| self.session.annex::<IgnoredAny>(annex).map(drop))
            }
            Event::Decided(decision) => self.decision(&request, recorded, decision),
            Event::Waived(waiver) => {
                let (actor, policy) =
                    (entry.actor.as_deref().unwrap_or_default(), self.policies.get(&waiver.configuration));
                let is_admitted =
                    policy.is_some_and(|policy| policy.admitted(actor, &waiver.key, recorded.time, &request));
                self.verified.decisions += 1;
                if !is_admitted || !waiver.is_signed(self.session.origin(), request.feed.as_deref().unwrap_or_default())
                {
                    return Err(Error::refused(format!(
                        "the waiver of {actor} on {id} was not signed by one of its reviewers"
                    )));
                }
                self.session.annex::<IgnoredAny>(&waiver.reason).map(drop)
            }
            Event::Approved { configuration, .. } => {
                let valid = self.approvers.get(&id).map_or(0, BTreeSet::len);
                match self.policies.get(configuration).and_then(|policy| policy.quorum(&request)) {
                    Some(quorum) if valid >= quorum.approvals as usize => Ok(()),
                    _ => Err(Error::refused(format!(
                        "{id} was approved with only {}",
                        text::counted(valid, "valid approval")
                    ))),
                }
            }
            _ => Ok(()),
        }
    }

    fn decision(&mut self, request: &Request, recorded: &Recorded, decision: &Decision) -> Result<()> {
        let actor = recorded.entry.actor.as_deref().unwrap_or_default();
        let refuse =
            |problem: &str| Err(Error::refused(format!("the decision of {actor} on {} {problem}", request.id)));
        self.verified.decisions += 1;
        if !decision.is_signed(self.session.origin(), request.id) {
            return refuse("does not match its signature");
        }
        if !self
            .policies
            .get(&decision.configuration)
            .is_some_and(|policy| policy.admitted(actor, &decision.key, recorded.time, request))
        {
            return refuse("was not signed by a reviewer who was named and cleared for it");
        }
        if Some(decision.digest) != request.digest {
            return refuse("is for other content");
        }
        if decision.verdict == Verdict::Approve {
            if request.by.as_deref() == Some(actor) || request.by_key == Some(decision.key) {
                return refuse("approves their own request");
            }
            self.approvers.entry(request.id).or_default().insert(actor.to_owned());
        }
        self.session.annex::<IgnoredAny>(&decision.reason).map(drop)
    }

    fn compare_requests(&mut self) -> Result<()> {
        let sql = "SELECT id, kind, number, state, channel, sequence, manifest, body FROM requests";
        let stored = self.session.rows::<RequestRow>(sql, Vec::new())?;
        let mut stored: BTreeMap<String, RequestRow> = stored.into_iter().map(|row| (row.0.clone(), row)).collect();
        for request in self.verified.requests.values() {
            // Read and written again, so that a row from an earlier version compares by meaning.
            let row = stored.remove(&request.id.to_string()).and_then(|mut row| {
                row.7 = request_row(&from_json(&row.7).ok()?).ok()?.7;
                Some(row)
            });
            if row != Some(request_row(request)?) || self.session.find(request.id).is_err() {
                let problem = format!(
                    "the stored request {} is not what its entries say, which is {}",
                    request.id, request.state
                );
                self.verified.problems.push(problem);
            }
        }
        self.verified.problems.extend(stored.into_keys().map(|id| format!("the stored request {id} has no entries")));
        Ok(())
    }

    /// Evidence against the ledger is noted, and the replay goes on. Anything else means that we could not check.
    fn note<T>(&mut self, place: impl std::fmt::Display, result: Result<T>) -> Result<Option<T>> {
        match result {
            Ok(value) => Ok(Some(value)),
            Err(error) if error.kind != ErrorKind::Fault => {
                self.problem(error.at(place).message);
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    fn problem(&mut self, problem: String) {
        self.verified.problems.push(problem);
    }
}
