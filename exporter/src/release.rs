//! Writing an approved export to its destination. Every byte follows from the ledger, so a release that was
//! interrupted is finished with the same files.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD as BASE64;
use chrono::TimeDelta;
use icelock_lakehouse::RELEASE_PREFIX;
use icelock_ledger::{Approved, Entry, Event, ExportDossier, Kind, Recorded, Request, State};
use icelock_site::{Destination, durable};
use icelock_trust::{
    Checksum, Context, Digest, Error, ErrorKind, FileDigest, Headers, Listed, MANIFEST_SUFFIX, Manifest, Namespace,
    Result, SIGNATURE_SUFFIX, SecretKey, Task, clock, formula,
};
use serde_json::json;

use crate::{Exporter, Question, Sheet};

const PROVENANCE_FORMAT: u32 = 1;
const WITHHOLDING: &str = "A figure is withheld if it fails these rules, or if one that fails them could be worked out from \
    it and other releases. A withheld figure is absent, like one with no rows: absence does not mean zero.";

impl Exporter<'_> {
    /// The caller holds the request's lock.
    pub fn release(&self, request: &Request) -> Result<()> {
        let Some(approved) = Approved::confirm(self.site, self.ledger, request)? else { return Ok(()) };
        let export =
            approved.dossier().export().ok_or_else(|| Error::fault(format!("{} is not an export", request.id)))?;
        let permitted = self.still_permitted(&mut self.ledger.read()?, request, export);
        let destination = match permitted {
            Ok(destination) => destination,
            Err(fault) if fault.kind == ErrorKind::Fault => return Err(fault),
            Err(objection) => return self.ledger.reopen(request, objection.message),
        };
        if !request.has_begun_to_leave() {
            self.require_open(request.table.iter().chain(export.joined.keys()))?;
        }
        // Before it is numbered, since until then it can still be rejected.
        durable::create_folder(&destination.path)?;
        self.hold(request, export, destination)?;
        let sequence = self.number(request, export, destination)?;
        let files = self.files(&approved, export, destination, sequence)?;
        let task = self.monitor.task("releasing", files.iter().map(|file| file.bytes).sum());
        for (path, file) in files.iter().map(|file| (destination.path.join(&file.name), file)) {
            if path.exists() && Digest::of_file(&path, &task)? != file.digest {
                return Err(Error::fault(format!("{} exists, with other content", path.display()))
                    .hint("move that file away; the release then goes on"));
            }
        }
        files.iter().try_for_each(|file| self.put_in_place(&destination.path.join(&file.name), &file.digest, &task))?;
        self.ledger.write(|transaction| transaction.append(Entry::about(request, Event::Released { files })))
    }

    /// What a release read must outlast maintenance: as evidence, and so that later ones can be held against it.
    fn hold(&self, request: &Request, export: &ExportDossier, destination: &Destination) -> Result<()> {
        let name = format!("{RELEASE_PREFIX}{}", request.id).replace('-', "_");
        let until = TimeDelta::from_std(destination.retention)
            .ok()
            .and_then(|retention| clock::now().checked_add_signed(retention));
        let read = request.table.iter().zip(&export.snapshot).chain(&export.joined);
        for (table, &snapshot) in read.filter(|(table, _)| self.designs.contains_key(table)) {
            let mut turn = self.lakehouse.turn_for(table, self.ledger, self.monitor)?;
            if turn.table.hold(&name).is_none() && turn.table.has_snapshot(snapshot) {
                let entry =
                    Entry::about(request, Event::Held { name: name.clone(), reason: None }).at_snapshot(snapshot);
                turn.commit(|table| Ok(table.place_hold(&name, snapshot, until)?.recorded_as([entry.clone()])))?;
            }
        }
        Ok(())
    }

    /// Numbers are given at release, so that a recipient sees a gap only where a release was lost.
    fn number(&self, request: &Request, export: &ExportDossier, destination: &Destination) -> Result<u64> {
        if let Some(sequence) = request.sequence {
            return Ok(sequence);
        }
        self.ledger.write(|transaction| {
            // A retraction may have been carried out while the holds were placed. After this entry, nothing stops it.
            self.still_permitted(transaction, request, export)?;
            let recorded = transaction.last_sequence(Kind::Export, &destination.name, State::ALL, u64::MAX)?;
            let found =
                transaction.all("reconciled", None)?.into_iter().filter_map(|recorded| match recorded.entry.event {
                    Event::Reconciled { sequences, .. } => sequences.get(&destination.name).copied(),
                    _ => None,
                });
            // These may have been given to an earlier `reconcile` than the one that let exports go on.
            let recalled =
                transaction.all("recalled", None)?.into_iter().filter_map(|recorded| match recorded.entry.event {
                    Event::Recalled { name, .. } => {
                        name.strip_prefix(&destination.name)?.strip_prefix('-')?.parse().ok()
                    }
                    _ => None,
                });
            let sequence = found.chain(recalled).chain(recorded).max().unwrap_or(0) + 1;
            transaction.append(Entry::about(request, Event::Numbered { sequence })).map(|()| sequence)
        })
    }

    /// As the vault has them, in the order in which they appear: the signature last, since it completes the release.
    fn files(
        &self,
        approved: &Approved,
        export: &ExportDossier,
        destination: &Destination,
        sequence: u64,
    ) -> Result<Vec<FileDigest>> {
        let (request, key): (_, SecretKey) = (approved.request(), self.site.layout.site_key()?);
        let mut session = self.ledger.read()?;
        let csv: String = session.annex(&export.content)?;
        let question =
            Question::of(&mut session, export)?.ok_or_else(|| Error::refused("a purge has erased its query"))?;
        let history = session.history(request.id)?;
        let numbered = history.iter().find(|recorded| matches!(recorded.entry.event, Event::Numbered { .. }));
        let is_table = !export.table_files.is_empty();
        let rows = (!is_table).then(|| Sheet::from_csv(&csv).rows.len() as u64);
        let mut provenance = json!({
            "format": PROVENANCE_FORMAT,
            "site": question.site,
            "ledger": session.origin(),
            "request": request.id,
            "digest": request.digest,
            "destination": destination.name,
            "sequence": sequence,
            "label": export.label,
            "purpose": question.purpose,
            "requester": request.by,
            "approvers": Event::last_approvers(&history),
            "requested_at": request.created_at,
            "released_at": numbered.map(|Recorded { time, .. }| time),
            "rows": rows,
        });
        let particulars = match &export.definition {
            None => json!({ "document": export.document, "title": question.definition, "about": question.about }),
            Some(definition) => json!({
                "table": request.table,
                "snapshot": export.snapshot,
                "definition": {
                    "name": question.definition,
                    "file": definition.name,
                    "digest": definition.digest,
                                        "dimensions": question.dimensions,
                    "filtered": question.filtered,
                    "metrics": question.metrics,
                },
                "sources": question.sources,
                "filters": question.filters,
                "totals": question.totals,
                "sql": question.public_sql(),
                "disclosure": question.disclosure,
            }),
        };
        particulars.as_object().into_iter().flatten().for_each(|(key, value)| provenance[key] = value.clone());
        if let Some(disclosure) = &question.disclosure {
            provenance["disclosure"]["rules"] = disclosure.describe().into();
            provenance["disclosure"]["note"] = WITHHOLDING.into();
        }
        let more: Vec<(String, String)> = export.more.map(|more| session.annex(&more)).transpose()?.unwrap_or_default();
        let has_escaped_values = |csv: &String| Sheet::from_csv(csv).has_escaped_values();
        let is_escaped = export.is_escaped && more.iter().map(|(_, csv)| csv).chain([&csv]).any(has_escaped_values);
        if export.is_escaped {
            provenance["escaping"] = json!({ "scheme": formula::SCHEME, "undo": formula::HOW_TO_UNDO });
        }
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
        files.push(keep((format!("{stem}.provenance.json"), provenance.into_bytes()))?);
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
            files: files.iter().map(|file| Listed::new(file.name.clone(), Checksum::Sha256(file.digest))).collect(),
        };
        let (manifest, name) = (manifest.to_text(), format!("{stem}{MANIFEST_SUFFIX}"));
        let signature = key.sign(Namespace::Manifest, manifest.as_bytes())?;
        files.extend([
            keep((name.clone(), manifest.into()))?,
            keep((format!("{name}{SIGNATURE_SUFFIX}"), signature.into()))?,
        ]);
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
        copy_through(durable::sole_draft(path)?)
    }
}
