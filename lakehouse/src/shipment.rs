//! Describes a whole table as it travels between sites in a transfer, and writes the data files
//! that travel with it.

use std::path::Path;

use icelock_base::{Context, Digest, FileDigest, Result, refuse_newer};
use icelock_site::TableName;
use icelock_store::Store;
use serde::{Deserialize, Serialize};

use crate::history::{HistoryScope, HistoryWithFiles};
use crate::{DataWriter, History, Table, TableTransaction};

const FORMAT_VERSION: i64 = 1;

/// The description of a transferred table.
#[derive(Serialize, Deserialize)]
pub struct Shipment {
    format: i64,
    /// The name of the site that sent the table.
    pub site: String,
    pub table: TableName,
    /// For each data file of the history, the digests of the Parquet files that hold its rows.
    pub files: Vec<Vec<Digest>>,
    pub history: History,
}

impl Shipment {
    /// Parses a description. Fails if a later icelock wrote it in a format that this one does not
    /// know.
    pub fn parse(json: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            format: i64,
        }

        let failed = "it does not describe a table";
        let versioned: Versioned = serde_json::from_slice(json).or_invalid(failed)?;
        refuse_newer("it", versioned.format, FORMAT_VERSION)?;
        serde_json::from_slice(json).or_invalid(failed)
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
                format: FORMAT_VERSION,
                site: site.to_owned(),
                table,
                files,
                history,
            },
            new_files,
        ))
    }
}
