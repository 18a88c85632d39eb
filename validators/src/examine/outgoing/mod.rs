//! Works out what a reviewer can be shown of a file that is to leave, and looks for what they
//! cannot see.

mod known_values;
mod picture;
mod tables;
mod workbook;

use regex::bytes::Regex;
use std::io::{BufReader, Read};
use std::sync::LazyLock;

use icelock_base::{Check, Finding, text};
use icelock_site::FileType;

pub use self::known_values::KnownValues;
pub use self::tables::{delimiter_of, each_parquet_text};
pub use self::workbook::is_workbook;
use super::blob::Blob;
use super::facts::Preview;
use super::search::TextSearch;
use super::walk::{Visit, Walk};
use crate::unpack::UnpackResult;

/// The most text that a page shows of one file.
const MAX_TEXT_BYTES: usize = 512 << 10;

/// The instructions that draw one piece of text in a PDF, and one string among them.
static TEXT_BLOCK: LazyLock<Regex> = LazyLock::new(|| pattern(r"(?s-u)\bBT\s.*?\sET\b"));
static PDF_STRING: LazyLock<Regex> = LazyLock::new(|| pattern(r"(?s-u)\(((?:\\.|[^\\)])*)\)"));

/// What a reader has made of a file, for its reviewers.
#[derive(Default)]
struct Shown {
    preview: Preview,
    /// Its metadata, as names and values.
    details: Vec<(String, String)>,
    findings: Vec<Finding>,
}

impl Shown {
    /// Notes why the preview is not all of the file. The first reason is kept.
    fn lacks(&mut self, reason: impl Into<String>) {
        self.preview.unseen.get_or_insert(reason.into());
    }

    /// Adds metadata, which the reviewer sees in full or is told that they do not.
    fn add_metadata(&mut self, name: &str, value: &str) {
        const MAX_BYTES: usize = 2000;
        if value.len() > MAX_BYTES || self.details.len() >= 50 {
            self.lacks("it has more metadata than can be shown");
        }
        let value = value[..value.floor_char_boundary(MAX_BYTES)].to_owned();
        self.details.push((text::clipped(name), value));
    }

    fn warn(&mut self, problem: String) {
        self.findings.push(Finding::warning(Check::Format, problem));
    }
}

impl Walk<'_> {
    /// Prepares a submitted file, of this type, for its reviewers.
    pub(super) fn show(&mut self, visit: Visit<'_>, kind: FileType) -> UnpackResult {
        let blob = visit.blob;
        let mut shown = Shown::default();
        let mut search = self.text_search();
        match kind {
            FileType::Text | FileType::Json | FileType::Csv => show_text(blob, kind, &mut shown)?,
            FileType::Parquet => tables::show_parquet(blob, &mut shown)?,
            FileType::Xlsx => workbook::show(blob, &mut shown)?,
            FileType::Png => picture::show_png(blob, &mut shown, &mut search)?,
            FileType::Jpeg => picture::show_jpeg(blob, &mut shown)?,
            FileType::Svg => {
                shown.preview.is_image = true;
                shown.lacks("a vector image holds the exact position of every point, whether or not it is drawn");
            }
            _ => shown.lacks("icelock cannot show files of this type"),
        }
        if visit.place.wrappings > 0 {
            shown.preview.is_image = false;
            shown.lacks("it is compressed");
        }

        for (name, value) in &shown.details {
            search.add(name);
            search.add(value);
        }
        // A workbook's parts have their text in pieces, and with escapes.
        let cells = shown.preview.cells();
        cells.for_each(|cell| search.add(cell));
        self.record_search(visit, search);
        self.record_all(visit, shown.findings);
        self.describe(visit, shown.details);
        self.file(visit).preview = shown.preview;
        Ok(())
    }
}

fn show_text(blob: Blob<'_>, kind: FileType, shown: &mut Shown) -> UnpackResult {
    let bytes = blob.head(tables::MAX_BYTES)?;
    let (content, _, has_errors) = encoding_rs::UTF_8.decode(&bytes);
    if blob.len() > tables::MAX_BYTES {
        shown.lacks(tables::TOO_LONG);
    } else if has_errors {
        shown.lacks("it is not UTF-8 text");
    }
    let invisible = content.chars().filter(|c| is_invisible(*c)).count();
    if invisible > 0 {
        shown.warn(format!(
            "it has {} that a page does not draw",
            text::counted(invisible, "character")
        ));
    }

    if kind == FileType::Csv {
        tables::show_csv(&content, shown);
        let cells = shown.preview.cells();
        let formulas = cells.filter(|cell| cell.starts_with(['=', '@'])).count();
        if formulas > 0 {
            shown.warn(format!(
                "a spreadsheet would run {} in it as a formula",
                text::counted(formulas, "cell")
            ));
        }
        return Ok(());
    }
    if content.len() > MAX_TEXT_BYTES {
        shown.lacks("it has more than 512 KiB of text");
    }
    shown.preview.text = Some(content[..content.floor_char_boundary(MAX_TEXT_BYTES)].to_owned());
    Ok(())
}

/// These characters take no room, so any amount of data can be written in them unseen.
fn is_invisible(character: char) -> bool {
    matches!(character, '\u{200b}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2060}'..='\u{2069}' | '\u{feff}' | '\u{e0000}'..='\u{e01ef}')
}

/// Searches a file whose format is not read. The streams of a PDF are decompressed for this.
pub fn search_binary(blob: Blob<'_>, kind: FileType, search: &mut TextSearch<'_>) -> UnpackResult {
    // Compressed pixels have no text, and an image's metadata is searched when it is shown.
    if !matches!(kind, FileType::Png | FileType::Jpeg) {
        search.add_binary(blob.open()?)?;
    }
    if kind == FileType::Pdf
        && let Some(whole) = blob.whole()?
    {
        let mut budget = 256 << 20;
        for offset in memchr::memmem::find_iter(&whole, b"stream") {
            let stream = flate2::bufread::ZlibDecoder::new(whole[offset + 6..].trim_ascii_start());
            let mut content = Vec::new();
            // Not every stream is compressed, and what was read of a broken one is still searched.
            let _ = stream.take(budget).read_to_end(&mut content);
            budget -= content.len() as u64;
            search.add_binary(BufReader::new(content.as_slice()))?;
            for block in TEXT_BLOCK.find_iter(&content) {
                search.add(&drawn_text(block.as_bytes()));
            }
        }
    }
    Ok(())
}

/// Joins the strings of a block of text, which kerning cuts into single letters. This reads fonts
/// whose codes are those of Latin-1, in one byte or in two.
fn drawn_text(block: &[u8]) -> String {
    let strings = PDF_STRING
        .captures_iter(block)
        .filter_map(|found| found.get(1));
    let codes = strings.flat_map(|string| string.as_bytes());
    codes
        .filter(|code| ![0, b'\\'].contains(code))
        .map(|code| char::from(*code))
        .collect()
}

#[expect(clippy::unwrap_used, reason = "the patterns are constants")]
fn pattern(constant: &str) -> Regex {
    Regex::new(constant).unwrap()
}
