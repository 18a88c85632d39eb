//! A quick hash of a cell. Sketches of it are stored and added up years later, so it is our own and never changes.

use icelock_contracts::Cell;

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
        Cell::Text(text) => of_bytes(text.as_bytes()),
        Cell::Bytes(bytes) => of_bytes(bytes),
    }
}

/// The ends are read as words that may overlap, so that no byte is handled by itself.
#[inline(always)]
fn of_bytes(bytes: &[u8]) -> u64 {
    let length = (bytes.len() as u64).wrapping_mul(0x2545_f491_4f6c_dd1d);
    let halves = bytes.first_chunk().zip(bytes.last_chunk());
    mix(match (bytes.last_chunk(), halves, bytes) {
        (Some(last), ..) => {
            let words = bytes[..bytes.len() - 1].as_chunks().0.iter();
            words.fold(length, |hash, word| mix(hash ^ u64::from_le_bytes(*word))) ^ u64::from_le_bytes(*last)
        }
        (_, Some((first, last)), _) => {
            length ^ (u64::from(u32::from_le_bytes(*first)) << 32 | u64::from(u32::from_le_bytes(*last)))
        }
        (.., []) => length,
        _ => length ^ u64::from(u32::from_le_bytes([bytes[0], bytes[bytes.len() / 2], bytes[bytes.len() - 1], 0])),
    })
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn every_byte_and_the_length_count() {
        let changed = |length| (0..=length).map(move |at| Vec::from_iter((0..length).map(|byte| u8::from(byte == at))));
        let all = Vec::from_iter((0..40).flat_map(changed));
        assert_eq!(HashSet::<u64>::from_iter(all.iter().map(|bytes| hash(Cell::Bytes(bytes)))).len(), all.len());
    }
}
