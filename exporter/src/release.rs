//! The steps that turn an approved export into signed files at its destination.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD as BASE64;
use chrono::TimeDelta;
use icelock_base::{Context, Digest, Error, FileDigest, Result, Task, clock};
use icelock_lakehouse::RELEASE_PREFIX;
use icelock_ledger::{
    Approved, Entry, Event, EventKind, ExportDossier, Kind, Request, Session, State, Submission,
};
use icelock_site::{Destination, durable};
use icelock_trust::{
    Headers, ListedFile, MANIFEST_SUFFIX, Manifest, Namespace, SIGNATURE_SUFFIX, SecretKey,
};
use tempfile::NamedTempFile;

use crate::{Exporter, PROVENANCE_SUFFIX, Provenance, Question, Sheet};

/// A release's files, with its signed manifest last. They are all in the vault.
pub(crate) struct SignedFiles(pub(crate) Vec<FileDigest>);

/// One of a release's files, before any encryption.
pub(crate) struct PlainFile {
    pub file: FileDigest,
    /// This is `None` if the vault has the file.
    pub content: Option<Vec<u8>>,
}

impl PlainFile {
    fn new(name: String, content: impl Into<Vec<u8>>) -> Self {
        let content = content.into();
        Self {
            file: FileDigest::of(name, &content),
            content: Some(content),
        }
    }
}

impl Exporter<'_> {
    /// Places a hold on each snapshot that a release read. Those must outlast maintenance, both as
    /// evidence and so that later exports can be compared with the release.
    pub(crate) fn hold_snapshots(
        &self,
        request: &Request,
        export: &ExportDossier,
        destination: &Destination,
    ) -> Result<()> {
        let name = format!("{RELEASE_PREFIX}{}", request.id).replace('-', "_");
        let until = match TimeDelta::from_std(destination.retention) {
            Ok(retention) => clock::now().checked_add_signed(retention),
            Err(_) => None,
        };

        let mut snapshots_read = Vec::new();
        if let Some(table) = &request.table
            && let Some(snapshot) = export.snapshot
        {
            snapshots_read.push((table, snapshot));
        }
        for (table, &snapshot) in &export.joined {
            snapshots_read.push((table, snapshot));
        }

        for (table, snapshot) in snapshots_read {
            // A table that no feed fills belongs to another engine.
            if !self.designs.contains_key(table) {
                continue;
            }
            let mut transaction =
                self.lakehouse
                    .begin_existing(table, self.ledger, self.monitor)?;
            if transaction.table.hold(&name).is_none() && transaction.table.has_snapshot(snapshot) {
                let entry = Entry::about(
                    request,
                    Event::Held {
                        name: name.clone(),
                        reason: None,
                    },
                )
                .at_snapshot(snapshot);
                transaction.commit(|table| {
                    Ok(table
                        .place_hold(&name, snapshot, until)?
                        .recorded_as([entry.clone()]))
                })?;
            }
        }
        Ok(())
    }

    /// Returns a release's sequence number, and gives it the next one if it has none yet. Numbers
    /// are given only at release, so that a recipient sees a gap only where a release was lost.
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
            // A retraction may have been carried out while the holds were placed. After this entry,
            // nothing stops it.
            self.still_permitted(transaction, request, export)?;

            let sequence = last_number_used(transaction, &destination.name)? + 1;
            transaction.append(Entry::about(request, Event::Numbered { sequence }))?;
            Ok(sequence)
        })
    }

    /// Puts a release's files into the vault, with their manifest and its signature. They are
    /// returned in the order in which they are to appear at the destination. The signature is last,
    /// because it completes the release.
    pub(crate) fn sign_files(
        &self,
        approved: &Approved,
        export: &ExportDossier,
        destination: &Destination,
        sequence: u64,
    ) -> Result<SignedFiles> {
        if let Some(encrypted) = self.encrypted_earlier(approved.request())? {
            return Ok(encrypted);
        }
        let key = self.site.layout.site_key()?;
        let mut session = self.ledger.read()?;
        let csv: String = session.annex(&export.content)?;
        let question = Question::of(&mut session, export)?
            .ok_or_else(|| Error::refused("a purge has erased its query"))?;

        // A whole table's files and submitted files leave as the vault keeps them.
        let mut kept_files = export.table_files.clone();
        for file in export.submission.iter().flat_map(Submission::leaving) {
            kept_files.push(FileDigest {
                name: format!(".{}", file.name),
                ..file.clone()
            });
        }
        let further_files: Vec<(String, String)> = match &export.more {
            Some(annex) => session.annex(annex)?,
            None => Vec::new(),
        };
        let count_rows = |csv: &str| Sheet::from_csv(csv).rows.len() as u64;
        let mut rows = if !kept_files.is_empty() {
            None
        } else {
            Some(count_rows(&csv))
        };
        // Each of a report's files is named after its table, which lets a receiving site sort them.
        let mut main_table = String::new();
        if let Some(first) = question
            .report
            .as_ref()
            .and_then(|report| report.tables.first())
        {
            main_table = format!(".{}", first.name);
            rows = rows.map(|rows| {
                rows + further_files
                    .iter()
                    .map(|(_, csv)| count_rows(csv))
                    .sum::<u64>()
            });
        }
        let provenance = Provenance::new(
            &mut session,
            approved.request(),
            export,
            question,
            sequence,
            rows,
        )?;

        let has_escaped_values = |csv: &str| Sheet::from_csv(csv).has_escaped_values();
        let is_escaped = export.is_escaped
            && (further_files.iter().any(|(_, csv)| has_escaped_values(csv))
                || has_escaped_values(&csv));
        let headers = Headers {
            feed: Some(destination.feed.clone()),
            sequence: Some(sequence),
            label: Some(export.label.clone()),
            // The number of rows is that of the main file, so it would be wrong for a release with
            // further files.
            rows: if further_files.is_empty() { rows } else { None },
            is_escaped,
            ..Headers::default()
        };

        let stem = format!("{}-{sequence:06}", destination.name);
        let provenance = serde_json::to_string_pretty(&provenance)
            .or_fault("cannot encode the provenance")?
            + "\n";
        let mut files = Vec::new();
        if !kept_files.is_empty() {
            for file in &kept_files {
                let file = FileDigest {
                    name: format!("{stem}{}", file.name),
                    ..file.clone()
                };
                files.push(PlainFile {
                    file,
                    content: None,
                });
            }
        } else if let Some(annex) = &export.parquet {
            let parquet = BASE64
                .decode(session.annex::<String>(annex)?)
                .or_fault("cannot read the result")?;
            files.push(PlainFile::new(format!("{stem}.parquet"), parquet));
        } else {
            files.push(PlainFile::new(format!("{stem}{main_table}.csv"), csv));
        }
        files.push(PlainFile::new(
            format!("{stem}{PROVENANCE_SUFFIX}"),
            provenance,
        ));
        for (name, csv) in further_files {
            files.push(PlainFile::new(format!("{stem}.{name}.csv"), csv));
        }

        drop(session);
        let listed = files.iter().map(|plain| &plain.file);
        files.extend(signed_manifest(listed, headers.clone(), &stem, &key)?);
        if let Some(recipients) = &destination.encrypt_to {
            return self.encrypt(approved.request(), files, recipients, headers, &stem, &key);
        }
        for content in files.iter().filter_map(|plain| plain.content.as_ref()) {
            self.vault.put(content)?;
        }
        Ok(SignedFiles(
            files.into_iter().map(|plain| plain.file).collect(),
        ))
    }

    /// Copies the files to the destination, and returns them. It overwrites nothing.
    pub(crate) fn deliver(
        &self,
        signed: SignedFiles,
        destination: &Destination,
    ) -> Result<Vec<FileDigest>> {
        let SignedFiles(files) = signed;
        let task = self
            .monitor
            .task("releasing", files.iter().map(|file| file.bytes).sum());

        for file in &files {
            let path = destination.path.join(&file.name);
            if path.exists() && Digest::of_file(&path, &task)? != file.digest {
                return Err(
                    Error::fault(format!("{} exists, with other content", path.display()))
                        .hint("move that file away; the release then goes on"),
                );
            }
        }
        for file in &files {
            self.put_in_place(&destination.path.join(&file.name), &file.digest, &task)?;
        }
        Ok(files)
    }

    /// Copies a file from the vault to `path`, where it appears all at once. A file that is there
    /// already is left.
    fn put_in_place(&self, path: &Path, digest: &Digest, task: &Task) -> Result<()> {
        let folder = durable::parent(path);
        if path.exists() {
            return durable::sync_folder(folder);
        }

        // A diode sends whatever appears in its folder, so the draft is kept out of it where a
        // rename allows that.
        let scratch = self.site.layout.scratch();
        let is_same_file_system =
            fs_err::metadata(&scratch)?.dev() == fs_err::metadata(folder)?.dev();
        // Two mounts of one file system look alike and still refuse the rename, so this attempt may
        // fail.
        if is_same_file_system
            && let Ok(draft) = durable::draft(&scratch)
            && self.copy_through(draft, path, digest, task).is_ok()
        {
            return Ok(());
        }
        self.copy_through(durable::exclusive_draft(path)?, path, digest, task)
    }

    /// Copies a file from the vault into a draft, and then gives the draft its final path.
    fn copy_through(
        &self,
        mut draft: NamedTempFile,
        path: &Path,
        digest: &Digest,
        task: &Task,
    ) -> Result<()> {
        self.vault.copy_out(digest, &mut draft, task)?;
        self.site.layout.locks().confirm()?;
        durable::publish(draft, path)
    }
}

/// Returns a manifest of these files, and its signature.
pub(crate) fn signed_manifest<'f>(
    files: impl Iterator<Item = &'f FileDigest>,
    headers: Headers,
    stem: &str,
    key: &SecretKey,
) -> Result<[PlainFile; 2]> {
    let files = files.map(ListedFile::from).collect();
    let manifest = Manifest { headers, files }.to_text();
    let signature = key.sign(Namespace::Manifest, manifest.as_bytes())?;
    let name = format!("{stem}{MANIFEST_SUFFIX}");
    Ok([
        PlainFile::new(name.clone(), manifest),
        PlainFile::new(format!("{name}{SIGNATURE_SUFFIX}"), signature),
    ])
}

/// Returns the highest number that any release to a destination has had, or 0 if there has been
/// none. That includes the releases that a restored ledger had forgotten.
fn last_number_used(session: &mut Session<'_>, destination: &str) -> Result<u64> {
    let mut last = session
        .last_sequence(Kind::Export, destination, State::ALL, u64::MAX)?
        .unwrap_or(0);

    for recorded in session.all(EventKind::Reconciled, None)? {
        if let Event::Reconciled { sequences, .. } = &recorded.entry.event
            && let Some(&sequence) = sequences.get(destination)
        {
            last = last.max(sequence);
        }
    }

    // These releases may have been given to an earlier `reconcile` than the one that let exports
    // resume.
    for recorded in session.all(EventKind::Recalled, None)? {
        if let Event::Recalled { name, .. } = &recorded.entry.event
            && let Some(sequence) = number_in_name(name, destination)
        {
            last = last.max(sequence);
        }
    }
    Ok(last)
}

/// Returns the number in a release's name, such as `partner-000012`, if the release went to this
/// destination.
fn number_in_name(name: &str, destination: &str) -> Option<u64> {
    name.strip_prefix(destination)?
        .strip_prefix('-')?
        .parse()
        .ok()
}
