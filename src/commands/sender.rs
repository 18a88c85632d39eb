//! The commands that need no site.

use std::path::{Path, PathBuf};

use clap::Args;
use icelock_base::{CheckRecord, Finding, Result, Severity, text};
use icelock_landing::offline::{Checker, Parcel, SentLog, ShowRow};
use icelock_review::view::FindingView;
use icelock_site::Source;
use serde::Serialize;
use serde_json::Value;

use crate::context::{Context, Status};
use crate::{render, terminal};

#[derive(Args)]
pub struct CheckArgs {
    /// The feed's contract
    #[arg(long, value_name = "FILE")]
    pub contract: PathBuf,
    #[command(flatten)]
    pub inspection: InspectionArgs,
    /// Print the typed rows, one JSON object to a line, in place of the checks
    #[arg(long)]
    pub rows: bool,
    /// Data files or folders, taken together as one delivery
    #[arg(required = true)]
    pub data: Vec<PathBuf>,
}

#[derive(Args)]
pub struct InspectionArgs {
    /// Which object, if the contract has several
    #[arg(long, value_name = "NAME", requires = "contract")]
    pub object: Option<String>,
    /// Also scan with the YARA rules in this folder
    #[arg(long, value_name = "DIR", requires = "contract")]
    pub rules: Option<PathBuf>,
    /// Go on where the kernel has no Landlock or seccomp
    #[arg(long)]
    pub allow_unsandboxed: bool,
}

#[derive(Args)]
pub struct PackArgs {
    /// The feed's name at the site
    #[arg(long)]
    pub feed: String,
    /// This delivery's number in the feed, from 1, or `next` for the one after the highest in the log
    #[arg(long, value_name = "N", value_parser = sequence)]
    pub sequence: Sequence,
    /// The log of what was packed [default: the key's path, with .sent.jsonl added]
    #[arg(long, value_name = "FILE")]
    pub log: Option<PathBuf>,
    /// The data's classification, such as INTERNAL
    #[arg(long)]
    pub label: String,
    /// Where to write the delivery
    #[arg(long, value_name = "DIR")]
    pub out: PathBuf,
    /// Check the files first, and state their number of rows in the manifest
    #[arg(long, value_name = "FILE")]
    pub contract: Option<PathBuf>,
    #[command(flatten)]
    pub inspection: InspectionArgs,
    /// The files or folders to send
    #[arg(required = true)]
    pub data: Vec<PathBuf>,
}

#[derive(Clone, Copy)]
pub enum Sequence {
    Next,
    Number(u64),
}

fn sequence(text: &str) -> Result<Sequence, &'static str> {
    match text.parse() {
        Ok(number @ ..0x20_0000_0000_0000) => Ok(Sequence::Number(number)),
        _ if text == "next" => Ok(Sequence::Next),
        _ => Err("give a whole number, or `next`"),
    }
}

#[derive(Serialize)]
pub struct CheckView {
    pub passed: bool,
    rows: Option<u64>,
    sandboxed: bool,
    checks: Vec<CheckRecord>,
    pub findings: Vec<FindingView>,
}

pub fn check(context: &Context, arguments: &CheckArgs) -> Result<Status> {
    context.stop_on_signals()?;
    let mut print_row = |row: Vec<(String, Option<String>)>| terminal::print(&format!("{}\n", Value::from_iter(row)));
    let view = precheck(
        context,
        &read_contract(&arguments.contract)?,
        &arguments.inspection,
        &arguments.data,
        arguments.rows.then_some(&mut print_row),
    )?;
    if !arguments.rows {
        context.print(&view, |view| render::checks(&view.checks))?;
    }
    report(&view);
    if view.passed {
        terminal::note(&format!(
            "{} can be sent. What is listed as not run is checked on arrival.",
            text::counted(view.rows.unwrap_or(0), "row")
        ));
    }
    Ok(Status::refused_if(!view.passed))
}

pub fn pack(context: &Context, arguments: &PackArgs) -> Result<Status> {
    let PackArgs { feed, sequence, log, label, out, contract, inspection, data } = arguments;
    let key = context.signing_key("sign a delivery")?;
    context.stop_on_signals()?;
    let checked = contract
        .as_ref()
        .map(|contract| precheck(context, &read_contract(contract)?, inspection, data, None))
        .transpose()?;
    checked.iter().for_each(report);
    if let Some(failed) = checked.as_ref().filter(|checked| !checked.passed) {
        context.print(failed, |_| String::new())?;
        terminal::note("Nothing was packed.");
        return Ok(Status::Refused);
    }
    let key_path = context.key_path().unwrap_or(out);
    // One log serves a key, whether it signs from its file or through the agent.
    let beside_key = if key_path.extension().is_some_and(|extension| extension == "pub") {
        key_path.with_extension("sent.jsonl")
    } else {
        key_path.with_added_extension("sent.jsonl")
    };
    let (sequence, log) = match (*sequence, SentLog::open(log.as_ref().unwrap_or(&beside_key))) {
        (Sequence::Next, Ok(log)) => (log.next_sequence(feed), Some(log)),
        (Sequence::Number(number), Ok(log)) => (number, Some(log)),
        // A key may lie on a read-only mount, and a sender who counts for themselves has not asked for a log.
        (Sequence::Number(number), Err(error)) if log.is_none() => {
            terminal::warning(&error.message, "", error.hint.as_deref());
            (number, None)
        }
        (_, Err(error)) => return Err(error),
    };
    let parcel = Parcel { feed, sequence, label, rows: checked.and_then(|checked| checked.rows), files: data };
    let packed = parcel.pack(&key, out, &context.monitor)?;
    log.map(|log| log.record(feed, sequence, packed.digest)).transpose()?;
    let line = |path: &PathBuf| text::printable(&path.to_string_lossy()) + "\n";
    context.print(&packed, |packed| {
        packed.files.iter().chain([&packed.manifest, &packed.signature]).map(line).collect()
    })?;
    Ok(Status::Done)
}

pub fn read_contract(path: &Path) -> Result<Source> {
    Source::read(Path::new(""), path)
}

pub fn precheck(
    context: &Context,
    contract: &Source,
    inspection: &InspectionArgs,
    data: &[PathBuf],
    show_row: Option<ShowRow<'_>>,
) -> Result<CheckView> {
    let (rules, allow_unsandboxed) = (inspection.rules.as_deref(), inspection.allow_unsandboxed);
    let checked = Checker {
        contract,
        object: inspection.object.as_deref(),
        rules,
        allow_unsandboxed,
        runtime: context.runtime(),
        monitor: &context.monitor,
    }
    .check(data, show_row)?;
    let passed = !checked.report.has_errors();
    Ok(CheckView {
        passed,
        rows: checked.rows,
        sandboxed: checked.sandboxed,
        checks: checked.report.checks,
        findings: unmasked(checked.report.findings),
    })
}

fn report(view: &CheckView) {
    let (errors, warnings): (Vec<_>, Vec<_>) =
        view.findings.iter().cloned().partition(|finding| finding.severity == Severity::Error);
    if !warnings.is_empty() {
        terminal::warning("the reviewer will be warned", &render::findings(&warnings, usize::MAX, ""), None);
    }
    if !errors.is_empty() {
        let headline = format!("these files would be quarantined: {}", render::cause(&errors));
        let hint = render::first_hint(&errors).unwrap_or("correct the files, or have the contract corrected");
        terminal::error_with_details(&headline, &render::findings(&errors, usize::MAX, ""), Some(hint));
    }
}

/// These are the user's own files.
pub fn unmasked(findings: Vec<Finding>) -> Vec<FindingView> {
    findings.into_iter().map(FindingView::unmasked).collect()
}
