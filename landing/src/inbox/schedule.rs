//! Taking each delivery that was found as far as it can go.

use std::collections::HashSet;
use std::time::Duration;

use icelock_base::{Check, Finding, Result, clock};
use icelock_ledger::{Request, RequestId};
use icelock_site::{LockName, TableName};

use super::Walk;
use super::advance::{Progress, Surroundings, advance};
use crate::admission::Unauthenticated;
use crate::inbox::archived::{Archive, unlisted_in_bag};
use crate::inbox::envelope::Envelope;
use crate::inbox::folder::{base_name, beside_manifest};
use crate::inbox::receive::Delivery;

impl<'a> Walk<'a> {
    /// The request that is already waiting for its files, or a new one.
    pub(super) fn receive(&mut self, delivery: &Delivery<'_>) -> Result<Request> {
        if let Some((request, _)) = self.waiting().find(|(request, _)| delivery.is_for(request)) {
            return Ok(request.clone());
        }
        Ok(self.arrivals.push_mut(self.landing.receive(delivery, self.media, self.described)?).0.clone())
    }

    /// Returns those that got a verdict.
    pub(super) fn judge_all(
        &mut self,
        feed: Option<&String>,
        table: Option<&TableName>,
        deliveries: &[(&Delivery<'a>, RequestId)],
        unclaimed: &[String],
    ) -> Result<Vec<RequestId>> {
        let (layout, mut judged) = (&self.landing.site.layout, Vec::new());
        let lock = |name: LockName| if self.waits { layout.lock(name).map(Some) } else { layout.try_lock(name) };
        let Some(_ours) = lock(LockName::Deliveries(feed.cloned()))? else { return Ok(judged) };
        // Two feeds would each draft a table that is not there yet, and the slower one would have to begin again.
        let is_new = |table: &&TableName| {
            self.landing.lakehouse.find(table).ok().flatten().is_none_or(|table| table.is_unused())
        };
        let is_shared = |table: &&TableName| self.landing.site.feeds_of(table).count() > 1;
        let first = table
            .filter(is_shared)
            .filter(is_new)
            .map(|table| lock(LockName::FirstDelivery(table.to_string())))
            .transpose()?;
        if let Some(None) = first {
            return Ok(judged);
        }
        for (delivery, id) in deliveries {
            self.landing.monitor.check_cancelled()?;
            layout.locks().confirm()?;
            if judged.contains(id) {
                self.judge_copy(delivery);
                continue;
            }
            let advanced = self.advance(delivery, *id, unclaimed);
            judged.extend(self.attempt(Some(*id), advanced).filter(|is_judged| *is_judged).map(|_| *id));
        }
        Ok(judged)
    }

    /// Media would give the same deliveries again in a second round, so there it is judged at once.
    fn judge_copy(&mut self, delivery: &Delivery<'a>) {
        self.has_copies |= self.media.is_none();
        if self.media.is_some() {
            let judged = self.landing.receive(delivery, self.media, self.described).and_then(|(request, _)| {
                if self.advance(delivery, request.id, &[])? { self.clear(request.id) } else { Ok(()) }
            });
            self.attempt(None, judged);
        }
    }

    /// Returns whether it got a verdict.
    fn advance(&mut self, delivery: &Delivery<'a>, id: RequestId, unclaimed: &[String]) -> Result<bool> {
        let (layout, authenticated) = (&self.landing.site.layout, &delivery.authenticated);
        // One that names no feed can come through two at once, and the second must find the first judged.
        let lock_manifest = || layout.lock(LockName::Manifest(authenticated.digest().hex()));
        let _only_copy = authenticated.manifest().headers.feed.is_none().then(lock_manifest).transpose()?;
        let _ours = layout.lock(id.lock_name())?;
        let Some((request, mut arrival)) = self.landing.resume(delivery, id, self.media)? else { return Ok(false) };
        let request = &request;
        let names = delivery.names();
        // rsync and many upload tools write under a temporary name that contains the real one.
        let drafts = unclaimed.iter().filter(|other| {
            names.iter().any(|name| !self.folder.entries.contains_key(name) && other.contains(base_name(name)))
        });
        let has_waited = !delivery.is_from_vault() || self.had_waited(age_of(request));
        let is_final = self.media.is_some() || (has_waited && self.is_quiet(names.iter().chain(drafts)));
        let (folder, unlisted) = (delivery.other_folder.as_ref().unwrap_or(&self.folder), self.unlisted(delivery));
        let surroundings = Surroundings { folder, is_final, unlisted };
        if advance(&self.landing, delivery, request, &mut arrival, surroundings, self.rules)? == Progress::Waiting {
            self.pass.waiting.push(request.id);
            return Ok(false);
        }
        self.pass.judged.push(request.id);
        names.into_iter().for_each(|name| drop(self.claims.entry(name).and_modify(|claims| *claims -= 1)));
        Ok(true)
    }

    /// In the inbox, a file beside a manifest may be another delivery's. On media and in a bag it cannot be.
    fn unlisted(&self, delivery: &Delivery<'_>) -> Vec<Finding> {
        let Delivery { envelope, authenticated, archive, .. } = delivery;
        let (folder, manifest) = (delivery.other_folder.as_ref().unwrap_or(&self.folder), authenticated.manifest());
        let in_payload = if envelope.is_bag() { unlisted_in_bag(folder, envelope, manifest) } else { Vec::new() };
        let start =
            archive.as_ref().map_or(beside_manifest(&envelope.name, ""), |archive| format!("{}/", archive.name));
        if !in_payload.is_empty() || (self.media.is_none() && (!envelope.is_bag() || start.is_empty())) {
            return in_payload;
        }
        let listed = manifest.files.iter().map(|file| beside_manifest(&envelope.name, &file.name));
        let own = HashSet::<String>::from_iter(listed.chain(envelope.names()).chain(folder.companions(&envelope.name)));
        let others = folder.under(&start).filter(|name| !own.contains(*name) && !self.claims.contains_key(*name));
        Finding::first_few(others.map(unlisted_warning).collect())
    }

    pub(super) fn refuse(
        &mut self,
        envelope: &Envelope,
        refusal: Unauthenticated<'_>,
        unclaimed: &[String],
    ) -> Result<()> {
        // Unread, the manifest cannot say which files are its own, so any that is still changing may be.
        if self.media.is_none() && !refusal.is_final && !self.is_quiet(envelope.names().iter().chain(unclaimed)) {
            self.pass.unsigned.push((envelope.name.clone(), refusal.finding.problem));
            return Ok(());
        }
        self.quarantine(envelope, refusal, None)
    }

    pub(super) fn quarantine(
        &mut self,
        envelope: &Envelope,
        refusal: Unauthenticated<'_>,
        archive: Option<&Archive>,
    ) -> Result<()> {
        let id = self.landing.refuse_unauthenticated(envelope, refusal, archive, self.media, self.described)?;
        self.pass.judged.push(id);
        self.clear(id)
    }
}

fn age_of(request: &Request) -> Duration {
    (clock::now() - request.created_at).to_std().unwrap_or_default()
}

fn unlisted_warning(name: &str) -> Finding {
    Finding::warning(Check::Checksum, "no manifest lists this file, so it was not loaded").in_file(name)
}
