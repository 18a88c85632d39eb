//! Searches the text in a file for markings and, if it is to leave, for classified values.

use std::collections::BTreeMap;
use std::io::{BufRead, Read};

use icelock_base::Finding;
use icelock_trust::{LONGEST_MARKING, Markings};

use super::blob::Blob;
use super::facts::Hits;
use super::outgoing::KnownValues;
use crate::unpack::UnpackResult;

/// How much text is searched at a time.
const CHUNK_BYTES: usize = 4 << 20;

/// Shorter runs of printable characters turn up in any binary file by chance.
const MIN_RUN_IN_BINARY: usize = 8;

/// A search of one file.
pub struct TextSearch<'a> {
    markings: Option<&'a Markings<'a>>,
    known: Option<&'a KnownValues>,
    /// The texts that were added and are not searched yet, one on each line.
    pending: String,
    findings: Vec<Finding>,
    hits: BTreeMap<u32, Hits>,
}

impl<'a> TextSearch<'a> {
    pub fn new(markings: Option<&'a Markings<'a>>, known: Option<&'a KnownValues>) -> Self {
        Self {
            markings,
            known,
            pending: String::new(),
            findings: Vec::new(),
            hits: BTreeMap::new(),
        }
    }

    /// Adds a text that has no line of its own in the file, such as an entry of its metadata.
    pub fn add(&mut self, text: &str) {
        self.pending.push_str(text);
        self.pending.push('\n');
        if self.pending.len() > CHUNK_BYTES {
            self.search_pending();
        }
    }

    /// Searches a whole file of text.
    pub fn add_text_file(&mut self, blob: Blob<'_>) -> UnpackResult {
        if let [0xff, 0xfe] | [0xfe, 0xff] = blob.head(2)?[..] {
            let whole = blob.whole()?.unwrap_or_default();
            self.search(&encoding_rs::UTF_8.decode(&whole).0, Some(1));
            return Ok(());
        }
        let mut source = blob.open()?;
        let mut chunk = Vec::new();
        let mut line = 1;
        while source
            .by_ref()
            .take(CHUNK_BYTES as u64)
            .read_to_end(&mut chunk)?
            > 0
        {
            source
                .by_ref()
                .take(1 << 16)
                .read_until(b'\n', &mut chunk)?;
            self.search(&String::from_utf8_lossy(&chunk), Some(line));
            // A chunk that ends within a line overlaps the next one.
            let overlap = if chunk.ends_with(b"\n") {
                0
            } else {
                LONGEST_MARKING
            };
            let searched = chunk.drain(..chunk.len().saturating_sub(overlap));
            line += searched.filter(|byte| *byte == b'\n').count() as u64;
        }
        Ok(())
    }

    /// Searches the runs of printable characters in a file whose format is not read.
    pub fn add_binary(&mut self, source: impl BufRead) -> UnpackResult {
        let mut run = String::new();
        for byte in source.bytes().chain([Ok(0)]) {
            let byte = byte?;
            if (byte.is_ascii_graphic() || byte == b' ') && run.len() < CHUNK_BYTES {
                run.push(char::from(byte));
                continue;
            }
            if run.len() >= MIN_RUN_IN_BINARY {
                self.add(&run);
                // The bytes of a length or a tag beside a string can be printable too.
                self.add(&run[1..]);
                self.add(&run[..run.len() - 1]);
                self.add(&run[1..run.len() - 1]);
            }
            run.clear();
        }
        Ok(())
    }

    /// Returns the markings and the known values that were found.
    pub fn finish(mut self) -> (Vec<Finding>, BTreeMap<u32, Hits>) {
        self.search_pending();
        (self.findings, self.hits)
    }

    fn search_pending(&mut self) {
        let pending = std::mem::take(&mut self.pending);
        self.search(&pending, None);
    }

    fn search(&mut self, text: &str, first_line: Option<u64>) {
        let found = self.markings.map(|markings| markings.find(text.as_bytes()));
        for (offset, finding) in found.into_iter().flatten() {
            if self
                .findings
                .iter()
                .all(|earlier| earlier.problem != finding.problem)
            {
                let lines_before =
                    memchr::memchr_iter(b'\n', &text.as_bytes()[..offset]).count() as u64;
                let line = first_line.map(|first| first + lines_before);
                self.findings.push(Finding { line, ..finding });
            }
        }
        if let Some(known) = self.known {
            known.find_in(text, |column, value| {
                self.hits.entry(column).or_default().add(value)
            });
        }
    }
}

impl Hits {
    /// The number of a column's values that are kept as examples, and counted.
    pub const MAX: usize = 100;

    pub(super) fn add(&mut self, value: &str) {
        if self.0.len() < Self::MAX {
            self.0.insert(value.to_owned());
        }
    }
}
