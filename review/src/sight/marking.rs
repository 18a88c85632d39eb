//! Who may see a value: its label, and the few rules that no clearance overrides.

use icelock_ledger::Request;
use icelock_trust::{Label, LabelScheme, Person, PublicKey};

#[derive(Clone)]
pub struct Marking {
    /// `None` if it is unknown, or can no longer be read. No person's clearance covers that.
    pub(super) label: Option<Label>,
    pub(super) content: Content,
    /// A purge awaits review, so not even the administrator is shown it.
    pub(super) is_concealed: bool,
    /// Only reviewers and auditors have a use for it.
    pub(super) is_for_judges: bool,
    /// They must not learn it, whatever their clearance and their other roles.
    pub(super) kept_from: Option<Author>,
    /// They wrote it themselves.
    pub(super) known_to: Option<Author>,
}

/// How much a value tells. A log, and whatever is written for others to keep, has only names.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Content {
    Names,
    Values,
    ClassifiedValues,
}

/// Whoever sent or asked for a request.
#[derive(Clone)]
pub(super) struct Author {
    name: Option<String>,
    key: Option<PublicKey>,
}

impl Marking {
    pub fn of(label: Label) -> Self {
        Self {
            label: Some(label),
            content: Content::Names,
            is_concealed: false,
            is_for_judges: false,
            kept_from: None,
            known_to: None,
        }
    }

    /// Of a label that was stored as text.
    pub fn written(scheme: &LabelScheme, label: &str) -> Self {
        Self::of(scheme.lowest()).and_written(scheme, [label])
    }

    /// Returns the label, or `None` if it is unknown.
    pub fn label(&self) -> Option<&Label> {
        self.label.as_ref()
    }

    /// `None` is a label that is unknown.
    pub fn and(self, other: Option<&Label>) -> Self {
        Self { label: self.label.zip(other).map(|(own, other)| own.join(other)), ..self }
    }

    pub fn and_written(self, scheme: &LabelScheme, labels: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        labels.into_iter().fold(self, |marking, label| marking.and(scheme.parse(label.as_ref()).ok().as_ref()))
    }

    pub fn holding(self, content: Content) -> Self {
        Self { content: self.content.max(content), ..self }
    }

    pub fn concealed_if(self, is_concealed: bool) -> Self {
        Self { is_concealed: self.is_concealed || is_concealed, ..self }
    }

    pub fn for_judges(self) -> Self {
        Self { is_for_judges: true, ..self }
    }

    pub fn kept_from_author_of(self, request: &Request) -> Self {
        Self { kept_from: Some(Author::of(request)), ..self }
    }

    pub fn known_to_author_of(self, request: &Request) -> Self {
        Self { known_to: Some(Author::of(request)), ..self }
    }
}

impl Author {
    fn of(request: &Request) -> Self {
        Self { name: request.by.clone(), key: request.by_key }
    }

    /// By name or by key, as [`Request::is_by`].
    pub fn is(&self, person: &Person) -> bool {
        self.name.as_ref() == Some(&person.name) || self.key.is_some_and(|key| person.find_key(&key).is_some())
    }
}
