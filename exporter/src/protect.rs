//! Disclosure control: no figure leaves that too few rows contribute to.

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::Int64Type;
use icelock_contracts::show_cell;
use icelock_lakehouse::{QueryFailure, Sql};
use icelock_trust::{Check, Error, Finding, Report, Result, text};

use crate::Sheet;
use crate::permit::Plan;

/// More than this could not be reviewed, and is no longer an aggregate.
const MOST_ROWS: usize = 1_000_000;
const MOST_EXPLAINED: usize = 1000;

/// A result from which the cells under the threshold are gone. Only this can be frozen.
pub struct Protected {
    sheet: Sheet,
    withheld_rows: u64,
    /// In rows that stay, where few rows have a value for one metric.
    withheld_figures: u64,
    /// The first of those cells, by their dimensions, and why each was withheld.
    pub withheld: Sheet,
}

impl Protected {
    /// `None` if the query failed, which `report` then says.
    pub fn compute(plan: &Plan<'_>, sql: &Sql, query: &str, report: &mut Report) -> Result<Option<Self>> {
        let names = plan
            .dimensions
            .iter()
            .map(|(dimension, _)| &dimension.name)
            .chain(plan.metrics.iter().map(|(metric, _)| &metric.name));
        let mut protected = Self {
            sheet: Sheet { columns: names.cloned().collect(), rows: Vec::new() },
            withheld_rows: 0,
            withheld_figures: 0,
            withheld: Sheet {
                columns: plan
                    .dimensions
                    .iter()
                    .map(|(dimension, _)| dimension.name.clone())
                    .chain(["why".to_owned()])
                    .collect(),
                rows: Vec::new(),
            },
        };
        match sql.run(query, |batch| protected.add(plan, batch)) {
            Ok(()) => {}
            Err(QueryFailure::Ours(error)) => return Err(error),
            Err(QueryFailure::Query(cause)) => {
                let problem = format!("kept the query on {} from giving a result", plan.file.source.name);
                let finding = Finding::error(Check::Quality, problem)
                    .quoting(format!("{cause:?}"), Vec::from_iter(plan.columns()));
                report.fail("the query", finding.hint("a reviewer can read the cause: look for a cast, a division or a product that fails for some row"));
                return Ok(None);
            }
        }
        let threshold = text::counted(plan.file.min_units, "row");
        let warn = |count, what: &str| {
            (count > 0).then(|| {
                Finding::warning(
                    Check::Disclosure,
                    format!("{} withheld: fewer than {threshold} contribute", text::counted(count, what)),
                )
            })
        };
        let warnings =
            warn(protected.withheld_rows, "cell").into_iter().chain(warn(protected.withheld_figures, "single figure"));
        report.ran(Check::Disclosure, format!("every figure comes from at least {threshold}"), warnings);
        Ok(Some(protected))
    }

    pub fn sheet(&self) -> &Sheet {
        &self.sheet
    }

    fn add(&mut self, plan: &Plan<'_>, batch: &RecordBatch) -> Result<(), QueryFailure> {
        let (dimensions, rest) = batch.columns().split_at(plan.dimensions.len());
        let (figures, units) = rest.split_at(plan.metrics.len());
        let units: Option<Vec<_>> = units.iter().map(AsArray::as_primitive_opt::<Int64Type>).collect();
        let units = units.ok_or_else(|| Error::fault("the export's query gave unexpected columns"))?;
        for row in 0..batch.num_rows() {
            let is_safe: Vec<bool> =
                units.iter().map(|units| units.value(row).unsigned_abs() >= plan.file.min_units).collect();
            let counts = || {
                plan.metrics
                    .iter()
                    .zip(&units)
                    .map(|((metric, _), units)| (&metric.name, units.value(row).unsigned_abs()))
            };
            if is_safe.contains(&false)
                && counts().any(|(_, count)| count > 0)
                && self.withheld.rows.len() < MOST_EXPLAINED
            {
                let few = counts()
                    .filter(|(_, count)| *count < plan.file.min_units)
                    .map(|(name, count)| format!("{name} comes from {}", text::counted(count, "row")));
                let why = format!("{}; it takes {}", text::list(few), plan.file.min_units);
                self.withheld.rows.push(
                    dimensions
                        .iter()
                        .map(|dimension| show_cell(dimension, row))
                        .chain([Ok(Some(why))])
                        .collect::<Result<_>>()?,
                );
            }
            if !is_safe.contains(&true) {
                self.withheld_rows += u64::from(units.iter().any(|units| units.value(row) > 0));
                continue;
            }
            self.withheld_figures += is_safe.iter().filter(|is_safe| !**is_safe).count() as u64;
            let figures = figures
                .iter()
                .zip(is_safe)
                .map(|(figure, is_safe)| if is_safe { show_cell(figure, row) } else { Ok(None) });
            self.sheet.rows.push(
                dimensions.iter().map(|dimension| show_cell(dimension, row)).chain(figures).collect::<Result<_>>()?,
            );
        }
        if self.sheet.rows.len() > MOST_ROWS {
            return Err(Error::refused(format!("the result has more than {}", text::counted(MOST_ROWS, "row")))
                .hint("ask for fewer dimensions")
                .into());
        }
        Ok(())
    }
}
