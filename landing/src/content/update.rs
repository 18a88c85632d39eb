//! Checking an update to a table that another site has transferred here. It is staged as a
//! correction, whose rows are matched with main's by their identity.

use arrow::array::{BooleanArray, RecordBatch};
use arrow::compute::filter_record_batch;
use icelock_base::{Check, Context, Finding, Report, Result, text};
use icelock_columns::Profiler;
use icelock_lakehouse::{DataWriter, Merge, Update, Written};
use icelock_ledger::Transferred;
use icelock_validators::{InputFile, Landmarks};

use super::whole_table::Origins;
use super::{ContentChecker, Delivered, Linked, LinkedTables, Passed, TableOutcome};
use crate::follow::Succession;

/// A function that tells how an update with these rows fits onto main. It is also given the
/// number of rows that were left out.
pub type CheckSuccession<'a> = &'a dyn Fn(&Update, &Written, u64) -> Result<Succession>;

impl ContentChecker<'_> {
    pub(super) fn check_update(
        &self,
        update: &Update,
        data: &[InputFile],
        mut linked: LinkedTables,
        check_succession: CheckSuccession<'_>,
        report: &mut Report,
    ) -> Result<TableOutcome> {
        let mut profiler = Profiler::new(self.contract);
        let mut origins = Origins::of(&update.site);
        let Some((written, blocked_rows)) =
            self.write_new_rows(data, &mut profiler, &mut origins, report)?
        else {
            return Ok(TableOutcome::default());
        };
        let mut outcome = TableOutcome {
            rows: Some(written.rows),
            profile: profiler.finish(),
            ..TableOutcome::default()
        };

        let of_table = format!("an update of {} from {}", update.table, update.site);
        let has_passed = match check_succession(update, &written, blocked_rows)? {
            Succession::Checked(findings) => {
                report.record_check(Check::Sequence, of_table, findings)
            }
            Succession::Follows(earlier) => report.record_check(
                Check::Sequence,
                format!("{of_table}, to be published after {earlier}"),
                [],
            ),
        };
        if !has_passed {
            return Ok(outcome);
        }

        let sender_rows = update.sender_rows();
        let correction = self.table.correct(
            &written,
            Merge::following(&sender_rows, self.settings.uses_delete_files),
            self.inspector.scratch,
            self.inspector.monitor,
        )?;
        linked.apply(self.table, &written, Some(&correction))?;
        let landmarks = Landmarks::default();
        let mut delivered = Delivered::new(
            self.contract,
            self.table.written_rows(&written)?,
            written.rows,
            &landmarks,
            self.sql,
        );
        delivered.linked = Some(Linked {
            links: self.links,
            tables: &linked,
        });
        delivered.attach_main(self.table, Some(&correction), None)?;
        delivered.check_constraints(None, report)?;
        delivered.check_rules(report)?;

        // A row that comes again unchanged stays with the transfer that first brought it.
        let mut origins = origins.into_set();
        origins.retain(|origin| !correction.effect.repeats.contains_key(origin));
        let transfer = Transferred {
            table: update.table.clone(),
            is_update: true,
            blocked_rows,
            origins,
        };
        if !report.has_errors() {
            outcome.transfer = Some((update.site.clone(), transfer));
            outcome.passed = Some(Passed::Rows(written, Some(Box::new(correction))));
        }
        Ok(outcome)
    }

    /// Checks the delivered files, and writes their rows anew, apart from those with a blocked key.
    /// Returns them with the number of those, or `None` if a check fails.
    fn write_new_rows(
        &self,
        data: &[InputFile],
        profiler: &mut Profiler<'_>,
        origins: &mut Origins<'_>,
        report: &mut Report,
    ) -> Result<Option<(Written, u64)>> {
        let mut writer = DataWriter::rewriting(self.table, self.folder, self.inspector.scratch)?;
        if data.is_empty() {
            for check in [Check::Format, Check::Contract] {
                report.record_check(check, "no new rows", []);
            }
            return Ok(Some((writer.finish_rewrite()?, 0)));
        }

        let mut blocked = 0;
        let contract = self.contract.clone().for_stored_rows();
        let inspection = self.inspector.inspect(data, Some(&contract), |batch| {
            let allowed = self.without_blocked_keys(&batch)?;
            blocked += batch.num_rows() - allowed.num_rows();
            profiler.add(&allowed)?;
            origins.write(&allowed, &mut writer)
        })?;
        report.extend(inspection.report);
        if blocked > 0 {
            let problem = format!(
                "{} left out, for keys that were erased and blocked here",
                text::counted(blocked, "row")
            );
            report.record_check(
                Check::Contract,
                "blocked keys",
                [Finding::warning(Check::Contract, problem)],
            );
        }
        if inspection.rows.is_none() || report.has_errors() {
            return Ok(None);
        }
        Ok(Some((writer.finish_rewrite()?, blocked as u64)))
    }

    fn without_blocked_keys(&self, batch: &RecordBatch) -> Result<RecordBatch> {
        let mut is_allowed = vec![true; batch.num_rows()];
        for (row, _) in self.blocklist.find_in(batch)? {
            is_allowed[row] = false;
        }
        filter_record_batch(batch, &BooleanArray::from(is_allowed)).or_fault("cannot choose rows")
    }
}
