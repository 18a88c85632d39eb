//! What the site writes about itself for others to keep.

use std::path::{Path, PathBuf};

use clap::Args;
use icelock_api::NoInput;
use icelock_api::operations::audit::{
    ReportBody, {self},
};
use icelock_api::operations::{feeds, requests};
use icelock_audit::papers::{Bundle, Span};
use icelock_base::{Result, text};
use icelock_ledger::RequestId;
use icelock_review::exports::Sending;
use icelock_site::durable;
use serde_json::json;

use super::audit::PeriodArgs;
use super::requests::tell;
use crate::context::{Context, Status};
use crate::terminal;

#[derive(Args)]
pub struct ReportArgs {
    #[command(flatten)]
    pub period: PeriodArgs,
    /// A new or empty folder
    #[arg(long, value_name = "DIR", required_unless_present = "to", conflicts_with = "to")]
    pub out: Option<PathBuf>,
    /// A declared destination, to which it leaves through review
    #[arg(long, value_name = "DEST", requires = "purpose")]
    pub to: Option<String>,
    /// Reviewers read it, and it leaves with the release
    #[arg(long, value_name = "TEXT", requires = "to")]
    pub purpose: Option<String>,
}

pub fn evidence(context: &Context, id: RequestId, out: &Path) -> Result<Status> {
    write(context, &context.backend()?.call(&requests::EVIDENCE, id, NoInput {})?, out)
}

pub fn report(context: &Context, ReportArgs { period, out, to, purpose }: ReportArgs) -> Result<Status> {
    let backend = context.backend()?;
    let span = Span::from(period);
    if let Some(out) = out {
        return write(context, &backend.call(&audit::REPORT, (), span)?, &out);
    }
    let body = ReportBody {
        since: span.since,
        until: span.until,
        destination: to.unwrap_or_default(),
        purpose: purpose.unwrap_or_default(),
    };
    tell(context, &backend.call(&audit::SEND_REPORT, (), body)?)
}

pub fn receipt(context: &Context, feed: &str, sending: &Sending) -> Result<Status> {
    tell(context, &context.backend()?.call(&feeds::RECEIPT, feed.to_owned(), sending.clone())?)
}

pub fn lineage(context: &Context, span: &Span, out: Option<&Path>) -> Result<Status> {
    let download = context.backend()?.call(&audit::OPEN_LINEAGE, (), span.clone())?;
    let events = String::from_utf8_lossy(&download.content);
    let Some(out) = out else { return terminal::print(&events).map(|()| Status::Done) };
    durable::write(out, events.as_bytes())?;
    terminal::note(&format!("Wrote {} to {}.", text::counted(events.lines().count(), "event"), out.display()));
    Ok(Status::Done)
}

fn write(context: &Context, bundle: &Bundle, out: &Path) -> Result<Status> {
    bundle.write(out)?;
    let (folder, files) = (out.to_string_lossy(), Vec::from_iter(bundle.files.keys()));
    context.print(&json!({ "folder": folder, "files": files }), |_| text::printable(&folder) + "\n")?;
    terminal::note(&format!(
        "Begin with summary.html. To check it on any machine: icelock verify {folder} --signer site.pub"
    ));
    Ok(Status::Done)
}
