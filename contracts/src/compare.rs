//! What one version of a contract lets through that another did not. What cannot be shown to be as strict counts as weaker.

use icelock_trust::{LabelScheme, Severity};

use crate::column::Test;
use crate::quality::Expectation;
use crate::{Column, Contract, Measure, QualityRule, Shape, ValueSet};

/// One way in which a contract has become weaker.
pub struct Weakening {
    pub text: String,
    /// What the text may quote of a column is as sensitive as that column, in either version.
    pub classifications: Vec<String>,
}

impl Contract {
    /// In words. Which columns there are, and of what types, is left out: their table has its own review.
    pub fn weaker_than(&self, before: &Self, scheme: &LabelScheme) -> Vec<Weakening> {
        let mut weaker = Vec::new();
        let mut of_columns = Vec::new();
        for (new, old) in paired(&self.columns, &before.columns) {
            let [now, was] = [new, old].map(|column| scheme.highest(&column.classifications));
            weaker.extend(
                (!now.covers(&was)).then(|| format!("the classification of {} goes from {was} to {now}", old.name)),
            );
            let classifications = [&new.classifications[..], &old.classifications].concat();
            for text in of_column(new, old) {
                of_columns.push(Weakening { text, classifications: classifications.clone() });
            }
        }
        let is_kept = |old: &&QualityRule| self.quality.iter().any(|new| new.implies(self, old, before));
        weaker.extend(
            before
                .quality
                .iter()
                .filter(|old| !is_kept(old))
                .map(|old| format!("the rule {} is weaker, or gone", old.name)),
        );
        let patterns = |contract: &Self| {
            Vec::from_iter(contract.reading.trailer_patterns.iter().map(|pattern| pattern.written.clone()))
        };
        if patterns(before).iter().any(|pattern| !patterns(self).contains(pattern)) {
            weaker.push("its trailer pattern is another, or gone".to_owned());
        }
        let key = |contract: &Self| contract.names(&contract.primary_key);
        if !before.primary_key.is_empty() && key(self) != key(before) {
            weaker.push("the primary key is another, or gone".to_owned());
        }
        let references = |contract: &Self| {
            let each = contract.relationships.iter();
            Vec::from_iter(
                each.map(|one| (contract.names(&one.columns), one.target.clone(), one.target_columns.clone())),
            )
        };
        if references(self) != references(before) {
            weaker.push("its relationships are others".to_owned());
        }
        let has_schema = before
            .columns
            .iter()
            .flat_map(Column::family)
            .flat_map(|column| &column.constraints)
            .any(|constraint| matches!(constraint.test, Test::Fits(_)));
        if (has_schema || before.record_schema.is_some()) && self.source.digest != before.source.digest {
            weaker.push("its JSON Schema is another, and two cannot be compared".to_owned());
        }
        let plain = weaker.into_iter().map(|text| Weakening { text, classifications: Vec::new() });
        of_columns.into_iter().chain(plain).collect()
    }
}

/// Each old column with every new one that could be taken for it.
fn paired<'a>(new: &'a [Column], old: &'a [Column]) -> impl Iterator<Item = (&'a Column, &'a Column)> {
    let is_it = |new: &Column, old: &Column| {
        (new.id.is_some() && new.id == old.id)
            || [Some(&new.name), new.id.as_ref(), new.physical_name.as_ref()].contains(&Some(&old.name))
    };
    // A list's element may have any name.
    let are_single = new.len() == 1 && old.len() == 1;
    old.iter()
        .flat_map(move |old| new.iter().filter(move |new| are_single || is_it(new, old)).map(move |new| (new, old)))
}

fn of_column(new: &Column, old: &Column) -> Vec<String> {
    let flags = [(old.required && !new.required, "required"), (old.unique && !new.unique, "unique")];
    let flags =
        flags.into_iter().filter(|(is_lost, _)| *is_lost).map(|(_, flag)| format!("{} is no longer {flag}", old.name));
    let lost = old.constraints.iter().filter(|old| !new.constraints.iter().any(|new| implies(&new.test, &old.test)));
    let lost = lost.map(|constraint| format!("{} may now have a value that {}", old.name, constraint.breach));
    let shape = (old.shape != Shape::default() && new.shape != old.shape)
        .then(|| format!("the rules on what {} holds are others", old.name));
    flags
        .chain(lost)
        .chain(shape)
        .chain(paired(&new.children, &old.children).flat_map(|(new, old)| of_column(new, old)))
        .collect()
}

fn implies(new: &Test, old: &Test) -> bool {
    match (new, old) {
        (Test::AtLeast(new) | Test::Above(new), Test::AtLeast(old)) | (Test::Above(new), Test::Above(old)) => {
            new.as_cell() >= old.as_cell()
        }
        (Test::AtMost(new) | Test::Below(new), Test::AtMost(old)) | (Test::Below(new), Test::Below(old)) => {
            new.as_cell() <= old.as_cell()
        }
        (Test::AtLeast(new), Test::Above(old)) => new.as_cell() > old.as_cell(),
        (Test::AtMost(new), Test::Below(old)) => new.as_cell() < old.as_cell(),
        (Test::MultipleOf(new), Test::MultipleOf(old)) => new.checked_rem(*old) == Some(0),
        (Test::FloatMultipleOf { step, places }, Test::FloatMultipleOf { step: old, places: before }) => {
            places == before && step.checked_rem(*old) == Some(0)
        }
        (Test::MinLength(new), Test::MinLength(old)) => new >= old,
        (Test::MaxLength(new), Test::MaxLength(old)) => new <= old,
        (Test::Matches(new), Test::Matches(old)) => new == old,
        (Test::InFormat(new), Test::InFormat(old)) => format!("{new:?}") == format!("{old:?}"),
        (Test::OneOf(new), Test::OneOf(old)) => new.is_subset(old),
        (Test::Fits(_), Test::Fits(_)) => true,
        _ => false,
    }
}

impl QualityRule {
    fn implies(&self, own: &Contract, old: &Self, theirs: &Contract) -> bool {
        let same = |new: &[usize], old: &[usize]| own.names(new) == theirs.names(old);
        // A rule that counts more rows as bad is stricter only if fewer of them are better.
        let wants_few = old
            .expectations
            .iter()
            .all(|one| matches!(one, Expectation::Be(0.0) | Expectation::Below(_) | Expectation::AtMost(_)));
        let within = |less: &ValueSet, more: &ValueSet| less.is_subset(more) && (wants_few || more.is_subset(less));
        let measures_as_much = match (&self.measure, &old.measure) {
            (Measure::RowCount, Measure::RowCount) => true,
            (Measure::Nulls { column }, Measure::Nulls { column: before }) => same(&[*column], &[*before]),
            (Measure::Missing { column, values }, Measure::Missing { column: before, values: listed }) => {
                same(&[*column], &[*before]) && within(listed, values)
            }
            (
                Measure::Invalid { column, valid, pattern },
                Measure::Invalid { column: before, valid: listed, pattern: matched },
            ) => {
                let lists = valid
                    .as_ref()
                    .zip(listed.as_ref())
                    .map_or(valid.is_some() == listed.is_some(), |(new, old)| within(new, old));
                same(&[*column], &[*before]) && lists && pattern == matched
            }
            (Measure::Duplicates { columns }, Measure::Duplicates { columns: before }) => same(columns, before),
            (Measure::Sql { query: new }, Measure::Sql { query: before })
            | (Measure::Text { description: new }, Measure::Text { description: before }) => {
                new == before && self.column == old.column
            }
            _ => false,
        };
        // Both accept whole stretches between their bounds, so those and their neighbours tell all.
        let bounds = self.expectations.iter().chain(&old.expectations).flat_map(|one| one.bounds());
        let mut probes = bounds.flat_map(|bound| [bound.next_down(), bound, bound.next_up()]);
        measures_as_much
            && self.in_percent == old.in_percent
            && (self.severity == Severity::Error || old.severity == Severity::Warning)
            && probes.all(|measured| old.accepts(measured) || !self.accepts(measured))
    }
}

impl Expectation {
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
