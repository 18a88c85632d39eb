//! Finding each way in which an edit widens access, and putting that part back as it was.
//!
//! The labels, the scan rules and the metric files are compared here. `people.rs`, `feeds.rs`,
//! `readers.rs`, `channels.rs` and `settings.rs` compare the rest.

use icelock_base::Digest;
use icelock_exporter::Metrics;
use icelock_ledger::Point;
use icelock_site::{Site, Source};
use icelock_trust::{Label, LabelScheme};

/// The widenings that have been found so far. Each `narrow_` method takes the edited version of
/// something and the version before, records what the edit widens, and reverts that in the edited
/// version.
#[derive(Default)]
pub(super) struct Narrowing {
    pub widenings: Vec<Point>,
    /// Whether anything has been published or released at this site.
    pub is_in_use: bool,
}

/// Returns the version in force, without whatever access `edited` takes away.
pub fn restricted(in_force: &Site, mut edited: Site) -> Site {
    Narrowing::default().narrow_access(&mut edited, in_force);
    edited
}

/// Returns the edited `site` without whatever it grants beyond `before`, and a description of each
/// such widening.
pub(super) fn narrow(mut site: Site, before: &Site, is_in_use: bool) -> (Site, Vec<Point>) {
    let mut narrowing = Narrowing {
        widenings: Vec::new(),
        is_in_use,
    };
    let written = site.clone();

    if site.labels.extends(&before.labels) {
        narrowing.narrow_access(&mut site, before);
        narrowing.narrow_rules(&mut site, before);
        narrowing.narrow_metrics(&mut site, &written, before);
    } else {
        narrowing.record_new_label_scheme(&written, before);

        // Labels of the two schemes cannot be compared, so the edit's access settings are read
        // under the old scheme. If that fails, no one keeps any access.
        let edited = match before.with_access_of(&written) {
            Ok(edited) => edited.site,
            Err(_) => Site {
                people: Default::default(),
                ..before.clone()
            },
        };
        site = Site {
            sources: site.sources,
            digest: site.digest,
            ..restricted(before, edited)
        };
        site.metrics
            .retain(|old| written.metrics.iter().any(|new| new.name == old.name));
    }

    if !narrowing.widenings.is_empty() {
        site.digest = Digest::of(format!("{} within {}", site.digest, before.digest));
        site.limited_by = Some(before.digest);
    }
    for point in &mut narrowing.widenings {
        point
            .label
            .get_or_insert_with(|| before.labels.lowest().to_string());
    }
    (site, narrowing.widenings)
}

impl Narrowing {
    pub fn record(&mut self, widening: impl Into<String>) {
        self.widenings.push(Point::new(widening));
    }

    /// Records a widening that needs a label, because it may quote a contract or a metric file.
    pub fn record_labelled(&mut self, widening: String, label: &Label) {
        self.widenings.push(Point {
            label: Some(label.to_string()),
            ..Point::new(widening)
        });
    }

    /// If `is_wider`, records the widening and sets `new` back to `old`. `describe` is given the
    /// edited value.
    pub fn revert_if<T: Clone>(
        &mut self,
        is_wider: bool,
        new: &mut T,
        old: &T,
        describe: impl FnOnce(&T) -> String,
    ) {
        if is_wider {
            self.record(describe(new));
            *new = old.clone();
        }
    }

    fn narrow_access(&mut self, site: &mut Site, before: &Site) {
        self.narrow_people(site, before);
        // This must see the feeds as they were written, before the new ones are taken out.
        self.narrow_readers(site, before);
        self.narrow_feeds(site, before);
        self.narrow_destinations(site, before);
        self.narrow_settings(site, before);
    }

    /// Records all that an edit with another scheme of labels widens, under the meanings that it
    /// gives to the labels.
    fn record_new_label_scheme(&mut self, written: &Site, before: &Site) {
        self.record(
            "the levels, categories or aliases are others; whatever was stored under a name that \
             is gone is hidden from everyone, unless that name stays as an alias",
        );

        let earlier = under_scheme(before, &written.labels);
        let mut edited = written.clone();
        self.narrow_access(&mut edited, &earlier);
        self.narrow_rules(&mut edited, &earlier);
        self.narrow_metrics(&mut edited, written, &earlier);

        // The reviewers' clearances belong to the old scheme, so the points must be labelled in
        // that one.
        for label in self
            .widenings
            .iter_mut()
            .filter_map(|point| point.label.as_mut())
        {
            *label = before.labels.highest([&*label]).to_string();
        }
    }

    /// Keeps only the edits that add scan rules, since no other edit is known to find as much as
    /// before.
    fn narrow_rules(&mut self, site: &mut Site, before: &Site) {
        let mut rules = Vec::new();
        for old in &before.rules {
            match site.rules.iter().find(|new| new.name == old.name) {
                Some(new) if only_adds_rules(new, &old.content) => rules.push(new.clone()),
                Some(_) | None => {
                    self.record(format!("scan rules in {} are changed, or gone", old.name));
                    rules.push(old.clone());
                }
            }
        }

        let new_files = site
            .rules
            .iter()
            .filter(|new| before.rules.iter().all(|old| old.name != new.name));
        for new in new_files {
            if only_adds_rules(new, b"") {
                rules.push(new.clone());
            } else {
                self.record(format!("{} may have a global rule", new.name));
            }
        }

        // The files keep the order of the edited version, and those that it lacks come last.
        rules.sort_by_key(|source| {
            site.rules
                .iter()
                .position(|written| written.name == source.name)
                .unwrap_or(usize::MAX)
        });
        site.rules = rules;
    }

    /// Keeps the old version of each metric file whose edit widens anything, and leaves out each
    /// new file.
    fn narrow_metrics(&mut self, site: &mut Site, written: &Site, before: &Site) {
        for new in std::mem::take(&mut site.metrics) {
            let old = before.metrics.iter().find(|old| old.name == new.name);
            let widenings = match old {
                Some(old) if old.digest == new.digest => Vec::new(),
                Some(old) => Metrics::wider_than((&new, written), (old, before)),
                None => vec!["it is new".to_owned()],
            };

            // The names of a file's metrics and dimensions are as sensitive as the highest label
            // that it declares.
            let label = Metrics::highest_label(std::iter::once(&new).chain(old), written);
            for widening in &widenings {
                self.record_labelled(format!("{}: {widening}", new.name), &label);
            }

            if widenings.is_empty() {
                site.metrics.push(new);
            } else if let Some(old) = old {
                site.metrics.push(old.clone());
            }
        }
    }
}

/// Returns `site` with its labels read under another scheme. A label that the scheme lacks becomes
/// whichever extreme grants the least.
fn under_scheme(site: &Site, scheme: &LabelScheme) -> Site {
    let reread =
        |label: &Label, fallback: Label| scheme.parse(&label.to_string()).unwrap_or(fallback);

    let mut site = Site {
        labels: scheme.clone(),
        ..site.clone()
    };
    for person in site.people.values_mut() {
        person.clearance = reread(&person.clearance, scheme.lowest());
    }
    for destination in site.destinations.values_mut() {
        destination.label = reread(&destination.label, scheme.lowest());
    }
    for label in site.declared_tables.values_mut() {
        *label = reread(label, scheme.top());
    }
    for feed in site.feeds.values_mut() {
        feed.label = reread(&feed.label, scheme.top());
        feed.default_label = feed
            .default_label
            .as_ref()
            .map(|label| reread(label, scheme.top()));
    }
    site
}

/// Returns whether a file of scan rules is `old_content` with something appended. The addition must
/// not have a global rule, which could switch the others off.
fn only_adds_rules(new: &Source, old_content: &[u8]) -> bool {
    const GLOBAL: &[u8] = b"global";

    let Some(added) = new.content.strip_prefix(old_content) else {
        return false;
    };
    !added.windows(GLOBAL.len()).any(|word| word == GLOBAL)
}
