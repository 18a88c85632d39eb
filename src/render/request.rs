use icelock_ledger::{Kind, State, Waived};
use icelock_review::{ExportView, RequestView};
use icelock_trust::text::{self, printable};
use icelock_trust::{FileDigest, Severity};

use super::{cause, checks, columns, findings, grid, headed, or_blank, time};

/// `delivery I-12 (flights, sequence 41)`.
pub fn title(view: &RequestView) -> String {
    match (view.kind, &view.feed) {
        (Kind::Export, _) => format!(
            "export {}{}",
            view.id,
            or_blank(view.destination.as_ref().map(|destination| format!(" (to {destination})")))
        ),
        (Kind::Import, Some(feed)) => format!(
            "delivery {} ({feed}{})",
            view.id,
            or_blank(view.sequence.map(|sequence| format!(", sequence {sequence}")))
        ),
        (Kind::Import, None) => format!(
            "delivery {}{}",
            view.id,
            or_blank(view.manifest.as_ref().map(|manifest| format!(" ({})", manifest.name)))
        ),
    }
}

/// One line on where a request stands.
pub fn outcome(view: &RequestView) -> String {
    let rows = or_blank(view.rows.map(|rows| text::counted(rows, "row")));
    let detail = match view.state {
        State::Pending => {
            let staged = view.branch.as_ref().map(|branch| format!("{rows} on the branch {branch}"));
            staged.into_iter().chain(awaited(view)).collect::<Vec<_>>().join("; ")
        }
        State::Published => {
            format!(
                "{rows} added to main of {}, as snapshot {}",
                or_blank(view.table.as_ref()),
                or_blank(view.snapshot)
            )
        }
        State::Released => text::list(view.files.iter().map(|file| &file.name)),
        State::Checking | State::Approved => or_blank(view.blocked_on.as_ref()),
        State::Quarantined | State::Duplicate | State::Rejected => String::new(),
    };
    let (article, colon) =
        (if view.state == State::Duplicate { "a " } else { "" }, if detail.is_empty() { "" } else { ": " });
    printable(&format!("{} is {article}{}{colon}{detail}", title(view), view.state)) + "\n"
}

pub fn requests(views: &[RequestView]) -> String {
    let row = |view: &RequestView| {
        let warnings = view.findings.len();
        let note = match view.state {
            _ if view.blocked_on.is_some() => or_blank(view.blocked_on.as_ref()),
            State::Quarantined => cause(&view.findings),
            State::Pending => {
                let approvals = view.approvals.iter().map(|approvals| {
                    format!("{} of {}", approvals.given.len(), text::counted(approvals.needed, "approval"))
                });
                text::list(approvals.chain((warnings > 0).then(|| text::counted(warnings, "warning"))))
            }
            _ => String::new(),
        };
        [
            view.id.to_string(),
            view.state.to_string(),
            or_blank(view.feed.clone().or(view.destination.as_ref().map(|destination| format!("to {destination}")))),
            or_blank(view.sequence),
            or_blank(view.rows.map(text::thousands)),
            or_blank(view.by.as_ref()),
            or_blank(view.created_at.map(time)),
            note,
        ]
    };
    headed(["ID", "STATE", "FEED", "SEQ", "ROWS", "BY", "CREATED", "NOTE"], views.iter().map(row))
}

/// Everything that a reviewer needs, with what is wrong first.
pub fn request(view: &RequestView) -> String {
    let of = |severity| Vec::from_iter(view.findings.iter().filter(|finding| finding.severity == severity).cloned());
    let (errors, warnings) = (of(Severity::Error), of(Severity::Warning));
    let mut hints: Vec<&String> = Vec::new();
    for hint in errors.iter().filter_map(|finding| finding.hint.as_ref()) {
        hints.extend(Some(hint).filter(|hint| !hints.contains(hint)));
    }
    let decisions = view.decisions.iter().map(|decision| {
        [
            time(decision.at),
            or_blank(decision.by.as_ref()),
            decision.verdict.to_string(),
            or_blank(decision.reason.as_ref()),
        ]
    });
    let sections = [
        (
            "Errors",
            findings(&errors, usize::MAX, "") + &columns("  hint: ", hints.into_iter().map(|hint| [hint.clone()])),
        ),
        ("Warnings", findings(&warnings, usize::MAX, "")),
        ("Facts", facts(view)),
        ("Checks", checks(&view.checks)),
        (
            "SQL",
            view.export
                .iter()
                .flat_map(|export| export.sql.lines())
                .map(|line| format!("  {}\n", printable(line)))
                .collect(),
        ),
        ("Rows", or_blank(view.export.as_ref().map(|export| result(view, export)))),
        ("Files", columns("  ", view.manifest.iter().chain(&view.files).map(file))),
        ("Waivers", columns("  ", view.waivers.iter().map(waiver))),
        ("Decisions", columns("  ", decisions)),
        ("To decide", next_step(view)),
    ];
    let sections = sections.into_iter().filter(|(_, body)| !body.is_empty());
    outcome(view)
        + &sections.map(|(heading, body)| format!("\n{}\n{body}", console::style(heading).bold())).collect::<String>()
}

fn awaited(view: &RequestView) -> Option<String> {
    view.blocked_on.clone().or_else(|| {
        let approvals = view.approvals.as_ref()?;
        let missing = (approvals.needed as usize).saturating_sub(approvals.given.len()).max(1);
        let noun = if approvals.given.is_empty() { "approval" } else { "more approval" };
        Some(format!("it needs {} from {}", text::counted(missing, noun), text::list(&approvals.can_approve)))
    })
}

fn facts(view: &RequestView) -> String {
    let (export, inspection) = (view.export.as_ref(), view.inspection.as_ref());
    let listed = |names: &[String]| Some(text::list(names)).filter(|list| !list.is_empty());
    let by = view.by.as_ref().map(|by| format!("{by}, {}", or_blank(view.created_at.map(time))));
    let facts = [
        (if view.kind == Kind::Import { "Signed by" } else { "Asked by" }, by),
        ("Purpose", export.map(|export| export.purpose.clone())),
        ("Label", view.label.clone()),
        ("Table", view.table.as_ref().map(ToString::to_string)),
        ("Snapshot", view.snapshot.map(|snapshot| snapshot.to_string())),
        ("Metrics", export.and_then(|export| listed(&export.metrics))),
        ("By", export.and_then(|export| listed(&export.dimensions))),
        ("Where", export.and_then(|export| listed(&export.filters))),
        (
            "Definition",
            export.map(|export| format!("{} ({})", export.definition.name, export.definition.digest.short())),
        ),
        (
            "Contract",
            view.contract.as_ref().map(|contract| {
                format!("{} {}, {} ({})", contract.id, contract.version, contract.file, contract.digest.short())
            }),
        ),
        (
            "Rule set",
            inspection.map(|used| {
                format!("{} ({}), {}", text::counted(used.rules, "rule"), used.rules_digest.short(), used.scanner)
            }),
        ),
        (
            "Also by",
            inspection
                .and_then(|used| used.second_scanner.as_ref())
                .map(|used| format!("{} ({})", used.scanner, used.rules_digest.short())),
        ),
        (
            "Inspected",
            inspection.map(|used| if used.sandboxed { "in the sandbox" } else { "WITHOUT the sandbox" }.to_owned()),
        ),
        ("Digest", view.digest.map(|digest| digest.to_string())),
    ];
    columns("  ", facts.into_iter().filter_map(|(name, value)| Some([name.to_owned(), value?])))
}

fn result(view: &RequestView, export: &ExportView) -> String {
    match &export.result {
        Some(sheet) => {
            let rows = sheet.rows.iter().map(|row| row.iter().map(|value| or_blank(value.as_ref())).collect());
            grid("  ", std::iter::once(sheet.columns.clone()).chain(rows))
                + &format!("  ({})\n", text::counted(sheet.rows.len(), "row"))
        }
        None if view.state == State::Quarantined => String::new(),
        None => "  Hidden: a requester sees values only after release, and no one above their clearance.\n".to_owned(),
    }
}

fn file(file: &FileDigest) -> [String; 3] {
    [file.name.clone(), text::counted(file.bytes, "byte"), file.digest.to_string()]
}

fn waiver(waived: &Waived) -> [String; 3] {
    let awaited = if waived.is_in_force() { "" } else { "; it needs a second reviewer" };
    [waived.rule.clone(), format!("on file {}", waived.file.short()), format!("by {}{awaited}", text::list(&waived.by))]
}

fn next_step(view: &RequestView) -> String {
    let (id, Some(digest), Some(approvals)) = (view.id, view.digest, &view.approvals) else { return String::new() };
    let names = if approvals.can_approve.is_empty() { "no one".to_owned() } else { text::list(&approvals.can_approve) };
    format!(
        "  {} of {} given. Can still approve: {names}\n  icelock approve {id} --key KEY --reason TEXT --digest {digest}\n  icelock reject {id} --key KEY --reason TEXT{}\n",
        approvals.given.len(),
        text::counted(approvals.needed, "approval"),
        if view.kind == Kind::Export { "   # the requester reads this reason: quote no figure" } else { "" },
    )
}
