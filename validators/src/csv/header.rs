//! Finds the header. The contract's column names settle the delimiter: none is chosen that they do
//! not confirm.

use icelock_base::{Check, Finding};
use icelock_contracts::{ColumnType, Preset};

use super::dialect::Dialect;
use super::dialect_candidates::{self, separator_line};
use super::records::{Fault, Field, Position, Record, Records, all_blank, too_wide};
use super::text_formula::text_in_formula;
use super::{not_utf8, utf8_prefix};
use crate::block::Reader;
use crate::columns::{HEADER_SEARCH_RECORDS, column_named};
use crate::sheet_cell::SheetCell;

/// A file's header, and the dialect in which it was found.
pub struct Header {
    pub dialect: Dialect,
    /// The names in the header, or `None` if the file has no header.
    pub names: Option<Vec<String>>,
    /// Whether every name is quoted.
    pub is_quoted: bool,
    pub line: u64,
    /// The records above the header that are not blank, and that the contract does not account for.
    pub titles: Vec<Title>,
    /// The position at which the rows begin.
    pub end: Position,
    fault: Option<Fault>,
    is_too_wide: bool,
    /// The number of names that match a column of the contract.
    matched_names: usize,
}

/// A record above the header.
#[derive(Clone)]
pub struct Title {
    pub line: u64,
    pub fields: Vec<Field<'static>>,
}

/// A search for the header in the beginning of a file.
struct HeaderSearch<'a> {
    reader: &'a Reader<'a>,
    /// The beginning of the file, after any `sep=` line.
    text: &'a str,
    first_line: u64,
}

impl Header {
    /// Finds the header in `bytes`, which are the beginning of the file after any byte-order mark.
    pub fn find(reader: &Reader<'_>, bytes: &[u8]) -> Result<Self, Box<Finding>> {
        let text = utf8_prefix(bytes);
        let has_invalid_utf8 = text.len() < bytes.len();
        let (separator, skipped) = match separator_line(text) {
            Some((separator, length)) if !reader.is_sheet() => (Some(separator), length),
            _ => (None, 0),
        };
        let first_line = if separator.is_some() { 2 } else { 1 };
        let search = HeaderSearch {
            reader,
            text: &text[skipped..],
            first_line,
        };

        let dialects = dialect_candidates::dialects(
            &reader.contract.reading,
            search.text,
            separator,
            reader.is_sheet(),
        )?;
        let header = search
            .absent_header(&dialects)?
            .or_else(|| search.best_header(&dialects));
        let Some(mut header) = header else {
            if has_invalid_utf8 {
                return Err(not_utf8(reader, 1).into());
            }
            let hint = "begin it with the names of its columns, or correct `header` or \
                 `headerRows` in the contract";
            return Err(reader
                .finding(Check::Format, 1, "the file has no header line")
                .hint(hint)
                .into());
        };
        header.end.offset += skipped;

        if header.is_too_wide {
            return Err(too_wide(reader.limits).on_line(header.line).into());
        }
        let ends_within_line = has_invalid_utf8 && !text.ends_with(['\r', '\n']);
        if ends_within_line && header.end.offset == text.len() {
            return Err(not_utf8(reader, header.line).into());
        }
        if let Some(fault) = header.fault {
            return Err(fault.finding().on_line(header.line).into());
        }
        Ok(header)
    }
}

impl HeaderSearch<'_> {
    /// Returns a `Header` without names if the file has no header. Returns `None` if it has one, or
    /// should have one.
    fn absent_header(&self, dialects: &[Dialect]) -> Result<Option<Header>, Box<Finding>> {
        let reading = &self.reader.contract.reading;
        let is_left_to_preset =
            reading.preset.is_some() && reading.header_rows.is_empty() && !self.reader.is_sheet();
        let expects_header = reading.header.unwrap_or(!is_left_to_preset);
        if expects_header {
            return Ok(None);
        }

        let width = self.reader.columns_in_file().count() + reading.ignored_positions.len();
        let Some(dialect) = self.choose_dialect_by_width(dialects, width)? else {
            return Ok(None);
        };
        if self.has_unstated_header(dialect, width)? {
            return Ok(None);
        }

        Ok(Some(Header {
            dialect: dialect.clone(),
            names: None,
            is_quoted: false,
            line: self.first_line,
            titles: Vec::new(),
            end: Position {
                offset: 0,
                line: self.first_line,
            },
            fault: None,
            is_too_wide: false,
            matched_names: 0,
        }))
    }

    /// Chooses the dialect in which the first record has `width` fields, or else the first dialect.
    /// Fails if two fit.
    fn choose_dialect_by_width<'d>(
        &self,
        dialects: &'d [Dialect],
        width: usize,
    ) -> Result<Option<&'d Dialect>, Box<Finding>> {
        let is_spacing_stated = self.reader.contract.reading.skip_initial_space.is_some();
        let mut fitting = dialects
            .iter()
            .filter(|dialect| !dialect.is_spaced || is_spacing_stated)
            .filter(|dialect| {
                self.first_record(dialect)
                    .is_some_and(|(_, fields)| fields.len() == width)
            });

        let Some(dialect) = fitting.next() else {
            return Ok(dialects.first());
        };
        if width > 1 && fitting.next().is_some() {
            let refusal = self.reader.finding(
                Check::Format,
                1,
                "the first record can be split at two delimiters",
            );
            return Err(refusal
                .hint("state the `delimiter` in the contract's customProperties")
                .into());
        }
        Ok(Some(dialect))
    }

    /// Returns whether a file that was not expected to have a header has one anyway. Fails if that
    /// is unclear, or if it contradicts the contract.
    fn has_unstated_header(&self, dialect: &Dialect, width: usize) -> Result<bool, Box<Finding>> {
        let reader = self.reader;
        let reading = &reader.contract.reading;
        let (line, fields) = self.first_record(dialect).unwrap_or_default();
        let matched_names = self.count_matched_names(&fields);
        let is_single_text_column = width == 1
            && reader
                .columns_in_file()
                .all(|(_, column)| column.kind == ColumnType::String);
        let names_columns =
            matched_names * 2 > reader.columns_in_file().count() && !is_single_text_column;

        if reading.header.is_some() {
            if names_columns {
                let problem =
                    "this line names the columns, and the contract says that there is no header";
                return Err(reader
                    .finding(Check::Format, line, problem)
                    .hint("remove `header: false`")
                    .into());
            }
            return Ok(false);
        }

        // sqlcmd underlines its header, which is proof enough.
        let is_underlined = reading.preset == Some(Preset::Sqlcmd)
            && dialect_candidates::find_underline(self.text).is_some();
        if is_underlined || names_columns {
            return Ok(true);
        }
        if matched_names > 0 {
            let problem = "this line has the name of a column, so it could be a header or a row";
            let hint = "state `header: true` or `header: false` in the contract's customProperties";
            return Err(reader
                .finding(Check::Format, line, problem)
                .hint(hint)
                .into());
        }
        Ok(false)
    }

    /// Returns the header of the dialect in which the most names match. In a tie the first
    /// delimiter wins, in its spaced variant if the header confirms that.
    fn best_header(&self, dialects: &[Dialect]) -> Option<Header> {
        let is_stated = !self.reader.contract.reading.header_rows.is_empty();
        let mut best = None::<Header>;
        for dialect in dialects {
            let header = if is_stated {
                self.read_stated_header(dialect)
            } else {
                self.search_for_header(dialect)
            };
            let Some(header) = header else { continue };
            if best.as_ref().is_none_or(|best| is_better(&header, best)) {
                best = Some(header);
            }
        }
        best
    }

    /// Returns the leading record that names the most columns of the contract. In a tie the first
    /// one wins.
    fn search_for_header(&self, dialect: &Dialect) -> Option<Header> {
        let columns = self.reader.columns_in_file().count();
        let mut records = self.records(dialect);
        let mut fields = Vec::new();
        let mut best = None::<Header>;
        let mut titles = Vec::new();
        while titles.len() <= HEADER_SEARCH_RECORDS
            && best
                .as_ref()
                .is_none_or(|best| best.matched_names < columns)
            && let Some(record) = self.next_record(&mut records, &mut fields)
        {
            let matched_names = self.count_matched_names(&fields);
            let is_best_so_far = best
                .as_ref()
                .is_none_or(|best| matched_names > best.matched_names);
            if self.confirms_spacing(dialect, &record, &fields) && is_best_so_far {
                let names = fields.iter().map(|field| self.name_in(field)).collect();
                let header =
                    self.build_header(dialect, names, &record, &fields, records.position());
                best = Some(Header {
                    titles: titles.clone(),
                    ..header
                });
            }

            // Such a record is the header, even if faulty. Looking further could take the rows
            // under it for titles.
            let filled = fields.iter().filter(|field| !field.text.is_empty()).count();
            if matched_names > 0 && matched_names * 2 >= columns && filled >= columns {
                break;
            }

            let owned = |field: &Field<'_>| Field {
                text: field.text.to_string().into(),
                is_quoted: field.is_quoted,
            };
            titles.push(Title {
                line: record.line,
                fields: fields.iter().map(owned).collect(),
            });
        }
        best
    }

    /// Reads the header from the lines that `headerRows` lists. Names that are spread over several
    /// lines are joined.
    fn read_stated_header(&self, dialect: &Dialect) -> Option<Header> {
        let reading = &self.reader.contract.reading;
        let joiner = reading.header_join.as_deref().unwrap_or(" ");
        let mut records = self.records(dialect);
        let mut fields = Vec::new();
        let mut names = Vec::<String>::new();
        let mut last_record = None;
        for &line in &reading.header_rows {
            while records.position().line < line && !records.is_at_end() {
                self.skip_line(&mut records);
            }
            let record = records.next(&mut fields)?;
            if record.line != line {
                return None;
            }
            last_record = Some(record);

            names.resize(names.len().max(fields.len()), String::new());
            for (name, field) in names.iter_mut().zip(&fields) {
                if field.is_blank() {
                    continue;
                }
                if !name.is_empty() {
                    name.push_str(joiner);
                }
                name.push_str(self.name_in(field).trim());
            }
        }

        let record = last_record?;
        if !self.confirms_spacing(dialect, &record, &fields) {
            return None;
        }
        Some(self.build_header(dialect, names, &record, &fields, records.position()))
    }

    fn build_header(
        &self,
        dialect: &Dialect,
        names: Vec<String>,
        record: &Record<'_>,
        fields: &[Field<'_>],
        end: Position,
    ) -> Header {
        let columns = &self.reader.contract.columns;
        let considered = names.iter().take(self.reader.limits.columns as usize + 1);
        Header {
            dialect: dialect.clone(),
            matched_names: considered
                .filter(|name| column_named(columns, name).is_some())
                .count(),
            names: Some(names),
            is_quoted: fields.iter().all(|field| field.is_quoted),
            line: record.line,
            titles: Vec::new(),
            end,
            fault: record.fault,
            is_too_wide: record.is_too_wide,
        }
    }

    fn records<'a>(&'a self, dialect: &'a Dialect) -> Records<'a> {
        Records::new(self.text, dialect, self.first_line).with_limits(self.reader.limits)
    }

    /// Returns the line and the fields of the first record that is neither blank nor a comment.
    fn first_record<'a>(&'a self, dialect: &'a Dialect) -> Option<(u64, Vec<Field<'a>>)> {
        let mut fields = Vec::new();
        let record = self.next_record(&mut self.records(dialect), &mut fields)?;
        Some((record.line, fields))
    }

    /// Reads the next record that is neither blank nor a comment.
    fn next_record<'a>(
        &self,
        records: &mut Records<'a>,
        fields: &mut Vec<Field<'a>>,
    ) -> Option<Record<'a>> {
        let comment_rows = &self.reader.contract.reading.comment_rows;
        loop {
            while comment_rows.binary_search(&records.position().line).is_ok()
                && !records.is_at_end()
            {
                self.skip_line(records);
            }
            let record = records.next(fields)?;
            if record.is_too_wide || !all_blank(fields) {
                return Some(record);
            }
        }
    }

    /// Skips one line. The quotes in a title need not pair up. Those in a sheet always do, and may
    /// hold line breaks.
    fn skip_line(&self, records: &mut Records<'_>) {
        if self.reader.is_sheet() {
            records.next(&mut Vec::new());
        } else {
            records.skip_line();
        }
    }

    /// Returns `false` if the dialect only guesses that a space follows each delimiter, and the
    /// record does not show it.
    fn confirms_spacing(
        &self,
        dialect: &Dialect,
        record: &Record<'_>,
        fields: &[Field<'_>],
    ) -> bool {
        let is_stated = self.reader.contract.reading.skip_initial_space.is_some();
        is_stated || !dialect.is_spaced || (fields.len() > 1 && record.is_all_spaced)
    }

    /// Counts the fields that name a column of the contract.
    fn count_matched_names(&self, fields: &[Field<'_>]) -> usize {
        let considered = fields.iter().take(self.reader.limits.columns as usize + 1);
        considered
            .filter(|field| {
                column_named(&self.reader.contract.columns, &self.name_in(field)).is_some()
            })
            .count()
    }

    /// Returns the name that a field of the header shows.
    fn name_in(&self, field: &Field<'_>) -> String {
        let is_typed = self.reader.is_sheet() && !field.is_quoted;
        if is_typed {
            return SheetCell::parse(&field.text).shown().to_owned();
        }
        text_in_formula(&field.text).unwrap_or_else(|| field.text.to_string())
    }
}

/// Returns whether `header` is preferred to `best`, which was found in an earlier dialect.
fn is_better(header: &Header, best: &Header) -> bool {
    if header.matched_names != best.matched_names {
        return header.matched_names > best.matched_names;
    }
    header.dialect.is_spaced && header.dialect.delimiter == best.dialect.delimiter
}
