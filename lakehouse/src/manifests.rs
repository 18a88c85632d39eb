//! Reads and writes Iceberg's manifests and manifest lists, which say what files a snapshot has.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use iceberg::io::FileIO;
use iceberg::spec::{
    FormatVersion, Manifest, ManifestContentType, ManifestFile, ManifestList, ManifestListWriter,
    ManifestWriter, ManifestWriterBuilder, PartitionSpec,
};
use icelock_base::{Context, Digest, Error, FileDigest, Result};
use icelock_ledger::write_id;

use crate::memo::Memo;
use crate::snapshot::SnapshotIdentity;
use crate::stored_file::FileLayout;
use crate::{StoredFile, Table};

/// The most entries in one manifest. A commit that removes a file writes its whole manifest again,
/// so none may be huge.
pub(crate) const MAX_MANIFEST_ENTRIES: usize = 2000;

/// Stands for a snapshot's id or sequence number that an entry leaves out.
const UNSTATED: i64 = -1;

/// The entries of the manifests that were parsed, by the digest of each. Parsing one takes far
/// longer than reading it, and each commit needs much the same ones as the commit before.
static PARSED: Memo<StoredFile> = Memo::new(20_000);

/// Metadata files that are written and synced, and that no commit knows yet.
pub(crate) struct DraftFiles<'a> {
    /// The data folder of the piece of work that writes them. Its id goes into their names.
    pub folder: &'a str,
    pub files: Vec<FileDigest>,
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

    /// Returns the names of a data file and of its delete file, if it has one.
    pub(crate) fn file_names(&self, file: &StoredFile) -> Vec<String> {
        file.entries().map(|entry| self.file_name(&entry)).collect()
    }

    /// Returns the names of all files that a reader of these snapshots uses: manifest lists,
    /// manifests, data files and delete files. `on_failure` gets the error for each list or
    /// manifest that cannot be read, and may return `Ok` to go on.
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

    /// Returns the data files that a snapshot reads, each with its delete file. Without a snapshot
    /// there are none.
    pub fn live_files(&self, snapshot: Option<i64>) -> Result<Vec<StoredFile>> {
        let mut files = Vec::new();
        for manifest in self.manifests(snapshot)? {
            files.extend(self.entries(&manifest)?);
        }
        Ok(self.attach_delete_files(files))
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
        Ok(list.consume_entries().into_iter().collect())
    }

    /// Reads a manifest, and returns the files that it does not list as deleted. A data file comes
    /// without its delete file, which is in another manifest.
    pub(crate) fn entries(&self, manifest: &ManifestFile) -> Result<Vec<StoredFile>> {
        let avro = self.read_uri(&manifest.manifest_path)?;
        let parsed = PARSED
            .get_or_compute(Digest::of(&avro), || parse_live_entries(&avro))
            .map_err(|error| error.at(&manifest.manifest_path))?;

        // What an entry leaves out, it inherits from the manifest.
        let mut files = parsed.to_vec();
        let mut next_row_id = manifest.first_row_id.map(u64::cast_signed);
        for file in &mut files {
            let (id, sequence) = file.added_by.unwrap_or((UNSTATED, UNSTATED));
            file.added_by = Some((
                if id == UNSTATED {
                    manifest.added_snapshot_id
                } else {
                    id
                },
                if sequence == UNSTATED {
                    manifest.sequence_number
                } else {
                    sequence
                },
            ));
            if file.first_row_id.is_none() {
                file.first_row_id = next_row_id;
                next_row_id = next_row_id.map(|id| id.saturating_add_unsigned(file.stored_rows()));
            }
        }
        Ok(files)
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

    /// Writes one manifest that lists these files, which must all have the same layout, and be
    /// all data files or all delete files.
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

    /// Returns the id that the table's next new row gets, or `None` if its format has no row ids.
    pub(crate) fn next_row_id(&self) -> Option<u64> {
        if self.metadata.format_version() < FormatVersion::V3 {
            return None;
        }
        Some(self.metadata.next_row_id())
    }

    /// Writes a snapshot's manifest list, and returns its name and digest. With a `first_row_id`,
    /// the manifests must have been through [`assign_row_ids`].
    pub(crate) fn write_manifest_list(
        &self,
        draft: &mut DraftFiles<'_>,
        snapshot: SnapshotIdentity,
        first_row_id: Option<u64>,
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
            let file = output.writer().await?;
            let mut writer = match first_row_id {
                Some(_) => ManifestListWriter::v3(file, id, parent, sequence, first_row_id),
                None => ManifestListWriter::v2(file, id, parent, sequence),
            };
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
        let is_version_3 = self.metadata.format_version() >= FormatVersion::V3;
        let mut writer = match (is_version_3, files.iter().all(StoredFile::is_data)) {
            (false, true) => builder.build_v2_data(),
            (false, false) => builder.build_v2_deletes(),
            (true, true) => builder.build_v3_data(),
            (true, false) => builder.build_v3_deletes(),
        };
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

/// Gives a range of row ids, from `first` on, to each data manifest that has none. Returns the number
/// of ids that it gave out.
pub(crate) fn assign_row_ids<'m>(
    manifests: impl IntoIterator<Item = &'m mut ManifestFile>,
    first: u64,
) -> u64 {
    let mut assigned = 0;
    for manifest in manifests {
        if !lists_delete_files(manifest) && manifest.first_row_id.is_none() {
            manifest.first_row_id = Some(first + assigned);
            assigned += manifest.added_rows_count.unwrap_or(0);
            assigned += manifest.existing_rows_count.unwrap_or(0);
        }
    }
    assigned
}

pub(crate) fn lists_delete_files(manifest: &ManifestFile) -> bool {
    manifest.content == ManifestContentType::Deletes
}

/// Parses a manifest, and returns the files that it does not list as deleted. They have only what
/// their own entries state.
pub(crate) fn parse_live_entries(avro: &[u8]) -> Result<Vec<StoredFile>> {
    let manifest = parse_manifest(avro).or_fault("cannot read an Iceberg manifest")?;
    let metadata = manifest.metadata();
    let shared_layout = Arc::new(FileLayout {
        schema: metadata.schema.clone(),
        spec: metadata.partition_spec.clone(),
    });

    let mut files = Vec::new();
    for entry in manifest.entries().iter().filter(|entry| entry.is_alive()) {
        let added_by = (
            entry.snapshot_id().unwrap_or(UNSTATED),
            entry.sequence_number().unwrap_or(UNSTATED),
        );
        files.push(StoredFile {
            added_by: Some(added_by),
            ..StoredFile::new(entry.data_file().clone(), shared_layout.clone())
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
    let file = stored.to_entry()?;
    let added = match stored.added_by {
        // A negative sequence number is left out, and readers then take the snapshot's.
        None => writer.add_file(file, UNSTATED),
        Some((id, sequence)) if id == snapshot => writer.add_file(file, sequence),
        Some((id, sequence)) => writer.add_existing_file(file, id, sequence, Some(sequence)),
    };
    added.or_fault("cannot list a data file")
}

fn add_deleted_entry(writer: &mut ManifestWriter, stored: &StoredFile) -> Result<()> {
    let file = stored.without_statistics()?.to_entry()?;
    let sequence = stored.sequence_number().unwrap_or(0);
    // Despite its name, this method lists a data file as deleted.
    writer
        .add_delete_file(file, sequence, Some(sequence))
        .or_fault("cannot list a data file as deleted")
}

/// Splits files into the groups that each get a manifest: one for each layout's data files, one for
/// its delete files, and more if there are very many files.
fn group_into_manifests(files: &[StoredFile]) -> Vec<Vec<StoredFile>> {
    let mut by_layout = BTreeMap::<_, Vec<StoredFile>>::new();
    for file in files {
        by_layout
            .entry((!file.is_data(), file.layout.key()))
            .or_default()
            .push(file.clone());
    }
    by_layout
        .values()
        .flat_map(|files| files.chunks(MAX_MANIFEST_ENTRIES))
        .map(<[StoredFile]>::to_vec)
        .collect()
}
