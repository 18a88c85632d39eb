//! Reading and writing the lists of a table's files.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use iceberg::io::FileIO;
use iceberg::spec::{
    DataFile, DataFileBuilder, Manifest, ManifestFile, ManifestList, ManifestListWriter, ManifestWriter,
    ManifestWriterBuilder, PartitionSpec, SchemaRef, Struct,
};
use icelock_base::{Context, FileDigest, Result};
use icelock_ledger::write_id;

use crate::Table;

/// A commit that removes a file writes its whole manifest again, so none may be huge.
pub(crate) const MOST_ENTRIES: usize = 2000;

/// A data file, as a manifest lists it.
#[derive(Debug, Clone)]
pub struct Stored {
    pub(crate) file: DataFile,
    pub(crate) form: Arc<Form>,
    /// The snapshot that added it, and that one's sequence number. `None` until there is one.
    pub(crate) since: Option<(i64, i64)>,
}

/// The columns and the partitioning under which a file was written. Its manifests keep them, however the table
/// evolves, since its bounds and its partition have those types.
#[derive(Debug)]
pub(crate) struct Form {
    pub schema: SchemaRef,
    pub spec: PartitionSpec,
}

impl Stored {
    pub fn rows(&self) -> u64 {
        self.file.record_count()
    }

    pub(crate) fn uri(&self) -> &str {
        self.file.file_path()
    }

    /// Enough of a description to read a file that was written under this schema of the table.
    pub(crate) fn to_read(table: &Table, name: &str, schema: i32, rows: u64, bytes: u64) -> Result<Self> {
        let failed = format!("cannot describe {name}");
        let schema = table.metadata.schema_by_id(schema).ok_or_else(|| icelock_base::Error::fault(&failed))?.clone();
        let file = DataFileBuilder::default()
            .content(iceberg::spec::DataContentType::Data)
            .file_path(table.uri(name))
            .file_format(iceberg::spec::DataFileFormat::Parquet)
            .record_count(rows)
            .file_size_in_bytes(bytes)
            .build()
            .or_fault(failed)?;
        Ok(Self { file, form: Form { schema, spec: PartitionSpec::unpartition_spec() }.into(), since: None })
    }

    /// Without its partition values, which are cell values or close to them.
    pub(crate) fn without_partition(&self) -> Result<Self> {
        let nulls = self.file.partition().iter().map(|_| None).collect();
        Ok(Self { file: self.without_statistics(nulls)?, ..self.clone() })
    }

    fn without_statistics(&self, partition: Struct) -> Result<DataFile> {
        DataFileBuilder::default()
            .content(self.file.content_type())
            .file_path(self.uri().to_owned())
            .file_format(self.file.file_format())
            .partition(partition)
            .partition_spec_id(self.form.spec.spec_id())
            .record_count(self.rows())
            .file_size_in_bytes(self.file.file_size_in_bytes())
            .build()
            .or_fault("cannot describe a data file")
    }

    /// The same file, in a table that lies elsewhere.
    pub(crate) fn moved_to(&self, uri: String) -> Result<Self> {
        let file = &self.file;
        let moved = DataFileBuilder::default()
            .content(file.content_type())
            .file_path(uri)
            .file_format(file.file_format())
            .partition(file.partition().clone())
            .partition_spec_id(self.form.spec.spec_id())
            .record_count(file.record_count())
            .file_size_in_bytes(file.file_size_in_bytes())
            .split_offsets(file.split_offsets().map(<[i64]>::to_vec))
            .column_sizes(file.column_sizes().clone())
            .value_counts(file.value_counts().clone())
            .null_value_counts(file.null_value_counts().clone())
            .nan_value_counts(file.nan_value_counts().clone())
            .lower_bounds(file.lower_bounds().clone())
            .upper_bounds(file.upper_bounds().clone())
            .build();
        Ok(Self { file: moved.or_fault("cannot describe a data file")?, ..self.clone() })
    }
}

impl Form {
    pub fn key(&self) -> (i32, i32) {
        (self.schema.schema_id(), self.spec.spec_id())
    }
}

impl Table {
    pub(crate) fn form(&self) -> Arc<Form> {
        let spec = PartitionSpec::clone(self.metadata.default_partition_spec());
        Arc::new(Form { schema: self.metadata.current_schema().clone(), spec })
    }

    pub fn file_name(&self, file: &Stored) -> String {
        self.name_of(file.uri())
    }

    /// The names of all that a reader of these snapshots uses: manifest lists, manifests and data files.
    /// `on_failure` is told of each that cannot be read, and may let the walk go on.
    pub fn reachable(
        &self,
        snapshots: impl IntoIterator<Item = i64>,
        mut on_failure: impl FnMut(icelock_base::Error) -> Result<()>,
    ) -> Result<BTreeSet<String>> {
        let (mut names, mut seen) = (BTreeSet::new(), HashSet::new());
        for id in snapshots {
            names.insert(self.name_of(self.snapshot(id)?.manifest_list()));
            for listed in self.manifests(Some(id)).or_else(|error| on_failure(error).map(|()| Vec::new()))? {
                if seen.insert(listed.manifest_path.clone()) {
                    names.insert(self.name_of(&listed.manifest_path));
                    let files = self.entries(&listed).or_else(|error| on_failure(error).map(|()| Vec::new()))?;
                    names.extend(files.iter().map(|file| self.file_name(file)));
                }
            }
        }
        Ok(names)
    }

    pub fn live_files(&self, snapshot: Option<i64>) -> Result<Vec<Stored>> {
        Ok(self.manifests(snapshot)?.iter().map(|listed| self.entries(listed)).collect::<Result<Vec<_>>>()?.concat())
    }

    pub(crate) fn manifests(&self, snapshot: Option<i64>) -> Result<Vec<ManifestFile>> {
        let Some(snapshot) = snapshot else { return Ok(Vec::new()) };
        let location = self.snapshot(snapshot)?.manifest_list();
        let list = ManifestList::parse_with_version(&self.read_uri(location)?, self.metadata.format_version());
        Ok(list.or_fault(format_args!("cannot read {location}"))?.entries().to_vec())
    }

    pub(crate) fn entries(&self, listed: &ManifestFile) -> Result<Vec<Stored>> {
        let inherited = (listed.added_snapshot_id, listed.sequence_number);
        live_entries(&self.read_uri(&listed.manifest_path)?, Some(inherited))
            .map_err(|error| error.at(&listed.manifest_path))
    }

    /// The snapshots, other than `tainted`, whose deleted entries may have the partition values of rows that
    /// `tainted` hold. Where the parent has expired, nothing tells whose rows were deleted, so those count too.
    pub fn listing_partitions_of(&self, tainted: &BTreeSet<i64>) -> Result<BTreeSet<i64>> {
        let mut found = BTreeSet::new();
        for snapshot in self.metadata.snapshots() {
            let id = snapshot.snapshot_id();
            let Some(parent) = snapshot.parent_snapshot_id() else { continue };
            let may_be_theirs = tainted.contains(&parent) || !self.has_snapshot(parent);
            if may_be_theirs && !tainted.contains(&id) && self.lists_deleted_partitions(id)? {
                found.insert(id);
            }
        }
        Ok(found)
    }

    fn lists_deleted_partitions(&self, snapshot: i64) -> Result<bool> {
        let manifests = self.manifests(Some(snapshot))?;
        let deletions = manifests.iter().filter(|listed| listed.has_deleted_files());
        let mut summaries = deletions.flat_map(|listed| listed.partitions.iter().flatten());
        Ok(summaries.any(|summary| summary.lower_bound.is_some()))
    }

    pub(crate) fn write_manifests(
        &self,
        draft: &mut Draft<'_>,
        snapshot: i64,
        files: &[Stored],
    ) -> Result<Vec<ManifestFile>> {
        grouped(files).iter().map(|files| self.write_manifest(draft, snapshot, files)).collect()
    }

    /// The files must have one form.
    pub(crate) fn write_manifest(
        &self,
        draft: &mut Draft<'_>,
        snapshot: i64,
        files: &[Stored],
    ) -> Result<ManifestFile> {
        self.write_entries(draft, snapshot, files, |manifest, Stored { file, since, .. }| {
            let added = match *since {
                // A negative sequence number is left out, and readers then take the snapshot's.
                None => manifest.add_file(file.clone(), -1),
                Some((id, sequence)) if id == snapshot => manifest.add_file(file.clone(), sequence),
                Some((id, sequence)) => manifest.add_existing_file(file.clone(), id, sequence, Some(sequence)),
            };
            added.or_fault("cannot list a data file")
        })
    }

    /// Lists the files as deleted by this snapshot, which is how a changelog learns of removed rows. The entries have
    /// no bounds, since those are cell values, and manifests of their own, so that no later snapshot inherits them.
    pub(crate) fn write_deletions(
        &self,
        draft: &mut Draft<'_>,
        snapshot: i64,
        files: &[Stored],
    ) -> Result<Vec<ManifestFile>> {
        let add = |manifest: &mut ManifestWriter, stored: &Stored| {
            let file = stored.without_statistics(stored.file.partition().clone())?;
            let sequence = stored.since.map_or(0, |(_, sequence)| sequence);
            // Despite its name, this lists a data file as deleted.
            manifest.add_delete_file(file, sequence, Some(sequence)).or_fault("cannot list a data file as deleted")
        };
        grouped(files).iter().map(|files| self.write_entries(draft, snapshot, files, add)).collect()
    }

    fn write_entries(
        &self,
        draft: &mut Draft<'_>,
        snapshot: i64,
        files: &[Stored],
        add: impl Fn(&mut ManifestWriter, &Stored) -> Result<()>,
    ) -> Result<ManifestFile> {
        let name = format!("metadata/{}-m{}.avro", write_id(draft.folder), fastrand::u64(..1 << 53));
        let failed = format!("cannot write a manifest of {}", self.name);
        let form = files.first().map_or_else(|| self.form(), |file| file.form.clone());
        let memory = FileIO::new_with_memory();
        let output = memory.new_output(self.uri(&name)).or_fault(&failed)?;
        let mut manifest =
            ManifestWriterBuilder::new(output, Some(snapshot), form.schema.clone(), form.spec.clone()).build_v2_data();
        for file in files {
            add(&mut manifest, file)?;
        }
        let listed = self.runtime.block_on(manifest.write_manifest_file()).or_fault(&failed)?;
        draft.files.push(self.keep(&name, &memory)?);
        Ok(listed)
    }

    pub(crate) fn write_list(
        &self,
        draft: &mut Draft<'_>,
        (id, parent, sequence): (i64, Option<i64>, i64),
        manifests: Vec<ManifestFile>,
    ) -> Result<FileDigest> {
        let (name, memory) =
            (format!("metadata/snap-{id}-1-{}.avro", write_id(draft.folder)), FileIO::new_with_memory());
        let write = async {
            let mut list =
                ManifestListWriter::v2(memory.new_output(self.uri(&name))?.writer().await?, id, parent, sequence);
            list.add_manifests(manifests.into_iter())?;
            list.close().await
        };
        self.runtime.block_on(write).or_fault(format_args!("cannot write a manifest list of {}", self.name))?;
        Ok(draft.files.push_mut(self.keep(&name, &memory)?).clone())
    }

    fn keep(&self, name: &str, memory: &FileIO) -> Result<FileDigest> {
        let content = self.runtime.block_on(async { memory.new_input(self.uri(name))?.read().await }).or_fault(name)?;
        self.files.write(name, &content).map(|()| FileDigest::of(name, &content))
    }
}

/// Metadata files that are written and synced, and that no commit knows yet.
pub(crate) struct Draft<'a> {
    pub folder: &'a str,
    pub files: Vec<FileDigest>,
}

/// One manifest's worth for each form, and more where there are very many files.
fn grouped(files: &[Stored]) -> Vec<Vec<Stored>> {
    let mut by_form = BTreeMap::<_, Vec<Stored>>::new();
    files.iter().for_each(|file| by_form.entry(file.form.key()).or_default().push(file.clone()));
    by_form.values().flat_map(|files| files.chunks(MOST_ENTRIES)).map(<[Stored]>::to_vec).collect()
}

/// Spark's `add_files` writes manifests of version 1 that leave their entries' snapshot ids to be inherited. The crate
/// allows that only in version 2, whose reader takes the entries of version 1 too, so the header is made to say 2.
fn parse_manifest(avro: &[u8]) -> iceberg::Result<Manifest> {
    // The header's key and its value, each after its length.
    const VERSION_1: &[u8] = b"\x1cformat-version\x021";
    let refusal = match Manifest::parse_avro(avro) {
        Ok(manifest) => return Ok(manifest),
        Err(refusal) => refusal,
    };
    let Some(at) = avro.windows(VERSION_1.len()).position(|bytes| bytes == VERSION_1) else { return Err(refusal) };
    let mut relabelled = avro.to_vec();
    relabelled[at + VERSION_1.len() - 1] = b'2';
    Manifest::parse_avro(&relabelled)
}

pub(crate) fn live_entries(manifest: &[u8], inherited: Option<(i64, i64)>) -> Result<Vec<Stored>> {
    let manifest = parse_manifest(manifest).or_fault("cannot read an Iceberg manifest")?;
    let form =
        Arc::new(Form { schema: manifest.metadata().schema.clone(), spec: manifest.metadata().partition_spec.clone() });
    let stored = manifest.entries().iter().filter(|entry| entry.is_alive()).map(|entry| Stored {
        file: entry.data_file().clone(),
        form: form.clone(),
        since: inherited
            .map(|(id, sequence)| (entry.snapshot_id().unwrap_or(id), entry.sequence_number().unwrap_or(sequence))),
    });
    Ok(stored.collect())
}
