//! A sample's dialect and header, guessed from its shape. Each guess becomes a setting of the draft.

use icelock_contracts::{ColumnType, Preset, Reading};
use icelock_site::Limits;
use serde_json::json;

use super::Sample;
use super::candidates::{self, DELIMITERS, underline};
use super::dialect::Dialect;
use super::doubts::Backslashes;
use super::records::{Records, is_empty};
use super::spelling::Spelling;
use super::text_formula::text_in_formula;
use crate::Setting;
use crate::columns::{HEADER_SEARCH_RECORDS, ROW_NAMES, is_index_name};
use crate::sheet_cell::FORMATTED;

/// One way to split the beginning of a file.
struct Candidate {
    settings: Vec<Setting>,
    dialect: Dialect,
    has_preset: bool,
    /// The sound records that have something in them.
    leading: Vec<Leading>,
    faults: usize,
}

struct Leading {
    values: Vec<String>,
    line: u64,
    start: usize,
    end: usize,
}

/// `text` is the beginning of the file, and the sample's offsets refer to it. `None` if it has no record.
pub fn best(text: &str, separator: Option<&str>, first_line: u64, is_sheet: bool, limits: &Limits) -> Option<Sample> {
    let mut split = Vec::new();
    for (reading, settings) in readings(text, separator, is_sheet) {
        let dialects = candidates::of(&reading, text, separator, is_sheet).unwrap_or_default();
        // The spaced dialect, which comes last, reads a file without spaces too.
        split.extend(dialects.into_iter().next_back().map(|dialect| Candidate {
            settings,
            has_preset: reading.preset.is_some(),
            ..Candidate::of(text, dialect, first_line, limits)
        }));
    }
    split.into_iter().rev().max_by_key(|candidate| candidate.score(is_sheet))?.into_sample(is_sheet)
}

/// The likeliest come first.
fn readings(text: &str, separator: Option<&str>, is_sheet: bool) -> Vec<(Reading, Vec<Setting>)> {
    if is_sheet {
        return vec![(Reading::default(), Vec::new())];
    }
    let mut base = (Reading::default(), Vec::new());
    if text.starts_with("# ") {
        base.0.comment_prefixes.push("#".to_owned());
        base.1.push(Setting::new("commentChar", "#"));
    }
    let with_preset = |(mut reading, mut settings): (Reading, Vec<Setting>), preset: Preset| {
        reading.preset = Some(preset);
        settings.insert(0, Setting::new("dialect", preset.as_str()));
        (reading, settings)
    };
    if underline(text).is_some_and(|(_, dashes)| dashes.contains("--")) {
        return vec![with_preset(base, Preset::Sqlcmd)];
    }
    let mut backslashes = Backslashes::default();
    for value in text.split(['\t', '|', ',', '\r', '\n']) {
        backslashes.see(value, 0);
    }
    let has_escapes = !backslashes.has_stray && (backslashes.escape.is_some() || backslashes.has_null);
    let has_raw_breaks = ["\\\n", "\\\t", "\\0"].iter().any(|escape| text.contains(escape));
    let mut readings = Vec::new();
    for delimiter in delimiters(text, separator) {
        let mut split = base.clone();
        split.0.delimiter = Some(delimiter.clone());
        split.1.push(Setting::new("delimiter", delimiter.as_str()));
        let knows_quotes = delimiter == "," || delimiter == ";";
        if text.contains('\0') {
            readings.push(with_preset(split.clone(), Preset::Bcp));
        }
        if has_escapes && (!knows_quotes || backslashes.has_null) {
            let mut escaped =
                with_preset(split.clone(), if has_raw_breaks { Preset::Mysql } else { Preset::PostgresText });
            if text.starts_with('"') || text.contains(&format!("{delimiter}\"")) && knows_quotes {
                escaped = with_preset(split.clone(), Preset::Mysql);
                escaped.0.quote = Some(Some(b'"'));
                escaped.1.push(Setting::new("quoteChar", "\""));
            }
            readings.push(escaped);
        }
        let mut quoted = split.clone();
        quoted.1.extend((!knows_quotes && text.contains('"')).then(|| Setting::new("quoteChar", "\"")));
        readings.push(quoted);
        if text.contains("\\\"") {
            readings.push(with_preset(split.clone(), Preset::Spark));
        }
        if text.contains('"') {
            split.0.quote = Some(None);
            split.1.push(Setting::new("quoteChar", "none"));
            readings.push(split);
        }
    }
    readings
}

/// The usual ones, after any other run of marks that parts all the names on the first line.
fn delimiters(text: &str, separator: Option<&str>) -> Vec<String> {
    if let Some(stated) = separator {
        return vec![stated.to_owned()];
    }
    let is_mark = |c: char| "|~^\u{1}\u{1f}¦§".contains(c);
    let first_line = text.lines().next().unwrap_or_default();
    let mut runs = first_line.split(|c| !is_mark(c)).filter(|run| !run.is_empty());
    let unusual = runs.next().filter(|first| !DELIMITERS.contains(first) && runs.all(|run| run == *first));
    // R's write.table parts its quoted names with spaces.
    let space = (first_line.starts_with('"') && first_line.contains("\" \"")).then_some(" ");
    unusual.into_iter().chain(space).chain(DELIMITERS).map(str::to_owned).collect()
}

impl Candidate {
    fn of(text: &str, dialect: Dialect, first_line: u64, limits: &Limits) -> Self {
        let mut records = Records::new(text, &dialect, first_line).within(limits);
        let mut fields = Vec::new();
        let mut leading = Vec::new();
        let mut faults = 0;
        while leading.len() + faults < 20 * HEADER_SEARCH_RECORDS {
            let start = records.position().0;
            let Some(record) = records.next(&mut fields) else { break };
            if record.fault.is_some() {
                faults += 1;
            } else if !is_empty(&fields) {
                let values = fields.iter().map(|field| field.text.trim().to_owned()).collect();
                leading.push(Leading { values, line: record.line, start, end: records.position().0 });
            }
        }
        Self { settings: Vec::new(), dialect, has_preset: false, leading, faults }
    }

    /// The usual number of fields, after how many records have it.
    fn usual_width(&self) -> Option<(usize, usize)> {
        let mut counts = std::collections::BTreeMap::<usize, usize>::new();
        for record in &self.leading {
            *counts.entry(record.values.len()).or_default() += 1;
        }
        counts.into_iter().map(|(width, agreeing)| (agreeing, width)).max()
    }

    fn score(&self, is_sheet: bool) -> (bool, isize) {
        let (agreeing, width) = self.usual_width().unwrap_or_default();
        let others = self.leading.len() - agreeing + self.faults;
        (width > 1 || is_sheet, agreeing as isize - 2 * others as isize)
    }

    /// The header is the first record of the usual width that is fuller than a title.
    fn into_sample(mut self, is_sheet: bool) -> Option<Sample> {
        let (_, width) = self.usual_width()?;
        let filled = |record: &Leading| record.values.iter().filter(|value| !value.is_empty()).count();
        let lacks_a_name =
            !is_sheet && self.leading.len() > 1 && self.leading[0].values.len() + 1 == width && width > 2;
        let rows = || self.leading.iter().skip(1);
        if lacks_a_name && rows().all(|row| row.values.last().is_some_and(String::is_empty)) {
            self.leading[0].values.push(String::new());
            self.settings.push(Setting::new("ignoreColumns", json!([""])));
        } else if lacks_a_name && rows().zip(1..).all(|(row, number)| row.values[0] == number.to_string()) {
            self.leading[0].values.insert(0, ROW_NAMES.to_owned());
        }
        let is_whole = |record: &&Leading| is_sheet || record.values.len() == width;
        let fullest = self.leading.iter().filter(is_whole).map(filled).max()?;
        let at = self.leading.iter().position(|record| {
            is_whole(&record) && filled(record) * 2 >= fullest + usize::from(!record.values[0].is_empty())
        })?;
        let first = &self.leading[at];
        let is_sqlcmd = self.settings.contains(&Setting::new("dialect", Preset::Sqlcmd.as_str()));
        let has_header =
            is_sqlcmd || !is_data(&first.values, self.leading.get(at + 1).map_or(&[], |next| &next.values));
        let mut settings = self.settings;
        if has_header && DELIMITERS.contains(&&*self.dialect.delimiter) && !self.has_preset {
            settings.retain(|setting| setting.name != "delimiter");
        }
        if !has_header || self.has_preset {
            settings.push(Setting::new("header", has_header));
        }
        match (at, has_header) {
            (0, _) => {}
            (_, true) => settings.push(Setting::new("headerRows", json!([first.line]))),
            (_, false) => settings.push(Setting::new("commentRows", Vec::from_iter(1..first.line))),
        }
        let shown = |name: &String| name.trim_end_matches(FORMATTED).to_owned();
        let mut names = match has_header {
            true if is_sheet => first.values.iter().map(shown).collect(),
            true => first.values.iter().map(|name| text_in_formula(name).unwrap_or_else(|| name.clone())).collect(),
            false => Vec::from_iter((1..=first.values.len()).map(|number| format!("column_{number}"))),
        };
        if is_index_name(&names[0]) {
            settings.push(Setting::new("ignoreColumns", json!([std::mem::take(&mut names[0])])));
        }
        let start = match self.leading.get(at + 1) {
            Some(dashes) if is_sqlcmd => dashes.end,
            _ if has_header => first.end,
            _ => first.start,
        };
        let delimiter = self.dialect.delimiter.clone();
        Some(Sample { settings, names, delimiter, dialect: self.dialect, is_sheet, start: start as u64, end: 0 })
    }
}

/// Whether a first record is more like the `next` than like a header. Columns may be called by years, by dates above
/// numbers, or by their positions, as pandas calls them.
fn is_data(values: &[String], next: &[String]) -> bool {
    let is_spelt = |value: &str, kind| {
        Spelling::rivals(kind).into_iter().flatten().any(|spelling| spelling.respell(value, kind).is_some())
    };
    let kind_of =
        |value: &str| [ColumnType::Double, ColumnType::Timestamp].into_iter().find(|kind| is_spelt(value, *kind));
    let is_year = |value: &str| value.parse::<u32>().is_ok_and(|year| (1900..2200).contains(&year));
    let is_address =
        |value: &str| value.split_once('@').is_some_and(|(name, host)| !name.is_empty() && host.contains('.'));
    let is_value = |(position, value): (usize, &String)| {
        let below = next.get(position).and_then(|below| kind_of(below));
        let is_like_below = kind_of(value).is_some_and(|kind| below.is_none_or(|below| below == kind));
        value == r"\N" || is_address(value) || (is_like_below && !is_year(value))
    };
    let are_positions =
        values.len() > 1 && values.iter().enumerate().all(|(position, name)| *name == position.to_string());
    !are_positions && values.iter().enumerate().any(is_value)
}
