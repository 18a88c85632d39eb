//! Encrypting a release for a destination that has `encrypt_to`.
//!
//! Every file is encrypted, including the manifest and its signature, so the recipient gets back
//! exactly a plain release. A second manifest, in the clear, lists the encrypted files. With that,
//! anyone can check that the release is whole, and another site can take it as a delivery.

use std::io::Seek;

use icelock_base::{FileDigest, Result, Task, clock};
use icelock_ledger::{Intent, Request};
use icelock_trust::encryption::Recipients;
use icelock_trust::{Headers, SecretKey};
use serde::{Deserialize, Serialize};

use crate::Exporter;
use crate::release::{PlainFile, SignedFiles, signed_manifest};

/// What the name of the outer manifest has between the release's name and its suffix.
pub const ENCRYPTED: &str = ".encrypted";

/// The encrypted files of a release that has not ended yet. Encrypting again would give other
/// bytes, so a release that was interrupted is finished with these.
#[derive(Serialize, Deserialize)]
pub(crate) struct EncryptedFiles(Vec<FileDigest>);

impl Intent for EncryptedFiles {
    const KIND: &'static str = "encrypted_files";
}

impl Exporter<'_> {
    /// Encrypts a release's files, and puts them into the vault with their own signed manifest.
    pub(crate) fn encrypt(
        &self,
        request: &Request,
        files: Vec<PlainFile>,
        recipients: &Recipients,
        headers: Headers,
        stem: &str,
        key: &SecretKey,
    ) -> Result<SignedFiles> {
        let task = self.monitor.task(
            "encrypting",
            files.iter().map(|plain| plain.file.bytes).sum(),
        );
        let mut listed = Vec::new();
        let mut copies = Vec::new();
        for PlainFile { file, content } in files {
            let scratch = self.site.layout.scratch();
            let mut encrypted = tempfile::tempfile_in(&scratch)?;
            if let Some(content) = content {
                recipients.encrypt(content.as_slice(), &mut encrypted, clock::now())?;
            } else {
                let mut plain = tempfile::tempfile_in(&scratch)?;
                self.vault.copy_out(&file.digest, &mut plain, &task)?;
                plain.rewind()?;
                recipients.encrypt(plain, &mut encrypted, clock::now())?;
            }
            encrypted.rewind()?;
            let copy = self.vault.copy_in(encrypted, false, &Task::unwatched())?;
            listed.push(FileDigest {
                name: format!("{}{}", file.name, recipients.suffix()),
                digest: copy.digest,
                bytes: copy.bytes,
            });
            copies.push(copy);
        }

        // The number of rows says something about the content, so it stays inside.
        let headers = Headers {
            rows: None,
            ..headers
        };
        let envelope = signed_manifest(listed.iter(), headers, &format!("{stem}{ENCRYPTED}"), key)?;
        listed.extend(envelope.iter().map(|plain| plain.file.clone()));

        // The intent comes first, so that no file is in the vault unaccounted for.
        let intent = EncryptedFiles(listed);
        self.ledger
            .write(|transaction| transaction.record_intent(request.id, &intent))?;
        for copy in copies {
            copy.keep()?;
        }
        for content in envelope.iter().filter_map(|plain| plain.content.as_ref()) {
            self.vault.put(content)?;
        }
        Ok(SignedFiles(intent.0))
    }

    /// Returns the files of an earlier attempt, if the vault has them all. Otherwise none of them
    /// has left, and they are deleted.
    pub(crate) fn encrypted_earlier(&self, request: &Request) -> Result<Option<SignedFiles>> {
        let Some(EncryptedFiles(files)) = self.ledger.read()?.intent(request.id)? else {
            return Ok(None);
        };
        let mut is_complete = true;
        for file in &files {
            is_complete &= self.vault.size(&file.digest)?.is_some();
        }
        if is_complete {
            return Ok(Some(SignedFiles(files)));
        }
        for file in &files {
            self.vault.erase(&file.digest)?;
        }
        Ok(None)
    }
}
