//! Maps the fields of a record to the contract's columns, and checks the line under the header.

use icelock_base::{Check, Finding, text};
use icelock_contracts::Preset;

use super::dialect_candidates::is_underline;
use super::header::Header;
use super::records::{Field, Position, Records, all_blank};
use crate::block::Reader;
use crate::columns::{INDEX_HINT, ROW_NAMES, match_columns};

/// What one field of a record is used for.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Slot {
    /// The field belongs to the column at this position in the contract.
    Column(usize),
    /// The contract says not to load the field.
    Ignored,
    /// The field has no name, so it must be empty.
    Unnamed,
}

/// The shape of a file's rows.
pub struct Layout {
    /// One slot for each field of a record.
    pub slots: Vec<Slot>,
    /// The position at which the rows begin.
    pub start: Position,
}

impl Layout {
    /// Matches the header with the contract. `text` is the beginning of the file, to which the
    /// header's offsets refer.
    pub fn new(reader: &Reader<'_>, header: &Header, text: &str) -> Result<Self, Vec<Finding>> {
        let Some(names) = &header.names else {
            return Ok(Self {
                slots: slots_by_position(reader)?,
                start: header.end,
            });
        };

        // Names are trimmed and values are not, so the last value of each row would keep the CR.
        if names.last().is_some_and(|name| name.ends_with('\r')) && !reader.is_sheet() {
            let refusal = reader.finding(
                Check::Format,
                header.line,
                "this line ends in CRLF, and the contract says otherwise",
            );
            return Err(vec![refusal.hint(
                "correct or remove `lineTerminator` in the contract's customProperties",
            )]);
        }

        let slots = match slots_by_name(reader, names) {
            Ok(slots) => slots,
            Err(refusals) => {
                return Err(refusals
                    .into_iter()
                    .map(|refusal| refusal.on_line(header.line))
                    .collect());
            }
        };
        let mut layout = Self {
            slots,
            start: header.end,
        };
        layout
            .adjust_to_first_record(reader, header, text)
            .map_err(|refusal| vec![*refusal])?;
        Ok(layout)
    }

    /// Adjusts the layout to the record under the header. sqlcmd underlines its header, R's
    /// `write.table` leaves its row names out of the header, and other programs end their rows in a
    /// delimiter but not their header.
    fn adjust_to_first_record(
        &mut self,
        reader: &Reader<'_>,
        header: &Header,
        text: &str,
    ) -> Result<(), Box<Finding>> {
        let reading = &reader.contract.reading;
        let (above, below) = text
            .split_at_checked(header.end.offset)
            .unwrap_or((text, ""));
        let mut records =
            Records::new(below, &header.dialect, header.end.line).with_limits(reader.limits);
        let mut fields = Vec::new();
        let Some(first) = records.next(&mut fields) else {
            return Ok(());
        };
        let is_comment = reading.comment_rows.contains(&first.line) || first.is_comment;
        if is_comment || first.fault.is_some() || reader.is_sheet() {
            return Ok(());
        }

        let header_line = above
            .trim_end_matches(['\r', '\n'])
            .rsplit(['\r', '\n'])
            .next()
            .unwrap_or_default();
        let is_sqlcmd = reading.preset == Some(Preset::Sqlcmd);
        // Single dashes also stand for missing values, so they count as an underline only from
        // sqlcmd.
        if is_underline(header_line, first.raw) && (is_sqlcmd || first.raw.contains("--")) {
            if !is_sqlcmd {
                let hint = format!(
                    "state `dialect: sqlcmd` or `commentRows: [{}]` in the contract's \
                     customProperties",
                    first.line
                );
                let refusal =
                    reader.finding(Check::Format, first.line, "this line underlines the header");
                return Err(refusal.hint(hint).into());
            }
            let next = records.position();
            self.start = Position {
                offset: header.end.offset + next.offset,
                line: next.line,
            };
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

    /// Returns the fields that are loaded, each with the position of its column in the contract.
    #[inline]
    pub fn cells<'f, 't>(
        &self,
        fields: &'f [Field<'t>],
    ) -> impl Iterator<Item = (&'f Field<'t>, usize)> {
        fields
            .iter()
            .zip(&self.slots)
            .filter_map(|(field, slot)| match slot {
                Slot::Column(position) => Some((field, *position)),
                Slot::Ignored | Slot::Unnamed => None,
            })
    }

    /// Returns those of the [`Self::cells`] that are not blank.
    pub fn filled_cells<'f, 't>(
        &self,
        fields: &'f [Field<'t>],
    ) -> impl Iterator<Item = (&'f Field<'t>, usize)> {
        self.cells(fields).filter(|(field, _)| !field.is_blank())
    }

    /// Returns whether a record has the right number of fields, and no value in a column without a
    /// name. A sheet's rows end with their last cell, so they may have any length.
    #[inline]
    pub fn fits(&self, fields: &[Field<'_>], is_sheet: bool) -> bool {
        let has_right_length = fields.len() == self.slots.len()
            || (is_sheet && all_blank(fields.get(self.slots.len()..).unwrap_or_default()));
        if !has_right_length {
            return false;
        }
        fields
            .iter()
            .zip(&self.slots)
            .all(|(field, slot)| *slot != Slot::Unnamed || field.is_blank())
    }

    /// Returns the problem and the hint for a record that does not fit.
    pub fn describe_mismatch(
        &self,
        fields: &[Field<'_>],
        has_header: bool,
        is_sheet: bool,
    ) -> (String, &'static str) {
        if fields.len() == self.slots.len() || is_sheet {
            let is_index = self.slots.first() == Some(&Slot::Unnamed)
                && fields.first().is_some_and(|first| !first.is_blank());
            let hint = if is_index {
                INDEX_HINT
            } else {
                "name the column, or state `ignoreColumns: ['']` in the contract"
            };
            return (
                "this record has a value in a column with no name".to_owned(),
                hint,
            );
        }

        let found = text::counted(fields.len(), "field");
        if !has_header {
            let hint = "without a header, the fields are the contract's columns in order: \
                 check its `delimiter`, and list other fields by position in \
                 `ignoreColumns` and other lines in `commentRows`";
            return (
                format!(
                    "this record has {found}, and the contract expects {}",
                    self.slots.len()
                ),
                hint,
            );
        }

        let has_one_more = fields.len() == self.slots.len() + 1;
        let ends_in_delimiter = fields
            .last()
            .is_some_and(|last| last.text.is_empty() && !last.is_quoted);
        let hint = if has_one_more && ends_in_delimiter {
            "put a value in double quotes if it has a delimiter; if every row ends in a \
             delimiter, state `ignoreColumns: ['']` in the contract's customProperties"
        } else if has_one_more && fields[0].is_quoted && fields[0].text.parse::<u64>().is_ok() {
            "if each row begins with R's row names, state `ignoreColumns: [row.names]` in the \
             contract's customProperties, or write the file with row.names=FALSE"
        } else {
            "put a value in double quotes if it has a delimiter, a quote or a line break, and \
             double its quotes; for a file in another form, state its `dialect`, `delimiter` or \
             `commentChar` in the contract"
        };
        (
            format!(
                "this record has {found}, and the header has {}",
                self.slots.len()
            ),
            hint,
        )
    }
}

/// Returns the slots of a file without a header, whose fields are the contract's columns in order.
fn slots_by_position(reader: &Reader<'_>) -> Result<Vec<Slot>, Vec<Finding>> {
    let mut slots = Vec::from_iter(
        reader
            .columns_in_file()
            .map(|(position, _)| Slot::Column(position)),
    );
    for &ignored in &reader.contract.reading.ignored_positions {
        if ignored > slots.len() {
            let problem = format!(
                "`ignoreColumns` has the position {}, beyond the last field",
                ignored + 1
            );
            return Err(vec![
                Finding::error(Check::Format, problem).hint("list each field that is no column"),
            ]);
        }
        slots.insert(ignored, Slot::Ignored);
    }
    Ok(slots)
}

/// Returns the slots of a file whose header has these names.
fn slots_by_name(reader: &Reader<'_>, names: &[String]) -> Result<Vec<Slot>, Vec<Finding>> {
    let reading = &reader.contract.reading;
    let ignores_unnamed = reading.ignored_names.iter().any(String::is_empty);

    // A field is ignored unless it turns out to be unnamed or to match a column.
    let mut slots = vec![Slot::Ignored; names.len()];
    let mut names_to_match = Vec::new();
    let mut field_indices = Vec::new();
    for (field_index, name) in names.iter().enumerate() {
        if reading.ignored_positions.contains(&field_index) {
            continue;
        }
        if !name.trim().is_empty() {
            names_to_match.push(name.as_str());
            field_indices.push(field_index);
        } else if !ignores_unnamed {
            slots[field_index] = Slot::Unnamed;
        }
    }

    let positions = match_columns(reader, &names_to_match)?;
    for (field_index, position) in field_indices.into_iter().zip(positions) {
        if let Some(position) = position {
            slots[field_index] = Slot::Column(position);
        }
    }
    Ok(slots)
}
