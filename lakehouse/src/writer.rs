//! Writes a delivery's typed rows as new Parquet files.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray};
use arrow::buffer::BooleanBuffer;
use arrow::compute::filter_record_batch;
use arrow::datatypes::{FieldRef, SchemaRef};
use iceberg::arrow::schema_to_arrow_schema;
use iceberg::spec::{DataContentType, DataFileBuilder, DataFileFormat, Struct};
use icelock_contracts::{DELIVERY_COLUMN, RECORD_COLUMN};
use icelock_site::durable::{self, SyncAhead};
use icelock_site::failpoint;
use icelock_store::private;
use icelock_trust::{Context, Error, FileDigest, Hasher, Result, random_hex};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::SchemaDescriptor;

use crate::bounds::Statistics;
use crate::encode::{Underway, parquet_schema};
use crate::manifests::Form;
use crate::partition::Partitioner;
use crate::sink::Sink;
use crate::sorter::Sorter;
use crate::{Stored, Table, types};

const FILE_BYTES: usize = 256 << 20;
/// Each holds its rows in memory.
const MOST_UNDERWAY: usize = 2;

pub struct DataWriter<'a> {
    output: Output<'a>,
    partitioner: Partitioner,
    sorter: Sorter,
    most_partitions: u64,
    rows: u64,
}

/// Data files that are whole and synced, and that no snapshot knows yet.
#[derive(Clone)]
pub struct Written {
    pub rows: u64,
    pub(crate) folder: String,
    pub(crate) files: Vec<Stored>,
    pub digests: Vec<FileDigest>,
}

struct OpenFile {
    name: String,
    writer: SerializedFileWriter<Sink>,
    statistics: Vec<Statistics>,
    rows: u64,
}

struct Output<'a> {
    table: &'a Table,
    classified: BTreeMap<String, String>,
    form: Arc<Form>,
    /// Of each file's name.
    prefix: String,
    scratch: PathBuf,
    schema: SchemaRef,
    leaves: Arc<SchemaDescriptor>,
    /// Each with its partition, and whether it is that one's last. An empty one only closes its file.
    underway: VecDeque<(Struct, Option<Underway>, bool)>,
    started_files: usize,
    open_files: HashMap<Struct, OpenFile>,
    written: Written,
}

impl<'a> DataWriter<'a> {
    /// `folder` must be new for each attempt, so that no file is ever written twice.
    pub fn new(table: &'a Table, folder: &str, scratch: &Path, most_partitions: u64) -> Result<Self> {
        let schema =
            schema_to_arrow_schema(table.metadata.current_schema()).or_fault("cannot convert the table's schema")?;
        let written = Written { rows: 0, folder: folder.to_owned(), files: Vec::new(), digests: Vec::new() };
        Ok(Self {
            output: Output {
                table,
                classified: table.classified(),
                form: table.form(),
                prefix: String::new(),
                scratch: scratch.to_owned(),
                leaves: Arc::new(parquet_schema(table.metadata.current_schema())?),
                underway: VecDeque::new(),
                schema: Arc::new(schema),
                started_files: 0,
                open_files: HashMap::new(),
                written,
            },

            partitioner: Partitioner::of(table)?,
            sorter: Sorter::new(scratch),
            most_partitions,
            rows: 0,
        })
    }

    /// For rows that are stored already, into a folder that may have other files.
    pub fn rewriting(table: &'a Table, folder: &str, scratch: &Path) -> Result<Self> {
        let mut writer = Self::new(table, folder, scratch, u64::MAX)?;
        writer.output.prefix = format!("{}-", random_hex::<8>()?);
        Ok(writer)
    }

    /// Takes the next rows of the delivery. Their columns are matched to the table's by name.
    pub fn write(&mut self, batch: &RecordBatch, delivery: &str) -> Result<()> {
        let (first, count) = (self.rows.cast_signed() + 1, batch.num_rows());
        self.write_columns(|name| match name {
            DELIVERY_COLUMN => Some(Arc::new(StringArray::new_repeated(delivery, count))),
            RECORD_COLUMN => Some(Arc::new(Int64Array::from_iter_values(first..first + count as i64))),
            own => batch.column_by_name(own).cloned(),
        })
    }

    /// For rows that have their origin.
    pub fn write_stored(&mut self, batch: &RecordBatch) -> Result<()> {
        self.write_columns(|name| batch.column_by_name(name).cloned())
    }

    pub fn write_columns(&mut self, column: impl Fn(&str) -> Option<ArrayRef>) -> Result<()> {
        if self.has_too_many_partitions() {
            return Ok(());
        }
        let stored = |field: &FieldRef| {
            let values = column(field.name())
                .ok_or_else(|| Error::fault(format!("the rows lack the column {}", field.name())))?;
            types::stored(&values, field.data_type()).or_fault("the rows do not fit the table")
        };
        let columns = self.output.schema.fields().iter().map(stored).collect::<Result<_>>()?;
        let rows =
            RecordBatch::try_new(self.output.schema.clone(), columns).or_fault("the rows do not fit the table")?;
        self.rows += rows.num_rows() as u64;
        let groups = self.partitioner.group(&rows)?;
        self.sorter.add(rows, groups, &mut |key, rows, is_last| self.output.write(key, rows, is_last))
    }

    pub(crate) fn write_some(&mut self, batch: &RecordBatch, wanted: BooleanBuffer) -> Result<()> {
        self.write_stored(&filter_record_batch(batch, &wanted.into()).or_fault("cannot choose rows")?)
    }

    /// `choose` is given each batch, the place of its first row in the file, and its length.
    pub(crate) fn copy(
        &mut self,
        file: &Stored,
        choose: impl Fn(&RecordBatch, usize, usize) -> Result<BooleanBuffer>,
    ) -> Result<()> {
        let mut first = 0;
        self.output.table.read(file, |batch| {
            first += batch.num_rows();
            self.write_some(batch, choose(batch, first - batch.num_rows(), batch.num_rows())?)
        })
    }

    /// For a writer that has no limit on partitions.
    pub fn done(self) -> Result<Written> {
        self.finish()?.ok_or_else(|| Error::fault("the rows fall into too many partitions"))
    }

    /// `None` if the rows touch too many partitions.
    pub fn finish(mut self) -> Result<Option<Written>> {
        if self.has_too_many_partitions() {
            return Ok(None);
        }
        self.sorter.finish(&mut |key, rows, is_last| self.output.write(key, rows, is_last))?;
        self.output.store_all_but(0)?;
        let Output { table, mut written, .. } = self.output;
        if let Some(root) = table.files.folder().filter(|_| !written.files.is_empty()) {
            durable::sync_folder(&root.join("data").join(&written.folder))?;
        }
        written.digests.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(Some(Written { rows: self.rows, ..written }))
    }

    fn has_too_many_partitions(&self) -> bool {
        self.sorter.partitions() as u64 > self.most_partitions
    }
}

impl Output<'_> {
    /// Has one row group written, though perhaps not yet.
    fn write(&mut self, key: &Struct, rows: &[RecordBatch], is_last: bool) -> Result<()> {
        self.store_all_but(MOST_UNDERWAY - 1)?;
        let start = || Underway::start(rows.to_vec(), self.schema.clone(), self.leaves.clone());
        let group = rows.iter().any(|batch| batch.num_rows() > 0).then(start).transpose()?;
        self.underway.push_back((key.clone(), group, is_last));
        Ok(())
    }

    /// Also stores those that are ready anyway.
    fn store_all_but(&mut self, left: usize) -> Result<()> {
        loop {
            let is_due = self.underway.len() > left;
            let next =
                self.underway.pop_front_if(|(_, group, _)| is_due || group.as_ref().is_none_or(Underway::is_done));
            let Some((key, group, is_last)) = next else { return Ok(()) };
            self.store(&key, group, is_last)?;
        }
    }

    fn store(&mut self, key: &Struct, group: Option<Underway>, is_last: bool) -> Result<()> {
        let mut file = match self.open_files.remove(key) {
            Some(file) => file,
            None if group.is_none() => return Ok(()),
            None => self.start()?,
        };
        if let Some(encoded) = group.map(Underway::wait).transpose()? {
            let appended = file.writer.next_row_group().and_then(|mut group| {
                encoded.chunks.into_iter().try_for_each(|chunk| chunk.append_to(&mut group))?;
                group.close()
            });
            appended.or_fault(format_args!("cannot write {}", file.name))?;
            file.statistics.iter_mut().zip(&encoded.statistics).for_each(|(all, more)| all.merge(more));
            file.rows += encoded.rows;
        }
        if is_last || file.writer.bytes_written() >= FILE_BYTES {
            return self.close(key, file);
        }
        file.writer.inner_mut().handle = None;
        self.open_files.insert(key.clone(), file);
        Ok(())
    }

    /// The path does not spell the partition, because partition values are cell values.
    fn start(&mut self) -> Result<OpenFile> {
        let name = format!("data/{}/{}{:05}.parquet", self.written.folder, self.prefix, self.started_files);
        self.started_files += 1;
        let (path, spool) = match self.table.files.folder() {
            Some(root) => {
                private::create_file(&root.join(&name))?;
                (root.join(&name), None)
            }

            None => {
                durable::draft(&self.scratch).map(|draft| (draft.path().to_owned(), Some(draft.into_temp_path())))?
            }
        };

        let sink = Sink { path, spool, handle: None, hasher: Hasher::default(), bytes: 0, ahead: SyncAhead::default() };
        let writer = SerializedFileWriter::new(sink, self.leaves.root_schema_ptr(), Arc::default())
            .or_fault(format_args!("cannot write {name}"))?;
        Ok(OpenFile {
            name,
            writer,
            statistics: self.schema.fields().iter().map(|_| Statistics::default()).collect(),
            rows: 0,
        })
    }

    fn close(&mut self, key: &Struct, mut file: OpenFile) -> Result<()> {
        let footer = file.writer.finish().or_fault(format_args!("cannot write {}", file.name))?;
        let sink = file.writer.inner_mut();
        match sink.spool.take() {
            Some(spool) => self.table.files.upload(&spool, &file.name)?,
            None => failpoint::around(format_args!("syncing {}", file.name), || {
                sink.ahead.finish()?;
                Ok(sink.open()?.sync_all()?)
            })?,
        }
        let digest = FileDigest { name: file.name, digest: sink.hasher.clone().finish(), bytes: sink.bytes };

        let fields = self.table.metadata.current_schema().as_struct().fields();
        // Iceberg keeps statistics for leaves, and needs none.
        let columns = || fields.iter().zip(&file.statistics).filter(|(field, _)| field.field_type.is_primitive());
        let open_columns = || columns().filter(|(field, _)| !self.classified.contains_key(&field.name));
        let bounds = |bound: fn(&Statistics, &_) -> Option<_>| {
            open_columns()
                .filter_map(|(field, statistics)| {
                    Some((field.id, bound(statistics, field.field_type.as_primitive_type()?)?))
                })
                .collect()
        };
        let mut sizes = HashMap::new();
        for chunk in footer.row_groups().iter().flat_map(|group| group.columns()) {
            *sizes.entry(chunk.column_descr().self_type().get_basic_info().id()).or_default() +=
                chunk.compressed_size().unsigned_abs();
        }
        let floats = columns().filter(|(field, _)| field.field_type.is_floating_type());
        let first_chunks = footer.row_groups().iter().filter_map(|group| group.columns().first());
        let offsets = Vec::from_iter(first_chunks.map(|chunk| chunk.byte_range().0.cast_signed()));
        let data_file = DataFileBuilder::default()
            .content(DataContentType::Data)
            .file_path(self.table.uri(&digest.name))
            .file_format(DataFileFormat::Parquet)
            .partition(key.clone())
            .partition_spec_id(self.table.metadata.default_partition_spec_id())
            .record_count(file.rows)
            .file_size_in_bytes(digest.bytes)
            // Engines split a file at these, and maintenance knows by them that it need not be written again.
            .split_offsets(Some(offsets))
            .column_sizes(sizes)
            .value_counts(columns().map(|(field, _)| (field.id, file.rows)).collect())
            .null_value_counts(columns().map(|(field, statistics)| (field.id, statistics.nulls)).collect())
            .nan_value_counts(floats.map(|(field, statistics)| (field.id, statistics.nans)).collect())
            .lower_bounds(bounds(Statistics::lower))
            .upper_bounds(bounds(Statistics::upper))
            .build();
        self.written.files.push(Stored {
            file: data_file.or_fault("cannot describe a data file")?,
            form: self.form.clone(),
            since: None,
        });
        self.written.digests.push(digest);
        Ok(())
    }
}
