//! The rows of a table as one person may see them.
//!
//! The masks and the row filters are applied while the files are read, and are no part of the
//! query's plan. So the engine cannot move a predicate ahead of them, and it never holds a value
//! that the person may not see. It is given no statistics either.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::{BooleanArray, RecordBatch, RecordBatchOptions, new_null_array};
use arrow::compute::filter_record_batch;
use arrow::datatypes::{Field, Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::error::DataFusionError;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::PartitionStream;
use futures::StreamExt;
use iceberg::spec::Type;
use icelock_base::{Error, Result, text};

use super::Source;
use super::worker::{Report, report};
use crate::sql::rows::streaming_plan;
use crate::{Condition, Expression, Rows, Table};

pub(super) struct Governed {
    /// The position of the source in the job.
    position: usize,
    rows: Rows,
    /// For each column, whether it may be seen.
    is_visible: Vec<bool>,
    filters: Arc<[RowFilter]>,
    schema: SchemaRef,
}

/// A row filter, with the positions of the columns that it reads.
struct RowFilter {
    condition: Condition,
    columns: Vec<usize>,
}

/// What one thread reads.
#[derive(Clone)]
struct Share {
    rows: Rows,
    /// The position in the table of each column of `rows`.
    columns_read: Vec<usize>,
    /// The position in the table of each column of `schema`, or `None` if it is masked.
    columns_shown: Vec<Option<usize>>,
    filters: Arc<[RowFilter]>,
    schema: SchemaRef,
}

impl Governed {
    pub fn new(position: usize, source: &Source, rows: Rows) -> Result<Self> {
        let stored = TableProvider::schema(&rows);
        let is_visible =
            Vec::from_iter(rows.field_ids.iter().map(|id| source.visible.contains(id)));
        let mut fields = Vec::new();
        for (field, is_visible) in stored.fields().iter().zip(&is_visible) {
            fields.push(Field::clone(field).with_nullable(field.is_nullable() || !is_visible));
        }

        let mut filters = Vec::new();
        for written in &source.filters {
            // The cause is left out, because a reader is not shown their filter.
            let filter =
                RowFilter::parse(written, &rows).map_err(|_| unusable_filter(&rows.table))?;
            filters.push(filter);
        }
        Ok(Self {
            position,
            rows,
            is_visible,
            filters: filters.into(),
            schema: Arc::new(Schema::new(fields)),
        })
    }
}

impl Table {
    /// Returns the columns that a row filter reads. Fails unless it is a condition on the table's.
    pub fn columns_of_row_filter(&self, written: &str) -> Result<BTreeSet<String>> {
        RowFilter::parse(written, &self.rows(None)?)?;
        Ok(Expression::parse(written, &self.columns())?.columns)
    }

    /// Returns a column's type, much as Iceberg writes it.
    pub fn type_of(&self, field: i32) -> Option<String> {
        Some(type_name(
            &self
                .metadata
                .current_schema()
                .field_by_id(field)?
                .field_type,
        ))
    }

    /// Returns the table's columns as a query sees them.
    pub fn query_schema(&self) -> Result<Schema> {
        let schema = TableProvider::schema(&self.rows(None)?);
        let named = schema.fields().iter().zip(self.columns());
        let fields =
            named.map(|(field, name)| Field::clone(field).with_name(name).with_nullable(true));
        Ok(Schema::new(Vec::from_iter(fields)))
    }
}

impl RowFilter {
    fn parse(written: &str, rows: &Rows) -> Result<Self> {
        let names = rows.table.columns();
        let used = Expression::parse(written, &names)?.columns;
        let mut columns = Vec::from_iter((0..names.len()).filter(|at| used.contains(&names[*at])));
        if columns.is_empty() {
            // A batch needs a column to have a length.
            columns.push(0);
        }
        let schema = TableProvider::schema(rows).project(&columns);
        let schema = schema.map_err(|cause| Error::fault(cause.to_string()))?;
        let condition = Condition::parse(written, &schema).map_err(Error::invalid)?;
        Ok(Self { condition, columns })
    }
}

#[async_trait]
impl TableProvider for Governed {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(
        &self,
        predicates: &[&Expr],
    ) -> datafusion::error::Result<Vec<TableProviderFilterPushDown>> {
        Ok(vec![TableProviderFilterPushDown::Inexact; predicates.len()])
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        predicates: &[Expr],
        limit: Option<usize>,
    ) -> datafusion::error::Result<Arc<dyn ExecutionPlan>> {
        let all_columns = Vec::from_iter(0..self.is_visible.len());
        let projection = projection.unwrap_or(&all_columns);
        let schema = Arc::new(self.schema.project(projection)?);
        let columns_shown = Vec::from_iter(
            projection
                .iter()
                .map(|column| self.is_visible[*column].then_some(*column)),
        );
        report(&Report::Reads {
            source: self.position,
            fields: projection
                .iter()
                .map(|at| self.rows.field_ids[*at])
                .collect(),
        });

        let mut columns_read = Vec::from_iter(columns_shown.iter().flatten().copied());
        columns_read.extend(self.filters.iter().flat_map(|filter| &filter.columns));
        columns_read.sort_unstable();
        columns_read.dedup();

        // A file's bounds come from all its rows and columns. Whether a file is skipped can be told
        // from an error or from the time taken, so it must not depend on hidden values.
        let mut rows = self.rows.clone();
        if self.filters.is_empty() {
            rows.skip_files_without(predicates, &self.is_visible);
        }

        let threads = session.config().target_partitions();
        let share = |rows| Share {
            rows,
            columns_read: columns_read.clone(),
            columns_shown: columns_shown.clone(),
            filters: self.filters.clone(),
            schema: schema.clone(),
        };
        let shares = rows.split_for_threads(&columns_read, threads)?;
        streaming_plan(
            schema.clone(),
            shares.into_iter().map(share).collect(),
            limit,
        )
    }
}

impl PartitionStream for Share {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, context: Arc<TaskContext>) -> SendableRecordBatchStream {
        let share = self.clone();
        let batches = self
            .rows
            .execute(context)
            .map(move |batch| share.govern(batch?));
        Box::pin(RecordBatchStreamAdapter::new(self.schema.clone(), batches))
    }
}

impl Share {
    /// Leaves out the rows that a filter does not admit, and fills the masked columns with nulls.
    fn govern(&self, mut batch: RecordBatch) -> datafusion::error::Result<RecordBatch> {
        let position_read =
            |column: &usize| self.columns_read.partition_point(|read| read < column);

        for filter in self.filters.iter() {
            let positions = Vec::from_iter(filter.columns.iter().map(position_read));
            let Ok(Some(is_admitted)) = filter.condition.holds(&batch.project(&positions)?) else {
                return Err(DataFusionError::External(Box::new(unusable_filter(
                    &self.rows.table,
                ))));
            };
            batch = filter_record_batch(&batch, &BooleanArray::from(is_admitted))?;
        }

        let mut columns = Vec::new();
        for (shown, field) in self.columns_shown.iter().zip(self.schema.fields()) {
            columns.push(match shown {
                Some(column) => batch.column(position_read(column)).clone(),
                None => new_null_array(field.data_type(), batch.num_rows()),
            });
        }
        let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
        Ok(RecordBatch::try_new_with_options(
            self.schema.clone(),
            columns,
            &options,
        )?)
    }
}

/// The engine can print its plan, so these print nothing of the table or the filters.
impl std::fmt::Debug for Governed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Governed")
    }
}

impl std::fmt::Debug for Share {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Share")
    }
}

fn type_name(kind: &Type) -> String {
    match kind {
        Type::Struct(record) => {
            let fields = record
                .fields()
                .iter()
                .map(|field| format!("{}: {}", field.name, type_name(&field.field_type)));
            format!("struct<{}>", text::list(fields))
        }
        Type::List(list) => format!("list<{}>", type_name(&list.element_field.field_type)),
        Type::Map(map) => format!(
            "map<{}, {}>",
            type_name(&map.key_field.field_type),
            type_name(&map.value_field.field_type)
        ),
        other => other.to_string(),
    }
}

fn unusable_filter(table: &Table) -> Error {
    Error::refused(format!(
        "your row filter cannot be applied to {}",
        table.name
    ))
    .hint(
        "if a change of the table's columns is waiting, try again after it; otherwise have the \
             administrator correct `readers`, so that it works for every row",
    )
}
