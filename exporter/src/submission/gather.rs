//! Putting together the files of one version of a submission: those that were uploaded, and those
//! that stay from the version before.

use std::collections::HashSet;
use std::path::PathBuf;

use icelock_base::{Context, Error, FileDigest, Result, text};
use icelock_ledger::Request;
use icelock_site::{Destination, HashedCopy, LocalCopy};
use icelock_trust::{ListedFile, ManifestName, normalised_name, without_signature_suffix};

use super::{Screened, SubmissionBody, Upload};
use crate::Exporter;

/// A reviewer looks at each file, and a page shows them all.
const MAX_FILES: usize = 100;

/// A release puts its own name before a file's, and encryption a suffix after it.
const MAX_NAME_BYTES: usize = 150;

const MAX_DESCRIPTION_CHARACTERS: usize = 4000;

/// One file of a submission. Its content cannot change any more.
pub(crate) struct FrozenFile<'a> {
    pub file: FileDigest,
    pub description: String,
    pub is_supporting: bool,
    pub content: Content<'a>,
}

pub(crate) enum Content<'a> {
    /// The vault does not keep this copy yet.
    Uploaded(HashedCopy<'a>),
    Kept(LocalCopy),
}

impl FrozenFile<'_> {
    pub fn path(&self) -> PathBuf {
        match &self.content {
            Content::Uploaded(copy) => copy.path().to_owned(),
            Content::Kept(copy) => copy.path.clone(),
        }
    }
}

impl<'a> Exporter<'a> {
    /// Copies the uploads, so that what is screened is what leaves.
    pub(crate) fn gather_files(
        &self,
        body: &SubmissionBody,
        uploads: &[Upload],
        earlier: Option<&Request>,
        destination: &Destination,
    ) -> Result<Vec<FrozenFile<'a>>> {
        let mut files = match earlier {
            Some(request) => self.files_of(request)?,
            None => Vec::new(),
        };
        for name in &body.remove {
            files.remove(position_of(name, &files)?);
        }

        let mut names = HashSet::new();
        for upload in uploads {
            let name = normalised_name(&upload.name);
            require_safe_name(&name)?;
            if !names.insert(name.to_lowercase()) {
                return Err(invalid(
                    format!("two files are called {name}"),
                    "rename one of them",
                ));
            }
            // A new version of a supporting file must not leave because a flag was forgotten.
            let replaced = files
                .iter()
                .position(|other| other.file.name.to_lowercase() == name.to_lowercase());
            let replaced = replaced.map(|position| files.remove(position));
            let (file, copy) = self.copy_upload(name, upload, &files, destination)?;
            files.push(FrozenFile {
                file,
                is_supporting: replaced
                    .as_ref()
                    .is_some_and(|replaced| replaced.is_supporting),
                description: replaced
                    .map(|replaced| replaced.description)
                    .unwrap_or_default(),
                content: Content::Uploaded(copy),
            });
        }

        for name in &body.supporting {
            let position = position_of(name, &files)?;
            files[position].is_supporting = true;
        }
        for (name, description) in &body.descriptions {
            let position = position_of(name, &files)?;
            description
                .trim()
                .clone_into(&mut files[position].description);
        }
        files.sort_by(|one, other| {
            (one.is_supporting, &one.file.name).cmp(&(other.is_supporting, &other.file.name))
        });
        require_complete(&files)?;
        Ok(files)
    }

    fn files_of(&self, request: &Request) -> Result<Vec<FrozenFile<'a>>> {
        let mut session = self.ledger.read()?;
        let dossier = session.dossier(request)?;
        let Some(submission) = dossier.submission() else {
            return Ok(Vec::new());
        };
        let screened: Vec<Screened> = session.annex(&submission.screening)?;
        drop(session);

        let mut files = Vec::new();
        for (submitted, screened) in submission.files.iter().zip(screened) {
            let file = submitted.typed.file.clone();
            let task = self.monitor.task("verifying the vault", file.bytes);
            if let Some(damage) = self.vault.find_damage(&file.digest, &task)? {
                return Err(Error::fault(format!("{} {damage}", file.name))
                    .hint("submit the files as a new request"));
            }
            files.push(FrozenFile {
                content: Content::Kept(self.vault.fetch(&file.digest, &task)?),
                file,
                description: screened.description,
                is_supporting: submitted.is_supporting,
            });
        }
        Ok(files)
    }

    fn copy_upload(
        &self,
        name: String,
        upload: &Upload,
        others: &[FrozenFile<'_>],
        destination: &Destination,
    ) -> Result<(FileDigest, HashedCopy<'a>)> {
        let metadata = fs_err::metadata(&upload.path).or_invalid("cannot read a file")?;
        if !metadata.is_file() {
            return Err(invalid(
                format!("{name} is not a regular file"),
                "name each file itself",
            ));
        }
        if others.len() >= MAX_FILES {
            return Err(invalid(
                format!("a request may have at most {MAX_FILES} files"),
                "make several requests",
            ));
        }
        let total = metadata.len() + others.iter().map(|other| other.file.bytes).sum::<u64>();
        if total > destination.max_size {
            let problem = format!(
                "with {name}, the files have more than the {} that {} takes",
                text::counted(destination.max_size, "byte"),
                destination.name
            );
            return Err(invalid(
                problem,
                "submit less, or have the destination's `max_size` raised",
            ));
        }
        let source = fs_err::File::open(&upload.path).or_invalid("cannot read a file")?;
        let task = self.monitor.task("copying to the vault", metadata.len());
        let copy = self
            .vault
            .copy_in(std::io::Read::take(source, metadata.len()), false, &task)?;
        Ok((
            FileDigest {
                name,
                digest: copy.digest,
                bytes: copy.bytes,
            },
            copy,
        ))
    }
}

fn position_of(name: &str, files: &[FrozenFile<'_>]) -> Result<usize> {
    let name = normalised_name(name);
    files
        .iter()
        .position(|frozen| frozen.file.name == name)
        .ok_or_else(|| {
            let hint = text::suggest(&name, files.iter().map(|frozen| frozen.file.name.as_str()));
            invalid(
                format!(
                    "there is no file {:?} among those that are submitted",
                    text::clipped(&name)
                ),
                &hint,
            )
        })
}

/// A name becomes that of a file at the destination, beside the release's own files.
pub fn require_safe_name(name: &str) -> Result<()> {
    let is_plain = !name.is_empty()
        && name.len() <= MAX_NAME_BYTES
        && !name.starts_with('.')
        && !name.contains(['/', '\\', '"'])
        && text::printable(name) == name;
    if !is_plain {
        let hint =
            "give it a name of at most 150 bytes, without slashes, quotes or a dot at its start";
        return Err(invalid(
            format!(
                "{:?} cannot be the name of a released file",
                text::clipped(name)
            ),
            hint,
        ));
    }
    let released = format!("release.{name}");
    if ListedFile::is_attachment(&released)
        || ManifestName::of(without_signature_suffix(&released)).is_some()
    {
        return Err(invalid(
            format!("{name} would be taken for one of the release's own files"),
            "rename it",
        ));
    }
    Ok(())
}

fn require_complete(files: &[FrozenFile<'_>]) -> Result<()> {
    if files.iter().all(|frozen| frozen.is_supporting) {
        return Err(invalid(
            "there is no file to release".to_owned(),
            "give at least one that is not supporting",
        ));
    }
    for FrozenFile {
        file, description, ..
    } in files
    {
        let name = &file.name;
        if description.is_empty() {
            let hint = format!(
                "say what it shows and what it was made from, with --describe '{name}=TEXT'"
            );
            return Err(invalid(format!("{name} has no description"), &hint));
        }
        if description.chars().count() > MAX_DESCRIPTION_CHARACTERS {
            return Err(invalid(
                format!("the description of {name} has more than 4,000 characters"),
                "put the rest in a supporting file",
            ));
        }
    }
    Ok(())
}

fn invalid(problem: String, hint: &str) -> Error {
    Error::invalid(problem).hint(hint).in_field("files")
}
