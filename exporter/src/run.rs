//! Running a permitted query, and keeping only the part of its result that may leave.

use arrow::array::RecordBatch;
use arrow::datatypes::DataType;
use icelock_base::{Check, Error, Finding, Report, Result, text};
use icelock_contracts::show_cell;
use icelock_lakehouse::{QueryFailure, Rows, Sql, Table};
use icelock_site::{Lock, LockName, TableName};

use crate::inquiry::{CellKey, Inquiry, Lookup, qualified_name};
use crate::permit::{Plan, label_of_all, sources_of_all};
use crate::protect::together::{self, Answered};
use crate::protect::{FigureOutcome, Groups, PastRelease, Protected, probes, statistics};
use crate::{Exporter, Freshness, Permitted, Sheet};

/// The result of a query, before any of it is withheld.
pub(crate) struct Answer {
    /// The types of the dimensions, and then those of the figures.
    pub column_types: Vec<DataType>,
    /// Each cell, with its figures.
    pub rows: Vec<(CellKey, Vec<Option<String>>)>,
    /// For each row, the result of each of the plan's probes.
    pub probe_results: Vec<Vec<i64>>,
    /// The row and the column of each statistic that fails a rule of its own, and that rule.
    pub refusals: Vec<(usize, usize, FigureOutcome)>,
}

/// The protected result of a query. No other request on the same table can be protected while this
/// value lives, so the caller must put its cells on the ledger before dropping it.
pub struct Computed {
    /// The result of each query. There is none if one failed, in which case `report` says so.
    pub(crate) protected: Vec<Protected>,
    pub report: Report,
    /// Whether the protection has a gap that a reviewer would be warned of.
    pub needs_review: bool,
    _history_lock: Lock,
}

impl Exporter<'_> {
    /// Runs a query, and withholds each figure that is sensitive, alone or together with the
    /// release history.
    pub fn compute(&self, permitted: &Permitted<'_>) -> Result<Computed> {
        self.compute_together(&[(None, permitted.plan())])
    }

    /// Does the same for the tables of a report, each with its name. There must be at least one,
    /// and all must be of one metric file, for one destination and on the same snapshots.
    pub(crate) fn compute_together(
        &self,
        tables: &[(Option<&str>, &Plan<'_>)],
    ) -> Result<Computed> {
        let plans = Vec::from_iter(tables.iter().map(|(_, plan)| *plan));
        let plan = plans[0];
        plan.file.require_safe_rules(self.site)?;

        let mut label_detail = format!(
            "{}, covered by {}",
            label_of_all(&plans),
            plan.requester.name
        );
        if let Some(destination) = plan.destination {
            label_detail += &format!(" and by the destination {}", destination.name);
        }
        let mut report = Report::default();
        report.record_check(Check::Label, label_detail, []);

        let history_lock = self.lock_release_history(&plan.table.name)?;
        let sources = sources_of_all(&plans);
        self.require_exports_allowed(sources.iter().map(|source| &source.table))?;
        self.require_sound_files(plan, &sources)?;
        let history = self.load_release_history(&plan.table, &mut report)?;
        let needs_review = history.iter().any(|past| past.is_inexact);

        let protected = match self.run_all(tables, &history) {
            Ok((answered, groups)) => {
                together::protect(self, answered, &groups, history, &mut report)?
            }
            Err(QueryFailure::Internal(error)) => return Err(error),
            Err(QueryFailure::Query(cause)) => {
                let inquiry = union(plans.iter().map(|plan| &plan.inquiry), &plan.inquiry);
                let finding = self.diagnose_query_failure(plan, &inquiry, &history);
                report.fail(
                    "the query",
                    finding.quoting(format!("{cause:?}"), plan.table.columns()),
                );
                Vec::new()
            }
        };

        let max_rows = plan
            .destination
            .and_then(|destination| destination.max_rows)
            .unwrap_or(self.site.exports.max_rows);
        let rows: usize = protected
            .iter()
            .map(|protected| protected.sheet().rows.len())
            .sum();
        if rows as u64 > max_rows {
            return Err(Error::refused(format!(
                "the result has more than {}",
                text::counted(max_rows, "row")
            ))
            .hint("ask for fewer dimensions or add a filter, or have `max_rows` raised"));
        }
        Ok(Computed {
            protected,
            report,
            needs_review,
            _history_lock: history_lock,
        })
    }

    /// Locks a table's release history. Take this lock before a table transaction begins, never
    /// during one.
    pub fn lock_release_history(&self, table: &TableName) -> Result<Lock> {
        self.site
            .layout
            .lock(LockName::ReleaseHistory(table.to_string()))
    }

    /// Verifies the files that a query will read. Parquet does not notice a flipped bit, and the
    /// wrong figure would be signed.
    fn require_sound_files(&self, plan: &Plan<'_>, sources: &[Freshness]) -> Result<()> {
        // Trino reads tables that are too large to pass through this process.
        if self.site.layout.storage().trino.is_some() {
            return Ok(());
        }

        let require_sound = |table: &Table, snapshot: i64| {
            // A manifest that cannot be read is among these files, and is reported as the damage
            // that it is.
            let files = table.reachable_files([snapshot], |_| Ok(()))?;
            table.verify_files(&files, self.ledger, self.monitor)
        };
        for source in sources
            .iter()
            .filter(|source| self.designs.contains_key(&source.table))
        {
            if source.table == plan.table.name {
                require_sound(&plan.table, source.snapshot)?;
            } else {
                require_sound(&self.load_table(&source.table)?, source.snapshot)?;
            }
        }
        Ok(())
    }

    /// Runs each query, and reads the groups that they and the release history tell apart.
    fn run_all<'p>(
        &self,
        tables: &[(Option<&'p str>, &'p Plan<'p>)],
        history: &[PastRelease],
    ) -> Result<(Vec<Answered<'p>>, Groups), QueryFailure> {
        let mut answered = Vec::new();
        for (position, &(name, plan)) in tables.iter().enumerate() {
            let answer = self.run_query(plan, &plan.table.rows(Some(plan.inquiry.snapshot))?)?;
            let others = tables
                .iter()
                .enumerate()
                .filter(|(other, _)| *other != position);
            let earlier = history
                .iter()
                .map(|past| &past.released.inquiry)
                .chain(others.map(|(_, (_, other))| &other.inquiry));
            let mut inquiry = plan.inquiry.with_implied_counts(earlier);
            probes::mark_flags(plan, &answer, &mut inquiry);
            answered.push(Answered {
                name,
                plan,
                inquiry,
                answer,
            });
        }
        let first = &answered[0];
        let all = union(answered.iter().map(|table| &table.inquiry), &first.inquiry);
        let groups = Groups::read(self, &first.plan.table, &all, history)?;
        Ok((answered, groups))
    }

    /// Finds out why a query failed. The cause is either the request itself, or earlier releases
    /// that can no longer be computed.
    fn diagnose_query_failure(
        &self,
        plan: &Plan<'_>,
        inquiry: &Inquiry,
        history: &[PastRelease],
    ) -> Finding {
        let fails_with =
            |earlier: &[PastRelease]| Groups::read(self, &plan.table, inquiry, earlier).is_err();

        let mut broken = Vec::new();
        let fails_alone = fails_with(&[]);
        if !fails_alone {
            for past in history {
                if fails_with(std::slice::from_ref(past)) {
                    broken.push(format!("{:?}", past.id));
                }
            }
        }

        broken.dedup();
        if broken.is_empty() {
            return Finding::error(
                Check::Quality,
                format!(
                    "kept the query on {} from giving a result",
                    plan.file.source.name
                ),
            )
            .hint(
                "a reviewer can read the cause: look for a cast, a division or a product that \
                 fails for some row",
            );
        }
        Finding::error(
            Check::Quality,
            format!("keeps this from being held against {}", text::list(&broken)),
        )
        .hint(
            "restore the column or the table that those read, or accept the risk by \
                 listing them in `forget` under [exports]",
        )
    }

    /// Runs a plan's query, together with its probes, over the rows of its table.
    fn run_query(&self, plan: &Plan<'_>, rows: &Rows) -> Result<Answer, QueryFailure> {
        let probes = probes::for_plan(plan);
        let query = probes::query_with_probes(plan, &probes);

        let mut sql = self.sql()?;
        sql.register_table(&plan.table.name, rows)?;
        for source in &plan.sources[1..] {
            sql.register_table(
                &source.table,
                &self
                    .load_table(&source.table)?
                    .rows(Some(source.snapshot))?,
            )?;
        }
        for lookup in plan.inquiry.lookups() {
            require_unique_keys(&sql, lookup)?;
        }

        let schema = sql.describe(&query)?;
        let result_fields = schema
            .fields()
            .iter()
            .take(plan.dimensions.len() + plan.metrics.len());
        let column_types = result_fields
            .map(|field| field.data_type().clone())
            .collect();

        let mut answer = Answer {
            column_types,
            rows: Vec::new(),
            probe_results: Vec::new(),
            refusals: Vec::new(),
        };
        sql.run(&query, |batch| {
            Ok(answer.add_batch(batch, plan, probes.len())?)
        })?;
        statistics::compute(&sql, plan, self.site.exports.max_groups, &mut answer)?;
        Ok(answer)
    }
}

impl Computed {
    /// Returns the rows that may leave, or `None` if the query failed.
    pub fn sheet(&self) -> Option<&Sheet> {
        self.protected.first().map(Protected::sheet)
    }

    /// Returns the cells that the release history must keep, or `None` if no cell leaves.
    pub fn released_cells(&self) -> Option<&impl serde::Serialize> {
        let released = self.protected.first()?.released_cells();
        if released.cells.is_empty() {
            None
        } else {
            Some(released)
        }
    }
}

impl Answer {
    /// Adds rows of the query. Their columns are the dimensions, the figures, the probes and, if
    /// the query has totals, a flag for each dimension that says whether the row is a total over
    /// it.
    fn add_batch(
        &mut self,
        batch: &RecordBatch,
        plan: &Plan<'_>,
        probe_count: usize,
    ) -> Result<()> {
        let figures_start = plan.dimensions.len();
        let probes_start = figures_start + plan.metrics.len();
        let flags_start = probes_start + probe_count;

        for row in 0..batch.num_rows() {
            let mut values = batch
                .columns()
                .iter()
                .map(|column| show_cell(column, row))
                .collect::<Result<Vec<_>>>()?;
            let total_flags = values.split_off(flags_start);
            let probe_results = values.split_off(probes_start);
            let figures = values.split_off(figures_start);

            let mut totalled: u32 = 0;
            for (bit, flag) in total_flags.iter().enumerate() {
                if flag.as_deref() == Some("1") {
                    totalled |= 1 << bit;
                }
            }
            self.rows.push((CellKey { totalled, values }, figures));
            self.probe_results
                .push(probe_results.into_iter().map(parse_count).collect());
        }
        Ok(())
    }
}

/// Returns an inquiry that tells apart all the rows that any of these do. It is only good for
/// reading the groups.
fn union<'a>(inquiries: impl Iterator<Item = &'a Inquiry> + Clone, first: &Inquiry) -> Inquiry {
    Inquiry {
        dimensions: inquiries
            .clone()
            .flat_map(|inquiry| inquiry.dimensions.clone())
            .collect(),
        conditions: inquiries
            .clone()
            .flat_map(|inquiry| inquiry.conditions.clone())
            .collect(),
        figures: inquiries
            .flat_map(|inquiry| inquiry.figures.clone())
            .collect(),
        ..first.clone()
    }
}

/// Reads the result of a probe. A null counts as 0.
fn parse_count(count: Option<String>) -> i64 {
    count.and_then(|count| count.parse().ok()).unwrap_or(0)
}

/// Fails if a joined table has several rows for one key.
fn require_unique_keys(sql: &Sql, lookup: &Lookup) -> Result<(), QueryFailure> {
    let table = &lookup.table;
    let keys: Vec<String> = lookup
        .on
        .iter()
        .map(|[_, joined_key]| format!("({joined_key})"))
        .collect();
    let key_list = keys.join(", ");
    let repeated_keys = format!(
        "SELECT 1 FROM {} WHERE {} IS NOT NULL GROUP BY {key_list} HAVING count(*) > 1 LIMIT 1",
        qualified_name(table),
        keys.join(" IS NOT NULL AND ")
    );

    sql.run(&repeated_keys, |batch| {
        if batch.num_rows() == 0 {
            return Ok(());
        }
        Err(Error::refused(format!(
            "{table} has several rows for one {key_list}, so the join would count rows twice"
        ))
        .hint("have it joined on its key, or its repeated rows removed")
        .into())
    })?;
    Ok(())
}
