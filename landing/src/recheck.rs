//! Checking a quarantined delivery again from the vault, after a contract or a rule was corrected
//! or a file came late.

use std::collections::BTreeMap;

use icelock_base::{Digest, Error, Result, text};
use icelock_ledger::{Entry, Event, Kind, Request, RequestFilter, RequestId, State};
use icelock_site::LockName;

use crate::Landing;
use crate::admission::LIVE_STATES;
use crate::inbox::arrival::{Arrival, SeenFile};
use crate::inbox::folder::{Stamp, beside_manifest};

impl Landing<'_> {
    /// Puts a quarantined delivery back to `checking`. The next pass over the inbox checks it
    /// afresh.
    pub fn reopen(&self, id: RequestId) -> Result<()> {
        let _intake_lock = self.site.layout.lock(LockName::Intake)?;
        let request = self.ledger.read()?.request(id)?;

        if request.state != State::Quarantined {
            return Err(Error::refused(format!(
                "{id} is {}, and only a quarantined delivery can be checked again",
                request.state
            ))
            .hint("`icelock list --kind import --state quarantined` lists those"));
        }
        if let Some(purge) = request.concealed_by() {
            return Err(Error::refused(format!("{purge} asks to purge {id}"))
                .hint(format!("have {purge} decided first")));
        }
        let dossier = self.ledger.read()?.dossier(&request)?;
        let findings = self.ledger.read()?.findings(&dossier)?;
        if findings.iter().any(|finding| finding.needs_resend) {
            return Err(Error::refused(format!(
                "{id} cannot be checked again: its bag had a file that was not signed for"
            ))
            .hint("have the bag made anew, and sent again"));
        }
        let Some(arrival) = self.arrival_from_vault(&request)? else {
            return Err(Error::refused(format!(
                "{id} cannot be checked again: its signature or its manifest was not accepted, or \
                 its feed or signer has changed since"
            ))
            .hint("have it sent again, which makes a new request"));
        };

        self.ledger.write(|transaction| {
            transaction.append(Entry::about(&request, Event::Rechecked))?;
            transaction.record_intent(id, &arrival)
        })
    }

    /// Builds an arrival from those of a request's listed files that the vault has. Returns `None`
    /// if today's configuration would not have opened this request.
    pub(crate) fn arrival_from_vault(&self, request: &Request) -> Result<Option<Arrival>> {
        let Some(manifest) = request.manifest() else {
            return Ok(None);
        };
        let Some(delivery) = self.delivery_from_vault(request, &manifest.name, None)? else {
            return Ok(None);
        };

        // The signed digest says what the file is, so it does not matter which delivery brought it
        // to the vault.
        let mut arrival = Arrival::new(&manifest.name, None);
        for file in &delivery.authenticated.manifest().files {
            let Some(digest) = self.vault.digest_of(&file.checksum)? else {
                continue;
            };
            let Some(bytes) = self.vault.size(&digest)? else {
                continue;
            };
            let seen = SeenFile {
                stamp: Stamp::default(),
                digest,
                bytes,
                in_vault: true,
            };
            arrival
                .seen
                .insert(beside_manifest(&manifest.name, &file.name), seen);
        }
        Ok(Some(arrival))
    }

    /// Returns a feed's quarantined deliveries that are worth checking again.
    ///
    /// Attempts at the same delivery share a sequence number, or a manifest if they have no number.
    /// Only the last attempt counts, and only if no other attempt is on main or on its way there.
    pub fn backlog(&self, feed: &str) -> Result<Vec<RequestId>> {
        if !self.site.feeds.contains_key(feed) {
            return Err(
                Error::refused(format!("no feed {feed:?} is declared")).hint(text::suggest(
                    feed,
                    self.site.feeds.keys().map(String::as_str),
                )),
            );
        }

        let filter = RequestFilter {
            kind: Some(Kind::Import),
            channel: Some(feed.to_owned()),
            ..RequestFilter::default()
        };
        let mut attempts_by_delivery: BTreeMap<DeliveryKey, Vec<Request>> = BTreeMap::new();
        for request in self.ledger.read()?.requests(&filter)? {
            attempts_by_delivery
                .entry(DeliveryKey::of(&request))
                .or_default()
                .push(request);
        }

        let mut backlog = Vec::new();
        for attempts in attempts_by_delivery.values() {
            if attempts
                .iter()
                .any(|attempt| LIVE_STATES.contains(&attempt.state))
            {
                continue;
            }
            if let Some(last) = attempts
                .iter()
                .rfind(|attempt| attempt.state != State::Duplicate)
                && last.state == State::Quarantined
            {
                backlog.push(last.id);
            }
        }
        Ok(backlog)
    }
}

/// What all the attempts to send one delivery have in common. Deliveries without a number sort
/// first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum DeliveryKey {
    Manifest(Option<Digest>),
    Sequence(u64),
}

impl DeliveryKey {
    fn of(request: &Request) -> Self {
        match request.sequence() {
            Some(sequence) => Self::Sequence(sequence),
            None => Self::Manifest(request.manifest().map(|manifest| manifest.digest)),
        }
    }
}
