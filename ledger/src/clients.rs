//! The client credentials with which people let their engines read, and the secrets that the site
//! derives for them. No secret is stored.

use chrono::{DateTime, Utc};
use icelock_base::{Digest, Result};

use crate::entry::term;
use crate::{Event, EventKind, Recorded, Search, Session, SignIn};

/// Client credentials, as their entries add up.
#[derive(Debug, Clone)]
pub struct Client {
    pub id: String,
    /// The name that its owner gave it.
    pub name: String,
    pub person: String,
    /// How its owner had signed in. The client works only while that key or account is theirs.
    pub sign_in: SignIn,
    pub issued_at: DateTime<Utc>,
    pub until: DateTime<Utc>,
    pub is_revoked: bool,
    /// Whether the site's key has been replaced since, which changes every secret, or the site was
    /// restored, which may have forgotten a revocation.
    pub is_void: bool,
}

impl Session<'_> {
    pub fn client(&mut self, id: &str) -> Result<Option<Client>> {
        let mut entries = self.entries_with_term(term("client", id))?.into_iter();
        let Some(Recorded {
            position,
            time,
            entry,
            ..
        }) = entries.next()
        else {
            return Ok(None);
        };
        let Event::ClientIssued {
            client: id,
            name,
            sign_in,
            until,
        } = entry.event
        else {
            return Ok(None);
        };

        let mut client = Client {
            id,
            name,
            person: entry.actor.unwrap_or_default(),
            sign_in,
            issued_at: time,
            until,
            is_revoked: false,
            is_void: false,
        };
        for later in entries {
            match later.entry.event {
                Event::ClientRenewed { until, .. } => client.until = until,
                Event::ClientRevoked { .. } => client.is_revoked = true,
                _ => {}
            }
        }
        for event in [EventKind::KeyRotated, EventKind::Restored] {
            client.is_void |= self
                .last(event)?
                .is_some_and(|last| last.position > position);
        }
        Ok(Some(client))
    }

    /// Returns one person's clients, or everyone's, oldest first.
    pub fn clients(&mut self, person: Option<&str>) -> Result<Vec<Client>> {
        let issued = self.search(&Search {
            event: Some(EventKind::ClientIssued),
            actor: person.map(str::to_owned),
            ..Search::default()
        })?;
        let mut clients = Vec::new();
        for recorded in issued {
            if let Event::ClientIssued { client, .. } = &recorded.entry.event {
                clients.extend(self.client(client)?);
            }
        }
        Ok(clients)
    }

    /// Derives a secret that only the holder of the site's key can compute. Ed25519 signatures are
    /// deterministic, so every worker derives the same one.
    pub fn derive_secret(&self, purpose: &str, subject: &str) -> Result<String> {
        let seal = self.seal(format!("icelock secret\0{purpose}\0{subject}").as_bytes())?;
        Ok(Digest::of(seal).hex())
    }
}
