//! Finds subtotals, which are lines that add up a group of the rows. A file that has subtotals has
//! one near its end, so only its last lines are searched.

use icelock_base::{Check, Finding};

use super::Table;
use super::last_line::LastLine;
use super::records::Field;
use super::spelling::{Spelling, with_leading_minus};
use super::tail::{Line, TOTAL_WORDS};

/// Words that stand beside "total" in a label, and name no group.
const FILLER_WORDS: [&str; 5] = ["for", "of", "sub", "grand", "overall"];
/// A group of this many rows may begin above the lines that were read, where its sum cannot be
/// checked.
const LONG_GROUP: usize = 100;

/// One of the last lines that has the shape of a row.
struct TailRecord {
    fields: Vec<Field<'static>>,
    /// The record's numbers, as [`parse_numbers`] returns them.
    numbers: Vec<f64>,
    lines_to_end: u64,
    /// Whether the record is part of the trailer that the contract describes.
    is_in_trailer: bool,
    /// For a record that is labelled as a total, the other words of the label, which name its
    /// group.
    group: Option<Vec<String>>,
}

/// Returns, for each subtotal, the number of line ends between its start and the end of the text.
/// `lines` is in reverse order, and begins with the `trailer_lines` that the contract describes.
pub(super) fn find(table: &Table<'_>, lines: &[&Line], trailer_lines: usize) -> Vec<u64> {
    let mut records = Vec::new();
    for (from_end, line) in lines.iter().enumerate() {
        let Some(fields) = LastLine::parse(table, line).fields else {
            continue;
        };
        if table.layout.fits(&fields, table.reader.is_sheet()) {
            let group = group_in_label(table, &fields);
            records.push(TailRecord {
                fields,
                numbers: Vec::new(),
                lines_to_end: line.lines_to_end,
                is_in_trailer: from_end < trailer_lines,
                group,
            });
        }
    }

    // Nearly every file has no such label, and then its numbers need not be read.
    if records.iter().all(TailRecord::is_unlabelled) {
        return Vec::new();
    }
    for record in &mut records {
        record.numbers = parse_numbers(table, &record.fields);
    }

    let mut subtotals = Vec::new();
    for (index, record) in records.iter().enumerate() {
        let above = &records[index + 1..];
        let below = &records[..index];
        if record.is_subtotal(table, above, below) {
            subtotals.push(record.lines_to_end);
        }
    }
    subtotals
}

/// Returns the finding for a subtotal. The caller adds the line.
pub(super) fn refusal() -> Finding {
    Finding::error(
        Check::Format,
        "this line looks like a subtotal, which would count its rows twice",
    )
    .hint(
        "have the file exported without subtotals; if such lines are rows, state `keepSubtotals: \
         true` in the contract's customProperties",
    )
}

impl TailRecord {
    /// Returns whether the record adds up some of the rows above it. `above` has the nearest record
    /// first, and `below` has it last.
    fn is_subtotal(&self, table: &Table<'_>, above: &[Self], below: &[Self]) -> bool {
        let Some(group) = &self.group else {
            return false;
        };
        // These are the rows between this total and the previous one.
        let rows = Vec::from_iter(above.iter().take_while(|record| record.is_unlabelled()));

        let is_under_long_group =
            !self.is_in_trailer && rows.len() == above.len() && rows.len() >= LONG_GROUP;
        // A pivot table names a group only in its first row, so there the grand total below is the
        // only sign.
        let is_above_grand_total = !group.is_empty()
            && below
                .last()
                .is_some_and(|next| next.group.as_ref().is_some_and(Vec::is_empty));
        if is_under_long_group
            && (is_above_grand_total || rows.iter().all(|row| row.names_group(group)))
        {
            return true;
        }

        let farthest_of_group = rows.iter().rposition(|row| row.names_group(group));
        let is_followed_by_rows = !self.is_in_trailer
            && below
                .iter()
                .any(|record| record.is_unlabelled() && table.reads_as_typed_row(&record.fields));
        for (index, &figure) in self.numbers.iter().enumerate() {
            let all_rows = above.iter().filter(|record| record.is_unlabelled());
            let grand_total: f64 = all_rows.map(|row| row.numbers[index]).sum();
            if matches_sum(figure, grand_total) && !is_followed_by_rows {
                continue;
            }

            let mut sum = 0.0;
            for (distance, row) in rows.iter().enumerate() {
                sum += row.numbers[index];
                // A label that names a group is often a product's name, so the sum must be that
                // very group's.
                if matches_sum(figure, sum)
                    && (group.is_empty() || farthest_of_group == Some(distance))
                {
                    return true;
                }
            }
        }
        false
    }

    fn is_unlabelled(&self) -> bool {
        self.group.is_none()
    }

    /// Returns whether some field of the record has exactly the words of `group`.
    fn names_group(&self, group: &[String]) -> bool {
        !group.is_empty()
            && self
                .fields
                .iter()
                .any(|field| group_words(&field.text) == group)
    }
}

/// Returns whether a figure other than zero equals the sum, apart from rounding errors.
fn matches_sum(figure: f64, sum: f64) -> bool {
    figure != 0.0 && (sum - figure).abs() <= figure.abs() * 1e-9
}

/// Returns two numbers for each of the contract's columns: its value read with a decimal point, and
/// with a decimal comma. A value that cannot be read in that way counts as 0.
fn parse_numbers(table: &Table<'_>, fields: &[Field<'_>]) -> Vec<f64> {
    let columns = &table.reader.contract.columns;
    let mut numbers = vec![[0.0; 2]; columns.len()];
    for (field, position) in table.layout.cells(fields) {
        let kind = columns[position].kind;
        if kind.is_numeric() {
            let signed = with_leading_minus(table.displayed_text(field).trim(), true, true);
            let parse = |spelling: Spelling| spelling.normalize(&signed, kind)?.parse::<f64>().ok();
            let with_point = parse(Spelling::DecimalPoint).unwrap_or(0.0);
            let with_comma = parse(Spelling::DecimalComma).unwrap_or(0.0);
            numbers[position] = [with_point, with_comma];
        }
    }
    numbers.into_flattened()
}

/// Returns the words that name a group, if some field is labelled as a total. Ignored columns are
/// searched too. A value that its column's `enum` lists is not a label.
fn group_in_label(table: &Table<'_>, fields: &[Field<'_>]) -> Option<Vec<String>> {
    let label = fields
        .iter()
        .find(|field| words(&field.text).any(|word| means_total(&word)))?;

    let columns = &table.reader.contract.columns;
    let is_listed_value = table.layout.cells(fields).any(|(field, position)| {
        field.text == label.text && columns[position].enum_contains(&field.text)
    });
    if is_listed_value {
        return None;
    }
    Some(group_words(&label.text))
}

/// Returns the words of a text that could name a group.
fn group_words(text: &str) -> Vec<String> {
    words(text)
        .filter(|word| !means_total(word) && !FILLER_WORDS.contains(&word.as_str()))
        .collect()
}

fn means_total(word: &str) -> bool {
    // A German spreadsheet calls its subtotals "Ergebnis".
    TOTAL_WORDS.contains(&word) || word == "ergebnis"
}

fn words(text: &str) -> impl Iterator<Item = String> {
    text.split(|c: char| !c.is_alphanumeric())
        .filter(|word| !word.is_empty())
        .map(str::to_lowercase)
}
