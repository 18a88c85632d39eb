//! Replays the whole log, trusting nothing in the database but the site's signature.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use icelock_base::{Digest, Error, ErrorKind, Result, text};

use crate::erase::Annex;
use crate::merkle::Frontier;
use crate::read::parse_entry;
use crate::store::{Argument, from_json};
use crate::write::{RequestRow, request_row};
use crate::{Checkpoint, Decision, Event, Ledger, Recorded, Replay, Request, RequestId, Session, State, Waiver};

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
        let mut auditor = Auditor {
            session: self.read()?,
            verified: Verified::default(),
            replay: Replay::new(self.key, self.origin()),
            erased: BTreeSet::new(),
        };
        let mut checkpoints = auditor.checkpoints(outside)?;
        let mut frontier = Frontier::default();
        let mut first = i64::MIN;
        loop {
            let sql = "SELECT position, time_ms, body FROM entries WHERE position >= $1 ORDER BY position LIMIT $2";
            let page = auditor
                .session
                .rows::<(i64, i64, String)>(sql, vec![Argument::number(first), Argument::number(PAGE)])?;
            let Some(last) = page.last().map(|row| row.0) else { break };
            let mut terms = auditor.terms(first, last)?;
            for (position, time_ms, body) in page {
                frontier.push(body.as_bytes());
                for (name, checkpoint) in checkpoints.remove(&frontier.size()).unwrap_or_default() {
                    if checkpoint.root != frontier.root() {
                        auditor.problem(format!(
                            "the first {} are not those that {name} signed",
                            text::counted(frontier.size(), "entry")
                        ));
                    }
                }
                let Some(recorded) = auditor.note(format_args!("entry {position}"), parse_entry(&body))? else {
                    continue;
                };
                if recorded.position.cast_signed() != position
                    || recorded.time.timestamp_millis() != time_ms
                    || terms.remove(&position).unwrap_or_default() != recorded.entry.terms()
                {
                    auditor.problem(format!("entry {position} is not indexed as it reads, so a search could miss it"));
                }
                let step = auditor.step(&recorded);
                auditor.note(format_args!("entry {position}"), step)?;
                visit(&recorded);
            }
            let Some(next) = last.checked_add(1) else { break };
            first = next;
        }
        auditor.verified.entries = frontier.size();
        for (name, checkpoint) in checkpoints.into_values().flatten() {
            let (had, has) = (text::counted(checkpoint.size, "entry"), frontier.size());
            auditor.problem(format!("the ledger was cut back: {name} signed {had}, and it now has {has}"));
        }
        if let Ok((_, head)) = auditor.session.head()
            && head.size < frontier.size()
        {
            auditor.problem(format!("the entries from {} on were added without the site's signature", head.size));
        }
        (auditor.verified.requests, auditor.verified.decisions) =
            (std::mem::take(&mut auditor.replay.requests), auditor.replay.decisions);
        for annex in std::mem::take(&mut auditor.erased) {
            auditor.problem(format!("the annex {} was erased, and no tombstone names it", annex.short()));
        }
        auditor.compare_requests()?;
        Ok(auditor.verified)
    }
}

struct Auditor<'a> {
    session: Session<'a>,
    verified: Verified,
    replay: Replay,
    /// The annexes that are gone, and that no tombstone has named yet.
    erased: BTreeSet<Digest>,
}

impl Auditor<'_> {
    fn checkpoints(&mut self, outside: Option<&Checkpoint>) -> Result<BTreeMap<u64, Vec<(&'static str, Checkpoint)>>> {
        let head = self.session.head().map(|(_, head)| head);
        let mut all = Vec::from_iter(self.note("the head", head)?.map(|head| ("the ledger's head", head)));
        for (size, note) in self.session.rows::<(i64, String)>("SELECT size, note FROM checkpoints", Vec::new())? {
            let checkpoint = self.session.verify_checkpoint(&note);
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

    /// Also requires each annex that the entry names.
    fn step(&mut self, recorded: &Recorded) -> Result<()> {
        let (request, event) = (self.replay.step(recorded)?, &recorded.entry.event);
        let annexes = match event {
            Event::Denied { reason, .. }
            | Event::KeyRotated { reason, .. }
            | Event::ClockConfirmed { reason, .. }
            | Event::Decided(Decision { reason, .. })
            | Event::Waived(Waiver { reason, .. }) => vec![*reason],
            Event::Held { reason, .. } | Event::Reconciled { accepted: reason, .. } => Vec::from_iter(*reason),
            Event::Recalled { told, .. } => vec![*told],
            Event::Called { call, told, .. } => told.iter().copied().chain([*call]).collect(),
            Event::Retracted { by } | Event::Purged { by } => return self.require_approved(*by),
            Event::Erased(erasure) => {
                erasure.each().for_each(|(annex, _)| _ = self.erased.remove(&annex));
                erasure.by.map(|by| self.require_approved(by)).transpose()?;
                erasure.each().filter_map(|(_, stand_in)| stand_in).collect()
            }
            _ => match request.filter(|_| event.dossier().is_some()) {
                Some(request) => self.session.dossier(&request)?.annexes(),
                None => Vec::new(),
            },
        };
        for annex in annexes {
            if matches!(self.session.stored_annex(&annex)?, Annex::Erased(_)) {
                self.erased.insert(annex);
            }
        }
        Ok(())
    }

    fn require_approved(&self, change: RequestId) -> Result<()> {
        match self.replay.requests.get(&change) {
            Some(request) if request.action().is_some() && request.state == State::Approved => Ok(()),
            _ => Err(Error::refused(format!("it carries out {change}, which was not approved"))),
        }
    }

    fn compare_requests(&mut self) -> Result<()> {
        let sql = "SELECT id, kind, number, state, channel, sequence, manifest, body, made_by FROM requests";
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
