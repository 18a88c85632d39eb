//! Writing to the ledger: appending entries, storing annexes, and signing the tree that results.

use std::ops::{Deref, DerefMut};

use chrono::SubsecRound;
use icelock_base::{Digest, Error, FileDigest, Result, Salt, clock};
use icelock_site::{Site, Vault};
use icelock_trust::{Namespace, Person, PublicKey};
use serde::Serialize;

use crate::merkle::Frontier;
use crate::store::{Argument, damaged, from_json, to_json};
use crate::{
    Checkpoint, Entry, Event, EventKind, Intent, Kind, Ledger, Policy, Recorded, Request,
    RequestId, Session,
};

/// Changes that are committed together or not at all. A request changes only through
/// [`Transaction::append`], so no step can go unrecorded.
pub struct Transaction<'a> {
    session: Session<'a>,
    frontier: Frontier,
    /// The number of entries that the stored head covers.
    signed_size: u64,
}

impl<'a> Transaction<'a> {
    pub(crate) fn on_empty_ledger(session: Session<'a>) -> Self {
        Self {
            session,
            frontier: Frontier::default(),
            signed_size: 0,
        }
    }

    /// Continues the stored tree. Fails unless we signed that tree, because our next signature
    /// would otherwise vouch for someone else's edit.
    pub(crate) fn resume(mut session: Session<'a>) -> Result<Self> {
        let (frontier, _) = session.head()?;
        if session.size()? != frontier.size() {
            return Err(damaged("its entries do not end where its signed head says"));
        }
        Ok(Self {
            session,
            signed_size: frontier.size(),
            frontier,
        })
    }

    /// Signs the tree if it has grown, and commits.
    pub(crate) fn commit(mut self) -> Result<()> {
        if self.frontier.size() > self.signed_size {
            let head = Checkpoint::sign(
                self.origin(),
                self.frontier.size(),
                self.frontier.root(),
                self.secret_key()?,
            );
            let arguments = vec![
                Argument::text(to_json(&self.frontier)?),
                Argument::text(head.note),
            ];
            self.execute("DELETE FROM head", Vec::new())?;
            self.execute(
                "INSERT INTO head (frontier, note) VALUES ($1, $2)",
                arguments,
            )?;
        }
        self.session.commit()
    }

    /// Records the entry that opens a new request.
    pub fn open(&mut self, kind: Kind, entry: Entry) -> Result<Request> {
        let sql = "SELECT COALESCE(MAX(number), 0) + 1 FROM requests WHERE kind = $1";
        let next = self.rows::<(i64,)>(sql, vec![Argument::text(kind)])?;
        let id = RequestId {
            kind,
            number: next.first().map_or(1, |(number,)| *number as u32),
        };

        self.append(Entry {
            request: Some(id),
            ..entry
        })?;
        self.request(id)
    }

    /// Records an entry, and moves its request along. A step that the request's state does not
    /// allow is refused.
    pub fn append(&mut self, entry: Entry) -> Result<()> {
        let position = self.frontier.size();
        let recorded = Recorded {
            format: entry.format(),
            position,
            time: clock::now().trunc_subsecs(3),
            entry,
        };

        if let Some(id) = recorded.entry.request
            && recorded.entry.event.is_step()
        {
            let request = Request::after(self.find(id)?, id, &recorded)?;
            self.store_request(&request, position)?;
        }
        if let Event::Erased(erasure) = &recorded.entry.event {
            for (annex, replacement) in erasure.erased_annexes() {
                self.erase_annex(annex, replacement)?;
            }
        }

        let body = to_json(&recorded)?;
        let time = Argument::number(recorded.time.timestamp_millis());
        let sql = "INSERT INTO entries (position, time_ms, body) VALUES ($1, $2, $3)";
        self.execute(
            sql,
            vec![Argument::number(position), time, Argument::text(&body)],
        )?;

        for term in recorded.entry.terms() {
            let sql = "INSERT INTO entry_terms (term, position) VALUES ($1, $2)";
            self.execute(sql, vec![Argument::text(term), Argument::number(position)])?;
        }

        self.frontier.push(body.as_bytes());
        Ok(())
    }

    /// Stores a value that can quote data as an annex, and returns the salted digest by which
    /// entries name it.
    pub fn attach(
        &mut self,
        request: Option<RequestId>,
        content: &impl Serialize,
    ) -> Result<Digest> {
        self.attach_salted(request, Salt::fresh()?, content)
    }

    /// Stores an annex with a given salt. This is for a value whose digest was signed before it
    /// reached the site.
    pub fn attach_salted(
        &mut self,
        request: Option<RequestId>,
        salt: Salt,
        content: &impl Serialize,
    ) -> Result<Digest> {
        let body = to_json(content)?;
        let digest = salt.digest(&body);

        let request = Argument::Text(request.map(String::from));
        let sql = "INSERT INTO annexes (digest, request, salt, body) VALUES ($1, $2, $3, $4) ON \
             CONFLICT (digest) DO NOTHING";
        self.execute(
            sql,
            vec![
                Argument::text(digest),
                request,
                Argument::text(salt.0),
                Argument::text(body),
            ],
        )?;
        Ok(digest)
    }

    /// Signs a decision or a waiver that was made in a browser with the site's key. Returns the
    /// public key and the signature.
    pub fn countersign(
        &self,
        namespace: Namespace,
        statement: &str,
    ) -> Result<(PublicKey, String)> {
        let signature = self.secret_key()?.sign(namespace, statement.as_bytes())?;
        Ok((self.ledger.key, signature))
    }

    /// Records why a request cannot go on yet, unless it is pending. Its next step clears the
    /// reason.
    pub fn block(&mut self, id: RequestId, reason: &str) -> Result<()> {
        self.execute(
            "UPDATE requests SET blocked_on = $1 WHERE id = $2 AND state <> 'pending'",
            vec![Argument::text(reason), Argument::text(id)],
        )
    }

    /// Records that work outside the database has begun for a request, so that the next process can
    /// finish it.
    pub fn record_intent<T: Intent>(&mut self, id: RequestId, intent: &T) -> Result<()> {
        let sql = "INSERT INTO intents (kind, request, body) VALUES ($1, $2, $3)
                   ON CONFLICT (kind, request) DO UPDATE SET body = excluded.body";
        self.execute(
            sql,
            vec![
                Argument::text(T::KIND),
                Argument::text(id),
                Argument::text(to_json(intent)?),
            ],
        )
    }

    /// Removes a request's intent of this type, once its work is finished.
    pub fn clear_intent<T: Intent>(&mut self, id: RequestId) -> Result<()> {
        self.execute(
            "DELETE FROM intents WHERE kind = $1 AND request = $2",
            vec![Argument::text(T::KIND), Argument::text(id)],
        )
    }
}

impl Session<'_> {
    /// Returns the tree as the site key last signed it, and that signed checkpoint.
    pub(crate) fn head(&mut self) -> Result<(Frontier, Checkpoint)> {
        let rows = self.rows::<(String, String)>("SELECT frontier, note FROM head", Vec::new())?;
        let [(frontier, note)] = rows.as_slice() else {
            return Err(damaged("it has no signed head"));
        };

        let frontier: Frontier = from_json(frontier)?;
        let Ok(head) = Checkpoint::verify(note, &self.ledger.key) else {
            return Err(damaged("its head is not signed by keys/site.pub"));
        };
        if !frontier.is_well_formed()
            || frontier.size() != head.size
            || frontier.root() != head.root
        {
            return Err(damaged("its tree is not the one that was signed"));
        }
        Ok((frontier, head))
    }

    /// Returns the digest of the version of the configuration that was recorded last.
    pub fn configuration_in_force(&mut self) -> Result<Option<Digest>> {
        let last_event = self
            .last(EventKind::Configured)?
            .map(|recorded| recorded.entry.event);
        match last_event {
            Some(Event::Configured { digest, .. }) => Ok(Some(digest)),
            _ => Ok(None),
        }
    }
}

impl Entry {
    /// Stores the configuration's files in the vault, and returns the entry that records this
    /// version.
    pub fn configured(site: &Site, vault: &Vault) -> Result<Self> {
        let mut files = Vec::new();
        for source in site.sources.values() {
            vault.put(&source.content)?;
            files.push(FileDigest::of(&source.name, &source.content));
        }

        Ok(Self::new(Event::Configured {
            site: site.name.clone(),
            digest: site.digest,
            files,
            limited_by: site.limited_by,
            policy: Policy::of(site),
        }))
    }
}

impl Ledger {
    /// Records the configuration, unless it is the one recorded last. `follows` is the version that
    /// was in force when this one was read.
    pub fn record_configuration(
        &self,
        site: &Site,
        vault: &Vault,
        follows: Option<Digest>,
    ) -> Result<()> {
        if self.read()?.configuration_in_force()? == Some(site.digest) {
            return Ok(());
        }

        let entry = Entry::configured(site, vault)?;
        self.write(|transaction| {
            let last_event = transaction
                .last(EventKind::Configured)?
                .map(|recorded| recorded.entry.event);
            if let Some(Event::Configured { digest, policy, .. }) = last_event {
                if digest == site.digest {
                    return Ok(());
                }

                // Whether this version widens access was worked out against `follows`, and holds
                // for no other version.
                let reviews_policy_changes = policy.policy_changes || site.review.policy_changes;
                if reviews_policy_changes && Some(digest) != follows {
                    let error = Error::fault("the configuration changed while this was under way");
                    return Err(error.hint("run the command again"));
                }
            }
            transaction.append(entry)
        })
    }

    /// Records a denial. The caller makes the entry with `make_entry`, so that it can name what was
    /// asked for.
    pub fn record_denial(
        &self,
        action: &str,
        key: Option<PublicKey>,
        person: Option<&Person>,
        refusal: &Error,
        make_entry: impl FnOnce(Event) -> Entry,
    ) -> Result<()> {
        self.write(|transaction| {
            let reason = transaction.attach(None, &refusal.message)?;
            let label = person.map(|person| person.clearance.to_string());
            let entry = make_entry(Event::Denied {
                action: action.to_owned(),
                key,
                reason,
                label,
            });
            transaction.append(Entry {
                actor: person.map(|person| person.name.clone()),
                ..entry
            })
        })
    }

    /// Returns `result` unchanged. If it is an error, its message is first recorded as the reason
    /// why the request is blocked.
    pub fn record_blocker<T>(&self, id: RequestId, result: Result<T>) -> Result<T> {
        if let Err(error) = &result {
            // If the ledger itself is what fails, the first error is still the one to report.
            let _ = self.write(|transaction| transaction.block(id, &error.message));
        }
        result
    }

    /// Returns the signed head, for the caller to keep outside the site. The ledger stores a copy
    /// too.
    pub fn checkpoint(&self) -> Result<Checkpoint> {
        self.write(|transaction| {
            let (_, head) = transaction.head()?;
            let sql = "INSERT INTO checkpoints (size, note) VALUES ($1, $2) ON CONFLICT (size) DO \
                 NOTHING";
            transaction.execute(
                sql,
                vec![Argument::number(head.size), Argument::text(&head.note)],
            )?;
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
