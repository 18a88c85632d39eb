use std::path::{Path, PathBuf};

use icelock_base::{Digest, Error, Monitor, Result, Task, text};
use icelock_site::durable;
use icelock_trust::{
    Checksum, Headers, ListedFile, MANIFEST_SUFFIX, Manifest, Namespace, PersonalKey, SIGNATURE_SUFFIX, normalised_name,
};
use icelock_validators::{flat_name, is_job_marker, unfinished_table};
use serde::Serialize;

use super::inputs::input_files;

/// That of most file systems.
const LONGEST_NAME: usize = 255;

/// A delivery to be written.
pub struct Parcel<'a> {
    pub feed: &'a str,
    pub sequence: u64,
    pub label: &'a str,
    pub rows: Option<u64>,
    pub files: &'a [PathBuf],
}

#[derive(Serialize)]
pub struct Packed {
    pub sequence: u64,
    /// Of the manifest.
    pub digest: Digest,
    pub manifest: PathBuf,
    pub signature: PathBuf,
    pub files: Vec<PathBuf>,
}

impl Parcel<'_> {
    /// Names are flat and carry the feed and number, because diodes drop folders and refuse a name that exists.
    /// Nothing appears in `out` until every file is copied, and no different file is ever replaced.
    pub fn pack(&self, key: &PersonalKey, out: &Path, monitor: &Monitor) -> Result<Packed> {
        if !text::is_plain_name(self.feed) {
            return Err(Error::invalid(format!("{:?} cannot be a feed's name", self.feed))
                .hint("give the name under [feeds] at the site"));
        }
        if self.label.trim().is_empty() || self.label.contains(char::is_control) {
            return Err(Error::invalid(format!("{:?} cannot be a label", self.label))
                .hint("give one of the site's levels, such as INTERNAL"));
        }
        let mut inputs = input_files(self.files)?;
        // A flat name would hide such a folder from the site.
        if let Some(refusal) = inputs.iter().find_map(|input| unfinished_table(&input.name)) {
            let file = refusal.file.unwrap_or_default();
            return Err(Error::refused(refusal.problem).at(file).hint(refusal.hint.unwrap_or_default()));
        }
        // Diodes and copying tools treat hidden files in their own ways, and the manifest has better checksums.
        inputs.retain(|input| !(is_job_marker(&input.name) && input.name.ends_with(".crc")));
        durable::create_folder(out)?;
        let stem = format!("{}-{:06}", self.feed, self.sequence);
        let task = monitor.task("packing", inputs.iter().map(|input| input.bytes).sum());
        let (mut listed, mut drafts, mut digests) = (Vec::<ListedFile>::new(), Vec::new(), Vec::new());
        for input in &inputs {
            let name = normalised_name(&flat_name(&stem, &input.name));
            if name.len() > LONGEST_NAME {
                return Err(Error::invalid(format!(
                    "{} would get a name of more than {LONGEST_NAME} bytes",
                    input.name
                ))
                .hint("put the files in a tar or zip archive, and pack that"));
            }
            if listed.iter().any(|other| other.name.to_lowercase() == name.to_lowercase()) {
                return Err(Error::invalid(format!("two files would both be called {name}")).hint("rename one of them"));
            }
            let mut draft = durable::draft(out)?;
            let (digest, _) = Digest::copy_and_hash(&mut fs_err::File::open(&input.path)?, &mut draft, &task)?;
            listed.push(ListedFile::new(name, Checksum::Sha256(digest)));
            digests.push(digest);
            drafts.push(draft);
        }
        let headers = Headers {
            feed: Some(self.feed.to_owned()),
            sequence: Some(self.sequence),
            label: Some(self.label.trim().to_owned()),
            rows: self.rows,
            is_escaped: false,
        };
        let files: Vec<PathBuf> = listed.iter().map(|file| out.join(&file.name)).collect();

        let manifest = Manifest { headers, files: listed }.to_text();
        let packed = Packed {
            sequence: self.sequence,
            digest: Digest::of(&manifest),
            manifest: out.join(format!("{stem}{MANIFEST_SUFFIX}")),
            signature: out.join(format!("{stem}{MANIFEST_SUFFIX}{SIGNATURE_SUFFIX}")),
            files,
        };

        for (path, digest) in packed.files.iter().zip(digests).chain([(&packed.manifest, packed.digest)]) {
            if path.exists() && Digest::of_file(path, &Task::unwatched())? != digest {
                return Err(Error::invalid(format!("{} exists, with other content", path.display()))
                    .hint("use the next sequence number, or remove the earlier files if this is a corrected resend"));
            }
        }
        drafts.into_iter().zip(&packed.files).try_for_each(|(draft, path)| durable::publish(draft, path))?;
        durable::write(&packed.manifest, manifest.as_bytes())?;
        durable::write(&packed.signature, key.sign(Namespace::Manifest, manifest.as_bytes())?.as_bytes())?;
        Ok(packed)
    }
}
