//! CSV as RFC 4180 has it, read strictly. Other readers repair what is broken, and so change values in silence.

mod chunks;
mod records;

use std::io::Read;

use icelock_contracts::ColumnType;
use icelock_trust::{Check, Finding, Result, text};

use self::chunks::{Chunk, Chunks};
use self::records::{Dialect, Field, Records};
use crate::block::{Block, FileRead, Reader};
use crate::builder::ColumnBuilder;
use crate::parallel;
use crate::tally::Kind;

const DELIMITERS: [u8; 4] = *b",;\t|";
const HEADER_SEARCH_BYTES: u64 = 4 << 20;

struct Header {
    dialect: Dialect,
    names: Vec<String>,
    line: u64,
    /// Where the rows begin: the offset and its line.
    end: (usize, u64),
}

pub fn read(reader: &Reader<'_>, mut collect: impl FnMut(Block) -> Result<()>) -> Result<FileRead> {
    let mut file = fs_err::File::open(&reader.file.path)?;
    let mut start = Vec::new();
    file.by_ref().take(HEADER_SEARCH_BYTES).read_to_end(&mut start)?;
    let start = start.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&start);
    let header = match header(reader, start) {
        Ok(header) => header,
        Err(refusal) => return Ok(Err(vec![*refusal])),
    };
    let positions = match reader.match_columns(&header.names) {
        Ok(positions) => positions,
        Err(refusals) => return Ok(Err(refusals.into_iter().map(|refusal| refusal.on_line(header.line)).collect())),
    };
    let (offset, line) = header.end;
    parallel::in_order(
        reader.threads,
        Chunks::new(start[offset..].chain(file), header.dialect, line),
        |chunk, emit| _ = emit(chunk.and_then(|chunk| block(reader, header.dialect, &positions, &chunk))),
        |block| collect(block?),
    )?;
    Ok(Ok(format!("CSV in UTF-8, split at {:?}", char::from(header.dialect.delimiter))))
}

/// Unless the contract fixes the delimiter, it is the one under which the header names most of the contract's columns.
fn header(reader: &Reader<'_>, start: &[u8]) -> Result<Header, Box<Finding>> {
    let text = start.utf8_chunks().next().map_or("", |chunk| chunk.valid());
    let first_break = start.iter().position(|byte| matches!(byte, b'\r' | b'\n')).unwrap_or(start.len());
    let is_old_mac = start.get(first_break) == Some(&b'\r')
        && start[first_break..].iter().find(|byte| **byte != b'\r') != Some(&b'\n');
    let newline = if is_old_mac { b'\r' } else { b'\n' };
    let candidate = |delimiter| {
        let dialect = Dialect { delimiter, newline };
        let (mut records, mut fields) = (Records::new(text, dialect, 1), Vec::new());
        let record = std::iter::from_fn(|| records.next(&mut fields).map(|record| (record, is_blank(&fields))))
            .find(|(_, blank)| !blank)?
            .0;
        let names = fields.iter().map(|field| field.text.to_string()).collect();
        Some((Header { dialect, names, line: record.line, end: records.position() }, record.fault))
    };
    let known = |header: &Header| header.names.iter().filter(|name| reader.column_named(name).is_some()).count();
    let delimiters = reader.contract.reading.delimiter.map_or(DELIMITERS.to_vec(), |fixed| vec![fixed]);
    let best = delimiters.into_iter().rev().filter_map(candidate).max_by_key(|(header, _)| known(header));
    match best {
        Some((header, _))
            if header.end.0 == text.len() && !text.ends_with(['\r', '\n']) && text.len() < start.len() =>
        {
            Err(not_utf8(reader, header.line).into())
        }
        Some((header, None)) => Ok(header),
        Some((header, Some(fault))) => Err(reader.finding(Check::Format, header.line, fault).into()),
        None if text.len() < start.len() => Err(not_utf8(reader, 1).into()),
        None => Err(reader
            .finding(Check::Format, 1, "the file has no header line")
            .hint("begin it with the names of its columns")
            .into()),
    }
}

fn block(reader: &Reader<'_>, dialect: Dialect, positions: &[usize], chunk: &Chunk) -> Result<Block> {
    let mut block = Block { source_bytes: chunk.bytes.len() as u64, ..Block::default() };
    let text = match std::str::from_utf8(&chunk.bytes) {
        _ if chunk.is_overlong => Err(reader
            .finding(
                Check::Limit,
                chunk.line,
                format!("this record is longer than {} MiB", chunks::LONGEST_RECORD >> 20),
            )
            .hint("look for a quote on this line that is never closed")),
        Ok(text) => Ok(text),
        Err(error) => Err(not_utf8(reader, chunk.line + dialect.count_lines(&chunk.bytes[..error.valid_up_to()]))),
    };
    let text = match text {
        Ok(text) => text,
        Err(refusal) => {
            block.tally.note(Kind::Unreadable(refusal.check), || refusal);
            return Ok(block);
        }
    };
    let (columns, null_tokens) = (&reader.contract.columns, &reader.contract.reading.null_tokens);
    let expected_rows = (chunk.lines as usize + 1).min(text.len() / columns.len() + 1);
    let mut builders: Vec<ColumnBuilder> =
        columns.iter().map(|column| ColumnBuilder::new(column.kind, expected_rows)).collect();
    let (mut records, mut fields) = (Records::new(text, dialect, chunk.line), Vec::with_capacity(columns.len()));
    while let Some(record) = records.next(&mut fields) {
        // With one column, an empty line is a row whose value is null.
        if columns.len() > 1 && is_blank(&fields) {
            continue;
        }
        if record.fault.is_some() || fields.len() != columns.len() {
            block.tally.note(Kind::Unreadable(Check::Format), || {
                let miscount = || format!("this record has {}, and the header has {}", text::counted(fields.len(), "field"), columns.len());
                reader
                    .finding(Check::Format, record.line, record.fault.map_or_else(miscount, str::to_owned))
                    .hint("put a value in double quotes if it has a delimiter, a quote or a line break, and double its quotes")
            });
            continue;
        }
        block.lines.push(record.line);
        for (field, &position) in fields.iter().zip(positions) {
            let (column, value) = (&columns[position], &*field.text);
            // Quotes make a text what it says: `""` is the empty string and `"NA"` is Namibia.
            let (may_be_null, bare) =
                if column.kind == ColumnType::String { (!field.is_quoted, value) } else { (true, value.trim_ascii()) };
            if may_be_null && (bare.is_empty() || null_tokens.iter().any(|token| token == bare)) {
                builders[position].push_null();
            } else {
                builders[position].push(column.read(value), || value.to_owned());
            }
        }
    }
    reader.check(builders.into_iter().map(ColumnBuilder::finish).collect::<Result<_>>()?, block)
}

fn is_blank(fields: &[Field<'_>]) -> bool {
    matches!(fields, [only] if !only.is_quoted && only.text.trim_ascii().is_empty())
}

fn not_utf8(reader: &Reader<'_>, line: u64) -> Finding {
    reader.finding(Check::Format, line, "this line is not UTF-8 text").hint("save the file as UTF-8")
}
