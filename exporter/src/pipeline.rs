//! The way out, from top to bottom.
//!
//! ```text
//! request -> permit -> query and protect -> draft -> scan -> freeze -> review -> signed release
//!            Permitted Protected            Draft    Scanned           Approved
//! ```
//!
//! Each step returns a token that only it can make, and the next step consumes that token. A
//! document or a whole table has no figures to protect, so it joins at the draft. The `review`
//! crate collects the decisions, and calls [`release`].

use std::collections::BTreeSet;

use icelock_base::{Error, ErrorKind, Result, clock};
use icelock_ledger::{Approved, Entry, Event, Request, RequestId};
use icelock_site::{TableName, durable};
use icelock_trust::{Person, PublicKey};
use icelock_validators::RuleSet;

use crate::aggregates::Asked;
use crate::encrypt::EncryptedFiles;
use crate::freeze::freeze;
use crate::permit::sources_of_all;
use crate::scan::scan;
use crate::submission::{SubmissionBody, Upload};
use crate::{Document, Exporter, Extent, Format, Permitted, ReportOrder};

/// Who asks for an export, for which destination, and why.
pub struct Order<'a> {
    pub requester: &'a Person,
    /// The key with which the requester signed in, unless they came through an identity provider.
    pub key: Option<PublicKey>,
    pub destination: &'a str,
    pub purpose: &'a str,
    /// Whether a pending export that asks the same stands for this one. A browser sends a form
    /// twice by accident, and a program means it.
    pub reuses_pending: bool,
}

/// Opens a request to release aggregates. `permitted` comes from [`Exporter::permit`], which has
/// checked that the metrics are declared, and that the requester and the destination are cleared
/// for them.
pub fn export_aggregates(
    exporter: &Exporter<'_>,
    permitted: Permitted<'_>,
    format: Format,
    order: &Order<'_>,
    rules: &RuleSet,
) -> Result<RequestId> {
    let asked = Asked {
        plans: vec![permitted.plan()],
        format,
        report: None,
    };
    let question = exporter.aggregates_question(&asked, order.purpose);
    if let Some(id) = exporter.find_pending_twin(order, &question, format, None)? {
        return Ok(id);
    }

    // Query and protect: each figure that is sensitive, alone or together with earlier releases, is
    // withheld. No other export of this table is protected until `computed` is dropped, and by then
    // this one is on the ledger.
    let computed = exporter.compute(&permitted)?;

    // Draft: the exact bytes that would leave, and all that the reviewers are told about them.
    let draft = exporter.draft_aggregates(&asked, &computed, order)?;

    // Scan: the rules that guard the way in also guard the way out.
    let scanned = scan(exporter, draft, rules)?;

    // Freeze: the bytes go on the ledger, as a request that is pending or quarantined.
    freeze(exporter, scanned)
}

/// Opens one request for all the tables of a saved report. They take the same steps as aggregates,
/// and are protected together.
pub fn export_report(
    exporter: &Exporter<'_>,
    run: &ReportOrder<'_>,
    order: &Order<'_>,
    rules: &RuleSet,
) -> Result<RequestId> {
    let (report, queries) = exporter.report_queries(run)?;
    let mut permitted = Vec::new();
    for query in &queries {
        permitted.push(exporter.permit(order.requester, query, Some(order.destination))?);
    }
    let plans = Vec::from_iter(permitted.iter().map(Permitted::plan));
    let sources = sources_of_all(&plans);
    if BTreeSet::from_iter(sources.iter().map(|source| &source.table)).len() < sources.len() {
        return Err(
            Error::fault("a table changed while the report was being prepared")
                .hint("run it again"),
        );
    }
    if let Some(id) = exporter.existing_run(run, plans[0])? {
        return Ok(id);
    }

    let names = report.tables.iter().map(|table| Some(table.name.as_str()));
    let mut computed =
        exporter.compute_together(&Vec::from_iter(names.zip(plans.iter().copied())))?;
    // Another process may have run the report while this one waited for the release history.
    if let Some(id) = exporter.existing_run(run, plans[0])? {
        return Ok(id);
    }
    exporter.check_period(run, &mut computed.report)?;

    let asked = Asked {
        plans,
        format: Format::Csv,
        report: Some(report),
    };
    let draft = exporter.draft_aggregates(&asked, &computed, order)?;
    let scanned = scan(exporter, draft, rules)?;
    freeze(exporter, scanned)
}

/// Opens a request to release a receipt or a report that the site has written about itself.
pub fn export_document(
    exporter: &Exporter<'_>,
    document: Document,
    order: &Order<'_>,
    rules: &RuleSet,
) -> Result<RequestId> {
    let draft = exporter.draft_document(document, order)?;
    if let Some(id) = exporter.find_pending_twin(
        order,
        &draft.question,
        Format::Csv,
        Some(&draft.content.csv()),
    )? {
        return Ok(id);
    }
    let scanned = scan(exporter, draft, rules)?;
    freeze(exporter, scanned)
}

/// Opens a request to release a table to another site.
pub fn export_table(
    exporter: &Exporter<'_>,
    table: &TableName,
    extent: Extent,
    order: &Order<'_>,
    rules: &RuleSet,
) -> Result<RequestId> {
    let permitted = exporter.permit_table(table, order)?;

    // A purge takes this lock too, so it cannot miss the copies that the draft puts into the vault.
    let _history_lock = exporter.lock_release_history(table)?;
    let draft = exporter.draft_table(permitted, extent, order)?;
    let scanned = scan(exporter, draft, rules)?;
    freeze(exporter, scanned)
}

/// Opens a request to release files that a person has made, or gives `earlier` a new version. No
/// query is behind them, so they are screened instead of protected.
pub fn export_files(
    exporter: &Exporter<'_>,
    label: &str,
    body: &SubmissionBody,
    uploads: &[Upload],
    earlier: Option<&Request>,
    order: &Order<'_>,
    rules: &RuleSet,
) -> Result<RequestId> {
    let permitted = exporter.permit_files(order, label)?;
    let files = exporter.gather_files(
        body,
        uploads,
        earlier,
        exporter.destination(order.destination)?,
    )?;
    let screened = exporter.screen_files(permitted, files, order, rules)?;
    exporter.freeze_files(screened, order, earlier)
}

/// Writes an approved export to its destination. Every byte follows from the ledger, so a release
/// that was interrupted is finished with the same files. The caller holds the request's lock.
pub fn release(exporter: &Exporter<'_>, request: &Request) -> Result<()> {
    // Review: a quorum of signatures must still be valid under today's configuration.
    let Some(approved) = Approved::confirm(exporter.site, exporter.ledger, request)? else {
        return Ok(());
    };
    let Some(export) = approved.dossier().export() else {
        return Err(Error::fault(format!("{} is not an export", request.id)));
    };

    // Permit again: labels, people and rows may have changed since the request was made.
    let permitted = exporter.still_permitted(&mut exporter.ledger.read()?, request, export);
    let destination = match permitted {
        Ok(destination) => destination,
        Err(fault) if fault.kind == ErrorKind::Fault => return Err(fault),
        Err(objection) => return exporter.ledger.reopen(request, objection.message),
    };
    if !request.has_begun_to_leave() {
        exporter.require_exports_allowed(request.table.iter().chain(export.other_tables()))?;
    }

    // Whatever can fail comes before the number, because a release that has its number can no
    // longer be rejected.
    durable::create_folder(&destination.path)?;
    if let Some(submission) = &export.submission {
        exporter.require_intact(submission)?;
    }
    if let Some(recipients) = &destination.encrypt_to
        && !request.has_begun_to_leave()
    {
        recipients
            .require_valid(clock::now())
            .map_err(|error| error.at(format_args!("encrypt_to of {}", destination.name)))?;
    }
    exporter.hold_snapshots(request, export, destination)?;
    let sequence = exporter.assign_number(request, export, destination)?;

    // Release: the files are signed and kept in the vault, and then copied to the destination.
    let signed = exporter.sign_files(&approved, export, destination, sequence)?;
    let files = exporter.deliver(signed, destination)?;
    exporter.ledger.write(|transaction| {
        transaction.clear_intent::<EncryptedFiles>(request.id)?;
        transaction.append(Entry::about(request, Event::Released { files }))
    })
}
