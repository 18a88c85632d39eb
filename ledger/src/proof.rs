//! Showing, away from the site, that entries are on its ledger.

use std::collections::BTreeSet;

use icelock_base::{Digest, Error, Result};
use serde::{Deserialize, Serialize};

use crate::entry::parse_entry;
use crate::store::{Argument, damaged};
use crate::{Checkpoint, Recorded, Session, merkle};

const ENTRIES_PER_PAGE: u64 = 10_000;

/// An entry together with its inclusion proof.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ProvedEntry {
    /// The leaf's exact bytes.
    pub entry: String,
    /// RFC 6962's audit path, from the leaf up.
    pub path: Vec<Digest>,
}

impl Session<'_> {
    /// Returns the signed head, and the entries at these positions with their proofs. This hashes
    /// the whole log.
    pub fn prove(&mut self, positions: &BTreeSet<u64>) -> Result<(Checkpoint, Vec<ProvedEntry>)> {
        let (_, head) = self.head()?;

        let mut leaves = Vec::new();
        let mut entries = Vec::new();
        for start in (0..head.size).step_by(ENTRIES_PER_PAGE as usize) {
            let end = head.size.min(start + ENTRIES_PER_PAGE);
            let sql =
                "SELECT body FROM entries WHERE position >= $1 AND position < $2 ORDER BY position";
            for (body,) in
                self.rows::<(String,)>(sql, vec![Argument::number(start), Argument::number(end)])?
            {
                let position = leaves.len() as u64;
                leaves.push(merkle::leaf(body.as_bytes()));
                if positions.contains(&position) {
                    entries.push(body);
                }
            }
        }

        let mut paths = Vec::from_iter(positions.iter().map(|position| (*position, Vec::new())));
        let root = merkle::root_with_paths(&leaves, 0, &mut paths);
        if root != head.root || entries.len() != positions.len() {
            return Err(damaged("its entries are not those that were signed"));
        }

        let proved = entries
            .into_iter()
            .zip(paths)
            .map(|(entry, (_, path))| ProvedEntry { entry, path });
        Ok((head, proved.collect()))
    }
}

impl ProvedEntry {
    /// Returns the entry, provided that its audit path leads to the checkpoint's root.
    pub fn verify(&self, checkpoint: &Checkpoint) -> Result<Recorded> {
        let recorded = parse_entry(&self.entry)?;
        let leaf = merkle::leaf(self.entry.as_bytes());
        let root = merkle::root_from_path(leaf, recorded.position, checkpoint.size, &self.path);
        if root != Some(checkpoint.root) {
            let problem = format!(
                "entry {} is not in the ledger that the checkpoint signs",
                recorded.position
            );
            return Err(Error::refused(problem));
        }
        Ok(recorded)
    }
}
