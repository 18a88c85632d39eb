//! Compares one of a file's last lines with the rows above it.

use icelock_base::{Check, Finding, text};
use icelock_contracts::{Claim, TrailerPattern};

use super::blocks::Observations;
use super::records::{Field, split_line};
use super::tail::{Label, Line};
use super::text_formula::text_in_formula;
use super::{Body, Table};
use crate::sheet_cell::SheetCell;

/// One of a file's last lines, split into fields.
pub struct LastLine {
    /// The text of the line. A sheet's cells are joined with commas, and have no quotes.
    text: String,
    /// The fields, or `None` if the line is not a well-formed record.
    pub fields: Option<Vec<Field<'static>>>,
    /// The number of line ends between the start of the line and the end of the text.
    pub lines_to_end: u64,
}

/// Returns the finding for a file that does not end in the trailer that its contract describes.
pub fn missing_trailer(problem: impl Into<String>) -> Finding {
    Finding::error(Check::Format, problem).hint(
        "if the file was cut short, have it sent again; or correct `trailerPattern` or \
         `trailerRows` in the contract",
    )
}

impl LastLine {
    pub(super) fn parse(table: &Table<'_>, line: &Line) -> Self {
        let fields = split_line(&line.text, &table.header.dialect, table.reader.limits);
        let fields = fields.map(|fields| Vec::from_iter(fields.into_iter().map(without_formula)));

        let text = match &fields {
            Some(cells) if table.reader.is_sheet() => {
                let texts = Vec::from_iter(cells.iter().map(|cell| table.displayed_text(cell)));
                texts.join(",").trim_start_matches(',').to_owned()
            }
            _ => line.text.clone(),
        };
        Self {
            text,
            fields,
            lines_to_end: line.lines_to_end,
        }
    }

    /// Returns a refusal if the line does not match the pattern, or if its count or its totals do
    /// not match the rows.
    pub(super) fn check_against_pattern(
        &self,
        pattern: &TrailerPattern,
        body: &Body<'_>,
        observed: &Observations,
    ) -> Option<Finding> {
        // It does not matter whether a writer quotes the trailer's texts.
        let unquoted = self.text.replace("=\"", "").replace('"', "");
        let Some(claims) = pattern
            .claims_of(&self.text)
            .or_else(|| pattern.claims_of(&unquoted))
        else {
            return Some(missing_trailer(format!(
                "this line is not the trailer {:?}",
                pattern.written
            )));
        };
        if observed.is_incomplete {
            return None;
        }

        let refusal = claims
            .into_iter()
            .find_map(|(claim, figure)| check_claim(claim, figure, body, observed))?;
        Some(refusal.hint(
            "rows were lost or added: have the file exported again, or correct `trailerPattern`",
        ))
    }

    /// Returns a refusal if a line that `trailerRows` skips reads as a row. A file that lacks its
    /// trailer must not lose its last row instead.
    pub(super) fn check_is_not_row(&self, table: &Table<'_>) -> Option<Finding> {
        let is_row = match &self.fields {
            // A file that was cut short can end inside quotes.
            None => self.text.contains('"') && table.header.dialect.quote.is_some(),
            Some(fields) => {
                !self.has_trailer_wording(fields, table) && table.begins_like_row(fields)
            }
        };
        if !is_row {
            return None;
        }

        let problem =
            "`trailerRows` would skip this line, which reads as a row or the start of one";
        let hint = "if the file was cut short, have it sent again; if this is its trailer, state a \
             `trailerPattern`";
        Some(Finding::error(Check::Format, problem).hint(hint))
    }

    fn has_trailer_wording(&self, fields: &[Field<'_>], table: &Table<'_>) -> bool {
        // Fixed widths cut a note into pieces, so the line is also looked at as a whole.
        let whole_line = [Field {
            text: self.text.as_str().into(),
            is_quoted: false,
        }];
        let is_split_note = table.header.dialect.fixed.is_some()
            && Label::classify(&whole_line, 2) == Some(Label::Note);
        let is_unlabelled_total = fields[0].is_blank() && fields.len() > 1;
        let has_total_formula = fields
            .iter()
            .any(|field| matches!(table.typed_cell(field), Some(SheetCell::Total(_))));

        let is_full_row = table.reads_as_row(fields)
            && table
                .layout
                .cells(fields)
                .all(|(field, _)| !field.is_blank());
        let is_labelled = match Label::classify(fields, table.layout.slots.len()) {
            // A product's name can begin or end with "Total" too.
            Some(Label::Heading) => !is_full_row,
            Some(Label::Marker | Label::Total | Label::Note) => true,
            None => false,
        };
        is_split_note || is_unlabelled_total || has_total_formula || is_labelled
    }

    /// Says what this line looks like, such as "a total", or returns `None` if it passes as a row.
    ///
    /// `needs_proof` is set for the line before a stated trailer. No setting could say that this
    /// line is a row, so a mere suspicion does not count there.
    pub(super) fn looks_like(
        &self,
        label: Option<Label>,
        body: &Body<'_>,
        observed: &Observations,
        needs_proof: bool,
    ) -> Option<&'static str> {
        let table = body.table;
        let fields = self.fields.as_ref()?;

        // The sums include this record, so a total is half of its column's sum.
        let is_sum = |(field, position): (&Field<'_>, usize)| {
            let figure = table.displayed_text(field);
            body.trailer.summed_columns.contains(&position)
                && figure.contains(|digit| ('1'..='9').contains(&digit))
                && observed.sums[position].matches_figure(figure, 2, body, position)
        };
        // The count may leave out this record, or include the header too.
        let is_count = |field: &Field<'_>| {
            table
                .displayed_text(field)
                .trim()
                .parse::<u64>()
                .is_ok_and(|count| count.abs_diff(observed.rows) <= 1)
        };
        let has_digit = |field: &Field<'_>| {
            table
                .displayed_text(field)
                .contains(|c: char| c.is_ascii_digit())
        };

        match label {
            Some(Label::Heading | Label::Total)
                if table.layout.filled_cells(fields).any(is_sum) =>
            {
                Some("a total")
            }
            Some(Label::Note) => Some("a note"),
            Some(_) if !table.reads_as_row(fields) => Some("a trailer"),
            _ if needs_proof => None,
            Some(Label::Total) if observed.rows > 1 && fields.iter().any(has_digit) => {
                Some("a total")
            }
            Some(Label::Marker) if fields.iter().any(is_count) => Some("a count"),
            None if observed.rows > 2 && table.layout.filled_cells(fields).all(is_sum) => {
                Some("a total")
            }
            Some(Label::Heading | Label::Total | Label::Marker) | None => None,
        }
    }
}

/// Returns an owned copy of the field, with the text inside it if it is a formula such as
/// `="00123"`.
fn without_formula(field: Field<'_>) -> Field<'static> {
    let text = text_in_formula(&field.text).unwrap_or_else(|| field.text.into_owned());
    Field {
        text: text.into(),
        is_quoted: field.is_quoted,
    }
}

/// Returns a refusal if the figure that a trailer gives for a count or a sum does not match the
/// rows.
fn check_claim(
    claim: &Claim,
    figure: &str,
    body: &Body<'_>,
    observed: &Observations,
) -> Option<Finding> {
    match claim {
        Claim::Rows { plus } => {
            let claimed = figure
                .replace(|c: char| !c.is_ascii_digit(), "")
                .parse::<u64>();
            if claimed == Ok(observed.rows + plus) {
                return None;
            }
            let problem = format!(
                "the trailer's count does not match the file's {}",
                text::counted(observed.rows, "row")
            );
            Some(Finding::error(Check::Format, problem))
        }
        Claim::Sum { column } => {
            let columns = &body.table.reader.contract.columns;
            let position = columns.iter().position(|known| known.name == *column)?;
            if observed.sums[position].matches_figure(figure, 1, body, position) {
                return None;
            }
            let problem = "is the trailer's total, and the rows add up to another";
            Some(Finding::error(Check::Format, problem).of_cell(column, figure))
        }
    }
}
