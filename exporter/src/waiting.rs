//! The times when exports must wait: after a restore until the release history is whole again,
//! while an edit that may restrict a table is not in force, and during a purge.

use icelock_base::{Error, Result};
use icelock_ledger::{EventKind, Session};
use icelock_site::TableName;

use crate::Exporter;

impl Exporter<'_> {
    /// Returns whether the site was restored from a backup, and has not been reconciled since.
    pub fn awaits_reconciling(&self) -> Result<bool> {
        let mut session = self.ledger.read()?;
        let restored_at = session
            .last(EventKind::Restored)?
            .map(|recorded| recorded.position);
        let reconciled_at = session
            .last(EventKind::Reconciled)?
            .map(|recorded| recorded.position);
        // `None` is less than any position.
        Ok(restored_at > reconciled_at)
    }

    /// Fails if one of these tables is dropped, or a purge of it is open.
    pub fn require_open_tables<'t>(
        session: &mut Session<'_>,
        tables: impl IntoIterator<Item = &'t TableName>,
    ) -> Result<()> {
        for table in tables {
            session.require_not_dropped(table)?;
            if let Some(purge) = session.open_purge(table)? {
                return Err(Error::refused(format!(
                    "rows of {table} may have to be purged, so nothing of it leaves for now"
                ))
                .hint(format!("try again once {purge} is decided")));
            }
        }
        Ok(())
    }

    /// Fails if exports from one of these tables must wait, for any reason.
    pub(crate) fn require_exports_allowed<'t>(
        &self,
        tables: impl IntoIterator<Item = &'t TableName>,
    ) -> Result<()> {
        if self.awaits_reconciling()? {
            return Err(Error::refused(
                "this site was restored from a backup and may have forgotten releases, so exports \
                 wait",
            )
            .hint("have the administrator run `icelock reconcile`"));
        }

        let tables: Vec<&TableName> = tables.into_iter().collect();
        for table in &tables {
            self.metrics.require_not_suspended(table)?;
        }
        Self::require_open_tables(&mut self.ledger.read()?, tables)
    }
}
