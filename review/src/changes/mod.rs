//! Requests of the kind `change`: asking for one, and carrying it out once it is approved.

mod follow;
mod purge;
mod repair;
mod retract;
mod rollback;

use icelock_lakehouse::Table;
use icelock_ledger::{
    Action, Approved, ChangeDossier, Dossier, Entry, Event, Kind, Request, RequestId, Session, State, Subject,
    Transaction,
};
use icelock_site::TableName;
use icelock_trust::{Check, Digest, Error, Finding, Label, Report, Result, Role, clock};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Caller, Gate};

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
struct Plan {
    action: Action,
    table: Option<TableName>,
    /// Whose quorum decides. Without one, that of `[review]` does.
    feed: Option<String>,
    label: Label,
    change: ChangeDossier,
    warnings: Vec<Finding>,
}

impl Gate {
    pub fn propose(&self, caller: &Caller<'_>, body: &ChangeBody) -> Result<RequestId> {
        if body.reason.trim().is_empty() {
            return Err(Error::invalid("a change needs a reason").hint("give one with --reason"));
        }
        self.begin_writing()?;
        self.finish_unfinished(|_| false)?;
        let (action, person) = (body.action, caller.person);
        let named = body.delivery.iter().chain(&body.more_deliveries);
        let deliveries =
            named.map(|id| self.visible(caller.viewer(), *id, action.as_str())).collect::<Result<Vec<_>>>()?;
        if let Some(table) = &body.table {
            self.require_sight_of(caller.viewer(), table, action.as_str())?;
        }
        let signs = |delivery: &Request| {
            let feed = delivery.feed.as_ref().and_then(|feed| self.site().feeds.get(feed));
            feed.is_some_and(|feed| feed.has_signer(person, clock::now()))
        };
        let is_sender = !deliveries.is_empty() && deliveries.iter().all(signs);
        let _asking = self.site().layout.lock("changes")?;
        let plan = if person.is(Role::Reviewer) || person.is(Role::Auditor) || is_sender {
            self.plan_change(body, &deliveries)
        } else {
            Err(Error::refused(format!("{} may not ask for this change", person.name))
                .hint("have a reviewer or an auditor ask for it"))
        };
        let opened = plan.and_then(|plan| self.open_change(plan, Some((caller, &body.reason))));
        self.logging_denial(action.as_str(), person, opened, |entry| Entry {
            request: body.delivery,
            table: body.table.clone(),
            ..entry
        })
    }

    fn plan_change(&self, body: &ChangeBody, deliveries: &[Request]) -> Result<Plan> {
        if let Some(other) = deliveries.iter().find(|other| other.id.kind != Kind::Import) {
            return Err(Error::refused(format!("{} is not a delivery", other.id)).hint("give an id like I-12"));
        }
        match (body.action, deliveries, &body.table, &body.hold) {
            (Action::Retract, [delivery], None, None) => self.plan_retraction(delivery),
            (Action::Purge, [_, ..], None, None) => self.plan_purge(deliveries, None),
            (Action::Rollback, [], Some(table), Some(to)) => self.plan_rollback(table, to),
            (Action::LiftHold, [], Some(table), Some(hold)) => self.plan_lifting(table, hold),
            (Action::Repair, [], Some(table), None) => self.plan_repair(table),
            (Action::Alter, [], Some(table), None) => {
                self.plan_alteration(&self.table_to_change(table)?)?.ok_or_else(|| {
                    Error::refused(format!("{table} already matches its feed"))
                        .hint("edit the contract or icelock.toml first")
                })
            }
            (action, ..) => Err(Error::invalid(format!("these are not the fields of a change of the sort {action}"))
                .hint(
                    "give `delivery` for retract and purge, `table` for alter and repair, and `table` and `hold` for \
                 rollback and lift_hold",
                )),
        }
    }

    /// The caller holds the request's lock.
    pub(crate) fn carry_out_change(&self, request: &Request) -> Result<()> {
        let dossier = self.ledger.read()?.dossier(request)?;
        let change = dossier.change().ok_or_else(|| Error::fault(format!("{} is not a change", request.id)))?;
        match (request.action, &request.table) {
            (Some(Action::Purge), _) => return self.purge(request, change),
            (Some(Action::Repair), Some(table)) => return self.repair(table, request, change),
            _ => {}
        }
        let turn = request
            .table
            .as_ref()
            .map(|table| self.lakehouse.turn_for(table, &self.ledger, &self.monitor))
            .transpose()?;
        // Taking the turn has recorded what a dead process had committed, which may be this very change.
        let request = &self.ledger.read()?.request(request.id)?;
        if request.state != State::Approved {
            return Ok(());
        }
        let Some(approved) = Approved::confirm(self.site(), &self.ledger, request)? else { return Ok(()) };
        if let (Some(Action::Retract | Action::Rollback), Some(table)) = (request.action, &request.table) {
            self.ledger.read()?.require_no_purge_or_repair(table)?;
        }
        match (request.action, turn) {
            (Some(Action::Retract), Some(turn)) => self.retract(turn, &approved, change),
            (Some(Action::Rollback), Some(turn)) => self.roll_back(turn, &approved, change),
            (Some(Action::LiftHold), Some(turn)) => self.lift(turn, &approved, change),
            (Some(Action::Alter), Some(turn)) => self.alter(turn, &approved, change),
            _ => self.put_in_force(&approved, change),
        }
    }

    /// Part of the transaction that ends a change without carrying it out.
    pub(crate) fn give_up_change(&self, transaction: &mut Transaction<'_>, request: &Request) -> Result<()> {
        for id in transaction.dossier(request)?.change().into_iter().flat_map(|change| &change.deliveries) {
            let delivery = transaction.request(*id)?;
            if delivery.concealed_by == Some(request.id) {
                transaction.append(Entry::about(&delivery, Event::Revealed { by: request.id }))?;
            }
        }
        Ok(())
    }

    /// Without a requester, it follows from the configuration.
    fn open_change(&self, plan: Plan, asked: Option<(&Caller<'_>, &String)>) -> Result<RequestId> {
        let (key, label) = (asked.and_then(|(caller, _)| caller.sign_in.key()), plan.label.to_string());
        let opening = Entry {
            actor: asked.map(|(caller, _)| caller.person.name.clone()),
            feed: plan.feed.clone(),
            table: plan.table.clone(),
            ..Entry::new(Event::Proposed { key, action: plan.action, label })
        };
        self.ledger.write(|transaction| {
            for other in transaction.changes(plan.action, plan.table.as_ref())?.iter().filter(|other| other.is_open()) {
                let subject =
                    |change: &ChangeDossier| (change.deliveries.first().copied(), change.hold.clone(), change.snapshot);
                if transaction.dossier(other)?.change().map(subject) == Some(subject(&plan.change)) {
                    return Err(Error::refused(format!("{} already asks for this", other.id))
                        .hint(format!("see `icelock show {}`", other.id)));
                }
            }
            let request = transaction.open(Kind::Change, opening)?;

            let reason = asked.map(|(_, reason)| transaction.attach(Some(request.id), reason)).transpose()?;
            self.freeze_change(transaction, &request, plan, reason).map(|()| request.id)
        })
    }

    fn freeze_change(
        &self,
        transaction: &mut Transaction<'_>,
        request: &Request,
        plan: Plan,
        reason: Option<Digest>,
    ) -> Result<()> {
        if plan.action == Action::Purge {
            for id in &plan.change.deliveries {
                let delivery = transaction.request(*id)?;
                if delivery.concealed_by.is_none() {
                    transaction.append(Entry::about(&delivery, Event::Concealed { by: request.id }))?;
                }
            }
        }
        let mut report = Report::default();
        report.ran(Check::Change, "what it would do, and to whom", plan.warnings);
        let dossier = Dossier {
            request: request.id,
            configuration: self.site().digest,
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
    fn overtake(&self, request: &Request, cause: &str, instead: Option<Plan>) -> Result<()> {
        self.ledger.write(|transaction| {
            let reason = transaction.dossier(request)?.change().and_then(|change| change.reason);
            transaction.append(Entry::about(request, Event::Lapsed { cause: cause.to_owned() }))?;
            match instead {
                Some(plan) => self.freeze_change(transaction, request, plan, reason),
                None => transaction.append(Entry::about(request, Event::Withdrawn)),
            }
        })
    }

    /// Of a table's feeds, the one that is hardest to get past decides.
    fn plan_for(&self, action: Action, table: &TableName, change: ChangeDossier) -> Result<Plan> {
        let feed = self.site().feeds_of(table).max_by_key(|feed| feed.quorum.strictness());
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

    fn table_to_change(&self, name: &TableName) -> Result<Table> {
        let table = self.lakehouse.find(name)?.filter(|table| !table.is_unused());
        table.ok_or_else(|| {
            Error::refused(format!("nothing has been delivered to {name} yet"))
                .hint("there is nothing to change until then")
        })
    }
}

/// Whether an approved change has done part of its work. It must then be finished.
pub(crate) fn has_begun(session: &mut Session<'_>, request: &Request) -> Result<bool> {
    match request.action {
        Some(Action::Purge) => {
            let dossier = session.dossier(request)?;
            let Some(first) = dossier.change().and_then(|change| change.deliveries.first()) else { return Ok(false) };
            Ok(session.request(*first)?.state == State::Purged)
        }
        Some(Action::Repair) => {
            let history = session.history(request.id)?;
            Ok(history.iter().any(|recorded| matches!(recorded.entry.event, Event::Repaired { .. })))
        }
        _ => Ok(false),
    }
}

fn warning(problem: impl Into<String>) -> Finding {
    Finding::warning(Check::Change, problem)
}
