//! Showing, away from the site, that entries are on its ledger.

use std::collections::BTreeSet;

use icelock_base::{Digest, Error, Result};
use serde::{Deserialize, Serialize};

use crate::read::parse_entry;
use crate::store::{Argument, damaged};
use crate::{Checkpoint, Recorded, Session, merkle};

const PAGE: u64 = 10_000;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Proved {
    /// The leaf's exact bytes.
    pub entry: String,
    /// RFC 6962's audit path, from the leaf up.
    pub path: Vec<Digest>,
}

impl Session<'_> {
    /// The entries at these positions, under the signed head. It hashes the whole log.
    pub fn prove(&mut self, positions: &BTreeSet<u64>) -> Result<(Checkpoint, Vec<Proved>)> {
        let ((_, head), mut leaves, mut entries) = (self.head()?, Vec::new(), Vec::new());
        for first in (0..head.size).step_by(PAGE as usize) {
            let sql = "SELECT body FROM entries WHERE position >= $1 AND position < $2 ORDER BY position";
            for (body,) in self
                .rows::<(String,)>(sql, vec![Argument::number(first), Argument::number(head.size.min(first + PAGE))])?
            {
                leaves.push(merkle::leaf(body.as_bytes()));
                entries.extend(positions.contains(&(leaves.len() as u64 - 1)).then_some(body));
            }
        }
        let mut paths = Vec::from_iter(positions.iter().map(|position| (*position, Vec::new())));
        if merkle::root_with_paths(&leaves, 0, &mut paths) != head.root || entries.len() != positions.len() {
            return Err(damaged("its entries are not those that were signed"));
        }
        Ok((head, entries.into_iter().zip(paths).map(|(entry, (_, path))| Proved { entry, path }).collect()))
    }
}

impl Proved {
    pub fn verify(&self, checkpoint: &Checkpoint) -> Result<Recorded> {
        let recorded = parse_entry(&self.entry)?;
        match merkle::root_from_path(
            merkle::leaf(self.entry.as_bytes()),
            recorded.position,
            checkpoint.size,
            &self.path,
        ) {
            Some(root) if root == checkpoint.root => Ok(recorded),
            _ => Err(Error::refused(format!(
                "entry {} is not in the ledger that the checkpoint signs",
                recorded.position
            ))),
        }
    }
}
