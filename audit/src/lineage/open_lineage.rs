//! What was published and released, as OpenLineage run events.

use icelock_base::{Digest, Result};
use icelock_ledger::{Event, EventKind, Search};
use icelock_review::{Gate, Viewer};
use serde_json::{Value, json};

use crate::papers::Span;
use crate::search::period;

const PRODUCER: &str = concat!("urn:icelock:", env!("CARGO_PKG_VERSION"));
const RUN_EVENT: &str = "https://openlineage.io/spec/2-0-2/OpenLineage.json#/$defs/RunEvent";
const VERSION_FACET: &str =
    "https://openlineage.io/spec/facets/1-0-1/DatasetVersionDatasetFacet.json#/$defs/DatasetVersionDatasetFacet";

/// A START and a COMPLETE for each, oldest first. The same request always has the same run id.
pub fn open_lineage(gate: &Gate, viewer: Viewer<'_>, span: &Span) -> Result<Vec<Value>> {
    let ((since, until), mut session, site) =
        (period(span.since.as_deref(), span.until.as_deref())?, gate.ledger().read()?, &gate.site().name);
    let mut of = |event: EventKind| session.search(&Search { event: Some(event), since, until, ..Search::default() });
    let mut ended = [of(EventKind::Published)?, of(EventKind::Released)?].concat();
    ended.sort_by_key(|recorded| recorded.position);
    let dataset = |namespace: String, name: String, version: Option<String>| {
        let facet = version.map(|version| json!({ "version": { "_producer": PRODUCER, "_schemaURL": VERSION_FACET, "datasetVersion": version } }));
        json!({ "namespace": namespace, "name": name, "facets": facet.unwrap_or(json!({})) })
    };
    let mut events = Vec::new();
    for recorded in ended {
        let request = recorded.entry.request.map(|id| session.request(id)).transpose()?;
        let Some(request) =
            request.filter(|request| request.action().is_none() && viewer.sees_request(gate.site(), request))
        else {
            continue;
        };
        let table = Vec::from_iter(request.table.iter().map(|table| {
            dataset(
                format!("icelock://{site}"),
                table.to_string(),
                request.snapshot.map(|snapshot| snapshot.to_string()),
            )
        }));
        let channel = request.channel().cloned().unwrap_or_default();
        let door = |name: &str, version: Option<Digest>| {
            vec![dataset(format!("icelock://{site}/{name}"), channel.clone(), version.map(String::from))]
        };
        let (inputs, outputs) = match &recorded.entry.event {
            Event::Released { files } => (table, door("destinations", files.first().map(|file| file.digest))),
            _ => (door("feeds", request.manifest().map(|manifest| manifest.digest)), table),
        };
        let seed = *Digest::of(format!("{} {}", gate.origin(), request.id)).bytes();
        let run = uuid::Builder::from_custom_bytes(std::array::from_fn(|at| seed[at])).into_uuid().to_string();
        events.extend([("START", request.created_at), ("COMPLETE", recorded.time)].map(|(kind, time)| json!({
            "eventType": kind, "eventTime": time, "producer": PRODUCER, "schemaURL": RUN_EVENT, "run": { "runId": run },
            "job": { "namespace": site, "name": format!("{}.{channel}", request.id.kind) }, "inputs": inputs, "outputs": outputs,
        })));
    }
    Ok(events)
}
