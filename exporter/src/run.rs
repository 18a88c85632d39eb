//! Running a permitted query, and keeping of its result only what may leave.

use arrow::datatypes::DataType;
use icelock_base::{Check, Error, Finding, Report, Result, text};
use icelock_contracts::show_cell;
use icelock_lakehouse::{QueryFailure, Rows, Table, quoted};
use icelock_site::{Lock, LockName, TableName};

use crate::inquiry::Key;
use crate::permit::Plan;
use crate::protect::{Groups, Protected, ReleasedCells, Remembered, probes};
use crate::{Exporter, Permitted, Sheet};

/// What a query gave, before any of it is withheld.
pub(crate) struct Answer {
    pub kinds: Vec<DataType>,
    pub rows: Vec<(Key, Vec<Option<String>>)>,
    /// For each row, what each of the plan's probes gave.
    pub probed: Vec<Vec<i64>>,
}

/// While this lives, no other request on the same table is protected, so record it before it is dropped.
pub struct Computed {
    /// `None` if the query failed, which `report` then says.
    pub(crate) protected: Option<Protected>,
    pub report: Report,
    /// Its protection has a gap that a reviewer would be warned of.
    pub needs_review: bool,
    _turn: Lock,
}

impl Exporter<'_> {
    pub fn compute(&self, permitted: &Permitted<'_>) -> Result<Computed> {
        let (plan, mut report) = (permitted.plan(), Report::default());
        plan.file.require_safe_rules(self.site)?;
        let by_destination =
            plan.destination.map(|destination| format!(" and by the destination {}", destination.name));
        report.record_check(
            Check::Label,
            format!("{}, covered by {}{}", plan.label, plan.requester.name, text::or_blank(by_destination)),
            [],
        );
        let _turn = self.lock_release_history(&plan.table.name)?;
        self.require_open(plan.sources.iter().map(|source| &source.table))?;
        self.require_sound_files(plan)?;
        let memory = self.recall(&plan.table, &mut report)?;
        let protected = match self.answer_and_protect(permitted, &memory, &mut report) {
            Ok(protected) => Some(protected),
            Err(QueryFailure::Internal(error)) => return Err(error),
            Err(QueryFailure::Query(cause)) => {
                report.fail("the query", self.blame(plan, &memory).quoting(format!("{cause:?}"), plan.table.columns()));
                None
            }
        };
        let most = plan.destination.and_then(|destination| destination.max_rows).unwrap_or(self.site.exports.max_rows);
        if protected.as_ref().is_some_and(|protected| protected.sheet().rows.len() as u64 > most) {
            return Err(Error::refused(format!("the result has more than {}", text::counted(most, "row")))
                .hint("ask for fewer dimensions or add a filter, or have `max_rows` raised"));
        }
        Ok(Computed { protected, report, needs_review: memory.iter().any(|known| known.has_expired), _turn })
    }

    /// Take it before a table's turn, never during one.
    pub fn lock_release_history(&self, table: &TableName) -> Result<Lock> {
        self.site.layout.lock(LockName::ReleaseHistory(table.to_string()))
    }

    /// Parquet does not notice a flipped bit, and the wrong figure would be signed. Trino reads tables that are too
    /// large to pass through here.
    fn require_sound_files(&self, plan: &Plan<'_>) -> Result<()> {
        if self.site.layout.storage().trino.is_some() {
            return Ok(());
        }
        let require_sound = |table: &Table, snapshot: i64| {
            // A manifest that cannot be read is among the names, and is reported as the damage that it is.
            table.require_sound(&table.reachable([snapshot], |_| Ok(()))?, self.ledger, self.monitor)
        };
        for source in plan.sources.iter().filter(|source| self.designs.contains_key(&source.table)) {
            if source.table == plan.table.name {
                require_sound(&plan.table, source.snapshot)?;
            } else {
                require_sound(&self.table(&source.table)?, source.snapshot)?;
            }
        }
        Ok(())
    }

    fn answer_and_protect(
        &self,
        permitted: &Permitted<'_>,
        memory: &[Remembered],
        report: &mut Report,
    ) -> Result<Protected, QueryFailure> {
        let plan = permitted.plan();
        let answer = self.answer(plan, &plan.table.rows(Some(plan.inquiry.snapshot))?)?;
        let mut inquiry = plan.inquiry.after(memory.iter().map(|known| &known.told.inquiry));
        probes::mark_flags(plan, &answer, &mut inquiry);
        let groups = Groups::read(self, &plan.table, &inquiry, memory)?;
        Ok(Protected::of(self, (plan, &inquiry), answer, &groups, memory, report)?)
    }

    /// For a query that failed: the request itself, or the remembered ones that can no longer be computed.
    fn blame(&self, plan: &Plan<'_>, memory: &[Remembered]) -> Finding {
        let fails = |with: &[Remembered]| Groups::read(self, &plan.table, &plan.inquiry, with).is_err();
        let suspects = if fails(&[]) { &[] } else { memory };
        let broken = Vec::from_iter(suspects.chunks(1).filter(|one| fails(one)).map(|one| format!("{:?}", one[0].id)));
        if broken.is_empty() {
            return Finding::error(
                Check::Quality,
                format!("kept the query on {} from giving a result", plan.file.source.name),
            )
            .hint("a reviewer can read the cause: look for a cast, a division or a product that fails for some row");
        }
        Finding::error(Check::Quality, format!("keeps this from being held against {}", text::list(&broken)))
            .hint("restore the column or the table that those read, or accept the risk by listing them in `forget` under [exports]")
    }

    fn answer(&self, plan: &Plan<'_>, rows: &Rows) -> Result<Answer, QueryFailure> {
        let probes = probes::of(plan);
        let query = &probes::query(plan, &probes);
        let mut sql = self.sql()?;
        sql.register_table(&plan.table.name, rows)?;
        for source in &plan.sources[1..] {
            sql.register_table(&source.table, &self.table(&source.table)?.rows(Some(source.snapshot))?)?;
        }
        for lookup in plan.inquiry.lookups() {
            let keys = Vec::from_iter(lookup.on.iter().map(|[_, theirs]| format!("({theirs})")));
            let (table, known) = (&lookup.table, keys.join(" IS NOT NULL AND "));
            let (namespace, name) = (quoted(table.namespace()), quoted(table.name()));
            let repeated = format!(
                "SELECT 1 FROM {namespace}.{name} WHERE {known} IS NOT NULL GROUP BY {} HAVING count(*) > 1 LIMIT 1",
                keys.join(", ")
            );
            sql.run(&repeated, |batch| match batch.num_rows() {
                0 => Ok(()),
                _ => Err(Error::refused(format!(
                    "{table} has several rows for one {}, so the join would count rows twice",
                    keys.join(", ")
                ))
                .hint("have it joined on its key, or its repeated rows removed")
                .into()),
            })?;
        }
        let (dimensions, figures) = (plan.dimensions.len(), plan.metrics.len());
        let kinds = sql
            .describe(query)?
            .fields()
            .iter()
            .take(dimensions + figures)
            .map(|field| field.data_type().clone())
            .collect();
        let mut answer = Answer { kinds, rows: Vec::new(), probed: Vec::new() };
        sql.run(query, |batch| {
            for row in 0..batch.num_rows() {
                let mut values =
                    batch.columns().iter().map(|column| show_cell(column, row)).collect::<Result<Vec<_>>>()?;
                let flags = values.split_off(dimensions + figures + probes.len());
                let probed = values.split_off(dimensions + figures).into_iter();
                answer
                    .probed
                    .push(probed.map(|count| count.and_then(|count| count.parse().ok()).unwrap_or(0)).collect());
                let totalled =
                    flags.iter().zip(0..).map(|(flag, bit)| u32::from(flag.as_deref() == Some("1")) << bit).sum();
                let figures = values.split_off(dimensions);
                answer.rows.push((Key { totalled, values }, figures));
            }
            Ok(())
        })?;
        Ok(answer)
    }
}

impl Computed {
    /// `None` if the query failed.
    pub fn sheet(&self) -> Option<&Sheet> {
        self.protected.as_ref().map(Protected::sheet)
    }

    /// What the memory must keep, if anything leaves.
    pub fn told(&self) -> Option<&impl serde::Serialize> {
        self.protected.as_ref().map(Protected::released_cells).filter(|told: &&ReleasedCells| !told.cells.is_empty())
    }
}
