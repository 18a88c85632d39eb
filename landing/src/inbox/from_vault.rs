//! Finding the delivery of a request that is already open, when its files are no longer at hand.

use std::path::Path;

use icelock_base::{Check, Digest, Finding, Result, Task};
use icelock_ledger::{Event, Request, WithoutManifest};
use icelock_trust::{ListedFile, Proof};

use crate::Landing;
use crate::authentication::{Authenticated, Sender, accept_signer};
use crate::case::{Case, Disposition};
use crate::inbox::arrival::Arrival;
use crate::inbox::envelope::Envelope;
use crate::inbox::folder::Folder;
use crate::inbox::handover::Handover;
use crate::inbox::receive::Delivery;

impl<'a> Landing<'a> {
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
        let Some(mut envelope) = self.envelope_from_vault(request, manifest_name)? else {
            return Ok(None);
        };

        let authenticated = if request.has_manifest() {
            self.authenticate(&envelope, request.created_at, |tag| {
                self.read_tag_from_vault(tag)
            })?
            .ok()
        } else {
            self.authenticate_recorded(request, &mut envelope)?
        };
        let other_folder = media.map(|media| Folder::list(media).unwrap_or_default());
        let Some(authenticated) = authenticated else {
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

    /// Authenticates again a delivery that came without a manifest. Its signature was verified when
    /// it came, so this only asks whether its sender is still accepted.
    fn authenticate_recorded(
        &self,
        request: &Request,
        envelope: &mut Envelope,
    ) -> Result<Option<Authenticated<'a>>> {
        let Some(sent) = self
            .sent_files(request)?
            .filter(|sent| sent.data_files().next().is_some())
        else {
            return Ok(None);
        };
        let sender = match request.by_key {
            Some(key) => {
                let signed_with = request
                    .import()
                    .and_then(|import| import.signed_with.clone());
                let proof = Proof {
                    key,
                    signed_with,
                    signed_at: None,
                    hash: None,
                };
                let person = accept_signer(self.site, "the file", &proof, request.created_at).ok();
                person.map(|person| Sender::Signer { person, proof })
            }
            None => {
                let feed = request.feed().and_then(|name| self.site.feeds.get(name));
                feed.filter(|feed| feed.unsigned_folder.is_some())
                    .map(Sender::Folder)
            }
        };
        let authenticated = sender.map(|sender| {
            Authenticated::of_files(self.site, envelope, sender, &sent, request.sequence())
        });
        envelope.handover = Some(Handover {
            sent,
            ..Handover::default()
        });
        Ok(authenticated)
    }

    /// Returns the files of a request that came without a manifest.
    pub(crate) fn sent_files(&self, request: &Request) -> Result<Option<WithoutManifest>> {
        let opening = self.ledger.read()?.history(request.id)?.into_iter().next();
        match opening.map(|recorded| recorded.entry.event) {
            Some(Event::Received {
                without_manifest: Some(sent),
                ..
            }) => Ok(Some(*sent)),
            _ => Ok(None),
        }
    }
}
