//! Describes a whole table as it travels between sites in a transfer, and writes the data files
//! that travel with it.

use std::collections::BTreeSet;
use std::path::Path;

use icelock_base::{Context, Digest, FileDigest, Result, refuse_newer};
use icelock_site::TableName;
use icelock_store::Store;
use serde::{Deserialize, Serialize};

use crate::history::{HistoryScope, HistoryWithFiles};
use crate::row_ids::RowIds;
use crate::{DataWriter, History, Table, TableTransaction, Update};

/// A whole table keeps the first format, so that any version of icelock can receive it.
const WHOLE_FORMAT: i64 = 1;
pub(crate) const UPDATE_FORMAT: i64 = 2;

/// The description that travels with a transfer.
pub enum Transfer {
    Whole(Shipment),
    Update(Update),
}

/// The description of a whole table.
#[derive(Serialize, Deserialize)]
pub struct Shipment {
    format: i64,
    /// The name of the site that sent the table.
    pub site: String,
    pub table: TableName,
    /// For each data file of the history, the digests of the Parquet files that hold its rows.
    pub files: Vec<Vec<Digest>>,
    pub history: History,
    /// The rows on main, with which the next update is compared.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    rows: Option<RowIds>,
}

impl Transfer {
    /// Parses a description. Fails if a later icelock wrote it in a format that this one does not
    /// know.
    pub fn parse(json: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            format: i64,
        }

        let failed = "it does not describe a table";
        let versioned: Versioned = serde_json::from_slice(json).or_invalid(failed)?;
        refuse_newer("it", versioned.format, UPDATE_FORMAT)?;
        let transfer = match versioned.format {
            UPDATE_FORMAT => serde_json::from_slice(json).map(Self::Update),
            _ => serde_json::from_slice(json).map(Self::Whole),
        };
        transfer.or_invalid(failed)
    }

    /// Returns the name of the site that sent it.
    pub fn site(&self) -> &str {
        match self {
            Self::Whole(shipment) => &shipment.site,
            Self::Update(update) => &update.site,
        }
    }

    /// Returns the digests of the data files that must come with it.
    pub fn files(&self) -> BTreeSet<Digest> {
        match self {
            Self::Whole(shipment) => shipment.files.iter().flatten().copied().collect(),
            Self::Update(update) => update.files.iter().copied().collect(),
        }
    }

    pub fn lists_rows(&self) -> bool {
        self.rows().is_some()
    }

    pub(crate) fn rows(&self) -> Option<&RowIds> {
        match self {
            Self::Whole(shipment) => shipment.rows.as_ref(),
            Self::Update(update) => Some(&update.rows),
        }
    }
}

impl TableTransaction<'_> {
    /// Prepares a transfer of the table in the folder `into`. Every data file is written again
    /// under the present columns, so that no value of a dropped column leaves the site.
    ///
    /// Returns the table's description and the new files, whose names are relative to `into`.
    pub fn write_shipment(&self, site: &str, into: &Path) -> Result<(Shipment, Vec<FileDigest>)> {
        self.require_as_recorded()?;
        let HistoryWithFiles {
            history,
            data_files,
            metadata_files,
        } = self.table.read_history(HistoryScope::ForTransfer)?;
        let mut source_files = metadata_files;
        source_files.extend(data_files.iter().map(|file| self.table.file_name(file)));
        self.verify_files(&source_files)?;

        let destination = Table {
            files: Store::Folder(into.to_owned()),
            ..self.table.clone()
        };
        let mut files: Vec<Vec<Digest>> = Vec::new();
        let mut new_files = Vec::new();
        for file in &data_files {
            let mut writer = DataWriter::rewriting(&destination, "leaving", into)?;
            self.table.read(file, |batch| writer.write_stored(batch))?;
            let copies = writer.finish_rewrite()?.digests;
            files.push(copies.iter().map(|copy| copy.digest).collect());
            new_files.extend(copies);
        }

        let table = self.table.name.clone();
        Ok((
            Shipment {
                format: WHOLE_FORMAT,
                site: site.to_owned(),
                table,
                files,
                history,
                rows: self
                    .table
                    .row_ids_of(&self.table.live_files(self.table.main())?)?,
            },
            new_files,
        ))
    }
}
