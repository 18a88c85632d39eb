//! Emptying the inbox of the deliveries that have been checked, and of the files that no manifest
//! claims.

use icelock_base::Result;
use icelock_ledger::{RequestId, State};
use icelock_site::LockName;
use icelock_trust::SIGNATURE_SUFFIXES;

use super::PassRunner;
use crate::inbox::arrival::Arrival;
use crate::inbox::envelope::is_bag_manifest;
use crate::inbox::folder::{Folder, beside_manifest};

impl PassRunner<'_> {
    /// Clears the deliveries that another process has checked. That process has not cleared them
    /// yet, or has died.
    pub(super) fn clear_leftovers(&mut self) {
        for (request, arrival) in self.arrivals.clone() {
            // A pass over media has not listed the inbox, so it cannot clear a delivery that came
            // there.
            let can_clear = self.media.is_none() || arrival.media.is_some();
            if request.state == State::Checking || !can_clear {
                continue;
            }

            // The listing still has the files that are removed here, and they must not be taken for
            // strays.
            for name in arrival.seen.keys() {
                if self.is_already_copied(&arrival, name) {
                    self.claims.mark_known(name.clone());
                }
            }
            if self.is_already_copied(&arrival, &arrival.manifest) {
                for name in self.folder.companions(&arrival.manifest) {
                    self.claims.mark_known(name);
                }
            }

            let result = self.clear(request.id);
            self.ok_or_record_fault(Some(request.id), result);
        }
    }

    /// Clears the deliveries that this pass has just checked.
    pub(super) fn clear_checked(&mut self, checked: &[RequestId]) -> Result<()> {
        if checked.is_empty() {
            return Ok(());
        }

        // Removing files from the inbox needs the intake lock again. A pass over media still holds
        // it.
        let _intake_lock = match self.media {
            None => Some(self.landing.site.layout.lock(LockName::Intake)?),
            Some(_) => None,
        };

        // A new manifest may list one of these files. Clearing is then left to the next pass, which
        // knows its claims.
        if self.has_new_manifest() {
            return Ok(());
        }

        for &id in checked {
            let result = self.clear(id);
            self.ok_or_record_fault(Some(id), result);
        }
        Ok(())
    }

    /// Returns whether a manifest has appeared or changed in the inbox since this pass listed it.
    fn has_new_manifest(&self) -> bool {
        if self.media.is_some() {
            return false;
        }
        let Ok(current) = Folder::list(&self.folder.root) else {
            return false;
        };
        current
            .manifests()
            .iter()
            .any(|name| current.stamp_of(name) != self.folder.stamp_of(name))
    }

    /// Removes a checked delivery's files from the inbox, and forgets its arrival. Files on media
    /// stay where they are. The caller holds the intake lock.
    pub(super) fn clear(&mut self, id: RequestId) -> Result<()> {
        // Since the checks ended, another process may have cleared the delivery, or reopened it for
        // a recheck.
        let (request, arrival) = self.landing.load_arrival(id)?;
        let Some(arrival) = arrival else {
            return Ok(());
        };
        if request.state == State::Checking {
            return Ok(());
        }

        self.landing.site.layout.locks().confirm()?;
        if arrival.media.is_none() {
            self.remove_files(&arrival)?;
        }
        self.landing.ledger.write(|transaction| {
            // A delivery whose approvals lapse can get a new arrival without the intake lock.
            if transaction.request(id)?.state == State::Checking {
                return Ok(());
            }
            transaction.clear_intent::<Arrival>(id)
        })
    }

    fn remove_files(&mut self, arrival: &Arrival) -> Result<()> {
        self.set_companions_aside(arrival)?;

        // The manifest itself always goes, or the next pass would check it again.
        let must_stay = |name: &str| name != arrival.manifest && self.claims.is_needed(name);
        arrival.remove_from_inbox(&self.folder, must_stay)?;

        let is_bag_in_own_folder =
            is_bag_manifest(&arrival.manifest) && arrival.manifest.contains('/');
        if is_bag_in_own_folder {
            self.folder
                .remove_empty_folders(&beside_manifest(&arrival.manifest, ""));
        }
        Ok(())
    }

    /// Sets aside the versions of a manifest in other algorithms. If they were left behind, they
    /// would be taken for a delivery whose files are missing.
    fn set_companions_aside(&mut self, arrival: &Arrival) -> Result<()> {
        let manifest = &arrival.manifest;
        let is_same_manifest = self
            .folder
            .stamp_of(manifest)
            .is_some_and(|stamp| arrival.has_copied(manifest, stamp));
        if !is_same_manifest {
            return Ok(());
        }

        for name in self.folder.companions(manifest) {
            if arrival.seen.contains_key(&name) {
                continue;
            }
            let moved = self.landing.set_aside(&self.folder, &name)?;
            // A bag's other tag manifests are not reported.
            if !is_bag_manifest(manifest) {
                self.pass.set_aside.extend(moved);
            }
        }
        Ok(())
    }

    /// Sets aside each unclaimed file in the inbox that has been quiet, and reports the others as
    /// unclaimed.
    pub(super) fn set_strays_aside(&mut self, unclaimed: &[String]) {
        let are_all_quiet = self.are_quiet(unclaimed);
        for name in unclaimed {
            // A signature cannot be found again by a digest, so it stays while its delivery may
            // still be arriving.
            let is_signature = SIGNATURE_SUFFIXES
                .iter()
                .any(|suffix| name.ends_with(suffix));
            let may_be_needed = is_signature && !are_all_quiet;
            if self.media.is_some() || !self.are_quiet([name]) || may_be_needed {
                self.pass.unclaimed.push(name.clone());
                continue;
            }

            match self.landing.set_aside(&self.folder, name) {
                Ok(Some(moved)) => self.pass.set_aside.push(moved),
                Ok(None) => {}
                Err(fault) => self.pass.faults.push((None, fault)),
            }
        }
    }
}
