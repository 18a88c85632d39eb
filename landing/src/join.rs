//! The pipeline's step that puts together the files which came in parts.

use std::io::Read;

use icelock_base::{Check, FileDigest, Finding, Result, text};
use icelock_ledger::Request;
use icelock_trust::{JoinedFile, ListedFile};
use icelock_validators::InputFile;

use crate::Landing;
use crate::case::Case;
use crate::seal::Sealed;

/// Replaces each file's parts by the whole file, which is then checked like any other. Returns
/// `None` if the parts do not make the file that the manifest states.
pub fn join<'a>(
    landing: &Landing<'_>,
    request: &Request,
    joined: &[JoinedFile],
    mut sealed: Sealed<'a>,
    case: &mut Case,
) -> Result<Option<Sealed<'a>>> {
    for whole in joined {
        let mut parts = sealed.take_files(|file| whole.has_part(&file.name));
        parts.sort_by(|one, other| one.name.cmp(&other.name));
        let detail = format!(
            "a file that is joined from {}",
            text::counted(parts.len(), "part")
        );
        let refusal = |problem: &str| {
            let hint = "write the delivery anew with `icelock pack --disc-size`";
            Finding::error(Check::Checksum, problem)
                .in_file(&whole.name)
                .hint(hint)
        };
        if parts.is_empty() || case.import.files.iter().any(|file| file.name == whole.name) {
            case.report.fail(
                detail,
                refusal("the manifest must list this file's parts, and not the file itself"),
            );
            return Ok(None);
        }

        let task = landing.monitor.task(
            "joining the parts",
            parts.iter().map(|part| part.bytes).sum(),
        );
        let copy = landing.vault.copy_in(
            Parts {
                rest: &parts,
                current: None,
            },
            false,
            &task,
        )?;
        if copy.digest != whole.digest {
            case.report.fail(detail, refusal("each part matches the manifest, but together they are another file than it states"));
            return Ok(None);
        }
        let kept = FileDigest {
            name: whole.name.clone(),
            digest: copy.digest,
            bytes: copy.bytes,
        };
        landing.keep_for(request, &kept, copy)?;

        let local = landing.vault.fetch(&kept.digest, &task)?;
        let holds_rows = !ListedFile::is_attachment(&kept.name);
        let import = &mut case.import;
        for part in parts {
            import.attachments.push(part.name.clone());
            import.wrappers.push(part.name);
        }
        if !holds_rows {
            import.attachments.push(kept.name.clone());
        }
        let file = InputFile {
            name: kept.name.clone(),
            path: local.path.clone(),
            bytes: kept.bytes,
            holds_rows,
            delivered: Some(kept.digest),
            ..InputFile::default()
        };
        import.files.push(kept);
        sealed.add(file, local);
        case.report.record_check(Check::Checksum, detail, []);
    }
    Ok(Some(sealed))
}

/// Reads one file after another, with only one open at a time.
struct Parts<'a> {
    rest: &'a [InputFile],
    current: Option<fs_err::File>,
}

impl Read for Parts<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        loop {
            if let Some(file) = &mut self.current {
                let length = file.read(buffer)?;
                if length > 0 || buffer.is_empty() {
                    return Ok(length);
                }
            }
            let Some(next) = self.rest.split_off_first() else {
                return Ok(0);
            };
            self.current = Some(fs_err::File::open(&next.path)?);
        }
    }
}
