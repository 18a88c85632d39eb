//! Finding the deliveries: in the folder, in archives, and in the vault.

use icelock_base::{Digest, Result, clock};
use icelock_ledger::State;
use icelock_trust::SIGNATURE_SUFFIXES;

use super::Walk;
use crate::admission::{Authenticated, Unauthenticated};
use crate::inbox::archived::{Bag, may_be_bag};
use crate::inbox::envelope::Envelope;
use crate::inbox::folder::base_name;
use crate::inbox::receive::Delivery;

impl<'a> Walk<'a> {
    pub(super) fn authenticate(&mut self) -> (Vec<Delivery<'a>>, Vec<(Envelope, Box<Unauthenticated<'a>>)>) {
        let (mut deliveries, mut unauthenticated) = (Vec::new(), Vec::new());
        for name in Vec::from_iter(self.folder.manifests().into_iter().map(str::to_owned)) {
            if self.arrivals.iter().any(|(request, arrival)| {
                request.state != State::Checking && arrival.manifest == name && self.is_judged(arrival, &name)
            }) {
                continue;
            }
            let read = Envelope::read(&self.folder, &name).and_then(|envelope| {
                envelope.map(|envelope| Ok((self.check_signature(&envelope)?, envelope))).transpose()
            });
            let Some((outcome, envelope)) = self.attempt(None, read).flatten() else {
                self.claims.extend(SIGNATURE_SUFFIXES.iter().chain(&[""]).map(|suffix| (format!("{name}{suffix}"), 1)));
                continue;
            };
            match outcome {
                Ok(authenticated) => {
                    deliveries.push(Delivery { authenticated, envelope, other_folder: None, archive: None })
                }
                Err(refusal) => unauthenticated.push((envelope, refusal)),
            }
        }
        (deliveries, unauthenticated)
    }

    fn check_signature(&self, envelope: &Envelope) -> Result<Result<Authenticated<'a>, Box<Unauthenticated<'a>>>> {
        // A key need only be valid when its manifest comes, however long the files then take.
        let digest = Digest::of(&envelope.manifest);
        let waiting =
            self.waiting().filter(|(request, _)| request.manifest().is_some_and(|manifest| manifest.digest == digest));
        let received_at = waiting.map(|(request, _)| request.created_at).min().unwrap_or_else(clock::now);
        self.landing.authenticate(envelope, received_at, |tag| match envelope.tag_in(&self.folder, tag) {
            // rsync sends a bag's first tag files before its payload, so they may have been set aside long ago.
            None => Ok(self
                .landing
                .find_set_aside(tag)?
                .and_then(|aside| Some(aside.read_small(base_name(&tag.name)).ok()??.0))),
            found => Ok(found),
        })
    }

    /// Those that are refused at sight are judged here.
    pub(super) fn archived_bags(&mut self) -> Result<Vec<Delivery<'a>>> {
        let names = Vec::from_iter(
            self.folder.entries.keys().filter(|name| may_be_bag(name) && !self.claims.contains_key(*name)).cloned(),
        );
        let mut deliveries = Vec::new();
        for name in names {
            // One whose check met a fault goes on from the vault.
            if !self.arrivals.iter().any(|(_, arrival)| self.is_judged(arrival, &name)) {
                match self.landing.open_archive(&self.folder, &name, self.media.is_some() || self.is_quiet([&name])) {
                    Ok(None) => continue,
                    Ok(Some(Bag::Authenticated(delivery))) => deliveries.push(*delivery),
                    Ok(Some(Bag::Refused(refused))) => {
                        let (envelope, refusal, archive) = *refused;
                        let judged = self.quarantine(&envelope, refusal, Some(&archive));
                        self.attempt(None, judged);
                    }
                    Err(fault) => self.pass.faults.push((None, fault.at(&name))),
                }
            }
            self.claims.entry(name).or_default();
        }
        Ok(deliveries)
    }

    /// Requests that are being checked, but whose manifest is not in the inbox: it was removed, or it came on media
    /// and the process died. They go on from the vault's copy.
    pub(super) fn orphans(&mut self, present: &[Delivery<'a>]) -> Result<Vec<Delivery<'a>>> {
        let mut orphans = Vec::new();
        for (request, arrival) in Vec::from_iter(
            self.waiting().filter(|(request, _)| !present.iter().any(|delivery| delivery.is_for(request))).cloned(),
        ) {
            if let Some(_ours) = self.landing.site.layout.try_lock(request.id.lock_name())?
                && self.landing.ledger.read()?.request(request.id)?.state == State::Checking
            {
                let is_replaced = arrival.media.is_none()
                    && present.iter().any(|delivery| delivery.envelope.name == arrival.manifest);
                let revived = self.landing.revive(&request, &arrival, is_replaced);
                match self.attempt(Some(request.id), revived) {
                    Some(Some(delivery)) => orphans.push(delivery),
                    Some(None) => {
                        self.arrivals.retain(|(other, _)| other.id != request.id);
                        self.pass.judged.push(request.id);
                    }
                    None => {}
                }
            }
        }
        Ok(orphans)
    }
}
