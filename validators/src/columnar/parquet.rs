//! Reads Parquet files. Each row group is read by one thread.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::{DataType, Schema, TimeUnit};
use icelock_base::{Check, Finding, Result};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReader,
    ParquetRecordBatchReaderBuilder,
};
use parquet::basic::Type as PhysicalType;
use parquet::errors::ParquetError;
use parquet::file::metadata::{ParquetMetaData, RowGroupMetaData};

use super::calendar::Calendar;
use super::size::rows_in_batch;
use super::{Mapping, parquet_limits, refused_block};
use crate::block::{Block, FileRead, ReadSummary, Reader};
use crate::{InputFile, parallel};

/// How many uncompressed bytes of a row group one batch should hold.
const BATCH_BYTES: i64 = 2 << 20;

/// Everything that a thread needs to read one row group of a file.
struct Plan<'a> {
    reader: &'a Reader<'a>,
    /// The metadata for reading all columns, with INT96 timestamps in microseconds.
    metadata: ArrowReaderMetadata,
    mapping: Mapping,
    /// The positions of the INT96 columns. Arrow wraps a distant INT96 timestamp around when it
    /// reads nanoseconds, and truncates a precise one when it reads microseconds. So these columns
    /// are read both ways, and a value is accepted only if the two agree.
    int96_columns: Vec<usize>,
    /// The metadata for reading INT96 timestamps in nanoseconds.
    int96_in_nanos: ArrowReaderMetadata,
}

/// Reads a Parquet file, and passes its checked blocks to `collect` in order.
pub fn read(reader: &Reader<'_>, mut collect: impl FnMut(Block) -> Result<()>) -> Result<FileRead> {
    let metadata = match open(reader.file)? {
        Ok(metadata) => metadata,
        Err(refusal) => return Ok(Err(vec![refusal])),
    };
    let plan = match Plan::new(reader, metadata) {
        Ok(plan) => plan,
        Err(refusals) => return Ok(Err(refusals)),
    };

    let mut groups = Vec::new();
    let mut next_line = 1_u64;
    for (group, group_metadata) in plan.metadata.metadata().row_groups().iter().enumerate() {
        groups.push((group, next_line));
        next_line = next_line.saturating_add(group_metadata.num_rows().unsigned_abs());
    }

    let work = |(group, first_line): (usize, u64), emit: &mut dyn FnMut(Result<Block>) -> bool| {
        let outcome = plan.read_group(group, first_line, emit);
        match outcome {
            Ok(Ok(())) => {}
            Ok(Err(cause)) => {
                emit(Ok(refused_block(reader, unreadable(&cause), first_line)));
            }
            Err(fault) => {
                emit(Err(fault));
            }
        }
    };
    parallel::in_order(reader.threads, groups.into_iter(), work, |block| {
        collect(block?)
    })?;
    Ok(Ok(ReadSummary::without_warnings("Parquet")))
}

/// Reads a file's metadata, or returns the finding that refuses the file.
pub fn open(file: &InputFile) -> Result<Result<ArrowReaderMetadata, Finding>> {
    if let Some(refusal) = parquet_limits::check_footer(file)? {
        return Ok(Err(refusal));
    }

    // The Arrow schema that the writer embedded is skipped, because it only brings other layouts of
    // the same values.
    let options = ArrowReaderOptions::new().with_skip_arrow_metadata(true);
    let source = fs_err::File::open(&file.path)?;
    Ok(ArrowReaderMetadata::load(source.file(), options).map_err(|cause| unreadable(&cause)))
}

impl<'a> Plan<'a> {
    fn new(reader: &'a Reader<'a>, original: ArrowReaderMetadata) -> Result<Self, Vec<Finding>> {
        let file = original.metadata();
        let rows_in_groups: i128 = file
            .row_groups()
            .iter()
            .map(|group| i128::from(group.num_rows()))
            .sum();
        if rows_in_groups != i128::from(file.file_metadata().num_rows()) {
            return Err(vec![unreadable(
                &"its row groups do not add up to its stated number of rows",
            )]);
        }

        let (schema, int96_columns) = schema_with_int96_in_micros(&original);
        let leaves = original.parquet_schema().columns();
        let int96_leaves = leaves
            .iter()
            .filter(|leaf| leaf.physical_type() == PhysicalType::INT96)
            .count();
        if int96_leaves > int96_columns.len() {
            return Err(vec![nested_int96()]);
        }

        let calendar = Calendar::of_writer(|key| metadata_value(file, key));
        let mapping = Mapping::new(reader, &schema, &int96_columns, calendar)?;

        let metadata = if int96_columns.is_empty() {
            original.clone()
        } else {
            let in_micros = ArrowReaderOptions::new().with_schema(Arc::new(schema));
            ArrowReaderMetadata::try_new(file.clone(), in_micros)
                .map_err(|cause| vec![unreadable(&cause)])?
        };
        Ok(Self {
            reader,
            metadata,
            mapping,
            int96_columns,
            int96_in_nanos: original,
        })
    }

    /// Reads one row group, and passes its blocks to `emit`. The inner error is the file's fault,
    /// and the outer one is ours.
    fn read_group(
        &self,
        group: usize,
        first_line: u64,
        emit: &mut dyn FnMut(Result<Block>) -> bool,
    ) -> Result<Result<(), ParquetError>> {
        let stated = self.metadata.metadata().row_group(group);
        let row_bytes =
            match parquet_limits::estimate_row_bytes(self.reader.file, stated, self.reader.limits)?
            {
                Ok(row_bytes) => row_bytes,
                Err(refusal) => {
                    emit(Ok(refused_block(self.reader, refusal, first_line)));
                    return Ok(Ok(()));
                }
            };
        let batch_rows = rows_in_batch(preferred_batch_rows(stated), row_bytes);

        let int96_only =
            ProjectionMask::roots(self.metadata.parquet_schema(), self.int96_columns.clone());
        let batches = self.open_group(&self.metadata, group, ProjectionMask::all(), batch_rows)?;
        let nanos_batches = self.open_group(&self.int96_in_nanos, group, int96_only, batch_rows)?;
        let (batches, mut nanos_batches) = match (batches, nanos_batches) {
            (Ok(batches), Ok(nanos_batches)) => (batches, nanos_batches),
            (Err(cause), _) | (_, Err(cause)) => return Ok(Err(cause)),
        };

        let mut line = first_line;
        for batch in batches {
            let nanos = if self.int96_columns.is_empty() {
                None
            } else {
                nanos_batches.next()
            };
            let (batch, nanos) = match (batch, nanos) {
                (Ok(batch), None) => (batch, None),
                (Ok(batch), Some(Ok(nanos))) => (batch, Some(nanos)),
                (Err(cause), _) | (_, Some(Err(cause))) => return Ok(Err(cause.into())),
            };

            let source_bytes = share_of_compressed_bytes(stated, batch.num_rows());
            let int96_nanos = |in_file| self.int96_column(nanos.as_ref()?, in_file);
            let block =
                self.mapping
                    .read_block(self.reader, &batch, line, source_bytes, int96_nanos);
            line = line.saturating_add(batch.num_rows() as u64);
            if !emit(block) {
                return Ok(Ok(()));
            }
        }

        if i128::from(line - first_line) != i128::from(stated.num_rows()) {
            return Ok(Err(ParquetError::General(
                "a row group does not have the rows that it states".into(),
            )));
        }
        Ok(Ok(()))
    }

    /// Returns a reader for some columns of one row group. The inner error is the file's fault, and
    /// the outer one is ours.
    fn open_group(
        &self,
        metadata: &ArrowReaderMetadata,
        group: usize,
        columns: ProjectionMask,
        batch_rows: usize,
    ) -> Result<Result<ParquetRecordBatchReader, ParquetError>> {
        // Each reader opens the file for itself, because clones of one handle share their position.
        let source = fs_err::File::open(&self.reader.file.path)?.into_file();
        let builder = ParquetRecordBatchReaderBuilder::new_with_metadata(source, metadata.clone());
        Ok(builder
            .with_row_groups(vec![group])
            .with_projection(columns)
            .with_batch_size(batch_rows)
            .build())
    }

    /// Finds the file's column at position `in_file` in a batch that has only the INT96 columns.
    fn int96_column<'b>(
        &self,
        int96_batch: &'b RecordBatch,
        in_file: usize,
    ) -> Option<&'b ArrayRef> {
        let position = self
            .int96_columns
            .iter()
            .position(|int96| *int96 == in_file)?;
        Some(int96_batch.column(position))
    }
}

/// Returns the file's schema with each top-level INT96 column in microseconds, and the positions of
/// those columns.
fn schema_with_int96_in_micros(metadata: &ArrowReaderMetadata) -> (Schema, Vec<usize>) {
    let mut fields: Vec<_> = metadata
        .schema()
        .fields()
        .iter()
        .map(|field| field.as_ref().clone())
        .collect();
    let stored_fields = metadata.parquet_schema().root_schema().get_fields();

    let mut int96_columns = Vec::new();
    for (in_file, (field, stored)) in fields.iter_mut().zip(stored_fields).enumerate() {
        let is_int96 = stored.is_primitive() && stored.get_physical_type() == PhysicalType::INT96;
        if is_int96 && !field.data_type().is_nested() {
            field.set_data_type(DataType::Timestamp(TimeUnit::Microsecond, None));
            int96_columns.push(in_file);
        }
    }
    (Schema::new(fields), int96_columns)
}

/// Looks a key up in the file's key-value metadata. A key without a value gives the empty string.
fn metadata_value<'a>(file: &'a ParquetMetaData, key: &str) -> Option<&'a str> {
    let pairs = file.file_metadata().key_value_metadata()?;
    let pair = pairs.iter().find(|pair| pair.key == key)?;
    Some(pair.value.as_deref().unwrap_or_default())
}

/// Returns how many of a group's rows make about [`BATCH_BYTES`].
fn preferred_batch_rows(group: &RowGroupMetaData) -> usize {
    let average_row_bytes = group.total_byte_size() / group.num_rows().max(1);
    (BATCH_BYTES / average_row_bytes.max(1)).clamp(16, 16_384) as usize
}

/// Returns the part of a group's size in the file that falls to `rows` of its rows.
fn share_of_compressed_bytes(group: &RowGroupMetaData, rows: usize) -> u64 {
    let group_rows = group.num_rows().max(1);
    (group.compressed_size() as f64 * rows as f64 / group_rows as f64) as u64
}

fn nested_int96() -> Finding {
    let problem =
        "the file has INT96 timestamps inside a nested column, where they cannot be read exactly";
    Finding::error(Check::Format, problem).hint(
        "write them as INT64; in Spark, set spark.sql.parquet.outputTimestampType to \
             TIMESTAMP_MICROS",
    )
}

fn unreadable(cause: &dyn std::fmt::Display) -> Finding {
    let mut cause = cause.to_string();
    // A page can unpack to more than its header says, and the decompressor then stops only at the
    // memory limit.
    if cause.contains("out of memory") {
        return super::out_of_memory();
    }

    for noise in ["Parquet argument error: ", "Parquet error: ", "External: "] {
        cause = cause.replace(noise, "");
    }
    // The first letter is left out so that both "Encrypt" and "encrypt" match.
    let is_encrypted = cause.contains("ncrypt");
    let hint = if is_encrypted {
        "write the file without encryption"
    } else {
        "the file is damaged: write it anew"
    };
    Finding::error(
        Check::Format,
        format!("the Parquet file cannot be read: {cause}"),
    )
    .hint(hint)
}
