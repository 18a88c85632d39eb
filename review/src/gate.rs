//! An open site: its storage, and the configuration that is in force.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use icelock_base::{Error, Monitor, Result, clock};
use icelock_changes::{Changer, Configuration};
use icelock_exporter::Exporter;
use icelock_lakehouse::Lakehouse;
use icelock_landing::{ArchiveCache, Landing};
use icelock_ledger::{Ledger, Search};
use icelock_site::{Clock, Layout, Site, Time, Vault};
use tokio::runtime::Handle;

use crate::reload::BrokenEdit;

/// A file that lies in a site's folder while the site is being restored.
pub const UNFINISHED_RESTORE: &str = "unfinished-restore";

/// An open site. It is enough for reading. Writing needs a [`Recorder`](crate::Recorder) or a [`Writer`](crate::Writer).
///
/// Everything that works on a site blocks, so a server does it on a blocking thread.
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
    archive_cache: ArchiveCache,
}

impl Gate {
    pub fn open(folder: &Path, runtime: &Handle, monitor: Monitor) -> Result<Self> {
        Self::require_restored(folder)?;
        let layout = Layout::find(folder)?;
        layout.require_moved().and_then(|()| Self::open_as_it_is(&layout, runtime, monitor))
    }

    /// Opens a site that may be in the middle of a restore or a move.
    pub fn open_as_it_is(layout: &Layout, runtime: &Handle, monitor: Monitor) -> Result<Self> {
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
            archive_cache: ArchiveCache::default(),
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

    /// The interfaces may not call this, or the other accessors of storage. See `clippy.toml`.
    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    pub fn lakehouse(&self) -> &Lakehouse {
        &self.lakehouse
    }

    pub fn vault(&self) -> &Vault {
        &self.vault
    }

    pub fn monitor(&self) -> &Monitor {
        &self.monitor
    }

    pub fn configuration(&self) -> &Configuration {
        &self.configuration
    }

    pub fn changer(&self) -> Changer<'_> {
        Changer::new(
            &self.configuration,
            &self.ledger,
            &self.lakehouse,
            &self.vault,
            &self.monitor,
            &self.archive_cache,
        )
    }

    pub fn landing(&self) -> Landing<'_> {
        self.changer().landing
    }

    pub fn exporter(&self) -> Exporter<'_> {
        self.changer().exporter
    }

    /// Hands this gate the claim on the scratch folder that its process already has, so that it does not wait for it.
    pub fn adopt_claim(&self, claim: fs_err::File) {
        self.at_work.get_or_init(|| claim);
    }

    /// Returns this machine's time, beside the time that the site has counted.
    pub fn time(&self) -> Result<Time> {
        self.keep_counting()?;
        Clock::of(&self.site().layout).read()
    }

    pub(crate) fn keep_counting(&self) -> Result<()> {
        Clock::of(&self.site().layout).keep_counting(|| {
            let last = self.ledger.read()?.search(&Search { limit: Some(1), ..Search::default() })?.pop();
            Ok(last.map_or_else(clock::now, |last| last.time))
        })
    }

    pub fn require_restored(folder: &Path) -> Result<()> {
        match folder.join(UNFINISHED_RESTORE).exists() {
            true => Err(Error::invalid(format!("the restore into {} was not finished", folder.display()))
                .hint("run `icelock restore` again, with the same folders")),
            false => Ok(()),
        }
    }

    /// For each metric file from which nothing can be exported, why not.
    pub fn unusable_metrics(&self) -> Vec<Error> {
        self.configuration.metrics.refusals(self.site())
    }

    /// Finds now whatever in the configuration would hold up the next delivery.
    pub fn check_configuration(&self) -> Result<()> {
        self.validate(&self.configuration)
    }

    pub fn is_current(&self) -> bool {
        self.configuration.is_current(&self.ledger).unwrap_or(true)
    }

    pub(crate) fn validate(&self, configuration: &Configuration) -> Result<()> {
        let inbox = &configuration.site.inbox.path;
        if !inbox.is_dir() {
            return Err(Error::invalid(format!("the inbox {} is not a folder", inbox.display()))
                .hint("mount it, or create it with `icelock init`"));
        }
        configuration.rules()?;
        let under = self.changer().under(configuration);
        under.exporter.validate()?;
        under.landing.validate()?;
        let Some(wanted) = &configuration.wanted else { return Ok(()) };
        wanted.share_rules_of(configuration);
        self.validate(wanted)
    }

    pub fn assemble(site: Site, ledger: Ledger, lakehouse: Lakehouse, monitor: Monitor) -> Result<Self> {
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
            archive_cache: ArchiveCache::default(),
        })
    }
}
