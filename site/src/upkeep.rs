//! The settings that say how long things are kept, and who decides on the configuration itself.

use std::time::Duration;

use icelock_trust::Result;

use crate::config_reader::Reader;
use crate::{Quorum, Site, settings_file as file};

pub(crate) const DAY: Duration = Duration::from_secs(24 * 3600);

#[derive(Debug, Clone, Default)]
pub struct Maintenance {
    /// How often `serve` maintains each table.
    pub every: Option<Duration>,
    /// How long a snapshot is kept once main has moved on.
    pub keep: Duration,
    /// Of those that compaction made and that repeat the rows of another, only so many, the newest.
    pub max_snapshots: usize,
    /// Files below this size are compacted.
    pub small_file: u64,
    /// How long delivered files stay in the vault. `None` is for ever.
    pub vault: Option<Duration>,
}

#[derive(Debug, Clone)]
pub struct Review {
    /// `policy_changes`, as it is written.
    pub setting: Option<bool>,
    /// Whether an edit that widens access awaits review. Without the setting, that depends on the ledger.
    pub policy_changes: bool,
    /// For what belongs to no feed and no destination.
    pub quorum: Quorum,
    /// Otherwise the quorum is two, or as many reviewers as there are.
    pub has_stated_approvals: bool,
}

impl Reader<'_> {
    pub(crate) fn maintenance(&self, written: &file::Maintenance) -> Result<Maintenance> {
        let optional = |time: &Option<_>| time.is_some().then(|| self.duration(time, Duration::ZERO)).transpose();
        Ok(Maintenance {
            every: optional(&written.every)?,
            keep: self.duration(&written.keep, 30 * DAY)?,
            max_snapshots: written.max_snapshots.unwrap_or(100),
            small_file: self.size(&written.small_file, 32 << 20)?,
            vault: optional(&written.vault)?,
        })
    }

    pub(crate) fn review(&self, site: &Site, written: &file::Review) -> Result<Review> {
        let quorum = self.quorum(site, &written.approvals, 2, &written.reviewers, written.personal_signatures)?;
        Ok(Review {
            setting: written.policy_changes,
            policy_changes: written.policy_changes == Some(true),
            quorum,
            has_stated_approvals: written.approvals.is_some(),
        })
    }
}
