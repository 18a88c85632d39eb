//! What one version of a metric file lets out that another did not.

use icelock_site::{Site, Source};
use icelock_trust::Label;
use serde_json::json;

use super::{Dimension, Disclosure, Metric, MetricFile, Metrics};

impl Metrics {
    /// In words. Each version is read under its own configuration. What cannot be shown to be as strict counts as wider.
    pub fn wider_than((new, site): (&Source, &Site), (old, before): (&Source, &Site)) -> Vec<String> {
        let (Ok(new), Ok(old)) = (MetricFile::parse(new, site), MetricFile::parse(old, before)) else {
            return vec!["it is another".to_owned()];
        };
        let bare = |mut definition: serde_json::Value| {
            definition.as_object_mut().map(|fields| fields.remove("description")).map(|_| definition)
        };
        let defined = |file: &MetricFile| {
            let dimensions =
                file.dimensions.iter().map(|one| (format!("the dimension {}", one.name), bare(json!(one))));
            Vec::from_iter(
                dimensions.chain(file.metrics.iter().map(|one| (format!("the metric {}", one.name), bare(json!(one))))),
            )
        };
        let known = defined(&old);
        let mut wider = Vec::from_iter(
            defined(&new)
                .into_iter()
                .filter(|one| !known.contains(one))
                .map(|(what, _)| format!("{what} is new or changed")),
        );
        let keeps_joins = new.joins.iter().all(|join| {
            old.joins.iter().any(|was| (&was.name, &was.table, &was.on) == (&join.name, &join.table, &join.on))
        });
        let keeps_filters = old.row_filters.iter().all(|was| {
            let same = || new.row_filters.iter().filter(|filter| filter.condition == was.condition);
            was.people
                .iter()
                .all(|person| !site.people.contains_key(person) || same().any(|filter| filter.people.contains(person)))
                && was.destinations.iter().all(|to| {
                    !site.destinations.contains_key(to) || same().any(|filter| filter.destinations.contains(to))
                })
        });
        let others = [
            (new.table != old.table || !keeps_joins, "it reads other tables".to_owned()),
            (!new.label.covers(&old.label), format!("its label goes from {} to {}", old.label, new.label)),
            (!keeps_filters, "a row filter is changed, or gone".to_owned()),
            (
                !new.disclosure.is_as_strict_as(&old.disclosure),
                format!("its rules go from \"{}\" to \"{}\"", old.disclosure.describe(), new.disclosure.describe()),
            ),
        ];
        wider.extend(others.into_iter().filter_map(|(holds, what)| holds.then_some(what)));
        wider
    }

    /// Of all that these files declare.
    pub fn highest_label<'a>(sources: impl Iterator<Item = &'a Source>, site: &Site) -> Label {
        let labels = sources
            .map(|source| MetricFile::parse(source, site).map_or(site.labels.top(), |file| file.highest_label(site)));
        labels.fold(site.labels.lowest(), |highest, label| highest.join(&label))
    }
}

impl Disclosure {
    pub(crate) fn is_as_strict_as(&self, old: &Self) -> bool {
        let (new_rules, old_rules) = (self.rules, old.rules);
        new_rules.min_units >= old_rules.min_units
            && new_rules.p_percent >= old_rules.p_percent
            && old_rules
                .dominance
                .is_none_or(|was| new_rules.dominance.is_some_and(|is| is.n >= was.n && is.k <= was.k))
            && (old.unit_column().is_none() || self.unit == old.unit)
            && old.round.is_none_or(|was| self.round.is_some_and(|is| is.is_multiple_of(was)))
    }
}

impl Dimension {
    /// Whatever its description and its label.
    pub(crate) fn means_the_same_as(&self, other: &Self) -> bool {
        (&self.name, &self.expr, self.grain, &self.join) == (&other.name, &other.expr, other.grain, &other.join)
    }
}

impl Metric {
    /// Whatever its description and its label.
    pub(crate) fn means_the_same_as(&self, other: &Self) -> bool {
        self.name == other.name && self.formula() == other.formula()
    }
}
