//! Describing what was published and released as OpenLineage run events.

use icelock_base::{Digest, Result};
use icelock_ledger::{Event, EventKind, Kind, Recorded, Request, Search, State};
use icelock_review::{Gate, Viewer};
use serde_json::{Value, json};

use crate::documents::Span;
use crate::period::Period;

const PRODUCER: &str = concat!("urn:icelock:", env!("CARGO_PKG_VERSION"));
const RUN_EVENT: &str = "https://openlineage.io/spec/2-0-2/OpenLineage.json#/$defs/RunEvent";
const VERSION_FACET: &str = "https://openlineage.io/spec/facets/1-0-1/DatasetVersionDatasetFacet.json#/$defs/DatasetVersionDatasetFacet";

/// Returns a START and a COMPLETE event for each delivery that was published and each export that
/// was released in the period, oldest first.
pub fn open_lineage(gate: &Gate, viewer: Viewer<'_>, span: &Span) -> Result<Vec<Value>> {
    let Period { since, until } = Period::parse(span.since.as_deref(), span.until.as_deref())?;
    let mut session = gate.ledger().read()?;

    let mut completions = Vec::new();
    for event in [EventKind::Published, EventKind::Released] {
        completions.extend(session.search(&Search {
            event: Some(event),
            since,
            until,
            ..Search::default()
        })?);
    }
    completions.sort_by_key(|recorded: &Recorded| recorded.position);

    let mut events = Vec::new();
    for completion in completions {
        let Some(id) = completion.entry.request else {
            continue;
        };
        let request = session.request(id)?;
        let is_run = match id.kind {
            Kind::Import | Kind::Export => true,
            Kind::Change => false,
        };
        let is_complete =
            request.state != State::Approved && !completion.entry.is_for_further_table;
        if is_run && is_complete && viewer.sees_request(gate.site(), &request) {
            events.extend(run_events(gate, &request, &completion));
        }
    }
    Ok(events)
}

/// Returns the START and the COMPLETE event of one request.
fn run_events(gate: &Gate, request: &Request, completion: &Recorded) -> [Value; 2] {
    let site = &gate.site().name;
    let channel = request.channel().cloned().unwrap_or_default();

    let mut tables = Vec::new();
    for table in request.tables() {
        let version = request
            .for_table(table)
            .snapshot
            .map(|snapshot| snapshot.to_string());
        tables.push(dataset(
            &format!("icelock://{site}"),
            &table.to_string(),
            version,
        ));
    }

    let channel_dataset = |group: &str, version: Option<Digest>| {
        dataset(
            &format!("icelock://{site}/{group}"),
            &channel,
            version.map(String::from),
        )
    };
    let (inputs, outputs) = if let Event::Released { files } = &completion.entry.event {
        let destination = channel_dataset("destinations", files.first().map(|file| file.digest));
        (tables, vec![destination])
    } else {
        let feed = channel_dataset("feeds", request.sent_file().map(|file| file.digest));
        (vec![feed], tables)
    };

    let run_id = run_id(gate, request);
    let job_name = format!("{}.{channel}", request.id.kind);
    [("START", request.created_at), ("COMPLETE", completion.time)].map(|(event_type, time)| {
        json!({
            "eventType": event_type,
            "eventTime": time,
            "producer": PRODUCER,
            "schemaURL": RUN_EVENT,
            "run": { "runId": run_id },
            "job": { "namespace": site, "name": job_name },
            "inputs": inputs,
            "outputs": outputs,
        })
    })
}

fn dataset(namespace: &str, name: &str, version: Option<String>) -> Value {
    let facets = match version {
        Some(version) => json!({
            "version": { "_producer": PRODUCER, "_schemaURL": VERSION_FACET, "datasetVersion": version }
        }),
        None => json!({}),
    };
    json!({ "namespace": namespace, "name": name, "facets": facets })
}

/// Derives a UUID from the ledger's origin and the request's id, so that the same request always
/// has the same run id.
fn run_id(gate: &Gate, request: &Request) -> String {
    let hash = *Digest::of(format!("{} {}", gate.origin(), request.id)).bytes();
    let first_bytes = std::array::from_fn(|index| hash[index]);
    uuid::Builder::from_custom_bytes(first_bytes)
        .into_uuid()
        .to_string()
}
