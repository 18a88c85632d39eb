//! Avro container files, one block to a thread.
//!
//! The library ends quietly where a file is cut, and never ends on a block that has more bytes than its rows take.
//! So the blocks are found here, and it is given one at a time.

use std::io::{self, BufRead, BufReader, Read as _, Seek, SeekFrom};
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use arrow_avro::reader::{ReaderBuilder, read_header_info};
use icelock_trust::{Check, Finding, Result};

use super::Mapping;
use super::arrow_ipc::{in_plain_types, plain_schema};
use super::calendar::Calendar;
use super::size::{plain_value_bytes, rows_in_batch};
use crate::block::{Block, FileRead, Read, Reader};
use crate::{InputFile, overexpanded, parallel};

const BATCH_ROWS: usize = 16_384;

pub struct Container {
    header: Vec<u8>,
    sync: [u8; 16],
    /// In plain types.
    pub schema: SchemaRef,
    calendar: Calendar,
}

struct StoredBlock {
    first_line: u64,
    rows: u64,
    bytes: Vec<u8>,
}

pub fn read(reader: &Reader<'_>, mut collect: impl FnMut(Block) -> Result<()>) -> Result<FileRead> {
    let container = match open(reader.file)? {
        Ok(container) => container,
        Err(refusal) => return Ok(Err(vec![refusal])),
    };
    let mapping = match Mapping::new(reader, &container.schema, &[], container.calendar) {
        Ok(mapping) => mapping,
        Err(refusals) => return Ok(Err(refusals)),
    };
    let mut source = BufReader::new(fs_err::File::open(&reader.file.path)?);
    source.seek(SeekFrom::Start(container.header.len() as u64))?;
    let mut next_line = Some(1_u64);
    let blocks = std::iter::from_fn(|| {
        let line = next_line.take()?;
        let stored = container.next_block(&mut source, line).transpose()?;
        next_line = stored.as_ref().ok().map(|block| line.saturating_add(block.rows));
        Some(stored.map_err(|cause| unreadable(&cause).on_line(line)))
    });
    let work = |stored: Result<StoredBlock, Finding>, emit: &mut dyn FnMut(Result<Block>) -> bool| {
        let mut refuse = |refusal: Finding| _ = emit(Ok(Block::refused(refusal.in_file(&reader.file.name))));
        let stored = match stored {
            Ok(stored) => stored,
            Err(refusal) => return refuse(refusal),
        };
        let rows = match container.decode(&stored, reader) {
            Ok(rows) => rows,
            Err(refusal) => return refuse(refusal.on_line(stored.first_line)),
        };
        let row_bytes =
            rows.columns().iter().map(|column| plain_value_bytes(&column.to_data())).fold(0, u64::saturating_add);
        let batch_rows = rows_in_batch(BATCH_ROWS, row_bytes);
        let block = |offset: usize| {
            let line = stored.first_line.saturating_add(offset as u64);
            let source_bytes = if offset == 0 { stored.bytes.len() as u64 } else { 0 };
            match in_plain_types(&rows.slice(offset, batch_rows.min(rows.num_rows() - offset)), &container.schema) {
                Ok(batch) => mapping.block(reader, &batch, line, source_bytes, |_| None),
                Err(cause) => Ok(Block::refused(unreadable(&cause).in_file(&reader.file.name).on_line(line))),
            }
        };
        (0..rows.num_rows()).step_by(batch_rows).map(block).all(emit);
    };
    parallel::in_order(reader.threads, blocks, work, |block| collect(block?))?;
    Ok(Ok(Read::plainly("Avro")))
}

pub fn open(file: &InputFile) -> Result<Result<Container, Finding>> {
    let info = match read_header_info(BufReader::new(fs_err::File::open(&file.path)?)) {
        Ok(info) => info,
        Err(cause) => return Ok(Err(unreadable(&cause))),
    };
    let mut header = Vec::new();
    fs_err::File::open(&file.path)?.take(info.header_len()).read_to_end(&mut header)?;
    let opened = ReaderBuilder::new().build(header.as_slice()).map_err(|cause| unreadable(&cause));
    let described = opened.map(|without_rows| {
        let stated = |key: &str| without_rows.avro_header().get(key).and_then(|value| str::from_utf8(value).ok());
        (plain_schema(&without_rows.schema()), Calendar::of_writer(stated))
    });
    Ok(described.map(|(schema, calendar)| Container { header, sync: info.sync(), schema, calendar }))
}

impl Container {
    /// `None` at the end of the file.
    fn next_block(&self, source: &mut impl BufRead, first_line: u64) -> io::Result<Option<StoredBlock>> {
        if source.fill_buf()?.is_empty() {
            return Ok(None);
        }
        let rows = read_count(source)?;
        let length = read_count(source)?;
        let mut bytes = Vec::new();
        source.take(length).read_to_end(&mut bytes)?;
        let mut sync = [0; 16];
        source.read_exact(&mut sync).map_err(|_| io::Error::other("it ends in the middle of a block"))?;
        if sync != self.sync {
            return Err(io::Error::other("a block does not end where it says"));
        }
        Ok(Some(StoredBlock { first_line, rows, bytes }))
    }

    fn decode(&self, stored: &StoredBlock, reader: &Reader<'_>) -> Result<RecordBatch, Box<Finding>> {
        // Each row takes at least a byte.
        if stored.rows > reader.limits.most_unpacked(stored.bytes.len() as u64) {
            return Err(overexpanded(reader.limits).into());
        }
        // The library is told of more rows than there can be, and asked for those that the block states. Any bytes
        // that are left then make a second batch or an error.
        let framing = [write_count(2 * stored.rows + 2), write_count(stored.bytes.len() as u64)].concat();
        let file =
            self.header.as_slice().chain(framing.as_slice()).chain(stored.bytes.as_slice()).chain(&self.sync[..]);
        let batches = ReaderBuilder::new().with_batch_size(stored.rows.max(1) as usize).build(file);
        let mut batches = batches.map_err(|cause| unreadable(&cause))?;
        match batches.next().transpose().map_err(|cause| unreadable(&cause))? {
            Some(rows) if rows.num_rows() as u64 == stored.rows && batches.next().is_none() => Ok(rows),
            None if stored.rows == 0 => Ok(RecordBatch::new_empty(Arc::clone(&self.schema))),
            _ => Err(unreadable(&"a block does not have the rows that it states").into()),
        }
    }
}

/// Avro writes a number in groups of seven bits, with its sign in the lowest.
fn read_count(source: &mut impl BufRead) -> io::Result<u64> {
    let mut number = 0;
    for shift in (0..63).step_by(7) {
        let mut byte = [0];
        source.read_exact(&mut byte).map_err(|_| io::Error::other("it ends in the middle of a block"))?;
        number |= u64::from(byte[0] & 0x7f) << shift;
        if byte[0] < 0x80 && number & 1 == 0 {
            return Ok(number >> 1);
        } else if byte[0] < 0x80 {
            break;
        }
    }
    Err(io::Error::other("a block has no possible length"))
}

fn write_count(count: u64) -> Vec<u8> {
    let mut number = count << 1;
    let mut bytes = Vec::new();
    while number >= 0x80 {
        bytes.push(number as u8 | 0x80);
        number >>= 7;
    }
    bytes.push(number as u8);
    bytes
}

fn unreadable(cause: &dyn std::fmt::Display) -> Finding {
    let cause = cause.to_string();
    if cause.contains("out of memory") {
        return super::out_of_memory();
    }
    let hint = match ["codec", "feature"].iter().any(|word| cause.to_lowercase().contains(word)) {
        true => "write it with deflate, snappy or zstandard",
        false => "the file is damaged: write it anew",
    };
    Finding::error(Check::Format, format!("the Avro file cannot be read: {}", icelock_trust::text::clipped(&cause)))
        .hint(hint)
}
