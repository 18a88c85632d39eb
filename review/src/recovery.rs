//! Carrying out approved requests, and finishing whatever a crash or a fault left half done.
//!
//! Every step of a request records its intent, acts, and records its outcome. Recovery therefore
//! needs no code of its own for each step: it finds the requests that have work left, and runs the
//! same code that was interrupted.

use icelock_base::{Error, Result};
use icelock_ledger::{Entry, Event, Kind, Request, RequestFilter, RequestId, State, Transaction};
use icelock_site::Clock;

use crate::exports::expiry;
use crate::{Gate, Recorder};

/// The outcome of one run of recovery.
#[derive(Default)]
pub struct Recovery {
    pub carried_out: Vec<RequestId>,
    /// These requests still fail. Each also says why in its `blocked_on`.
    pub faults: Vec<(RequestId, Error)>,
}

/// Expires overdue exports, and finishes every request that has work left, except those that
/// `is_skipped` names.
pub(crate) fn recover(
    gate: &Recorder<'_>,
    is_skipped: impl Fn(RequestId) -> bool,
) -> Result<Recovery> {
    expire_exports(gate)?;

    let approved = RequestFilter {
        state: Some(State::Approved),
        ..RequestFilter::default()
    };
    let mut unfinished = Vec::from_iter(
        gate.ledger()
            .read()?
            .requests(&approved)?
            .iter()
            .map(|request| request.id),
    );
    unfinished.extend(gate.landing().requests_with_files_to_discard()?);
    unfinished.retain(|id| !is_skipped(*id));
    let mut recovery = finish_each(gate, unfinished)?;

    // A request may have been waiting for a purge or a repair that came later in the list.
    if recovery
        .carried_out
        .iter()
        .any(|id| id.kind == Kind::Change)
    {
        let retried = finish_each(gate, recovery.faults.iter().map(|(id, _)| *id).collect())?;
        recovery.carried_out.extend(retried.carried_out);
        recovery.faults = retried.faults;
    }
    recovery
        .faults
        .extend(gate.landing().update_folders(false)?);
    Ok(recovery)
}

/// Does whatever a request's state calls for, by handing the request to its kind. The caller holds
/// the request's lock.
pub(crate) fn carry_out(gate: &Gate, id: RequestId) -> Result<()> {
    let _span = tracing::info_span!("request", request = %id).entered();
    let request = gate.ledger().read()?.request(id)?;
    tracing::debug!("finishing any work that is left; it is {}", request.state);

    let outcome = if request.state == State::Approved {
        match id.kind {
            Kind::Import => icelock_landing::pipeline::publish(&gate.landing(), &request),
            Kind::Export => icelock_exporter::pipeline::release(&gate.exporter(), &request),
            Kind::Change => icelock_changes::carry_out(&gate.changer(), &request),
        }
    } else {
        gate.landing().discard_staged(id)
    };
    gate.ledger().record_blocker(id, outcome)
}

/// Brings the feeds' folders up to date, after something was published, taken back or concealed.
pub(crate) fn update_folders(gate: &Gate) -> Result<()> {
    match gate.landing().update_folders(true)?.pop() {
        Some((_, fault)) => {
            Err(fault.hint("mend that, and `icelock ingest` or `serve` goes on with it"))
        }
        None => Ok(()),
    }
}

/// Lets a request's kind clear up, in the transaction that ends the request without carrying it
/// out.
pub(crate) fn give_up(
    gate: &Gate,
    transaction: &mut Transaction<'_>,
    request: &Request,
) -> Result<()> {
    match request.id.kind {
        Kind::Import => gate.landing().give_up_staged(transaction, request),
        Kind::Change => icelock_changes::give_up(transaction, request),
        Kind::Export => Ok(()),
    }
}

fn finish_each(gate: &Gate, ids: Vec<RequestId>) -> Result<Recovery> {
    let mut recovery = Recovery::default();
    for id in ids {
        // If another process holds the lock, it is alive and at work on this request.
        let Some(_request_lock) = gate.site().layout.try_lock(id.lock_name())? else {
            continue;
        };
        match finish(gate, id) {
            Ok(true) => recovery.carried_out.push(id),
            Ok(false) => {}
            Err(fault) => recovery.faults.push((id, fault)),
        }
    }
    Ok(recovery)
}

/// Returns whether the request was approved, and has now been carried out.
fn finish(gate: &Gate, id: RequestId) -> Result<bool> {
    let was_approved = gate.ledger().read()?.request(id)?.state == State::Approved;
    carry_out(gate, id)?;
    Ok(was_approved && gate.ledger().read()?.request(id)?.state != State::Approved)
}

/// Ends the exports on which no one has decided in time.
fn expire_exports(gate: &Recorder<'_>) -> Result<()> {
    let now = Clock::of(&gate.site().layout).read()?.earliest();
    let is_due = |request: &Request| expiry(gate, request).is_some_and(|expiry| expiry <= now);

    let mut pending = Vec::new();
    for state in [State::Pending, State::Returned] {
        let filter = RequestFilter {
            state: Some(state),
            kind: Some(Kind::Export),
            ..RequestFilter::default()
        };
        pending.extend(gate.ledger().read()?.requests(&filter)?);
    }
    for listed in pending.iter().filter(|request| is_due(request)) {
        gate.write(|transaction| {
            // Someone may have decided it since it was listed.
            let request = transaction.request(listed.id)?;
            if is_due(&request) {
                transaction.append(Entry::about(&request, Event::Expired))?;
            }
            Ok(())
        })?;
    }
    Ok(())
}
