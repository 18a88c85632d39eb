//! What a Parquet file would cost, from its footer and the headers of its pages, before any of it is decoded.
//! What cannot be read here is left to the parquet crate, which says what is wrong with it.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::sync::Arc;

use icelock_contracts::{DEEPEST_NESTING, MOST_FIELDS};
use icelock_site::Limits;
use icelock_trust::{Check, Finding, Result, text};
use parquet::basic::Type as PhysicalType;
use parquet::column::page::{Page, PageReader};
use parquet::file::metadata::{ColumnChunkMetaData, RowGroupMetaData};
use parquet::file::serialized_reader::SerializedPageReader;

use super::thrift::{I32, LIST, STRUCT, Thrift};
use crate::json::{MOST_VALUES, too_many_values};
use crate::{InputFile, limit, overexpanded};

/// Parquet spells a list or a map with two levels, and the root is one more.
const DEEPEST_SCHEMA: usize = 2 * DEEPEST_NESTING + 2;
const MOST_SCHEMA_ELEMENTS: u64 = 3 * MOST_FIELDS as u64;
/// No value of a smaller dictionary can make a batch large, so it is not read twice.
const SMALL_DICTIONARY: u64 = 64;
/// What a page holds beside one value: its length and its levels.
const PAGE_OVERHEAD: u64 = 64;

/// What the pages of one column in one row group add up to.
#[derive(Default)]
struct Pages {
    bytes: u64,
    values: u64,
    dictionary_bytes: u64,
    /// The average size of a value, in the page where that is largest.
    value_bytes: u64,
}

/// The crate recurses over the schema, and sets aside room for as many entries as a list claims.
pub fn footer_excess(file: &InputFile) -> Result<Option<Finding>> {
    let mut source = BufReader::new(fs_err::File::open(&file.path)?);
    let Ok(length) = seek_footer(&mut source) else { return Ok(None) };
    let mut footer = Thrift::new(source, length);
    let mut problem = None;
    let _ = footer.fields(&mut |thrift, id, kind| {
        if id != 2 || kind != LIST {
            return thrift.skip(kind);
        }
        problem = schema_excess(thrift)?;
        if problem.is_some() { Err(io::ErrorKind::InvalidData.into()) } else { Ok(()) }
    });
    if footer.has_false_count {
        let refusal = Finding::error(Check::Limit, "the Parquet file's footer claims more entries than it has bytes");
        return Ok(Some(refusal.hint("the file is damaged: write it anew")));
    }
    Ok(problem.map(|problem| Finding::error(Check::Limit, problem).hint("write only the contract's columns")))
}

/// About how many bytes one row decodes to. Dictionaries and runs make that far more than its share of the pages.
pub fn row_bytes(file: &InputFile, group: &RowGroupMetaData, limits: &Limits) -> Result<Result<u64, Finding>> {
    let source = Arc::new(fs_err::File::open(&file.path)?.into_file());
    let rows = group.num_rows().max(1).unsigned_abs();
    let mut row_bytes = 0_u64;
    let mut group_bytes = 0_u64;
    for chunk in group.columns() {
        let mut pages = Pages::default();
        let _ = pages.add_all(&source, chunk);
        let fixed_bytes = match chunk.column_type() {
            PhysicalType::FIXED_LEN_BYTE_ARRAY => u64::from(chunk.column_descr().type_length().unsigned_abs()),
            _ => 8,
        };
        let values_in_row = pages.values.div_ceil(rows);
        // However it is stored, a value takes at least a byte once it is decoded.
        group_bytes = group_bytes.saturating_add(pages.bytes.max(pages.values));
        if pages.value_bytes.max(fixed_bytes) > limits.cell_size.saturating_add(PAGE_OVERHEAD) {
            let problem = format!("a value in this row group is longer than {}", bytesize::ByteSize(limits.cell_size));
            let column = chunk.column_path().parts().first().cloned().unwrap_or_default();
            return Ok(Err(limit("cell_size", problem).in_column(column)));
        }
        if group_bytes > limits.most_unpacked(file.bytes) {
            return Ok(Err(overexpanded(limits)));
        }
        if values_in_row > MOST_VALUES as u64 && chunk.column_descr().max_rep_level() > 0 {
            return Ok(Err(too_many_values()));
        }
        let repeated_bytes = match chunk.column_type() {
            PhysicalType::BYTE_ARRAY if pages.dictionary_bytes > SMALL_DICTIONARY => longest_entry(&source, chunk),
            PhysicalType::BYTE_ARRAY => pages.dictionary_bytes,
            _ => 0,
        };
        let value_bytes = fixed_bytes + pages.value_bytes.max(repeated_bytes);
        row_bytes = row_bytes.saturating_add(values_in_row.saturating_mul(value_bytes));
    }
    Ok(Ok(row_bytes))
}

/// Returns the footer's length.
fn seek_footer(source: &mut (impl Read + Seek)) -> io::Result<u64> {
    let mut end = [0; 8];
    source.seek(SeekFrom::End(-8))?;
    source.read_exact(&mut end)?;
    let [a, b, c, d, b'P', b'A', b'R', b'1'] = end else { return Err(io::ErrorKind::InvalidData.into()) };
    let length = u32::from_le_bytes([a, b, c, d]);
    source.seek(SeekFrom::End(-8 - i64::from(length)))?;
    Ok(length.into())
}

/// The schema is a list of its elements, depth first, each with the number of its children.
fn schema_excess(thrift: &mut Thrift<impl Read>) -> io::Result<Option<String>> {
    let (elements, _) = thrift.list()?;
    let too_many = || Some(format!("the file's schema has more than {}", text::counted(MOST_FIELDS, "field")));
    if elements > MOST_SCHEMA_ELEMENTS {
        return Ok(too_many());
    }
    // For each group that is still open, how many of its children have yet to begin.
    let mut open: Vec<u64> = Vec::new();
    for _ in 0..elements {
        while open.last() == Some(&0) {
            open.pop();
        }
        if let Some(children) = open.last_mut() {
            *children -= 1;
        }
        let children = thrift.field_of_struct(5)?.unsigned_abs();
        if children > MOST_SCHEMA_ELEMENTS {
            return Ok(too_many());
        }
        if children > 0 {
            open.push(children);
        }
        if open.len() > DEEPEST_SCHEMA {
            return Ok(Some(format!("the file's columns nest more than {DEEPEST_NESTING} deep")));
        }
    }
    Ok(None)
}

impl Pages {
    fn add_all(&mut self, mut source: &File, chunk: &ColumnChunkMetaData) -> io::Result<()> {
        let mut start = chunk.dictionary_page_offset().unwrap_or(chunk.data_page_offset()).unsigned_abs();
        let end = start.saturating_add(chunk.compressed_size().unsigned_abs());
        while start < end {
            source.seek(SeekFrom::Start(start))?;
            let mut header = Thrift::new(BufReader::with_capacity(512, source), end - start);
            let mut bytes = 0;
            let mut stored_bytes = 0;
            let mut values = None;
            header.fields(&mut |thrift, id, kind| {
                match (id, kind) {
                    (2, I32) => bytes = thrift.integer()?.unsigned_abs(),
                    (3, I32) => stored_bytes = thrift.integer()?.unsigned_abs(),
                    // The headers of both versions of a data page begin with the number of values.
                    (5 | 8, STRUCT) => values = Some(thrift.field_of_struct(1)?.unsigned_abs()),
                    _ => thrift.skip(kind)?,
                }
                Ok(())
            })?;
            self.bytes = self.bytes.saturating_add(bytes);
            match values {
                Some(values) => {
                    self.values = self.values.saturating_add(values);
                    self.value_bytes = self.value_bytes.max(bytes / values.max(1));
                }
                None => self.dictionary_bytes = self.dictionary_bytes.max(bytes),
            }
            start = (end - header.bytes_left()).saturating_add(stored_bytes);
        }
        Ok(())
    }
}

/// In a dictionary of texts or bytes, where each entry follows its length.
fn longest_entry(source: &Arc<File>, chunk: &ColumnChunkMetaData) -> u64 {
    let first = SerializedPageReader::new(source.clone(), chunk, 0, None).and_then(|mut pages| pages.get_next_page());
    let Ok(Some(Page::DictionaryPage { buf, .. })) = first else { return 0 };
    let mut rest = &buf[..];
    let mut longest = 0;
    while let Some((length, after)) = rest.split_first_chunk::<4>()
        && let Some((entry, after)) = after.split_at_checked(u32::from_le_bytes(*length) as usize)
    {
        longest = longest.max(entry.len());
        rest = after;
    }
    longest as u64
}
