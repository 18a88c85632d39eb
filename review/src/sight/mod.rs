//! Decides which values a viewer is shown.
//!
//! Anything that can quote data reaches a viewer in three steps:
//!
//! 1. [`Contents`] works out a [`Marking`] for one part of a request. The marking says who may see
//!    that part. Its label is the one that was recorded with the value, joined with the one that
//!    applies today.
//! 2. [`Marking::attach_to`] wraps the value in a [`Labelled`], whose fields are private.
//! 3. [`Sight::reveal`] is the only way to take the value out again. It applies the rules in
//!    [`Sight::may_see`], and raises the page's banner to cover the value.
//!
//! There is no way round these steps, because `clippy.toml` forbids the rest of this crate to read
//! an annex, and no interface can reach the ledger at all.
//!
//! To audit this module, read [`Sight::may_see`] and `marking.rs` first. Then read the `*_marking`
//! methods, in `request.rs` for all requests, and in `delivery.rs`, `export.rs`, `change.rs`,
//! `query.rs` and `findings.rs` for the rest.
#![expect(
    clippy::disallowed_methods,
    reason = "this is where annexes get their labels"
)]

mod change;
mod delivery;
mod export;
mod files;
mod findings;
mod marking;
mod query;
mod request;

use std::cell::RefCell;

use icelock_base::{Digest, Result};
use icelock_ledger::Session;
use icelock_site::{Site, failpoint};
use icelock_trust::{Label, Role};
use serde::de::DeserializeOwned;

pub use self::delivery::VisibleProfile;
pub use self::marking::{Content, Marking};
pub use self::request::Contents;
use crate::Viewer;

/// The text that replaces a value which the viewer may not see.
pub const MASKED: &str = "[masked]";

/// A value, together with the marking that says who may see it.
pub struct Labelled<T> {
    value: T,
    marking: Marking,
}

/// What one viewer may see on one page. It also keeps track of that page's banner.
pub struct Sight<'a> {
    site: &'a Site,
    pub viewer: Viewer<'a>,
    /// The most revealing kind of content that this page may show, whoever the viewer is.
    content_limit: Content,
    banner: RefCell<Label>,
}

impl Marking {
    /// Wraps a value, so that only [`Sight::reveal`] can take it out again.
    pub fn attach_to<T>(self, value: T) -> Labelled<T> {
        Labelled {
            value,
            marking: self,
        }
    }
}

impl<'a> Sight<'a> {
    /// Starts a page, with the lowest label as its banner.
    pub fn new(site: &'a Site, viewer: Viewer<'a>) -> Self {
        let content_limit = match viewer {
            Viewer::Log => Content::Names,
            Viewer::Administrator | Viewer::Person(_) => Content::ClassifiedValues,
        };
        Self {
            site,
            viewer,
            content_limit,
            banner: RefCell::new(site.labels.lowest()),
        }
    }

    /// Hides whatever reveals more than `content` does. Use this for a page that is passed on to
    /// others, or whose reading is not recorded. It never raises the limit.
    pub fn limited_to(self, content: Content) -> Self {
        Self {
            content_limit: self.content_limit.min(content),
            ..self
        }
    }

    /// Returns whether the viewer may see a value that has this marking. It leaves the banner as it
    /// is.
    pub fn may_see(&self, marking: &Marking) -> bool {
        // Only a test can switch masking off.
        if failpoint::is_unmasked() {
            return true;
        }

        // These two rules apply to every viewer, including the administrator.
        if marking.is_concealed {
            return false;
        }
        if marking.content > self.content_limit {
            return false;
        }

        // The remaining rules apply only to people.
        let person = match self.viewer {
            Viewer::Administrator | Viewer::Log => return true,
            Viewer::Person(person) => person,
        };

        // No clearance overrides these two rules, and nor does having written the value.
        if marking
            .hidden_from
            .as_ref()
            .is_some_and(|author| author.is(person))
        {
            return false;
        }
        let is_reviewer_or_auditor = person.is(Role::Reviewer) || person.is(Role::Auditor);
        if marking.is_only_for_reviewers_and_auditors && !is_reviewer_or_auditor {
            return false;
        }

        // Finally, the person needs a clearance that covers the label, unless they wrote the value
        // themselves.
        let wrote_it = marking
            .known_to
            .as_ref()
            .is_some_and(|author| author.is(person));
        wrote_it || self.is_cleared_for(marking)
    }

    /// Returns the value if the viewer may see it, and raises the banner to cover it.
    pub fn reveal<T>(&self, labelled: Labelled<T>) -> Option<T> {
        let Labelled { value, marking } = labelled;
        if !self.may_see(&marking) {
            return None;
        }

        // A value that someone sees only because they wrote it must not raise the banner above
        // their clearance.
        if self.is_cleared_for(&marking) {
            let label = marking.label.unwrap_or_else(|| self.site.labels.top());
            self.banner.replace_with(|banner| banner.join(&label));
        }
        Some(value)
    }

    /// Reveals a text, or returns [`MASKED`] if the viewer may not see it.
    pub fn reveal_text(&self, text: Labelled<String>) -> String {
        self.reveal(text).unwrap_or_else(|| MASKED.to_owned())
    }

    /// Reads and reveals an annex whose whole content has one marking. Returns `None` if the viewer
    /// may not see it, or if a purge has erased it.
    pub fn reveal_annex<T: DeserializeOwned>(
        &self,
        session: &mut Session<'_>,
        annex: Labelled<Digest>,
    ) -> Result<Option<T>> {
        if !self.may_see(&annex.marking) {
            return Ok(None);
        }
        let Some(content) = session.annex_unless_erased::<T>(&annex.value)? else {
            return Ok(None);
        };
        Ok(self.reveal(annex.marking.attach_to(content)))
    }

    /// Returns the highest label of everything that has been revealed so far.
    pub fn banner(&self) -> Label {
        self.banner.borrow().clone()
    }

    /// Compares the viewer's clearance with the marking's label, and ignores the marking's other
    /// rules.
    fn is_cleared_for(&self, marking: &Marking) -> bool {
        match self.viewer {
            Viewer::Administrator | Viewer::Log => true,
            Viewer::Person(person) => marking
                .label
                .as_ref()
                .is_some_and(|label| person.clearance.covers(label)),
        }
    }
}
