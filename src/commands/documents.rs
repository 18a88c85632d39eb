//! The commands that produce documents about the site for others to keep: evidence, reports,
//! receipts and lineage.

use std::path::{Path, PathBuf};

use clap::Args;
use icelock_api::NoInput;
use icelock_api::operations::audit::{self, ReportBody};
use icelock_api::operations::{feeds, requests};
use icelock_audit::documents::{Bundle, Span};
use icelock_base::{Result, text};
use icelock_ledger::RequestId;
use icelock_review::exports::Sending;
use icelock_site::durable;
use serde_json::json;

use super::audit::PeriodArgs;
use super::requests::report_outcome;
use crate::context::{Context, Status};
use crate::terminal;

#[derive(Args)]
pub struct ReportArgs {
    #[command(flatten)]
    pub period: PeriodArgs,
    /// A new or empty folder to write the report into
    #[arg(
        long,
        value_name = "DIR",
        required_unless_present = "to",
        conflicts_with = "to"
    )]
    pub out: Option<PathBuf>,
    /// Instead, ask for the report to be reviewed and released to this destination
    #[arg(long, value_name = "DEST", requires = "purpose")]
    pub to: Option<String>,
    /// What the report is for. Reviewers read this, and it is included in the release
    #[arg(long, value_name = "TEXT", requires = "to")]
    pub purpose: Option<String>,
}

pub fn write_evidence(context: &Context, id: RequestId, out: &Path) -> Result<Status> {
    let bundle = context
        .backend()?
        .call(&requests::EVIDENCE, id, NoInput {})?;
    write_bundle(context, &bundle, out)
}

/// Writes an audit report into the folder that `--out` names, or else asks for its release to a
/// destination.
pub fn write_or_request_report(context: &Context, arguments: ReportArgs) -> Result<Status> {
    let ReportArgs {
        period,
        out,
        to,
        purpose,
    } = arguments;
    let backend = context.backend()?;
    let span = Span::from(period);

    if let Some(out) = out {
        let bundle = backend.call(&audit::REPORT, (), span)?;
        return write_bundle(context, &bundle, &out);
    }

    // Without `--out`, clap requires both `--to` and `--purpose`.
    let body = ReportBody {
        since: span.since,
        until: span.until,
        destination: to.unwrap_or_default(),
        purpose: purpose.unwrap_or_default(),
    };
    let view = backend.call(&audit::SEND_REPORT, (), body)?;
    report_outcome(context, &view)
}

pub fn request_receipt(context: &Context, feed: &str, sending: Sending) -> Result<Status> {
    let view = context
        .backend()?
        .call(&feeds::RECEIPT, feed.to_owned(), sending)?;
    report_outcome(context, &view)
}

/// Writes a period's OpenLineage events to the file `out`, or else to standard output.
pub fn write_lineage(context: &Context, span: Span, out: Option<&Path>) -> Result<Status> {
    let download = context.backend()?.call(&audit::OPEN_LINEAGE, (), span)?;
    let events = String::from_utf8_lossy(&download.content);

    match out {
        Some(path) => {
            durable::write(path, events.as_bytes())?;
            let count = text::counted(events.lines().count(), "event");
            terminal::note(&format!("Wrote {count} to {}.", path.display()));
        }
        None => terminal::print(&events)?,
    }
    Ok(Status::Done)
}

/// Writes the files of evidence or of a report into the folder `out`, and says how to verify them.
fn write_bundle(context: &Context, bundle: &Bundle, out: &Path) -> Result<Status> {
    bundle.write(out)?;

    let folder = out.to_string_lossy();
    let files: Vec<_> = bundle.files.keys().collect();
    context.print(&json!({ "folder": folder, "files": files }), |_| {
        text::printable(&folder) + "\n"
    })?;
    terminal::note(&format!(
        "Begin with summary.html. To check it on any machine: icelock verify {folder} --signer \
         site.pub"
    ));
    Ok(Status::Done)
}
