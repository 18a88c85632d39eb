//! Waiting until a delivery is complete, handing it to the [pipeline](crate::pipeline), and
//! recording the outcome.

use chrono::TimeDelta;
use icelock_base::{ErrorKind, Finding, Result, clock};
use icelock_ledger::Request;
use icelock_site::TableName;
use icelock_validators::RuleSet;

use super::arrival::Arrival;
use super::folder::Folder;
use super::gather::{Gathered, Gathering};
use super::receive::Delivery;
use crate::case::{Case, Disposition};
use crate::{Landing, erase, pipeline};

/// How long a delivery on several discs waits for the last of them.
const TIME_FOR_DISCS: TimeDelta = TimeDelta::days(30);

/// What one pass sees around a delivery.
pub struct Surroundings<'a> {
    /// The folder that has the delivery's files.
    pub folder: &'a Folder,
    /// Whether it is certain that no more files will arrive.
    pub is_final: bool,
    /// The findings on files beside the delivery that no manifest lists.
    pub unlisted: Vec<Finding>,
}

/// How far a delivery got in one pass.
#[derive(Clone, Copy)]
pub enum Progress {
    /// The request is now pending, quarantined or a duplicate.
    Checked,
    /// The request says in `blocked_on` what it waits for.
    Waiting,
}

/// Takes a delivery as far as it can go. After a fault of ours the request keeps its state, and
/// says what the fault was. The caller holds the request's lock.
pub fn advance(
    landing: &Landing<'_>,
    delivery: &Delivery<'_>,
    request: &Request,
    arrival: &mut Arrival,
    surroundings: Surroundings<'_>,
    rules: &RuleSet,
) -> Result<Progress> {
    let _span = tracing::info_span!("request", request = %request.id).entered();
    let mut progress = check_if_complete(landing, delivery, request, arrival, surroundings, rules);

    // Data files are removed unless the request became pending. But a REST commit that got no
    // answer may still land, so its files stay until the next pass.
    let may_still_land = progress.is_err() && landing.lakehouse.is_rest();
    if !may_still_land {
        let discarded = landing.discard_staged(request.id);
        // If both steps failed, the first fault is the one to report.
        if progress.is_ok()
            && let Err(fault) = discarded
        {
            progress = Err(fault);
        }
    }

    landing.ledger.record_blocker(request.id, progress)
}

/// Copies the delivery's files into the vault, and checks the delivery unless it must wait for a
/// file or for its table.
fn check_if_complete(
    landing: &Landing<'_>,
    delivery: &Delivery<'_>,
    request: &Request,
    arrival: &mut Arrival,
    surroundings: Surroundings<'_>,
    rules: &RuleSet,
) -> Result<Progress> {
    let recorded = arrival.clone();
    if let Some(archive) = &delivery.archive {
        arrival.record_archive(archive);
    }
    let is_on_discs = delivery.authenticated.manifest().headers.discs.is_some();
    let awaits_discs = is_on_discs && clock::now() - request.created_at < TIME_FOR_DISCS;
    let gathering = landing.gather(
        &delivery.authenticated,
        surroundings.folder,
        arrival,
        surroundings.is_final,
        awaits_discs,
    )?;
    let arrival_changed = *arrival != recorded;

    let mut files = match gathering {
        Gathering::Done(files) => files,
        Gathering::Waiting(reason) => {
            return wait(landing, request, arrival, arrival_changed, &reason);
        }
    };
    if arrival_changed || request.table.is_none() {
        landing
            .ledger
            .write(|transaction| transaction.record_intent(request.id, arrival))?;
    }

    // The delivery waits for its table only once the vault has its files, because media may be gone
    // by the next pass.
    for table in request.tables() {
        if let Some(reason) = why_table_is_not_ready(landing, table)? {
            return wait(landing, request, arrival, arrival_changed, &reason);
        }
    }

    files.findings.extend(surroundings.unlisted);
    check_and_record(landing, delivery, request, files, rules)?;
    Ok(Progress::Checked)
}

/// Records what the delivery is waiting for, unless that and its arrival are the same as after the
/// last pass.
fn wait(
    landing: &Landing<'_>,
    request: &Request,
    arrival: &Arrival,
    arrival_changed: bool,
    reason: &str,
) -> Result<Progress> {
    if arrival_changed || request.blocked_on.as_deref() != Some(reason) {
        landing.ledger.write(|transaction| {
            transaction.record_intent(request.id, arrival)?;
            transaction.block(request.id, reason)
        })?;
    }
    Ok(Progress::Waiting)
}

/// Returns what the delivery must wait for, if its table is dropped, or needs a repair or a change
/// first.
fn why_table_is_not_ready(landing: &Landing<'_>, table: &TableName) -> Result<Option<String>> {
    if let Some(dropped) = landing.ledger.read()?.dropped(table)? {
        return Ok(Some(format!(
            "waiting for {table}, which {} dropped, to be brought back or deleted",
            dropped.by
        )));
    }
    match landing.lakehouse.require_as_recorded(table, landing.ledger) {
        Ok(()) => landing.why_table_must_change(table),
        Err(damage) if damage.kind == ErrorKind::Refused => Ok(Some(format!(
            "waiting for `icelock table repair {table}`: {damage}"
        ))),
        Err(fault) => Err(fault),
    }
}

/// Runs the pipeline, and records the disposition on the ledger.
fn check_and_record(
    landing: &Landing<'_>,
    delivery: &Delivery<'_>,
    request: &Request,
    files: Gathered,
    rules: &RuleSet,
) -> Result<()> {
    // An earlier attempt may have died after it wrote data files.
    landing.discard_staged(request.id)?;

    let mut case = Case::open(landing.site, request, &delivery.authenticated, &files);
    landing.report_earlier_rejection(request, &mut case.report)?;
    let disposition = pipeline::check_and_stage(
        landing,
        request,
        &delivery.authenticated,
        files,
        rules,
        &mut case,
    )?;

    let is_resent_spill = match disposition {
        Disposition::Duplicate(original) => {
            landing.ledger.read()?.were_originals_erased(original)?
        }
        Disposition::Staged(_) | Disposition::Quarantined => false,
    };
    if !is_resent_spill {
        return landing
            .ledger
            .write(|transaction| landing.record(transaction, request, case, disposition));
    }

    // Files that were purged must not stay in the vault because they were sent again.
    let delivered = case
        .import
        .files
        .iter()
        .map(|file| file.digest)
        .filter(|digest| Some(*digest) != request.signature())
        .collect();
    let unneeded = landing.files_needed_only_by(request, delivered)?;
    landing.ledger.write(|transaction| {
        landing.record(transaction, request, case, disposition)?;
        erase::begin_erasing(transaction, request, unneeded)
    })?;
    landing.finish_erasing()
}
