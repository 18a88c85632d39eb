//! The commands for files that cross the gate as they are.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use clap::Args;
use icelock_api::Backend;
use icelock_api::NoInput;
use icelock_api::operations::files::{self, FileName, ReturnBody};
use icelock_base::{Digest, Error, FileDigest, Result, Task, text};
use icelock_exporter::NOT_REMEMBERED;
use icelock_ledger::{RequestId, State};
use icelock_review::submissions::{SubmissionBody, Upload, VoteBody};
use icelock_site::durable;
use icelock_trust::safe_relative_name;

use super::requests::report_outcome;
use crate::context::Context;
use crate::{Status, render, terminal};

#[derive(Args)]
pub struct FetchArgs {
    /// The id of a published delivery of files, such as I-12, or of a submission that you review
    pub id: RequestId,
    /// Fetch only these files [default: all]
    #[arg(value_name = "NAME")]
    pub names: Vec<String>,
    /// The folder to write the files into
    #[arg(long, value_name = "DIR")]
    pub out: PathBuf,
}

#[derive(Args)]
pub struct SubmitArgs {
    /// The files to release
    #[arg(value_name = "FILE", required_unless_present = "revises")]
    pub files: Vec<PathBuf>,
    /// The destination, which must have `files = true`
    #[arg(long, value_name = "DEST", required_unless_present = "revises")]
    pub to: Option<String>,
    /// What the files are needed for. This leaves with them
    #[arg(long, value_name = "TEXT", required_unless_present = "revises")]
    pub purpose: Option<String>,
    /// The label under which the files leave
    #[arg(long, required_unless_present = "revises")]
    pub label: Option<String>,
    /// What a file shows, and what it was made from. Each file needs this. It does not leave
    #[arg(long, value_name = "FILE=TEXT")]
    pub describe: Vec<String>,
    /// A file that the reviewers see and that never leaves, such as your code. Can be repeated
    #[arg(long, value_name = "FILE")]
    pub supporting: Vec<PathBuf>,
    /// Give this request of yours a new version. A file replaces the one with its name, and all
    /// else stays as it was
    #[arg(long, value_name = "ID")]
    pub revises: Option<RequestId>,
    /// With --revises, leave out this file. Can be repeated
    #[arg(long, value_name = "NAME", requires = "revises")]
    pub remove: Vec<String>,
}

#[derive(Args)]
#[command(group = clap::ArgGroup::new("vote").required(true))]
pub struct VoteArgs {
    /// The submission's id, such as E-3
    pub id: RequestId,
    /// The names of its files
    #[arg(value_name = "FILE", required = true)]
    pub files: Vec<String>,
    /// These files may leave
    #[arg(long, group = "vote")]
    pub accept: bool,
    /// These files must change, in this way. The requester reads it
    #[arg(long, value_name = "TEXT", group = "vote")]
    pub change: Option<String>,
    /// Vote only if the request still has this digest, as printed by `show`
    #[arg(long)]
    pub digest: Option<Digest>,
}

pub fn submit(context: &Context, arguments: SubmitArgs) -> Result<Status> {
    let SubmitArgs {
        mut files,
        to,
        purpose,
        label,
        describe,
        supporting,
        revises,
        remove,
    } = arguments;
    files.retain(|path| !supporting.contains(path));
    files.extend(supporting.iter().cloned());
    if let Some(path) = files.iter().find(|path| !path.is_file()) {
        return Err(Error::invalid(format!("{} is not a file", path.display()))
            .hint("name each file itself"));
    }
    let mut descriptions = BTreeMap::new();
    for written in &describe {
        // A file's name can have `=` in it too.
        let mut splits = written
            .match_indices('=')
            .map(|(at, _)| (base_name(written[..at].as_ref()), &written[at + 1..]));
        let named = splits
            .clone()
            .find(|(name, _)| files.iter().any(|path| base_name(path) == *name));
        let Some((name, description)) = named.or(splits.next()) else {
            return Err(
                Error::invalid(format!("{:?} names no file", text::clipped(written)))
                    .hint("write --describe 'FILE=TEXT'"),
            );
        };
        descriptions.insert(name, description.to_owned());
    }
    let supporting = supporting.iter().map(|path| base_name(path)).collect();
    let body = SubmissionBody {
        revises,
        destination: to,
        purpose,
        label,
        descriptions,
        supporting,
        remove,
    };
    let uploads = files.into_iter().map(|path| Upload {
        name: base_name(&path),
        path,
    });

    let view = context.backend()?.submit(body, uploads.collect())?;
    let status = report_outcome(context, &view)?;
    if view.state == State::Pending {
        terminal::note(&format!("{NOT_REMEMBERED}."));
    } else {
        terminal::note(&format!(
            "Correct that, and send a new version with `icelock submit FILE --revises {}`.",
            view.id
        ));
    }
    Ok(status)
}

pub fn vote(context: &Context, arguments: VoteArgs) -> Result<Status> {
    let VoteArgs {
        id,
        files,
        change,
        digest,
        ..
    } = arguments;
    let next = match change {
        Some(_) => format!(
            "When you have looked at every file, send it back with `icelock return {id} --reason TEXT`."
        ),
        None => {
            format!("When you accept every file, sign with `icelock approve {id} --reason TEXT`.")
        }
    };
    let view = context.backend()?.call(
        &files::VOTE,
        id,
        VoteBody {
            files,
            change,
            digest,
        },
    )?;
    context.print(&view, render::outcome)?;
    terminal::note(&format!("Your vote is recorded. {next}"));
    Ok(Status::Done)
}

pub fn send_back(context: &Context, id: RequestId, reason: String) -> Result<Status> {
    let view = context
        .backend()?
        .call(&files::RETURN, id, ReturnBody { reason })?;
    context.print(&view, render::outcome)?;
    Ok(Status::Done)
}

fn base_name(path: &Path) -> String {
    path.file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned()
}

pub fn fetch(context: &Context, arguments: &FetchArgs) -> Result<Status> {
    let FetchArgs { id, names, out } = arguments;
    let backend = context.backend()?;
    let mut listed = backend.call(&files::LIST, *id, NoInput {})?;
    if let Some(unknown) = names
        .iter()
        .find(|name| listed.iter().all(|typed| typed.file.name != **name))
    {
        let hint = text::suggest(unknown, listed.iter().map(|typed| typed.file.name.as_str()));
        return Err(
            Error::unknown(format!("{id} has no file {unknown:?} that you may fetch")).hint(hint),
        );
    }
    listed.retain(|typed| names.is_empty() || names.contains(&typed.file.name));

    // Nothing is written unless all can be. A file that is there already is not fetched again, so
    // that an interrupted command can be repeated.
    let task = context.monitor.task(
        "fetching",
        listed.iter().map(|typed| typed.file.bytes).sum(),
    );
    let mut missing = Vec::new();
    for file in listed.iter().map(|typed| &typed.file) {
        let path = out.join(safe_relative_name(&file.name).map_err(Error::invalid)?);
        if path.symlink_metadata().is_err() {
            missing.push((file, path));
        } else if !path.is_file() || Digest::of_file(&path, &task)? != file.digest {
            return Err(
                Error::invalid(format!("{} exists, with other content", path.display()))
                    .hint("give an empty folder with --out"),
            );
        }
    }
    for (file, path) in missing {
        fetch_file(&backend, *id, file, &path)?;
        task.advance(file.bytes)?;
    }

    context.print(&listed, |listed| {
        let paths = listed.iter().map(|typed| out.join(&typed.file.name));
        paths
            .map(|path| text::printable(&path.to_string_lossy()) + "\n")
            .collect()
    })?;
    terminal::note(&format!(
        "{} of {id}, with the SHA-256 that was reviewed.",
        text::counted(listed.len(), "file")
    ));
    Ok(Status::Done)
}

/// Writes one file, which appears only once it is whole and has its digest.
fn fetch_file(backend: &Backend, id: RequestId, file: &FileDigest, path: &Path) -> Result<()> {
    let folder = durable::parent(path);
    durable::create_folder(folder)?;
    let mut draft = durable::draft(folder)?;
    let fetched = backend.call(
        &files::FETCH,
        id,
        FileName {
            name: file.name.clone(),
        },
    )?;
    (fetched.write_to)(&mut draft)?;
    if Digest::of_file(draft.path(), &Task::unwatched())? != file.digest {
        return Err(
            Error::fault(format!("{} arrived with another SHA-256", file.name))
                .hint("fetch it again"),
        );
    }
    durable::publish(draft, path)
}
