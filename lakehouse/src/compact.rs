//! Compaction, which rewrites many small files as few, folds delete files into their data files, and
//! rewrites outdated files as ones that every engine can read. It proves that no row changed.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use arrow::array::RecordBatch;
use icelock_base::{Error, Monitor, Result};
use icelock_columns::is_misstated_by_crate;
use icelock_columns::{Tally, row_hashes};

use crate::manifests::MAX_MANIFEST_ENTRIES;
use crate::{DataWriter, Edit, Maintenance, StoredFile, Table};

/// A file above this size is written again only if the other files add a good part to it.
const CHEAP_TO_COPY_BYTES: u64 = 1 << 20;
/// No version of icelock has written a delta encoding into a file with fewer rows than this.
const MIN_ROWS_FOR_DELTA_ENCODING: u64 = 1024;

/// A plan of the compaction that is worth doing on main.
pub struct Compaction {
    /// The data files to write again.
    files: Vec<StoredFile>,
    /// The number of partitions that those files are in.
    pub groups: usize,
    /// The number of small manifests that would be merged.
    pub manifests: usize,
    /// The number of small files that share their partition with another small file.
    pub small_files: usize,
}

impl Table {
    /// Plans a compaction of main. A data file is small if it has fewer than `small_file_bytes`
    /// bytes.
    pub fn plan_compaction(&self, small_file_bytes: u64) -> Result<Compaction> {
        let mut small_files_by_partition = HashMap::<_, Vec<StoredFile>>::new();
        let mut small_manifests_by_layout = HashMap::<_, usize>::new();
        let mut entries = Vec::new();
        for manifest in self.manifests(self.main())? {
            let files = self.entries(&manifest)?;
            if let Some(first) = files.first()
                && files.len() < MAX_MANIFEST_ENTRIES
            {
                *small_manifests_by_layout
                    .entry((first.is_data(), first.layout.key()))
                    .or_default() += 1;
            }
            entries.extend(files);
        }

        let mut to_rewrite = Vec::new();
        for stored in self.attach_delete_files(entries) {
            if needs_rewrite(&stored) {
                to_rewrite.push(stored.clone());
            }
            if stored.size_in_bytes() < small_file_bytes {
                let partition = (
                    stored.layout.spec.spec_id(),
                    stored.file.partition().clone(),
                );
                small_files_by_partition
                    .entry(partition)
                    .or_default()
                    .push(stored);
            }
        }

        let mut files: Vec<StoredFile> = Vec::new();
        let mut small_files = 0;
        for mut candidates in small_files_by_partition
            .into_values()
            .filter(|candidates| candidates.len() > 1)
        {
            small_files += candidates.len();
            leave_out_dominant_files(&mut candidates);
            if candidates.len() > 1 {
                files.extend(
                    candidates
                        .into_iter()
                        .filter(|stored| !needs_rewrite(stored)),
                );
            }
        }
        files.extend(to_rewrite);

        // In this order each delivery's rows stay together, and rising keys keep rising.
        files.sort_by_key(StoredFile::sequence_number);

        let partitions = files
            .iter()
            .map(|stored| (stored.layout.spec.spec_id(), stored.file.partition()));
        let groups = partitions.collect::<HashSet<_>>().len();
        let manifests = small_manifests_by_layout
            .values()
            .filter(|count| **count > 1)
            .sum();
        Ok(Compaction {
            files,
            groups,
            manifests,
            small_files,
        })
    }
}

impl Compaction {
    /// Returns whether there is nothing to do.
    pub fn is_empty(&self) -> bool {
        self.files.is_empty() && self.manifests == 0
    }

    /// Returns how many data files would be written again.
    pub fn files(&self) -> usize {
        self.files.len()
    }

    /// Returns how many rows those files hold.
    pub fn rows(&self) -> u64 {
        self.files.iter().map(StoredFile::rows).sum()
    }

    /// Writes the new files into `folder`, and reads them back. Fails unless they hold the very
    /// same rows, with the same origins.
    pub fn run(
        &self,
        table: &Table,
        folder: &str,
        scratch: &Path,
        monitor: &Monitor,
    ) -> Result<Maintenance> {
        let task = monitor.task(
            "compacting",
            self.files.iter().map(StoredFile::size_in_bytes).sum(),
        );
        let mut writer = DataWriter::rewriting(table, folder, scratch)?;
        let mut rows_before = Tally::default();
        for stored in &self.files {
            table.read(stored, |batch| {
                tally_rows(&mut rows_before, batch)?;
                writer.write_stored(batch)
            })?;
            task.advance(stored.size_in_bytes())?;
        }
        let written = writer.finish_rewrite()?;

        let mut rows_after = Tally::default();
        for stored in &written.files {
            table.read(stored, |batch| tally_rows(&mut rows_after, batch))?;
        }
        if rows_before != rows_after || rows_before.rows != self.rows() {
            return Err(Error::fault(format!(
                "the compacted files of {} do not hold the rows that were read, so nothing was \
                 changed",
                table.name
            ))
            .hint("run `icelock audit verify`, and check the disk"));
        }

        let new_files = written.files.len();
        let mut edit = Edit::compaction();
        edit.replace_files(table, &self.files, written);
        Ok(Maintenance {
            folder: folder.to_owned(),
            edit,
            new_files,
        })
    }
}

/// Takes out of one partition's files each one that is costly to copy, and to which the smaller
/// ones would add little.
fn leave_out_dominant_files(files: &mut Vec<StoredFile>) {
    files.sort_by_key(StoredFile::rows);
    while let [smaller @ .., largest] = files.as_slice()
        && largest.size_in_bytes() > CHEAP_TO_COPY_BYTES
        && largest.rows() > 4 * smaller.iter().map(StoredFile::rows).sum::<u64>()
    {
        files.pop();
    }
}

/// Returns whether a file is written again whatever its size.
fn needs_rewrite(stored: &StoredFile) -> bool {
    stored.delete_file.is_some() || is_outdated(stored)
}

/// Returns whether a file may have a delta encoding, or a type that is not as Iceberg specifies.
/// Only a writer that has neither fault records split offsets, so the manifest gives the answer,
/// and no footer has to be read.
fn is_outdated(stored: &StoredFile) -> bool {
    if stored
        .file
        .split_offsets()
        .is_some_and(|offsets| !offsets.is_empty())
    {
        return false;
    }
    if stored.stored_rows() >= MIN_ROWS_FOR_DELTA_ENCODING {
        return true;
    }
    let fields = stored.layout.schema.field_id_to_fields().values();
    fields
        .filter_map(|field| field.field_type.as_primitive_type())
        .any(is_misstated_by_crate)
}

fn tally_rows(tally: &mut Tally, batch: &RecordBatch) -> Result<()> {
    for hash in row_hashes(batch.columns())? {
        tally.add(hash);
    }
    Ok(())
}
