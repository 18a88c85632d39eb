//! Writing the evidence that shows how one request crossed the gate.

use std::collections::{BTreeMap, BTreeSet};

use icelock_base::text::{self, or_blank};
use icelock_base::{Check, Digest, Error, FileDigest, Result};
use icelock_exporter::Sheet;
use icelock_ledger::{
    Dossier, Entry, Event, EventKind, ImportDossier, Kind, Recorded, Request, RequestId, Search,
    Session, SignatureRecord, Subject, Waived, describe,
};
use icelock_review::sight::{Content, Sight};
use icelock_review::view::FindingView;
use icelock_review::{Gate, Viewer};
use icelock_trust::{MANIFEST_SUFFIX, SIGNATURE_SUFFIX};
use serde::{Deserialize, Serialize};

use super::{Bundle, FORMAT, Summary, pretty_json, sign_bundle};

pub(super) const INDEX: &str = "evidence.json";
pub(super) const DOSSIER: &str = "dossier.json";
pub(super) const ENTRIES: &str = "entries.json";
pub(super) const DECISIONS: &str = "decisions.json";
pub(super) const CHECKPOINT: &str = "checkpoint.txt";
/// The sender's manifest or the release's. It and its signature have names that no tool mistakes
/// for those of the evidence's own manifest.
pub(super) const MANIFEST: &str = "manifest.txt";
pub(super) const SIGNATURE: &str = "manifest.signature";
/// The sender's OpenPGP key or X.509 certificate, as the site had it when the delivery came.
pub(super) const SIGNER_KEY: &str = "signer.key";

/// The contract, or the metric file.
pub(super) const TERMS: &str = "terms.txt";
/// The format version of evidence that has no [`TERMS`], because its writer is not cleared for the
/// values that they name.
pub(super) const FORMAT_WITHOUT_TERMS: i64 = 2;

/// The format version of evidence whose signature is not over a manifest, or needs [`SIGNER_KEY`].
pub(super) const FORMAT_WITH_SIGNING: i64 = 3;

/// The format version of evidence in which a decision has queries attached, which it also signs.
const FORMAT_WITH_QUERIES: i64 = 4;

/// The format version of evidence that has a ledger entry of version 5, such as a passkey's
/// signature.
const FORMAT_WITH_PASSKEYS: i64 = 5;

/// The format version of evidence that has a ledger entry of version 6, such as a vote on a file.
pub(super) const FORMAT_WITH_FILES: i64 = 6;

/// The content of the file [`INDEX`].
#[derive(Serialize, Deserialize)]
pub(super) struct Index {
    pub format: i64,
    pub request: RequestId,
    /// The salt with which the dossier hashes to the request's digest.
    pub salt: String,
    /// Whether [`TERMS`] is left out. Before format 3, the format's version says that.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub lacks_terms: bool,
}

/// Writes the evidence for a request. It names reasons, purposes and quoted values only by their
/// salted digests.
pub fn evidence(gate: &Gate, viewer: Viewer<'_>, id: RequestId) -> Result<Bundle> {
    let request = request_for_evidence(gate, viewer, id)?;
    gate.record_view(viewer, "its evidence", |event| {
        vec![Entry::about(&request, event)]
    })?;

    let mut session = gate.ledger().read()?;
    let contents = gate.contents(&mut session, &request)?;
    let sight = Sight::new(gate.site(), viewer).limited_to(Content::Names);
    let salted_dossier = contents.dossier_text(&sight, &mut session)?;
    let (dossier, (salt, dossier_text)) = match (&contents.dossier, salted_dossier) {
        (Some(dossier), Some(salted_dossier)) => (dossier, salted_dossier),
        _ => {
            // Recording the denial needs the ledger's connection.
            drop(session);
            let refusal = Error::refused(format!(
                "the evidence of {id} has names or lines that are above your clearance"
            ));
            return gate.refuse(
                viewer,
                "audit evidence",
                refusal.hint("have another auditor write it"),
            );
        }
    };

    let mut history = session.history(id)?;
    history.retain(|recorded| recorded.entry.event.is_step());
    let positions = positions_to_prove(&mut session, dossier, &history)?;
    let (checkpoint, proved) = session.prove(&positions)?;

    // Even the number of withheld cells is kept from whoever receives the release.
    let mut findings = contents.findings(&sight, &mut session)?;
    findings.retain(|finding| finding.check != Check::Disclosure);
    drop(session);

    let mut files = BTreeMap::from([
        (DOSSIER.to_owned(), dossier_text.into_bytes()),
        (ENTRIES.to_owned(), pretty_json(&proved)?),
        (CHECKPOINT.to_owned(), checkpoint.note.into_bytes()),
        ("findings.json".to_owned(), pretty_json(&findings)?),
        (
            DECISIONS.to_owned(),
            pretty_json(&decision_entries(&history))?,
        ),
    ]);

    let mut lacks_terms = false;
    for (name, digest) in vault_files(&request, dossier, &history) {
        let content = gate.vault().read(&digest)?;
        let visible_content = if name == TERMS {
            contents.contract_or_metric_file(&sight, content)
        } else {
            Some(content)
        };
        if let Some(content) = visible_content {
            files.insert(name.to_owned(), content);
        } else {
            lacks_terms = true;
        }
    }
    let has_signing =
        signing_of(&history).is_some() || (id.kind == Kind::Import && !request.has_manifest());
    let has_queries = history.iter().any(|recorded| match &recorded.entry.event {
        Event::Decided(decision) => !decision.queries.is_empty(),
        _ => false,
    });
    let has_entry_of = |format| history.iter().any(|recorded| recorded.format == format);
    let format = match (has_signing, lacks_terms) {
        _ if has_entry_of(FORMAT_WITH_FILES) => FORMAT_WITH_FILES,
        _ if has_entry_of(FORMAT_WITH_PASSKEYS) => FORMAT_WITH_PASSKEYS,
        _ if has_queries => FORMAT_WITH_QUERIES,
        (true, _) => FORMAT_WITH_SIGNING,
        (false, true) => FORMAT_WITHOUT_TERMS,
        (false, false) => FORMAT,
    };
    files.insert(
        INDEX.to_owned(),
        pretty_json(&Index {
            format,
            request: id,
            salt,
            lacks_terms: lacks_terms && has_signing,
        })?,
    );

    let mut facts = summary_facts(&request, dossier);
    if lacks_terms {
        facts.push((
            "Left out",
            "the contract or the metric file, which is above the writer's clearance".to_owned(),
        ));
    }
    let title = format!("Evidence for {id}");
    let banner = sight.banner().to_string();
    let sheets = summary_sheets(dossier, &findings, &history);
    let summary = Summary {
        title: &title,
        banner: &banner,
        facts: &facts,
        sheets: &sheets,
    };
    sign_bundle(gate, format!("evidence-{id}"), files, &summary)
}

/// Returns the entries that record a decision or a waiver.
pub(super) fn decision_entries(history: &[Recorded]) -> Vec<&Recorded> {
    history
        .iter()
        .filter(|recorded| matches!(recorded.entry.event, Event::Decided(_) | Event::Waived(_)))
        .collect()
}

/// Returns the files from the vault that belong in the evidence, each with its name there and its
/// digest on the ledger.
pub(super) fn vault_files(
    request: &Request,
    dossier: &Dossier,
    history: &[Recorded],
) -> Vec<(&'static str, Digest)> {
    let released = released_files(history);
    let released_with_suffix = |suffix: &str| {
        released
            .iter()
            .find(|file| file.name.ends_with(suffix))
            .map(|file| file.digest)
    };
    let mut manifest = released_with_suffix(MANIFEST_SUFFIX);
    let mut signature = released_with_suffix(&format!("{MANIFEST_SUFFIX}{SIGNATURE_SUFFIX}"));

    // A delivery has a feed only if its manifest was authenticated. Any other manifest could hold
    // anything, even data.
    if let Some(import) = request.import()
        && import.feed.is_some()
    {
        manifest = Some(import.manifest.digest);
        signature = import.signature.or(signature);
    }

    let terms = match &dossier.subject {
        Subject::Import(import) => import.contract.as_ref().map(|contract| contract.digest),
        Subject::Export(export) => export
            .definition
            .as_ref()
            .map(|metric_file| metric_file.digest),
        Subject::Change(_) => None,
    };

    let signer_key =
        signing_of(history).and_then(|signing| Some(signing.key_file.as_ref()?.digest));
    let mut files = Vec::new();
    for (name, digest) in [
        (MANIFEST, manifest),
        (SIGNATURE, signature),
        (SIGNER_KEY, signer_key),
        (TERMS, terms),
    ] {
        if let Some(digest) = digest {
            files.push((name, digest));
        }
    }
    files
}

pub(super) fn signing_of(history: &[Recorded]) -> Option<&SignatureRecord> {
    history
        .iter()
        .find_map(|recorded| match &recorded.entry.event {
            Event::Received { signing, .. } => signing.as_deref(),
            _ => None,
        })
}

/// Returns the waivers that a request relied on.
pub(super) fn waivers_of(dossier: &Dossier) -> &[Waived] {
    match &dossier.subject {
        Subject::Import(import) => &import.waivers,
        Subject::Export(_) | Subject::Change(_) => &[],
    }
}

/// Returns the request, provided that its checks have finished and that this viewer may have its
/// evidence.
fn request_for_evidence(gate: &Gate, viewer: Viewer<'_>, id: RequestId) -> Result<Request> {
    let request = gate.visible_request(viewer, id, "audit evidence")?;
    if viewer.is_requester_of(&request) && !request.metrics().is_empty() {
        let refusal = Error::refused(format!(
            "you asked for {id}, and its evidence tells whether cells were withheld"
        ));
        return gate.refuse(
            viewer,
            "audit evidence",
            refusal.hint("have another auditor write it"),
        );
    }
    if request.digest.is_none() {
        return Err(Error::refused(format!("{id} is still being checked"))
            .hint("ask again once it has a verdict"));
    }
    Ok(request)
}

fn released_files(history: &[Recorded]) -> Vec<&FileDigest> {
    let mut released = Vec::new();
    for recorded in history {
        if let Event::Released { files } = &recorded.entry.event {
            released.extend(files);
        }
    }
    released
}

/// Returns the positions of the entries that the evidence needs. They are the request's steps, the
/// waivers that it relied on, the configurations under which any of those were signed, and the
/// history of the site's key.
fn positions_to_prove(
    session: &mut Session<'_>,
    dossier: &Dossier,
    history: &[Recorded],
) -> Result<BTreeSet<u64>> {
    let mut entries = history.to_vec();
    for position in waivers_of(dossier)
        .iter()
        .flat_map(|waived| &waived.entries)
    {
        let at_position = Search {
            before: Some(position + 1),
            limit: Some(1),
            ..Search::default()
        };
        entries.extend(session.search(&at_position)?);
    }

    let mut missing_configurations =
        BTreeSet::from_iter(entries.iter().filter_map(configuration_of));
    missing_configurations.insert(dossier.configuration);
    for recorded in session.all(EventKind::Configured, None)? {
        if let Event::Configured { digest, .. } = &recorded.entry.event
            && missing_configurations.remove(digest)
        {
            entries.push(recorded);
        }
    }

    // These entries name the former keys, which verify what the site signed before it had today's
    // key.
    let rotations = session.all(EventKind::KeyRotated, None)?;
    let creation = session.last(EventKind::Created)?;
    if !rotations.is_empty() {
        entries.extend(creation);
        entries.extend(rotations);
    }

    Ok(entries.iter().map(|recorded| recorded.position).collect())
}

/// Returns the version of the configuration under which a decision, a waiver or an approval was
/// made.
fn configuration_of(recorded: &Recorded) -> Option<Digest> {
    match &recorded.entry.event {
        Event::Decided(decision) => Some(decision.configuration),
        Event::Waived(waiver) => Some(waiver.configuration),
        Event::Approved { configuration, .. } => Some(*configuration),
        _ => None,
    }
}

/// Returns the facts at the top of the summary page, which leaves out those that are empty.
fn summary_facts(request: &Request, dossier: &Dossier) -> Vec<(&'static str, String)> {
    let author_heading = match &dossier.subject {
        Subject::Import(_) => "Signed by",
        Subject::Export(_) | Subject::Change(_) => "Asked by",
    };
    let mut author = Vec::from_iter(request.author_name().map(str::to_owned));
    author.extend(request.by_key.map(|key| key.fingerprint()));

    let mut points: Vec<&str> = Vec::new();
    if let Some(change) = dossier.change() {
        points.extend(change.points.iter().map(|point| point.text.as_str()));
    }

    let import = dossier.import();
    let effects = dossier
        .import_parts()
        .filter_map(|part| part.effect.as_ref());
    let effect = Vec::from_iter(effects.map(ToString::to_string)).join("; ");
    let rows = import.and_then(ImportDossier::total_rows);
    let rejected = import
        .map(ImportDossier::rejected_rows)
        .filter(|rejected| *rejected > 0);
    let set_aside = rows.zip(rejected).map(|(rows, rejected)| {
        format!(
            "{} more, of {} delivered",
            text::thousands(rejected),
            text::thousands(rows + rejected)
        )
    });
    let contract = import.and_then(|import| import.contract.as_ref());
    let contract = contract
        .map(|contract| format!("{} {}, {}", contract.id, contract.version, contract.digest));

    let inspected = dossier.inspected.as_ref();
    let scanner = inspected.map(|used| format!("{}, rules {}", used.scanner, used.rules_digest));
    let second_scanner = inspected.and_then(|used| used.second_scanner.as_ref());
    let second_scanner =
        second_scanner.map(|used| format!("{}, rules {}", used.scanner, used.rules_digest));

    vec![
        ("State", request.state.to_string()),
        ("Feed", or_blank(request.feed())),
        ("Destination", or_blank(request.destination())),
        ("Sequence", or_blank(request.sequence())),
        (author_heading, text::list(author)),
        ("Table", text::list(request.tables())),
        ("Snapshot", text::list(request.snapshots())),
        ("Metrics", text::list(request.metrics())),
        ("Change", points.join("; ")),
        ("Effect", effect),
        ("Rows", or_blank(rows.map(text::thousands))),
        ("Set aside", or_blank(set_aside)),
        ("Contract", or_blank(contract)),
        ("Scanned by", or_blank(scanner)),
        ("Also by", or_blank(second_scanner)),
        ("Digest", or_blank(request.digest)),
    ]
}

/// Returns the tables of the summary page, each with its heading.
fn summary_sheets(
    dossier: &Dossier,
    findings: &[FindingView],
    history: &[Recorded],
) -> Vec<(String, Sheet)> {
    let mut files: Vec<&FileDigest> = Vec::new();
    if let Some(import) = dossier.import() {
        files.extend(&import.files);
    }
    files.extend(released_files(history));

    let step_rows = history.iter().map(step_row);
    let check_rows = dossier.checks.iter().map(|record| {
        [
            record.check.to_string(),
            record.outcome.to_string(),
            record.detail.clone(),
        ]
    });
    let finding_rows = findings.iter().map(finding_row);
    let waiver_rows = waivers_of(dossier).iter().map(|waived| {
        [
            waived.rule.clone(),
            waived.file.to_string(),
            text::list(&waived.by),
        ]
    });
    let file_rows = files.iter().map(|file| {
        [
            file.name.clone(),
            text::thousands(file.bytes),
            file.digest.to_string(),
        ]
    });

    vec![
        (
            "steps".to_owned(),
            Sheet::new(["entry", "time", "event", "by", "detail"], step_rows),
        ),
        (
            "checks".to_owned(),
            Sheet::new(["check", "outcome", "detail"], check_rows),
        ),
        (
            "findings".to_owned(),
            Sheet::new(["severity", "place", "column", "message"], finding_rows),
        ),
        (
            "waivers".to_owned(),
            Sheet::new(["rule", "file", "by"], waiver_rows),
        ),
        (
            "files".to_owned(),
            Sheet::new(["name", "bytes", "digest"], file_rows),
        ),
    ]
}

fn step_row(recorded: &Recorded) -> [String; 5] {
    let entry = &recorded.entry;
    [
        recorded.position.to_string(),
        text::time(recorded.time),
        entry.event.kind().to_string(),
        or_blank(entry.actor.as_ref()),
        describe(entry, None),
    ]
}

fn finding_row(finding: &FindingView) -> [String; 4] {
    [
        finding.severity.to_string(),
        finding.place(),
        or_blank(finding.column.as_ref()),
        finding.message.clone(),
    ]
}
