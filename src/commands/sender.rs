//! The commands with which a sender prepares a delivery: `check` and `pack`. They need no site.

use std::path::{Path, PathBuf};

use clap::Args;
use icelock_base::{CheckRecord, Finding, Result, Severity, text};
use icelock_landing::offline::{Checker, OutgoingDelivery, SentLog, ShowRow};
use icelock_review::view::FindingView;
use icelock_site::Source;
use serde::Serialize;
use serde_json::Value;

use crate::context::{Context, Status};
use crate::{render, terminal};

#[derive(Args)]
pub struct CheckArgs {
    /// The contract to check the files against
    #[arg(long, value_name = "FILE")]
    pub contract: PathBuf,
    #[command(flatten)]
    pub inspection: InspectionArgs,
    /// Print the rows as icelock reads them, one JSON object per line, instead of the checks
    #[arg(long)]
    pub rows: bool,
    /// The data files or folders, which are checked together as one delivery
    #[arg(required = true)]
    pub data: Vec<PathBuf>,
}

#[derive(Args)]
pub struct InspectionArgs {
    /// Which object (table) of the contract to use, if it has several
    #[arg(long, value_name = "NAME", requires = "contract")]
    pub object: Option<String>,
    /// Also scan with the YARA rules in this folder
    #[arg(long, value_name = "DIR", requires = "contract")]
    pub rules: Option<PathBuf>,
    /// Read the files without the sandbox if the kernel lacks Landlock or seccomp
    #[arg(long)]
    pub allow_unsandboxed: bool,
}

#[derive(Args)]
pub struct PackArgs {
    /// The feed's name at the site
    #[arg(long)]
    pub feed: String,
    /// This delivery's sequence number in the feed, counting from 1, or `next` for one more than
    /// the highest in the log
    #[arg(long, value_name = "N", value_parser = parse_sequence)]
    pub sequence: Sequence,
    /// The log file that records each packed delivery [default: the key's path, with .sent.jsonl
    /// added]
    #[arg(long, value_name = "FILE")]
    pub log: Option<PathBuf>,
    /// The label that says how sensitive the data is, such as INTERNAL
    #[arg(long)]
    pub label: String,
    /// The folder to write the delivery into
    #[arg(long, value_name = "DIR")]
    pub out: PathBuf,
    /// Spread the delivery over discs of this size, such as 4GB, in DIR/disc-1, DIR/disc-2 and so
    /// on. A larger file is cut into parts
    #[arg(long, value_name = "SIZE")]
    pub disc_size: Option<bytesize::ByteSize>,
    /// Check the files against this contract first, and state their number of rows in the manifest
    #[arg(long, value_name = "FILE")]
    pub contract: Option<PathBuf>,
    #[command(flatten)]
    pub inspection: InspectionArgs,
    /// The files or folders to send
    #[arg(required = true)]
    pub data: Vec<PathBuf>,
}

/// The value of `--sequence`.
#[derive(Clone, Copy)]
pub enum Sequence {
    /// The number after the highest one that the log has for the feed.
    Next,
    Number(u64),
}

/// Sequence numbers are below 2^53, so that every JSON reader takes them exactly.
const SEQUENCE_LIMIT: u64 = 1 << 53;

fn parse_sequence(text: &str) -> Result<Sequence, &'static str> {
    if text == "next" {
        return Ok(Sequence::Next);
    }
    match text.parse::<u64>() {
        Ok(number) if number < SEQUENCE_LIMIT => Ok(Sequence::Number(number)),
        _ => Err("give a whole number, or `next`"),
    }
}

/// The result of checking files on the sender's machine, as `--json` prints it.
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
    let contract = read_contract(&arguments.contract)?;

    let mut print_row = |row: Vec<(String, Option<String>)>| {
        terminal::print(&format!("{}\n", Value::from_iter(row)))
    };
    let show_row: Option<ShowRow<'_>> = if arguments.rows {
        Some(&mut print_row)
    } else {
        None
    };
    let view = check_files(
        context,
        &contract,
        &arguments.inspection,
        &arguments.data,
        show_row,
    )?;

    if !arguments.rows {
        context.print(&view, |view| render::checks(&view.checks))?;
    }
    report_findings(&view);
    if view.passed {
        let rows = text::counted(view.rows.unwrap_or(0), "row");
        terminal::note(&format!(
            "{rows} can be sent. What is listed as not run is checked on arrival."
        ));
    }
    Ok(Status::refused_if(!view.passed))
}

pub fn pack(context: &Context, arguments: &PackArgs) -> Result<Status> {
    let PackArgs {
        feed,
        label,
        out,
        contract,
        inspection,
        data,
        ..
    } = arguments;
    let key = context.require_key("sign a delivery")?;
    context.stop_on_signals()?;

    let mut rows = None;
    if let Some(contract) = contract {
        let checked = check_files(context, &read_contract(contract)?, inspection, data, None)?;
        report_findings(&checked);
        if !checked.passed {
            context.print_if_json(&checked)?;
            terminal::note("Nothing was packed.");
            return Ok(Status::Refused);
        }
        rows = checked.rows;
    }

    let (sequence, log) = open_log_and_choose_sequence(context, arguments)?;
    let parcel = OutgoingDelivery {
        feed,
        sequence,
        label,
        rows,
        files: data,
        disc_size: arguments.disc_size.map(|size| size.as_u64()),
    };
    let packed = parcel.pack(&key, out, &context.monitor)?;
    if let Some(log) = log {
        log.record(feed, sequence, packed.digest)?;
    }

    context.print(&packed, |packed| {
        let paths = packed
            .files
            .iter()
            .chain([&packed.manifest, &packed.signature]);
        paths
            .map(|path| text::printable(&path.to_string_lossy()) + "\n")
            .collect()
    })?;
    Ok(Status::Done)
}

/// Reads a contract whose path is relative to the current folder.
pub fn read_contract(path: &Path) -> Result<Source> {
    Source::read(Path::new(""), path)
}

/// Runs the checks that need no site on the files in `data`. `show_row` is called with each row
/// that is read.
pub fn check_files(
    context: &Context,
    contract: &Source,
    inspection: &InspectionArgs,
    data: &[PathBuf],
    show_row: Option<ShowRow<'_>>,
) -> Result<CheckView> {
    let checker = Checker {
        contract,
        object: inspection.object.as_deref(),
        rules: inspection.rules.as_deref(),
        allow_unsandboxed: inspection.allow_unsandboxed,
        runtime: context.runtime(),
        monitor: &context.monitor,
    };
    let checked = checker.check(data, show_row)?;

    let passed = !checked.report.has_errors();
    Ok(CheckView {
        passed,
        rows: checked.rows,
        sandboxed: checked.sandboxed,
        checks: checked.report.checks,
        findings: unmasked_views(checked.report.findings),
    })
}

/// Turns findings into views that hide no value. Use it only for findings in the user's own files.
pub fn unmasked_views(findings: Vec<Finding>) -> Vec<FindingView> {
    findings.into_iter().map(FindingView::unmasked).collect()
}

/// Returns the delivery's sequence number, and the log in which to record the delivery, if there is
/// one.
fn open_log_and_choose_sequence(
    context: &Context,
    arguments: &PackArgs,
) -> Result<(u64, Option<SentLog>)> {
    let log_path = match &arguments.log {
        Some(path) => path.clone(),
        None => default_log_path(context.key_path().unwrap_or(&arguments.out)),
    };

    match (arguments.sequence, SentLog::open(&log_path)) {
        (Sequence::Next, Ok(log)) => Ok((log.next_sequence(&arguments.feed), Some(log))),
        (Sequence::Number(number), Ok(log)) => Ok((number, Some(log))),
        // The key may be on a read-only mount, and a sender who gives a number and no `--log` does
        // not need the log.
        (Sequence::Number(number), Err(error)) if arguments.log.is_none() => {
            terminal::warn_of_error(&error);
            Ok((number, None))
        }
        (_, Err(error)) => Err(error),
    }
}

/// Returns the path of the log beside a key. A key has the same log whether it is named by its
/// private file or, to sign through ssh-agent, by its `.pub` file.
fn default_log_path(key_path: &Path) -> PathBuf {
    if key_path
        .extension()
        .is_some_and(|extension| extension == "pub")
    {
        key_path.with_extension("sent.jsonl")
    } else {
        key_path.with_added_extension("sent.jsonl")
    }
}

fn report_findings(view: &CheckView) {
    let (errors, warnings): (Vec<_>, Vec<_>) = view
        .findings
        .iter()
        .cloned()
        .partition(|finding| finding.severity == Severity::Error);

    if !warnings.is_empty() {
        terminal::warning(
            "the reviewer will be warned",
            &render::findings(&warnings),
            None,
        );
    }
    if !errors.is_empty() {
        let headline = format!(
            "these files would be quarantined: {}",
            render::failure_cause(&errors)
        );
        let hint = render::first_hint(&errors)
            .unwrap_or("correct the files, or have the contract corrected");
        terminal::error_with_details(&headline, &render::findings(&errors), Some(hint));
    }
}
