//! The commands that take deliveries in, or report on them: `ingest`, `recheck` and `status`.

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

/// A message about a pass, other than the disposition of a delivery.
#[derive(PartialEq, Eq, Hash)]
pub enum Notice {
    Note(String),
    Warning(String),
    Fault {
        request: Option<RequestId>,
        message: String,
        hint: Option<String>,
    },
}

impl Notice {
    pub fn log(&self) {
        match self {
            Self::Note(message) => terminal::note(message),
            Self::Warning(message) => terminal::warning(message, "", None),
            Self::Fault {
                request,
                message,
                hint,
            } => {
                let _span = request.map(logging::enter_request);
                terminal::error_with_details(message, "", hint.as_deref());
            }
        }
    }
}

impl From<Error> for Notice {
    /// Makes the notice of a fault that belongs to no request.
    fn from(error: Error) -> Self {
        Self::Fault {
            request: None,
            message: error.message,
            hint: error.hint,
        }
    }
}

/// Where a pass read its files. More files may still arrive in the inbox, whereas media are
/// complete.
#[derive(Clone, Copy)]
pub enum PassSource {
    Inbox,
    Media,
}

/// Makes one pass over `media_folder`, or over the inbox if there is none. `media` describes the
/// media for the ledger.
pub fn ingest(context: &Context, media_folder: Option<&Path>, media: &Media) -> Result<Status> {
    let gate = context.gate()?;
    let origin = match media_folder {
        Some(folder) => Origin::Media(folder, media),
        None => Origin::Inbox,
    };

    let skip_nothing = |_: RequestId| false;
    let pass = intake::ingest(&gate, origin, skip_nothing)?;
    report_pass(context, &gate, &pass, media_folder)
}

pub fn recheck(context: &Context, id: Option<RequestId>, feed: Option<&str>) -> Result<Status> {
    let gate = context.gate()?;
    let pass = intake::recheck(&gate, id.as_slice(), feed)?;
    report_pass(context, &gate, &pass, None)
}

pub fn status(context: &Context) -> Result<Status> {
    let feeds = context.backend()?.call(&feeds::STATUS, (), NoInput {})?;
    context.print(&feeds, |feeds| render::status(feeds))?;
    if feeds.is_empty() {
        terminal::note("There are no feeds that you may see.");
    }
    Ok(Status::Done)
}

/// Returns a brief view of each of these requests that exists.
pub fn load_views(gate: &Gate, viewer: Viewer<'_>, ids: &[RequestId]) -> Result<Vec<RequestView>> {
    let mut views = Vec::new();
    for id in ids {
        if let Some(view) = view::summary_or_state(gate, Some(viewer), *id)? {
            views.push(view);
        }
    }
    Ok(views)
}

/// Returns everything that the user should know about a pass, other than the dispositions of its
/// deliveries.
pub fn collect_notices(gate: &Gate, pass: &Pass, source: PassSource) -> Result<Vec<Notice>> {
    let mut notices = Vec::new();

    for view in load_views(gate, Viewer::Log, &pass.carried_out)? {
        let outcome = render::outcome(&view);
        let summary = outcome.lines().next().unwrap_or_default();
        notices.push(Notice::Note(format!(
            "{summary} (it had been approved earlier)"
        )));
    }
    for view in load_views(gate, Viewer::Log, &pass.waiting)? {
        let blocker = view.blocked_on.as_deref().unwrap_or("waiting");
        notices.push(Notice::Note(format!(
            "{} is {blocker}",
            render::title(&view)
        )));
    }

    notices.extend(configuration_reminders(gate)?.into_iter().map(Notice::Note));
    notices.extend(unclaimed_file_notices(gate, pass, source));

    for (request, error) in &pass.faults {
        let message = match request {
            Some(id) => format!("{id} cannot go on yet: {error}"),
            None => error.message.clone(),
        };
        notices.push(Notice::Fault {
            request: *request,
            message,
            hint: error.hint.clone(),
        });
    }
    Ok(notices)
}

/// Returns a reminder of each edit of the configuration that awaits review or was rejected.
///
/// icelock opens the changes for such edits by itself. No person asked for them, so no one would
/// otherwise know of them.
pub fn configuration_reminders(gate: &Gate) -> Result<Vec<String>> {
    let query = RequestQuery {
        state: Some(State::Pending),
        kind: Some(Kind::Change),
        ..RequestQuery::default()
    };
    let pending = view::list_requests(gate, Viewer::Log, &query)?.items;

    let mut reminders = Vec::new();
    for view in pending.iter().filter(|view| view.by.is_none()) {
        reminders.push(format!(
            "{} awaits review: `icelock show {}`",
            render::title(view),
            view.id
        ));
    }
    if gate.is_edit_rejected()? {
        reminders.push(
            "An edit of the configuration was rejected, and is not in force. Undo it, or edit it \
             again."
                .to_owned(),
        );
    }
    Ok(reminders)
}

/// Prints the result of a single pass, forwards the new ledger entries, and returns the exit
/// status.
fn report_pass(
    context: &Context,
    gate: &Gate,
    pass: &Pass,
    media_folder: Option<&Path>,
) -> Result<Status> {
    let checked = load_views(gate, Viewer::Administrator, &pass.checked)?;
    context.print(&checked, |checked| {
        checked.iter().map(render::outcome).collect()
    })?;
    for view in &checked {
        render::report_findings(view);
    }

    let source = if media_folder.is_some() {
        PassSource::Media
    } else {
        PassSource::Inbox
    };
    let notices = collect_notices(gate, pass, source)?;
    for notice in &notices {
        notice.log();
    }

    // A failure to forward is only a warning, because the pass is done and the entries can be
    // forwarded next time.
    for follower in Follower::ALL {
        if let Err(fault) = forward(gate, *follower) {
            terminal::warn_of_error(&fault);
        }
    }

    let found_no_delivery = checked.is_empty() && pass.faults.is_empty() && pass.waiting.is_empty();
    if found_no_delivery && let Some(folder) = media_folder {
        return Err(
            Error::refused(format!("there is no delivery in {}", folder.display())).hint(
                "a delivery has a manifest NAME.sha256 and its signature NAME.sha256.sig; `icelock \
             pack` writes both",
            ),
        );
    }
    if checked.is_empty() && notices.is_empty() {
        terminal::note("There was nothing to judge.");
    }

    let mut status =
        Status::refused_if(checked.iter().any(|view| view.state == State::Quarantined));
    for (_, error) in &pass.faults {
        status = status.max(Status::from(error.kind));
    }
    Ok(status)
}

/// Returns the notices about files that no verified manifest accounts for.
fn unclaimed_file_notices(gate: &Gate, pass: &Pass, source: PassSource) -> Vec<Notice> {
    let quiet_time = humantime::format_duration(gate.site().inbox.quiet_time);
    let mut notices = Vec::new();

    for (name, problem) in &pass.unsigned {
        notices.push(Notice::Note(format!(
            "{name} may still be arriving, and is taken as it is once nothing has changed for \
             {quiet_time}: {problem}"
        )));
    }
    for name in &pass.unclaimed {
        notices.push(match source {
            PassSource::Media => Notice::Warning(format!(
                "no verified manifest lists {name}, so it was not loaded"
            )),
            PassSource::Inbox => Notice::Note(format!(
                "no verified manifest lists {name} yet; it is set aside after {quiet_time} \
                 unchanged"
            )),
        });
    }
    for file in &pass.set_aside {
        notices.push(Notice::Warning(format!(
            "{} has no verified manifest or signature, so it was moved to {}",
            file.name,
            file.kept_at.display()
        )));
    }
    notices
}
