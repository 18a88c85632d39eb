//! The narrowest type that holds every text of a column exactly, and the settings under which it does.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use icelock_contracts::ColumnType::{self, Boolean, Date, Decimal, Double, Long, Time, Timestamp, Timestamptz, Uuid};
use icelock_contracts::TimeFormat;
use serde_json::json;

use super::Setting;
use crate::csv::{Spelling, is_cut_identifier, text_in_formula, with_leading_minus};

const USUAL_NULL_TOKENS: [&str; 8] = ["NA", "N/A", "n/a", "NULL", "null", "\\N", "None", "#N/A"];
const WIDEST_DECIMAL: ColumnType = Decimal { precision: 38, scale: 18 };
const FIRST_TWO_DIGIT_YEAR: u32 = 1950;

/// In order of preference.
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
    let patterns = dates.iter().flat_map(|date| times.map(|time| format!("{date}{time}")));
    patterns.filter_map(|pattern| Some((pattern.clone(), TimeFormat::parse(&pattern).ok()?))).collect()
});

#[derive(Clone, Copy, PartialEq)]
pub enum Written {
    /// In a text file or a sheet, where a spelling may be inferred or stated.
    Cell,
    JsonString,
    /// A number, true or false.
    JsonBare,
}

pub struct Texts {
    /// In order of preference, each with the spelling in which all values so far have fitted it.
    candidates: Vec<(ColumnType, Option<Spelling>)>,
    /// Those that all values so far have fitted. `None` until a value could be a date.
    formats: Option<Vec<&'static (String, TimeFormat)>>,
    /// How many characters have followed the last mark in a number, and how many a number has had at most.
    scales: BTreeSet<usize>,
    longest: usize,
    pub null_tokens: BTreeSet<&'static str>,
    negatives: BTreeSet<&'static str>,
    has_marks: bool,
    has_bare_json: bool,
    has_text_formulas: bool,
    /// Some value is more than two capitals, as no country code is.
    has_other_than_codes: bool,
}

pub struct Conclusion {
    pub kind: ColumnType,
    pub format: Option<String>,
    pub settings: Vec<Setting>,
}

impl Default for Texts {
    fn default() -> Self {
        let spellings = |kind| {
            [None]
                .into_iter()
                .chain(Spelling::rivals(kind).into_iter().flatten().map(Some))
                .map(move |spelling| (kind, spelling))
        };
        let mut candidates = Vec::from_iter(
            [Boolean, Long, Double, WIDEST_DECIMAL, Date, Timestamptz, Timestamp, Time, Uuid]
                .into_iter()
                .flat_map(spellings),
        );
        // `1.000` is more likely a decimal in the standard spelling than an integer in another.
        candidates.sort_by_key(|(_, spelling)| spelling.is_some());
        Self {
            candidates,
            formats: None,
            scales: BTreeSet::new(),
            longest: 0,
            null_tokens: BTreeSet::new(),
            negatives: BTreeSet::new(),
            has_marks: false,
            has_bare_json: false,
            has_text_formulas: false,
            has_other_than_codes: false,
        }
    }
}

impl Texts {
    pub fn see(&mut self, text: &str, written: Written) {
        let text = text.trim();
        if let Some(token) = USUAL_NULL_TOKENS.into_iter().find(|token| *token == text) {
            self.null_tokens.insert(token);
            return;
        }
        self.has_bare_json |= written == Written::JsonBare;
        self.has_text_formulas |= written == Written::Cell && text_in_formula(text).is_some();
        self.has_other_than_codes |= text.len() != 2 || !text.bytes().all(|byte| byte.is_ascii_uppercase());
        self.longest = self.longest.max(text.len());
        self.see_as_date(text, written);
        // An identifier that a spreadsheet has cut must not turn its column into one of floats, where it would pass.
        if written == Written::Cell && is_cut_identifier(text) {
            return self.candidates.retain(|(kind, _)| kind.is_numeric());
        }
        let is_cell = written == Written::Cell;
        let signed = with_leading_minus(text, is_cell, is_cell);
        if signed != text {
            self.negatives.insert(if text.starts_with('(') { "brackets" } else { "trailing-minus" });
        }
        let digits = signed.trim_start_matches('-').as_bytes();
        // A leading zero or plus, or the E of 12E3, is part of a code, and would be lost in a number.
        let is_code = matches!(digits, [b'0', b'0'..=b'9', ..] | [b'+', ..])
            || written == Written::JsonString
            || (is_cell && text.contains(['e', 'E']) && text.bytes().all(|byte| byte.is_ascii_alphanumeric()));
        self.candidates.retain(|(kind, spelling)| {
            let standard = match spelling {
                Some(_) if !is_cell => None,
                Some(spelling) => spelling.respell(&signed, *kind).or((!kind.is_numeric()).then(|| text.to_owned())),
                None => Some(signed.to_string()),
            };
            standard.is_some_and(|standard| match kind {
                Boolean => written != Written::JsonString && text.len() > 1 && kind.read(text).is_ok(),
                Long => !is_code && !standard.contains(['.', 'e', 'E']) && kind.read(&standard).is_ok(),
                number if number.is_numeric() => !is_code && kind.read(&standard).is_ok(),
                _ => kind.read(&standard).is_ok(),
            })
        });
        self.has_marks |= is_cell && text.contains(['.', ',']);
        if self.scales.len() < 2 {
            let is_plain = !text.contains(char::is_alphabetic);
            self.scales.insert(signed.rfind(['.', ',']).filter(|_| is_plain).map_or(0, |mark| signed.len() - mark - 1));
        }
    }

    fn see_as_date(&mut self, text: &str, written: Written) {
        let could_be_one =
            written == Written::Cell && text.len() >= 6 && text.starts_with(|first: char| first.is_ascii_digit());
        if !could_be_one || Date.read(text).is_ok() || text.parse::<f64>().is_ok() {
            self.formats = Some(Vec::new());
            return;
        }
        self.formats.get_or_insert_with(|| FORMATS.iter().collect()).retain(|(_, format)| format.admits(text));
    }

    /// The decimal mark in which alone its numbers can be read.
    pub fn proven_mark(&self) -> Option<Spelling> {
        let fits = |spelling| self.candidates.iter().any(|(kind, own)| kind.is_numeric() && *own == Some(spelling));
        match (fits(Spelling::DecimalPoint), fits(Spelling::DecimalComma)) {
            (true, false) => Some(Spelling::DecimalPoint),
            (false, true) => Some(Spelling::DecimalComma),
            _ => None,
        }
    }

    /// Whether its numbers are read differently with the two marks, or with one of them only if that is stated.
    pub fn needs_a_mark(&self) -> bool {
        let is_standard = self.candidates.iter().any(|(kind, spelling)| kind.is_numeric() && spelling.is_none());
        let is_numeric = self.candidates.iter().any(|(kind, _)| kind.is_numeric());
        is_numeric && (!is_standard || (self.has_marks && self.proven_mark().is_none()))
    }

    /// `mark` is the contract's decimal mark.
    pub fn conclude(&self, mark: Option<Spelling>) -> Conclusion {
        let own_mark = self.proven_mark().or(mark);
        let agrees = |(kind, spelling): &&(ColumnType, Option<Spelling>)| match (own_mark, spelling) {
            _ if !kind.is_numeric() => true,
            (Some(Spelling::DecimalComma), None) => !self.has_marks,
            (Some(mark), Some(spelling)) => mark == *spelling,
            _ => true,
        };
        let first = self.candidates.iter().find(agrees).filter(|_| self.longest > 0);
        let scale = self.scales.first().filter(|scale| self.scales.len() == 1 && (1..=9).contains(*scale));
        let format = self.formats.iter().flatten().next().map(|(pattern, _)| pattern.clone());
        let kind = match (first, scale, &format) {
            (_, _, Some(pattern)) if pattern.contains(':') => Timestamp,
            (_, _, Some(_)) => Date,
            // Money keeps its places in every row; a measurement does not.
            (Some((Double | Decimal { .. }, _)), Some(scale), _) if self.longest < 38 => {
                Decimal { precision: if self.longest < 15 { 18 } else { 38 }, scale: *scale as u8 }
            }
            (Some((kind, _)), ..) => *kind,
            (None, ..) if self.has_bare_json => ColumnType::Json,
            (None, ..) => ColumnType::String,
        };
        let mut settings = Vec::new();
        if format.as_ref().is_some_and(|pattern| !pattern.contains("yyyy")) {
            settings.push(Setting::new("twoDigitYearStart", FIRST_TWO_DIGIT_YEAR));
        }
        if kind.is_numeric() && !self.negatives.is_empty() {
            settings.push(Setting::new("negativeNumbers", json!(self.negatives)));
        }
        if kind.is_numeric() && mark.is_some() && own_mark != mark {
            settings.extend(own_mark.map(Setting::of_decimal_mark));
        }
        if self.has_text_formulas {
            settings.push(Setting::new("textFormulas", "unwrap"));
        }
        // Among country codes, NA is Namibia.
        if kind == ColumnType::String
            && self.longest > 0
            && !self.has_other_than_codes
            && self.null_tokens.contains("NA")
        {
            let others = Vec::from_iter(self.null_tokens.iter().filter(|token| **token != "NA"));
            settings.push(Setting::new("nullTokens", json!(others)));
        }
        Conclusion { kind, format, settings }
    }
}
