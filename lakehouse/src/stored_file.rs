//! A file as a manifest lists it, and which of its rows count.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use iceberg::metadata_columns::RESERVED_FIELD_ID_DELETE_FILE_PATH;
use iceberg::scan::FileScanTaskDeleteFile;
use iceberg::spec::{
    DataContentType, DataFile, DataFileBuilder, DataFileFormat, Datum, PartitionSpec, SchemaRef,
    Struct,
};
use icelock_base::{Context, Error, Result};
use roaring::RoaringBitmap;

use crate::Table;

/// The id and the sequence number of the snapshot that added a file.
pub(crate) type AddedBy = (i64, i64);

/// The URIs of a data file and of its delete file. Together they fix a set of rows.
pub(crate) type FileVersion<'a> = (&'a str, Option<&'a str>);

/// A data file or a delete file, as a manifest lists it.
#[derive(Debug, Clone)]
pub struct StoredFile {
    pub(crate) file: Arc<DataFile>,
    pub(crate) layout: Arc<FileLayout>,
    /// The snapshot that added the file, or `None` if none has yet.
    pub(crate) added_by: Option<AddedBy>,
    /// The id of the first row, which format version 3 gives a file when it is first listed.
    pub(crate) first_row_id: Option<i64>,
    /// The file that removes some of this one's rows, in a table of ours.
    pub(crate) delete_file: Option<Arc<StoredFile>>,
    /// The same in another engine's table. See [`Table::undeleted_rows`].
    pub(crate) foreign_deletes: Vec<FileScanTaskDeleteFile>,
    /// If this is set, only the rows at these positions are read.
    pub(crate) wanted: Option<Arc<RoaringBitmap>>,
}

/// The columns and the partitioning under which a file was written. The file's manifests keep them
/// however the table evolves, because its bounds and its partition values have those types.
#[derive(Debug)]
pub(crate) struct FileLayout {
    pub schema: SchemaRef,
    pub spec: PartitionSpec,
}

impl StoredFile {
    /// Returns a file that no snapshot has added yet.
    pub(crate) fn new(file: DataFile, layout: Arc<FileLayout>) -> Self {
        Self {
            first_row_id: file.first_row_id(),
            file: Arc::new(file),
            layout,
            added_by: None,
            delete_file: None,
            foreign_deletes: Vec::new(),
            wanted: None,
        }
    }

    /// Returns the number of rows that reading the file gives.
    pub fn rows(&self) -> u64 {
        match (&self.wanted, &self.delete_file) {
            (Some(wanted), _) => wanted.len(),
            (None, Some(deletes)) => self.stored_rows().saturating_sub(deletes.rows()),
            (None, None) => self.stored_rows(),
        }
    }

    /// Returns the number of rows in the file, including the deleted ones.
    pub(crate) fn stored_rows(&self) -> u64 {
        self.file.record_count()
    }

    pub(crate) fn uri(&self) -> &str {
        self.file.file_path()
    }

    pub(crate) fn version(&self) -> FileVersion<'_> {
        (self.uri(), self.delete_file.as_deref().map(Self::uri))
    }

    pub(crate) fn is_data(&self) -> bool {
        self.file.content_type() == DataContentType::Data
    }

    pub(crate) fn size_in_bytes(&self) -> u64 {
        self.file.file_size_in_bytes()
    }

    /// Returns the sequence number of the snapshot that added the file, if one has.
    pub(crate) fn sequence_number(&self) -> Option<i64> {
        self.added_by.map(|(_, sequence)| sequence)
    }

    /// Returns the file with every row that it stores.
    pub(crate) fn whole(&self) -> Self {
        Self {
            delete_file: None,
            wanted: None,
            ..self.clone()
        }
    }

    /// Returns the file with only the rows at these positions, none of which may be deleted.
    pub(crate) fn narrowed_to(self, positions: RoaringBitmap) -> Self {
        Self {
            wanted: Some(Arc::new(positions)),
            ..self
        }
    }

    /// Returns what manifests list for this file: the file itself, and any delete file.
    pub(crate) fn entries(&self) -> impl Iterator<Item = Self> + use<> {
        std::iter::once(self.whole()).chain(self.delete_file.as_deref().cloned())
    }

    /// Describes a file that was written under one of the table's schemas, just well enough to read
    /// it.
    pub(crate) fn for_reading(
        table: &Table,
        name: &str,
        schema_id: i32,
        rows: u64,
        bytes: u64,
    ) -> Result<Self> {
        let failed = format!("cannot describe {name}");
        let Some(schema) = table.metadata.schema_by_id(schema_id) else {
            return Err(Error::fault(failed));
        };

        let file = DataFileBuilder::default()
            .content(DataContentType::Data)
            .file_path(table.uri(name))
            .file_format(DataFileFormat::Parquet)
            .record_count(rows)
            .file_size_in_bytes(bytes)
            .build()
            .or_fault(failed)?;
        let unpartitioned = FileLayout {
            schema: schema.clone(),
            spec: PartitionSpec::unpartition_spec(),
        };
        Ok(Self::new(file, Arc::new(unpartitioned)))
    }

    /// Returns the file without its statistics and its partition values, which are cell values or
    /// close to them.
    pub(crate) fn without_partition(&self) -> Result<Self> {
        let nulls: Struct = self.file.partition().iter().map(|_| None).collect();
        self.described_by(self.bare_description().partition(nulls))
    }

    /// Returns the file without the bounds and counts of its columns.
    pub(crate) fn without_statistics(&self) -> Result<Self> {
        self.described_by(&self.bare_description())
    }

    /// Returns the same file at another URI, for a table that lies elsewhere.
    pub(crate) fn with_uri(&self, uri: String) -> Result<Self> {
        self.described_by(self.full_description().file_path(uri))
    }

    /// Returns the file's entry for a new manifest.
    pub(crate) fn to_entry(&self) -> Result<DataFile> {
        let mut description = self.full_description();
        // PyIceberg and older engines find a delete file's data file by these bounds alone.
        if let Some(uri) = self.file.referenced_data_file() {
            let bounds = HashMap::from([(RESERVED_FIELD_ID_DELETE_FILE_PATH, Datum::string(uri))]);
            description
                .lower_bounds(bounds.clone())
                .upper_bounds(bounds);
        }
        description.build().or_fault("cannot describe a file")
    }

    fn described_by(&self, description: &DataFileBuilder) -> Result<Self> {
        let file = description.build().or_fault("cannot describe a file")?;
        Ok(Self {
            file: Arc::new(file),
            ..self.clone()
        })
    }

    fn bare_description(&self) -> DataFileBuilder {
        let file = &self.file;
        let mut description = DataFileBuilder::default();
        description
            .content(file.content_type())
            .file_path(file.file_path().to_owned())
            .file_format(file.file_format())
            .partition(file.partition().clone())
            .partition_spec_id(self.layout.spec.spec_id())
            .record_count(file.record_count())
            .file_size_in_bytes(file.file_size_in_bytes())
            .first_row_id(self.first_row_id)
            .referenced_data_file(file.referenced_data_file())
            .content_offset(file.content_offset())
            .content_size_in_bytes(file.content_size_in_bytes());
        description
    }

    fn full_description(&self) -> DataFileBuilder {
        let file = &self.file;
        let mut description = self.bare_description();
        description
            .split_offsets(file.split_offsets().map(<[i64]>::to_vec))
            .column_sizes(file.column_sizes().clone())
            .value_counts(file.value_counts().clone())
            .null_value_counts(file.null_value_counts().clone())
            .nan_value_counts(file.nan_value_counts().clone())
            .lower_bounds(file.lower_bounds().clone())
            .upper_bounds(file.upper_bounds().clone());
        description
    }
}

impl FileLayout {
    /// Returns the ids of the schema and the partition spec, which identify a layout within its
    /// table.
    pub fn key(&self) -> (i32, i32) {
        (self.schema.schema_id(), self.spec.spec_id())
    }
}

/// Returns those of `files` that `others` lacks, or has with another delete file.
pub(crate) fn files_missing_from(files: &[StoredFile], others: &[StoredFile]) -> Vec<StoredFile> {
    let versions: HashSet<FileVersion<'_>> = others.iter().map(StoredFile::version).collect();
    let missing = files
        .iter()
        .filter(|file| !versions.contains(&file.version()));
    missing.cloned().collect()
}
