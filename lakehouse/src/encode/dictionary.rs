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
    /// Past this, the sample misjudged the column, and its later pages go without.
    const MOST_BYTES: usize = 1 << 20;

    #[inline(never)]
    pub fn code(&mut self, value: V, write: impl FnOnce(V, &mut Vec<u8>)) -> u32 {
        let next = self.codes.len() as u32;
        *self.codes.entry(value).or_insert_with(|| {
            write(value, &mut self.plain);
            next
        })
    }

    pub fn entries(&self) -> usize {
        self.codes.len()
    }

    pub fn values(&self) -> impl Iterator<Item = V> {
        self.codes.keys().copied()
    }

    pub fn has_room(&self) -> bool {
        self.plain.len() < Self::MOST_BYTES
    }
}
