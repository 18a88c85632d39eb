use icelock_base::{Digest, Result};
use icelock_ledger::{Entry, Event, Kind, RequestFilter, RequestId, State};
use icelock_review::sight::{Content, Sight};
use icelock_review::view::FindingView;
use icelock_review::{Gate, Viewer};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::lineage::{Release, releases_after};

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Rescan {
    pub rules_digest: Digest,
    pub deliveries: u64,
    /// Otherwise some are above the viewer's clearance, and were not scanned.
    pub is_whole: bool,
    /// How many could not be scanned, because the vault's retention has ended.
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
    feed.map(|feed| gate.visible_feed(viewer, feed, "rescan")).transpose()?;
    let rules = gate.configuration().rules()?;
    let gate = &gate.recorder()?;
    let filter = RequestFilter {
        state: Some(State::Published),
        kind: Some(Kind::Import),
        channel: feed.map(str::to_owned),
        ..RequestFilter::default()
    };
    let (mut published, hidden): (Vec<_>, Vec<_>) = gate
        .ledger()
        .read()?
        .requests(&filter)?
        .into_iter()
        .partition(|request| viewer.sees_request(gate.site(), request));
    let without_originals = published.extract_if(.., |request| request.lacks_originals).count();
    let mut rescan = Rescan {
        without_originals,
        rules_digest: rules.digest,
        deliveries: published.len() as u64,
        is_whole: hidden.is_empty(),
        matching: Vec::new(),
    };
    let sight = Sight::new(gate.site(), viewer).no_deeper_than(Content::Names);
    for request in published {
        let contents = gate.contents(&mut gate.ledger().read()?, &request)?;
        let matches = gate.landing().rescan(&request, rules)?.into_iter();
        let findings = Vec::from_iter(matches.filter_map(|finding| contents.finding(&sight, finding)));
        if !findings.is_empty() {
            let releases = releases_after(gate, &mut gate.ledger().read()?, &sight, &request)?;
            rescan.matching.push(Rescanned {
                id: request.id,
                feed: request.feed().cloned(),
                sequence: request.sequence(),
                findings,
                releases,
            });
        }
    }
    let event = Event::Rescanned {
        rules_digest: rules.digest,
        deliveries: rescan.deliveries,
        matching: rescan.matching.iter().map(|found| found.id).collect(),
    };
    let entry = Entry { actor: viewer.name().map(str::to_owned), feed: feed.map(str::to_owned), ..Entry::new(event) };
    gate.write(|transaction| transaction.append(entry)).map(|()| rescan)
}
