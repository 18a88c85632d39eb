//! Reads data files under the table's present columns, which are matched with each file's columns
//! by field id.

mod own;

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, ListArray, MapArray, RecordBatch, RecordBatchOptions, StructArray,
    UInt32Array, new_null_array,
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
use roaring::RoaringBitmap;

use self::own::FileScan;
use crate::{StoredFile, Table, types};

const BATCH_ROWS: usize = 8192;
/// Up to this many wanted rows of a large file are fetched on all cores, and held in memory.
const MAX_ROWS_FETCHED_AT_ONCE: u64 = 16 << 10;

pub(crate) type Batches = BoxStream<'static, iceberg::Result<RecordBatch>>;

/// One reader's share of some files. Each reader takes a part of every large file, and the small
/// files are dealt out among the readers.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Share {
    /// The reader's number, counting from 0.
    pub number: usize,
    /// The number of readers.
    pub readers: usize,
}

/// What a caller wants to read.
struct Scan<'a> {
    fields: &'a [NestedFieldRef],
    /// The same fields, as the Arrow schema of the batches.
    arrow_schema: SchemaRef,
    name_mapping: Option<Arc<NameMapping>>,
    share: Share,
}

/// Turns the batches that are read from some files into batches with the wanted columns.
struct BatchConverter {
    /// The value of each column that the files' partition gives, as an array of one row.
    constants: Vec<ArrayRef>,
    /// The fields of those columns, followed by the fields that are read from the files.
    source_fields: Vec<NestedFieldRef>,
    wanted_fields: Vec<NestedFieldRef>,
    arrow_schema: SchemaRef,
}

impl Share {
    /// The share of a reader that has no other beside it.
    pub const WHOLE: Self = Self {
        number: 0,
        readers: 1,
    };
    const LARGE_BYTES: u64 = 16 << 20;

    /// Returns whether a file is large enough to be split among the readers.
    pub fn is_large(file: &StoredFile) -> bool {
        file.size_in_bytes() >= Self::LARGE_BYTES && file.foreign_deletes.is_empty()
    }

    /// Returns the files of which this reader reads all or a part.
    pub fn files(self, all: &[StoredFile]) -> Vec<StoredFile> {
        all.iter()
            .enumerate()
            .filter(|(index, file)| Self::is_large(file) || index % self.readers == self.number)
            .map(|(_, file)| file.clone())
            .collect()
    }

    /// Returns this reader's range of a file's bytes. Each row group belongs to one range, and the
    /// ranges follow the order of the rows.
    fn byte_range(self, file: &StoredFile) -> Range<u64> {
        let size = file.size_in_bytes();
        if !Self::is_large(file) {
            return 0..size;
        }
        let boundary = |number: usize| {
            if number == self.readers {
                size
            } else {
                size / self.readers as u64 * number as u64
            }
        };
        boundary(self.number)..boundary(self.number + 1)
    }
}

impl Table {
    /// Calls `visit` with each batch of a file. The batches have all the table's columns, in their
    /// stored types.
    pub fn read(
        &self,
        file: &StoredFile,
        visit: impl FnMut(&RecordBatch) -> Result<()>,
    ) -> Result<()> {
        self.read_fields(
            file,
            self.metadata.current_schema().as_struct().fields(),
            visit,
        )
    }

    /// Calls `visit` with one column's values in each batch of a file, if the table has that column.
    pub fn read_column(
        &self,
        file: &StoredFile,
        name: &str,
        mut visit: impl FnMut(&dyn arrow::array::Array) -> Result<()>,
    ) -> Result<()> {
        let Some(field) = self
            .metadata
            .current_schema()
            .as_struct()
            .field_by_name(name)
        else {
            return Ok(());
        };
        self.read_fields(file, std::slice::from_ref(field), |batch| {
            visit(batch.column(0))
        })
    }

    /// Calls `visit` with each batch of a file. The batches have only these fields.
    pub(crate) fn read_fields(
        &self,
        file: &StoredFile,
        fields: &[NestedFieldRef],
        mut visit: impl FnMut(&RecordBatch) -> Result<()>,
    ) -> Result<()> {
        let failed = format!("cannot read {}", self.file_name(file));
        if file.wanted.is_some() && file.rows() <= MAX_ROWS_FETCHED_AT_ONCE && Share::is_large(file)
        {
            let batches = self.fetch_on_all_cores(file, fields).or_fault(&failed)?;
            return batches.iter().try_for_each(visit);
        }

        // The iceberg crate's reader has to be built inside the runtime.
        let open = async { self.batches(std::slice::from_ref(file), fields, Share::WHOLE) };
        let mut batches = self.runtime.block_on(open).or_fault(&failed)?;

        while let Some(batch) = self.runtime.block_on(batches.next()) {
            visit(&batch.or_fault(&failed)?)?;
        }
        Ok(())
    }

    /// Reads a file's wanted rows, in order. Each of them may cost a page in every column.
    fn fetch_on_all_cores(
        &self,
        file: &StoredFile,
        fields: &[NestedFieldRef],
    ) -> iceberg::Result<Vec<RecordBatch>> {
        let readers = *icelock_columns::CORES;
        let mut tasks = Vec::new();
        for number in 0..readers {
            let share = Share { number, readers };
            let batches = self.batches(std::slice::from_ref(file), fields, share)?;
            tasks.push(self.runtime.spawn(batches.try_collect::<Vec<_>>()));
        }

        let mut batches = Vec::new();
        for task in tasks {
            batches.extend(
                self.runtime
                    .block_on(task)
                    .map_err(std::io::Error::from)??,
            );
        }
        Ok(batches)
    }

    /// Streams these fields from one reader's share of some files. Each file is read as it was
    /// written, and is then converted, so that a change inside a nested column is followed too.
    pub(crate) fn batches(
        &self,
        files: &[StoredFile],
        fields: &[NestedFieldRef],
        share: Share,
    ) -> iceberg::Result<Batches> {
        let schema = Schema::builder().with_fields(fields.to_vec()).build()?;
        let arrow_schema = Arc::new(schema_to_arrow_schema(&schema)?);
        let scan = Scan {
            fields,
            arrow_schema,
            name_mapping: self.name_mapping(fields)?,
            share,
        };

        let mut streams = Vec::new();
        for alike in files.chunk_by(|a, b| self.are_read_alike(a, b)) {
            streams.push(if self.is_ours() {
                self.stream_own_files(alike, &scan)?
            } else {
                self.stream_foreign_files(alike, &scan)?
            });
        }
        Ok(stream::iter(streams)
            .map(iceberg::Result::Ok)
            .try_flatten()
            .boxed())
    }

    /// Streams one or more of our own files, which were all written with the same schema.
    fn stream_own_files(&self, files: &[StoredFile], scan: &Scan<'_>) -> iceberg::Result<Batches> {
        let file_fields = fields_to_read(&files[0].layout.schema, scan.fields, &[]);
        let mut file_scans = Vec::new();
        for file in files.iter().filter(|file| file.rows() > 0) {
            file_scans.push(FileScan {
                store: self.files.clone(),
                file: file.clone(),
                positions: self
                    .positions_to_read(file)
                    .map_err(std::io::Error::other)?,
                field_ids: file_fields.iter().map(|field| field.id).collect(),
                share: scan.share,
            });
        }

        let converter = BatchConverter {
            constants: Vec::new(),
            source_fields: file_fields,
            wanted_fields: scan.fields.to_vec(),
            arrow_schema: scan.arrow_schema.clone(),
        };
        let batches = stream::iter(file_scans).then(FileScan::open).try_flatten();
        Ok(batches.map(move |batch| converter.convert(&batch?)).boxed())
    }

    /// Returns the positions of the rows that reading a file gives, or `None` if it gives all.
    pub(crate) fn positions_to_read(
        &self,
        file: &StoredFile,
    ) -> Result<Option<Arc<RoaringBitmap>>> {
        if file.wanted.is_some() || file.delete_file.is_none() {
            return Ok(file.wanted.clone());
        }

        let mut positions = RoaringBitmap::new();
        positions.insert_range(0..file.stored_rows() as u32);
        Ok(Some(Arc::new(positions - self.deleted_positions(file)?)))
    }

    /// Streams one or more of another engine's files, which all have the same constant columns.
    fn stream_foreign_files(
        &self,
        files: &[StoredFile],
        scan: &Scan<'_>,
    ) -> iceberg::Result<Batches> {
        let first = &files[0];
        let schema = self.metadata.current_schema();
        let (constant_fields, constants) = self.partition_columns(first)?;
        let file_fields = fields_to_read(schema, scan.fields, &constant_fields);

        let mut field_ids: Vec<i32> = file_fields.iter().map(|field| field.id).collect();
        // The reader takes a file's columns for the wanted ones if their types happen to agree, even
        // where the file lacks those. If it is also asked for a column that no file has, it goes by
        // field id.
        field_ids.push(RESERVED_FIELD_ID_FILE);

        let tasks: Vec<iceberg::Result<FileScanTask>> = files
            .iter()
            .map(|file| scan.task_for(file, schema, &field_ids))
            .collect();
        let reader = ArrowReaderBuilder::new(
            crate::bucket_io::file_io(&self.files),
            iceberg::Runtime::try_current()?,
        )
        .with_data_file_concurrency_limit(1)
        .with_batch_size(BATCH_ROWS)
        .build();
        let batches = reader.read(stream::iter(tasks).boxed())?.stream();

        let converter = BatchConverter {
            constants,
            source_fields: [constant_fields, file_fields].concat(),
            wanted_fields: scan.fields.to_vec(),
            arrow_schema: scan.arrow_schema.clone(),
        };
        Ok(batches.map(move |batch| converter.convert(&batch?)).boxed())
    }

    /// Returns the table's mapping of names to field ids, if it has one. Files that another engine
    /// has adopted may have no field ids, and would be read by position without it.
    fn name_mapping(&self, fields: &[NestedFieldRef]) -> iceberg::Result<Option<Arc<NameMapping>>> {
        let Some(json) = self.property("schema.name-mapping.default") else {
            return Ok(None);
        };

        // The iceberg crate maps no name inside a column, and would read a nested column as null.
        if !self.is_ours()
            && let Some(nested) = fields.iter().find(|field| field.field_type.is_nested())
        {
            let problem = format!(
                "{} has a name mapping, through which icelock cannot read the nested column {}; \
                 have its files rewritten, and then its property schema.name-mapping.default \
                 removed",
                self.name, nested.name
            );
            return Err(iceberg::Error::new(
                iceberg::ErrorKind::FeatureUnsupported,
                problem,
            ));
        }
        Ok(Some(Arc::new(serde_json::from_str(json)?)))
    }

    /// Returns whether two files are read with the same schema and the same constant columns.
    fn are_read_alike(&self, a: &StoredFile, b: &StoredFile) -> bool {
        if self.is_ours() {
            a.layout.key() == b.layout.key()
        } else {
            a.layout.spec.spec_id() == b.layout.spec.spec_id()
                && a.file.partition() == b.file.partition()
        }
    }

    /// Returns the columns that a file's identity partitions give, and each one's value as an array
    /// of one row. A file that another engine adopted from a folder such as `region=north` has no
    /// such column itself.
    fn partition_columns(
        &self,
        stored: &StoredFile,
    ) -> iceberg::Result<(Vec<NestedFieldRef>, Vec<ArrayRef>)> {
        let mut fields = Vec::new();
        let mut values = Vec::new();

        let columns = self.metadata.current_schema().as_struct();
        for (partition, value) in stored
            .layout
            .spec
            .fields()
            .iter()
            .zip(stored.file.partition().iter())
        {
            if partition.transform == Transform::Identity
                && let Some(field) = columns.field_by_id(partition.source_id)
            {
                values.push(types::from_literal(
                    value,
                    &type_to_arrow_type(&field.field_type)?,
                )?);
                fields.push(field.clone());
            }
        }
        Ok((fields, values))
    }
}

impl Scan<'_> {
    /// Returns the task that reads these fields of `schema` from this reader's share of a file.
    fn task_for(
        &self,
        stored: &StoredFile,
        schema: &Arc<Schema>,
        field_ids: &[i32],
    ) -> iceberg::Result<FileScanTask> {
        let file = &stored.file;
        let bytes = self.share.byte_range(stored);
        FileScanTask::builder()
            .with_file_size_in_bytes(file.file_size_in_bytes())
            .with_start(bytes.start)
            .with_length(bytes.end - bytes.start)
            .with_record_count(Some(file.record_count()))
            .with_data_file_path(file.file_path().to_owned())
            .with_data_file_format(file.file_format())
            .with_schema(schema.clone())
            .with_project_field_ids(field_ids.to_vec())
            .with_deletes(stored.foreign_deletes.clone())
            .with_case_sensitive(true)
            .with_name_mapping(self.name_mapping.clone())
            .build()
    }
}

impl BatchConverter {
    fn convert(&self, batch: &RecordBatch) -> iceberg::Result<RecordBatch> {
        let rows = batch.num_rows();
        let mut columns = Vec::new();
        for constant in &self.constants {
            columns.push(take(
                constant.as_ref(),
                &UInt32Array::from_value(0, rows),
                None,
            )?);
        }
        columns.extend_from_slice(batch.columns());

        let columns = convert_columns(
            &columns,
            rows,
            &self.source_fields,
            &self.wanted_fields,
            self.arrow_schema.fields(),
        )?;
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        Ok(RecordBatch::try_new_with_options(
            self.arrow_schema.clone(),
            columns,
            &options,
        )?)
    }
}

/// Returns the fields of a file's `schema` that have to be read, which are the `wanted` ones that
/// are not `constants`.
fn fields_to_read(
    schema: &Schema,
    wanted: &[NestedFieldRef],
    constants: &[NestedFieldRef],
) -> Vec<NestedFieldRef> {
    let is_in_file =
        |field: &&NestedFieldRef| constants.iter().all(|constant| constant.id != field.id);
    let as_written = wanted
        .iter()
        .filter_map(|field| schema.as_struct().field_by_id(field.id));
    let mut fields: Vec<NestedFieldRef> = as_written.filter(is_in_file).cloned().collect();

    // If the reader were asked for no column, as by COUNT(*), it would read them all.
    if fields.is_empty()
        && let Some(last) = schema.as_struct().fields().iter().rfind(is_in_file)
    {
        fields.push(last.clone());
    }
    fields
}

/// Converts columns that have the fields `from` into columns that have the fields `to`, whose Arrow
/// form is `target`. Fields are matched by id, and one that `from` lacks is filled with nulls.
fn convert_columns(
    columns: &[ArrayRef],
    rows: usize,
    from: &[NestedFieldRef],
    to: &[NestedFieldRef],
    target: &Fields,
) -> Result<Vec<ArrayRef>, ArrowError> {
    let mut converted = Vec::with_capacity(to.len());
    for (field, arrow_field) in to.iter().zip(target) {
        let source = from.iter().zip(columns).find(|(old, _)| old.id == field.id);
        converted.push(match source {
            Some((old, values)) => convert_column(
                values,
                &old.field_type,
                &field.field_type,
                arrow_field.data_type(),
            )?,
            None => new_null_array(arrow_field.data_type(), rows),
        });
    }
    Ok(converted)
}

/// Converts values of the type `from` into the type `to`, whose Arrow form is `target`.
fn convert_column(
    values: &ArrayRef,
    from: &Type,
    to: &Type,
    target: &DataType,
) -> Result<ArrayRef, ArrowError> {
    if values.data_type() == target {
        return Ok(values.clone());
    }

    let old_children = types::child_fields(from);
    let new_children = types::child_fields(to);
    match (values.data_type(), target) {
        (DataType::Struct(_), DataType::Struct(fields)) => Ok(Arc::new(convert_struct(
            values.as_struct(),
            &old_children,
            &new_children,
            fields,
        )?)),
        (DataType::List(_), DataType::List(element)) => {
            let (_, offsets, items, nulls) = values.as_list::<i32>().clone().into_parts();
            let old_type = &old_children[0].field_type;
            let new_type = &new_children[0].field_type;
            let items = convert_column(&items, old_type, new_type, element.data_type())?;
            Ok(Arc::new(ListArray::try_new(
                element.clone(),
                offsets,
                items,
                nulls,
            )?))
        }
        (DataType::Map(..), DataType::Map(entry, _))
            if let DataType::Struct(fields) = entry.data_type() =>
        {
            let (_, offsets, pairs, nulls, _) = values.as_map().clone().into_parts();
            let pairs = convert_struct(&pairs, &old_children, &new_children, fields)?;
            Ok(Arc::new(MapArray::try_new(
                entry.clone(),
                offsets,
                pairs,
                nulls,
                false,
            )?))
        }
        _ => types::to_stored_type(values, target),
    }
}

fn convert_struct(
    values: &StructArray,
    from: &[NestedFieldRef],
    to: &[NestedFieldRef],
    target: &Fields,
) -> Result<StructArray, ArrowError> {
    let columns = convert_columns(values.columns(), values.len(), from, to, target)?;
    StructArray::try_new(target.clone(), columns, values.nulls().cloned())
}
