//! The life of a change: planning it, opening a request for it, and carrying it out once it is approved.

use icelock_base::{Check, Digest, Error, Finding, Report, Result};
use icelock_lakehouse::{Table, TableTransaction};
use icelock_ledger::{
    Action, Approved, ChangeDossier, Dossier, Entry, Event, Kind, Request, RequestBody, RequestId, State, Subject,
    Transaction,
};
use icelock_site::{LockName, TableName};
use icelock_trust::{Label, PublicKey};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Changer;
use crate::follow::{alter, plan_alteration, put_in_force};
use crate::purge::{plan_purge, purge};
use crate::repair::{plan_repair, repair};
use crate::retract::{plan_retraction, retract};
use crate::rollback::{lift_hold, plan_lifting, plan_rollback, roll_back};

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ChangeBody {
    pub action: Action,
    /// For `retract` and `purge`.
    pub delivery: Option<RequestId>,
    /// For `purge`: further deliveries to the same table.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub more_deliveries: Vec<RequestId>,
    /// For `alter`, `rollback`, `lift_hold` and `repair`.
    pub table: Option<TableName>,
    /// A hold's name. For `rollback` it may also be a snapshot's id.
    pub hold: Option<String>,
    pub reason: String,
}

/// A change that can be put before its reviewers.
#[derive(Clone)]
pub(crate) struct Plan {
    pub action: Action,
    pub table: Option<TableName>,
    /// Whose quorum decides. Without one, that of `[review]` does.
    pub feed: Option<String>,
    pub label: Label,
    pub change: ChangeDossier,
    pub warnings: Vec<Finding>,
}

/// Who asks for a change, and why.
pub struct Requester<'a> {
    pub name: &'a str,
    /// The key with which they signed in, unless they came through an identity provider.
    pub key: Option<PublicKey>,
    pub reason: &'a str,
}

/// Works out what a change would do, and opens a request for it. `deliveries` are those that `body` names. The
/// caller has checked that the requester may ask for it.
pub fn propose(
    changer: &Changer<'_>,
    body: &ChangeBody,
    deliveries: &[Request],
    requester: &Requester<'_>,
) -> Result<RequestId> {
    let _proposals = changer.site.layout.lock(LockName::Proposals)?;
    let plan = plan_change(changer, body, deliveries)?;
    open_change(changer, plan, Some(requester))
}

/// Carries out an approved change. If it would no longer do what its reviewers saw, it goes back to them, or is
/// withdrawn. The caller holds the request's lock.
pub fn carry_out(changer: &Changer<'_>, request: &Request) -> Result<()> {
    let dossier = changer.ledger.read()?.dossier(request)?;
    let (RequestBody::Change(asked), Some(change)) = (&request.body, dossier.change()) else {
        return Err(Error::fault(format!("{} is not a change", request.id)));
    };

    match asked.action {
        Action::Alter => in_one_commit(changer, request, change, alter),
        Action::Retract => in_one_commit(changer, request, change, retract),
        Action::Rollback => in_one_commit(changer, request, change, roll_back),
        Action::LiftHold => in_one_commit(changer, request, change, lift_hold),
        Action::Purge => purge(changer, request, change),
        Action::Repair => repair(changer, table_of(request)?, request, change),
        Action::Policy => match Approved::confirm(changer.site, changer.ledger, request)? {
            Some(approved) => put_in_force(changer, &approved, change),
            None => Ok(()),
        },
    }
}

/// Locks the request's table, confirms its approval, and lets `commit` make the change.
fn in_one_commit(
    changer: &Changer<'_>,
    request: &Request,
    change: &ChangeDossier,
    commit: fn(&Changer<'_>, TableTransaction<'_>, &Approved, &ChangeDossier) -> Result<()>,
) -> Result<()> {
    let transaction = changer.lakehouse.begin_existing(table_of(request)?, changer.ledger, changer.monitor)?;

    // Locking the table records any commit that landed just before a crash, which may have been this very one.
    let request = changer.ledger.read()?.request(request.id)?;
    if request.state != State::Approved {
        return Ok(());
    }
    match Approved::confirm(changer.site, changer.ledger, &request)? {
        Some(approved) => commit(changer, transaction, &approved, change),
        None => Ok(()),
    }
}

fn plan_change(changer: &Changer<'_>, body: &ChangeBody, deliveries: &[Request]) -> Result<Plan> {
    if let Some(other) = deliveries.iter().find(|other| other.id.kind != Kind::Import) {
        return Err(Error::refused(format!("{} is not a delivery", other.id)).hint("give an id like I-12"));
    }
    match (body.action, deliveries, &body.table, &body.hold) {
        (Action::Retract, [delivery], None, None) => plan_retraction(changer, delivery),
        (Action::Purge, [_, ..], None, None) => plan_purge(changer, deliveries, None),
        (Action::Rollback, [], Some(table), Some(to)) => plan_rollback(changer, table, to),
        (Action::LiftHold, [], Some(table), Some(hold)) => plan_lifting(changer, table, hold),
        (Action::Repair, [], Some(table), None) => plan_repair(changer, table),
        (Action::Alter, [], Some(table), None) => plan_alteration(changer, &table_to_change(changer, table)?)?
            .ok_or_else(|| {
                Error::refused(format!("{table} already matches its feed"))
                    .hint("edit the contract or icelock.toml first")
            }),
        (action, ..) => Err(Error::invalid(format!("these are not the fields of a change of the sort {action}")).hint(
            "give `delivery` for retract and purge, `table` for alter and repair, and `table` and `hold` for \
             rollback and lift_hold",
        )),
    }
}

/// Part of the transaction that ends a change without carrying it out.
pub fn give_up(transaction: &mut Transaction<'_>, request: &Request) -> Result<()> {
    for id in transaction.dossier(request)?.change().into_iter().flat_map(|change| &change.deliveries) {
        let delivery = transaction.request(*id)?;
        if delivery.concealed_by() == Some(request.id) {
            transaction.append(Entry::about(&delivery, Event::Revealed { by: request.id }))?;
        }
    }
    Ok(())
}

/// Without a requester, it follows from the configuration.
pub(crate) fn open_change(changer: &Changer<'_>, plan: Plan, requester: Option<&Requester<'_>>) -> Result<RequestId> {
    let (key, label) = (requester.and_then(|requester| requester.key), plan.label.to_string());
    let opening = Entry {
        actor: requester.map(|requester| requester.name.to_owned()),
        feed: plan.feed.clone(),
        table: plan.table.clone(),
        ..Entry::new(Event::Proposed { key, action: plan.action, label })
    };
    changer.ledger.write(|transaction| {
        for other in transaction.changes(plan.action, plan.table.as_ref())?.iter().filter(|other| other.is_open()) {
            let subject =
                |change: &ChangeDossier| (change.deliveries.first().copied(), change.hold.clone(), change.snapshot);
            if transaction.dossier(other)?.change().map(subject) == Some(subject(&plan.change)) {
                return Err(Error::refused(format!("{} already asks for this", other.id))
                    .hint(format!("see `icelock show {}`", other.id)));
            }
        }
        let request = transaction.open(Kind::Change, opening)?;

        let reason = requester.map(|requester| transaction.attach(Some(request.id), &requester.reason)).transpose()?;
        freeze_change(changer, transaction, &request, plan, reason).map(|()| request.id)
    })
}

fn freeze_change(
    changer: &Changer<'_>,
    transaction: &mut Transaction<'_>,
    request: &Request,
    plan: Plan,
    reason: Option<Digest>,
) -> Result<()> {
    if plan.action == Action::Purge {
        for id in &plan.change.deliveries {
            let delivery = transaction.request(*id)?;
            if delivery.concealed_by().is_none() {
                transaction.append(Entry::about(&delivery, Event::Concealed { by: request.id }))?;
            }
        }
    }
    let mut report = Report::default();
    report.record_check(Check::Change, "what it would do, and to whom", plan.warnings);
    let dossier = Dossier {
        request: request.id,
        configuration: changer.site.digest,
        inspected: None,
        findings: transaction.attach(Some(request.id), &report.findings)?,
        checks: report.checks,
        classified: Default::default(),
        subject: Subject::Change(ChangeDossier { reason, ..plan.change }.into()),
    };
    let digest = transaction.attach(Some(request.id), &dossier)?;
    transaction.append(Entry::about(request, Event::Frozen { digest }))
}

/// Ends a change that can no longer be carried out, or puts it before its reviewers as it now stands.
pub(crate) fn supersede(changer: &Changer<'_>, request: &Request, cause: &str, instead: Option<Plan>) -> Result<()> {
    changer.ledger.write(|transaction| {
        let reason = transaction.dossier(request)?.change().and_then(|change| change.reason);
        transaction.append(Entry::about(request, Event::Lapsed { cause: cause.to_owned() }))?;
        match instead {
            Some(plan) => freeze_change(changer, transaction, request, plan, reason),
            None => transaction.append(Entry::about(request, Event::Withdrawn)),
        }
    })
}

/// Of a table's feeds, the one that is hardest to get past decides.
pub(crate) fn plan_for(
    changer: &Changer<'_>,
    action: Action,
    table: &TableName,
    change: ChangeDossier,
) -> Result<Plan> {
    let feed = changer.site.feeds_of(table).max_by_key(|feed| feed.quorum.strictness());
    let feed = feed.ok_or_else(|| {
        Error::refused(format!("no feed fills {table}")).hint("declare its feed again in icelock.toml")
    })?;
    Ok(Plan {
        action,
        table: Some(table.clone()),
        feed: Some(feed.name.clone()),
        label: feed.label.clone(),
        change,
        warnings: Vec::new(),
    })
}

pub(crate) fn table_to_change(changer: &Changer<'_>, name: &TableName) -> Result<Table> {
    let table = changer.lakehouse.find(name)?.filter(|table| !table.is_unused());
    table.ok_or_else(|| {
        Error::refused(format!("nothing has been delivered to {name} yet"))
            .hint("there is nothing to change until then")
    })
}

fn table_of(request: &Request) -> Result<&TableName> {
    request.table.as_ref().ok_or_else(|| Error::fault(format!("{} names no table", request.id)))
}

pub(crate) fn warning(problem: impl Into<String>) -> Finding {
    Finding::warning(Check::Change, problem)
}
