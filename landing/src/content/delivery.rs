//! Checking the content of a whole delivery: first each table's files, and then all the rows
//! together.

use std::cell::RefCell;

use icelock_base::{Check, Finding, MAX_REJECTED_ROWS, Report, Result, text};
use icelock_contracts::Measure;
use icelock_site::RejectionLimit;
use icelock_validators::{InputFile, Inspection};

use super::assign::assign_files;
use super::read::{Reading, TypedRows};
use super::rejections::Rejected;
use super::{
    ContentChecker, Delivered, Linked, LinkedTables, Observe, Outcome, Passed, TableOutcome,
    add_table_report, require_sound_queries,
};

/// How often rows are set aside for a key or a relationship. Setting one row aside can leave others
/// without the row that they refer to, and each round reads the files again.
const MAX_ROUNDS: usize = 5;

/// Everything that is needed to check the content of one delivery.
pub struct DeliveryChecker<'a> {
    /// There is at least one.
    pub tables: Vec<ContentChecker<'a>>,
    /// The main of each table that the contract refers to. This is `None` on the sender's side.
    pub linked: Option<LinkedTables>,
    pub max_rejected_rows: RejectionLimit,
    /// The number of rows that the manifest states.
    pub stated_rows: Option<u64>,
}

impl DeliveryChecker<'_> {
    /// Scans and reads the files, checks their rows, and writes the rows as data files.
    pub fn check(
        &self,
        files: &[InputFile],
        report: &mut Report,
        observe: Observe<'_>,
    ) -> Result<Outcome> {
        for checker in &self.tables {
            let linked = self.linked.as_ref().map(|tables| Linked {
                links: checker.links,
                tables,
            });
            require_sound_queries(checker.contract, checker.table, linked, checker.sql)?;
        }
        if let [only] = &self.tables[..] {
            let reading = only.read(files.to_vec(), self.sets_rows_aside(), observe)?;
            return self.check_rows(vec![reading], report);
        }

        // The members of an archive can belong to different tables, so archives are opened first.
        let unpacked = self.tables[0].inspector.open_archives(files)?;
        let Inspection {
            report: scanned,
            sandboxed,
            clamav,
            ..
        } = &unpacked.inspection;
        let ended = Outcome {
            tables: Vec::new(),
            sandboxed: *sandboxed,
            clamav: clamav.clone(),
        };
        report.extend(scanned.clone());
        if report.has_errors() {
            return Ok(ended);
        }
        let assigned = assign_files(&unpacked.files, &self.tables, report)?;
        if report.has_errors() {
            return Ok(ended);
        }

        let mut readings = Vec::new();
        for (checker, files) in self.tables.iter().zip(assigned) {
            readings.push(checker.read(files, self.sets_rows_aside(), observe)?);
        }
        self.check_rows(readings, report)
    }

    fn check_rows(&self, mut readings: Vec<Reading>, report: &mut Report) -> Result<Outcome> {
        self.check_stated_rows(&readings, report);
        if self.check_limit(&readings, &[], report) {
            self.check_constraints(&mut readings, report)?;
        }
        let may_go_on = self.is_within_limit(&readings, &[]);
        let linked = self.linked_with(&readings)?;
        for (checker, reading) in self.tables.iter().zip(&mut readings) {
            let mut own = Report::default();
            match &reading.rows {
                _ if reading.files.is_empty() => {}
                Some(rows) if may_go_on => {
                    reading.rejected.report_as_set_aside(
                        rows.written.rows,
                        checker.settings.mode,
                        &mut own,
                    );
                    warn_if_empty(rows, &mut own);
                    checker
                        .delivered(reading, rows, linked.as_ref())?
                        .check_rules(&mut own)?;
                }
                Some(_) | None => {
                    reading.rejected.report_as_errors(&mut own);
                    checker.record_skipped_checks(&mut own);
                }
            }
            reading.report.extend(own);
        }
        Ok(self.finish(readings, report))
    }

    /// Checks the keys and the relationships, and sets aside the rows that break them for as long
    /// as the feed's limit allows that.
    fn check_constraints(&self, readings: &mut [Reading], report: &mut Report) -> Result<()> {
        for round in 0..=MAX_ROUNDS {
            let has_failed =
                report.has_errors() || readings.iter().any(|reading| reading.report.has_errors());
            let may_set_aside = self.sets_rows_aside() && !has_failed && round < MAX_ROUNDS;
            let linked = self.linked_with(readings)?;
            let mut reports = Vec::new();
            let mut breaches = Vec::new();
            for (checker, reading) in self.tables.iter().zip(&*readings) {
                let mut own = Report::default();
                let listed = RefCell::default();
                if let Some(rows) = &reading.rows
                    && !reading.files.is_empty()
                {
                    let mut delivered = checker.delivered(reading, rows, linked.as_ref())?;
                    if may_set_aside {
                        delivered.breaches = Some(&listed);
                    }
                    delivered.check_constraints(checker.order_column(), &mut own)?;
                }
                reports.push(own);
                breaches.push(listed.into_inner());
            }

            if breaches.iter().all(|listed| listed.count() == 0)
                || !self.check_limit(readings, &breaches, report)
            {
                for (reading, own) in readings.iter_mut().zip(reports) {
                    reading.report.extend(own);
                }
                break;
            }
            for ((checker, reading), listed) in self.tables.iter().zip(&mut *readings).zip(breaches)
            {
                if listed.count() > 0 {
                    checker.set_aside(reading, listed)?;
                }
            }
        }
        Ok(())
    }

    fn sets_rows_aside(&self) -> bool {
        self.max_rejected_rows != RejectionLimit::NONE
    }

    /// Returns whether every row was read, and the limit allows the rows that were set aside
    /// together with `more`, which is empty or has an entry for each table.
    fn is_within_limit(&self, readings: &[Reading], more: &[Rejected]) -> bool {
        let mut counts = Vec::new();
        for (position, reading) in readings.iter().enumerate() {
            let Some(delivered) = reading.delivered_rows() else {
                return false;
            };
            counts.push((
                reading.rejected.count() + more.get(position).map_or(0, Rejected::count),
                delivered,
            ));
        }
        self.max_rejected_rows.allows(&counts)
    }

    /// Does the same as [`Self::is_within_limit`], and says so in `report` if the limit is the
    /// cause.
    fn check_limit(&self, readings: &[Reading], more: &[Rejected], report: &mut Report) -> bool {
        if self.is_within_limit(readings, more) {
            return true;
        }
        let rejected: u64 = readings
            .iter()
            .map(|reading| &reading.rejected)
            .chain(more)
            .map(Rejected::count)
            .sum();
        let is_all_read = readings.iter().all(|reading| reading.rows.is_some());
        if self.sets_rows_aside() && (is_all_read || rejected > MAX_REJECTED_ROWS) {
            let count = match rejected {
                ..=MAX_REJECTED_ROWS => text::counted(rejected, "row"),
                _ => format!("more than {}", text::counted(MAX_REJECTED_ROWS, "row")),
            };
            let problem = format!(
                "{count} would be set aside, and the feed allows {}",
                self.max_rejected_rows
            );
            let hint = "have the rows corrected, or have `max_rejected_rows` raised and run `icelock \
                 recheck`";
            report.fail(
                "max_rejected_rows",
                Finding::error(Check::Contract, problem).hint(hint),
            );
        }
        false
    }

    /// Returns the linked tables as they would be with this delivery.
    fn linked_with(&self, readings: &[Reading]) -> Result<Option<LinkedTables>> {
        let Some(mut linked) = self.linked.clone() else {
            return Ok(None);
        };
        for (checker, reading) in self.tables.iter().zip(readings) {
            if let Some(rows) = &reading.rows {
                linked.apply(checker.table, &rows.written, rows.correction.as_ref())?;
            }
        }
        Ok(Some(linked))
    }

    /// Compares the number of rows with the one that the manifest states.
    fn check_stated_rows(&self, readings: &[Reading], report: &mut Report) {
        let delivered: Option<u64> = readings.iter().map(Reading::delivered_rows).sum();
        let (Some(stated), Some(rows)) = (self.stated_rows, delivered) else {
            return;
        };
        let stated_text = text::counted(stated, "row");
        let mut findings = Vec::new();
        if stated != rows {
            let problem = format!(
                "the manifest states {stated_text}, and the files hold {}",
                text::thousands(rows)
            );
            let hint =
                "correct `# Rows:`, which does not count header lines, or send the missing rows";
            findings.push(Finding::error(Check::Checksum, problem).hint(hint));
        }
        report.record_check(
            Check::Checksum,
            format!("the manifest's count of {stated_text}"),
            findings,
        );
    }

    /// Adds each table's report to the delivery's, and sums up.
    fn finish(&self, mut readings: Vec<Reading>, report: &mut Report) -> Outcome {
        let has_several = self.tables.len() > 1;
        for (checker, reading) in self.tables.iter().zip(&mut readings) {
            let own = std::mem::take(&mut reading.report);
            if has_several {
                add_table_report(report, &checker.table.name, own);
            } else {
                report.extend(own);
            }
        }

        let mut outcome = Outcome {
            tables: Vec::new(),
            sandboxed: readings
                .iter()
                .all(|reading| reading.sandboxed || reading.files.is_empty()),
            clamav: readings.iter().find_map(|reading| reading.clamav.clone()),
        };
        for reading in readings {
            let mut table = TableOutcome {
                rows: reading.delivered_rows(),
                ..TableOutcome::default()
            };
            if has_several {
                table.members = Some(reading.files);
            }
            if let Some(rows) = reading.rows
                && !report.has_errors()
            {
                table.rows = Some(rows.written.rows);
                table.passed = Some(Passed::Rows(rows.written, rows.correction.map(Box::new)));
                table.profile = rows.profile;
                table.rejected = reading.rejected.into_list(&reading.landmarks);
                table.landmarks = reading.landmarks.abridged();
                table.earlier_shapes = reading.earlier_shapes;
                table.upsert = reading.upsert;
            }
            outcome.tables.push(table);
        }
        outcome
    }
}

impl Reading {
    /// Returns the number of rows in the files, if all of them could be read.
    fn delivered_rows(&self) -> Option<u64> {
        Some(self.rows.as_ref()?.written.rows + self.rejected.count())
    }
}

impl ContentChecker<'_> {
    fn delivered<'d>(
        &'d self,
        reading: &'d Reading,
        rows: &'d TypedRows,
        linked: Option<&'d LinkedTables>,
    ) -> Result<Delivered<'d>> {
        let written = self.table.written_rows(&rows.written)?;
        let mut delivered = Delivered::new(
            self.contract,
            written,
            rows.written.rows,
            &reading.landmarks,
            self.sql,
        );
        delivered.distinct_keys = &rows.distinct_keys;
        if let Some(tables) = linked {
            delivered.linked = Some(Linked {
                links: self.links,
                tables,
            });
            delivered.attach_main(
                self.table,
                rows.correction.as_ref(),
                reading.upsert.as_ref(),
            )?;
        }
        Ok(delivered)
    }

    fn order_column(&self) -> Option<usize> {
        self.contract.position_of(self.settings.order_by.as_ref()?)
    }

    /// Lists as not run the checks that need all the rows.
    fn record_skipped_checks(&self, report: &mut Report) {
        let reason = "not every row could be read";
        if !self.contract.primary_key.is_empty() {
            report.not_run(Check::Contract, format!("primary key: {reason}"));
        }
        for rule in &self.contract.quality {
            if matches!(
                rule.measure,
                Measure::Duplicates { .. } | Measure::Sql { .. }
            ) {
                report.not_run(Check::Quality, format!("{}: {reason}", rule.name));
            }
        }
    }
}

fn warn_if_empty(rows: &TypedRows, report: &mut Report) {
    if rows.written.rows == 0 {
        report.record_check(
            Check::Contract,
            "rows",
            [Finding::warning(
                Check::Contract,
                "the delivery has no rows",
            )],
        );
    }
}
