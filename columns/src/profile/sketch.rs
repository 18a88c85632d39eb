//! A HyperLogLog sketch, which estimates the number of distinct values in a fixed, small amount of
//! memory.

use serde::{Deserialize, Serialize};

const INDEX_BITS: u32 = 8;
const REGISTERS: usize = 1 << INDEX_BITS;

/// Each register holds the highest rank among the hashes that fell into it. The rank of a hash is
/// its number of leading zeros, plus one. A sketch is stored as text, with one character for each
/// register.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(into = "String", from = "String")]
pub struct Sketch([u8; REGISTERS]);

impl Sketch {
    #[inline]
    pub fn insert(&mut self, hash: u64) {
        let register = &mut self.0[hash as usize % REGISTERS];
        // Few hashes raise their register, and this test skips the others without counting zeros or
        // storing anything.
        if hash <= u64::MAX.unbounded_shr((*register).into()) {
            *register = hash.leading_zeros() as u8 + 1;
        }
    }

    /// Makes this the sketch of the values of both.
    pub fn merge(&mut self, other: &Self) {
        for (rank, other_rank) in self.0.iter_mut().zip(other.0) {
            *rank = other_rank.max(*rank);
        }
    }

    /// Returns the approximate number of distinct hashes that were inserted.
    pub fn estimate(&self) -> u64 {
        const BIAS_CORRECTION: f64 = 0.7183;

        let registers = REGISTERS as f64;
        let inverse_sum: f64 = self.0.iter().map(|rank| 0.5_f64.powi((*rank).into())).sum();
        let raw = BIAS_CORRECTION * registers * registers / inverse_sum;

        // With few values, the share of empty registers gives a better estimate.
        let empty = self.0.iter().filter(|rank| **rank == 0).count() as f64;
        let estimate = if raw <= 2.5 * registers && empty > 0.0 {
            registers * (registers / empty).ln()
        } else {
            raw
        };
        estimate.round() as u64
    }
}

impl Default for Sketch {
    fn default() -> Self {
        Self([0; REGISTERS])
    }
}

impl From<Sketch> for String {
    fn from(sketch: Sketch) -> Self {
        sketch
            .0
            .iter()
            .map(|rank| char::from(b'0' + rank))
            .collect()
    }
}

impl From<String> for Sketch {
    fn from(text: String) -> Self {
        Self(std::array::from_fn(|register| {
            text.as_bytes()
                .get(register)
                .map_or(0, |byte| byte.saturating_sub(b'0').min(65))
        }))
    }
}

#[cfg(test)]
mod tests {
    use icelock_contracts::Cell;

    use super::*;
    use crate::cell_hash::hash;

    #[test]
    fn estimates_are_near_and_survive_storage_and_addition() {
        for count in [50, 700, 20_000, 300_000] {
            let mut numbers = Sketch::default();
            let mut texts = Sketch::default();
            (0..count).for_each(|number| numbers.insert(hash(Cell::Integer(number.into()))));
            (0..count)
                .for_each(|number| texts.insert(hash(Cell::Text(&format!("customer {number}")))));
            let mut both = Sketch::from(String::from(numbers.clone()));
            both.merge(&texts);
            for (sketch, expected) in [(numbers, count), (texts, count), (both, 2 * count)] {
                assert!(
                    (sketch.estimate() as f64 / f64::from(expected) - 1.0).abs() < 0.2,
                    "{} for {expected}",
                    sketch.estimate()
                );
            }
        }
    }
}
