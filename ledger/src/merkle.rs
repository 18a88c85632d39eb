//! The Merkle tree of RFC 6962, kept as the roots of its complete subtrees.

use icelock_base::Digest;

/// Enough of a tree to append to it and to compute its root.
#[derive(Debug, Clone, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Frontier {
    size: u64,
    /// The roots of the complete subtrees, largest first. There is one for each bit that is set in
    /// `size`.
    peaks: Vec<Digest>,
}

impl Frontier {
    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn push(&mut self, entry: &[u8]) {
        let mut peak = leaf(entry);
        // The new leaf merges with each subtree that has its size, just as a carry runs through a
        // binary number.
        for _ in 0..self.size.trailing_ones() {
            if let Some(left) = self.peaks.pop() {
                peak = parent(&left, &peak);
            }
        }
        self.peaks.push(peak);
        self.size += 1;
    }

    pub fn root(&self) -> Digest {
        let root = self
            .peaks
            .iter()
            .rev()
            .copied()
            .reduce(|right, left| parent(&left, &right));
        root.unwrap_or_else(|| Digest::of(""))
    }

    /// Returns whether the number of peaks fits the size. Without this check, a stored frontier
    /// could be replaced by its own root and still match a checkpoint.
    pub fn is_well_formed(&self) -> bool {
        self.peaks.len() == self.size.count_ones() as usize
    }
}

/// Returns the hash of the leaf that holds an entry.
pub fn leaf(entry: &[u8]) -> Digest {
    Digest::of_parts(&[&[0], entry])
}

/// Returns the root of the subtree with these leaves, the first of which is at the position
/// `first`.
///
/// `paths` holds some positions in this subtree, in ascending order. The audit path of each is
/// extended up to this root.
pub fn root_with_paths(leaves: &[Digest], first: u64, paths: &mut [(u64, Vec<Digest>)]) -> Digest {
    match leaves {
        [] => return Digest::of(""),
        [only] => return *only,
        _ => {}
    }

    let (left_leaves, right_leaves) = leaves.split_at(leaves.len().next_power_of_two() / 2);
    let middle = first + left_leaves.len() as u64;
    let paths_on_left = paths.partition_point(|(position, _)| *position < middle);
    let (left_paths, right_paths) = paths.split_at_mut(paths_on_left);

    let left_root = root_with_paths(left_leaves, first, left_paths);
    let right_root = root_with_paths(right_leaves, middle, right_paths);
    for (_, path) in left_paths {
        path.push(right_root);
    }
    for (_, path) in right_paths {
        path.push(left_root);
    }
    parent(&left_root, &right_root)
}

/// Returns the root to which an audit path leads in a tree of `size` leaves, or `None` if the path
/// does not fit the tree.
pub fn root_from_path(leaf: Digest, position: u64, size: u64, path: &[Digest]) -> Option<Digest> {
    let Some((sibling, lower_path)) = path.split_last() else {
        let is_whole_tree = size == 1 && position == 0;
        return if is_whole_tree { Some(leaf) } else { None };
    };
    if size <= 1 {
        return None;
    }

    let left_size = size.checked_next_power_of_two()? / 2;
    if position < left_size {
        let left_root = root_from_path(leaf, position, left_size, lower_path)?;
        Some(parent(&left_root, sibling))
    } else {
        let right_root = root_from_path(leaf, position - left_size, size - left_size, lower_path)?;
        Some(parent(sibling, &right_root))
    }
}

fn parent(left: &Digest, right: &Digest) -> Digest {
    Digest::of_parts(&[&[1], left.bytes(), right.bytes()])
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Computes the root by the RFC's own recursive definition.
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
            let leaves = Vec::from_iter(entries.iter().map(|entry| leaf(entry)));
            let mut paths =
                Vec::from_iter((0..u64::from(size)).map(|position| (position, Vec::new())));
            let root = root_with_paths(&leaves, 0, &mut paths);
            assert_eq!(root, tree_hash(&entries));

            for (position, path) in &paths {
                for (claimed, leaf) in (0_u64..).zip(&leaves) {
                    assert_eq!(
                        root_from_path(*leaf, *position, size.into(), path) == Some(root),
                        claimed == *position
                    );
                }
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
