//! What the inspector and its worker say to each other: frames of a tag, a length and that many bytes.

use std::io::{self, Read, Write};
use std::path::PathBuf;
use std::time::Duration;

use icelock_site::{FileFormat, Limits};
use icelock_trust::{Check, Digest, Finding, LabelScheme, Report, Severity};
use serde::{Deserialize, Serialize};

use crate::Draft;
use crate::names::{is_job_marker, is_job_part, is_litter};

pub const JSON: u8 = b'J';
pub const RULES: u8 = b'Y';
/// One batch, as [`crate::rows`] packs it.
pub const ROWS: u8 = b'R';
/// The next bytes of the member that was last announced.
pub const BYTES: u8 = b'B';
/// The worker handles hostile input, so its word on a length is not taken without a limit.
const LONGEST_FRAME: u32 = 1 << 30;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct InputFile {
    /// As findings call it.
    pub name: String,
    pub path: PathBuf,
    pub bytes: u64,
    /// Otherwise it is only scanned.
    pub holds_rows: bool,
    /// Of the delivered file that it is, or that it came out of.
    pub delivered: Option<Digest>,
    /// The rules that reviewers have waived for that file.
    pub waived: Vec<String>,
    /// Its manifest says that apostrophes were put before formulas. The CSV reader takes them off again.
    pub is_escaped: bool,
}

impl InputFile {
    /// Whether its rows are to be read.
    pub(crate) fn is_data(&self) -> bool {
        let is_empty_part = self.bytes == 0 && is_job_part(&self.name);
        self.holds_rows && !is_litter(&self.name) && !is_job_marker(&self.name) && !is_empty_part
    }

    /// Says that a rule matched in this file. If it was waived here, it only warns.
    pub(crate) fn attribute(&self, finding: Finding) -> Finding {
        let finding =
            Finding { file_digest: self.delivered.filter(|_| finding.rule.is_some()), ..finding.in_file(&self.name) };
        match &finding.rule {
            Some(rule) if finding.is_error() && self.waived.contains(rule) => Finding {
                severity: Severity::Warning,
                problem: format!("waived: {}", finding.problem),
                hint: None,
                ..finding
            },
            _ => finding,
        }
    }
}

/// The label under which the files travel.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Labelling {
    pub scheme: LabelScheme,
    pub label: String,
    /// The column that holds each row's own label.
    pub column: Option<String>,
}

#[derive(Serialize, Deserialize, Clone, PartialEq)]
pub enum Purpose {
    Scan,
    /// Scan, unpack, and read against this object of the contract with this name and text.
    Read {
        name: String,
        text: String,
        object: String,
        /// The rows have the columns of origin too.
        is_stored: bool,
        /// Otherwise the files are only some of those that its quality rules are about.
        has_rules: bool,
    },
    /// Unpack, and find out what contract would fit.
    Draft,
    /// Send the members of one archive: all of them, or only a bag's tag manifests and their signatures.
    OpenBag {
        is_whole: bool,
    },
}

/// A delivered file, or one that came out of it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Item {
    pub file: InputFile,
    pub made: Made,
    /// How the files that held it were made, outermost first.
    pub within: Vec<Made>,
    /// An earlier worker has scanned it, and has unpacked it if it could be.
    pub is_seen: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Made {
    Delivered,
    Unpacked(FileFormat),
    Decoded {
        encoding: String,
        /// The file itself names its encoding.
        is_marked: bool,
    },
    Sheet {
        counts_from_1904: bool,
    },
}

#[derive(Serialize, Deserialize)]
pub struct Job {
    pub items: Vec<Item>,
    pub formats: Vec<FileFormat>,
    pub limits: Limits,
    /// What earlier workers found.
    pub warnings: Vec<Finding>,
    pub purpose: Purpose,
    pub labelling: Option<Labelling>,
    pub has_rules: bool,
    /// Otherwise another worker does, and this one holds only decoded cells against the rules.
    pub scans_files: bool,
    pub threads: usize,
    pub memory: u64,
    pub timeout: Duration,
    pub allow_unsandboxed: bool,
}

#[derive(Serialize, Deserialize)]
pub enum Message {
    /// Sent before any delivered byte is read.
    Confined {
        fully: bool,
    },
    CannotConfine {
        cause: String,
    },
    /// Says what to blame if the worker now dies.
    Beginning {
        check: Check,
        file: usize,
    },
    Progress {
        bytes: u64,
    },
    Fault {
        message: String,
    },
    /// A file that came out of the item at position `of`. Its bytes follow.
    Member {
        of: usize,
        name: String,
        holds_rows: bool,
        made: Made,
    },
    /// These items were replaced by members, which a new worker must now look at.
    Unpacked {
        items: Vec<usize>,
        warnings: Vec<Finding>,
    },
    Finished(Summary),
}

#[derive(Default, Serialize, Deserialize)]
pub struct Summary {
    pub report: Report,
    /// Set if every row was typed and sent.
    pub rows: Option<u64>,
    pub landmarks: Landmarks,
    pub draft: Option<Draft>,
}

/// Maps a record's position in the delivery to its file and line. Only jumps are stored.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct Landmarks {
    pub(crate) files: Vec<String>,
    /// Record, file, line.
    jumps: Vec<(u64, usize, u64)>,
    /// The first record of each file, however many jumps there are.
    starts: Vec<(u64, usize)>,
    records: u64,
    known_records: u64,
    is_full: bool,
}

impl Landmarks {
    /// Keeps memory bounded where every record spans several lines.
    const MOST: usize = 200_000;

    /// Notes where the next records are.
    pub(crate) fn extend(&mut self, file: usize, lines: &[u64]) {
        let is_unbroken =
            lines.array_windows().fold(true, |so_far, [line, next]| so_far & (line.wrapping_add(1) == *next));
        match lines {
            [first, rest @ ..] if is_unbroken => {
                self.push(file, *first);
                self.records += rest.len() as u64;
                self.known_records = if self.is_full { self.known_records } else { self.records };
            }
            _ => lines.iter().for_each(|line| self.push(file, *line)),
        }
    }

    fn push(&mut self, file: usize, line: u64) {
        self.records += 1;
        let record = self.records;
        if self.starts.last().is_none_or(|(_, last)| *last != file) {
            self.starts.push((record, file));
        }
        let follows = self.jumps.last().is_some_and(|last| last.1 == file && last.2 + (record - last.0) == line);
        self.is_full |= !follows && self.jumps.len() == Self::MOST;
        if !self.is_full {
            self.jumps.extend((!follows).then_some((record, file, line)));
            self.known_records = record;
        }
    }

    /// Small enough to keep for good. Lines may be lost, and files never are.
    pub fn abridged(mut self) -> Self {
        const KEPT: usize = 1000;
        self.known_records = self.jumps.get(KEPT).map_or(self.known_records, |(record, ..)| record.saturating_sub(1));
        self.jumps.truncate(KEPT);
        self
    }

    pub fn file_of(&self, record: u64) -> Option<&str> {
        let before = self.starts.partition_point(|(first, _)| *first <= record).checked_sub(1)?;
        self.files.get(self.starts[before].1).map(String::as_str)
    }

    pub fn locate(&self, record: u64) -> Option<(&str, u64)> {
        let before = self.jumps.partition_point(|jump| jump.0 <= record).checked_sub(1)?;
        let (start, file, line) = *self.jumps.get(before).filter(|_| record <= self.known_records)?;
        Some((self.files.get(file)?, line.checked_add(record.checked_sub(start)?)?))
    }
}

pub fn frame_header(tag: u8, length: usize) -> io::Result<[u8; 5]> {
    let [a, b, c, d] = u32::try_from(length).map_err(io::Error::other)?.to_le_bytes();
    Ok([tag, a, b, c, d])
}

pub fn write_frame(to: &mut impl Write, tag: u8, payload: &[u8]) -> io::Result<()> {
    to.write_all(&frame_header(tag, payload.len())?)?;
    to.write_all(payload)?;
    to.flush()
}

pub fn write_json(to: &mut impl Write, value: &impl Serialize) -> io::Result<()> {
    write_frame(to, JSON, &serde_json::to_vec(value)?)
}

pub fn read_frame(from: &mut impl Read) -> io::Result<(u8, Vec<u8>)> {
    let mut header = [0; 5];
    from.read_exact(&mut header)?;
    let [tag, length @ ..] = header;
    let length = u32::from_le_bytes(length);
    if length > LONGEST_FRAME {
        return Err(io::Error::other("an oversized frame"));
    }
    let mut payload = Vec::with_capacity(length as usize);
    let is_whole = from.take(length.into()).read_to_end(&mut payload)? == length as usize;
    if is_whole { Ok((tag, payload)) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
}
