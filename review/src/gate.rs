//! An open site: its storage, and the configuration that is in force.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use icelock_base::{Error, Monitor, Result, clock};
use icelock_changes::Purpose;
use icelock_changes::{Changer, Configuration};
use icelock_exporter::Exporter;
use icelock_lakehouse::Lakehouse;
use icelock_landing::{AttemptCache, Landing};
use icelock_ledger::{Ledger, Search};
use icelock_site::{Clock, Layout, Site, Time, Vault};
use icelock_validators::RuleSet;
use tokio::runtime::Handle;

use crate::reload::BrokenEdit;

/// A file that lies in a site's folder while the site is being restored.
pub const UNFINISHED_RESTORE: &str = "unfinished-restore";

/// An open site. It is enough for reading. Writing needs a [`Recorder`](crate::Recorder) or a
/// [`Writer`](crate::Writer).
///
/// Everything that works on a site blocks, so a server does it on a blocking thread.
pub struct Gate {
    pub(crate) configuration: Arc<Configuration>,
    /// The broken edit, if there is one, because of which a service is running under an earlier
    /// configuration.
    pub(crate) broken_edit: Option<BrokenEdit>,
    pub(crate) ledger: Ledger,
    pub(crate) lakehouse: Lakehouse,
    pub(crate) vault: Vault,
    pub(crate) monitor: Monitor,
    /// The lock that tells other processes that the scratch folder is in use.
    pub(crate) scratch_claim: OnceLock<fs_err::File>,
    attempts: AttemptCache,
}

impl Gate {
    /// Opens the site in `folder`. Fails if a restore or a move of the site is unfinished.
    pub fn open(folder: &Path, runtime: &Handle, monitor: Monitor) -> Result<Self> {
        Self::open_for(Purpose::Anything, folder, runtime, monitor)
    }

    /// Opens a site only to list its requests, which is quicker if it has many feeds.
    pub fn open_for_listing(folder: &Path, runtime: &Handle, monitor: Monitor) -> Result<Self> {
        Self::open_for(Purpose::Listing, folder, runtime, monitor)
    }

    fn open_for(
        purpose: Purpose,
        folder: &Path,
        runtime: &Handle,
        monitor: Monitor,
    ) -> Result<Self> {
        Self::require_restored(folder)?;
        let layout = Layout::find(folder)?;
        layout.require_moved()?;
        Self::connect(purpose, &layout, runtime, monitor)
    }

    /// Opens a site that may be in the middle of a restore or a move.
    pub fn open_unchecked(layout: &Layout, runtime: &Handle, monitor: Monitor) -> Result<Self> {
        Self::connect(Purpose::Anything, layout, runtime, monitor)
    }

    fn connect(
        purpose: Purpose,
        layout: &Layout,
        runtime: &Handle,
        monitor: Monitor,
    ) -> Result<Self> {
        let site = Site::load(layout)?;
        let ledger = Ledger::open(layout)?;
        let lakehouse = Lakehouse::open(layout, runtime.clone())?;
        Self::assemble(purpose, site, ledger, lakehouse, monitor)
    }

    /// Builds a gate from a ledger and a lakehouse that are already open.
    pub fn assemble(
        purpose: Purpose,
        site: Site,
        ledger: Ledger,
        lakehouse: Lakehouse,
        monitor: Monitor,
    ) -> Result<Self> {
        let vault = Vault::open(&site.layout)?;
        let configuration = Configuration::read_for(purpose, site, &ledger, &vault, &lakehouse)?;

        // Every command tries to close the warehouse of an older site. A command that only reads
        // need not succeed.
        let _ = configuration.site.close_warehouse();

        Ok(Self {
            configuration: configuration.into(),
            broken_edit: None,
            ledger,
            lakehouse,
            vault,
            monitor,
            scratch_claim: OnceLock::new(),
            attempts: AttemptCache::default(),
        })
    }

    /// Returns a gate for another thread, under this gate's configuration. Passing a `spare` gate
    /// saves connecting again.
    pub fn clone_for_thread(&self, spare: Option<Self>) -> Result<Self> {
        let mut gate = match spare {
            Some(spare) => spare,
            None => self.clone_with_new_connections()?,
        };
        gate.configuration = self.configuration.clone();
        gate.broken_edit.clone_from(&self.broken_edit);
        Ok(gate)
    }

    /// Returns the name of the site's ledger, which is part of everything that people sign.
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

    /// Returns the scan rules that are in force.
    pub fn rules(&self) -> Result<&RuleSet> {
        self.configuration.rules(&self.ledger)
    }

    pub fn changer(&self) -> Changer<'_> {
        Changer::new(
            &self.configuration,
            &self.ledger,
            &self.lakehouse,
            &self.vault,
            &self.monitor,
            &self.attempts,
        )
    }

    pub fn landing(&self) -> Landing<'_> {
        self.changer().landing
    }

    pub fn exporter(&self) -> Exporter<'_> {
        self.changer().exporter
    }

    /// Hands this gate the claim on the scratch folder that its process already has, so that it
    /// does not wait for it.
    pub fn adopt_claim(&self, claim: fs_err::File) {
        self.scratch_claim.get_or_init(|| claim);
    }

    /// Returns this machine's time, beside the time that the site has counted.
    pub fn time(&self) -> Result<Time> {
        self.update_clock()?;
        Clock::of(&self.site().layout).read()
    }

    /// Fails if a restore into `folder` was begun and not finished.
    pub fn require_restored(folder: &Path) -> Result<()> {
        if folder.join(UNFINISHED_RESTORE).exists() {
            return Err(Error::invalid(format!(
                "the restore into {} was not finished",
                folder.display()
            ))
            .hint("run `icelock restore` again, with the same folders"));
        }
        Ok(())
    }

    /// Returns an error for each metric file from which nothing can be exported.
    pub fn unusable_metrics(&self) -> Vec<Error> {
        self.configuration.metrics.refusals(self.site())
    }

    /// Fails if anything in the configuration would hold up the next delivery.
    pub fn check_configuration(&self) -> Result<()> {
        self.validate(&self.configuration)
    }

    /// Returns whether reading the same files again would give the same configuration. If the
    /// ledger cannot say, the configuration counts as current.
    pub fn is_current(&self) -> bool {
        self.configuration.is_current(&self.ledger).unwrap_or(true)
    }

    /// Returns a gate to the same site under the same configuration, with connections of its own.
    pub(crate) fn clone_with_new_connections(&self) -> Result<Self> {
        let layout = &self.site().layout;
        let runtime = self.lakehouse.runtime();
        Ok(Self {
            configuration: self.configuration.clone(),
            broken_edit: self.broken_edit.clone(),
            ledger: Ledger::open(layout)?,
            lakehouse: Lakehouse::open(layout, runtime.clone())?,
            vault: self.vault.clone(),
            monitor: self.monitor.clone(),
            scratch_claim: OnceLock::new(),
            attempts: AttemptCache::default(),
        })
    }

    /// Keeps the site's own count of time going. If the count has to start afresh, it starts from
    /// the ledger's last entry.
    pub(crate) fn update_clock(&self) -> Result<()> {
        Clock::of(&self.site().layout).keep_counting(|| {
            let newest = Search {
                limit: Some(1),
                ..Search::default()
            };
            let last_entry = self.ledger.read()?.search(&newest)?.pop();
            Ok(last_entry.map_or_else(clock::now, |entry| entry.time))
        })
    }

    /// Fails if `configuration` cannot be used, or if the edited version that it waits for cannot
    /// be.
    pub(crate) fn validate(&self, configuration: &Configuration) -> Result<()> {
        let inbox = &configuration.site.inbox.path;
        if !inbox.is_dir() {
            return Err(
                Error::invalid(format!("the inbox {} is not a folder", inbox.display()))
                    .hint("mount it, or create it with `icelock init`"),
            );
        }

        configuration.rules(&self.ledger)?;
        let changer = self.changer().under(configuration);
        changer.exporter.validate()?;
        changer.landing.validate()?;
        crate::reading::validate_row_filters(&changer, &configuration.site)?;

        let Some(wanted) = &configuration.wanted else {
            return Ok(());
        };
        wanted.share_rules_of(configuration);
        self.validate(wanted)
    }
}
