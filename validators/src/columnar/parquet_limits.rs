//! Estimates how much memory a Parquet file would take, from its footer and the headers of its
//! pages, before any of it is decoded. Whatever cannot be read here is left to the parquet crate,
//! which says what is wrong with it.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::sync::Arc;

use icelock_base::{Check, Finding, Result, text};
use icelock_contracts::{MAX_CONTRACT_FIELDS, MAX_NESTING_DEPTH};
use icelock_site::Limits;
use parquet::basic::Type as PhysicalType;
use parquet::column::page::{Page, PageReader};
use parquet::file::metadata::{ColumnChunkMetaData, RowGroupMetaData};
use parquet::file::serialized_reader::SerializedPageReader;

use super::thrift::{I32, LIST, STRUCT, Thrift};
use crate::json::{MAX_VALUES, too_many_values};
use crate::{InputFile, limit, overexpanded};

/// Parquet spells a list or a map with two levels, and the root is one more.
const MAX_SCHEMA_DEPTH: usize = 2 * MAX_NESTING_DEPTH + 2;
const MAX_SCHEMA_ELEMENTS: u64 = 3 * MAX_CONTRACT_FIELDS as u64;
/// A dictionary of up to this many bytes has no value that can make a batch large, so it is not
/// read twice.
const SMALL_DICTIONARY_BYTES: u64 = 64;
/// The number of bytes that a page holds besides one value, for its length and its levels.
const PAGE_OVERHEAD: u64 = 64;

// These are the ids of fields in Parquet's Thrift structs. Each is named after its struct and its
// field.
const FILE_METADATA_SCHEMA: i64 = 2;
const SCHEMA_ELEMENT_NUM_CHILDREN: i64 = 5;
const PAGE_HEADER_UNCOMPRESSED_SIZE: i64 = 2;
const PAGE_HEADER_COMPRESSED_SIZE: i64 = 3;
const PAGE_HEADER_DATA_PAGE: i64 = 5;
const PAGE_HEADER_DATA_PAGE_V2: i64 = 8;
/// The headers of both versions of a data page begin with the number of values.
const DATA_PAGE_NUM_VALUES: i64 = 1;

/// What the pages of one column in one row group add up to. All sizes are uncompressed.
#[derive(Default)]
struct PageTotals {
    bytes: u64,
    values: u64,
    dictionary_bytes: u64,
    /// The average size of a value, in the page where that is largest.
    value_bytes: u64,
}

/// Returns a finding if the footer is not safe to give to the parquet crate, which recurses over
/// the schema and allocates room for as many entries as a list claims.
pub fn check_footer(file: &InputFile) -> Result<Option<Finding>> {
    let mut source = BufReader::new(fs_err::File::open(&file.path)?);
    let Ok(length) = seek_footer(&mut source) else {
        return Ok(None);
    };

    let mut footer = Thrift::new(source, length);
    let mut problem = None;
    let _ = footer.for_each_field(&mut |thrift, id, kind| {
        if id != FILE_METADATA_SCHEMA || kind != LIST {
            return thrift.skip(kind);
        }
        problem = check_schema(thrift)?;
        if problem.is_some() {
            // This error only stops the reading.
            return Err(io::ErrorKind::InvalidData.into());
        }
        Ok(())
    });

    if footer.has_false_count {
        let refusal = Finding::error(
            Check::Limit,
            "the Parquet file's footer claims more entries than it has bytes",
        );
        return Ok(Some(refusal.hint("the file is damaged: write it anew")));
    }
    Ok(problem.map(|problem| {
        Finding::error(Check::Limit, problem).hint("write only the contract's columns")
    }))
}

/// Estimates how many bytes one row of a group decodes to, or returns a finding if the group
/// exceeds a limit. Dictionaries and runs can make a row far larger than its share of the pages.
pub fn estimate_row_bytes(
    file: &InputFile,
    group: &RowGroupMetaData,
    limits: &Limits,
) -> Result<Result<u64, Finding>> {
    let source = Arc::new(fs_err::File::open(&file.path)?.into_file());
    let rows = group.num_rows().max(1).unsigned_abs();
    let mut row_bytes = 0_u64;
    let mut group_bytes = 0_u64;
    for chunk in group.columns() {
        let mut pages = PageTotals::default();
        let _ = pages.add_all(&source, chunk);
        let fixed_bytes = match chunk.column_type() {
            PhysicalType::FIXED_LEN_BYTE_ARRAY => {
                u64::from(chunk.column_descr().type_length().unsigned_abs())
            }
            _ => 8,
        };
        let values_in_row = pages.values.div_ceil(rows);
        // However it is stored, a value takes at least a byte once it is decoded.
        group_bytes = group_bytes.saturating_add(pages.bytes.max(pages.values));

        if pages.value_bytes.max(fixed_bytes) > limits.cell_size.saturating_add(PAGE_OVERHEAD) {
            let problem = format!(
                "a value in this row group is longer than {}",
                bytesize::ByteSize(limits.cell_size)
            );
            let column = chunk
                .column_path()
                .parts()
                .first()
                .cloned()
                .unwrap_or_default();
            return Ok(Err(limit("cell_size", problem).in_column(column)));
        }
        if group_bytes > limits.max_unpacked_bytes(file.bytes) {
            return Ok(Err(overexpanded(limits)));
        }
        if values_in_row > MAX_VALUES as u64 && chunk.column_descr().max_rep_level() > 0 {
            return Ok(Err(too_many_values()));
        }

        let dictionary_entry_bytes = match chunk.column_type() {
            PhysicalType::BYTE_ARRAY if pages.dictionary_bytes > SMALL_DICTIONARY_BYTES => {
                longest_dictionary_entry(&source, chunk)
            }
            PhysicalType::BYTE_ARRAY => pages.dictionary_bytes,
            _ => 0,
        };
        let value_bytes = fixed_bytes + pages.value_bytes.max(dictionary_entry_bytes);
        row_bytes = row_bytes.saturating_add(values_in_row.saturating_mul(value_bytes));
    }
    Ok(Ok(row_bytes))
}

/// Moves to the start of the footer, and returns its length.
fn seek_footer(source: &mut (impl Read + Seek)) -> io::Result<u64> {
    let mut end = [0; 8];
    source.seek(SeekFrom::End(-8))?;
    source.read_exact(&mut end)?;
    let [a, b, c, d, b'P', b'A', b'R', b'1'] = end else {
        return Err(io::ErrorKind::InvalidData.into());
    };

    let length = u32::from_le_bytes([a, b, c, d]);
    source.seek(SeekFrom::End(-8 - i64::from(length)))?;
    Ok(length.into())
}

/// Reads the schema, and returns the problem if it is too large or too deep. The schema is a list
/// of its elements, depth first, each with the number of its children.
fn check_schema(thrift: &mut Thrift<impl Read>) -> io::Result<Option<String>> {
    let too_many_fields = || {
        format!(
            "the file's schema has more than {}",
            text::counted(MAX_CONTRACT_FIELDS, "field")
        )
    };
    let (elements, _) = thrift.read_list_header()?;
    if elements > MAX_SCHEMA_ELEMENTS {
        return Ok(Some(too_many_fields()));
    }

    // Each entry belongs to a group that is still open, and says how many of its children have yet
    // to begin.
    let mut open_groups: Vec<u64> = Vec::new();
    for _ in 0..elements {
        while open_groups.last() == Some(&0) {
            open_groups.pop();
        }
        if let Some(children_left) = open_groups.last_mut() {
            *children_left -= 1;
        }

        let children = thrift
            .read_struct_field(SCHEMA_ELEMENT_NUM_CHILDREN)?
            .unsigned_abs();
        if children > MAX_SCHEMA_ELEMENTS {
            return Ok(Some(too_many_fields()));
        }
        if children > 0 {
            open_groups.push(children);
        }
        if open_groups.len() > MAX_SCHEMA_DEPTH {
            return Ok(Some(format!(
                "the file's columns nest more than {MAX_NESTING_DEPTH} deep"
            )));
        }
    }
    Ok(None)
}

impl PageTotals {
    /// Adds up the headers of a column chunk's pages. After an error, the totals cover the pages
    /// before it.
    fn add_all(&mut self, mut source: &File, chunk: &ColumnChunkMetaData) -> io::Result<()> {
        let mut start = chunk
            .dictionary_page_offset()
            .unwrap_or(chunk.data_page_offset())
            .unsigned_abs();
        let end = start.saturating_add(chunk.compressed_size().unsigned_abs());
        while start < end {
            source.seek(SeekFrom::Start(start))?;
            let mut thrift = Thrift::new(BufReader::with_capacity(512, source), end - start);
            let header = PageHeader::read(&mut thrift)?;
            self.add(&header);

            let header_end = end - thrift.bytes_left();
            start = header_end.saturating_add(header.compressed_bytes);
        }
        Ok(())
    }

    fn add(&mut self, page: &PageHeader) {
        self.bytes = self.bytes.saturating_add(page.uncompressed_bytes);
        match page.values {
            Some(values) => {
                self.values = self.values.saturating_add(values);
                self.value_bytes = self
                    .value_bytes
                    .max(page.uncompressed_bytes / values.max(1));
            }
            None => self.dictionary_bytes = self.dictionary_bytes.max(page.uncompressed_bytes),
        }
    }
}

/// The sizes that the header of one page claims.
#[derive(Default)]
struct PageHeader {
    uncompressed_bytes: u64,
    compressed_bytes: u64,
    /// The number of values in a data page. It is `None` for a dictionary page.
    values: Option<u64>,
}

impl PageHeader {
    fn read(thrift: &mut Thrift<impl Read>) -> io::Result<Self> {
        let mut header = Self::default();
        thrift.for_each_field(&mut |thrift, id, kind| {
            match (id, kind) {
                (PAGE_HEADER_UNCOMPRESSED_SIZE, I32) => {
                    header.uncompressed_bytes = thrift.read_integer()?.unsigned_abs();
                }
                (PAGE_HEADER_COMPRESSED_SIZE, I32) => {
                    header.compressed_bytes = thrift.read_integer()?.unsigned_abs();
                }
                (PAGE_HEADER_DATA_PAGE | PAGE_HEADER_DATA_PAGE_V2, STRUCT) => {
                    header.values = Some(
                        thrift
                            .read_struct_field(DATA_PAGE_NUM_VALUES)?
                            .unsigned_abs(),
                    );
                }
                _ => thrift.skip(kind)?,
            }
            Ok(())
        })?;
        Ok(header)
    }
}

/// Returns the length of the longest entry in a chunk's dictionary of texts or bytes, or 0 if there
/// is no readable dictionary.
fn longest_dictionary_entry(source: &Arc<File>, chunk: &ColumnChunkMetaData) -> u64 {
    let Ok(mut pages) = SerializedPageReader::new(source.clone(), chunk, 0, None) else {
        return 0;
    };
    let Ok(Some(Page::DictionaryPage { buf, .. })) = pages.get_next_page() else {
        return 0;
    };

    // Each entry follows its length, which takes four bytes.
    let mut rest = &buf[..];
    let mut longest = 0;
    while let Some((length, after_length)) = rest.split_first_chunk::<4>()
        && let Some((entry, after_entry)) =
            after_length.split_at_checked(u32::from_le_bytes(*length) as usize)
    {
        longest = longest.max(entry.len());
        rest = after_entry;
    }
    longest as u64
}
