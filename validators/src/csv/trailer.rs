//! Lines after the rows: finding those that the contract describes, and those that it should.

use icelock_contracts::{Preset, TrailerPattern};
use icelock_trust::{Check, Finding};

use super::blocks::Observed;
use super::last_line::{Last, missing_trailer};
use super::records::{Field, is_empty, split_line};
use super::tail::{Label, Line, Tail};
use super::{Body, Table, subtotals};

/// In any of its languages.
const SQLCMD_TRAILER: &str = "({rows} {any})";
/// COPY's own end of data, as in a dump.
const POSTGRES_TRAILER: &str = r"\.";
const STATE_TRAILER: &str = "if it is a trailer, describe it in the contract's customProperties, as \
    `trailerPattern: 'Total,{sum(COLUMN)}'` or `trailerRows: 1`; if it is a row, state `trailerRows: 0`";

pub struct Trailer {
    /// The offset at which the rows end.
    pub body_end: u64,
    /// The columns whose sums are needed to judge it.
    pub summed: Vec<usize>,
    /// How many line ends follow the rows.
    lines_after_body: u64,
    /// The file has fewer lines than its trailer should.
    is_missing: bool,
    stated: Vec<(Last, Option<TrailerPattern>)>,
    /// The last record that is read as a row, if it may be none.
    suspect: Option<(Last, Option<Label>)>,
    /// For each subtotal, how many line ends lie between its start and the end of the text.
    subtotals: Vec<u64>,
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
                let is_there = |pattern: &TrailerPattern| match &tail.lines[..] {
                    [last, before, ..] => before.text.is_empty() && pattern.claims_of(&last.text).is_some(),
                    _ => false,
                };
                patterns.extend(TrailerPattern::of(SQLCMD_TRAILER).ok().filter(is_there).map(Some));
            }
            None if reading.preset == Some(Preset::PostgresText) => {
                let is_there = written.first().is_some_and(|last| last.text == POSTGRES_TRAILER);
                patterns.extend(TrailerPattern::of(POSTGRES_TRAILER).ok().filter(|_| is_there).map(Some));
            }
            None => {}
        }
        let mut trailer = Self {
            body_end: tail.end,
            summed: Vec::new(),
            lines_after_body: 0,
            is_missing: patterns.len() > written.len(),
            stated: Vec::new(),
            suspect: None,
            subtotals: Vec::new(),
        };
        if let Some((stated, rows)) = written.split_at_checked(patterns.len()) {
            trailer.take_stated(table, tail, stated, patterns);
            // A database writes no totals or notes of its own accord.
            if reading.trailer_rows != Some(0) && reading.preset.is_none() {
                trailer.take_suspect(table, tail, rows);
                if !reading.keeps_subtotals {
                    trailer.subtotals = subtotals::find(table, &written, stated.len());
                }
            }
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
        self.stated = lines.iter().rev().map(|line| Last::of(table, line)).zip(patterns).collect();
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
        let width = table.layout.slots.len();
        let lone_texts = written.iter().map_while(|line| lone_text(table, line));
        let has_note = lone_texts.into_iter().any(|fields| Label::of(&fields, width) == Some(Label::Note));
        let is_note = has_note || (self.stated.is_empty() && is_set_apart(table, tail));
        let label = if is_note { Some(Label::Note) } else { Label::of(fields, width) };
        let is_number = |position: &usize| columns[*position].kind.is_numeric();
        let numbers = Vec::from_iter(filled().map(|(_, position)| position).filter(is_number));
        let has_only_numbers = filled().count() == numbers.len() && fields.first().is_some_and(Field::is_blank);
        if label.is_some() || has_only_numbers {
            self.summed.extend(numbers);
            self.suspect = Some((last, label));
        }
    }

    pub(super) fn judge(&self, body: &Body<'_>, observed: &Observed) -> Vec<Finding> {
        let line_at = |lines_to_end: u64| (observed.end_line + self.lines_after_body).saturating_sub(lines_to_end);
        let line_of = |last: &Last| line_at(last.lines_to_end);
        let comment_rows = &body.table.reader.contract.reading.comment_rows;
        if self.is_missing {
            return vec![missing_trailer("the file ends before the trailer that the contract describes")];
        }
        // No other finding is given, because a stated trailer would leave the earlier subtotals among the rows.
        if let Some(line) = self.subtotals.iter().rev().copied().map(line_at).find(|line| !comment_rows.contains(line))
        {
            return vec![subtotals::refusal().on_line(line)];
        }
        let mut refusals = Vec::new();
        if let Some((last, label)) = &self.suspect
            && !comment_rows.contains(&line_of(last))
            && let Some(what) = last.looks_like(*label, body, observed, !self.stated.is_empty())
        {
            let (place, hint) = match self.stated.is_empty() {
                true => ("last line", STATE_TRAILER),
                false => (
                    "line before the trailer",
                    "add it to the contract's `trailerPattern`, `trailerRows` or `commentRows`",
                ),
            };
            let refusal = Finding::error(Check::Format, format!("the {place} looks like {what}, and not like a row"));
            refusals.push(refusal.on_line(line_of(last)).hint(hint));
        }
        for (last, pattern) in &self.stated {
            let refusal = match pattern {
                Some(pattern) => last.breach_of(pattern, body, observed),
                None => last.as_lost_row(body.table),
            };
            refusals.extend(refusal.map(|refusal| refusal.on_line(line_of(last))));
        }
        refusals
    }
}

/// The fields of a line that has words in its first and nothing else.
fn lone_text<'a>(table: &'a Table<'_>, line: &'a Line) -> Option<Vec<Field<'a>>> {
    let fields = split_line(&line.text, &table.header.dialect, table.reader.limits)?;
    let (first, rest) = fields.split_first()?;
    (first.text.contains(char::is_alphabetic) && is_empty(rest)).then_some(fields)
}

/// Whether the file ends in lone texts, which a blank line parts from fuller records that no blank lines part.
fn is_set_apart(table: &Table<'_>, tail: &Tail) -> bool {
    let dialect = &table.header.dialect;
    let is_lone = |line: &&Line| lone_text(table, line).is_some();
    let mut lines = tail.lines.iter().skip_while(|line| line.is_blank(dialect)).peekable();
    let notes = std::iter::from_fn(|| lines.next_if(is_lone)).count();
    let blanks = std::iter::from_fn(|| lines.next_if(|line| line.is_blank(dialect))).count();
    let rows_above = Vec::from_iter(lines.take(2));
    let is_row = |line: &&Line| !line.is_blank(dialect) && !is_lone(line);
    notes > 0 && blanks > 0 && !rows_above.is_empty() && rows_above.iter().all(is_row)
}
