//! Spreading a delivery's files over several discs.

use icelock_base::{Error, Result, text};

/// A stretch of one file, and the disc that it goes on.
#[derive(Debug, PartialEq)]
pub(super) struct Piece {
    /// The disc's number, counting from 1.
    pub disc: u64,
    pub bytes: u64,
}

const MAX_DISCS: u64 = 999;

/// Returns the pieces of each file. A file is cut only if it is larger than a disc.
pub(super) fn spread(sizes: &[u64], disc_size: u64) -> Result<Vec<Vec<Piece>>> {
    // Each disc also has the manifest, with a line for each piece, and its signature.
    let total: u64 = sizes.iter().sum();
    let lines = 2 * (sizes.len() as u64 + total / disc_size.max(1) + 1);
    let capacity = disc_size.saturating_sub(4096 + lines.saturating_mul(350));
    if capacity < disc_size / 2 || total / capacity.max(1) >= MAX_DISCS {
        let problem = format!(
            "discs of {} are too small for these files",
            text::counted(disc_size, "byte")
        );
        return Err(Error::invalid(problem).hint("give a size such as 4GB"));
    }

    let (mut disc, mut free) = (1, capacity);
    let mut spread = Vec::new();
    for &size in sizes {
        let mut pieces = Vec::new();
        let mut left = size;
        loop {
            let needed = if size <= capacity { size } else { 1 };
            if free < needed {
                disc += 1;
                free = capacity;
            }
            let bytes = left.min(free);
            pieces.push(Piece { disc, bytes });
            free -= bytes;
            left -= bytes;
            if left == 0 {
                break;
            }
        }
        spread.push(pieces);
    }
    Ok(spread)
}
