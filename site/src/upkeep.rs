//! The settings that say how long things are kept, and who decides on the configuration itself.

use std::time::Duration;

use icelock_base::Result;

use crate::config_reader::Reader;
use crate::{Quorum, Site, settings_file as file};

pub(crate) const DAY: Duration = Duration::from_secs(24 * 3600);

/// The settings under `[maintenance]`.
#[derive(Debug, Clone, Default)]
pub struct Maintenance {
    /// The interval at which `serve` maintains each table.
    pub every: Option<Duration>,
    /// The time for which a snapshot is kept once main has moved on.
    pub keep: Duration,
    /// The number of snapshots that are kept among those that compaction made, which repeat the
    /// rows of another. The newest are kept.
    pub max_snapshots: usize,
    /// Files below this size are compacted.
    pub small_file: u64,
    /// The time for which delivered files stay in the vault. `None` means for ever.
    pub vault: Option<Duration>,
    /// The time for which a dropped table can be brought back.
    pub dropped: Duration,
}

/// The settings under `[review]`.
#[derive(Debug, Clone)]
pub struct Review {
    /// The value of `policy_changes` as it is written, if it is.
    pub setting: Option<bool>,
    /// This is set if an edit that widens access must await review. Without the setting, that
    /// depends on the ledger.
    pub policy_changes: bool,
    /// The quorum for requests that belong to no feed and no destination.
    pub quorum: Quorum,
    /// This is set if `approvals` is written. Otherwise two approvals are needed, or as many as
    /// there are reviewers if that is fewer.
    pub has_stated_approvals: bool,
}

impl Reader<'_> {
    pub(crate) fn maintenance(&self, written: &file::Maintenance) -> Result<Maintenance> {
        Ok(Maintenance {
            every: self.optional_duration(&written.every)?,
            keep: self.duration(&written.keep, 30 * DAY)?,
            max_snapshots: written.max_snapshots.unwrap_or(100),
            small_file: self.size(&written.small_file, 32 << 20)?,
            vault: self.optional_duration(&written.vault)?,
            dropped: self.duration(&written.dropped, 30 * DAY)?,
        })
    }

    fn optional_duration(&self, written: &Option<file::Text>) -> Result<Option<Duration>> {
        if written.is_none() {
            return Ok(None);
        }
        Ok(Some(self.duration(written, Duration::ZERO)?))
    }

    pub(crate) fn review(&self, site: &Site, written: &file::Review) -> Result<Review> {
        let quorum = self.quorum(
            site,
            &written.approvals,
            2,
            &written.reviewers,
            written.personal_signatures,
        )?;
        Ok(Review {
            setting: written.policy_changes,
            policy_changes: written.policy_changes == Some(true),
            quorum,
            has_stated_approvals: written.approvals.is_some(),
        })
    }
}
