//! Narrowing an edit of the feeds and the destinations, and of the quorums that decide on them.

use icelock_base::text;
use icelock_contracts::{Contract, Weakening};
use icelock_site::{Destination, Feed, Quorum, Site};
use icelock_trust::LabelScheme;

use super::narrowing::Narrowing;

impl Narrowing {
    pub(super) fn narrow_feeds(&mut self, site: &mut Site, before: &Site) {
        for (name, feed) in &mut site.feeds {
            match before.feeds.get(name) {
                Some(old) => self.narrow_feed(feed, old, &site.labels),
                None => self.record(format!(
                    "the feed {name} is new: {} may {} {}, labelled {}",
                    text::list(&feed.signers),
                    feed.mode,
                    feed.table,
                    feed.label
                )),
            }
        }
        site.feeds.retain(|name, _| before.feeds.contains_key(name));

        let removed_feeds = Vec::from_iter(
            before
                .feeds
                .values()
                .filter(|old| !site.feeds.contains_key(&old.name)),
        );
        for removed in removed_feeds {
            self.narrow_feed_removal(site, removed);
        }
    }

    pub(super) fn narrow_destinations(&mut self, site: &mut Site, before: &Site) {
        for (name, destination) in &mut site.destinations {
            match before.destinations.get(name) {
                Some(old) => self.narrow_destination(destination, old),
                None => {
                    let content = if destination.raw_tables {
                        "whole tables"
                    } else {
                        "aggregates"
                    };
                    self.record(format!(
                        "the destination {name} is new: {content} up to {} may go to {}",
                        destination.label,
                        destination.path.display()
                    ));
                }
            }
        }
        site.destinations
            .retain(|name, _| before.destinations.contains_key(name));
    }

    /// Narrows a quorum. `subject` names what the quorum decides on, for the descriptions.
    pub(super) fn narrow_quorum(&mut self, subject: &str, new: &mut Quorum, old: &Quorum) {
        self.revert_if(
            new.approvals < old.approvals,
            &mut new.approvals,
            &old.approvals,
            |fewer| {
                format!(
                    "{subject} needs {}, not {}",
                    text::counted(*fewer, "approval"),
                    old.approvals
                )
            },
        );

        let drops_personal_signatures = old.personal_signatures && !new.personal_signatures;
        self.revert_if(
            drops_personal_signatures,
            &mut new.personal_signatures,
            &true,
            |_| format!("{subject} can be decided in a browser"),
        );

        // A quorum without a list of reviewers admits them all, so no edit can admit more.
        let Some(old_reviewers) = &old.reviewers else {
            return;
        };
        let admitted = match &new.reviewers {
            Some(names) if names.iter().all(|name| old.admits_reviewer(name)) => return,
            Some(names) => text::list(names),
            None => "any reviewer".to_owned(),
        };
        self.record(format!("{subject} can be decided by {admitted}"));
        new.reviewers = Some(
            old_reviewers
                .iter()
                .filter(|name| new.admits_reviewer(name))
                .cloned()
                .collect(),
        );
    }

    /// Keeps a removed feed without its signers, if changes to its table would be approved more
    /// easily without it. The feed then takes no more deliveries, but its quorum goes on deciding.
    fn narrow_feed_removal(&mut self, site: &mut Site, removed: &Feed) {
        let successor = site
            .feeds_of(&removed.table)
            .max_by_key(|feed| feed.quorum.strictness());
        let remaining_quorum = match successor {
            Some(feed) => &feed.quorum,
            None => &site.review.quorum,
        };
        if !is_weaker(remaining_quorum, &removed.quorum) {
            return;
        }

        self.record(format!(
            "without the feed {}, changes to {} are more easily approved",
            removed.name, removed.table
        ));
        let kept = Feed {
            name: removed.name.clone(),
            signers: Vec::new(),
            quorum: removed.quorum.clone(),
            ..successor.unwrap_or(removed).clone()
        };
        site.feeds.insert(removed.name.clone(), kept);
    }

    fn narrow_feed(&mut self, new: &mut Feed, old: &Feed, scheme: &LabelScheme) {
        // A new setting does not compile until it is named here, so none can escape review.
        let Feed {
            name,
            // These are narrowed one by one.
            signers: _,
            formats: _,
            quorum: _,
            default_label: _,
            warn_removed: _,
            allow_repeats: _,
            label: _,
            // These are narrowed together with the contract.
            contract: _,
            object: _,
            table: _,
            mode: _,
            label_column: _,
            // This is reviewed as a change to the table.
            partition_by: _,
            // These only describe the table in its properties.
            layer: _,
            watermark: _,
        } = old;

        let subject = format!("the feed {name}");
        for signer in new
            .signers
            .extract_if(.., |signer| !old.signers.contains(signer))
        {
            self.record(format!("{signer} may sign for {subject}"));
        }
        for format in new
            .formats
            .extract_if(.., |format| !old.formats.contains(format))
        {
            self.record(format!("{subject} takes {format}"));
        }
        self.narrow_quorum(&subject, &mut new.quorum, &old.quorum);

        let has_another_default =
            new.default_label.is_some() && new.default_label != old.default_label;
        self.revert_if(
            has_another_default,
            &mut new.default_label,
            &old.default_label,
            |label| {
                format!(
                    "{subject} takes an unlabelled delivery as {}",
                    text::or_blank(label.as_ref())
                )
            },
        );
        self.revert_if(
            new.warn_removed > old.warn_removed,
            &mut new.warn_removed,
            &old.warn_removed,
            |percent| format!("{subject} warns only when {percent}% of rows are removed"),
        );
        self.revert_if(
            new.allow_repeats && !old.allow_repeats,
            &mut new.allow_repeats,
            &false,
            |_| format!("{subject} loads a file again that it has had before"),
        );
        self.revert_if(
            !new.label.covers(&old.label),
            &mut new.label,
            &old.label,
            |label| format!("the label of {subject} goes from {} to {label}", old.label),
        );

        // The remaining settings depend on the contract, so they all go back together if any of
        // them is wider.
        let count_before = self.widenings.len();
        self.record_contract_widenings(&subject, new, old, scheme);
        if self.widenings.len() > count_before {
            let Feed {
                signers,
                formats,
                quorum,
                default_label,
                warn_removed,
                allow_repeats,
                label,
                ..
            } = new.clone();
            *new = Feed {
                signers,
                formats,
                quorum,
                default_label,
                warn_removed,
                allow_repeats,
                label,
                ..old.clone()
            };
        }
    }

    /// Records what an edit widens in a feed's contract, and in the settings that depend on it.
    fn record_contract_widenings(
        &mut self,
        subject: &str,
        new: &Feed,
        old: &Feed,
        scheme: &LabelScheme,
    ) {
        if new.table != old.table {
            self.record(format!("{subject}: it fills {}", new.table));
        }
        if new.mode != old.mode {
            self.record(format!("{subject}: its mode is {}", new.mode));
        }
        if old.label_column.is_some() && new.label_column != old.label_column {
            self.record(format!("{subject}: its label_column is another, or gone"));
        }

        if new.contract.digest == old.contract.digest && new.object == old.object {
            return;
        }
        let Ok(new_contract) = Contract::parse(&new.contract, new.object.as_deref()) else {
            return;
        };
        let Ok(old_contract) = Contract::parse(&old.contract, old.object.as_deref()) else {
            return;
        };
        for Weakening {
            text,
            classifications,
        } in new_contract.weaker_than(&old_contract, scheme)
        {
            let label = new.label.join(&scheme.highest(classifications));
            self.record_labelled(format!("{subject}: {text}"), &label);
        }
    }

    fn narrow_destination(&mut self, new: &mut Destination, old: &Destination) {
        // A new setting does not compile until it is named here, so none can escape review.
        let Destination {
            name,
            // These are narrowed one by one.
            quorum: _,
            path: _,
            label: _,
            raw_tables: _,
            max_rows: _,
            expires_after: _,
            retention: _,
            // This is only a header of the releases.
            feed: _,
        } = old;

        let subject = format!("the destination {name}");
        self.narrow_quorum(&subject, &mut new.quorum, &old.quorum);

        self.revert_if(new.path != old.path, &mut new.path, &old.path, |path| {
            format!("{subject} is at {}", path.display())
        });
        self.revert_if(
            !old.label.covers(&new.label),
            &mut new.label,
            &old.label,
            |label| format!("{subject} takes up to {label}, not {}", old.label),
        );
        self.revert_if(
            new.raw_tables && !old.raw_tables,
            &mut new.raw_tables,
            &false,
            |_| format!("{subject} takes whole tables"),
        );

        // A destination without its own limit has the site's, which may be higher or lower.
        let may_take_more_rows = match (new.max_rows, old.max_rows) {
            (Some(new_limit), Some(old_limit)) => new_limit > old_limit,
            (Some(_), None) | (None, Some(_)) => true,
            (None, None) => false,
        };
        self.revert_if(may_take_more_rows, &mut new.max_rows, &old.max_rows, |_| {
            format!("{subject} has another max_rows")
        });

        self.revert_if(
            new.expires_after > old.expires_after,
            &mut new.expires_after,
            &old.expires_after,
            |_| format!("exports to {subject} may wait longer"),
        );
        self.revert_if(
            new.retention < old.retention,
            &mut new.retention,
            &old.retention,
            |_| format!("releases to {subject} hold their snapshots for less time"),
        );
    }
}

/// Returns whether `quorum` is easier to meet than `other` in any way.
fn is_weaker(quorum: &Quorum, other: &Quorum) -> bool {
    let mut trial = Narrowing::default();
    trial.narrow_quorum("", &mut quorum.clone(), other);
    !trial.widenings.is_empty()
}
