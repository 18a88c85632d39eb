//! What the reviewers of a correction are told: its effect on main, and warnings about that effect.

use icelock_base::{Check, Finding, Report, Result, text};
use icelock_lakehouse::{Correction, Difference, Transactions};
use icelock_ledger::{Effect, ImportDossier, Kind, Request, RequestFilter, Session, State};
use icelock_site::{Mode, TableName};

use crate::Landing;
use crate::case::Case;

impl Landing<'_> {
    /// Puts each correction's effect and its warnings into the case, in place of any earlier ones.
    /// `corrections` has an entry for each of the request's tables.
    pub(crate) fn record_effects(
        &self,
        request: &Request,
        corrections: &[Option<&Correction>],
        case: &mut Case,
    ) -> Result<()> {
        case.report
            .checks
            .retain(|record| record.check != Check::Change);
        case.report
            .findings
            .retain(|finding| finding.check != Check::Change);
        for (position, (table, correction)) in request.tables().zip(corrections).enumerate() {
            let Some(Correction {
                effect, difference, ..
            }) = correction
            else {
                continue;
            };
            let mut warnings = Vec::new();
            warnings.extend(self.large_removal_warning(request, table, effect)?);
            warnings.extend(self.out_of_order_warning(request, table, effect)?);
            let mut own = Report::default();
            own.record_check(
                Check::Change,
                format!("{}: {effect}", effect.mode),
                warnings,
            );
            case.add_report(request, table, own);

            let (import, annexes) = case.part(position);
            import.effect = Some(effect.clone());
            annexes.difference = Some(difference.clone());
        }

        if corrections.len() > 1 {
            let tables = text::counted(corrections.len(), "table");
            let how = match self.lakehouse.transactions()? {
                Transactions::Offered => "in one transaction",
                Transactions::Missing => {
                    "one after another, since the catalog has no transactions: until the last, \
                     readers see its rows in some tables only, the referenced ones first"
                }
                Transactions::Unknown => {
                    "in one transaction if the catalog has those, which it does not say, or else \
                     one after another: until the last, readers then see its rows in some tables \
                     only, the referenced ones first"
                }
            };
            case.report.record_check(
                Check::Change,
                format!("{tables}, to be published {how}"),
                [],
            );
        }
        Ok(())
    }

    /// Returns the difference that a correction's reviewers were shown, or `None` if the ledger
    /// does not have one.
    pub(crate) fn stored_difference(&self, import: &ImportDossier) -> Result<Option<Difference>> {
        let Some(annex) = &import.difference else {
            return Ok(None);
        };
        let mut session = self.ledger.read()?;
        session.annex_unless_erased::<Difference>(annex)
    }

    /// Warns if the correction removes at least the share of rows that its feed's `warn_removed`
    /// gives.
    fn large_removal_warning(
        &self,
        request: &Request,
        table: &TableName,
        effect: &Effect,
    ) -> Result<Option<Finding>> {
        let Some(feed) = request
            .feed()
            .and_then(|name| self.site.feeds.get(name))
            .filter(|_| effect.removed > 0)
        else {
            return Ok(None);
        };
        let mut rows_in_scope = effect.removed + effect.changed + effect.unchanged;
        if effect.mode == Mode::Upsert {
            let main = self
                .lakehouse
                .find(table)?
                .and_then(|table| table.main_info());
            rows_in_scope = main
                .and_then(|main| main.total_rows)
                .unwrap_or(rows_in_scope);
        }
        let percent = effect.removed as f64 * 100.0 / rows_in_scope.max(1) as f64;
        if percent < f64::from(feed.warn_removed) {
            return Ok(None);
        }

        let removed = text::thousands(effect.removed);
        let scope = text::counted(rows_in_scope, "row");
        let place = if effect.mode == Mode::ReplacePartitions {
            "the partitions that it replaces"
        } else {
            "the table"
        };
        let problem = format!(
            "it removes {removed} of the {scope} in {place} ({})",
            text::percent(percent)
        );
        let hint = if effect.mode == Mode::Upsert {
            "make sure that the sender means to delete them"
        } else {
            "make sure that the extract is complete"
        };
        Ok(Some(Finding::warning(Check::Change, problem).hint(hint)))
    }

    /// Warns if the correction overwrites rows of a published delivery that has a higher sequence
    /// number.
    fn out_of_order_warning(
        &self,
        request: &Request,
        table: &TableName,
        effect: &Effect,
    ) -> Result<Option<Finding>> {
        let mut session = self.ledger.read()?;
        let (Some(feed), Some(sequence)) = (request.feed(), request.sequence()) else {
            return Ok(None);
        };

        let last_published =
            session.last_sequence(Kind::Import, feed, &[State::Published], u64::MAX)?;
        let is_newest = last_published.is_none_or(|last| last < sequence);
        let changes_nothing = effect.added + effect.changed + effect.removed == 0;
        if is_newest || changes_nothing {
            return Ok(None);
        }

        let filter = RequestFilter {
            kind: Some(Kind::Import),
            channel: Some(feed.clone()),
            state: Some(State::Published),
            ..RequestFilter::default()
        };
        let mut overwritten = Vec::new();
        for other in session.requests(&filter)? {
            if other.sequence() > Some(sequence)
                && overwrites(&mut session, effect, &other.for_table(table))?
            {
                overwritten.push(format!(
                    "{} (sequence {})",
                    other.id,
                    text::or_blank(other.sequence())
                ));
            }
        }
        if overwritten.is_empty() {
            return Ok(None);
        }

        let problem = format!(
            "sequence {sequence} is older than what it overwrites: {}",
            text::clipped(&text::list(overwritten))
        );
        Ok(Some(Finding::warning(Check::Change, problem).hint(
            "reject it, unless the older rows are meant to come back",
        )))
    }
}

/// Returns whether a correction with this effect overwrites anything that the delivery `newer`
/// sent.
fn overwrites(session: &mut Session<'_>, effect: &Effect, newer: &Request) -> Result<bool> {
    let dossier = session.dossier(newer)?;

    let adds_to_replaced_rows = effect.mode != Mode::Upsert && effect.added > 0;
    let touches = |origin: &String| {
        effect.overwrites.contains_key(origin)
            || (adds_to_replaced_rows && effect.repeats.contains_key(origin))
    };
    if effect.mode == Mode::Replace || touches(&newer.id.to_string()) {
        return Ok(true);
    }

    // A row that the newer delivery only repeated keeps its older origin, but that delivery sent it
    // all the same.
    let newer_effect = dossier.import().and_then(|import| import.effect.as_ref());
    Ok(newer_effect.is_some_and(|newer_effect| newer_effect.repeats.keys().any(touches)))
}
