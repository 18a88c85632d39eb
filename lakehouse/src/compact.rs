//! Many small files into few, and outdated files into ones that every engine reads, with proof that no row changed.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use icelock_base::{Error, Monitor, Result};

use crate::encode::is_misstated_by_crate;
use crate::hash::{Tally, row_hashes};
use crate::manifests::MOST_ENTRIES;
use crate::{DataWriter, Edit, Maintenance, Stored, Table};

/// Above this size, a file is written again only if the others add a good part to it.
const CHEAP_TO_COPY: u64 = 1 << 20;
/// No release wrote a delta encoding into a file with fewer rows.
const FEWEST_DELTA_ROWS: u64 = 1024;

/// What is worth doing to main.
pub struct Compaction {
    files: Vec<Stored>,
    /// How many partitions those are in.
    pub groups: usize,
    /// How many small ones would be merged.
    pub manifests: usize,
    /// How many share their partition with another small one.
    pub small_files: usize,
}

impl Table {
    pub fn plan_compaction(&self, small: u64) -> Result<Compaction> {
        let (mut partitions, mut forms) = (HashMap::<_, Vec<Stored>>::new(), HashMap::<_, usize>::new());
        let mut outdated = Vec::new();
        for listed in self.manifests(self.main())? {
            let files = self.entries(&listed)?;
            files
                .first()
                .filter(|_| files.len() < MOST_ENTRIES)
                .into_iter()
                .for_each(|file| *forms.entry(file.form.key()).or_default() += 1);
            outdated.extend(files.iter().filter(|stored| is_outdated(stored)).cloned());
            for stored in files.into_iter().filter(|stored| stored.file.file_size_in_bytes() < small) {
                partitions
                    .entry((stored.form.spec.spec_id(), stored.file.partition().clone()))
                    .or_default()
                    .push(stored);
            }
        }
        let mut plan = Compaction {
            files: Vec::new(),
            groups: 0,
            manifests: forms.values().filter(|count| **count > 1).sum(),
            small_files: 0,
        };
        for mut files in partitions.into_values().filter(|files| files.len() > 1) {
            plan.small_files += files.len();
            files.sort_by_key(Stored::rows);
            while let [rest @ .., largest] = &files[..]
                && largest.file.file_size_in_bytes() > CHEAP_TO_COPY
                && largest.rows() > 4 * rest.iter().map(Stored::rows).sum::<u64>()
            {
                files.pop();
            }
            if files.len() > 1 {
                plan.files.extend(files.into_iter().filter(|stored| !is_outdated(stored)));
            }
        }
        plan.files.extend(outdated);
        let groups = plan.files.iter().map(|stored| (stored.form.spec.spec_id(), stored.file.partition()));
        plan.groups = groups.collect::<HashSet<_>>().len();
        // Each delivery's rows stay together, and so do keys that rise.
        plan.files.sort_by_key(|file| file.since.map(|(_, sequence)| sequence));
        Ok(plan)
    }
}

/// Whether it may have a delta encoding, or a type that is not as Iceberg specifies. Only the writer that has neither
/// fault records split offsets, so the manifest tells, and no footer is read.
fn is_outdated(stored: &Stored) -> bool {
    if stored.file.split_offsets().is_some_and(|offsets| !offsets.is_empty()) {
        return false;
    }
    let fields = stored.form.schema.field_id_to_fields().values();
    stored.rows() >= FEWEST_DELTA_ROWS
        || fields.filter_map(|field| field.field_type.as_primitive_type()).any(is_misstated_by_crate)
}

impl Compaction {
    pub fn is_empty(&self) -> bool {
        self.files.is_empty() && self.manifests == 0
    }

    pub fn files(&self) -> usize {
        self.files.len()
    }

    pub fn rows(&self) -> u64 {
        self.files.iter().map(Stored::rows).sum()
    }

    /// Also returns how many files it wrote. They are read back, and must hold the very same rows, origins included.
    pub fn run(&self, table: &Table, folder: &str, scratch: &Path, monitor: &Monitor) -> Result<Maintenance> {
        let task = monitor.task("compacting", self.files.iter().map(|stored| stored.file.file_size_in_bytes()).sum());
        let (mut writer, mut before, mut after) =
            (DataWriter::rewriting(table, folder, scratch)?, Tally::default(), Tally::default());
        let tally = |tally: &mut Tally, columns: &[_]| {
            row_hashes(columns).map(|rows| rows.into_iter().for_each(|row| tally.add(row)))
        };
        for stored in &self.files {
            table
                .read(stored, |batch| tally(&mut before, batch.columns()).and_then(|()| writer.write_stored(batch)))?;
            task.advance(stored.file.file_size_in_bytes())?;
        }
        let written = writer.finish_rewrite()?;
        written.files.iter().try_for_each(|file| table.read(file, |batch| tally(&mut after, batch.columns())))?;
        if before != after || before.rows != self.rows() {
            return Err(Error::fault(format!(
                "the compacted files of {} do not hold the rows that were read, so nothing was changed",
                table.name
            ))
            .hint("run `icelock audit verify`, and check the disk"));
        }
        let (mut edit, count) = (Edit::upkeep(), written.files.len());
        edit.replace(table, &self.files, written);
        Ok(Maintenance { folder: folder.to_owned(), edit, new_files: count })
    }
}
