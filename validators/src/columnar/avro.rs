//! Reads Avro container files. Each block is decoded by one thread.
//!
//! The arrow-avro crate stops without an error where a file is truncated, and never returns on a
//! block that has more bytes than its rows take. So this module finds the blocks itself, and gives
//! the crate one at a time.

use std::io::{self, BufRead, BufReader, Read as _, Seek, SeekFrom};
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use arrow_avro::reader::{ReaderBuilder, read_header_info};
use icelock_base::{Check, Finding, Result};

use super::arrow_ipc::{in_plain_types, plain_schema};
use super::calendar::Calendar;
use super::size::{plain_row_bytes, rows_in_batch};
use super::{Mapping, refused_block};
use crate::block::{Block, FileRead, ReadSummary, Reader};
use crate::{InputFile, overexpanded, parallel};

const BATCH_ROWS: usize = 16_384;

/// What the header of an Avro container file says.
pub struct Container {
    /// The header as it stands in the file.
    header: Vec<u8>,
    /// The marker that ends each block.
    sync: [u8; 16],
    /// The file's schema, in plain types.
    pub schema: SchemaRef,
    calendar: Calendar,
}

/// One block of the file, not yet decompressed or decoded.
struct StoredBlock {
    first_line: u64,
    /// The number of rows that the block claims to have.
    rows: u64,
    bytes: Vec<u8>,
}

/// Reads an Avro file, and passes its checked blocks to `collect` in order.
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
    // This stays `None` after an error, so that nothing further is read.
    let mut next_line = Some(1_u64);
    let blocks = std::iter::from_fn(|| {
        let line = next_line.take()?;
        match container.next_block(&mut source, line) {
            Ok(Some(stored)) => {
                next_line = Some(line.saturating_add(stored.rows));
                Some(Ok(stored))
            }
            Ok(None) => None,
            Err(cause) => Some(Err(unreadable(&cause).on_line(line))),
        }
    });

    let work = |stored: Result<StoredBlock, Finding>,
                emit: &mut dyn FnMut(Result<Block>) -> bool| match stored {
        Ok(stored) => read_stored_block(reader, &container, &mapping, &stored, emit),
        Err(refusal) => {
            emit(Ok(Block::refused(refusal.in_file(&reader.file.name))));
        }
    };
    parallel::in_order(reader.threads, blocks, work, |block| collect(block?))?;
    Ok(Ok(ReadSummary::without_warnings("Avro")))
}

/// Reads a file's header, or returns the finding that refuses the file.
pub fn open(file: &InputFile) -> Result<Result<Container, Finding>> {
    let info = match read_header_info(BufReader::new(fs_err::File::open(&file.path)?)) {
        Ok(info) => info,
        Err(cause) => return Ok(Err(unreadable(&cause))),
    };
    let mut header = Vec::new();
    fs_err::File::open(&file.path)?
        .take(info.header_len())
        .read_to_end(&mut header)?;

    // The header alone is a valid file without rows.
    let (schema, calendar) = match ReaderBuilder::new().build(header.as_slice()) {
        Ok(empty_file) => {
            let lookup = |key: &str| {
                empty_file
                    .avro_header()
                    .get(key)
                    .and_then(|value| str::from_utf8(value).ok())
            };
            (
                plain_schema(&empty_file.schema()),
                Calendar::of_writer(lookup),
            )
        }
        Err(cause) => return Ok(Err(unreadable(&cause))),
    };
    Ok(Ok(Container {
        header,
        sync: info.sync(),
        schema,
        calendar,
    }))
}

/// Decodes one block of the file, and passes its rows to `emit` in checked blocks of a bounded
/// size.
fn read_stored_block(
    reader: &Reader<'_>,
    container: &Container,
    mapping: &Mapping,
    stored: &StoredBlock,
    emit: &mut dyn FnMut(Result<Block>) -> bool,
) {
    let rows = match container.decode(stored, reader) {
        Ok(rows) => rows,
        Err(refusal) => {
            emit(Ok(refused_block(reader, *refusal, stored.first_line)));
            return;
        }
    };

    let batch_rows = rows_in_batch(BATCH_ROWS, plain_row_bytes(&rows));
    for offset in (0..rows.num_rows()).step_by(batch_rows) {
        let line = stored.first_line.saturating_add(offset as u64);
        let source_bytes = if offset == 0 {
            stored.bytes.len() as u64
        } else {
            0
        };
        let length = batch_rows.min(rows.num_rows() - offset);
        let block = match in_plain_types(&rows.slice(offset, length), &container.schema) {
            Ok(batch) => mapping.read_block(reader, &batch, line, source_bytes, |_| None),
            Err(cause) => Ok(refused_block(reader, unreadable(&cause), line)),
        };
        if !emit(block) {
            return;
        }
    }
}

impl Container {
    /// Reads the next block without decoding it. Returns `None` at the end of the file.
    fn next_block(
        &self,
        source: &mut impl BufRead,
        first_line: u64,
    ) -> io::Result<Option<StoredBlock>> {
        if source.fill_buf()?.is_empty() {
            return Ok(None);
        }

        let rows = read_count(source)?;
        let length = read_count(source)?;
        let mut bytes = Vec::new();
        source.take(length).read_to_end(&mut bytes)?;

        let mut sync = [0; 16];
        source
            .read_exact(&mut sync)
            .map_err(|_| io::Error::other("it ends in the middle of a block"))?;
        if sync != self.sync {
            return Err(io::Error::other("a block does not end where it says"));
        }
        Ok(Some(StoredBlock {
            first_line,
            rows,
            bytes,
        }))
    }

    /// Decodes a block, by presenting it to the crate as a file that has no other block.
    fn decode(
        &self,
        stored: &StoredBlock,
        reader: &Reader<'_>,
    ) -> Result<RecordBatch, Box<Finding>> {
        // Each row takes at least a byte.
        if stored.rows > reader.limits.max_unpacked_bytes(stored.bytes.len() as u64) {
            return Err(overexpanded(reader.limits).into());
        }

        // The crate is told of more rows than there can be, and asked for those that the block
        // states. Any bytes that are left then make a second batch or an error.
        let framing = [
            encode_count(2 * stored.rows + 2),
            encode_count(stored.bytes.len() as u64),
        ]
        .concat();
        let file = self
            .header
            .as_slice()
            .chain(framing.as_slice())
            .chain(stored.bytes.as_slice())
            .chain(&self.sync[..]);
        let builder = ReaderBuilder::new().with_batch_size(stored.rows.max(1) as usize);
        let mut batches = builder.build(file).map_err(|cause| unreadable(&cause))?;

        match batches.next() {
            Some(Err(cause)) => Err(unreadable(&cause).into()),
            Some(Ok(rows)) if rows.num_rows() as u64 == stored.rows && batches.next().is_none() => {
                Ok(rows)
            }
            None if stored.rows == 0 => Ok(RecordBatch::new_empty(Arc::clone(&self.schema))),
            _ => Err(unreadable(&"a block does not have the rows that it states").into()),
        }
    }
}

/// Reads a number that must not be negative. Avro writes it in groups of seven bits, with its sign
/// in the lowest bit.
fn read_count(source: &mut impl BufRead) -> io::Result<u64> {
    let mut number = 0;
    for shift in (0..63).step_by(7) {
        let mut byte = [0];
        source
            .read_exact(&mut byte)
            .map_err(|_| io::Error::other("it ends in the middle of a block"))?;
        number |= u64::from(byte[0] & 0x7f) << shift;

        let is_last_byte = byte[0] < 0x80;
        if is_last_byte {
            let is_negative = number & 1 != 0;
            if is_negative {
                break;
            }
            return Ok(number >> 1);
        }
    }
    Err(io::Error::other("a block has no possible length"))
}

/// Returns the bytes that [`read_count`] reads as `count`.
fn encode_count(count: u64) -> Vec<u8> {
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

    let lowercase = cause.to_lowercase();
    let is_unsupported_codec = lowercase.contains("codec") || lowercase.contains("feature");
    let hint = if is_unsupported_codec {
        "write it with deflate, snappy or zstandard"
    } else {
        "the file is damaged: write it anew"
    };
    Finding::error(
        Check::Format,
        format!(
            "the Avro file cannot be read: {}",
            icelock_base::text::clipped(&cause)
        ),
    )
    .hint(hint)
}
