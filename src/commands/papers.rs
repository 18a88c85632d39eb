//! What the site writes about itself for others to keep.

use std::path::Path;

use icelock_ledger::RequestId;
use icelock_review::{Bundle, Sending, Span};
use icelock_site::durable;
use icelock_trust::{Result, text};
use serde_json::json;

use super::requests::tell;
use crate::cli::ReportArgs;
use crate::context::{Context, Status};
use crate::terminal;

pub fn evidence(context: &Context, id: RequestId, out: &Path) -> Result<Status> {
    write(context, &context.desk()?.evidence(id)?, out)
}

pub fn report(context: &Context, ReportArgs { period, out, to, purpose }: ReportArgs) -> Result<Status> {
    let (desk, sending) =
        (context.desk()?, Sending { destination: to.unwrap_or_default(), purpose: purpose.unwrap_or_default() });
    match out {
        Some(out) => write(context, &desk.report(&period.into())?, &out),
        None => tell(context, &desk.send_report(period.into(), sending)?),
    }
}

pub fn receipt(context: &Context, feed: &str, sending: &Sending) -> Result<Status> {
    tell(context, &context.desk()?.receipt(feed, sending)?)
}

pub fn lineage(context: &Context, span: &Span, out: Option<&Path>) -> Result<Status> {
    let events = context.desk()?.open_lineage(span)?;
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
