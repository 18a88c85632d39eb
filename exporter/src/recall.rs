//! Recalling a release that a restored ledger has forgotten, so that later exports are protected
//! against it again.

use std::collections::HashMap;

use icelock_base::{Error, Result};
use icelock_disclosure::{Budget, TooLarge};
use icelock_lakehouse::QueryFailure;
use icelock_ledger::{Entry, Event, EventKind};

use crate::inquiry::CellKey;
use crate::permit::Plan;
use crate::protect::{Groups, ReleasedCells, displayed_values, too_large};
use crate::provenance::QueryOrigin;
use crate::{Exporter, Origin, Provenance, Query, Sheet};

impl Exporter<'_> {
    /// Puts a release that the ledger has forgotten back into the release history, from its
    /// verified files.
    ///
    /// Returns whether the site still has all the rows that the release read. If it does not,
    /// little of the release can be recorded. `read_csv` reads one of its files by name.
    pub fn recall_release(
        &self,
        name: &str,
        provenance: Provenance,
        read_csv: &dyn Fn(&str) -> Result<String>,
    ) -> Result<bool> {
        let incomplete = || Error::invalid("its provenance file names no query, or no requester");
        let Origin::Query(origin) = provenance.origin else {
            return Err(incomplete());
        };
        let requester = provenance.requester.ok_or_else(incomplete)?;
        let Some(requester) = self.site.people.get(&requester) else {
            return Err(Error::refused(format!("{requester} is no longer declared")));
        };

        let mut is_exact = true;
        let mut tables = Vec::new();
        for (ending, query) in self.rebuild_queries(&origin)? {
            let permitted = self.permit(requester, &query, Some(&provenance.destination))?;
            let reads_the_same = permitted.sources().iter().all(|now| {
                origin
                    .sources
                    .iter()
                    .any(|then| then.table == now.table && then.snapshot == now.snapshot)
            });
            is_exact &= reads_the_same;

            let mut sheet = Sheet::from_csv(&read_csv(&format!("{name}{ending}"))?);
            if origin.report.is_some() {
                // The first column of a report's table has only the period.
                sheet.rows = sheet
                    .rows
                    .iter()
                    .map(|row| row.iter().skip(1).cloned().collect())
                    .collect();
            }
            let plan = permitted.plan();
            let cells = self.cells_in_release(plan, sheet)?;
            let released = ReleasedCells {
                is_approximate: !reads_the_same,
                ..ReleasedCells::new(plan.inquiry.clone(), cells)
            };
            tables.push((plan.table.name.clone(), released));
        }
        if self.was_recalled(name)? {
            return Ok(is_exact);
        }

        self.ledger.write(|transaction| {
            for (table, released) in &tables {
                let event = Event::Recalled {
                    name: name.to_owned(),
                    told: transaction.attach(None, released)?,
                };
                transaction
                    .append(Entry::on(table, event).at_snapshot(released.inquiry.snapshot))?;
            }
            Ok(())
        })?;
        Ok(is_exact)
    }

    /// Returns the queries that a provenance file describes, each with the ending of its file's
    /// name. They read the same snapshot if the table still has that, and otherwise main. Fails if
    /// the metric file has changed since.
    fn rebuild_queries(&self, origin: &QueryOrigin) -> Result<Vec<(String, Query)>> {
        let definition = &origin.definition;
        let whole = Query {
            metrics: definition
                .metrics
                .iter()
                .map(|metric| format!("{}.{}", definition.name, metric.name))
                .collect(),
            dimensions: definition
                .dimensions
                .iter()
                .map(|dimension| dimension.name.clone())
                .collect(),
            filters: origin.filters.clone(),
            totals: origin.totals,
            as_of: None,
        };

        // The requester's clearance is checked later, when the query is permitted.
        let (file, _) = self.metrics.find(&whole.metrics, &|_| true, &Vec::new)?;
        if file.source.digest != definition.digest {
            return Err(Error::refused(format!(
                "it was made from another version of {}",
                file.source.name
            )));
        }

        let mut queries = Vec::new();
        match &origin.report {
            None => queries.push((".csv".to_owned(), whole)),
            Some(report) => {
                for table in &report.tables {
                    let filters = table
                        .filters
                        .iter()
                        .map(|filter| filter.parse())
                        .collect::<Result<_>>()?;
                    queries.push((
                        format!(".{}.csv", table.name),
                        table.query(&definition.name, filters),
                    ));
                }
            }
        }
        if let Some(snapshot) = origin.snapshot
            && self.load_table(&file.table)?.has_snapshot(snapshot)
        {
            for (_, query) in &mut queries {
                query.as_of = Some(snapshot.to_string());
            }
        }
        Ok(queries)
    }

    fn was_recalled(&self, release: &str) -> Result<bool> {
        let recalled = self.ledger.read()?.all(EventKind::Recalled, None)?;
        Ok(recalled
            .iter()
            .any(|recorded| matches!(&recorded.entry.event, Event::Recalled { name, .. } if name == release)))
    }

    /// Returns those cells of a plan that a release's CSV file has, each with whether the file has
    /// each of its figures.
    fn cells_in_release(&self, plan: &Plan<'_>, sheet: Sheet) -> Result<Vec<(CellKey, Vec<bool>)>> {
        let inquiry = &plan.inquiry;
        let groups =
            Groups::read(self, &plan.table, inquiry, &[]).map_err(|failure| match failure {
                QueryFailure::Internal(error) => error,
                QueryFailure::Query(_) => {
                    Error::refused("its query fails on the rows that are here")
                }
            })?;
        let mut budget = Budget::of(self.site.exports.max_steps);
        let all_cells = groups
            .cells(inquiry, &mut budget)
            .map_err(|TooLarge| too_large("max_steps"))?;
        let keys: Vec<CellKey> = all_cells.into_keys().collect();

        // A cell is looked up in the file by its dimensions' values, written just as a release
        // writes them.
        let rows = keys
            .iter()
            .map(|key| displayed_values(key, inquiry).collect())
            .collect();
        let written_keys = Sheet {
            columns: Vec::new(),
            rows,
        }
        .with_formulas_escaped();
        let figures_by_key = figures_in_sheet(sheet, plan.query);

        let mut cells = Vec::new();
        for (key, written_key) in keys.into_iter().zip(&written_keys.rows) {
            if let Some(is_released) = figures_by_key.get(written_key) {
                cells.push((key, is_released.clone()));
            }
        }
        Ok(cells)
    }
}

/// Maps the dimensions' values in each row of a release to whether the row has each figure.
fn figures_in_sheet(sheet: Sheet, query: &Query) -> HashMap<Vec<Option<String>>, Vec<bool>> {
    let mut figures_by_key = HashMap::new();
    for mut row in sheet.rows {
        if row.len() == query.dimensions.len() + query.metrics.len() {
            let figures = row.split_off(query.dimensions.len());
            figures_by_key.insert(row, figures.iter().map(Option::is_some).collect());
        }
    }
    figures_by_key
}
