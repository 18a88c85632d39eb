//! Replacing the site key while keeping the same log. Today's key signs the whole tree, and so
//! vouches for the keys before it.

use icelock_base::{Digest, Error, Result};
use icelock_trust::{PublicKey, SecretKey};

use crate::erase::Annex;
use crate::store::Argument;
use crate::{Checkpoint, Entry, Event, EventKind, Ledger, RequestFilter, Session, Transaction};

impl Ledger {
    /// Replaces the site's key. Whatever is trusted by its seal alone is sealed again, so that the
    /// old key can forge nothing from here on.
    pub fn rotate(&self, old: SecretKey, new: SecretKey, reason: &str) -> Result<()> {
        self.write(|transaction| {
            let previous = old.public();
            let key = new.public();

            transaction.secret = old.into();
            let reason = transaction.attach(None, &reason)?;
            transaction.append(Entry::new(Event::KeyRotated {
                previous,
                key,
                reason,
            }))?;

            transaction.secret = new.into();
            transaction.reseal_requests()?;
            transaction.reseal_erased_annexes()
        })
    }
}

impl Transaction<'_> {
    /// Verifies each request's seal with the old key, and then seals the request with the new one.
    fn reseal_requests(&mut self) -> Result<()> {
        for listed in self.requests(&RequestFilter::default())? {
            let request = self.request(listed.id)?;
            self.store_request(&request, 0)?;

            // Storing a request clears the reason why it is blocked.
            if let Some(reason) = &request.blocked_on {
                self.block(request.id, reason)?;
            }
        }
        Ok(())
    }

    /// Does the same for the seals that take the place of erased annexes.
    fn reseal_erased_annexes(&mut self) -> Result<()> {
        let sql = "SELECT digest FROM annexes WHERE salt = $1";
        for (digest,) in self.rows::<(String,)>(sql, vec![Argument::text("")])? {
            let digest: Digest = digest.parse()?;
            if let Annex::Erased { replacement } = self.stored_annex(&digest)? {
                self.erase_annex(digest, replacement)?;
            }
        }
        Ok(())
    }
}

impl Session<'_> {
    /// Returns the site's former keys, each with the size that the log had when it was replaced.
    pub fn former_keys(&mut self) -> Result<Vec<(PublicKey, u64)>> {
        let mut keys = Vec::new();
        for recorded in self.all(EventKind::KeyRotated, None)? {
            if let Event::KeyRotated { previous, .. } = recorded.entry.event {
                keys.push((previous, recorded.position));
            }
        }
        Ok(keys)
    }

    /// Reads a checkpoint that today's key or a former key signed. A former key vouches only for
    /// the log as it was before that key was replaced.
    pub fn verify_checkpoint(&mut self, note: &str) -> Result<Checkpoint> {
        let refusal = match Checkpoint::verify(note, &self.ledger.key) {
            Ok(checkpoint) => return Ok(checkpoint),
            Err(refusal) => refusal,
        };

        for (key, size_when_replaced) in self.former_keys()? {
            let Ok(checkpoint) = Checkpoint::verify(note, &key) else {
                continue;
            };
            if checkpoint.size > size_when_replaced {
                return Err(Error::refused(
                    "the checkpoint was signed by a former key, after that was replaced",
                )
                .hint("find out who still has that key"));
            }
            return Ok(checkpoint);
        }
        Err(refusal)
    }

    /// Returns whether the head is signed by the key with which the ledger was opened.
    pub fn has_signed_head(&mut self) -> Result<bool> {
        let heads = self.rows::<(String,)>("SELECT note FROM head", Vec::new())?;
        Ok(heads
            .iter()
            .any(|(note,)| Checkpoint::verify(note, &self.ledger.key).is_ok()))
    }
}
