//! Finds the rows of a table that may have some keys, without reading the others.
//!
//! Each data file has an index of its own for each key, with a hash of every row's key. A file
//! never changes, so neither does its index. An index is only a cache: one that is missing or
//! damaged is built again, and the rows that it finds are still read and compared.

mod stored;

use std::collections::HashSet;
use std::path::PathBuf;

use iceberg::spec::NestedFieldRef;
use icelock_base::{Digest, Result, text};
use icelock_columns::key_hashes;
use icelock_store::durable;
use roaring::RoaringBitmap;

use self::stored::IndexWriter;
use crate::memo::Memo;
use crate::table::local_path;
use crate::{Edit, StoredFile, Table};

/// A file with fewer rows is read about as fast as an index would be.
const MIN_INDEXED_ROWS: u64 = 2048;
/// With more keys than this to look for, the files are read whole.
const MAX_WANTED_KEYS: u64 = 4 << 20;

/// The hash and the position of each key in files that have no index. A batch of deliveries is
/// checked against the same small files many times.
static SMALL_FILES: Memo<(u64, u32)> = Memo::new(1 << 20);

/// The hashes of the keys to look for, in ascending order.
pub(crate) struct WantedKeys(Vec<u64>);

impl Table {
    /// Builds the indexes of main's files that are missing for these keys, so that the next
    /// delivery need not. Each key is a list of columns.
    pub fn index_keys(&self, keys: &[Vec<String>]) -> Result<()> {
        let columns = self.metadata.current_schema().as_struct();
        let files = self.live_files(self.main())?;

        for key in keys {
            let fields = key.iter().map(|name| columns.field_by_name(name).cloned());
            let Some(fields) = fields.collect::<Option<Vec<_>>>() else {
                continue;
            };
            for file in &files {
                if let Some(path) = self.index_path(file, &fields)
                    && !path.exists()
                {
                    self.build_index(file, &fields, path)?;
                }
            }
        }
        Ok(())
    }

    /// Deletes the indexes of all files but main's. A guessed key can be tested against an index,
    /// so none may outlast its file.
    pub fn prune_key_indexes(&self) -> Result<()> {
        let Some(folder) = self.index_folder.as_ref().filter(|folder| folder.exists()) else {
            return Ok(());
        };

        let files = self.live_files(self.main())?;
        let needed: HashSet<String> = files.iter().map(|file| self.index_stem(file)).collect();
        for name in durable::files_under(folder)?.into_keys() {
            let (stem, _) = name.split_once('-').unwrap_or_default();
            if !needed.contains(stem) {
                durable::remove_file(&folder.join(name))?;
            }
        }
        Ok(())
    }

    /// Returns the keys that these files have in these fields, or `None` if an index cannot find
    /// them, or is no help with so many.
    pub(crate) fn keys_in(
        &self,
        files: &[StoredFile],
        fields: &[NestedFieldRef],
    ) -> Result<Option<WantedKeys>> {
        let rows: u64 = files.iter().map(StoredFile::rows).sum();
        if rows > MAX_WANTED_KEYS || !can_be_indexed(fields) {
            return Ok(None);
        }

        let mut hashes = Vec::new();
        for file in files {
            self.read_fields(file, fields, |batch| {
                hashes.extend(key_hashes(batch.columns())?.into_iter().flatten());
                Ok(())
            })?;
        }
        hashes.sort_unstable();
        hashes.dedup();
        Ok(Some(WantedKeys(hashes)))
    }

    /// Returns a file with only those of its rows that may have one of the keys. A row whose key is
    /// null in every column is not among them.
    pub(crate) fn narrow_to_keys(
        &self,
        file: &StoredFile,
        fields: &[NestedFieldRef],
        keys: &WantedKeys,
    ) -> Result<StoredFile> {
        let mut positions = if file.stored_rows() < MIN_INDEXED_ROWS {
            self.search_small_file(file, fields, keys)?
        } else {
            match self.search_index(file, fields, keys) {
                Some(positions) => positions,
                None => return Ok(file.clone()),
            }
        };

        if !positions.is_empty() {
            positions -= self.deleted_positions(file)?;
        }
        Ok(file.clone().narrowed_to(positions))
    }

    /// Returns `None` if there is no index and none can be built, as on a full disk. If the data
    /// file is the cause, whoever then reads it says so.
    fn search_index(
        &self,
        file: &StoredFile,
        fields: &[NestedFieldRef],
        keys: &WantedKeys,
    ) -> Option<RoaringBitmap> {
        let path = self.index_path(file, fields)?;
        let search = || stored::search(&path, file.stored_rows(), &keys.0);
        if let Some(positions) = search() {
            return Some(positions);
        }

        self.build_index(file, fields, path.clone()).ok()?;
        search()
    }

    fn search_small_file(
        &self,
        file: &StoredFile,
        fields: &[NestedFieldRef],
        keys: &WantedKeys,
    ) -> Result<RoaringBitmap> {
        // A repair puts an intact file in the place of a damaged one, under the same name.
        let written_at = local_path(file.uri())
            .metadata()
            .and_then(|found| found.modified());
        let name = Digest::of(format!(
            "{} {} {:?}",
            file.uri(),
            field_list(fields),
            written_at.ok()
        ));
        let rows = SMALL_FILES.get_or_compute(name, || {
            let mut rows = Vec::new();
            self.each_key(file, fields, |hash, position| {
                rows.push((hash, position));
                Ok(())
            })?;
            Ok(rows)
        })?;

        let found = rows
            .iter()
            .filter(|(hash, _)| keys.0.binary_search(hash).is_ok());
        Ok(found.map(|(_, position)| *position).collect())
    }

    fn build_index(
        &self,
        file: &StoredFile,
        fields: &[NestedFieldRef],
        path: PathBuf,
    ) -> Result<()> {
        let mut writer = IndexWriter::create(path, file.stored_rows())?;
        self.each_key(file, fields, |hash, position| writer.add(hash, position))?;
        writer.finish()
    }

    /// Calls `visit` with the hash of each key that a file stores, and with its row's position.
    fn each_key(
        &self,
        file: &StoredFile,
        fields: &[NestedFieldRef],
        mut visit: impl FnMut(u64, u32) -> Result<()>,
    ) -> Result<()> {
        let mut position = 0;
        self.read_fields(&file.whole(), fields, |batch| {
            for hash in key_hashes(batch.columns())? {
                if let Some(hash) = hash {
                    visit(hash, position)?;
                }
                position += 1;
            }
            Ok(())
        })
    }

    /// Returns where a file's index of these fields is kept, or `None` if it gets none.
    fn index_path(&self, file: &StoredFile, fields: &[NestedFieldRef]) -> Option<PathBuf> {
        if file.stored_rows() < MIN_INDEXED_ROWS || !can_be_indexed(fields) {
            return None;
        }

        let key = Digest::of(field_list(fields)).short();
        let name = format!("{}-{key}", self.index_stem(file));
        Some(self.index_folder.as_ref()?.join(name))
    }

    fn index_stem(&self, file: &StoredFile) -> String {
        Digest::of(self.file_name(file)).hex()
    }
}

impl Edit {
    /// Returns whether the edit adds a file that is large enough for an index.
    pub fn adds_file_to_index(&self) -> bool {
        let mut new_files = self.added.iter().filter(|file| file.added_by.is_none());
        new_files.any(|file| file.stored_rows() >= MIN_INDEXED_ROWS)
    }
}

/// A nested value has no hash.
fn can_be_indexed(fields: &[NestedFieldRef]) -> bool {
    !fields.is_empty() && fields.iter().all(|field| field.field_type.is_primitive())
}

fn field_list(fields: &[NestedFieldRef]) -> String {
    text::list(fields.iter().map(|field| field.id))
}
