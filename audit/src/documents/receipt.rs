//! Receipts, which tell a sender outside the diode what became of their deliveries.

use std::collections::{BTreeMap, BTreeSet};

use chrono::{DateTime, Utc};
use icelock_base::text::{self, or_blank};
use icelock_base::{Check, Digest, Error, Result, Severity};
use icelock_exporter::{Document, Origin, PROVENANCE_SUFFIX, Provenance, Sheet};
use icelock_landing::offline::{Sent, Verification};
use icelock_ledger::{
    DocumentKind, Event, Kind, Request, RequestFilter, RequestId, Session, State,
};
use icelock_review::exports::Sending;
use icelock_review::sight::{Content, Sight};
use icelock_review::status::missing_sequences;
use icelock_review::view::FindingView;
use icelock_review::{Caller, Gate, Writer};
use serde::Serialize;

use super::request_release;

const COLUMNS: [&str; 6] = [
    "sequence",
    "manifest",
    "received_at",
    "state",
    "reasons",
    "signer",
];

/// The columns of the second file, which a receipt has if any rows were set aside.
const REJECTED_COLUMNS: [&str; 5] = ["sequence", "manifest", "file", "line", "reasons"];

/// The state in the row for a gap in the sequence numbers.
const MISSING: &str = "missing";

const MAX_REASONS: usize = 5;

/// The states in which a delivery has not brought its rows, so that its sender has to send it
/// again.
const FAILED_STATES: [State; 5] = [
    State::Quarantined,
    State::Rejected,
    State::Checking,
    State::Retracted,
    State::Purged,
];

/// One manifest that was sent or received, and what became of it.
#[derive(Debug, Serialize)]
pub struct Reconciled {
    pub feed: String,
    pub sequence: Option<u64>,
    pub manifest: Option<String>,
    /// The delivery's state at the site, or else `never arrived`, `sent later` or `not in the log`.
    pub state: String,
    pub reasons: Option<String>,
    /// Whether the sender has something to do.
    pub needs_action: bool,
}

/// One feed's receipt, as the sender finds it in a release.
struct Receipt {
    csv: Vec<u8>,
    requested_at: DateTime<Utc>,
}

/// The deliveries that a receipt lists, by the digests of their manifests.
#[derive(Default)]
struct Received {
    deliveries: BTreeMap<Digest, Reconciled>,
    /// The fingerprint of the key that signed each manifest.
    signers: BTreeMap<Digest, Option<String>>,
}

/// Asks for the release of a receipt, which lists a feed's deliveries and gaps. Its reasons quote
/// no data.
pub fn receipt(
    gate: &Writer<'_>,
    caller: &Caller<'_>,
    feed: &str,
    sending: &Sending,
) -> Result<RequestId> {
    let viewer = caller.viewer();
    let feed = gate.visible_feed(viewer, feed, "feed receipt")?;
    let sight = Sight::new(gate.site(), viewer).limited_to(Content::Names);
    let gaps = missing_sequences(gate, feed)?;

    let mut rejected = Vec::new();
    let mut rows = delivery_rows(gate, &sight, &feed.name, &mut rejected)?;
    rows.extend(gaps.into_iter().map(gap_row));

    let mut sheets = vec![("deliveries".to_owned(), Sheet::new(COLUMNS, rows))];
    if !rejected.is_empty() {
        sheets.push((
            "rejected".to_owned(),
            Sheet::new(REJECTED_COLUMNS, rejected),
        ));
    }

    let document = Document {
        kind: DocumentKind::Receipt,
        title: format!("Receipt for the feed {}", feed.name),
        about: BTreeMap::from([("feed".to_owned(), feed.name.clone())]),
        sheets,
        describes: feed.label.join(&sight.banner()),
    };
    request_release(gate, caller, "feed receipt", sending, document)
}

/// Compares a sender's log with each feed's newest receipt among some verified releases.
pub fn reconcile(releases: &[Verification], log: &[Sent]) -> Result<Vec<Reconciled>> {
    let receipts = newest_receipts(releases)?;
    if receipts.is_empty() {
        return Err(
            Error::invalid("there is no receipt here to hold against the log")
                .hint("someone at the site asks for one with `icelock feed receipt`"),
        );
    }

    let mut reconciled = Vec::new();
    for (feed, receipt) in &receipts {
        reconciled.extend(reconcile_feed(feed, receipt, log)?);
    }
    Ok(reconciled)
}

/// Returns a row for each of the feed's deliveries that has a known sender, and that the viewer may
/// see. `rejected` gets one for each of their rows that was set aside.
fn delivery_rows(
    gate: &Gate,
    sight: &Sight<'_>,
    feed: &str,
    rejected: &mut Vec<[String; 5]>,
) -> Result<Vec<[String; 6]>> {
    let mut session = gate.ledger().read()?;
    let filter = RequestFilter {
        kind: Some(Kind::Import),
        channel: Some(feed.to_owned()),
        ..RequestFilter::default()
    };

    let mut rows = Vec::new();
    for request in session.requests(&filter)? {
        if !sight.viewer.sees_request(gate.site(), &request) || request.author_name().is_none() {
            continue;
        }

        let reasons = match request.state {
            State::Quarantined => quarantine_reasons(gate, &mut session, sight, &request)?,
            State::Checking => "it had not arrived whole, or was still being checked".to_owned(),
            State::Pending | State::Approved | State::Published => {
                rejection_reasons(gate, &mut session, sight, &request, rejected)?
            }
            State::Rejected => message_for_sender(gate, &mut session, sight, &request)?,
            State::Retracted => "it was published, and has been taken out again".to_owned(),
            State::Purged => "every copy of it has been deleted".to_owned(),
            _ => String::new(),
        };
        let signer = request
            .by_key
            .map(|key| key.fingerprint())
            .or(request.author_name().map(str::to_owned));
        rows.push([
            or_blank(request.sequence()),
            or_blank(request.sent_file().map(|file| file.digest)),
            text::time(request.created_at),
            request.state.to_string(),
            reasons,
            or_blank(signer),
        ]);
    }
    Ok(rows)
}

/// Returns the message of a delivery's last rejection. A reviewer's reason never leaves the site.
fn message_for_sender(
    gate: &Gate,
    session: &mut Session<'_>,
    sight: &Sight<'_>,
    request: &Request,
) -> Result<String> {
    let mut annex = None;
    for recorded in session.history(request.id)? {
        if let Event::Decided(decision) = recorded.entry.event {
            annex = decision.message;
        }
    }
    let mut message = None;
    if let Some(annex) = annex {
        let labelled = gate.contents(session, request)?.remark(annex);
        message = sight.reveal_annex(session, labelled)?;
    }
    Ok(message.unwrap_or_else(|| "a reviewer rejected it".to_owned()))
}

fn gap_row([first, last]: [u64; 2]) -> [String; 6] {
    [
        first.to_string(),
        String::new(),
        String::new(),
        MISSING.to_owned(),
        format!("no delivery is pending or published under the numbers {first} to {last}"),
        String::new(),
    ]
}

/// Says how many of a delivery's rows were set aside and names the first few, if any were. It adds
/// each of them to `rejected`.
fn rejection_reasons(
    gate: &Gate,
    session: &mut Session<'_>,
    sight: &Sight<'_>,
    request: &Request,
    rejected: &mut Vec<[String; 5]>,
) -> Result<String> {
    let dossier = session.dossier(request)?;
    let Some(import) = dossier.import().filter(|import| import.rejected_rows() > 0) else {
        return Ok(String::new());
    };
    let mut rows = Vec::new();
    for part in request.parts() {
        rows.extend(
            gate.contents(session, &part)?
                .rejected_rows(sight, session)?,
        );
    }

    let kept = import.total_rows().unwrap_or(0);
    let fate = if request.state == State::Published {
        "published"
    } else {
        "accepted"
    };
    let mut reasons = vec![format!(
        "{} rows delivered, {kept} {fate}, {} rejected",
        kept + import.rejected_rows(),
        import.rejected_rows()
    )];
    for row in rows {
        let why = text::list(&row.reasons);
        if reasons.len() <= MAX_REASONS {
            reasons.push(format!("{}, line {}, {why}", row.file, or_blank(row.line)));
        }
        let manifest = or_blank(request.sent_file().map(|file| file.digest));
        rejected.push([
            or_blank(request.sequence()),
            manifest,
            row.file,
            or_blank(row.line),
            why,
        ]);
    }
    Ok(reasons.join("; "))
}

/// Describes the first few errors that put a delivery in quarantine.
fn quarantine_reasons(
    gate: &Gate,
    session: &mut Session<'_>,
    sight: &Sight<'_>,
    request: &Request,
) -> Result<String> {
    let findings = gate.contents(session, request)?.findings(sight, session)?;
    let errors = findings
        .into_iter()
        .filter(|finding| finding.severity == Severity::Error);
    let reasons = Vec::from_iter(errors.take(MAX_REASONS).map(describe_error));
    Ok(reasons.join("; "))
}

/// Describes an error by its check, its place and its problem.
fn describe_error(finding: FindingView) -> String {
    let mut parts: Vec<String> = Vec::new();
    parts.extend(finding.file);
    parts.extend(finding.line.map(|line| format!("line {line}")));
    parts.extend(finding.column);

    // The message of a scan or of a label could name one of the site's rules, or a marking that was
    // found.
    match finding.check {
        Check::Scan => {}
        Check::Label => {
            parts.push("its label is unknown or not allowed, or its content is above it".to_owned())
        }
        _ => parts.push(finding.message),
    }
    format!("{}: {}", finding.check, text::list(parts))
}

/// Returns the receipt with the highest release number for each feed.
fn newest_receipts(releases: &[Verification]) -> Result<BTreeMap<String, Receipt>> {
    let mut oldest_first = Vec::from_iter(releases);
    oldest_first.sort_by_key(|release| release.headers.sequence);

    let mut receipts = BTreeMap::new();
    for release in oldest_first {
        let Some(stem) = release
            .files
            .iter()
            .find_map(|name| name.strip_suffix(PROVENANCE_SUFFIX))
        else {
            continue;
        };
        let json = release.read(&format!("{stem}{PROVENANCE_SUFFIX}"))?;
        let provenance = Provenance::parse(&json).map_err(|error| error.at(&release.manifest))?;

        if let Origin::Document {
            document: Some(DocumentKind::Receipt),
            about,
            ..
        } = &provenance.origin
            && let Some(feed) = about.get("feed")
        {
            let csv = release.read(&format!("{stem}.csv"))?;
            receipts.insert(
                feed.clone(),
                Receipt {
                    csv,
                    requested_at: provenance.requested_at,
                },
            );
        }
    }
    Ok(receipts)
}

fn reconcile_feed(feed: &str, receipt: &Receipt, log: &[Sent]) -> Result<Vec<Reconciled>> {
    let Received {
        mut deliveries,
        signers,
    } = read_receipt(feed, receipt)?;
    let accepted = deliveries.values().filter(|row| !has_failed(&row.state));
    let accepted_sequences = BTreeSet::from_iter(accepted.filter_map(|row| row.sequence));

    let mut reconciled = Vec::new();
    let mut logged_manifests = BTreeSet::new();
    for sent in log.iter().filter(|sent| sent.feed == feed) {
        let is_first_mention = logged_manifests.insert(sent.manifest);
        if !is_first_mention {
            continue;
        }

        let mut row = deliveries
            .remove(&sent.manifest)
            .unwrap_or_else(|| not_received(sent, receipt));
        // A delivery that failed or was lost needs no action if another one with its number was
        // accepted.
        let went_wrong = row.needs_action || has_failed(&row.state);
        row.needs_action = went_wrong && !accepted_sequences.contains(&sent.sequence);
        reconciled.push(row);
    }

    // A log belongs to one key, so what the feed's other signers sent is not missing from it.
    let signers_of_log = BTreeSet::from_iter(
        logged_manifests
            .iter()
            .filter_map(|digest| signers.get(digest)),
    );
    for (digest, mut row) in deliveries {
        if signers_of_log.contains(&signers[&digest]) {
            row.reasons = Some(format!("the site has it as {}", row.state));
            row.state = "not in the log".to_owned();
            row.needs_action = true;
            reconciled.push(row);
        }
    }

    reconciled.sort_by_key(|row| row.sequence);
    Ok(reconciled)
}

fn read_receipt(feed: &str, receipt: &Receipt) -> Result<Received> {
    let sheet = Sheet::from_csv(&String::from_utf8_lossy(&receipt.csv));

    let mut received = Received::default();
    for row in sheet.rows {
        // The row for a gap has no manifest.
        let Ok([sequence, Some(manifest), _, Some(state), reasons, signer]) =
            <[_; 6]>::try_from(row)
        else {
            continue;
        };
        let digest: Digest = manifest.parse()?;
        received.signers.insert(digest, signer);

        // A duplicate must not hide what became of the delivery that it repeats.
        if state == State::Duplicate.as_str() && received.deliveries.contains_key(&digest) {
            continue;
        }
        let delivery = Reconciled {
            feed: feed.to_owned(),
            sequence: sequence.and_then(|number| number.parse().ok()),
            manifest: Some(manifest),
            state,
            reasons,
            needs_action: false,
        };
        received.deliveries.insert(digest, delivery);
    }
    Ok(received)
}

/// Returns the row for a delivery that is in the sender's log, but not in the receipt.
fn not_received(sent: &Sent, receipt: &Receipt) -> Reconciled {
    let packed_at = sent.packed_at.parse::<DateTime<Utc>>();
    let was_sent_later = packed_at.is_ok_and(|packed_at| packed_at > receipt.requested_at);
    let state = if was_sent_later {
        "sent later"
    } else {
        "never arrived"
    };

    Reconciled {
        feed: sent.feed.clone(),
        sequence: Some(sent.sequence),
        manifest: Some(sent.manifest.to_string()),
        state: state.to_owned(),
        reasons: None,
        needs_action: !was_sent_later,
    }
}

fn has_failed(state: &str) -> bool {
    FAILED_STATES.map(State::as_str).contains(&state)
}
