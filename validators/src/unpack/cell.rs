//! Unpacks archives and compressed data inside a value of bytes. A table may have millions of them,
//! so they are unpacked in memory, and do not count among the delivery's files.

use std::io::{Cursor, Read};

use icelock_base::{Check, text};
use icelock_site::{FileFormat, Limits};
use zip::ZipArchive;

use super::archive::{Links, each_tar_member, each_zip_member};
use super::workbook::{Document, detect_document, require_no_active_content};
use super::{Failure, UnpackResult, damaged, unreadable};
use crate::format::{detect_utf16, wrapping_of};
use crate::limit;

/// How many times `cell_size` one member may be.
const MEMBER_TO_CELL_RATIO: u64 = 4;
/// The length of the longest digest in common use.
const MAX_DIGEST_BYTES: usize = 64;

/// Unpacks one cell after another, and keeps what comes out of them for scanning.
pub struct CellUnpacker<'a> {
    limits: &'a Limits,
    /// Everything that has come out, at every layer, until the caller takes it.
    pub members: Vec<Vec<u8>>,
    /// The number of bytes that have come out of all cells so far.
    pub unpacked_bytes: u64,
    /// The number of files that have come out of the current cell.
    files: u64,
    /// What `unpacked_bytes` may reach with the current cell.
    max_bytes: u64,
    /// How many archives and compressed streams have been opened.
    archives_opened: u64,
}

impl<'a> CellUnpacker<'a> {
    pub fn new(limits: &'a Limits) -> Self {
        Self {
            limits,
            members: Vec::new(),
            unpacked_bytes: 0,
            files: 0,
            max_bytes: 0,
            archives_opened: 0,
        }
    }

    /// Adds what a cell holds to `members`. What came out before a failure is kept too.
    pub fn unpack(&mut self, cell: &[u8]) -> UnpackResult {
        self.files = 0;
        self.max_bytes = self
            .unpacked_bytes
            .saturating_add(self.limits.max_unpacked_bytes(cell.len() as u64));
        self.unpack_layer(cell, 0)
    }

    /// Unpacks `bytes` if they are an archive or compressed. `layers` is how many layers are around
    /// them already.
    fn unpack_layer(&mut self, bytes: &[u8], layers: u64) -> UnpackResult {
        let Some(format) = wrapping_of(bytes) else {
            return Ok(());
        };
        if layers >= self.limits.nesting {
            let layers = text::counted(self.limits.nesting, "layer");
            return Err(over_limit(
                "nesting",
                format!("it has more than {layers} of archive or compression"),
            ));
        }

        self.archives_opened += 1;
        let opened_before = self.archives_opened;
        let outcome = match format {
            FileFormat::Gzip => {
                self.add_member(flate2::bufread::MultiGzDecoder::new(bytes), layers + 1)
            }
            FileFormat::Zstd => self.add_member(zstd::Decoder::with_buffer(bytes)?, layers + 1),
            FileFormat::Tar => each_tar_member(
                bytes,
                Links::Refuse,
                |_| true,
                |_, content| self.add_member(content, layers + 1),
            ),
            _ => self.unpack_zip(bytes, layers + 1),
        };

        // Bytes that unpack to another archive are no coincidence, and that archive's faults must
        // not be lost.
        let holds_another_archive = self.archives_opened != opened_before;
        let is_coincidence = !holds_another_archive && may_be_coincidence(bytes, format);
        match outcome {
            Err(Failure::Refused(finding)) if finding.check == Check::Format && is_coincidence => {
                Ok(())
            }
            outcome => outcome,
        }
    }

    fn unpack_zip(&mut self, bytes: &[u8], layers: u64) -> UnpackResult {
        let mut archive = ZipArchive::new(Cursor::new(bytes)).map_err(damaged)?;
        let is_workbook = detect_document(&mut archive) == Some(Document::Workbook);
        each_zip_member(
            archive,
            Links::Refuse,
            |_| true,
            |name, content| {
                if is_workbook {
                    require_no_active_content(name)?;
                }
                self.add_member(content, layers)
            },
        )
    }

    /// Reads one member within the limits, unpacks it in turn, and keeps it.
    fn add_member(&mut self, content: impl Read, layers: u64) -> UnpackResult {
        self.files += 1;
        if self.files > self.limits.files {
            return Err(over_limit(
                "files",
                format!(
                    "it has more than {}",
                    text::counted(self.limits.files, "file")
                ),
            ));
        }

        let max_member_bytes = self.limits.cell_size.saturating_mul(MEMBER_TO_CELL_RATIO);
        let allowed_bytes =
            max_member_bytes.min(self.max_bytes.saturating_sub(self.unpacked_bytes));
        let mut bytes = Vec::new();
        let read_result = content
            .take(allowed_bytes.saturating_add(1))
            .read_to_end(&mut bytes);
        self.unpacked_bytes += bytes.len() as u64;
        if bytes.len() as u64 > max_member_bytes {
            let problem = format!(
                "it unpacks to more than {}",
                bytesize::ByteSize(max_member_bytes)
            );
            return Err(over_limit("cell_size", problem));
        }
        if bytes.len() as u64 > allowed_bytes {
            let ratio = self.limits.expansion_ratio;
            return Err(over_limit(
                "expansion_ratio",
                format!("it unpacks to more than {ratio} times its size"),
            ));
        }

        // Errors are returned only at the end, so that whatever was read is still kept and scanned.
        bytes.shrink_to_fit();
        let unpack_result = self.unpack_layer(&bytes, layers);
        if let Some(encoding) = detect_utf16(&bytes) {
            let (decoded, _, _) = encoding.decode(&bytes);
            self.members.push(decoded.into_owned().into_bytes());
        }
        self.members.push(bytes);

        unpack_result?;
        read_result.map_err(unreadable)?;
        Ok(())
    }
}

fn over_limit(setting: &str, problem: String) -> Failure {
    Failure::Refused(limit(setting, problem).into())
}

/// Returns whether `bytes` may begin like `format` by coincidence. One in 65,536 digests or
/// encrypted values begins as gzip does, and such a value is not damaged just because it fails to
/// unpack.
fn may_be_coincidence(bytes: &[u8], format: FileFormat) -> bool {
    // After its two magic bytes, a gzip header has the method, the flags, a time, the level and the
    // operating system.
    let has_gzip_header = matches!(
        bytes,
        [_, _, 8, 0..=0x1f, _, _, _, _, 0 | 2 | 4, 0..=19 | 255, ..]
    );
    bytes.len() <= MAX_DIGEST_BYTES || (format == FileFormat::Gzip && !has_gzip_header)
}
