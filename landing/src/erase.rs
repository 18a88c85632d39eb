//! Deleting what was delivered: when the vault's retention ends, and for a purge.

use std::collections::BTreeSet;
use std::time::Duration;

use chrono::{DateTime, TimeDelta, Utc};
use icelock_base::{Digest, FileDigest, Result, Task, clock};
use icelock_ledger::{
    Entry, Erasure, Event, Intent, Kind, Originals, Request, RequestFilter, Search, State, Transaction,
};
use icelock_site::{Clock, TableName, durable};
use serde::{Deserialize, Serialize};

use crate::Landing;
use crate::inbox::arrival::Arrival;
use crate::inbox::folder::Folder;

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
            Some(*file) != request.signature() && Some(*file) != request.manifest().map(|manifest| manifest.digest)
        });
        Ok(files)
    }

    /// Who needs each of the vault's files, with the deliveries that are arriving and the tables that wait to leave.
    pub fn vault_holders(&self) -> Result<Originals> {
        let mut session = self.ledger.read()?;
        let mut originals = session.originals()?;
        for (id, arrival) in session.intents::<Arrival>()? {
            if session.request(id)?.state == State::Checking {
                for (name, seen) in arrival.seen {
                    originals.reserve(id, FileDigest { name, digest: seen.digest, bytes: seen.bytes });
                }
            }
        }
        for request in session.awaiting(Kind::Export)? {
            for file in session.dossier(&request)?.export().into_iter().flat_map(|export| &export.table_files) {
                originals.reserve(request.id, file.clone());
            }
        }
        Ok(originals)
    }

    /// Removes a request's files from the inbox, and those that were set aside. The caller holds the intake lock.
    pub fn erase_strays(&self, request: &Request) -> Result<()> {
        let Some(manifest) = request.manifest() else { return Ok(()) };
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
        let is_lost = self.vault.find_damage(&manifest.digest, &Task::unwatched())?.is_some();
        let listed = if is_lost { Vec::new() } else { self.vault.read(&manifest.digest)? };
        let listed = String::from_iter(
            listed.iter().filter(|byte| **byte != 0).map(|byte| char::from(byte.to_ascii_lowercase())),
        );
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
    /// Those that had come by the ledger's position `held`, and were published, stay.
    pub fn apply_retention(
        &self,
        table: &TableName,
        retention: Duration,
        held: Option<u64>,
        is_dry: bool,
    ) -> Result<usize> {
        let _intake = self.lock_intake()?;
        let time = Clock::of(&self.site.layout).read()?;
        let before = TimeDelta::from_std(retention).ok().and_then(|long| time.earliest().checked_sub_signed(long));
        let Some(before) = before else { return Ok(0) };
        let is_held = |request: &Request| -> Result<bool> {
            let Some(held) = held.filter(|_| request.snapshot.is_some()) else { return Ok(false) };
            Ok(self.ledger.read()?.history(request.id)?.first().is_some_and(|opening| opening.position <= held))
        };
        let all = self.ledger.read()?.requests(&RequestFilter::default())?;
        let mut due = Vec::new();
        for request in all {
            let has_ended = request.table.as_ref() == Some(table) && !request.is_open() && request.updated_at <= before;
            // A release stays, but for the data files of a whole table.
            let has_originals =
                !request.lacks_originals && (request.id.kind == Kind::Import || request.is_exceptional());
            if has_ended && has_originals && !is_held(&request)? && !self.is_backdated(&request, before, time.now)? {
                due.push(request);
            }
        }
        if due.is_empty() {
            return Ok(0);
        }
        let holders = self.vault_holders()?;
        let due_ids = Vec::from_iter(due.iter().map(|request| request.id));
        let mut deleted = BTreeSet::new();
        for request in &due {
            // The vault keeps one copy for all who need it, until the last of them is due.
            let mut files = self.originals(request)?;
            files.retain(|file| holders.other_holders(file, &due_ids).is_empty());
            deleted.extend(files.iter().copied());
            if !is_dry && !files.is_empty() {
                self.ledger.write(|transaction| begin_erasing(transaction, request, files.into_iter().collect()))?;
                self.finish_erasing()?;
            }
        }
        Ok(deleted.len())
    }

    /// Whether a clock that was behind has dated the request's end: an earlier entry is from after that date.
    fn is_backdated(&self, request: &Request, since: DateTime<Utc>, now: DateTime<Utc>) -> Result<bool> {
        let mut session = self.ledger.read()?;
        let history = session.history(request.id)?;
        let before = history.iter().rfind(|recorded| recorded.time == request.updated_at).map(|end| end.position);
        let since = Some(since + clock::SKEW);
        let later = Search { since, until: Some(now), before, limit: Some(1), ..Search::default() };
        Ok(!session.search(&later)?.is_empty())
    }

    /// Those of a request's files that nothing else needs.
    pub(crate) fn needed_only_by(&self, request: &Request, mut files: Vec<Digest>) -> Result<Vec<Digest>> {
        let holders = self.vault_holders()?;
        files.retain(|file| holders.other_holders(file, &[request.id]).is_empty());
        Ok(files)
    }

    pub(crate) fn finish_erasing(&self) -> Result<()> {
        let unfinished = self.ledger.read()?.intents::<Erasing>()?;
        unfinished.into_iter().try_for_each(|(id, Erasing(files))| {
            self.site.layout.locks().confirm()?;
            files.iter().try_for_each(|file| self.vault.erase(file))?;
            if self.ledger.read()?.request(id)?.state == State::Duplicate {
                self.vault.store().erase_old_versions()?;
            }
            self.ledger.write(|transaction| transaction.fulfil::<Erasing>(id))
        })
    }
}

/// The tombstone comes first, so that the audit never misses a file that none names.
pub(crate) fn begin_erasing(transaction: &mut Transaction<'_>, request: &Request, vault: Vec<Digest>) -> Result<()> {
    transaction.intend(request.id, &Erasing(vault.clone()))?;
    transaction.append(Entry::about(request, Event::Erased(Erasure { vault, ..Erasure::default() })))
}

#[derive(Serialize, Deserialize)]
struct Erasing(Vec<Digest>);

impl Intent for Erasing {
    const KIND: &'static str = "erasing";
}
