//! Deciding what a transfer has to carry, given those that have left before it.

use std::path::Path;

use icelock_base::{Context, Error, FileDigest, Result, text};
use icelock_lakehouse::{TableTransaction, Transfer};
use icelock_ledger::{Kind, Request, RequestFilter, Session, State};
use icelock_site::TableName;

use crate::{Exporter, Sheet};

/// How much of a table a transfer carries.
#[derive(Clone, Copy, PartialEq)]
pub enum Extent {
    /// The whole table the first time, and after that what has changed.
    WhatIsNew,
    /// Every row of main, as an update that needs no earlier transfer.
    AllRows,
    /// The table with its history, whatever has left before.
    Whole,
}

/// A transfer's files, which lie in a scratch folder, and what its reviewers are told about them.
pub(crate) struct Cargo {
    pub description: Vec<u8>,
    pub data_files: Vec<FileDigest>,
    pub definition: String,
    pub summary: Sheet,
    pub has_history: bool,
}

impl Exporter<'_> {
    /// Writes a transfer's data files into `folder`.
    pub(crate) fn load_cargo(
        &self,
        transaction: &TableTransaction<'_>,
        destination: &str,
        extent: Extent,
        folder: &Path,
    ) -> Result<Cargo> {
        let name = &transaction.table.name;
        let last = last_transfer(&mut self.ledger.read()?, name, destination)?;
        let earlier = match (extent, last) {
            (Extent::Whole, _) | (Extent::WhatIsNew, None) => {
                return self.load_whole(transaction, folder);
            }
            (Extent::AllRows, _) => None,
            (Extent::WhatIsNew, Some(last)) => self
                .description_of(&last)?
                .map(|description| (last.id, description)),
        };
        let update = transaction.write_update(
            &self.site.name,
            earlier.as_ref().map(|(_, description)| description),
            folder,
        )?;

        let definition = match earlier {
            Some((id, _)) if update.new_rows + update.removed_rows == 0 => {
                return Err(Error::refused(format!(
                    "the rows of {name} have not changed since {id} left for {destination}"
                ))
                .hint("if that site has missed a transfer, add --all-rows"));
            }
            Some((id, _)) => format!("What has changed in the table {name} since {id}"),
            None => format!("Every row of the table {name}, without its history"),
        };
        let counts = [update.new_rows, update.removed_rows].map(text::thousands);
        Ok(Cargo {
            description: serde_json::to_vec(&update.description)
                .or_fault("cannot describe the update")?,
            data_files: update.files,
            definition,
            summary: Sheet::new(["rows sent", "rows removed"], [counts]),
            has_history: false,
        })
    }

    fn load_whole(&self, transaction: &TableTransaction<'_>, folder: &Path) -> Result<Cargo> {
        let (shipment, data_files) = transaction.write_shipment(&self.site.name, folder)?;
        let snapshots = transaction.table.history().into_iter().map(|snapshot| {
            [
                snapshot.id.to_string(),
                text::time(snapshot.time),
                snapshot.operation,
                text::or_blank(snapshot.total_rows),
            ]
        });
        Ok(Cargo {
            description: serde_json::to_vec(&shipment).or_fault("cannot describe the table")?,
            data_files,
            definition: format!("The table {}", transaction.table.name),
            summary: Sheet::new(["snapshot", "time", "operation", "rows"], snapshots),
            has_history: true,
        })
    }

    /// Returns the description that left with a transfer, if it lists the rows. One that a purge
    /// has erased does not, and the next update then has every row.
    fn description_of(&self, transfer: &Request) -> Result<Option<Transfer>> {
        let dossier = self.ledger.read()?.dossier(transfer)?;
        let Some(file) = dossier
            .export()
            .and_then(|export| export.table_files.first())
        else {
            return Ok(None);
        };
        let description = self
            .vault
            .find(&file.digest)?
            .map(|json| Transfer::parse(&json))
            .transpose()?;
        Ok(description.filter(Transfer::lists_rows))
    }
}

/// Returns the newest transfer of a table that has left for a destination.
pub(crate) fn last_transfer(
    session: &mut Session<'_>,
    table: &TableName,
    destination: &str,
) -> Result<Option<Request>> {
    let filter = RequestFilter {
        kind: Some(Kind::Export),
        channel: Some(destination.to_owned()),
        state: Some(State::Released),
        ..RequestFilter::default()
    };
    let released = session.requests(&filter)?.into_iter();
    Ok(released
        .filter(|request| request.is_exceptional() && request.has_table(table))
        .max_by_key(|request| request.id))
}
