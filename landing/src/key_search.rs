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

    /// Returns whether one of a delivery's files has each of the key's values somewhere in its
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

fn contains(mut content: impl Read, wanted: &[u8]) -> Result<bool> {
    const CHUNK_BYTES: u64 = 4 << 20;

    let mut window = Vec::new();
    while content
        .by_ref()
        .take(CHUNK_BYTES)
        .read_to_end(&mut window)?
        > 0
    {
        if memmem::find(&window, wanted).is_some() {
            return Ok(true);
        }
        // The value may begin in this chunk and end in the next.
        window.drain(..window.len().saturating_sub(wanted.len()));
    }
    Ok(false)
}
