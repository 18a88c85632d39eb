//! Writing an approved export to its destination. Every byte follows from the ledger, so a release that was
//! interrupted is finished with the same files.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD as BASE64;
use icelock_ledger::{Approved, Entry, Event, ExportDossier, Kind, Recorded, Request, State};
use icelock_site::{Destination, durable};
use icelock_trust::{
    Checksum, Context, Digest, Error, FileDigest, Headers, Listed, MANIFEST_SUFFIX, Manifest, Namespace, Result,
    SIGNATURE_SUFFIX, SecretKey,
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
        let destination = match self.still_permitted(request, export) {
            Ok(destination) => destination,
            Err(objection) => return self.ledger.reopen(request, objection.message),
        };
        let sequence = self.number(request, destination)?;
        let files = self.files(&approved, export, destination, sequence)?;
        durable::create_folder(&destination.path)?;
        for (path, content) in files.iter().map(|(name, content)| (destination.path.join(name), content)) {
            if path.exists() && fs_err::read(&path)? != *content {
                return Err(Error::fault(format!("{} exists, with other content", path.display()))
                    .hint("move that file away; the release then goes on"));
            }
        }
        for (name, content) in &files {
            self.vault.put(content)?;
            self.put_in_place(&destination.path.join(name), content)?;
        }
        let files = files.iter().map(|(name, content)| FileDigest::of(name, content)).collect();
        self.ledger.write(|transaction| transaction.append(Entry::about(request, Event::Released { files })))
    }

    /// Numbers are given at release, so that a recipient sees a gap only where a release was lost.
    fn number(&self, request: &Request, destination: &Destination) -> Result<u64> {
        if let Some(sequence) = request.sequence {
            return Ok(sequence);
        }
        self.ledger.write(|transaction| {
            let sequence =
                transaction.last_sequence(Kind::Export, &destination.name, State::ALL, u64::MAX)?.unwrap_or(0) + 1;
            transaction.append(Entry::about(request, Event::Numbered { sequence })).map(|()| sequence)
        })
    }

    /// In the order in which they appear: the signature last, since it completes the release.
    fn files(
        &self,
        approved: &Approved,
        export: &ExportDossier,
        destination: &Destination,
        sequence: u64,
    ) -> Result<Vec<(String, Vec<u8>)>> {
        let (request, key): (_, SecretKey) = (approved.request(), self.site.layout.site_key()?);
        let mut session = self.ledger.read()?;
        let (csv, question): (String, Question) = (session.annex(&export.content)?, session.annex(&export.query)?);
        let history = session.history(request.id)?;
        let numbered = history.iter().find(|recorded| matches!(recorded.entry.event, Event::Numbered { .. }));
        let rows = Sheet::from_csv(&csv).rows.len() as u64;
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
                "sql": question.sql,
                "disclosure": question.disclosure,
            }),
        };
        particulars.as_object().into_iter().flatten().for_each(|(key, value)| provenance[key] = value.clone());
        if let Some(disclosure) = &question.disclosure {
            provenance["disclosure"]["rules"] = disclosure.describe().into();
            provenance["disclosure"]["note"] = WITHHOLDING.into();
        }
        let more: Vec<(String, String)> = export.more.map(|more| session.annex(&more)).transpose()?.unwrap_or_default();
        let stem = format!("{}-{sequence:06}", destination.name);
        let provenance = serde_json::to_string_pretty(&provenance).or_fault("cannot encode the provenance")? + "\n";
        let result = match export.parquet {
            Some(parquet) => (
                format!("{stem}.parquet"),
                BASE64.decode(session.annex::<String>(&parquet)?).or_fault("cannot read the result")?,
            ),
            None => (format!("{stem}.csv"), csv.into_bytes()),
        };
        let mut files = vec![result, (format!("{stem}.provenance.json"), provenance.into_bytes())];
        let has_one_table = more.is_empty();
        files.extend(more.into_iter().map(|(name, csv)| (format!("{stem}.{name}.csv"), csv.into_bytes())));
        let manifest = Manifest {
            headers: Headers {
                feed: Some(destination.feed.clone()),
                sequence: Some(sequence),
                label: Some(export.label.clone()),
                rows: has_one_table.then_some(rows),
            },
            files: files
                .iter()
                .map(|(name, content)| Listed::new(name.clone(), Checksum::Sha256(Digest::of(content))))
                .collect(),
        };
        let (manifest, name) = (manifest.to_text(), format!("{stem}{MANIFEST_SUFFIX}"));
        let signature = key.sign(Namespace::Manifest, manifest.as_bytes())?;
        files.extend([(name.clone(), manifest.into()), (format!("{name}{SIGNATURE_SUFFIX}"), signature.into())]);
        Ok(files)
    }

    fn put_in_place(&self, path: &Path, content: &[u8]) -> Result<()> {
        if path.exists() {
            return durable::sync_folder(durable::parent(path));
        }
        // A diode sends whatever appears in its folder, so the draft is kept out of it where a rename allows that.
        let (scratch, folder) = (self.site.layout.scratch(), durable::parent(path));
        let is_same_file_system = fs_err::metadata(&scratch)?.dev() == fs_err::metadata(folder)?.dev();
        // Two mounts of one file system look alike, and still refuse the rename.
        if is_same_file_system && durable::write_through(&scratch, path, content).is_ok() {
            return Ok(());
        }
        durable::write(path, content)
    }
}
