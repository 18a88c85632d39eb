//! Guesses a sample's dialect and header from its shape. Each guess becomes a setting of the draft
//! contract.

use std::collections::BTreeMap;

use icelock_contracts::{ColumnType, Preset, Reading};
use icelock_site::Limits;
use serde_json::json;

use super::Sample;
use super::dialect::Dialect;
use super::dialect_candidates::{self, DELIMITERS, find_underline};
use super::dialect_evidence::Backslashes;
use super::records::{Records, all_blank};
use super::spelling::fits_some_spelling;
use super::text_formula::text_in_formula;
use crate::Setting;
use crate::columns::{HEADER_SEARCH_RECORDS, ROW_NAMES, is_index_name};
use crate::sheet_cell::FORMATTED;

/// A guess at how a file is written, together with the settings that state it in a contract.
#[derive(Clone, Default)]
struct Guess {
    reading: Reading,
    settings: Vec<Setting>,
}

/// The beginning of a file, split according to one [`Guess`].
struct Candidate {
    settings: Vec<Setting>,
    dialect: Dialect,
    has_preset: bool,
    /// The first records that are well formed and not blank.
    records: Vec<LeadingRecord>,
    /// The number of malformed records among them.
    faults: usize,
}

/// One of the first records of a file, with its trimmed values and its place in the text.
struct LeadingRecord {
    values: Vec<String>,
    line: u64,
    start: usize,
    end: usize,
}

/// Returns the sample for the guess that splits `text` most regularly, or `None` if the text has no
/// record. `text` is the beginning of the file, and the sample's offsets refer to it.
pub fn best(
    text: &str,
    separator: Option<&str>,
    first_line: u64,
    is_sheet: bool,
    limits: &Limits,
) -> Option<Sample> {
    let mut tried = Vec::new();
    for guess in guesses(text, separator, is_sheet) {
        let mut dialects = dialect_candidates::dialects(&guess.reading, text, separator, is_sheet)
            .unwrap_or_default();
        // The spaced dialect, which comes last, reads a file without spaces too.
        if let Some(dialect) = dialects.pop() {
            tried.push(Candidate::split(text, guess, dialect, first_line, limits));
        }
    }

    // `max_by_key` returns the last of equals, so reversing lets the likelier guess win a tie.
    let best = tried
        .into_iter()
        .rev()
        .max_by_key(|candidate| candidate.score(is_sheet))?;
    best.into_sample(is_sheet)
}

/// Returns the guesses that are worth trying, with the likeliest first.
fn guesses(text: &str, separator: Option<&str>, is_sheet: bool) -> Vec<Guess> {
    let mut base = Guess::default();
    if is_sheet {
        return vec![base];
    }
    if text.starts_with("# ") {
        base.reading.comment_prefixes.push("#".to_owned());
        base.settings.push(Setting::new("commentChar", "#"));
    }
    if find_underline(text).is_some_and(|(_, dashes)| dashes.contains("--")) {
        return vec![base.with_preset(Preset::Sqlcmd)];
    }

    let mut backslashes = Backslashes::default();
    for value in text.split(['\t', '|', ',', '\r', '\n']) {
        backslashes.observe(value, 0);
    }
    let has_escapes =
        !backslashes.has_stray && (backslashes.first_escape_line.is_some() || backslashes.has_null);
    let has_raw_breaks = ["\\\n", "\\\t", "\\0"]
        .iter()
        .any(|escape| text.contains(escape));

    let mut guesses = Vec::new();
    for delimiter in delimiters(text, separator) {
        let plain = base.with_delimiter(&delimiter);
        let implies_quotes = delimiter == "," || delimiter == ";";

        if text.contains('\0') {
            guesses.push(plain.with_preset(Preset::Bcp));
        }
        if has_escapes && (!implies_quotes || backslashes.has_null) {
            let has_quoted_field = text.starts_with('"')
                || (implies_quotes && text.contains(&format!("{delimiter}\"")));
            if has_quoted_field {
                guesses.push(plain.with_preset(Preset::Mysql).with_quotes());
            } else if has_raw_breaks {
                guesses.push(plain.with_preset(Preset::Mysql));
            } else {
                guesses.push(plain.with_preset(Preset::PostgresText));
            }
        }

        // Quotes are the default, but with other delimiters the contract has to confirm them.
        let mut standard = plain.clone();
        if !implies_quotes && text.contains('"') {
            standard.settings.push(Setting::new("quoteChar", "\""));
        }
        guesses.push(standard);

        if text.contains("\\\"") {
            guesses.push(plain.with_preset(Preset::Spark));
        }
        if text.contains('"') {
            guesses.push(plain.without_quotes());
        }
    }
    guesses
}

/// Returns the delimiters to try. The usual ones come after any other that separates all the names
/// on the first line.
fn delimiters(text: &str, separator: Option<&str>) -> Vec<String> {
    if let Some(stated) = separator {
        return vec![stated.to_owned()];
    }

    let mut delimiters = Vec::new();
    let first_line = text.lines().next().unwrap_or_default();
    let is_delimiter_char = |c: char| "|~^\u{1}\u{1f}¦§".contains(c);
    let mut runs = first_line
        .split(|c| !is_delimiter_char(c))
        .filter(|run| !run.is_empty());
    if let Some(first_run) = runs.next()
        && !DELIMITERS.contains(&first_run)
        && runs.all(|run| run == first_run)
    {
        delimiters.push(first_run.to_owned());
    }
    // R's write.table separates its quoted names with spaces.
    if first_line.starts_with('"') && first_line.contains("\" \"") {
        delimiters.push(" ".to_owned());
    }

    delimiters.extend(DELIMITERS.map(str::to_owned));
    delimiters
}

impl Guess {
    fn with_preset(&self, preset: Preset) -> Self {
        let mut guess = self.clone();
        guess.reading.preset = Some(preset);
        guess
            .settings
            .insert(0, Setting::new("dialect", preset.as_str()));
        guess
    }

    fn with_delimiter(&self, delimiter: &str) -> Self {
        let mut guess = self.clone();
        guess.reading.delimiter = Some(delimiter.to_owned());
        guess.settings.push(Setting::new("delimiter", delimiter));
        guess
    }

    fn with_quotes(mut self) -> Self {
        self.reading.quote = Some(Some(b'"'));
        self.settings.push(Setting::new("quoteChar", "\""));
        self
    }

    fn without_quotes(mut self) -> Self {
        self.reading.quote = Some(None);
        self.settings.push(Setting::new("quoteChar", "none"));
        self
    }
}

impl Candidate {
    /// Splits the first records of `text` in `dialect`, which is what `guess` leads to.
    fn split(text: &str, guess: Guess, dialect: Dialect, first_line: u64, limits: &Limits) -> Self {
        let mut parser = Records::new(text, &dialect, first_line).with_limits(limits);
        let mut fields = Vec::new();
        let mut records = Vec::new();
        let mut faults = 0;
        while records.len() + faults < 20 * HEADER_SEARCH_RECORDS {
            let start = parser.position().offset;
            let Some(record) = parser.next(&mut fields) else {
                break;
            };
            if record.fault.is_some() {
                faults += 1;
            } else if !all_blank(&fields) {
                let values = fields
                    .iter()
                    .map(|field| field.text.trim().to_owned())
                    .collect();
                records.push(LeadingRecord {
                    values,
                    line: record.line,
                    start,
                    end: parser.position().offset,
                });
            }
        }

        let has_preset = guess.reading.preset.is_some();
        Self {
            settings: guess.settings,
            dialect,
            has_preset,
            records,
            faults,
        }
    }

    /// Returns how many records have the most common number of fields, and then that number.
    fn usual_width(&self) -> Option<(usize, usize)> {
        let mut counts = BTreeMap::<usize, usize>::new();
        for record in &self.records {
            *counts.entry(record.values.len()).or_default() += 1;
        }
        counts
            .into_iter()
            .map(|(width, agreeing)| (agreeing, width))
            .max()
    }

    /// Returns a key by which better candidates are greater. What counts first is that the records
    /// are split at all, and then that many of them have the same width.
    fn score(&self, is_sheet: bool) -> (bool, isize) {
        let (agreeing, width) = self.usual_width().unwrap_or_default();
        let others = self.records.len() - agreeing + self.faults;
        (
            width > 1 || is_sheet,
            agreeing as isize - 2 * others as isize,
        )
    }

    /// Decides where the header and the rows are, and adds the settings that say so.
    fn into_sample(mut self, is_sheet: bool) -> Option<Sample> {
        let (_, width) = self.usual_width()?;
        if !is_sheet {
            self.add_missing_name(width);
        }

        let index = self.first_table_record(width, is_sheet)?;
        let first = &self.records[index];
        let next = self.records.get(index + 1);
        let mut settings = self.settings;
        let is_sqlcmd = settings.contains(&Setting::new("dialect", Preset::Sqlcmd.as_str()));
        let has_header =
            is_sqlcmd || !is_data(&first.values, next.map_or(&[], |next| &next.values));

        // The names in a header are enough to tell the usual delimiters apart.
        if has_header && DELIMITERS.contains(&&*self.dialect.delimiter) && !self.has_preset {
            settings.retain(|setting| setting.name != "delimiter");
        }
        if !has_header || self.has_preset {
            settings.push(Setting::new("header", has_header));
        }
        if index > 0 {
            if has_header {
                settings.push(Setting::new("headerRows", json!([first.line])));
            } else {
                settings.push(Setting::new("commentRows", Vec::from_iter(1..first.line)));
            }
        }

        let mut names = if has_header {
            Vec::from_iter(
                first
                    .values
                    .iter()
                    .map(|value| column_name(value, is_sheet)),
            )
        } else {
            Vec::from_iter((1..=first.values.len()).map(|number| format!("column_{number}")))
        };
        if is_index_name(&names[0]) {
            let index_name = std::mem::take(&mut names[0]);
            settings.push(Setting::new("ignoreColumns", json!([index_name])));
        }

        let start = match next {
            Some(dashes) if is_sqlcmd => dashes.end,
            _ if has_header => first.end,
            _ => first.start,
        };
        let delimiter = self.dialect.delimiter.clone();
        Some(Sample {
            settings,
            names,
            delimiter,
            dialect: self.dialect,
            is_sheet,
            start: start as u64,
            end: 0,
        })
    }

    /// Completes a first record that has one field fewer than the rows. That happens when only the
    /// rows end in a delimiter, and when they begin with R's row names.
    fn add_missing_name(&mut self, width: usize) {
        let [header, rows @ ..] = &mut self.records[..] else {
            return;
        };
        let lacks_a_name = !rows.is_empty() && header.values.len() + 1 == width && width > 2;
        if !lacks_a_name {
            return;
        }

        if rows
            .iter()
            .all(|row| row.values.last().is_some_and(String::is_empty))
        {
            header.values.push(String::new());
            self.settings
                .push(Setting::new("ignoreColumns", json!([""])));
        } else if rows
            .iter()
            .zip(1..)
            .all(|(row, number)| row.values[0] == number.to_string())
        {
            header.values.insert(0, ROW_NAMES.to_owned());
        }
    }

    /// Returns the index of the header or the first row: the first record of the usual width that
    /// is fuller than a title.
    fn first_table_record(&self, width: usize, is_sheet: bool) -> Option<usize> {
        let has_usual_width = |record: &LeadingRecord| is_sheet || record.values.len() == width;
        let count_filled = |record: &LeadingRecord| {
            record
                .values
                .iter()
                .filter(|value| !value.is_empty())
                .count()
        };
        let fullest = self
            .records
            .iter()
            .filter(|record| has_usual_width(record))
            .map(count_filled)
            .max()?;

        self.records.iter().position(|record| {
            has_usual_width(record)
                && count_filled(record) * 2 >= fullest + usize::from(!record.values[0].is_empty())
        })
    }
}

/// Returns the name that a value of the header shows.
fn column_name(value: &str, is_sheet: bool) -> String {
    if is_sheet {
        return value.trim_end_matches(FORMATTED).to_owned();
    }
    text_in_formula(value).unwrap_or_else(|| value.to_owned())
}

/// Returns whether a first record is more like the `next` record than like a header. Columns may be
/// named by years, by dates above numbers, or by their positions, as pandas names them.
fn is_data(values: &[String], next: &[String]) -> bool {
    let are_positions = values.len() > 1
        && values
            .iter()
            .enumerate()
            .all(|(position, name)| *name == position.to_string());
    if are_positions {
        return false;
    }
    values
        .iter()
        .enumerate()
        .any(|(position, value)| is_data_value(value, next.get(position)))
}

/// Returns whether a value cannot be a column's name, given the value `below` it.
fn is_data_value(value: &str, below: Option<&String>) -> bool {
    let is_email_address = value
        .split_once('@')
        .is_some_and(|(name, host)| !name.is_empty() && host.contains('.'));
    if value == r"\N" || is_email_address {
        return true;
    }

    let Some(kind) = guess_type(value) else {
        return false;
    };
    let kind_below = below.and_then(|below| guess_type(below));
    let is_year = value
        .parse::<u32>()
        .is_ok_and(|year| (1900..2200).contains(&year));
    kind_below.is_none_or(|kind_below| kind_below == kind) && !is_year
}

/// Returns `Double` for a number and `Timestamp` for a date, in any spelling.
fn guess_type(value: &str) -> Option<ColumnType> {
    [ColumnType::Double, ColumnType::Timestamp]
        .into_iter()
        .find(|kind| fits_some_spelling(value, *kind))
}
