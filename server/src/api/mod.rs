//! The JSON API.

mod bodies;

use icelock_ledger::RequestId;
use icelock_review::{
    AuditEntry, AuditQuery, Bundle, ChangeBody, ExportBody, HoldBody, Plea, RequestQuery, RequestView, Ruling, Sending,
    Signing, Span, entries_as_csv, entries_as_lines,
};
use icelock_trust::{Error, Result, Role, text};
use serde_json::json;

pub use self::bodies::*;
use crate::call::Call;
use crate::route::{Download, Json, Nothing, Route};
use crate::sessions::TOKEN_LIFETIME;
use crate::{openapi, proof};

const USUAL_PAGE: u64 = 100;
pub const LARGEST_PAGE: u64 = 1000;
const LARGEST_DOWNLOAD: u64 = 100_000;

pub fn routes() -> Vec<Route> {
    [access(), requests(), metrics(), feeds_and_tables(), audit()].into_iter().flatten().collect()
}

fn access() -> Vec<Route> {
    vec![
        Route::get("/api/v1/health", "Whether the server answers", |_, Nothing {}| Ok(Json(json!({ "status": "ok" }))))
            .open(),
        Route::post("/api/v1/sign-in/challenge", "A statement to sign", |call, Nothing {}| {
            let (site, challenge) = (call.gate.origin().to_owned(), call.app.challenges.issue()?);
            Ok(Json(Challenge { statement: proof::statement(&site, "challenge", &challenge), site, challenge }))
        })
        .open(),
        Route::post("/api/v1/sign-in", "Exchange a signed challenge for a token", |call, body: SignInBody| {
            let (token, person) =
                call.begin_session(call.app.challenges.check(call.gate.origin(), &body.challenge, &body.signature))?;
            Ok(Json(Token { token, person, expires_in: TOKEN_LIFETIME.as_secs() }))
        })
        .open(),
        Route::get("/api/v1/me", "Who is signed in", |call, Nothing {}| {
            let person = call.caller()?.person;
            let roles = Role::ALL.iter().copied().filter(|role| person.is(*role)).collect();
            Ok(Json(Me {
                person: person.name.clone(),
                roles,
                clearance: person.clearance.to_string(),
                unapplied_edit: call.gate.unapplied(),
            }))
        }),
        Route::get("/api/v1/openapi.json", "This document", |_, Nothing {}| Ok(Json(openapi()))),
    ]
}

fn requests() -> Vec<Route> {
    vec![
        Route::get("/api/v1/queue", "What waits for me", |call, Nothing {}| call.gate.queue(call.viewer()?).map(Json)),
        Route::get("/api/v1/requests", "List requests", |call, query: RequestQuery| {
            call.gate.list(call.viewer()?, &RequestQuery { limit: page(query.limit), ..query })
        }),
        Route::get("/api/v1/requests/{id}", "One request, with its profile or its rows", |call, Nothing {}| {
            call.gate.show(call.viewer()?, call.parameter()?).map(Json)
        }),
        Route::get("/api/v1/requests/{id}/summary", "One request, as a list has it", |call, Nothing {}| {
            call.gate.summary(call.viewer()?, call.parameter()?).map(Json)
        }),
        Route::post("/api/v1/requests/{id}/decision", "Approve or reject", |call, body: DecisionBody| {
            let (request, signing) =
                (call.parameter()?, body.signed.as_ref().map_or(Signing::Site, Signing::Presigned));
            call.gate.decide(
                call.caller()?,
                &Ruling {
                    request,
                    verdict: body.verdict,
                    reason: &body.reason,
                    digest: body.was_shown.then_some(body.digest),
                    signing,
                },
            )?;
            standing(call, request)
        }),
        Route::post("/api/v1/requests/{id}/waiver", "Waive one rule's match in one file", |call, body: WaiverBody| {
            let (request, file) = (call.parameter()?, body.file.to_string());
            call.gate.waive(
                call.caller()?,
                &Plea { request, rule: &body.rule, file: Some(&file), reason: &body.reason },
                Signing::Presigned(&body.signed),
            )?;
            standing(call, request)
        }),
        Route::get("/api/v1/requests/{id}/evidence", "Signed evidence, as a tar file", |call, Nothing {}| {
            as_tar(&call.gate.evidence(call.viewer()?, call.parameter()?)?)
        }),
        Route::post(
            "/api/v1/requests/{id}/withdrawal",
            "Withdraw an export or a change that I asked for",
            |call, Nothing {}| {
                call.gate.withdraw(call.caller()?, call.parameter()?).and_then(|()| standing(call, call.parameter()?))
            },
        ),
        Route::post(
            "/api/v1/changes",
            "Ask for a retraction, a purge, a rollback, a table's change or a hold's end",
            |call, body: ChangeBody| standing(call, call.gate.propose(call.caller()?, &body)?),
        ),
        Route::post("/api/v1/exports", "Ask for the release of declared metrics", |call, body: ExportBody| {
            standing(call, call.gate.export(call.caller()?, &body.ask()?)?)
        }),
    ]
}

fn metrics() -> Vec<Route> {
    vec![
        Route::get("/api/v1/metrics", "What may be asked for", |call, Nothing {}| {
            call.gate.metrics(call.viewer()?).map(Json)
        }),
        Route::get("/api/v1/metrics/{name}", "One metric", |call, Nothing {}| {
            call.gate.metric(call.viewer()?, call.parameter).map(Json)
        }),
        Route::get("/api/v1/tools", "An agent's tools, which /mcp serves too", |call, Nothing {}| {
            call.gate.tools(call.caller()?).map(Json)
        }),
        Route::post(
            "/api/v1/tools/{name}",
            "Call one, with its arguments as the body",
            |call, arguments: serde_json::Value| {
                call.gate.call_tool(call.caller()?, call.parameter, arguments).map(Json)
            },
        ),
    ]
}

fn feeds_and_tables() -> Vec<Route> {
    vec![
        Route::get("/api/v1/feeds", "Each feed's health", |call, Nothing {}| {
            call.gate.status(call.viewer()?).map(Json)
        }),
        Route::get(
            "/api/v1/feeds/{feed}/batch",
            "Its deliveries that I can approve and that have no warning",
            |call, choice| call.gate.batch(call.viewer()?, call.parameter, &choice).map(Json),
        ),
        Route::post("/api/v1/feeds/{feed}/receipt", "Ask for the release of a receipt", |call, sending: Sending| {
            standing(call, call.gate.receipt(call.caller()?, call.parameter, &sending)?)
        }),
        Route::get("/api/v1/tables", "List tables", |call, Nothing {}| call.gate.tables(call.viewer()?).map(Json)),
        Route::get("/api/v1/tables/{table}/history", "The snapshots of main", |call, Nothing {}| {
            call.gate.table_history(call.viewer()?, &call.parameter()?).map(Json)
        }),
        Route::get(
            "/api/v1/tables/{table}/lineage",
            "From deliveries through snapshots to releases",
            |call, Before { before }| call.gate.lineage(call.viewer()?, &call.parameter()?, before).map(Json),
        ),
        Route::post("/api/v1/tables/{table}/holds", "Place a hold, or make one longer", |call, body: HoldBody| {
            call.gate.hold(call.caller()?, &call.parameter()?, &body).map(Json)
        }),
        Route::post(
            "/api/v1/tables/{table}/export",
            "Ask for the release of the whole table",
            |call, sending: Sending| {
                standing(call, call.gate.export_table(call.caller()?, &call.parameter()?, &sending)?)
            },
        ),
        Route::post("/api/v1/tables/{table}/trace", "From rows to their deliveries", |call, body: TraceBody| {
            call.gate.trace(call.viewer()?, &call.parameter()?, &body.parsed()?).map(Json)
        }),
    ]
}

fn audit() -> Vec<Route> {
    vec![
        Route::get("/api/v1/audit/entries", "Search the ledger", |call, query: AuditQuery| {
            call.gate.search(call.viewer()?, &AuditQuery { limit: page(query.limit), ..query })
        }),
        Route::get("/api/v1/audit/entries.csv", "All that match, as CSV", |call, query| {
            Ok(Download {
                name: "audit.csv".to_owned(),
                kind: "text/csv; charset=utf-8",
                content: entries_as_csv(&all_entries(call, query)?).into(),
            })
        }),
        Route::get("/api/v1/audit/entries.jsonl", "All that match, as JSON Lines", |call, query| {
            as_lines("audit.jsonl", &all_entries(call, query)?)
        }),
        Route::get("/api/v1/audit/lineage.jsonl", "OpenLineage events", |call, span: Span| {
            as_lines("lineage.jsonl", &call.gate.open_lineage(call.viewer()?, &span)?)
        }),
        Route::get("/api/v1/audit/report", "A signed report of a period, as a tar file", |call, span: Span| {
            as_tar(&call.gate.report(call.viewer()?, &span)?)
        }),
        Route::post("/api/v1/audit/report", "Ask for the release of that report", |call, body: ReportBody| {
            standing(
                call,
                call.gate.send_report(
                    call.caller()?,
                    &Span { since: body.since, until: body.until },
                    &Sending { destination: body.destination, purpose: body.purpose },
                )?,
            )
        }),
        Route::post("/api/v1/audit/checkpoint", "The ledger's signed size and root", |call, Nothing {}| {
            call.gate.checkpoint(call.viewer()?).map(Json)
        }),
        Route::post("/api/v1/audit/verify", "Check the ledger, the tables and the vault", |call, body: VerifyBody| {
            call.gate.verify(call.viewer()?, body.checkpoint.as_deref()).map(Json)
        }),
        Route::post("/api/v1/audit/rescan", "Run today's rules over what was published", |call, body: RescanBody| {
            call.gate.rescan(call.viewer()?, body.feed.as_deref()).map(Json)
        }),
    ]
}

fn page(limit: Option<u64>) -> Option<u64> {
    Some(limit.unwrap_or(USUAL_PAGE).clamp(1, LARGEST_PAGE))
}

fn standing(call: &Call<'_>, id: RequestId) -> Result<Json<RequestView>> {
    call.gate.standing(Some(call.viewer()?), id)?.map(Json).ok_or_else(|| id.unknown())
}

/// A download that was cut off would pass for the whole.
fn all_entries(call: &Call<'_>, query: AuditQuery) -> Result<Vec<AuditEntry>> {
    if query.limit.is_some_and(|limit| limit <= LARGEST_DOWNLOAD) {
        return Ok(call.gate.search(call.viewer()?, &query)?.items);
    }
    let (mut query, mut pages) = (AuditQuery { limit: Some(LARGEST_PAGE), ..query }, Vec::new());
    loop {
        let page = call.gate.search(call.viewer()?, &query)?;
        pages.push(page.items);
        query.before = page.older.and_then(|older| older.parse().ok());
        if query.before.is_none() {
            return Ok(pages.into_iter().rev().flatten().collect());
        } else if pages.iter().map(Vec::len).sum::<usize>() as u64 >= LARGEST_DOWNLOAD {
            return Err(Error::invalid(format!("more than {} match", text::counted(LARGEST_DOWNLOAD, "entry")))
                .hint("choose a shorter period, or use `icelock audit search --format csv`"));
        }
    }
}

fn as_tar(bundle: &Bundle) -> Result<Download> {
    Ok(Download { name: format!("{}.tar", bundle.name), kind: "application/x-tar", content: bundle.to_tar()? })
}

fn as_lines(name: &str, records: &[impl serde::Serialize]) -> Result<Download> {
    Ok(Download { name: name.to_owned(), kind: "application/jsonl", content: entries_as_lines(records)?.into() })
}
