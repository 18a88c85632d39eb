//! Changes that follow from an edit of the configuration: to a table's columns, partitioning or labels, and to policy.

use std::collections::BTreeMap;

use icelock_lakehouse::{Design, Labels, Step, Table, Turn};
use icelock_ledger::{Action, Approved, ChangeDossier, Entry, Event, Point, State};
use icelock_site::{Site, TableName};
use icelock_trust::{Error, Result, text};

use super::{Plan, warning};
use crate::{Gate, policy};

const EDITED_AGAIN: &str = "the configuration was edited again";

impl Gate {
    /// Opens the changes that the configuration calls for, and ends those that it no longer does.
    /// One table's fault does not hold up the others.
    pub fn follow_configuration(&self) -> Result<()> {
        self.begin_writing()?;
        let _asking = self.site().layout.lock("changes")?;
        // A service that has kept its last good configuration must not undo what another process did under a newer one.
        if self.broken.is_some() || !self.site().has_same_access() || !self.is_current() {
            return Ok(());
        }
        let tables = Vec::from_iter(self.configuration.feeds.designs.keys().map(|name| self.follow_feed(name)));
        self.keep_asking(Action::Policy, None, self.plan_policy())?;
        tables.into_iter().collect()
    }

    fn follow_feed(&self, name: &TableName) -> Result<()> {
        let design = self.configuration.feeds.design(name)?;
        let Some(mut table) = self.lakehouse.find(name)?.filter(|table| !table.is_unused()) else {
            return self.keep_asking(Action::Alter, Some(name), None);
        };

        if self.description(design, &table).is_some() {
            let mut turn = self.lakehouse.turn_for(name, &self.ledger, &self.monitor)?;
            // A label that another process has just lowered must not be put back by this one.
            if !self.configuration.is_overtaken(&self.ledger)? && self.description(design, &turn.table).is_some() {
                turn.commit(|table| {
                    Ok(self.description(design, table).unwrap_or_default().recorded_as([Entry::new(Event::Described)]))
                })?;
            }
            table = turn.table;
        }
        let plan = self.plan_alteration(&table);
        self.keep_asking(Action::Alter, Some(name), plan.as_ref().ok().and_then(Clone::clone)).and(plan.map(drop))
    }

    /// What needs no review: descriptions and properties or, while the columns differ, at least the labels that are raised.
    fn description(&self, design: &Design, table: &Table) -> Option<Step> {
        let kept = match design.evolution(table) {
            Ok(evolution) if evolution.points.is_empty() => return (!evolution.is_empty()).then(|| evolution.step()),
            other => other.map(|evolution| evolution.kept).unwrap_or_default(),
        };
        let mut labels =
            Labels { table: self.site().feeds_of(&table.name).next()?.label.clone(), columns: BTreeMap::new() };
        for (column, label) in self.configuration.feeds.classified.get(&table.name)? {
            for name in kept.get(column).into_iter().chain([column]) {
                labels
                    .columns
                    .entry(name.clone())
                    .and_modify(|highest| *highest = highest.join(label))
                    .or_insert(label.clone());
            }
        }
        table.labelled(&labels)
    }

    /// What was rejected is not asked for again by itself.
    fn keep_asking(&self, action: Action, table: Option<&TableName>, plan: Option<Plan>) -> Result<()> {
        let last = self.ledger.read()?.changes(action, table)?.pop();
        let asked = last.as_ref().map(|last| self.ledger.read()?.dossier(last)).transpose()?;
        let asks = |change: &ChangeDossier| {
            (Vec::from_iter(change.points.iter().map(|point| point.text.clone())), change.configuration_wanted)
        };
        let is_same = asked.as_ref().and_then(|dossier| dossier.change()).map(asks)
            == plan.as_ref().map(|plan| asks(&plan.change));
        match last {
            Some(last)
                if last.state == State::Approved
                    || (is_same && matches!(last.state, State::Pending | State::Rejected)) =>
            {
                return Ok(());
            }
            Some(last) if last.state == State::Pending => {
                let Some(_ours) = self.site().layout.try_lock(&last.id.to_string())? else { return Ok(()) };
                self.overtake(&last, EDITED_AGAIN, None)?;
            }
            _ => {}
        }
        let is_overtaken = self.configuration.is_overtaken(&self.ledger)?;
        plan.filter(|_| !is_overtaken).map_or(Ok(()), |plan| self.open_change(plan, None).map(drop))
    }

    /// `None` if there is nothing for a reviewer to decide.
    pub(super) fn plan_alteration(&self, table: &Table) -> Result<Option<Plan>> {
        let (name, feeds, scheme) = (&table.name, &self.configuration.feeds, &self.site().labels);
        feeds.design(name)?;
        let ((design, wanted), last) = (&feeds.wanted[name], self.ledger.read()?.last_commit(name)?);
        let (evolution, mut plan) =
            (design.evolution(table)?, self.plan_for(Action::Alter, name, ChangeDossier::default())?);
        let points = &mut plan.change.points;
        points.extend(evolution.points.iter().cloned());
        if let Some(last) = last {
            points.extend(
                (!scheme.covers(&wanted.table, &last.label))
                    .then(|| Point::new(format!("lower the table's label from {} to {}", last.label, wanted.table))),
            );
            for (column, was) in &last.classified {
                let Some((column, _)) = evolution.kept.iter().find(|(_, stored)| *stored == column) else {
                    plan.label = plan.label.join(&scheme.highest([was]));
                    continue;
                };
                let now = wanted.columns.get(column).cloned().unwrap_or_else(|| scheme.lowest());
                if !scheme.covers(&now, was) {
                    points.push(Point::new(format!("lower the classification of {column} from {was} to {now}")));
                    plan.label = plan.label.join(&scheme.highest([was]));
                }
            }
        }
        let breaking = text::list(plan.change.points.iter().filter(|point| point.breaks).map(|point| &point.text));
        plan.warnings
            .extend((!breaking.is_empty()).then(|| warning(format!("queries that read {name} may break: {breaking}"))));
        if !evolution.dropped.is_empty() {
            let dropped = warning(format!(
                "the values of {} are lost to main, and releases that read them can no longer protect later ones",
                text::list(&evolution.dropped)
            ));
            plan.warnings
                .push(dropped.hint("to rename a column instead, give the new name `id: OLD_NAME` in the contract"));
        }
        if !evolution.points.is_empty() {
            let wanted = self.configuration.wanted.as_ref();
            let is_mended = wanted.is_some_and(|wanted| self.exporter_under(wanted).broken_by_change(name).is_empty());
            let hint = if is_mended {
                "approve its edit too, which waits as a change of policy"
            } else {
                "have it edited first"
            };
            for cause in self.exporter().broken_by_change(name) {
                plan.warnings.push(warning(format!("a metric file would break: {cause}")).hint(hint));
            }
        }
        Ok(Some(plan).filter(|plan| !plan.change.points.is_empty()))
    }

    pub(super) fn alter(&self, mut turn: Turn<'_>, approved: &Approved, change: &ChangeDossier) -> Result<()> {
        if !self
            .plan_alteration(&turn.table)
            .is_ok_and(|plan| plan.is_some_and(|plan| plan.change.points == change.points))
        {
            return self.overtake(approved.request(), EDITED_AGAIN, None);
        }
        let (design, _) = &self.configuration.feeds.wanted[&turn.table.name];
        turn.commit(|table| {
            Ok(design.evolution(table)?.step().recorded_as([Entry::about(approved.request(), Event::Published)]))
        })
    }

    fn plan_policy(&self) -> Option<Plan> {
        let awaiting = self.configuration.awaiting.as_ref()?;
        let (diff, file_labels) = self.diff(&awaiting.approved, &self.configuration.wanted.as_ref()?.site);
        let change = ChangeDossier {
            points: awaiting.widenings.clone(),
            diff,
            file_labels,
            configuration_wanted: Some(self.site().written_digest()),
            ..ChangeDossier::default()
        };
        Some(Plan {
            action: Action::Policy,
            table: None,
            feed: None,
            label: self.site().labels.lowest(),
            change,
            warnings: Vec::new(),
        })
    }

    pub(super) fn put_in_force(&self, approved: &Approved, change: &ChangeDossier) -> Result<()> {
        let written = Site::load(&self.site().layout)?;
        if Some(written.digest) != change.configuration_wanted {
            return self.overtake(approved.request(), EDITED_AGAIN, None);
        }
        let written = policy::approved(written, &mut self.ledger.read()?)?;
        let configured = Entry::configured(&written, &self.vault)?;
        self.ledger.write(|transaction| {
            if transaction.configuration_in_force()? != Some(self.site().digest) {
                return Err(
                    Error::fault("the configuration changed while this was under way").hint("run the command again")
                );
            }
            transaction.append(Entry::about(approved.request(), Event::Published))?;
            transaction.append(configured)
        })
    }
}
