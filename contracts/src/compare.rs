//! Finds what a new version of a contract lets through that an older version did not. Whatever
//! cannot be shown to be at least as strict counts as weaker.

use icelock_base::Severity;
use icelock_trust::LabelScheme;

use crate::column::Test;
use crate::quality::Expectation;
use crate::{Column, Contract, Measure, QualityRule, Shape, ValueSet};

/// One way in which a contract has become weaker.
pub struct Weakening {
    pub text: String,
    /// The classifications, in both versions, of the column that the text may quote. The text is as
    /// sensitive as it.
    pub classifications: Vec<String>,
}

impl Contract {
    /// Describes each way in which this contract is weaker than `before`. Changes to which columns
    /// there are, or to their types, are left out, because the table has its own review for those.
    pub fn weaker_than(&self, before: &Self, scheme: &LabelScheme) -> Vec<Weakening> {
        let mut weakenings = Vec::new();
        // These texts quote no column's constraints, so they need no classification.
        let mut unclassified = Vec::new();

        for (new, old) in pair_columns(&self.columns, &before.columns) {
            let now = scheme.highest(&new.classifications);
            let was = scheme.highest(&old.classifications);
            if !now.covers(&was) {
                unclassified.push(format!(
                    "the classification of {} goes from {was} to {now}",
                    old.name
                ));
            }

            let classifications = [&new.classifications[..], &old.classifications].concat();
            for text in column_weakenings(new, old) {
                weakenings.push(Weakening {
                    text,
                    classifications: classifications.clone(),
                });
            }
        }
        unclassified.extend(self.table_weakenings(before));

        for text in unclassified {
            weakenings.push(Weakening {
                text,
                classifications: Vec::new(),
            });
        }
        weakenings
    }

    /// Describes the weakenings that are not about the definition of one column.
    fn table_weakenings(&self, before: &Self) -> Vec<String> {
        let mut texts = Vec::new();
        for old in &before.quality {
            if !self
                .quality
                .iter()
                .any(|new| new.implies(self, old, before))
            {
                texts.push(format!("the rule {} is weaker, or gone", old.name));
            }
        }

        if !before
            .reading
            .trailer_patterns
            .iter()
            .all(|pattern| self.has_trailer_pattern(&pattern.written))
        {
            texts.push("its trailer pattern is another, or gone".to_owned());
        }
        if !before.primary_key.is_empty()
            && self.names(&self.primary_key) != before.names(&before.primary_key)
        {
            texts.push("the primary key is another, or gone".to_owned());
        }
        if !self.has_same_relationships(before) {
            texts.push("its relationships are others".to_owned());
        }
        if before.uses_json_schema() && self.source.digest != before.source.digest {
            texts.push("its JSON Schema is another, and two cannot be compared".to_owned());
        }
        texts
    }

    fn has_trailer_pattern(&self, written: &str) -> bool {
        self.reading
            .trailer_patterns
            .iter()
            .any(|pattern| pattern.written == written)
    }

    fn has_same_relationships(&self, before: &Self) -> bool {
        if self.relationships.len() != before.relationships.len() {
            return false;
        }
        self.relationships
            .iter()
            .zip(&before.relationships)
            .all(|(new, old)| {
                self.names(&new.columns) == before.names(&old.columns)
                    && new.target == old.target
                    && new.target_columns == old.target_columns
                    && (new.severity == old.severity || new.severity == Severity::Error)
            })
    }

    /// Returns whether a JSON Schema applies to the whole record or to any column.
    fn uses_json_schema(&self) -> bool {
        let mut constraints = self
            .columns
            .iter()
            .flat_map(Column::self_and_descendants)
            .flat_map(|column| &column.constraints);
        self.record_schema.is_some()
            || constraints.any(|constraint| matches!(constraint.test, Test::Fits(_)))
    }
}

/// Pairs each old column with every new one that could be taken for it. Each pair has the new
/// column first.
fn pair_columns<'a>(
    new_columns: &'a [Column],
    old_columns: &'a [Column],
) -> Vec<(&'a Column, &'a Column)> {
    // A list's element may have any name.
    if let ([new], [old]) = (new_columns, old_columns) {
        return vec![(new, old)];
    }

    let mut pairs = Vec::new();
    for old in old_columns {
        for new in new_columns {
            let has_same_id = new.id.is_some() && new.id == old.id;
            let new_names = [Some(&new.name), new.id.as_ref(), new.physical_name.as_ref()];
            if has_same_id || new_names.contains(&Some(&old.name)) {
                pairs.push((new, old));
            }
        }
    }
    pairs
}

/// Describes each way in which a column, or a field that is nested in it, has become weaker.
fn column_weakenings(new: &Column, old: &Column) -> Vec<String> {
    let mut texts = Vec::new();
    if old.required && !new.required {
        texts.push(format!("{} is no longer required", old.name));
    }
    if old.unique && !new.unique {
        texts.push(format!("{} is no longer unique", old.name));
    }
    for constraint in &old.constraints {
        if !new
            .constraints
            .iter()
            .any(|candidate| implies(&candidate.test, &constraint.test))
        {
            texts.push(format!(
                "{} may now have a value that {}",
                old.name, constraint.breach
            ));
        }
    }
    if old.shape != Shape::default() && new.shape != old.shape {
        texts.push(format!("the rules on what {} holds are others", old.name));
    }

    for (new_child, old_child) in pair_columns(&new.children, &old.children) {
        texts.extend(column_weakenings(new_child, old_child));
    }
    texts
}

/// Returns whether every value that passes the `new` test is known to pass the `old` one.
fn implies(new: &Test, old: &Test) -> bool {
    match (new, old) {
        (Test::AtLeast(new) | Test::Above(new), Test::AtLeast(old))
        | (Test::Above(new), Test::Above(old)) => new.as_cell() >= old.as_cell(),
        (Test::AtMost(new) | Test::Below(new), Test::AtMost(old))
        | (Test::Below(new), Test::Below(old)) => new.as_cell() <= old.as_cell(),
        (Test::AtLeast(new), Test::Above(old)) => new.as_cell() > old.as_cell(),
        (Test::AtMost(new), Test::Below(old)) => new.as_cell() < old.as_cell(),
        (Test::MultipleOf(new), Test::MultipleOf(old)) => new.checked_rem(*old) == Some(0),
        (
            Test::FloatMultipleOf { step, places },
            Test::FloatMultipleOf {
                step: old,
                places: before,
            },
        ) => places == before && step.checked_rem(*old) == Some(0),
        (Test::MinLength(new), Test::MinLength(old)) => new >= old,
        (Test::MaxLength(new), Test::MaxLength(old)) => new <= old,
        (Test::Matches(new), Test::Matches(old)) => new == old,
        (Test::InFormat(new), Test::InFormat(old)) => new == old,
        (Test::OneOf(new), Test::OneOf(old)) => new.is_subset(old),
        // `table_weakenings` reports any change to a contract that uses a JSON Schema.
        (Test::Fits(_), Test::Fits(_)) => true,
        _ => false,
    }
}

impl QualityRule {
    /// Returns whether this rule of `contract` is known to be at least as strict as the rule `old`
    /// of `old_contract`.
    fn implies(&self, contract: &Contract, old: &Self, old_contract: &Contract) -> bool {
        let is_as_severe = self.severity == Severity::Error || old.severity == Severity::Warning;
        self.measures_as_much_as(contract, old, old_contract)
            && self.in_percent == old.in_percent
            && is_as_severe
            && self.accepts_no_more_than(old)
    }

    /// Returns whether this rule measures the same as `old`, or something that is stricter.
    fn measures_as_much_as(
        &self,
        contract: &Contract,
        old: &Self,
        old_contract: &Contract,
    ) -> bool {
        let same_columns =
            |new: &[usize], old: &[usize]| contract.names(new) == old_contract.names(old);
        // A rule that counts more rows as bad is stricter only if fewer of them are better.
        // Otherwise the two lists must be equal.
        let fewer_is_better = old.expectations.iter().all(|expectation| {
            matches!(
                expectation,
                Expectation::Be(0.0) | Expectation::Below(_) | Expectation::AtMost(_)
            )
        });
        let is_within = |inner: &ValueSet, outer: &ValueSet| {
            inner.is_subset(outer) && (fewer_is_better || outer.is_subset(inner))
        };

        match (&self.measure, &old.measure) {
            (Measure::RowCount, Measure::RowCount) => true,
            (Measure::Nulls { column }, Measure::Nulls { column: old_column }) => {
                same_columns(&[*column], &[*old_column])
            }
            (
                Measure::Missing { column, values },
                Measure::Missing {
                    column: old_column,
                    values: old_values,
                },
            ) => same_columns(&[*column], &[*old_column]) && is_within(old_values, values),
            (
                Measure::Invalid {
                    column,
                    valid,
                    pattern,
                },
                Measure::Invalid {
                    column: old_column,
                    valid: old_valid,
                    pattern: old_pattern,
                },
            ) => {
                let list_is_as_strict = match (valid, old_valid) {
                    (Some(valid), Some(old_valid)) => is_within(valid, old_valid),
                    (None, None) => true,
                    (Some(_), None) | (None, Some(_)) => false,
                };
                same_columns(&[*column], &[*old_column])
                    && list_is_as_strict
                    && pattern == old_pattern
            }
            (
                Measure::Duplicates { columns },
                Measure::Duplicates {
                    columns: old_columns,
                },
            ) => same_columns(columns, old_columns),
            (Measure::Sql { query: text }, Measure::Sql { query: old_text })
            | (
                Measure::Text { description: text },
                Measure::Text {
                    description: old_text,
                },
            ) => text == old_text && self.column == old.column,
            _ => false,
        }
    }

    /// Returns whether `old` accepts every measured number that this rule accepts.
    fn accepts_no_more_than(&self, old: &Self) -> bool {
        // Both rules accept whole intervals between their bounds, so it is enough to try the bounds
        // and their neighbours.
        let bounds = self
            .expectations
            .iter()
            .chain(&old.expectations)
            .flat_map(|expectation| expectation.bounds());
        let mut probes = bounds.flat_map(|bound| [bound.next_down(), bound, bound.next_up()]);
        probes.all(|measured| old.accepts(measured) || !self.accepts(measured))
    }
}

impl Expectation {
    /// Returns the numbers at which the verdict can change. A single one is given twice.
    fn bounds(self) -> [f64; 2] {
        match self {
            Self::Between(low, high) | Self::NotBetween(low, high) => [low, high],
            Self::Be(value)
            | Self::NotBe(value)
            | Self::Above(value)
            | Self::AtLeast(value)
            | Self::Below(value)
            | Self::AtMost(value) => [value; 2],
        }
    }
}
