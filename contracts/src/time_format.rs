//! The patterns by which a contract says how its dates and times are written.

use chrono::format::{Item, Parsed, StrftimeItems};
use regex::Regex;

use crate::ConversionError;
use crate::time::Parts;

/// A date or time format, such as `dd/MM/yyyy`.
#[derive(Debug, Clone)]
pub struct TimeFormat {
    pub(crate) written: String,
    items: Vec<Item<'static>>,
    /// A regular expression that checks the width of each field. chrono takes one digit where the
    /// pattern demands two, and would read `130` under `HHmm` as 13:00.
    widths: Regex,
}

impl TimeFormat {
    /// Reads a pattern of Java's `DateTimeFormatter`, which is what ODCS prescribes. The error
    /// names the part that cannot be read.
    pub fn parse(written: &str) -> Result<Self, String> {
        // A quoted Z at the end is how many people spell "in UTC".
        let pattern = match written.strip_suffix("'Z'") {
            Some(rest) => format!("{rest}X"),
            None => written.to_owned(),
        };
        let (strftime, widths) = translate(&pattern)?;

        if !has_complete_fields(&strftime) {
            return Err("part of a date, an hour without minutes, or `hh` without `a`".to_owned());
        }
        if widths.contains("{1,2}[0-9]") {
            return Err("a field of one or two digits that runs into the next".to_owned());
        }

        let items = StrftimeItems::new(&strftime)
            .parse_to_owned()
            .map_err(|cause| cause.to_string())?;
        let widths = Regex::new(&format!("^{widths}$")).map_err(|cause| cause.to_string())?;
        Ok(Self {
            written: written.to_owned(),
            items,
            widths,
        })
    }

    /// Returns whether the text is a real date or time in this format, in whichever century.
    pub fn admits(&self, text: &str) -> bool {
        matches!(self.parts(text, Some(2000)), Ok(Some(_)))
    }

    /// Splits a text into its parts, or returns `None` if it is not a real date or time in this
    /// format. `first_year` is the first of the hundred years that two digits can mean.
    pub(crate) fn parts(
        &self,
        text: &str,
        first_year: Option<i32>,
    ) -> Result<Option<Parts>, ConversionError> {
        let mut parsed = Parsed::new();
        if chrono::format::parse(&mut parsed, text, self.items.iter()).is_err()
            || !self.widths.is_match(text)
        {
            return Ok(None);
        }

        if parsed.year().is_none()
            && let Some(year_in_century) = parsed.year_mod_100()
        {
            let first_year = first_year.ok_or(
                "has a year of two digits, whose century is ambiguous: state `twoDigitYearStart`, \
                 such as 1950",
            )?;
            let year = first_year + (year_in_century - first_year).rem_euclid(100);
            // No year was set before, so this cannot conflict.
            let _ = parsed.set_year(year.into());
        }

        let mut parts = Parts {
            offset_seconds: parsed.offset(),
            ..Parts::default()
        };
        if parsed.year().is_some() {
            let Ok(date) = parsed.to_naive_date() else {
                return Ok(None);
            };
            parts.date = Some(date);
        }
        if parsed.minute().is_some() {
            let Ok(time) = parsed.to_naive_time() else {
                return Ok(None);
            };
            parts.time = Some(time);
        }
        Ok(Some(parts))
    }
}

/// Translates a Java pattern into a strftime format, and a regular expression for the widths of its
/// fields.
fn translate(pattern: &str) -> Result<(String, String), String> {
    let mut strftime = String::new();
    let mut widths = String::new();
    let mut rest = pattern;
    while let Some(first) = rest.chars().next() {
        // A run is either the text between two quotes, or the repeats of one character.
        let (run, after) = match rest.strip_prefix('\'') {
            Some(quoted) => quoted.split_once('\'').ok_or("an unclosed quote")?,
            None => rest.split_at(rest.len() - rest.trim_start_matches(first).len()),
        };

        let is_field = (first.is_ascii_alphabetic() && first != 'T') || "[]".contains(first);
        if is_field {
            let (specifier, width) = translate_field(run).ok_or_else(|| format!("`{run}`"))?;
            strftime += specifier;
            widths += width;
        } else {
            // Two quotes in a row stand for one.
            let literal = if run.is_empty() { "'" } else { run };
            strftime += &literal.replace('%', "%%");
            widths += &regex::escape(literal);
        }
        rest = after;
    }
    Ok((strftime, widths))
}

/// Returns whether a strftime format has all or none of each set of fields that only make sense
/// together.
fn has_complete_fields(strftime: &str) -> bool {
    let has = |specifiers: &[&str]| {
        specifiers
            .iter()
            .any(|specifier| strftime.contains(specifier))
    };
    let has_year = has(&["%Y", "%y"]);
    let has_month = has(&["%m", "%b", "%B"]);
    let has_day = has(&["%d"]);
    let has_hour = has(&["%H", "%I"]);
    let has_minute = has(&["%M"]);
    let has_12_hour_clock = has(&["%I"]);
    let has_am_pm = has(&["%p"]);

    has_year == has_month
        && has_month == has_day
        && has_hour == has_minute
        && has_12_hour_clock == has_am_pm
}

/// Translates a run of pattern letters into chrono's specifier, and a regular expression for the
/// text that it admits.
fn translate_field(run: &str) -> Option<(&'static str, &'static str)> {
    let digits = if run.len() == 1 {
        "[0-9]{1,2}"
    } else {
        "[0-9]{2}"
    };
    Some(match run {
        "yyyy" | "uuuu" => ("%Y", "[0-9]{4}"),
        "yy" | "uu" => ("%y", "[0-9]{2}"),
        "M" | "MM" => ("%m", digits),
        "MMM" => ("%b", "[A-Za-z]{3}"),
        "MMMM" => ("%B", "[A-Za-z]+"),
        "d" | "dd" => ("%d", digits),
        "H" | "HH" => ("%H", digits),
        "h" | "hh" => ("%I", digits),
        "a" => ("%p", "[A-Za-z]{2}"),
        "mm" => ("%M", digits),
        "ss" => ("%S", digits),
        "SSS" => ("%3f", "[0-9]{3}"),
        "SSSSSS" => ("%6f", "[0-9]{6}"),
        "SSSSSSSSS" => ("%9f", "[0-9]{9}"),
        "Z" | "ZZ" | "ZZZ" | "ZZZZZ" | "X" | "XX" | "XXX" | "x" | "xx" | "xxx" => {
            ("%#z", "(Z|[+-][0-9]{2}(:?[0-9]{2})?)")
        }
        _ => return None,
    })
}
