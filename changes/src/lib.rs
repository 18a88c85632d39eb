//! Reviewed changes to what a site already has: altering, retracting, rolling back, purging,
//! erasing, dropping and repairing tables, and editing the policy.
//!
//! This crate plans a change, opens a request for it, and carries it out once it is approved. It
//! also works out which [`Configuration`] is in force while an edit awaits review. It may touch the
//! ledger, the vault, the tables and the backups, and may call `landing` and `exporter`. It does
//! not decide who may ask for a change or see one. Start with `request.rs`.

mod alter;
mod configuration;
mod drop;
mod erase;
mod follow;
mod lift_hold;
mod origin;
pub mod policy;
mod purge;
mod repair;
mod request;
mod retract;
mod rollback;
mod rule_cache;

pub use configuration::{Configuration, Purpose};
pub use drop::delete_if_due;
pub use follow::follow_configuration;
use icelock_base::Monitor;
use icelock_exporter::Exporter;
use icelock_lakehouse::Lakehouse;
use icelock_landing::{AttemptCache, Landing};
use icelock_ledger::Ledger;
use icelock_site::{Site, Vault};
pub use request::{ChangeBody, Requester, carry_out, give_up, propose};

/// The parts of a site that changes work with.
#[derive(Clone, Copy)]
pub struct Changer<'a> {
    pub landing: Landing<'a>,
    pub exporter: Exporter<'a>,
    configuration: &'a Configuration,
    site: &'a Site,
    ledger: &'a Ledger,
    lakehouse: &'a Lakehouse,
    vault: &'a Vault,
    monitor: &'a Monitor,
}

impl<'a> Changer<'a> {
    pub fn new(
        configuration: &'a Configuration,
        ledger: &'a Ledger,
        lakehouse: &'a Lakehouse,
        vault: &'a Vault,
        monitor: &'a Monitor,
        attempts: &'a AttemptCache,
    ) -> Self {
        let Configuration {
            site,
            feeds,
            metrics,
            ..
        } = configuration;
        let landing = Landing {
            site,
            feeds,
            attempts,
            ledger,
            lakehouse,
            vault,
            monitor,
        };
        let exporter = Exporter {
            site,
            metrics,
            classified: &feeds.classified,
            designs: &feeds.designs,
            ledger,
            lakehouse,
            vault,
            monitor,
        };
        Self {
            landing,
            exporter,
            configuration,
            site,
            ledger,
            lakehouse,
            vault,
            monitor,
        }
    }

    /// Returns a `Changer` for the same site under another version of the configuration.
    pub fn under(&self, configuration: &'a Configuration) -> Self {
        Self::new(
            configuration,
            self.ledger,
            self.lakehouse,
            self.vault,
            self.monitor,
            self.landing.attempts,
        )
    }
}
