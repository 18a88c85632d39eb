//! The way in: from files in the inbox to a branch, and from an approved branch to main.
//!
//! Each step returns a value that only it can construct and that the next step demands:
//! `Authenticated`, `Admitted`, `Sealed`, `Checked`, and the ledger's `Approved`.

mod admission;
mod archived;
mod arrival;
mod classified;
mod content;
mod correction;
mod envelope;
mod erase;
mod examine;
mod feeds;
mod folder;
mod hash;
mod import;
pub mod offline;
mod pass;
mod profile;
mod publish;
mod recheck;
mod repeats;
mod reread;

mod seal;
mod strays;
mod verdict;
mod watch;

pub use archived::LookedInto;
pub use classified::Unplaced;
pub use feeds::Feeds;
use icelock_lakehouse::{Lakehouse, Sql};
use icelock_ledger::Ledger;
use icelock_site::{Site, Vault};
use icelock_trust::{Monitor, Result};
pub use pass::{Origin, Pass};
pub use profile::{ColumnProfile, Profile};
pub use strays::SetAside;
pub use watch::Watcher;

use crate::content::Querying;

/// The parts of a site that the way in works with.
#[derive(Clone, Copy)]
pub struct Landing<'a> {
    pub site: &'a Site,
    pub feeds: &'a Feeds,
    pub ledger: &'a Ledger,
    pub lakehouse: &'a Lakehouse,
    pub vault: &'a Vault,
    pub monitor: &'a Monitor,
    pub looked_into: &'a LookedInto,
}

impl Landing<'_> {
    fn sql(&self, purpose: Querying) -> Result<Sql> {
        let timeout = self.site.inspection.timeout;
        match purpose {
            Querying::Keys => Sql::new(self.lakehouse.runtime(), &self.site.layout.scratch(), timeout, self.monitor),
            Querying::Rules => self.lakehouse.sql(timeout, self.monitor),
        }
    }
}
