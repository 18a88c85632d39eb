//! The Merkle tree of RFC 6962, kept as the roots of its complete subtrees.

use icelock_trust::Digest;

/// Enough of a tree to append to it and to compute its root.
#[derive(Debug, Clone, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Frontier {
    size: u64,
    /// One for each bit that is set in `size`, largest subtree first.
    peaks: Vec<Digest>,
}

impl Frontier {
    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn push(&mut self, entry: &[u8]) {
        let mut peak = Digest::of_parts(&[&[0], entry]);
        for _ in 0..self.size.trailing_ones() {
            if let Some(left) = self.peaks.pop() {
                peak = parent(&left, &peak);
            }
        }
        self.peaks.push(peak);
        self.size += 1;
    }

    pub fn root(&self) -> Digest {
        self.peaks.iter().rev().copied().reduce(|right, left| parent(&left, &right)).unwrap_or_else(|| Digest::of(""))
    }

    /// Without this, a stored frontier could be replaced by its own root and still match a checkpoint.
    pub fn is_well_formed(&self) -> bool {
        self.peaks.len() == self.size.count_ones() as usize
    }
}

fn parent(left: &Digest, right: &Digest) -> Digest {
    Digest::of_parts(&[&[1], left.bytes(), right.bytes()])
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The RFC's own recursive definition.
    fn tree_hash(entries: &[Vec<u8>]) -> Digest {
        match entries {
            [] => Digest::of(""),
            [entry] => Digest::of([&[0], &entry[..]].concat()),
            _ => {
                let (left, right) = entries.split_at(entries.len().next_power_of_two() / 2);
                Digest::of([&[1][..], tree_hash(left).bytes(), tree_hash(right).bytes()].concat())
            }
        }
    }

    #[test]
    fn appending_agrees_with_the_definition_at_every_size() {
        let entries: Vec<Vec<u8>> = (0..70).map(|number| vec![number; number.into()]).collect();
        let mut frontier = Frontier::default();
        for size in 0..entries.len() {
            assert_eq!(frontier.root(), tree_hash(&entries[..size]), "size {size}");
            assert!(frontier.is_well_formed());
            frontier.push(&entries[size]);
        }
    }
}
