//! The part of the configuration that the ledger records, so that decisions can be verified without
//! the site.

use std::collections::{BTreeMap, BTreeSet};

use chrono::{DateTime, Utc};
use icelock_site::{Quorum, Site};
use icelock_trust::{HeldKey, LabelScheme, Lent, Person, Role};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Request, RequestBody, SignIn};

/// A record of who could decide what under one version of the configuration. Old decisions are
/// verified against it.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Policy {
    pub labels: LabelScheme,
    pub people: BTreeMap<String, Enrolled>,
    pub feeds: BTreeMap<String, Quorum>,
    pub destinations: BTreeMap<String, Quorum>,
    /// The quorum for changes that belong to no feed.
    pub review: Quorum,
    pub policy_changes: bool,
}

/// A person, as one version of the configuration declared them.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Enrolled {
    pub keys: Vec<HeldKey>,
    pub oidc: Option<String>,
    pub roles: BTreeSet<Role>,
    pub lent: Vec<Lent>,
    pub clearance: String,
}

impl Policy {
    pub(crate) fn of(site: &Site) -> Self {
        let people = site
            .people
            .values()
            .map(|person| (person.name.clone(), Enrolled::of(person)));
        let feeds = site
            .feeds
            .values()
            .map(|feed| (feed.name.clone(), feed.quorum.clone()));
        let destinations = site
            .destinations
            .values()
            .map(|destination| (destination.name.clone(), destination.quorum.clone()));

        Self {
            labels: site.labels.clone(),
            people: people.collect(),
            feeds: feeds.collect(),
            destinations: destinations.collect(),
            review: site.review.quorum.clone(),
            policy_changes: site.review.policy_changes,
        }
    }

    /// Returns the quorum that applies to a request, or `None` if its feed or destination is not
    /// declared.
    pub(crate) fn quorum(&self, request: &Request) -> Option<&Quorum> {
        match &request.body {
            RequestBody::Import(import) => self.feeds.get(import.feed.as_ref()?),
            RequestBody::Export(export) => self.destinations.get(&export.destination),
            RequestBody::Change(change) => {
                let feed_quorum = change.feed.as_ref().and_then(|feed| self.feeds.get(feed));
                Some(feed_quorum.unwrap_or(&self.review))
            }
        }
    }

    /// Returns whether the named person could decide a request with this credential at the time
    /// `at`. They must have been a reviewer whom the quorum admits, and who is cleared for the
    /// request.
    pub(crate) fn could_decide(
        &self,
        name: &str,
        credential: &SignIn,
        at: DateTime<Utc>,
        request: &Request,
    ) -> bool {
        let Some(quorum) = self.quorum(request) else {
            return false;
        };
        if !quorum.admits_reviewer(name) {
            return false;
        }
        if quorum.personal_signatures && credential.is_browser() {
            return false;
        }

        let Some(person) = self.people.get(name) else {
            return false;
        };
        person.held_credential(credential, at)
            && person.was_reviewer(at)
            && self.is_cleared(person, request)
    }

    fn is_cleared(&self, person: &Enrolled, request: &Request) -> bool {
        let Ok(clearance) = self.labels.parse(&person.clearance) else {
            return false;
        };
        request
            .label
            .as_ref()
            .is_some_and(|label| self.labels.covers(&clearance, label))
    }
}

impl Enrolled {
    fn of(person: &Person) -> Self {
        Self {
            keys: person.keys.clone(),
            oidc: person.oidc.clone(),
            roles: person.roles.clone(),
            lent: person.lent.clone(),
            clearance: person.clearance.to_string(),
        }
    }

    /// Returns whether the credential is this person's, and was valid at the time `at`.
    fn held_credential(&self, credential: &SignIn, at: DateTime<Utc>) -> bool {
        match credential {
            SignIn::Oidc { subject, .. } => self.oidc.as_ref() == Some(subject),
            SignIn::Local { key } | SignIn::Challenge { key } | SignIn::Link { key } => self
                .keys
                .iter()
                .any(|held_key| held_key.key == *key && held_key.objection(at).is_none()),
        }
    }

    fn was_reviewer(&self, at: DateTime<Utc>) -> bool {
        self.roles.contains(&Role::Reviewer)
            || self.lent.iter().any(|lent| lent.gives(Role::Reviewer, at))
    }
}
