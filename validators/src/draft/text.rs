//! The narrowest type that holds every text of a column exactly.

use std::collections::BTreeSet;

use icelock_contracts::ColumnType::{self, Boolean, Date, Decimal, Double, Long, Time, Timestamp, Timestamptz, Uuid};

use crate::csv::Spelling;

const USUAL_NULL_TOKENS: [&str; 8] = ["NA", "N/A", "n/a", "NULL", "null", "\\N", "None", "#N/A"];
const WIDEST_DECIMAL: ColumnType = Decimal { precision: 38, scale: 18 };

#[derive(Clone, Copy, PartialEq)]
pub enum Written {
    Cell,
    JsonString,
    /// A number, true or false.
    JsonBare,
}

pub struct Texts {
    /// In order of preference, each with the spelling in which all values so far have fitted it.
    candidates: Vec<(ColumnType, Option<Spelling>)>,
    /// How many characters have followed the last mark in a number, and how many a number has had at most.
    scales: BTreeSet<usize>,
    longest: usize,
    null_tokens: BTreeSet<&'static str>,
    has_bare_json: bool,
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
        Self { candidates, scales: BTreeSet::new(), longest: 0, null_tokens: BTreeSet::new(), has_bare_json: false }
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
        self.longest = self.longest.max(text.len());
        let digits = text.trim_start_matches('-').as_bytes();
        // A leading zero or plus, or the E of 12E3, is part of a code, and would be lost in a number.
        let is_code = matches!(digits, [b'0', b'0'..=b'9', ..] | [b'+', ..])
            || written == Written::JsonString
            || (written == Written::Cell
                && text.contains(['e', 'E'])
                && text.bytes().all(|byte| byte.is_ascii_alphanumeric()));
        self.candidates.retain(|(kind, spelling)| {
            let standard = match spelling {
                Some(_) if matches!(written, Written::JsonString | Written::JsonBare) => None,
                Some(spelling) => spelling.respell(text, *kind).or((!kind.is_numeric()).then(|| text.to_owned())),
                None => Some(text.to_owned()),
            };
            standard.is_some_and(|standard| match kind {
                Boolean => written != Written::JsonString && text.len() > 1 && kind.read(text).is_ok(),
                Long => !is_code && !standard.contains(['.', 'e', 'E']) && kind.read(&standard).is_ok(),
                number if number.is_numeric() => !is_code && kind.read(&standard).is_ok(),
                _ => kind.read(&standard).is_ok(),
            })
        });
        if self.scales.len() < 2 {
            let is_plain = !text.contains(char::is_alphabetic);
            self.scales.insert(text.rfind(['.', ',']).filter(|_| is_plain).map_or(0, |mark| text.len() - mark - 1));
        }
    }

    /// With the texts that must then be read as null.
    pub fn conclude(&self) -> (ColumnType, Vec<String>) {
        let scale = self.scales.first().filter(|scale| self.scales.len() == 1 && (1..=9).contains(*scale));
        let kind = match (self.candidates.first().filter(|_| self.longest > 0), scale) {
            // Money keeps its places in every row; a measurement does not.
            (Some((Double | Decimal { .. }, _)), Some(scale)) if self.longest < 38 => {
                Decimal { precision: if self.longest < 15 { 18 } else { 38 }, scale: *scale as u8 }
            }
            (Some((kind, _)), _) => *kind,
            (None, _) if self.has_bare_json => return (ColumnType::Json, Vec::new()),
            // In a column of text, NA may be Namibia.
            (None, _) => return (ColumnType::String, Vec::new()),
        };
        (kind, self.null_tokens.iter().map(|token| (*token).to_owned()).collect())
    }

    /// Another column may make a null token of it.
    pub fn possible_nulls(&self) -> impl Iterator<Item = String> {
        self.null_tokens.iter().map(|token| (*token).to_owned())
    }
}
