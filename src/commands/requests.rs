use clap::{Args, Subcommand};
use icelock_api::NoInput;
use icelock_api::operations::{metrics, requests};
use icelock_base::Result;
use icelock_exporter::Format;
use icelock_ledger::{RequestId, State};
use icelock_review::agents::ExportBody;
use icelock_review::view::{RequestQuery, RequestView};

use crate::context::{Context, Status};
use crate::{render, terminal};

#[derive(Args)]
pub struct ExportArgs {
    /// Metrics from one metric file
    #[arg(required = true, value_name = "METRIC")]
    pub metrics: Vec<String>,
    /// Dimensions to group by
    #[arg(long, value_name = "DIM,DIM", value_delimiter = ',')]
    pub by: Vec<String>,
    /// 'DIM=A,B', 'DIM!=A', 'DIM>=A' or 'DIM<=A'. Can be repeated
    #[arg(long = "where", value_name = "FILTER")]
    pub filters: Vec<String>,
    /// Also a total over each choice of the dimensions
    #[arg(long)]
    pub totals: bool,
    /// Read the table as it was under this hold, or at this snapshot
    #[arg(long, value_name = "HOLD|SNAPSHOT", allow_negative_numbers = true)]
    pub as_of: Option<String>,
    /// csv or parquet
    #[arg(long, default_value = "csv")]
    pub format: Format,
    /// A declared destination
    #[arg(long, value_name = "DEST")]
    pub to: String,
    /// What the figures are for. Reviewers read it, and it leaves with the release
    #[arg(long, value_name = "TEXT")]
    pub purpose: String,
}

#[derive(Subcommand)]
pub enum MetricsCommand {
    /// List the metrics within your clearance
    List,
    /// Show one's definition, label, dimensions, rules and freshness
    Show { metric: String },
}

pub fn queue(context: &Context) -> Result<Status> {
    let queue = context.backend()?.call(&requests::QUEUE, (), NoInput {})?;
    context.print(&queue, render::queue)?;
    if queue.groups.is_empty() {
        terminal::note("Nothing waits for you.");
    }
    Ok(Status::Done)
}

pub fn list(context: &Context, query: &RequestQuery) -> Result<Status> {
    let views = context.backend()?.call(&requests::LIST, (), query.clone())?.items;
    context.print(&views, |views| render::requests(views))?;
    if views.is_empty() {
        terminal::note("There are no such requests.");
    }
    Ok(Status::Done)
}

pub fn show(context: &Context, id: RequestId) -> Result<Status> {
    context.print(&context.backend()?.call(&requests::SHOW, id, NoInput {})?, render::request)?;
    Ok(Status::Done)
}

pub fn export(context: &Context, arguments: ExportArgs) -> Result<Status> {
    let ExportArgs { metrics, by: dimensions, filters, totals, as_of, format, to: destination, purpose } = arguments;
    let body = ExportBody { metrics, dimensions, filters, totals, as_of, format: Some(format), destination, purpose };
    tell(context, &context.backend()?.call(&requests::EXPORT, (), body)?)
}

pub fn withdraw(context: &Context, id: RequestId) -> Result<Status> {
    context
        .print(&context.backend()?.call(&requests::WITHDRAW, id, NoInput {})?, render::outcome)
        .map(|()| Status::Done)
}

pub fn metrics(context: &Context) -> Result<Status> {
    let metrics = context.backend()?.call(&metrics::LIST, (), NoInput {})?;
    context.print(&metrics, |metrics| render::metrics(metrics))?;
    if metrics.is_empty() {
        terminal::note("There are no metrics that you may see.");
    }
    Ok(Status::Done)
}

pub fn metric(context: &Context, name: &str) -> Result<Status> {
    context
        .print(&context.backend()?.call(&metrics::SHOW, name.to_owned(), NoInput {})?, render::metric)
        .map(|()| Status::Done)
}

/// Of a request that has just been checked.
pub fn tell(context: &Context, view: &RequestView) -> Result<Status> {
    context.print(view, render::outcome)?;
    render::report_findings(view);
    Ok(Status::refused_if(view.state == State::Quarantined))
}
