//! Turns a file that holds others, or text in another encoding, into plain files.
//!
//! The worker cannot write files, so it sends each one to the inspector, which stores it unread and
//! has a new worker scan it whole. In this way, rules on a file's size or first bytes work on every
//! member, and one reader serves a format however it was archived, compressed or encoded.

mod archive;
mod cell;
mod text;
mod workbook;

use std::fs::File;
use std::io::{self, BufReader, Read};

use icelock_base::{Check, Finding, Result};
use icelock_contracts::Contract;
use icelock_site::FileFormat;

pub use self::archive::{Links, each_tar_member, each_zip_member, require_tar_end};
pub use self::cell::CellUnpacker;
use crate::format::not_allowed;
use crate::protocol::{self, Item, Job, Made, Message, Purpose};

/// How many bytes of a member are sent to the inspector in one frame.
const FRAME_BYTES: u64 = 1 << 20;

/// The reason why a file was not unpacked.
pub enum Failure {
    /// Something is wrong with the file.
    Refused(Box<Finding>),
    /// icelock could not do its job.
    Fault(icelock_base::Error),
}

pub type UnpackResult<T = ()> = Result<T, Failure>;

/// Unpacks one of a job's files, and sends what it holds to the inspector.
pub struct Unpacker<'a> {
    pub job: &'a Job,
    /// The file's position among the job's items.
    pub position: usize,
    pub contract: &'a Contract,
    /// The channel to the inspector.
    pub output: &'a mut File,
    /// The warnings for the reviewer, to which unpacking adds.
    pub warnings: &'a mut Vec<Finding>,
}

impl Unpacker<'_> {
    /// Unpacks or transcodes the file if it needs that, and returns whether it was replaced by what
    /// it holds.
    pub fn unpack(&mut self, format: FileFormat) -> UnpackResult<bool> {
        let item = self.item();
        let source = BufReader::new(fs_err::File::open(&item.file.path)?);
        let needs_contract = self.job.purpose == Purpose::OpenArchives && item.file.holds_rows;
        match format {
            FileFormat::Csv | FileFormat::Json | FileFormat::Xml if needs_contract => {
                return Ok(false);
            }
            FileFormat::Zip if needs_contract && archive::is_document(&item.file)? => {
                return Ok(false);
            }
            // The ordinary gzip decoder stops after the first member, as if the rest were not
            // there.
            FileFormat::Gzip => {
                self.send_decompressed(format, flate2::bufread::MultiGzDecoder::new(source))?
            }
            FileFormat::Zstd => {
                self.send_decompressed(format, zstd::Decoder::with_buffer(source)?)?
            }
            FileFormat::Tar => self.unpack_tar(source)?,
            FileFormat::Zip => self.unpack_zip(source)?,
            FileFormat::Csv | FileFormat::Json | FileFormat::Xml => {
                return match item.made {
                    Made::Delivered | Made::Unpacked(_) | Made::Extracted(_) => self.transcode(),
                    // icelock wrote these itself, in UTF-8.
                    Made::Decoded { .. } | Made::Sheet { .. } => Ok(false),
                };
            }
            FileFormat::Parquet | FileFormat::Arrow | FileFormat::Avro | FileFormat::Xlsx => {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Refuses a format that the feed does not allow. A file that is only scanned may have any
    /// format.
    pub fn require_allowed(&self, format: FileFormat) -> UnpackResult {
        if !self.item().file.holds_rows || self.job.formats.contains(&format) {
            return Ok(());
        }
        Err(Failure::Refused(
            not_allowed(format, &self.job.formats).into(),
        ))
    }

    /// Returns the item that is being unpacked.
    fn item(&self) -> &Item {
        &self.job.items[self.position]
    }

    /// Announces a member to the inspector. Its bytes must follow, through [`Self::send_bytes`].
    fn begin_member(&mut self, name: String, holds_rows: bool, made: Made) -> UnpackResult {
        let message = Message::Member {
            of: self.position,
            name,
            holds_rows,
            made,
        };
        protocol::write_json(self.output, &message)?;
        Ok(())
    }

    /// Sends the next bytes of the member that was last announced.
    fn send_bytes(&mut self, bytes: &[u8]) -> UnpackResult {
        protocol::write_frame(self.output, protocol::BYTES, bytes)?;
        Ok(())
    }

    /// Announces a member, and sends all of its content.
    fn send_member(
        &mut self,
        name: String,
        holds_rows: bool,
        made: Made,
        mut content: impl Read,
    ) -> UnpackResult {
        self.begin_member(name, holds_rows, made)?;

        let mut buffer = Vec::new();
        loop {
            let length = content
                .by_ref()
                .take(FRAME_BYTES)
                .read_to_end(&mut buffer)
                .map_err(unreadable)?;
            if length == 0 {
                return Ok(());
            }
            self.send_bytes(&buffer)?;
            buffer.clear();
        }
    }

    /// Sends the content of a compressed file, under that file's own name.
    fn send_decompressed(&mut self, format: FileFormat, content: impl Read) -> UnpackResult {
        let file = &self.item().file;
        let name = file.name.clone();
        let holds_rows = file.holds_rows;
        self.send_member(name, holds_rows, Made::Unpacked(format), content)
    }

    fn warn(&mut self, problem: String, hint: &str) {
        let warning = Finding::warning(Check::Format, problem)
            .in_file(&self.item().file.name)
            .hint(hint);
        self.warnings.push(warning);
    }
}

fn refusal(problem: String, hint: &str) -> Failure {
    Failure::Refused(Finding::error(Check::Format, problem).hint(hint).into())
}

pub fn damaged(cause: impl std::fmt::Display) -> Failure {
    refusal(
        format!("the file cannot be unpacked: {cause}"),
        "it is damaged or cut short: write it anew",
    )
}

/// Classifies an error in reading. It is the file's fault unless it comes from the operating
/// system.
pub fn unreadable(error: io::Error) -> Failure {
    if error.raw_os_error().is_some() {
        error.into()
    } else {
        damaged(error)
    }
}

impl<E: Into<icelock_base::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Fault(error.into())
    }
}
