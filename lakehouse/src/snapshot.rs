//! Making a snapshot that appends files to main as it now stands, and reading main's history.

use std::collections::{BTreeMap, HashMap};

use chrono::{DateTime, Utc};
use iceberg::spec::{
    DataFile, MAIN_BRANCH, ManifestListWriter, ManifestWriterBuilder, Operation, PartitionSpec, Snapshot,
    SnapshotReference, SnapshotRetention, Summary,
};
use iceberg::{TableRequirement, TableUpdate};
use icelock_site::durable;
use icelock_trust::{Context, Digest, FileDigest, Result};

use crate::Table;

pub(crate) const REQUEST_PROPERTY: &str = "icelock.request";
pub(crate) const DIGEST_PROPERTY: &str = "icelock.digest";

/// A snapshot as people see it. Summaries are the table's own word; the ledger is the lasting record.
#[derive(Debug, Clone)]
pub struct SnapshotInfo {
    pub id: i64,
    pub parent: Option<i64>,
    pub time: DateTime<Utc>,
    pub operation: String,
    pub request: Option<String>,
    pub digest: Option<String>,
    pub added_rows: Option<u64>,
    pub total_rows: Option<u64>,
    pub total_files: Option<u64>,
    pub total_bytes: Option<u64>,
    /// Relative to the table's location.
    pub manifest_list: String,
    /// Of all that the metadata says about it.
    pub record: Digest,
}

/// A snapshot whose files are written and synced, and which no metadata knows yet.
pub(crate) struct Prepared {
    pub snapshot: Snapshot,
    pub manifest_list: FileDigest,
    pub manifest: FileDigest,
}

impl Table {
    /// Main and its ancestors, oldest first.
    pub fn history(&self) -> Vec<SnapshotInfo> {
        let parent =
            |snapshot: &&iceberg::spec::SnapshotRef| self.metadata.snapshot_by_id(snapshot.parent_snapshot_id()?);
        // The limit ends the walk in metadata whose parents were edited into a circle.
        let ancestors =
            std::iter::successors(self.metadata.current_snapshot(), parent).take(self.metadata.snapshots().len());
        let mut history: Vec<SnapshotInfo> = ancestors.map(|snapshot| self.info(snapshot)).collect();
        history.reverse();
        history
    }

    pub fn main_info(&self) -> Option<SnapshotInfo> {
        self.metadata.current_snapshot().map(|snapshot| self.info(snapshot))
    }

    pub(crate) fn info(&self, snapshot: &Snapshot) -> SnapshotInfo {
        let property = |key: &str| snapshot.summary().additional_properties.get(key).cloned();
        let number = |key| property(key)?.parse().ok();
        let summary = BTreeMap::from_iter(&snapshot.summary().additional_properties);
        let record = serde_json::json!([
            snapshot.snapshot_id(),
            snapshot.parent_snapshot_id(),
            snapshot.sequence_number(),
            snapshot.timestamp_ms(),
            snapshot.schema_id(),
            snapshot.summary().operation.as_str(),
            self.name_of(snapshot.manifest_list()),
            summary
        ]);
        SnapshotInfo {
            id: snapshot.snapshot_id(),
            parent: snapshot.parent_snapshot_id(),
            time: DateTime::from_timestamp_millis(snapshot.timestamp_ms()).unwrap_or_default(),
            operation: snapshot.summary().operation.as_str().to_owned(),
            request: property(REQUEST_PROPERTY),
            digest: property(DIGEST_PROPERTY),
            added_rows: number("added-records"),
            total_rows: number("total-records"),
            total_files: number("total-data-files"),
            total_bytes: number("total-files-size"),
            manifest_list: self.name_of(snapshot.manifest_list()),
            record: Digest::of(record.to_string()),
        }
    }

    pub(crate) fn prepare_append(
        &self,
        folder: &str,
        files: &[DataFile],
        properties: &[(&str, String)],
    ) -> Result<Prepared> {
        // Below 2^53, so that the id survives JSON readers that hold every number in a float.
        let id = (uuid::Uuid::new_v4().as_u64_pair().1 & ((1 << 53) - 1)).max(1).cast_signed();
        let (parent, sequence_number) = (self.main(), self.metadata.next_sequence_number());
        let (manifest_name, list_name) =
            (format!("metadata/{folder}/{id}-m0.avro"), format!("metadata/{folder}/snap-{id}.avro"));
        let metadata_folder = self.path(&format!("metadata/{folder}"));
        durable::create_folder(&metadata_folder)?;

        let inherited = self.manifests(parent)?;
        let write = async {
            let (schema, spec) =
                (self.metadata.current_schema().clone(), PartitionSpec::clone(self.metadata.default_partition_spec()));
            let mut manifest =
                ManifestWriterBuilder::new(self.io.new_output(self.uri(&manifest_name))?, Some(id), schema, spec)
                    .build_v2_data();
            // A negative sequence number is left out, and readers then take the snapshot's.
            files.iter().try_for_each(|file| manifest.add_file(file.clone(), -1))?;
            let added = Some(manifest.write_manifest_file().await?).filter(|_| !files.is_empty());
            let mut list = ManifestListWriter::v2(
                self.io.new_output(self.uri(&list_name))?.writer().await?,
                id,
                parent,
                sequence_number,
            );
            list.add_manifests(added.into_iter().chain(inherited))?;
            list.close().await
        };
        self.runtime.block_on(write).or_fault(format_args!("cannot write the manifests of {}", self.name))?;
        let (manifest, manifest_list) = (self.sync(&manifest_name)?, self.sync(&list_name)?);
        durable::sync_folder(&metadata_folder)?;

        let mut summary = self.append_summary(files);
        summary.extend(properties.iter().map(|(key, value)| ((*key).to_owned(), value.clone())));
        let snapshot = Snapshot::builder()
            .with_snapshot_id(id)
            .with_parent_snapshot_id(parent)
            .with_sequence_number(sequence_number)
            .with_timestamp_ms(Utc::now().timestamp_millis())
            .with_manifest_list(self.uri(&list_name))
            .with_summary(Summary { operation: Operation::Append, additional_properties: summary })
            .with_schema_id(self.metadata.current_schema_id())
            .build();
        Ok(Prepared { snapshot, manifest_list, manifest })
    }

    /// Removes the files of a snapshot that certainly was not committed.
    pub(crate) fn abandon(&self, prepared: &Prepared) -> Result<()> {
        fs_err::remove_file(self.path(&prepared.manifest.name))?;
        Ok(fs_err::remove_file(self.path(&prepared.manifest_list.name))?)
    }

    /// That this is still the same table, with main and `branch` where they are now.
    pub(crate) fn unchanged(&self, branch: &str) -> [TableRequirement; 3] {
        let stands = |name: &str| TableRequirement::RefSnapshotIdMatch {
            r#ref: name.to_owned(),
            snapshot_id: self.branch(name),
        };
        [TableRequirement::UuidMatch { uuid: self.metadata.uuid() }, stands(MAIN_BRANCH), stands(branch)]
    }

    /// The crate's own collector also spells out each partition, which are cell values.
    fn append_summary(&self, files: &[DataFile]) -> HashMap<String, String> {
        let added = [
            ("records", files.iter().map(DataFile::record_count).sum()),
            ("data-files", files.len() as u64),
            ("files-size", files.iter().map(DataFile::file_size_in_bytes).sum()),
            ("delete-files", 0),
            ("position-deletes", 0),
            ("equality-deletes", 0),
        ];
        let mut summary = HashMap::new();
        for (position, (what, added)) in added.into_iter().enumerate() {
            let total = format!("total-{what}");
            let before = match self.metadata.current_snapshot() {
                Some(parent) => {
                    parent.summary().additional_properties.get(&total).and_then(|total| total.parse::<u64>().ok())
                }
                None => Some(0),
            };
            summary.extend(before.map(|before| (total, before.saturating_add(added).to_string())));
            summary.extend((position < 3).then(|| (format!("added-{what}"), added.to_string())));
        }
        summary
    }

    /// The crate's local storage does not sync everything that it writes.
    fn sync(&self, name: &str) -> Result<FileDigest> {
        fs_err::File::open(self.path(name))?.sync_all()?;
        self.digest_of(name)
    }

    pub(crate) fn digest_of(&self, name: &str) -> Result<FileDigest> {
        Ok(FileDigest::of(name, &fs_err::read(self.path(name))?))
    }
}

impl Prepared {
    /// Adds the snapshot, and points `branch` at it.
    pub fn updates(&self, branch: &str) -> Vec<TableUpdate> {
        let reference =
            SnapshotReference::new(self.snapshot.snapshot_id(), SnapshotRetention::branch(None, None, None));
        vec![
            TableUpdate::AddSnapshot { snapshot: self.snapshot.clone() },
            TableUpdate::SetSnapshotRef { ref_name: branch.to_owned(), reference },
        ]
    }
}
