//! The Merkle tree of RFC 6962, kept as the roots of its complete subtrees.

use icelock_base::Digest;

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
        let mut peak = leaf(entry);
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

pub fn leaf(entry: &[u8]) -> Digest {
    Digest::of_parts(&[&[0], entry])
}

/// The root of `leaves`, which begin at position `first`. It adds to the audit path of each position among them.
pub fn root_with_paths(leaves: &[Digest], first: u64, paths: &mut [(u64, Vec<Digest>)]) -> Digest {
    let [_, _, ..] = leaves else { return leaves.first().copied().unwrap_or_else(|| Digest::of("")) };
    let (left, right) = leaves.split_at(leaves.len().next_power_of_two() / 2);
    let middle = first + left.len() as u64;
    let (in_left, in_right) = paths.split_at_mut(paths.partition_point(|(position, _)| *position < middle));
    let (left, right) = (root_with_paths(left, first, in_left), root_with_paths(right, middle, in_right));
    in_left.iter_mut().for_each(|(_, path)| path.push(right));
    in_right.iter_mut().for_each(|(_, path)| path.push(left));
    parent(&left, &right)
}

/// The root that an audit path leads to, in a tree of `size` leaves.
pub fn root_from_path(leaf: Digest, position: u64, size: u64, path: &[Digest]) -> Option<Digest> {
    let Some((sibling, below)) = path.split_last() else { return (size == 1 && position == 0).then_some(leaf) };
    let middle = Some(size.checked_next_power_of_two()? / 2).filter(|_| size > 1)?;
    match position.checked_sub(middle) {
        None => Some(parent(&root_from_path(leaf, position, middle, below)?, sibling)),
        Some(position) => Some(parent(sibling, &root_from_path(leaf, position, size - middle, below)?)),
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
    fn an_audit_path_proves_its_own_leaf_at_its_own_position() {
        for size in 1..20_u8 {
            let entries: Vec<Vec<u8>> = (0..size).map(|number| vec![number]).collect();
            let (leaves, mut paths) = (
                Vec::from_iter(entries.iter().map(|entry| leaf(entry))),
                Vec::from_iter((0..size.into()).map(|position| (position, Vec::new()))),
            );
            let root = root_with_paths(&leaves, 0, &mut paths);
            assert_eq!(root, tree_hash(&entries));
            for ((position, path), (claimed, leaf)) in
                paths.iter().flat_map(|path| (0..).zip(&leaves).map(move |leaf| (path, leaf)))
            {
                assert_eq!(root_from_path(*leaf, *position, size.into(), path) == Some(root), claimed == *position);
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
