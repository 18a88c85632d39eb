//! Finds where each object of a JSON Lines file or a JSON array begins and ends, without parsing it.

use std::io::Read;
use std::ops::Range;

use icelock_trust::{Check, Finding, Result};

use super::size::{has_too_many_values, too_many_values};
use crate::masks::{self, any_of};
use crate::overlong_record;

const CHUNK_BYTES: usize = 1 << 20;

#[derive(Default)]
pub struct Chunk {
    pub bytes: Vec<u8>,
    /// Each object, and the line on which it begins.
    pub objects: Vec<(Range<usize>, u64)>,
    /// What is wrong after those objects. Nothing further is read.
    pub refusal: Option<Finding>,
}

impl Chunk {
    /// Cuts it into chunks of at most so many objects.
    pub fn cut(self, most_objects: usize) -> Vec<Self> {
        if self.objects.len() <= most_objects {
            return vec![self];
        }
        let mut pieces = Vec::new();
        let mut start = 0;
        for objects in self.objects.chunks(most_objects) {
            let end = objects.last().map_or(start, |(range, _)| range.end);
            let objects = objects.iter().map(|(range, line)| (range.start - start..range.end - start, *line)).collect();
            pieces.push(Self { bytes: self.bytes[start..end].to_vec(), objects, refusal: None });
            start = end;
        }
        pieces.push(Self { bytes: self.bytes[start..].to_vec(), objects: Vec::new(), refusal: self.refusal });
        pieces
    }
}

/// What may come next between objects.
#[derive(Clone, Copy, PartialEq)]
enum Expect {
    Anything,
    Line,
    FirstElement,
    Element,
    CommaOrEnd,
    Nothing,
}

pub struct Chunks<R> {
    source: Option<R>,
    left_over: Vec<u8>,
    expect: Expect,
    line: u64,
    longest_record: u64,
    chunk_bytes: usize,
}

impl<R: Read> Chunks<R> {
    pub fn new(source: R, longest_record: u64) -> Self {
        Self {
            source: Some(source),
            left_over: Vec::new(),
            expect: Expect::Anything,
            line: 1,
            longest_record,
            chunk_bytes: CHUNK_BYTES,
        }
    }

    /// Returns how many bytes were used up. The rest begin an object that does not end here.
    fn split(&mut self, chunk: &mut Chunk) -> usize {
        let mut at = 0;
        while let Some(&byte) = chunk.bytes.get(at) {
            let (length, expect) = match (self.expect, byte) {
                (same, b' ' | b'\t' | b'\r' | b'\n') => (1, same),
                (Expect::Anything, b'[') => (1, Expect::FirstElement),
                (Expect::CommaOrEnd, b',') => (1, Expect::Element),
                (Expect::FirstElement | Expect::CommaOrEnd, b']') => (1, Expect::Nothing),
                (Expect::Anything | Expect::Line | Expect::FirstElement | Expect::Element, b'{') => {
                    let Some(length) = object_length(&chunk.bytes[at..]) else { break };
                    if length as u64 > self.longest_record {
                        break;
                    }
                    if has_too_many_values(&chunk.bytes[at..at + length]) {
                        chunk.refusal = Some(too_many_values().on_line(self.line));
                        break;
                    }
                    chunk.objects.push((at..at + length, self.line));
                    (
                        length,
                        if matches!(self.expect, Expect::Anything | Expect::Line) {
                            Expect::Line
                        } else {
                            Expect::CommaOrEnd
                        },
                    )
                }
                _ => {
                    chunk.refusal = Some(self.malformed("here stands something other than the next object"));
                    break;
                }
            };
            self.line += memchr::memchr_iter(b'\n', &chunk.bytes[at..at + length]).count() as u64;
            (at, self.expect) = (at + length, expect);
        }
        at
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
        let mut chunk = Chunk { bytes: std::mem::take(&mut self.left_over), ..Chunk::default() };
        // Doubling keeps the search for the end of a very long object linear.
        let wanted = self.chunk_bytes.max(chunk.bytes.len());
        let is_last = match source.by_ref().take(wanted as u64).read_to_end(&mut chunk.bytes) {
            Ok(read) => read < wanted,
            Err(error) => return Some(Err(error.into())),
        };
        let used = self.split(&mut chunk);
        self.left_over = chunk.bytes.split_off(used);
        let is_whole = self.left_over.is_empty() && matches!(self.expect, Expect::Line | Expect::Nothing);
        if chunk.refusal.is_none() && self.left_over.len() as u64 > self.longest_record {
            chunk.refusal = Some(overlong_record(self.longest_record).on_line(self.line));
        } else if chunk.refusal.is_none() && is_last && !is_whole {
            chunk.refusal = Some(self.malformed("the file ends before this object, or the array, is closed"));
        }
        self.source = (!is_last && chunk.refusal.is_none()).then_some(source);
        Some(Ok(chunk))
    }
}

fn object_length(bytes: &[u8]) -> Option<usize> {
    let (mut inside, mut depth) = (0, 0_usize);
    for (number, piece) in bytes.as_chunks().0.iter().enumerate() {
        if any_of(piece, [b'\\']) != 0 {
            break;
        }
        inside = masks::inside(any_of(piece, [b'"']), inside);
        let mut braces = any_of(piece, [b'{', b'}']) & !inside;
        while braces != 0 {
            let at = braces.trailing_zeros() as usize;
            match piece[at] {
                b'{' => depth += 1,
                _ if depth <= 1 => return Some(number * 64 + at + 1),
                _ => depth -= 1,
            }
            braces &= braces - 1;
        }
    }
    object_length_with_escapes(bytes)
}

fn object_length_with_escapes(bytes: &[u8]) -> Option<usize> {
    let (mut at, mut depth) = (0, 0_usize);
    loop {
        at += memchr::memchr3(b'"', b'{', b'}', bytes.get(at..)?)? + 1;
        match bytes[at - 1] {
            b'{' => depth += 1,
            b'}' if depth <= 1 => return Some(at),
            b'}' => depth -= 1,
            _ => loop {
                at += memchr::memchr2(b'"', b'\\', bytes.get(at..)?)? + 1;
                if bytes[at - 1] == b'"' {
                    break;
                }
                at += 1;
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn objects(text: &str, chunk_bytes: usize) -> (Vec<(Vec<u8>, u64)>, bool) {
        let chunks = Vec::from_iter(Chunks { chunk_bytes, ..Chunks::new(text.as_bytes(), 1000) }.map(Result::unwrap));
        let objects = chunks
            .iter()
            .flat_map(|chunk| chunk.objects.iter().map(|(range, line)| (chunk.bytes[range.clone()].to_vec(), *line)));
        (objects.collect(), chunks.iter().any(|chunk| chunk.refusal.is_some()))
    }

    #[test]
    fn where_a_file_is_cut_changes_no_object() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let piece =
                |_| random.choice(["{}", "{\"a\":\"}\\\"\"}", "{", "}", "[", "]", ",", "\n", "\"", "\\"]).unwrap();
            let text: String = (0..8).map(piece).collect();
            assert_eq!(objects(&text, random.usize(1..6)), objects(&text, 1000), "{text:?}");
        }
    }

    #[test]
    fn both_ways_find_the_same_end() {
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..20_000 {
            let piece = |_| random.choice(["{", "}", "\"", "\"}\"", "some other bytes", "a few more of them"]).unwrap();
            let text = String::from_iter(["{{"].into_iter().chain((0..40).map(piece)));
            assert_eq!(object_length(text.as_bytes()), object_length_with_escapes(text.as_bytes()), "{text}");
        }
    }

    #[test]
    fn an_array_must_be_whole() {
        assert_eq!(objects("[{},\n{\"a\":{}}]\n", 3), (vec![(b"{}".to_vec(), 1), (b"{\"a\":{}}".to_vec(), 2)], false));
        for text in ["[{}", "[{},]", "[{}{}]", "[{}][{}]", "{},{}", "{} 1", "[1]"] {
            assert!(objects(text, 3).1, "{text}");
        }
    }
}
