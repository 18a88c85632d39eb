//! The [`Table`] type, which is one version of a table's metadata, and the basic questions that it
//! answers.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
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
use crate::types::describe_field;

/// One version of a table's metadata.
#[derive(Debug, Clone)]
pub struct Table {
    pub name: TableName,
    pub(crate) metadata: Arc<TableMetadata>,
    /// The branches and tags, by name. The iceberg crate keeps its own list of them private.
    pub(crate) refs: Arc<BTreeMap<String, SnapshotReference>>,
    /// The URI of the metadata file, or `None` for a table that is not in the catalog yet.
    pub(crate) pointer: Option<String>,
    /// Where the table's files are. That is its location, except while it is being restored.
    pub files: Store,
    /// The updates by which this version differs from the one that `pointer` names.
    pub(crate) changes: Arc<[TableUpdate]>,
    /// The folder for the [indexes of its keys](crate::key_index), if it may have any.
    pub(crate) index_folder: Option<PathBuf>,
    pub(crate) runtime: Handle,
}

/// The ids of a schema and of a partition spec.
#[derive(Clone, Copy)]
pub(crate) struct LayoutIds {
    pub schema: i32,
    pub spec: i32,
}

/// The parts of a metadata file, as it was written, that the iceberg crate does not reveal.
#[derive(serde::Deserialize, Default)]
#[serde(default, rename_all = "kebab-case")]
struct RawMetadata {
    snapshots: Vec<IgnoredAny>,
    schemas: Vec<IgnoredAny>,
    partition_specs: Vec<IgnoredAny>,
    refs: Option<BTreeMap<String, SnapshotReference>>,
}

impl Table {
    /// Returns a table that has no branches or tags, and is in no catalog.
    pub(crate) fn new(
        name: &TableName,
        metadata: TableMetadata,
        files: Store,
        runtime: &Handle,
    ) -> Self {
        Self {
            name: name.clone(),
            metadata: Arc::new(metadata),
            refs: Arc::default(),
            pointer: None,
            files,
            changes: Arc::default(),
            index_folder: None,
            runtime: runtime.clone(),
        }
    }

    /// Parses another version of the same table.
    pub(crate) fn parse_version(&self, json: &[u8], pointer: Option<String>) -> Result<Self> {
        let parsed = Self::parse(
            &self.name,
            json,
            pointer,
            |_| Ok(self.files.clone()),
            &self.runtime,
        )?;
        Ok(Self {
            index_folder: self.index_folder.clone(),
            ..parsed
        })
    }

    /// Parses a metadata file. `store_for` is given the table's location, and returns where its
    /// files are.
    pub(crate) fn parse(
        name: &TableName,
        json: &[u8],
        pointer: Option<String>,
        store_for: impl FnOnce(&str) -> Result<Store>,
        runtime: &Handle,
    ) -> Result<Self> {
        let failed = match &pointer {
            Some(pointer) => format!("cannot read {pointer}"),
            None => format!("cannot read the metadata of {name}"),
        };
        let damaged = |cause: serde_json::Error| {
            needs_repair(name, format!("{failed}: {cause}")).caused_by(cause)
        };

        let json = metadata_json(json).map_err(|error| error.at(&failed))?;
        let metadata: TableMetadata = serde_json::from_slice(&json).map_err(damaged)?;
        let raw: RawMetadata = serde_json::from_slice(&json).map_err(damaged)?;
        if has_repeated_ids(&raw, &metadata) {
            return Err(needs_repair(
                name,
                format!("{failed}: a snapshot, schema or partition spec stands twice"),
            ));
        }

        let format = metadata
            .properties()
            .get(FORMAT)
            .and_then(|format| format.parse().ok());
        refuse_newer(
            format_args!("the table {name}"),
            format.unwrap_or(FORMAT_VERSION),
            FORMAT_VERSION,
        )?;

        let files = store_for(metadata.location())?;
        let refs = Arc::new(raw.refs.unwrap_or_default());
        Ok(Self {
            refs,
            pointer,
            ..Self::new(name, metadata, files, runtime)
        })
    }

    /// Returns whether icelock keeps this table, and not another engine.
    pub fn is_ours(&self) -> bool {
        self.property(FORMAT).is_some()
    }

    /// Returns whether nothing is staged on the table, and nothing has ever been decided for it.
    pub fn is_unused(&self) -> bool {
        self.metadata.snapshots().len() == 0 && self.property(COMMIT).is_none()
    }

    /// Returns the table's identity, which another table of the same name does not have.
    pub fn uuid(&self) -> String {
        self.metadata.uuid().to_string()
    }

    /// Returns the label that the table's own properties give it.
    pub fn label(&self) -> Option<&str> {
        self.property(LABEL)
    }

    pub fn location(&self) -> &str {
        self.metadata.location()
    }

    /// Returns the id of main's snapshot, or `None` if nothing has been published.
    pub fn main(&self) -> Option<i64> {
        self.metadata.current_snapshot_id()
    }

    /// Returns the id of the snapshot that a branch, or any other reference, points at.
    pub fn branch(&self, name: &str) -> Option<i64> {
        self.metadata
            .snapshot_for_ref(name)
            .map(|snapshot| snapshot.snapshot_id())
    }

    /// Returns the id of the snapshot that a tag points at, or any other reference that is not a
    /// staging branch.
    pub fn hold(&self, name: &str) -> Option<i64> {
        if name.starts_with("staging_") {
            return None;
        }
        self.branch(name)
    }

    pub fn has_snapshot(&self, id: i64) -> bool {
        self.metadata.snapshot_by_id(id).is_some()
    }

    /// Maps each name that a column once had, and that none has now, to that column's present name.
    /// The former names are in lower case.
    pub fn former_names(&self) -> BTreeMap<String, String> {
        let current = self.metadata.current_schema().as_struct();
        let names_in_use: Vec<String> = current
            .fields()
            .iter()
            .map(|field| field.name.to_lowercase())
            .collect();

        let mut former_names = BTreeMap::new();
        for field in self
            .metadata
            .schemas_iter()
            .flat_map(|schema| schema.as_struct().fields())
        {
            let former_name = field.name.to_lowercase();
            if !names_in_use.contains(&former_name)
                && let Some(current_field) = current.field_by_id(field.id)
            {
                former_names.insert(former_name, current_field.name.clone());
            }
        }
        former_names
    }

    /// Returns the names of the columns, in order.
    pub fn columns(&self) -> Vec<String> {
        self.metadata
            .current_schema()
            .as_struct()
            .fields()
            .iter()
            .map(|field| field.name.clone())
            .collect()
    }

    /// Returns a column's field id, which outlasts a change of its name.
    pub fn field_id(&self, column: &str) -> Option<i32> {
        Some(
            self.metadata
                .current_schema()
                .as_struct()
                .field_by_name(column)?
                .id,
        )
    }

    pub(crate) fn position_of_field(&self, id: i32) -> Option<usize> {
        let fields = self.metadata.current_schema().as_struct().fields();
        fields.iter().position(|field| field.id == id)
    }

    /// Returns, for each set of columns that the table has had, those that were added since.
    pub fn columns_added_since_each_schema(&self) -> BTreeSet<Vec<String>> {
        let current = self.metadata.current_schema().as_struct().fields();
        let mut shapes = BTreeSet::new();
        for earlier in self.metadata.schemas_iter() {
            let added = current
                .iter()
                .filter(|field| earlier.field_by_id(field.id).is_none());
            shapes.insert(Vec::from_iter(added.map(|field| field.name.clone())));
        }
        shapes.remove(&Vec::new());
        shapes
    }

    /// Deletes files that no snapshot lists.
    pub fn delete_unlisted<'f>(
        &self,
        files: impl IntoIterator<Item = &'f FileDigest>,
    ) -> Result<()> {
        self.files.delete(files.into_iter().map(|file| &file.name))
    }

    /// Returns the table's shape. That is a digest of everything that decides what its files mean:
    /// the table's identity, label, columns and partitioning.
    pub fn shape(&self) -> Digest {
        let current = LayoutIds {
            schema: self.metadata.current_schema_id(),
            spec: self.metadata.default_partition_spec_id(),
        };
        let no_limit = LayoutIds {
            schema: i32::MAX,
            spec: i32::MAX,
        };
        self.shape_when(self.property(LABEL).unwrap_or_default(), current, no_limit)
    }

    /// Returns the shape that the table had when it had this label, used the `current` schema and
    /// partition spec, and had none later than `newest`.
    pub(crate) fn shape_when(&self, label: &str, current: LayoutIds, newest: LayoutIds) -> Digest {
        let metadata = &self.metadata;
        let mut lines = vec![format!(
            "table {} {} {} {label}",
            metadata.uuid(),
            current.schema,
            current.spec
        )];

        for schema in metadata
            .schemas_iter()
            .filter(|schema| schema.schema_id() <= newest.schema)
        {
            for field in schema.as_struct().fields() {
                lines.push(format!(
                    "column {} {}",
                    schema.schema_id(),
                    describe_field(field, true)
                ));
            }
        }
        for spec in metadata
            .partition_specs_iter()
            .filter(|spec| spec.spec_id() <= newest.spec)
        {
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

    /// Hashes a file that the ledger recorded, and says what is wrong with it, if anything is.
    pub fn find_damage(&self, file: &FileDigest, task: &Task) -> Result<Option<String>> {
        let Some(found) = self.files.digest(&file.name, task)? else {
            return Ok(Some("is missing".to_owned()));
        };
        if found == file.digest {
            return Ok(None);
        }
        Ok(Some(format!(
            "was altered: its digest is {}, not {}",
            found.short(),
            file.digest.short()
        )))
    }

    /// Returns a snapshot, and fails if the table does not have it.
    pub(crate) fn snapshot(&self, id: i64) -> Result<&SnapshotRef> {
        self.metadata
            .snapshot_by_id(id)
            .ok_or_else(|| Error::fault(format!("{} has no snapshot {id}", self.name)))
    }

    /// Reads a file that the metadata names. Another engine's table may name files outside its
    /// location.
    pub(crate) fn read_uri(&self, uri: &str) -> Result<Vec<u8>> {
        if let Some(name) = uri.strip_prefix(&self.uri("")) {
            let content = self.files.find(name)?;
            return content.ok_or_else(|| {
                needs_repair(&self.name, format!("{name} of {} is missing", self.name))
            });
        }
        match self.files.locate(uri) {
            Some((bucket, key)) => bucket.read(&key),
            None => Ok(fs_err::read(local_path(uri))?),
        }
    }

    /// Returns the URI of a file whose name is relative to the table's location.
    pub(crate) fn uri(&self, name: &str) -> String {
        format!("{}/{name}", self.location().trim_end_matches('/'))
    }

    /// Returns a file's name relative to the table's location, or the whole URI if the file lies
    /// elsewhere.
    pub(crate) fn relative_name(&self, uri: &str) -> String {
        uri.strip_prefix(&self.uri("")).unwrap_or(uri).to_owned()
    }
}

/// Returns whether the metadata lists a snapshot, a schema or a partition spec twice. The iceberg
/// crate then takes the last and other engines take the first, so they would read another table
/// than the one that we checked.
fn has_repeated_ids(raw: &RawMetadata, parsed: &TableMetadata) -> bool {
    raw.snapshots.len() > parsed.snapshots().len()
        || raw.schemas.len() > parsed.schemas_iter().len()
        || raw.partition_specs.len() > parsed.partition_specs_iter().len()
}

/// Returns a location without its `file:` scheme, if it has one.
pub(crate) fn local_path(location: &str) -> &Path {
    let path = location
        .strip_prefix("file://")
        .or(location.strip_prefix("file:"));
    Path::new(path.unwrap_or(location))
}

/// Returns the URI by which Iceberg's metadata names a store. Fails if other engines could not
/// follow it.
pub(crate) fn location_of(files: &Store) -> Result<String> {
    let Some(path) = files.folder() else {
        return Ok(files.to_string());
    };
    match path.to_str() {
        // Readers take either of these two characters for the end of a URI's path, and do not undo
        // percent-encoding.
        Some(text) if !text.contains(['#', '?']) => Ok(format!("file://{text}")),
        _ => Err(Error::invalid(format!(
            "other engines could not read a table under {}",
            path.display()
        ))
        .hint("keep the site at a path that is UTF-8 and has no `#` or `?`")),
    }
}
