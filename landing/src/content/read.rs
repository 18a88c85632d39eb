//! Reading one table's files. The inspector checks each row by itself. Meanwhile, the rows are
//! written and profiled, and their keys are hashed.

use icelock_base::{Check, Digest, Finding, Report, Result, text};
use icelock_columns::Profiler;
use icelock_contracts::Leniency;
use icelock_lakehouse::{Correction, DataWriter, Merge, Written};
use icelock_ledger::Upsert;
use icelock_site::{FeedTable, Mode};
use icelock_validators::{InputFile, Inspector, Landmarks, limit};

use super::fingerprints::Fingerprints;
use super::rejections::Rejected;
use super::{ContentChecker, Observe, RowFilter, RowWriter};
use crate::Profile;

/// What is known about one table's files, once they have been read.
#[derive(Default)]
pub(super) struct Reading {
    pub files: Vec<InputFile>,
    pub report: Report,
    /// This is `None` unless every row could be read.
    pub rows: Option<TypedRows>,
    pub rejected: Rejected,
    pub landmarks: Landmarks,
    pub earlier_shapes: Vec<Vec<String>>,
    pub upsert: Option<Upsert>,
    pub sandboxed: bool,
    pub clamav: Option<(String, Digest)>,
}

/// The rows that were not set aside.
pub(super) struct TypedRows {
    pub written: Written,
    /// What the rows would do to main, unless they are appended.
    pub correction: Option<Correction>,
    pub distinct_keys: Vec<Vec<usize>>,
    pub profile: Profile,
}

impl ContentChecker<'_> {
    /// Scans and reads the files, and writes their rows as data files.
    pub(super) fn read(
        &self,
        files: Vec<InputFile>,
        sets_rows_aside: bool,
        observe: Observe<'_>,
    ) -> Result<Reading> {
        let max_partitions = self.inspector.settings.limits.partitions;
        let writer = DataWriter::new(
            self.table,
            self.folder,
            self.inspector.scratch,
            max_partitions,
        )?;
        let mut reading = Reading {
            files,
            ..Reading::default()
        };
        if reading.files.is_empty() {
            let profile = Profiler::new(self.contract).finish();
            reading.rows = Some(TypedRows {
                written: writer.finish_rewrite()?,
                correction: None,
                distinct_keys: Vec::new(),
                profile,
            });
            reading
                .report
                .record_check(Check::Contract, "optional, and not in this delivery", []);
            return Ok(reading);
        }
        self.read_into(
            &mut reading,
            self.inspector,
            writer,
            sets_rows_aside,
            observe,
        )?;
        Ok(reading)
    }

    /// Writes the rows anew, without those in `breaches`. The files are not scanned again.
    pub(super) fn set_aside(&self, reading: &mut Reading, breaches: Rejected) -> Result<()> {
        if let Some(TypedRows {
            written,
            correction,
            ..
        }) = reading.rows.take()
        {
            let for_main = correction
                .iter()
                .flat_map(|correction| &correction.edit.written);
            self.table
                .delete_unlisted(written.digests.iter().chain(for_main))?;
        }
        reading.rejected.extend(breaches);

        let mut again = Reading {
            files: reading.files.clone(),
            rejected: reading.rejected.clone(),
            ..Reading::default()
        };
        let inspector = Inspector {
            rules: None,
            labelling: None,
            ..self.inspector
        };
        let writer = DataWriter::rewriting(self.table, self.folder, self.inspector.scratch)?;
        self.read_into(&mut again, inspector, writer, true, &mut |_, _| Ok(()))?;
        if again.rows.is_none() {
            reading.report.extend(again.report);
        }
        reading.rows = again.rows;
        Ok(())
    }

    fn read_into(
        &self,
        reading: &mut Reading,
        inspector: Inspector<'_>,
        writer: DataWriter<'_>,
        sets_rows_aside: bool,
        observe: Observe<'_>,
    ) -> Result<()> {
        let FeedTable {
            delete_when,
            order_by,
            ..
        } = self.settings;
        let set_aside = reading.rejected.records();
        let mut filter = RowFilter::new(
            self.contract,
            delete_when.as_deref(),
            order_by.as_deref(),
            &set_aside,
        )?;
        filter.blocklist = Some(self.blocklist);
        let mut writer = RowWriter::new(
            writer,
            self.table,
            self.folder,
            inspector.scratch,
            self.delivery,
        )?;
        let mut fingerprints = Fingerprints::new(self.contract, inspector.scratch);
        let mut profiler = Profiler::new(self.contract);
        let lenient = self.contract.clone().with_leniency(Leniency {
            sets_rows_aside,
            has_deletions: delete_when.is_some(),
            earlier_shapes: self.earlier_shapes(),
        });
        let inspection = inspector.inspect(&reading.files, Some(&lenient), |batch| {
            let kept = filter.apply(batch)?;
            observe(self.contract, &kept.batch)?;
            profiler.add(&kept.batch)?;
            fingerprints.add(&kept.batch)?;
            writer.write(kept)
        })?;

        reading.report.extend(inspection.report);
        reading.sandboxed = inspection.sandboxed;
        reading.clamav = inspection.clamav;
        reading.landmarks = inspection.landmarks;
        reading
            .rejected
            .extend(Rejected::by_inspector(inspection.rejections));
        reading
            .rejected
            .add_incomplete(filter.incomplete, self.contract, &reading.landmarks);
        reading
            .rejected
            .add_blocked(filter.blocked, &reading.landmarks);
        reading.earlier_shapes = inspection
            .shapes
            .iter()
            .filter(|shape| !shape.is_empty())
            .cloned()
            .collect();
        if filter.has_failed {
            let finding = Finding::error(
                Check::Contract,
                "the feed's `delete_when` cannot be computed for some row",
            )
            .hint(
                "make the condition work for any value, for example with TRY_CAST, and \
                     run `icelock recheck`",
            );
            reading.report.fail("delete_when", finding);
            return Ok(());
        }
        if inspection.rows.is_none() {
            return Ok(());
        }
        if self.settings.mode == Mode::Upsert && inspection.shapes.len() > 1 {
            let finding = Finding::error(
                Check::Contract,
                "the files of this upsert do not all have the same columns",
            )
            .hint("send the files of each shape as a delivery of their own");
            reading.report.fail("the files' columns", finding);
            return Ok(());
        }
        let Some(written) = writer.finish()? else {
            let most = text::counted(inspector.settings.limits.partitions, "partition");
            reading.report.fail(
                "partitions",
                limit("partitions", format!("the rows fall into more than {most}")),
            );
            return Ok(());
        };

        reading.upsert = self.upsert(&reading.earlier_shapes);
        let correction = self.plan_correction(&written, reading.upsert.as_ref())?;
        reading.rows = Some(TypedRows {
            written,
            correction,
            distinct_keys: fingerprints.into_distinct_keys()?,
            profile: profiler.finish(),
        });
        Ok(())
    }

    /// Returns, for each shape that the table has had, the columns that were added since. A shape
    /// counts only if a row can do without those.
    fn earlier_shapes(&self) -> Vec<Vec<String>> {
        let is_optional = |name: &String| {
            self.contract
                .column(name)
                .is_some_and(|column| !column.required)
        };
        let shapes = self.table.columns_added_since_each_schema().into_iter();
        shapes
            .filter(|added| added.iter().all(is_optional))
            .collect()
    }

    /// Returns how the rows are merged, unless that needs nothing beyond their keys.
    fn upsert(&self, earlier_shapes: &[Vec<String>]) -> Option<Upsert> {
        let upsert = Upsert {
            delete_when: self.settings.delete_when.clone(),
            order_by: self
                .settings
                .order_by
                .as_ref()
                .and_then(|column| self.table.field_id(column)),
            kept_columns: earlier_shapes
                .iter()
                .flatten()
                .filter_map(|column| self.table.field_id(column))
                .collect(),
        };
        if self.settings.mode != Mode::Upsert || upsert == Upsert::default() {
            return None;
        }
        Some(upsert)
    }

    /// Works out what the written rows would do to main. Returns `None` if the feed only appends.
    fn plan_correction(
        &self,
        written: &Written,
        upsert: Option<&Upsert>,
    ) -> Result<Option<Correction>> {
        let mode = self.settings.mode;
        if mode == Mode::Append {
            return Ok(None);
        }
        let key = self.contract.names(&self.contract.primary_key);
        let merge = Merge {
            mode,
            key: &key,
            upsert,
            sender_rows: None,
            uses_delete_files: self.settings.uses_delete_files,
        };
        Ok(Some(self.table.correct(
            written,
            merge,
            self.inspector.scratch,
            self.inspector.monitor,
        )?))
    }
}
