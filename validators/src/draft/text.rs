//! Finds the narrowest type that holds every text of a column exactly, and the settings under which
//! it does.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use icelock_contracts::ColumnType::{
    self, Boolean, Date, Decimal, Double, Long, Time, Timestamp, Timestamptz, Uuid,
};
use icelock_contracts::TimeFormat;
use serde_json::json;

use super::Setting;
use crate::csv::{Spelling, is_truncated_identifier, text_in_formula, with_leading_minus};

const USUAL_NULL_TOKENS: [&str; 8] = ["NA", "N/A", "n/a", "NULL", "null", "\\N", "None", "#N/A"];
const WIDEST_DECIMAL: ColumnType = Decimal {
    precision: 38,
    scale: 18,
};
const FIRST_TWO_DIGIT_YEAR: u32 = 1950;

/// The patterns of dates and timestamps that are tried, in order of preference.
static FORMATS: LazyLock<Vec<(String, TimeFormat)>> = LazyLock::new(|| {
    let dates = [
        "d/M/yyyy",
        "M/d/yyyy",
        "d.M.yyyy",
        "d-M-yyyy",
        "M-d-yyyy",
        "yyyy/M/d",
        "d-MMM-yyyy",
        "d MMM yyyy",
        "ddMMMyyyy",
        "d/M/yy",
        "M/d/yy",
        "dd.MM.yy",
        "d-MMM-yy",
    ];
    let times = ["", " H:mm", " H:mm:ss", " h:mm a", " h:mm:ss a"];
    let patterns = dates
        .iter()
        .flat_map(|date| times.map(|time| format!("{date}{time}")));

    let mut formats = Vec::new();
    for pattern in patterns {
        if let Ok(format) = TimeFormat::parse(&pattern) {
            formats.push((pattern, format));
        }
    }
    formats
});

/// Where a text was written, which decides what it may be read as.
#[derive(Clone, Copy, PartialEq)]
pub enum TextSource {
    /// A cell of a text file or a sheet, where a spelling may be inferred or stated.
    Cell,
    JsonString,
    /// A JSON number, `true` or `false`.
    JsonLiteral,
}

/// What the texts of one column have shown so far.
pub struct TextGuess {
    /// The candidates that all values so far have fitted, in order of preference.
    candidates: Vec<Candidate>,
    /// The date formats that all values so far have fitted. It is `None` before the first value.
    formats: Option<Vec<&'static (String, TimeFormat)>>,
    /// The numbers of characters that have followed the last decimal mark in a value. Two are
    /// enough to show that they vary.
    scales: BTreeSet<usize>,
    /// The length of the longest value, in bytes.
    max_length: usize,
    pub null_tokens: BTreeSet<&'static str>,
    /// The ways in which negative numbers were written, other than with a leading minus.
    negative_styles: BTreeSet<&'static str>,
    /// Whether some cell has a point or a comma.
    has_marks: bool,
    has_json_literals: bool,
    has_text_formulas: bool,
    /// Whether some value is anything but two capitals, and so is not a country code.
    has_other_than_codes: bool,
}

/// A type that the column could have, with the spelling in which its values would be read.
#[derive(Clone, Copy)]
struct Candidate {
    kind: ColumnType,
    /// The spelling, or `None` for the standard one.
    spelling: Option<Spelling>,
}

/// One value, prepared for trying the candidates on it.
struct Observed<'a> {
    text: &'a str,
    /// The text, with a trailing minus or brackets turned into a leading minus.
    signed: &'a str,
    source: TextSource,
    /// Whether the text must not be read as a number, even if it looks like one.
    is_code: bool,
}

/// The type that fits a column's texts, with the format and the settings that it needs.
pub struct Conclusion {
    pub kind: ColumnType,
    pub format: Option<String>,
    pub settings: Vec<Setting>,
}

impl Default for TextGuess {
    fn default() -> Self {
        let kinds = [
            Boolean,
            Long,
            Double,
            WIDEST_DECIMAL,
            Date,
            Timestamptz,
            Timestamp,
            Time,
            Uuid,
        ];

        // All standard spellings come first, because `1.000` is more likely a decimal in the
        // standard spelling than an integer in another.
        let mut candidates = Vec::from(kinds.map(|kind| Candidate {
            kind,
            spelling: None,
        }));
        for kind in kinds {
            if let Some(spellings) = Spelling::alternatives(kind) {
                candidates.extend(spellings.map(|spelling| Candidate {
                    kind,
                    spelling: Some(spelling),
                }));
            }
        }

        Self {
            candidates,
            formats: None,
            scales: BTreeSet::new(),
            max_length: 0,
            null_tokens: BTreeSet::new(),
            negative_styles: BTreeSet::new(),
            has_marks: false,
            has_json_literals: false,
            has_text_formulas: false,
            has_other_than_codes: false,
        }
    }
}

impl TextGuess {
    /// Learns from one value, and drops the candidates that it does not fit.
    pub fn observe(&mut self, text: &str, source: TextSource) {
        let text = text.trim();
        if let Some(token) = USUAL_NULL_TOKENS.into_iter().find(|token| *token == text) {
            self.null_tokens.insert(token);
            return;
        }

        let is_cell = source == TextSource::Cell;
        self.has_json_literals |= source == TextSource::JsonLiteral;
        self.has_text_formulas |= is_cell && text_in_formula(text).is_some();
        self.has_other_than_codes |=
            text.len() != 2 || !text.bytes().all(|byte| byte.is_ascii_uppercase());
        self.max_length = self.max_length.max(text.len());
        self.narrow_date_formats(text, source);

        // An identifier that a spreadsheet has cut must not turn its column into one of floats,
        // where it would pass.
        if is_cell && is_truncated_identifier(text) {
            self.candidates
                .retain(|candidate| candidate.kind.is_numeric());
            return;
        }

        let signed = with_leading_minus(text, is_cell, is_cell);
        if signed != text {
            self.negative_styles.insert(if text.starts_with('(') {
                "brackets"
            } else {
                "trailing-minus"
            });
        }

        let observed = Observed {
            text,
            signed: &signed,
            source,
            is_code: is_code(text, &signed, source),
        };
        self.candidates
            .retain(|candidate| candidate.fits(&observed));

        self.has_marks |= is_cell && text.contains(['.', ',']);
        if self.scales.len() < 2 {
            let scale = match signed.rfind(['.', ',']) {
                Some(mark) if !text.contains(char::is_alphabetic) => signed.len() - mark - 1,
                _ => 0,
            };
            self.scales.insert(scale);
        }
    }

    fn narrow_date_formats(&mut self, text: &str, source: TextSource) {
        let could_be_date = source == TextSource::Cell
            && text.len() >= 6
            && text.starts_with(|first: char| first.is_ascii_digit());
        // A standard date needs no format, and a number is not taken for a date.
        if !could_be_date || Date.read(text).is_ok() || text.parse::<f64>().is_ok() {
            self.formats = Some(Vec::new());
            return;
        }

        let formats = self.formats.get_or_insert_with(|| FORMATS.iter().collect());
        formats.retain(|(_, format)| format.admits(text));
    }

    /// Returns the decimal mark with which alone the column's numbers can be read.
    pub fn proven_mark(&self) -> Option<Spelling> {
        match (
            self.is_numeric_in(Some(Spelling::DecimalPoint)),
            self.is_numeric_in(Some(Spelling::DecimalComma)),
        ) {
            (true, false) => Some(Spelling::DecimalPoint),
            (false, true) => Some(Spelling::DecimalComma),
            _ => None,
        }
    }

    /// Returns whether the column's numbers are read differently with the two marks, or with one of
    /// them only if that is stated.
    pub fn needs_a_mark(&self) -> bool {
        let is_numeric = self
            .candidates
            .iter()
            .any(|candidate| candidate.kind.is_numeric());
        let is_standard = self.is_numeric_in(None);
        let is_ambiguous = self.has_marks && self.proven_mark().is_none();
        is_numeric && (!is_standard || is_ambiguous)
    }

    /// Returns whether all values are numbers in this spelling, where `None` is the standard one.
    fn is_numeric_in(&self, spelling: Option<Spelling>) -> bool {
        self.candidates
            .iter()
            .any(|candidate| candidate.kind.is_numeric() && candidate.spelling == spelling)
    }

    /// Chooses the column's type, format and settings. `contract_mark` is the decimal mark that the
    /// contract states.
    pub fn conclude(&self, contract_mark: Option<Spelling>) -> Conclusion {
        let column_mark = self.proven_mark().or(contract_mark);
        let format = self
            .formats
            .as_ref()
            .and_then(|formats| formats.first())
            .map(|(pattern, _)| pattern.clone());
        let kind = match &format {
            Some(pattern) if pattern.contains(':') => Timestamp,
            Some(_) => Date,
            None => self.type_without_format(column_mark),
        };

        let mut settings = Vec::new();
        if format
            .as_ref()
            .is_some_and(|pattern| !pattern.contains("yyyy"))
        {
            settings.push(Setting::new("twoDigitYearStart", FIRST_TWO_DIGIT_YEAR));
        }
        if kind.is_numeric() && !self.negative_styles.is_empty() {
            settings.push(Setting::new("negativeNumbers", json!(self.negative_styles)));
        }
        if kind.is_numeric() && contract_mark.is_some() && column_mark != contract_mark {
            settings.extend(column_mark.map(Setting::of_decimal_mark));
        }
        if self.has_text_formulas {
            settings.push(Setting::new("textFormulas", "unwrap"));
        }

        // Among country codes, NA is Namibia.
        let holds_country_codes =
            kind == ColumnType::String && self.max_length > 0 && !self.has_other_than_codes;
        if holds_country_codes && self.null_tokens.contains("NA") {
            let others: Vec<_> = self
                .null_tokens
                .iter()
                .filter(|token| **token != "NA")
                .collect();
            settings.push(Setting::new("nullTokens", json!(others)));
        }

        Conclusion {
            kind,
            format,
            settings,
        }
    }

    fn type_without_format(&self, mark: Option<Spelling>) -> ColumnType {
        let Some(kind) = self.best_candidate(mark) else {
            return if self.has_json_literals {
                ColumnType::Json
            } else {
                ColumnType::String
            };
        };

        // Money keeps its places in every row; a measurement does not.
        if matches!(kind, Double | Decimal { .. })
            && self.max_length < 38
            && let Some(scale) = self.constant_scale()
        {
            return Decimal {
                precision: if self.max_length < 15 { 18 } else { 38 },
                scale,
            };
        }
        kind
    }

    /// Returns the type of the first candidate that agrees with the decimal mark. A column without
    /// values has none.
    fn best_candidate(&self, mark: Option<Spelling>) -> Option<ColumnType> {
        if self.max_length == 0 {
            return None;
        }

        let agrees = |candidate: &&Candidate| match (mark, candidate.spelling) {
            _ if !candidate.kind.is_numeric() => true,
            (Some(Spelling::DecimalComma), None) => !self.has_marks,
            (Some(mark), Some(spelling)) => mark == spelling,
            _ => true,
        };
        self.candidates
            .iter()
            .find(agrees)
            .map(|candidate| candidate.kind)
    }

    /// Returns the number of decimal places, if it is the same in all values and between 1 and 9.
    fn constant_scale(&self) -> Option<u8> {
        let scale = *self.scales.first()?;
        if self.scales.len() == 1 && (1..=9).contains(&scale) {
            Some(scale as u8)
        } else {
            None
        }
    }
}

impl Candidate {
    fn fits(self, value: &Observed<'_>) -> bool {
        let Some(standard) = self.in_standard_spelling(value) else {
            return false;
        };
        let kind = self.kind;

        if kind == Boolean {
            return value.source != TextSource::JsonString
                && value.text.len() > 1
                && kind.read(value.text).is_ok();
        }
        if kind.is_numeric() && value.is_code {
            return false;
        }
        if kind == Long && standard.contains(['.', 'e', 'E']) {
            return false;
        }
        kind.read(&standard).is_ok()
    }

    /// Rewrites a value from this candidate's spelling into the standard one. Returns `None` if it
    /// is not so spelt.
    fn in_standard_spelling(self, value: &Observed<'_>) -> Option<String> {
        let Some(spelling) = self.spelling else {
            return Some(value.signed.to_owned());
        };
        if value.source != TextSource::Cell {
            return None;
        }

        let respelt = spelling.normalize(value.signed, self.kind);
        // A column of dates in another spelling may also hold standard ones.
        if respelt.is_none() && !self.kind.is_numeric() {
            return Some(value.text.to_owned());
        }
        respelt
    }
}

/// A leading zero or plus, or the E of 12E3, is part of a code, and would be lost in a number. A
/// JSON string is never a number either.
fn is_code(text: &str, signed: &str, source: TextSource) -> bool {
    let digits = signed.trim_start_matches('-').as_bytes();
    if matches!(digits, [b'0', b'0'..=b'9', ..] | [b'+', ..]) {
        return true;
    }

    match source {
        TextSource::Cell => {
            text.contains(['e', 'E']) && text.bytes().all(|byte| byte.is_ascii_alphanumeric())
        }
        TextSource::JsonString => true,
        TextSource::JsonLiteral => false,
    }
}
