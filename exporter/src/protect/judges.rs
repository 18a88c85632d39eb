//! The rules for a single figure. A [`Judge`] pairs some of those rules with the tally of the rows
//! that they need.

use std::collections::BTreeMap;

use icelock_disclosure::{Breach, Counted, Judge};

use super::{FigureOutcome, Groups};
use crate::inquiry::{Figure, Inquiry, Measure};

impl Groups {
    /// Checks one figure of a cell, as if no other figure had ever left. Each of its measures must
    /// pass.
    pub(super) fn check_alone(
        &self,
        inquiry: &Inquiry,
        figure: &Figure,
        cell: &[u32],
    ) -> FigureOutcome {
        for measure in &figure.measures {
            let outcome = self.check_measure(inquiry, measure, cell);
            if !outcome.is_released() {
                return outcome;
            }
        }
        FigureOutcome::Released
    }

    fn check_measure(&self, inquiry: &Inquiry, measure: &Measure, cell: &[u32]) -> FigureOutcome {
        let contributing = self.narrow(cell, &measure.contributes);
        if contributing.is_empty() {
            return FigureOutcome::Empty;
        }

        // A flag that is zero in every row is like a count of no rows.
        let count_judge = self.judge_of_count(inquiry, measure);
        if let Some(Judge {
            counted: Some(counted),
            ..
        }) = count_judge
            && contributing
                .iter()
                .all(|group| counted[*group as usize] == Counted::No)
        {
            return FigureOutcome::Empty;
        }

        let values_judge = self.judge_of_values(inquiry, measure);
        if let Some(breach) = find_breach(self.judge_of_units(inquiry), &contributing) {
            return FigureOutcome::Sensitive(breach);
        }
        if let Some(judge) = values_judge
            && let Some(breach) = find_breach(judge, &contributing)
        {
            return FigureOutcome::Sensitive(breach);
        }
        if let Some(judge) = self.judge_of_distinct(inquiry, measure)
            && let Some(Breach::Few { units }) = find_breach(judge, &contributing)
        {
            return FigureOutcome::FewValues(units);
        }
        if let Some(judge) = count_judge
            && let Some(breach) = find_breach(judge, &self.narrow(cell, population_of(measure)))
        {
            return FigureOutcome::Sensitive(breach);
        }
        FigureOutcome::Released
    }

    /// Returns the judge that applies the threshold to the units that contribute.
    pub(super) fn judge_of_units(&self, inquiry: &Inquiry) -> Judge<'_> {
        Judge {
            rules: inquiry.rules.threshold_only(),
            shares: &self.shares[&(inquiry.unit.clone(), None)],
            counted: None,
        }
    }

    /// Returns, for a sum or an average, the judge that applies all the rules to its values.
    pub(super) fn judge_of_values(
        &self,
        inquiry: &Inquiry,
        measure: &Measure,
    ) -> Option<Judge<'_>> {
        let value = measure.value.clone()?;
        let shares = &self.shares[&(inquiry.unit.clone(), Some(value))];
        Some(Judge {
            rules: inquiry.rules,
            shares,
            counted: None,
        })
    }

    /// Returns, for a distinct count, the judge that applies the threshold with each value as a
    /// unit.
    pub(super) fn judge_of_distinct(
        &self,
        inquiry: &Inquiry,
        measure: &Measure,
    ) -> Option<Judge<'_>> {
        let value = measure.distinct.clone()?;
        let shares = &self.shares[&(Some(value), None)];
        Some(Judge {
            rules: inquiry.rules.threshold_only(),
            shares,
            counted: None,
        })
    }

    /// Returns, for a count with a filter or for a flag, the judge that applies the threshold both
    /// to the units that are counted and to the rest of their population.
    pub(super) fn judge_of_count(&self, inquiry: &Inquiry, measure: &Measure) -> Option<Judge<'_>> {
        if inquiry.rules.min_units <= 1 {
            return None;
        }
        let counted = self.counted_by(measure)?;
        Some(Judge {
            counted: Some(counted),
            ..self.judge_of_units(inquiry)
        })
    }

    /// Returns, for a count with a filter or for a flag, whether it counts each group.
    pub(super) fn counted_by(&self, measure: &Measure) -> Option<&[Counted]> {
        let sql = measure.count_condition().or(measure.value.as_ref())?;
        self.counted.get(sql).map(Vec::as_slice)
    }

    /// Works out what [`Groups::counted_by`] returns for each of these measures.
    pub(super) fn classify_counted<'m>(&mut self, measures: impl Iterator<Item = &'m Measure>) {
        let mut counted = BTreeMap::<String, Vec<Counted>>::new();
        for measure in measures {
            if let Some(condition) = measure.count_condition()
                && !counted.contains_key(condition)
            {
                if let Some(classes) = self.counted_by_condition(condition) {
                    counted.insert(condition.clone(), classes);
                }
            } else if let Some(value) = &measure.value
                && let Some([ones, zeros]) = measure.flag_conditions()
            {
                counted
                    .entry(value.clone())
                    .or_insert_with(|| self.counted_by_flag(&ones, &zeros));
            }
        }
        self.counted = counted;
    }

    /// Returns whether each group meets a count's condition, or `None` if the count is really one
    /// of all the rows.
    fn counted_by_condition(&self, condition: &str) -> Option<Vec<Counted>> {
        let groups = 0..self.rows.len() as u32;
        let meets = self.meets(condition);

        // To count a column that always has a value is to count the rows.
        if is_not_null_test_of_column(condition) && groups.clone().all(&meets) {
            return None;
        }
        Some(
            groups
                .map(|group| {
                    if meets(group) {
                        Counted::Yes
                    } else {
                        Counted::No
                    }
                })
                .collect(),
        )
    }

    /// Returns whether a flag is one, zero or neither in each group, given the conditions for one
    /// and for zero.
    fn counted_by_flag(&self, ones: &str, zeros: &str) -> Vec<Counted> {
        let is_one = self.meets(ones);
        let is_zero = self.meets(zeros);
        let classify = |group: u32| {
            if is_one(group) {
                Counted::Yes
            } else if is_zero(group) {
                Counted::No
            } else {
                Counted::Neither
            }
        };
        (0..self.rows.len() as u32).map(classify).collect()
    }
}

/// Returns the rule that a set of groups breaks, if any.
pub(super) fn find_breach(judge: Judge<'_>, groups: &[u32]) -> Option<Breach> {
    let (breach, _steps) = judge.breach(groups.iter().copied());
    breach
}

/// Returns the condition for a measure's population: those rows of a cell of which it reveals a
/// share. That is all the rows for a count with a filter, and the rows that have a value for a
/// flag.
pub(super) fn population_of(measure: &Measure) -> &Option<String> {
    if measure.count_condition().is_some() {
        &None
    } else {
        &measure.contributes
    }
}

/// Returns whether a condition is `(COLUMN) IS NOT NULL`, for a plain column and not some other
/// expression.
fn is_not_null_test_of_column(condition: &str) -> bool {
    let Some(value) = condition
        .strip_prefix('(')
        .and_then(|rest| rest.strip_suffix(") IS NOT NULL"))
    else {
        return false;
    };
    match value
        .strip_prefix('"')
        .and_then(|rest| rest.strip_suffix('"'))
    {
        Some(name) => !name.contains('"'),
        None => value.chars().all(|c| c.is_alphanumeric() || c == '_'),
    }
}
