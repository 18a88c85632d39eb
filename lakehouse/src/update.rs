//! A transfer that follows an earlier one, and brings the other site's copy up to date.
//!
//! It lists the identity of every row on the sender's main, and has only the rows that are new.
//! The receiver removes what the list lacks, and can tell from it whether a transfer was missed.

use std::path::Path;

use arrow::array::{AsArray, RecordBatch};
use icelock_base::{Digest, Error, FileDigest, Result};
use icelock_contracts::DELIVERY_COLUMN;
use icelock_site::TableName;
use icelock_store::Store;
use serde::{Deserialize, Serialize};

use crate::row_ids::RowIds;
use crate::shipment::UPDATE_FORMAT;
use crate::{DataWriter, StoredFile, Table, TableTransaction, Transfer, Written};

/// The description of an update.
#[derive(Serialize, Deserialize)]
pub struct Update {
    format: i64,
    /// The name of the site that sent it.
    pub site: String,
    pub table: TableName,
    /// The Parquet files that hold the new rows.
    pub files: Vec<Digest>,
    pub(crate) rows: RowIds,
}

/// The rows on the sender's main, by the identities that they have at the receiver.
#[derive(Clone, Serialize, Deserialize)]
pub struct SenderRows {
    /// What the origin of each of that site's rows begins with.
    prefix: String,
    ids: RowIds,
}

/// An update that is ready to leave.
pub struct WrittenUpdate {
    pub description: Update,
    pub files: Vec<FileDigest>,
    pub new_rows: u64,
    /// The number of rows that the earlier transfer had, and that main no longer has.
    pub removed_rows: u64,
}

impl Update {
    pub fn sender_rows(&self) -> SenderRows {
        let prefix = format!("{}:", self.site);
        let ids = self
            .rows
            .0
            .iter()
            .map(|(origin, records)| (format!("{prefix}{origin}"), records.clone()));
        SenderRows {
            ids: RowIds(ids.collect()),
            prefix,
        }
    }
}

impl SenderRows {
    /// Returns, for each row of a batch of main, whether it came from the sender and the sender no
    /// longer has it. Rows that came through the receiver's own gate always stay.
    pub(crate) fn find_gone(&self, batch: &RecordBatch) -> Vec<bool> {
        let origins = batch
            .column_by_name(DELIVERY_COLUMN)
            .and_then(|column| column.as_string_opt::<i32>());
        let is_senders =
            |row| origins.is_some_and(|origins| origins.value(row).starts_with(&self.prefix));
        let is_listed = self.ids.contains_each(batch).into_iter().enumerate();
        is_listed
            .map(|(row, is_listed)| !is_listed && is_senders(row))
            .collect()
    }
}

impl Table {
    /// Returns how many of the sender's rows are neither on main nor among the `delivered` ones.
    /// Returns `None` if a delivered row is there twice, or is not one of the sender's.
    pub fn count_missing(&self, sender: &SenderRows, delivered: &Written) -> Result<Option<u64>> {
        let Some(delivered) = self.row_ids_of(&delivered.files)? else {
            return Ok(None);
        };
        if !delivered.difference(&sender.ids).is_empty() {
            return Ok(None);
        }
        let on_main = self
            .row_ids_of(&self.live_files(self.main())?)?
            .unwrap_or_default();
        Ok(Some(
            sender.ids.difference(&delivered).difference(&on_main).len(),
        ))
    }

    /// Returns the identities of the rows in these files, or `None` unless each has its own.
    pub(crate) fn row_ids_of(&self, files: &[StoredFile]) -> Result<Option<RowIds>> {
        let mut all = RowIds::default();
        for file in files {
            match self.row_ids(file)? {
                Some(ids) => all.extend(&ids),
                None => return Ok(None),
            }
        }
        let rows: u64 = files.iter().map(StoredFile::rows).sum();
        Ok((all.len() == rows).then_some(all))
    }
}

impl TableTransaction<'_> {
    /// Writes the rows of main that `earlier` did not have into the folder `into`, under the
    /// present columns. Without an earlier transfer to compare with, that is every row.
    pub fn write_update(
        &self,
        site: &str,
        earlier: Option<&Transfer>,
        into: &Path,
    ) -> Result<WrittenUpdate> {
        self.require_as_recorded()?;
        let table = &self.table;

        self.verify_files(&table.metadata_files_of_main()?)?;
        let main_files = table.live_files(table.main())?;
        let Some(rows) = table.row_ids_of(&main_files)? else {
            return Err(Error::refused(format!(
                "the rows of {} cannot be told apart by their `_delivery` and `_record`",
                table.name
            ))
            .hint("send it with --whole, to a new table at the other site"));
        };
        let nothing = RowIds::default();
        let sent = earlier.and_then(Transfer::rows).unwrap_or(&nothing);
        let new = rows.difference(sent);

        let destination = Table {
            files: Store::Folder(into.to_owned()),
            ..table.clone()
        };
        let mut writer = DataWriter::rewriting(&destination, "leaving", into)?;
        for file in &main_files {
            if table
                .row_ids(file)?
                .is_some_and(|ids| ids.intersection(&new).is_empty())
            {
                continue;
            }
            self.verify_files(&[table.file_name(file)].into())?;
            table.read(file, |batch| {
                writer.write_selected(batch, new.contains_each(batch).into())
            })?;
        }
        let files = writer.finish_rewrite()?.digests;

        Ok(WrittenUpdate {
            new_rows: new.len(),
            removed_rows: sent.difference(&rows).len(),
            description: Update {
                format: UPDATE_FORMAT,
                site: site.to_owned(),
                table: table.name.clone(),
                files: files.iter().map(|file| file.digest).collect(),
                rows,
            },
            files,
        })
    }
}
