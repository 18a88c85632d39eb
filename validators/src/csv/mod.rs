//! CSV as RFC 4180 has it, in the dialects that people save. What is broken is refused, never repaired.

mod chunks;
mod grid;
mod header;
mod plain;
mod records;
mod sample;
mod spelling;
mod survey;

use std::io::{Read as _, Seek, SeekFrom};

use icelock_contracts::{Column, ColumnType, Misfit};
use icelock_trust::{Check, Finding, Result, text};

use self::chunks::{Chunk, Chunks};
pub use self::grid::Grid;
use self::header::Header;
pub use self::plain::PlainColumn;
use self::records::{Field, Records, is_empty, too_wide};
pub use self::sample::sample;
pub use self::spelling::Spelling;
use self::survey::{Evidence, Spellings};
use crate::block::{Block, FileRead, Read, Reader};
use crate::builder::{ColumnBuilder, Typed};
use crate::columns::match_columns;
use crate::protocol::Made;
use crate::tally::Kind;
use crate::{overlong_record, parallel};

const HEADER_SEARCH_BYTES: u64 = 4 << 20;
/// A file that has only standard spellings up to here is taken to go on so, which saves a pass over it.
/// A later value in another spelling is then refused, not misread. Files with semicolons are surveyed whole.
const SURVEYED_BYTES: usize = 8 << 20;

struct Table<'a> {
    reader: &'a Reader<'a>,
    header: Header,
    /// The offset of the rows in the file.
    start: u64,
    /// For each field, its column in the contract. A field with no name must be empty.
    positions: Vec<Option<usize>>,
}

pub fn read(reader: &Reader<'_>, mut collect: impl FnMut(Block) -> Result<()>) -> Result<FileRead> {
    let table = match Table::open(reader)? {
        Ok(table) => table,
        Err(refusals) => return Ok(Err(refusals)),
    };
    let spellings = table.survey()?;
    if !spellings.refusals.is_empty() {
        return Ok(Err(spellings.refusals));
    }
    let work = |chunk: Result<Chunk>, emit: &mut dyn FnMut(_) -> bool| {
        _ = emit(chunk.and_then(|chunk| table.block(&chunk, &spellings)))
    };
    parallel::in_order(reader.threads, table.chunks()?, work, |block| collect(block?))?;

    let (Header { dialect, titles, line, .. }, mut warnings) = (&table.header, spellings.warnings);
    if *titles > 0 {
        let problem = format!("{} above the header did not count as data", text::counted(*titles, "line"));
        warnings.push(Finding::warning(Check::Format, problem).on_line(*line).hint("begin the file with its header"));
    }
    let spaces = if dialect.is_spaced { " and a space" } else { "" };
    let how = if reader.is_sheet() {
        "a sheet".to_owned()
    } else {
        format!("CSV, split at {:?}{spaces}", char::from(dialect.delimiter))
    };
    Ok(Ok(Read { how, warnings }))
}

impl<'a> Table<'a> {
    fn open(reader: &'a Reader<'a>) -> Result<Result<Self, Vec<Finding>>> {
        let mut bytes = Vec::new();
        fs_err::File::open(&reader.file.path)?.take(HEADER_SEARCH_BYTES).read_to_end(&mut bytes)?;
        let text = bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&bytes);
        Ok(Header::find(reader, text).map_err(|refusal| vec![*refusal]).and_then(|header| {
            let is_named = |name: &&str| !name.trim().is_empty();
            let names = || header.names.iter().map(String::as_str);
            let matched = match_columns(reader.contract, reader.limits, &Vec::from_iter(names().filter(is_named)));
            let mut named = matched
                .map_err(|refusals| Vec::from_iter(refusals.into_iter().map(|refusal| refusal.on_line(header.line))))?
                .into_iter();
            let positions = names().map(|name| if is_named(&name) { named.next() } else { None }).collect();
            Ok(Self { reader, start: (bytes.len() - text.len() + header.end.0) as u64, positions, header })
        }))
    }

    fn chunks(&self) -> Result<Chunks<fs_err::File>> {
        let mut file = fs_err::File::open(&self.reader.file.path)?;
        file.seek(SeekFrom::Start(self.start))?;
        Ok(Chunks::new(file, self.header.dialect, self.header.end.1, self.reader.limits.record_size))
    }

    fn survey(&self) -> Result<Spellings> {
        let (contract, has_semicolons) = (self.reader.contract, self.header.dialect.delimiter == b';');
        let (mut evidence, mut seen) = (vec![Evidence::default(); contract.columns.len()], 0);
        for chunk in self.chunks()? {
            let chunk = chunk?;
            let Ok(text) = str::from_utf8(&chunk.bytes) else { break };
            let mut records = Records::new(text, self.header.dialect, chunk.line).within(self.reader.limits);
            let mut fields = Vec::new();
            while let Some(record) = records.next(&mut fields) {
                for (field, position) in
                    self.cells(if record.fault.is_none() && self.fits(&fields) { &fields } else { &[] })
                {
                    let column = &contract.columns[position];
                    if !self.is_null(field, column) && !self.is_sheet_number(field, column) {
                        evidence[position].weigh(column, field.text.trim(), record.line);
                    }
                }
            }
            seen += text.len();
            if seen >= SURVEYED_BYTES && !has_semicolons && !evidence.iter().any(Evidence::has_doubts) {
                break;
            }
        }
        let allows_serials = *self.reader.made != Made::Sheet { counts_from_1904: true };
        Ok(Spellings::settle(contract, &evidence, has_semicolons, allows_serials))
    }

    fn block(&self, chunk: &Chunk, spellings: &Spellings) -> Result<Block> {
        let (reader, dialect) = (self.reader, self.header.dialect);
        let text = match str::from_utf8(&chunk.bytes) {
            _ if chunk.is_overlong => return Ok(Block::refused(self.overlong(chunk.line))),
            Ok(text) => text,
            Err(error) => {
                return Ok(Block::refused(not_utf8(
                    reader,
                    chunk.line + dialect.count_lines(&chunk.bytes[..error.valid_up_to()]),
                )));
            }
        };
        let mut block = Block { source_bytes: text.len() as u64, ..Block::default() };
        let grid = Grid::of(text, dialect, chunk.lines as usize, self.positions.len());
        let (columns, has_unescaped) = match grid.filter(|grid| self.has_only_rows(grid) && !reader.file.is_escaped) {
            Some(grid) => {
                block.lines.extend(chunk.line..chunk.line + chunk.lines);
                (self.by_column(&grid, spellings)?, false)
            }
            None => self.by_record(text, chunk, spellings, &mut block)?,
        };
        // Doubled quotes hide text from a scan of the raw file.
        if reader.has_encoded_cells() || has_unescaped {
            reader.screen_cells(&columns, &mut block);
        }
        reader.check_records(&columns, &mut block)?;
        reader.check(columns, block)
    }

    /// No record of it could be one to skip or to refuse.
    fn has_only_rows(&self, grid: &Grid<'_>) -> bool {
        let (width, last_name) = (self.positions.len(), self.header.names.last().map_or("", String::as_str));
        let bytes = |row, in_file| &grid.text.as_bytes()[grid.span(row, in_file).range];
        // The last byte nearly always tells, and saves a call.
        let ends_like_header = |last: &[u8]| {
            last_name.as_bytes().last().is_none_or(|byte| last.last() == Some(byte))
                && last.ends_with(last_name.as_bytes())
        };
        let is_row = |row| {
            grid.length_of(row) as u64 <= self.reader.limits.record_size
                && !ends_like_header(bytes(row, width - 1))
                && (0..width).any(|in_file| !bytes(row, in_file).trim_ascii().is_empty())
        };
        !self.reader.is_sheet() && width == self.reader.contract.columns.len() && (0..grid.rows).all(is_row)
    }

    fn by_column(&self, grid: &Grid<'_>, spellings: &Spellings) -> Result<Vec<Typed>> {
        let contract = self.reader.contract;
        let mut order = Vec::from_iter(self.positions.iter().flatten().copied().zip(0..));
        order.sort_unstable();
        let read = |(position, in_file): (usize, usize)| {
            let column = &contract.columns[position];
            let plain = PlainColumn { grid, in_file, null_tokens: &contract.reading.null_tokens };
            if let Some(array) = spellings.of_column[position].map_or_else(|| plain.read(column), |_| None) {
                return Ok(Typed { array, misfits: Vec::new() });
            }
            let mut builder = ColumnBuilder::new(column, grid.rows);
            (0..grid.rows).for_each(|row| self.push(&mut builder, position, spellings, &grid.field(row, in_file)));
            builder.finish()
        };
        order.into_iter().map(read).collect()
    }

    /// Also returns whether some field had doubled quotes.
    fn by_record(
        &self,
        text: &str,
        chunk: &Chunk,
        spellings: &Spellings,
        block: &mut Block,
    ) -> Result<(Vec<Typed>, bool)> {
        let (reader, dialect, columns) = (self.reader, self.header.dialect, &self.reader.contract.columns);
        let expected_rows = (chunk.lines as usize + 1).min(text.len() / columns.len() + 1);
        let mut builders = Vec::from_iter(columns.iter().map(|column| ColumnBuilder::new(column, expected_rows)));
        let mut records = Records::new(text, dialect, chunk.line).within(reader.limits);
        let mut fields = Vec::with_capacity(columns.len());
        // A record of empty fields could be a row of nulls, unless the contract rules that out. So could an empty line,
        // if there is only one column.
        let has_no_null_rows = reader.is_sheet() || (columns.len() > 1 && columns.iter().any(|column| column.required));
        while let Some(record) = records.next(&mut fields) {
            if record.is_too_wide {
                let refusal = || too_wide(reader.limits).in_file(&reader.file.name).on_line(record.line);
                block.tally.note(Kind::Unreadable(Check::Limit), refusal);
                continue;
            }
            if record.fault.is_none()
                && is_empty(&fields)
                && (!self.fits(&fields)
                    || (has_no_null_rows
                        && self.cells(&fields).all(|(field, position)| self.is_null(field, &columns[position]))))
            {
                continue;
            }
            if record.length as u64 > reader.limits.record_size {
                block.tally.note(Kind::Unreadable(Check::Limit), || self.overlong(record.line));
            } else if record.fault.is_some() || !self.fits(&fields) {
                block
                    .tally
                    .note(Kind::Unreadable(Check::Format), || self.misshapen(record.line, record.fault, fields.len()));
            } else if self.repeats_header(&fields) {
                let repeated = || reader.finding(Check::Format, record.line, "this line repeats the header");
                block.tally.note(Kind::Unreadable(Check::Format), || repeated().hint("send joined files one by one"));
            } else {
                block.lines.push(record.line);
                fields.resize_with(self.positions.len().max(fields.len()), Field::default);
                for (field, position) in self.cells(&fields) {
                    self.push(&mut builders[position], position, spellings, field);
                }
            }
        }
        Ok((builders.into_iter().map(ColumnBuilder::finish).collect::<Result<_>>()?, records.has_unescaped))
    }

    /// The fields that have a name, each with its column in the contract.
    #[inline]
    fn cells<'f>(&self, fields: &'f [Field<'f>]) -> impl Iterator<Item = (&'f Field<'f>, usize)> {
        fields.iter().zip(&self.positions).filter_map(|(field, position)| Some((field, (*position)?)))
    }

    /// With one column, a value may well equal the column's name.
    #[inline]
    fn repeats_header(&self, fields: &[Field<'_>]) -> bool {
        let is_name = |(field, name): (&Field<'_>, &String)| field.text.trim_start_matches('\u{feff}') == name;
        fields.len() > 1 && fields.iter().zip(&self.header.names).rev().all(is_name)
    }

    /// A sheet's rows end with their last value, so they may be short.
    #[inline]
    fn fits(&self, fields: &[Field<'_>]) -> bool {
        let has_length =
            fields.len() == self.positions.len() || (self.reader.is_sheet() && fields.len() < self.positions.len());
        has_length
            && (self.positions.len() == self.reader.contract.columns.len()
                || fields
                    .iter()
                    .zip(&self.positions)
                    .all(|(field, position)| position.is_some() || field.text.trim().is_empty()))
    }

    /// Quotes make a text what it says: `""` is the empty string and `"NA"` is Namibia. A sheet has no quotes to say so.
    #[inline]
    fn is_null(&self, field: &Field<'_>, column: &Column) -> bool {
        let (may_be_null, bare) = match column.kind {
            ColumnType::String => (!field.is_quoted || self.reader.is_sheet(), &*field.text),
            _ => (true, field.text.trim_ascii()),
        };
        may_be_null && (bare.is_empty() || self.reader.contract.reading.null_tokens.iter().any(|token| token == bare))
    }

    /// Such a cell was a number already, so it has no spelling.
    #[inline]
    fn is_sheet_number(&self, field: &Field<'_>, column: &Column) -> bool {
        self.reader.is_sheet() && !field.is_quoted && (column.kind.is_numeric() || column.kind == ColumnType::String)
    }

    #[inline]
    fn push(&self, builder: &mut ColumnBuilder<'_>, position: usize, spellings: &Spellings, field: &Field<'_>) {
        let (column, value) = (&self.reader.contract.columns[position], &*field.text);
        if self.is_null(field, column) {
            return builder.push_null();
        }
        let value = if self.reader.file.is_escaped { icelock_trust::formula::unescape(value) } else { value };
        let respelt = match spellings.of_column[position] {
            _ if self.is_sheet_number(field, column) => Some(sheet_number(value, column.kind)),
            // A date in the standard spelling means the same in any column. A number such as `1.5` does not.
            Some(spelling) => match spelling.respell(value.trim(), column.kind) {
                None if spelling == Spelling::DecimalComma && value.contains('.') => {
                    Some(Err("is not written with a decimal comma, as this column is".into()))
                }
                respelt => respelt.map(Ok),
            },
            None if matches!(column.kind, ColumnType::Int | ColumnType::Long)
                && value.ends_with(".000")
                && !spellings.point_is_proven
                && Spelling::DecimalComma.respell(value.trim(), column.kind).is_some() =>
            {
                Some(Err("is ambiguous: state `decimalSeparator` in the contract's customProperties".into()))
            }
            None => None,
        };
        match respelt {
            None => builder.push_text(value),
            Some(respelt) => builder
                .push(respelt.as_ref().map_err(Clone::clone).and_then(|standard| column.read(standard)), || {
                    value.to_owned()
                }),
        }
    }

    fn overlong(&self, line: u64) -> Finding {
        overlong_record(self.reader.limits.record_size).in_file(&self.reader.file.name).on_line(line)
    }

    fn misshapen(&self, line: u64, fault: Option<&str>, fields: usize) -> Finding {
        let problem = match fault {
            Some(fault) => fault.to_owned(),
            None if fields == self.positions.len() || self.reader.is_sheet() => {
                "this record has a value in a column with no name".to_owned()
            }
            None => format!(
                "this record has {}, and the header has {}",
                text::counted(fields, "field"),
                self.positions.len()
            ),
        };
        self.reader
            .finding(Check::Format, line, problem)
            .hint("put a value in double quotes if it has a delimiter, a quote or a line break, and double its quotes")
    }
}

/// A spreadsheet computes in floats and shows 15 digits, so 0.1 + 0.2 is 0.3 to its user, and a 16th digit is lost.
fn sheet_number(value: &str, kind: ColumnType) -> Result<String, Misfit> {
    match (kind, value.parse::<f64>()) {
        (ColumnType::Float | ColumnType::Double, _) | (_, Err(_)) => Ok(value.to_owned()),
        (_, Ok(number)) if number.abs() >= 1e15 => {
            Err("has more digits than a spreadsheet keeps: format the cell as text".into())
        }
        (_, Ok(number)) => Ok(format!("{number:.14e}").parse().unwrap_or(number).to_string()),
    }
}

fn not_utf8(reader: &Reader<'_>, line: u64) -> Finding {
    reader
        .finding(Check::Format, line, "this line is not UTF-8 text")
        .hint("save the file as UTF-8, or state its `encoding` in the contract's customProperties")
}
