//! Finds every value of a regular chunk: one whose objects are flat and all written as its first
//! one is. Any other chunk is left to serde, which can say what is wrong.

use icelock_contracts::Column;
use wide::u8x16;

use super::chunks::Chunk;
use super::value::{Members, Text};
use crate::columns::column_named;
use crate::csv::Grid;

/// The places of all values in a regular chunk.
pub struct RegularChunk<'a> {
    /// One row for each object. After an object's values comes one more field, for what stands
    /// between two objects.
    pub grid: Grid<'a>,
    /// One member for each of the contract's columns.
    pub members: Vec<Member>,
}

/// The member of each object that holds one of the contract's columns.
pub struct Member {
    /// The member's place in its object.
    pub in_file: usize,
    /// The kinds of its values, as bits.
    pub kinds: u8,
}

// These are the bits for the kinds of values.
pub const NULL: u8 = 1;
pub const NUMBER: u8 = 2;
pub const TEXT: u8 = 4;
/// The kind of `true`, `false`, and the text `"null"`, which a reader of CSV fields would take for
/// a null.
const OTHER: u8 = 8;

/// What stands around the values of a chunk's first object. Every other object must repeat it byte
/// for byte.
struct Layout<'a> {
    /// The bytes before each value: a brace or a comma, the key, the colon and any spaces.
    prefixes: Vec<&'a [u8]>,
    /// The bytes after the last value, up to and including the closing brace.
    suffix: &'a [u8],
    /// For each of the contract's columns, the place of its member in the object.
    member_of_column: Vec<usize>,
}

/// The bytes before a value, prepared so that they are compared without a call.
struct Prefix<'a> {
    bytes: &'a [u8],
    /// The first 32 bytes, filled up with zeros.
    padded: [u8x16; 2],
    /// One bit for each byte of the prefix, or `None` if it has more than 32.
    mask: Option<u32>,
}

impl<'a> RegularChunk<'a> {
    /// Returns `None` unless the chunk is regular and its objects have exactly the contract's
    /// columns.
    pub fn parse(chunk: &'a Chunk, columns: &[Column]) -> Option<Self> {
        let text = str::from_utf8(&chunk.bytes).ok()?;
        // A grid stores its offsets in 32 bits.
        if u32::try_from(text.len()).is_err() {
            return None;
        }
        let (first_object, _) = chunk.objects.first()?;
        let Layout {
            prefixes,
            suffix,
            member_of_column,
        } = Layout::parse(&text[first_object.clone()], columns)?;

        let bytes = text.as_bytes();
        let patterns = Vec::from_iter(prefixes.iter().copied().map(Prefix::new));
        let mut kinds = vec![0; prefixes.len()];
        let mut starts =
            Vec::with_capacity((chunk.objects.len() * (prefixes.len() + 1)).min(bytes.len()));
        for (object, _) in &chunk.objects {
            let mut rest = &bytes[object.start..];
            for (prefix, member_kinds) in patterns.iter().zip(&mut kinds) {
                rest = prefix.strip_from(rest)?;
                starts.push((bytes.len() - rest.len()) as u32);
                let (length, kind) = scalar_length_and_kind(rest)?;
                rest = &rest[length..];
                *member_kinds |= kind;
            }

            let values_end = bytes.len() - rest.len();
            if bytes.get(values_end..object.end)? != suffix {
                return None;
            }
            starts.push(values_end as u32);
        }
        starts.push(bytes.len() as u32);

        // Each value is followed by the next one's prefix. Nothing follows the last value, or the
        // extra field.
        let gaps = prefixes
            .iter()
            .skip(1)
            .map(|prefix| prefix.len())
            .chain([0, 0])
            .collect();
        let members = member_of_column
            .iter()
            .map(|&in_file| Member {
                in_file,
                kinds: kinds[in_file],
            })
            .collect();
        Some(Self {
            grid: Grid::from_offsets(text, starts, gaps),
            members,
        })
    }
}

impl<'a> Layout<'a> {
    /// Returns `None` unless the object is valid, and has one key for each column and no other.
    fn parse(object: &'a str, columns: &[Column]) -> Option<Self> {
        let Members(members) = serde_json::from_str(object).ok()?;

        let mut columns_and_members = Vec::new();
        let mut prefixes = Vec::new();
        let mut value_end = 0;
        for (in_file, (Text(key), value)) in members.iter().enumerate() {
            columns_and_members.push((column_named(columns, key)?, in_file));
            // A raw value is a slice of the object, so its address gives its offset.
            let value_start = value.get().as_ptr().addr() - object.as_ptr().addr();
            prefixes.push(&object.as_bytes()[value_end..value_start]);
            value_end = value_start + value.get().len();
        }

        columns_and_members.sort_unstable();
        let has_each_column_once = columns_and_members
            .iter()
            .map(|(position, _)| *position)
            .eq(0..columns.len());
        if !has_each_column_once {
            return None;
        }
        let member_of_column = columns_and_members
            .iter()
            .map(|(_, in_file)| *in_file)
            .collect();
        Some(Self {
            prefixes,
            suffix: &object.as_bytes()[value_end..],
            member_of_column,
        })
    }
}

impl<'a> Prefix<'a> {
    fn new(bytes: &'a [u8]) -> Self {
        let half = |start: usize| {
            u8x16::from_array(std::array::from_fn(|at| {
                bytes.get(start + at).copied().unwrap_or(0)
            }))
        };
        let mask = (1..=32)
            .contains(&bytes.len())
            .then(|| u32::MAX >> (32 - bytes.len()));
        Self {
            bytes,
            padded: [half(0), half(16)],
            mask,
        }
    }

    /// Returns what follows the prefix, if `text` begins with it.
    #[inline(always)]
    fn strip_from<'t>(&self, text: &'t [u8]) -> Option<&'t [u8]> {
        let (Some(mask), ([low, high, ..], _)) = (self.mask, text.as_chunks::<16>()) else {
            return text.strip_prefix(self.bytes);
        };
        let equal_low = u8x16::from_array(*low).simd_eq(self.padded[0]).to_bitmask();
        let equal_high = u8x16::from_array(*high)
            .simd_eq(self.padded[1])
            .to_bitmask();
        if (equal_low | equal_high << 16) & mask != mask {
            return None;
        }
        text.get(self.bytes.len()..)
    }
}

/// Returns the length and the kind of the value at the start of `bytes`, unless it is nested, has
/// escapes, or is not valid.
#[inline(always)]
fn scalar_length_and_kind(bytes: &[u8]) -> Option<(usize, u8)> {
    match bytes {
        [b'"', b'n', b'u', b'l', b'l', b'"', ..] => Some((6, OTHER)),
        [b'"', rest @ ..] => {
            let length = plain_text_length(rest);
            if rest.get(length) != Some(&b'"') {
                return None;
            }
            Some((length + 2, TEXT))
        }
        [b'n', b'u', b'l', b'l', ..] => Some((4, NULL)),
        [b't', b'r', b'u', b'e', ..] => Some((4, OTHER)),
        [b'f', b'a', b'l', b's', b'e', ..] => Some((5, OTHER)),
        _ => Some((number_length(bytes)?, NUMBER)),
    }
}

/// Returns the number of bytes before the first quote, backslash or control character.
#[inline(always)]
fn plain_text_length(bytes: &[u8]) -> usize {
    let (pieces, rest) = bytes.as_chunks::<16>();
    for (index, piece) in pieces.iter().enumerate() {
        let lanes = u8x16::from_array(*piece);
        let quotes = lanes.simd_eq(u8x16::splat(b'"'));
        let backslashes = lanes.simd_eq(u8x16::splat(b'\\'));
        let controls = lanes.min(u8x16::splat(0x1f)).simd_eq(lanes);
        let ends = (quotes | backslashes | controls).to_bitmask();
        if ends != 0 {
            return index * 16 + ends.trailing_zeros() as usize;
        }
    }
    pieces.len() * 16
        + rest
            .iter()
            .take_while(|byte| !matches!(byte, b'"' | b'\\' | ..=0x1f))
            .count()
}

/// Returns the length of the JSON number at the start of `bytes`, if there is one.
#[inline(always)]
fn number_length(bytes: &[u8]) -> Option<usize> {
    let sign_length = usize::from(*bytes.first()? == b'-');
    // JSON allows no further digit after a leading zero.
    let mut end = if *bytes.get(sign_length)? == b'0' {
        sign_length + 1
    } else {
        end_of_digits(bytes, sign_length)?
    };
    if bytes.get(end) == Some(&b'.') {
        end = end_of_digits(bytes, end + 1)?;
    }
    if matches!(bytes.get(end), Some(b'e' | b'E')) {
        let has_sign = matches!(bytes.get(end + 1), Some(b'+' | b'-'));
        end = end_of_digits(bytes, end + 1 + usize::from(has_sign))?;
    }
    Some(end)
}

/// Returns where the digits that begin at `start` end, or `None` if there is no digit there.
#[inline(always)]
fn end_of_digits(bytes: &[u8], start: usize) -> Option<usize> {
    let digits = bytes[start..]
        .iter()
        .take_while(|byte| byte.is_ascii_digit())
        .count();
    if digits == 0 {
        None
    } else {
        Some(start + digits)
    }
}
