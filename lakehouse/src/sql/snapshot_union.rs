//! Presents the rows of several snapshots as one DataFusion table, with a column that says which of
//! them have each row. Rows that are in the same snapshots make one *part*.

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
use datafusion::physical_plan::streaming::PartitionStream;
use futures::{StreamExt, stream};
use icelock_base::Result;
use icelock_contracts::{DELIVERY_COLUMN, RECORD_COLUMN};

use super::Rows;
use super::rows::streaming_plan;
use crate::Table;
use crate::presence::{Parts, Presence};
use crate::row_ids::{RowIds, Run, runs};

/// The name of the column that holds the number of each row's part.
pub const PART_COLUMN: &str = "_icelock part";

/// A table that has each row of several snapshots once.
#[derive(Debug)]
pub(super) struct SnapshotUnion {
    sources: Vec<Source>,
    /// The table's columns, and then the part.
    schema: SchemaRef,
}

/// Some files to read, with the means to find the part of each row in them.
#[derive(Debug, Clone)]
struct Source {
    rows: Rows,
    parts: Arc<Parts>,
    /// The rows to keep, or `None` to keep all.
    wanted: Option<Arc<RowIds>>,
}

/// The sources that one thread reads.
#[derive(Debug, Clone)]
struct Partition {
    sources: Vec<Source>,
    schema: SchemaRef,
}

impl SnapshotUnion {
    /// Returns the table and, for each part, which snapshots have it.
    pub fn new(table: &Table, presence: Presence) -> Result<(Self, Vec<Vec<bool>>)> {
        let Presence {
            parts,
            newest: (newest, newest_parts),
            gone,
            homes,
        } = presence;
        let rows = table.rows(Some(newest))?;

        let mut fields = TableProvider::schema(&rows).fields().to_vec();
        fields.push(Field::new(PART_COLUMN, DataType::Int64, false).into());

        // The newest snapshot is read whole. Each other row is read from the file with which it
        // first came.
        let gone = Arc::new(gone);
        let mut sources = vec![Source {
            rows: rows.clone(),
            parts: newest_parts.into(),
            wanted: None,
        }];
        for (file, wanted) in homes {
            sources.push(Source {
                rows: rows.with_files(vec![file]),
                parts: gone.clone(),
                wanted: Some(wanted.into()),
            });
        }

        Ok((
            Self {
                sources,
                schema: Schema::new(fields).into(),
            },
            parts,
        ))
    }
}

#[async_trait]
impl TableProvider for SnapshotUnion {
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
        // The part is the last column, and is not stored. It is worked out from each row's delivery
        // and record number.
        let part_column = self.schema.fields().len() - 1;
        let mut columns_to_read = projection
            .cloned()
            .unwrap_or_else(|| (0..=part_column).collect());
        let schema = Arc::new(self.schema.project(&columns_to_read)?);
        columns_to_read.extend([
            self.schema.index_of(DELIVERY_COLUMN)?,
            self.schema.index_of(RECORD_COLUMN)?,
        ]);
        columns_to_read.retain(|column| *column != part_column);
        columns_to_read.sort_unstable();
        columns_to_read.dedup();

        // The shares of all sources go to the threads in turn.
        let threads = session.config().target_partitions();
        let mut partitions = vec![
            Partition {
                sources: Vec::new(),
                schema: schema.clone()
            };
            threads
        ];
        let mut next = 0;
        for source in &self.sources {
            for rows in source.rows.split_for_threads(&columns_to_read, threads)? {
                let share = Source {
                    rows,
                    parts: source.parts.clone(),
                    wanted: source.wanted.clone(),
                };
                partitions[next % threads].sources.push(share);
                next += 1;
            }
        }

        streaming_plan(schema, partitions, limit)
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
            source
                .rows
                .execute(context.clone())
                .map(move |batch| source.add_part_column(&batch?, &schema))
        });
        Box::pin(RecordBatchStreamAdapter::new(self.schema.clone(), batches))
    }
}

impl Source {
    /// Returns the wanted rows of a batch, each with its part, in the columns of `schema`.
    fn add_part_column(
        &self,
        batch: &RecordBatch,
        schema: &SchemaRef,
    ) -> datafusion::error::Result<RecordBatch> {
        let batch = match &self.wanted {
            Some(wanted) => {
                filter_record_batch(batch, &BooleanArray::from(wanted.contains_each(batch)))?
            }
            None => batch.clone(),
        };

        let mut parts = Vec::with_capacity(batch.num_rows());
        for Run {
            delivery, records, ..
        } in runs(&batch)
        {
            if let Some(index) = self.parts.get(delivery) {
                parts.extend(
                    records
                        .iter()
                        .map(|record| i64::from(index.part_of(*record as u32))),
                );
            }
        }
        if parts.len() != batch.num_rows() {
            let changed = std::io::Error::other(
                "a data file has other rows than it had; run `icelock audit verify`",
            );
            return Err(DataFusionError::IoError(changed));
        }

        // The only column of `schema` that the batch lacks is the part.
        let parts: ArrayRef = Arc::new(Int64Array::from(parts));
        let columns = schema
            .fields()
            .iter()
            .map(|field| batch.column_by_name(field.name()).unwrap_or(&parts).clone());
        let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
        Ok(RecordBatch::try_new_with_options(
            schema.clone(),
            columns.collect(),
            &options,
        )?)
    }
}
