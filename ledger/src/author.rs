//! Checking that the author of a request would still be allowed to make it. If not, the request
//! goes no further.

use icelock_site::{Site, Tool};
use icelock_trust::{Person, PublicKey, Role};

use crate::{Kind, Request, RequestBody};

impl Request {
    /// Returns the person who sent or asked for the request, under today's configuration. The key
    /// is preferred to the name, because a person can be renamed.
    pub fn author<'a>(&self, site: &'a Site) -> Option<&'a Person> {
        match &self.by_key {
            Some(key) => site.holder_of(key),
            None => site.people.get(self.by.as_ref()?),
        }
    }

    /// Returns the reason, if there is one, why the request's author could no longer make it. The
    /// request cannot then be approved. A key or a temporary role that has merely expired since is
    /// not such a reason.
    pub fn objection_to_author(&self, site: &Site) -> Option<String> {
        let id = self.id;
        if self.is_unsigned() {
            let feed = site.feeds.get(self.feed()?)?;
            if feed.unsigned_folder.is_some() {
                return None;
            }
            return Some(format!(
                "{id} is unsigned, and the feed {} no longer takes that",
                feed.name
            ));
        }
        let name = self.by.as_ref()?;

        let Some(person) = self.author(site) else {
            let did = id.kind.authors_verb();
            if site.people.contains_key(name) {
                return Some(format!(
                    "the key with which {name} {did} {id} is no longer declared"
                ));
            }
            return Some(format!("{name}, who {did} {id}, is no longer declared"));
        };

        if let Some(key) = &self.by_key
            && self.is_revoked(person, key)
        {
            return Some(format!("the key that signed {id} was revoked"));
        }

        if !self.is_within_role_of(person, site) {
            return Some(match (id.kind, self.feed()) {
                (Kind::Import, Some(feed)) => {
                    format!("{name}, who sent {id}, no longer signs for {feed}")
                }
                (Kind::Import, None) | (Kind::Export | Kind::Change, _) => {
                    format!("{name}, who asked for {id}, no longer has a role that may")
                }
            });
        }

        let needs_clearance = match id.kind {
            Kind::Export => true,
            Kind::Import | Kind::Change => false,
        };
        let is_cleared = self
            .label
            .as_ref()
            .is_some_and(|label| site.labels.covers(&person.clearance, label));
        if needs_clearance && !is_cleared {
            return Some(format!(
                "{name}, who asked for {id}, is no longer cleared for it"
            ));
        }
        None
    }

    /// Returns whether the configuration, the key's own file or a CRL has revoked what signed.
    fn is_revoked(&self, person: &Person, key: &PublicKey) -> bool {
        if let Some(signed_with) = self.import().and_then(|import| import.signed_with.as_ref())
            && person
                .find_verifying_key(key)
                .is_some_and(|key| key.has_revoked(signed_with))
        {
            return true;
        }
        person
            .find_key(key)
            .is_some_and(|held_key| held_key.revoked)
    }

    /// Returns whether today's configuration gives the person a role that allowed this request when
    /// it was made.
    fn is_within_role_of(&self, person: &Person, site: &Site) -> bool {
        let has_any = |roles: &[Role]| roles.iter().any(|role| person.was(*role, self.created_at));
        match &self.body {
            RequestBody::Import(import) => {
                let feed = import.feed.as_ref().and_then(|feed| site.feeds.get(feed));
                feed.is_some_and(|feed| feed.has_signer(person, self.created_at))
            }
            RequestBody::Export(export) if export.is_submission => {
                has_any(&[Role::Analyst, Role::Reader])
            }
            RequestBody::Export(export) if export.is_whole_table => {
                has_any(&[Role::Analyst, Role::Auditor])
            }
            RequestBody::Export(export) if !export.metrics.is_empty() => {
                let has_tool = site
                    .agents
                    .get(&person.name)
                    .is_some_and(|agent| agent.tools.contains(&Tool::RequestExport));
                has_any(&[Role::Analyst]) || (has_any(&[Role::Agent]) && has_tool)
            }
            RequestBody::Export(_) | RequestBody::Change(_) => {
                has_any(&[Role::Operator, Role::Reviewer, Role::Auditor])
            }
        }
    }
}
