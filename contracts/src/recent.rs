//! Caches a result for each of a column's few distinct values, at less cost than a hash map.

use arrow::array::StringArray;

/// A direct-mapped cache. Each key belongs to one slot, which holds the last result that was
/// computed for it. If another key has taken the slot since, the result is computed again.
pub struct RecentCache<K> {
    /// The number of slots is a power of two.
    slots: Box<[Option<(K, u32)>]>,
}

/// A text of up to 23 bytes, packed with its length into three words so that it compares without a
/// loop.
#[derive(Clone, Copy, Eq)]
pub struct ShortText([u64; 3]);

/// A type that can be the key of the cache.
pub trait CacheKey: Copy + Eq {
    /// Folds the key into one word, from which its slot is chosen.
    fn fold_to_word(self) -> u64;
}

impl<K: CacheKey> RecentCache<K> {
    const MAX_SLOTS: usize = 4096;

    /// Creates a cache that is sized for a column of so many rows.
    pub fn new(rows: usize) -> Self {
        Self {
            slots: vec![None; rows.next_power_of_two().min(Self::MAX_SLOTS)].into(),
        }
    }

    /// Returns the cached result for `key`, or computes and caches it.
    #[inline(always)]
    pub fn get_or_compute(&mut self, key: K, compute: impl FnOnce() -> u32) -> u32 {
        // Multiplying by the golden ratio spreads neighbouring numbers evenly.
        let hash = key.fold_to_word().wrapping_mul(0x9e37_79b9_7f4a_7c15)
            >> (64 - Self::MAX_SLOTS.ilog2());
        let index = hash as usize & (self.slots.len() - 1);
        match &mut self.slots[index] {
            Some((cached_key, result)) if *cached_key == key => *result,
            slot => {
                let result = compute();
                *slot = Some((key, result));
                result
            }
        }
    }
}

impl RecentCache<ShortText> {
    /// Returns the cached result for the text in `row`, or computes it. The result for a long text
    /// is never cached.
    #[inline(always)]
    pub fn get_or_compute_for_row(
        &mut self,
        texts: &StringArray,
        row: usize,
        compute: impl FnOnce() -> u32,
    ) -> u32 {
        let start = texts.value_offsets()[row] as usize;
        let end = texts.value_offsets()[row + 1] as usize;
        match ShortText::at_start_of(&texts.value_data()[start..], end - start) {
            Some(key) => self.get_or_compute(key, compute),
            None => compute(),
        }
    }
}

impl ShortText {
    const BYTES: usize = 24;
    /// The masks that keep the first bytes of three words, indexed by the number of bytes to keep.
    const MASKS: [[u64; 3]; Self::BYTES] = {
        let mut masks = [[0; 3]; Self::BYTES];
        let mut length = 1;
        while length < Self::BYTES {
            masks[length] = masks[length - 1];
            masks[length][(length - 1) / 8] |= 0xff << ((length - 1) % 8 * 8);
            length += 1;
        }
        masks
    };

    /// Packs the first `length` of `bytes`. Returns `None` if the text is too long, and also if
    /// `bytes` ends so soon that three whole words cannot be read.
    #[inline(always)]
    fn at_start_of(bytes: &[u8], length: usize) -> Option<Self> {
        let masks = Self::MASKS.get(length)?;
        let (words, _) = bytes.first_chunk::<{ Self::BYTES }>()?.as_chunks::<8>();
        let word = |at: usize| u64::from_le_bytes(words[at]) & masks[at];
        // The last byte holds the length.
        Some(Self([word(0), word(1), word(2) | ((length as u64) << 56)]))
    }
}

impl PartialEq for ShortText {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        let differing_bits =
            (self.0[0] ^ other.0[0]) | (self.0[1] ^ other.0[1]) | (self.0[2] ^ other.0[2]);
        differing_bits == 0
    }
}

impl CacheKey for ShortText {
    #[inline(always)]
    fn fold_to_word(self) -> u64 {
        let folded = self.0[0] ^ self.0[1].rotate_left(21) ^ self.0[2].rotate_left(43);
        folded ^ (folded >> 32)
    }
}

impl CacheKey for i64 {
    #[inline(always)]
    fn fold_to_word(self) -> u64 {
        self.cast_unsigned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn texts_that_differ_in_one_byte_or_in_length_keep_their_own_answers() {
        let changed = |length| {
            (0..=length).map(move |at| {
                String::from_iter((0..length).map(|n| ['\0', 'a'][usize::from(n == at)]))
            })
        };
        let distinct = Vec::from_iter((0..30).flat_map(changed));
        let texts = StringArray::from_iter_values(distinct.iter().flat_map(|text| [text, text]));
        for slots in [1, 4096] {
            let mut recent = RecentCache::new(slots);
            let mut asked = 0;
            for row in 0..texts.value_offsets().len() - 1 {
                let answer = recent.get_or_compute_for_row(&texts, row, || {
                    asked += 1;
                    row as u32 / 2
                });
                assert_eq!(answer, row as u32 / 2);
            }
            let long = distinct
                .iter()
                .filter(|text| text.len() >= ShortText::BYTES)
                .count();
            assert_eq!(asked, distinct.len() + long);
        }
    }
}
