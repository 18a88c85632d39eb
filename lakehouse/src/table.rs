use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use iceberg::TableUpdate;
use iceberg::spec::{SnapshotRef, SnapshotReference, TableMetadata};
use icelock_base::{Digest, Error, FileDigest, Result, Task, refuse_newer};
use icelock_site::TableName;
use icelock_store::Store;
use serde::de::IgnoredAny;
use tokio::runtime::Handle;

use crate::catalog::metadata_json;
use crate::commit::needs_repair;
use crate::properties::{COMMIT, FORMAT, FORMAT_VERSION, LABEL};

/// One version of a table's metadata.
#[derive(Debug, Clone)]
pub struct Table {
    pub name: TableName,
    pub(crate) metadata: Arc<TableMetadata>,
    /// The crate keeps its own list of these private.
    pub(crate) refs: Arc<BTreeMap<String, SnapshotReference>>,
    /// The metadata file. `None` for a table that is not in the catalog yet.
    pub(crate) pointer: Option<String>,
    /// Where its files lie. That is its location, except while it is being restored.
    pub files: Store,
    /// What makes it differ from the version that `pointer` names.
    pub(crate) changes: Arc<[TableUpdate]>,
    pub(crate) runtime: Handle,
}

/// What the iceberg crate does not tell of the metadata.
#[derive(serde::Deserialize, Default)]
#[serde(default, rename_all = "kebab-case")]
struct Lists {
    snapshots: Vec<IgnoredAny>,
    schemas: Vec<IgnoredAny>,
    partition_specs: Vec<IgnoredAny>,
    refs: Option<BTreeMap<String, SnapshotReference>>,
}

impl Table {
    pub(crate) fn new(name: &TableName, metadata: TableMetadata, files: Store, runtime: &Handle) -> Self {
        let (metadata, runtime) = (Arc::new(metadata), runtime.clone());
        Self {
            name: name.clone(),
            metadata,
            refs: Arc::default(),
            pointer: None,
            files,
            changes: Arc::default(),
            runtime,
        }
    }

    /// Another version of the same table.
    pub(crate) fn version(&self, json: &[u8], pointer: Option<String>) -> Result<Self> {
        Self::parse(&self.name, json, pointer, |_| Ok(self.files.clone()), &self.runtime)
    }

    /// `files` is given its location.
    pub(crate) fn parse(
        name: &TableName,
        json: &[u8],
        pointer: Option<String>,
        files: impl FnOnce(&str) -> Result<Store>,
        runtime: &Handle,
    ) -> Result<Self> {
        let failed = format!("cannot read {}", pointer.clone().unwrap_or_else(|| format!("the metadata of {name}")));
        let damaged = |cause: &dyn std::fmt::Display| needs_repair(name, format!("{failed}: {cause}"));
        let json = metadata_json(json).map_err(|error| error.at(&failed))?;
        let metadata: TableMetadata = serde_json::from_slice(&json).map_err(|cause| damaged(&cause))?;
        let written: Lists = serde_json::from_slice(&json).map_err(|cause| damaged(&cause))?;
        if has_repeated_ids(&written, &metadata) {
            return Err(damaged(&"a snapshot, schema or partition spec stands twice"));
        }
        let format = metadata.properties().get(FORMAT).and_then(|format| format.parse().ok());
        refuse_newer(format_args!("the table {name}"), format.unwrap_or(FORMAT_VERSION), FORMAT_VERSION)?;
        let files = files(metadata.location())?;
        Ok(Self { refs: written.refs.unwrap_or_default().into(), pointer, ..Self::new(name, metadata, files, runtime) })
    }

    /// Otherwise another engine keeps it.
    pub fn is_ours(&self) -> bool {
        self.property(FORMAT).is_some()
    }

    /// Nothing is staged on it, and nothing has ever been decided for it.
    pub fn is_unused(&self) -> bool {
        self.metadata.snapshots().len() == 0 && self.property(COMMIT).is_none()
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

    /// Each name that a column once had and that none has now, with the name that it has.
    pub fn former_names(&self) -> BTreeMap<String, String> {
        let (now, taken) = (
            self.metadata.current_schema().as_struct(),
            Vec::from_iter(self.columns().iter().map(|name| name.to_lowercase())),
        );
        let earlier = self.metadata.schemas_iter().flat_map(|schema| schema.as_struct().fields());
        let earlier = earlier.filter(|field| !taken.contains(&field.name.to_lowercase()));
        earlier.filter_map(|field| Some((field.name.to_lowercase(), now.field_by_id(field.id)?.name.clone()))).collect()
    }

    pub fn columns(&self) -> Vec<String> {
        self.metadata.current_schema().as_struct().fields().iter().map(|field| field.name.clone()).collect()
    }

    /// Changes with anything that changes what the same files mean: the table's identity, label, columns or partitioning.
    pub fn shape(&self) -> Digest {
        let current = [self.metadata.current_schema_id(), self.metadata.default_partition_spec_id()];
        self.shape_when(self.property(LABEL).unwrap_or_default(), current, [i32::MAX; 2])
    }

    /// As it was when these were the ids of its schema and its partition spec, and of the `newest` of each.
    pub(crate) fn shape_when(&self, label: &str, [schema, spec]: [i32; 2], newest: [i32; 2]) -> Digest {
        let metadata = &self.metadata;
        let mut lines = vec![format!("table {} {schema} {spec} {label}", metadata.uuid())];
        for schema in metadata.schemas_iter().filter(|schema| schema.schema_id() <= newest[0]) {
            for field in schema.as_struct().fields() {
                lines.push(format!("column {} {}", schema.schema_id(), crate::types::describe_field(field, true)));
            }
        }
        for spec in metadata.partition_specs_iter().filter(|spec| spec.spec_id() <= newest[1]) {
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
        let Some(found) = self.files.digest(&file.name, task)? else { return Ok(Some("is missing".to_owned())) };
        Ok((found != file.digest)
            .then(|| format!("was altered: its digest is {}, not {}", found.short(), file.digest.short())))
    }

    pub(crate) fn snapshot(&self, id: i64) -> Result<&SnapshotRef> {
        self.metadata.snapshot_by_id(id).ok_or_else(|| Error::fault(format!("{} has no snapshot {id}", self.name)))
    }

    pub(crate) fn read_uri(&self, uri: &str) -> Result<Vec<u8>> {
        match (uri.strip_prefix(&self.uri("")), self.files.locate(uri)) {
            (Some(name), _) => self
                .files
                .find(name)?
                .ok_or_else(|| needs_repair(&self.name, format!("{name} of {} is missing", self.name))),
            (None, Some((bucket, key))) => bucket.read(&key),
            (None, None) => Ok(fs_err::read(local_path(uri))?),
        }
    }

    pub(crate) fn uri(&self, name: &str) -> String {
        format!("{}/{name}", self.location().trim_end_matches('/'))
    }

    pub(crate) fn name_of(&self, uri: &str) -> String {
        uri.strip_prefix(&self.uri("")).unwrap_or(uri).to_owned()
    }
}

/// Where an id stands twice, the iceberg crate takes the last and other engines the first,
/// so they would read another table than the one that we checked.
fn has_repeated_ids(written: &Lists, parsed: &TableMetadata) -> bool {
    written.snapshots.len() > parsed.snapshots().len()
        || written.schemas.len() > parsed.schemas_iter().len()
        || written.partition_specs.len() > parsed.partition_specs_iter().len()
}

pub(crate) fn local_path(location: &str) -> &Path {
    Path::new(location.strip_prefix("file://").or(location.strip_prefix("file:")).unwrap_or(location))
}

pub(crate) fn location_of(files: &Store) -> Result<String> {
    let Some(path) = files.folder() else { return Ok(files.to_string()) };
    // Readers take these two for the end of a URI's path, and do not undo percent-encoding.
    let plain = path.to_str().filter(|path| !path.contains(['#', '?']));
    plain.map(|path| format!("file://{path}")).ok_or_else(|| {
        Error::invalid(format!("other engines could not read a table under {}", path.display()))
            .hint("keep the site at a path that is UTF-8 and has no `#` or `?`")
    })
}
