//! Opening a request for a delivery.

use std::iter;
use std::path::Path;

use chrono::{DateTime, NaiveDate, Utc};
use icelock_base::{Digest, FileDigest, Result, Task};
use icelock_ledger::{Entry, Event, Kind, Media, Request, RequestId, SignatureRecord, State};
use icelock_site::Feed;
use icelock_trust::{ListedFile, PublicKey};

use crate::Landing;
use crate::authentication::{Authenticated, Authentication, Unauthenticated};
use crate::case::{Case, Disposition};
use crate::inbox::archived_bags::Archive;
use crate::inbox::arrival::Arrival;
use crate::inbox::envelope::Envelope;
use crate::inbox::folder::{Folder, Stamp, beside_manifest};
use crate::inbox::gather::copy_to_vault;
use crate::inbox::handover::Handover;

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
        if let Some(handover) = &self.envelope.handover {
            let in_folder = handover
                .seen
                .iter()
                .filter(|(_, seen)| seen.stamp != Stamp::default());
            return in_folder.map(|(name, _)| name.clone()).collect();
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

    /// Returns what orders the deliveries that arrive together: the feed, the number and the date.
    pub fn order(&self) -> (Option<String>, Option<u64>, Option<NaiveDate>) {
        let authenticated = &self.authenticated;
        let feed = authenticated.feed().map(|feed| feed.name.clone());
        (
            feed,
            authenticated.manifest().headers.sequence,
            authenticated.date(),
        )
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

        // The statement for a signed file is the same under any name and encryption.
        let has_same_file = authenticated.without_manifest().is_none_or(|sent| {
            request.sent_file() == sent.files.first()
                && request
                    .manifest()
                    .is_some_and(|manifest| manifest.name == self.envelope.name)
        });
        request
            .manifest()
            .is_some_and(|manifest| manifest.digest == authenticated.digest())
            && has_same_file
            && request.by.as_ref() == authenticated.signer().map(|signer| &signer.name)
            && request.by_key == authenticated.key()
            && request
                .tables()
                .eq(feed.into_iter().flat_map(Feed::table_names))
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

        let mut entry = received_entry(
            envelope,
            authenticated.feed(),
            Facts {
                key: authenticated.key(),
                sequence: authenticated.manifest().headers.sequence,
                date: authenticated.date(),
                declared: authenticated.label_beyond_feed(),
                media: media_description.cloned(),
                signing: self.keep_signing(authenticated)?,
            },
        );
        entry.actor = authenticated.signer().map(|signer| signer.name.clone());
        let request = self.ledger.write(|transaction| {
            let request = transaction.open(Kind::Import, entry)?;
            transaction.record_intent(request.id, &arrival)?;
            Ok(request)
        })?;
        Ok((request, arrival))
    }

    /// Puts the signer's key into the vault, and returns what else is needed to verify the
    /// signature without the site. A manifest that an Ed25519 or OpenSSH key has signed needs
    /// nothing.
    fn keep_signing(
        &self,
        authenticated: &Authenticated<'_>,
    ) -> Result<Option<Box<SignatureRecord>>> {
        let (Some(signer), Some(proof)) = (authenticated.signer(), authenticated.proof()) else {
            return Ok(None);
        };
        let mut record = SignatureRecord {
            signed_with: proof.signed_with.clone(),
            hash: None,
            key_file: None,
            subject: None,
        };
        if authenticated.without_manifest().is_some() {
            record.hash = proof.hash.as_ref().map(hex::encode);
        }
        if proof.key.needs_its_file()
            && let Some(key) = signer.find_verifying_key(&proof.key)
        {
            self.vault.put(key.file())?;
            record.key_file = Some(FileDigest::of("signer.key", key.file()));
            record.subject = key.subject().map(str::to_owned);
        }
        if record.hash.is_none() && record.key_file.is_none() {
            return Ok(None);
        }
        Ok(Some(Box::new(record)))
    }

    /// Opens a request for a delivery that is not authenticated, and quarantines it in the same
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
        let mut detail = "the manifest and its signature";
        if let Some(Handover { sent, .. }) = &envelope.handover {
            detail = if sent.is_unsigned {
                "the checksum file"
            } else {
                "the file and its signature"
            };
            case.import.files.extend(sent.files.clone());
            case.import.attachments = sent.wrappers.clone();
            case.import.wrappers = sent.wrappers.clone();
        }
        case.report
            .fail(detail, refusal.finding.in_file(&envelope.name));

        // A delivery that could have been meant for any feed gets the highest of their labels.
        let mut facts = Facts {
            key: refusal.key,
            media: media_description.cloned(),
            ..Facts::default()
        };
        if refusal.feed.is_none() {
            facts.declared = Some(self.site.highest_feed_label().to_string());
        }
        let mut entry = received_entry(envelope, refusal.feed, facts);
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
        // place is of no use, unless these are two discs of one delivery.
        let envelope = &delivery.envelope;
        let is_same_place = |arrival: &Arrival| {
            arrival.media.as_deref() == media && arrival.manifest == envelope.name
        };
        let mut arrival = match recorded {
            Some(recorded) if delivery.is_from_vault() || is_same_place(&recorded) => recorded,
            Some(recorded) if delivery.authenticated.manifest().headers.discs.is_some() => {
                recorded.on_next_disc(&envelope.name, media)
            }
            _ => Arrival::new(&envelope.name, media),
        };

        self.store_envelope(envelope, &mut arrival)?;
        Ok(Some((request, arrival)))
    }

    /// Copies the manifest and its signature into the vault, unless `arrival` shows that they are
    /// there already.
    fn store_envelope(&self, envelope: &Envelope, arrival: &mut Arrival) -> Result<()> {
        if let Some(handover) = &envelope.handover {
            for content in iter::once(&envelope.manifest).chain(&envelope.signature) {
                self.vault.put(content)?;
            }
            arrival.seen.extend(handover.seen.clone());
            return Ok(());
        }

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

/// What the ledger records about a delivery's arrival, beside its envelope and its feed.
#[derive(Default)]
struct Facts {
    key: Option<PublicKey>,
    sequence: Option<u64>,
    date: Option<NaiveDate>,
    /// The delivery's label, if its feed's label does not cover it.
    declared: Option<String>,
    media: Option<Media>,
    signing: Option<Box<SignatureRecord>>,
}

/// Returns the ledger entry that opens a request.
fn received_entry(envelope: &Envelope, feed: Option<&Feed>, facts: Facts) -> Entry {
    let Facts {
        key,
        sequence,
        date,
        declared,
        media,
        signing,
    } = facts;
    let event = Event::Received {
        manifest: FileDigest::of(&envelope.name, &envelope.manifest),
        signature: envelope.signature.as_ref().map(Digest::of),
        key,
        sequence,
        label: feed.map(|feed| feed.label.to_string()),
        declared,
        media,
        date,
        signing,
        without_manifest: envelope
            .handover
            .as_ref()
            .map(|handover| Box::new(handover.sent.clone())),
    };
    let mut tables = feed.into_iter().flat_map(Feed::table_names).cloned();
    Entry {
        feed: feed.map(|feed| feed.name.clone()),
        table: tables.next(),
        more_tables: tables.collect(),
        ..Entry::new(event)
    }
}
