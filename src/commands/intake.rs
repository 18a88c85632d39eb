use std::path::Path;

use icelock_api::NoInput;
use icelock_api::operations::feeds;
use icelock_base::{Error, Result};
use icelock_landing::{Origin, Pass};
use icelock_ledger::{Kind, Media, RequestId, State};
use icelock_ops::forward::{Follower, forward};
use icelock_review::view::{RequestQuery, RequestView};
use icelock_review::{Gate, Viewer, intake, view};

use crate::context::{Context, Status};
use crate::{logging, render, terminal};

pub fn ingest(context: &Context, media: Option<&Path>, described: &Media) -> Result<Status> {
    let gate = context.gate()?;
    let pass =
        intake::ingest(&gate, media.map_or(Origin::Inbox, |folder| Origin::Media(folder, described)), |_| false)?;
    report(context, &gate, &pass, media)
}

pub fn recheck(context: &Context, id: Option<RequestId>, feed: Option<&str>) -> Result<Status> {
    let gate = context.gate()?;
    report(context, &gate, &intake::recheck(&gate, id.as_slice(), feed)?, None)
}

pub fn status(context: &Context) -> Result<Status> {
    let feeds = context.backend()?.call(&feeds::STATUS, (), NoInput {})?;
    context.print(&feeds, |feeds| render::status(feeds))?;
    if feeds.is_empty() {
        terminal::note("There are no feeds that you may see.");
    }
    Ok(Status::Done)
}

fn report(context: &Context, gate: &Gate, pass: &Pass, media: Option<&Path>) -> Result<Status> {
    let judged = views(gate, Viewer::Administrator, &pass.judged)?;
    context.print(&judged, |judged| judged.iter().map(render::outcome).collect())?;
    judged.iter().for_each(render::report_findings);
    let notices = notices(gate, pass, media.is_some())?;
    notices.iter().for_each(Notice::tell);
    // The pass itself is done, and the entries wait for the next.
    for fault in Follower::ALL.iter().filter_map(|follower| forward(gate, *follower).err()) {
        terminal::warning(&fault.message, "", fault.hint.as_deref());
    }

    if let Some(media) = media.filter(|_| judged.is_empty() && pass.faults.is_empty() && pass.waiting.is_empty()) {
        return Err(Error::refused(format!("there is no delivery in {}", media.display())).hint(
            "a delivery has a manifest NAME.sha256 and its signature NAME.sha256.sig; `icelock pack` writes both",
        ));
    }
    if judged.is_empty() && notices.is_empty() {
        terminal::note("There was nothing to judge.");
    }
    let refused = Status::refused_if(judged.iter().any(|view| view.state == State::Quarantined));
    Ok(pass.faults.iter().map(|(_, error)| error.kind.into()).fold(refused, Status::max))
}

/// Something that a pass has to say besides its verdicts.
#[derive(PartialEq, Eq, Hash)]
pub enum Notice {
    Note(String),
    Warning(String),
    Fault { request: Option<RequestId>, message: String, hint: Option<String> },
}

pub fn views(gate: &Gate, viewer: Viewer<'_>, ids: &[RequestId]) -> Result<Vec<RequestView>> {
    ids.iter().filter_map(|id| view::standing(gate, Some(viewer), *id).transpose()).collect()
}

pub fn notices(gate: &Gate, pass: &Pass, is_media: bool) -> Result<Vec<Notice>> {
    let quiet_time = humantime::format_duration(gate.site().inbox.quiet_time);
    let mut notices = Vec::new();
    for view in views(gate, Viewer::Log, &pass.carried_out)? {
        let outcome = render::outcome(&view);
        let summary = outcome.lines().next().unwrap_or_default();
        notices.push(Notice::Note(format!("{summary} (it had been approved earlier)")));
    }
    for view in views(gate, Viewer::Log, &pass.waiting)? {
        notices.push(Notice::Note(format!(
            "{} is {}",
            render::title(&view),
            view.blocked_on.as_deref().unwrap_or("waiting")
        )));
    }
    notices.extend(awaited_changes(gate)?.into_iter().map(Notice::Note));
    for (name, problem) in &pass.unsigned {
        notices.push(Notice::Note(format!(
            "{name} may still be arriving, and is quarantined once no unclaimed file has changed for {quiet_time}: {problem}"
        )));
    }
    notices.extend(pass.unclaimed.iter().map(|name| match is_media {
        true => Notice::Warning(format!("no verified manifest lists {name}, so it was not loaded")),
        false => {
            Notice::Note(format!("no verified manifest lists {name} yet; it is set aside after {quiet_time} unchanged"))
        }
    }));
    for aside in &pass.set_aside {
        notices.push(Notice::Warning(format!(
            "no verified manifest claimed {}, so it was moved to {}",
            aside.name,
            aside.kept_at.display()
        )));
    }
    for (id, error) in &pass.faults {
        let message = id.map_or(error.message.clone(), |id| format!("{id} cannot go on yet: {error}"));
        notices.push(Notice::Fault { request: *id, message, hint: error.hint.clone() });
    }
    Ok(notices)
}

/// Those that follow from the configuration. No one has asked for them, so no one would know.
pub fn awaited_changes(gate: &Gate) -> Result<Vec<String>> {
    let query = RequestQuery { state: Some(State::Pending), kind: Some(Kind::Change), ..RequestQuery::default() };
    let pending = view::list(gate, Viewer::Log, &query)?.items;
    let mut notes = Vec::new();
    for view in pending.iter().filter(|view| view.by.is_none()) {
        notes.push(format!("{} awaits review: `icelock show {}`", render::title(view), view.id));
    }
    if gate.is_edit_rejected()? {
        notes.push(
            "An edit of the configuration was rejected, and is not in force. Undo it, or edit it again.".to_owned(),
        );
    }
    Ok(notes)
}

impl Notice {
    pub fn tell(&self) {
        match self {
            Self::Note(message) => terminal::note(message),
            Self::Warning(message) => terminal::warning(message, "", None),
            Self::Fault { request, message, hint } => {
                let _span = request.map(logging::enter_request);
                terminal::error_with_details(message, "", hint.as_deref());
            }
        }
    }
}
