//! Opening a request for a manifest, and finding the delivery of a request that is already open.

use std::iter;
use std::path::Path;

use chrono::{DateTime, Utc};
use icelock_base::{Check, Digest, Finding, Result, Task};
use icelock_ledger::{Kind, Media, Request, RequestId, State};
use icelock_trust::ListedFile;

use crate::Landing;
use crate::admission::{Authenticated, Authentication, Unauthenticated};
use crate::case::{Case, Disposition};
use crate::inbox::archived_bags::Archive;
use crate::inbox::arrival::Arrival;
use crate::inbox::envelope::Envelope;
use crate::inbox::folder::{Folder, beside_manifest};
use crate::inbox::gather::copy_to_vault;

/// An authenticated manifest, and where its files are to be found.
pub struct Delivery<'a> {
    pub envelope: Envelope,
    pub authenticated: Authenticated<'a>,
    /// The folder that has its files, if that is not the folder of this pass. It lists what came
    /// out of the delivery's archive, or the media that an interrupted `ingest DIR` was reading.
    pub other_folder: Option<Folder>,
    /// The zip or tar file in which it came, if it is an archived bag.
    pub archive: Option<Archive>,
}

impl Delivery<'_> {
    /// Returns the names of the files that the delivery claims in the folder of this pass.
    pub fn file_names(&self) -> Vec<String> {
        if self.other_folder.is_some() {
            return Vec::new();
        }

        let listed = &self.authenticated.manifest().files;
        let mut names: Vec<String> = listed
            .iter()
            .map(|file| beside_manifest(&self.envelope.name, &file.name))
            .collect();
        if !self.is_from_vault() {
            names.extend(self.envelope.file_names());
        }
        names
    }

    /// Returns the feed and the sequence number that the manifest states.
    pub fn feed_and_sequence(&self) -> (Option<String>, Option<u64>) {
        let headers = &self.authenticated.manifest().headers;
        (headers.feed.clone(), headers.sequence)
    }

    /// Returns whether the manifest was read from the vault, and not from a folder.
    pub fn is_from_vault(&self) -> bool {
        self.envelope.stamps.is_empty()
    }

    /// Returns whether `request` was opened for this manifest, by this signer, under the feed as it
    /// is declared today.
    pub fn is_for(&self, request: &Request) -> bool {
        let authenticated = &self.authenticated;
        let feed = authenticated.feed();

        request
            .manifest()
            .is_some_and(|manifest| manifest.digest == authenticated.digest())
            && request.by.as_ref() == Some(&authenticated.signer().name)
            && request.by_key == Some(authenticated.key())
            && request.table.as_ref() == feed.map(|feed| &feed.table)
            && request.label == feed.map(|feed| feed.label.to_string())
    }
}

impl<'a> Landing<'a> {
    /// Verifies a manifest's signature and parses it. `read_tag` supplies a bag's tag files.
    ///
    /// An error from `read_tag` is a fault of ours. It is returned as an error, so that the file is
    /// not taken for one that the sender left out.
    pub(crate) fn authenticate(
        &self,
        envelope: &Envelope,
        received_at: DateTime<Utc>,
        read_tag: impl Fn(&ListedFile) -> Result<Option<Vec<u8>>>,
    ) -> Result<Authentication<'a>> {
        let mut fault = None;
        let mut fetch = |tag: &ListedFile| match read_tag(tag) {
            Ok(content) => content,
            Err(error) => {
                fault = Some(error);
                None
            }
        };
        let authentication = Authenticated::new(self.site, envelope, received_at, &mut fetch);

        match fault {
            Some(error) => Err(error),
            None => Ok(authentication),
        }
    }

    /// Opens a request for a delivery that has none.
    pub(crate) fn open_request(
        &self,
        delivery: &Delivery<'_>,
        media: Option<&Path>,
        media_description: Option<&Media>,
    ) -> Result<(Request, Arrival)> {
        let Delivery {
            envelope,
            authenticated,
            ..
        } = delivery;

        let mut arrival = Arrival::new(&envelope.name, media);
        self.store_envelope(envelope, &mut arrival)?;
        // A bag cannot be read again from the vault without its tag files.
        for (checksum, content) in authenticated.tags() {
            self.vault
                .copy_in(content.as_slice(), checksum.is_sha512(), &Task::unwatched())?
                .keep()?;
        }

        let entry = envelope.received_entry(
            Some(authenticated.key()),
            authenticated.manifest().headers.sequence,
            authenticated.feed(),
            authenticated.label_beyond_feed(),
            media_description,
        );
        let request = self.ledger.write(|transaction| {
            let request = transaction.open(Kind::Import, entry.by(&authenticated.signer().name))?;
            transaction.record_intent(request.id, &arrival)?;
            Ok(request)
        })?;
        Ok((request, arrival))
    }

    /// Opens a request for a manifest that is not authenticated, and quarantines it in the same
    /// transaction.
    pub(crate) fn open_quarantined_request(
        &self,
        envelope: &Envelope,
        refusal: Unauthenticated<'_>,
        archive: Option<&Archive>,
        media: Option<&Path>,
        media_description: Option<&Media>,
    ) -> Result<RequestId> {
        let mut arrival = Arrival::new(&envelope.name, media);
        self.store_envelope(envelope, &mut arrival)?;
        if let Some(archive) = archive {
            arrival.record_archive(archive);
        }

        let mut case = Case::default();
        case.import.files.extend(arrival.archive_file());
        case.report.fail(
            "the manifest and its signature",
            refusal.finding.in_file(&envelope.name),
        );

        // The delivery could have been meant for any feed, so it gets the highest of their labels.
        let label = self.site.highest_feed_label().to_string();
        let mut entry =
            envelope.received_entry(refusal.key, None, None, Some(label), media_description);
        entry.actor = refusal.signer.map(|signer| signer.name.clone());

        self.ledger.write(|transaction| {
            let request = transaction.open(Kind::Import, entry)?;
            transaction.record_intent(request.id, &arrival)?;
            self.record(transaction, &request, case, Disposition::Quarantined)?;
            Ok(request.id)
        })
    }

    /// Returns a delivery's request and arrival as they are now, or `None` if the request has been
    /// checked meanwhile. The caller holds the request's lock.
    pub(crate) fn resume(
        &self,
        delivery: &Delivery<'_>,
        id: RequestId,
        media: Option<&Path>,
    ) -> Result<Option<(Request, Arrival)>> {
        let (request, recorded) = self.load_arrival(id)?;
        if request.state != State::Checking {
            return Ok(None);
        }

        // If the same manifest has now come in another place, the record of the files in the old
        // place is of no use.
        let envelope = &delivery.envelope;
        let is_same_place = |arrival: &Arrival| {
            arrival.media.as_deref() == media && arrival.manifest == envelope.name
        };
        let mut arrival = match recorded {
            Some(recorded) if delivery.is_from_vault() || is_same_place(&recorded) => recorded,
            _ => Arrival::new(&envelope.name, media),
        };

        self.store_envelope(envelope, &mut arrival)?;
        Ok(Some((request, arrival)))
    }

    /// Restores a waiting request's delivery from the vault.
    ///
    /// Quarantines the request instead, and returns `None`, if another manifest has taken its name
    /// (`is_replaced`), or if today's configuration would not have opened this request for it.
    pub(crate) fn restore_or_quarantine(
        &self,
        request: &Request,
        arrival: &Arrival,
        is_replaced: bool,
    ) -> Result<Option<Delivery<'a>>> {
        let finding = match self.delivery_from_vault(
            request,
            &arrival.manifest,
            arrival.media.as_deref(),
        )? {
            Some(delivery) if !is_replaced => return Ok(Some(delivery)),
            Some(_) => Finding::error(
                Check::Checksum,
                "another manifest took this one's name before its files had arrived",
            ),
            None => Finding::error(
                Check::Signature,
                "the feed or its signer was changed in the configuration while this delivery was \
                 arriving",
            ),
        };
        let finding = finding
            .hint("what is now in the inbox is checked afresh, as a new request")
            .in_file(&arrival.manifest);

        let mut case = Case::default();
        case.report.fail("the manifest and its signature", finding);
        self.ledger.write(|transaction| {
            transaction.clear_intent::<Arrival>(request.id)?;
            self.record(transaction, request, case, Disposition::Quarantined)
        })?;
        Ok(None)
    }

    /// Rebuilds a request's delivery from the vault's copies of its manifest and signature. Returns
    /// `None` unless today's configuration accepts the signature, for the same signer and feed as
    /// when the request was opened.
    pub(crate) fn delivery_from_vault(
        &self,
        request: &Request,
        manifest_name: &str,
        media: Option<&Path>,
    ) -> Result<Option<Delivery<'a>>> {
        let Some(envelope) = self.envelope_from_vault(request, manifest_name)? else {
            return Ok(None);
        };

        let authentication = self.authenticate(&envelope, request.created_at, |tag| {
            self.read_tag_from_vault(tag)
        })?;
        let other_folder = media.map(|media| Folder::list(media).unwrap_or_default());
        let Ok(authenticated) = authentication else {
            return Ok(None);
        };

        let delivery = Delivery {
            envelope,
            authenticated,
            other_folder,
            archive: None,
        };
        if !delivery.is_for(request) {
            return Ok(None);
        }
        Ok(Some(delivery))
    }

    /// Returns `None` if a repair has written off the manifest or its signature.
    fn envelope_from_vault(
        &self,
        request: &Request,
        manifest_name: &str,
    ) -> Result<Option<Envelope>> {
        let manifest_digest = request.manifest().map(|manifest| manifest.digest);
        let signature_digest = request.signature();
        if self.is_written_off(manifest_digest)? || self.is_written_off(signature_digest)? {
            return Ok(None);
        }

        let manifest = match manifest_digest {
            Some(digest) => self.vault.read(&digest)?,
            None => Vec::new(),
        };
        let signature = match signature_digest {
            Some(digest) => Some(self.vault.read(&digest)?),
            None => None,
        };
        Ok(Some(Envelope::from_vault(
            manifest_name,
            manifest,
            signature,
        )))
    }

    /// Returns whether the vault has lost this file, and a repair has accepted the loss.
    fn is_written_off(&self, digest: Option<Digest>) -> Result<bool> {
        let Some(digest) = digest else {
            return Ok(false);
        };
        if self
            .vault
            .find_damage(&digest, &Task::unwatched())?
            .is_none()
        {
            return Ok(false);
        }
        let is_needed = self
            .ledger
            .read()?
            .originals()?
            .holders(&digest)
            .next()
            .is_some();
        Ok(!is_needed)
    }

    fn read_tag_from_vault(&self, tag: &ListedFile) -> Result<Option<Vec<u8>>> {
        match self.vault.digest_of(&tag.checksum)? {
            Some(digest) => self.vault.find(&digest),
            None => Ok(None),
        }
    }

    /// Copies the manifest and its signature into the vault, unless `arrival` shows that they are
    /// there already.
    fn store_envelope(&self, envelope: &Envelope, arrival: &mut Arrival) -> Result<()> {
        // An envelope that came from the vault has no stamps, so nothing is copied for it.
        let contents = iter::once(&envelope.manifest).chain(&envelope.signature);
        for ((name, content), &stamp) in envelope
            .file_names()
            .into_iter()
            .zip(contents)
            .zip(&envelope.stamps)
        {
            let is_stored = arrival
                .seen
                .get(&name)
                .is_some_and(|seen| seen.stamp == stamp);
            if !is_stored {
                let seen = copy_to_vault(
                    self.vault,
                    content.as_slice(),
                    stamp,
                    None,
                    || true,
                    &Task::unwatched(),
                )?;
                arrival.seen.insert(name, seen);
            }
        }
        Ok(())
    }
}
