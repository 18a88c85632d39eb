//! Lines that add up a group of the rows. A file that has them has one near its end, so only its last lines are
//! searched.

use icelock_trust::{Check, Finding};

use super::Table;
use super::last_line::{Last, shown};
use super::records::Field;
use super::spelling::{Spelling, with_leading_minus};
use super::tail::{Line, TOTAL_WORDS};

/// Words that stand beside "total" in a label, and name no group.
const FILLER_WORDS: [&str; 5] = ["for", "of", "sub", "grand", "overall"];
/// A group of so many rows may begin above the lines that were read, where its sum cannot be checked.
const LONG_GROUP: usize = 100;

struct Record {
    fields: Vec<Field<'static>>,
    numbers: Vec<f64>,
    lines_to_end: u64,
    /// If it has the wording of a total: the other words of that label, which name its group.
    group: Option<Vec<String>>,
}

/// For each subtotal, how many line ends lie between its start and the end of the text. `lines` has the last first,
/// and begins with the `trailer_lines` that the contract describes.
pub(super) fn find(table: &Table<'_>, lines: &[&Line], trailer_lines: usize) -> Vec<u64> {
    let mut records = Vec::new();
    let mut in_trailer = 0;
    for (from_end, line) in lines.iter().enumerate() {
        let Some(fields) = Last::of(table, line).fields else { continue };
        if table.layout.fits(&fields, table.reader.is_sheet()) {
            let group = group_in_label(table, &fields);
            records.push(Record { group, numbers: Vec::new(), fields, lines_to_end: line.lines_to_end });
            in_trailer += usize::from(from_end < trailer_lines);
        }
    }
    // Nearly every file has no such wording, and then its numbers need not be read.
    if records.iter().all(|record| record.group.is_none()) {
        return Vec::new();
    }
    for record in &mut records {
        record.numbers = numbers(table, &record.fields);
    }
    let is_subtotal =
        |at: &usize| records[*at].is_subtotal(table, &records[at + 1..], &records[..*at], *at < in_trailer);
    (0..records.len()).filter(is_subtotal).map(|at| records[at].lines_to_end).collect()
}

pub(super) fn refusal() -> Finding {
    Finding::error(Check::Format, "this line looks like a subtotal, which would count its rows twice").hint(
        "have the file exported without subtotals; if such lines are rows, state `keepSubtotals: true` in the \
         contract's customProperties",
    )
}

impl Record {
    /// `above` has the nearest record first, and `below` has it last.
    fn is_subtotal(&self, table: &Table<'_>, above: &[Self], below: &[Self], is_in_trailer: bool) -> bool {
        let Some(group) = &self.group else { return false };
        let rows = Vec::from_iter(above.iter().take_while(|record| record.group.is_none()));
        let has_group = |row: &&Self| !group.is_empty() && row.fields.iter().any(|field| naming(&field.text) == *group);
        let farthest_of_group = rows.iter().rposition(has_group);
        let is_followed_by_rows = !is_in_trailer
            && below.iter().any(|record| record.group.is_none() && table.reads_as_typed_row(&record.fields));
        let is_under_long_group = !is_in_trailer && rows.len() == above.len() && rows.len() >= LONG_GROUP;
        // A pivot table names a group only in its first row, so there the grand total below is the only sign.
        let is_above_grand_total =
            !group.is_empty() && below.last().is_some_and(|next| next.group.as_ref().is_some_and(Vec::is_empty));
        if is_under_long_group && (is_above_grand_total || rows.iter().all(has_group)) {
            return true;
        }
        for place in 0..self.numbers.len() {
            let number = |record: &Self| record.numbers[place];
            let figure = number(self);
            let is_figure = |sum: f64| figure != 0.0 && (sum - figure).abs() <= figure.abs() * 1e-9;
            let mut sum = 0.0;
            let adds_up = rows.iter().enumerate().any(|(distance, row)| {
                sum += number(row);
                // A label that names a group is often a product's name, so the sum must be that very group's.
                is_figure(sum) && (group.is_empty() || farthest_of_group == Some(distance))
            });
            let is_grand_total = is_figure(above.iter().filter(|record| record.group.is_none()).map(number).sum());
            if adds_up && (is_followed_by_rows || !is_grand_total) {
                return true;
            }
        }
        false
    }
}

/// Two for each of the contract's columns: its value with a decimal point, and with a decimal comma. What is no such
/// number counts as 0.
fn numbers(table: &Table<'_>, fields: &[Field<'_>]) -> Vec<f64> {
    let columns = &table.reader.contract.columns;
    let mut numbers = vec![[0.0; 2]; columns.len()];
    for (field, position) in table.layout.cells(fields) {
        let kind = columns[position].kind;
        if kind.is_numeric() {
            let signed = with_leading_minus(shown(table, field).trim(), true, true);
            let read = |mark: Spelling| mark.respell(&signed, kind)?.parse().ok();
            numbers[position] = [Spelling::DecimalPoint, Spelling::DecimalComma].map(|mark| read(mark).unwrap_or(0.0));
        }
    }
    numbers.into_flattened()
}

/// Ignored columns count too. A value that its column's `enum` lists is no label.
fn group_in_label(table: &Table<'_>, fields: &[Field<'_>]) -> Option<Vec<String>> {
    let label = fields.iter().find(|field| words(&field.text).any(|word| means_total(&word)))?;
    let columns = &table.reader.contract.columns;
    if table
        .layout
        .cells(fields)
        .any(|(field, position)| field.text == label.text && columns[position].lists(&field.text))
    {
        return None;
    }
    Some(naming(&label.text))
}

/// The words of a text that could name a group.
fn naming(text: &str) -> Vec<String> {
    words(text).filter(|word| !means_total(word) && !FILLER_WORDS.contains(&word.as_str())).collect()
}

/// A German spreadsheet calls its subtotals "Ergebnis".
fn means_total(word: &str) -> bool {
    TOTAL_WORDS.contains(&word) || word == "ergebnis"
}

fn words(text: &str) -> impl Iterator<Item = String> {
    text.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).map(str::to_lowercase)
}
