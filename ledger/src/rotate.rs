//! A new site key for the same log. Today's key signs the whole tree, and so vouches for the keys before it.

use icelock_base::{Error, Result};
use icelock_trust::{PublicKey, SecretKey};

use crate::erase::Annex;
use crate::store::Argument;
use crate::{Checkpoint, Entry, Event, EventKind, Ledger, RequestFilter, Session, Transaction};

impl Ledger {
    /// Whatever is trusted by its seal alone is sealed anew, so that the old key can forge nothing from here on.
    pub fn rotate(&self, old: SecretKey, new: SecretKey, reason: &str) -> Result<()> {
        self.write(|transaction| {
            let (previous, key) = (old.public(), new.public());
            transaction.secret = old.into();
            let reason = transaction.attach(None, &reason)?;
            transaction.append(Entry::new(Event::KeyRotated { previous, key, reason }))?;
            transaction.secret = new.into();
            transaction.seal_anew()
        })
    }
}

impl Transaction<'_> {
    /// Each is read under the old key first.
    fn seal_anew(&mut self) -> Result<()> {
        for listed in self.requests(&RequestFilter::default())? {
            let request = self.request(listed.id)?;
            self.store(&request, 0)?;
            request.blocked_on.map(|reason| self.block(request.id, &reason)).transpose()?;
        }
        for (digest,) in
            self.rows::<(String,)>("SELECT digest FROM annexes WHERE salt = $1", vec![Argument::text("")])?
        {
            if let Annex::Erased(stand_in) = self.stored_annex(&digest.parse()?)? {
                self.erase(digest.parse()?, stand_in)?;
            }
        }
        Ok(())
    }
}

impl Session<'_> {
    /// Each with the size of the log when it was replaced.
    pub fn former_keys(&mut self) -> Result<Vec<(PublicKey, u64)>> {
        let former =
            self.all(EventKind::KeyRotated, None)?.into_iter().filter_map(|recorded| match recorded.entry.event {
                Event::KeyRotated { previous, .. } => Some((previous, recorded.position)),
                _ => None,
            });
        Ok(former.collect())
    }

    /// A former key vouches only for the log as it was in its time.
    pub fn verify_checkpoint(&mut self, note: &str) -> Result<Checkpoint> {
        Checkpoint::verify(note, &self.ledger.key).or_else(|refusal| {
            let mut signed = self
                .former_keys()?
                .into_iter()
                .filter_map(|(key, until)| Some((Checkpoint::verify(note, &key).ok()?, until)));
            match signed.next() {
                Some((checkpoint, until)) if checkpoint.size <= until => Ok(checkpoint),
                Some(_) => Err(Error::refused("the checkpoint was signed by a former key, after that was replaced")
                    .hint("find out who still has that key")),
                None => Err(refusal),
            }
        })
    }

    pub fn is_signed(&mut self) -> Result<bool> {
        let heads = self.rows::<(String,)>("SELECT note FROM head", Vec::new())?;
        Ok(heads.iter().any(|(note,)| Checkpoint::verify(note, &self.ledger.key).is_ok()))
    }
}
