//! The dialects that a contract leaves open for a file.

use icelock_contracts::{Preset, Reading};
use icelock_trust::{Check, Finding};

use super::dialect::{Dialect, FixedWidths};
use super::records::Records;
use crate::columns::HEADER_SEARCH_RECORDS;

pub const DELIMITERS: [&str; 4] = [",", ";", "\t", "|"];

/// `text` is the beginning of the file, and `separator` what its `sep=` line says. There is at least one.
pub fn of(
    reading: &Reading,
    text: &str,
    separator: Option<&str>,
    is_sheet: bool,
) -> Result<Vec<Dialect>, Box<Finding>> {
    if is_sheet {
        return Ok(vec![Dialect::of_sheet(reading)]);
    }
    let newline = newline_of(text);
    let delimiters = match (separator.or(reading.delimiter.as_deref()), reading.preset) {
        (_, Some(Preset::Sqlcmd)) if let Some(dialect) = of_sqlcmd(reading, text, newline) => return Ok(vec![dialect]),
        _ if !reading.field_widths.is_empty() => return Ok(vec![Dialect::stated(reading, ",", newline)]),
        (Some(delimiter), _) => vec![delimiter],
        (None, Some(Preset::Mysql | Preset::PostgresText | Preset::Bcp)) => vec!["\t"],
        (None, Some(Preset::Spark)) => vec![","],
        (None, Some(Preset::Sqlcmd) | None) => DELIMITERS.to_vec(),
    };
    let mut dialects = Vec::new();
    for delimiter in delimiters {
        let mut dialect = Dialect::stated(reading, delimiter, newline);
        if dialect.terminator.is_none()
            && text.contains('\n')
            && matches!(reading.preset, Some(Preset::Mysql | Preset::Bcp))
        {
            dialect = with_one_line_end(dialect, reading, text)?;
        }
        let may_be_spaced = reading.preset.is_none() && reading.skip_initial_space.is_none();
        let spaced = may_be_spaced.then(|| Dialect { is_spaced: true, ..dialect.clone() });
        dialects.push(dialect);
        dialects.extend(spaced);
    }
    Ok(dialects)
}

/// MySQL and bcp write a value's CR as it is, so only their own line end ends a record. bcp's is that of its
/// system. MySQL's is LF, unless it was told otherwise or the file was converted since.
fn with_one_line_end(dialect: Dialect, reading: &Reading, text: &str) -> Result<Dialect, Box<Finding>> {
    let with_lf = Dialect { terminator: Some("\n".to_owned()), newline: b'\n', ..dialect };
    let mut records = Records::new(text, &with_lf, 1);
    let mut ends_in_cr = Vec::new();
    while ends_in_cr.len() < HEADER_SEARCH_RECORDS && records.position().0 < text.len() {
        let start = records.position().0;
        records.skip_line();
        let line = &text[start..records.position().0];
        if line.ends_with('\n') {
            ends_in_cr.push(line.ends_with("\r\n"));
        }
    }
    let are_all_crlf = !ends_in_cr.is_empty() && !ends_in_cr.contains(&false);
    if reading.preset == Some(Preset::Bcp) && ends_in_cr.first() == Some(&true) {
        return Ok(Dialect { terminator: Some("\r\n".to_owned()), ..with_lf });
    }
    match (are_all_crlf, ends_in_cr.len()) {
        (false, _) => Ok(with_lf),
        (true, 1) => {
            Err(Finding::error(Check::Format, "the only line ends in CR, which could be part of its last value")
                .on_line(1)
                .hint(r#"state `lineTerminator`, as "\n" or "\r\n", in the contract's customProperties"#)
                .into())
        }
        (true, _) => Ok(Dialect { terminator: Some("\r\n".to_owned()), ..with_lf }),
    }
}

/// The dashes under sqlcmd's header show its delimiter and, unless it ran with -W, each column's width.
fn of_sqlcmd(reading: &Reading, text: &str, newline: u8) -> Option<Dialect> {
    let (header, dashes) = underline(text)?;
    let delimiter = dashes.chars().find(|mark| *mark != '-').unwrap_or('\0').to_string();
    let widths = Vec::from_iter(dashes.split(&delimiter).map(str::len));
    let is_padded = delimiter == " " || header.split(&delimiter).any(|name| name.ends_with(' '));
    let dialect = Dialect::stated(reading, &delimiter, newline);
    Some(Dialect { fixed: is_padded.then_some(FixedWidths { widths, is_delimited: true }), ..dialect })
}

/// A header near the start, and the line of dashes under it.
pub fn underline(text: &str) -> Option<(&str, &str)> {
    let lines = || text.split(['\r', '\n']).filter(|line| !line.is_empty()).take(HEADER_SEARCH_RECORDS);
    lines().zip(lines().skip(1)).find(|(header, dashes)| underlines(header, dashes))
}

/// Runs of dashes, split by one and the same mark, each as long as the name above it.
pub fn underlines(header: &str, dashes: &str) -> bool {
    let mark = dashes.chars().find(|mark| *mark != '-');
    let is_in_place = |(above, below): (char, char)| below == '-' || (Some(below) == mark && above == below);
    dashes.starts_with('-')
        && dashes.ends_with('-')
        && header.chars().count() == dashes.chars().count()
        && header.chars().zip(dashes.chars()).all(is_in_place)
}

/// CR if the first line ends in that alone. A line break in quotes or after a backslash may be a value's own.
pub fn newline_of(text: &str) -> u8 {
    let is_lone_cr = |rest: &str| rest.starts_with('\r') && !rest.trim_start_matches('\r').starts_with('\n');
    let mut is_in_quotes = false;
    let mut is_escaped = false;
    let ends_line = |mark: char| {
        let is_bare = !std::mem::replace(&mut is_escaped, false);
        is_escaped = is_bare && mark == '\\';
        is_in_quotes ^= is_bare && mark == '"';
        is_bare && !is_in_quotes && matches!(mark, '\r' | '\n')
    };
    let first_end = text.find(ends_line).or_else(|| text.find(['\r', '\n']));
    if first_end.is_some_and(|at| is_lone_cr(&text[at..])) { b'\r' } else { b'\n' }
}

/// Excel's `sep=;` on the first line: the delimiter, and the line's length.
pub fn separator_line(text: &str) -> Option<(&str, usize)> {
    let end = text.find(['\r', '\n'])?;
    let length = end + if text[end..].starts_with("\r\n") { 2 } else { 1 };
    let (key, delimiter) = text[..end].trim_matches('"').split_once('=')?;
    (key.eq_ignore_ascii_case("sep") && delimiter.len() == 1).then_some((delimiter, length))
}
