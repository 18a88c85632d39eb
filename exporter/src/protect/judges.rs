//! The rules that a figure is held to, each with the tally of the rows that it needs.

use std::collections::BTreeMap;

use icelock_disclosure::{Breach, Counted, Judge};

use super::{Fate, Groups};
use crate::inquiry::{Figure, Inquiry, Measure};

impl Groups {
    /// Of one figure, as if no other had ever left.
    pub(super) fn fate_alone(&self, inquiry: &Inquiry, figure: &Figure, cell: &[u32]) -> Fate {
        for measure in &figure.measures {
            let contributing = self.narrowed(cell, &measure.contributes);
            let of_count = self.judge_of_count(inquiry, measure);
            let is_uncounted =
                |counted: &[Counted]| contributing.iter().all(|group| counted[*group as usize] == Counted::No);
            if contributing.is_empty() || of_count.and_then(|judge| judge.counted).is_some_and(is_uncounted) {
                return Fate::Empty;
            }
            let breach = |judge: Judge<'_>| judge.breach(contributing.iter().copied()).0;
            if let Some(breach) = [Some(self.judge_of_units(inquiry)), self.judge_of_values(inquiry, measure)]
                .into_iter()
                .flatten()
                .find_map(breach)
            {
                return Fate::Fails(breach);
            }
            if let Some(Breach::Few { units }) = self.judge_of_distinct(inquiry, measure).and_then(breach) {
                return Fate::FewValues(units);
            }
            let group = self.narrowed(cell, group_of(measure));
            if let Some(breach) = of_count.and_then(|judge| judge.breach(group.into_iter()).0) {
                return Fate::Fails(breach);
            }
        }
        Fate::Leaves
    }

    /// The threshold.
    pub(super) fn judge_of_units(&self, inquiry: &Inquiry) -> Judge<'_> {
        Judge {
            rules: inquiry.rules.threshold_only(),
            shares: &self.shares[&(inquiry.unit.clone(), None)],
            counted: None,
        }
    }

    /// For a sum or an average: all the rules.
    pub(super) fn judge_of_values(&self, inquiry: &Inquiry, measure: &Measure) -> Option<Judge<'_>> {
        let shares = &self.shares[&(inquiry.unit.clone(), Some(measure.value.clone()?))];
        Some(Judge { rules: inquiry.rules, shares, counted: None })
    }

    /// For a distinct count: the threshold, with each value as a unit.
    pub(super) fn judge_of_distinct(&self, inquiry: &Inquiry, measure: &Measure) -> Option<Judge<'_>> {
        let shares = &self.shares[&(Some(measure.distinct.clone()?), None)];
        Some(Judge { rules: inquiry.rules.threshold_only(), shares, counted: None })
    }

    /// For a count with a filter, and for a flag: the threshold, on those whom it counts and on the rest of their
    /// group.
    pub(super) fn judge_of_count(&self, inquiry: &Inquiry, measure: &Measure) -> Option<Judge<'_>> {
        let counted = self.counted_by(measure).filter(|_| inquiry.rules.min_units > 1)?;
        Some(Judge { counted: Some(counted), ..self.judge_of_units(inquiry) })
    }

    /// For each group, what its rows are to a count with a filter, or to a flag.
    pub(super) fn counted_by(&self, measure: &Measure) -> Option<&[Counted]> {
        self.counted.get(measure.counted().or(measure.value.as_ref())?).map(Vec::as_slice)
    }

    /// Works that out for each such measure.
    pub(super) fn sort_counted<'m>(&mut self, measures: impl Iterator<Item = &'m Measure>) {
        let groups = 0..self.rows.len() as u32;
        let mut all = BTreeMap::new();
        for measure in measures {
            if let Some(condition) = measure.counted().filter(|condition| !all.contains_key(*condition)) {
                let meets = self.meets(condition);
                // To count a column that always has a value is to count the rows.
                if is_of_a_column(condition) && groups.clone().all(&meets) {
                    continue;
                }
                let sort = |group| if meets(group) { Counted::Yes } else { Counted::No };
                all.insert(condition.clone(), groups.clone().map(sort).collect());
            } else if let Some((value, [ones, zeros])) = measure.value.as_ref().zip(measure.ones_and_zeros()) {
                let (is_one, is_zero) = (self.meets(&ones), self.meets(&zeros));
                let sort = |group| match (is_one(group), is_zero(group)) {
                    (true, _) => Counted::Yes,
                    (_, true) => Counted::No,
                    _ => Counted::Neither,
                };
                all.entry(value.clone()).or_insert_with(|| groups.clone().map(sort).collect());
            }
        }
        self.counted = all;
    }
}

/// Which rows of a cell are the group of which a count with a filter, or a flag, tells a share.
pub(super) fn group_of(measure: &Measure) -> &Option<String> {
    if measure.counted().is_some() { &None } else { &measure.contributes }
}

fn is_of_a_column(condition: &str) -> bool {
    let Some(value) = condition.strip_prefix('(').and_then(|rest| rest.strip_suffix(") IS NOT NULL")) else {
        return false;
    };
    match value.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
        Some(name) => !name.contains('"'),
        None => value.chars().all(|c| c.is_alphanumeric() || c == '_'),
    }
}
