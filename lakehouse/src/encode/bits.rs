//! How Parquet packs dictionary codes and definition levels into bits.

/// A packed run of so many has a header of one byte, as in the files that most readers were tested on.
const LONGEST_PACKED_RUN: usize = 63 * 8;

#[inline(always)]
pub fn width_of(largest: u64) -> usize {
    (u64::BITS - largest.leading_zeros()) as usize
}

/// The hybrid of runs and packed bits. Shorter runs are left to the compressor.
#[inline(always)]
pub fn hybrid(values: &[u64], width: usize, out: &mut Vec<u8>) {
    let mut rest = values;
    while let Some(first) = rest.first() {
        let same = rest.iter().take_while(|value| *value == first).count();
        if same >= LONGEST_PACKED_RUN.min(rest.len()) {
            run(*first, same, width, out);
            rest = &rest[same..];
            continue;
        }
        let packed;
        (packed, rest) = rest.split_at(LONGEST_PACKED_RUN.min(rest.len()));
        varint((packed.len().div_ceil(8) << 1 | 1) as u64, out);
        let (groups, last) = packed.as_chunks();
        pack(groups, width, out);
        if !last.is_empty() {
            pack(&[std::array::from_fn(|at| last.get(at).copied().unwrap_or(0))], width, out);
        }
    }
}

pub fn run(value: u64, count: usize, width: usize, out: &mut Vec<u8>) {
    varint((count as u64) << 1, out);
    out.extend_from_slice(&value.to_le_bytes()[..width.div_ceil(8)]);
}

/// A dictionary's codes have at most 32 bits.
fn pack(groups: &[[u64; 8]], width: usize, out: &mut Vec<u8>) {
    macro_rules! each_width {
        ($($width:literal)*) => {
            match width {
                $($width => pack_as::<$width>(groups, out),)*
                _ => {}
            }
        };
    }
    each_width!(1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31 32);
}

/// With the width known to the compiler, every shift is a constant.
fn pack_as<const WIDTH: usize>(groups: &[[u64; 8]], out: &mut Vec<u8>) {
    let start = out.len();
    out.resize(start + groups.len() * WIDTH, 0);
    for (bytes, group) in out[start..].as_chunks_mut::<WIDTH>().0.iter_mut().zip(groups) {
        let mut words = [0_u64; 5];
        for (at, value) in group.iter().enumerate() {
            let (word, shift) = (at * WIDTH / 64, at * WIDTH % 64);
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

fn varint(mut number: u64, out: &mut Vec<u8>) {
    while number >= 0x80 {
        out.push(number as u8 | 0x80);
        number >>= 7;
    }
    out.push(number as u8);
}
