//! The steps that turn an approved export into signed files at its destination.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD as BASE64;
use chrono::TimeDelta;
use icelock_base::{Context, Digest, Error, FileDigest, Result, Task, clock};
use icelock_lakehouse::RELEASE_PREFIX;
use icelock_ledger::{Approved, Entry, Event, EventKind, ExportDossier, Kind, Request, State};
use icelock_site::{Destination, durable};
use icelock_trust::{Checksum, Headers, ListedFile, MANIFEST_SUFFIX, Manifest, Namespace, SIGNATURE_SUFFIX, SecretKey};

use crate::{Exporter, PROVENANCE_SUFFIX, Provenance, Question, Sheet};

/// A release's files, with its signed manifest last. They are all in the vault.
pub(crate) struct SignedFiles(Vec<FileDigest>);

impl Exporter<'_> {
    /// What a release read must outlast maintenance: as evidence, and so that later ones can be held against it.
    pub(crate) fn hold_snapshots(
        &self,
        request: &Request,
        export: &ExportDossier,
        destination: &Destination,
    ) -> Result<()> {
        let name = format!("{RELEASE_PREFIX}{}", request.id).replace('-', "_");
        let until = TimeDelta::from_std(destination.retention)
            .ok()
            .and_then(|retention| clock::now().checked_add_signed(retention));
        let read = request.table.iter().zip(&export.snapshot).chain(&export.joined);
        for (table, &snapshot) in read.filter(|(table, _)| self.designs.contains_key(table)) {
            let mut turn = self.lakehouse.begin_existing(table, self.ledger, self.monitor)?;
            if turn.table.hold(&name).is_none() && turn.table.has_snapshot(snapshot) {
                let entry =
                    Entry::about(request, Event::Held { name: name.clone(), reason: None }).at_snapshot(snapshot);
                turn.commit(|table| Ok(table.place_hold(&name, snapshot, until)?.recorded_as([entry.clone()])))?;
            }
        }
        Ok(())
    }

    /// Numbers are given at release, so that a recipient sees a gap only where a release was lost.
    pub(crate) fn assign_number(
        &self,
        request: &Request,
        export: &ExportDossier,
        destination: &Destination,
    ) -> Result<u64> {
        if let Some(sequence) = request.sequence() {
            return Ok(sequence);
        }
        self.ledger.write(|transaction| {
            // A retraction may have been carried out while the holds were placed. After this entry, nothing stops it.
            self.still_permitted(transaction, request, export)?;
            let recorded = transaction.last_sequence(Kind::Export, &destination.name, State::ALL, u64::MAX)?;
            let found = transaction.all(EventKind::Reconciled, None)?.into_iter().filter_map(|recorded| match recorded
                .entry
                .event
            {
                Event::Reconciled { sequences, .. } => sequences.get(&destination.name).copied(),
                _ => None,
            });
            // These may have been given to an earlier `reconcile` than the one that let exports go on.
            let recalled =
                transaction.all(EventKind::Recalled, None)?.into_iter().filter_map(|recorded| {
                    match recorded.entry.event {
                        Event::Recalled { name, .. } => {
                            name.strip_prefix(&destination.name)?.strip_prefix('-')?.parse().ok()
                        }
                        _ => None,
                    }
                });
            let sequence = found.chain(recalled).chain(recorded).max().unwrap_or(0) + 1;
            transaction.append(Entry::about(request, Event::Numbered { sequence })).map(|()| sequence)
        })
    }

    /// As the vault has them, in the order in which they appear: the signature last, since it completes the release.
    pub(crate) fn sign_files(
        &self,
        approved: &Approved,
        export: &ExportDossier,
        destination: &Destination,
        sequence: u64,
    ) -> Result<SignedFiles> {
        let (request, key): (_, SecretKey) = (approved.request(), self.site.layout.site_key()?);
        let mut session = self.ledger.read()?;
        let csv: String = session.annex(&export.content)?;
        let question =
            Question::of(&mut session, export)?.ok_or_else(|| Error::refused("a purge has erased its query"))?;

        let is_table = !export.table_files.is_empty();
        let rows = (!is_table).then(|| Sheet::from_csv(&csv).rows.len() as u64);
        let provenance = Provenance::new(&mut session, request, export, question, sequence, rows)?;
        let more: Vec<(String, String)> = export.more.map(|more| session.annex(&more)).transpose()?.unwrap_or_default();
        let has_escaped_values = |csv: &String| Sheet::from_csv(csv).has_escaped_values();
        let is_escaped = export.is_escaped && more.iter().map(|(_, csv)| csv).chain([&csv]).any(has_escaped_values);

        let stem = format!("{}-{sequence:06}", destination.name);
        let provenance = serde_json::to_string_pretty(&provenance).or_fault("cannot encode the provenance")? + "\n";
        let result = match export.parquet {
            Some(parquet) => (
                format!("{stem}.parquet"),
                BASE64.decode(session.annex::<String>(&parquet)?).or_fault("cannot read the result")?,
            ),
            None => (format!("{stem}.csv"), csv.into_bytes()),
        };
        let keep =
            |(name, content): (String, Vec<u8>)| self.vault.put(&content).map(|_| FileDigest::of(name, &content));
        let mut files = match is_table {
            true => Vec::from_iter(
                export
                    .table_files
                    .iter()
                    .map(|file| FileDigest { name: format!("{stem}{}", file.name), ..file.clone() }),
            ),
            false => vec![keep(result)?],
        };
        files.push(keep((format!("{stem}{PROVENANCE_SUFFIX}"), provenance.into_bytes()))?);
        let rows = rows.filter(|_| more.is_empty());
        for (name, csv) in more {
            files.push(keep((format!("{stem}.{name}.csv"), csv.into_bytes()))?);
        }
        let manifest = Manifest {
            headers: Headers {
                feed: Some(destination.feed.clone()),
                sequence: Some(sequence),
                label: Some(export.label.clone()),
                rows,
                is_escaped,
            },
            files: files.iter().map(|file| ListedFile::new(file.name.clone(), Checksum::Sha256(file.digest))).collect(),
        };
        let (manifest, name) = (manifest.to_text(), format!("{stem}{MANIFEST_SUFFIX}"));
        let signature = key.sign(Namespace::Manifest, manifest.as_bytes())?;
        files.extend([
            keep((name.clone(), manifest.into()))?,
            keep((format!("{name}{SIGNATURE_SUFFIX}"), signature.into()))?,
        ]);
        Ok(SignedFiles(files))
    }

    /// Copies the files to the destination, and returns them. It overwrites nothing.
    pub(crate) fn deliver(&self, signed: SignedFiles, destination: &Destination) -> Result<Vec<FileDigest>> {
        let SignedFiles(files) = signed;
        let task = self.monitor.task("releasing", files.iter().map(|file| file.bytes).sum());

        for file in &files {
            let path = destination.path.join(&file.name);
            if path.exists() && Digest::of_file(&path, &task)? != file.digest {
                return Err(Error::fault(format!("{} exists, with other content", path.display()))
                    .hint("move that file away; the release then goes on"));
            }
        }
        for file in &files {
            self.put_in_place(&destination.path.join(&file.name), &file.digest, &task)?;
        }
        Ok(files)
    }

    fn put_in_place(&self, path: &Path, digest: &Digest, task: &Task) -> Result<()> {
        if path.exists() {
            return durable::sync_folder(durable::parent(path));
        }
        let copy_through = |mut draft| {
            self.vault.copy_out(digest, &mut draft, task)?;
            self.site.layout.locks().confirm()?;
            durable::publish(draft, path)
        };
        // A diode sends whatever appears in its folder, so the draft is kept out of it where a rename allows that.
        let (scratch, folder) = (self.site.layout.scratch(), durable::parent(path));
        let is_same_file_system = fs_err::metadata(&scratch)?.dev() == fs_err::metadata(folder)?.dev();
        // Two mounts of one file system look alike, and still refuse the rename.
        if is_same_file_system && durable::draft(&scratch).and_then(copy_through).is_ok() {
            return Ok(());
        }
        copy_through(durable::exclusive_draft(path)?)
    }
}
