//! One of a file's last lines, held against the rows above it.

use icelock_contracts::{Claim, TrailerPattern};
use icelock_trust::{Check, Finding, text};

use super::blocks::Observed;
use super::records::{Field, split_line};
use super::tail::{Label, Line};
use super::text_formula::text_in_formula;
use super::{Body, Table};
use crate::sheet_cell::SheetCell;

pub struct Last {
    /// A sheet's cells are joined with commas, and have no quotes.
    text: String,
    /// `None` if it is no sound record.
    pub fields: Option<Vec<Field<'static>>>,
    pub lines_to_end: u64,
}

pub fn missing_trailer(problem: impl Into<String>) -> Finding {
    Finding::error(Check::Format, problem).hint(
        "if the file was cut short, have it sent again; or correct `trailerPattern` or `trailerRows` in the contract",
    )
}

impl Last {
    pub(super) fn of(table: &Table<'_>, line: &Line) -> Self {
        let owned = |field: Field<'_>| {
            let text = text_in_formula(&field.text).unwrap_or_else(|| field.text.into_owned());
            Field { text: text.into(), is_quoted: field.is_quoted }
        };
        let fields = split_line(&line.text, &table.header.dialect, table.reader.limits);
        let fields = fields.map(|fields| Vec::from_iter(fields.into_iter().map(owned)));
        let text = match &fields {
            Some(cells) if table.reader.is_sheet() => {
                Vec::from_iter(cells.iter().map(|cell| shown(table, cell))).join(",").trim_start_matches(',').to_owned()
            }
            _ => line.text.clone(),
        };
        Self { text, fields, lines_to_end: line.lines_to_end }
    }

    pub(super) fn breach_of(&self, pattern: &TrailerPattern, body: &Body<'_>, observed: &Observed) -> Option<Finding> {
        // Whether a writer quotes the trailer's texts is beside the point.
        let unquoted = self.text.replace("=\"", "").replace('"', "");
        let Some(claims) = pattern.claims_of(&self.text).or_else(|| pattern.claims_of(&unquoted)) else {
            return Some(missing_trailer(format!("this line is not the trailer {:?}", pattern.written)));
        };
        if observed.is_incomplete {
            return None;
        }
        let columns = &body.table.reader.contract.columns;
        let breach = claims.into_iter().find_map(|(claim, figure)| match claim {
            Claim::Rows { plus } => {
                let claimed = figure.replace(|mark: char| !mark.is_ascii_digit(), "").parse::<u64>();
                let problem =
                    format!("the trailer's count does not match the file's {}", text::counted(observed.rows, "row"));
                (claimed != Ok(observed.rows + plus)).then(|| Finding::error(Check::Format, problem))
            }
            Claim::Sum { column } => {
                let position = columns.iter().position(|known| known.name == *column)?;
                let holds = observed.sums[position].is_written_as(figure, 1, body, position);
                let problem = "is the trailer's total, and the rows add up to another";
                (!holds).then(|| Finding::error(Check::Format, problem).of_cell(column, figure))
            }
        });
        breach.map(|breach| {
            breach.hint("rows were lost or added: have the file exported again, or correct `trailerPattern`")
        })
    }

    /// A file that lacks its trailer must not lose its last row in that place.
    pub(super) fn as_lost_row(&self, table: &Table<'_>) -> Option<Finding> {
        let is_row = match &self.fields {
            // An open quote is what a cut leaves.
            None => self.text.contains('"') && table.header.dialect.quote.is_some(),
            Some(fields) => !self.has_trailers_wording(fields, table) && table.begins_like_row(fields),
        };
        is_row.then(|| {
            Finding::error(
                Check::Format,
                "`trailerRows` would skip this line, which reads as a row or the start of one",
            )
            .hint("if the file was cut short, have it sent again; if this is its trailer, state a `trailerPattern`")
        })
    }

    fn has_trailers_wording(&self, fields: &[Field<'_>], table: &Table<'_>) -> bool {
        // Fixed widths cut a note into pieces.
        let whole_line = [Field { text: self.text.as_str().into(), is_quoted: false }];
        let is_cut_note = table.header.dialect.fixed.is_some() && Label::of(&whole_line, 2) == Some(Label::Note);
        let is_unlabelled_total = fields[0].is_blank() && fields.len() > 1;
        let is_full_row = table.reads_as_row(fields) && table.layout.cells(fields).all(|(field, _)| !field.is_blank());
        // A product's name can begin or end with "Total" too.
        let label = Label::of(fields, table.layout.slots.len());
        let is_labelled = label.is_some_and(|label| label != Label::Heading || !is_full_row);
        is_cut_note
            || is_unlabelled_total
            || fields.iter().any(|field| matches!(table.typed_cell(field), Some(SheetCell::Total(_))))
            || is_labelled
    }

    /// The sums include this record, so a total is half of its column's sum. Before a stated trailer, no setting
    /// could say that the record is a row, so only proof counts there.
    pub(super) fn looks_like(
        &self,
        label: Option<Label>,
        body: &Body<'_>,
        observed: &Observed,
        needs_proof: bool,
    ) -> Option<&'static str> {
        let table = body.table;
        let fields = self.fields.as_ref()?;
        let filled = || table.layout.cells(fields).filter(|(field, _)| !field.is_blank());
        let is_sum = |(field, position): (&Field<'_>, usize)| {
            let figure = shown(table, field);
            body.trailer.summed.contains(&position)
                && figure.contains(|digit| ('1'..='9').contains(&digit))
                && observed.sums[position].is_written_as(figure, 2, body, position)
        };
        // The count may leave out this record, or take in the header too.
        let is_count = |field: &Field<'_>| {
            shown(table, field).trim().parse::<u64>().is_ok_and(|count| count.abs_diff(observed.rows) <= 1)
        };
        let is_number = |field: &Field<'_>| shown(table, field).contains(|digit: char| digit.is_ascii_digit());
        let is_misfit = || !table.reads_as_row(fields);
        match label {
            Some(Label::Heading | Label::Total) if filled().any(is_sum) => Some("a total"),
            Some(Label::Note) => Some("a note"),
            Some(_) if is_misfit() => Some("a trailer"),
            _ if needs_proof => None,
            Some(Label::Total) if observed.rows > 1 && fields.iter().any(is_number) => Some("a total"),
            Some(Label::Marker) if fields.iter().any(is_count) => Some("a count"),
            None if observed.rows > 2 && filled().all(is_sum) => Some("a total"),
            _ => None,
        }
    }
}

pub(super) fn shown<'f>(table: &Table<'_>, field: &'f Field<'_>) -> &'f str {
    table.typed_cell(field).map_or(&field.text, SheetCell::shown)
}
