//! The files of a delivery that has no signed manifest. They go into the vault before the request
//! is opened, and the site writes a statement that takes the manifest's place.

use std::collections::BTreeMap;
use std::path::PathBuf;

use icelock_base::{FileDigest, Result, text};
use icelock_ledger::WithoutManifest;
use icelock_site::{HashedCopy, Site, failpoint};
use icelock_trust::{Headers, ListedFile, Manifest, Proof};
use icelock_validators::is_litter;

use super::PassRunner;
use crate::Landing;
use crate::authentication::{Authenticated, Sender, Unauthenticated};
use crate::inbox::arrival::SeenFile;
use crate::inbox::envelope::Envelope;
use crate::inbox::folder::{Entry, Folder, Stamp, base_name, beside_manifest};
use crate::inbox::receive::Delivery;

/// A delivery's files, which the vault has.
#[derive(Default, Clone)]
pub struct Handover {
    pub sent: WithoutManifest,
    /// The files by their names within the folder.
    pub seen: BTreeMap<String, SeenFile>,
}

/// Copies of a delivery's files, which are deleted unless they are kept.
pub(super) struct Copies<'a> {
    /// The delivery's name within the folder.
    name: String,
    handover: Handover,
    copies: Vec<HashedCopy<'a>>,
}

/// What became of one look at a delivery without a manifest.
pub(super) enum Opened<'a> {
    Delivery(Box<Delivery<'a>>),
    Refused(Box<Envelope>, Box<Unauthenticated<'a>>),
    /// Its files may still change. The text says what is wrong with them now.
    Waiting(String),
}

impl Opened<'_> {
    pub fn still_changing() -> Self {
        Self::Waiting("it is still being written".to_owned())
    }
}

impl<'a> Copies<'a> {
    pub fn new(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            handover: Handover::default(),
            copies: Vec::new(),
        }
    }

    /// Copies one of the folder's files, and returns the copy's path. Returns `None` if the file
    /// has changed or gone since it was listed.
    pub fn copy(
        &mut self,
        landing: &Landing<'a>,
        folder: &Folder,
        name: &str,
        holds_rows: bool,
    ) -> Result<Option<PathBuf>> {
        let Some(entry @ Entry { stamp, .. }) = folder.regular_file(name) else {
            return Ok(None);
        };
        let Some((source, _)) = folder.open(entry)? else {
            return Ok(None);
        };
        failpoint::at(format_args!("reading {name}"))?;
        let copy = landing.vault.copy_in(
            &source,
            false,
            &landing.monitor.task("copying to the vault", stamp.bytes),
        )?;
        if Stamp::of(&source.metadata()?) != *stamp {
            return Ok(None);
        }
        let path = copy.path().to_owned();
        self.add(name, copy, *stamp, holds_rows);
        Ok(Some(path))
    }

    /// Adds a file under its name within the folder.
    pub fn add(&mut self, name: &str, copy: HashedCopy<'a>, stamp: Stamp, holds_rows: bool) {
        let subfolder = beside_manifest(&self.name, "");
        let listed = name.strip_prefix(&subfolder).unwrap_or(name).to_owned();
        let file = FileDigest {
            name: listed.clone(),
            digest: copy.digest,
            bytes: copy.bytes,
        };
        self.handover
            .seen
            .insert(name.to_owned(), SeenFile::kept(&file, stamp));
        self.handover.sent.files.push(file);
        if !holds_rows {
            self.handover.sent.wrappers.push(listed);
        }
        self.copies.push(copy);
    }

    pub fn sent(&mut self) -> &mut WithoutManifest {
        &mut self.handover.sent
    }

    /// Keeps the files, and returns them as an authenticated delivery.
    pub fn into_delivery(
        self,
        site: &'a Site,
        sender: Sender<'a>,
        signature: Option<Vec<u8>>,
        sequence: Option<u64>,
    ) -> Result<Opened<'a>> {
        let sent = self.handover.sent.clone();
        let statement = match &sender {
            Sender::Signer { proof, .. } => statement_of_signature(proof, &sent),
            Sender::Folder(feed) => format!(
                "# Unsigned, for the feed {}\n{}",
                feed.name,
                list_files(&sent)
            ),
        };
        let envelope = self.keep(statement, signature)?;
        let authenticated = Authenticated::of_files(site, &envelope, sender, &sent, sequence);
        Ok(Opened::Delivery(Box::new(Delivery {
            envelope,
            authenticated,
            other_folder: None,
            archive: None,
        })))
    }

    /// Keeps the files as they came, unless they may still be arriving. Nothing vouches for them,
    /// so none is ever read.
    pub fn into_refusal(
        mut self,
        refusal: Box<Unauthenticated<'a>>,
        signature: Option<Vec<u8>>,
        is_final: bool,
    ) -> Result<Opened<'a>> {
        if !is_final && !refusal.is_final {
            return Ok(Opened::Waiting(refusal.finding.problem));
        }
        let sent = self.sent();
        sent.wrappers = sent.files.iter().map(|file| file.name.clone()).collect();
        let statement = format!("# Refused as it came\n{}", list_files(sent));
        Ok(Opened::Refused(
            Box::new(self.keep(statement, signature)?),
            refusal,
        ))
    }

    fn keep(self, statement: String, signature: Option<Vec<u8>>) -> Result<Envelope> {
        for copy in self.copies {
            copy.keep()?;
        }
        Ok(Envelope::without_manifest(
            &self.name,
            statement.into_bytes(),
            signature,
            self.handover,
        ))
    }
}

/// States what a signature covers. A file's name and its encryption are not signed, so they are
/// left out, and a replay under another name or encryption has the same statement.
fn statement_of_signature(proof: &Proof, sent: &WithoutManifest) -> String {
    let content = match &proof.hash {
        Some(hash) => hex::encode(hash),
        None => text::list(sent.data_files().map(|file| file.digest.hex())),
    };
    let time = text::or_blank(proof.signed_at.map(|time| time.timestamp()));
    format!("# A signed file without a manifest\n# Signed-Hash: {content}\n# Signed-At: {time}\n")
}

fn list_files(sent: &WithoutManifest) -> String {
    let files = sent.files.iter().map(ListedFile::from);
    Manifest {
        headers: Headers::default(),
        files: files.collect(),
    }
    .to_text()
}

impl<'a> PassRunner<'a> {
    /// Returns whether a file is no delivery by itself: it is claimed already, or is a sender's
    /// temporary file. A file that an earlier pass has copied is claimed here.
    pub(super) fn is_taken(&mut self, name: &str) -> bool {
        if self
            .arrivals
            .iter()
            .any(|(_, arrival)| self.is_already_copied(arrival, name))
        {
            self.claims.mark_known(name.to_owned());
        }
        self.claims.contains(name) || is_litter(name) || base_name(name).starts_with('.')
    }

    /// Looks at the delivery that consists of these files, of which the first names it. It is left
    /// alone if it was not ready at the last look, and nothing has changed.
    pub(super) fn take_files(
        &mut self,
        names: &[String],
        open: impl FnOnce(&Self, bool) -> Result<Opened<'a>>,
    ) -> Option<Delivery<'a>> {
        let name = names.first()?;
        for name in names {
            self.claims.mark_known(name.clone());
        }
        let attempts = self.landing.attempts;
        let stamps = Vec::from_iter(names.iter().filter_map(|name| self.folder.stamp_of(name)));
        let is_final = self.media.is_some() || self.are_quiet(names);
        if !is_final && let Some(obstacle) = attempts.obstacle(&self.folder, name, &stamps) {
            self.pass.unsigned.push((name.clone(), obstacle));
            return None;
        }

        attempts.forget(name);
        let opened = open(self, is_final).map_err(|fault| fault.at(name));
        match self.ok_or_record_fault(None, opened)? {
            Opened::Delivery(delivery) => {
                self.claim(&delivery);
                return Some(*delivery);
            }
            Opened::Refused(envelope, refusal) => {
                let result = self.quarantine(&envelope, *refusal, None);
                self.ok_or_record_fault(None, result);
            }
            Opened::Waiting(obstacle) => {
                attempts.remember(name, &stamps, &obstacle);
                self.pass.unsigned.push((name.clone(), obstacle));
            }
        }
        None
    }
}
