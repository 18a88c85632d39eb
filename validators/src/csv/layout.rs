//! Which field of a record is which column, and what stands around the header that must not be lost.

use icelock_contracts::Preset;
use icelock_trust::{Check, Finding, text};

use super::candidates::underlines;
use super::header::Header;
use super::records::{Field, Records, is_empty};
use crate::block::Reader;
use crate::columns::{INDEX_HINT, match_columns};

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
        let on_its_line =
            |refusals: Vec<Finding>| Vec::from_iter(refusals.into_iter().map(|one| one.on_line(header.line)));
        let mut layout = Self { slots: named_slots(reader, names).map_err(on_its_line)?, start: header.end };
        layout.look_under_header(reader, header, text).map_err(|refusal| vec![*refusal])?;
        Ok(layout)
    }

    /// sqlcmd underlines its header. R's `write.table` leaves the column of row names out of its header.
    fn look_under_header(&mut self, reader: &Reader<'_>, header: &Header, text: &str) -> Result<(), Box<Finding>> {
        let reading = &reader.contract.reading;
        let (above, under) = text.split_at_checked(header.end.0).unwrap_or((text, ""));
        let mut records = Records::new(under, &header.dialect, header.end.1).within(reader.limits);
        let mut fields = Vec::new();
        let Some(first) = records.next(&mut fields) else { return Ok(()) };
        if reading.comment_rows.contains(&first.line) || first.fault.is_some() || reader.is_sheet() {
            return Ok(());
        }
        let header_line = above.trim_end_matches(['\r', '\n']).rsplit(['\r', '\n']).next().unwrap_or_default();
        if underlines(header_line, first.written) {
            if reading.preset != Some(Preset::Sqlcmd) {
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
        let has_row_names = header.is_quoted && fields.len() == self.slots.len() + 1 && fields[0].is_quoted;
        let is_numbered = fields.len() == self.slots.len() + 1 && fields[0].text == "1";
        if has_row_names || is_numbered {
            if reading.ignored_names.iter().any(String::is_empty) && !self.slots.contains(&Slot::Ignored) {
                self.slots.insert(0, Slot::Ignored);
            } else if has_row_names && fields[0].text == "1" {
                let problem = "the records begin with one more field than the header has: R's row names";
                return Err(reader.finding(Check::Format, first.line, problem).hint(INDEX_HINT).into());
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
        if has_header {
            let hint = "put a value in double quotes if it has a delimiter, a quote or a line break, and double its quotes; \
                        for a file in another form, state its `dialect`, `delimiter` or `commentChar` in the contract";
            (format!("this record has {has}, and the header has {}", self.slots.len()), hint)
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
