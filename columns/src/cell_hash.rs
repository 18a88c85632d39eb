//! A quick hash of a cell. Sketches that are built from it are stored, and are merged years later,
//! so the hash is our own and must never change.

use arrow::array::ArrayRef;
use icelock_base::Result;
use icelock_contracts::{Cell, each_cell};

/// Scrambles the bits of a word.
#[inline]
pub fn mix(value: u64) -> u64 {
    let value = (value ^ (value >> 32) ^ 0x9e37_79b9_7f4a_7c15).wrapping_mul(0xd6e8_feb8_6659_fd93);
    let value = (value ^ (value >> 32)).wrapping_mul(0xd6e8_feb8_6659_fd93);
    value ^ (value >> 32)
}

#[inline(always)]
pub fn hash(cell: Cell<'_>) -> u64 {
    match cell {
        Cell::Integer(number) => mix(number as u64 ^ ((number >> 64) as u64).wrapping_mul(31)),
        Cell::Float(number) => mix(number.to_bits()),
        Cell::Text(text) => hash_bytes(text.as_bytes()),
        Cell::Bytes(bytes) => hash_bytes(bytes),
    }
}

/// Returns the hash of each row's values in the columns of a key. A row in which they are all null
/// has no key. Widening a column's type changes no hash.
pub fn key_hashes(columns: &[ArrayRef]) -> Result<Vec<Option<u64>>> {
    let rows = columns.first().map_or(0, |column| column.len());
    let mut hashes = vec![None::<u64>; rows];
    for (position, column) in columns.iter().enumerate() {
        each_cell(column, |row, cell| {
            let so_far = mix(hashes[row].unwrap_or(0) ^ position as u64);
            hashes[row] = Some(so_far.wrapping_add(hash(normalise_float(cell))));
        })?;
    }
    Ok(hashes)
}

/// Maps both zeros and every NaN to one value, because floats that a query might take for equal
/// must have one hash.
fn normalise_float(cell: Cell<'_>) -> Cell<'_> {
    match cell {
        Cell::Float(number) if number == 0.0 || number.is_nan() => Cell::Float(0.0),
        other => other,
    }
}

/// Hashes bytes a word at a time. The last word may overlap the one before it, so that no byte is
/// handled by itself.
#[inline(always)]
fn hash_bytes(bytes: &[u8]) -> u64 {
    let seed = (bytes.len() as u64).wrapping_mul(0x2545_f491_4f6c_dd1d);

    let combined = if let Some(last) = bytes.last_chunk::<8>() {
        let (words, _) = bytes[..bytes.len() - 1].as_chunks::<8>();
        let hash = words
            .iter()
            .fold(seed, |hash, word| mix(hash ^ u64::from_le_bytes(*word)));
        hash ^ u64::from_le_bytes(*last)
    } else if let Some(first) = bytes.first_chunk::<4>()
        && let Some(last) = bytes.last_chunk::<4>()
    {
        let high = u64::from(u32::from_le_bytes(*first));
        let low = u64::from(u32::from_le_bytes(*last));
        seed ^ ((high << 32) | low)
    } else if bytes.is_empty() {
        seed
    } else {
        // With at most three bytes, the first, the middle and the last are all of them.
        let word = [bytes[0], bytes[bytes.len() / 2], bytes[bytes.len() - 1], 0];
        seed ^ u64::from(u32::from_le_bytes(word))
    };
    mix(combined)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn every_byte_and_the_length_count() {
        let changed = |length| {
            (0..=length).map(move |at| Vec::from_iter((0..length).map(|byte| u8::from(byte == at))))
        };
        let all = Vec::from_iter((0..40).flat_map(changed));
        assert_eq!(
            HashSet::<u64>::from_iter(all.iter().map(|bytes| hash(Cell::Bytes(bytes)))).len(),
            all.len()
        );
    }
}
