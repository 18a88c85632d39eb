use std::collections::{BTreeMap, BTreeSet};

use chrono::{DateTime, Utc};
use icelock_site::{Quorum, Site};
use icelock_trust::{HeldKey, LabelScheme, Lent, Role};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Request, RequestBody, SignIn};

/// Who could decide what under one version of the configuration, so that old decisions can be judged by it.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Policy {
    pub labels: LabelScheme,
    pub people: BTreeMap<String, Enrolled>,
    pub feeds: BTreeMap<String, Quorum>,
    pub destinations: BTreeMap<String, Quorum>,
    /// For changes that belong to no feed.
    pub review: Quorum,
    pub policy_changes: bool,
}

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
        let people = site.people.values().map(|person| {
            (
                person.name.clone(),
                Enrolled {
                    keys: person.keys.clone(),
                    oidc: person.oidc.clone(),
                    lent: person.lent.clone(),
                    roles: person.roles.clone(),
                    clearance: person.clearance.to_string(),
                },
            )
        });
        Self {
            labels: site.labels.clone(),
            people: people.collect(),
            review: site.review.quorum.clone(),
            policy_changes: site.review.policy_changes,
            feeds: site.feeds.values().map(|feed| (feed.name.clone(), feed.quorum.clone())).collect(),
            destinations: site
                .destinations
                .values()
                .map(|destination| (destination.name.clone(), destination.quorum.clone()))
                .collect(),
        }
    }

    pub(crate) fn quorum(&self, request: &Request) -> Option<&Quorum> {
        match &request.body {
            RequestBody::Import(import) => self.feeds.get(import.feed.as_ref()?),
            RequestBody::Export(export) => self.destinations.get(&export.destination),
            RequestBody::Change(change) => {
                let of_feed = change.feed.as_ref().and_then(|feed| self.feeds.get(feed));
                Some(of_feed.unwrap_or(&self.review))
            }
        }
    }

    /// Whether this was how the person could sign at that time, and they were a reviewer who was named and cleared.
    pub(crate) fn admitted(&self, name: &str, credential: &SignIn, at: DateTime<Utc>, request: &Request) -> bool {
        let is_cleared = |person: &Enrolled| {
            let clearance = self.labels.parse(&person.clearance);
            clearance.is_ok_and(|clearance| {
                request.label.as_ref().is_some_and(|label| self.labels.covers(&clearance, label))
            })
        };
        let is_them = |person: &Enrolled| match credential {
            SignIn::Oidc { subject, .. } => person.oidc.as_ref() == Some(subject),
            other => person.keys.iter().any(|held| Some(held.key) == other.key() && held.objection(at).is_none()),
        };
        let reviews = |person: &Enrolled| {
            person.roles.contains(&Role::Reviewer) || person.lent.iter().any(|lent| lent.gives(Role::Reviewer, at))
        };
        self.quorum(request).is_some_and(|quorum| {
            quorum.admits_reviewer(name) && !(quorum.personal_signatures && credential.is_browser())
        }) && self.people.get(name).is_some_and(|person| is_them(person) && reviews(person) && is_cleared(person))
    }
}
