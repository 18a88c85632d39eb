//! Narrowing an edit of the feeds.

use std::collections::BTreeSet;

use icelock_base::text;
use icelock_contracts::{Contract, Weakening};
use icelock_site::{Feed, FeedTable, Quorum, Site};
use icelock_trust::LabelScheme;

use super::files::{describe_files, protection_of};
use super::narrowing::Narrowing;

impl Narrowing {
    pub(super) fn narrow_feeds(&mut self, site: &mut Site, before: &Site) {
        let rerouted = feeds_with_other_neighbours(site, before);
        for (name, feed) in &mut site.feeds {
            match before.feeds.get(name) {
                Some(old) => self.narrow_feed(feed, old, &site.labels),
                None => self.record(describe_new_feed(feed)),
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

        for name in rerouted {
            if let Some(feed) = site.feeds.get_mut(&name)
                && let Some(label) = feed.default_label.take()
            {
                self.record(format!(
                    "the feed {name} may get, as {label}, files that its signers meant for a \
                     feed with a higher label"
                ));
            }
        }
    }

    /// Keeps a removed feed without its signers, if changes to its table would be approved more
    /// easily without it, or if it has put rules or advisories in force. The feed then takes no more deliveries, but its quorum goes on deciding.
    fn narrow_feed_removal(&mut self, site: &mut Site, removed: &Feed) {
        let successor_for = |table| {
            site.feeds_of(table)
                .max_by_key(|feed| feed.quorum.strictness())
        };
        let weakened = Vec::from_iter(removed.table_names().filter(|table| {
            let remaining_quorum =
                successor_for(table).map_or(&site.review.quorum, |feed| &feed.quorum);
            is_weaker(remaining_quorum, &removed.quorum)
        }));
        if let Some(kind) = protection_of(removed).next() {
            self.record(format!(
                "without the feed {}, its {kind} files are no longer in force",
                removed.name
            ));
            let kept = Feed {
                signers: Vec::new(),
                unsigned_folder: None,
                ..removed.clone()
            };
            site.feeds.insert(removed.name.clone(), kept);
            return;
        }
        if weakened.is_empty() {
            return;
        }
        self.record(format!(
            "without the feed {}, changes to {} are more easily approved",
            removed.name,
            text::list(&weakened)
        ));

        // A feed that fills the same tables has their contract of today.
        let successor =
            successor_for(weakened[0]).filter(|feed| feed.table_names().eq(removed.table_names()));
        let kept = Feed {
            name: removed.name.clone(),
            signers: Vec::new(),
            unsigned_folder: None,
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
            name_pattern: _,
            unsigned_folder: _,
            max_rejected_rows: _,
            files: _,
            // These are narrowed together.
            contract: _,
            tables: _,
            // This only describes the tables in their properties.
            layer: _,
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
        self.narrow_files(&subject, new, old);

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
            new.name_pattern != old.name_pattern,
            &mut new.name_pattern,
            &old.name_pattern,
            |pattern| match pattern {
                Some(pattern) => format!("{subject} takes the files that match {pattern}"),
                None => format!("{subject} takes files of any name"),
            },
        );
        let has_new_folder =
            new.unsigned_folder.is_some() && new.unsigned_folder != old.unsigned_folder;
        self.revert_if(
            has_new_folder,
            &mut new.unsigned_folder,
            &old.unsigned_folder,
            |folder| {
                format!(
                    "{subject} takes unsigned files from the folder {}",
                    text::or_blank(folder.as_ref())
                )
            },
        );
        self.revert_if(
            new.max_rejected_rows.exceeds(old.max_rejected_rows),
            &mut new.max_rejected_rows,
            &old.max_rejected_rows,
            |limit| format!("{subject} sets aside up to {limit}"),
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
            new.contract = old.contract.clone();
            new.tables = old.tables.clone();
            new.layer = old.layer.clone();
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
        if !new.table_names().eq(old.table_names()) {
            self.record(format!(
                "{subject}: it fills {}",
                text::list(new.table_names())
            ));
        }
        for table in &new.tables {
            let old_table = match (&new.tables[..], &old.tables[..]) {
                ([_], [only]) => only,
                _ => match old.table(&table.name) {
                    Some(same) => same,
                    None => continue,
                },
            };
            let subject = match new.tables.len() {
                1 => subject.to_owned(),
                _ => format!("{subject}, for {}", table.name),
            };
            self.record_table_widenings(&subject, table, old_table);

            let is_same =
                new.contract.digest == old.contract.digest && table.object == old_table.object;
            if !is_same
                && let Ok(new_contract) = Contract::parse(&new.contract, table.object.as_deref())
                && let Ok(old_contract) =
                    Contract::parse(&old.contract, old_table.object.as_deref())
            {
                for Weakening {
                    text,
                    classifications,
                } in new_contract.weaker_than(&old_contract, scheme)
                {
                    let label = new.label.join(&scheme.highest(classifications));
                    self.record_labelled(format!("{subject}: {text}"), &label);
                }
            }
        }
    }

    fn record_table_widenings(&mut self, subject: &str, new: &FeedTable, old: &FeedTable) {
        // A new setting does not compile until it is named here, so none can escape review.
        let FeedTable {
            mode,
            label_column,
            delete_when,
            order_by,
            is_optional,
            // The caller compares these.
            name: _,
            object: _,
            // These are reviewed as changes to the table.
            partition_by: _,
            format_version: _,
            // This changes how rows are stored, and not which.
            uses_delete_files: _,
            // This only describes the table in its properties.
            watermark: _,
        } = old;
        if new.mode != *mode {
            self.record(format!("{subject}: its mode is {}", new.mode));
        }
        if label_column.is_some() && new.label_column != *label_column {
            self.record(format!("{subject}: its label_column is another, or gone"));
        }
        if new.delete_when != *delete_when {
            self.record(format!(
                "{subject}: its delete_when is new, another, or gone"
            ));
        }
        if new.order_by != *order_by {
            self.record(format!("{subject}: its order_by is new, another, or gone"));
        }
        if new.is_optional && !is_optional {
            self.record(format!("{subject}: a delivery may leave it out"));
        }
    }
}

/// Returns the feeds that take whatever a signer's other feeds do not, where an edit changes which
/// of those others have a higher label, or what they match. Until that is approved, a file that was
/// meant for one of them could get the lower feed's default label.
fn feeds_with_other_neighbours(edited: &Site, before: &Site) -> Vec<String> {
    let higher_neighbours = |site: &Site, feed: &Feed| {
        let mut found = BTreeSet::new();
        for other in site
            .feeds
            .values()
            .filter(|other| other.name != feed.name && !feed.label.covers(&other.label))
        {
            let pattern = text::or_blank(other.name_pattern.as_ref());
            let shared = other
                .signers
                .iter()
                .filter(|signer| feed.signers.contains(signer));
            found.extend(shared.map(|signer| (signer.clone(), pattern.clone())));
        }
        found
    };
    let mut names = Vec::new();
    for old in before
        .feeds
        .values()
        .filter(|old| old.name_pattern.is_none())
    {
        let Some(new) = edited.feeds.get(&old.name) else {
            continue;
        };
        let mut kept = old.clone();
        kept.signers
            .retain(|signer| new.signers.contains(signer) && edited.people.contains_key(signer));
        if higher_neighbours(edited, &kept) != higher_neighbours(before, &kept) {
            names.push(old.name.clone());
        }
    }
    names
}

fn describe_new_feed(feed: &Feed) -> String {
    let mut senders = feed.signers.clone();
    senders.extend(
        feed.unsigned_folder
            .as_ref()
            .map(|folder| format!("anyone who can write to the folder {folder}, unsigned,")),
    );
    if let Some(files) = &feed.files {
        return format!(
            "the feed {} is new: {} may send {}, labelled {}",
            feed.name,
            text::list(senders),
            describe_files(files),
            feed.label
        );
    }
    let effects = text::list(
        feed.tables
            .iter()
            .map(|table| format!("{} {}", table.mode, table.name)),
    );
    format!(
        "the feed {} is new: {} may {effects}, labelled {}",
        feed.name,
        text::list(senders),
        feed.label
    )
}

/// Returns whether `quorum` is easier to meet than `other` in any way.
fn is_weaker(quorum: &Quorum, other: &Quorum) -> bool {
    let mut trial = Narrowing::default();
    trial.narrow_quorum("", &mut quorum.clone(), other);
    !trial.widenings.is_empty()
}
