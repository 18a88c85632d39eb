//! The protocol between the inspector and its worker. Each frame is a tag, a length and that many
//! bytes.

use std::collections::BTreeSet;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use icelock_base::{Check, Digest, Finding, RejectedRow, Report, Severity};
use icelock_contracts::Leniency;
use icelock_site::{FileFormat, Limits};
use icelock_trust::LabelScheme;
use icelock_trust::encryption::{SessionKey, WrappedKeys};
use serde::{Deserialize, Serialize};

use crate::Draft;
use crate::examine::{Examining, Facts, Place, RuleFile};
use crate::names::{is_job_marker, is_job_part, is_litter};

/// The tag of a [`Job`] or a [`Message`], as JSON.
pub const JSON: u8 = b'J';
/// The tag of the compiled scan rules, which follow the job.
pub const RULES: u8 = b'Y';
/// The tag of one batch, as [`crate::batch_codec`] packs it.
pub const ROWS: u8 = b'R';
/// The tag of the next bytes of the member that was last announced.
pub const BYTES: u8 = b'B';
/// The worker handles hostile input, so the length that it claims is not trusted beyond this limit.
const MAX_FRAME_BYTES: u32 = 1 << 30;

/// A file to be inspected.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct InputFile {
    /// The name by which findings refer to the file.
    pub name: String,
    pub path: PathBuf,
    pub bytes: u64,
    /// Whether the file is read as data. Otherwise it is only scanned.
    pub holds_rows: bool,
    /// The digest of the delivered file that this file is, or that it came out of.
    pub delivered: Option<Digest>,
    /// The rules that reviewers have waived for that file.
    pub waived: Vec<String>,
    /// Whether its manifest says that apostrophes were put before formulas. The CSV reader takes
    /// them off again.
    pub is_escaped: bool,
    /// Whether an earlier inspection has scanned these very bytes.
    pub is_scanned: bool,
}

impl InputFile {
    /// Returns whether the file's rows are to be read.
    pub fn is_data(&self) -> bool {
        let is_empty_part = self.bytes == 0 && is_job_part(&self.name);
        self.holds_rows && !is_litter(&self.name) && !is_job_marker(&self.name) && !is_empty_part
    }

    /// Attributes a rule's match to this file. If the rule was waived for the file, the finding
    /// becomes a warning.
    pub(crate) fn attribute(&self, finding: Finding) -> Finding {
        let mut finding = finding.in_file(&self.name);
        finding.file_digest = if finding.rule.is_some() {
            self.delivered
        } else {
            None
        };

        let is_waived = finding
            .rule
            .as_ref()
            .is_some_and(|rule| self.waived.contains(rule));
        if is_waived && finding.is_error() {
            finding.severity = Severity::Warning;
            finding.problem = format!("waived: {}", finding.problem);
            finding.hint = None;
        }
        finding
    }
}

/// The label under which the files were delivered.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Labelling {
    pub scheme: LabelScheme,
    pub label: String,
    /// The column that holds each row's own label.
    pub column: Option<String>,
}

/// What a worker is to do with its files.
#[derive(Serialize, Deserialize, Clone, PartialEq)]
pub enum Purpose {
    /// Only scan.
    Scan,
    /// Scan, unpack, and read the rows against `object` in the contract that has this `name` and
    /// `text`.
    Read {
        name: String,
        text: String,
        object: String,
        /// Whether the rows come from a table, and so also have the columns that record each row's
        /// origin.
        is_stored: bool,
        /// Whether the contract's quality rules apply. They do not if these are only some of the
        /// files that they are about.
        has_rules: bool,
        leniency: Leniency,
    },
    /// Scan, and unpack the archives. Text and workbooks stay as they are, because a contract says
    /// how to read those.
    OpenArchives,
    /// Read the session key of the one file, as it is encrypted for each recipient.
    ReadWrappedKeys,
    /// Send the content of the one file, which this key opens.
    Decrypt(SessionKey),
    /// Unpack, and find out what contract would fit.
    Draft,
    /// Send the members of one archive: all of them, or only a bag's tag manifests and their
    /// signatures.
    OpenBag { is_whole: bool },
    /// Scan the files and all that they hold, and say what they are.
    Examine(Box<Examining>),
    /// Compile these rules.
    Compile(Vec<RuleFile>),
}

impl Purpose {
    /// Returns the file of the values that an examination searches for, if it has one.
    pub fn known_values(&self) -> Option<&Path> {
        match self {
            Self::Examine(examining) => examining.brief.outgoing.as_deref(),
            _ => None,
        }
    }
}

/// A delivered file, or one that came out of it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Item {
    pub file: InputFile,
    pub made: Made,
    /// How the files that held it were made, outermost first.
    pub within: Vec<Made>,
    /// Whether an earlier worker has scanned it, and has unpacked it if it could be.
    pub is_seen: bool,
    /// Whether the files that came out of it have taken its place.
    pub is_replaced: bool,
}

impl Item {
    pub fn needs_scan(&self) -> bool {
        !self.is_seen && !self.file.is_scanned
    }

    /// Returns how the files that held this one were made, outermost first, and then how it was
    /// made itself.
    pub fn layers(&self) -> impl Iterator<Item = &Made> {
        self.within.iter().chain([&self.made])
    }
}

/// How an item came to be.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Made {
    Delivered,
    /// It came out of an archive or a compressed file of this format.
    Unpacked(FileFormat),
    /// It is text that was converted to UTF-8 from this encoding.
    Decoded {
        encoding: String,
        /// Whether the file itself names its encoding.
        is_marked: bool,
    },
    /// It is the CSV that was made of a workbook's sheet.
    Sheet {
        counts_from_1904: bool,
    },
    /// It is a large member of a file that is examined.
    Extracted(Place),
}

/// The instructions for one worker.
#[derive(Serialize, Deserialize)]
pub struct Job {
    pub items: Vec<Item>,
    pub formats: Vec<FileFormat>,
    pub limits: Limits,
    /// The warnings that earlier workers found.
    pub warnings: Vec<Finding>,
    pub purpose: Purpose,
    pub labelling: Option<Labelling>,
    /// Whether there are scan rules.
    pub has_rules: bool,
    /// Whether this worker scans the files. Otherwise another worker does, and this one scans only
    /// decoded cells.
    pub scans_files: bool,
    pub threads: usize,
    pub memory: u64,
    pub timeout: Duration,
    pub allow_unsandboxed: bool,
}

impl Job {
    /// Returns the only files that the worker may read.
    pub fn readable_paths(&self) -> impl Iterator<Item = &Path> {
        let items = self.items.iter().map(|item| item.file.path.as_path());
        items.chain(self.purpose.known_values())
    }

    /// Returns the items that no earlier child has seen, each with its position among all the
    /// items.
    pub fn unseen_items(&self) -> impl Iterator<Item = (usize, &Item)> {
        self.items
            .iter()
            .enumerate()
            .filter(|(_, item)| !item.is_seen)
    }
}

/// A message from the worker to the inspector.
#[derive(Serialize, Deserialize)]
pub enum Message {
    /// The worker has entered its sandbox. It sends this before it reads any delivered byte.
    Confined {
        fully: bool,
    },
    CannotConfine {
        cause: String,
    },
    /// The worker begins this check on this file, which are to blame if it now dies.
    Beginning {
        check: Check,
        file: usize,
    },
    Progress {
        bytes: u64,
    },
    /// The worker failed for a reason that does not lie in the files.
    Fault {
        message: String,
    },
    /// A file came out of the item at position `of`. Its bytes follow.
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
    Finished(Box<Summary>),
}

/// The result of a worker that had nothing left to unpack.
#[derive(Default, Serialize, Deserialize)]
pub struct Summary {
    pub report: Report,
    /// The number of rows, if every row was typed and sent.
    pub rows: Option<u64>,
    pub landmarks: Landmarks,
    pub draft: Option<Draft>,
    pub rejections: Rejections,
    /// For each shape in which files with rows came, the added columns that they lack.
    pub shapes: BTreeSet<Vec<String>>,
    pub wrapped_keys: Option<WrappedKeys>,
    /// The OpenPGP signatures that a decrypted file had inside.
    pub signatures: Vec<u8>,
    pub facts: Facts,
    /// The rules that were compiled, in Base64.
    pub compiled_rules: String,
}

/// The rows that were set aside, because they break a constraint.
#[derive(Default, Serialize, Deserialize)]
pub struct Rejections {
    pub rows: Vec<RejectedRow>,
    /// The errors that those rows would otherwise have been, with a few examples of each kind.
    pub findings: Vec<Finding>,
}

/// Maps a record's position in the delivery to its file and line. Only jumps are stored: the
/// records that do not begin on the line after the previous record.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct Landmarks {
    pub(crate) files: Vec<String>,
    /// The record, the file and the line of each jump.
    jumps: Vec<(u64, usize, u64)>,
    /// The first record of each file, and that file. These are kept however many jumps there are.
    starts: Vec<(u64, usize)>,
    records: u64,
    /// The number of records, from the first, whose lines are known.
    known_records: u64,
    /// Whether a jump was left out because there were too many.
    is_full: bool,
}

impl Landmarks {
    /// This limit keeps memory bounded where every record spans several lines.
    const MAX_JUMPS: usize = 200_000;

    /// Returns the map of a list in which each record stands for a whole file.
    pub fn one_record_each(files: Vec<String>) -> Self {
        Self {
            starts: (1..).zip(0..files.len()).collect(),
            records: files.len() as u64,
            files,
            ..Self::default()
        }
    }

    /// Appends the next records, which begin on these lines of this file.
    pub(crate) fn extend(&mut self, file: usize, lines: &[u64]) {
        let are_consecutive = lines.array_windows().fold(true, |so_far, [line, next]| {
            so_far & (line.wrapping_add(1) == *next)
        });

        if are_consecutive && let [first, rest @ ..] = lines {
            self.push(file, *first);
            self.records += rest.len() as u64;
            if !self.is_full {
                self.known_records = self.records;
            }
        } else {
            for line in lines {
                self.push(file, *line);
            }
        }
    }

    fn push(&mut self, file: usize, line: u64) {
        self.records += 1;
        let record = self.records;
        if self
            .starts
            .last()
            .is_none_or(|(_, last_file)| *last_file != file)
        {
            self.starts.push((record, file));
        }

        let is_jump = match self.jumps.last() {
            Some(&(jump_record, jump_file, jump_line)) => {
                jump_file != file || jump_line + (record - jump_record) != line
            }
            None => true,
        };
        if is_jump && self.jumps.len() == Self::MAX_JUMPS {
            self.is_full = true;
        }
        if self.is_full {
            return;
        }

        if is_jump {
            self.jumps.push((record, file, line));
        }
        self.known_records = record;
    }

    /// Makes the map small enough to be stored permanently. It may forget the line of a record, but
    /// never its file.
    pub fn abridged(mut self) -> Self {
        const KEPT_JUMPS: usize = 1000;
        if let Some((first_dropped, ..)) = self.jumps.get(KEPT_JUMPS) {
            self.known_records = first_dropped.saturating_sub(1);
        }
        self.jumps.truncate(KEPT_JUMPS);
        self
    }

    /// Returns the name of the file that holds a record. Records are counted from 1.
    pub fn file_of(&self, record: u64) -> Option<&str> {
        let index = self
            .starts
            .partition_point(|(first, _)| *first <= record)
            .checked_sub(1)?;
        let (_, file) = self.starts[index];
        self.files.get(file).map(String::as_str)
    }

    /// Returns the file and the line of a record, if its line is known.
    pub fn locate(&self, record: u64) -> Option<(&str, u64)> {
        if record > self.known_records {
            return None;
        }

        let index = self
            .jumps
            .partition_point(|(first, ..)| *first <= record)
            .checked_sub(1)?;
        let (jump_record, file, jump_line) = *self.jumps.get(index)?;
        let line = jump_line.checked_add(record.checked_sub(jump_record)?)?;
        Some((self.files.get(file)?, line))
    }
}

pub fn frame_header(tag: u8, length: usize) -> io::Result<[u8; 5]> {
    let [a, b, c, d] = u32::try_from(length)
        .map_err(io::Error::other)?
        .to_le_bytes();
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

/// Returns the tag and the payload of the next frame.
pub fn read_frame(from: &mut impl Read) -> io::Result<(u8, Vec<u8>)> {
    let mut header = [0; 5];
    from.read_exact(&mut header)?;
    let [tag, length @ ..] = header;
    let length = u32::from_le_bytes(length);
    if length > MAX_FRAME_BYTES {
        return Err(io::Error::other("an oversized frame"));
    }

    let mut payload = Vec::with_capacity(length as usize);
    let bytes_read = from.take(length.into()).read_to_end(&mut payload)?;
    if bytes_read != length as usize {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok((tag, payload))
}
