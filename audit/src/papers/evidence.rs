//! All that shows how one request crossed the gate.

use std::collections::{BTreeMap, BTreeSet};

use icelock_base::text::{
    or_blank, {self},
};
use icelock_base::{Check, Digest, Error, Result};
use icelock_exporter::Sheet;
use icelock_ledger::{Dossier, Entry, Event, EventKind, Recorded, Request, RequestId, Search, Session, describe};
use icelock_review::sight::{Content, Sight};
use icelock_review::view::FindingView;
use icelock_review::{Gate, Viewer};
use icelock_trust::{MANIFEST_SUFFIX, SIGNATURE_SUFFIX};
use serde::{Deserialize, Serialize};

use super::{Bundle, FORMAT, Summary, pretty};
use crate::papers::sign_bundle;

pub const INDEX: &str = "evidence.json";
pub const DOSSIER: &str = "dossier.json";
pub const ENTRIES: &str = "entries.json";
pub const DECISIONS: &str = "decisions.json";
pub const CHECKPOINT: &str = "checkpoint.txt";
/// The sender's manifest, or the release's, under names that no tool takes for this folder's own.
pub const MANIFEST: &str = "manifest.txt";
pub const SIGNATURE: &str = "manifest.signature";
/// The contract, or the metric file.
pub const TERMS: &str = "terms.txt";
/// The version of evidence that leaves them out, for a writer who is not cleared for the values that they name.
pub const FORMAT_WITHOUT_TERMS: i64 = 2;

#[derive(Serialize, Deserialize)]
pub struct Index {
    pub format: i64,
    pub request: RequestId,
    /// With which the dossier hashes to the request's digest.
    pub salt: String,
}

/// Reasons, purposes and quoted values are named by their salted digests only.
pub fn evidence(gate: &Gate, viewer: Viewer<'_>, id: RequestId) -> Result<Bundle> {
    let request = gate.visible(viewer, id, "audit evidence")?;
    if viewer.is_requester_of(&request) && !request.metrics().is_empty() {
        let refusal = Error::refused(format!("you asked for {id}, and its evidence tells whether cells were withheld"));
        return gate.refuse(viewer, "audit evidence", refusal.hint("have another auditor write it"));
    } else if request.digest.is_none() {
        return Err(Error::refused(format!("{id} is still being checked")).hint("ask again once it has a verdict"));
    }
    gate.record_view(viewer, "its evidence", |event| vec![Entry::about(&request, event)])?;
    let mut session = gate.ledger().read()?;
    let contents = gate.contents(&mut session, &request)?;
    let sight = Sight::new(gate.site(), viewer).no_deeper_than(Content::Names);
    let (Some(dossier), Some((salt, dossier_text))) = (&contents.dossier, contents.dossier_text(&sight, &mut session)?)
    else {
        drop(session);
        let refusal = Error::refused(format!("the evidence of {id} has names or lines that are above your clearance"));
        return gate.refuse(viewer, "audit evidence", refusal.hint("have another auditor write it"));
    };
    let history = Vec::from_iter(session.history(id)?.into_iter().filter(|recorded| recorded.entry.event.is_step()));
    let positions = positions(&mut session, dossier, &history)?;
    let (checkpoint, proved) = session.prove(&positions)?;
    // Even how many cells were withheld is kept from whoever receives the release.
    let mut findings = contents.findings(&sight, &mut session)?;
    findings.retain(|finding| finding.check != Check::Disclosure);
    drop(session);

    let mut files = BTreeMap::from(
        [
            (DOSSIER, dossier_text.into_bytes()),
            (ENTRIES, pretty(&proved)?),
            (CHECKPOINT, checkpoint.note.into_bytes()),
            ("findings.json", pretty(&findings)?),
            (DECISIONS, pretty(&decisions(&history))?),
        ]
        .map(|(name, content)| (name.to_owned(), content)),
    );
    let mut format = FORMAT;
    for (name, digest) in originals(&request, dossier, &history) {
        let content = gate.vault().read(&digest)?;
        match if name == TERMS { contents.terms(&sight, content) } else { Some(content) } {
            Some(content) => _ = files.insert(name.to_owned(), content),
            None => format = FORMAT_WITHOUT_TERMS,
        }
    }
    files.insert(INDEX.to_owned(), pretty(&Index { format, request: id, salt })?);
    let mut facts = facts(&request, dossier);
    if format == FORMAT_WITHOUT_TERMS {
        facts.push(("Left out", "the contract or the metric file, which is above the writer's clearance".to_owned()));
    }
    let (title, banner) = (format!("Evidence for {id}"), sight.banner().to_string());
    sign_bundle(
        gate,
        format!("evidence-{id}"),
        files,
        &Summary { title: &title, banner: &banner, facts: &facts, sheets: &sheets(dossier, &findings, &history) },
    )
}

pub fn decisions(history: &[Recorded]) -> Vec<&Recorded> {
    history.iter().filter(|recorded| matches!(recorded.entry.event, Event::Decided(_) | Event::Waived(_))).collect()
}

/// The files from the vault that belong in the evidence, with the digests that the ledger has for them.
pub fn originals(request: &Request, dossier: &Dossier, history: &[Recorded]) -> Vec<(&'static str, Digest)> {
    let released = |suffix: String| {
        let mut files = history
            .iter()
            .flat_map(|recorded| if let Event::Released { files } = &recorded.entry.event { &files[..] } else { &[] });
        files.find(|file| file.name.ends_with(&suffix)).map(|file| file.digest)
    };
    let terms = dossier
        .import()
        .and_then(|import| Some(import.contract.as_ref()?.digest))
        .or(dossier.export().and_then(|export| Some(export.definition.as_ref()?.digest)));
    // What no one's signature vouched for could be anything, data included.
    let is_authentic = request.feed().is_some();
    let originals = [
        (
            MANIFEST,
            request
                .manifest()
                .map(|manifest| manifest.digest)
                .filter(|_| is_authentic)
                .or(released(MANIFEST_SUFFIX.to_owned())),
        ),
        (
            SIGNATURE,
            request.signature().filter(|_| is_authentic).or(released(format!("{MANIFEST_SUFFIX}{SIGNATURE_SUFFIX}"))),
        ),
        (TERMS, terms),
    ];
    originals.into_iter().filter_map(|(name, digest)| Some((name, digest?))).collect()
}

/// Its steps, the waivers that it relied on, and the configurations under which any of those were signed.
fn positions(session: &mut Session<'_>, dossier: &Dossier, history: &[Recorded]) -> Result<BTreeSet<u64>> {
    let mut entries = history.to_vec();
    for position in dossier.import().into_iter().flat_map(|import| &import.waivers).flat_map(|waived| &waived.entries) {
        entries.extend(session.search(&Search { before: Some(position + 1), limit: Some(1), ..Search::default() })?);
    }
    let configuration = |recorded: &Recorded| match &recorded.entry.event {
        Event::Decided(decision) => Some(decision.configuration),
        Event::Waived(waiver) => Some(waiver.configuration),
        Event::Approved { configuration, .. } => Some(*configuration),
        _ => None,
    };
    let mut wanted = BTreeSet::from_iter(entries.iter().filter_map(configuration).chain([dossier.configuration]));
    let configured = session.search(&Search { event: Some(EventKind::Configured), ..Search::default() })?;
    entries.extend(
        configured.into_iter().filter(
            |recorded| matches!(&recorded.entry.event, Event::Configured { digest, .. } if wanted.remove(digest)),
        ),
    );
    // What the site signed before today's key is verified by the keys that these name.
    let rotations = session.all(EventKind::KeyRotated, None)?;
    entries.extend(session.last(EventKind::Created)?.filter(|_| !rotations.is_empty()).into_iter().chain(rotations));
    Ok(entries.iter().map(|recorded| recorded.position).collect())
}

fn facts(request: &Request, dossier: &Dossier) -> Vec<(&'static str, String)> {
    let (import, inspected) = (dossier.import(), dossier.inspected.as_ref());
    vec![
        ("State", request.state.to_string()),
        ("Feed", or_blank(request.feed())),
        ("Destination", or_blank(request.destination())),
        ("Sequence", or_blank(request.sequence())),
        (
            if import.is_some() { "Signed by" } else { "Asked by" },
            text::list(request.by.clone().into_iter().chain(request.by_key.map(|key| key.fingerprint()))),
        ),
        ("Table", or_blank(request.table.as_ref())),
        ("Snapshot", or_blank(request.snapshot)),
        ("Metrics", text::list(request.metrics())),
        (
            "Change",
            Vec::from_iter(dossier.change().iter().flat_map(|change| &change.points).map(|point| point.text.as_str()))
                .join("; "),
        ),
        ("Effect", or_blank(import.and_then(|import| import.effect.as_ref()))),
        ("Rows", or_blank(import.and_then(|import| import.rows).map(text::thousands))),
        (
            "Contract",
            or_blank(
                import
                    .and_then(|import| import.contract.as_ref())
                    .map(|contract| format!("{} {}, {}", contract.id, contract.version, contract.digest)),
            ),
        ),
        ("Scanned by", or_blank(inspected.map(|used| format!("{}, rules {}", used.scanner, used.rules_digest)))),
        (
            "Also by",
            or_blank(
                inspected
                    .and_then(|used| used.second_scanner.as_ref())
                    .map(|used| format!("{}, rules {}", used.scanner, used.rules_digest)),
            ),
        ),
        ("Digest", or_blank(request.digest)),
    ]
}

fn sheets(dossier: &Dossier, findings: &[FindingView], history: &[Recorded]) -> Vec<(String, Sheet)> {
    let step = |Recorded { position, time, entry, .. }: &Recorded| {
        [
            position.to_string(),
            text::time(*time),
            entry.event.kind().to_string(),
            or_blank(entry.actor.as_ref()),
            describe(entry, None),
        ]
    };
    let released = history
        .iter()
        .flat_map(|recorded| if let Event::Released { files } = &recorded.entry.event { &files[..] } else { &[] });
    let files = dossier.import().into_iter().flat_map(|import| &import.files).chain(released);
    let waivers = dossier.import().into_iter().flat_map(|import| &import.waivers);
    let checks = dossier
        .checks
        .iter()
        .map(|record| [record.check.to_string(), record.outcome.to_string(), record.detail.clone()]);
    [
        ("steps", Sheet::new(["entry", "time", "event", "by", "detail"], history.iter().map(step))),
        ("checks", Sheet::new(["check", "outcome", "detail"], checks)),
        (
            "findings",
            Sheet::new(
                ["severity", "place", "column", "message"],
                findings.iter().map(|finding| {
                    [
                        finding.severity.to_string(),
                        finding.place(),
                        or_blank(finding.column.as_ref()),
                        finding.message.clone(),
                    ]
                }),
            ),
        ),
        (
            "waivers",
            Sheet::new(
                ["rule", "file", "by"],
                waivers.map(|waived| [waived.rule.clone(), waived.file.to_string(), text::list(&waived.by)]),
            ),
        ),
        (
            "files",
            Sheet::new(
                ["name", "bytes", "digest"],
                files.map(|file| [file.name.clone(), text::thousands(file.bytes), file.digest.to_string()]),
            ),
        ),
    ]
    .map(|(name, sheet)| (name.to_owned(), sheet))
    .into()
}
