//! Opening a request for a manifest, and finding the delivery of a request that is open.

use std::path::Path;

use chrono::{DateTime, Utc};
use icelock_base::{Check, Digest, Finding, Result, Task};
use icelock_ledger::{Entry, Kind, Media, Request, RequestId, State};
use icelock_trust::ListedFile;

use crate::Landing;
use crate::admission::{Authenticated, Unauthenticated};
use crate::case::{Case, Disposition};
use crate::inbox::archived::Archive;
use crate::inbox::arrival::Arrival;
use crate::inbox::envelope::Envelope;
use crate::inbox::folder::{Folder, beside_manifest};
use crate::inbox::gather::copy;

pub struct Delivery<'a> {
    pub envelope: Envelope,
    pub authenticated: Authenticated<'a>,
    /// What came out of its archive, or the media that an interrupted `ingest DIR` was reading.
    pub other_folder: Option<Folder>,
    pub archive: Option<Archive>,
}

impl Delivery<'_> {
    /// The files that it claims in the folder of this pass.
    pub fn names(&self) -> Vec<String> {
        let listed =
            self.authenticated.manifest().files.iter().map(|file| beside_manifest(&self.envelope.name, &file.name));
        let envelope = self.envelope.names().into_iter().take(if self.is_from_vault() { 0 } else { 2 });
        listed.chain(envelope).filter(|_| self.other_folder.is_none()).collect()
    }

    pub fn is_from_vault(&self) -> bool {
        self.envelope.stamps.is_empty()
    }

    /// Whether a request was opened for this manifest, by this signer, under a feed as it is declared today.
    pub fn is_for(&self, request: &Request) -> bool {
        let (feed, signer) = (self.authenticated.feed(), self.authenticated.signer());
        request.manifest().is_some_and(|manifest| manifest.digest == self.authenticated.digest())
            && (request.by.as_ref(), request.by_key) == (Some(&signer.name), Some(self.authenticated.key()))
            && request.table.as_ref() == feed.map(|feed| &feed.table)
            && request.label == feed.map(|feed| feed.label.to_string())
    }
}

impl<'a> Landing<'a> {
    /// What is known of a delivery's files now. `None` if its request has been judged meanwhile.
    pub(crate) fn resume(
        &self,
        delivery: &Delivery<'_>,
        id: RequestId,
        media: Option<&Path>,
    ) -> Result<Option<(Request, Arrival)>> {
        let (request, known) =
            self.ledger.read().and_then(|mut session| Ok((session.request(id)?, session.intent::<Arrival>(id)?)))?;
        if request.state != State::Checking {
            return Ok(None);
        }
        let is_here = |known: &Arrival| {
            delivery.is_from_vault() || (known.media.as_deref() == media && known.manifest == delivery.envelope.name)
        };
        Ok(Some((request, self.keep(&delivery.envelope, known.filter(is_here), media)?)))
    }

    /// Opens a request for a delivery that has none.
    pub(crate) fn receive(
        &self,
        delivery: &Delivery<'_>,
        media: Option<&Path>,
        described: Option<&Media>,
    ) -> Result<(Request, Arrival)> {
        let Delivery { envelope, authenticated, .. } = delivery;
        let arrival = self.keep(envelope, None, media)?;
        // A bag cannot be read again from the vault without these.
        for (checksum, content) in authenticated.tags() {
            self.vault.copy_in(content.as_slice(), checksum.is_sha512(), &Task::unwatched())?.keep()?;
        }
        let (feed, signer) = (authenticated.feed(), authenticated.signer());
        let entry = envelope.received(
            Some(authenticated.key()),
            authenticated.manifest().headers.sequence,
            feed,
            authenticated.label_beyond_feed(),
            described,
        );
        let request = self.ledger.write(|transaction| {
            let request = transaction.open(Kind::Import, entry.by(&signer.name))?;
            transaction.intend(request.id, &arrival).map(|()| request)
        })?;
        Ok((request, arrival))
    }

    pub(crate) fn refuse_unauthenticated(
        &self,
        envelope: &Envelope,
        refusal: Unauthenticated<'_>,
        archive: Option<&Archive>,
        media: Option<&Path>,
        described: Option<&Media>,
    ) -> Result<RequestId> {
        let mut arrival = self.keep(envelope, None, media)?;
        arrival.came_in(archive);
        let mut case = Case::default();
        case.import.files.extend(arrival.kept_archive());
        case.report.fail("the manifest and its signature", refusal.finding.in_file(&envelope.name));
        let entry =
            envelope.received(refusal.key, None, None, Some(self.site.highest_feed_label().to_string()), described);
        let entry = Entry { actor: refusal.signer.map(|signer| signer.name.clone()), ..entry };
        self.ledger.write(|transaction| {
            let request = transaction.open(Kind::Import, entry)?;
            transaction.intend(request.id, &arrival)?;
            self.record(transaction, &request, case, Disposition::Quarantined).map(|()| request.id)
        })
    }

    /// A waiting request's delivery, from the vault. If another manifest has taken its name, or today's configuration
    /// would not have opened this request for it, the request is closed, and this is `None`.
    pub(crate) fn revive(
        &self,
        request: &Request,
        arrival: &Arrival,
        is_replaced: bool,
    ) -> Result<Option<Delivery<'a>>> {
        let (check, problem) = match self.delivery_from_vault(request, &arrival.manifest, arrival.media.as_deref())? {
            Some(delivery) if !is_replaced => return Ok(Some(delivery)),
            Some(_) => (Check::Checksum, "another manifest took this one's name before its files had arrived"),
            None => (
                Check::Signature,
                "the feed or its signer was changed in the configuration while this delivery was arriving",
            ),
        };
        let finding =
            Finding::error(check, problem).hint("what is now in the inbox is checked afresh, as a new request");
        let mut case = Case::default();
        case.report.fail("the manifest and its signature", finding.in_file(&arrival.manifest));
        self.ledger.write(|transaction| {
            transaction.fulfil::<Arrival>(request.id)?;
            self.record(transaction, request, case, Disposition::Quarantined).map(|()| None)
        })
    }

    /// `None` unless today's configuration accepts its signature, for the same signer and feed as then.
    pub(crate) fn delivery_from_vault(
        &self,
        request: &Request,
        name: &str,
        media: Option<&Path>,
    ) -> Result<Option<Delivery<'a>>> {
        for digest in request.manifest().iter().map(|manifest| manifest.digest).chain(request.signature()) {
            let is_lost = self.vault.find_damage(&digest, &Task::unwatched())?.is_some();
            if is_lost && self.ledger.read()?.originals()?.holders(&digest).next().is_none() {
                // A repair has given it up.
                return Ok(None);
            }
        }
        let read = |digest: Option<Digest>| digest.map(|digest| self.vault.read(&digest)).transpose();
        let manifest = read(request.manifest().map(|manifest| manifest.digest))?.unwrap_or_default();
        let envelope = Envelope::from_vault(name, manifest, read(request.signature())?);
        let authenticated = self.authenticate(&envelope, request.created_at, |tag| {
            self.vault.digest_of(&tag.checksum)?.map_or(Ok(None), |digest| self.vault.find(&digest))
        })?;
        let other_folder = media.map(|media| Folder::list(media).unwrap_or_default());
        let delivery =
            authenticated.ok().map(|authenticated| Delivery { envelope, authenticated, other_folder, archive: None });
        Ok(delivery.filter(|delivery| delivery.is_for(request)))
    }

    /// A tag file that cannot be fetched is a fault of ours, and must not pass for one that is missing.
    pub(crate) fn authenticate(
        &self,
        envelope: &Envelope,
        received_at: DateTime<Utc>,
        fetch: impl Fn(&ListedFile) -> Result<Option<Vec<u8>>>,
    ) -> Result<Result<Authenticated<'a>, Box<Unauthenticated<'a>>>> {
        let mut fault = None;
        let outcome = Authenticated::new(self.site, envelope, received_at, &mut |tag| {
            fetch(tag).map_err(|error| fault = Some(error)).ok()?
        });
        fault.map_or(Ok(outcome), Err)
    }

    /// Puts the manifest and its signature in the vault, unless `known` shows that they are there.
    fn keep(&self, envelope: &Envelope, known: Option<Arrival>, media: Option<&Path>) -> Result<Arrival> {
        let mut arrival = known.unwrap_or_else(|| Arrival {
            media: media.map(Path::to_owned),
            manifest: envelope.name.clone(),
            ..Arrival::default()
        });
        let contents = [Some(&envelope.manifest), envelope.signature.as_ref()].into_iter().flatten();
        for ((name, content), stamp) in envelope.names().into_iter().zip(contents).zip(&envelope.stamps) {
            if arrival.seen.get(&name).is_none_or(|seen| seen.stamp != *stamp) {
                arrival
                    .seen
                    .insert(name, copy(self.vault, content.as_slice(), *stamp, None, || true, &Task::unwatched())?);
            }
        }
        Ok(arrival)
    }
}
