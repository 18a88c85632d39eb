//! Whether a table has been dropped.

use chrono::{DateTime, Utc};
use icelock_base::{Error, Result, clock, text};
use icelock_site::TableName;

use crate::entry::term;
use crate::{Event, EventKind, Recorded, RequestId, Search, Session};

/// A drop that has not been reversed.
#[derive(Debug, Clone, Copy)]
pub struct Dropped {
    /// The change that dropped the table.
    pub by: RequestId,
    /// The time until which the table can be brought back.
    pub until: DateTime<Utc>,
}

impl Session<'_> {
    /// Returns the drop of a table whose rows have not been deleted yet.
    pub fn dropped(&mut self, table: &TableName) -> Result<Option<Dropped>> {
        let Some(Recorded { entry, .. }) = self.last_of_drop(table)? else {
            return Ok(None);
        };
        match (entry.event, entry.request) {
            (Event::Dropped { until }, Some(by)) => Ok(Some(Dropped { by, until })),
            _ => Ok(None),
        }
    }

    /// Returns whether the rows of a dropped table were deleted, and it has had no delivery since.
    pub fn is_deleted(&mut self, table: &TableName) -> Result<bool> {
        let Some(last) = self.last_of_drop(table)? else {
            return Ok(false);
        };
        if !matches!(last.entry.event, Event::Deleted) {
            return Ok(false);
        }
        let commits = self.commits(table, None, None)?;
        Ok(!commits.iter().any(|commit| {
            commit.position > last.position && matches!(commit.entry.event, Event::Published)
        }))
    }

    /// Returns whether a table's rows have been deleted since a request's last commit to it.
    pub fn is_deleted_since(&mut self, table: &TableName, request: RequestId) -> Result<bool> {
        let commits = self.commits(table, None, None)?;
        let last_commit = commits
            .iter()
            .rfind(|commit| commit.entry.request == Some(request));
        let since = last_commit.map_or(0, |commit| commit.position);
        let deletions = self.all(EventKind::Deleted, Some(table))?;
        Ok(deletions.iter().any(|deletion| deletion.position > since))
    }

    /// Fails if a table is dropped.
    pub fn require_not_dropped(&mut self, table: &TableName) -> Result<()> {
        let Some(Dropped { by, until }) = self.dropped(table)? else {
            return Ok(());
        };
        let hint = if until > clock::now() {
            format!(
                "until {}, `icelock table undrop {table}` asks to bring it back",
                text::time(until)
            )
        } else {
            "it can no longer be brought back, and waits for maintenance to delete its rows"
                .to_owned()
        };
        Err(Error::refused(format!("{table} was dropped by {by}")).hint(hint))
    }

    fn last_of_drop(&mut self, table: &TableName) -> Result<Option<Recorded>> {
        let search = Search {
            term: Some(term("drop", table)),
            limit: Some(1),
            ..Search::default()
        };
        Ok(self.search(&search)?.pop())
    }
}
