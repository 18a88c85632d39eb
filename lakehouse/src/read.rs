//! Reading data files under the table's present columns, by field id.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, ListArray, MapArray, RecordBatch, RecordBatchOptions, StructArray, new_null_array,
};
use arrow::datatypes::{DataType, Fields, SchemaRef};
use arrow::error::ArrowError;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use iceberg::arrow::{ArrowReaderBuilder, schema_to_arrow_schema};
use iceberg::scan::FileScanTask;
use iceberg::spec::{NameMapping, NestedFieldRef, Schema, Type};
use icelock_trust::{Context, Result};

use crate::{Stored, Table, types};

pub(crate) type Batches = BoxStream<'static, iceberg::Result<RecordBatch>>;

/// One of so many readers. Each takes its part of every large file, and its turn among the small ones.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Share {
    pub number: usize,
    pub of: usize,
}

impl Share {
    pub const WHOLE: Self = Self { number: 0, of: 1 };
    const LARGE_BYTES: u64 = 16 << 20;

    pub fn is_large(file: &Stored) -> bool {
        file.file.file_size_in_bytes() >= Self::LARGE_BYTES
    }

    pub fn files(self, all: &[Stored]) -> Vec<Stored> {
        all.iter()
            .enumerate()
            .filter(|(at, file)| Self::is_large(file) || at % self.of == self.number)
            .map(|(_, file)| file.clone())
            .collect()
    }

    /// A row group belongs to the range that has its middle.
    fn bytes_of(self, file: &Stored) -> std::ops::Range<u64> {
        let size = file.file.file_size_in_bytes();
        let cut = |number: usize| if number == self.of { size } else { size / self.of as u64 * number as u64 };
        if Self::is_large(file) { cut(self.number)..cut(self.number + 1) } else { 0..size }
    }
}

impl Table {
    /// All its columns, in the types in which they are stored.
    pub fn read(&self, file: &Stored, visit: impl FnMut(&RecordBatch) -> Result<()>) -> Result<()> {
        self.read_fields(file, self.metadata.current_schema().as_struct().fields(), visit)
    }

    pub(crate) fn read_fields(
        &self,
        file: &Stored,
        fields: &[NestedFieldRef],
        mut visit: impl FnMut(&RecordBatch) -> Result<()>,
    ) -> Result<()> {
        let failed = format!("cannot read {}", self.file_name(file));
        let mut batches = self
            .runtime
            .block_on(async { self.batches(std::slice::from_ref(file), fields, Share::WHOLE) })
            .or_fault(&failed)?;
        while let Some(batch) = self.runtime.block_on(batches.next()) {
            visit(&batch.or_fault(&failed)?)?;
        }
        Ok(())
    }

    /// The crate's reader does not follow a change inside a nested column, so each file is read as it was written.
    pub(crate) fn batches(
        &self,
        files: &[Stored],
        fields: &[NestedFieldRef],
        share: Share,
    ) -> iceberg::Result<Batches> {
        let target: SchemaRef =
            schema_to_arrow_schema(&Schema::builder().with_fields(fields.to_vec()).build()?)?.into();
        // Files that another engine has adopted may have no field ids, and would otherwise be read by position.
        let mapping = self.property("schema.name-mapping.default");
        let mapping: Option<Arc<NameMapping>> =
            mapping.map(|json| serde_json::from_str(json).map(Arc::new)).transpose()?;
        let mut runs = Vec::new();
        for run in files.chunk_by(|a, b| !self.is_ours() || a.form.key() == b.form.key()) {
            let schema = if self.is_ours() { &run[0].form.schema } else { self.metadata.current_schema() };
            let mut written =
                Vec::from_iter(fields.iter().filter_map(|field| schema.as_struct().field_by_id(field.id)).cloned());
            // Asked for no column, as by COUNT(*), the reader would read them all.
            written.extend(schema.as_struct().fields().last().filter(|_| written.is_empty()).cloned());
            let task = |stored @ Stored { file, .. }: &Stored| {
                let bytes = share.bytes_of(stored);
                FileScanTask::builder()
                    .with_file_size_in_bytes(file.file_size_in_bytes())
                    .with_start(bytes.start)
                    .with_length(bytes.end - bytes.start)
                    .with_record_count(Some(file.record_count()))
                    .with_data_file_path(file.file_path().to_owned())
                    .with_data_file_format(file.file_format())
                    .with_schema(schema.clone())
                    .with_project_field_ids(written.iter().map(|field| field.id).collect())
                    .with_case_sensitive(true)
                    .with_name_mapping(mapping.clone())
                    .build()
            };
            let tasks: Vec<iceberg::Result<FileScanTask>> = run.iter().map(task).collect();
            let reader =
                ArrowReaderBuilder::new(crate::bucket_io::reading(&self.files), iceberg::Runtime::try_current()?);
            let batches = reader
                .with_data_file_concurrency_limit(1)
                .with_batch_size(8192)
                .build()
                .read(stream::iter(tasks).boxed())?
                .stream();
            let (fields, target) = (fields.to_vec(), target.clone());
            runs.push(batches.map(move |batch| {
                let batch = batch?;
                let columns = conform_all(batch.columns(), batch.num_rows(), &written, &fields, target.fields())?;
                let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
                Ok(RecordBatch::try_new_with_options(target.clone(), columns, &options)?)
            }));
        }
        Ok(stream::iter(runs).map(iceberg::Result::Ok).try_flatten().boxed())
    }
}

fn conform_all(
    columns: &[ArrayRef],
    rows: usize,
    from: &[NestedFieldRef],
    to: &[NestedFieldRef],
    target: &Fields,
) -> Result<Vec<ArrayRef>, ArrowError> {
    let one = |(field, target): (&NestedFieldRef, &arrow::datatypes::FieldRef)| match from
        .iter()
        .zip(columns)
        .find(|(old, _)| old.id == field.id)
    {
        Some((old, values)) => conform(values, &old.field_type, &field.field_type, target.data_type()),
        None => Ok(new_null_array(target.data_type(), rows)),
    };
    to.iter().zip(target).map(one).collect()
}

fn conform(values: &ArrayRef, from: &Type, to: &Type, target: &DataType) -> Result<ArrayRef, ArrowError> {
    let (old, new) = (types::inside(from), types::inside(to));
    let entries = |values: &StructArray, fields: &Fields| {
        StructArray::try_new(
            fields.clone(),
            conform_all(values.columns(), values.len(), &old, &new, fields)?,
            values.nulls().cloned(),
        )
    };
    Ok(match (values.data_type(), target) {
        (same, _) if same == target => values.clone(),
        (DataType::Struct(_), DataType::Struct(fields)) => Arc::new(entries(values.as_struct(), fields)?),
        (DataType::List(_), DataType::List(element)) => {
            let (_, offsets, items, nulls) = values.as_list::<i32>().clone().into_parts();
            let items = conform(&items, &old[0].field_type, &new[0].field_type, element.data_type())?;
            Arc::new(ListArray::try_new(element.clone(), offsets, items, nulls)?)
        }
        (DataType::Map(..), DataType::Map(entry, _)) if let DataType::Struct(fields) = entry.data_type() => {
            let (_, offsets, pairs, nulls, _) = values.as_map().clone().into_parts();
            Arc::new(MapArray::try_new(entry.clone(), offsets, entries(&pairs, fields)?, nulls, false)?)
        }
        _ => types::stored(values, target)?,
    })
}
