//! Running the current scan rules over the deliveries that were published under earlier ones.

use icelock_base::{Digest, Result};
use icelock_ledger::{Entry, Event, Kind, RequestFilter, RequestId, State};
use icelock_review::sight::{Content, Sight};
use icelock_review::view::FindingView;
use icelock_review::{Gate, Viewer};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::lineage::{Release, releases_with_delivery};

/// The result of running the current scan rules over published deliveries.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Rescan {
    pub rules_digest: Digest,
    /// The number of deliveries that were scanned.
    pub deliveries: u64,
    /// Whether the viewer may see every delivery. Deliveries above the viewer's clearance are not
    /// scanned.
    pub is_whole: bool,
    /// The number of deliveries that could not be scanned, because the vault's retention has ended.
    pub without_originals: usize,
    pub matching: Vec<Rescanned>,
}

/// A published delivery that today's rules match, or could not be run on.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Rescanned {
    pub id: RequestId,
    pub feed: Option<String>,
    pub sequence: Option<u64>,
    pub findings: Vec<FindingView>,
    pub releases: Vec<Release>,
}

/// Runs today's scanners over the vault's copy of each published delivery that the viewer may see.
pub fn rescan(gate: &Gate, viewer: Viewer<'_>, feed: Option<&str>) -> Result<Rescan> {
    if let Some(feed) = feed {
        gate.visible_feed(viewer, feed, "rescan")?;
    }
    let rules = gate.rules()?;
    let gate = &gate.recorder()?;

    let filter = RequestFilter {
        state: Some(State::Published),
        kind: Some(Kind::Import),
        channel: feed.map(str::to_owned),
        ..RequestFilter::default()
    };
    let published = gate.ledger().read()?.requests(&filter)?;

    let mut rescan = Rescan {
        rules_digest: rules.digest,
        deliveries: 0,
        is_whole: true,
        without_originals: 0,
        matching: Vec::new(),
    };
    let sight = Sight::new(gate.site(), viewer).limited_to(Content::Names);
    for request in published {
        if !viewer.sees_request(gate.site(), &request) {
            rescan.is_whole = false;
            continue;
        }
        if request.lacks_originals {
            rescan.without_originals += 1;
            continue;
        }
        rescan.deliveries += 1;

        let contents = gate.contents(&mut gate.ledger().read()?, &request)?;
        let matches = gate.landing().rescan(&request, rules)?;
        let findings = Vec::from_iter(
            matches
                .into_iter()
                .filter_map(|finding| contents.finding(&sight, finding)),
        );
        if findings.is_empty() {
            continue;
        }

        let releases = releases_with_delivery(gate, &mut gate.ledger().read()?, &sight, &request)?;
        rescan.matching.push(Rescanned {
            id: request.id,
            feed: request.feed().cloned(),
            sequence: request.sequence(),
            findings,
            releases,
        });
    }

    let event = Event::Rescanned {
        rules_digest: rules.digest,
        deliveries: rescan.deliveries,
        matching: rescan.matching.iter().map(|delivery| delivery.id).collect(),
    };
    let entry = Entry {
        actor: viewer.name().map(str::to_owned),
        feed: feed.map(str::to_owned),
        ..Entry::new(event)
    };
    gate.write(|transaction| transaction.append(entry))?;
    Ok(rescan)
}
