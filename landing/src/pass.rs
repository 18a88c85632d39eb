//! One pass over the inbox or over media: find the deliveries, and take each as far as it can go.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::Path;
use std::time::Duration;

use chrono::Utc;
use icelock_ledger::{Media, Request, RequestFilter, RequestId, State};
use icelock_trust::{Check, Context, Digest, Error, Finding, Listed, ManifestName, Result, SIGNATURE_SUFFIXES};
use icelock_validators::RuleSet;

use crate::admission::{Authenticated, Unauthenticated};
use crate::archived::{Archive, Bag, may_be_bag, unlisted_in_bag};
use crate::arrival::Arrival;
use crate::envelope::Envelope;
use crate::folder::{Folder, base_name, beside_manifest};
use crate::import::{Delivery, View};
use crate::{Landing, SetAside};

#[derive(Clone, Copy)]
pub enum Origin<'a> {
    /// Files may still be arriving, and leave once they are judged.
    Inbox,
    /// Complete: judged at once, and left untouched.
    Media(&'a Path, &'a Media),
}

#[derive(Default)]
pub struct Pass {
    pub judged: Vec<RequestId>,
    /// Deliveries whose files are still arriving.
    pub waiting: Vec<RequestId>,
    /// Manifests that are not authenticated yet, and why.
    pub unsigned: Vec<(String, String)>,
    /// Files that no manifest claims, and that stay where they are.
    pub unclaimed: Vec<String>,
    pub set_aside: Vec<SetAside>,
    /// What could not be done. It is tried again by the next pass.
    pub faults: Vec<(Option<RequestId>, Error)>,
}

struct Walk<'a> {
    landing: Landing<'a>,
    rules: &'a RuleSet,
    media: Option<&'a Path>,
    described: Option<&'a Media>,
    folder: Folder,
    /// How many deliveries that are not judged yet need each file. A name stays here once it was claimed.
    claims: HashMap<String, usize>,
    pass: Pass,
}

impl<'a> Landing<'a> {
    /// Requests for which `is_resting` holds are left for a later pass, so that a fault is not retried at full speed.
    pub fn pass(&self, origin: Origin<'_>, rules: &RuleSet, is_resting: impl Fn(RequestId) -> bool) -> Result<Pass> {
        let _intake = self.site.layout.lock("intake")?;
        self.finish_erasing()?;
        let media = match origin {
            Origin::Inbox => None,
            Origin::Media(path, _) => Some(fs_err::canonicalize(path).or_invalid("cannot read the media")?),
        };
        if media.as_ref().is_some_and(|media| !media.is_dir() && !may_be_bag(&media.to_string_lossy())) {
            return Err(Error::invalid("the media must be a folder, or a bag in zip or tar")
                .hint("give the folder that holds the manifest"));
        }
        let mut walk = Walk {
            landing: *self,
            rules,
            media: media.as_deref(),
            described: if let Origin::Media(_, described) = origin { Some(described) } else { None },
            folder: Folder::default(),
            claims: HashMap::new(),
            pass: Pass::default(),
        };
        walk.list()?;
        walk.run(is_resting)?;
        Ok(walk.pass)
    }
}

impl<'a> Walk<'a> {
    /// First clears away what a dead process had judged, which would otherwise look like a new delivery.
    fn list(&mut self) -> Result<()> {
        let root = self.media.unwrap_or(&self.landing.site.inbox.path);
        self.folder = Folder::list(root)?;
        for (request, arrival) in self.arrivals()?.into_iter().filter(|(request, _)| request.state != State::Checking) {
            if self.media.is_none() || arrival.media.is_some() {
                let cleared = self.clear(request.id, &arrival);
                self.attempt(Some(request.id), cleared);
                if arrival.media.is_none() {
                    self.folder.entries.retain(|name, entry| !arrival.has_kept(name, entry.stamp));
                }
            }
        }
        self.pass.faults.extend(self.folder.unreadable.drain(..).map(|error| (None, error)));
        Ok(())
    }

    fn run(&mut self, is_resting: impl Fn(RequestId) -> bool) -> Result<()> {
        let (mut deliveries, unauthenticated) = self.authenticate();
        deliveries.iter().for_each(|delivery| self.claim(delivery));
        let mut later = self.archived_bags()?;
        if self.media.is_none() {
            deliveries.append(&mut later);
            later = self.orphans(&deliveries)?;
            later.iter().for_each(|delivery| self.claim(delivery));
        }
        deliveries.append(&mut later);
        // In order, so that deliveries that arrive together are not warned about as gaps.
        deliveries.sort_by_key(|delivery| {
            (delivery.authenticated.manifest().headers.feed.clone(), delivery.authenticated.manifest().headers.sequence)
        });

        // A checksum file that a manifest lists is one of its files, not a delivery.
        let unauthenticated = Vec::from_iter(
            unauthenticated.into_iter().filter(|(envelope, _)| !self.claims.contains_key(&envelope.name)),
        );
        unauthenticated
            .iter()
            .flat_map(|(envelope, _)| self.folder.companions(&envelope.name).into_iter().chain(envelope.names()))
            .for_each(|name| _ = self.claims.entry(name).or_default());
        let unclaimed: Vec<String> =
            self.folder.entries.keys().filter(|name| !self.claims.contains_key(*name)).cloned().collect();

        for delivery in &deliveries {
            self.landing.monitor.go_on()?;
            let received = self.landing.receive(delivery, self.media, self.described);
            if let Some((request, arrival)) =
                self.attempt(None, received).filter(|(request, _)| !is_resting(request.id))
            {
                let advanced = self.advance(delivery, &request, arrival, &unclaimed);
                self.attempt(Some(request.id), advanced);
            }
        }
        for (envelope, refusal) in unauthenticated {
            let refused = self.refuse(&envelope, *refusal, &unclaimed);
            self.attempt(None, refused);
        }
        // A signature cannot be found again by a digest, so it waits while its delivery may still be arriving.
        let all_quiet = self.is_quiet(&unclaimed);
        for name in unclaimed {
            if self.media.is_some()
                || !self.is_quiet([&name])
                || (SIGNATURE_SUFFIXES.iter().any(|suffix| name.ends_with(suffix)) && !all_quiet)
            {
                self.pass.unclaimed.push(name);
                continue;
            }
            let moved = self.landing.set_aside(&self.folder, &name);
            let moved = self.attempt(None, moved).flatten();
            self.pass.set_aside.extend(moved);
        }
        Ok(())
    }

    fn claim(&mut self, delivery: &Delivery<'_>) {
        delivery.names().into_iter().for_each(|name| *self.claims.entry(name).or_default() += 1);
        self.folder
            .companions(&delivery.envelope.name)
            .into_iter()
            .for_each(|name| _ = self.claims.entry(name).or_default());
    }

    /// Those that are refused at sight are judged here.
    fn archived_bags(&mut self) -> Result<Vec<Delivery<'a>>> {
        let names = Vec::from_iter(
            self.folder.entries.keys().filter(|name| may_be_bag(name) && !self.claims.contains_key(*name)).cloned(),
        );
        let (arrivals, mut deliveries) = (if names.is_empty() { Vec::new() } else { self.arrivals()? }, Vec::new());
        for name in names {
            // One whose check met a fault goes on from the vault.
            let is_kept = |(_, arrival): &(Request, Arrival)| {
                arrival.media.is_none() && arrival.has_kept(&name, self.folder.entries[&name].stamp)
            };
            if self.media.is_some() || !arrivals.iter().any(is_kept) {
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

    fn authenticate(&mut self) -> (Vec<Delivery<'a>>, Vec<(Envelope, Box<Unauthenticated<'a>>)>) {
        let (mut deliveries, mut unauthenticated) = (Vec::new(), Vec::new());
        for name in Vec::from_iter(self.folder.manifests().into_iter().map(str::to_owned)) {
            let read = Envelope::read(&self.folder, &name);
            let Some(envelope) = self.attempt(None, read).flatten() else {
                self.claims.extend(SIGNATURE_SUFFIXES.iter().chain(&[""]).map(|suffix| (format!("{name}{suffix}"), 1)));
                continue;
            };
            // A key need only be valid when its manifest comes, however long the files then take.
            let waiting = RequestFilter {
                state: Some(State::Checking),
                manifest: Some(Digest::of(&envelope.manifest)),
                ..RequestFilter::default()
            };
            let waiting =
                self.landing.ledger.read().and_then(|mut session| session.requests(&waiting)).unwrap_or_default();
            let received_at = waiting.first().map_or_else(Utc::now, |request| request.created_at);
            // rsync sends a bag's first tag files before its payload, so they may have been set aside long ago.
            let mut fetch = |tag: &Listed| {
                envelope
                    .tag_in(&self.folder, tag)
                    .or_else(|| Some(self.landing.find_set_aside(tag)?.read_small(base_name(&tag.name)).ok()??.0))
            };
            match Authenticated::new(self.landing.site, &envelope, received_at, &mut fetch) {
                Ok(authenticated) => {
                    deliveries.push(Delivery { authenticated, envelope, other_folder: None, archive: None })
                }
                Err(refusal) => unauthenticated.push((envelope, refusal)),
            }
        }
        (deliveries, unauthenticated)
    }

    /// Requests that are being checked, but whose manifest is not in the inbox: it was removed, or it came on media
    /// and the process died. They go on from the vault's copy.
    fn orphans(&mut self, present: &[Delivery<'a>]) -> Result<Vec<Delivery<'a>>> {
        let mut orphans = Vec::new();
        for (request, arrival) in self.arrivals()? {
            if request.state == State::Checking && !present.iter().any(|delivery| delivery.is_for(&request)) {
                let is_replaced = arrival.media.is_none()
                    && present.iter().any(|delivery| delivery.envelope.name == arrival.manifest);
                let revived = self.landing.revive(&request, &arrival, is_replaced);
                match self.attempt(Some(request.id), revived) {
                    Some(Some(delivery)) => orphans.push(delivery),
                    Some(None) => self.pass.judged.push(request.id),
                    None => {}
                }
            }
        }
        Ok(orphans)
    }

    fn advance(
        &mut self,
        delivery: &Delivery<'a>,
        request: &Request,
        mut arrival: Arrival,
        unclaimed: &[String],
    ) -> Result<()> {
        let names = delivery.names();
        // rsync and many upload tools write under a temporary name that contains the real one.
        let drafts = unclaimed.iter().filter(|other| {
            names.iter().any(|name| !self.folder.entries.contains_key(name) && other.contains(base_name(name)))
        });
        let has_waited = !delivery.is_from_vault() || age_of(request) >= self.landing.site.inbox.quiet_time;
        let is_final = self.media.is_some() || (has_waited && self.is_quiet(names.iter().chain(drafts)));
        let (folder, unlisted) = (delivery.other_folder.as_ref().unwrap_or(&self.folder), self.unlisted(delivery));
        if !self.landing.judge(delivery, request, &mut arrival, View { folder, is_final, unlisted }, self.rules)? {
            self.pass.waiting.push(request.id);
            return Ok(());
        }
        self.pass.judged.push(request.id);
        names.into_iter().for_each(|name| drop(self.claims.entry(name).and_modify(|claims| *claims -= 1)));
        self.clear(request.id, &arrival)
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

    fn refuse(&mut self, envelope: &Envelope, refusal: Unauthenticated<'_>, unclaimed: &[String]) -> Result<()> {
        // Unread, the manifest cannot say which files are its own, so any that is still changing may be.
        if self.media.is_none() && !refusal.is_final && !self.is_quiet(envelope.names().iter().chain(unclaimed)) {
            self.pass.unsigned.push((envelope.name.clone(), refusal.finding.problem));
            return Ok(());
        }
        self.quarantine(envelope, refusal, None)
    }

    fn quarantine(
        &mut self,
        envelope: &Envelope,
        refusal: Unauthenticated<'_>,
        archive: Option<&Archive>,
    ) -> Result<()> {
        let (id, arrival) =
            self.landing.refuse_unauthenticated(envelope, refusal, archive, self.media, self.described)?;
        self.pass.judged.push(id);
        self.clear(id, &arrival)
    }

    fn clear(&mut self, id: RequestId, arrival: &Arrival) -> Result<()> {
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

    fn is_quiet<'n>(&self, names: impl IntoIterator<Item = &'n String>) -> bool {
        let mut present = names.into_iter().filter_map(|name| self.folder.entries.get(name));
        present.all(|entry| entry.stamp.age() >= self.landing.site.inbox.quiet_time)
    }

    fn arrivals(&self) -> Result<Vec<(Request, Arrival)>> {
        let mut session = self.landing.ledger.read()?;
        let arrivals = session.intents::<Arrival>()?;
        arrivals.into_iter().map(|(id, arrival)| Ok((session.request(id)?, arrival))).collect()
    }

    /// One delivery's fault must not hold up the others.
    fn attempt<T>(&mut self, id: Option<RequestId>, result: Result<T>) -> Option<T> {
        result.map_err(|error| self.pass.faults.push((id, error))).ok()
    }
}

fn age_of(request: &Request) -> Duration {
    std::time::SystemTime::from(request.created_at).elapsed().unwrap_or_default()
}

fn unlisted_warning(name: &str) -> Finding {
    Finding::warning(Check::Checksum, "no manifest lists this file, so it was not loaded").in_file(name)
}

impl Pass {
    /// Every request that this pass could not take further because of a fault.
    pub fn faulted(&self) -> BTreeSet<RequestId> {
        self.faults.iter().filter_map(|(id, _)| *id).collect()
    }
}
