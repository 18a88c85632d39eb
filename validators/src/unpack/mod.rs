//! Turns a file that holds others, or text in another encoding, into plain files.
//!
//! The worker can write no file, so it sends each one to the inspector, which stores it unread and has a new worker
//! scan it whole. So rules on a file's size or first bytes work on every member, and one reader serves all wrappings.

mod archive;
mod cell;
mod text;
mod workbook;

use std::fs::File;
use std::io::{self, BufReader, Read};

use icelock_contracts::Contract;
use icelock_site::FileFormat;
use icelock_trust::{Check, Finding, Result};

pub use self::cell::CellUnpacker;
use crate::format::not_allowed;
use crate::protocol::{self, Item, Job, Made, Message};

/// The file's fault, or ours.
pub enum Failure {
    Refused(Box<Finding>),
    Ours(icelock_trust::Error),
}

pub type Unpacked<T = ()> = Result<T, Failure>;

pub struct Unpacker<'a> {
    pub job: &'a Job,
    pub position: usize,
    pub contract: &'a Contract,
    pub output: &'a mut File,
    /// What the reviewer should know.
    pub warnings: &'a mut Vec<Finding>,
}

impl Unpacker<'_> {
    /// Returns whether the file was replaced by what it holds.
    pub fn unpack(&mut self, format: FileFormat) -> Unpacked<bool> {
        let item = self.item();
        let (name, holds_rows) = (item.file.name.clone(), item.file.holds_rows);
        let source = BufReader::new(fs_err::File::open(&item.file.path)?);
        match format {
            // The ordinary gzip decoder stops after the first member, as if the rest were not there.
            FileFormat::Gzip => {
                self.send(name, holds_rows, Made::Unpacked(format), flate2::bufread::MultiGzDecoder::new(source))?
            }
            FileFormat::Zstd => {
                self.send(name, holds_rows, Made::Unpacked(format), zstd::Decoder::with_buffer(source)?)?
            }
            FileFormat::Tar => self.tar(source)?,
            FileFormat::Zip => self.zip(source)?,
            FileFormat::Csv | FileFormat::Json | FileFormat::Xml
                if matches!(item.made, Made::Delivered | Made::Unpacked(_)) =>
            {
                return self.transcode();
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// Refuses a format that the feed does not allow. What is only scanned may be anything.
    pub fn require_allowed(&self, format: FileFormat) -> Unpacked {
        if !self.item().file.holds_rows || self.job.formats.contains(&format) {
            return Ok(());
        }
        Err(Failure::Refused(not_allowed(format, &self.job.formats).into()))
    }

    fn item(&self) -> &Item {
        &self.job.items[self.position]
    }

    fn begin(&mut self, name: String, holds_rows: bool, made: Made) -> Unpacked {
        Ok(protocol::write_json(self.output, &Message::Member { of: self.position, name, holds_rows, made })?)
    }

    fn write(&mut self, bytes: &[u8]) -> Unpacked {
        Ok(protocol::write_frame(self.output, protocol::BYTES, bytes)?)
    }

    fn send(&mut self, name: String, holds_rows: bool, made: Made, mut content: impl Read) -> Unpacked {
        self.begin(name, holds_rows, made)?;
        let mut buffer = Vec::new();
        while content.by_ref().take(1 << 20).read_to_end(&mut buffer).map_err(unreadable)? > 0 {
            self.write(&buffer)?;
            buffer.clear();
        }
        Ok(())
    }

    fn warn(&mut self, problem: String, hint: &str) {
        let warning = Finding::warning(Check::Format, problem).in_file(&self.item().file.name).hint(hint);
        self.warnings.push(warning);
    }
}

fn refusal(problem: String, hint: &str) -> Failure {
    Failure::Refused(Finding::error(Check::Format, problem).hint(hint).into())
}

fn damaged(cause: impl std::fmt::Display) -> Failure {
    refusal(format!("the file cannot be unpacked: {cause}"), "it is damaged or cut short: write it anew")
}

/// Only an error of the operating system is not the file's fault.
fn unreadable(error: io::Error) -> Failure {
    if error.raw_os_error().is_some() { error.into() } else { damaged(error) }
}

impl<E: Into<icelock_trust::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Ours(error.into())
    }
}
