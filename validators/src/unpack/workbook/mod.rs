//! xlsx workbooks. Each sheet becomes a CSV file, and each part is scanned as it is.

mod choice;
mod package;
mod sheet;

use std::io::{BufRead, BufReader, Cursor, Read, Seek};

use calamine::{Reader as _, Xlsx};
use icelock_site::FileFormat;
use icelock_trust::{Check, Finding, text};
use zip::ZipArchive;

use self::package::{Features, Package, normal_name};
use super::{Failure, Unpacked, Unpacker, damaged, unreadable};
use crate::protocol::Made;
use crate::{limit, overexpanded};

type Workbook<'a> = Xlsx<Cursor<&'a [u8]>>;

/// What kind of document a zip is.
#[derive(PartialEq)]
pub enum Document {
    Workbook,
    /// It continues "the file is".
    Other(&'static str),
}

/// The library keeps these parts in memory whole.
const HELD_PARTS: [&str; 4] = ["sharedstrings.xml", "styles.xml", "workbook.xml", ".rels"];
/// About what it sets aside for a tag in one of them, beyond the text.
const BYTES_FOR_A_TAG: u64 = 8;

impl Unpacker<'_> {
    /// The library unpacks parts by itself and without a limit, so they are measured first.
    pub(super) fn require_modest_parts(&self, archive: &mut ZipArchive<impl Read + Seek>) -> Unpacked {
        let limits = &self.job.limits;
        let most_unpacked = limits.most_unpacked(self.item().file.bytes);
        let mut unpacked = 0;
        let mut held = 0;
        for index in 0..archive.len() {
            // What is wrong with a part that cannot be opened is told when the parts are sent.
            let Ok(part) = archive.by_index(index) else { continue };
            let name = String::from_utf8_lossy(part.name_raw()).to_lowercase();
            let is_held = HELD_PARTS.iter().any(|ending| name.ends_with(ending));
            let mut part = BufReader::with_capacity(1 << 16, part);
            let mut since_tag = 0;
            loop {
                let piece = part.fill_buf().map_err(unreadable)?;
                let length = piece.len();
                if length == 0 {
                    break;
                }
                let tags = memchr::memchr_iter(b'<', piece).count() as u64;
                part.consume(length);
                unpacked += length as u64;
                since_tag = if tags == 0 { since_tag + length as u64 } else { 0 };
                if is_held {
                    held += length as u64 + tags * BYTES_FOR_A_TAG;
                }
                let excess = if unpacked > most_unpacked {
                    overexpanded(limits)
                } else if since_tag > limits.cell_size {
                    limit("cell_size", format!("a value is longer than {}", bytesize::ByteSize(limits.cell_size)))
                } else if held > self.job.memory / 3 {
                    Finding::error(Check::Limit, "the workbook's texts and styles would take too much memory")
                        .hint("send the rows as CSV, or raise `memory` under [inspection]")
                } else {
                    continue;
                };
                return Err(Failure::Refused(excess.into()));
            }
        }
        Ok(())
    }

    /// The sheets that hold no rows are scanned all the same.
    pub(super) fn workbook(&mut self, archive: &mut ZipArchive<impl Read + Seek>) -> Unpacked {
        let package = Package::of(archive)?;
        let mut workbook: Workbook<'_> = Xlsx::new(Cursor::new(&package.bytes[..])).map_err(damaged)?;
        let made = Made::Sheet { counts_from_1904: workbook.has_1904_epoch() };
        for sheet in self.choose_sheets(&mut workbook)? {
            let features = if sheet.holds_rows { package.features(&sheet.name)? } else { Features::default() };
            self.begin(format!("{}/{}", self.item().file.name, sheet.name), sheet.holds_rows, made.clone())?;
            self.sheet(&mut workbook, &sheet.name, features)?;
        }
        Ok(())
    }

    pub(super) fn workbook_part(&mut self, name: &str, content: impl Read) -> Unpacked {
        require_inactive(name)?;
        self.send(format!("{}/{name}", self.item().file.name), false, Made::Unpacked(FileFormat::Xlsx), content)
    }
}

/// `None` for a plain archive. A workbook's parts may have any names, so its list of content types decides.
pub(super) fn document_in(archive: &mut ZipArchive<impl Read + Seek>) -> Option<Document> {
    const LONGEST_LIST: u64 = 1 << 20;
    let names = Vec::from_iter(archive.file_names_raw().map(|name| normal_name(&String::from_utf8_lossy(name))));
    let has = |part: &str| names.iter().any(|name| name == part);
    let mut types = Vec::new();
    if let Some(index) = names.iter().position(|name| name == "[content_types].xml" || name == "mimetype") {
        // What is wrong with a part that cannot be read is told when the parts are sent.
        let _ = archive.by_index(index).map(|part| part.take(LONGEST_LIST).read_to_end(&mut types));
    }
    let lists = |kind: &str| memchr::memmem::find(&types, kind.as_bytes()).is_some();
    if has("xl/workbook.xml") || lists("spreadsheetml.sheet.main") || lists("sheet.macroEnabled.main") {
        return Some(Document::Workbook);
    }
    let others = [
        ("sheet.binary.macroEnabled", "a binary workbook (xlsb)"),
        ("wordprocessingml", "a Word document"),
        ("presentationml", "a PowerPoint presentation"),
        ("opendocument.spreadsheet", "an OpenDocument spreadsheet (ods)"),
        ("opendocument", "an OpenDocument file"),
    ];
    others.into_iter().find(|(kind, _)| lists(kind)).map(|(_, what)| Document::Other(what))
}

pub(super) fn require_inactive(name: &str) -> Unpacked {
    let lower = name.to_lowercase().replace('\\', "/");
    let active = [
        ("vbaproject", "macros"),
        ("macrosheets/", "macros"),
        ("embeddings/", "an embedded object"),
        ("activex/", "an ActiveX control"),
    ];
    if let Some((_, what)) = active.iter().find(|(mark, _)| lower.contains(mark)) {
        let finding = Finding::error(Check::Scan, format!("the workbook has {what} ({})", text::clipped(name)));
        return Err(Failure::Refused(finding.hint("copy the values into a new, plain workbook, or send CSV").into()));
    }
    Ok(())
}
