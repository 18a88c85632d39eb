//! What a sender outside the diode can be told of their deliveries.

use std::collections::{BTreeMap, BTreeSet};

use chrono::{DateTime, Utc};
use icelock_base::text::{
    or_blank, {self},
};
use icelock_base::{Check, Digest, Error, Result, Severity};
use icelock_exporter::{Document, Origin, PROVENANCE_SUFFIX, Provenance, Sheet};
use icelock_landing::offline::{Sent, Verification};
use icelock_ledger::{DocumentKind, Kind, Request, RequestFilter, RequestId, Session, State};
use icelock_review::exports::Sending;
use icelock_review::sight::{Content, Sight};
use icelock_review::status::feed_status;
use icelock_review::view::FindingView;
use icelock_review::{Caller, Gate, Writer};
use serde::Serialize;

use crate::papers::send;

const COLUMNS: [&str; 6] = ["sequence", "manifest", "received_at", "state", "reasons", "signer"];
const MISSING: &str = "missing";

/// One manifest that was sent or received, and what became of it.
#[derive(Debug, Serialize)]
pub struct Reconciled {
    pub feed: String,
    pub sequence: Option<u64>,
    pub manifest: Option<String>,
    /// The site's own word, or `never arrived`, `sent later` or `not in the log`.
    pub state: String,
    pub reasons: Option<String>,
    /// The sender has something to do.
    pub needs_action: bool,
}

/// Asks for a release of a feed's states and gaps, with reasons that quote nothing.
pub fn receipt(gate: &Writer<'_>, caller: &Caller<'_>, feed: &str, sending: &Sending) -> Result<RequestId> {
    let viewer = caller.viewer();
    let feed = gate.visible_feed(viewer, feed, "feed receipt")?;
    let sight = Sight::new(gate.site(), viewer).no_deeper_than(Content::Names);
    let gaps = feed_status(gate, &Sight::new(gate.site(), viewer), feed)?.missing;
    let mut session = gate.ledger().read()?;
    let mut requests = session.requests(&RequestFilter {
        kind: Some(Kind::Import),
        channel: Some(feed.name.clone()),
        ..RequestFilter::default()
    })?;
    requests.retain(|request| viewer.sees_request(gate.site(), request) && request.by.is_some());
    let mut rows = Vec::new();
    for request in &requests {
        let manifest = request.manifest().map(|manifest| manifest.digest);
        let reasons = refusal_reasons(gate, &mut session, &sight, request)?;
        rows.push([
            or_blank(request.sequence()),
            or_blank(manifest),
            text::time(request.created_at),
            request.state.to_string(),
            reasons,
            or_blank(request.by_key.map(|key| key.fingerprint())),
        ]);
    }
    drop(session);
    let gap = |[first, last]: [u64; 2]| {
        [
            first.to_string(),
            String::new(),
            String::new(),
            MISSING.to_owned(),
            format!("nothing has passed the checks under the numbers {first} to {last}"),
            String::new(),
        ]
    };
    let document = Document {
        kind: DocumentKind::Receipt,
        title: format!("Receipt for the feed {}", feed.name),
        about: BTreeMap::from([("feed".to_owned(), feed.name.clone())]),
        sheets: vec![("deliveries".to_owned(), Sheet::new(COLUMNS, rows.into_iter().chain(gaps.into_iter().map(gap))))],
        describes: feed.label.join(&sight.banner()),
    };
    send(gate, caller, "feed receipt", sending, document)
}

/// The check, the place and the problem. That of a scan or a label could name one of the site's rules, or a marking
/// that was found.
fn refusal_reasons(gate: &Gate, session: &mut Session<'_>, sight: &Sight<'_>, request: &Request) -> Result<String> {
    match request.state {
        State::Quarantined => {}
        State::Checking => return Ok("it had not arrived whole, or was still being checked".to_owned()),
        _ => return Ok(String::new()),
    }
    let reason = |finding: FindingView| {
        let place = [finding.file, finding.line.map(|line| format!("line {line}")), finding.column];
        let problem = match finding.check {
            Check::Scan => None,
            Check::Label => Some("its label is unknown or not allowed, or its content is above it".to_owned()),
            _ => Some(finding.message),
        };
        format!("{}: {}", finding.check, text::list(place.into_iter().flatten().chain(problem)))
    };
    let findings = gate.contents(session, request)?.findings(sight, session)?;
    let errors = findings.into_iter().filter(|finding| finding.severity == Severity::Error);
    Ok(Vec::from_iter(errors.take(5).map(reason)).join("; "))
}

/// Holds each feed's newest receipt, among verified releases, against a sender's log.
pub fn reconcile(releases: &[Verification], log: &[Sent]) -> Result<Vec<Reconciled>> {
    let mut releases = Vec::from_iter(releases);
    releases.sort_by_key(|release| release.headers.sequence);
    let mut newest = BTreeMap::new();
    for release in releases {
        let Some(stem) = release.files.iter().find_map(|name| name.strip_suffix(PROVENANCE_SUFFIX)) else { continue };
        let json = release.read(&format!("{stem}{PROVENANCE_SUFFIX}"))?;
        let provenance = Provenance::parse(&json).map_err(|error| error.at(&release.manifest))?;
        if let Origin::Document { document: Some(DocumentKind::Receipt), about, .. } = &provenance.origin
            && let Some(feed) = about.get("feed")
        {
            let csv = release.read(&format!("{stem}.csv"))?;
            newest.insert(feed.clone(), (csv, Some(provenance.requested_at)));
        }
    }
    if newest.is_empty() {
        return Err(Error::invalid("there is no receipt here to hold against the log")
            .hint("someone at the site asks for one with `icelock feed receipt`"));
    }
    let of_feed = |(feed, (csv, asked_at)): (String, (Vec<u8>, _))| {
        reconcile_feed(&feed, Sheet::from_csv(&String::from_utf8_lossy(&csv)), asked_at, log)
    };
    Ok(newest.into_iter().map(of_feed).collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
}

fn reconcile_feed(feed: &str, sheet: Sheet, asked_at: Option<DateTime<Utc>>, log: &[Sent]) -> Result<Vec<Reconciled>> {
    let (mut received, mut signers) = (BTreeMap::<Digest, Reconciled>::new(), BTreeMap::new());
    for row in sheet.rows {
        let Ok([sequence, Some(manifest), _, Some(state), reasons, signer]) = <[_; 6]>::try_from(row) else { continue };
        let digest = manifest.parse()?;
        signers.insert(digest, signer);
        if state != State::Duplicate.as_str() || !received.contains_key(&digest) {
            received.insert(
                digest,
                Reconciled {
                    feed: feed.to_owned(),
                    sequence: sequence.and_then(|number| number.parse().ok()),
                    manifest: Some(manifest),
                    state,
                    reasons,
                    needs_action: false,
                },
            );
        }
    }
    let has_failed = |state: &str| {
        [State::Quarantined, State::Rejected, State::Checking, State::Retracted, State::Purged]
            .map(State::as_str)
            .contains(&state)
    };
    let settled =
        BTreeSet::from_iter(received.values().filter(|row| !has_failed(&row.state)).filter_map(|row| row.sequence));
    let (mut all, mut seen) = (Vec::new(), BTreeSet::new());
    for sent in log.iter().filter(|sent| sent.feed == feed && seen.insert(sent.manifest)) {
        let is_later = sent
            .packed_at
            .parse()
            .ok()
            .zip(asked_at)
            .is_some_and(|(packed_at, asked_at): (DateTime<Utc>, _)| packed_at > asked_at);
        let state = if is_later { "sent later" } else { "never arrived" }.to_owned();
        let absent = Reconciled {
            feed: feed.to_owned(),
            sequence: Some(sent.sequence),
            manifest: Some(sent.manifest.to_string()),
            state,
            reasons: None,
            needs_action: !is_later,
        };
        let row = received.remove(&sent.manifest).unwrap_or(absent);
        all.push(Reconciled {
            needs_action: (row.needs_action || has_failed(&row.state)) && !settled.contains(&sent.sequence),
            ..row
        });
    }
    // A log is one key's. What the feed's other signers sent is not missing from it.
    let own = BTreeSet::from_iter(seen.iter().filter_map(|digest| signers.get(digest)));
    all.extend(received.into_iter().filter(|(digest, _)| own.contains(&signers[digest])).map(|(_, row)| Reconciled {
        reasons: Some(format!("the site has it as {}", row.state)),
        state: "not in the log".to_owned(),
        needs_action: true,
        ..row
    }));
    all.sort_by_key(|row| row.sequence);
    Ok(all)
}
