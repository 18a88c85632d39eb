//! Reading a file for which there is no contract yet, so that only its own shape can settle its dialect.

use std::io::{Read, Seek, SeekFrom};

use icelock_site::Limits;
use icelock_trust::{Check, Finding, Result};

use super::HEADER_SEARCH_BYTES;
use super::chunks::Chunks;
use super::header::{DELIMITERS, newline_of, separator_line};
use super::records::{Dialect, Records, is_empty, too_wide};
use crate::InputFile;
use crate::columns::HEADER_SEARCH_RECORDS;

/// A record near the start of the file.
struct Leading {
    names: Vec<String>,
    end: usize,
}

/// Gives `visit` the names of the columns and each record's values.
pub fn sample(
    file: &InputFile,
    is_sheet: bool,
    limits: &Limits,
    mut visit: impl FnMut(&[String], &[&str]),
) -> Result<Option<Finding>> {
    let (mut source, mut bytes) = (fs_err::File::open(&file.path)?, Vec::new());
    source.by_ref().take(HEADER_SEARCH_BYTES).read_to_end(&mut bytes)?;
    let whole = bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
    let text = whole.trim_start_matches('\u{feff}');
    let (stated, skipped) = separator_line(text).unzip();
    let (text, newline) = (&text[skipped.unwrap_or(0)..], newline_of(&bytes, is_sheet));
    let delimiters = stated.or(is_sheet.then_some(b',')).map_or(DELIMITERS.to_vec(), |only| vec![only]);
    let headers = delimiters.into_iter().rev().filter_map(|delimiter| {
        let dialect = Dialect { delimiter, newline, is_spaced: !is_sheet };
        header(text, dialect, is_sheet, limits).map(|(agreeing, header)| (agreeing, header, dialect))
    });
    let Some((_, header, dialect)) =
        headers.max_by_key(|(agreeing, header, _)| (header.names.len() > 1, *agreeing, header.names.len()))
    else {
        return Ok(Some(
            Finding::error(Check::Format, "the file has no header line").hint("begin it with the names of its columns"),
        ));
    };
    visit(&header.names, &[]);
    source.seek(SeekFrom::Start((whole.len() - text.len() + header.end) as u64))?;
    for chunk in Chunks::new(source, dialect, 1, limits.record_size) {
        let chunk = chunk?;
        let text = String::from_utf8_lossy(&chunk.bytes);
        let mut records = Records::new(&text, dialect, 1).within(limits);
        let mut fields = Vec::new();
        while let Some(record) = records.next(&mut fields) {
            if record.is_too_wide {
                return Ok(Some(too_wide(limits)));
            }
            if !is_empty(&fields) {
                visit(&header.names, &Vec::from_iter(fields.iter().map(|field| &*field.text)));
            }
        }
    }
    Ok(None)
}

/// The first record of the usual length that is fuller than a title, and how many have that length.
fn header(text: &str, dialect: Dialect, is_sheet: bool, limits: &Limits) -> Option<(usize, Leading)> {
    let mut records = Records::new(text, dialect, 1).within(limits);
    let mut fields = Vec::new();
    let mut leading = Vec::new();
    while leading.len() < 2 * HEADER_SEARCH_RECORDS
        && let Some(record) = records.next(&mut fields)
    {
        if record.fault.is_none() && !is_empty(&fields) {
            let names = fields.iter().map(|field| field.text.trim().to_owned()).collect();
            leading.push(Leading { names, end: records.position().0 });
        }
    }
    let agreeing = |length: usize| leading.iter().filter(|record| record.names.len() == length).count();
    let (agreeing, usual) = leading.iter().map(|record| (agreeing(record.names.len()), record.names.len())).max()?;
    leading.retain(|record| is_sheet || record.names.len() == usual);
    let filled = |record: &Leading| record.names.iter().filter(|name| !name.is_empty()).count();
    let fullest = leading.iter().map(filled).max()?;
    leading.into_iter().find(|record| filled(record) * 2 > fullest).map(|header| (agreeing, header))
}
