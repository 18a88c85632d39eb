//! Reading data files under the table's present columns, by field id.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, ListArray, MapArray, RecordBatch, RecordBatchOptions, StructArray, UInt32Array,
    new_null_array,
};
use arrow::compute::take;
use arrow::datatypes::{DataType, Fields, SchemaRef};
use arrow::error::ArrowError;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use iceberg::arrow::{ArrowReaderBuilder, schema_to_arrow_schema, type_to_arrow_type};
use iceberg::metadata_columns::RESERVED_FIELD_ID_FILE;
use iceberg::scan::FileScanTask;
use iceberg::spec::{NameMapping, NestedFieldRef, Schema, Transform, Type};
use icelock_base::{Context, Result};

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
        let mapping = self.name_mapping(fields)?;
        let mut runs = Vec::new();
        for run in files.chunk_by(|a, b| self.are_read_alike(a, b)) {
            let schema = if self.is_ours() { &run[0].form.schema } else { self.metadata.current_schema() };
            let (constant_fields, constants) = self.partition_columns(&run[0])?;
            let is_in_file = |field: &&NestedFieldRef| constant_fields.iter().all(|constant| constant.id != field.id);
            let wanted = fields.iter().filter_map(|field| schema.as_struct().field_by_id(field.id));
            let mut written = Vec::from_iter(wanted.filter(is_in_file).cloned());
            if written.is_empty() {
                // Asked for no column, as by COUNT(*), the reader would read them all.
                written.extend(schema.as_struct().fields().iter().rfind(is_in_file).cloned());
            }
            let mut field_ids = Vec::from_iter(written.iter().map(|field| field.id));
            if !self.is_ours() {
                // The reader takes a file's columns for the wanted ones if their types happen to agree, even where
                // the file lacks those. With a column that no file has among them, it goes by field id.
                field_ids.push(RESERVED_FIELD_ID_FILE);
            }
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
                    .with_project_field_ids(field_ids.clone())
                    .with_case_sensitive(true)
                    .with_name_mapping(mapping.clone())
                    .build()
            };
            let tasks: Vec<iceberg::Result<FileScanTask>> = run.iter().map(task).collect();
            let reader =
                ArrowReaderBuilder::new(crate::bucket_io::file_io(&self.files), iceberg::Runtime::try_current()?);
            let batches = reader
                .with_data_file_concurrency_limit(1)
                .with_batch_size(8192)
                .build()
                .read(stream::iter(tasks).boxed())?
                .stream();
            let (fields, target) = (fields.to_vec(), target.clone());
            let sources = Vec::from_iter(constant_fields.iter().chain(&written).cloned());
            runs.push(batches.map(move |batch| {
                let batch = batch?;
                let mut columns = Vec::new();
                for constant in &constants {
                    columns.push(take(constant.as_ref(), &UInt32Array::from_value(0, batch.num_rows()), None)?);
                }
                columns.extend_from_slice(batch.columns());
                let columns = conform_all(&columns, batch.num_rows(), &sources, &fields, target.fields())?;
                let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
                Ok(RecordBatch::try_new_with_options(target.clone(), columns, &options)?)
            }));
        }
        Ok(stream::iter(runs).map(iceberg::Result::Ok).try_flatten().boxed())
    }

    /// Files that another engine has adopted may have no field ids, and would otherwise be read by position.
    fn name_mapping(&self, fields: &[NestedFieldRef]) -> iceberg::Result<Option<Arc<NameMapping>>> {
        let Some(json) = self.property("schema.name-mapping.default") else { return Ok(None) };
        // The crate maps no name inside a column, and would read such a column as null.
        if let Some(nested) = fields.iter().find(|field| !self.is_ours() && field.field_type.is_nested()) {
            let problem = format!(
                "{} has a name mapping, through which icelock cannot read the nested column {}; have its files \
                 rewritten, and then its property schema.name-mapping.default removed",
                self.name, nested.name
            );
            return Err(iceberg::Error::new(iceberg::ErrorKind::FeatureUnsupported, problem));
        }
        Ok(Some(Arc::new(serde_json::from_str(json)?)))
    }

    fn are_read_alike(&self, a: &Stored, b: &Stored) -> bool {
        if self.is_ours() {
            a.form.key() == b.form.key()
        } else {
            a.form.spec.spec_id() == b.form.spec.spec_id() && a.file.partition() == b.file.partition()
        }
    }

    /// The columns that a file's identity partitions give, and each one's value as an array of one row. A file that
    /// another engine adopted from a folder such as `region=north` has no such column itself. Ours have them all.
    fn partition_columns(&self, stored: &Stored) -> iceberg::Result<(Vec<NestedFieldRef>, Vec<ArrayRef>)> {
        let mut fields = Vec::new();
        let mut values = Vec::new();
        if self.is_ours() {
            return Ok((fields, values));
        }
        let columns = self.metadata.current_schema().as_struct();
        for (partition, value) in stored.form.spec.fields().iter().zip(stored.file.partition().iter()) {
            if partition.transform == Transform::Identity
                && let Some(field) = columns.field_by_id(partition.source_id)
            {
                values.push(types::from_literal(value, &type_to_arrow_type(&field.field_type)?)?);
                fields.push(field.clone());
            }
        }
        Ok((fields, values))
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
    let (old, new) = (types::child_fields(from), types::child_fields(to));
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
        _ => types::to_stored_type(values, target)?,
    })
}
