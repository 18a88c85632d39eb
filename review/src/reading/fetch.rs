//! Giving people the files of a published delivery, and reviewers those of a submission.

use std::io::Write;

use icelock_base::{Error, Result, Task, text};
use icelock_ledger::{
    Entry, Event, Kind, Read, Request, RequestId, Session, State, TypedFile, Via,
};
use icelock_site::FileType;
use icelock_trust::{Label, Person, Role};

use super::permit::require_open;
use crate::Gate;
use crate::identity::Caller;
use crate::permissions::Viewer;
use crate::sight::{Content, Marking, Sight};

/// A function that writes a file's content. It fails unless that has the file's digest.
pub type WriteContent = Box<dyn FnOnce(&mut (dyn Write + Send)) -> Result<()> + Send>;

/// A file that is on the ledger as fetched, and that is yet to be copied.
pub struct Fetched {
    pub name: String,
    pub content_type: &'static str,
    pub write_to: WriteContent,
}

/// Returns the files of a request that the caller may fetch.
pub fn list_files(gate: &Gate, caller: &Caller<'_>, id: RequestId) -> Result<Vec<TypedFile>> {
    let permitted = permit(gate, &mut gate.ledger().read()?, caller.person, id);
    let (_, files, _) = record_if_refused(gate, caller, id, permitted)?;
    Ok(files)
}

/// Records that the caller fetches one file, and returns it.
pub fn fetch(gate: &Gate, caller: &Caller<'_>, id: RequestId, name: &str) -> Result<Fetched> {
    let recorded = gate.recorder()?.write(|transaction| {
        let (request, files, label) = permit(gate, transaction, caller.person, id)?;
        let Some(typed) = files.iter().find(|typed| typed.file.name == name) else {
            let names = files.iter().map(|typed| typed.file.name.as_str());
            let unknown = Error::unknown(format!(
                "{id} has no file {:?} that you may fetch",
                text::clipped(name)
            ));
            return Err(unknown.hint(text::suggest(name, names)));
        };
        let read = Read {
            via: Via::Fetch,
            client: None,
            tables: Vec::new(),
            query: None,
            label: label.to_string(),
            file: Some(typed.file.clone()),
        };
        transaction
            .append(Entry::about(&request, Event::Read(read.into())).by(&caller.person.name))?;
        Ok(typed.clone())
    });
    let TypedFile { file, kind } = record_if_refused(gate, caller, id, recorded)?;

    let vault = gate.vault().clone();
    Ok(Fetched {
        name: file.name,
        content_type: match kind {
            Some(FileType::Png) => "image/png",
            Some(FileType::Jpeg) => "image/jpeg",
            Some(FileType::Svg) => "image/svg+xml",
            _ => "application/octet-stream",
        },
        write_to: Box::new(move |mut to| vault.copy_out(&file.digest, &mut to, &Task::unwatched())),
    })
}

/// Returns whether a viewer may fetch any of a request's files now.
pub(crate) fn may_fetch(
    gate: &Gate,
    session: &mut Session<'_>,
    viewer: Viewer<'_>,
    id: RequestId,
) -> bool {
    matches!(viewer, Viewer::Person(person) if permit(gate, session, person, id).is_ok())
}

fn record_if_refused<T>(
    gate: &Gate,
    caller: &Caller<'_>,
    id: RequestId,
    outcome: Result<T>,
) -> Result<T> {
    let request = gate.ledger().read()?.find(id)?;
    gate.record_if_refused("fetch", caller.person, outcome, |entry| match &request {
        Some(request) => Entry::about(request, entry.event).by(&caller.person.name),
        None => entry,
    })
}

/// Returns the request, the files that the person may fetch, and the label of those.
fn permit(
    gate: &Gate,
    session: &mut Session<'_>,
    person: &Person,
    id: RequestId,
) -> Result<(Request, Vec<TypedFile>, Label)> {
    let request = session.find(id)?.ok_or_else(|| id.unknown())?;
    let sight = Sight::new(gate.site(), Viewer::Person(person));
    let files = match id.kind {
        Kind::Import => permit_delivery(gate, session, &sight, person, &request)?,
        Kind::Export | Kind::Change if !sight.viewer.sees_request(gate.site(), &request) => {
            return Err(id.unknown());
        }
        Kind::Export | Kind::Change => {
            let mut files = gate
                .contents(session, &request)?
                .submitted_files(&sight, session)?;
            files.retain(|visible| visible.screened.is_some());
            files
                .into_iter()
                .map(|visible| visible.file.typed)
                .collect()
        }
    };
    if files.is_empty() {
        let hint = "only a feed of files and `icelock submit` have files to fetch; rows are read with `icelock sql`";
        return Err(Error::refused(format!("{id} has no files that you may fetch")).hint(hint));
    }
    Ok((request, files, sight.banner()))
}

/// A person must be cleared for the delivery. They must also have a part in it, or be a reader or
/// an analyst whom the feed's `readers` admits to all its files.
fn permit_delivery(
    gate: &Gate,
    session: &mut Session<'_>,
    sight: &Sight<'_>,
    person: &Person,
    request: &Request,
) -> Result<Vec<TypedFile>> {
    let (site, id) = (gate.site(), request.id);
    let has_part = sight.viewer.sees_request(site, request);
    let is_admitted = request.tables().any(|table| {
        site.file_feed_of(table).is_some()
            && site
                .row_filters(table, &person.name)
                .is_some_and(|filters| filters.is_empty())
    });
    let is_reader = (person.is(Role::Reader) || person.is(Role::Analyst))
        && is_admitted
        && request.state == State::Published;
    let marking = Marking::of_request(site, request).containing(Content::Values);
    if !(has_part || is_reader) || sight.reveal(marking.attach_to(())).is_none() {
        return Err(id.unknown());
    }
    if request.state != State::Published {
        let problem = format!(
            "{id} is {}, and only a published delivery's files are given out",
            request.state
        );
        return Err(Error::refused(problem).hint(format!("see `icelock show {id}`")));
    }
    for table in request.tables() {
        require_open(session, table)?;
    }
    let dossier = session.dossier(request)?;
    Ok(dossier
        .file_set()
        .map(|set| set.files.clone())
        .unwrap_or_default())
}
