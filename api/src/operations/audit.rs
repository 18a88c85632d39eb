//! Operations for compliance staff.

use icelock_audit::documents::{self, Span};
use icelock_audit::lineage::open_lineage;
use icelock_audit::rescan::{Rescan, rescan};
use icelock_audit::search::{AuditEntry, AuditQuery, entries_as_csv, entries_as_lines, search};
use icelock_audit::verify::{Audit, checkpoint, verify};
use icelock_base::{Error, Result, text};
use icelock_ledger::Checkpoint;
use icelock_review::exports::Sending;
use icelock_review::view::RequestView;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::output::{MAX_PAGE_SIZE, Paged, Tar};
use crate::{Call, Download, Endpoint, Json, Method, NoInput, Operation, Who};

pub(super) const ALL: &[&dyn Endpoint] = &[
    &SEARCH,
    &ENTRIES_AS_CSV,
    &ENTRIES_AS_LINES,
    &OPEN_LINEAGE,
    &REPORT,
    &SEND_REPORT,
    &CHECKPOINT,
    &VERIFY,
    &RESCAN,
];

pub const SEARCH: Operation<(), AuditQuery, Paged<AuditEntry>> = Operation {
    method: Method::Get,
    path: "/audit/entries",
    summary: "Search the ledger",
    command: |_| "audit search",
    who: Who::AuditorOrAdministrator,
    run: |call, (), mut query| {
        query.limit = call.page_size(query.limit);
        search(call.gate, call.viewer(), &query)
    },
};

pub const ENTRIES_AS_CSV: Operation<(), AuditQuery, Download> = Operation {
    method: Method::Get,
    path: "/audit/entries.csv",
    summary: "All that match, as CSV",
    command: |_| "audit search",
    who: Who::AuditorOrAdministrator,
    run: |call, (), query| {
        let content = entries_as_csv(&all_entries(call, query)?).into();
        Ok(Download {
            name: "audit.csv",
            content_type: "text/csv; charset=utf-8",
            content,
        })
    },
};

pub const ENTRIES_AS_LINES: Operation<(), AuditQuery, Download> = Operation {
    method: Method::Get,
    path: "/audit/entries.jsonl",
    summary: "All that match, as JSON Lines",
    command: |_| "audit search",
    who: Who::AuditorOrAdministrator,
    run: |call, (), query| as_lines("audit.jsonl", &all_entries(call, query)?),
};

pub const OPEN_LINEAGE: Operation<(), Span, Download> = Operation {
    method: Method::Get,
    path: "/audit/lineage.jsonl",
    summary: "OpenLineage events",
    command: |_| "audit lineage",
    who: Who::AuditorOrAdministrator,
    run: |call, (), span| {
        as_lines(
            "lineage.jsonl",
            &open_lineage(call.gate, call.viewer(), &span)?,
        )
    },
};

pub const REPORT: Operation<(), Span, Tar> = Operation {
    method: Method::Get,
    path: "/audit/report",
    summary: "A signed report of a period, as a tar file",
    command: |_| "audit report",
    who: Who::AuditorOrAdministrator,
    run: |call, (), span| documents::report(call.gate, call.viewer(), &span),
};

pub const SEND_REPORT: Operation<(), ReportBody, Json<RequestView>> = Operation {
    method: Method::Post,
    path: "/audit/report",
    summary: "Ask for the release of that report",
    command: |_| "audit report --to",
    who: Who::Auditor,
    run: |call, (), body| {
        let span = Span {
            since: body.since,
            until: body.until,
        };
        let sending = Sending {
            destination: body.destination,
            purpose: body.purpose,
        };
        let id = documents::send_report(&call.gate.writer()?, call.caller()?, &span, &sending)?;
        call.request_view(id)
    },
};

pub const CHECKPOINT: Operation<(), NoInput, Json<Checkpoint>> = Operation {
    method: Method::Post,
    path: "/audit/checkpoint",
    summary: "The ledger's signed size and root",
    command: |_| "audit checkpoint",
    who: Who::AuditorOrAdministrator,
    run: |call, (), _| checkpoint(call.gate),
};

pub const VERIFY: Operation<(), VerifyBody, Json<Audit>> = Operation {
    method: Method::Post,
    path: "/audit/verify",
    summary: "Check the ledger, the tables and the vault",
    command: |_| "audit verify",
    who: Who::AuditorOrAdministrator,
    run: |call, (), body| verify(call.gate, call.viewer(), body.checkpoint.as_deref()),
};

pub const RESCAN: Operation<(), RescanBody, Json<Rescan>> = Operation {
    method: Method::Post,
    path: "/audit/rescan",
    summary: "Run today's rules over what was published",
    command: |_| "rescan",
    who: Who::AuditorOrAdministrator,
    run: |call, (), body| rescan(call.gate, call.viewer(), body.feed.as_deref()),
};

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ReportBody {
    pub since: Option<String>,
    pub until: Option<String>,
    pub destination: String,
    pub purpose: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct VerifyBody {
    /// The text of a checkpoint that was kept elsewhere.
    pub checkpoint: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RescanBody {
    pub feed: Option<String>,
}

/// Returns every entry that matches, or fails if they are too many. A download that was cut short
/// would pass for the whole.
fn all_entries(call: &Call<'_>, mut query: AuditQuery) -> Result<Vec<AuditEntry>> {
    const MAX_DOWNLOAD_ENTRIES: u64 = 100_000;

    if query
        .limit
        .is_some_and(|limit| limit <= MAX_DOWNLOAD_ENTRIES)
    {
        return Ok(search(call.gate, call.viewer(), &query)?.items);
    }

    query.limit = Some(MAX_PAGE_SIZE);
    let mut newest_first = Vec::new();
    loop {
        let page = search(call.gate, call.viewer(), &query)?;
        newest_first.extend(page.items.into_iter().rev());
        query.before = page.older.and_then(|older| older.parse().ok());

        if query.before.is_none() {
            newest_first.reverse();
            return Ok(newest_first);
        }
        if newest_first.len() as u64 >= MAX_DOWNLOAD_ENTRIES {
            return Err(Error::invalid(format!(
                "more than {} match",
                text::counted(MAX_DOWNLOAD_ENTRIES, "entry")
            ))
            .hint("choose a shorter period, or use `icelock audit search --format csv`"));
        }
    }
}

fn as_lines(name: &'static str, records: &[impl Serialize]) -> Result<Download> {
    Ok(Download {
        name,
        content_type: "application/jsonl",
        content: entries_as_lines(records)?.into(),
    })
}
