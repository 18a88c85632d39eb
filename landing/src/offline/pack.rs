//! `icelock pack`: writing data files as a signed delivery.

use std::collections::HashMap;
use std::io::Read;
use std::path::{Path, PathBuf};

use icelock_base::{Digest, Error, Monitor, Result, Task, text};
use icelock_site::durable;
use icelock_trust::{
    Checksum, Headers, JoinedFile, ListedFile, MANIFEST_SUFFIX, Manifest, Namespace, PersonalKey,
    SIGNATURE_SUFFIX, normalised_name,
};
use icelock_validators::{InputFile, flat_name, is_job_marker, unfinished_table};
use serde::Serialize;
use tempfile::NamedTempFile;

use super::discs::{Piece, spread};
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
    /// The size of each disc, if the delivery is to be spread over several.
    pub disc_size: Option<u64>,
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
    /// The folder of each disc, if there are discs. Each has the manifest and its signature.
    pub discs: Vec<PathBuf>,
}

/// A data file that has been copied to a temporary name in the output folder.
struct CopiedFile {
    /// The name that it has in the delivery.
    name: String,
    /// The number of its disc.
    disc: u64,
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
        let sizes = Vec::from_iter(inputs.iter().map(|input| input.bytes));
        let pieces = spread(&sizes, self.disc_size.unwrap_or(u64::MAX))?;
        let mut copies = Vec::new();
        let mut joined = Vec::new();
        for ((input, name), pieces) in inputs
            .iter()
            .zip(self.flat_names(&inputs, &stem)?)
            .zip(&pieces)
        {
            joined.extend(copy_file(input, name, pieces, out, &mut copies, &task)?);
        }

        let last_disc = copies.last().map_or(1, |copy| copy.disc);
        let folder_of = |disc: u64| match self.disc_size {
            Some(_) => out.join(format!("disc-{disc}")),
            None => out.to_owned(),
        };
        let folders = Vec::from_iter((1..=last_disc).map(folder_of));
        let manifest_name = format!("{stem}{MANIFEST_SUFFIX}");
        let signature_name = format!("{manifest_name}{SIGNATURE_SUFFIX}");
        let manifest = self.manifest(&copies, last_disc, joined).to_text();
        let packed = Packed {
            sequence: self.sequence,
            digest: Digest::of(&manifest),
            manifest: folder_of(1).join(&manifest_name),
            signature: folder_of(1).join(&signature_name),
            files: copies
                .iter()
                .map(|copy| folder_of(copy.disc).join(&copy.name))
                .collect(),
            discs: if self.disc_size.is_some() {
                folders.clone()
            } else {
                Vec::new()
            },
        };
        for (copy, path) in copies.iter().zip(&packed.files) {
            require_absent_or_same(path, copy.digest)?;
        }
        for folder in &folders {
            require_absent_or_same(&folder.join(&manifest_name), packed.digest)?;
        }

        let signature = key.sign(Namespace::Manifest, manifest.as_bytes())?;
        for (copy, path) in copies.into_iter().zip(&packed.files) {
            durable::create_folder(durable::parent(path))?;
            durable::publish(copy.draft, path)?;
        }
        for folder in &folders {
            durable::write(&folder.join(&manifest_name), manifest.as_bytes())?;
            durable::write(&folder.join(&signature_name), signature.as_bytes())?;
        }
        Ok(packed)
    }

    /// Gives each file a name without folders that begins with `stem`. The name keeps the file's
    /// path within a folder that the sender has named.
    fn flat_names(&self, inputs: &[InputFile], stem: &str) -> Result<Vec<String>> {
        let mut names = Vec::new();
        let manifest = format!("{stem}{MANIFEST_SUFFIX}").to_lowercase();
        let mut taken = HashMap::from([
            (
                format!("{manifest}{SIGNATURE_SUFFIX}"),
                "the manifest's signature",
            ),
            (manifest, "the manifest"),
        ]);
        for input in inputs {
            let within = self
                .files
                .iter()
                .find_map(|folder| Path::new(&input.name).strip_prefix(folder).ok());
            let depth = within.map_or(0, |path| path.components().count().saturating_sub(1));
            let name = normalised_name(&flat_name(stem, &input.name, depth));
            let suffix = if self.disc_size.is_some() {
                ".part001".len()
            } else {
                0
            };
            if name.len() + suffix > LONGEST_NAME {
                return Err(Error::invalid(format!(
                    "{} would get a name of more than {LONGEST_NAME} bytes",
                    input.name
                ))
                .hint("put the files in a tar or zip archive, and pack that"));
            }
            if let Some(other) = taken.insert(name.to_lowercase(), &input.name) {
                return Err(Error::invalid(format!(
                    "{} and {other} would both be called {name}",
                    input.name
                ))
                .hint("rename that file; upper and lower case count as the same on many discs"));
            }
            names.push(name);
        }
        Ok(names)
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

    fn manifest(&self, copies: &[CopiedFile], discs: u64, joined: Vec<JoinedFile>) -> Manifest {
        let headers = Headers {
            feed: Some(self.feed.to_owned()),
            sequence: Some(self.sequence),
            label: Some(self.label.trim().to_owned()),
            rows: self.rows,
            is_escaped: false,
            discs: Some(discs).filter(|discs| *discs > 1),
            joined,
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

/// Copies and hashes each piece of a file. Returns the whole file if it has several.
fn copy_file(
    input: &InputFile,
    name: String,
    pieces: &[Piece],
    out: &Path,
    copies: &mut Vec<CopiedFile>,
    task: &Task,
) -> Result<Option<JoinedFile>> {
    let mut source = fs_err::File::open(&input.path)?;
    for (piece, number) in pieces.iter().zip(1..) {
        let mut draft = durable::draft(out)?;
        // The last piece goes to the end, even if the file has grown meanwhile.
        let length = if number == pieces.len() {
            u64::MAX
        } else {
            piece.bytes
        };
        let (digest, _) = Digest::copy_and_hash(
            &mut Read::by_ref(&mut source).take(length),
            &mut draft,
            task,
        )?;
        let name = match pieces {
            [_] => name.clone(),
            _ => format!("{name}.part{number:03}"),
        };
        copies.push(CopiedFile {
            name,
            disc: piece.disc,
            digest,
            draft,
        });
    }
    if pieces.len() == 1 {
        return Ok(None);
    }
    let digest = Digest::of_file(&input.path, &Task::unwatched())?;
    Ok(Some(JoinedFile { name, digest }))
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
