//! When nothing may leave for a while: during a purge, and after a restore, until the memory is whole again.

use std::collections::HashMap;

use icelock_base::{Error, Result};
use icelock_disclosure::{Budget, TooLarge};
use icelock_lakehouse::QueryFailure;
use icelock_ledger::{Entry, Event, EventKind, Session};
use icelock_site::TableName;

use crate::protect::{Groups, ReleasedCells, shown, too_large};
use crate::{Exporter, Origin, Provenance, Query, Sheet};

impl Exporter<'_> {
    pub fn awaits_reconciling(&self) -> Result<bool> {
        let mut session = self.ledger.read()?;
        let [restored, reconciled] = [session.last(EventKind::Restored)?, session.last(EventKind::Reconciled)?]
            .map(|last| last.map(|recorded| recorded.position));
        Ok(restored > reconciled)
    }

    pub(crate) fn require_open<'t>(&self, tables: impl IntoIterator<Item = &'t TableName>) -> Result<()> {
        if self.awaits_reconciling()? {
            return Err(Error::refused(
                "this site was restored from a backup and may have forgotten releases, so exports wait",
            )
            .hint("have the administrator run `icelock reconcile`"));
        }
        let tables = Vec::from_iter(tables);
        tables.iter().try_for_each(|table| self.metrics.require_not_suspended(table))?;
        Self::require_no_purge(&mut self.ledger.read()?, tables)
    }

    pub fn require_no_purge<'t>(
        session: &mut Session<'_>,
        tables: impl IntoIterator<Item = &'t TableName>,
    ) -> Result<()> {
        tables.into_iter().try_for_each(|table| match session.open_purge(table)? {
            Some(purge) => {
                Err(Error::refused(format!("rows of {table} may have to be purged, so nothing of it leaves for now"))
                    .hint(format!("try again once {purge} is decided")))
            }
            None => Ok(()),
        })
    }

    /// Puts a release that the ledger has forgotten back into the memory, from its verified files.
    /// Returns whether it read rows that are all here; otherwise, little of it can be remembered.
    pub fn recall_release(&self, name: &str, provenance: Provenance, csv: &str) -> Result<bool> {
        let (Origin::Query(asked), Some(requester)) = (provenance.origin, provenance.requester) else {
            return Err(Error::invalid("its provenance file names no query, or no requester"));
        };
        let Some(requester) = self.site.people.get(&requester) else {
            return Err(Error::refused(format!("{requester} is no longer declared")));
        };
        let mut query = Query {
            metrics: asked
                .definition
                .metrics
                .iter()
                .map(|metric| format!("{}.{}", asked.definition.name, metric.name))
                .collect(),
            dimensions: asked.definition.dimensions.into_iter().map(|dimension| dimension.name).collect(),
            filters: asked.filters,
            totals: asked.totals,
            as_of: None,
        };
        let (file, _) = self.metrics.find(&query.metrics, &|_| true, &Vec::new)?;
        if file.source.digest != asked.definition.digest {
            return Err(Error::refused(format!("it was made from another version of {}", file.source.name)));
        }
        if let Some(snapshot) = asked.snapshot
            && self.table(&file.table)?.has_snapshot(snapshot)
        {
            query.as_of = Some(snapshot.to_string());
        }
        let permitted = self.permit(requester, &query, Some(&provenance.destination))?;
        let is_exact = permitted
            .sources()
            .iter()
            .map(|source| source.snapshot)
            .eq(asked.sources.iter().map(|source| source.snapshot));
        let earlier = self.ledger.read()?.all(EventKind::Recalled, None)?;
        if earlier
            .iter()
            .any(|recorded| matches!(&recorded.entry.event, Event::Recalled { name: known, .. } if known == name))
        {
            return Ok(is_exact);
        }
        let (table, inquiry) = (&permitted.plan().table, permitted.plan().inquiry.clone());
        let groups = Groups::read(self, table, &inquiry, &[]).map_err(|failure| match failure {
            QueryFailure::Internal(error) => error,
            QueryFailure::Query(_) => Error::refused("its query fails on the rows that are here"),
        })?;
        let keys = Vec::from_iter(
            groups
                .cells(&inquiry, &mut Budget::of(self.site.exports.max_steps))
                .map_err(|TooLarge| too_large("max_steps"))?
                .into_keys(),
        );
        let written =
            Sheet { columns: Vec::new(), rows: keys.iter().map(|key| shown(key, &inquiry).collect()).collect() }
                .defused();
        let mut left = HashMap::new();
        for mut row in Sheet::from_csv(csv)
            .rows
            .into_iter()
            .filter(|row| row.len() == query.dimensions.len() + query.metrics.len())
        {
            let figures = row.split_off(query.dimensions.len());
            left.insert(row, Vec::from_iter(figures.iter().map(Option::is_some)));
        }
        let cells =
            keys.into_iter().zip(&written.rows).filter_map(|(key, row)| Some((key, left.get(row)?.clone()))).collect();
        let snapshot = inquiry.snapshot;
        self.ledger.write(|transaction| {
            let told = transaction
                .attach(None, &ReleasedCells { is_approximate: !is_exact, ..ReleasedCells::new(inquiry, cells) })?;
            transaction
                .append(Entry::on(&table.name, Event::Recalled { name: name.to_owned(), told }).at_snapshot(snapshot))
                .map(|()| is_exact)
        })
    }
}
