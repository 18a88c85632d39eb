//! Finding the header. The contract's column names settle the delimiter, so none is taken that they do not bear out.

use icelock_contracts::{ColumnType, Preset};
use icelock_trust::{Check, Finding};

use super::candidates::{self, separator_line};
use super::dialect::Dialect;
use super::not_utf8;
use super::records::{Fault, Field, Record, Records, is_empty, too_wide};
use super::text_formula::text_in_formula;
use crate::block::Reader;
use crate::columns::{HEADER_SEARCH_RECORDS, column_named};
use crate::sheet_cell::SheetCell;

pub struct Header {
    pub dialect: Dialect,
    /// `None` if the file has no header.
    pub names: Option<Vec<String>>,
    pub is_quoted: bool,
    pub line: u64,
    /// The records above it that have something in them, and that the contract does not account for.
    pub titles: Vec<Title>,
    /// Where the rows begin: the offset and its line.
    pub end: (usize, u64),
    fault: Option<Fault>,
    is_too_wide: bool,
    known: usize,
}

#[derive(Clone)]
pub struct Title {
    pub line: u64,
    pub fields: Vec<Field<'static>>,
}

/// The beginning of a file, from where its records begin.
struct Start<'a> {
    reader: &'a Reader<'a>,
    text: &'a str,
    first_line: u64,
}

impl Header {
    /// `bytes` are the beginning of the file, after any byte-order mark.
    pub fn find(reader: &Reader<'_>, bytes: &[u8]) -> Result<Self, Box<Finding>> {
        let text = bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
        let (separator, skipped) = if reader.is_sheet() { None } else { separator_line(text) }.unzip();
        let skipped = skipped.unwrap_or(0);
        let start = Start { reader, text: &text[skipped..], first_line: 1 + u64::from(skipped > 0) };
        let dialects = candidates::of(&reader.contract.reading, start.text, separator, reader.is_sheet())?;
        let header = match start.without_header(&dialects)? {
            Some(headless) => Some(headless),
            None => start.best_header(dialects),
        };
        let is_cut = text.len() < bytes.len() && !text.ends_with(['\r', '\n']);
        match header.map(|header| Header { end: (header.end.0 + skipped, header.end.1), ..header }) {
            Some(Header { is_too_wide: true, line, .. }) => Err(too_wide(reader.limits).on_line(line).into()),
            Some(header) if is_cut && header.end.0 == text.len() => Err(not_utf8(reader, header.line).into()),
            Some(Header { fault: Some(fault), line, .. }) => Err(fault.finding().on_line(line).into()),
            Some(header) => Ok(header),
            None if text.len() < bytes.len() => Err(not_utf8(reader, 1).into()),
            None => Err(reader
                .finding(Check::Format, 1, "the file has no header line")
                .hint("begin it with the names of its columns, or correct `header` or `headerRows` in the contract")
                .into()),
        }
    }
}

impl Start<'_> {
    /// `None` if the file has a header, or should have one.
    fn without_header(&self, dialects: &[Dialect]) -> Result<Option<Header>, Box<Finding>> {
        let contract = self.reader.contract;
        let reading = &contract.reading;
        let is_left_to_preset = reading.preset.is_some() && reading.header_rows.is_empty() && !self.reader.is_sheet();
        if reading.header.unwrap_or(!is_left_to_preset) {
            return Ok(None);
        }
        let width = self.reader.columns_in_file().count() + reading.ignored_positions.len();
        let unspaced = dialects.iter().filter(|dialect| !dialect.is_spaced || reading.skip_initial_space.is_some());
        let mut fitting =
            unspaced.filter(|dialect| self.first_record(dialect).is_some_and(|(_, first)| first.len() == width));
        let Some(dialect) = fitting.next().or(dialects.first()) else { return Ok(None) };
        if width > 1 && fitting.next().is_some() {
            let doubt = self.reader.finding(Check::Format, 1, "the first record can be split at two delimiters");
            return Err(doubt.hint("state the `delimiter` in the contract's customProperties").into());
        }
        let (line, first) = self.first_record(dialect).unwrap_or_default();
        let is_lone_text =
            width == 1 && self.reader.columns_in_file().all(|(_, column)| column.kind == ColumnType::String);
        let names_columns = self.known_among(&first) * 2 > self.reader.columns_in_file().count();
        // sqlcmd underlines its header, which is proof enough.
        let is_underlined = reading.preset == Some(Preset::Sqlcmd) && candidates::underline(self.text).is_some();
        match reading.header {
            None if is_underlined || (names_columns && !is_lone_text) => return Ok(None),
            None if self.known_among(&first) > 0 => {
                let doubt = self.reader.finding(
                    Check::Format,
                    line,
                    "this line has the name of a column, so it could be a header or a row",
                );
                return Err(doubt
                    .hint("state `header: true` or `header: false` in the contract's customProperties")
                    .into());
            }
            Some(_) if names_columns && !is_lone_text => {
                let problem = "this line names the columns, and the contract says that there is no header";
                return Err(self.reader.finding(Check::Format, line, problem).hint("remove `header: false`").into());
            }
            _ => {}
        }
        Ok(Some(Header {
            dialect: dialect.clone(),
            names: None,
            is_quoted: false,
            line: self.first_line,
            titles: Vec::new(),
            end: (0, self.first_line),
            fault: None,
            is_too_wide: false,
            known: 0,
        }))
    }

    /// Of equals, the first delimiter wins, and with it the spaced reading if the header bears that out.
    fn best_header(&self, dialects: Vec<Dialect>) -> Option<Header> {
        let is_stated = !self.reader.contract.reading.header_rows.is_empty();
        let under = |dialect| if is_stated { self.stated_header(dialect) } else { self.sought_header(dialect) };
        dialects.iter().filter_map(under).reduce(|best, next| {
            let is_its_spaced_twin = next.dialect.is_spaced && next.dialect.delimiter == best.dialect.delimiter;
            if next.known > best.known || (next.known == best.known && is_its_spaced_twin) { next } else { best }
        })
    }

    /// The first of the leading records that names most of the contract's columns.
    fn sought_header(&self, dialect: &Dialect) -> Option<Header> {
        let columns = self.reader.columns_in_file().count();
        let mut records = self.records(dialect);
        let mut fields = Vec::new();
        let mut best = None::<Header>;
        let mut titles = Vec::new();
        while titles.len() <= HEADER_SEARCH_RECORDS
            && best.as_ref().is_none_or(|best| best.known < columns)
            && let Some(record) = self.next_record(&mut records, &mut fields)
        {
            let known = self.known_among(&fields);
            if self.bears_out(dialect, &record, &fields) && best.as_ref().is_none_or(|best| known > best.known) {
                let names = fields.iter().map(|field| self.name(field)).collect();
                let header = self.header(dialect, names, &record, &fields, &records);
                best = Some(Header { titles: titles.clone(), ..header });
            }
            // This is a header, if perhaps a faulty one. Looking further could take the rows under it for titles.
            let filled = fields.iter().filter(|field| !field.text.is_empty()).count();
            if known > 0 && known * 2 >= columns && filled >= columns {
                break;
            }
            let owned = |field: &Field<'_>| Field { text: field.text.to_string().into(), is_quoted: field.is_quoted };
            titles.push(Title { line: record.line, fields: fields.iter().map(owned).collect() });
        }
        best
    }

    /// The names on several lines are joined.
    fn stated_header(&self, dialect: &Dialect) -> Option<Header> {
        let reading = &self.reader.contract.reading;
        let join = reading.header_join.as_deref().unwrap_or(" ");
        let mut records = self.records(dialect);
        let mut fields = Vec::new();
        let mut names = Vec::<String>::new();
        let mut last = None;
        for &line in &reading.header_rows {
            while records.position().1 < line && records.position().0 < self.text.len() {
                self.skip(&mut records);
            }
            last = Some(records.next(&mut fields).filter(|record| record.line == line)?);
            names.resize(names.len().max(fields.len()), String::new());
            for (name, field) in names.iter_mut().zip(&fields).filter(|(_, field)| !field.is_blank()) {
                *name += if name.is_empty() { "" } else { join };
                *name += self.name(field).trim();
            }
        }
        let record = last.filter(|record| self.bears_out(dialect, record, &fields))?;
        Some(self.header(dialect, names, &record, &fields, &records))
    }

    fn header(
        &self,
        dialect: &Dialect,
        names: Vec<String>,
        record: &Record<'_>,
        fields: &[Field<'_>],
        records: &Records<'_>,
    ) -> Header {
        let columns = &self.reader.contract.columns;
        let considered = names.iter().take(self.reader.limits.columns as usize + 1);
        Header {
            dialect: dialect.clone(),
            known: considered.filter(|name| column_named(columns, name).is_some()).count(),
            names: Some(names),
            is_quoted: fields.iter().all(|field| field.is_quoted),
            line: record.line,
            titles: Vec::new(),
            end: records.position(),
            fault: record.fault,
            is_too_wide: record.is_too_wide,
        }
    }

    fn records<'a>(&'a self, dialect: &'a Dialect) -> Records<'a> {
        Records::new(self.text, dialect, self.first_line).within(self.reader.limits)
    }

    fn first_record<'a>(&'a self, dialect: &'a Dialect) -> Option<(u64, Vec<Field<'a>>)> {
        let mut fields = Vec::new();
        let record = self.next_record(&mut self.records(dialect), &mut fields)?;
        Some((record.line, fields))
    }

    /// The next that has something in it and is no comment.
    fn next_record<'a>(&self, records: &mut Records<'a>, fields: &mut Vec<Field<'a>>) -> Option<Record<'a>> {
        let comment_rows = &self.reader.contract.reading.comment_rows;
        loop {
            while comment_rows.binary_search(&records.position().1).is_ok() && records.position().0 < self.text.len() {
                self.skip(records);
            }
            let record = records.next(fields)?;
            if record.is_too_wide || !is_empty(fields) {
                return Some(record);
            }
        }
    }

    /// A title's quotes need not pair up. Those of a sheet always do, and may hold line breaks.
    fn skip(&self, records: &mut Records<'_>) {
        if self.reader.is_sheet() {
            records.next(&mut Vec::new());
        } else {
            records.skip_line();
        }
    }

    fn bears_out(&self, dialect: &Dialect, record: &Record<'_>, fields: &[Field<'_>]) -> bool {
        let is_stated = self.reader.contract.reading.skip_initial_space.is_some();
        is_stated || !dialect.is_spaced || (fields.len() > 1 && record.is_all_spaced)
    }

    fn known_among(&self, fields: &[Field<'_>]) -> usize {
        let considered = fields.iter().take(self.reader.limits.columns as usize + 1);
        considered.filter(|field| column_named(&self.reader.contract.columns, &self.name(field)).is_some()).count()
    }

    fn name(&self, field: &Field<'_>) -> String {
        let is_typed = self.reader.is_sheet() && !field.is_quoted;
        if is_typed {
            return SheetCell::of(&field.text).shown().to_owned();
        }
        text_in_formula(&field.text).unwrap_or_else(|| field.text.to_string())
    }
}
