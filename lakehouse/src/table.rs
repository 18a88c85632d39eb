use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use iceberg::io::FileIO;
use iceberg::spec::{DataFile, Manifest, ManifestFile, ManifestList, SnapshotRef, TableMetadata};
use icelock_site::TableName;
use icelock_trust::{Context, Digest, Error, FileDigest, Result, Task, refuse_newer};
use serde::de::IgnoredAny;
use tokio::runtime::Handle;

pub(crate) const FORMAT_PROPERTY: &str = "icelock.format-version";
pub(crate) const LABEL_PROPERTY: &str = "icelock.label";
pub(crate) const FORMAT: i64 = 1;

/// One version of a table's metadata.
#[derive(Debug, Clone)]
pub struct Table {
    pub name: TableName,
    pub(crate) metadata: Arc<TableMetadata>,
    /// The metadata file. `None` for a table that is not in the catalog yet.
    pub(crate) pointer: Option<String>,
    pub(crate) io: FileIO,
    pub(crate) runtime: Handle,
}

impl Table {
    pub(crate) fn new(name: &TableName, metadata: TableMetadata, pointer: Option<String>, runtime: &Handle) -> Self {
        Self {
            name: name.clone(),
            metadata: Arc::new(metadata),
            pointer,
            io: FileIO::new_with_fs(),
            runtime: runtime.clone(),
        }
    }

    pub(crate) fn parse(name: &TableName, json: &[u8], pointer: String, runtime: &Handle) -> Result<Self> {
        let metadata: TableMetadata = serde_json::from_slice(json).or_fault(format_args!("cannot read {pointer}"))?;
        require_distinct_ids(json, &metadata).map_err(|error| error.at(&pointer))?;
        let format = metadata.properties().get(FORMAT_PROPERTY).and_then(|format| format.parse().ok());
        refuse_newer(format_args!("the table {name}"), format.unwrap_or(FORMAT), FORMAT)?;
        Ok(Self::new(name, metadata, Some(pointer), runtime))
    }

    pub fn location(&self) -> &str {
        self.metadata.location()
    }

    pub fn main(&self) -> Option<i64> {
        self.metadata.current_snapshot_id()
    }

    pub fn branch(&self, name: &str) -> Option<i64> {
        self.metadata.snapshot_for_ref(name).map(|snapshot| snapshot.snapshot_id())
    }

    /// The snapshot of a tag, or of any other reference that is not one of our staging branches.
    pub fn hold(&self, name: &str) -> Option<i64> {
        self.branch(name).filter(|_| !name.starts_with("staging_"))
    }

    pub fn has_snapshot(&self, id: i64) -> bool {
        self.metadata.snapshot_by_id(id).is_some()
    }

    pub fn columns(&self) -> Vec<String> {
        self.metadata.current_schema().as_struct().fields().iter().map(|field| field.name.clone()).collect()
    }

    /// Changes with anything that changes what the same files mean: the table's identity, label, columns or partitioning.
    pub fn shape(&self) -> Digest {
        let metadata = &self.metadata;
        let label = metadata.properties().get(LABEL_PROPERTY).cloned().unwrap_or_default();
        let mut lines = vec![format!(
            "table {} {} {} {label}",
            metadata.uuid(),
            metadata.current_schema_id(),
            metadata.default_partition_spec_id()
        )];
        for schema in metadata.schemas_iter() {
            for field in schema.as_struct().fields() {
                lines.push(format!("column {} {}", schema.schema_id(), crate::types::spelt(field, true)));
            }
        }
        for spec in metadata.partition_specs_iter() {
            for (position, field) in spec.fields().iter().enumerate() {
                lines.push(format!(
                    "partition {} {position} {} {} {}",
                    spec.spec_id(),
                    field.field_id,
                    field.source_id,
                    field.transform
                ));
            }
        }
        lines.sort();
        Digest::of(lines.join("\n"))
    }

    /// What is wrong with a file that the ledger recorded, if anything.
    pub fn damage(&self, file: &FileDigest, task: &Task) -> Result<Option<String>> {
        let path = self.path(&file.name);
        if fs_err::metadata(&path).is_err_and(|error| error.kind() == ErrorKind::NotFound) {
            return Ok(Some("is missing".to_owned()));
        }
        let found = Digest::of_file(&path, task)?;
        Ok((found != file.digest)
            .then(|| format!("was altered: its digest is {}, not {}", found.short(), file.digest.short())))
    }

    /// The names of the data and delete files that a reader of this snapshot uses.
    pub fn file_names(&self, snapshot: i64) -> Result<Vec<String>> {
        Ok(self.live_files(Some(snapshot))?.iter().map(|file| self.name_of(file.file_path())).collect())
    }

    pub(crate) fn live_files(&self, snapshot: Option<i64>) -> Result<Vec<DataFile>> {
        let mut files = Vec::new();
        for listed in self.manifests(snapshot)? {
            files.extend(live_entries(&fs_err::read(local_path(&listed.manifest_path))?)?);
        }
        Ok(files)
    }

    pub(crate) fn manifests(&self, snapshot: Option<i64>) -> Result<Vec<ManifestFile>> {
        let Some(snapshot) = snapshot else { return Ok(Vec::new()) };
        let location = self.snapshot(snapshot)?.manifest_list();
        let list =
            ManifestList::parse_with_version(&fs_err::read(local_path(location))?, self.metadata.format_version());
        Ok(list.or_fault(format_args!("cannot read {location}"))?.entries().to_vec())
    }

    pub(crate) fn snapshot(&self, id: i64) -> Result<&SnapshotRef> {
        self.metadata.snapshot_by_id(id).ok_or_else(|| Error::fault(format!("{} has no snapshot {id}", self.name)))
    }

    /// For a name relative to the table's location.
    pub(crate) fn path(&self, name: &str) -> PathBuf {
        local_path(self.location()).join(name)
    }

    pub(crate) fn uri(&self, name: &str) -> String {
        format!("{}/{name}", self.location())
    }

    pub(crate) fn name_of(&self, uri: &str) -> String {
        uri.strip_prefix(&self.uri("")).unwrap_or(uri).to_owned()
    }
}

/// Where an id stands twice, the iceberg crate takes the last and other engines the first,
/// so they would read another table than the one that we checked.
fn require_distinct_ids(json: &[u8], parsed: &TableMetadata) -> Result<()> {
    #[derive(serde::Deserialize, Default)]
    #[serde(default, rename_all = "kebab-case")]
    struct Lists {
        snapshots: Vec<IgnoredAny>,
        schemas: Vec<IgnoredAny>,
        partition_specs: Vec<IgnoredAny>,
    }
    let written: Lists = serde_json::from_slice(json).or_fault("cannot read the metadata")?;
    if written.snapshots.len() > parsed.snapshots().len()
        || written.schemas.len() > parsed.schemas_iter().len()
        || written.partition_specs.len() > parsed.partition_specs_iter().len()
    {
        return Err(
            Error::fault("a snapshot, schema or partition spec stands twice").hint("restore the table from a backup")
        );
    }
    Ok(())
}

pub(crate) fn live_entries(manifest: &[u8]) -> Result<Vec<DataFile>> {
    let manifest = Manifest::parse_avro(manifest).or_fault("cannot read an Iceberg manifest")?;
    Ok(manifest.entries().iter().filter(|entry| entry.is_alive()).map(|entry| entry.data_file().clone()).collect())
}

pub(crate) fn local_path(location: &str) -> &Path {
    Path::new(location.strip_prefix("file://").or(location.strip_prefix("file:")).unwrap_or(location))
}

pub(crate) fn location_of(path: &Path) -> Result<String> {
    // Readers take these two for the end of a URI's path, and do not undo percent-encoding.
    let plain = path.to_str().filter(|path| !path.contains(['#', '?']));
    plain.map(|path| format!("file://{path}")).ok_or_else(|| {
        Error::invalid(format!("other engines could not read a table under {}", path.display()))
            .hint("keep the site at a path that is UTF-8 and has no `#` or `?`")
    })
}
