use icelock_ledger::{RequestId, State};
use icelock_review::{RequestQuery, RequestView};
use icelock_server::ExportBody;
use icelock_trust::Result;

use crate::cli::ExportArgs;
use crate::context::{Context, Status};
use crate::{render, terminal};

pub fn queue(context: &Context) -> Result<Status> {
    let queue = context.desk()?.queue()?;
    context.print(&queue, render::queue)?;
    if queue.groups.is_empty() {
        terminal::note("Nothing waits for you.");
    }
    Ok(Status::Done)
}

pub fn list(context: &Context, query: &RequestQuery) -> Result<Status> {
    let views = context.desk()?.list(query)?;
    context.print(&views, |views| render::requests(views))?;
    if views.is_empty() {
        terminal::note("There are no such requests.");
    }
    Ok(Status::Done)
}

pub fn show(context: &Context, id: RequestId) -> Result<Status> {
    context.print(&context.desk()?.show(id)?, render::request)?;
    Ok(Status::Done)
}

pub fn export(context: &Context, arguments: ExportArgs) -> Result<Status> {
    let ExportArgs { metrics, by, filters, to, purpose } = arguments;
    tell(context, &context.desk()?.export(&ExportBody { metrics, dimensions: by, filters, destination: to, purpose })?)
}

/// Of a request that has just been checked.
pub fn tell(context: &Context, view: &RequestView) -> Result<Status> {
    context.print(view, render::outcome)?;
    render::report_findings(view);
    Ok(Status::refused_if(view.state == State::Quarantined))
}
