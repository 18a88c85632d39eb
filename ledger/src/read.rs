use base64::Engine as _;
use base64::engine::general_purpose::STANDARD as BASE64;
use chrono::{DateTime, Utc};
use icelock_trust::{Digest, Error, Result, Salt, refuse_newer};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::entry::{ENTRY_FORMAT, term};
use crate::store::{Argument, damaged, from_json};
use crate::write::sealed;
use crate::{Dossier, Kind, Recorded, Request, RequestId, Session, State};

/// Selects the requests that match every field that is set.
#[derive(Debug, Clone, Default)]
pub struct RequestFilter {
    pub state: Option<State>,
    pub kind: Option<Kind>,
    /// A feed or a destination.
    pub channel: Option<String>,
    pub sequence: Option<u64>,
    pub manifest: Option<Digest>,
}

/// Selects the entries that match every field that is set.
#[derive(Debug, Clone, Default)]
pub struct Search {
    pub request: Option<RequestId>,
    pub event: Option<String>,
    pub actor: Option<String>,
    pub feed: Option<String>,
    pub table: Option<String>,
    pub snapshot: Option<i64>,
    pub metric: Option<String>,
    pub since: Option<DateTime<Utc>>,
    /// Excluded.
    pub until: Option<DateTime<Utc>>,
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
        ];
        let (filter, arguments) = all_of(conditions.into_iter().flatten().collect());
        let sql = format!("SELECT body, blocked_on FROM requests WHERE {filter} ORDER BY opened");
        let rows = self.rows::<(String, Option<String>)>(&sql, arguments)?;
        rows.into_iter().map(|(body, blocked_on)| Ok(Request { blocked_on, ..from_json(&body)? })).collect()
    }

    /// The highest sequence number below `limit` among a feed's or destination's requests in one of `states`.
    pub fn last_sequence(&mut self, kind: Kind, channel: &str, states: &[State], limit: u64) -> Result<Option<u64>> {
        let states = icelock_trust::text::list(states.iter().map(|state| format!("'{state}'")));
        let sql = format!(
            "SELECT sequence FROM requests WHERE kind = $1 AND channel = $2 AND sequence < $3 AND state IN ({states})
             ORDER BY sequence DESC LIMIT 1"
        );
        let found =
            self.rows::<(i64,)>(&sql, vec![Argument::text(kind), Argument::text(channel), Argument::number(limit)])?;
        Ok(found.first().map(|row| row.0.unsigned_abs()))
    }

    /// Oldest first.
    pub fn search(&mut self, search: &Search) -> Result<Vec<Recorded>> {
        let terms = [
            search.request.map(|id| term("request", id)),
            search.snapshot.map(|snapshot| term("snapshot", snapshot)),
            search.metric.as_ref().map(|metric| term("metric", metric)),
            search.actor.as_ref().map(|actor| term("actor", actor)),
            search.feed.as_ref().map(|feed| term("feed", feed)),
            search.table.as_ref().map(|table| term("table", table)),
            search.event.as_ref().map(|event| term("event", event)),
        ];
        let has_term = |term| ("position IN (SELECT position FROM entry_terms WHERE term = $)", Argument::text(term));
        let mut conditions: Vec<_> = terms.into_iter().flatten().map(has_term).collect();
        conditions.extend(search.since.map(|since| ("time_ms >= $", Argument::number(since.timestamp_millis()))));
        conditions.extend(search.until.map(|until| ("time_ms < $", Argument::number(until.timestamp_millis()))));
        let (filter, arguments) = all_of(conditions);
        let bodies =
            self.rows::<(String,)>(&format!("SELECT body FROM entries WHERE {filter} ORDER BY position"), arguments)?;
        bodies.iter().map(|(body,)| parse_entry(body)).collect()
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
        let sql = "SELECT salt, body FROM annexes WHERE digest = $1";
        match self.rows::<(String, String)>(sql, vec![Argument::text(digest)])?.pop() {
            Some((salt, body)) if Salt(salt.clone()).digest(&body) == *digest => from_json(&body),
            Some(_) => Err(damaged(format_args!("the annex {} no longer has its digest", digest.short()))),
            None => Err(damaged(format_args!("the annex {} is missing", digest.short()))),
        }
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

impl RequestId {
    /// Also the answer for a request that the asker may not see.
    pub fn unknown(self) -> Error {
        Error::refused(format!("there is no request {self} that you may see")).hint("`icelock list` shows yours")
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

/// Joins conditions that each have one `$`, and numbers those.
fn all_of(conditions: Vec<(&str, Argument)>) -> (String, Vec<Argument>) {
    let mut filter = "TRUE".to_owned();
    for (number, (condition, _)) in (1..).zip(&conditions) {
        filter += &format!(" AND {}", condition.replace('$', &format!("${number}")));
    }
    (filter, conditions.into_iter().map(|(_, argument)| argument).collect())
}
