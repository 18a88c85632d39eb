//! Builds the dictionary of one column chunk.

use std::hash::Hash;

use foldhash::HashMap;

/// A column's distinct values, numbered as they come.
#[derive(Default)]
pub struct Dictionary<V> {
    codes: HashMap<V, u32>,
    /// The values in the order of their codes, as a dictionary page has them.
    pub plain: Vec<u8>,
}

impl<V: Hash + Eq + Copy> Dictionary<V> {
    /// If a dictionary grows past this size, the sample misjudged the column, and its later pages
    /// are written plain.
    const MAX_BYTES: usize = 1 << 20;

    /// Returns the value's code. A new value gets the next code, and `write_plain` appends it to
    /// the dictionary page.
    #[inline(never)]
    pub fn code(&mut self, value: V, write_plain: impl FnOnce(V, &mut Vec<u8>)) -> u32 {
        let next_code = self.codes.len() as u32;
        *self.codes.entry(value).or_insert_with(|| {
            write_plain(value, &mut self.plain);
            next_code
        })
    }

    pub fn entries(&self) -> usize {
        self.codes.len()
    }

    pub fn values(&self) -> impl Iterator<Item = V> {
        self.codes.keys().copied()
    }

    pub fn has_room(&self) -> bool {
        self.plain.len() < Self::MAX_BYTES
    }
}
