//! Writes a delivery's typed rows as new Parquet files.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray};
use arrow::buffer::BooleanBuffer;
use arrow::compute::filter_record_batch;
use arrow::datatypes::SchemaRef;
use iceberg::arrow::schema_to_arrow_schema;
use iceberg::spec::{DataContentType, DataFile, DataFileBuilder, DataFileFormat, Struct};
use icelock_base::{Context, Error, FileDigest, Hasher, Result, random_hex};
use icelock_columns::Statistics;
use icelock_columns::{Chunk, EncodedRowGroup, EncodingJob, parquet_schema};
use icelock_contracts::{DELIVERY_COLUMN, RECORD_COLUMN};
use icelock_site::durable::{self, SyncAhead};
use icelock_site::failpoint;
use icelock_store::permissions;
use parquet::file::metadata::RowGroupMetaData;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::SchemaDescriptor;

use crate::partition::Partitioner;
use crate::sink::Sink;
use crate::sorter::Sorter;
use crate::stored_file::FileLayout;
use crate::{StoredFile, Table, deletions, types};

/// A file is closed once it has grown to this size.
const FILE_BYTES: usize = 256 << 20;
/// Only this many row groups are encoded at once, because each holds its rows in memory.
const MAX_PENDING_ROW_GROUPS: usize = 2;

/// Writes rows into new data files of a table, each of which has rows of one partition.
pub struct DataWriter<'a> {
    output: Output<'a>,
    partitioner: Partitioner,
    sorter: Sorter,
    max_partitions: u64,
    rows: u64,
    /// Whether a required value that is missing is made up, as it is in a deletion.
    pub(crate) fills_required_values: bool,
}

/// Data files that are whole and synced, and that no snapshot knows yet.
#[derive(Clone)]
pub struct Written {
    pub rows: u64,
    pub(crate) folder: String,
    pub(crate) files: Vec<StoredFile>,
    pub digests: Vec<FileDigest>,
}

/// A data file that may get more row groups.
struct OpenFile {
    name: String,
    writer: SerializedFileWriter<Sink>,
    /// The statistics of each top-level column.
    statistics: Vec<Statistics>,
    rows: u64,
}

/// Has row groups encoded in the background, and appends each to the file of its partition.
struct Output<'a> {
    table: &'a Table,
    /// The classified columns, by name. Their bounds are cell values, and are left out of
    /// manifests.
    classified: BTreeMap<String, String>,
    form: Arc<FileLayout>,
    file_name_prefix: String,
    scratch: PathBuf,
    schema: SchemaRef,
    parquet_schema: Arc<SchemaDescriptor>,
    pending: VecDeque<PendingRowGroup>,
    started_files: usize,
    open_files: HashMap<Struct, OpenFile>,
    written: Written,
}

/// A row group that has yet to be appended to its file.
struct PendingRowGroup {
    partition: Struct,
    /// A group without rows has no job, and only closes its file.
    job: Option<EncodingJob>,
    /// Whether this is the partition's last row group.
    is_last: bool,
}

impl<'a> DataWriter<'a> {
    /// Returns a writer for a delivery. `folder` must be new for each attempt, so that no file is
    /// ever written twice.
    pub fn new(
        table: &'a Table,
        folder: &str,
        scratch: &Path,
        max_partitions: u64,
    ) -> Result<Self> {
        let schema = schema_to_arrow_schema(table.metadata.current_schema())
            .or_fault("cannot convert the table's schema")?;
        let output = Output {
            table,
            classified: table.classified(),
            form: table.current_layout(),
            file_name_prefix: String::new(),
            scratch: scratch.to_owned(),
            schema: Arc::new(schema),
            parquet_schema: Arc::new(parquet_schema(table.metadata.current_schema())?),
            pending: VecDeque::new(),
            started_files: 0,
            open_files: HashMap::new(),
            written: Written {
                rows: 0,
                folder: folder.to_owned(),
                files: Vec::new(),
                digests: Vec::new(),
            },
        };

        Ok(Self {
            output,
            partitioner: Partitioner::of(table)?,
            sorter: Sorter::new(scratch),
            max_partitions,
            rows: 0,
            fills_required_values: false,
        })
    }

    /// Returns a writer for rows that are stored already. It has no limit on partitions, and
    /// `folder` may have other files.
    pub fn rewriting(table: &'a Table, folder: &str, scratch: &Path) -> Result<Self> {
        let writer = Self::new(table, folder, scratch, u64::MAX)?;
        Ok(writer.with_file_name_prefix(format!("{}-", random_hex::<8>()?)))
    }

    pub(crate) fn with_file_name_prefix(mut self, prefix: String) -> Self {
        self.output.file_name_prefix = prefix;
        self
    }

    /// Writes the next rows of the delivery, and adds their origin. Their columns are matched to
    /// the table's by name.
    pub fn write(&mut self, batch: &RecordBatch, delivery: &str) -> Result<()> {
        let first_record = self.rows.cast_signed() + 1;
        let records = first_record..first_record + batch.num_rows() as i64;
        self.write_numbered(batch, delivery, Int64Array::from_iter_values(records))
    }

    /// Works like [`Self::write`], for rows that have these positions in their delivery.
    pub fn write_numbered(
        &mut self,
        batch: &RecordBatch,
        delivery: &str,
        records: Int64Array,
    ) -> Result<()> {
        self.write_columns(|name| match name {
            DELIVERY_COLUMN => Some(Arc::new(StringArray::new_repeated(
                delivery,
                batch.num_rows(),
            ))),
            RECORD_COLUMN => Some(Arc::new(records.clone())),
            _ => batch.column_by_name(name).cloned(),
        })
    }

    /// Writes rows that already have the columns of their origin.
    pub fn write_stored(&mut self, batch: &RecordBatch) -> Result<()> {
        self.write_columns(|name| batch.column_by_name(name).cloned())
    }

    /// Writes rows whose columns `column` gives by name. Once there are too many partitions,
    /// further rows are ignored.
    pub fn write_columns(&mut self, column: impl Fn(&str) -> Option<ArrayRef>) -> Result<()> {
        if self.has_too_many_partitions() {
            return Ok(());
        }

        let mut columns = Vec::new();
        for field in self.output.schema.fields() {
            let values = column(field.name()).ok_or_else(|| {
                Error::fault(format!("the rows lack the column {}", field.name()))
            })?;
            let failed = "the rows do not fit the table";
            let mut stored = types::to_stored_type(&values, field.data_type()).or_fault(failed)?;
            if self.fills_required_values {
                stored = deletions::fill_required(&stored, field).or_fault(failed)?;
            }
            columns.push(stored);
        }
        let batch = RecordBatch::try_new(self.output.schema.clone(), columns)
            .or_fault("the rows do not fit the table")?;
        self.rows += batch.num_rows() as u64;

        let groups = self.partitioner.group(&batch)?;
        self.sorter
            .add(batch, groups, &mut |partition, rows, is_last| {
                self.output.enqueue(partition, rows, is_last)
            })
    }

    /// Writes those stored rows whose bit is set in `wanted`.
    pub(crate) fn write_selected(
        &mut self,
        batch: &RecordBatch,
        wanted: BooleanBuffer,
    ) -> Result<()> {
        let selected = filter_record_batch(batch, &wanted.into()).or_fault("cannot choose rows")?;
        self.write_stored(&selected)
    }

    /// Copies those of a file's rows that `choose` selects in each batch.
    pub(crate) fn copy(
        &mut self,
        file: &StoredFile,
        mut choose: impl FnMut(&RecordBatch) -> Result<BooleanBuffer>,
    ) -> Result<()> {
        self.output
            .table
            .read(file, |batch| self.write_selected(batch, choose(batch)?))
    }

    /// Finishes a writer from [`Self::rewriting`], which has no limit on partitions.
    pub fn finish_rewrite(self) -> Result<Written> {
        self.finish()?
            .ok_or_else(|| Error::fault("the rows fall into too many partitions"))
    }

    /// Writes the remaining rows, and closes and syncs all files. Returns `None` if the rows touch
    /// too many partitions.
    pub fn finish(mut self) -> Result<Option<Written>> {
        if self.has_too_many_partitions() {
            return Ok(None);
        }

        self.sorter.finish(&mut |partition, rows, is_last| {
            self.output.enqueue(partition, rows, is_last)
        })?;
        self.output.drain_pending(0)?;

        let Output {
            table, mut written, ..
        } = self.output;
        if let Some(root) = table.files.folder()
            && !written.files.is_empty()
        {
            durable::sync_folder(&root.join("data").join(&written.folder))?;
        }

        written.digests.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(Some(Written {
            rows: self.rows,
            ..written
        }))
    }

    fn has_too_many_partitions(&self) -> bool {
        self.sorter.partition_count() as u64 > self.max_partitions
    }
}

impl Output<'_> {
    /// Starts to encode one row group. A later call appends it to its file.
    fn enqueue(&mut self, partition: &Struct, rows: &[RecordBatch], is_last: bool) -> Result<()> {
        self.drain_pending(MAX_PENDING_ROW_GROUPS - 1)?;

        let has_rows = rows.iter().any(|batch| batch.num_rows() > 0);
        let job = if has_rows {
            Some(EncodingJob::start(
                rows.to_vec(),
                self.schema.clone(),
                self.parquet_schema.clone(),
                self.table.page_rows(),
            )?)
        } else {
            None
        };
        self.pending.push_back(PendingRowGroup {
            partition: partition.clone(),
            job,
            is_last,
        });
        Ok(())
    }

    /// Stores row groups in order until at most `max_left` are pending, and after that those that
    /// are ready anyway.
    fn drain_pending(&mut self, max_left: usize) -> Result<()> {
        loop {
            let must_wait = self.pending.len() > max_left;
            let Some(group) = self
                .pending
                .pop_front_if(|group| must_wait || group.is_ready())
            else {
                return Ok(());
            };
            self.store(group)?;
        }
    }

    /// Waits for a row group and appends it to its partition's file, which is closed if it is
    /// complete or full.
    fn store(&mut self, group: PendingRowGroup) -> Result<()> {
        let PendingRowGroup {
            partition,
            job,
            is_last,
        } = group;
        let mut file = match self.open_files.remove(&partition) {
            Some(file) => file,
            None if job.is_none() => return Ok(()),
            None => self.create_file()?,
        };

        if let Some(job) = job {
            file.append(job.wait()?)?;
        }
        if is_last || file.writer.bytes_written() >= FILE_BYTES {
            return self.close_file(&partition, file);
        }

        // The descriptor is given up between row groups, so that partitions can outnumber
        // descriptors.
        file.writer.inner_mut().handle = None;
        self.open_files.insert(partition, file);
        Ok(())
    }

    /// Creates the next file. Its path does not spell the partition, because partition values are
    /// cell values.
    fn create_file(&mut self) -> Result<OpenFile> {
        let name = format!(
            "data/{}/{}{:05}.parquet",
            self.written.folder, self.file_name_prefix, self.started_files
        );
        self.started_files += 1;

        let (path, spool) = match self.table.files.folder() {
            Some(root) => {
                let path = root.join(&name);
                permissions::create_file(&path)?;
                (path, None)
            }
            // A file for a bucket is written locally, and uploaded when it is closed.
            None => {
                let draft = durable::draft(&self.scratch)?;
                (draft.path().to_owned(), Some(draft.into_temp_path()))
            }
        };

        let sink = Sink {
            path,
            spool,
            handle: None,
            hasher: Hasher::default(),
            bytes: 0,
            sync_ahead: SyncAhead::default(),
        };
        let writer =
            SerializedFileWriter::new(sink, self.parquet_schema.root_schema_ptr(), Arc::default())
                .or_fault(format_args!("cannot write {name}"))?;
        let mut statistics = Vec::new();
        statistics.resize_with(self.schema.fields().len(), Statistics::default);
        Ok(OpenFile {
            name,
            writer,
            statistics,
            rows: 0,
        })
    }

    /// Writes a file's footer, uploads or syncs the file, and records it as written.
    fn close_file(&mut self, partition: &Struct, mut file: OpenFile) -> Result<()> {
        let footer = file
            .writer
            .finish()
            .or_fault(format_args!("cannot write {}", file.name))?;
        let sink = file.writer.inner_mut();
        match sink.spool.take() {
            Some(spool) => self.table.files.upload(&spool, &file.name)?,
            None => failpoint::around(format_args!("syncing {}", file.name), || {
                sink.sync_ahead.finish()?;
                Ok(sink.open()?.sync_all()?)
            })?,
        }

        let digest = FileDigest {
            name: file.name.clone(),
            digest: sink.hasher.clone().finish(),
            bytes: sink.bytes,
        };
        let data_file = self.describe_file(partition, &file, digest.bytes, footer.row_groups())?;
        self.written
            .files
            .push(StoredFile::new(data_file, self.form.clone()));
        self.written.digests.push(digest);
        Ok(())
    }

    /// Returns the description of a finished file for an Iceberg manifest.
    fn describe_file(
        &self,
        partition: &Struct,
        file: &OpenFile,
        file_bytes: u64,
        row_groups: &[RowGroupMetaData],
    ) -> Result<DataFile> {
        let mut value_counts = HashMap::new();
        let mut null_counts = HashMap::new();
        let mut nan_counts = HashMap::new();
        let mut lower_bounds = HashMap::new();
        let mut upper_bounds = HashMap::new();
        let fields = self.table.metadata.current_schema().as_struct().fields();
        for (field, statistics) in fields.iter().zip(&file.statistics) {
            // Iceberg keeps statistics for leaves and requires none, so nested columns go without.
            let Some(kind) = field.field_type.as_primitive_type() else {
                continue;
            };
            value_counts.insert(field.id, file.rows);
            null_counts.insert(field.id, statistics.nulls);
            if field.field_type.is_floating_type() {
                nan_counts.insert(field.id, statistics.nans);
            }

            if self.classified.contains_key(&field.name) {
                continue;
            }
            if let Some(lower) = statistics.lower(kind) {
                lower_bounds.insert(field.id, lower);
            }
            if let Some(upper) = statistics.upper(kind) {
                upper_bounds.insert(field.id, upper);
            }
        }

        DataFileBuilder::default()
            .content(DataContentType::Data)
            .file_path(self.table.uri(&file.name))
            .file_format(DataFileFormat::Parquet)
            .partition(partition.clone())
            .partition_spec_id(self.table.metadata.default_partition_spec_id())
            .record_count(file.rows)
            .file_size_in_bytes(file_bytes)
            // Engines split a file at these, and maintenance knows by them that it need not be
            // written again.
            .split_offsets(Some(row_group_offsets(row_groups)))
            .column_sizes(column_sizes(row_groups))
            .value_counts(value_counts)
            .null_value_counts(null_counts)
            .nan_value_counts(nan_counts)
            .lower_bounds(lower_bounds)
            .upper_bounds(upper_bounds)
            .build()
            .or_fault("cannot describe a data file")
    }
}

impl PendingRowGroup {
    fn is_ready(&self) -> bool {
        self.job.as_ref().is_none_or(EncodingJob::is_done)
    }
}

impl OpenFile {
    fn append(&mut self, group: EncodedRowGroup) -> Result<()> {
        self.write_chunks(group.chunks)
            .or_fault(format_args!("cannot write {}", self.name))?;

        for (of_file, of_group) in self.statistics.iter_mut().zip(&group.statistics) {
            of_file.merge(of_group);
        }
        self.rows += group.rows;
        Ok(())
    }

    fn write_chunks(&mut self, chunks: Vec<Chunk>) -> parquet::errors::Result<()> {
        let mut row_group = self.writer.next_row_group()?;
        for chunk in chunks {
            chunk.append_to(&mut row_group)?;
        }
        row_group.close()?;
        Ok(())
    }
}

/// Returns the position in the file at which each row group begins.
fn row_group_offsets(row_groups: &[RowGroupMetaData]) -> Vec<i64> {
    let mut offsets = Vec::new();
    for first_chunk in row_groups
        .iter()
        .filter_map(|group| group.columns().first())
    {
        let (start, _length) = first_chunk.byte_range();
        offsets.push(start.cast_signed());
    }
    offsets
}

/// Returns the compressed size of each leaf, by its field id.
fn column_sizes(row_groups: &[RowGroupMetaData]) -> HashMap<i32, u64> {
    let mut sizes = HashMap::<i32, u64>::new();
    for chunk in row_groups.iter().flat_map(|group| group.columns()) {
        let field_id = chunk.column_descr().self_type().get_basic_info().id();
        *sizes.entry(field_id).or_default() += chunk.compressed_size().unsigned_abs();
    }
    sizes
}
