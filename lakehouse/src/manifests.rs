//! Reads and writes Iceberg's manifests and manifest lists, which say what files a snapshot has.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use iceberg::io::FileIO;
use iceberg::scan::FileScanTaskDeleteFile;
use iceberg::spec::{
    DataContentType, DataFile, DataFileBuilder, DataFileFormat, Manifest, ManifestFile,
    ManifestList, ManifestListWriter, ManifestWriter, ManifestWriterBuilder, PartitionSpec,
    SchemaRef, Struct,
};
use icelock_base::{Context, Error, FileDigest, Result};
use icelock_ledger::write_id;

use crate::Table;
use crate::snapshot::SnapshotIdentity;

/// The most entries in one manifest. A commit that removes a file writes its whole manifest again,
/// so none may be huge.
pub(crate) const MAX_MANIFEST_ENTRIES: usize = 2000;

/// The id and the sequence number of the snapshot that added a file.
pub(crate) type AddedBy = (i64, i64);

/// A data file, as a manifest lists it.
#[derive(Debug, Clone)]
pub struct StoredFile {
    pub(crate) file: DataFile,
    pub(crate) layout: Arc<FileLayout>,
    /// The snapshot that added the file, or `None` if none has yet.
    pub(crate) added_by: Option<AddedBy>,
    /// The delete files that a reader applies. See [`Table::undeleted_rows`].
    pub(crate) deletes: Vec<FileScanTaskDeleteFile>,
}

/// The columns and the partitioning under which a file was written. The file's manifests keep them
/// however the table evolves, because its bounds and its partition values have those types.
#[derive(Debug)]
pub(crate) struct FileLayout {
    pub schema: SchemaRef,
    pub spec: PartitionSpec,
}

/// Metadata files that are written and synced, and that no commit knows yet.
pub(crate) struct DraftFiles<'a> {
    /// The data folder of the piece of work that writes them. Its id goes into their names.
    pub folder: &'a str,
    pub files: Vec<FileDigest>,
}

impl StoredFile {
    pub fn rows(&self) -> u64 {
        self.file.record_count()
    }

    pub(crate) fn uri(&self) -> &str {
        self.file.file_path()
    }

    pub(crate) fn size_in_bytes(&self) -> u64 {
        self.file.file_size_in_bytes()
    }

    /// Returns the sequence number of the snapshot that added the file, if one has.
    pub(crate) fn sequence_number(&self) -> Option<i64> {
        self.added_by.map(|(_, sequence)| sequence)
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
        Ok(Self {
            file,
            layout: Arc::new(unpartitioned),
            added_by: None,
            deletes: Vec::new(),
        })
    }

    /// Returns the file without its statistics and its partition values, which are cell values or
    /// close to them.
    pub(crate) fn without_partition(&self) -> Result<Self> {
        let nulls = std::iter::repeat_n(None, self.file.partition().iter().count()).collect();
        Ok(Self {
            file: self.without_statistics(nulls)?,
            ..self.clone()
        })
    }

    /// Returns the same file at another URI, for a table that lies elsewhere.
    pub(crate) fn with_uri(&self, uri: String) -> Result<Self> {
        let file = &self.file;
        let moved = DataFileBuilder::default()
            .content(file.content_type())
            .file_path(uri)
            .file_format(file.file_format())
            .partition(file.partition().clone())
            .partition_spec_id(self.layout.spec.spec_id())
            .record_count(file.record_count())
            .file_size_in_bytes(file.file_size_in_bytes())
            .split_offsets(file.split_offsets().map(<[i64]>::to_vec))
            .column_sizes(file.column_sizes().clone())
            .value_counts(file.value_counts().clone())
            .null_value_counts(file.null_value_counts().clone())
            .nan_value_counts(file.nan_value_counts().clone())
            .lower_bounds(file.lower_bounds().clone())
            .upper_bounds(file.upper_bounds().clone())
            .build()
            .or_fault("cannot describe a data file")?;
        Ok(Self {
            file: moved,
            ..self.clone()
        })
    }

    /// Describes the file with these partition values, and without the bounds and counts of its
    /// columns.
    fn without_statistics(&self, partition: Struct) -> Result<DataFile> {
        DataFileBuilder::default()
            .content(self.file.content_type())
            .file_path(self.uri().to_owned())
            .file_format(self.file.file_format())
            .partition(partition)
            .partition_spec_id(self.layout.spec.spec_id())
            .record_count(self.rows())
            .file_size_in_bytes(self.size_in_bytes())
            .build()
            .or_fault("cannot describe a data file")
    }
}

impl FileLayout {
    /// Returns the ids of the schema and the partition spec, which identify a layout within its
    /// table.
    pub fn key(&self) -> (i32, i32) {
        (self.schema.schema_id(), self.spec.spec_id())
    }
}

impl<'a> DraftFiles<'a> {
    pub fn new(folder: &'a str) -> Self {
        Self {
            folder,
            files: Vec::new(),
        }
    }
}

impl Table {
    /// Returns a data file's name, relative to the table's location.
    pub fn file_name(&self, file: &StoredFile) -> String {
        self.relative_name(file.uri())
    }

    /// Returns the names of all files that a reader of these snapshots uses: manifest lists,
    /// manifests and data files. `on_failure` gets the error for each list or manifest that cannot
    /// be read, and may return `Ok` to go on.
    pub fn reachable_files(
        &self,
        snapshots: impl IntoIterator<Item = i64>,
        mut on_failure: impl FnMut(Error) -> Result<()>,
    ) -> Result<BTreeSet<String>> {
        let mut names = BTreeSet::new();
        let mut seen_manifests = HashSet::new();
        for id in snapshots {
            names.insert(self.relative_name(self.snapshot(id)?.manifest_list()));
            let manifests = match self.manifests(Some(id)) {
                Ok(manifests) => manifests,
                Err(error) => {
                    on_failure(error)?;
                    continue;
                }
            };

            for manifest in manifests {
                if !seen_manifests.insert(manifest.manifest_path.clone()) {
                    continue;
                }
                names.insert(self.relative_name(&manifest.manifest_path));
                match self.entries(&manifest) {
                    Ok(files) => names.extend(files.iter().map(|file| self.file_name(file))),
                    Err(error) => on_failure(error)?,
                }
            }
        }
        Ok(names)
    }

    /// Returns the data files that a snapshot reads. Without a snapshot there are none.
    pub fn live_files(&self, snapshot: Option<i64>) -> Result<Vec<StoredFile>> {
        let mut files = Vec::new();
        for manifest in self.manifests(snapshot)? {
            files.extend(self.entries(&manifest)?);
        }
        Ok(files)
    }

    /// Returns the snapshots, other than the `tainted` ones, whose deleted entries may have the
    /// partition values of rows in the `tainted` ones. If a snapshot's parent has expired, nothing
    /// shows whose rows it deleted, so it counts too.
    pub fn snapshots_naming_partitions_of(&self, tainted: &BTreeSet<i64>) -> Result<BTreeSet<i64>> {
        let mut found = BTreeSet::new();
        for snapshot in self.metadata.snapshots() {
            let id = snapshot.snapshot_id();
            let Some(parent) = snapshot.parent_snapshot_id() else {
                continue;
            };
            let may_delete_tainted_rows = tainted.contains(&parent) || !self.has_snapshot(parent);
            if may_delete_tainted_rows
                && !tainted.contains(&id)
                && self.lists_deleted_partitions(id)?
            {
                found.insert(id);
            }
        }
        Ok(found)
    }

    /// Returns the layout under which new files are written.
    pub(crate) fn current_layout(&self) -> Arc<FileLayout> {
        let spec = PartitionSpec::clone(self.metadata.default_partition_spec());
        Arc::new(FileLayout {
            schema: self.metadata.current_schema().clone(),
            spec,
        })
    }

    /// Reads a snapshot's manifest list. Without a snapshot there are no manifests.
    pub(crate) fn manifests(&self, snapshot: Option<i64>) -> Result<Vec<ManifestFile>> {
        let Some(snapshot) = snapshot else {
            return Ok(Vec::new());
        };
        let location = self.snapshot(snapshot)?.manifest_list();
        let list = ManifestList::parse_with_version(
            &self.read_uri(location)?,
            self.metadata.format_version(),
        )
        .or_fault(format_args!("cannot read {location}"))?;
        Ok(list.entries().to_vec())
    }

    /// Reads a manifest, and returns the data files that it does not list as deleted.
    pub(crate) fn entries(&self, manifest: &ManifestFile) -> Result<Vec<StoredFile>> {
        let avro = self.read_uri(&manifest.manifest_path)?;
        let inherited = (manifest.added_snapshot_id, manifest.sequence_number);
        parse_live_entries(&avro, Some(inherited))
            .map_err(|error| error.at(&manifest.manifest_path))
    }

    /// Writes as many manifests as a snapshot needs in order to list these files.
    pub(crate) fn write_manifests(
        &self,
        draft: &mut DraftFiles<'_>,
        snapshot: i64,
        files: &[StoredFile],
    ) -> Result<Vec<ManifestFile>> {
        let mut manifests = Vec::new();
        for group in group_into_manifests(files) {
            manifests.push(self.write_manifest(draft, snapshot, &group)?);
        }
        Ok(manifests)
    }

    /// Writes one manifest that lists these files, which must all have the same layout.
    pub(crate) fn write_manifest(
        &self,
        draft: &mut DraftFiles<'_>,
        snapshot: i64,
        files: &[StoredFile],
    ) -> Result<ManifestFile> {
        self.write_entries(draft, snapshot, files, |writer, stored| {
            add_live_entry(writer, stored, snapshot)
        })
    }

    /// Writes manifests that list these files as deleted by a snapshot, which is how a changelog
    /// learns of removed rows. The entries have no bounds, because those are cell values. They get
    /// manifests of their own, so that no later snapshot inherits them.
    pub(crate) fn write_deletions(
        &self,
        draft: &mut DraftFiles<'_>,
        snapshot: i64,
        files: &[StoredFile],
    ) -> Result<Vec<ManifestFile>> {
        let mut manifests = Vec::new();
        for group in group_into_manifests(files) {
            manifests.push(self.write_entries(draft, snapshot, &group, add_deleted_entry)?);
        }
        Ok(manifests)
    }

    /// Writes a snapshot's manifest list, and returns its name and digest.
    pub(crate) fn write_manifest_list(
        &self,
        draft: &mut DraftFiles<'_>,
        snapshot: SnapshotIdentity,
        manifests: Vec<ManifestFile>,
    ) -> Result<FileDigest> {
        let SnapshotIdentity {
            id,
            parent,
            sequence,
        } = snapshot;
        let name = format!("metadata/snap-{id}-1-{}.avro", write_id(draft.folder));
        let memory = FileIO::new_with_memory();
        let write = async {
            let output = memory.new_output(self.uri(&name))?;
            let mut writer = ManifestListWriter::v2(output.writer().await?, id, parent, sequence);
            writer.add_manifests(manifests.into_iter())?;
            writer.close().await
        };
        self.runtime.block_on(write).or_fault(format_args!(
            "cannot write a manifest list of {}",
            self.name
        ))?;

        let list = self.store_from_memory(&name, &memory)?;
        draft.files.push(list.clone());
        Ok(list)
    }

    /// Returns whether a snapshot has a manifest of deleted files that gives their partition
    /// values.
    fn lists_deleted_partitions(&self, snapshot: i64) -> Result<bool> {
        for manifest in self.manifests(Some(snapshot))? {
            if manifest.has_deleted_files()
                && let Some(summaries) = &manifest.partitions
                && summaries
                    .iter()
                    .any(|summary| summary.lower_bound.is_some())
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Writes one manifest, to which `add_entry` adds each of the files.
    fn write_entries(
        &self,
        draft: &mut DraftFiles<'_>,
        snapshot: i64,
        files: &[StoredFile],
        add_entry: impl Fn(&mut ManifestWriter, &StoredFile) -> Result<()>,
    ) -> Result<ManifestFile> {
        let name = format!(
            "metadata/{}-m{}.avro",
            write_id(draft.folder),
            fastrand::u64(..1 << 53)
        );
        let failed = format!("cannot write a manifest of {}", self.name);
        let layout = match files.first() {
            Some(file) => file.layout.clone(),
            None => self.current_layout(),
        };

        let memory = FileIO::new_with_memory();
        let output = memory.new_output(self.uri(&name)).or_fault(&failed)?;
        let builder = ManifestWriterBuilder::new(
            output,
            Some(snapshot),
            layout.schema.clone(),
            layout.spec.clone(),
        );
        let mut writer = builder.build_v2_data();
        for file in files {
            add_entry(&mut writer, file)?;
        }
        let manifest = self
            .runtime
            .block_on(writer.write_manifest_file())
            .or_fault(&failed)?;

        draft.files.push(self.store_from_memory(&name, &memory)?);
        Ok(manifest)
    }

    /// Copies a file that the iceberg crate wrote to memory into the table's location, and returns
    /// its digest.
    fn store_from_memory(&self, name: &str, memory: &FileIO) -> Result<FileDigest> {
        let content = self
            .runtime
            .block_on(async { memory.new_input(self.uri(name))?.read().await })
            .or_fault(name)?;
        self.files.write(name, &content)?;
        Ok(FileDigest::of(name, &content))
    }
}

/// Parses a manifest, and returns the data files that it does not list as deleted. `inherited` is
/// the snapshot that wrote the manifest, which stands in where an entry names none. Without it, no
/// file counts as added by a snapshot.
pub(crate) fn parse_live_entries(
    avro: &[u8],
    inherited: Option<AddedBy>,
) -> Result<Vec<StoredFile>> {
    let manifest = parse_manifest(avro).or_fault("cannot read an Iceberg manifest")?;
    let metadata = manifest.metadata();
    let shared_layout = Arc::new(FileLayout {
        schema: metadata.schema.clone(),
        spec: metadata.partition_spec.clone(),
    });

    let mut files = Vec::new();
    for entry in manifest.entries().iter().filter(|entry| entry.is_alive()) {
        let adding_snapshot = inherited.map(|(id, sequence)| {
            (
                entry.snapshot_id().unwrap_or(id),
                entry.sequence_number().unwrap_or(sequence),
            )
        });
        files.push(StoredFile {
            file: entry.data_file().clone(),
            layout: shared_layout.clone(),
            added_by: adding_snapshot,
            deletes: Vec::new(),
        });
    }
    Ok(files)
}

/// Parses a manifest of either format version.
///
/// Spark's `add_files` writes manifests of version 1 that leave their entries' snapshot ids to be
/// inherited. The iceberg crate allows that only in version 2. Its reader for version 2 accepts the
/// entries of version 1 too, so if a manifest of version 1 is refused, its header is changed to say
/// 2.
fn parse_manifest(avro: &[u8]) -> iceberg::Result<Manifest> {
    // These are the header's key and its value, each after its length.
    const VERSION_1: &[u8] = b"\x1cformat-version\x021";

    let error = match Manifest::parse_avro(avro) {
        Ok(manifest) => return Ok(manifest),
        Err(error) => error,
    };
    let Some(start) = avro
        .windows(VERSION_1.len())
        .position(|bytes| bytes == VERSION_1)
    else {
        return Err(error);
    };

    let mut as_version_2 = avro.to_vec();
    as_version_2[start + VERSION_1.len() - 1] = b'2';
    Manifest::parse_avro(&as_version_2)
}

/// Lists a file as either added by `snapshot` or existing before it.
fn add_live_entry(writer: &mut ManifestWriter, stored: &StoredFile, snapshot: i64) -> Result<()> {
    let file = stored.file.clone();
    let added = match stored.added_by {
        // A negative sequence number is left out, and readers then take the snapshot's.
        None => writer.add_file(file, -1),
        Some((id, sequence)) if id == snapshot => writer.add_file(file, sequence),
        Some((id, sequence)) => writer.add_existing_file(file, id, sequence, Some(sequence)),
    };
    added.or_fault("cannot list a data file")
}

fn add_deleted_entry(writer: &mut ManifestWriter, stored: &StoredFile) -> Result<()> {
    let file = stored.without_statistics(stored.file.partition().clone())?;
    let sequence = stored.sequence_number().unwrap_or(0);
    // Despite its name, this method lists a data file as deleted.
    writer
        .add_delete_file(file, sequence, Some(sequence))
        .or_fault("cannot list a data file as deleted")
}

/// Splits files into the groups that each get a manifest: one for each layout, and more if there
/// are very many files.
fn group_into_manifests(files: &[StoredFile]) -> Vec<Vec<StoredFile>> {
    let mut by_layout = BTreeMap::<_, Vec<StoredFile>>::new();
    for file in files {
        by_layout
            .entry(file.layout.key())
            .or_default()
            .push(file.clone());
    }
    by_layout
        .values()
        .flat_map(|files| files.chunks(MAX_MANIFEST_ENTRIES))
        .map(<[StoredFile]>::to_vec)
        .collect()
}
