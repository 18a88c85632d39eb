//! `icelock pack`: writing data files as a signed delivery.

use std::path::{Path, PathBuf};

use icelock_base::{Digest, Error, Monitor, Result, Task, text};
use icelock_site::durable;
use icelock_trust::{
    Checksum, Headers, ListedFile, MANIFEST_SUFFIX, Manifest, Namespace, PersonalKey,
    SIGNATURE_SUFFIX, normalised_name,
};
use icelock_validators::{InputFile, flat_name, is_job_marker, unfinished_table};
use serde::Serialize;
use tempfile::NamedTempFile;

use super::inputs::input_files;

/// The length in bytes of the longest file name that most file systems allow.
const LONGEST_NAME: usize = 255;

/// A delivery that a sender wants to write.
pub struct OutgoingDelivery<'a> {
    pub feed: &'a str,
    pub sequence: u64,
    pub label: &'a str,
    pub rows: Option<u64>,
    pub files: &'a [PathBuf],
}

/// The files of a delivery that has been written.
#[derive(Serialize)]
pub struct Packed {
    pub sequence: u64,
    /// The digest of the manifest.
    pub digest: Digest,
    pub manifest: PathBuf,
    pub signature: PathBuf,
    pub files: Vec<PathBuf>,
}

/// A data file that has been copied to a temporary name in the output folder.
struct CopiedFile {
    /// The name that it has in the delivery.
    name: String,
    digest: Digest,
    draft: NamedTempFile,
}

impl OutgoingDelivery<'_> {
    /// Writes the data files, their manifest and its signature into `out`.
    ///
    /// The names are flat and carry the feed and the sequence number, because diodes drop folders
    /// and refuse a name that already exists. Nothing appears in `out` until every file is copied,
    /// and no different file is ever replaced.
    pub fn pack(&self, key: &PersonalKey, out: &Path, monitor: &Monitor) -> Result<Packed> {
        self.validate_headers()?;
        let inputs = files_to_pack(self.files)?;

        durable::create_folder(out)?;
        let stem = format!("{}-{:06}", self.feed, self.sequence);
        let task = monitor.task("packing", inputs.iter().map(|input| input.bytes).sum());
        let copies = copy_files(&inputs, &stem, out, &task)?;

        let manifest = self.manifest(&copies).to_text();
        let packed = Packed {
            sequence: self.sequence,
            digest: Digest::of(&manifest),
            manifest: out.join(format!("{stem}{MANIFEST_SUFFIX}")),
            signature: out.join(format!("{stem}{MANIFEST_SUFFIX}{SIGNATURE_SUFFIX}")),
            files: copies.iter().map(|copy| out.join(&copy.name)).collect(),
        };

        for (copy, path) in copies.iter().zip(&packed.files) {
            require_absent_or_same(path, copy.digest)?;
        }
        require_absent_or_same(&packed.manifest, packed.digest)?;

        for (copy, path) in copies.into_iter().zip(&packed.files) {
            durable::publish(copy.draft, path)?;
        }
        durable::write(&packed.manifest, manifest.as_bytes())?;
        durable::write(
            &packed.signature,
            key.sign(Namespace::Manifest, manifest.as_bytes())?
                .as_bytes(),
        )?;
        Ok(packed)
    }

    fn validate_headers(&self) -> Result<()> {
        if !text::is_plain_name(self.feed) {
            return Err(
                Error::invalid(format!("{:?} cannot be a feed's name", self.feed))
                    .hint("give the name under [feeds] at the site"),
            );
        }
        if self.label.trim().is_empty() || self.label.contains(char::is_control) {
            return Err(
                Error::invalid(format!("{:?} cannot be a label", self.label))
                    .hint("give one of the site's levels, such as INTERNAL"),
            );
        }
        Ok(())
    }

    fn manifest(&self, copies: &[CopiedFile]) -> Manifest {
        let headers = Headers {
            feed: Some(self.feed.to_owned()),
            sequence: Some(self.sequence),
            label: Some(self.label.trim().to_owned()),
            rows: self.rows,
            is_escaped: false,
        };
        let files = copies
            .iter()
            .map(|copy| ListedFile::new(copy.name.clone(), Checksum::Sha256(copy.digest)))
            .collect();
        Manifest { headers, files }
    }
}

/// Returns the files at `paths` that belong in a delivery.
fn files_to_pack(paths: &[PathBuf]) -> Result<Vec<InputFile>> {
    let mut inputs = input_files(paths)?;

    // The site refuses an unfinished table by the names of its folders, which a flat name would
    // hide.
    if let Some(refusal) = inputs
        .iter()
        .find_map(|input| unfinished_table(&input.name))
    {
        let file = refusal.file.unwrap_or_default();
        return Err(Error::refused(refusal.problem)
            .at(file)
            .hint(refusal.hint.unwrap_or_default()));
    }

    // A job's hidden `.crc` files are left out. Diodes and copying tools treat hidden files in
    // their own ways, and the manifest has better checksums.
    inputs.retain(|input| !(is_job_marker(&input.name) && input.name.ends_with(".crc")));
    Ok(inputs)
}

/// Copies and hashes the files, and gives each a flat name that begins with `stem`.
fn copy_files(
    inputs: &[InputFile],
    stem: &str,
    out: &Path,
    task: &Task,
) -> Result<Vec<CopiedFile>> {
    let mut copies: Vec<CopiedFile> = Vec::new();
    for input in inputs {
        let name = normalised_name(&flat_name(stem, &input.name));
        if name.len() > LONGEST_NAME {
            return Err(Error::invalid(format!(
                "{} would get a name of more than {LONGEST_NAME} bytes",
                input.name
            ))
            .hint("put the files in a tar or zip archive, and pack that"));
        }
        if copies
            .iter()
            .any(|other| other.name.to_lowercase() == name.to_lowercase())
        {
            return Err(
                Error::invalid(format!("two files would both be called {name}"))
                    .hint("rename one of them"),
            );
        }

        let mut draft = durable::draft(out)?;
        let (digest, _) =
            Digest::copy_and_hash(&mut fs_err::File::open(&input.path)?, &mut draft, task)?;
        copies.push(CopiedFile {
            name,
            digest,
            draft,
        });
    }
    Ok(copies)
}

/// Fails if there is a file at `path` that does not have this digest.
fn require_absent_or_same(path: &Path, digest: Digest) -> Result<()> {
    if path.exists() && Digest::of_file(path, &Task::unwatched())? != digest {
        return Err(
            Error::invalid(format!("{} exists, with other content", path.display())).hint(
                "use the next sequence number, or remove the earlier files if this is a \
                 corrected resend",
            ),
        );
    }
    Ok(())
}
