//! An edit of a metric file may await review, or lie beside a broken one. What it takes away is taken all the same.

use icelock_base::{Error, Result};
use icelock_disclosure::Dominance;
use icelock_site::{Site, Source, TableName};

use super::{Disclosure, MetricFile, Metrics};

impl Metrics {
    /// `edited` has the files as they are written. One that cannot be read may have tightened anything.
    pub fn tighten(&mut self, edited: &[Source], site: &Site) {
        self.files.retain(|file| edited.iter().any(|new| new.name == file.source.name));
        for file in &mut self.files {
            let changed = edited.iter().find(|new| new.name == file.source.name && new.digest != file.source.digest);
            match changed.map(|new| MetricFile::parse(new, site)) {
                Some(Ok(new)) => file.tighten(new, site),
                Some(Err(_)) => _ = self.suspended.insert(file.table.clone(), file.source.name.clone()),
                None => {}
            }
        }
    }

    pub fn suspend(&mut self, table: &TableName, edited_file: &str) {
        self.suspended.insert(table.clone(), edited_file.to_owned());
    }

    pub(crate) fn require_not_suspended(&self, table: &TableName) -> Result<()> {
        let Some(file) = self.suspended.get(table) else { return Ok(()) };
        Err(Error::refused(format!(
            "an edit of {file} is not in force and may restrict {table}, so nothing of that table is exported meanwhile"
        ))
        .hint("have the edit mended, approved or undone; `icelock init` says which it needs"))
    }
}

impl MetricFile {
    fn tighten(&mut self, new: Self, site: &Site) {
        let raise = |label: &mut Option<String>, name: &str| {
            let labels = Vec::from_iter(label.as_deref().into_iter().chain(new.labels_of(name)));
            if !labels.is_empty() {
                *label = Some(site.labels.highest(labels).to_string());
            }
        };
        self.dimensions.retain(|own| new.dimensions.iter().any(|kept| kept.name == own.name));
        self.dimensions.iter_mut().for_each(|own| raise(&mut own.label, &own.name));
        self.metrics.retain(|own| new.metrics.iter().any(|kept| kept.name == own.name));
        self.metrics.iter_mut().for_each(|own| raise(&mut own.label, &own.name));
        self.label = self.label.join(&new.label);
        self.disclosure.tighten(new.disclosure);
        for filter in new.row_filters {
            match self.row_filters.iter_mut().find(|own| own.condition == filter.condition) {
                Some(own) => {
                    own.people.extend(filter.people);
                    own.destinations.extend(filter.destinations);
                }
                None => self.row_filters.push(filter),
            }
        }
        self.is_tightened = true;
    }
}

impl Disclosure {
    fn tighten(&mut self, new: Self) {
        let rules = &mut self.rules;
        rules.min_units = rules.min_units.max(new.rules.min_units);
        rules.p_percent = rules.p_percent.max(new.rules.p_percent);
        rules.dominance = match (rules.dominance, new.rules.dominance) {
            (Some(own), Some(other)) => Some(Dominance { n: own.n.max(other.n), k: own.k.min(other.k) }),
            (own, other) => own.or(other),
        };
        self.round = self.round.max(new.round);
        if self.unit_column().is_none() && new.unit.is_some() {
            self.unit = new.unit;
        }
    }
}
