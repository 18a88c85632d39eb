//! Verifying the ledger by replaying the whole log. Nothing in the database is trusted but the
//! site's signature.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use icelock_base::{Digest, Error, ErrorKind, Result, text};

use crate::entry::parse_entry;
use crate::erase::Annex;
use crate::merkle::Frontier;
use crate::request_row::RequestRow;
use crate::store::{Argument, from_json, to_json};
use crate::{
    Action, Checkpoint, Decision, Event, Ledger, Recorded, Replay, Request, RequestId, Session,
    State, Waiver,
};

const ENTRIES_PER_PAGE: u64 = 2000;

/// What [`Ledger::verify`] went through, and what is wrong.
#[derive(Debug, Default)]
pub struct Verified {
    pub entries: u64,
    pub checkpoints: usize,
    pub decisions: usize,
    /// Each request as its entries add up, whatever is stored for it.
    pub requests: BTreeMap<RequestId, Request>,
    pub problems: Vec<String>,
}

impl Ledger {
    /// Verifies the whole ledger, and calls `visit` with each entry in order.
    ///
    /// It checks the tree against its signed head, the stored checkpoints and `outside`; every step
    /// against the transition table; every decision's signature; and everything that is derived
    /// from the entries.
    pub fn verify(
        &self,
        outside: Option<&Checkpoint>,
        visit: impl FnMut(&Recorded),
    ) -> Result<Verified> {
        let mut verifier = Verifier {
            session: self.read()?,
            verified: Verified::default(),
            replay: Replay::new(self.key, self.origin()),
            frontier: Frontier::default(),
            unreached_checkpoints: BTreeMap::new(),
            unexplained_erasures: BTreeSet::new(),
        };

        verifier.load_checkpoints(outside)?;
        verifier.verify_entries(visit)?;
        verifier.verify_size();
        verifier.report_unexplained_erasures();

        verifier.verified.entries = verifier.frontier.size();
        verifier.verified.decisions = verifier.replay.decisions;
        verifier.verified.requests = std::mem::take(&mut verifier.replay.requests);
        verifier.verify_stored_requests()?;
        Ok(verifier.verified)
    }
}

struct Verifier<'a> {
    session: Session<'a>,
    verified: Verified,
    replay: Replay,
    /// The tree of the entries that have been read so far.
    frontier: Frontier,
    /// The checkpoints whose size the tree has not reached yet, by size.
    unreached_checkpoints: BTreeMap<u64, Vec<NamedCheckpoint>>,
    /// The annexes that are gone, and that no tombstone has named yet.
    unexplained_erasures: BTreeSet<Digest>,
}

struct NamedCheckpoint {
    /// The words by which a message refers to the checkpoint.
    name: &'static str,
    checkpoint: Checkpoint,
}

impl Verifier<'_> {
    fn load_checkpoints(&mut self, outside: Option<&Checkpoint>) -> Result<()> {
        let head = self.session.signed_head();
        if let Some(head) = self.ok_or_report("the head", head)? {
            self.add_checkpoint("the ledger's head", head);
        }

        for (size, note) in self
            .session
            .rows::<(i64, String)>("SELECT size, note FROM checkpoints", Vec::new())?
        {
            let stored = self.session.verify_checkpoint(&note);
            if let Some(stored) = self.ok_or_report(format_args!("checkpoint {size}"), stored)? {
                self.add_checkpoint("a stored checkpoint", stored);
            }
        }

        if let Some(outside) = outside {
            self.add_checkpoint("the given checkpoint", outside.clone());
        }
        Ok(())
    }

    fn add_checkpoint(&mut self, name: &'static str, checkpoint: Checkpoint) {
        self.verified.checkpoints += 1;
        let size = checkpoint.size;
        self.unreached_checkpoints
            .entry(size)
            .or_default()
            .push(NamedCheckpoint { name, checkpoint });
    }

    fn verify_entries(&mut self, mut visit: impl FnMut(&Recorded)) -> Result<()> {
        let sql = "SELECT position, time_ms, body FROM entries WHERE position >= $1 ORDER BY \
             position LIMIT $2";
        let mut first = i64::MIN;
        loop {
            let arguments = vec![Argument::number(first), Argument::number(ENTRIES_PER_PAGE)];
            let page = self.session.rows::<(i64, i64, String)>(sql, arguments)?;
            let Some(&(last, ..)) = page.last() else {
                return Ok(());
            };
            let mut indexed_terms = self.indexed_terms(first, last)?;

            for (position, time_ms, body) in page {
                self.frontier.push(body.as_bytes());
                self.verify_reached_checkpoints();

                let Some(recorded) =
                    self.ok_or_report(format_args!("entry {position}"), parse_entry(&body))?
                else {
                    continue;
                };
                let is_indexed_correctly = recorded.position.cast_signed() == position
                    && recorded.time.timestamp_millis() == time_ms
                    && indexed_terms.remove(&position).unwrap_or_default()
                        == recorded.entry.terms();
                if !is_indexed_correctly {
                    self.report(format!(
                        "entry {position} is not indexed as it reads, so a search could miss it"
                    ));
                }

                let replayed = self.replay_entry(&recorded);
                self.ok_or_report(format_args!("entry {position}"), replayed)?;
                visit(&recorded);
            }

            let Some(next) = last.checked_add(1) else {
                return Ok(());
            };
            first = next;
        }
    }

    /// Returns the terms that the search index has for each position from `first` to `last`.
    fn indexed_terms(&mut self, first: i64, last: i64) -> Result<HashMap<i64, BTreeSet<String>>> {
        let sql = "SELECT position, term FROM entry_terms WHERE position >= $1 AND position <= $2";
        let mut terms: HashMap<i64, BTreeSet<String>> = HashMap::new();
        for (position, term) in self
            .session
            .rows(sql, vec![Argument::number(first), Argument::number(last)])?
        {
            terms.entry(position).or_default().insert(term);
        }
        Ok(terms)
    }

    /// Compares the tree with the checkpoints that were signed at its present size.
    fn verify_reached_checkpoints(&mut self) {
        let size = self.frontier.size();
        let Some(reached) = self.unreached_checkpoints.remove(&size) else {
            return;
        };
        for NamedCheckpoint { name, checkpoint } in reached {
            if checkpoint.root != self.frontier.root() {
                self.report(format!(
                    "the first {} are not those that {name} signed",
                    text::counted(size, "entry")
                ));
            }
        }
    }

    /// Replays one entry. Fails if its step was not allowed, or if an annex that it names is
    /// missing or altered.
    fn replay_entry(&mut self, recorded: &Recorded) -> Result<()> {
        let request = self.replay.apply(recorded)?;
        let event = &recorded.entry.event;

        match event {
            Event::Retracted { by } | Event::Purged { by } => self.require_approved(*by)?,
            Event::Erased(erasure) => {
                for (annex, _) in erasure.erased_annexes() {
                    self.unexplained_erasures.remove(&annex);
                }
                if let Some(purge) = erasure.by {
                    self.require_approved(purge)?;
                }
            }
            _ => {}
        }

        let annexes = match request {
            Some(request) if event.dossier().is_some() => self.session.dossier(&request)?.annexes(),
            _ => annexes_named_by(event),
        };
        for annex in annexes {
            if matches!(self.session.stored_annex(&annex)?, Annex::Erased { .. }) {
                self.unexplained_erasures.insert(annex);
            }
        }
        Ok(())
    }

    fn require_approved(&self, change: RequestId) -> Result<()> {
        match self.replay.requests.get(&change) {
            Some(request) if request.action().is_some() && request.state == State::Approved => {
                Ok(())
            }
            // A drop deletes its table's rows some time after it was published.
            Some(request)
                if request.action() == Some(Action::Drop) && request.state == State::Published =>
            {
                Ok(())
            }
            _ => Err(Error::refused(format!(
                "it carries out {change}, which was not approved"
            ))),
        }
    }

    /// Reports a ledger that is shorter than one of its checkpoints, or longer than its signed
    /// head.
    fn verify_size(&mut self) {
        let size = self.frontier.size();

        let unreached = std::mem::take(&mut self.unreached_checkpoints);
        for NamedCheckpoint { name, checkpoint } in unreached.into_values().flatten() {
            let signed = text::counted(checkpoint.size, "entry");
            self.report(format!(
                "the ledger was cut back: {name} signed {signed}, and it now has {size}"
            ));
        }

        if let Ok(head) = self.session.signed_head()
            && head.size < size
        {
            self.report(format!(
                "the entries from {} on were added without the site's signature",
                head.size
            ));
        }
    }

    fn report_unexplained_erasures(&mut self) {
        for annex in std::mem::take(&mut self.unexplained_erasures) {
            self.report(format!(
                "the annex {} was erased, and no tombstone names it",
                annex.short()
            ));
        }
    }

    /// Compares the table `requests` with what the entries add up to, and verifies each request's
    /// seal.
    fn verify_stored_requests(&mut self) -> Result<()> {
        let rows = self.session.request_rows()?;
        let mut stored_rows =
            BTreeMap::from_iter(rows.into_iter().map(|row| (row.id.clone(), row)));

        for request in self.verified.requests.values() {
            let stored = stored_rows
                .remove(&request.id.to_string())
                .and_then(with_normalised_body);
            let expected = RequestRow::of(request)?;
            if stored != Some(expected) || self.session.find(request.id).is_err() {
                let problem = format!(
                    "the stored request {} is not what its entries say, which is {}",
                    request.id, request.state
                );
                self.verified.problems.push(problem);
            }
        }

        for id in stored_rows.into_keys() {
            self.report(format!("the stored request {id} has no entries"));
        }
        Ok(())
    }

    /// Reports an error that is evidence against the ledger, and returns `None` so that the replay
    /// can go on. A fault means that we could not check, so it is passed on.
    fn ok_or_report<T>(
        &mut self,
        place: impl std::fmt::Display,
        result: Result<T>,
    ) -> Result<Option<T>> {
        match result {
            Ok(value) => Ok(Some(value)),
            Err(error) if error.kind != ErrorKind::Fault => {
                self.report(error.at(place).message);
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    fn report(&mut self, problem: String) {
        self.verified.problems.push(problem);
    }
}

/// Returns the annexes that an event names directly, and not through a dossier.
fn annexes_named_by(event: &Event) -> Vec<Digest> {
    match event {
        Event::Denied { reason, .. }
        | Event::KeyRotated { reason, .. }
        | Event::ClockConfirmed { reason, .. }
        | Event::Returned { reason }
        | Event::Voted(crate::Vote {
            change: Some(reason),
            ..
        })
        | Event::Commented { text: reason, .. }
        | Event::Waived(Waiver { reason, .. }) => vec![*reason],
        Event::Held { reason, .. }
        | Event::Reconciled {
            accepted: reason, ..
        } => Vec::from_iter(*reason),
        Event::Recalled { told, .. } => vec![*told],
        Event::Decided(Decision {
            reason, message, ..
        }) => message.iter().copied().chain([*reason]).collect(),
        Event::Read(read) => Vec::from_iter(read.query),
        Event::Called {
            call,
            told: Some(released),
            ..
        } => vec![*released, *call],
        Event::Called {
            call, told: None, ..
        } => vec![*call],
        Event::Erased(erasure) => erasure
            .replaced
            .iter()
            .map(|[_, replacement]| *replacement)
            .collect(),
        _ => Vec::new(),
    }
}

/// Parses a row's JSON and writes it again, so that a row from an earlier version of icelock is
/// compared by its meaning. Returns `None` if the JSON cannot be read.
fn with_normalised_body(mut row: RequestRow) -> Option<RequestRow> {
    let request: Request = from_json(&row.body).ok()?;
    row.body = to_json(&request).ok()?;
    Some(row)
}
