//! Going through the deliveries that a pass has found: feed by feed, in order, and under the right
//! locks.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use icelock_base::{Check, Finding, Result, clock};
use icelock_ledger::{Request, RequestId};
use icelock_site::{Lock, LockName, TableName};

use super::PassRunner;
use super::advance::{Progress, Surroundings, advance};
use super::find::UnauthenticatedManifest;
use crate::authentication::Unauthenticated;
use crate::inbox::archived_bags::{Archive, unlisted_in_bag};
use crate::inbox::envelope::Envelope;
use crate::inbox::folder::{base_name, beside_manifest};
use crate::inbox::receive::Delivery;

/// The feed and tables for which a request was opened. There are none if the delivery belongs to no
/// declared feed.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct FeedAndTables {
    feed: Option<String>,
    tables: Vec<TableName>,
}

/// A delivery that has a request. Copies of one manifest share the same request.
pub(super) struct Received<'d, 'a> {
    delivery: &'d Delivery<'a>,
    id: RequestId,
}

impl<'a> PassRunner<'a> {
    /// Makes sure that each delivery has a request, and groups by feed those that this pass is to
    /// check.
    pub(super) fn open_requests<'d>(
        &mut self,
        deliveries: &'d [Delivery<'a>],
        is_skipped: &impl Fn(RequestId) -> bool,
    ) -> Result<BTreeMap<FeedAndTables, Vec<Received<'d, 'a>>>> {
        let mut by_feed: BTreeMap<FeedAndTables, Vec<Received<'d, 'a>>> = BTreeMap::new();
        for delivery in deliveries {
            self.landing.monitor.check_cancelled()?;

            let result = self.find_or_open_request(delivery);
            let Some(request) = self.ok_or_record_fault(None, result) else {
                continue;
            };
            if is_skipped(request.id) {
                continue;
            }

            let group = FeedAndTables {
                feed: request.feed().cloned(),
                tables: request.tables().cloned().collect(),
            };
            by_feed.entry(group).or_default().push(Received {
                delivery,
                id: request.id,
            });
        }
        Ok(by_feed)
    }

    /// Returns the request that is already waiting for this delivery's files, or else opens a new
    /// one.
    fn find_or_open_request(&mut self, delivery: &Delivery<'_>) -> Result<Request> {
        if let Some((request, _)) = self
            .open_arrivals()
            .find(|(request, _)| delivery.is_for(request))
        {
            return Ok(request.clone());
        }

        let (request, arrival) =
            self.landing
                .open_request(delivery, self.media, self.media_description)?;
        self.arrivals.push((request.clone(), arrival));
        Ok(request)
    }

    /// Checks one feed's deliveries in order, and returns the requests whose checks have ended.
    pub(super) fn check_feed(
        &mut self,
        group: &FeedAndTables,
        received: &[Received<'_, 'a>],
        unclaimed: &[String],
    ) -> Result<Vec<RequestId>> {
        let Some(_feed_lock) = self.lock_or_skip(LockName::Deliveries(group.feed.clone()))? else {
            return Ok(Vec::new());
        };

        // Two feeds would each draft a table that is not there yet, and the slower one would have
        // to begin again.
        let mut first_delivery_locks = Vec::new();
        for table in group
            .tables
            .iter()
            .filter(|table| self.is_shared_and_new(table))
        {
            let Some(lock) = self.lock_or_skip(LockName::FirstDelivery(table.to_string()))? else {
                return Ok(Vec::new());
            };
            first_delivery_locks.push(lock);
        }

        let mut checked = Vec::new();
        for &Received { delivery, id } in received {
            self.landing.monitor.check_cancelled()?;
            self.landing.site.layout.locks().confirm()?;

            if checked.contains(&id) {
                self.handle_second_copy(delivery);
                continue;
            }

            match self.check_delivery(delivery, id, unclaimed) {
                Ok(true) => checked.push(id),
                Ok(false) => {}
                Err(fault) => self.pass.faults.push((Some(id), fault)),
            }
        }
        Ok(checked)
    }

    /// Takes a lock. Returns `None` if another pass holds it and this pass does not wait for locks.
    fn lock_or_skip(&self, name: LockName) -> Result<Option<Lock>> {
        let layout = &self.landing.site.layout;
        if self.waits_for_locks {
            layout.lock(name).map(Some)
        } else {
            layout.try_lock(name)
        }
    }

    /// Returns whether several feeds fill this table, and it is not known to have had its first
    /// delivery.
    fn is_shared_and_new(&self, name: &TableName) -> bool {
        if self.landing.site.feeds_of(name).count() <= 1 {
            return false;
        }
        match self.landing.lakehouse.find(name) {
            Ok(Some(table)) => table.is_unused(),
            Ok(None) | Err(_) => true,
        }
    }

    /// Deals with another copy of a manifest that was just checked. The copy needs a request of its
    /// own.
    fn handle_second_copy(&mut self, delivery: &Delivery<'a>) {
        if self.media.is_some() && delivery.authenticated.manifest().headers.discs.is_some() {
            return;
        }
        // In the inbox, the next round finds only the copy, because the first is cleared away by
        // then.
        if self.media.is_none() {
            self.needs_another_round = true;
            return;
        }

        // Media would give the same deliveries again in a second round, so there the copy is
        // checked at once.
        let result = self.check_under_new_request(delivery);
        self.ok_or_record_fault(None, result);
    }

    fn check_under_new_request(&mut self, delivery: &Delivery<'a>) -> Result<()> {
        let (request, _) =
            self.landing
                .open_request(delivery, self.media, self.media_description)?;
        if self.check_delivery(delivery, request.id, &[])? {
            self.clear(request.id)?;
        }
        Ok(())
    }

    /// Locks a delivery's request and takes the delivery as far as it can go. Returns whether this
    /// ended its checks.
    fn check_delivery(
        &mut self,
        delivery: &Delivery<'a>,
        id: RequestId,
        unclaimed: &[String],
    ) -> Result<bool> {
        let layout = &self.landing.site.layout;
        let authenticated = &delivery.authenticated;

        // A manifest that names no feed can come through two feeds at once. The second must find
        // the first one checked.
        let _manifest_lock = if authenticated.manifest().headers.feed.is_none() {
            Some(layout.lock(LockName::Manifest(authenticated.digest().hex()))?)
        } else {
            None
        };
        let _request_lock = layout.lock(id.lock_name())?;
        let Some((request, mut arrival)) = self.landing.resume(delivery, id, self.media)? else {
            return Ok(false);
        };

        let file_names = delivery.file_names();
        let surroundings = Surroundings {
            folder: delivery.other_folder.as_ref().unwrap_or(&self.folder),
            is_final: self.has_stopped_arriving(delivery, &request, &file_names, unclaimed),
            unlisted: self.unlisted_findings(delivery),
        };
        let progress = advance(
            &self.landing,
            delivery,
            &request,
            &mut arrival,
            surroundings,
            self.rules,
        )?;

        // Each disc of a delivery has a copy of its manifest.
        self.pass.waiting.retain(|waiting| *waiting != request.id);
        match progress {
            Progress::Waiting => {
                self.pass.waiting.push(request.id);
                Ok(false)
            }
            Progress::Checked => {
                self.pass.checked.push(request.id);
                for name in &file_names {
                    self.claims.release(name);
                }
                Ok(true)
            }
        }
    }

    /// Returns whether it is time to stop waiting for more of a delivery's files.
    fn has_stopped_arriving(
        &self,
        delivery: &Delivery<'_>,
        request: &Request,
        file_names: &[String],
        unclaimed: &[String],
    ) -> bool {
        if self.media.is_some() {
            return true;
        }

        // A manifest from the vault has no file in the inbox to show its age, so the age of its
        // request counts.
        if delivery.is_from_vault() && !self.had_reached_quiet_time(age_of(request)) {
            return false;
        }

        // rsync and many upload tools write under a temporary name that contains the real one.
        let is_missing = |name: &String| !self.folder.entries.contains_key(name);
        let partial_uploads = unclaimed.iter().filter(|other| {
            file_names
                .iter()
                .any(|name| is_missing(name) && other.contains(base_name(name)))
        });
        self.are_quiet(file_names.iter().chain(partial_uploads))
    }

    /// Returns findings on the files that came with a delivery, but that its manifest does not
    /// list.
    fn unlisted_findings(&self, delivery: &Delivery<'_>) -> Vec<Finding> {
        let envelope = &delivery.envelope;
        let manifest = delivery.authenticated.manifest();
        let folder = delivery.other_folder.as_ref().unwrap_or(&self.folder);

        if envelope.is_bag() {
            let errors = unlisted_in_bag(folder, envelope, manifest);
            if !errors.is_empty() {
                return errors;
            }
        }

        // In the inbox, a file beside a manifest may be another delivery's. On media and in a bag's
        // own folder it cannot be.
        let prefix = match &delivery.archive {
            Some(archive) => format!("{}/", archive.name),
            None => beside_manifest(&envelope.name, ""),
        };
        let has_own_folder = envelope.is_bag() && !prefix.is_empty();
        if (self.media.is_none() && !has_own_folder) || envelope.handover.is_some() {
            return Vec::new();
        }

        let mut expected: HashSet<String> = manifest
            .files
            .iter()
            .map(|file| beside_manifest(&envelope.name, &file.name))
            .collect();
        expected.extend(envelope.file_names());
        expected.extend(folder.companions(&envelope.name));

        let unlisted = folder
            .names_starting_with(&prefix)
            .filter(|name| !expected.contains(*name) && !self.claims.contains(name));
        Finding::first_few(unlisted.map(unlisted_warning).collect())
    }

    /// Quarantines a manifest that is not authenticated, unless it or its signature may still be
    /// arriving.
    pub(super) fn quarantine_or_wait(
        &mut self,
        manifest: UnauthenticatedManifest<'_>,
        unclaimed: &[String],
    ) -> Result<()> {
        let envelope = manifest.envelope;
        let refusal = *manifest.refusal;

        // The manifest has not been parsed, so any unclaimed file that is still changing may be one
        // of its files.
        let may_change = self.media.is_none() && !refusal.is_final;
        if may_change && !self.are_quiet(envelope.file_names().iter().chain(unclaimed)) {
            self.pass
                .unsigned
                .push((envelope.name, refusal.finding.problem));
            return Ok(());
        }
        self.quarantine(&envelope, refusal, None)
    }

    /// Records a manifest that is not authenticated as a quarantined delivery, and clears it from
    /// the inbox.
    pub(super) fn quarantine(
        &mut self,
        envelope: &Envelope,
        refusal: Unauthenticated<'_>,
        archive: Option<&Archive>,
    ) -> Result<()> {
        let id = self.landing.open_quarantined_request(
            envelope,
            refusal,
            archive,
            self.media,
            self.media_description,
        )?;
        self.pass.checked.push(id);
        self.clear(id)
    }
}

fn age_of(request: &Request) -> Duration {
    (clock::now() - request.created_at)
        .to_std()
        .unwrap_or_default()
}

fn unlisted_warning(name: &str) -> Finding {
    Finding::warning(
        Check::Checksum,
        "no manifest lists this file, so it was not loaded",
    )
    .in_file(name)
}
