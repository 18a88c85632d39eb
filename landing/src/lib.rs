//! The way in: from files in the inbox to a branch, and from an approved branch to main.
//!
//! Start with [`pipeline`], which reads from top to bottom as a delivery travels. This crate may
//! touch the inbox, removable media, the feeds' folders, the vault and the
//! ledger. It parses data files only
//! through the sandbox of `validators`, and writes to tables only through `lakehouse`. It does not
//! decide who may see or approve anything.
//!
//! Three modules check something a second time: `recheck` when the administrator asks for it,
//! `revalidate` just before a delivery is published, and `reread` under new scan rules or to
//! restore lost rows.

mod admission;
mod authentication;
mod blocked;
mod case;
mod check;
mod classified;
mod content;
mod correction;
mod decrypt;
mod erase;
mod feed_choice;
mod feeds;
mod files;
mod follow;
mod inbox;
mod join;
mod key_indexes;
mod key_search;
mod lapse;
pub mod offline;
pub mod pipeline;
mod recheck;
mod repeats;
mod reread;
mod revalidate;
mod seal;
mod staged_files;

pub use blocked::{KeyBlock, blocks_in_force, is_blocked};
pub use classified::UnresolvedClassification;
pub use feeds::Feeds;
pub use files::{Described, FileSummary, Trial, rule_sources};
use icelock_base::{Monitor, Result};
pub use icelock_columns::{ColumnProfile, Profile, Spread};
use icelock_lakehouse::{Lakehouse, Sql};
use icelock_ledger::Ledger;
use icelock_site::{Site, Vault};
pub use inbox::attempts::AttemptCache;
pub use inbox::folder::Stamp;
pub use inbox::strays::SetAside;
pub use inbox::watch::Watcher;
pub use inbox::{Origin, Pass};
pub use key_search::{KeySearch, has_word};

use crate::content::QueryPurpose;

/// The parts of a site that the way in works with.
#[derive(Clone, Copy)]
pub struct Landing<'a> {
    pub site: &'a Site,
    pub feeds: &'a Feeds,
    pub ledger: &'a Ledger,
    pub lakehouse: &'a Lakehouse,
    pub vault: &'a Vault,
    pub monitor: &'a Monitor,
    pub attempts: &'a AttemptCache,
}

impl Landing<'_> {
    /// Starts a query session in the engine that suits its purpose.
    fn sql(&self, purpose: QueryPurpose) -> Result<Sql> {
        let timeout = self.site.inspection.timeout;
        match purpose {
            QueryPurpose::Keys => Sql::new(
                self.lakehouse.runtime(),
                &self.site.layout.scratch(),
                timeout,
                self.monitor,
            ),
            QueryPurpose::Rules => self.lakehouse.sql(timeout, self.monitor),
        }
    }
}
