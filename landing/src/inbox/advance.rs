//! Waiting until a delivery is complete, handing it to the [pipeline](crate::pipeline), and recording the outcome.

use icelock_base::{ErrorKind, Finding, Result};
use icelock_ledger::{Request, State};
use icelock_site::TableName;
use icelock_validators::RuleSet;

use super::arrival::Arrival;
use super::folder::Folder;
use super::gather::{Gathered, Gathering};
use super::receive::Delivery;
use crate::case::{Case, Disposition};
use crate::{Landing, erase, pipeline};

/// What one pass sees around a delivery.
pub struct Surroundings<'a> {
    pub folder: &'a Folder,
    /// No more files will arrive.
    pub is_final: bool,
    /// These are findings on files beside the delivery that no manifest lists.
    pub unlisted: Vec<Finding>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Progress {
    /// The request is now pending, quarantined or a duplicate.
    Checked,
    /// The request says in `blocked_on` what it waits for.
    Waiting,
}

/// Takes a delivery as far as it can go. After a fault of ours the request keeps its state, and says what the fault
/// was. The caller holds the request's lock.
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

    // A REST commit that got no answer may still land, so its files stay until the next pass.
    let may_still_land = progress.is_err() && landing.lakehouse.is_rest();
    if !may_still_land
        && let Err(fault) = landing.discard_staged(request.id)
        && progress.is_ok()
    {
        progress = Err(fault);
    }
    landing.ledger.record_blocker(request.id, progress)
}

fn check_if_complete(
    landing: &Landing<'_>,
    delivery: &Delivery<'_>,
    request: &Request,
    arrival: &mut Arrival,
    surroundings: Surroundings<'_>,
    rules: &RuleSet,
) -> Result<Progress> {
    let recorded = arrival.clone();
    arrival.came_in(delivery.archive.as_ref());
    let gathering = landing.gather(&delivery.authenticated, surroundings.folder, arrival, surroundings.is_final)?;
    let has_news = *arrival != recorded;

    let mut files = match gathering {
        Gathering::Done(files) => files,
        Gathering::Waiting(reason) => return wait(landing, request, arrival, has_news, &reason),
    };
    if has_news || request.table.is_none() {
        landing.ledger.write(|transaction| transaction.intend(request.id, arrival))?;
    }

    // The delivery waits for its table only once the vault has its files, because media may be gone by the next pass.
    if let Some(table) = &request.table
        && let Some(reason) = why_table_is_not_ready(landing, table)?
    {
        return wait(landing, request, arrival, has_news, &reason);
    }

    files.findings.extend(surroundings.unlisted);
    check(landing, delivery, request, files, rules)?;
    Ok(Progress::Checked)
}

fn wait(landing: &Landing<'_>, request: &Request, arrival: &Arrival, has_news: bool, reason: &str) -> Result<Progress> {
    if has_news || request.blocked_on.as_deref() != Some(reason) {
        landing.ledger.write(|transaction| {
            transaction.intend(request.id, arrival)?;
            transaction.block(request.id, reason)
        })?;
    }
    Ok(Progress::Waiting)
}

fn why_table_is_not_ready(landing: &Landing<'_>, table: &TableName) -> Result<Option<String>> {
    match landing.lakehouse.require_accounted(table, landing.ledger) {
        Ok(()) => landing.awaited(table),
        Err(damage) if damage.kind == ErrorKind::Refused => {
            Ok(Some(format!("waiting for `icelock table repair {table}`: {damage}")))
        }
        Err(fault) => Err(fault),
    }
}

fn check(
    landing: &Landing<'_>,
    delivery: &Delivery<'_>,
    request: &Request,
    files: Gathered,
    rules: &RuleSet,
) -> Result<()> {
    // An earlier attempt may have died after it wrote data files.
    landing.discard_staged(request.id)?;

    let mut case = Case::open(landing.site, &delivery.authenticated, &files);
    let disposition = pipeline::check_and_stage(landing, request, &delivery.authenticated, files, rules, &mut case)?;

    let is_resent_spill = match disposition {
        Disposition::Duplicate(original) => landing.ledger.read()?.request(original)?.state == State::Purged,
        Disposition::Staged(_) | Disposition::Quarantined => false,
    };
    if !is_resent_spill {
        return landing.ledger.write(|transaction| landing.record(transaction, request, case, disposition));
    }

    // Files that were purged must not stay in the vault because they were sent again.
    let delivered = case.import.files.iter().map(|file| file.digest).collect();
    let unneeded = landing.needed_only_by(request, delivered)?;
    landing.ledger.write(|transaction| {
        landing.record(transaction, request, case, disposition)?;
        erase::begin_erasing(transaction, request, unneeded)
    })?;
    landing.finish_erasing()
}
