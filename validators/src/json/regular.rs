//! Finds every value of a chunk whose objects are flat and all written as its first one is. It leaves any other chunk
//! to serde, which can say what is wrong.

use std::ops::Range;

use icelock_contracts::Column;
use wide::u8x16;

use super::chunks::Chunk;
use super::value::{Members, Text};
use crate::columns::column_named;
use crate::csv::Grid;

pub struct Regular<'a> {
    /// After each object's values comes one more field, for what stands between two objects.
    pub grid: Grid<'a>,
    /// For each of the contract's columns.
    pub members: Vec<Member>,
}

pub struct Member {
    pub in_file: usize,
    /// The kinds of its values, as bits.
    pub kinds: u8,
}

pub const NULL: u8 = 1;
pub const NUMBER: u8 = 2;
pub const TEXT: u8 = 4;
/// `true`, `false`, and the text `"null"`, which a reader of fields would take for a null.
const OTHER: u8 = 8;

impl<'a> Regular<'a> {
    pub fn of(chunk: &'a Chunk, columns: &[Column]) -> Option<Self> {
        let text = str::from_utf8(&chunk.bytes).ok().filter(|text| u32::try_from(text.len()).is_ok())?;
        let first = &text[chunk.objects.first()?.0.clone()];
        let Members(found) = serde_json::from_str(first).ok()?;
        let (mut order, mut leads, mut end) = (Vec::new(), Vec::new(), 0);
        for (in_file, (Text(key), value)) in found.iter().enumerate() {
            order.push((column_named(columns, key)?, in_file));
            let start = value.get().as_ptr().addr() - first.as_ptr().addr();
            leads.push(&first.as_bytes()[end..start]);
            end = start + value.get().len();
        }
        order.sort_unstable();
        if !order.iter().map(|(position, _)| *position).eq(0..columns.len()) {
            return None;
        }

        let (bytes, mut kinds) = (text.as_bytes(), vec![0; leads.len()]);
        let mut starts = Vec::with_capacity((chunk.objects.len() * (leads.len() + 1)).min(bytes.len()));
        for (Range { start, end: closed }, _) in &chunk.objects {
            let mut rest = &bytes[*start..];
            for (lead, kinds) in leads.iter().zip(&mut kinds) {
                rest = rest.strip_prefix(*lead)?;
                starts.push((bytes.len() - rest.len()) as u32);
                let (length, kind) = scalar(rest)?;
                (rest, *kinds) = (&rest[length..], *kinds | kind);
            }
            let at = bytes.len() - rest.len();
            if bytes.get(at..*closed)? != &first.as_bytes()[end..] {
                return None;
            }
            starts.push(at as u32);
        }
        starts.push(bytes.len() as u32);
        let gaps = leads.iter().skip(1).map(|lead| lead.len()).chain([0, 0]).collect();
        let members = order.iter().map(|&(_, in_file)| Member { in_file, kinds: kinds[in_file] }).collect();
        Some(Self { grid: Grid::from_places(text, starts, gaps), members })
    }
}

/// The length and the kind of the value at the start, unless it is nested, has escapes, or is not valid.
#[inline(always)]
fn scalar(bytes: &[u8]) -> Option<(usize, u8)> {
    Some(match bytes {
        [b'"', b'n', b'u', b'l', b'l', b'"', ..] => (6, OTHER),
        [b'"', rest @ ..] => (Some(plain_text(rest)).filter(|length| rest.get(*length) == Some(&b'"'))? + 2, TEXT),
        [b'n', b'u', b'l', b'l', ..] => (4, NULL),
        [b't', b'r', b'u', b'e', ..] => (4, OTHER),
        [b'f', b'a', b'l', b's', b'e', ..] => (5, OTHER),
        _ => (number(bytes)?, NUMBER),
    })
}

/// Up to the first quote, backslash or control character.
#[inline(always)]
fn plain_text(bytes: &[u8]) -> usize {
    let (pieces, rest) = bytes.as_chunks::<16>();
    for (number, piece) in pieces.iter().enumerate() {
        let (lanes, all) = (u8x16::from_array(*piece), u8x16::splat);
        let ends = lanes.simd_eq(all(b'"')) | lanes.simd_eq(all(b'\\')) | lanes.min(all(0x1f)).simd_eq(lanes);
        if let found @ 1.. = ends.to_bitmask() {
            return number * 16 + found.trailing_zeros() as usize;
        }
    }
    pieces.len() * 16 + rest.iter().take_while(|byte| !matches!(byte, b'"' | b'\\' | ..=0x1f)).count()
}

#[inline(always)]
fn number(bytes: &[u8]) -> Option<usize> {
    let after_digits = |at: usize| {
        Some(at + bytes[at..].iter().take_while(|byte| byte.is_ascii_digit()).count()).filter(|end| *end > at)
    };
    let mut at = usize::from(*bytes.first()? == b'-');
    at = if *bytes.get(at)? == b'0' { at + 1 } else { after_digits(at)? };
    if bytes.get(at) == Some(&b'.') {
        at = after_digits(at + 1)?;
    }
    if matches!(bytes.get(at), Some(b'e' | b'E')) {
        at = after_digits(at + 1 + usize::from(matches!(bytes.get(at + 1), Some(b'+' | b'-'))))?;
    }
    Some(at)
}
