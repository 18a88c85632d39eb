//! Reads Arrow IPC, as a file (also called Feather) or as a stream.

use std::io::BufReader;
use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchReader};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef, TimeUnit};
use arrow::error::ArrowError;
use arrow::ipc::reader::{FileReader, StreamReader};
use icelock_base::{Check, Finding, Result};
use icelock_contracts::MAX_NESTING_DEPTH;

use super::calendar::Calendar;
use super::framing::{TOO_DEEP, require_blocks_within, require_messages_within};
use super::size::{plain_row_bytes, rows_in_batch};
use super::{Mapping, refused_block};
use crate::block::{Block, FileRead, ReadSummary, Reader};
use crate::format::first_bytes;
use crate::{InputFile, overexpanded, parallel};

const BATCH_ROWS: usize = 16_384;

type Batches = Box<dyn RecordBatchReader + Send>;

/// Reads an Arrow file or stream, and passes its checked blocks to `collect` in order.
pub fn read(reader: &Reader<'_>, mut collect: impl FnMut(Block) -> Result<()>) -> Result<FileRead> {
    let (mut batches, schema) = match open(reader.file)? {
        Ok(opened) => opened,
        Err(refusal) => return Ok(Err(vec![refusal])),
    };
    let mapping = match Mapping::new(reader, &schema, &[], Calendar::default()) {
        Ok(mapping) => mapping,
        Err(refusals) => return Ok(Err(refusals)),
    };

    // This stays `None` after an error, because Arrow's reader would go on from the middle of a
    // message.
    let mut next_line = Some(1_u64);
    let numbered_batches = std::iter::from_fn(move || {
        let batch = batches.next()?;
        let line = next_line.take()?;
        if let Ok(batch) = &batch {
            next_line = Some(line.saturating_add(batch.num_rows() as u64));
        }
        Some((line, batch))
    });

    let work = |(line, batch): (u64, Result<RecordBatch, ArrowError>),
                emit: &mut dyn FnMut(Result<Block>) -> bool| {
        match batch {
            Ok(batch) => read_batch(reader, &mapping, &schema, &batch, line, emit),
            Err(cause) => {
                emit(Ok(refused_block(reader, unreadable(&cause), line)));
            }
        }
    };
    parallel::in_order(reader.threads, numbered_batches, work, |block| {
        collect(block?)
    })?;
    Ok(Ok(ReadSummary::without_warnings("Arrow IPC")))
}

/// Returns a file's batches and its schema in plain types, or the finding that refuses the file.
pub fn open(file: &InputFile) -> Result<Result<(Batches, SchemaRef), Finding>> {
    let source = BufReader::new(fs_err::File::open(&file.path)?);
    let is_file_format = first_bytes(file)?.starts_with(b"ARROW1");
    let opened = if is_file_format {
        open_as_file(source, file.bytes)
    } else {
        open_as_stream(source, file.bytes)
    };
    let batches = match opened {
        Ok(batches) => batches,
        Err(cause) => return Ok(Err(unreadable(&cause))),
    };

    let schema = plain_schema(&batches.schema());
    Ok(Ok((batches, schema)))
}

fn open_as_file(mut source: BufReader<fs_err::File>, size: u64) -> Result<Batches, ArrowError> {
    require_blocks_within(&mut source, size)?;
    Ok(Box::new(FileReader::try_new(source, None)?))
}

fn open_as_stream(mut source: BufReader<fs_err::File>, size: u64) -> Result<Batches, ArrowError> {
    require_messages_within(&mut source, size)?;
    Ok(Box::new(StreamReader::try_new(source, None)?))
}

/// Passes the rows of one of the file's batches to `emit`, in checked blocks of a bounded size.
fn read_batch(
    reader: &Reader<'_>,
    mapping: &Mapping,
    schema: &SchemaRef,
    batch: &RecordBatch,
    first_line: u64,
    emit: &mut dyn FnMut(Result<Block>) -> bool,
) {
    // A column of nulls or of runs can claim any length, and each row takes at least a byte.
    if batch.num_rows() as u64 > reader.limits.max_unpacked_bytes(reader.file.bytes) {
        emit(Ok(refused_block(
            reader,
            overexpanded(reader.limits),
            first_line,
        )));
        return;
    }

    let batch_rows = rows_in_batch(BATCH_ROWS, plain_row_bytes(batch));
    for offset in (0..batch.num_rows()).step_by(batch_rows) {
        let length = batch_rows.min(batch.num_rows() - offset);
        let block = match in_plain_types(&batch.slice(offset, length), schema) {
            Ok(rows) => mapping.read_block(
                reader,
                &rows,
                first_line.saturating_add(offset as u64),
                0,
                |_| None,
            ),
            Err(cause) => Ok(refused_block(reader, unreadable(&cause), first_line)),
        };
        if !emit(block) {
            return;
        }
    }
}

/// Returns the schema with each field in its plain type.
pub(super) fn plain_schema(schema: &Schema) -> SchemaRef {
    Arc::new(Schema::new(Vec::from_iter(
        schema.fields().iter().map(plain_field),
    )))
}

/// Arrow has several layouts for the same values. This returns the plain one, which is the one that
/// is converted.
fn plain_type(kind: &DataType) -> DataType {
    match kind {
        DataType::Dictionary(_, values) => plain_type(values),
        DataType::RunEndEncoded(_, values) => plain_type(values.data_type()),
        DataType::LargeUtf8 | DataType::Utf8View => DataType::Utf8,
        DataType::LargeBinary | DataType::BinaryView => DataType::Binary,
        DataType::List(item)
        | DataType::LargeList(item)
        | DataType::FixedSizeList(item, _)
        | DataType::ListView(item)
        | DataType::LargeListView(item) => DataType::List(plain_field(item)),
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(plain_field).collect()),
        DataType::Map(entry, is_sorted) => DataType::Map(plain_field(entry), *is_sorted),
        DataType::Float16 => DataType::Float32,
        DataType::Date64 => DataType::Timestamp(TimeUnit::Millisecond, None),
        other => other.clone(),
    }
}

fn plain_field(field: &FieldRef) -> FieldRef {
    Field::new(
        field.name(),
        plain_type(field.data_type()),
        field.is_nullable(),
    )
    .into()
}

/// Casts a batch to its plain schema. A value that cannot be cast is an error, and never becomes a
/// null.
pub(super) fn in_plain_types(
    batch: &RecordBatch,
    schema: &SchemaRef,
) -> Result<RecordBatch, ArrowError> {
    let strict = CastOptions {
        safe: false,
        ..CastOptions::default()
    };
    let mut columns = Vec::with_capacity(batch.num_columns());
    for (column, field) in batch.columns().iter().zip(schema.fields()) {
        columns.push(cast_with_options(column, field.data_type(), &strict)?);
    }
    RecordBatch::try_new(schema.clone(), columns)
}

fn unreadable(cause: &ArrowError) -> Finding {
    let cause = cause.to_string();
    if cause.contains("out of memory") {
        return super::out_of_memory();
    }
    if cause.contains(TOO_DEEP) {
        let problem = format!("the file's columns nest more than {MAX_NESTING_DEPTH} deep");
        return Finding::error(Check::Limit, problem).hint("write only the contract's columns");
    }
    Finding::error(
        Check::Format,
        format!("the Arrow file cannot be read: {cause}"),
    )
    .hint("the file is damaged: write it anew")
}
