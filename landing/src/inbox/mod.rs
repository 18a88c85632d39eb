//! The inbox and removable media: finding deliveries, waiting for their files, and clearing up afterwards.
//!
//! One [`Pass`] lists the folder, authenticates each manifest (`find.rs`), opens a request for it (`receive.rs`), copies
//! its files into the vault (`gather.rs`), hands it to the [pipeline](crate::pipeline) once it is complete (`advance.rs`)
//! and removes its files from the inbox (`clear.rs`).

mod advance;
pub mod archived;
pub mod arrival;
mod clear;
pub mod envelope;
mod find;
pub mod folder;
pub mod gather;
pub mod receive;
mod schedule;
pub mod strays;
pub mod watch;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;
use std::time::{Duration, Instant};

use icelock_base::{Context, Digest, Error, Result};
use icelock_ledger::{Media, Request, RequestId, State};
use icelock_site::{Lock, LockName, failpoint};
use icelock_validators::RuleSet;

use crate::inbox::archived::may_be_bag;
use crate::inbox::arrival::Arrival;
use crate::inbox::folder::Folder;
use crate::inbox::receive::Delivery;
use crate::{Landing, SetAside};

#[derive(Clone, Copy)]
pub enum Origin<'a> {
    /// Files may still be arriving, and leave once they are judged.
    Inbox,
    /// The same, but a feed whose deliveries another pass is judging is left to it. `configuration` is
    /// `Site::digest_on_disk` from just before the configuration was read.
    Watched { configuration: Digest },
    /// Complete: judged at once, and left untouched.
    Media(&'a Path, &'a Media),
}

#[derive(Default)]
pub struct Pass {
    pub judged: Vec<RequestId>,
    /// Requests that had been approved earlier, and that could be carried out only now.
    pub carried_out: Vec<RequestId>,
    /// Deliveries whose files are still arriving.
    pub waiting: Vec<RequestId>,
    /// Manifests that are not authenticated yet, and why.
    pub unsigned: Vec<(String, String)>,
    /// Files that no manifest claims, and that stay where they are.
    pub unclaimed: Vec<String>,
    pub set_aside: Vec<SetAside>,
    /// What could not be done. It is tried again by the next pass.
    pub faults: Vec<(Option<RequestId>, Error)>,
    /// The configuration was edited after this pass began, so the inbox is left to a pass that has read the edit.
    pub is_outdated: bool,
}

struct Walk<'a> {
    landing: Landing<'a>,
    rules: &'a RuleSet,
    media: Option<&'a Path>,
    described: Option<&'a Media>,
    listed: Instant,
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

impl Landing<'_> {
    /// Requests for which `is_resting` holds are left for a later pass, so that a fault is not retried at full speed.
    pub fn pass(&self, origin: Origin<'_>, rules: &RuleSet, is_resting: impl Fn(RequestId) -> bool) -> Result<Pass> {
        let media = match origin {
            Origin::Inbox | Origin::Watched { .. } => None,
            Origin::Media(path, _) => Some(fs_err::canonicalize(path).or_invalid("cannot read the media")?),
        };
        if media.as_ref().is_some_and(|media| !media.is_dir() && !may_be_bag(&media.to_string_lossy())) {
            return Err(Error::invalid("the media must be a folder, or a bag in zip or tar")
                .hint("give the folder that holds the manifest"));
        }
        let mut pass = Pass::default();
        loop {
            let intake = self.site.layout.lock(LockName::Intake)?;
            self.finish_erasing()?;
            failpoint::at("listing the inbox")?;
            let mut walk = Walk {
                landing: *self,
                rules,
                media: media.as_deref(),
                described: if let Origin::Media(_, described) = origin { Some(described) } else { None },
                listed: Instant::now(),
                folder: Folder::list(media.as_deref().unwrap_or(&self.site.inbox.path))?,
                arrivals: self.arrivals()?,
                waits: !matches!(origin, Origin::Watched { .. }),
                has_copies: false,
                claims: HashMap::new(),
                pass: &mut pass,
            };
            if walk.is_outdated(origin) {
                walk.pass.is_outdated = true;
            } else {
                walk.run(intake, &is_resting)?;
            }
            if !walk.has_copies {
                pass.judged.sort();
                return Ok(pass);
            }
            pass = Pass { judged: pass.judged, set_aside: pass.set_aside, ..Pass::default() };
        }
    }

    /// Keeps every delivery from being received or judged.
    pub fn lock_intake(&self) -> Result<Vec<Lock>> {
        let layout = &self.site.layout;
        let mut locks = vec![layout.lock(LockName::Intake)?, layout.lock(LockName::Deliveries(None))?];
        for feed in self.site.feeds.keys() {
            locks.push(layout.lock(LockName::Deliveries(Some(feed.clone())))?);
        }
        Ok(locks)
    }

    fn arrivals(&self) -> Result<Vec<(Request, Arrival)>> {
        let mut session = self.ledger.read()?;
        let mut arrivals = session.intents::<Arrival>()?;
        arrivals.sort_by_key(|(id, _)| *id);
        arrivals.into_iter().map(|(id, arrival)| Ok((session.request(id)?, arrival))).collect()
    }
}

impl Walk<'_> {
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

        let mut by_feed = BTreeMap::<_, Vec<_>>::new();
        for delivery in &deliveries {
            self.landing.monitor.check_cancelled()?;
            let received = self.receive(delivery);
            if let Some(request) = self.attempt(None, received).filter(|request| !is_resting(request.id)) {
                by_feed.entry((request.feed().cloned(), request.table)).or_default().push((delivery, request.id));
            }
        }
        for (envelope, refusal) in unauthenticated {
            let refused = self.refuse(&envelope, *refusal, &unclaimed);
            self.attempt(None, refused);
        }
        self.set_strays_aside(&unclaimed);

        // Another process can take over a delivery in the inbox, so others may now receive deliveries meanwhile. No other
        // process can finish reading media, so for media the lock is kept to the end.
        if self.media.is_none() {
            drop(intake);
        }

        for ((feed, table), deliveries) in by_feed {
            let judged = self.judge_all(feed.as_ref(), table.as_ref(), &deliveries, &unclaimed)?;
            if judged.is_empty() {
                continue;
            }

            // Removing files from the inbox needs the intake lock again.
            let _intake = match self.media {
                None => Some(self.landing.site.layout.lock(LockName::Intake)?),
                Some(_) => None,
            };
            if self.has_unseen_manifest() {
                continue;
            }
            for id in judged {
                let cleared = self.clear(id);
                self.attempt(Some(id), cleared);
            }
        }
        Ok(())
    }

    /// A pass can wait long for the intake lock, and the listing may then hold files that came after an edit, such as
    /// the removal of their signer. So this is asked after the listing.
    fn is_outdated(&self, origin: Origin<'_>) -> bool {
        let Origin::Watched { configuration } = origin else { return false };
        let has_work = !self.folder.entries.is_empty() || !self.arrivals.is_empty();
        has_work && self.landing.site.digest_on_disk() != configuration
    }

    /// Whether the inbox still has the very file that an arrival has taken in.
    fn is_judged(&self, arrival: &Arrival, name: &str) -> bool {
        let entry = self.folder.entries.get(name).filter(|_| self.media.is_none() && arrival.media.is_none());
        entry.is_some_and(|entry| arrival.has_kept(name, entry.stamp))
    }

    fn waiting(&self) -> impl Iterator<Item = &(Request, Arrival)> {
        self.arrivals.iter().filter(|(request, _)| request.state == State::Checking)
    }

    fn claim(&mut self, delivery: &Delivery<'_>) {
        delivery.names().into_iter().for_each(|name| *self.claims.entry(name).or_default() += 1);
        self.folder
            .companions(&delivery.envelope.name)
            .into_iter()
            .for_each(|name| _ = self.claims.entry(name).or_default());
    }

    fn is_quiet<'n>(&self, names: impl IntoIterator<Item = &'n String>) -> bool {
        let mut present = names.into_iter().filter_map(|name| self.folder.entries.get(name));
        present.all(|entry| self.had_waited(entry.stamp.age()))
    }

    /// Time counts only up to the listing, since this pass does not see what came later.
    fn had_waited(&self, age: Duration) -> bool {
        age.saturating_sub(self.listed.elapsed()) >= self.landing.site.inbox.quiet_time
    }

    /// One delivery's fault must not hold up the others.
    fn attempt<T>(&mut self, id: Option<RequestId>, result: Result<T>) -> Option<T> {
        result.map_err(|error| self.pass.faults.push((id, error))).ok()
    }
}

impl Pass {
    /// Every request that this pass could not take further because of a fault.
    pub fn faulted(&self) -> BTreeSet<RequestId> {
        self.faults.iter().filter_map(|(id, _)| *id).collect()
    }
}
