//! Remembering an answer for each of a column's few values, at less cost than a hash map's.

use arrow::array::StringArray;

/// The last answer for each slot. A value whose slot another has taken is asked for again.
pub struct Recent<K>(Box<[Option<(K, u32)>]>);

/// A text of up to 23 bytes and its length, which compares without a loop.
#[derive(Clone, Copy, Eq)]
pub struct ShortText([u64; 3]);

pub trait Slotted: Copy + Eq {
    fn folded(self) -> u64;
}

impl<K: Slotted> Recent<K> {
    const MOST_SLOTS: usize = 4096;

    pub fn new(rows: usize) -> Self {
        Self(vec![None; rows.next_power_of_two().min(Self::MOST_SLOTS)].into())
    }

    #[inline(always)]
    pub fn or_ask(&mut self, key: K, ask: impl FnOnce() -> u32) -> u32 {
        // The golden ratio spreads neighbouring numbers evenly.
        let spread = key.folded().wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - Self::MOST_SLOTS.ilog2());
        match &mut self.0[spread as usize & (self.0.len() - 1)] {
            Some((known, answer)) if *known == key => *answer,
            slot => slot.insert((key, ask())).1,
        }
    }
}

impl Recent<ShortText> {
    /// For the text in this row.
    #[inline(always)]
    pub fn or_ask_about(&mut self, texts: &StringArray, row: usize, ask: impl FnOnce() -> u32) -> u32 {
        let (start, end) = (texts.value_offsets()[row] as usize, texts.value_offsets()[row + 1] as usize);
        match ShortText::at_start_of(&texts.value_data()[start..], end - start) {
            Some(key) => self.or_ask(key, ask),
            None => ask(),
        }
    }
}

impl ShortText {
    const BYTES: usize = 24;
    const MASKS: [[u64; 3]; Self::BYTES] = {
        let (mut masks, mut length) = ([[0; 3]; Self::BYTES], 1);
        while length < Self::BYTES {
            masks[length] = masks[length - 1];
            masks[length][(length - 1) / 8] |= 0xff << ((length - 1) % 8 * 8);
            length += 1;
        }
        masks
    };

    /// `None` also near the end of `bytes`, where whole words cannot be read.
    #[inline(always)]
    fn at_start_of(bytes: &[u8], length: usize) -> Option<Self> {
        let (masks, words) = (Self::MASKS.get(length)?, bytes.first_chunk::<{ Self::BYTES }>()?.as_chunks::<8>().0);
        let word = |at: usize| u64::from_le_bytes(words[at]) & masks[at];
        Some(Self([word(0), word(1), word(2) | (length as u64) << 56]))
    }
}

impl PartialEq for ShortText {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        (self.0[0] ^ other.0[0]) | (self.0[1] ^ other.0[1]) | (self.0[2] ^ other.0[2]) == 0
    }
}

impl Slotted for ShortText {
    #[inline(always)]
    fn folded(self) -> u64 {
        let folded = self.0[0] ^ self.0[1].rotate_left(21) ^ self.0[2].rotate_left(43);
        folded ^ folded >> 32
    }
}

impl Slotted for i64 {
    #[inline(always)]
    fn folded(self) -> u64 {
        self.cast_unsigned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn texts_that_differ_in_one_byte_or_in_length_keep_their_own_answers() {
        let changed = |length| {
            (0..=length).map(move |at| String::from_iter((0..length).map(|n| ['\0', 'a'][usize::from(n == at)])))
        };
        let distinct = Vec::from_iter((0..30).flat_map(changed));
        let texts = StringArray::from_iter_values(distinct.iter().flat_map(|text| [text, text]));
        for slots in [1, 4096] {
            let (mut recent, mut asked) = (Recent::new(slots), 0);
            for row in 0..texts.value_offsets().len() - 1 {
                let answer = recent.or_ask_about(&texts, row, || {
                    asked += 1;
                    row as u32 / 2
                });
                assert_eq!(answer, row as u32 / 2);
            }
            let long = distinct.iter().filter(|text| text.len() >= ShortText::BYTES).count();
            assert_eq!(asked, distinct.len() + long);
        }
    }
}
