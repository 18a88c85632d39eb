//! Packs dictionary codes and definition levels into bits, as Parquet requires.

/// A packed run of this many values has a header of one byte, as in the files that most readers
/// were tested on.
const LONGEST_PACKED_RUN: usize = 63 * 8;

/// Returns the number of bits that values up to `largest` need.
#[inline(always)]
pub fn bit_width(largest: u64) -> usize {
    (u64::BITS - largest.leading_zeros()) as usize
}

/// Writes values of `width` bits in Parquet's hybrid of run-length encoding and bit packing. Only
/// long runs of one value are run-length encoded, and shorter ones are left to the compressor.
#[inline(always)]
pub fn write_hybrid(values: &[u64], width: usize, out: &mut Vec<u8>) {
    let mut rest = values;
    while let Some(first) = rest.first() {
        let packed_length = LONGEST_PACKED_RUN.min(rest.len());
        let repeats = rest.iter().take_while(|value| *value == first).count();
        if repeats >= packed_length {
            write_run(*first, repeats, width, out);
            rest = &rest[repeats..];
            continue;
        }

        let (packed, after) = rest.split_at(packed_length);
        rest = after;

        // The header counts groups of eight values, and its lowest bit marks the run as packed.
        write_varint((packed.len().div_ceil(8) << 1 | 1) as u64, out);
        let (groups, remainder) = packed.as_chunks();
        pack(groups, width, out);
        if !remainder.is_empty() {
            let padded: [u64; 8] =
                std::array::from_fn(|index| remainder.get(index).copied().unwrap_or(0));
            pack(&[padded], width, out);
        }
    }
}

/// Writes `count` repeats of one value as a single run.
pub fn write_run(value: u64, count: usize, width: usize, out: &mut Vec<u8>) {
    write_varint((count as u64) << 1, out);
    out.extend_from_slice(&value.to_le_bytes()[..width.div_ceil(8)]);
}

/// Packs groups of eight values. `width` is at most 32, which is all that a dictionary's codes
/// need.
fn pack(groups: &[[u64; 8]], width: usize, out: &mut Vec<u8>) {
    macro_rules! each_width {
        ($($width:literal)*) => {
            match width {
                $($width => pack_with_width::<$width>(groups, out),)*
                _ => {}
            }
        };
    }
    each_width!(1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31 32);
}

/// Packs each group into `WIDTH` bytes. The compiler knows the width, so every shift is a constant.
fn pack_with_width<const WIDTH: usize>(groups: &[[u64; 8]], out: &mut Vec<u8>) {
    let start = out.len();
    out.resize(start + groups.len() * WIDTH, 0);
    for (bytes, group) in out[start..]
        .as_chunks_mut::<WIDTH>()
        .0
        .iter_mut()
        .zip(groups)
    {
        let mut words = [0_u64; 5];
        for (index, value) in group.iter().enumerate() {
            let word = index * WIDTH / 64;
            let shift = index * WIDTH % 64;
            words[word] |= value << shift;
            if shift + WIDTH > 64 {
                words[word + 1] |= value >> (64 - shift);
            }
        }

        for (bytes, word) in bytes.chunks_mut(8).zip(words) {
            bytes.copy_from_slice(&word.to_le_bytes()[..bytes.len()]);
        }
    }
}

fn write_varint(mut number: u64, out: &mut Vec<u8>) {
    while number >= 0x80 {
        out.push(number as u8 | 0x80);
        number >>= 7;
    }
    out.push(number as u8);
}
