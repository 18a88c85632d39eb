//! The pipeline's step that opens the encrypted files which a signature covers as they came. A file
//! whose signature is inside its encryption has been opened by the inbox already.

use icelock_base::{Check, FileDigest, Finding, Result, text};
use icelock_ledger::Request;
use icelock_trust::encryption::DecryptionKeys;
use icelock_trust::{ListedFile, ManifestName, without_signature_suffix};
use icelock_validators::{Decrypted, InputFile, Inspector, is_wrapped};

use crate::Landing;
use crate::case::Case;
use crate::inbox::folder::base_name;
use crate::seal::Sealed;

/// The most layers of encryption and signing that are taken off one file.
pub const MAX_LAYERS: usize = 3;

/// Replaces each encrypted file by its content. Returns `None` if one cannot be opened.
pub fn decrypt<'a>(
    landing: &Landing<'_>,
    request: &Request,
    mut sealed: Sealed<'a>,
    case: &mut Case,
) -> Result<Option<Sealed<'a>>> {
    let mut encrypted = Vec::new();
    for (position, file) in sealed.files().iter().enumerate() {
        if is_wrapped(&file.name, &file.path)? {
            encrypted.push((position, file.clone()));
        }
    }
    if encrypted.is_empty() {
        return Ok(Some(sealed));
    }

    let detail = format!(
        "the decryption of {}",
        text::counted(encrypted.len(), "file")
    );
    let keys = landing.site.decryption.read_keys()?;
    for (position, file) in encrypted {
        let decrypted = match landing.unwrap_layers(&file, &keys, |_| false)? {
            Ok(decrypted) => decrypted,
            Err(finding) => {
                case.report.fail(detail, *finding);
                return Ok(None);
            }
        };
        let name = decrypted.file.name.clone();
        if case.import.files.iter().any(|other| other.name == name) {
            let finding = Finding::error(
                Check::Format,
                format!("the delivery has {name} both encrypted and as it is"),
            );
            case.report.fail(
                detail,
                finding.in_file(&file.name).hint("send each file once"),
            );
            return Ok(None);
        }

        let kept = keep_content(landing, request, &decrypted.file)?;
        let copy = landing.vault.fetch(
            &kept.digest,
            &landing.monitor.task("fetching from the vault", kept.bytes),
        )?;
        let holds_rows = file.holds_rows && may_hold_rows(&name);
        let import = &mut case.import;
        if !holds_rows {
            import.attachments.push(name.clone());
        }
        if file.holds_rows {
            import.attachments.push(file.name.clone());
        }
        import.wrappers.push(file.name.clone());
        let content = InputFile {
            name,
            path: copy.path.clone(),
            bytes: kept.bytes,
            holds_rows,
            delivered: Some(kept.digest),
            ..file
        };
        import.files.push(kept);
        sealed.replace(position, content, copy);
    }
    case.report.record_check(Check::Format, detail, []);
    Ok(Some(sealed))
}

impl Landing<'_> {
    /// Has the sandbox take the layers off a file, until none is left or `is_enough` returns true.
    pub(crate) fn unwrap_layers(
        &self,
        file: &InputFile,
        keys: &DecryptionKeys,
        is_enough: impl Fn(&Decrypted) -> bool,
    ) -> Result<Result<Decrypted, Box<Finding>>> {
        let scratch = self.site.layout.scratch();
        let inspector = Inspector::plain(&self.site.inspection, &scratch, self.monitor);
        let mut outcome = inspector.decrypt(file, keys)?;
        for _ in 1..MAX_LAYERS {
            match &outcome {
                Ok(layer)
                    if !is_enough(layer) && is_wrapped(&layer.file.name, &layer.file.path)? =>
                {
                    outcome = inspector.decrypt(&layer.file, keys)?;
                }
                Ok(_) | Err(_) => break,
            }
        }
        Ok(outcome)
    }
}

/// Puts a file's content into the vault.
fn keep_content(
    landing: &Landing<'_>,
    request: &Request,
    content: &InputFile,
) -> Result<FileDigest> {
    let task = landing.monitor.task("copying to the vault", content.bytes);
    let (copy, ()) = landing.vault.move_in(&content.path, &task, |_| ())?;
    let kept = FileDigest {
        name: content.name.clone(),
        digest: copy.digest,
        bytes: copy.bytes,
    };
    landing.keep_for(request, &kept, copy)?;
    Ok(kept)
}

/// An encrypted release has its own manifest and signature among its files.
fn may_hold_rows(name: &str) -> bool {
    let signed = without_signature_suffix(name);
    !ListedFile::is_attachment(name) && ManifestName::of(base_name(signed)).is_none()
}
