//! Renders one request: its title, a line on its state, and the full page that `icelock show`
//! prints.

use icelock_base::text::{self, printable};
use icelock_base::{FileDigest, Severity};
use icelock_ledger::{Kind, State, Waived};
use icelock_review::view::{
    ChangeView, CommentView, DecisionView, ExportView, RecordedQuery, RequestView, Step,
};

use super::metrics::freshness;
use super::{
    checks, columns, delivery, export, facts, findings, indented, or_blank, profile, sections,
    sheet, time,
};

/// A release with more files than this is described by their number instead of their names.
const MAX_NAMED_FILES: usize = 12;

/// A name and its value, for the "Facts" section. A fact that has no value is not shown.
type Fact = (&'static str, Option<String>);

/// Names a request, as in `delivery I-12 (flights, sequence 41)`.
pub fn title(view: &RequestView) -> String {
    let (noun, subject) = match view.kind {
        Kind::Import => ("delivery", delivery_subject(view)),
        Kind::Export => (
            "export",
            view.destination.as_ref().map(|destination| {
                match view
                    .export
                    .as_ref()
                    .and_then(|export| export.report.as_ref())
                {
                    Some(report) => format!(
                        "the report {} for {}, to {destination}",
                        report.run.name, report.run.period
                    ),
                    None => format!("to {destination}"),
                }
            }),
        ),
        Kind::Change => (
            "change",
            view.change
                .as_ref()
                .map(|change| change.subject(&view.table_names())),
        ),
    };

    match subject {
        Some(subject) => format!("{noun} {} ({subject})", view.id),
        None => format!("{noun} {}", view.id),
    }
}

/// Renders one line on a request's state. For a pending or published change, further lines say what
/// it does.
pub fn outcome(view: &RequestView) -> String {
    let article = if view.state == State::Duplicate {
        "a "
    } else {
        ""
    };
    let mut line = format!("{} is {article}{}", title(view), view.state);
    let detail = state_detail(view);
    if !detail.is_empty() {
        line += &format!(": {detail}");
    }

    let mut output = printable(&line) + "\n";
    if let Some(change) = &view.change
        && matches!(view.state, State::Pending | State::Published)
    {
        output += &change_effects(change);
    }
    output
}

/// Renders everything that a reviewer needs to know about a request, beginning with what is wrong.
pub fn request(view: &RequestView) -> String {
    let mut parts = vec![
        ("Errors", findings_with_hints(view, Severity::Error)),
        ("Warnings", findings_with_hints(view, Severity::Warning)),
        ("Drift", or_blank(view.profile.as_ref().map(profile::drift))),
        ("Facts", request_facts(view)),
        ("Tables", delivery::table_list(view)),
        ("Rows set aside", delivery::rejected_rows(view)),
        (
            "The edit",
            or_blank(
                view.change
                    .as_ref()
                    .map(|change| indented(&change.diff.join("\n"))),
            ),
        ),
        (
            "Some of the rows that differ",
            or_blank(view.difference.as_ref().map(sheet)),
        ),
        ("Checks", checks(&view.checks)),
    ];
    if let Some(profile_view) = &view.profile {
        parts.extend([
            ("Columns", profile::column_table(profile_view)),
            ("Sample rows", profile::sample(profile_view)),
        ]);
    }
    let mut of_tables = delivery::table_sections(view);
    of_tables.extend(delivery::file_sections(view));
    if let Some(files) = view
        .export
        .as_ref()
        .and_then(|export| export.submission.as_ref())
    {
        of_tables.extend(super::submission::sections(view, files));
    }
    parts.extend(
        of_tables
            .iter()
            .map(|(heading, body)| (heading.as_str(), body.clone())),
    );
    if let Some(export) = view
        .export
        .as_ref()
        .filter(|export| export.submission.is_none())
    {
        parts.extend(export::sections(view, export));
    }
    parts.extend([
        (
            "Files",
            columns(
                "  ",
                view.manifest
                    .iter()
                    .filter(|file| !view.files.contains(file))
                    .chain(&view.files)
                    .map(file_row),
            ),
        ),
        (
            "Timeline",
            columns("  ", view.timeline.iter().map(timeline_row)),
        ),
        (
            "Waivers",
            columns("  ", view.waivers.iter().map(waiver_row)),
        ),
        (
            "Decisions",
            columns("  ", view.decisions.iter().map(decision_row)),
        ),
        ("Messages", view.comments.iter().map(comment).collect()),
        (
            "Attached queries",
            columns(
                "  ",
                view.decisions.iter().flat_map(|decision| {
                    decision
                        .queries
                        .iter()
                        .map(|query| query_row(decision.by.as_ref(), query))
                }),
            ),
        ),
        (
            "Your queries",
            columns(
                "  ",
                view.queries.iter().map(|query| query_row(None, query)),
            ),
        ),
        ("To decide", how_to_decide(view)),
    ]);

    outcome(view) + &sections(parts)
}

/// Returns a delivery's feed and sequence number, or the name of its manifest if its feed is not
/// known.
fn delivery_subject(view: &RequestView) -> Option<String> {
    let Some(feed) = &view.feed else {
        return view.manifest.as_ref().map(|manifest| manifest.name.clone());
    };
    let mut parts = vec![feed.clone()];
    parts.extend(view.sequence.map(|sequence| format!("sequence {sequence}")));
    parts.extend(view.date.map(|date| date.to_string()));
    if view.unsigned {
        parts.push(view.author().to_owned());
    }
    Some(text::list(parts))
}

/// Returns what follows the state in [`outcome`]. It is empty if the state says everything.
fn state_detail(view: &RequestView) -> String {
    match view.state {
        State::Pending => pending_detail(view),
        State::Published => match view.kind {
            Kind::Import | Kind::Export => published_detail(view),
            Kind::Change => String::new(),
        },
        State::Released if view.files.len() > MAX_NAMED_FILES => {
            text::counted(view.files.len(), "file")
        }
        State::Released => text::list(view.files.iter().map(|file| &file.name)),
        State::Purged => or_blank(view.concealed_by.map(|purge| format!("see {purge}"))),
        State::Checking | State::Approved => or_blank(view.blocked_on.as_ref()),
        State::Returned => format!(
            "{} can send a new version, with `icelock submit --revises {}`",
            view.author(),
            view.id
        ),
        State::Quarantined
        | State::Duplicate
        | State::Rejected
        | State::Withdrawn
        | State::Expired
        | State::Retracted => String::new(),
    }
}

/// Says what a pending request has staged, and what it is waiting for.
fn pending_detail(view: &RequestView) -> String {
    let mut parts = Vec::new();
    if let Some(files) = view.file_count {
        parts.push(text::counted(files, "file"));
    } else if let Some(branch) = &view.branch {
        let staged = match &view.effect {
            Some(effect) => effect.to_string(),
            None => row_count(view),
        };
        let tables = match view.tables.len() {
            0 => String::new(),
            count => format!(" of {count} tables"),
        };
        parts.push(format!(
            "{staged} on the branch {branch}{tables}{}",
            set_aside(view)
        ));
    }

    if let Some(blocker) = &view.blocked_on {
        parts.push(blocker.clone());
    } else if let Some(approvals) = &view.approvals {
        let missing = (approvals.needed as usize)
            .saturating_sub(approvals.given.len())
            .max(1);
        let noun = if approvals.given.is_empty() {
            "approval"
        } else {
            "more approval"
        };
        parts.push(format!(
            "it needs {} from {}",
            text::counted(missing, noun),
            text::list(&approvals.can_approve)
        ));
    }
    parts.join("; ")
}

fn published_detail(view: &RequestView) -> String {
    if let Some(files) = view.file_count {
        return format!(
            "{}, listed in {}",
            text::counted(files, "file"),
            or_blank(view.table.as_ref())
        );
    }
    let action = match &view.effect {
        Some(effect) => format!("{effect} on"),
        None => format!("{} added to", row_count(view)),
    };
    if !view.tables.is_empty() {
        return format!(
            "{} in {}{}",
            row_count(view),
            text::list(view.table_names()),
            set_aside(view)
        );
    }
    format!(
        "{action} main of {}, as snapshot {}{}",
        or_blank(view.table.as_ref()),
        or_blank(view.snapshot),
        set_aside(view)
    )
}

/// Continues a sentence with the number of rows that were set aside, if any were.
fn set_aside(view: &RequestView) -> String {
    match (view.rejected_rows, view.delivered_rows) {
        (Some(rejected @ 1..), Some(delivered)) => format!(
            ", and {} of {} set aside",
            text::thousands(rejected),
            text::thousands(delivered)
        ),
        _ => String::new(),
    }
}

fn row_count(view: &RequestView) -> String {
    or_blank(view.rows.map(|rows| text::counted(rows, "row")))
}

/// Lists what a change does, and then what it leaves behind.
fn change_effects(change: &ChangeView) -> String {
    let mut output = String::new();
    for point in &change.points {
        let warning = if point.breaks {
            "  [may break consumers]"
        } else {
            ""
        };
        output += &indented(&format!("- {}{warning}", point.text));
    }
    for (what, names) in change.leftovers() {
        output += &indented(&format!("{what}: {names}"));
    }
    output
}

/// Renders the request's findings of one severity. Each hint follows the findings that have it.
fn findings_with_hints(view: &RequestView, severity: Severity) -> String {
    let selected = Vec::from_iter(
        view.findings
            .iter()
            .filter(|finding| finding.severity == severity)
            .cloned(),
    );
    let mut output = String::new();
    for alike in selected.chunk_by(|a, b| a.hint == b.hint) {
        output += &findings(alike);
        output += &columns("  hint: ", alike[0].hint.iter().map(|hint| [hint.clone()]));
    }
    output
}

fn comment(comment: &CommentView) -> String {
    let heading = format!(
        "{}  {} to {}:",
        time(comment.at),
        comment.by,
        comment.addressee()
    );
    indented(&heading)
        + &indented(&indented(
            comment
                .text
                .as_deref()
                .unwrap_or("[hidden from you, or erased]"),
        ))
}

fn request_facts(view: &RequestView) -> String {
    let author_caption = match view.kind {
        Kind::Import if view.unsigned => "Sent",
        Kind::Import => "Signed by",
        Kind::Export | Kind::Change => "Asked by",
    };
    let author = Some(view.author())
        .filter(|name| !name.is_empty())
        .map(|name| format!("{name}, {}", or_blank(view.created_at.map(time))));
    let banner = if view.banner == view.label {
        None
    } else {
        view.banner.clone()
    };
    let export = view.export.as_ref();

    let mut all: Vec<Fact> = vec![
        (author_caption, author),
        ("Purpose", export.map(|export| export.purpose.clone())),
        (
            "Rows with",
            view.change.as_ref().map(|change| change.key.join(" and ")),
        ),
        (
            "Reason",
            view.change
                .as_ref()
                .and_then(|change| change.reason.clone()),
        ),
        (
            "Hidden by",
            view.concealed_by.map(|purge| purge.to_string()),
        ),
        ("Transferred from", view.transferred_from.clone()),
        (
            "Effect",
            view.effect
                .as_ref()
                .map(|effect| format!("{}: {effect}", effect.mode)),
        ),
        ("Came on", view.media.as_ref().map(ToString::to_string)),
        ("Expires", view.expires_at.map(time)),
        ("Label", view.label.clone()),
        ("Banner", banner),
        (
            "Rows",
            view.profile
                .as_ref()
                .map(|profile| profile::volume(profile, view.table_rows)),
        ),
        (
            "About",
            export.map(|export| {
                text::list(
                    export
                        .about
                        .iter()
                        .map(|(name, value)| format!("{name} {value}")),
                )
            }),
        ),
        ("Table", Some(text::list(view.table_names()))),
        (
            "Snapshot",
            view.snapshot
                .filter(|_| view.tables.is_empty())
                .map(|snapshot| snapshot.to_string()),
        ),
    ];
    if let Some(export) = export {
        all.extend(query_facts(export));
    }
    if let Some(contract) = &view.contract {
        let description = format!(
            "{} {}, {} ({})",
            contract.id,
            contract.version,
            contract.file,
            contract.digest.short()
        );
        all.push(("Contract", Some(description)));
    }
    all.extend(inspection_facts(view));
    all.push(("Digest", view.digest.map(|digest| digest.to_string())));

    facts(all)
}

/// Returns the facts about what an export asks for.
fn query_facts(export: &ExportView) -> Vec<Fact> {
    vec![
        (
            "Data",
            Some(text::list(export.sources.iter().map(freshness))),
        ),
        (
            "Format",
            export
                .submission
                .is_none()
                .then(|| export.format.to_string()),
        ),
        ("Metrics", Some(text::list(&export.metrics))),
        ("By", Some(text::list(&export.dimensions))),
        ("Where", Some(text::list(&export.filters))),
        (
            "Definition",
            export
                .definition
                .as_ref()
                .map(|file| format!("{} ({})", file.name, file.digest.short())),
        ),
    ]
}

/// Returns the facts about how a request's files were scanned.
fn inspection_facts(view: &RequestView) -> Vec<Fact> {
    let Some(inspection) = &view.inspection else {
        return Vec::new();
    };

    let rules = text::counted(inspection.rules, "rule");
    let rule_set = format!(
        "{rules} ({}), {}",
        inspection.rules_digest.short(),
        inspection.scanner
    );
    let second_scanner = inspection
        .second_scanner
        .as_ref()
        .map(|second| format!("{} ({})", second.scanner, second.rules_digest.short()));
    let sandbox = if inspection.sandboxed {
        "in the sandbox"
    } else {
        "WITHOUT the sandbox"
    };

    vec![
        ("Rule set", Some(rule_set)),
        ("Also by", second_scanner),
        ("Inspected", Some(sandbox.to_owned())),
    ]
}

fn file_row(file: &FileDigest) -> [String; 3] {
    [
        file.name.clone(),
        text::counted(file.bytes, "byte"),
        file.digest.to_string(),
    ]
}

fn timeline_row(step: &Step) -> [String; 4] {
    let detail = match &step.reason {
        Some(reason) if step.detail.is_empty() => reason.clone(),
        Some(reason) => format!("{}: {reason}", step.detail),
        None => step.detail.clone(),
    };
    [
        time(step.at),
        step.event.clone(),
        or_blank(step.actor.as_ref()),
        detail,
    ]
}

fn waiver_row(waived: &Waived) -> [String; 3] {
    let suffix = if waived.is_in_force() {
        ""
    } else {
        "; it needs a second reviewer"
    };
    [
        waived.rule.clone(),
        format!("on file {}", waived.file.short()),
        format!("by {}{suffix}", text::list(&waived.by)),
    ]
}

fn query_row(by: Option<&String>, query: &RecordedQuery) -> [String; 3] {
    let words = Vec::from_iter(query.sql.split_whitespace());
    [query.entry.to_string(), or_blank(by), words.join(" ")]
}

fn decision_row(decision: &DecisionView) -> [String; 5] {
    let reason = decision.reason.as_deref().unwrap_or("[hidden from you]");
    let message = or_blank(
        decision
            .message
            .as_ref()
            .map(|message| format!(" (for the sender: {message})")),
    );
    let lapse = if decision.has_lapsed { " (lapsed)" } else { "" };
    let countersigned = decision
        .signed_in
        .as_ref()
        .map(|method| format!("(countersigned after sign-in by {method})"));
    [
        time(decision.at),
        or_blank(decision.by.as_ref()),
        format!("{}{lapse}", decision.verdict),
        format!("{reason}{message}"),
        or_blank(countersigned),
    ]
}

/// Says who can still approve a request, and gives the commands with which to decide it.
fn how_to_decide(view: &RequestView) -> String {
    let Some(digest) = view.digest else {
        return String::new();
    };
    let Some(approvals) = &view.approvals else {
        return String::new();
    };
    let id = view.id;

    if view.state == State::Approved {
        return format!(
            "  It is tried again by the next command that writes. To give it up:\n  icelock \
             reject {id} --key KEY --reason TEXT\n"
        );
    }

    let given = approvals.given.len();
    let needed = text::counted(approvals.needed, "approval");
    let names = if approvals.can_approve.is_empty() {
        "no one".to_owned()
    } else {
        text::list(&approvals.can_approve)
    };
    let caution = match view.kind {
        Kind::Export => "   # the requester reads this reason: quote no figure",
        Kind::Import | Kind::Change => "",
    };
    format!(
        "  {given} of {needed} given. Can still approve: {names}\n  icelock approve {id} --key \
         KEY --reason TEXT --digest {digest}\n  icelock reject {id} --key KEY --reason \
         TEXT{caution}\n"
    )
}
