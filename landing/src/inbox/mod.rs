//! The inbox and removable media: finding deliveries, waiting for their files, and clearing up
//! afterwards.
//!
//! A *pass* goes through the folder once. [`PassRunner::run`] lists its steps, and each step has a
//! file:
//!
//! 1. `find.rs` finds the manifests and authenticates them. `archived_bags.rs` does the same for
//!    bags in zip or tar files, and `signed_files.rs` and `unsigned.rs` for files without a
//!    manifest.
//! 2. `receive.rs` opens a request for each delivery. `from_vault.rs` restores one that has gone.
//! 3. `schedule.rs` takes the locks, and goes through each feed's deliveries in order.
//! 4. `advance.rs` takes one delivery as far as it can go. It has `gather.rs` copy the files into
//!    the vault, and hands the delivery to the [pipeline](crate::pipeline) once it is complete.
//! 5. `clear.rs` removes the files of checked deliveries from the inbox. `strays.rs` sets aside the
//!    files that no manifest lists.
//!
//! The steps share these types:
//!
//! - A [`Folder`] is a listing of the inbox or the media.
//! - An [`Envelope`](envelope::Envelope) is the bytes of a manifest and its signature.
//! - A [`Delivery`] is an envelope that has been authenticated.
//! - An [`Arrival`] records in the ledger's database which of a delivery's files have come, from
//!   one pass to the next.
//! - [`Claims`] says which of the folder's files belong to some delivery.
//!
//! A pass holds the intake lock while it lists the folder and opens requests, and again while it
//! clears the inbox. To check a delivery, it takes these locks in this order: the feed's, that of a
//! shared table's first delivery (if this may be one), the manifest's (if the manifest names no
//! feed), and the request's.

mod advance;
pub mod archived_bags;
pub mod arrival;
pub mod attempts;
mod claims;
mod clear;
pub mod envelope;
mod find;
pub mod folder;
mod from_vault;
pub mod gather;
pub mod handover;
mod read_once;
pub mod receive;
mod schedule;
pub mod signed_files;
pub mod strays;
mod unsigned;
pub mod watch;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use icelock_base::{Context, Digest, Error, Result};
use icelock_ledger::{Media, Request, RequestId, State};
use icelock_site::{Lock, LockName, failpoint};
use icelock_validators::RuleSet;

use crate::inbox::archived_bags::may_be_bag;
use crate::inbox::arrival::Arrival;
use crate::inbox::claims::Claims;
use crate::inbox::folder::Folder;
use crate::inbox::receive::Delivery;
use crate::{Landing, SetAside};

/// Where a pass looks for deliveries.
#[derive(Clone, Copy)]
pub enum Origin<'a> {
    /// The inbox, where files may still be arriving. They are removed once their delivery has been
    /// checked.
    Inbox,
    /// The inbox, as `serve` watches it. The pass skips any feed whose deliveries another pass is
    /// checking. `configuration` is the value of `Site::digest_on_disk` from just before the
    /// configuration was read.
    Watched { configuration: Digest },
    /// Media at this path, whose deliveries are complete. They are checked at once, and their files
    /// are left untouched.
    Media(&'a Path, &'a Media),
}

/// What one pass did, and what it had to leave for later.
#[derive(Default)]
pub struct Pass {
    /// The deliveries whose checks ended in this pass. Each is now pending, quarantined or a
    /// duplicate.
    pub checked: Vec<RequestId>,
    /// The requests that had been approved earlier, and that could be carried out only now.
    pub carried_out: Vec<RequestId>,
    /// The deliveries that are still waiting for their files or for their table.
    pub waiting: Vec<RequestId>,
    /// The name of each manifest or file that is not authenticated yet, with the reason.
    pub unsigned: Vec<(String, String)>,
    /// The files that no manifest claims, and that stay where they are.
    pub unclaimed: Vec<String>,
    /// The files that this pass moved out of the inbox because no manifest claims them.
    pub set_aside: Vec<SetAside>,
    /// What could not be done, with its request if it has one. The next pass tries again.
    pub faults: Vec<(Option<RequestId>, Error)>,
    /// Whether the configuration was edited after this pass began. If so, the pass has left the
    /// inbox to a later pass, which will have read the edit.
    pub is_outdated: bool,
}

impl Pass {
    /// Returns whether this pass did nothing, and left nothing but files that no manifest claims.
    pub fn found_only_strays(&self) -> bool {
        self.checked.is_empty()
            && self.carried_out.is_empty()
            && self.waiting.is_empty()
            && self.unsigned.is_empty()
            && self.set_aside.is_empty()
            && self.faults.is_empty()
    }

    /// Returns every request that this pass could not take further because of a fault.
    pub fn faulted(&self) -> BTreeSet<RequestId> {
        self.faults.iter().filter_map(|(id, _)| *id).collect()
    }
}

impl Landing<'_> {
    /// Takes every delivery in the inbox or on the media as far as it can go.
    ///
    /// Requests for which `is_skipped` returns true are left for a later pass, so that a fault is
    /// not retried at full speed.
    pub fn run_pass(
        &self,
        origin: Origin<'_>,
        rules: &RuleSet,
        is_skipped: impl Fn(RequestId) -> bool,
    ) -> Result<Pass> {
        let (media, media_description) = match origin {
            Origin::Inbox | Origin::Watched { .. } => (None, None),
            Origin::Media(path, description) => (Some(resolve_media(path)?), Some(description)),
        };
        let root = media.as_deref().unwrap_or(&self.site.inbox.path);

        // One round is enough, unless the inbox holds several copies of one manifest.
        let mut pass = Pass::default();
        loop {
            let intake_lock = self.site.layout.lock(LockName::Intake)?;
            self.finish_erasing()?;

            failpoint::at("listing the inbox")?;
            let mut runner = PassRunner {
                landing: *self,
                rules,
                media: media.as_deref(),
                media_description,
                listed_at: Instant::now(),
                folder: Folder::list(root)?,
                arrivals: self.load_arrivals()?,
                waits_for_locks: !matches!(origin, Origin::Watched { .. }),
                needs_another_round: false,
                claims: Claims::default(),
                pass: &mut pass,
            };
            if runner.is_outdated(origin) {
                runner.pass.is_outdated = true;
            } else {
                runner.run(intake_lock, &is_skipped)?;
            }

            if !runner.needs_another_round {
                pass.checked.sort();
                return Ok(pass);
            }

            // The next round finds again whatever is still waiting, so only what was finished is
            // carried over.
            pass = Pass {
                checked: pass.checked,
                set_aside: pass.set_aside,
                ..Pass::default()
            };
        }
    }

    /// Keeps every delivery from being received or checked, until the returned locks are dropped.
    pub fn lock_intake(&self) -> Result<Vec<Lock>> {
        let layout = &self.site.layout;
        let mut locks = vec![
            layout.lock(LockName::Intake)?,
            layout.lock(LockName::Deliveries(None))?,
        ];
        for feed in self.site.feeds.keys() {
            locks.push(layout.lock(LockName::Deliveries(Some(feed.clone())))?);
        }
        Ok(locks)
    }

    /// Returns every arrival that has not been cleared, with its request, oldest first.
    fn load_arrivals(&self) -> Result<Vec<(Request, Arrival)>> {
        let mut session = self.ledger.read()?;
        let mut intents = session.intents::<Arrival>()?;
        intents.sort_by_key(|(id, _)| *id);

        let mut arrivals = Vec::new();
        for (id, arrival) in intents {
            arrivals.push((session.request(id)?, arrival));
        }
        Ok(arrivals)
    }

    /// Reads a request and its arrival in one session, so that the two agree.
    fn load_arrival(&self, id: RequestId) -> Result<(Request, Option<Arrival>)> {
        let mut session = self.ledger.read()?;
        let request = session.request(id)?;
        let arrival = session.intent::<Arrival>(id)?;
        Ok((request, arrival))
    }
}

/// Returns the absolute path of the media. Fails unless it is a folder, or a file that can be
/// a delivery by itself.
fn resolve_media(path: &Path) -> Result<PathBuf> {
    let media = fs_err::canonicalize(path).or_invalid("cannot read the media")?;
    let name = media.to_string_lossy();
    if !media.is_dir()
        && !may_be_bag(&name)
        && icelock_trust::encryption::inner_name(&name).is_none()
    {
        return Err(Error::invalid(
            "the media must be a folder, a bag in zip or tar, or a signed OpenPGP file",
        )
        .hint("give the folder that holds the files and their signature"));
    }
    Ok(media)
}

/// The working state of a pass, for one listing of the folder. Its methods are in the files of the
/// steps.
struct PassRunner<'a> {
    landing: Landing<'a>,
    rules: &'a RuleSet,
    /// The path of the media, or `None` if this pass reads the inbox.
    media: Option<&'a Path>,
    /// The description of the media that goes on the ledger.
    media_description: Option<&'a Media>,
    listed_at: Instant,
    folder: Folder,
    /// The arrivals, with their requests, as they were when the folder was listed. Only the holder
    /// of the intake lock adds or removes one.
    arrivals: Vec<(Request, Arrival)>,
    /// Whether to wait for a feed that another pass has locked, instead of skipping that feed.
    waits_for_locks: bool,
    /// Whether a second copy of a manifest had to wait until the first had been checked.
    needs_another_round: bool,
    claims: Claims,
    /// The result so far.
    pass: &'a mut Pass,
}

impl PassRunner<'_> {
    /// Runs the steps of a pass. The folder was listed under `intake_lock`.
    fn run(&mut self, intake_lock: Lock, is_skipped: &impl Fn(RequestId) -> bool) -> Result<()> {
        for error in self.folder.unreadable.drain(..) {
            self.pass.faults.push((None, error));
        }

        // Find the deliveries, and work out which files belong to none of them.
        let (mut deliveries, mut unauthenticated) = self.find_deliveries()?;
        self.clear_leftovers();
        // A checksum file that a manifest lists is one of that delivery's files, not a delivery of
        // its own.
        unauthenticated.retain(|manifest| !self.claims.contains(&manifest.envelope.name));
        for manifest in &unauthenticated {
            self.claim_unauthenticated(&manifest.envelope);
        }
        let unclaimed = self.unclaimed_files();

        // Open the requests in order of sequence, so that deliveries that arrive together are not
        // reported as gaps.
        deliveries.sort_by_key(Delivery::order);
        let by_feed = self.open_requests(&deliveries, is_skipped)?;
        for manifest in unauthenticated {
            let result = self.quarantine_or_wait(manifest, &unclaimed);
            self.ok_or_record_fault(None, result);
        }
        self.set_strays_aside(&unclaimed);

        // Another process can take over a delivery in the inbox, so others may now receive
        // deliveries meanwhile. No other process can finish reading media, so for media the lock is
        // kept to the end.
        if self.media.is_none() {
            drop(intake_lock);
        }

        // Check each feed's deliveries, and then remove their files.
        for (feed, received) in by_feed {
            let checked = self.check_feed(&feed, &received, &unclaimed)?;
            self.clear_checked(&checked)?;
        }
        Ok(())
    }

    /// Returns whether there is work to do, and the configuration has been edited since it was
    /// read.
    ///
    /// This must be asked after the listing. A pass can wait a long time for the intake lock, and
    /// the listing may then hold files that came after an edit, such as the removal of their
    /// signer.
    fn is_outdated(&self, origin: Origin<'_>) -> bool {
        let Origin::Watched { configuration } = origin else {
            return false;
        };
        let has_work = !self.folder.entries.is_empty() || !self.arrivals.is_empty();
        has_work && self.landing.site.digest_on_disk() != configuration
    }

    /// Returns the arrivals whose requests were still in the state `checking` when the folder was
    /// listed.
    fn open_arrivals(&self) -> impl Iterator<Item = &(Request, Arrival)> {
        self.arrivals
            .iter()
            .filter(|(request, _)| request.state == State::Checking)
    }

    /// Returns whether the inbox's file `name` is the very file that `arrival` has already copied
    /// into the vault.
    fn is_already_copied(&self, arrival: &Arrival, name: &str) -> bool {
        if self.media.is_some() || arrival.media.is_some() {
            return false;
        }
        self.folder
            .entries
            .get(name)
            .is_some_and(|entry| arrival.has_copied(name, entry.stamp))
    }

    /// Returns whether each of these files has been unchanged for the site's quiet time. Absent
    /// files are ignored.
    fn are_quiet<'n>(&self, names: impl IntoIterator<Item = &'n String>) -> bool {
        let mut present = names
            .into_iter()
            .filter_map(|name| self.folder.entries.get(name));
        present.all(|entry| self.had_reached_quiet_time(entry.stamp.age()))
    }

    /// Returns whether something that has this age now was as old as the quiet time when the folder
    /// was listed. Later time does not count, because this pass does not see what came after the
    /// listing.
    fn had_reached_quiet_time(&self, age: Duration) -> bool {
        let age_at_listing = age.saturating_sub(self.listed_at.elapsed());
        age_at_listing >= self.landing.site.inbox.quiet_time
    }

    /// Adds an error to the pass's faults instead of returning it, so that one delivery does not
    /// hold up the others.
    fn ok_or_record_fault<T>(&mut self, id: Option<RequestId>, result: Result<T>) -> Option<T> {
        match result {
            Ok(value) => Some(value),
            Err(error) => {
                self.pass.faults.push((id, error));
                None
            }
        }
    }
}
