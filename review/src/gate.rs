use std::cell::Cell;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use icelock_exporter::Exporter;
use icelock_lakehouse::{Lakehouse, needs_repair};
use icelock_landing::{Landing, LookedInto, Origin, Pass};
use icelock_ledger::{Kind, Ledger, RequestFilter, RequestId, State};
use icelock_site::{Layout, Site, Vault};
use icelock_trust::{Error, ErrorKind, Monitor, Result};
use tokio::runtime::Handle;

use crate::configuration::Configuration;
use crate::reload::BrokenEdit;

/// An open site. Its methods block, so a server calls them from a blocking thread.
pub struct Gate {
    pub(crate) configuration: Arc<Configuration>,
    /// Set while a service goes on under an earlier version than the files have.
    pub(crate) broken: Option<BrokenEdit>,
    pub(crate) ledger: Ledger,
    pub(crate) lakehouse: Lakehouse,
    pub(crate) vault: Vault,
    pub(crate) monitor: Monitor,
    /// Tells other processes that the scratch folder is in use.
    pub(crate) at_work: OnceLock<fs_err::File>,
    looked_into: LookedInto,
}

#[derive(Default)]
pub(crate) struct Finished {
    pub carried_out: Vec<RequestId>,
    /// What still fails. Each of these requests says why in `blocked_on`.
    pub faults: Vec<(RequestId, Error)>,
}

impl Gate {
    /// Creates what the site in `folder` lacks, and returns the paths of what it created.
    pub fn init(folder: &Path, runtime: &Handle) -> Result<Vec<PathBuf>> {
        Self::require_restored(folder)?;
        let (site, mut created) = icelock_site::init(folder)?;
        let layout = site.layout.clone();
        let missing = ["state/ledger.db", "state/catalog.db"]
            .map(PathBuf::from)
            .map(|name| Some(name).filter(|name| !layout.root().join(name).exists()));
        if Ledger::create(&layout)? && layout.storage().database.is_some() {
            created.push(format!("the ledger in {}", layout.ledger()).into());
        }
        let ledger = Ledger::open(&layout)?;
        require_tables(&ledger, &Lakehouse::open(&layout, runtime.clone())?)?;
        let lakehouse = Lakehouse::create(&layout, runtime.clone())?;
        created.extend(missing.into_iter().flatten().filter(|name| layout.root().join(name).exists()));
        let gate = Self::assemble(site, ledger, lakehouse, Monitor::default())?;
        gate.rehearse(&gate.configuration)?;
        gate.follow_configuration()?;
        gate.site().share_warehouse()?;
        Ok(created)
    }

    pub fn open(folder: &Path, runtime: &Handle, monitor: Monitor) -> Result<Self> {
        Self::require_restored(folder)?;
        let layout = Layout::find(folder)?;
        layout.require_moved().and_then(|()| Self::open_as_it_is(&layout, runtime, monitor))
    }

    pub(crate) fn open_as_it_is(layout: &Layout, runtime: &Handle, monitor: Monitor) -> Result<Self> {
        Self::assemble(Site::load(layout)?, Ledger::open(layout)?, Lakehouse::open(layout, runtime.clone())?, monitor)
    }

    /// The same site under the same configuration, with connections of its own.
    pub(crate) fn twin(&self) -> Result<Self> {
        let (layout, runtime) = (&self.site().layout, self.lakehouse.runtime());
        Ok(Self {
            configuration: self.configuration.clone(),
            broken: self.broken.clone(),
            ledger: Ledger::open(layout)?,
            lakehouse: Lakehouse::open(layout, runtime.clone())?,
            vault: self.vault.clone(),
            monitor: self.monitor.clone(),
            at_work: OnceLock::new(),
            looked_into: LookedInto::default(),
        })
    }

    /// One for another thread, under this one's configuration. A `spare` one saves connecting again.
    pub fn lend(&self, spare: Option<Self>) -> Result<Self> {
        let mut gate = spare.map_or_else(|| self.twin(), Ok)?;
        gate.configuration = self.configuration.clone();
        gate.broken.clone_from(&self.broken);
        Ok(gate)
    }

    /// The name of the site's ledger, which is part of all that people sign.
    pub fn origin(&self) -> &str {
        self.ledger.origin()
    }

    pub fn site(&self) -> &Site {
        &self.configuration.site
    }

    /// For each metric file from which nothing can be exported, why not.
    pub fn unusable_metrics(&self) -> Vec<Error> {
        self.configuration.metrics.refusals(self.site())
    }

    /// Finds now whatever in the configuration would hold up the next delivery.
    pub fn check_configuration(&self) -> Result<()> {
        self.rehearse(&self.configuration)
    }

    pub(crate) fn is_current(&self) -> bool {
        self.configuration.is_current(&self.ledger).unwrap_or(true)
    }

    /// One pass over the inbox or over media. `is_resting` names requests to leave for a later pass.
    pub fn ingest(&self, origin: Origin<'_>, is_resting: impl Fn(RequestId) -> bool) -> Result<Pass> {
        let has_skipped = Cell::new(false);
        let pass = self.pass(origin, |id| is_resting(id).then(|| has_skipped.set(true)).is_some());
        // A request rests because of a fault, which lasts until it has been tried again.
        if !has_skipped.get() || !pass.as_ref().is_ok_and(|pass| pass.faults.is_empty()) {
            self.note_faults(&pass);
        }
        pass
    }

    fn pass(&self, origin: Origin<'_>, is_resting: impl Fn(RequestId) -> bool) -> Result<Pass> {
        let rules = self.configuration.rules()?;
        self.begin_writing()?;
        let finished = self.finish_unfinished(&is_resting)?;
        self.require_signers()?;
        let unfollowed = self.follow_configuration().err();
        let mut pass = self.landing().pass(origin, rules, is_resting)?;
        pass.faults.extend(unfollowed.map(|error| (None, error)));
        pass.carried_out = finished.carried_out;
        pass.faults.extend(finished.faults.into_iter().map(|(id, error)| (Some(id), error)));
        Ok(pass)
    }

    /// Has quarantined deliveries judged afresh, by a pass over the inbox, where late files may lie.
    pub fn recheck(&self, ids: &[RequestId], feed: Option<&str>) -> Result<Pass> {
        self.configuration.rules()?;
        self.begin_writing()?;
        let backlog = feed.map(|feed| self.landing().backlog(feed)).transpose()?.unwrap_or_default();
        ids.iter().try_for_each(|id| self.landing().reopen(*id))?;
        // One that cannot be reopened must not hold up the rest of a backlog.
        let stuck =
            Vec::from_iter(backlog.into_iter().filter_map(|id| Some((Some(id), self.landing().reopen(id).err()?))));
        let mut pass = self.ingest(Origin::Inbox, |_| false)?;
        pass.faults.extend(stuck);
        Ok(pass)
    }

    /// Before anything is written, the configuration under which it happens is on the ledger.
    pub(crate) fn begin_writing(&self) -> Result<()> {
        self.require_people()?;
        self.site().close_warehouse()?;
        // A service may lack the right to change a file's group. `init` and `doctor` say so, and until then it is
        // closed.
        let _ = self.site().share_warehouse();
        if self.at_work.get().is_none() {
            let mark = self.site().layout.claim_scratch()?;
            self.at_work.get_or_init(|| mark);
        }
        self.keep_counting()?;
        self.ledger.enforce(self.site(), &self.vault, self.configuration.follows)
    }

    /// Finishes what a dead process or a fault left half done.
    pub(crate) fn finish_unfinished(&self, skip: impl Fn(RequestId) -> bool) -> Result<Finished> {
        self.expire_exports()?;
        let filter = RequestFilter { state: Some(State::Approved), ..RequestFilter::default() };
        let approved = Vec::from_iter(self.ledger.read()?.requests(&filter)?.iter().map(|request| request.id));
        let unfinished = approved.into_iter().chain(self.landing().with_loose_files()?);
        let mut finished = self.finish_each(unfinished.filter(|id| !skip(*id)))?;
        // A request may have been waiting for a purge or a repair that came after it.
        if finished.carried_out.iter().any(|id| id.kind == Kind::Change) {
            let again = self.finish_each(finished.faults.iter().map(|(id, _)| *id))?;
            finished.carried_out.extend(again.carried_out);
            finished.faults = again.faults;
        }
        Ok(finished)
    }

    fn finish_each(&self, ids: impl Iterator<Item = RequestId>) -> Result<Finished> {
        let mut finished = Finished::default();
        for id in ids {
            // A lock that is held means that its owner is alive, and at work on this.
            let Some(_ours) = self.site().layout.try_lock(&id.to_string())? else { continue };
            match self.finish(id) {
                Ok(true) => finished.carried_out.push(id),
                Ok(false) => {}
                Err(fault) => finished.faults.push((id, fault)),
            }
        }
        Ok(finished)
    }

    /// Returns whether the request was approved, and has now been carried out.
    fn finish(&self, id: RequestId) -> Result<bool> {
        let state = || self.ledger.read()?.request(id).map(|request| request.state);
        let before = state()?;
        self.carry_out(id)?;
        Ok(before == State::Approved && state()? != State::Approved)
    }

    /// Does whatever a request's state calls for. The caller holds the request's lock.
    pub(crate) fn carry_out(&self, id: RequestId) -> Result<()> {
        let request = self.ledger.read()?.request(id)?;
        let done = match (request.state, id.kind) {
            (State::Approved, Kind::Import) => self.landing().publish(&request),
            (State::Approved, Kind::Change) => self.carry_out_change(&request),
            (State::Approved, Kind::Export) => self.exporter().release(&request),
            _ => self.landing().discard_staged(id),
        };
        self.ledger.explaining(id, done)
    }

    pub(crate) fn landing(&self) -> Landing<'_> {
        self.landing_under(&self.configuration)
    }

    fn landing_under<'a>(&'a self, configuration: &'a Configuration) -> Landing<'a> {
        let Self { ledger, lakehouse, vault, monitor, .. } = self;
        Landing {
            site: &configuration.site,
            feeds: &configuration.feeds,
            looked_into: &self.looked_into,
            ledger,
            lakehouse,
            vault,
            monitor,
        }
    }

    pub(crate) fn exporter(&self) -> Exporter<'_> {
        self.exporter_under(&self.configuration)
    }

    pub(crate) fn exporter_under<'a>(&'a self, configuration: &'a Configuration) -> Exporter<'a> {
        let Self { ledger, lakehouse, vault, monitor, .. } = self;
        Exporter {
            site: &configuration.site,
            metrics: &configuration.metrics,
            classified: &configuration.feeds.classified,
            designs: &configuration.feeds.designs,
            ledger,
            lakehouse,
            vault,
            monitor,
        }
    }

    pub(crate) fn rehearse(&self, configuration: &Configuration) -> Result<()> {
        let inbox = &configuration.site.inbox.path;
        if !inbox.is_dir() {
            return Err(Error::invalid(format!("the inbox {} is not a folder", inbox.display()))
                .hint("mount it, or create it with `icelock init`"));
        }
        configuration.rules()?;
        self.exporter_under(configuration).rehearse()?;
        self.landing_under(configuration).rehearse()?;
        let Some(wanted) = &configuration.wanted else { return Ok(()) };
        wanted.share_rules_of(configuration);
        self.rehearse(wanted)
    }

    fn assemble(site: Site, ledger: Ledger, lakehouse: Lakehouse, monitor: Monitor) -> Result<Self> {
        let vault = Vault::open(&site.layout)?;
        let configuration = Configuration::read(site, &ledger, &vault, &lakehouse)?;
        // Any command closes the warehouse of an older site. One that only reads need not be able to.
        let _ = configuration.site.close_warehouse();
        Ok(Self {
            configuration: configuration.into(),
            broken: None,
            ledger,
            lakehouse,
            vault,
            monitor,
            at_work: OnceLock::new(),
            looked_into: LookedInto::default(),
        })
    }
}

/// A site that has been in use is not made whole by an empty catalog.
fn require_tables(ledger: &Ledger, lakehouse: &Lakehouse) -> Result<()> {
    let mut session = ledger.read()?;
    let mut used = BTreeSet::from_iter(session.last_commits()?.into_keys());
    for request in session.awaiting(Kind::Import)? {
        if session.dossier(&request)?.staging().is_some_and(|staging| staging.branch.is_some()) {
            used.extend(request.table);
        }
    }
    drop(session);
    for name in &used {
        match lakehouse.load(name) {
            Err(damage) if damage.kind == ErrorKind::Refused => {
                let problem = format!("this site has been in use, so `init` makes no new catalog for it: {damage}");
                return Err(Error { kind: ErrorKind::Invalid, ..needs_repair(name, problem) });
            }
            loaded => drop(loaded?),
        }
    }
    Ok(())
}
