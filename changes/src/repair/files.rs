//! The files that a repair copies: sound ones back from a backup, and other engines' out of the
//! table.

use std::path::Path;

use icelock_base::{Digest, FileDigest, Result};
use icelock_site::{Vault, durable};
use icelock_store::FileChecker;

use super::survey::{SoundCopy, Survey};
use crate::Changer;

/// The extensions that a file keeps when it is set aside.
const DATA_FILE_EXTENSIONS: [&str; 3] = ["parquet", "avro", "orc"];

/// Puts back each damaged file of the table and of the vault that has a sound copy. A copy is used
/// only if it has the digest that the ledger recorded.
pub(super) fn restore_sound_copies(
    changer: &Changer<'_>,
    survey: &Survey,
    checker: &mut FileChecker<'_>,
) -> Result<()> {
    let scratch = changer.site.layout.scratch();
    let task = changer.monitor.task("restoring files", 0);

    for damaged in &survey.damaged_files {
        if let Some(SoundCopy::Backup(backup)) = &damaged.copy {
            let file = &damaged.file;
            checker.copy(
                [backup, &survey.recorded.files],
                &file.name,
                &file.digest,
                &scratch,
                &task,
            )?;
        }
    }

    for source in changer.site.sources.values() {
        changer.vault.put(&source.content)?;
    }

    for damaged in &survey.damaged_originals {
        if let Some(SoundCopy::Backup(backup)) = &damaged.copy {
            let digest = &damaged.file.digest;
            checker.copy(
                [backup, changer.vault.store()],
                &Vault::name(digest),
                digest,
                &scratch,
                &task,
            )?;
        }
    }
    Ok(())
}

/// Copies other engines' data files to `state/set-aside/`, and returns the copies. Each copy is
/// named by its digest, because another engine's file names can hold partition values.
pub(super) fn set_aside_foreign_files(
    changer: &Changer<'_>,
    survey: &Survey,
) -> Result<Vec<FileDigest>> {
    let layout = &changer.site.layout;
    let folder = layout.foreign_files(&survey.recorded.name);
    let task = changer.monitor.task("setting files aside", 0);

    let mut copies = Vec::new();
    for name in &survey.foreign_files {
        let Some(mut source) = survey.recorded.files.open(name)? else {
            continue;
        };
        let mut draft = durable::draft(&layout.scratch())?;
        let (digest, bytes) = Digest::copy_and_hash(&mut source, &mut draft, &task)?;

        let path = folder
            .join(&digest.hex()[..32])
            .with_extension(known_extension(name));
        durable::create_private_folder(&folder)?;
        durable::publish(draft, &path)?;

        let relative_path = path.strip_prefix(layout.set_aside()).unwrap_or(&path);
        copies.push(FileDigest {
            name: relative_path.to_string_lossy().into_owned(),
            digest,
            bytes,
        });
    }
    Ok(copies)
}

/// Returns a file's extension if it is that of a data file, and otherwise an empty one.
fn known_extension(name: &str) -> &str {
    match Path::new(name)
        .extension()
        .and_then(|extension| extension.to_str())
    {
        Some(extension) if DATA_FILE_EXTENSIONS.contains(&extension) => extension,
        Some(_) | None => "",
    }
}
