//! Searches 64 bytes of text at once. In a mask each bit stands for a byte, and the lowest bit for
//! the first byte.

use wide::u8x16;

/// Returns the mask of the bytes that equal one of `wanted`.
#[inline(always)]
pub fn any_of<const N: usize>(piece: &[u8; 64], wanted: [u8; N]) -> u64 {
    let mut mask = 0;
    for quarter in piece.as_chunks::<16>().0.iter().rev() {
        let lanes = u8x16::from_array(*quarter);
        let mut found = u8x16::splat(0);
        for byte in wanted {
            found |= lanes.simd_eq(u8x16::splat(byte));
        }
        mask = mask << 16 | u64::from(found.to_bitmask());
    }
    mask
}

/// Returns the mask of the bytes from each opening quote up to its closing quote. `previous` is the
/// result for the piece before.
#[inline(always)]
pub fn inside_quotes(mut quotes: u64, previous: u64) -> u64 {
    // A prefix XOR sets each bit at which the number of quotes so far is odd.
    for shift in [1, 2, 4, 8, 16, 32] {
        quotes ^= quotes << shift;
    }

    // If the previous piece ended inside quotes, every bit is inverted.
    quotes ^ 0_u64.wrapping_sub(previous >> 63)
}
