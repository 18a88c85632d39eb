//! One pass over the inbox or over media: find the deliveries, and take each as far as it can go.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::Path;
use std::time::Duration;

use chrono::Utc;
use icelock_ledger::{Media, Request, RequestId, State};
use icelock_site::{Lock, TableName};
use icelock_trust::{Check, Context, Digest, Error, Finding, ManifestName, Result, SIGNATURE_SUFFIXES, text};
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
    /// The same, but a table whose deliveries another process is judging is left to it.
    Watched,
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
    /// As they were when the folder was listed. Only the holder of the intake lock adds or removes one.
    arrivals: Vec<(Request, Arrival)>,
    waits: bool,
    /// A second copy of a manifest had to wait for the verdict on the first.
    has_copies: bool,
    /// How many deliveries that are not judged yet need each file. A name stays here once it was claimed.
    claims: HashMap<String, usize>,
    pass: &'a mut Pass,
}

impl<'a> Landing<'a> {
    /// Requests for which `is_resting` holds are left for a later pass, so that a fault is not retried at full speed.
    pub fn pass(&self, origin: Origin<'_>, rules: &RuleSet, is_resting: impl Fn(RequestId) -> bool) -> Result<Pass> {
        let media = match origin {
            Origin::Inbox | Origin::Watched => None,
            Origin::Media(path, _) => Some(fs_err::canonicalize(path).or_invalid("cannot read the media")?),
        };
        if media.as_ref().is_some_and(|media| !media.is_dir() && !may_be_bag(&media.to_string_lossy())) {
            return Err(Error::invalid("the media must be a folder, or a bag in zip or tar")
                .hint("give the folder that holds the manifest"));
        }
        let mut pass = Pass::default();
        loop {
            let intake = self.site.layout.lock(INTAKE)?;
            self.finish_erasing()?;
            let mut walk = Walk {
                landing: *self,
                rules,
                media: media.as_deref(),
                described: if let Origin::Media(_, described) = origin { Some(described) } else { None },
                folder: Folder::list(media.as_deref().unwrap_or(&self.site.inbox.path))?,
                arrivals: self.arrivals()?,
                waits: !matches!(origin, Origin::Watched),
                has_copies: false,
                claims: HashMap::new(),
                pass: &mut pass,
            };
            walk.run(intake, &is_resting)?;
            if !walk.has_copies {
                pass.judged.sort();
                return Ok(pass);
            }
            pass = Pass { judged: pass.judged, set_aside: pass.set_aside, ..Pass::default() };
        }
    }

    /// Keeps every delivery from being received or judged.
    pub fn lock_intake(&self) -> Result<Vec<Lock>> {
        let tables = BTreeSet::from_iter(self.site.feeds.values().map(|feed| Some(&feed.table)).chain([None]));
        [INTAKE.to_owned()]
            .into_iter()
            .chain(tables.into_iter().map(deliveries_to))
            .map(|name| self.site.layout.lock(&name))
            .collect()
    }

    fn arrivals(&self) -> Result<Vec<(Request, Arrival)>> {
        let mut session = self.ledger.read()?;
        let arrivals = session.intents::<Arrival>()?;
        arrivals.into_iter().map(|(id, arrival)| Ok((session.request(id)?, arrival))).collect()
    }
}

/// Whoever receives deliveries, or removes files from the inbox, holds this lock.
pub(crate) const INTAKE: &str = "intake";

/// Whoever judges them holds this one, so that a feed's numbers are admitted one at a time.
fn deliveries_to(table: Option<&TableName>) -> String {
    format!("deliveries to {}", text::or_blank(table))
}

impl<'a> Walk<'a> {
    fn run(&mut self, intake: Lock, is_resting: &impl Fn(RequestId) -> bool) -> Result<()> {
        self.pass.faults.extend(self.folder.unreadable.drain(..).map(|error| (None, error)));
        let (mut deliveries, unauthenticated) = self.authenticate();
        deliveries.iter().for_each(|delivery| self.claim(delivery));
        let mut later = self.archived_bags()?;
        if self.media.is_none() {
            deliveries.append(&mut later);
            later = self.orphans(&deliveries)?;
            later.iter().for_each(|delivery| self.claim(delivery));
        }
        deliveries.append(&mut later);
        self.clear_judged();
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

        let mut by_table = BTreeMap::<_, Vec<_>>::new();
        for delivery in &deliveries {
            self.landing.monitor.go_on()?;
            let received = self.receive(delivery);
            if let Some(request) = self.attempt(None, received).filter(|request| !is_resting(request.id)) {
                by_table.entry(request.table).or_default().push((delivery, request.id));
            }
        }
        for (envelope, refusal) in unauthenticated {
            let refused = self.refuse(&envelope, *refusal, &unclaimed);
            self.attempt(None, refused);
        }
        self.set_strays_aside(&unclaimed);

        // No other process can finish reading media, so none is let in before this one has.
        let intake = self.media.map(|_| intake);
        for (table, deliveries) in by_table {
            let judged = self.judge_all(table.as_ref(), &deliveries, &unclaimed)?;
            let _intake =
                (intake.is_none() && !judged.is_empty()).then(|| self.landing.site.layout.lock(INTAKE)).transpose()?;
            for id in judged {
                let cleared = self.clear(id);
                self.attempt(Some(id), cleared);
            }
        }
        Ok(())
    }

    /// What another process has judged, and not cleared away yet or ever.
    fn clear_judged(&mut self) {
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

    /// Whether the inbox still has the very file that an arrival has taken in.
    fn is_judged(&self, arrival: &Arrival, name: &str) -> bool {
        let entry = self.folder.entries.get(name).filter(|_| self.media.is_none() && arrival.media.is_none());
        entry.is_some_and(|entry| arrival.has_kept(name, entry.stamp))
    }

    fn waiting(&self) -> impl Iterator<Item = &(Request, Arrival)> {
        self.arrivals.iter().filter(|(request, _)| request.state == State::Checking)
    }

    /// The request that is already waiting for its files, or a new one.
    fn receive(&mut self, delivery: &Delivery<'_>) -> Result<Request> {
        if let Some((request, _)) = self.waiting().find(|(request, _)| delivery.is_for(request)) {
            return Ok(request.clone());
        }
        Ok(self.arrivals.push_mut(self.landing.receive(delivery, self.media, self.described)?).0.clone())
    }

    /// Returns those that got a verdict.
    fn judge_all(
        &mut self,
        table: Option<&TableName>,
        deliveries: &[(&Delivery<'a>, RequestId)],
        unclaimed: &[String],
    ) -> Result<Vec<RequestId>> {
        let (layout, mut judged) = (&self.landing.site.layout, Vec::new());
        let ours = if self.waits {
            Some(layout.lock(&deliveries_to(table))?)
        } else {
            layout.try_lock(&deliveries_to(table))?
        };
        for (delivery, id) in deliveries.iter().filter(|_| ours.is_some()) {
            self.landing.monitor.go_on()?;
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

    fn set_strays_aside(&mut self, unclaimed: &[String]) {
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

    fn authenticate(&mut self) -> (Vec<Delivery<'a>>, Vec<(Envelope, Box<Unauthenticated<'a>>)>) {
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
        let waiting = self
            .waiting()
            .filter(|(request, _)| request.manifest.as_ref().is_some_and(|manifest| manifest.digest == digest));
        let received_at = waiting.map(|(request, _)| request.created_at).min().unwrap_or_else(Utc::now);
        self.landing.authenticate(envelope, received_at, |tag| match envelope.tag_in(&self.folder, tag) {
            // rsync sends a bag's first tag files before its payload, so they may have been set aside long ago.
            None => Ok(self
                .landing
                .find_set_aside(tag)?
                .and_then(|aside| Some(aside.read_small(base_name(&tag.name)).ok()??.0))),
            found => Ok(found),
        })
    }

    /// Requests that are being checked, but whose manifest is not in the inbox: it was removed, or it came on media
    /// and the process died. They go on from the vault's copy.
    fn orphans(&mut self, present: &[Delivery<'a>]) -> Result<Vec<Delivery<'a>>> {
        let mut orphans = Vec::new();
        for (request, arrival) in Vec::from_iter(
            self.waiting().filter(|(request, _)| !present.iter().any(|delivery| delivery.is_for(request))).cloned(),
        ) {
            if let Some(_ours) = self.landing.site.layout.try_lock(&request.id.to_string())?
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

    /// Returns whether it got a verdict.
    fn advance(&mut self, delivery: &Delivery<'a>, id: RequestId, unclaimed: &[String]) -> Result<bool> {
        let _ours = self.landing.site.layout.lock(&id.to_string())?;
        let Some((request, mut arrival)) = self.landing.resume(delivery, id, self.media)? else { return Ok(false) };
        let request = &request;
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
        let id = self.landing.refuse_unauthenticated(envelope, refusal, archive, self.media, self.described)?;
        self.pass.judged.push(id);
        self.clear(id)
    }

    /// Another process may have done it, or had the delivery checked again, since its verdict.
    fn clear(&mut self, id: RequestId) -> Result<()> {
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

    fn is_quiet<'n>(&self, names: impl IntoIterator<Item = &'n String>) -> bool {
        let mut present = names.into_iter().filter_map(|name| self.folder.entries.get(name));
        present.all(|entry| entry.stamp.age() >= self.landing.site.inbox.quiet_time)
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
