//! Deleting what was delivered: when the vault's retention ends, and for a purge.

use std::collections::BTreeSet;
use std::time::Duration;

use chrono::{DateTime, TimeDelta, Utc};
use icelock_ledger::{Entry, Erasure, Event, Intent, Request, RequestFilter, Search};
use icelock_site::{TableName, durable};
use icelock_trust::{Digest, Result};

use serde::{Deserialize, Serialize};

use crate::Landing;
use crate::arrival::Arrival;
use crate::folder::Folder;

impl Landing<'_> {
    /// Every file that the vault was given for a request, but for its manifest and its signature.
    pub fn originals(&self, request: &Request) -> Result<BTreeSet<Digest>> {
        let mut session = self.ledger.read()?;
        let mut files = BTreeSet::new();
        for recorded in session.history(request.id)? {
            files.extend(recorded.entry.event.delivered().iter().map(|file| file.digest));
        }
        if request.digest.is_some() {
            files.extend(
                session
                    .dossier(request)?
                    .export()
                    .into_iter()
                    .flat_map(|export| &export.table_files)
                    .map(|file| file.digest),
            );
        }
        let arriving =
            session.intent::<Arrival>(request.id)?.into_iter().flat_map(|arrival| arrival.seen.into_values());
        files.extend(arriving.filter(|seen| seen.in_vault).map(|seen| seen.digest));
        files.retain(|file| {
            Some(*file) != request.signature && Some(*file) != request.manifest.as_ref().map(|manifest| manifest.digest)
        });
        Ok(files)
    }

    /// Removes a request's files from the inbox, and those that were set aside. The caller holds the intake lock.
    pub fn erase_strays(&self, request: &Request) -> Result<()> {
        let Some(manifest) = &request.manifest else { return Ok(()) };
        if let Some(arrival) = self.ledger.read()?.intent::<Arrival>(request.id)? {
            let (inbox, delivery) =
                (Folder::list(&self.site.inbox.path)?, self.delivery_from_vault(request, &arrival.manifest, None)?);
            let names = delivery.iter().flat_map(|delivery| delivery.names()).chain(arrival.seen.into_keys());
            BTreeSet::from_iter(names)
                .iter()
                .filter(|_| arrival.media.is_none())
                .filter_map(|name| inbox.entries.get(name))
                .try_for_each(|entry| inbox.remove(entry))?;
        }
        // A manifest that was not authenticated is never parsed, so it is only searched for each digest.
        let listed: String = self
            .vault
            .read(&manifest.digest)?
            .iter()
            .filter(|byte| **byte != 0)
            .map(|byte| char::from(byte.to_ascii_lowercase()))
            .collect();
        let originals = String::from_iter(self.originals(request)?.iter().map(|digest| digest.hex() + " "));
        for folder in fs_err::read_dir(self.site.layout.set_aside())? {
            let (folder, is_named) =
                (folder?, |name: &str| name.len() == 32 && (listed.contains(name) || originals.contains(name)));
            if is_named(&folder.file_name().to_string_lossy()) {
                durable::remove_folder(&folder.path())?;
            }
        }
        self.ledger.write(|transaction| transaction.fulfil::<Arrival>(request.id))
    }

    /// Deletes the originals of a table's requests that ended longer ago than `retention`, and returns how many.
    /// Those that were published by the time of `held` stay.
    pub fn apply_retention(
        &self,
        table: &TableName,
        retention: Duration,
        held: Option<DateTime<Utc>>,
        is_dry: bool,
    ) -> Result<usize> {
        let _intake = self.lock_intake()?;
        let before = TimeDelta::from_std(retention).ok().and_then(|retention| Utc::now().checked_sub_signed(retention));
        let is_held =
            |request: &Request| request.snapshot.is_some() && held.is_some_and(|held| request.created_at <= held);
        let is_due = |request: &Request| {
            request.table.as_ref() == Some(table)
                && !request.is_open()
                && Some(request.updated_at) <= before
                && !is_held(request)
        };
        let (all, arrivals) = self.ledger.read().and_then(|mut session| {
            Ok((session.requests(&RequestFilter::default())?, session.intents::<Arrival>()?))
        })?;
        let arriving =
            BTreeSet::from_iter(arrivals.iter().flat_map(|(_, arrival)| arrival.seen.values()).map(|seen| seen.digest));
        let mut deleted = BTreeSet::new();
        for request in all.iter().filter(|request| is_due(request) && !request.lacks_originals) {
            let mut files = self.originals(request)?;
            files.retain(|file| !arriving.contains(file));
            for file in files.clone() {
                let mut session = self.ledger.read()?;
                for id in session
                    .search(&Search { file: Some(file), ..Search::default() })?
                    .iter()
                    .filter_map(|recorded| recorded.entry.request)
                {
                    let other = session.request(id)?;
                    // The vault keeps one copy for all who brought it. The last of them deletes it.
                    if !is_due(&other) && !other.lacks_originals {
                        files.remove(&file);
                    }
                }
            }
            deleted.extend(files.iter().copied());
            if !is_dry && !files.is_empty() {
                self.erase_originals(request, files.into_iter().collect())?;
            }
        }
        Ok(deleted.len())
    }

    /// The tombstone comes first, so that the audit never misses a file that none names.
    pub(crate) fn erase_originals(&self, request: &Request, vault: Vec<Digest>) -> Result<()> {
        self.ledger.write(|transaction| {
            transaction.intend(request.id, &Erasing(vault.clone()))?;
            transaction.append(Entry::about(request, Event::Erased(Erasure { vault, ..Erasure::default() })))
        })?;
        self.finish_erasing()
    }

    pub(crate) fn finish_erasing(&self) -> Result<()> {
        let unfinished = self.ledger.read()?.intents::<Erasing>()?;
        unfinished.into_iter().try_for_each(|(id, Erasing(files))| {
            self.site.layout.locks().confirm()?;
            files.iter().try_for_each(|file| self.vault.erase(file))?;
            self.ledger.write(|transaction| transaction.fulfil::<Erasing>(id))
        })
    }
}

#[derive(Serialize, Deserialize)]
struct Erasing(Vec<Digest>);

impl Intent for Erasing {
    const KIND: &'static str = "erasing";
}
