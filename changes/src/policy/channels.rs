//! The ways in and out, and who decides on them.

use icelock_base::text;
use icelock_contracts::{Contract, Weakening};
use icelock_site::{Destination, Feed, Quorum, Site};
use icelock_trust::LabelScheme;

use super::Narrowing;

impl Narrowing {
    pub(super) fn feeds(&mut self, site: &mut Site, before: &Site) {
        site.feeds.retain(|name, feed| {
            match before.feeds.get(name) {
                Some(old) => self.feed(feed, old, &site.labels),
                None => self.note(format!(
                    "the feed {name} is new: {} may {} {}, labelled {}",
                    text::list(&feed.signers),
                    feed.mode,
                    feed.table,
                    feed.label
                )),
            }
            before.feeds.contains_key(name)
        });
        // A feed also decides on changes to its table. It takes no more deliveries, and goes on deciding.
        for gone in Vec::from_iter(before.feeds.values().filter(|old| !site.feeds.contains_key(&old.name))) {
            let others = site.feeds_of(&gone.table).max_by_key(|feed| feed.quorum.strictness());
            let (mut quorum, mut probe) =
                (others.map_or(&site.review.quorum, |feed| &feed.quorum).clone(), Self::default());
            probe.quorum("", &mut quorum, &gone.quorum);
            if !probe.widenings.is_empty() {
                self.note(format!(
                    "without the feed {}, changes to {} are more easily approved",
                    gone.name, gone.table
                ));
                let stays = Feed {
                    name: gone.name.clone(),
                    signers: Vec::new(),
                    quorum: gone.quorum.clone(),
                    ..others.unwrap_or(gone).clone()
                };
                site.feeds.insert(gone.name.clone(), stays);
            }
        }
    }

    pub(super) fn destinations(&mut self, site: &mut Site, before: &Site) {
        site.destinations.retain(|name, destination| {
            match before.destinations.get(name) {
                Some(old) => self.destination(destination, old),
                None => {
                    let what = if destination.raw_tables { "whole tables" } else { "aggregates" };
                    self.note(format!(
                        "the destination {name} is new: {what} up to {} may go to {}",
                        destination.label,
                        destination.path.display()
                    ));
                }
            }
            before.destinations.contains_key(name)
        });
    }

    pub(super) fn quorum(&mut self, of: &str, new: &mut Quorum, old: &Quorum) {
        self.undo(new.approvals < old.approvals, &mut new.approvals, &old.approvals, |fewer| {
            format!("{of} needs {}, not {}", text::counted(*fewer, "approval"), old.approvals)
        });
        self.undo(old.personal_signatures && !new.personal_signatures, &mut new.personal_signatures, &true, |_| {
            format!("{of} can be decided in a browser")
        });
        if let Some(named) = &old.reviewers
            && new.reviewers.as_ref().is_none_or(|now| now.iter().any(|name| !old.admits_reviewer(name)))
        {
            self.note(format!(
                "{of} can be decided by {}",
                new.reviewers.as_ref().map_or("any reviewer".to_owned(), text::list)
            ));
            new.reviewers = Some(named.iter().filter(|name| new.admits_reviewer(name)).cloned().collect());
        }
    }

    fn feed(&mut self, new: &mut Feed, old: &Feed, scheme: &LabelScheme) {
        let of = format!("the feed {}", old.name);
        for signer in new.signers.extract_if(.., |signer| !old.signers.contains(signer)) {
            self.note(format!("{signer} may sign for {of}"));
        }
        for format in new.formats.extract_if(.., |format| !old.formats.contains(format)) {
            self.note(format!("{of} takes {format}"));
        }
        self.quorum(&of, &mut new.quorum, &old.quorum);
        let is_another_default = new.default_label.is_some() && new.default_label != old.default_label;
        self.undo(is_another_default, &mut new.default_label, &old.default_label, |label| {
            format!("{of} takes an unlabelled delivery as {}", text::or_blank(label.as_ref()))
        });
        self.undo(new.warn_removed > old.warn_removed, &mut new.warn_removed, &old.warn_removed, |percent| {
            format!("{of} warns only when {percent}% of rows are removed")
        });
        self.undo(new.allow_repeats && !old.allow_repeats, &mut new.allow_repeats, &false, |_| {
            format!("{of} loads a file again that it has had before")
        });
        self.undo(!new.label.covers(&old.label), &mut new.label, &old.label, |label| {
            format!("the label of {of} goes from {} to {label}", old.label)
        });
        let mut wider = Vec::new();
        wider.extend((new.table != old.table).then(|| format!("it fills {}", new.table)));
        wider.extend((new.mode != old.mode).then(|| format!("its mode is {}", new.mode)));
        wider.extend(
            (old.label_column.is_some() && new.label_column != old.label_column)
                .then(|| "its label_column is another, or gone".to_owned()),
        );
        let mut is_wider = !wider.is_empty();
        wider.into_iter().for_each(|widening| self.note(format!("{of}: {widening}")));
        if new.contract.digest != old.contract.digest || new.object != old.object {
            let parsed = [&*new, old].map(|feed| Contract::parse(&feed.contract, feed.object.as_deref()));
            if let [Ok(edited), Ok(before)] = parsed {
                for Weakening { text, classifications } in edited.weaker_than(&before, scheme) {
                    self.note_labelled(format!("{of}: {text}"), &new.label.join(&scheme.highest(classifications)));
                    is_wider = true;
                }
            }
        }
        if is_wider {
            // All that depends on the contract goes back with it.
            let Feed { signers, formats, quorum, default_label, warn_removed, allow_repeats, label, .. } = new.clone();
            *new = Feed { signers, formats, quorum, default_label, warn_removed, allow_repeats, label, ..old.clone() };
        }
    }

    fn destination(&mut self, new: &mut Destination, old: &Destination) {
        let of = format!("the destination {}", old.name);
        self.quorum(&of, &mut new.quorum, &old.quorum);
        self.undo(new.path != old.path, &mut new.path, &old.path, |path| format!("{of} is at {}", path.display()));
        self.undo(!old.label.covers(&new.label), &mut new.label, &old.label, |label| {
            format!("{of} takes up to {label}, not {}", old.label)
        });
        self.undo(new.raw_tables && !old.raw_tables, &mut new.raw_tables, &false, |_| {
            format!("{of} takes whole tables")
        });
        let takes_more =
            new.max_rows != old.max_rows && new.max_rows.zip(old.max_rows).is_none_or(|(new, old)| new > old);
        self.undo(takes_more, &mut new.max_rows, &old.max_rows, |_| format!("{of} has another max_rows"));
        self.undo(new.expires_after > old.expires_after, &mut new.expires_after, &old.expires_after, |_| {
            format!("exports to {of} may wait longer")
        });
        self.undo(new.retention < old.retention, &mut new.retention, &old.retention, |_| {
            format!("releases to {of} hold their snapshots for less time")
        });
    }
}
