//! Finds and checks the lines after the rows: those that the contract describes, and those that it
//! ought to describe.

use icelock_base::{Check, Finding};
use icelock_contracts::{Preset, Reading, TrailerPattern};

use super::blocks::Observations;
use super::last_line::{LastLine, missing_trailer};
use super::records::{Field, all_blank, split_line};
use super::tail::{Label, Line, Tail};
use super::{Body, Table, subtotals};

/// The row count that sqlcmd writes, in any of its languages.
const SQLCMD_TRAILER: &str = "({rows} {any})";
/// The marker with which COPY ends its data, as in a dump.
const POSTGRES_TRAILER: &str = r"\.";
const STATE_TRAILER: &str = "\
    if it is a trailer, describe it in the contract's customProperties, as `trailerPattern: \
    'Total,{sum(COLUMN)}'` or `trailerRows: 1`; if it is a row, state `trailerRows: 0`";

/// What the last lines of a file show. It is found before the rows are read, and checked
/// afterwards.
pub struct Trailer {
    /// The offset at which the rows end.
    pub body_end: u64,
    /// The positions of the columns whose sums are needed to check the trailer.
    pub summed_columns: Vec<usize>,
    /// The number of line ends after the rows.
    lines_after_body: u64,
    /// Whether the file has fewer lines than its trailer should have.
    is_missing: bool,
    /// The lines that the contract describes, in the file's order. A line from `trailerRows` has no
    /// pattern.
    stated: Vec<(LastLine, Option<TrailerPattern>)>,
    /// The last record that is read as a row, with its label, if it might not be a row.
    suspect: Option<(LastLine, Option<Label>)>,
    /// For each subtotal, the number of line ends between its start and the end of the text.
    subtotals: Vec<u64>,
}

impl Trailer {
    /// Works out from the last lines where the rows end, and which lines must be checked against
    /// the rows.
    pub(super) fn find(table: &Table<'_>, tail: &Tail) -> Self {
        let reading = &table.reader.contract.reading;
        let lines = tail.content_lines(&table.header.dialect);
        let patterns = expected_patterns(reading, tail, &lines);
        let mut trailer = Self {
            body_end: tail.end,
            summed_columns: Vec::new(),
            lines_after_body: 0,
            is_missing: patterns.len() > lines.len(),
            stated: Vec::new(),
            suspect: None,
            subtotals: Vec::new(),
        };

        let Some((stated, rows)) = lines.split_at_checked(patterns.len()) else {
            return trailer;
        };
        trailer.record_stated_lines(table, tail, stated, patterns);

        // A database writes no totals or notes of its own accord.
        if reading.trailer_rows != Some(0) && reading.preset.is_none() {
            trailer.record_suspect(table, tail, rows);
            if !reading.keeps_subtotals {
                trailer.subtotals = subtotals::find(table, &lines, stated.len());
            }
        }
        trailer
    }

    /// Ends the rows before the `lines` that the contract describes, which are in reverse order.
    fn record_stated_lines(
        &mut self,
        table: &Table<'_>,
        tail: &Tail,
        lines: &[&Line],
        patterns: Vec<Option<TrailerPattern>>,
    ) {
        let Some(first_stated) = lines.last().copied() else {
            return;
        };
        let max_empty_lines = if table.skips_blank_rows() {
            usize::MAX
        } else if table.reader.contract.reading.preset == Some(Preset::Sqlcmd) {
            1
        } else {
            0
        };

        // Empty lines above the trailer belong to it. Lines of only delimiters are left among the
        // rows, where they are counted.
        let above = tail
            .lines
            .iter()
            .skip_while(|line| line.offset >= first_stated.offset);
        let empty_lines = above
            .take(max_empty_lines)
            .take_while(|line| line.text.is_empty());
        let first = empty_lines.last().unwrap_or(first_stated);
        self.body_end = first.offset;
        self.lines_after_body = first.lines_to_end;

        let summed_names = Vec::from_iter(
            patterns
                .iter()
                .flatten()
                .flat_map(TrailerPattern::summed_columns),
        );
        for (position, column) in table.reader.contract.columns.iter().enumerate() {
            if summed_names.contains(&column.name.as_str()) {
                self.summed_columns.push(position);
            }
        }
        self.stated = lines
            .iter()
            .rev()
            .map(|line| LastLine::parse(table, line))
            .zip(patterns)
            .collect();
    }

    /// Remembers the last row if it might be a total, a count or a note. `rows` is in reverse
    /// order.
    fn record_suspect(&mut self, table: &Table<'_>, tail: &Tail, rows: &[&Line]) {
        let Some(line) = rows.first() else { return };
        let last = LastLine::parse(table, line);
        let Some(fields) = &last.fields else { return };
        if !table.layout.fits(fields, table.reader.is_sheet()) {
            return;
        }

        // A value that its column's `enum` lists is not a label.
        let columns = &table.reader.contract.columns;
        let filled = Vec::from_iter(table.layout.filled_cells(fields));
        if filled
            .first()
            .is_some_and(|(field, position)| columns[*position].enum_contains(&field.text))
        {
            return;
        }

        let width = table.layout.slots.len();
        let mut lone_texts = rows.iter().map_while(|line| lone_text(table, line));
        let has_note =
            lone_texts.any(|fields| Label::classify(&fields, width) == Some(Label::Note));
        let is_note = has_note || (self.stated.is_empty() && ends_in_separate_notes(table, tail));
        let label = if is_note {
            Some(Label::Note)
        } else {
            Label::classify(fields, width)
        };

        let filled_columns = filled.iter().map(|(_, position)| *position);
        let numeric_columns =
            Vec::from_iter(filled_columns.filter(|position| columns[*position].kind.is_numeric()));
        let is_unlabelled_total =
            filled.len() == numeric_columns.len() && fields.first().is_some_and(Field::is_blank);
        if label.is_some() || is_unlabelled_total {
            self.summed_columns.extend(numeric_columns);
            self.suspect = Some((last, label));
        }
    }

    /// Checks the last lines against the rows, once all of those have been read.
    pub(super) fn check(&self, body: &Body<'_>, observed: &Observations) -> Vec<Finding> {
        if self.is_missing {
            return vec![missing_trailer(
                "the file ends before the trailer that the contract describes",
            )];
        }

        let comment_rows = &body.table.reader.contract.reading.comment_rows;
        for &lines_to_end in self.subtotals.iter().rev() {
            let line = self.line_number(lines_to_end, observed);
            if !comment_rows.contains(&line) {
                // No other finding is given, because a stated trailer would leave the earlier
                // subtotals among the rows.
                return vec![subtotals::refusal().on_line(line)];
            }
        }

        let mut refusals = Vec::new();
        refusals.extend(self.check_suspect(body, observed));
        for (last, pattern) in &self.stated {
            let refusal = match pattern {
                Some(pattern) => last.check_against_pattern(pattern, body, observed),
                None => last.check_is_not_row(body.table),
            };
            if let Some(refusal) = refusal {
                refusals.push(refusal.on_line(self.line_number(last.lines_to_end, observed)));
            }
        }
        refusals
    }

    /// Returns a refusal if the last row turns out to be a total, a count or a note.
    fn check_suspect(&self, body: &Body<'_>, observed: &Observations) -> Option<Finding> {
        let (last, label) = self.suspect.as_ref()?;
        let line = self.line_number(last.lines_to_end, observed);
        if body
            .table
            .reader
            .contract
            .reading
            .comment_rows
            .contains(&line)
        {
            return None;
        }

        let has_stated_trailer = !self.stated.is_empty();
        let what = last.looks_like(*label, body, observed, has_stated_trailer)?;
        let (place, hint) = if has_stated_trailer {
            (
                "line before the trailer",
                "add it to the contract's `trailerPattern`, `trailerRows` or `commentRows`",
            )
        } else {
            ("last line", STATE_TRAILER)
        };
        let refusal = Finding::error(
            Check::Format,
            format!("the {place} looks like {what}, and not like a row"),
        );
        Some(refusal.on_line(line).hint(hint))
    }

    /// Converts a line's distance from the end of the text into its number.
    fn line_number(&self, lines_to_end: u64, observed: &Observations) -> u64 {
        (observed.end_line + self.lines_after_body).saturating_sub(lines_to_end)
    }
}

/// Returns one entry for each line that the trailer should have, with its pattern if it has one.
/// `content_lines` are the lines of `tail` that are neither blank nor comments.
fn expected_patterns(
    reading: &Reading,
    tail: &Tail,
    content_lines: &[&Line],
) -> Vec<Option<TrailerPattern>> {
    if !reading.trailer_patterns.is_empty() {
        return reading.trailer_patterns.iter().cloned().map(Some).collect();
    }
    if let Some(rows) = reading.trailer_rows {
        return vec![None; rows];
    }

    // sqlcmd's row count is optional, because SET NOCOUNT ON leaves it out.
    if reading.preset == Some(Preset::Sqlcmd)
        && let Ok(pattern) = TrailerPattern::compile(SQLCMD_TRAILER)
        && let [last, before_last, ..] = &tail.lines[..]
        && before_last.text.is_empty()
        && pattern.claims_of(&last.text).is_some()
    {
        return vec![Some(pattern)];
    }

    if reading.preset == Some(Preset::PostgresText)
        && content_lines
            .first()
            .is_some_and(|last| last.text == POSTGRES_TRAILER)
        && let Ok(pattern) = TrailerPattern::compile(POSTGRES_TRAILER)
    {
        return vec![Some(pattern)];
    }
    Vec::new()
}

/// Returns the fields of a line that has words in its first field and nothing in the others.
fn lone_text<'a>(table: &'a Table<'_>, line: &'a Line) -> Option<Vec<Field<'a>>> {
    let fields = split_line(&line.text, &table.header.dialect, table.reader.limits)?;
    let (first, rest) = fields.split_first()?;
    let is_lone_text = first.text.contains(char::is_alphabetic) && all_blank(rest);
    if is_lone_text { Some(fields) } else { None }
}

/// Returns whether the file ends in lone texts that a blank line separates from the rows. The rows
/// above must be fuller records that are not themselves separated by blank lines.
fn ends_in_separate_notes(table: &Table<'_>, tail: &Tail) -> bool {
    let is_blank = |line: &Line| line.is_blank(&table.header.dialect);
    let is_lone_text = |line: &Line| lone_text(table, line).is_some();

    // Each step moves further up from the end of the file.
    let mut lines = &tail.lines[..];
    let trailing_blanks = lines.iter().take_while(|line| is_blank(line)).count();
    lines = &lines[trailing_blanks..];
    let notes = lines.iter().take_while(|line| is_lone_text(line)).count();
    lines = &lines[notes..];
    let blanks = lines.iter().take_while(|line| is_blank(line)).count();
    lines = &lines[blanks..];

    if notes == 0 || blanks == 0 || lines.is_empty() {
        return false;
    }
    lines
        .iter()
        .take(2)
        .all(|line| !is_blank(line) && !is_lone_text(line))
}
