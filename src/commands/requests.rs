//! The commands that list, show and withdraw requests, and those with which an analyst finds and
//! exports metrics.

use clap::{Args, Subcommand};
use icelock_api::NoInput;
use icelock_api::operations::{metrics, requests};
use icelock_base::Result;
use icelock_exporter::Format;
use icelock_ledger::{Kind, RequestId, State};
use icelock_review::agents::ExportBody;
use icelock_review::comments::CommentBody;
use icelock_review::view::{RequestQuery, RequestView};

use crate::context::{Context, Status};
use crate::{render, terminal};

#[derive(Args)]
pub struct ExportArgs {
    /// The metrics to export. They must all come from one metric file
    #[arg(required = true, value_name = "METRIC")]
    pub metrics: Vec<String>,
    /// The dimensions to group by
    #[arg(long, value_name = "DIM,DIM", value_delimiter = ',')]
    pub by: Vec<String>,
    /// Use only the rows that match: 'DIM=A,B', 'DIM!=A', 'DIM>=A' or 'DIM<=A'. Can be repeated
    #[arg(long = "where", value_name = "FILTER")]
    pub filters: Vec<String>,
    /// Add a total over each combination of the dimensions
    #[arg(long)]
    pub totals: bool,
    /// Read the table as it was under this hold, or at this snapshot
    #[arg(long, value_name = "HOLD|SNAPSHOT", allow_negative_numbers = true)]
    pub as_of: Option<String>,
    /// The format of the released file: csv or parquet
    #[arg(long, default_value = "csv")]
    pub format: Format,
    /// The destination to release to, as named in icelock.toml
    #[arg(long, value_name = "DEST")]
    pub to: String,
    /// What the figures are for. Reviewers read this, and it is included in the release
    #[arg(long, value_name = "TEXT")]
    pub purpose: String,
}

#[derive(Subcommand)]
pub enum MetricsCommand {
    /// List the metrics within your clearance
    List,
    /// Show a metric's definition, label, dimensions and disclosure rules, and how recent its data
    /// is
    Show {
        /// The metric's name
        metric: String,
    },
}

/// Reads the kind of a request. Messages call an import a delivery, so either word will do.
pub fn parse_kind(word: &str) -> Result<Kind> {
    if word == "delivery" {
        Ok(Kind::Import)
    } else {
        word.parse()
    }
}

pub fn queue(context: &Context) -> Result<Status> {
    let queue = context.backend()?.call(&requests::QUEUE, (), NoInput {})?;
    context.print(&queue, render::queue)?;
    if queue.groups.is_empty() {
        terminal::note("Nothing waits for you.");
    }
    Ok(Status::Done)
}

pub fn list(context: &Context, query: RequestQuery) -> Result<Status> {
    let views = context
        .backend_for_listing()?
        .call(&requests::LIST, (), query)?
        .items;
    context.print(&views, |views| render::requests(views))?;
    if views.is_empty() {
        terminal::note("There are no such requests.");
    }
    Ok(Status::Done)
}

pub fn show(context: &Context, id: RequestId) -> Result<Status> {
    let view = context.backend()?.call(&requests::SHOW, id, NoInput {})?;
    context.print(&view, render::request)?;
    Ok(Status::Done)
}

pub fn export(context: &Context, arguments: ExportArgs) -> Result<Status> {
    let ExportArgs {
        metrics,
        by: dimensions,
        filters,
        totals,
        as_of,
        format,
        to: destination,
        purpose,
    } = arguments;
    let body = ExportBody {
        metrics,
        dimensions,
        filters,
        totals,
        as_of,
        format: Some(format),
        destination,
        purpose,
    };

    let view = context.backend()?.call(&requests::EXPORT, (), body)?;
    report_outcome(context, &view)
}

pub fn reopen(context: &Context, id: RequestId, reason: String) -> Result<Status> {
    let view =
        context
            .backend()?
            .call(&requests::REOPEN, id, requests::ReopeningBody { reason })?;
    report_outcome(context, &view)
}

pub fn comment(context: &Context, id: RequestId, body: CommentBody) -> Result<Status> {
    let view = context.backend()?.call(&requests::COMMENT, id, body)?;
    context.print(&view, render::outcome)?;
    if let Some(comment) = view.comments.last() {
        terminal::note(&format!(
            "Your message to {} is on {id}, where `icelock show` and the console have it.",
            comment.addressee()
        ));
    }
    Ok(Status::Done)
}

pub fn withdraw(context: &Context, id: RequestId) -> Result<Status> {
    let view = context
        .backend()?
        .call(&requests::WITHDRAW, id, NoInput {})?;
    context.print(&view, render::outcome)?;
    Ok(Status::Done)
}

pub fn list_metrics(context: &Context) -> Result<Status> {
    let metrics = context.backend()?.call(&metrics::LIST, (), NoInput {})?;
    context.print(&metrics, |metrics| render::metrics(metrics))?;
    if metrics.is_empty() {
        terminal::note("There are no metrics that you may see.");
    }
    Ok(Status::Done)
}

pub fn show_metric(context: &Context, name: &str) -> Result<Status> {
    let metric = context
        .backend()?
        .call(&metrics::SHOW, name.to_owned(), NoInput {})?;
    context.print(&metric, render::metric)?;
    Ok(Status::Done)
}

/// Prints the state and the findings of a request that has just been checked, and returns the exit
/// status.
pub fn report_outcome(context: &Context, view: &RequestView) -> Result<Status> {
    context.print(view, render::outcome)?;
    render::report_findings(view);
    Ok(Status::refused_if(view.state == State::Quarantined))
}
