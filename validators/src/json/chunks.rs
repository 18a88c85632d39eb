//! Finds where each object of a JSON Lines file or a JSON array begins and ends, without parsing
//! it.

use std::io::Read;
use std::ops::Range;

use icelock_base::{Check, Finding, Result};

use super::size::{has_too_many_values, too_many_values};
use crate::overlong_record;
use crate::simd_masks::{self, any_of};

const CHUNK_BYTES: usize = 1 << 20;

/// A stretch of a file that holds whole objects.
#[derive(Default)]
pub struct Chunk {
    pub bytes: Vec<u8>,
    /// The place of each object in `bytes`, and the line on which it begins.
    pub objects: Vec<(Range<usize>, u64)>,
    /// What is wrong after those objects. Nothing further is read.
    pub refusal: Option<Finding>,
}

impl Chunk {
    /// Splits the chunk into chunks of at most `max_objects` objects. The last one carries the
    /// refusal.
    pub fn split(self, max_objects: usize) -> Vec<Self> {
        if self.objects.len() <= max_objects {
            return vec![self];
        }

        let mut pieces = Vec::new();
        let mut start = 0;
        for objects in self.objects.chunks(max_objects) {
            let end = objects.last().map_or(start, |(range, _)| range.end);
            let objects = objects
                .iter()
                .map(|(range, line)| (range.start - start..range.end - start, *line))
                .collect();
            pieces.push(Self {
                bytes: self.bytes[start..end].to_vec(),
                objects,
                refusal: None,
            });
            start = end;
        }
        pieces.push(Self {
            bytes: self.bytes[start..].to_vec(),
            objects: Vec::new(),
            refusal: self.refusal,
        });
        pieces
    }
}

/// What may come next between objects, apart from white space.
#[derive(Clone, Copy, PartialEq)]
enum Expect {
    /// Nothing has been read yet, so an object or an array may begin.
    Anything,
    /// The file is JSON Lines, so another object may begin or the file may end.
    Line,
    /// The array has just begun, so an object may begin or the array may end.
    FirstElement,
    /// A comma has been read, so an object must begin.
    Element,
    /// An object in the array has ended.
    CommaOrEnd,
    /// The array has ended.
    Nothing,
}

/// An iterator over the chunks of a file.
pub struct Chunks<R> {
    /// The rest of the file. It is `None` after the last chunk, a refusal or an error.
    source: Option<R>,
    /// The beginning of an object that did not end in the previous chunk.
    left_over: Vec<u8>,
    expect: Expect,
    line: u64,
    max_record_bytes: u64,
    chunk_bytes: usize,
}

impl<R: Read> Chunks<R> {
    pub fn new(source: R, max_record_bytes: u64) -> Self {
        Self {
            source: Some(source),
            left_over: Vec::new(),
            expect: Expect::Anything,
            line: 1,
            max_record_bytes,
            chunk_bytes: CHUNK_BYTES,
        }
    }

    /// Fills in the chunk's objects, and returns how many of its bytes were used up. Unless the
    /// chunk was refused, the rest begin an object that is too long or does not end in this chunk.
    fn find_objects(&mut self, chunk: &mut Chunk) -> usize {
        let mut at = 0;
        while let Some(&byte) = chunk.bytes.get(at) {
            let mut line_breaks = usize::from(byte == b'\n');
            let (length, expect) = match (self.expect, byte) {
                (same, b' ' | b'\t' | b'\r' | b'\n') => (1, same),
                (Expect::Anything, b'[') => (1, Expect::FirstElement),
                (Expect::CommaOrEnd, b',') => (1, Expect::Element),
                (Expect::FirstElement | Expect::CommaOrEnd, b']') => (1, Expect::Nothing),
                (
                    Expect::Anything | Expect::Line | Expect::FirstElement | Expect::Element,
                    b'{',
                ) => {
                    let Some(extent) = measure_object(&chunk.bytes[at..]) else {
                        break;
                    };
                    let length = extent.length;
                    line_breaks = extent.line_breaks;
                    if length as u64 > self.max_record_bytes {
                        break;
                    }
                    if has_too_many_values(&chunk.bytes[at..at + length]) {
                        chunk.refusal = Some(too_many_values().on_line(self.line));
                        break;
                    }
                    chunk.objects.push((at..at + length, self.line));

                    let is_in_array = matches!(self.expect, Expect::FirstElement | Expect::Element);
                    let after_object = if is_in_array {
                        Expect::CommaOrEnd
                    } else {
                        Expect::Line
                    };
                    (length, after_object)
                }
                _ => {
                    chunk.refusal =
                        Some(self.malformed("here stands something other than the next object"));
                    break;
                }
            };
            self.line += line_breaks as u64;
            at += length;
            self.expect = expect;
        }
        at
    }

    /// Returns a finding if what is left over is too long for a record, or if the file has ended
    /// too early.
    fn check_left_over(&self, is_at_end: bool) -> Option<Finding> {
        if self.left_over.len() as u64 > self.max_record_bytes {
            return Some(overlong_record(self.max_record_bytes).on_line(self.line));
        }

        let is_complete =
            self.left_over.is_empty() && matches!(self.expect, Expect::Line | Expect::Nothing);
        if is_at_end && !is_complete {
            return Some(
                self.malformed("the file ends before this object, or the array, is closed"),
            );
        }
        None
    }

    fn malformed(&self, problem: &str) -> Finding {
        Finding::error(Check::Format, problem)
            .on_line(self.line)
            .hint("send one JSON object to a line, or one array of objects")
    }
}

impl<R: Read> Iterator for Chunks<R> {
    type Item = Result<Chunk>;

    fn next(&mut self) -> Option<Result<Chunk>> {
        let mut source = self.source.take()?;
        let mut chunk = Chunk {
            bytes: std::mem::take(&mut self.left_over),
            ..Chunk::default()
        };

        // Doubling keeps the search for the end of a very long object linear.
        let wanted = self.chunk_bytes.max(chunk.bytes.len());
        let is_at_end = match source
            .by_ref()
            .take(wanted as u64)
            .read_to_end(&mut chunk.bytes)
        {
            Ok(read) => read < wanted,
            Err(error) => return Some(Err(error.into())),
        };

        let used = self.find_objects(&mut chunk);
        self.left_over = chunk.bytes.split_off(used);
        if chunk.refusal.is_none() {
            chunk.refusal = self.check_left_over(is_at_end);
        }

        if !is_at_end && chunk.refusal.is_none() {
            self.source = Some(source);
        }
        Some(Ok(chunk))
    }
}

/// How far an object reaches.
#[derive(Debug, PartialEq)]
struct Extent {
    length: usize,
    line_breaks: usize,
}

/// Measures the object at the start of `bytes`. Returns `None` if it does not end there.
///
/// It looks at 64 bytes at a time, with one bit for each byte. At a backslash, or when fewer bytes
/// are left, it starts again with [`measure_object_with_escapes`].
fn measure_object(bytes: &[u8]) -> Option<Extent> {
    let mut in_strings = 0;
    let mut line_breaks = 0;
    let mut depth = 0_usize;
    for (index, piece) in bytes.as_chunks().0.iter().enumerate() {
        if any_of(piece, [b'\\']) != 0 {
            break;
        }

        in_strings = simd_masks::inside_quotes(any_of(piece, [b'"']), in_strings);
        let newlines = any_of(piece, [b'\n']);
        let mut braces = any_of(piece, [b'{', b'}']) & !in_strings;
        while braces != 0 {
            let at = braces.trailing_zeros() as usize;
            if piece[at] == b'{' {
                depth += 1;
            } else if depth <= 1 {
                let before_brace = newlines & !(u64::MAX << at);
                return Some(Extent {
                    length: index * 64 + at + 1,
                    line_breaks: line_breaks + before_brace.count_ones() as usize,
                });
            } else {
                depth -= 1;
            }
            // This clears the lowest bit that is set.
            braces &= braces - 1;
        }
        if newlines != 0 {
            line_breaks += newlines.count_ones() as usize;
        }
    }
    measure_object_with_escapes(bytes)
}

/// Does the same as [`measure_object`], more slowly, for any bytes.
fn measure_object_with_escapes(bytes: &[u8]) -> Option<Extent> {
    let mut at = 0;
    let mut depth = 0_usize;
    loop {
        at += memchr::memchr3(b'"', b'{', b'}', bytes.get(at..)?)? + 1;
        match bytes[at - 1] {
            b'{' => depth += 1,
            b'}' if depth <= 1 => {
                return Some(Extent {
                    length: at,
                    line_breaks: memchr::memchr_iter(b'\n', &bytes[..at]).count(),
                });
            }
            b'}' => depth -= 1,
            _ => at = end_of_string(bytes, at)?,
        }
    }
}

/// Returns the offset after the closing quote of the string whose content begins at `start`.
#[inline]
fn end_of_string(bytes: &[u8], start: usize) -> Option<usize> {
    let mut at = start;
    loop {
        at += memchr::memchr2(b'"', b'\\', bytes.get(at..)?)? + 1;
        if bytes[at - 1] == b'"' {
            return Some(at);
        }
        // The byte after a backslash is escaped.
        at += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns each object with its line, and whether the text was refused.
    fn objects(text: &str, chunk_bytes: usize) -> (Vec<(Vec<u8>, u64)>, bool) {
        let chunks = Vec::from_iter(
            Chunks {
                chunk_bytes,
                ..Chunks::new(text.as_bytes(), 1000)
            }
            .map(Result::unwrap),
        );
        let objects = chunks.iter().flat_map(|chunk| {
            chunk
                .objects
                .iter()
                .map(|(range, line)| (chunk.bytes[range.clone()].to_vec(), *line))
        });
        (
            objects.collect(),
            chunks.iter().any(|chunk| chunk.refusal.is_some()),
        )
    }

    #[test]
    fn where_a_file_is_cut_changes_no_object() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let piece = |_| {
                random
                    .choice([
                        "{}",
                        "{\"a\":\"}\\\"\"}",
                        "{",
                        "}",
                        "[",
                        "]",
                        ",",
                        "\n",
                        "\"",
                        "\\",
                    ])
                    .unwrap()
            };
            let text: String = (0..8).map(piece).collect();
            assert_eq!(
                objects(&text, random.usize(1..6)),
                objects(&text, 1000),
                "{text:?}"
            );
        }
    }

    #[test]
    fn both_ways_find_the_same_end() {
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..20_000 {
            let piece = |_| {
                random
                    .choice([
                        "{",
                        "}",
                        "\"",
                        "\"}\"",
                        "some other\nbytes",
                        "a few more of them",
                    ])
                    .unwrap()
            };
            let text = String::from_iter(["{{"].into_iter().chain((0..40).map(piece)));
            assert_eq!(
                measure_object(text.as_bytes()),
                measure_object_with_escapes(text.as_bytes()),
                "{text}"
            );
        }
    }

    #[test]
    fn an_array_must_be_whole() {
        assert_eq!(
            objects("[{},\n{\"a\":{}}]\n", 3),
            (
                vec![(b"{}".to_vec(), 1), (b"{\"a\":{}}".to_vec(), 2)],
                false
            )
        );
        for text in ["[{}", "[{},]", "[{}{}]", "[{}][{}]", "{},{}", "{} 1", "[1]"] {
            assert!(objects(text, 3).1, "{text}");
        }
    }
}
