//! Describes who may see a value, with a label and a few rules that no clearance overrides.

use icelock_ledger::Request;
use icelock_trust::{Label, LabelScheme, Person, PublicKey};

/// The conditions under which a value may be shown. [`Sight::may_see`](super::Sight::may_see)
/// applies them.
///
/// A marking starts from a label, and each method adds a condition. The one exception is
/// [`Marking::known_to_author_of`], which lets one more person see the value.
#[derive(Clone)]
pub struct Marking {
    /// The label that a person's clearance must cover. It is `None` if the label is unknown or can
    /// no longer be parsed, and then no person's clearance covers it.
    pub(super) label: Option<Label>,
    pub(super) content: Content,
    /// Whether the value is hidden from everyone, even the administrator, as it is while a purge
    /// awaits review.
    pub(super) is_concealed: bool,
    /// Whether the value is hidden from people who are neither reviewers nor auditors, because they
    /// have no use for it.
    pub(super) is_only_for_reviewers_and_auditors: bool,
    /// A person who must not learn the value, whatever their clearance and their other roles.
    pub(super) hidden_from: Option<Author>,
    /// A person who wrote the value, and who therefore needs no clearance for it. The other
    /// conditions still apply.
    pub(super) known_to: Option<Author>,
}

/// How much a value reveals, from least to most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Content {
    /// Names, and no values from a table. A log shows only these, as does anything that is written
    /// for others to keep.
    Names,
    /// Values from columns that are not classified.
    Values,
    /// Values from classified columns.
    ClassifiedValues,
}

/// The person who sent or asked for a request.
#[derive(Clone)]
pub(super) struct Author {
    name: Option<String>,
    key: Option<PublicKey>,
}

impl Marking {
    /// Returns the marking for a name that anyone who is cleared for `label` may see.
    pub fn of(label: Label) -> Self {
        Self {
            label: Some(label),
            content: Content::Names,
            is_concealed: false,
            is_only_for_reviewers_and_auditors: false,
            hidden_from: None,
            known_to: None,
        }
    }

    /// Does the same as [`Marking::of`], for a label that was stored as text.
    pub fn of_stored_label(scheme: &LabelScheme, label: &str) -> Self {
        Self::of(scheme.lowest()).join_stored_labels(scheme, [label])
    }

    /// Returns the label, or `None` if it is unknown.
    pub fn label(&self) -> Option<&Label> {
        self.label.as_ref()
    }

    /// Raises the label so that it also covers `other`.
    ///
    /// `None` stands for an unknown label, not for an absent one. It makes this marking's label
    /// unknown for good, so that no person's clearance covers it.
    pub fn join_label(self, other: Option<&Label>) -> Self {
        let label = match (&self.label, other) {
            (Some(label), Some(other)) => Some(label.join(other)),
            (None, _) | (_, None) => None,
        };
        Self { label, ..self }
    }

    /// Raises the label so that it also covers each of `labels`, which were stored as text. A label
    /// that can no longer be parsed counts as unknown. If there are no labels, such as for an empty
    /// `Option`, nothing changes.
    pub fn join_stored_labels(
        self,
        scheme: &LabelScheme,
        labels: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Self {
        let mut marking = self;
        for stored in labels {
            let label = scheme.parse(stored.as_ref()).ok();
            marking = marking.join_label(label.as_ref());
        }
        marking
    }

    /// Says that the value reveals at least as much as `content`. This never lowers the marking's
    /// content.
    pub fn containing(self, content: Content) -> Self {
        Self {
            content: self.content.max(content),
            ..self
        }
    }

    /// Hides the value from everyone if `is_concealed` is true. A value that is already concealed
    /// stays so.
    pub fn concealed_if(self, is_concealed: bool) -> Self {
        Self {
            is_concealed: self.is_concealed || is_concealed,
            ..self
        }
    }

    /// Hides the value from people who are neither reviewers nor auditors.
    pub fn only_for_reviewers_and_auditors(self) -> Self {
        Self {
            is_only_for_reviewers_and_auditors: true,
            ..self
        }
    }

    /// Hides the value from the person who sent or asked for `request`.
    pub fn hidden_from_author_of(self, request: &Request) -> Self {
        Self {
            hidden_from: Some(Author::of(request)),
            ..self
        }
    }

    /// Lets the person who sent or asked for `request` see the value without being cleared for its
    /// label.
    pub fn known_to_author_of(self, request: &Request) -> Self {
        Self {
            known_to: Some(Author::of(request)),
            ..self
        }
    }
}

impl Author {
    fn of(request: &Request) -> Self {
        Self {
            name: request.by.clone(),
            key: request.by_key,
        }
    }

    /// Returns whether `person` is this author. Either the name or the key is enough, as in
    /// [`Request::is_by`].
    pub(super) fn is(&self, person: &Person) -> bool {
        let has_name = self.name.as_ref() == Some(&person.name);
        has_name || self.key.is_some_and(|key| person.find_key(&key).is_some())
    }
}
