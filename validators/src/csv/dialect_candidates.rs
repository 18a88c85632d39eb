//! Lists the dialects that a file could have, given its contract and its first lines.

use icelock_base::{Check, Finding};
use icelock_contracts::{Preset, Reading};

use super::dialect::{Dialect, FixedWidths};
use super::records::Records;
use crate::columns::HEADER_SEARCH_RECORDS;

/// The delimiters that are tried when none is stated.
pub const DELIMITERS: [&str; 4] = [",", ";", "\t", "|"];

/// Returns the dialects to try, of which there is at least one. `text` is the beginning of the
/// file, and `separator` is the delimiter that its `sep=` line names.
pub fn dialects(
    reading: &Reading,
    text: &str,
    separator: Option<&str>,
    is_sheet: bool,
) -> Result<Vec<Dialect>, Box<Finding>> {
    if is_sheet {
        return Ok(vec![Dialect::for_sheet(reading)]);
    }
    let newline = detect_newline(text);
    if reading.preset == Some(Preset::Sqlcmd)
        && let Some(dialect) = sqlcmd_dialect(reading, text, newline)
    {
        return Ok(vec![dialect]);
    }
    if !reading.field_widths.is_empty() {
        return Ok(vec![Dialect::from_contract(reading, ",", newline)]);
    }

    let delimiters = match (separator.or(reading.delimiter.as_deref()), reading.preset) {
        (Some(delimiter), _) => vec![delimiter],
        (None, Some(Preset::Mysql | Preset::PostgresText | Preset::Bcp)) => vec!["\t"],
        (None, Some(Preset::Spark)) => vec![","],
        (None, Some(Preset::Sqlcmd) | None) => DELIMITERS.to_vec(),
    };
    let writes_raw_cr = matches!(reading.preset, Some(Preset::Mysql | Preset::Bcp));
    let may_be_spaced = reading.preset.is_none() && reading.skip_initial_space.is_none();

    let mut dialects = Vec::new();
    for delimiter in delimiters {
        let mut dialect = Dialect::from_contract(reading, delimiter, newline);
        if writes_raw_cr && dialect.terminator.is_none() && text.contains('\n') {
            dialect = with_detected_terminator(dialect, reading, text)?;
        }

        if may_be_spaced {
            dialects.push(dialect.clone());
            dialects.push(Dialect {
                is_spaced: true,
                ..dialect
            });
        } else {
            dialects.push(dialect);
        }
    }
    Ok(dialects)
}

/// Sets the dialect's terminator to LF or CRLF, according to the first lines.
///
/// MySQL and bcp write a CR in a value as it is, so only their own line end ends a record. bcp uses
/// the line end of its system. MySQL uses LF, unless it was told otherwise or the file has been
/// converted since.
fn with_detected_terminator(
    dialect: Dialect,
    reading: &Reading,
    text: &str,
) -> Result<Dialect, Box<Finding>> {
    let with_lf = Dialect {
        terminator: Some("\n".to_owned()),
        newline: b'\n',
        ..dialect
    };
    let mut records = Records::new(text, &with_lf, 1);
    let mut ends_in_crlf = Vec::new();
    while ends_in_crlf.len() < HEADER_SEARCH_RECORDS && !records.is_at_end() {
        let start = records.position().offset;
        records.skip_line();
        let line = &text[start..records.position().offset];
        if line.ends_with('\n') {
            ends_in_crlf.push(line.ends_with("\r\n"));
        }
    }

    if ends_in_crlf.first() != Some(&true) {
        return Ok(with_lf);
    }
    // For bcp the first line decides. For MySQL all the lines must agree, and one is not enough.
    if reading.preset != Some(Preset::Bcp) {
        if ends_in_crlf.contains(&false) {
            return Ok(with_lf);
        }
        if ends_in_crlf.len() == 1 {
            let problem = "the only line ends in CR, which could be part of its last value";
            let hint =
                r#"state `lineTerminator`, as "\n" or "\r\n", in the contract's customProperties"#;
            return Err(Finding::error(Check::Format, problem)
                .on_line(1)
                .hint(hint)
                .into());
        }
    }
    Ok(Dialect {
        terminator: Some("\r\n".to_owned()),
        ..with_lf
    })
}

/// Reads the dialect from the dashes under sqlcmd's header. They show its delimiter and, unless it
/// ran with -W, the width of each column.
fn sqlcmd_dialect(reading: &Reading, text: &str, newline: u8) -> Option<Dialect> {
    let (header, dashes) = find_underline(text)?;
    let delimiter = dashes
        .chars()
        .find(|c| *c != '-')
        .unwrap_or('\0')
        .to_string();
    let widths = Vec::from_iter(dashes.split(&delimiter).map(str::len));
    let is_padded = delimiter == " " || header.split(&delimiter).any(|name| name.ends_with(' '));

    let fixed = if is_padded {
        Some(FixedWidths {
            widths,
            is_delimited: true,
        })
    } else {
        None
    };
    Some(Dialect {
        fixed,
        ..Dialect::from_contract(reading, &delimiter, newline)
    })
}

/// Returns a header near the start of the text, and the line of dashes under it.
pub fn find_underline(text: &str) -> Option<(&str, &str)> {
    let lines = || {
        text.split(['\r', '\n'])
            .filter(|line| !line.is_empty())
            .take(HEADER_SEARCH_RECORDS)
    };
    lines()
        .zip(lines().skip(1))
        .find(|(header, dashes)| is_underline(header, dashes))
}

/// Returns whether `dashes` consists of runs of dashes that are each as long as the name above
/// them, and that are all separated by the same character.
pub fn is_underline(header: &str, dashes: &str) -> bool {
    let delimiter = dashes.chars().find(|c| *c != '-');
    let is_aligned =
        |(above, below): (char, char)| below == '-' || (Some(below) == delimiter && above == below);
    dashes.starts_with('-')
        && dashes.ends_with('-')
        && header.chars().count() == dashes.chars().count()
        && header.chars().zip(dashes.chars()).all(is_aligned)
}

/// Returns CR if the first line ends in CR alone, and otherwise LF.
fn detect_newline(text: &str) -> u8 {
    let Some(line_end) = first_unquoted_line_break(text).or_else(|| text.find(['\r', '\n'])) else {
        return b'\n';
    };

    let rest = &text[line_end..];
    let is_lone_cr = rest.starts_with('\r') && !rest.trim_start_matches('\r').starts_with('\n');
    if is_lone_cr { b'\r' } else { b'\n' }
}

/// Returns the offset of the first line break that is neither in quotes nor after a backslash. Any
/// other line break may be part of a value.
fn first_unquoted_line_break(text: &str) -> Option<usize> {
    let mut is_in_quotes = false;
    let mut is_escaped = false;
    for (offset, character) in text.char_indices() {
        match character {
            _ if is_escaped => is_escaped = false,
            '\\' => is_escaped = true,
            '"' => is_in_quotes = !is_in_quotes,
            '\r' | '\n' if !is_in_quotes => return Some(offset),
            _ => {}
        }
    }
    None
}

/// Parses a first line such as Excel's `sep=;`. Returns the delimiter, and the length of the line
/// with its line end.
pub fn separator_line(text: &str) -> Option<(&str, usize)> {
    let end = text.find(['\r', '\n'])?;
    let line_end_length = if text[end..].starts_with("\r\n") {
        2
    } else {
        1
    };

    let (key, delimiter) = text[..end].trim_matches('"').split_once('=')?;
    if !key.eq_ignore_ascii_case("sep") || delimiter.len() != 1 {
        return None;
    }
    Some((delimiter, end + line_end_length))
}
