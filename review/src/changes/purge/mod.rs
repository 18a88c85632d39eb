//! Deleting every copy of deliveries that should never have come in. Each step can be repeated, and the change stays
//! approved until the last is done.

mod cleanse;
mod copies;
mod plan;

use icelock_lakehouse::{Spared, needs_repair};
use icelock_ledger::{Approved, ChangeDossier, Elsewhere, Entry, Erasure, Event, Request, RequestId, State};
use icelock_site::TableName;
use icelock_trust::Result;

use super::has_begun;
use crate::Gate;
use crate::audit::Claim;

impl Gate {
    pub(super) fn purge(&self, request: &Request, change: &ChangeDossier) -> Result<()> {
        let _intake = self.landing().lock_intake()?;
        let has_begun = has_begun(&mut self.ledger.read()?, request)?;
        // Once it has begun, it is finished whatever has become of its approvers.
        if !has_begun && !self.may_begin_purge(request, change)? {
            return Ok(());
        }
        for id in &change.deliveries {
            self.bury(*id, change, request.id)?;
        }
        let deliveries = self.deliveries_of(change)?;
        if let Some(table) = &request.table {
            if deliveries.iter().any(|delivery| delivery.snapshot.is_some()) {
                self.cleanse(table, &deliveries, request)?;
            }
            self.delete_unread(table)?;
        }
        self.erase_from_vault(request.id)?;
        self.erase_other_copies(request.table.as_ref(), &deliveries)?;
        self.ledger.scrub()?;
        // A backup may have been taken while this was held up.
        let elsewhere = self.listed_for(request)?.unwrap_or_default();
        self.record_leftovers(request, Elsewhere { backups: self.backups_with(&deliveries)?, ..elsewhere })?;
        self.ledger.write(|transaction| transaction.append(Entry::about(request, Event::Published)))
    }

    /// If what it would do has changed, it goes back to its reviewers.
    fn may_begin_purge(&self, request: &Request, approved: &ChangeDossier) -> Result<bool> {
        if Approved::confirm(self.site(), &self.ledger, request)?.is_none() {
            return Ok(false);
        }
        if let Some(table) = &request.table {
            // Taking the turn records what a dead process had committed, which may be one of these deliveries.
            let turn = self.lakehouse.turn(table, &self.ledger, &self.monitor)?;
            self.lakehouse.require_accounted(table, &self.ledger)?;
            // It could not be rejected once it had begun, and it must not take another engine's rows with it.
            let claim = Claim::of(&mut self.ledger.read()?, table)?;
            if let Some(damage) = turn.and_then(|turn| claim.damage(&turn.table).into_iter().next()) {
                return Err(needs_repair(table, format!("{table} is not as the ledger recorded it: {damage}")));
            }
        }
        let plan = self.plan_purge(&self.deliveries_of(approved)?, Some(request.id))?;
        if plan.change.points != approved.points || plan.change.elsewhere.holds != approved.elsewhere.holds {
            self.overtake(request, "what this would delete has changed", Some(plan))?;
            return Ok(false);
        }
        self.record_leftovers(request, plan.change.elsewhere)?;
        Ok(true)
    }

    fn deliveries_of(&self, change: &ChangeDossier) -> Result<Vec<Request>> {
        change.deliveries.iter().map(|id| self.ledger.read()?.request(*id)).collect()
    }

    fn listed_for(&self, request: &Request) -> Result<Option<Elsewhere>> {
        let history = self.ledger.read()?.history(request.id)?;
        Ok(history.into_iter().rev().find_map(|recorded| match recorded.entry.event {
            Event::Listed(elsewhere) => Some(elsewhere),
            _ => None,
        }))
    }

    fn record_leftovers(&self, request: &Request, elsewhere: Elsewhere) -> Result<()> {
        if self.listed_for(request)?.as_ref() == Some(&elsewhere) {
            return Ok(());
        }
        self.ledger.write(|transaction| transaction.append(Entry::about(request, Event::Listed(elsewhere))))
    }

    /// Its dossiers stay. They hold no value, and are what its reviewers signed.
    fn bury(&self, id: RequestId, change: &ChangeDossier, by: RequestId) -> Result<()> {
        let _ours = self.site().layout.lock(&id.to_string())?;
        let table = self.ledger.read()?.request(id)?.table;
        // A dead process may have published it.
        table.map(|table| self.lakehouse.turn(&table, &self.ledger, &self.monitor)).transpose()?;
        let delivery = self.ledger.read()?.request(id)?;
        if delivery.state != State::Purged {
            let holders = self.landing().vault_holders()?;
            let mut vault = Vec::from_iter(self.landing().originals(&delivery)?);
            vault.retain(|file| holders.other_holders(file, &change.deliveries).is_empty());
            self.ledger.write(|transaction| {
                if matches!(delivery.state, State::Pending | State::Approved) {
                    self.landing().give_up_staged(transaction, &delivery)?;
                }
                let history = transaction.history(id)?;
                let dossiers = Vec::from_iter(history.iter().filter_map(|recorded| recorded.entry.event.dossier()));
                let mut annexes = transaction.annexes_of(id)?;
                annexes.retain(|annex| !dossiers.contains(annex));
                transaction.append(Entry::about(&delivery, Event::Purged { by }))?;
                let erasure = Erasure { by: Some(by), annexes, vault, replaced: Vec::new() };
                transaction.append(Entry::about(&delivery, Event::Erased(erasure)))
            })?;
        }
        self.landing().erase_strays(&delivery)?;
        self.landing().discard_staged(id)
    }

    /// Every file of the table that no snapshot reads, with all earlier metadata and whatever a bucket keeps of them.
    fn delete_unread(&self, table: &TableName) -> Result<()> {
        if let Some(mut turn) = self.lakehouse.turn(table, &self.ledger, &self.monitor)? {
            let listing = turn.table.list()?;
            let spared = Spared { has_versions: false, ..self.landing().spared(table)? };
            let garbage = self.garbage(&mut turn, listing, &spared)?;
            turn.delete(garbage.keys())?;
        }
        self.site().layout.locks().confirm()?;
        self.lakehouse.erase_old_versions(table)
    }
}
