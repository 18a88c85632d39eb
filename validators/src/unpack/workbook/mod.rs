//! Unpacks xlsx workbooks. Each sheet becomes a CSV file, and each part is scanned as it is.

mod package;
mod sheet;
mod sheet_selection;

use std::io::{BufRead, BufReader, Cursor, Read, Seek};

use calamine::{Reader as _, Xlsx};
use icelock_base::{Check, Finding, text};
use icelock_site::FileFormat;
use zip::ZipArchive;

use self::package::{Features, Package, normal_part_name};
use super::{Failure, UnpackResult, Unpacker, damaged, unreadable};
use crate::protocol::Made;
use crate::{limit, overexpanded};

type Workbook<'a> = Xlsx<Cursor<&'a [u8]>>;

/// A kind of document that is stored as a zip.
#[derive(PartialEq)]
pub enum Document {
    Workbook,
    /// A document that icelock cannot load. The text completes the sentence "the file is ...".
    Other(&'static str),
}

/// The endings of the names of those parts that calamine keeps in memory whole.
const IN_MEMORY_PARTS: [&str; 4] = ["sharedstrings.xml", "styles.xml", "workbook.xml", ".rels"];
/// About how many bytes calamine allocates for a tag in one of those parts, beyond the text.
const BYTES_PER_TAG: u64 = 8;

/// What the parts of a workbook that have been measured add up to.
#[derive(Default)]
struct PartSizes {
    unpacked_bytes: u64,
    /// An estimate of what calamine will keep in memory.
    memory_bytes: u64,
}

impl Unpacker<'_> {
    /// Refuses a workbook whose parts exceed a limit. calamine unpacks parts by itself and without
    /// a limit, so they are measured first.
    pub(super) fn require_parts_within_limits(
        &self,
        archive: &mut ZipArchive<impl Read + Seek>,
    ) -> UnpackResult {
        let mut sizes = PartSizes::default();
        for index in 0..archive.len() {
            // A part that cannot be opened is reported later, when the parts are sent.
            let Ok(part) = archive.by_index(index) else {
                continue;
            };
            let name = String::from_utf8_lossy(part.name_raw()).to_lowercase();
            self.measure_part(&name, part, &mut sizes)?;
        }
        Ok(())
    }

    /// Adds one part to `sizes`, and fails as soon as a limit is exceeded. `name` must be in lower
    /// case.
    fn measure_part(&self, name: &str, part: impl Read, sizes: &mut PartSizes) -> UnpackResult {
        let limits = &self.job.limits;
        let max_unpacked_bytes = limits.max_unpacked_bytes(self.item().file.bytes);
        let is_kept_in_memory = IN_MEMORY_PARTS.iter().any(|ending| name.ends_with(ending));

        let mut part = BufReader::with_capacity(1 << 16, part);
        let mut bytes_since_tag = 0;
        loop {
            let piece = part.fill_buf().map_err(unreadable)?;
            let length = piece.len();
            if length == 0 {
                return Ok(());
            }
            let tags = memchr::memchr_iter(b'<', piece).count() as u64;
            part.consume(length);

            sizes.unpacked_bytes += length as u64;
            bytes_since_tag = if tags == 0 {
                bytes_since_tag + length as u64
            } else {
                0
            };
            if is_kept_in_memory {
                sizes.memory_bytes += length as u64 + tags * BYTES_PER_TAG;
            }

            if sizes.unpacked_bytes > max_unpacked_bytes {
                return Err(Failure::Refused(overexpanded(limits).into()));
            }
            if bytes_since_tag > limits.cell_size {
                let problem = format!(
                    "a value is longer than {}",
                    bytesize::ByteSize(limits.cell_size)
                );
                return Err(Failure::Refused(limit("cell_size", problem).into()));
            }
            if sizes.memory_bytes > self.job.memory / 3 {
                let finding = Finding::error(
                    Check::Limit,
                    "the workbook's texts and styles would take too much memory",
                )
                .hint("send the rows as CSV, or raise `memory` under [inspection]");
                return Err(Failure::Refused(finding.into()));
            }
        }
    }

    /// Sends each sheet as a CSV file. The sheets that hold no rows are sent too, so that they are
    /// scanned.
    pub(super) fn send_sheets(
        &mut self,
        archive: &mut ZipArchive<impl Read + Seek>,
    ) -> UnpackResult {
        let package = Package::read(archive)?;
        let mut workbook: Workbook<'_> =
            Xlsx::new(Cursor::new(&package.bytes[..])).map_err(damaged)?;
        let made = Made::Sheet {
            counts_from_1904: workbook.has_1904_epoch(),
        };

        for sheet in self.choose_sheets(&mut workbook)? {
            let features = if sheet.holds_rows {
                package.features(&sheet.name)?
            } else {
                Features::default()
            };
            let name = format!("{}/{}", self.item().file.name, sheet.name);
            self.begin_member(name, sheet.holds_rows, made.clone())?;
            self.send_sheet(&mut workbook, &sheet.name, features)?;
        }
        Ok(())
    }

    /// Sends one part of the workbook's zip as it is, only to be scanned.
    pub(super) fn send_workbook_part(&mut self, name: &str, content: impl Read) -> UnpackResult {
        require_no_active_content(name)?;
        let name = format!("{}/{name}", self.item().file.name);
        let holds_rows = false;
        self.send_member(name, holds_rows, Made::Unpacked(FileFormat::Xlsx), content)
    }
}

/// Returns the kind of document that a zip is, or `None` for a plain archive. A workbook's parts
/// may have any names, so its list of content types decides.
pub(super) fn detect_document(archive: &mut ZipArchive<impl Read + Seek>) -> Option<Document> {
    const MAX_CONTENT_TYPES_BYTES: u64 = 1 << 20;
    let names = Vec::from_iter(
        archive
            .file_names_raw()
            .map(|name| normal_part_name(&String::from_utf8_lossy(name))),
    );

    // A part that cannot be read is reported later, when the parts are sent.
    let mut content_types = Vec::new();
    if let Some(index) = names
        .iter()
        .position(|name| name == "[content_types].xml" || name == "mimetype")
        && let Ok(part) = archive.by_index(index)
    {
        let _ = part
            .take(MAX_CONTENT_TYPES_BYTES)
            .read_to_end(&mut content_types);
    }
    let has_type = |kind: &str| memchr::memmem::find(&content_types, kind.as_bytes()).is_some();

    let has_workbook_part = names.iter().any(|name| name == "xl/workbook.xml");
    if has_workbook_part
        || has_type("spreadsheetml.sheet.main")
        || has_type("sheet.macroEnabled.main")
    {
        return Some(Document::Workbook);
    }

    let others = [
        ("sheet.binary.macroEnabled", "a binary workbook (xlsb)"),
        ("wordprocessingml", "a Word document"),
        ("presentationml", "a PowerPoint presentation"),
        (
            "opendocument.spreadsheet",
            "an OpenDocument spreadsheet (ods)",
        ),
        ("opendocument", "an OpenDocument file"),
    ];
    others
        .into_iter()
        .find(|(kind, _)| has_type(kind))
        .map(|(_, what)| Document::Other(what))
}

/// Refuses a part whose name shows that it holds macros, an embedded object or an ActiveX control.
pub(super) fn require_no_active_content(name: &str) -> UnpackResult {
    let lowercase = name.to_lowercase().replace('\\', "/");
    let active = [
        ("vbaproject", "macros"),
        ("macrosheets/", "macros"),
        ("embeddings/", "an embedded object"),
        ("activex/", "an ActiveX control"),
    ];
    if let Some((_, what)) = active.iter().find(|(marker, _)| lowercase.contains(marker)) {
        let finding = Finding::error(
            Check::Scan,
            format!("the workbook has {what} ({})", text::clipped(name)),
        );
        return Err(Failure::Refused(
            finding
                .hint("copy the values into a new, plain workbook, or send CSV")
                .into(),
        ));
    }
    Ok(())
}
