//! Narrowing an edit of the destinations, and of the quorums that decide on them and on feeds.

use icelock_base::text;
use icelock_site::{Destination, Quorum, Site};
use icelock_trust::encryption::Recipients;

use super::narrowing::Narrowing;

impl Narrowing {
    pub(super) fn narrow_destinations(&mut self, site: &mut Site, before: &Site) {
        for (name, destination) in &mut site.destinations {
            match before.destinations.get(name) {
                Some(old) => self.narrow_destination(destination, old),
                None => {
                    let mut content = if destination.raw_tables {
                        "whole tables".to_owned()
                    } else {
                        "aggregates".to_owned()
                    };
                    if destination.files {
                        content += " and submitted files";
                    }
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

    fn narrow_destination(&mut self, new: &mut Destination, old: &Destination) {
        // A new setting does not compile until it is named here, so none can escape review.
        let Destination {
            name,
            // These are narrowed one by one.
            quorum: _,
            path: _,
            label: _,
            raw_tables: _,
            files: _,
            types: _,
            max_size: _,
            max_rows: _,
            expires_after: _,
            retention: _,
            encrypt_to: _,
            // This is only a header of the releases.
            feed: _,
        } = old;

        let subject = format!("the destination {name}");
        self.narrow_quorum(&subject, &mut new.quorum, &old.quorum);
        self.revert_if(new.files && !old.files, &mut new.files, &false, |_| {
            format!("submitted files may go to {subject}")
        });
        for kind in new.types.extract_if(.., |kind| !old.types.contains(kind)) {
            self.record(format!("files of the type {kind} may go to {subject}, although reviewers cannot see all of them"));
        }
        self.revert_if(
            new.max_size > old.max_size,
            &mut new.max_size,
            &old.max_size,
            |bytes| {
                format!(
                    "a submission to {subject} may have {}",
                    text::counted(*bytes, "byte")
                )
            },
        );

        if let Some(known) = old.encrypt_to.as_ref().map(Recipients::names) {
            match &mut new.encrypt_to {
                // A key that the edit revokes or removes must get nothing while its successor
                // waits.
                Some(recipients) if recipients.names().iter().any(|name| !known.contains(name)) => {
                    self.record(format!(
                        "releases to {subject} are encrypted to {}",
                        text::list(recipients.names())
                    ));
                    recipients.retain(&known);
                }
                Some(_) => {}
                None => {
                    self.record(format!("releases to {subject} are not encrypted"));
                    new.encrypt_to = old.encrypt_to.clone();
                }
            }
        }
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
