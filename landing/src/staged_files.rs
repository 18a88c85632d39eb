//! Removing the data files and the branch of a delivery that was not staged in the end, or was
//! given up.

use icelock_base::Result;
use icelock_lakehouse::FilesInUse;
use icelock_ledger::{Intent, Kind, Request, RequestId, Transaction};
use icelock_site::TableName;
use serde::{Deserialize, Serialize};

use crate::Landing;

/// Files in the warehouse that must be removed, unless their request becomes pending.
#[derive(Serialize, Deserialize)]
pub struct StagedFiles {
    pub table: TableName,
    /// The folder under the table's `data/` that holds the files.
    pub folder: String,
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
        let (Some(table), Some(staging)) = (&request.table, dossier.staging()) else {
            return Ok(());
        };
        transaction.record_intent(
            request.id,
            &StagedFiles {
                table: table.clone(),
                folder: staging.folder.clone(),
            },
        )
    }

    /// Removes a request's branch and files, if they were given up or never became pending.
    pub fn discard_staged(&self, id: RequestId) -> Result<()> {
        let Some(StagedFiles { table, folder }) = self.ledger.read()?.intent(id)? else {
            return Ok(());
        };
        self.lakehouse.discard(&table, id, &folder)?;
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
            if staged.table == *name {
                keep.folders.insert(staged.folder);
            }
        }

        for request in session.pending_or_approved(Kind::Import)? {
            if request.table.as_ref() != Some(name) {
                continue;
            }
            let dossier = session.dossier(&request)?;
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
