//! Removing the data files and the branch of a delivery that was not staged in the end, or was
//! given up.

use icelock_base::{Error, Result};
use icelock_lakehouse::FilesInUse;
use icelock_ledger::{Intent, Kind, Request, RequestId, Transaction};
use icelock_site::TableName;
use serde::{Deserialize, Serialize};

use crate::Landing;

/// Files in the warehouse that must be removed, unless their request becomes pending.
#[derive(Serialize, Deserialize)]
pub struct StagedFiles {
    table: TableName,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    more_tables: Vec<TableName>,
    /// The folder under each table's `data/` that holds the files.
    pub folder: String,
}

impl StagedFiles {
    pub fn new(request: &Request, folder: String) -> Result<Self> {
        let mut tables = request.tables().cloned();
        let table = tables
            .next()
            .ok_or_else(|| Error::fault(format!("{} has no table", request.id)))?;
        Ok(Self {
            table,
            more_tables: tables.collect(),
            folder,
        })
    }

    fn tables(&self) -> impl Iterator<Item = &TableName> {
        std::iter::once(&self.table).chain(&self.more_tables)
    }
}

impl Intent for StagedFiles {
    const KIND: &'static str = "staged_files";
}

impl Landing<'_> {
    /// Notes, in the transaction that ends a request, that its staged files are to be removed.
    pub fn give_up_staged(
        &self,
        transaction: &mut Transaction<'_>,
        request: &Request,
    ) -> Result<()> {
        let dossier = transaction.dossier(request)?;
        let Some(staging) = dossier.staging() else {
            return Ok(());
        };
        transaction.record_intent(
            request.id,
            &StagedFiles::new(request, staging.folder.clone())?,
        )
    }

    /// Removes a request's branch and files, if they were given up or never became pending.
    pub fn discard_staged(&self, id: RequestId) -> Result<()> {
        let Some(staged) = self.ledger.read()?.intent::<StagedFiles>(id)? else {
            return Ok(());
        };
        for table in staged.tables() {
            self.lakehouse.discard(table, id, &staged.folder)?;
        }
        self.ledger
            .write(|transaction| transaction.clear_intent::<StagedFiles>(id))
    }

    /// Returns the files and folders that a table's maintenance must not delete, even if no
    /// snapshot reads them.
    pub fn files_to_keep(&self, name: &TableName) -> Result<FilesInUse> {
        let mut session = self.ledger.read()?;
        let mut keep = FilesInUse {
            keeps_versions: true,
            ..FilesInUse::default()
        };

        // A delivery that is being staged may still be writing into its folder.
        for (_, staged) in session.intents::<StagedFiles>()? {
            if staged.tables().any(|table| table == name) {
                keep.folders.insert(staged.folder);
            }
        }

        for request in session.pending_or_approved(Kind::Import)? {
            if !request.has_table(name) {
                continue;
            }
            let dossier = session.dossier(&request.for_table(name))?;
            let Some(staging) = dossier.staging() else {
                continue;
            };

            // A delivery on a branch needs its data files and their manifest. A whole table needs
            // all its files.
            if staging.branch.is_some() {
                keep.files
                    .extend(staging.data_files.iter().map(|file| file.name.clone()));
                keep.files.insert(staging.manifest.name.clone());
            } else {
                keep.files
                    .extend(staging.files().map(|file| file.name.clone()));
            }
        }
        Ok(keep)
    }

    /// Returns the requests for which [`Landing::discard_staged`] may have work.
    pub fn requests_with_files_to_discard(&self) -> Result<Vec<RequestId>> {
        let intents = self.ledger.read()?.intents::<StagedFiles>()?;
        Ok(intents.into_iter().map(|(id, _)| id).collect())
    }
}
