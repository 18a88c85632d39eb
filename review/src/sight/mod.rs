//! Whatever can quote data comes out of the ledger with its label, and [`Sight::reveal`] alone takes it from there.
//!
//! The labels are those that were recorded with the value, joined with today's. `clippy.toml` forbids the rest of this
//! crate to read an annex, and no interface can reach the ledger at all.
#![expect(clippy::disallowed_methods, reason = "this is where annexes get their labels")]

mod change;
mod delivery;

mod export;
mod findings;
mod marking;
mod request;

use std::cell::RefCell;

use icelock_base::{Digest, Result};
use icelock_ledger::Session;
use icelock_site::{Site, failpoint};
use icelock_trust::{Label, Role};
use serde::de::DeserializeOwned;

pub use self::delivery::SeenProfile;
pub use self::marking::{Content, Marking};
pub use self::request::Contents;
use crate::Viewer;

/// What stands in the place of a value that its viewer may not see.
pub const MASKED: &str = "[masked]";

/// A value, and who may see it.
pub struct Labelled<T> {
    value: T,
    marking: Marking,
}

/// One viewer, looking at one page.
pub struct Sight<'a> {
    site: &'a Site,
    pub viewer: Viewer<'a>,
    deepest: Content,
    banner: RefCell<Label>,
}

impl Marking {
    pub fn on<T>(self, value: T) -> Labelled<T> {
        Labelled { value, marking: self }
    }
}

impl<'a> Sight<'a> {
    pub fn new(site: &'a Site, viewer: Viewer<'a>) -> Self {
        let deepest = if matches!(viewer, Viewer::Log) { Content::Names } else { Content::ClassifiedValues };
        Self { site, viewer, deepest, banner: site.labels.lowest().into() }
    }

    /// For a page that is passed on, or whose reading is not recorded.
    pub fn no_deeper_than(self, content: Content) -> Self {
        Self { deepest: self.deepest.min(content), ..self }
    }

    /// The value, if this viewer may see it. The banner then covers it.
    pub fn reveal<T>(&self, Labelled { value, marking }: Labelled<T>) -> Option<T> {
        if !self.admits(&marking) {
            return None;
        }
        // What someone sees only because they wrote it must not put a banner above their clearance.
        if self.is_cleared_for(&marking) {
            let label = marking.label.unwrap_or_else(|| self.site.labels.top());
            self.banner.replace_with(|banner| banner.join(&label));
        }
        Some(value)
    }

    pub fn reveal_text(&self, text: Labelled<String>) -> String {
        self.reveal(text).unwrap_or_else(|| MASKED.to_owned())
    }

    /// An annex that has one label throughout. `None` also if a purge has erased it.
    pub fn open<T: DeserializeOwned>(&self, session: &mut Session<'_>, annex: Labelled<Digest>) -> Result<Option<T>> {
        if !self.admits(&annex.marking) {
            return Ok(None);
        }
        let content = session.kept(&annex.value)?;
        Ok(content.and_then(|content| self.reveal(annex.marking.on(content))))
    }

    /// The highest label of all that has been revealed.
    pub fn banner(&self) -> Label {
        self.banner.borrow().clone()
    }

    /// Whether [`Sight::reveal`] would give a value that is marked so.
    pub fn admits(&self, marking: &Marking) -> bool {
        if failpoint::is_unmasked() {
            return true;
        } else if marking.is_concealed || marking.content > self.deepest {
            return false;
        }
        let Viewer::Person(person) = self.viewer else { return true };
        let is_judge = person.is(Role::Reviewer) || person.is(Role::Auditor);
        let is_kept_from_them = marking.kept_from.as_ref().is_some_and(|author| author.is(person));
        let is_their_own = marking.known_to.as_ref().is_some_and(|author| author.is(person));
        !is_kept_from_them && (is_judge || !marking.is_for_judges) && (is_their_own || self.is_cleared_for(marking))
    }

    fn is_cleared_for(&self, marking: &Marking) -> bool {
        match self.viewer {
            Viewer::Administrator | Viewer::Log => true,
            Viewer::Person(person) => marking.label.as_ref().is_some_and(|label| person.clearance.covers(label)),
        }
    }
}
