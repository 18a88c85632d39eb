//! Finding the deliveries: in the folder, in archives, and in the vault.

use icelock_base::{Digest, Result, clock};
use icelock_ledger::{Request, State};
use icelock_trust::{ListedFile, SIGNATURE_SUFFIXES};

use super::PassRunner;
use crate::authentication::{Authentication, Unauthenticated};
use crate::inbox::archived_bags::{Bag, RefusedBag, may_be_bag};
use crate::inbox::arrival::Arrival;
use crate::inbox::envelope::Envelope;
use crate::inbox::folder::base_name;
use crate::inbox::receive::Delivery;

/// A manifest in the folder that could not be authenticated, with the reason.
pub(super) struct UnauthenticatedManifest<'a> {
    pub envelope: Envelope,
    pub refusal: Box<Unauthenticated<'a>>,
}

impl<'a> PassRunner<'a> {
    /// Returns the authenticated deliveries, whose files it claims, and the manifests that could
    /// not be authenticated.
    pub(super) fn find_deliveries(
        &mut self,
    ) -> Result<(Vec<Delivery<'a>>, Vec<UnauthenticatedManifest<'a>>)> {
        let (mut deliveries, unauthenticated) = self.authenticate_manifests();
        for delivery in &deliveries {
            self.claim(delivery);
        }

        // A file that a manifest lists is part of that delivery, even if it is signed or holds a
        // bag.
        deliveries.extend(self.find_signed_files());
        deliveries.extend(self.find_unsigned_files());
        deliveries.extend(self.find_archived_bags());

        if self.media.is_none() {
            let orphans = self.find_orphans(&deliveries)?;
            for orphan in &orphans {
                self.claim(orphan);
            }
            deliveries.extend(orphans);
        }
        Ok((deliveries, unauthenticated))
    }

    /// Sorts the folder's manifests into those that are authenticated and those that are not.
    fn authenticate_manifests(&mut self) -> (Vec<Delivery<'a>>, Vec<UnauthenticatedManifest<'a>>) {
        let mut deliveries = Vec::new();
        let mut unauthenticated = Vec::new();

        let names: Vec<String> = self
            .folder
            .manifests()
            .into_iter()
            .map(str::to_owned)
            .collect();
        for name in names {
            let has_signature = self.folder.has_signature_of(&name);
            if self.is_checked_manifest(&name)
                || (!has_signature && self.unsigned_feed_of(&name).is_some())
            {
                continue;
            }

            let result = self.read_and_authenticate(&name);
            let Some((envelope, authentication)) = self.ok_or_record_fault(None, result).flatten()
            else {
                // The manifest has gone or met a fault. The claims keep it and its signature for
                // the next pass.
                for suffix in SIGNATURE_SUFFIXES {
                    self.claims.add(format!("{name}{suffix}"));
                }
                self.claims.add(name);
                continue;
            };

            match authentication {
                Ok(authenticated) => {
                    deliveries.push(Delivery {
                        envelope,
                        authenticated,
                        other_folder: None,
                        archive: None,
                    });
                }
                Err(refusal) => unauthenticated.push(UnauthenticatedManifest { envelope, refusal }),
            }
        }
        (deliveries, unauthenticated)
    }

    /// Returns whether this manifest's delivery has been checked already, and only waits to be
    /// cleared from the inbox.
    fn is_checked_manifest(&self, name: &str) -> bool {
        self.arrivals.iter().any(|(request, arrival)| {
            request.state != State::Checking
                && arrival.manifest == name
                && self.is_already_copied(arrival, name)
        })
    }

    /// Returns `None` if the manifest has gone since the folder was listed.
    fn read_and_authenticate(&self, name: &str) -> Result<Option<(Envelope, Authentication<'a>)>> {
        let Some(envelope) = Envelope::read(&self.folder, name)? else {
            return Ok(None);
        };

        // A key need only be valid when its manifest first comes, however long the files then take.
        let digest = Digest::of(&envelope.manifest);
        let first_received_at = self
            .open_arrivals()
            .filter(|(request, _)| {
                request
                    .manifest()
                    .is_some_and(|manifest| manifest.digest == digest)
            })
            .map(|(request, _)| request.created_at)
            .min();
        let received_at = first_received_at.unwrap_or_else(clock::now);

        let authentication = self
            .landing
            .authenticate(&envelope, received_at, |tag| self.read_tag(&envelope, tag))?;
        Ok(Some((envelope, authentication)))
    }

    /// Reads one of a bag's tag files, from the folder or from among the files that were set aside.
    fn read_tag(&self, envelope: &Envelope, tag: &ListedFile) -> Result<Option<Vec<u8>>> {
        if let Some(content) = envelope.read_tag(&self.folder, tag) {
            return Ok(Some(content));
        }

        // rsync sends a bag's first tag files before its payload, so they may have been set aside
        // long ago.
        let Some(set_aside) = self.landing.find_set_aside(tag)? else {
            return Ok(None);
        };
        match set_aside.read_small(base_name(&tag.name)) {
            Ok(Some((content, _))) => Ok(Some(content)),
            Ok(None) | Err(_) => Ok(None),
        }
    }

    /// Returns the authenticated bags among the unclaimed archives. Bags that are refused are
    /// quarantined here.
    fn find_archived_bags(&mut self) -> Vec<Delivery<'a>> {
        let archives: Vec<String> = self
            .folder
            .entries
            .keys()
            .filter(|name| may_be_bag(name) && !self.claims.contains(name))
            .cloned()
            .collect();

        let mut deliveries = Vec::new();
        for name in archives {
            // An archive that is in the vault is not opened again. If its check met a fault, it
            // goes on as an orphan.
            if self
                .arrivals
                .iter()
                .any(|(_, arrival)| self.is_already_copied(arrival, &name))
            {
                self.claims.mark_known(name);
                continue;
            }

            let is_final = self.media.is_some() || self.are_quiet([&name]);
            match self.landing.open_archive(&self.folder, &name, is_final) {
                // The archive is no bag, or no complete one yet, so it stays unclaimed.
                Ok(None) => continue,
                Ok(Some(Bag::Authenticated(delivery))) => deliveries.push(*delivery),
                Ok(Some(Bag::Refused(refused))) => {
                    let RefusedBag {
                        envelope,
                        refusal,
                        archive,
                    } = *refused;
                    let result = self.quarantine(&envelope, refusal, Some(&archive));
                    self.ok_or_record_fault(None, result);
                }
                Err(fault) => self.pass.faults.push((None, fault.at(&name))),
            }
            self.claims.mark_known(name);
        }
        deliveries
    }

    /// Returns the deliveries of the requests that are being checked, but whose manifest is not
    /// among `present`.
    ///
    /// Such a manifest was removed from the inbox, or it came on media and the process died. The
    /// delivery goes on from the vault's copy.
    fn find_orphans(&mut self, present: &[Delivery<'a>]) -> Result<Vec<Delivery<'a>>> {
        let candidates: Vec<(Request, Arrival)> = self
            .open_arrivals()
            .filter(|(request, _)| !present.iter().any(|delivery| delivery.is_for(request)))
            .cloned()
            .collect();

        let mut orphans = Vec::new();
        for (request, arrival) in candidates {
            // Another process may be checking the request now, or may have finished since the
            // listing.
            let Some(_request_lock) = self.landing.site.layout.try_lock(request.id.lock_name())?
            else {
                continue;
            };
            let state = self.landing.ledger.read()?.request(request.id)?.state;
            if state != State::Checking {
                continue;
            }

            // An arrival that was rebuilt from the vault has not seen its manifest in the inbox.
            let is_replaced = arrival.media.is_none()
                && request.has_manifest()
                && arrival.seen.contains_key(&arrival.manifest)
                && present
                    .iter()
                    .any(|delivery| delivery.envelope.name == arrival.manifest);
            match self
                .landing
                .restore_or_quarantine(&request, &arrival, is_replaced)
            {
                Ok(Some(delivery)) => orphans.push(delivery),
                Ok(None) => {
                    self.arrivals.retain(|(other, _)| other.id != request.id);
                    self.pass.checked.push(request.id);
                }
                Err(fault) => self.pass.faults.push((Some(request.id), fault)),
            }
        }
        Ok(orphans)
    }
}
