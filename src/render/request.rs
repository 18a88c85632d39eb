use icelock_base::text::{
    printable, {self},
};
use icelock_base::{FileDigest, Severity};
use icelock_ledger::{Kind, State, Waived};
use icelock_review::view::{ChangeView, DecisionView, EarlierRelease, ExportView, FindingView, RequestView, Step};

use super::{checks, columns, findings, headed, indented, or_blank, profile, sections, sheet, time};

/// `delivery I-12 (flights, sequence 41)`.
pub fn title(view: &RequestView) -> String {
    match (view.kind, &view.feed) {
        (Kind::Change, _) => format!(
            "change {}{}",
            view.id,
            or_blank(view.change.as_ref().map(|change| format!(" ({})", change.subject(view.table.as_ref()))))
        ),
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

/// One line on where a request stands, and for a change what it does.
pub fn outcome(view: &RequestView) -> String {
    let rows = or_blank(view.rows.map(|rows| text::counted(rows, "row")));
    let detail = match view.state {
        State::Pending => {
            let staged = view.branch.as_ref().map(|branch| {
                format!("{} on the branch {branch}", view.effect.as_ref().map_or(rows, ToString::to_string))
            });
            staged.into_iter().chain(awaited(view)).collect::<Vec<_>>().join("; ")
        }
        State::Published if view.kind == Kind::Change => String::new(),
        State::Published => {
            let done = view.effect.as_ref().map_or(format!("{rows} added to"), |effect| format!("{effect} on"));
            format!("{done} main of {}, as snapshot {}", or_blank(view.table.as_ref()), or_blank(view.snapshot))
        }
        State::Released if view.files.len() > 12 => text::counted(view.files.len(), "file"),
        State::Released => text::list(view.files.iter().map(|file| &file.name)),
        State::Purged => or_blank(view.concealed_by.map(|purge| format!("see {purge}"))),
        State::Checking | State::Approved => or_blank(view.blocked_on.as_ref()),
        State::Quarantined
        | State::Duplicate
        | State::Rejected
        | State::Withdrawn
        | State::Expired
        | State::Retracted => String::new(),
    };
    let (article, colon) =
        (if view.state == State::Duplicate { "a " } else { "" }, if detail.is_empty() { "" } else { ": " });
    let change = view.change.as_ref().filter(|_| matches!(view.state, State::Pending | State::Published));
    printable(&format!("{} is {article}{}{colon}{detail}", title(view), view.state))
        + "\n"
        + &or_blank(change.map(what_it_does))
}

fn what_it_does(change: &ChangeView) -> String {
    let points = change
        .points
        .iter()
        .map(|point| format!("- {}{}", point.text, if point.breaks { "  [may break consumers]" } else { "" }));
    let leftovers = change.leftovers().into_iter().map(|(what, names)| format!("{what}: {names}"));
    points.chain(leftovers).map(|line| indented(&line)).collect()
}

fn with_hints(all: &[FindingView]) -> String {
    let mut hints: Vec<&String> = Vec::new();
    for hint in all.iter().filter_map(|finding| finding.hint.as_ref()) {
        if !hints.contains(&hint) {
            hints.push(hint);
        }
    }
    findings(all, usize::MAX, "") + &columns("  hint: ", hints.into_iter().map(|hint| [hint.clone()]))
}

/// Everything that a reviewer needs, with what is wrong first.
pub fn request(view: &RequestView) -> String {
    let of = |severity| Vec::from_iter(view.findings.iter().filter(|finding| finding.severity == severity).cloned());
    let (errors, warnings) = (of(Severity::Error), of(Severity::Warning));
    let (export, profile) = (view.export.as_ref(), view.profile.as_ref());
    let step = |step: &Step| {
        [
            time(step.at),
            step.event.clone(),
            or_blank(step.actor.as_ref()),
            step.detail.clone() + &or_blank(step.reason.as_ref().map(|reason| format!(": {reason}"))),
        ]
    };
    let all = [
        ("Errors", with_hints(&errors)),
        ("Warnings", with_hints(&warnings)),
        ("Drift", or_blank(profile.map(profile::drift))),
        ("Facts", facts(view)),
        ("The edit", or_blank(view.change.as_ref().map(|change| indented(&change.diff.join("\n"))))),
        ("Some of the rows that differ", or_blank(view.difference.as_ref().map(sheet))),
        ("Checks", checks(&view.checks)),
        ("Columns", or_blank(profile.map(profile::table))),
        ("Sample rows", or_blank(profile.map(profile::sample))),
        ("Changes to the definition", or_blank(export.map(|export| indented(&export.changes.join("\n"))))),
        ("SQL", or_blank(export.map(|export| indented(&export.sql)))),
        ("Rows", or_blank(export.map(|export| result(view, export)))),
        ("Withheld", or_blank(export.and_then(|export| export.withheld.as_ref()).map(sheet))),
        ("Earlier releases", or_blank(export.map(|export| earlier(&export.earlier)))),
        ("Files", columns("  ", view.manifest.iter().chain(&view.files).map(file))),
        ("Timeline", columns("  ", view.timeline.iter().map(step))),
        ("Waivers", columns("  ", view.waivers.iter().map(waiver))),
        ("Decisions", columns("  ", view.decisions.iter().map(decision))),
        ("To decide", next_step(view)),
    ];
    outcome(view) + &sections(all)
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
    let by = view.by.as_ref().map(|by| format!("{by}, {}", or_blank(view.created_at.map(time))));
    super::facts([
        (if view.kind == Kind::Import { "Signed by" } else { "Asked by" }, by),
        ("Purpose", export.map(|export| export.purpose.clone())),
        ("Reason", view.change.as_ref().and_then(|change| change.reason.clone())),
        ("Hidden by", view.concealed_by.map(|purge| purge.to_string())),
        ("Whole table from", view.transferred_from.clone()),
        ("Effect", view.effect.as_ref().map(|effect| format!("{}: {effect}", effect.mode))),
        ("Came on", view.media.as_ref().map(ToString::to_string)),
        ("Expires", view.expires_at.map(time)),
        ("Label", view.label.clone()),
        ("Banner", view.banner.clone().filter(|banner| Some(banner) != view.label.as_ref())),
        ("Rows", view.profile.as_ref().map(|profile| profile::volume(profile, view.table_rows))),
        ("About", export.map(|export| text::list(export.about.iter().map(|(name, value)| format!("{name} {value}"))))),
        ("Table", view.table.as_ref().map(ToString::to_string)),
        ("Snapshot", view.snapshot.map(|snapshot| snapshot.to_string())),
        ("Data", export.map(|export| text::list(export.sources.iter().map(super::metrics::freshness)))),
        ("Format", export.map(|export| export.format.to_string())),
        ("Metrics", export.map(|export| text::list(&export.metrics))),
        ("By", export.map(|export| text::list(&export.dimensions))),
        ("Where", export.map(|export| text::list(&export.filters))),
        (
            "Definition",
            export
                .and_then(|export| export.definition.as_ref())
                .map(|file| format!("{} ({})", file.name, file.digest.short())),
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
    ])
}

fn result(view: &RequestView, export: &ExportView) -> String {
    match &export.result {
        Some(rows) => {
            let more = export.more.iter().map(|more| format!("\n  {}:\n{}", printable(&more.name), sheet(&more.sheet)));
            sheet(rows) + &format!("  ({})\n", text::counted(rows.rows.len(), "row")) + &more.collect::<String>()
        }
        None if view.state == State::Quarantined || view.concealed_by.is_some() => String::new(),
        None => "  Hidden: a requester sees values only after release, no one above their clearance, and no one what was purged.\n".to_owned(),
    }
}

fn earlier(releases: &[EarlierRelease]) -> String {
    let row = |release: &EarlierRelease| {
        let [metrics, by] = [&release.metrics, &release.dimensions].map(text::list);
        [
            release.id.to_string(),
            time(release.released_at),
            or_blank(release.destination.as_ref()),
            metrics,
            by,
            release.filters.join("; "),
        ]
    };
    indented(&headed(["ID", "LEFT", "TO", "METRICS", "BY", "WHERE"], releases.iter().map(row)))
}

fn decision(decision: &DecisionView) -> [String; 5] {
    let (reason, how) = (
        decision.reason.as_deref().unwrap_or("[hidden from you]"),
        decision.signed_in.as_ref().map(|how| format!("(countersigned after sign-in by {how})")),
    );
    [time(decision.at), or_blank(decision.by.as_ref()), decision.verdict.to_string(), reason.to_owned(), or_blank(how)]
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
    if view.state == State::Approved {
        return format!(
            "  It is tried again by the next command that writes. To give it up:\n  icelock reject {id} --key KEY --reason TEXT\n"
        );
    }
    let names = if approvals.can_approve.is_empty() { "no one".to_owned() } else { text::list(&approvals.can_approve) };
    format!(
        "  {} of {} given. Can still approve: {names}\n  icelock approve {id} --key KEY --reason TEXT --digest {digest}\n  icelock reject {id} --key KEY --reason TEXT{}\n",
        approvals.given.len(),
        text::counted(approvals.needed, "approval"),
        if view.kind == Kind::Export { "   # the requester reads this reason: quote no figure" } else { "" },
    )
}
