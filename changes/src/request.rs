//! The life of a change: planning it, opening a request for it, and carrying it out once it is
//! approved.

use std::collections::BTreeSet;

use icelock_base::{Check, Digest, Error, Finding, Report, Result};
use icelock_lakehouse::{RowKey, Table, TableTransaction};
use icelock_landing::KeyBlock;
use icelock_ledger::{
    Action, Approved, ChangeDossier, Dossier, Entry, ErasedKey, Event, Kind, Request, RequestBody,
    RequestId, State, Subject, Transaction,
};
use icelock_site::{LockName, TableName};
use icelock_trust::{Label, PublicKey};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Changer;
use crate::alter::{alter, plan_alteration};
use crate::drop::{drop_table, plan_drop, plan_undrop, undrop_table};
use crate::erase::{erase, plan_erasure, plan_unblocking, unblock};
use crate::lift_hold::{lift_hold, plan_lift_hold};
use crate::policy::put_in_force;
use crate::purge::{plan_purge, purge};
use crate::repair::{plan_repair, repair};
use crate::retract::{plan_retraction, retract};
use crate::rollback::{plan_rollback, roll_back};

/// The cause that is recorded when a later edit of the configuration ends the change that an
/// earlier edit opened.
pub(crate) const EDITED_AGAIN: &str = "the configuration was edited again";

/// The change that is asked for, and the reason for it.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ChangeBody {
    pub action: Action,
    /// The delivery to remove, for `retract` and `purge`.
    pub delivery: Option<RequestId>,
    /// Further deliveries to the same table, for `purge`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub more_deliveries: Vec<RequestId>,
    /// The table to change, for `alter`, `rollback`, `lift_hold`, `repair`, `erase`, `drop` and
    /// `undrop`.
    pub table: Option<TableName>,
    /// The name of a hold. For `rollback` it may also be the id of a snapshot.
    pub hold: Option<String>,
    /// The conditions that a row must meet, each like `COLUMN=VALUE`, for `erase`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub filters: Vec<String>,
    /// Whether to keep the key from coming in again, for `erase`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub block: bool,
    /// The erasure whose block is to be lifted, for `unblock`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub erasure: Option<RequestId>,
    pub reason: String,
}

impl ChangeBody {
    /// Returns a body that names nothing yet.
    pub fn new(action: Action, reason: String) -> Self {
        Self {
            action,
            delivery: None,
            more_deliveries: Vec::new(),
            table: None,
            hold: None,
            filters: Vec::new(),
            block: false,
            erasure: None,
            reason,
        }
    }

    /// Returns the requests that the body names.
    pub fn requests(&self) -> impl Iterator<Item = RequestId> {
        self.delivery
            .iter()
            .chain(&self.more_deliveries)
            .chain(&self.erasure)
            .copied()
    }
}

/// The person who asks for a change, and their reason.
pub struct Requester<'a> {
    pub name: &'a str,
    /// The key with which they signed in, unless they came through an identity provider.
    pub key: Option<PublicKey>,
    pub reason: &'a str,
}

/// A change that is ready to be shown to its reviewers.
#[derive(Clone)]
pub(crate) struct Plan {
    pub action: Action,
    /// The tables that it changes, in the order of their names.
    pub tables: Vec<TableName>,
    /// The feed whose quorum decides. If there is none, the quorum under `[review]` decides.
    pub feed: Option<String>,
    pub label: Label,
    pub change: ChangeDossier,
    pub warnings: Vec<Finding>,
    /// The key of an erasure that is being opened.
    pub new_key: Option<NewKey>,
}

/// An erasure's key, before it is stored in annexes.
#[derive(Clone)]
pub(crate) struct NewKey {
    pub columns: Vec<String>,
    pub key: RowKey,
    pub block: Option<KeyBlock>,
}

/// Works out what a change would do, and opens a request for it. `deliveries` are the requests that
/// `body` names. The caller has checked that the requester may ask for it.
pub fn propose(
    changer: &Changer<'_>,
    body: &ChangeBody,
    deliveries: &[Request],
    requester: &Requester<'_>,
) -> Result<RequestId> {
    let _proposals_lock = changer.site.layout.lock(LockName::Proposals)?;
    let plan = plan_change(changer, body, deliveries)?;
    open_change(changer, plan, Some(requester))
}

/// Carries out an approved change. If it would no longer do what its reviewers saw, it goes back to
/// them, or is withdrawn. The caller holds the request's lock.
pub fn carry_out(changer: &Changer<'_>, request: &Request) -> Result<()> {
    let dossier = changer.ledger.read()?.dossier(request)?;
    let (RequestBody::Change(body), Some(change)) = (&request.body, dossier.change()) else {
        return Err(Error::fault(format!("{} is not a change", request.id)));
    };

    match body.action {
        Action::Alter => carry_out_in_one_commit(changer, request, change, alter),
        Action::Retract => retract(changer, request, change),
        Action::Rollback => carry_out_in_one_commit(changer, request, change, roll_back),
        Action::LiftHold => carry_out_in_one_commit(changer, request, change, lift_hold),
        Action::Purge => purge(changer, request, change),
        Action::Repair => repair(changer, table_of(request)?, request, change),
        Action::Erase => erase(changer, table_of(request)?, request, change),
        Action::Unblock => unblock(changer, table_of(request)?, request, change),
        Action::Drop => drop_table(changer, table_of(request)?, request, change),
        Action::Undrop => undrop_table(changer, table_of(request)?, request),
        Action::Policy => match Approved::confirm(changer.site, changer.ledger, request)? {
            Some(approved) => put_in_force(changer, &approved, change),
            None => Ok(()),
        },
    }
}

/// Reveals the deliveries that a change has concealed. The caller runs this in the ledger
/// transaction that ends the change without carrying it out.
pub fn give_up(transaction: &mut Transaction<'_>, request: &Request) -> Result<()> {
    let dossier = transaction.dossier(request)?;
    let Some(change) = dossier.change() else {
        return Ok(());
    };

    for id in &change.deliveries {
        let delivery = transaction.request(*id)?;
        if delivery.concealed_by() == Some(request.id) {
            transaction.append(Entry::about(&delivery, Event::Revealed { by: request.id }))?;
        }
    }
    Ok(())
}

/// Opens a request for a planned change. A change that follows from an edit of the configuration
/// has no requester.
pub(crate) fn open_change(
    changer: &Changer<'_>,
    plan: Plan,
    requester: Option<&Requester<'_>>,
) -> Result<RequestId> {
    let key = requester.and_then(|requester| requester.key);
    let opening = Entry {
        actor: requester.map(|requester| requester.name.to_owned()),
        feed: plan.feed.clone(),
        table: plan.tables.first().cloned(),
        more_tables: plan.tables.iter().skip(1).cloned().collect(),
        ..Entry::new(Event::Proposed {
            key,
            action: plan.action,
            label: plan.label.to_string(),
        })
    };

    changer.ledger.write(|transaction| {
        require_not_open_already(transaction, &plan)?;
        let request = transaction.open(Kind::Change, opening)?;

        let reason = match requester {
            Some(requester) => Some(transaction.attach(Some(request.id), &requester.reason)?),
            None => None,
        };
        freeze_change(changer, transaction, &request, plan, reason)?;
        Ok(request.id)
    })
}

/// Lets the approvals of a change lapse, because it can no longer be carried out as it was. With a
/// `new_plan`, the change goes back to its reviewers. Without one, it is withdrawn.
pub(crate) fn supersede(
    changer: &Changer<'_>,
    request: &Request,
    cause: &str,
    new_plan: Option<Plan>,
) -> Result<()> {
    changer.ledger.write(|transaction| {
        let reason = transaction
            .dossier(request)?
            .change()
            .and_then(|change| change.reason);
        transaction.append(Entry::about(
            request,
            Event::Lapsed {
                cause: cause.to_owned(),
            },
        ))?;

        match new_plan {
            Some(plan) => freeze_change(changer, transaction, request, plan, reason),
            None => transaction.append(Entry::about(request, Event::Withdrawn)),
        }
    })
}

/// Makes the plan for a change to a whole table. Among the table's feeds, the one with the
/// strictest quorum decides. If it has none any more, the quorum under `[review]` does.
pub(crate) fn plan_for_table(
    changer: &Changer<'_>,
    action: Action,
    table: &TableName,
    change: ChangeDossier,
) -> Result<Plan> {
    let site = changer.site;
    let feed = site
        .feeds_of(table)
        .max_by_key(|feed| feed.quorum.strictness());
    if !site.managed_tables().contains(table) {
        return Err(Error::refused(format!("no feed fills {table}"))
            .hint("declare its feed again in icelock.toml"));
    }

    Ok(Plan {
        action,
        tables: vec![table.clone()],
        feed: feed.map(|feed| feed.name.clone()),
        label: site.label_of_table(table),
        change,
        warnings: Vec::new(),
        new_key: None,
    })
}

/// Makes the plan for a change that removes deliveries. Among their feeds that are still declared,
/// the one with the strictest quorum decides.
pub(crate) fn plan_for_deliveries(
    changer: &Changer<'_>,
    action: Action,
    deliveries: &[Request],
    change: ChangeDossier,
) -> Plan {
    let site = changer.site;
    let feeds = deliveries
        .iter()
        .filter_map(|delivery| site.feeds.get(delivery.feed()?));
    let strictest_feed = feeds.max_by_key(|feed| feed.quorum.strictness());

    let tables = BTreeSet::from_iter(deliveries.iter().flat_map(Request::tables));
    let table_labels = tables
        .iter()
        .filter_map(|table| site.known_label_of(table))
        .map(|label| label.to_string());
    let delivery_labels = deliveries
        .iter()
        .filter_map(|delivery| delivery.label.clone());

    Plan {
        action,
        tables: tables.iter().copied().cloned().collect(),
        feed: strictest_feed.map(|feed| feed.name.clone()),
        label: site.labels.highest(table_labels.chain(delivery_labels)),
        change,
        warnings: Vec::new(),
        new_key: None,
    }
}

/// Loads the table that a change is about. Fails if nothing has been delivered to it.
pub(crate) fn load_table_to_change(changer: &Changer<'_>, name: &TableName) -> Result<Table> {
    match changer.lakehouse.find(name)? {
        Some(table) if !table.is_unused() => Ok(table),
        Some(_) | None => Err(
            Error::refused(format!("nothing has been delivered to {name} yet"))
                .hint("there is nothing to change until then"),
        ),
    }
}

/// Makes a warning for the reviewers of a change.
pub(crate) fn warning(problem: impl Into<String>) -> Finding {
    Finding::warning(Check::Change, problem)
}

/// Checks that `body` has the fields that its action needs, and plans that action.
fn plan_change(changer: &Changer<'_>, body: &ChangeBody, deliveries: &[Request]) -> Result<Plan> {
    if let (Action::Unblock, [erasure], Some(_), None) =
        (body.action, deliveries, body.erasure, &body.table)
    {
        return plan_unblocking(changer, erasure);
    }
    if let Some(other) = deliveries
        .iter()
        .find(|other| other.id.kind != Kind::Import)
    {
        return Err(
            Error::refused(format!("{} is not a delivery", other.id)).hint("give an id like I-12")
        );
    }

    // These two would change the list, and leave the files.
    if let (Action::Erase | Action::Rollback, Some(table)) = (body.action, &body.table)
        && changer.site.file_feed_of(table).is_some()
    {
        return Err(
            Error::refused(format!("{table} only lists the files of a feed"))
                .hint("retract or purge the delivery that brought them"),
        );
    }

    let has_key = !body.filters.is_empty();
    match (body.action, deliveries, &body.table, &body.hold) {
        (Action::Erase, [], Some(table), None) if has_key => {
            plan_erasure(changer, table, &body.filters, body.block)
        }
        (action, ..) if has_key || body.block || body.erasure.is_some() => {
            Err(wrong_fields(action))
        }
        (Action::Drop, [], Some(table), None) => plan_drop(changer, table),
        (Action::Undrop, [], Some(table), None) => plan_undrop(changer, table),
        (Action::Retract, [delivery], None, None) => plan_retraction(changer, delivery),
        (Action::Purge, [_, ..], None, None) => plan_purge(changer, deliveries, None),
        (Action::Rollback, [], Some(table), Some(target)) => plan_rollback(changer, table, target),
        (Action::LiftHold, [], Some(table), Some(hold)) => plan_lift_hold(changer, table, hold),
        (Action::Repair, [], Some(table), None) => plan_repair(changer, table),
        (Action::Alter, [], Some(name), None) => {
            let table = load_table_to_change(changer, name)?;
            plan_alteration(changer, &table)?.ok_or_else(|| {
                Error::refused(format!("{name} already matches its feed"))
                    .hint("edit the contract or icelock.toml first")
            })
        }
        (action, ..) => Err(wrong_fields(action)),
    }
}

fn wrong_fields(action: Action) -> Error {
    let problem = format!("these are not the fields of a change of the sort {action}");
    Error::invalid(problem).hint(
        "give `delivery` for retract and purge, `table` for alter, repair, drop and undrop, \
         `table` and `hold` for rollback and lift_hold, `table` and `filters` for erase, and \
         `erasure` for unblock",
    )
}

/// Fails if an open request asks for the same change as `plan`.
fn require_not_open_already(transaction: &mut Transaction<'_>, plan: &Plan) -> Result<()> {
    let similar = transaction.changes(plan.action, plan.tables.first())?;
    for other in similar.iter().filter(|other| other.is_open()) {
        let dossier = transaction.dossier(other)?;
        if dossier
            .change()
            .is_some_and(|change| has_same_target(change, &plan.change))
        {
            return Err(
                Error::refused(format!("{} already asks for this", other.id))
                    .hint(format!("see `icelock show {}`", other.id)),
            );
        }
    }
    Ok(())
}

fn has_same_target(one: &ChangeDossier, other: &ChangeDossier) -> bool {
    // Erasures are told apart by their keys, while they are planned.
    one.key.is_none()
        && one.undoes == other.undoes
        && one.deliveries.first() == other.deliveries.first()
        && one.hold == other.hold
        && one.snapshot == other.snapshot
}

/// Stores the plan as the request's dossier, which makes the request pending. A purge also conceals
/// its deliveries.
fn freeze_change(
    changer: &Changer<'_>,
    transaction: &mut Transaction<'_>,
    request: &Request,
    mut plan: Plan,
    reason: Option<Digest>,
) -> Result<()> {
    if let Some(NewKey {
        columns,
        key,
        block,
    }) = plan.new_key
    {
        let values = transaction.attach(Some(request.id), &key)?;
        let block = match block {
            Some(block) => Some(transaction.attach(Some(request.id), &block)?),
            None => None,
        };
        plan.change.key = Some(ErasedKey {
            columns,
            values,
            block,
        });
    }
    if plan.action == Action::Purge {
        for id in &plan.change.deliveries {
            let delivery = transaction.request(*id)?;
            if delivery.concealed_by().is_none() {
                transaction.append(Entry::about(&delivery, Event::Concealed { by: request.id }))?;
            }
        }
    }

    let mut report = Report::default();
    report.record_check(
        Check::Change,
        "what it would do, and to whom",
        plan.warnings,
    );
    let dossier = Dossier {
        request: request.id,
        configuration: changer.site.digest,
        inspected: None,
        findings: transaction.attach(Some(request.id), &report.findings)?,
        checks: report.checks,
        classified: Default::default(),
        subject: Subject::Change(Box::new(ChangeDossier {
            reason,
            ..plan.change
        })),
    };

    let digest = transaction.attach(Some(request.id), &dossier)?;
    transaction.append(Entry::about(request, Event::Frozen { digest }))
}

/// Locks the request's table, confirms its approval, and lets `commit` make the change.
fn carry_out_in_one_commit(
    changer: &Changer<'_>,
    request: &Request,
    change: &ChangeDossier,
    commit: fn(&Changer<'_>, TableTransaction<'_>, &Approved, &ChangeDossier) -> Result<()>,
) -> Result<()> {
    let transaction =
        changer
            .lakehouse
            .begin_existing(table_of(request)?, changer.ledger, changer.monitor)?;

    match confirm_under_lock(changer, request.id)? {
        Some(approved) => commit(changer, transaction, &approved, change),
        None => Ok(()),
    }
}

/// Returns the approval of a change whose tables the caller has locked, if it is still to be
/// carried out. Locking a table records any commit that landed just before a crash, which may have
/// been this very one.
pub(crate) fn confirm_under_lock(changer: &Changer<'_>, id: RequestId) -> Result<Option<Approved>> {
    let request = changer.ledger.read()?.request(id)?;
    if request.state != State::Approved {
        return Ok(None);
    }
    Approved::confirm(changer.site, changer.ledger, &request)
}

fn table_of(request: &Request) -> Result<&TableName> {
    request
        .table
        .as_ref()
        .ok_or_else(|| Error::fault(format!("{} names no table", request.id)))
}
