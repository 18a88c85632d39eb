use std::collections::{BTreeMap, BTreeSet};

use chrono::{DateTime, Utc};
use icelock_site::{Quorum, Site};
use icelock_trust::{HeldKey, LabelScheme, PublicKey, Role};
use serde::{Deserialize, Serialize};

use crate::Request;

/// Who could decide what under one version of the configuration, so that old decisions can be judged by it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Policy {
    pub labels: LabelScheme,
    pub people: BTreeMap<String, Enrolled>,
    pub feeds: BTreeMap<String, Quorum>,
    pub destinations: BTreeMap<String, Quorum>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Enrolled {
    pub keys: Vec<HeldKey>,
    pub roles: BTreeSet<Role>,
    pub clearance: String,
}

impl Policy {
    pub(crate) fn of(site: &Site) -> Self {
        let people = site.people.values().map(|person| {
            (
                person.name.clone(),
                Enrolled {
                    keys: person.keys.clone(),
                    roles: person.roles.clone(),
                    clearance: person.clearance.to_string(),
                },
            )
        });
        Self {
            labels: site.labels.clone(),
            people: people.collect(),
            feeds: site.feeds.values().map(|feed| (feed.name.clone(), feed.quorum.clone())).collect(),
            destinations: site
                .destinations
                .values()
                .map(|destination| (destination.name.clone(), destination.quorum.clone()))
                .collect(),
        }
    }

    pub(crate) fn quorum(&self, request: &Request) -> Option<&Quorum> {
        let of_feed = request.feed.as_ref().and_then(|feed| self.feeds.get(feed));
        of_feed.or_else(|| self.destinations.get(request.destination.as_ref()?))
    }

    /// Whether this key was this person's and valid at that time, and they were a reviewer who was named and cleared for the request.
    pub(crate) fn admitted(&self, name: &str, key: &PublicKey, at: DateTime<Utc>, request: &Request) -> bool {
        let is_cleared = |person: &Enrolled| {
            let clearance = self.labels.parse(&person.clearance);
            clearance.is_ok_and(|clearance| {
                request.label.as_ref().is_some_and(|label| self.labels.covers(&clearance, label))
            })
        };
        self.quorum(request).is_some_and(|quorum| quorum.names(name))
            && self.people.get(name).is_some_and(|person| {
                person.keys.iter().any(|held| held.key == *key && held.objection(at).is_none())
                    && person.roles.contains(&Role::Reviewer)
                    && is_cleared(person)
            })
    }
}
