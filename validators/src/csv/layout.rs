//! Which field of a record is which column, and what stands around the header that must not be lost.

use icelock_contracts::Preset;
use icelock_trust::{Check, Finding, text};

use super::candidates::underlines;
use super::header::Header;
use super::records::{Field, Records, is_empty};
use crate::block::Reader;
use crate::columns::{INDEX_HINT, ROW_NAMES, match_columns};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Slot {
    /// Its position in the contract.
    Column(usize),
    Ignored,
    /// It has no name, so it must be empty.
    Unnamed,
}

pub struct Layout {
    pub slots: Vec<Slot>,
    /// Where the rows begin: the offset and its line.
    pub start: (usize, u64),
}

impl Layout {
    /// `text` is the beginning of the file, to which the header's offsets refer.
    pub fn of(reader: &Reader<'_>, header: &Header, text: &str) -> Result<Self, Vec<Finding>> {
        let reading = &reader.contract.reading;
        let Some(names) = &header.names else {
            let mut slots = Vec::from_iter(reader.columns_in_file().map(|(position, _)| Slot::Column(position)));
            for &ignored in &reading.ignored_positions {
                if ignored > slots.len() {
                    let problem = format!("`ignoreColumns` has the position {}, beyond the last field", ignored + 1);
                    return Err(vec![Finding::error(Check::Format, problem).hint("list each field that is no column")]);
                }
                slots.insert(ignored, Slot::Ignored);
            }
            return Ok(Self { slots, start: header.end });
        };
        // Names are trimmed and values are not, so each row's last would keep the CR.
        if names.last().is_some_and(|name| name.ends_with('\r')) && !reader.is_sheet() {
            let refusal =
                reader.finding(Check::Format, header.line, "this line ends in CRLF, and the contract says otherwise");
            return Err(vec![refusal.hint("correct or remove `lineTerminator` in the contract's customProperties")]);
        }
        let on_its_line =
            |refusals: Vec<Finding>| Vec::from_iter(refusals.into_iter().map(|one| one.on_line(header.line)));
        let mut layout = Self { slots: named_slots(reader, names).map_err(on_its_line)?, start: header.end };
        layout.look_under_header(reader, header, text).map_err(|refusal| vec![*refusal])?;
        Ok(layout)
    }

    /// sqlcmd underlines its header. R's `write.table` leaves its row names out of the header, and other programs
    /// end only their rows in a delimiter.
    fn look_under_header(&mut self, reader: &Reader<'_>, header: &Header, text: &str) -> Result<(), Box<Finding>> {
        let reading = &reader.contract.reading;
        let (above, under) = text.split_at_checked(header.end.0).unwrap_or((text, ""));
        let mut records = Records::new(under, &header.dialect, header.end.1).within(reader.limits);
        let mut fields = Vec::new();
        let Some(first) = records.next(&mut fields) else { return Ok(()) };
        if reading.comment_rows.contains(&first.line) || first.is_comment || first.fault.is_some() || reader.is_sheet()
        {
            return Ok(());
        }
        let header_line = above.trim_end_matches(['\r', '\n']).rsplit(['\r', '\n']).next().unwrap_or_default();
        let is_sqlcmd = reading.preset == Some(Preset::Sqlcmd);
        // Single dashes also stand for missing values.
        if underlines(header_line, first.written) && (is_sqlcmd || first.written.contains("--")) {
            if !is_sqlcmd {
                let hint = format!(
                    "state `dialect: sqlcmd` or `commentRows: [{}]` in the contract's customProperties",
                    first.line
                );
                return Err(reader
                    .finding(Check::Format, first.line, "this line underlines the header")
                    .hint(hint)
                    .into());
            }
            self.start = (header.end.0 + records.position().0, records.position().1);
        }
        let ignores = |name: &str| reading.ignored_names.iter().any(|ignored| ignored == name);
        if fields.len() == self.slots.len() + 1 {
            if ignores(ROW_NAMES) {
                self.slots.insert(0, Slot::Ignored);
            } else if ignores("") && fields.last().is_some_and(Field::is_blank) {
                self.slots.push(Slot::Unnamed);
            }
        }
        Ok(())
    }

    /// The fields that are loaded, each with its column in the contract.
    #[inline]
    pub fn cells<'f, 't>(&self, fields: &'f [Field<'t>]) -> impl Iterator<Item = (&'f Field<'t>, usize)> {
        fields.iter().zip(&self.slots).filter_map(|(field, slot)| match slot {
            Slot::Column(position) => Some((field, *position)),
            Slot::Ignored | Slot::Unnamed => None,
        })
    }

    /// A sheet's rows end with their last cell, so they may have any length.
    #[inline]
    pub fn fits(&self, fields: &[Field<'_>], is_sheet: bool) -> bool {
        let has_length = fields.len() == self.slots.len()
            || (is_sheet && is_empty(fields.get(self.slots.len()..).unwrap_or_default()));
        has_length && fields.iter().zip(&self.slots).all(|(field, slot)| *slot != Slot::Unnamed || field.is_blank())
    }

    /// The problem and the hint for a record that does not fit.
    pub fn misfit(&self, fields: &[Field<'_>], has_header: bool, is_sheet: bool) -> (String, &'static str) {
        if fields.len() == self.slots.len() || is_sheet {
            let is_index =
                self.slots.first() == Some(&Slot::Unnamed) && fields.first().is_some_and(|first| !first.is_blank());
            let hint =
                if is_index { INDEX_HINT } else { "name the column, or state `ignoreColumns: ['']` in the contract" };
            return ("this record has a value in a column with no name".to_owned(), hint);
        }
        let has = text::counted(fields.len(), "field");
        let has_one_more = has_header && fields.len() == self.slots.len() + 1;
        let has_more = || format!("this record has {has}, and the header has {}", self.slots.len());
        if has_one_more && fields.last().is_some_and(|last| last.text.is_empty() && !last.is_quoted) {
            let hint = "put a value in double quotes if it has a delimiter; if every row ends in a delimiter, state \
                        `ignoreColumns: ['']` in the contract's customProperties";
            (has_more(), hint)
        } else if has_one_more && fields[0].is_quoted && fields[0].text.parse::<u64>().is_ok() {
            let hint = "if each row begins with R's row names, state `ignoreColumns: [row.names]` in the contract's \
                        customProperties, or write the file with row.names=FALSE";
            (has_more(), hint)
        } else if has_header {
            let hint = "put a value in double quotes if it has a delimiter, a quote or a line break, and double \
                        its quotes; for a file in another form, state its `dialect`, `delimiter` or \
                        `commentChar` in the contract";
            (has_more(), hint)
        } else {
            let hint = "without a header, the fields are the contract's columns in order: check its `delimiter`, \
                        and list other fields by position in `ignoreColumns` and other lines in `commentRows`";
            (format!("this record has {has}, and the contract expects {}", self.slots.len()), hint)
        }
    }
}

fn named_slots(reader: &Reader<'_>, names: &[String]) -> Result<Vec<Slot>, Vec<Finding>> {
    let reading = &reader.contract.reading;
    let ignores_unnamed = reading.ignored_names.iter().any(String::is_empty);
    let unmatched = |(in_file, name): (usize, &String)| match name.trim() {
        _ if reading.ignored_positions.contains(&in_file) => Some(Slot::Ignored),
        "" if ignores_unnamed => Some(Slot::Ignored),
        "" => Some(Slot::Unnamed),
        _ => None,
    };
    let slots = Vec::from_iter(names.iter().enumerate().map(unmatched));
    let named = names.iter().zip(&slots).filter(|(_, slot)| slot.is_none()).map(|(name, _)| name.as_str());
    let mut positions = match_columns(reader, &Vec::from_iter(named))?.into_iter();
    let mut next_named = || positions.next().flatten().map_or(Slot::Ignored, Slot::Column);
    Ok(slots.into_iter().map(|slot| slot.unwrap_or_else(&mut next_named)).collect())
}
