//! Looking at 64 bytes of text at once. In a mask, a bit stands for a byte, the first in the lowest.

use wide::u8x16;

#[inline(always)]
pub fn any_of<const N: usize>(piece: &[u8; 64], wanted: [u8; N]) -> u64 {
    let mut mask = 0;
    for quarter in piece.as_chunks::<16>().0.iter().rev() {
        let (lanes, mut found) = (u8x16::from_array(*quarter), u8x16::splat(0));
        for byte in wanted {
            found |= lanes.simd_eq(u8x16::splat(byte));
        }
        mask = mask << 16 | u64::from(found.to_bitmask());
    }
    mask
}

/// From each opening quote up to its closing one. `earlier` is the answer for the piece before.
#[inline(always)]
pub fn inside(mut quotes: u64, earlier: u64) -> u64 {
    for shift in [1, 2, 4, 8, 16, 32] {
        quotes ^= quotes << shift;
    }
    quotes ^ 0_u64.wrapping_sub(earlier >> 63)
}
