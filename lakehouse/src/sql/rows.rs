//! Presents a table's files as a DataFusion table. iceberg-datafusion's provider is not used: it
//! drops casts from the filters that it pushes down, and it cannot read files that no snapshot
//! knows yet.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::error::DataFusionError;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{Expr, TableType};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use futures::{StreamExt, TryStreamExt, stream};
use iceberg::arrow::type_to_arrow_type;
use iceberg::spec::NestedFieldRef;
use iceberg::spec::{ManifestFile, PrimitiveType};
use icelock_base::{Context, Error, Result};

use super::names::fold_case;
use crate::manifests::lists_delete_files;
use crate::overlap::may_overlap;
use crate::read::{Batches, Share};
use crate::stored_file::FileVersion;
use crate::{StoredFile, Table, Written, types};

/// Some columns of some of a table's files. They are read by field id under the table's present
/// schema, so a column that was added since a file was written reads as null.
#[derive(Debug, Clone)]
pub struct Rows {
    pub(super) table: Table,
    pub(super) files: Vec<StoredFile>,
    /// A snapshot that has all the files, if one is known.
    pub(super) snapshot: Option<i64>,
    pub(super) field_ids: Vec<i32>,
    schema: SchemaRef,
    share: Share,
}

/// A manifest that some of several snapshots list.
struct ListedManifest {
    file: ManifestFile,
    /// One flag for each of the snapshots, which says whether it lists the manifest.
    presence: Vec<bool>,
}

impl Table {
    /// Returns the rows of a snapshot, or no rows if none is given. An export pins its snapshot
    /// here.
    pub fn rows(&self, snapshot: Option<i64>) -> Result<Rows> {
        let rows = self.rows_of(self.live_files(snapshot)?)?;
        Ok(rows.in_snapshot(snapshot))
    }

    /// Returns the rows of several snapshots in parts. Each part comes with a flag for each
    /// snapshot, which says whether that snapshot has the part's files.
    pub fn rows_by_presence(&self, snapshots: &[i64]) -> Result<Vec<(Vec<bool>, Rows)>> {
        let manifests = self.manifests_with_presence(snapshots)?;

        let mut listings: Vec<(Vec<bool>, Vec<StoredFile>)> = Vec::new();
        if manifests
            .iter()
            .any(|manifest| lists_delete_files(&manifest.file))
        {
            // A manifest then stands for other rows in each snapshot.
            for (position, snapshot) in snapshots.iter().enumerate() {
                let presence = (0..snapshots.len()).map(|other| other == position);
                listings.push((presence.collect(), self.live_files(Some(*snapshot))?));
            }
        } else {
            let files_by_manifest = self.read_manifests_in_parallel(&manifests)?;
            let presences = manifests.into_iter().map(|manifest| manifest.presence);
            listings.extend(presences.zip(files_by_manifest));
        }

        // A file can be in several listings, and is in each snapshot that has any of them.
        let mut files = BTreeMap::<FileVersion<'_>, (Vec<bool>, &StoredFile)>::new();
        for (listed_in, listed_files) in &listings {
            for file in listed_files {
                let (presence, _) = files
                    .entry(file.version())
                    .or_insert((listed_in.clone(), file));
                for (has_file, has_listing) in presence.iter_mut().zip(listed_in) {
                    *has_file |= *has_listing;
                }
            }
        }

        let mut files_by_presence = BTreeMap::<Vec<bool>, Vec<StoredFile>>::new();
        for (presence, file) in files.into_values() {
            files_by_presence
                .entry(presence)
                .or_default()
                .push(file.clone());
        }

        let mut parts = Vec::new();
        for (presence, files) in files_by_presence {
            let rows = self
                .rows_of(files)?
                .in_snapshot(self.smallest_snapshot(snapshots, &presence));
            parts.push((presence, rows));
        }
        Ok(parts)
    }

    /// Returns each manifest of these snapshots once.
    fn manifests_with_presence(&self, snapshots: &[i64]) -> Result<Vec<ListedManifest>> {
        let mut by_path = BTreeMap::<String, ListedManifest>::new();
        for (position, snapshot) in snapshots.iter().enumerate() {
            for file in self.manifests(Some(*snapshot))? {
                let manifest = by_path
                    .entry(file.manifest_path.clone())
                    .or_insert_with(|| ListedManifest {
                        file,
                        presence: vec![false; snapshots.len()],
                    });
                manifest.presence[position] = true;
            }
        }
        Ok(by_path.into_values().collect())
    }

    /// Returns the data files of each manifest, in the order of the manifests.
    fn read_manifests_in_parallel(
        &self,
        manifests: &[ListedManifest],
    ) -> Result<Vec<Vec<StoredFile>>> {
        let read = |chunk: &[ListedManifest]| -> Result<Vec<Vec<StoredFile>>> {
            chunk
                .iter()
                .map(|manifest| self.entries(&manifest.file))
                .collect()
        };
        let per_thread = manifests.len().div_ceil(*icelock_columns::CORES).max(16);

        std::thread::scope(|scope| {
            let readers = Vec::from_iter(
                manifests
                    .chunks(per_thread)
                    .map(|chunk| scope.spawn(move || read(chunk))),
            );
            let mut files_by_manifest = Vec::new();
            for reader in readers {
                let outcome = reader
                    .join()
                    .map_err(|_| Error::fault("cannot read an Iceberg manifest"))?;
                files_by_manifest.extend(outcome?);
            }
            Ok(files_by_manifest)
        })
    }

    /// Returns the snapshot with the fewest files, among those whose flag is set in `presence`.
    fn smallest_snapshot(&self, snapshots: &[i64], presence: &[bool]) -> Option<i64> {
        let present = snapshots
            .iter()
            .zip(presence)
            .filter(|(_, is_present)| **is_present)
            .map(|(id, _)| *id);
        present.min_by_key(|id| {
            self.snapshot_info(*id)
                .and_then(|snapshot| snapshot.total_files)
        })
    }

    /// Returns the rows of files that are in no snapshot yet. That includes any rows that only
    /// remove their key.
    pub fn written_rows(&self, written: &Written) -> Result<Rows> {
        self.rows_of(written.files.clone())
    }

    /// Returns the rows of these files, with all columns. Fails if any of them is a delete file.
    pub(crate) fn rows_of(&self, files: Vec<StoredFile>) -> Result<Rows> {
        if !files.iter().all(StoredFile::is_data) {
            return Err(Error::invalid(format!(
                "{} has another engine's delete files, which only `icelock sql` and the readers' catalog apply",
                self.name
            ))
            .hint(
                "for a feed's table, run `icelock audit verify`; have any other rewritten \
                 without them",
            ));
        }

        let without_columns = Rows {
            table: self.clone(),
            files,
            snapshot: None,
            field_ids: Vec::new(),
            schema: Arc::new(Schema::empty()),
            share: Share::WHOLE,
        };
        without_columns.select(&self.columns())
    }
}

impl Rows {
    pub fn is_empty(&self) -> bool {
        self.files.is_empty()
    }

    /// Returns the same rows with exactly these columns of the table.
    pub fn select(&self, columns: &[String]) -> Result<Self> {
        let mut field_ids = Vec::new();
        let mut fields = Vec::new();
        for name in columns {
            let field = self
                .table
                .metadata
                .current_schema()
                .as_struct()
                .field_by_name(name);
            let field = field.ok_or_else(|| {
                Error::invalid(format!("{} has no column {name}", self.table.name))
            })?;
            let kind = match field.field_type.as_primitive_type() {
                // Queries see every integer in 64 bits, so that a price times a quantity has room.
                Some(PrimitiveType::Int) => DataType::Int64,
                Some(PrimitiveType::Uuid) => DataType::Utf8,
                _ => type_to_arrow_type(&field.field_type).or_fault(name)?,
            };
            fields.push(Field::new(fold_case(name), kind, !field.required));
            field_ids.push(field.id);
        }
        Ok(Self {
            field_ids,
            schema: Arc::new(Schema::new(fields)),
            ..self.clone()
        })
    }

    /// Adds the files of `more`.
    pub fn with(mut self, more: &Rows) -> Self {
        self.files.extend(more.files.iter().cloned());
        self.in_snapshot(None)
    }

    /// Notes that this snapshot has all the files.
    pub fn in_snapshot(self, snapshot: Option<i64>) -> Self {
        Self { snapshot, ..self }
    }

    /// Leaves out rows that cannot have, in these columns, the values of any row of `other` in
    /// `other_columns`. Rows whose values are all null may be left out too. Only the built-in engine
    /// reads the result as it is meant.
    pub fn overlapping(
        mut self,
        columns: &[String],
        other: &Rows,
        other_columns: &[String],
    ) -> Result<Self> {
        let key = self.select(columns)?.fields();
        let other_key = other.select(other_columns)?.fields();
        if self.table.name == other.table.name && key == other_key {
            let ids = Vec::from_iter(key.iter().map(|field| field.id));
            self.files
                .retain(|file| other.files.iter().any(|new| may_overlap(file, new, &ids)));
        }

        // Equal values of different types may have different hashes.
        let mut pairs = key.iter().zip(&other_key);
        let are_comparable = pairs.all(|(own, other)| own.field_type == other.field_type);
        if self.is_empty() || !are_comparable || !self.table.is_ours() {
            return Ok(self);
        }
        if let Some(keys) = other.table.keys_in(&other.files, &other_key)? {
            for file in &mut self.files {
                *file = self.table.narrow_to_keys(file, &key, &keys)?;
            }
            self.files.retain(|file| file.rows() > 0);
        }
        Ok(self.in_snapshot(None))
    }

    /// Returns the same columns of other files.
    pub(super) fn with_files(&self, files: Vec<StoredFile>) -> Self {
        Self {
            table: self.table.clone(),
            files,
            snapshot: None,
            field_ids: self.field_ids.clone(),
            schema: self.schema.clone(),
            share: Share::WHOLE,
        }
    }

    /// Selects columns by position, and splits the rows into a share for each of at most `threads`
    /// threads.
    pub(super) fn split_for_threads(
        &self,
        columns: &[usize],
        threads: usize,
    ) -> datafusion::error::Result<Vec<Self>> {
        let schema = Arc::new(self.schema.project(columns)?);
        // Only a large file is split between threads.
        let has_large_file = self.files.iter().any(Share::is_large);
        let count = if has_large_file {
            threads
        } else {
            threads.min(self.files.len().max(1))
        };

        let mut shares = Vec::with_capacity(count);
        for number in 0..count {
            let share = Share {
                number,
                readers: count,
            };
            shares.push(Self {
                table: self.table.clone(),
                snapshot: self.snapshot,
                files: share.files(&self.files),
                share,
                field_ids: columns
                    .iter()
                    .map(|&column| self.field_ids[column])
                    .collect(),
                schema: schema.clone(),
            });
        }
        Ok(shares)
    }

    fn fields(&self) -> Vec<NestedFieldRef> {
        let columns = self.table.metadata.current_schema().as_struct();
        let fields = self
            .field_ids
            .iter()
            .filter_map(|id| columns.field_by_id(*id));
        fields.cloned().collect()
    }

    fn read(&self) -> iceberg::Result<Batches> {
        self.table.batches(&self.files, &self.fields(), self.share)
    }
}

#[async_trait]
impl TableProvider for Rows {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        _filters: &[Expr],
        limit: Option<usize>,
    ) -> datafusion::error::Result<Arc<dyn ExecutionPlan>> {
        let all_columns: Vec<usize> = (0..self.field_ids.len()).collect();
        let projection = projection.unwrap_or(&all_columns);
        let schema = Arc::new(self.schema.project(projection)?);

        let shares = self.split_for_threads(projection, session.config().target_partitions())?;
        streaming_plan(schema, shares, limit)
    }
}

impl PartitionStream for Rows {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _context: Arc<TaskContext>) -> SendableRecordBatchStream {
        let schema = self.schema.clone();
        let batches = stream::iter([self.read()]).try_flatten().map(move |batch| {
            let batch = batch.map_err(|cause| DataFusionError::External(cause.into()))?;
            to_query_batch(&batch, &schema)
        });
        Box::pin(RecordBatchStreamAdapter::new(self.schema.clone(), batches))
    }
}

/// Returns a plan that reads each partition on a thread of its own, in no particular order.
pub(super) fn streaming_plan(
    schema: SchemaRef,
    partitions: Vec<impl PartitionStream + 'static>,
    limit: Option<usize>,
) -> datafusion::error::Result<Arc<dyn ExecutionPlan>> {
    let streams = partitions
        .into_iter()
        .map(|partition| Arc::new(partition) as Arc<dyn PartitionStream>)
        .collect();
    let plan = StreamingTableExec::try_new(schema, streams, None, [], false, limit)?;
    Ok(Arc::new(plan))
}

/// Converts stored rows to the types and names that queries see.
fn to_query_batch(
    batch: &RecordBatch,
    schema: &SchemaRef,
) -> datafusion::error::Result<RecordBatch> {
    let mut columns = Vec::with_capacity(batch.num_columns());
    for (column, field) in batch.columns().iter().zip(schema.fields()) {
        columns.push(types::to_query_type(column, field.data_type())?);
    }

    // A query may read no column at all, so the batch has to be told its length.
    let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
    Ok(RecordBatch::try_new_with_options(
        schema.clone(),
        columns,
        &options,
    )?)
}
