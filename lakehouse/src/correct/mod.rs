//! Works out what a correction, which is a delivery that replaces rows, does to main. A row that is
//! delivered again unchanged stays as it is, and keeps its origin.

mod comparison;
mod upsert;

use std::collections::HashSet;
use std::path::Path;

use icelock_base::{Monitor, Result};
use icelock_ledger::{Effect, Upsert};
use icelock_site::Mode;
use roaring::RoaringBitmap;
use serde::{Deserialize, Serialize};

use self::comparison::Comparison;
use crate::{DataWriter, Edit, Rows, SenderRows, StoredFile, Table, Written};

/// The number of delivered rows that are compared with main at a time. Each takes 64 bytes of
/// memory.
const ROWS_PER_ROUND: u64 = 4 << 20;
/// A file is written again once more than this percentage of its rows is deleted, because every
/// reader pays for those rows.
const MAX_DELETED_PERCENT: u64 = 20;

/// How a correction's rows take the place of those of main.
#[derive(Clone, Copy)]
pub struct Merge<'a> {
    pub mode: Mode,
    /// The primary key. Without one, a row is identified by all its values.
    pub key: &'a [String],
    pub upsert: Option<&'a Upsert>,
    /// This is set for an update from another site. Rows are then matched by their identity, and
    /// those that the sender no longer has are removed.
    pub sender_rows: Option<&'a SenderRows>,
    /// Whether a file that loses few of its rows gets a delete file, and is not written again.
    pub uses_delete_files: bool,
}

impl<'a> Merge<'a> {
    pub fn following(sender_rows: &'a SenderRows, uses_delete_files: bool) -> Self {
        Self {
            mode: Mode::Upsert,
            key: &[],
            upsert: None,
            sender_rows: Some(sender_rows),
            uses_delete_files,
        }
    }
}

/// The result of comparing a correction with main.
pub struct Correction {
    pub edit: Edit,
    pub effect: Effect,
    pub difference: Difference,
    /// The rows of main that stay.
    pub kept: Rows,
    /// The delivered rows that are new or changed.
    pub fresh: Rows,
}

/// What a correction changes, for its reviewers.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct Difference {
    /// A fingerprint of the values of all the rows that leave main, and of all that enter it.
    pub fingerprint: String,
    pub columns: Vec<String>,
    /// Sample rows. Each is marked `added` or `removed`, or is one of a pair that is marked `was`
    /// and `now`.
    pub samples: Vec<(String, SampleRow)>,
}

/// A row's values as text, with `None` for a null.
type SampleRow = Vec<Option<String>>;

impl Table {
    /// Compares a delivery's rows with main, and writes the files that main needs in order to take
    /// them in.
    pub fn correct(
        &self,
        written: &Written,
        merge: Merge<'_>,
        scratch: &Path,
        monitor: &Monitor,
    ) -> Result<Correction> {
        let rounds = written.rows.div_ceil(ROWS_PER_ROUND).max(1);
        self.correct_in_rounds(written, merge, rounds, scratch, monitor)
    }

    fn correct_in_rounds(
        &self,
        written: &Written,
        merge: Merge<'_>,
        rounds: u64,
        scratch: &Path,
        monitor: &Monitor,
    ) -> Result<Correction> {
        let mut comparison = Comparison::new(self, merge, written)?;
        let main_files = self.live_files(self.main())?;
        let losses =
            comparison.compare_with_main(&main_files, written, rounds, scratch, monitor)?;

        let mut edit = self.remove_rows(
            main_files.iter().zip(losses),
            merge,
            &written.folder,
            scratch,
        )?;
        if comparison.keeps_values() {
            let sources = edit.removed.iter().flat_map(|file| self.file_names(file));
            edit.copied.extend(sources);
        }
        let removed: HashSet<&str> = edit.removed.iter().map(StoredFile::uri).collect();
        let untouched = main_files
            .iter()
            .filter(|file| !removed.contains(file.uri()));
        let kept = self.rows_of(untouched.chain(&edit.added).cloned().collect())?;

        let (fresh_files, incoming) = comparison.write_fresh_rows(written, scratch)?;
        let fresh = self.rows_of(fresh_files.files.clone())?;
        edit.add_rewritten(fresh_files);

        let (effect, difference) = comparison.finish(incoming);
        Ok(Correction {
            edit,
            effect,
            difference,
            kept,
            fresh,
        })
    }

    /// Returns the edit that takes the rows at some positions out of each file. The delete files,
    /// and the copies of the rows that stay, are written into `folder`.
    fn remove_rows<'f>(
        &self,
        losses: impl Iterator<Item = (&'f StoredFile, RoaringBitmap)>,
        merge: Merge<'_>,
        folder: &str,
        scratch: &Path,
    ) -> Result<Edit> {
        let mut edit = Edit::default();
        let mut writer = DataWriter::rewriting(self, folder, scratch)?;

        for (file, lost) in losses.filter(|(_, lost)| !lost.is_empty()) {
            edit.removed.push(file.clone());
            if lost.len() == file.rows() {
                continue;
            }

            let deleted = lost | self.deleted_positions(file)?;
            let are_few = deleted.len() * 100 <= file.stored_rows() * MAX_DELETED_PERCENT;
            if merge.uses_delete_files && are_few {
                let (remainder, digest) = self.write_delete_file(file, &deleted, folder)?;
                let earlier = file.delete_file.as_deref();
                edit.copied
                    .extend(earlier.map(|entry| self.file_name(entry)));
                edit.added.push(remainder);
                edit.written.push(digest);
            } else {
                edit.copied.extend(self.file_names(file));
                let mut positions = 0_u32..;
                writer.copy(&file.whole(), |batch| {
                    let of_batch = positions.by_ref().take(batch.num_rows());
                    Ok(of_batch
                        .map(|position| !deleted.contains(position))
                        .collect())
                })?;
            }
        }

        edit.add_rewritten(writer.finish_rewrite()?);
        Ok(edit)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{ArrayRef, Int64Array, RecordBatch};
    use icelock_contracts::Contract;
    use icelock_site::Source;

    use super::*;
    use crate::Design;

    #[test]
    fn a_delivery_too_large_for_one_round_has_the_same_effect_in_several() {
        let contract = "{apiVersion: v3.1.0, schema: [{name: t, properties: [{name: id, logicalType: integer}, {name: n, logicalType: integer}]}]}";
        let design = Design::unpartitioned(
            &Contract::parse(&Source::new("c", contract.as_bytes()), None).unwrap(),
        )
        .unwrap();
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let folder = tempfile::tempdir().unwrap();
        let empty = design
            .scratch_table(folder.path(), runtime.handle())
            .unwrap();
        let write = |delivery: &str, ids: std::ops::Range<i64>, modulus: i64| {
            let columns: [(_, ArrayRef); 2] = [
                ("id", Arc::new(Int64Array::from_iter_values(ids.clone()))),
                (
                    "n",
                    Arc::new(Int64Array::from_iter_values(ids.map(|id| id % modulus))),
                ),
            ];
            let mut writer = DataWriter::new(&empty, delivery, folder.path(), 1).unwrap();
            writer
                .write(&RecordBatch::try_from_iter(columns).unwrap(), delivery)
                .unwrap();
            writer.finish_rewrite().unwrap()
        };

        let first_edit = Edit::append(&write("old", 0..20_000, 2));
        let first_snapshot = empty.prepare(None, "old", &first_edit, &[]).unwrap();
        let table = empty.apply(first_snapshot.updates("main")).unwrap();

        let delivered = write("new", 8000..21_000, 4);
        let key = ["id".to_owned()];
        let correct = |rounds: u64| {
            table
                .correct_in_rounds(
                    &delivered,
                    Merge {
                        mode: Mode::Replace,
                        key: &key,
                        upsert: None,
                        sender_rows: None,
                        uses_delete_files: true,
                    },
                    rounds,
                    folder.path(),
                    &Monitor::default(),
                )
                .unwrap()
        };
        let one = correct(1);
        let several = correct(5);

        assert_eq!(
            one.effect.to_string(),
            "1,000 rows added, 6,000 changed, 8,000 removed, 6,000 unchanged"
        );
        assert_eq!(
            (&one.effect, &one.difference.fingerprint),
            (&several.effect, &several.difference.fingerprint)
        );
        for correction in [&one, &several] {
            let samples = &correction.difference.samples;
            let ids = |mark: &str| {
                let marked = samples.iter().filter(|(kind, _)| kind == mark);
                Vec::from_iter(
                    marked.map(|(_, row)| row[0].as_ref().unwrap().parse::<i64>().unwrap()),
                )
            };
            assert_eq!((ids("was").len(), ids("removed").len()), (5, 5));
            assert_eq!(ids("was"), ids("now"));
            assert!(ids("removed").iter().all(|id| *id < 8000));
        }
        assert_eq!(
            several.edit.added.iter().map(StoredFile::rows).sum::<u64>(),
            13_000
        );
    }
}
