//! Reading requests, their dossiers and their intents.

use std::collections::BTreeSet;

use icelock_base::{Digest, Error, Result, text};
use icelock_site::TableName;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::erase::Annex;
use crate::request_row::request_seal_message;
use crate::store::{Argument, Conditions, damaged, from_json, limit_clause};
use crate::{Action, Dossier, Event, EventKind, Kind, Request, RequestId, Session, State};

/// Selects the requests that match every field that is set.
#[derive(Debug, Clone, Default)]
pub struct RequestFilter {
    pub state: Option<State>,
    pub kind: Option<Kind>,
    /// The name of a feed or a destination.
    pub channel: Option<String>,
    pub sequence: Option<u64>,
    pub manifest: Option<Digest>,
    /// A list of feeds and a person's name. The deliveries of those feeds are left out, unless that
    /// person signed them.
    pub except: Option<(Vec<String>, String)>,
    /// Selects only the requests that were opened before this one.
    pub before: Option<RequestId>,
    /// The greatest number of requests to return. The newest ones are kept.
    pub limit: Option<u64>,
}

impl RequestFilter {
    /// Selects every delivery that came to a feed under one sequence number.
    pub fn with_sequence(feed: &str, sequence: u64) -> Self {
        Self {
            kind: Some(Kind::Import),
            channel: Some(feed.to_owned()),
            sequence: Some(sequence),
            ..Self::default()
        }
    }

    fn conditions(&self) -> Conditions {
        let mut conditions = Conditions::new();
        if let Some(state) = self.state {
            conditions.and("state = $", Argument::text(state));
        }
        if let Some(kind) = self.kind {
            conditions.and("kind = $", Argument::text(kind));
        }
        if let Some(channel) = &self.channel {
            conditions.and("channel = $", Argument::text(channel));
        }
        if let Some(sequence) = self.sequence {
            conditions.and("sequence = $", Argument::number(sequence));
        }
        if let Some(manifest) = self.manifest {
            conditions.and("manifest = $", Argument::text(manifest));
        }
        if let Some(id) = self.before {
            conditions.and(
                "opened < (SELECT opened FROM requests WHERE id = $)",
                Argument::text(id),
            );
        }

        if let Some((feeds, person)) = &self.except
            && !feeds.is_empty()
        {
            let person_parameter = conditions.arguments.len() + 1;
            let feed_parameters = text::list(
                (1..=feeds.len()).map(|offset| format!("${}", person_parameter + offset)),
            );
            conditions.sql += &format!(
                " AND (kind <> 'import' OR channel IS NULL OR made_by = ${person_parameter} OR \
                 channel NOT IN ({feed_parameters}))"
            );
            conditions.arguments.push(Argument::text(person));
            conditions
                .arguments
                .extend(feeds.iter().map(Argument::text));
        }
        conditions
    }
}

/// A record of work outside the database that one request has begun, so that the next process can
/// finish it.
pub trait Intent: Serialize + DeserializeOwned {
    /// The name under which intents of this type are stored.
    const KIND: &'static str;
}

impl Session<'_> {
    /// Returns a request, and fails if it is not exactly as the site sealed it. Any code that acts
    /// on a request must read it through this function.
    pub fn find(&mut self, id: RequestId) -> Result<Option<Request>> {
        let sql = "SELECT body, seal, blocked_on FROM requests WHERE id = $1";
        let row = self
            .rows::<(String, String, Option<String>)>(sql, vec![Argument::text(id)])?
            .pop();
        let Some((body, seal, blocked_on)) = row else {
            return Ok(None);
        };

        let request = Request {
            blocked_on,
            ..from_json(&body)?
        };
        if request.id != id || !self.is_valid_seal(&request_seal_message(&body), &seal) {
            return Err(damaged(format_args!("the stored request {id} was edited")));
        }
        Ok(Some(request))
    }

    /// Does the same as [`Session::find`], but fails if there is no such request.
    pub fn request(&mut self, id: RequestId) -> Result<Request> {
        self.find(id)?.ok_or_else(|| id.unknown())
    }

    /// Returns the matching requests, oldest first. Their seals are not checked.
    pub fn requests(&mut self, filter: &RequestFilter) -> Result<Vec<Request>> {
        let conditions = filter.conditions();
        let sql = format!(
            "SELECT body, blocked_on FROM requests WHERE {} ORDER BY opened DESC {}",
            conditions.sql,
            limit_clause(filter.limit)
        );
        let newest_first = self.rows::<(String, Option<String>)>(&sql, conditions.arguments)?;

        let mut requests = Vec::with_capacity(newest_first.len());
        for (body, blocked_on) in newest_first.into_iter().rev() {
            requests.push(Request {
                blocked_on,
                ..from_json(&body)?
            });
        }
        Ok(requests)
    }

    /// Returns the highest sequence number below `limit` among a feed's or destination's requests
    /// in one of `states`.
    pub fn last_sequence(
        &mut self,
        kind: Kind,
        channel: &str,
        states: &[State],
        limit: u64,
    ) -> Result<Option<u64>> {
        let states = text::list(states.iter().map(|state| format!("'{state}'")));
        let sql = format!(
            "SELECT sequence FROM requests WHERE kind = $1 AND channel = $2 AND sequence < $3 AND \
             state IN ({states})
             ORDER BY sequence DESC LIMIT 1"
        );
        let found = self.rows::<(i64,)>(
            &sql,
            vec![
                Argument::text(kind),
                Argument::text(channel),
                Argument::number(limit),
            ],
        )?;
        Ok(found.first().map(|(sequence,)| sequence.unsigned_abs()))
    }

    /// Returns the sequence numbers of a feed's deliveries that are arriving, pending or
    /// published.
    pub fn sequences(&mut self, feed: &str) -> Result<BTreeSet<u64>> {
        // The numbers are fetched as one string, because fetching 100,000 of them as rows takes ten
        // times as long.
        let sql = "SELECT COALESCE(string_agg(CAST(sequence AS TEXT), ','), '') FROM requests
                   WHERE kind = 'import' AND channel = $1 AND sequence >= 0 AND state IN \
                   ('checking', 'pending', 'approved', 'published')";
        let joined = self.rows::<(String,)>(sql, vec![Argument::text(feed)])?;
        Ok(joined
            .iter()
            .flat_map(|(joined,)| joined.split(','))
            .flat_map(str::parse)
            .collect())
    }

    /// Returns the number of entries.
    pub fn size(&mut self) -> Result<u64> {
        let size = self.rows::<(i64,)>(
            "SELECT COALESCE(MAX(position) + 1, 0) FROM entries",
            Vec::new(),
        )?;
        Ok(size.first().map_or(0, |(size,)| size.unsigned_abs()))
    }

    /// Reads an annex and verifies its digest. Fails if a purge erased it without a replacement.
    pub fn annex<T: DeserializeOwned>(&mut self, digest: &Digest) -> Result<T> {
        self.annex_unless_erased(digest)?.ok_or_else(erased_error)
    }

    /// Returns an annex's salt and its exact JSON. Fails if a purge erased it, even if it has a
    /// replacement.
    pub fn annex_text(&mut self, digest: &Digest) -> Result<(String, String)> {
        match self.stored_annex(digest)? {
            Annex::Intact { salt, body } => Ok((salt, body)),
            Annex::Erased { .. } => Err(erased_error()),
        }
    }

    /// Returns the folders to which the site was backed up, or from which it was restored, the
    /// latest first.
    pub fn backup_paths(&mut self) -> Result<Vec<String>> {
        let mut paths = Vec::new();
        for recorded in self
            .all_of(&[EventKind::BackedUp, EventKind::Restored], None)?
            .into_iter()
            .rev()
        {
            if let Event::BackedUp { path } | Event::Restored { path } = recorded.entry.event
                && !paths.contains(&path)
            {
                paths.push(path);
            }
        }
        Ok(paths)
    }

    /// Returns the changes with this action, oldest first. If `table` is `None`, it returns those
    /// that concern no table.
    pub fn changes(&mut self, action: Action, table: Option<&TableName>) -> Result<Vec<Request>> {
        let mut changes = self.requests(&RequestFilter {
            kind: Some(Kind::Change),
            ..RequestFilter::default()
        })?;
        changes.retain(|change| {
            let is_about_it = table.map_or(change.table.is_none(), |table| change.has_table(table));
            change.action() == Some(action) && is_about_it
        });
        Ok(changes)
    }

    /// Returns the pending requests of one kind, followed by the approved ones.
    pub fn pending_or_approved(&mut self, kind: Kind) -> Result<Vec<Request>> {
        let filter = |state| RequestFilter {
            kind: Some(kind),
            state: Some(state),
            ..RequestFilter::default()
        };
        let mut requests = self.requests(&filter(State::Pending))?;
        requests.extend(self.requests(&filter(State::Approved))?);
        Ok(requests)
    }

    /// Fails if another request has begun to change one of this request's tables, and has not
    /// finished. That is a purge, a repair, or a request on several tables.
    ///
    /// No other request may change the table's rows in that time, so that the unfinished one does
    /// what it said, and nothing is checked against a table that is half changed.
    pub fn require_tables_at_rest(&mut self, request: &Request) -> Result<()> {
        let approved = RequestFilter {
            state: Some(State::Approved),
            ..RequestFilter::default()
        };
        for other in self.requests(&approved)? {
            let Some(table) = request.tables().find(|table| other.has_table(table)) else {
                continue;
            };
            let work = match other.action() {
                _ if other.id == request.id || request.is_partly_published() => continue,
                _ if other.is_partly_published() => "still being published to",
                // A purge and a repair have their own ways of waiting for each other.
                _ if matches!(
                    request.action(),
                    Some(Action::Purge | Action::Erase | Action::Repair)
                ) =>
                {
                    continue;
                }
                Some(Action::Purge) => "purging rows of",
                Some(Action::Repair) => "repairing",
                Some(Action::Erase) if self.has_begun(&other)? => "erasing rows of",
                Some(
                    Action::Alter
                    | Action::Retract
                    | Action::Rollback
                    | Action::LiftHold
                    | Action::Policy
                    | Action::Erase
                    | Action::Unblock
                    | Action::Drop
                    | Action::Undrop,
                )
                | None => continue,
            };
            let id = other.id;
            return Err(
                Error::refused(format!("it waits for {id}, which is {work} {table}")).hint(
                    format!(
                        "it goes on by itself afterwards; `icelock show {id}` says if that is \
                         held up"
                    ),
                ),
            );
        }
        Ok(())
    }

    /// Reads a request's dossier. Fails if its checks have not finished.
    pub fn dossier(&mut self, request: &Request) -> Result<Dossier> {
        let Some(digest) = request.digest else {
            return Err(Error::refused(format!(
                "{} is still being checked",
                request.id
            )));
        };

        let dossier: Dossier = self.annex(&digest)?;
        if dossier.request != request.id {
            return Err(damaged(format_args!(
                "{} has the dossier of {}",
                request.id, dossier.request
            )));
        }
        match &request.table {
            Some(table) if request.more_tables.is_empty() => Ok(dossier.for_table(table)),
            _ => Ok(dossier),
        }
    }

    /// Returns every request's intent of this type.
    pub fn intents<T: Intent>(&mut self) -> Result<Vec<(RequestId, T)>> {
        let sql = "SELECT request, body FROM intents WHERE kind = $1";
        let rows = self.rows::<(String, String)>(sql, vec![Argument::text(T::KIND)])?;
        rows.iter()
            .map(|(id, body)| Ok((id.parse()?, from_json(body)?)))
            .collect()
    }

    pub fn intent<T: Intent>(&mut self, id: RequestId) -> Result<Option<T>> {
        let sql = "SELECT body FROM intents WHERE kind = $1 AND request = $2";
        let rows =
            self.rows::<(String,)>(sql, vec![Argument::text(T::KIND), Argument::text(id)])?;
        match rows.first() {
            Some((body,)) => Ok(Some(from_json(body)?)),
            None => Ok(None),
        }
    }
}

fn erased_error() -> Error {
    Error::refused("that was erased by a purge")
        .hint("`icelock list --kind change` lists the purges")
}
