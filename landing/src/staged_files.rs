//! Removing the data files and the branch of a delivery that was not staged in the end, or was given up.

use icelock_base::Result;
use icelock_lakehouse::Spared;
use icelock_ledger::{Intent, Kind, Request, RequestId, Transaction};
use icelock_site::TableName;
use serde::{Deserialize, Serialize};

use crate::Landing;

/// Files in the warehouse that must be removed, unless their request becomes pending.
#[derive(Serialize, Deserialize)]
pub struct StagedFiles {
    pub table: TableName,
    pub folder: String,
}

impl Intent for StagedFiles {
    const KIND: &'static str = "staged_files";
}

impl Landing<'_> {
    /// Notes, in the transaction that ends a request, that its staged files are to be removed.
    pub fn give_up_staged(&self, transaction: &mut Transaction<'_>, request: &Request) -> Result<()> {
        match (&request.table, transaction.dossier(request)?.staging()) {
            (Some(table), Some(staging)) => {
                transaction.intend(request.id, &StagedFiles { table: table.clone(), folder: staging.folder.clone() })
            }
            _ => Ok(()),
        }
    }

    /// Removes a request's branch and files, if they were given up or never became pending.
    pub fn discard_staged(&self, id: RequestId) -> Result<()> {
        let Some(StagedFiles { table, folder }) = self.ledger.read()?.intent(id)? else { return Ok(()) };
        self.lakehouse.discard(&table, id, &folder)?;
        self.ledger.write(|transaction| transaction.fulfil::<StagedFiles>(id))
    }

    /// What must outlast a table's maintenance, though no snapshot reads it.
    pub fn spared(&self, name: &TableName) -> Result<Spared> {
        let (mut session, mut spared) = (self.ledger.read()?, Spared { has_versions: true, ..Spared::default() });
        spared.folders.extend(
            session
                .intents::<StagedFiles>()?
                .into_iter()
                .filter(|(_, staged)| staged.table == *name)
                .map(|(_, staged)| staged.folder),
        );
        for request in session.awaiting(Kind::Import)?.iter().filter(|request| request.table.as_ref() == Some(name)) {
            if let Some(staging) = session.dossier(request)?.staging() {
                let needed = if staging.branch.is_some() { staging.data_files.len() + 1 } else { usize::MAX };
                spared.files.extend(staging.files().take(needed).map(|file| file.name.clone()));
            }
        }
        Ok(spared)
    }

    /// The requests for which [`Landing::discard_staged`] may have work.
    pub fn with_loose_files(&self) -> Result<Vec<RequestId>> {
        Ok(self.ledger.read()?.intents::<StagedFiles>()?.into_iter().map(|(id, _)| id).collect())
    }
}
