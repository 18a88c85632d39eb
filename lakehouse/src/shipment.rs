//! A whole table, as it travels between sites.

use std::path::Path;

use icelock_base::{Context, Digest, FileDigest, Result, refuse_newer};
use icelock_site::TableName;
use serde::{Deserialize, Serialize};

use crate::{DataWriter, History, Table, TableTransaction};

const FORMAT: i64 = 1;

#[derive(Serialize, Deserialize)]
pub struct Shipment {
    format: i64,
    pub site: String,
    pub table: TableName,
    /// For each file of the history, the Parquet files that hold its rows.
    pub files: Vec<Vec<Digest>>,
    pub history: History,
}

impl Shipment {
    pub fn parse(json: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            format: i64,
        }
        let failed = "it does not describe a table";
        refuse_newer("it", serde_json::from_slice::<Versioned>(json).or_invalid(failed)?.format, FORMAT)?;
        serde_json::from_slice(json).or_invalid(failed)
    }
}

impl TableTransaction<'_> {
    /// Writes every data file anew under today's columns, so that nothing leaves of one that was dropped.
    /// The names of those that it gives are relative to `into`.
    pub fn ship(&self, site: &str, into: &Path) -> Result<(Shipment, Vec<FileDigest>)> {
        self.require_accounted()?;
        let (history, stored, mut read) = self.table.outline(true)?;
        read.extend(stored.iter().map(|file| self.table.file_name(file)));
        self.require_sound(&read)?;
        let (elsewhere, mut written) =
            (Table { files: icelock_store::Store::Folder(into.to_owned()), ..self.table.clone() }, Vec::new());
        for file in &stored {
            let mut writer = DataWriter::rewriting(&elsewhere, "leaving", into)?;
            self.table.read(file, |batch| writer.write_stored(batch))?;
            written.push(writer.finish_rewrite()?.digests);
        }
        let files = written.iter().map(|files| files.iter().map(|file| file.digest).collect()).collect();
        Ok((
            Shipment { format: FORMAT, site: site.to_owned(), table: self.table.name.clone(), files, history },
            written.concat(),
        ))
    }
}
