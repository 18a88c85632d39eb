use std::ops::{Deref, DerefMut};

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD as BASE64;
use chrono::SubsecRound;
use icelock_base::{Digest, Error, FileDigest, Result, Salt, clock};
use icelock_site::{Site, Vault};
use icelock_trust::{Namespace, Person, PublicKey};
use serde::Serialize;

use crate::merkle::Frontier;
use crate::store::{Argument, damaged, from_json, to_json};
use crate::{Checkpoint, Entry, Event, EventKind, Intent, Kind, Ledger, Policy, Recorded, Request, RequestId, Session};

/// Changes that are committed together or not at all. A request changes only through [`Transaction::append`],
/// so no step can go unrecorded.
pub struct Transaction<'a> {
    session: Session<'a>,
    frontier: Frontier,
    signed_size: u64,
}

impl<'a> Transaction<'a> {
    pub(crate) fn first(session: Session<'a>) -> Self {
        Self { session, frontier: Frontier::default(), signed_size: 0 }
    }

    /// Builds only on a tree that we signed, or our next signature would vouch for someone else's edit.
    pub(crate) fn resume(mut session: Session<'a>) -> Result<Self> {
        let (frontier, _) = session.head()?;
        if session.size()? != frontier.size() {
            return Err(damaged("its entries do not end where its signed head says"));
        }
        Ok(Self { session, signed_size: frontier.size(), frontier })
    }

    pub(crate) fn commit(mut self) -> Result<()> {
        if self.frontier.size() > self.signed_size {
            let head = Checkpoint::sign(self.origin(), self.frontier.size(), self.frontier.root(), self.secret()?);
            let arguments = vec![Argument::text(to_json(&self.frontier)?), Argument::text(head.note)];
            self.execute("DELETE FROM head", Vec::new())?;
            self.execute("INSERT INTO head (frontier, note) VALUES ($1, $2)", arguments)?;
        }
        self.session.commit()
    }

    /// Records the entry that opens a new request.
    pub fn open(&mut self, kind: Kind, entry: Entry) -> Result<Request> {
        let sql = "SELECT COALESCE(MAX(number), 0) + 1 FROM requests WHERE kind = $1";
        let next = self.rows::<(i64,)>(sql, vec![Argument::text(kind)])?;
        let id = RequestId { kind, number: next.first().map_or(1, |row| row.0 as u32) };
        self.append(Entry { request: Some(id), ..entry })?;
        self.request(id)
    }

    /// Records an entry, and moves its request along. A step that the request's state does not allow is refused.
    pub fn append(&mut self, entry: Entry) -> Result<()> {
        let position = self.frontier.size();
        let recorded = Recorded { format: entry.event.format(), position, time: clock::now().trunc_subsecs(3), entry };
        if let Some(id) = recorded.entry.request.filter(|_| recorded.entry.event.is_step()) {
            let request = Request::after(self.find(id)?, id, &recorded)?;
            self.store(&request, position)?;
        }
        if let Event::Erased(erasure) = &recorded.entry.event {
            erasure.each().try_for_each(|(annex, stand_in)| self.erase(annex, stand_in))?;
        }
        let body = to_json(&recorded)?;
        let time = Argument::number(recorded.time.timestamp_millis());
        let sql = "INSERT INTO entries (position, time_ms, body) VALUES ($1, $2, $3)";
        self.execute(sql, vec![Argument::number(position), time, Argument::text(&body)])?;
        for term in recorded.entry.terms() {
            let sql = "INSERT INTO entry_terms (term, position) VALUES ($1, $2)";
            self.execute(sql, vec![Argument::text(term), Argument::number(position)])?;
        }
        self.frontier.push(body.as_bytes());
        Ok(())
    }

    /// Stores what can quote data beside the log, and returns the salted digest by which entries name it.
    pub fn attach(&mut self, request: Option<RequestId>, content: &impl Serialize) -> Result<Digest> {
        self.attach_salted(request, Salt::fresh()?, content)
    }

    /// For what was signed before it came here.
    pub fn attach_salted(
        &mut self,
        request: Option<RequestId>,
        salt: Salt,
        content: &impl Serialize,
    ) -> Result<Digest> {
        let body = to_json(content)?;
        let digest = salt.digest(&body);
        let request = Argument::Text(request.map(String::from));
        let sql =
            "INSERT INTO annexes (digest, request, salt, body) VALUES ($1, $2, $3, $4) ON CONFLICT (digest) DO NOTHING";
        self.execute(sql, vec![Argument::text(digest), request, Argument::text(salt.0), Argument::text(body)])?;
        Ok(digest)
    }

    /// The site's own signature, for a decision that was made in a browser.
    pub fn countersign(&self, statement: &str) -> Result<(PublicKey, String)> {
        Ok((self.ledger.key, self.secret()?.sign(Namespace::Decision, statement.as_bytes())?))
    }

    /// Says why a request cannot go on yet. Its next step clears this.
    pub fn block(&mut self, id: RequestId, reason: &str) -> Result<()> {
        self.execute(
            "UPDATE requests SET blocked_on = $1 WHERE id = $2 AND state <> 'pending'",
            vec![Argument::text(reason), Argument::text(id)],
        )
    }

    pub fn intend<T: Intent>(&mut self, id: RequestId, intent: &T) -> Result<()> {
        let sql = "INSERT INTO intents (kind, request, body) VALUES ($1, $2, $3)
                   ON CONFLICT (kind, request) DO UPDATE SET body = excluded.body";
        self.execute(sql, vec![Argument::text(T::KIND), Argument::text(id), Argument::text(to_json(intent)?)])
    }

    pub fn fulfil<T: Intent>(&mut self, id: RequestId) -> Result<()> {
        self.execute(
            "DELETE FROM intents WHERE kind = $1 AND request = $2",
            vec![Argument::text(T::KIND), Argument::text(id)],
        )
    }

    pub(crate) fn store(&mut self, request: &Request, position: u64) -> Result<()> {
        let (id, kind, number, state, channel, sequence, manifest, body, made_by) = request_row(request)?;
        let sql =
            "INSERT INTO requests (id, opened, kind, number, state, channel, sequence, manifest, body, seal, made_by)
                   VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11)
                   ON CONFLICT (id) DO UPDATE
                   SET state = excluded.state, sequence = excluded.sequence, body = excluded.body,
                       seal = excluded.seal, blocked_on = NULL";
        let seal = BASE64.encode(self.secret()?.sign_raw(&sealed(&body)));
        let arguments = vec![
            Argument::text(id),
            Argument::number(position),
            Argument::text(kind),
            Argument::number(number),
            Argument::text(state),
            Argument::Text(channel),
            Argument::Number(sequence),
            Argument::Text(manifest),
            Argument::text(body),
            Argument::text(seal),
            Argument::Text(made_by),
        ];
        self.execute(sql, arguments)
    }
}

/// The prefix keeps a seal from ever being taken for a checkpoint.
pub(crate) fn sealed(request_body: &str) -> Vec<u8> {
    [b"icelock request\0", request_body.as_bytes()].concat()
}

/// `id, kind, number, state, channel, sequence, manifest, body, made_by`.
pub(crate) type RequestRow =
    (String, String, i64, String, Option<String>, Option<i64>, Option<String>, String, Option<String>);

pub(crate) fn request_row(request: &Request) -> Result<RequestRow> {
    Ok((
        request.id.to_string(),
        request.id.kind.to_string(),
        request.id.number.into(),
        request.state.to_string(),
        request.channel().cloned(),
        request.sequence().map(u64::cast_signed),
        request.manifest().map(|manifest| manifest.digest.to_string()),
        to_json(request)?,
        request.by.clone(),
    ))
}

impl Session<'_> {
    /// The tree as the site key last signed it.
    pub(crate) fn head(&mut self) -> Result<(Frontier, Checkpoint)> {
        let rows = self.rows::<(String, String)>("SELECT frontier, note FROM head", Vec::new())?;
        let [(frontier, note)] = rows.as_slice() else { return Err(damaged("it has no signed head")) };
        let frontier: Frontier = from_json(frontier)?;
        let head = Checkpoint::verify(note, &self.ledger.key)
            .map_err(|_| damaged("its head is not signed by keys/site.pub"))?;
        if !frontier.is_well_formed() || (frontier.size(), frontier.root()) != (head.size, head.root) {
            return Err(damaged("its tree is not the one that was signed"));
        }
        Ok((frontier, head))
    }

    /// The version that was recorded last.
    pub fn configuration_in_force(&mut self) -> Result<Option<Digest>> {
        Ok(match self.last(EventKind::Configured)?.map(|recorded| recorded.entry.event) {
            Some(Event::Configured { digest, .. }) => Some(digest),
            _ => None,
        })
    }
}

impl Entry {
    /// Also keeps the configuration's files in the vault.
    pub fn configured(site: &Site, vault: &Vault) -> Result<Self> {
        let mut files = Vec::new();
        for source in site.sources.values() {
            vault.put(&source.content)?;
            files.push(FileDigest::of(&source.name, &source.content));
        }
        let (digest, limited_by) = (site.digest, site.limited_by);
        Ok(Self::new(Event::Configured {
            site: site.name.clone(),
            digest,
            files,
            limited_by,
            policy: Policy::of(site),
        }))
    }
}

impl Ledger {
    /// Records the configuration, unless it is the one recorded last. `follows` was in force when it was read.
    pub fn enforce(&self, site: &Site, vault: &Vault, follows: Option<Digest>) -> Result<()> {
        if self.read()?.configuration_in_force()? == Some(site.digest) {
            return Ok(());
        }
        let entry = Entry::configured(site, vault)?;
        self.write(|transaction| match transaction.last(EventKind::Configured)?.map(|recorded| recorded.entry.event) {
            Some(Event::Configured { digest, .. }) if digest == site.digest => Ok(()),
            // What this one widens was judged against another.
            Some(Event::Configured { digest, policy, .. })
                if (policy.policy_changes || site.review.policy_changes) && Some(digest) != follows =>
            {
                Err(Error::fault("the configuration changed while this was under way").hint("run the command again"))
            }
            _ => transaction.append(entry),
        })
    }

    /// Records a refusal. `describe` makes the entry, so that it can name what was asked for.
    pub fn deny(
        &self,
        action: &str,
        key: Option<PublicKey>,
        person: Option<&Person>,
        refusal: &Error,
        describe: impl FnOnce(Event) -> Entry,
    ) -> Result<()> {
        self.write(|transaction| {
            let reason = transaction.attach(None, &refusal.message)?;
            let label = person.map(|person| person.clearance.to_string());
            let entry = describe(Event::Denied { action: action.to_owned(), key, reason, label });
            transaction.append(Entry { actor: person.map(|person| person.name.clone()), ..entry })
        })
    }

    /// Passes a result on. If it is a failure, the request now says that this is what holds it up.
    pub fn record_blocker<T>(&self, id: RequestId, result: Result<T>) -> Result<T> {
        if let Err(error) = &result {
            // If the ledger itself is what fails, the first error is still the one to report.
            let _ = self.write(|transaction| transaction.block(id, &error.message));
        }
        result
    }

    /// The signed head, to be kept somewhere else.
    pub fn checkpoint(&self) -> Result<Checkpoint> {
        self.write(|transaction| {
            let (_, head) = transaction.head()?;
            let sql = "INSERT INTO checkpoints (size, note) VALUES ($1, $2) ON CONFLICT (size) DO NOTHING";
            transaction.execute(sql, vec![Argument::number(head.size), Argument::text(&head.note)])?;
            Ok(head)
        })
    }
}

impl<'a> Deref for Transaction<'a> {
    type Target = Session<'a>;

    fn deref(&self) -> &Session<'a> {
        &self.session
    }
}

impl<'a> DerefMut for Transaction<'a> {
    fn deref_mut(&mut self) -> &mut Session<'a> {
        &mut self.session
    }
}
