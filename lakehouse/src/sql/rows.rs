//! Table files as a DataFusion table. iceberg-datafusion's provider is not used: it drops casts from the filters
//! that it pushes down, and it cannot read files that no snapshot knows yet.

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

use iceberg::spec::{DataContentType, ManifestFile, PrimitiveType};
use icelock_trust::{Context, Error, Result};

use super::names::folded;
use crate::bounds::may_overlap;
use crate::read::{Batches, Share};
use crate::{Stored, Table, Written, types};

/// Some columns of some of a table's files. They are read by field id under the table's present schema,
/// so a column that was added since a file was written reads as null.
#[derive(Debug, Clone)]
pub struct Rows {
    pub(super) table: Table,
    pub(super) files: Vec<Stored>,
    /// One that has all the files, where that is known.
    pub(super) snapshot: Option<i64>,
    pub(super) field_ids: Vec<i32>,
    schema: SchemaRef,
    share: Share,
}

impl Table {
    /// The rows of a snapshot, or none. An export pins its snapshot here.
    pub fn rows(&self, snapshot: Option<i64>) -> Result<Rows> {
        Ok(self.rows_of(self.live_files(snapshot)?)?.within(snapshot))
    }

    /// The rows of several snapshots, in parts, each with which of the snapshots have its files.
    pub fn rows_by_presence(&self, snapshots: &[i64]) -> Result<Vec<(Vec<bool>, Rows)>> {
        let mut manifests = BTreeMap::<String, (ManifestFile, Vec<bool>)>::new();
        for (place, snapshot) in snapshots.iter().enumerate() {
            for listed in self.manifests(Some(*snapshot))? {
                manifests
                    .entry(listed.manifest_path.clone())
                    .or_insert_with(|| (listed, vec![false; snapshots.len()]))
                    .1[place] = true;
            }
        }
        let manifests = Vec::from_iter(manifests.into_values());
        let read = |some: &[(ManifestFile, _)]| {
            some.iter().map(|(listed, _)| self.entries(listed)).collect::<Result<Vec<_>>>()
        };
        let share = manifests.len().div_ceil(*crate::CORES).max(16);
        let entries = std::thread::scope(|scope| {
            let readers = Vec::from_iter(manifests.chunks(share).map(|some| scope.spawn(|| read(some))));
            readers
                .into_iter()
                .map(|reader| reader.join().map_err(|_| Error::fault("cannot read an Iceberg manifest"))?)
                .collect::<Result<Vec<_>>>()
        })?;
        let mut files = BTreeMap::<String, (Vec<bool>, Stored)>::new();
        for ((_, presence), entries) in manifests.iter().zip(entries.into_iter().flatten()) {
            for file in entries {
                let (known, _) = files.entry(file.uri().to_owned()).or_insert((presence.clone(), file));
                known.iter_mut().zip(presence).for_each(|(known, is_in)| *known |= is_in);
            }
        }
        let mut parts = BTreeMap::<_, Vec<_>>::new();
        files.into_values().for_each(|(presence, file)| parts.entry(presence).or_default().push(file));
        let smallest = |presence: &[bool]| {
            let having = snapshots.iter().zip(presence).filter(|(_, is_in)| **is_in).map(|(id, _)| *id);
            having.min_by_key(|id| self.snapshot_info(*id).and_then(|snapshot| snapshot.total_files))
        };
        parts
            .into_iter()
            .map(|(presence, files)| Ok((presence.clone(), self.rows_of(files)?.within(smallest(&presence)))))
            .collect()
    }

    pub fn written_rows(&self, written: &Written) -> Result<Rows> {
        self.rows_of(written.files.clone())
    }

    pub(crate) fn rows_of(&self, files: Vec<Stored>) -> Result<Rows> {
        if files.iter().any(|stored| stored.file.content_type() != DataContentType::Data) {
            return Err(Error::invalid(format!(
                "{} has delete files, which icelock neither writes nor reads",
                self.name
            ))
            .hint("for a feed's table, run `icelock audit verify`; have any other rewritten without them"));
        }
        let all = Rows {
            table: self.clone(),
            files,
            snapshot: None,
            field_ids: Vec::new(),
            schema: Arc::new(Schema::empty()),
            share: Share::WHOLE,
        };
        all.select(&self.columns())
    }
}

impl Rows {
    pub fn is_empty(&self) -> bool {
        self.files.is_empty()
    }

    pub fn select(&self, columns: &[String]) -> Result<Self> {
        let (mut field_ids, mut fields) = (Vec::new(), Vec::new());
        for name in columns {
            let field = self.table.metadata.current_schema().as_struct().field_by_name(name);
            let field = field.ok_or_else(|| Error::invalid(format!("{} has no column {name}", self.table.name)))?;
            let kind = match field.field_type.as_primitive_type() {
                // Queries see every integer in 64 bits, so that a price times a quantity has room.
                Some(PrimitiveType::Int) => DataType::Int64,
                Some(PrimitiveType::Uuid) => DataType::Utf8,
                _ => type_to_arrow_type(&field.field_type).or_fault(name)?,
            };
            fields.push(Field::new(folded(name), kind, !field.required));
            field_ids.push(field.id);
        }
        Ok(Self { field_ids, schema: Arc::new(Schema::new(fields)), ..self.clone() })
    }

    pub fn with(mut self, more: &Rows) -> Self {
        self.files.extend(more.files.iter().cloned());
        self.within(None)
    }

    /// Notes that this snapshot has all its files.
    pub fn within(self, snapshot: Option<i64>) -> Self {
        Self { snapshot, ..self }
    }

    /// Leaves out the files whose bounds show that they share no combination of these columns with `other`.
    pub fn overlapping(mut self, other: &Rows, columns: &[String]) -> Result<Self> {
        let key = self.select(columns)?.field_ids;
        self.files.retain(|file| other.files.iter().any(|new| may_overlap(file, new, &key)));
        Ok(self)
    }

    /// The same columns of other files.
    pub(super) fn of_files(&self, files: Vec<Stored>) -> Self {
        Self {
            table: self.table.clone(),
            files,
            snapshot: None,
            field_ids: self.field_ids.clone(),
            schema: self.schema.clone(),
            share: Share::WHOLE,
        }
    }

    /// Some of the columns, in a share for each of at most so many threads.
    pub(super) fn shared_out(&self, columns: &[usize], threads: usize) -> datafusion::error::Result<Vec<Self>> {
        let schema = Arc::new(self.schema.project(columns)?);
        let most = if self.files.iter().any(Share::is_large) { usize::MAX } else { self.files.len().max(1) };
        let shares = threads.min(most);
        let share = |number| {
            let share = Share { number, of: shares };
            Self {
                table: self.table.clone(),
                snapshot: self.snapshot,
                files: share.files(&self.files),
                share,
                field_ids: columns.iter().map(|&column| self.field_ids[column]).collect(),
                schema: schema.clone(),
            }
        };
        Ok((0..shares).map(share).collect())
    }

    fn read(&self) -> iceberg::Result<Batches> {
        let columns = self.table.metadata.current_schema().as_struct();
        self.table.batches(
            &self.files,
            &Vec::from_iter(self.field_ids.iter().filter_map(|id| columns.field_by_id(*id)).cloned()),
            self.share,
        )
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
        let all: Vec<usize> = (0..self.field_ids.len()).collect();
        let projection = projection.unwrap_or(&all);
        let schema = Arc::new(self.schema.project(projection)?);
        let shares = self.shared_out(projection, session.config().target_partitions())?;
        let shares = shares.into_iter().map(|share| Arc::new(share) as Arc<dyn PartitionStream>);
        Ok(Arc::new(StreamingTableExec::try_new(schema, shares.collect(), None, [], false, limit)?))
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
            let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
            let columns = batch
                .columns()
                .iter()
                .zip(schema.fields())
                .map(|(column, field)| types::queried(column, field.data_type()))
                .collect::<Result<_, _>>()?;
            Ok(RecordBatch::try_new_with_options(schema.clone(), columns, &options)?)
        });
        Box::pin(RecordBatchStreamAdapter::new(self.schema.clone(), batches))
    }
}
