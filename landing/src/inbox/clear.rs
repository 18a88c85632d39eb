//! Emptying the inbox of what was judged, and of what no one claims.

use icelock_base::Result;
use icelock_ledger::{RequestId, State};
use icelock_trust::{ManifestName, SIGNATURE_SUFFIXES};

use super::Walk;
use crate::inbox::arrival::Arrival;
use crate::inbox::folder::{Folder, base_name, beside_manifest};

impl Walk<'_> {
    /// What another process has judged, and not cleared away yet or ever.
    pub(super) fn clear_judged(&mut self) {
        for (request, arrival) in self.arrivals.clone() {
            if request.state != State::Checking && (self.media.is_none() || arrival.media.is_some()) {
                let kept = arrival.seen.keys().filter(|name| self.is_judged(&arrival, name)).cloned();
                let companions = self
                    .folder
                    .companions(&arrival.manifest)
                    .into_iter()
                    .filter(|_| self.is_judged(&arrival, &arrival.manifest));
                Vec::from_iter(kept.chain(companions))
                    .into_iter()
                    .for_each(|name| _ = self.claims.entry(name).or_default());
                let cleared = self.clear(request.id);
                self.attempt(Some(request.id), cleared);
            }
        }
    }

    /// It may list a file that was just judged, so clearing is then left to the next pass, which knows its claims.
    pub(super) fn has_unseen_manifest(&self) -> bool {
        let stamp = |folder: &Folder, name: &str| folder.entries.get(name).map(|entry| entry.stamp);
        let is_unseen = |now: &Folder| now.manifests().iter().any(|name| stamp(now, name) != stamp(&self.folder, name));
        self.media.is_none() && Folder::list(&self.folder.root).is_ok_and(|now| is_unseen(&now))
    }

    /// Another process may have done it, or had the delivery checked again, since its verdict.
    pub(super) fn clear(&mut self, id: RequestId) -> Result<()> {
        let (request, arrival) = self
            .landing
            .ledger
            .read()
            .and_then(|mut session| Ok((session.request(id)?, session.intent::<Arrival>(id)?)))?;
        let Some(arrival) = arrival.filter(|_| request.state != State::Checking) else { return Ok(()) };
        self.landing.site.layout.locks().confirm()?;
        if arrival.media.is_none() {
            let is_bag = ManifestName::of(base_name(&arrival.manifest)).is_some_and(|name| name.is_bag);
            // Left behind, these would be taken for a delivery whose files are missing.
            if self
                .folder
                .entries
                .get(&arrival.manifest)
                .is_some_and(|entry| arrival.has_kept(&arrival.manifest, entry.stamp))
            {
                for name in
                    self.folder.companions(&arrival.manifest).iter().filter(|name| !arrival.seen.contains_key(*name))
                {
                    self.pass.set_aside.extend(self.landing.set_aside(&self.folder, name)?.filter(|_| !is_bag));
                }
            }
            // The manifest itself always goes, or the next pass would judge it again.
            let is_wanted =
                |name: &str| name != arrival.manifest && self.claims.get(name).is_some_and(|claims| *claims > 0);
            arrival.clear(&self.folder, is_wanted)?;
            if is_bag && arrival.manifest.contains('/') {
                self.folder.remove_empty_folders(&beside_manifest(&arrival.manifest, ""));
            }
        }
        self.landing.ledger.write(|transaction| transaction.fulfil::<Arrival>(id))
    }

    pub(super) fn set_strays_aside(&mut self, unclaimed: &[String]) {
        // A signature cannot be found again by a digest, so it waits while its delivery may still be arriving.
        let all_quiet = self.is_quiet(unclaimed);
        for name in unclaimed {
            if self.media.is_some()
                || !self.is_quiet([name])
                || (SIGNATURE_SUFFIXES.iter().any(|suffix| name.ends_with(suffix)) && !all_quiet)
            {
                self.pass.unclaimed.push(name.clone());
                continue;
            }
            let moved = self.landing.set_aside(&self.folder, name);
            let moved = self.attempt(None, moved).flatten();
            self.pass.set_aside.extend(moved);
        }
    }
}
