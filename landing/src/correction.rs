//! What the reviewers of a correction are told.

use icelock_base::{Check, Finding, Result, text};
use icelock_lakehouse::Correction;
use icelock_ledger::{Effect, Kind, Request, RequestFilter, State};
use icelock_site::Mode;

use crate::Landing;
use crate::case::Case;

impl Landing<'_> {
    /// Puts its effect into the case, in place of any earlier one.
    pub(crate) fn record_effect(&self, request: &Request, correction: &Correction, case: &mut Case) -> Result<()> {
        let effect = &correction.effect;
        case.report.checks.retain(|record| record.check != Check::Change);
        case.report.findings.retain(|finding| finding.check != Check::Change);
        let warnings = self.much_removed(request, effect).into_iter().chain(self.out_of_order(request, effect)?);
        case.report.record_check(Check::Change, format!("{}: {effect}", effect.mode), warnings);
        (case.import.effect, case.difference) = (Some(effect.clone()), Some(correction.difference.clone()));
        Ok(())
    }

    fn much_removed(&self, request: &Request, effect: &Effect) -> Option<Finding> {
        let limit = self.site.feeds.get(request.feed()?)?.warn_removed;
        let scope = effect.removed + effect.changed + effect.unchanged;
        let share = effect.removed as f64 * 100.0 / scope.max(1) as f64;
        (effect.removed > 0 && share >= limit.into()).then(|| {
            let place = if effect.mode == Mode::Replace { "the table" } else { "the partitions that it replaces" };
            let (removed, scope) = (text::thousands(effect.removed), text::counted(scope, "row"));
            Finding::warning(
                Check::Change,
                format!("it removes {removed} of the {scope} in {place} ({})", text::percent(share)),
            )
            .hint("make sure that the extract is complete")
        })
    }

    /// A row that a newer delivery only repeated has an older origin, and is that delivery's word all the same.
    fn out_of_order(&self, request: &Request, effect: &Effect) -> Result<Option<Finding>> {
        let (Some(feed), Some(sequence), mut session) = (request.feed(), request.sequence(), self.ledger.read()?)
        else {
            return Ok(None);
        };
        let is_newest = session.last_sequence(Kind::Import, feed, &[State::Published], u64::MAX)? < Some(sequence);
        if is_newest || effect.added + effect.changed + effect.removed == 0 {
            return Ok(None);
        }
        let filter = RequestFilter {
            kind: Some(Kind::Import),
            channel: Some(feed.clone()),
            state: Some(State::Published),
            ..RequestFilter::default()
        };
        let adds_beside = effect.mode != Mode::Upsert && effect.added > 0;
        let touches = |origin: &String| {
            effect.overwrites.contains_key(origin) || (adds_beside && effect.repeats.contains_key(origin))
        };
        let mut overwritten = Vec::new();
        for newer in session.requests(&filter)?.into_iter().filter(|other| other.sequence() > Some(sequence)) {
            let repeated =
                session.dossier(&newer)?.import().and_then(|import| import.effect.clone()).map(|effect| effect.repeats);
            if effect.mode == Mode::Replace
                || touches(&newer.id.to_string())
                || repeated.is_some_and(|repeated| repeated.keys().any(touches))
            {
                overwritten.push(format!("{} (sequence {})", newer.id, text::or_blank(newer.sequence())));
            }
        }
        Ok((!overwritten.is_empty()).then(|| {
            Finding::warning(
                Check::Change,
                format!(
                    "sequence {sequence} is older than what it overwrites: {}",
                    text::clipped(&text::list(overwritten))
                ),
            )
            .hint("reject it, unless the older rows are meant to come back")
        }))
    }
}
