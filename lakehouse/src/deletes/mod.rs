//! Delete files, which remove some rows of a data file without writing it again.
//!
//! In icelock's tables a data file has at most one, and a delete file has one data file. A later
//! correction replaces it by one that has the earlier positions too. So the two together are as
//! fixed a set of rows as a data file alone, and one [`StoredFile`] stands for both.

mod foreign;
mod positions;
mod vector;

use std::collections::HashMap;
use std::sync::Arc;

use iceberg::spec::{DataContentType, DataFileBuilder, DataFileFormat, FormatVersion};
use icelock_base::{Context, FileDigest, Result, random_hex};
use roaring::RoaringBitmap;

pub(crate) use self::vector::rename_data_files;
use crate::{StoredFile, Table, needs_repair};

/// What the name of each of our delete files ends with, before its extension.
const NAME_SUFFIX: &str = "-deletes";

impl Table {
    /// Returns a data file without the rows at these positions, and the digest of the delete file
    /// that it writes into `folder` for that. Any delete file that `data` has is left out.
    pub(crate) fn write_delete_file(
        &self,
        data: &StoredFile,
        positions: &RoaringBitmap,
        folder: &str,
    ) -> Result<(StoredFile, FileDigest)> {
        let (entry, digest) = self.write_deletes_like(data, data.uri(), positions, folder)?;
        let file = StoredFile {
            delete_file: Some(Arc::new(entry)),
            ..data.whole()
        };
        Ok((file, digest))
    }

    /// Writes a delete file for the data file at `data_uri`, and returns its entry and its digest.
    /// It gets the layout and the partition of `like`.
    pub(crate) fn write_deletes_like(
        &self,
        like: &StoredFile,
        data_uri: &str,
        positions: &RoaringBitmap,
        folder: &str,
    ) -> Result<(StoredFile, FileDigest)> {
        let mut entry = DataFileBuilder::default();
        let (extension, content) = if self.metadata.format_version() >= FormatVersion::V3 {
            let (content, blob) = self.runtime.block_on(vector::encode(data_uri, positions))?;
            entry
                .file_format(DataFileFormat::Puffin)
                .content_offset(Some(blob.start as i64))
                .content_size_in_bytes(Some(blob.len() as i64));
            ("puffin", content)
        } else {
            entry.file_format(DataFileFormat::Parquet);
            ("parquet", positions::encode(data_uri, positions)?)
        };

        let id = random_hex::<8>()?;
        let name = format!("data/{folder}/{id}{NAME_SUFFIX}.{extension}");
        self.files.write(&name, &content)?;

        let entry = entry
            .content(DataContentType::PositionDeletes)
            .file_path(self.uri(&name))
            .referenced_data_file(Some(data_uri.to_owned()))
            .partition(like.file.partition().clone())
            .partition_spec_id(like.layout.spec.spec_id())
            .record_count(positions.len())
            .file_size_in_bytes(content.len() as u64)
            .build()
            .or_fault("cannot describe a delete file")?;
        Ok((
            StoredFile::new(entry, like.layout.clone()),
            FileDigest::of(name, &content),
        ))
    }

    /// Returns the positions of the rows that a data file's delete file removes, if it has one.
    pub(crate) fn deleted_positions(&self, data: &StoredFile) -> Result<RoaringBitmap> {
        match &data.delete_file {
            Some(entry) => self.read_delete_file(entry),
            None => Ok(RoaringBitmap::new()),
        }
    }

    /// Returns the rows that a data file's delete file removes, as a file to read.
    pub(crate) fn deleted_rows(&self, data: &StoredFile) -> Result<StoredFile> {
        Ok(data.whole().narrowed_to(self.deleted_positions(data)?))
    }

    pub(crate) fn read_delete_file(&self, entry: &StoredFile) -> Result<RoaringBitmap> {
        let content = self.read_uri(entry.uri())?;
        let positions = match entry.file.file_format() {
            DataFileFormat::Puffin => vector::decode(&content, &entry.file),
            _ => positions::decode(content),
        };
        positions
            .filter(|positions| positions.len() == entry.rows())
            .ok_or_else(|| {
                let problem = format!("{} of {} is damaged", self.file_name(entry), self.name);
                needs_repair(&self.name, problem)
            })
    }

    /// Turns all the entries of a snapshot into its data files, each with its delete file. A delete
    /// file that is not as icelock writes them stays an entry of its own.
    pub(crate) fn attach_delete_files(&self, entries: Vec<StoredFile>) -> Vec<StoredFile> {
        if !self.is_ours() || entries.iter().all(StoredFile::is_data) {
            return entries;
        }

        let (mut files, delete_files): (Vec<_>, Vec<_>) =
            entries.into_iter().partition(StoredFile::is_data);
        let mut without_deletes: HashMap<String, usize> = files
            .iter()
            .enumerate()
            .map(|(index, file)| (file.uri().to_owned(), index))
            .collect();
        for entry in delete_files {
            let data_uri = entry.file.referenced_data_file().unwrap_or_default();
            match without_deletes.remove(&data_uri) {
                Some(index) => files[index].delete_file = Some(Arc::new(entry)),
                None => files.push(entry),
            }
        }
        files
    }
}

/// Returns whether this is the name of one of our delete files.
pub(crate) fn is_delete_file(name: &str) -> bool {
    name.rsplit_once('.')
        .is_some_and(|(stem, _)| stem.ends_with(NAME_SUFFIX))
}
