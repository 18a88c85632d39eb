use icelock_ledger::{RequestId, State};
use icelock_review::{ExportBody, RequestQuery, RequestView};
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
    let ExportArgs { metrics, by: dimensions, filters, totals, as_of, format, to: destination, purpose } = arguments;
    let body = ExportBody { metrics, dimensions, filters, totals, as_of, format: Some(format), destination, purpose };
    tell(context, &context.desk()?.export(&body)?)
}

pub fn withdraw(context: &Context, id: RequestId) -> Result<Status> {
    context.print(&context.desk()?.withdraw(id)?, render::outcome).map(|()| Status::Done)
}

pub fn metrics(context: &Context) -> Result<Status> {
    let metrics = context.desk()?.metrics()?;
    context.print(&metrics, |metrics| render::metrics(metrics))?;
    if metrics.is_empty() {
        terminal::note("There are no metrics that you may see.");
    }
    Ok(Status::Done)
}

pub fn metric(context: &Context, name: &str) -> Result<Status> {
    context.print(&context.desk()?.metric(name)?, render::metric).map(|()| Status::Done)
}

/// Of a request that has just been checked.
pub fn tell(context: &Context, view: &RequestView) -> Result<Status> {
    context.print(view, render::outcome)?;
    render::report_findings(view);
    Ok(Status::refused_if(view.state == State::Quarantined))
}
