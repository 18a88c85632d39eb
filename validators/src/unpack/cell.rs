//! Archives and compressed data inside a value of bytes. A table may have millions of them, so they are unpacked in
//! memory, and do not count among the delivery's files.

use std::io::{Cursor, Read};

use icelock_site::{FileFormat, Limits};
use icelock_trust::{Check, text};
use zip::ZipArchive;

use super::archive::{each_tar_member, each_zip_member};
use super::workbook::{Document, document_in, require_inactive};
use super::{Failure, Unpacked, damaged, unreadable};
use crate::format::{utf16_of, wrapping_of};
use crate::limit;

/// How many times `cell_size` one member may be.
const MEMBER_TO_CELL: u64 = 4;
const LONGEST_DIGEST: usize = 64;

pub struct CellUnpacker<'a> {
    limits: &'a Limits,
    /// Each layer of what has come out, until the caller takes it.
    pub members: Vec<Vec<u8>>,
    /// From all cells so far.
    pub unpacked_bytes: u64,
    /// From the present cell.
    files: u64,
    /// What `unpacked_bytes` may reach with the present cell.
    most_bytes: u64,
    /// How many archives and compressed streams have been met.
    wrappings: u64,
}

impl<'a> CellUnpacker<'a> {
    pub fn new(limits: &'a Limits) -> Self {
        Self { limits, members: Vec::new(), unpacked_bytes: 0, files: 0, most_bytes: 0, wrappings: 0 }
    }

    /// What came out before a failure is kept too.
    pub fn unpack(&mut self, cell: &[u8]) -> Unpacked {
        self.files = 0;
        self.most_bytes = self.unpacked_bytes.saturating_add(self.limits.most_unpacked(cell.len() as u64));
        self.open(cell, 0)
    }

    /// `layers` is how many are around these bytes already.
    fn open(&mut self, bytes: &[u8], layers: u64) -> Unpacked {
        let Some(format) = wrapping_of(bytes) else { return Ok(()) };
        if layers >= self.limits.nesting {
            let layers = text::counted(self.limits.nesting, "layer");
            return Err(beyond("nesting", format!("it has more than {layers} of archive or compression")));
        }
        self.wrappings += 1;
        let wrappings_before = self.wrappings;
        let outcome = match format {
            FileFormat::Gzip => self.member(flate2::bufread::MultiGzDecoder::new(bytes), layers + 1),
            FileFormat::Zstd => self.member(zstd::Decoder::with_buffer(bytes)?, layers + 1),
            FileFormat::Tar => each_tar_member(bytes, |_| true, |_, content| self.member(content, layers + 1)),
            _ => self.zip(bytes, layers + 1),
        };
        // Bytes that unpack to another archive are no accident, and that archive's faults must not be lost.
        let is_chance = self.wrappings == wrappings_before && may_be_chance(bytes, format);
        match outcome {
            Err(Failure::Refused(finding)) if finding.check == Check::Format && is_chance => Ok(()),
            outcome => outcome,
        }
    }

    fn zip(&mut self, bytes: &[u8], layers: u64) -> Unpacked {
        let mut archive = ZipArchive::new(Cursor::new(bytes)).map_err(damaged)?;
        let is_workbook = document_in(&mut archive) == Some(Document::Workbook);
        each_zip_member(
            archive,
            |_| true,
            |name, content| {
                if is_workbook {
                    require_inactive(name)?;
                }
                self.member(content, layers)
            },
        )
    }

    fn member(&mut self, content: impl Read, layers: u64) -> Unpacked {
        self.files += 1;
        if self.files > self.limits.files {
            return Err(beyond("files", format!("it has more than {}", text::counted(self.limits.files, "file"))));
        }
        let largest = self.limits.cell_size.saturating_mul(MEMBER_TO_CELL);
        let room = largest.min(self.most_bytes.saturating_sub(self.unpacked_bytes));
        let mut bytes = Vec::new();
        let read = content.take(room.saturating_add(1)).read_to_end(&mut bytes);
        self.unpacked_bytes += bytes.len() as u64;
        if bytes.len() as u64 > largest {
            return Err(beyond("cell_size", format!("it unpacks to more than {}", bytesize::ByteSize(largest))));
        }
        if bytes.len() as u64 > room {
            let ratio = self.limits.expansion_ratio;
            return Err(beyond("expansion_ratio", format!("it unpacks to more than {ratio} times its size")));
        }
        bytes.shrink_to_fit();
        let opened = self.open(&bytes, layers);
        if let Some(encoding) = utf16_of(&bytes) {
            self.members.push(encoding.decode(&bytes).0.into_owned().into_bytes());
        }
        self.members.push(bytes);
        opened?;
        read.map(drop).map_err(unreadable)
    }
}

fn beyond(setting: &str, problem: String) -> Failure {
    Failure::Refused(limit(setting, problem).into())
}

/// One in 65,536 digests or encrypted values begins as gzip does. That it then fails to unpack is no damage.
fn may_be_chance(bytes: &[u8], format: FileFormat) -> bool {
    // The method, the flags, a time, the level and the operating system.
    let has_gzip_header = matches!(bytes, [_, _, 8, 0..=0x1f, _, _, _, _, 0 | 2 | 4, 0..=19 | 255, ..]);
    bytes.len() <= LONGEST_DIGEST || (format == FileFormat::Gzip && !has_gzip_header)
}
