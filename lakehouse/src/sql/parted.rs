//! The rows of several snapshots as one DataFusion table, with a column that says which of them have each row.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, Int64Array, RecordBatch, RecordBatchOptions};
use arrow::compute::filter_record_batch;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::error::DataFusionError;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{Expr, TableType};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use futures::{StreamExt, stream};
use icelock_contracts::{DELIVERY_COLUMN, RECORD_COLUMN};
use icelock_trust::Result;

use super::Rows;
use crate::Table;
use crate::presence::{Parts, Presence};
use crate::row_ids::{RowIds, Run, runs};

pub const PART_COLUMN: &str = "_icelock part";

#[derive(Debug)]
pub(super) struct Parted {
    sources: Vec<Source>,
    /// The table's columns, and then the part.
    schema: SchemaRef,
}

#[derive(Debug, Clone)]
struct Source {
    rows: Rows,
    parts: Arc<Parts>,
    /// Unless all its rows are.
    wanted: Option<Arc<RowIds>>,
}

/// What one thread reads.
#[derive(Debug)]
struct Partition {
    sources: Vec<Source>,
    schema: SchemaRef,
}

impl Parted {
    /// Also returns, for each part, which snapshots have it.
    pub fn new(table: &Table, presence: Presence) -> Result<(Self, Vec<Vec<bool>>)> {
        let Presence { parts, newest: (newest, of_newest), gone, homes } = presence;
        let rows = table.rows(Some(newest))?;
        let mut fields = TableProvider::schema(&rows).fields().to_vec();
        fields.push(Field::new(PART_COLUMN, DataType::Int64, false).into());
        let gone = Arc::new(gone);
        let mut sources = vec![Source { rows: rows.clone(), parts: of_newest.into(), wanted: None }];
        for (file, wanted) in homes {
            sources.push(Source { rows: rows.of_files(vec![file]), parts: gone.clone(), wanted: Some(wanted.into()) });
        }
        Ok((Self { sources, schema: Schema::new(fields).into() }, parts))
    }
}

#[async_trait]
impl TableProvider for Parted {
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
        let part = self.schema.fields().len() - 1;
        let mut read = projection.cloned().unwrap_or_else(|| (0..=part).collect());
        let schema = Arc::new(self.schema.project(&read)?);
        read.extend([self.schema.index_of(DELIVERY_COLUMN)?, self.schema.index_of(RECORD_COLUMN)?]);
        read.retain(|column| *column != part);
        read.sort_unstable();
        read.dedup();

        let threads = session.config().target_partitions();
        let mut partitions =
            Vec::from_iter((0..threads).map(|_| Partition { sources: Vec::new(), schema: schema.clone() }));
        let mut next = 0;
        for source in &self.sources {
            for rows in source.rows.shared_out(&read, threads)? {
                partitions[next % threads].sources.push(Source {
                    rows,
                    parts: source.parts.clone(),
                    wanted: source.wanted.clone(),
                });
                next += 1;
            }
        }
        let partitions = partitions.into_iter().map(|partition| Arc::new(partition) as Arc<dyn PartitionStream>);
        Ok(Arc::new(StreamingTableExec::try_new(schema, partitions.collect(), None, [], false, limit)?))
    }
}

impl PartitionStream for Partition {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, context: Arc<TaskContext>) -> SendableRecordBatchStream {
        let schema = self.schema.clone();
        let batches = stream::iter(self.sources.clone()).flat_map(move |source| {
            let schema = schema.clone();
            source.rows.execute(context.clone()).map(move |batch| source.label(&batch?, &schema))
        });
        Box::pin(RecordBatchStreamAdapter::new(self.schema.clone(), batches))
    }
}

impl Source {
    /// The wanted rows of a batch, in the columns of `schema`.
    fn label(&self, batch: &RecordBatch, schema: &SchemaRef) -> datafusion::error::Result<RecordBatch> {
        let batch = match &self.wanted {
            Some(wanted) => filter_record_batch(batch, &BooleanArray::from(wanted.contains_each(batch)))?,
            None => batch.clone(),
        };
        let mut parts = Vec::with_capacity(batch.num_rows());
        for Run { delivery, records, .. } in runs(&batch) {
            if let Some(index) = self.parts.get(delivery) {
                parts.extend(records.iter().map(|record| i64::from(index.part_of(*record as u32))));
            }
        }
        if parts.len() != batch.num_rows() {
            let changed = std::io::Error::other("a data file has other rows than it had; run `icelock audit verify`");
            return Err(DataFusionError::IoError(changed));
        }
        let parts: ArrayRef = Arc::new(Int64Array::from(parts));
        let columns = schema.fields().iter().map(|field| batch.column_by_name(field.name()).unwrap_or(&parts).clone());
        let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
        Ok(RecordBatch::try_new_with_options(schema.clone(), columns.collect(), &options)?)
    }
}
