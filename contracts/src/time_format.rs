//! The patterns by which a contract says how its dates and times are written.

use chrono::format::{Item, Parsed, StrftimeItems};
use regex::Regex;

use crate::Misfit;
use crate::time::Parts;

#[derive(Debug, Clone)]
pub struct TimeFormat {
    pub(crate) written: String,
    items: Vec<Item<'static>>,
    /// chrono takes one digit where the pattern demands two, and would read `130` under `HHmm` as 13:00.
    widths: Regex,
}

impl TimeFormat {
    /// Reads a pattern of Java's `DateTimeFormatter`, which is what ODCS prescribes. The error is the part we cannot
    /// read.
    pub fn parse(written: &str) -> Result<Self, String> {
        // A quoted Z at the end is how many people spell "in UTC".
        let pattern = written.strip_suffix("'Z'").map_or(written.to_owned(), |rest| format!("{rest}X"));
        let (mut strftime, mut widths, mut rest) = (String::new(), String::new(), pattern.as_str());
        while let Some(first) = rest.chars().next() {
            let (run, after) = match rest.strip_prefix('\'') {
                Some(quoted) => quoted.split_once('\'').ok_or("an unclosed quote")?,
                None => rest.split_at(rest.len() - rest.trim_start_matches(first).len()),
            };
            if first == '\'' || first == 'T' || !(first.is_ascii_alphabetic() || "[]".contains(first)) {
                let literal = if run.is_empty() { "'" } else { run };
                strftime += &literal.replace('%', "%%");
                widths += &regex::escape(literal);
            } else {
                let (specifier, width) = field(run).ok_or_else(|| format!("`{run}`"))?;
                strftime += specifier;
                widths += width;
            }
            rest = after;
        }
        let has = |specifiers: &[&str]| specifiers.iter().any(|specifier| strftime.contains(specifier));
        let (date, time) =
            ([has(&["%Y", "%y"]), has(&["%m", "%b", "%B"]), has(&["%d"])], [has(&["%H", "%I"]), has(&["%M"])]);
        if date.contains(&!date[0]) || time[0] != time[1] || has(&["%I"]) != has(&["%p"]) {
            return Err("part of a date, an hour without minutes, or `hh` without `a`".to_owned());
        }
        if widths.contains("{1,2}[0-9]") {
            return Err("a field of one or two digits that runs into the next".to_owned());
        }
        let items = StrftimeItems::new(&strftime).parse_to_owned().map_err(|cause| cause.to_string())?;
        let widths = Regex::new(&format!("^{widths}$")).map_err(|cause| cause.to_string())?;
        Ok(Self { written: written.to_owned(), items, widths })
    }

    /// Whether the text is a real date or time in this format, in whichever century.
    pub fn admits(&self, text: &str) -> bool {
        matches!(self.parts(text, Some(2000)), Ok(Some(_)))
    }

    pub(crate) fn parts(&self, text: &str, first_year: Option<i32>) -> Result<Option<Parts>, Misfit> {
        let mut parsed = Parsed::new();
        if chrono::format::parse(&mut parsed, text, self.items.iter()).is_err() || !self.widths.is_match(text) {
            return Ok(None);
        }
        if let (None, Some(in_century)) = (parsed.year(), parsed.year_mod_100()) {
            let first = first_year.ok_or(
                "has a year of two digits, whose century is ambiguous: state `twoDigitYearStart`, such as 1950",
            )?;
            // No year was set before, so this cannot conflict.
            let _ = parsed.set_year((first + (in_century - first).rem_euclid(100)).into());
        }
        let date = parsed.year().map(|_| parsed.to_naive_date()).transpose();
        let time = parsed.minute().map(|_| parsed.to_naive_time()).transpose();
        let (Ok(date), Ok(time)) = (date, time) else { return Ok(None) };
        Ok(Some(Parts { date, time, offset_seconds: parsed.offset(), ..Parts::default() }))
    }
}

/// A run of pattern letters, as chrono's specifier and as the text that it admits.
fn field(run: &str) -> Option<(&'static str, &'static str)> {
    let digits = if run.len() == 1 { "[0-9]{1,2}" } else { "[0-9]{2}" };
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
