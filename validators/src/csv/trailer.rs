//! Lines after the rows: checking those that the contract describes, and refusing those that it does not.

use arrow::array::ArrayRef;
use icelock_contracts::{Cell, Claim, Column, ColumnType, Preset, TrailerPattern, each_cell};
use icelock_trust::{Check, Finding, Result, text};

use super::blocks::Observed;
use super::cells::{sheet_number, standard_number};
use super::records::{Field, split_line};
use super::spelling::Spelling;
use super::tail::{Label, Line, Tail};
use super::{Body, Table};
use crate::sheet_cell::SheetCell;

/// In any of its languages.
const SQLCMD_TRAILER: &str = "({rows} {any})";
const STATE_TRAILER: &str = "if it is a trailer, describe it in the contract's customProperties, as \
    `trailerPattern: 'Total,{sum(COLUMN)}'` or `trailerRows: 1`; if it is a row, state `trailerRows: 0`";

pub struct Trailer {
    /// The offset at which the rows end.
    pub body_end: u64,
    /// The columns whose sums are needed to judge it.
    pub summed: Vec<usize>,
    /// How many line ends follow the rows.
    lines_after_body: u64,
    found: Found,
}

enum Found {
    Nothing,
    /// The file has fewer lines than its trailer should.
    TooShort,
    Stated(Vec<(Last, Option<TrailerPattern>)>),
    /// The last record, which is read as a row.
    Suspect(Last, Option<Label>),
}

struct Last {
    /// A sheet's cells are joined with commas, and have no quotes.
    text: String,
    /// `None` if it is no sound record.
    fields: Option<Vec<Field<'static>>>,
    lines_to_end: u64,
}

/// Of whole numbers, decimals without their point, or floats.
#[derive(Clone, Copy, Default)]
pub struct Sum {
    exact: i128,
    float: f64,
    /// Of the floats' magnitudes, which bounds the error of adding them.
    magnitude: f64,
    has_overflowed: bool,
}

impl Trailer {
    pub(super) fn find(table: &Table<'_>, tail: &Tail) -> Self {
        let (reading, dialect) = (&table.reader.contract.reading, &table.header.dialect);
        let is_written = |line: &&Line| !line.is_blank(dialect) && !line.is_comment(dialect);
        let written = Vec::from_iter(tail.lines.iter().filter(is_written));
        let mut patterns = Vec::from_iter(reading.trailer_patterns.iter().cloned().map(Some));
        match reading.trailer_rows {
            _ if !patterns.is_empty() => {}
            Some(rows) => patterns.resize(rows, None),
            None if reading.preset == Some(Preset::Sqlcmd) => {
                // SET NOCOUNT ON leaves it out.
                let is_there = |pattern: &TrailerPattern| matches!(&tail.lines[..], [last, before, ..] if before.text.is_empty() && pattern.claims_of(&last.text).is_some());
                patterns.extend(TrailerPattern::of(SQLCMD_TRAILER).ok().filter(is_there).map(Some));
            }
            None => {}
        }
        let mut trailer = Self { body_end: tail.end, summed: Vec::new(), lines_after_body: 0, found: Found::Nothing };
        if patterns.len() > written.len() {
            trailer.found = Found::TooShort;
        } else if !patterns.is_empty() {
            trailer.take_stated(table, tail, &written[..patterns.len()], patterns);
        } else if reading.trailer_rows.is_none() && reading.preset.is_none() {
            trailer.take_suspect(table, tail, &written);
        }
        trailer
    }

    /// `lines` has the last first.
    fn take_stated(&mut self, table: &Table<'_>, tail: &Tail, lines: &[&Line], patterns: Vec<Option<TrailerPattern>>) {
        let Some(mut first) = lines.last().copied() else { return };
        let most_blanks = match table.reader.contract.reading.preset {
            _ if table.skips_blank_rows() => usize::MAX,
            Some(Preset::Sqlcmd) => 1,
            _ => 0,
        };
        let offset = first.offset;
        let before = tail.lines.iter().skip_while(|line| line.offset >= offset).take(most_blanks);
        // Lines of only delimiters are left among the rows, where they are counted.
        first = before.take_while(|line| line.text.is_empty()).last().unwrap_or(first);
        self.body_end = first.offset;
        self.lines_after_body = first.lines_to_end;
        let columns = &table.reader.contract.columns;
        let names = Vec::from_iter(patterns.iter().flatten().flat_map(TrailerPattern::summed));
        self.summed = (0..columns.len()).filter(|position| names.contains(&&*columns[*position].name)).collect();
        self.found = Found::Stated(lines.iter().rev().map(|line| Last::of(table, line)).zip(patterns).collect());
    }

    fn take_suspect(&mut self, table: &Table<'_>, tail: &Tail, written: &[&Line]) {
        let Some(line) = written.first() else { return };
        let last = Last::of(table, line);
        let is_sheet = table.reader.is_sheet();
        let Some(fields) = last.fields.as_ref().filter(|fields| table.layout.fits(fields, is_sheet)) else { return };
        let columns = &table.reader.contract.columns;
        let filled = || table.layout.cells(fields).filter(|(field, _)| !field.is_blank());
        if filled().next().is_some_and(|(field, position)| columns[position].lists(&field.text)) {
            return;
        }
        let label =
            if is_set_apart(table, tail) { Some(Label::Note) } else { Label::of(fields, table.layout.slots.len()) };
        let is_number = |position: &usize| columns[*position].kind.is_numeric();
        let numbers = Vec::from_iter(filled().map(|(_, position)| position).filter(is_number));
        let has_only_numbers = filled().count() == numbers.len() && fields.first().is_some_and(Field::is_blank);
        if label.is_some() || has_only_numbers {
            self.summed = numbers;
            self.found = Found::Suspect(last, label);
        }
    }

    pub(super) fn judge(&self, body: &Body<'_>, observed: &Observed) -> Vec<Finding> {
        let line_of = |last: &Last| (observed.end_line + self.lines_after_body).saturating_sub(last.lines_to_end);
        match &self.found {
            Found::Nothing => Vec::new(),
            Found::TooShort => vec![missing_trailer("the file ends before the trailer that the contract describes")],
            Found::Stated(lines) => {
                let judge = |(last, pattern): &(Last, Option<TrailerPattern>)| {
                    let refusal = match pattern {
                        Some(pattern) => last.breach_of(pattern, body, observed),
                        None => last.as_lost_row(body.table),
                    };
                    refusal.map(|refusal| refusal.on_line(line_of(last)))
                };
                lines.iter().filter_map(judge).collect()
            }
            Found::Suspect(last, label) => {
                let is_stated = body.table.reader.contract.reading.comment_rows.contains(&line_of(last));
                let what = if is_stated { None } else { last.looks_like(*label, body, observed) };
                let refusal = |what| {
                    Finding::error(Check::Format, format!("the last line looks like {what}, and not like a row"))
                };
                Vec::from_iter(what.map(|what| refusal(what).on_line(line_of(last)).hint(STATE_TRAILER)))
            }
        }
    }
}

/// Whether the file ends in lone texts, which a blank line parts from fuller records that no blank lines part.
fn is_set_apart(table: &Table<'_>, tail: &Tail) -> bool {
    let dialect = &table.header.dialect;
    let is_lone = |line: &&Line| {
        let fields = split_line(&line.text, dialect, table.reader.limits).unwrap_or_default();
        matches!(&fields[..], [first, rest @ ..] if first.text.contains(char::is_alphabetic) && super::records::is_empty(rest))
    };
    let mut lines = tail.lines.iter().skip_while(|line| line.is_blank(dialect)).peekable();
    let notes = std::iter::from_fn(|| lines.next_if(is_lone)).count();
    let blanks = std::iter::from_fn(|| lines.next_if(|line| line.is_blank(dialect))).count();
    let rows_above = Vec::from_iter(lines.take(2));
    let is_row = |line: &&Line| !line.is_blank(dialect) && !is_lone(line);
    notes > 0 && blanks > 0 && !rows_above.is_empty() && rows_above.iter().all(is_row)
}

fn missing_trailer(problem: impl Into<String>) -> Finding {
    Finding::error(Check::Format, problem).hint(
        "if the file was cut short, have it sent again; or correct `trailerPattern` or `trailerRows` in the contract",
    )
}

impl Last {
    fn of(table: &Table<'_>, line: &Line) -> Self {
        let owned = |field: Field<'_>| Field { text: field.text.into_owned().into(), is_quoted: field.is_quoted };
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

    fn breach_of(&self, pattern: &TrailerPattern, body: &Body<'_>, observed: &Observed) -> Option<Finding> {
        // Whether a writer quotes the trailer's texts is beside the point.
        let unquoted = self.text.replace('"', "");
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
    fn as_lost_row(&self, table: &Table<'_>) -> Option<Finding> {
        let fields = self.fields.as_ref()?;
        let filled = fields.iter().filter(|field| !field.is_blank()).count();
        // Fixed widths cut a note into pieces.
        let whole_line = [Field { text: self.text.as_str().into(), is_quoted: false }];
        let is_cut_note = table.header.dialect.fixed.is_some() && Label::of(&whole_line, 2) == Some(Label::Note);
        let is_note = is_cut_note || (filled == 1 && fields.len() > 1 && !table.reads_as_typed_row(fields));
        let is_unlabelled_total = fields[0].is_blank() && filled < fields.len();
        let is_row = table.reads_as_row(fields)
            && !is_note
            && !is_unlabelled_total
            && Label::of(fields, table.layout.slots.len()).is_none();
        is_row.then(|| {
            Finding::error(Check::Format, "`trailerRows` would skip this line, which reads as a row")
                .hint("if the file was cut short, have it sent again; if this is its trailer, state a `trailerPattern`")
        })
    }

    /// The sums include this record, so a total is half of its column's sum.
    fn looks_like(&self, label: Option<Label>, body: &Body<'_>, observed: &Observed) -> Option<&'static str> {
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
            Some(Label::Note) => Some("a note"),
            Some(Label::Total) if observed.rows > 1 && fields.iter().any(is_number) => Some("a total"),
            Some(Label::Heading | Label::Total) if filled().any(is_sum) || is_misfit() => Some("a total"),
            Some(Label::Heading | Label::Marker) if is_misfit() => Some("a trailer"),
            // A single letter is as likely a code, and a small number a quantity.
            Some(Label::Heading | Label::Marker) if fields[0].text.len() > 1 && fields.iter().any(is_count) => {
                Some("a count")
            }
            Some(Label::Marker) if filled().count() < table.layout.slots.len() && fields.iter().any(is_count) => {
                Some("a count")
            }
            None if observed.rows > 2 && filled().all(is_sum) => Some("a total"),
            _ => None,
        }
    }
}

fn shown<'f>(table: &Table<'_>, field: &'f Field<'_>) -> &'f str {
    table.typed_cell(field).map_or(&field.text, SheetCell::shown)
}

impl Sum {
    pub fn of(array: &ArrayRef) -> Result<Self> {
        let mut sum = Self::default();
        each_cell(array, |_, cell| match cell {
            Cell::Whole(exact) => sum.add(Self { exact, ..Self::default() }),
            Cell::Float(float) => sum.add(Self { float, magnitude: float.abs(), ..Self::default() }),
            Cell::Text(_) | Cell::Bytes(_) => {}
        })?;
        Ok(sum)
    }

    pub fn add(&mut self, other: Self) {
        let (exact, has_overflowed) = self.exact.overflowing_add(other.exact);
        self.exact = exact;
        self.has_overflowed |= has_overflowed || other.has_overflowed;
        self.float += other.float;
        self.magnitude += other.magnitude;
    }

    /// Whether the sum is so many `times` the figure, which is spelt as the column is, or with its thousands apart.
    fn is_written_as(self, figure: &str, times: i128, body: &Body<'_>, position: usize) -> bool {
        let column: &Column = &body.table.reader.contract.columns[position];
        let rounded = if body.table.reader.is_sheet() { sheet_number(figure, column).ok() } else { None };
        let (figure, spelling) = match &rounded {
            Some(number) if number.parse::<f64>().is_ok() => (number.as_str(), Spelling::DecimalPoint),
            _ => (figure.trim(), body.spellings.of_column[position].unwrap_or(Spelling::DecimalPoint)),
        };
        let Ok(standard) = standard_number(column, figure, Some(spelling), true) else { return false };
        let scale = match column.kind {
            ColumnType::Decimal { scale, .. } => scale,
            ColumnType::Int | ColumnType::Long => 0,
            _ => {
                // A total of floats is rounded to the places that it is written with.
                let places = standard.split_once('.').map_or(0, |(_, fraction)| fraction.len());
                let precision = if column.kind == ColumnType::Float { 1e-6 } else { 1e-12 };
                let tolerance = 0.5 * 10_f64.powi(-(places as i32)) * times as f64 + self.magnitude * precision;
                return standard
                    .parse::<f64>()
                    .is_ok_and(|total| (total * times as f64 - self.float).abs() <= tolerance);
            }
        };
        let total = ColumnType::Decimal { precision: 38, scale }.read(&standard);
        !self.has_overflowed && matches!(total, Ok(Cell::Whole(total)) if total.checked_mul(times) == Some(self.exact))
    }
}
