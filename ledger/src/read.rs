use std::collections::BTreeSet;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD as BASE64;
use chrono::{DateTime, Utc};
use icelock_base::{Digest, Error, Result, refuse_newer, text};
use icelock_site::TableName;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::entry::{ENTRY_FORMAT, term};
use crate::erase::Annex;
use crate::store::{Argument, damaged, from_json};
use crate::write::sealed;
use crate::{Action, Dossier, Event, EventKind, Kind, Recorded, Request, RequestId, Session, State};

/// Selects the requests that match every field that is set.
#[derive(Debug, Clone, Default)]
pub struct RequestFilter {
    pub state: Option<State>,
    pub kind: Option<Kind>,
    /// A feed or a destination.
    pub channel: Option<String>,
    pub sequence: Option<u64>,
    pub manifest: Option<Digest>,
    /// Without the deliveries of these feeds, unless this person signed them.
    pub except: Option<(Vec<String>, String)>,
    /// Only those that were opened before this one.
    pub before: Option<RequestId>,
    /// Only so many, the newest.
    pub limit: Option<u64>,
}

/// Selects the entries that match every field that is set.
#[derive(Debug, Clone, Default)]
pub struct Search {
    pub request: Option<RequestId>,
    pub event: Option<EventKind>,
    pub actor: Option<String>,
    pub feed: Option<String>,
    pub table: Option<String>,
    pub snapshot: Option<i64>,
    pub metric: Option<String>,
    pub since: Option<DateTime<Utc>>,
    /// Excluded.
    pub until: Option<DateTime<Utc>>,
    /// A file of a delivery that was judged.
    pub file: Option<Digest>,
    /// A link or a challenge that was used to sign in.
    pub once: Option<Digest>,
    /// One of the index's own terms.
    pub term: Option<String>,
    /// Only entries before this position.
    pub before: Option<u64>,
    /// Only so many, the newest.
    pub limit: Option<u64>,
}

/// A note of work outside the database that one request has begun.
pub trait Intent: Serialize + DeserializeOwned {
    const KIND: &'static str;
}

impl Session<'_> {
    /// Only as the site sealed it. Whatever acts on a request reads it here.
    pub fn find(&mut self, id: RequestId) -> Result<Option<Request>> {
        let sql = "SELECT body, seal, blocked_on FROM requests WHERE id = $1";
        let Some((body, seal, blocked_on)) =
            self.rows::<(String, String, Option<String>)>(sql, vec![Argument::text(id)])?.pop()
        else {
            return Ok(None);
        };
        let request = Request { blocked_on, ..from_json(&body)? };
        if request.id != id
            || !BASE64.decode(seal).is_ok_and(|seal| self.ledger.key.verifies_raw(&sealed(&body), &seal))
        {
            return Err(damaged(format_args!("the stored request {id} was edited")));
        }
        Ok(Some(request))
    }

    pub fn request(&mut self, id: RequestId) -> Result<Request> {
        self.find(id)?.ok_or_else(|| id.unknown())
    }

    /// Oldest first.
    pub fn requests(&mut self, filter: &RequestFilter) -> Result<Vec<Request>> {
        let conditions = [
            filter.state.map(|state| ("state = $", Argument::text(state))),
            filter.kind.map(|kind| ("kind = $", Argument::text(kind))),
            filter.channel.as_ref().map(|channel| ("channel = $", Argument::text(channel))),
            filter.sequence.map(|sequence| ("sequence = $", Argument::number(sequence))),
            filter.manifest.map(|manifest| ("manifest = $", Argument::text(manifest))),
            filter.before.map(|id| ("opened < (SELECT opened FROM requests WHERE id = $)", Argument::text(id))),
        ];
        let (mut conditions, mut arguments) = all_of(conditions.into_iter().flatten().collect());
        if let Some((feeds, person)) = filter.except.as_ref().filter(|(feeds, _)| !feeds.is_empty()) {
            let first = arguments.len() + 1;
            let places = text::list((1..=feeds.len()).map(|number| format!("${}", first + number)));
            conditions += &format!(
                " AND (kind <> 'import' OR channel IS NULL OR made_by = ${first} OR channel NOT IN ({places}))"
            );
            arguments.extend([person].into_iter().chain(feeds).map(Argument::text));
        }
        let sql = format!(
            "SELECT body, blocked_on FROM requests WHERE {conditions} ORDER BY opened DESC {}",
            at_most(filter.limit)
        );
        let rows = self.rows::<(String, Option<String>)>(&sql, arguments)?;
        rows.into_iter().rev().map(|(body, blocked_on)| Ok(Request { blocked_on, ..from_json(&body)? })).collect()
    }

    /// The highest sequence number below `limit` among a feed's or destination's requests in one of `states`.
    pub fn last_sequence(&mut self, kind: Kind, channel: &str, states: &[State], limit: u64) -> Result<Option<u64>> {
        let states = text::list(states.iter().map(|state| format!("'{state}'")));
        let sql = format!(
            "SELECT sequence FROM requests WHERE kind = $1 AND channel = $2 AND sequence < $3 AND state IN ({states})
             ORDER BY sequence DESC LIMIT 1"
        );
        let found =
            self.rows::<(i64,)>(&sql, vec![Argument::text(kind), Argument::text(channel), Argument::number(limit)])?;
        Ok(found.first().map(|row| row.0.unsigned_abs()))
    }

    /// The sequence numbers of a feed's deliveries that have passed the checks or are arriving.
    pub fn sequences(&mut self, feed: &str) -> Result<BTreeSet<u64>> {
        // As one text, because a row for each of a hundred thousand takes ten times as long.
        let sql = "SELECT COALESCE(string_agg(CAST(sequence AS TEXT), ','), '') FROM requests
                   WHERE kind = 'import' AND channel = $1 AND sequence >= 0 AND state NOT IN ('quarantined', 'duplicate')";
        let joined = self.rows::<(String,)>(sql, vec![Argument::text(feed)])?;
        Ok(joined.iter().flat_map(|(joined,)| joined.split(',')).flat_map(str::parse).collect())
    }

    /// Oldest first.
    pub fn search(&mut self, search: &Search) -> Result<Vec<Recorded>> {
        let terms = [
            search.request.map(|id| term("request", id)),
            search.term.clone(),
            search.file.map(|file| term("file", file)),
            search.snapshot.map(|snapshot| term("snapshot", snapshot)),
            search.metric.as_ref().map(|metric| term("metric", metric)),
            search.actor.as_ref().map(|actor| term("actor", actor)),
            search.feed.as_ref().map(|feed| term("feed", feed)),
            search.table.as_ref().map(|table| term("table", table)),
            search.event.as_ref().map(|event| term("event", event)),
        ];
        let mut terms = Vec::from_iter(terms.into_iter().flatten().chain(search.once.map(|once| term("once", once))));
        self.put_rarest_first(&mut terms, search)?;
        // One term's index is walked from the newest entry back, and the others are only looked up.
        let (source, position) = match terms.is_empty() {
            true => ("entries e", "e.position"),
            false => ("entry_terms t CROSS JOIN entries e", "t.position"),
        };
        let also = "EXISTS (SELECT 1 FROM entry_terms o WHERE o.term = $ AND o.position = t.position)";
        let (before, from, to) = (format!("{position} < $"), format!("{position} >= $"), format!("{position} <= $"));
        let mut conditions = Vec::from_iter(
            terms
                .iter()
                .zip(["t.term = $ AND e.position = t.position"].into_iter().chain(std::iter::repeat(also)))
                .map(|(term, test)| (test, Argument::text(term))),
        );
        conditions.extend(search.before.map(|position| (&*before, Argument::number(position))));
        if search.since.is_some() || search.until.is_some() {
            // A clock can step back, so times only narrow the range of positions, and are still compared.
            let (since, until) = (
                search.since.map_or(i64::MIN, |since| since.timestamp_millis()),
                search.until.map_or(i64::MAX, |until| until.timestamp_millis()),
            );
            let sql = "SELECT COALESCE(MIN(position), 0), COALESCE(MAX(position), -1) FROM entries WHERE time_ms >= $1 AND time_ms < $2";
            let (first, last) = self
                .rows::<(i64, i64)>(sql, vec![Argument::number(since), Argument::number(until)])?
                .pop()
                .unwrap_or_default();
            let bounds = [(&*from, first), (&*to, last), ("e.time_ms + 0 >= $", since), ("e.time_ms + 0 < $", until)];
            conditions.extend(bounds.map(|(test, bound)| (test, Argument::number(bound))));
        }
        let (conditions, arguments) = all_of(conditions);
        let sql = format!(
            "SELECT e.body FROM {source} WHERE {conditions} ORDER BY {position} DESC {}",
            at_most(search.limit)
        );
        self.rows::<(String,)>(&sql, arguments)?.iter().rev().map(|(body,)| parse_entry(body)).collect()
    }

    /// A request has few entries, and its term is first already.
    fn put_rarest_first(&mut self, terms: &mut [String], search: &Search) -> Result<()> {
        let mut fewest = i64::MAX;
        for position in 0..if terms.len() > 1 && search.request.is_none() { terms.len() } else { 0 } {
            let sql = "SELECT COUNT(*) FROM (SELECT 1 FROM entry_terms WHERE term = $1 LIMIT $2) AS first_few";
            let found =
                self.rows::<(i64,)>(sql, vec![Argument::text(&terms[position]), Argument::number(fewest.min(50_000))])?;
            if let Some((count,)) = found.into_iter().find(|(count,)| *count < fewest) {
                fewest = count;
                terms.swap(0, position);
            }
        }
        Ok(())
    }

    pub fn history(&mut self, id: RequestId) -> Result<Vec<Recorded>> {
        self.search(&Search { request: Some(id), ..Search::default() })
    }

    pub fn size(&mut self) -> Result<u64> {
        let size = self.rows::<(i64,)>("SELECT COALESCE(MAX(position) + 1, 0) FROM entries", Vec::new())?;
        Ok(size.first().map_or(0, |row| row.0.unsigned_abs()))
    }

    /// Reads an annex, and makes sure that it is the one that was named.
    pub fn annex<T: DeserializeOwned>(&mut self, digest: &Digest) -> Result<T> {
        self.kept(digest)?.ok_or_else(erased)
    }

    /// Its salt and its exact JSON.
    pub fn annex_text(&mut self, digest: &Digest) -> Result<(String, String)> {
        match self.stored_annex(digest)? {
            Annex::Kept { salt, body } => Ok((salt, body)),
            Annex::Erased(_) => Err(erased()),
        }
    }

    /// The newest entry of an event.
    pub fn last(&mut self, event: EventKind) -> Result<Option<Recorded>> {
        Ok(self.search(&Search { event: Some(event), limit: Some(1), ..Search::default() })?.pop())
    }

    /// Every entry of an event, about one table if that is given.
    pub fn all(&mut self, event: EventKind, table: Option<&TableName>) -> Result<Vec<Recorded>> {
        self.search(&Search { event: Some(event), table: table.map(TableName::to_string), ..Search::default() })
    }

    /// The same for several events, oldest first.
    pub fn all_of(&mut self, events: &[EventKind], table: Option<&TableName>) -> Result<Vec<Recorded>> {
        let mut all = Vec::new();
        for event in events {
            all.extend(self.all(*event, table)?);
        }
        all.sort_by_key(|recorded| recorded.position);
        Ok(all)
    }

    /// Returns the folders to which the site was backed up, or from which it was restored, the latest first.
    pub fn backup_paths(&mut self) -> Result<Vec<String>> {
        let mut paths = Vec::new();
        for recorded in self.all_of(&[EventKind::BackedUp, EventKind::Restored], None)?.into_iter().rev() {
            if let Event::BackedUp { path } | Event::Restored { path } = recorded.entry.event
                && !paths.contains(&path)
            {
                paths.push(path);
            }
        }
        Ok(paths)
    }

    /// The changes of one sort, to one table or to none, oldest first.
    pub fn changes(&mut self, action: Action, table: Option<&TableName>) -> Result<Vec<Request>> {
        let all = self.requests(&RequestFilter { kind: Some(Kind::Change), ..RequestFilter::default() })?;
        Ok(all.into_iter().filter(|change| change.action() == Some(action) && change.table.as_ref() == table).collect())
    }

    /// Those of one kind that are pending or approved.
    pub fn awaiting(&mut self, kind: Kind) -> Result<Vec<Request>> {
        let filter = |state| RequestFilter { kind: Some(kind), state: Some(state), ..RequestFilter::default() };
        Ok([self.requests(&filter(State::Pending))?, self.requests(&filter(State::Approved))?].concat())
    }

    /// No other request changes a table's rows between the last approval of a purge or a repair and its end, so that
    /// it does what it said, and nothing is judged against a table that is half done.
    pub fn require_no_purge_or_repair(&mut self, table: &TableName) -> Result<()> {
        let approved =
            RequestFilter { kind: Some(Kind::Change), state: Some(State::Approved), ..RequestFilter::default() };
        for change in self.requests(&approved)?.iter().filter(|change| change.table.as_ref() == Some(table)) {
            let work = match change.action() {
                Some(crate::Action::Purge) => "purging rows of",
                Some(crate::Action::Repair) => "repairing",
                _ => continue,
            };
            let id = change.id;
            return Err(Error::refused(format!("it waits for {id}, which is {work} {table}"))
                .hint(format!("it goes on by itself afterwards; `icelock show {id}` says if that is held up")));
        }
        Ok(())
    }

    pub fn dossier(&mut self, request: &Request) -> Result<Dossier> {
        let digest = request.digest.ok_or_else(|| Error::refused(format!("{} is still being checked", request.id)))?;
        let dossier: Dossier = self.annex(&digest)?;
        if dossier.request != request.id {
            return Err(damaged(format_args!("{} has the dossier of {}", request.id, dossier.request)));
        }
        Ok(dossier)
    }

    pub fn intents<T: Intent>(&mut self) -> Result<Vec<(RequestId, T)>> {
        let sql = "SELECT request, body FROM intents WHERE kind = $1";
        let rows = self.rows::<(String, String)>(sql, vec![Argument::text(T::KIND)])?;
        rows.iter().map(|(id, body)| Ok((id.parse()?, from_json(body)?))).collect()
    }

    pub fn intent<T: Intent>(&mut self, id: RequestId) -> Result<Option<T>> {
        let sql = "SELECT body FROM intents WHERE kind = $1 AND request = $2";
        let rows = self.rows::<(String,)>(sql, vec![Argument::text(T::KIND), Argument::text(id)])?;
        rows.first().map(|(body,)| from_json(body)).transpose()
    }
}

pub(crate) fn parse_entry(body: &str) -> Result<Recorded> {
    #[derive(serde::Deserialize)]
    struct Versioned {
        format: i64,
    }
    refuse_newer("a ledger entry", from_json::<Versioned>(body)?.format, ENTRY_FORMAT)?;
    from_json(body)
}

fn erased() -> Error {
    Error::refused("that was erased by a purge").hint("`icelock list --kind change` lists the purges")
}

fn at_most(limit: Option<u64>) -> String {
    limit.map(|limit| format!("LIMIT {}", limit.min(i64::MAX as u64))).unwrap_or_default()
}

/// Joins conditions that each have one `$`, and numbers those.
fn all_of(conditions: Vec<(&str, Argument)>) -> (String, Vec<Argument>) {
    let mut filter = "TRUE".to_owned();
    for (number, (condition, _)) in (1..).zip(&conditions) {
        filter += &format!(" AND {}", condition.replace('$', &format!("${number}")));
    }
    (filter, conditions.into_iter().map(|(_, argument)| argument).collect())
}
