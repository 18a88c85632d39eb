//! HyperLogLog.

use serde::{Deserialize, Serialize};

const INDEX_BITS: u32 = 8;
const REGISTERS: usize = 1 << INDEX_BITS;

/// Stored as one character for each register.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(into = "String", from = "String")]
pub struct Sketch([u8; REGISTERS]);

impl Sketch {
    #[inline]
    pub fn see(&mut self, hash: u64) {
        let register = &mut self.0[hash as usize % REGISTERS];
        // Few hashes raise their register, and this finds the others without counting zeros or storing.
        if hash <= u64::MAX.unbounded_shr((*register).into()) {
            *register = hash.leading_zeros() as u8 + 1;
        }
    }

    pub fn add(&mut self, other: &Self) {
        self.0.iter_mut().zip(other.0).for_each(|(own, theirs)| *own = theirs.max(*own));
    }

    pub fn estimate(&self) -> u64 {
        let (size, empty) = (REGISTERS as f64, self.0.iter().filter(|rank| **rank == 0).count() as f64);
        let raw = 0.7183 * size * size / self.0.iter().map(|rank| 0.5_f64.powi((*rank).into())).sum::<f64>();
        (if raw <= 2.5 * size && empty > 0.0 { size * (size / empty).ln() } else { raw }).round() as u64
    }
}

impl Default for Sketch {
    fn default() -> Self {
        Self([0; REGISTERS])
    }
}

impl From<Sketch> for String {
    fn from(sketch: Sketch) -> Self {
        sketch.0.iter().map(|rank| char::from(b'0' + rank)).collect()
    }
}

impl From<String> for Sketch {
    fn from(text: String) -> Self {
        Self(std::array::from_fn(|register| {
            text.as_bytes().get(register).map_or(0, |byte| byte.saturating_sub(b'0').min(65))
        }))
    }
}

#[cfg(test)]
mod tests {
    use icelock_contracts::Cell;

    use super::*;
    use crate::hash::hash;

    #[test]
    fn estimates_are_near_and_survive_storage_and_addition() {
        for count in [50, 700, 20_000, 300_000] {
            let (mut numbers, mut texts) = (Sketch::default(), Sketch::default());
            (0..count).for_each(|number| numbers.see(hash(Cell::Integer(number.into()))));
            (0..count).for_each(|number| texts.see(hash(Cell::Text(&format!("customer {number}")))));
            let mut both = Sketch::from(String::from(numbers.clone()));
            both.add(&texts);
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
