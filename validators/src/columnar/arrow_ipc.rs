//! Arrow IPC, as a file (also called Feather) or as a stream.

use std::io::BufReader;
use std::sync::Arc;

use arrow::array::{Array, RecordBatch, RecordBatchReader};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef, TimeUnit};
use arrow::error::ArrowError;
use arrow::ipc::reader::{FileReader, StreamReader};
use icelock_contracts::DEEPEST_NESTING;
use icelock_trust::{Check, Finding, Result};

use super::Mapping;
use super::calendar::Calendar;
use super::framing::{TOO_DEEP, require_blocks_within, require_messages_within};
use super::size::{plain_value_bytes, rows_in_batch};
use crate::block::{Block, FileRead, Read, Reader};
use crate::format::first_bytes;
use crate::{InputFile, overexpanded, parallel};

const BATCH_ROWS: usize = 16_384;

pub fn read(reader: &Reader<'_>, mut collect: impl FnMut(Block) -> Result<()>) -> Result<FileRead> {
    let (batches, schema) = match open(reader.file)? {
        Ok(opened) => opened,
        Err(refusal) => return Ok(Err(vec![refusal])),
    };
    let mapping = match Mapping::new(reader, &schema, &[], Calendar::default()) {
        Ok(mapping) => mapping,
        Err(refusals) => return Ok(Err(refusals)),
    };
    // After an error the reader would go on from the middle of a message.
    let numbered = batches.scan(Some(1), |next_line: &mut Option<u64>, batch| {
        let line = (*next_line)?;
        *next_line = batch.as_ref().ok().map(|batch| line.saturating_add(batch.num_rows() as u64));
        Some((line, batch))
    });
    let work = |(line, batch): (u64, Result<RecordBatch, ArrowError>), emit: &mut dyn FnMut(Result<Block>) -> bool| {
        let refuse = |cause| Ok(Block::refused(unreadable(&cause).in_file(&reader.file.name).on_line(line)));
        let batch = match batch {
            Ok(batch) => batch,
            Err(cause) => {
                emit(refuse(cause));
                return;
            }
        };
        // A column of nulls or of runs can claim any length, and each row takes at least a byte.
        if batch.num_rows() as u64 > reader.limits.most_unpacked(reader.file.bytes) {
            emit(Ok(Block::refused(overexpanded(reader.limits).in_file(&reader.file.name).on_line(line))));
            return;
        }
        let row_bytes =
            batch.columns().iter().map(|column| plain_value_bytes(&column.to_data())).fold(0, u64::saturating_add);
        let batch_rows = rows_in_batch(BATCH_ROWS, row_bytes);
        let block = |offset: usize| match in_plain_types(
            &batch.slice(offset, batch_rows.min(batch.num_rows() - offset)),
            &schema,
        ) {
            Ok(rows) => mapping.block(reader, &rows, line.saturating_add(offset as u64), 0, |_| None),
            Err(cause) => refuse(cause),
        };
        (0..batch.num_rows()).step_by(batch_rows).map(block).all(emit);
    };
    parallel::in_order(reader.threads, numbered, work, |block| collect(block?))?;
    Ok(Ok(Read::plainly("Arrow IPC")))
}

type Batches = Box<dyn RecordBatchReader + Send>;

/// Also gives its schema, in plain types.
pub fn open(file: &InputFile) -> Result<Result<(Batches, SchemaRef), Finding>> {
    let mut source = BufReader::new(fs_err::File::open(&file.path)?);
    let opened: Result<Batches, _> = if first_bytes(file)?.starts_with(b"ARROW1") {
        require_blocks_within(&mut source, file.bytes)
            .and_then(|()| FileReader::try_new(source, None))
            .map(|batches| Box::new(batches) as _)
    } else {
        require_messages_within(&mut source, file.bytes)
            .and_then(|()| StreamReader::try_new(source, None))
            .map(|batches| Box::new(batches) as _)
    };
    Ok(opened.map_err(|cause| unreadable(&cause)).map(|batches| {
        let schema = plain_schema(&batches.schema());
        (batches, schema)
    }))
}

pub(super) fn plain_schema(schema: &Schema) -> SchemaRef {
    Arc::new(Schema::new(Vec::from_iter(schema.fields().iter().map(plain_field))))
}

/// Arrow has several layouts for the same values.
fn plain(kind: &DataType) -> DataType {
    match kind {
        DataType::Dictionary(_, values) => plain(values),
        DataType::RunEndEncoded(_, values) => plain(values.data_type()),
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
    Field::new(field.name(), plain(field.data_type()), field.is_nullable()).into()
}

pub(super) fn in_plain_types(batch: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch, ArrowError> {
    let strict = CastOptions { safe: false, ..CastOptions::default() };
    let columns = batch
        .columns()
        .iter()
        .zip(schema.fields())
        .map(|(column, field)| cast_with_options(column, field.data_type(), &strict));
    RecordBatch::try_new(schema.clone(), columns.collect::<Result<_, _>>()?)
}

fn unreadable(cause: &ArrowError) -> Finding {
    if cause.to_string().contains("out of memory") {
        return super::out_of_memory();
    }
    if cause.to_string().contains(TOO_DEEP) {
        let problem = format!("the file's columns nest more than {DEEPEST_NESTING} deep");
        return Finding::error(Check::Limit, problem).hint("write only the contract's columns");
    }
    Finding::error(Check::Format, format!("the Arrow file cannot be read: {cause}"))
        .hint("the file is damaged: write it anew")
}
