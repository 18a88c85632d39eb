//! Deleting delivered files: when the vault's retention ends, and for a purge.

use std::collections::BTreeSet;
use std::time::Duration;

use chrono::{DateTime, TimeDelta, Utc};
use icelock_base::{Digest, FileDigest, Result, Task, clock};
use icelock_ledger::{
    Entry, Erasure, Event, Intent, Kind, Originals, Request, RequestFilter, Search, State,
    Transaction,
};
use icelock_site::{Clock, TableName, durable};
use serde::{Deserialize, Serialize};

use crate::Landing;
use crate::inbox::arrival::Arrival;
use crate::inbox::folder::Folder;

/// The files that have a tombstone on the ledger, and that must still be deleted from the vault.
#[derive(Serialize, Deserialize)]
struct Erasing(Vec<Digest>);

impl Intent for Erasing {
    const KIND: &'static str = "erasing";
}

impl Landing<'_> {
    /// Returns every file that the vault was given for a request, except its manifest and its
    /// signature.
    pub fn originals(&self, request: &Request) -> Result<BTreeSet<Digest>> {
        let mut session = self.ledger.read()?;
        let mut files = BTreeSet::new();

        for recorded in session.history(request.id)? {
            files.extend(
                recorded
                    .entry
                    .event
                    .delivered()
                    .iter()
                    .map(|file| file.digest),
            );
        }

        // The export of a whole table keeps the table's data files in the vault.
        if request.digest.is_some() {
            let dossier = session.dossier(request)?;
            if let Some(export) = dossier.export() {
                files.extend(export.table_files.iter().map(|file| file.digest));
            }
        }

        if let Some(arrival) = session.intent::<Arrival>(request.id)? {
            files.extend(
                arrival
                    .seen
                    .values()
                    .filter(|seen| seen.in_vault)
                    .map(|seen| seen.digest),
            );
        }

        if let Some(manifest) = request.manifest() {
            files.remove(&manifest.digest);
        }
        if let Some(signature) = request.signature() {
            files.remove(&signature);
        }
        Ok(files)
    }

    /// Returns who needs each of the vault's files. This includes the deliveries that are still
    /// arriving, and the whole tables that wait to be released.
    pub fn vault_holders(&self) -> Result<Originals> {
        let mut session = self.ledger.read()?;
        let mut originals = session.originals()?;

        for (id, arrival) in session.intents::<Arrival>()? {
            if session.request(id)?.state == State::Checking {
                for (name, seen) in arrival.seen {
                    originals.reserve(
                        id,
                        FileDigest {
                            name,
                            digest: seen.digest,
                            bytes: seen.bytes,
                        },
                    );
                }
            }
        }

        for request in session.pending_or_approved(Kind::Export)? {
            let dossier = session.dossier(&request)?;
            let Some(export) = dossier.export() else {
                continue;
            };
            for file in &export.table_files {
                originals.reserve(request.id, file.clone());
            }
        }
        Ok(originals)
    }

    /// Deletes a request's files from the inbox, and from among those that were set aside. The
    /// caller holds the intake lock.
    pub fn erase_inbox_copies(&self, request: &Request) -> Result<()> {
        let Some(manifest) = request.manifest() else {
            return Ok(());
        };

        if let Some(arrival) = self.ledger.read()?.intent::<Arrival>(request.id)? {
            self.erase_arriving_files(request, arrival)?;
        }
        self.erase_set_aside_files(request, &manifest.digest)?;
        self.ledger
            .write(|transaction| transaction.clear_intent::<Arrival>(request.id))
    }

    /// Deletes the originals of a table's requests that ended longer ago than `retention`, and
    /// returns how many files that is. With `is_dry`, it only counts them.
    ///
    /// `held` is a position on the ledger. Requests that were opened by then, and were published,
    /// keep their originals.
    pub fn apply_retention(
        &self,
        table: &TableName,
        retention: Duration,
        held: Option<u64>,
        is_dry: bool,
    ) -> Result<usize> {
        let _intake_locks = self.lock_intake()?;
        let expired = self.requests_past_retention(table, retention, held)?;
        if expired.is_empty() {
            return Ok(0);
        }

        let holders = self.vault_holders()?;
        let expired_ids: Vec<_> = expired.iter().map(|request| request.id).collect();
        let mut deleted = BTreeSet::new();
        for request in &expired {
            // The vault keeps one copy for all the requests that need it, until the last of them
            // has expired.
            let mut files = self.originals(request)?;
            files.retain(|file| holders.other_holders(file, &expired_ids).is_empty());
            deleted.extend(files.iter().copied());

            if !is_dry && !files.is_empty() {
                self.ledger.write(|transaction| {
                    begin_erasing(transaction, request, files.into_iter().collect())
                })?;
                self.finish_erasing()?;
            }
        }
        Ok(deleted.len())
    }

    /// Returns those of a request's files that no other request needs.
    pub(crate) fn files_needed_only_by(
        &self,
        request: &Request,
        mut files: Vec<Digest>,
    ) -> Result<Vec<Digest>> {
        let holders = self.vault_holders()?;
        files.retain(|file| holders.other_holders(file, &[request.id]).is_empty());
        Ok(files)
    }

    /// Deletes from the vault every file that [`begin_erasing`] has named, in this process or in
    /// one that died.
    pub(crate) fn finish_erasing(&self) -> Result<()> {
        let unfinished = self.ledger.read()?.intents::<Erasing>()?;
        for (id, Erasing(files)) in unfinished {
            self.site.layout.locks().confirm()?;
            for file in &files {
                self.vault.erase(file)?;
            }

            // A duplicate is erased when it repeats a purged delivery, and then no old version may
            // stay either.
            let state = self.ledger.read()?.request(id)?.state;
            if state == State::Duplicate {
                self.vault.store().erase_old_versions()?;
            }
            self.ledger
                .write(|transaction| transaction.clear_intent::<Erasing>(id))?;
        }
        Ok(())
    }

    /// Removes from the inbox the files that a request's manifest lists, and those that its arrival
    /// has seen.
    fn erase_arriving_files(&self, request: &Request, arrival: Arrival) -> Result<()> {
        let inbox = Folder::list(&self.site.inbox.path)?;
        let delivery = self.delivery_from_vault(request, &arrival.manifest, None)?;
        if arrival.media.is_some() {
            return Ok(());
        }
        // A sender without manifests may use one name for every delivery.
        if !request.has_manifest() {
            return arrival.remove_from_inbox(&inbox, |_| false);
        }

        let mut names: BTreeSet<String> = arrival.seen.into_keys().collect();
        if let Some(delivery) = &delivery {
            names.extend(delivery.file_names());
        }
        for name in &names {
            if let Some(entry) = inbox.entries.get(name) {
                inbox.remove(entry)?;
            }
        }
        Ok(())
    }

    /// Removes each set-aside file whose digest is in the request's manifest, or is that of one of
    /// its originals.
    fn erase_set_aside_files(&self, request: &Request, manifest: &Digest) -> Result<()> {
        // A manifest that was not authenticated is never parsed, so its text is only searched for
        // each digest. Zero bytes are left out, so that the search also works in UTF-16.
        let is_lost = self
            .vault
            .find_damage(manifest, &Task::unwatched())?
            .is_some();
        let bytes = if is_lost {
            Vec::new()
        } else {
            self.vault.read(manifest)?
        };
        let manifest_text: String = bytes
            .iter()
            .filter(|byte| **byte != 0)
            .map(|byte| char::from(byte.to_ascii_lowercase()))
            .collect();
        let originals_text: String = self
            .originals(request)?
            .iter()
            .map(|digest| digest.hex() + " ")
            .collect();

        // Each file lies in a folder that is named after the first 32 digits of its digest.
        for folder in fs_err::read_dir(self.site.layout.set_aside())? {
            let folder = folder?;
            let name = folder.file_name().to_string_lossy().into_owned();
            if name.len() == 32 && (manifest_text.contains(&name) || originals_text.contains(&name))
            {
                durable::remove_folder(&folder.path())?;
            }
        }
        Ok(())
    }

    /// Returns a table's requests that ended longer ago than `retention`, and whose originals may
    /// be deleted.
    fn requests_past_retention(
        &self,
        table: &TableName,
        retention: Duration,
        held: Option<u64>,
    ) -> Result<Vec<Request>> {
        // A retention that is too long to compute with has not ended for any request.
        let time = Clock::of(&self.site.layout).read()?;
        let Ok(retention) = TimeDelta::from_std(retention) else {
            return Ok(Vec::new());
        };
        let Some(cutoff) = time.earliest().checked_sub_signed(retention) else {
            return Ok(Vec::new());
        };

        let requests = self.ledger.read()?.requests(&RequestFilter::default())?;
        let mut expired = Vec::new();
        for request in requests {
            let has_ended = !request.is_open() && request.updated_at <= cutoff;
            // A submission belongs to no table, so the maintenance of any table covers it.
            let is_covered = request.has_table(table) || request.is_submission();
            if !is_covered || !has_ended || !has_erasable_originals(&request) {
                continue;
            }
            // The vault has the only copy of a published delivery of files.
            if request.state == State::Published
                && self.ledger.read()?.dossier(&request)?.file_set().is_some()
            {
                continue;
            }
            if !self.is_held(&request, held)? && !self.is_backdated(&request, cutoff, time.now)? {
                expired.push(request);
            }
        }
        Ok(expired)
    }

    /// Returns whether a request has a snapshot, and was opened at or before the ledger position
    /// `held`.
    fn is_held(&self, request: &Request, held: Option<u64>) -> Result<bool> {
        let Some(held) = held else { return Ok(false) };
        if request.snapshot.is_none() {
            return Ok(false);
        }
        let history = self.ledger.read()?.history(request.id)?;
        Ok(history
            .first()
            .is_some_and(|opening| opening.position <= held))
    }

    /// Returns whether the request's end was dated by a clock that was behind. That is so if an
    /// entry that precedes the end on the ledger is dated after `cutoff`.
    fn is_backdated(
        &self,
        request: &Request,
        cutoff: DateTime<Utc>,
        now: DateTime<Utc>,
    ) -> Result<bool> {
        let mut session = self.ledger.read()?;
        let history = session.history(request.id)?;
        let end = history
            .iter()
            .rfind(|recorded| recorded.time == request.updated_at);

        let search = Search {
            since: Some(cutoff + clock::SKEW),
            until: Some(now),
            before: end.map(|end| end.position),
            limit: Some(1),
            ..Search::default()
        };
        Ok(!session.search(&search)?.is_empty())
    }
}

/// Writes the tombstone for some of a request's files, which [`Landing::finish_erasing`] then
/// deletes. The tombstone comes first, so that the audit never finds a file missing that no
/// tombstone names.
pub(crate) fn begin_erasing(
    transaction: &mut Transaction<'_>,
    request: &Request,
    files: Vec<Digest>,
) -> Result<()> {
    transaction.record_intent(request.id, &Erasing(files.clone()))?;
    transaction.append(Entry::about(
        request,
        Event::Erased(Erasure {
            vault: files,
            ..Erasure::default()
        }),
    ))
}

/// Returns whether the vault may still have files of this request that retention applies to.
fn has_erasable_originals(request: &Request) -> bool {
    if request.lacks_originals {
        return false;
    }
    match request.id.kind {
        Kind::Import => true,
        // A release stays in the vault, except for the data files of a whole table.
        // Submitted files stay too, if they have left.
        Kind::Export | Kind::Change => {
            request.is_exceptional() || (request.is_submission() && request.was_given_up())
        }
    }
}
