//! Writes the rows that a comparison found to be new or changed, and sums the comparison up.

use std::path::Path;

use arrow::array::RecordBatch;
use icelock_base::Result;
use icelock_columns::Tally;
use icelock_ledger::Effect;

use super::{Comparison, MAX_SAMPLES, Origin, RowStatus, hash_columns};
use crate::correct::{Difference, SampleRow};
use crate::{DataWriter, Written};

/// What is collected from the delivered rows that are new or changed.
#[derive(Default)]
pub struct IncomingRows {
    tally: Tally,
    added_samples: Vec<(String, SampleRow)>,
    changed_samples: Vec<(String, SampleRow)>,
}

impl Comparison<'_> {
    /// Returns files with the delivered rows that main does not have already. A delivered file that
    /// has only such rows is used as it is, and the others are written again.
    pub fn write_fresh_rows(
        &self,
        written: &Written,
        scratch: &Path,
    ) -> Result<(Written, IncomingRows)> {
        let mut writer = DataWriter::rewriting(self.table, &written.folder, scratch)?;
        let mut reused_files = Vec::new();
        let mut incoming = IncomingRows::default();
        let mut file_start = 0;
        for file in &written.files {
            let file_statuses = &self.statuses[file_start..file_start + file.rows() as usize];
            let mut batch_start = file_start;
            file_start += file_statuses.len();

            let is_reused =
                self.kept_values.is_empty() && file_statuses.iter().all(|status| status.is_fresh());
            if is_reused {
                reused_files.push(file.clone());
            }
            if !file_statuses.iter().any(|status| status.is_fresh()) {
                continue;
            }

            self.table.read(file, |batch| {
                let batch = &self.kept_values.fill(batch, batch_start)?;
                let statuses = &self.statuses[batch_start..batch_start + batch.num_rows()];
                self.collect_incoming(batch, batch_start, statuses, &mut incoming)?;
                batch_start += batch.num_rows();
                if is_reused {
                    return Ok(());
                }
                writer.write_selected(
                    batch,
                    statuses.iter().map(|status| status.is_fresh()).collect(),
                )
            })?;
        }

        let mut fresh = writer.finish_rewrite()?;
        fresh.files.extend(reused_files);
        Ok((fresh, incoming))
    }

    /// Adds the new and changed rows of a delivered batch to `incoming`. `batch_start` is the
    /// position of its first row in the delivery, and `statuses` are those of its rows.
    fn collect_incoming(
        &self,
        batch: &RecordBatch,
        batch_start: usize,
        statuses: &[RowStatus],
        incoming: &mut IncomingRows,
    ) -> Result<()> {
        let hashes = hash_columns(batch, &self.value_columns)?;
        for (row, status) in statuses.iter().enumerate() {
            if !status.is_fresh() {
                continue;
            }
            incoming.tally.add(hashes[row]);

            if *status == RowStatus::Added && incoming.added_samples.len() < MAX_SAMPLES {
                incoming
                    .added_samples
                    .push(("added".to_owned(), self.sample_row(batch, row)?));
            } else if let Some(replaced) = self.sample_replaced_by(batch_start + row) {
                incoming
                    .changed_samples
                    .push(("was".to_owned(), replaced.clone()));
                incoming
                    .changed_samples
                    .push(("now".to_owned(), self.sample_row(batch, row)?));
            }
        }
        Ok(())
    }

    /// Returns the row of main that the delivered row at this position replaces, if it was kept as
    /// a sample.
    fn sample_replaced_by(&self, position: usize) -> Option<&SampleRow> {
        let (_, sample) = self
            .changed_samples
            .iter()
            .find(|(replaced_by, _)| *replaced_by == position)?;
        Some(sample)
    }

    /// Sums up the comparison.
    pub fn finish(self, incoming: IncomingRows) -> (Effect, Difference) {
        let count = |wanted: RowStatus| {
            self.statuses
                .iter()
                .filter(|status| **status == wanted)
                .count() as u64
        };
        let added = count(RowStatus::Added);
        let changed = count(RowStatus::Changed);
        let unchanged = count(RowStatus::Unchanged);
        let removed = self.overwritten.rows - changed;
        let by_delivery = |rows_of: fn(&Origin) -> u64| {
            let affected = self.origins.iter().filter(|origin| rows_of(origin) > 0);
            affected
                .map(|origin| (origin.delivery.clone(), rows_of(origin)))
                .collect()
        };
        let effect = Effect {
            mode: self.mode,
            added,
            changed,
            removed,
            unchanged,
            deletions: count(RowStatus::Deletion),
            superseded: count(RowStatus::Superseded),
            overwrites: by_delivery(|origin| origin.overwrites),
            repeats: by_delivery(|origin| origin.repeats),
        };

        let mut samples = incoming.added_samples;
        samples.extend(incoming.changed_samples);
        samples.extend(
            self.removed_samples
                .into_iter()
                .map(|row| ("removed".to_owned(), row)),
        );

        let names = self.table.columns();
        let columns = self
            .value_columns
            .iter()
            .map(|position| names[*position].clone())
            .collect();
        let fingerprint = format!("-{} +{}", self.overwritten, incoming.tally);
        (
            effect,
            Difference {
                fingerprint,
                columns,
                samples,
            },
        )
    }
}
