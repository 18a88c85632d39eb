//! Searching a delivery's originals for the rows of one key.

use std::io::Read;

use icelock_base::{ErrorKind, Result};
use icelock_contracts::Leniency;
use icelock_lakehouse::{RowKey, Table};
use icelock_ledger::Request;
use icelock_validators::Inspector;
use memchr::memmem;

use crate::Landing;
use crate::reread::leniency_of;

/// Whether a delivery's originals have a key.
#[derive(Clone, Copy, PartialEq)]
pub enum KeySearch {
    Found,
    Absent,
    /// Not every row could be read, and the key is neither in those that could nor in the bytes.
    Unknown,
}

impl Landing<'_> {
    /// Reads a delivery's files again, in the sandbox. `delivery` is the request for this table.
    pub fn search_for_key(
        &self,
        delivery: &Request,
        table: &Table,
        key: &RowKey,
    ) -> Result<KeySearch> {
        let among_rows = match self.search_rows(delivery, table, key) {
            Err(obstacle) if obstacle.kind != ErrorKind::Fault => KeySearch::Unknown,
            searched => searched?,
        };
        if among_rows == KeySearch::Unknown && self.spells_out_key(delivery, key)? {
            return Ok(KeySearch::Found);
        }
        Ok(among_rows)
    }

    /// Returns whether one of a delivery's files has each of the key's values as a word in its
    /// bytes. The files are not parsed, so they need not be authenticated.
    pub fn spells_out_key(&self, delivery: &Request, key: &RowKey) -> Result<bool> {
        for file in self.originals(delivery)? {
            let mut has_all = true;
            for part in &key.parts {
                has_all = has_all
                    && match self.vault.store().open(&icelock_site::Vault::name(&file))? {
                        Some(content) => contains(content, part.value.as_bytes())?,
                        None => false,
                    };
            }
            if has_all {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn search_rows(&self, delivery: &Request, table: &Table, key: &RowKey) -> Result<KeySearch> {
        let dossier = self.ledger.read()?.dossier(delivery)?;
        // Without a contract on record, the files never got as far as a parser, and may not be fit
        // for one.
        let Some(import) = dossier.import().filter(|import| import.contract.is_some()) else {
            return Ok(KeySearch::Unknown);
        };
        if !import.has_files() {
            return Ok(KeySearch::Absent);
        }
        let scratch = self.site.layout.scratch();
        let inspector = Inspector::plain(&self.site.inspection, &scratch, self.monitor);
        let Ok(fetched) = self.fetch(import, &inspector)? else {
            return Ok(KeySearch::Unknown);
        };

        for contract in self.contracts_to_try(delivery, &dossier)? {
            let contract = match import.transferred_from {
                Some(_) => contract.for_stored_rows(),
                None => contract.with_leniency(Leniency {
                    sets_rows_aside: true,
                    ..leniency_of(import)
                }),
            };
            let mut is_found = false;
            let inspection =
                inspector.inspect(&fetched.files_of(import), Some(&contract), |batch| {
                    is_found |= key.is_in(table, &batch)?.count_set_bits() > 0;
                    Ok(())
                })?;
            if is_found {
                return Ok(KeySearch::Found);
            }
            if inspection.rows.is_some() && inspection.rejections.rows.is_empty() {
                return Ok(KeySearch::Absent);
            }
        }
        Ok(KeySearch::Unknown)
    }
}

/// Returns whether `word` stands in `text`, other than as part of a longer word or number.
pub fn has_word(text: &[u8], word: &[u8]) -> bool {
    has_enclosed_word(&[b" ", text, b" "].concat(), word)
}

/// Works like [`has_word`], but finds only a word that has a byte on either side of it.
fn has_enclosed_word(text: &[u8], word: &[u8]) -> bool {
    let is_boundary = |at: Option<usize>| {
        at.and_then(|at| text.get(at))
            .is_some_and(|byte| !byte.is_ascii_alphanumeric())
    };
    memmem::find_iter(text, word)
        .any(|start| is_boundary(start.checked_sub(1)) && is_boundary(Some(start + word.len())))
}

fn contains(content: impl Read, word: &[u8]) -> Result<bool> {
    const CHUNK_BYTES: u64 = 4 << 20;

    let mut content = b" ".chain(content).chain(&b" "[..]);
    let mut window = Vec::new();
    while content
        .by_ref()
        .take(CHUNK_BYTES)
        .read_to_end(&mut window)?
        > 0
    {
        if has_enclosed_word(&window, word) {
            return Ok(true);
        }
        // The word may begin in this chunk and end in the next.
        window.drain(..window.len().saturating_sub(word.len() + 1));
    }
    Ok(false)
}

#[cfg(test)]
mod tests {
    use super::contains;

    #[test]
    fn a_key_is_not_found_inside_a_longer_number_even_across_chunks() {
        for padding in (4 << 20) - 6..(4 << 20) + 2 {
            let file = |text: &str| [vec![b','; padding], text.into()].concat();
            assert!(contains(&file("42")[..], b"42").unwrap());
            assert!(!contains(&file("142,420")[..], b"42").unwrap());
        }
    }
}
