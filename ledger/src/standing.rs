//! Whether whoever sent or asked for a request still could. One whose author has lost their standing goes no further.

use icelock_site::{Site, Tool};
use icelock_trust::{Person, Role};

use crate::{Kind, Request, RequestBody};

impl Request {
    /// Who sent or asked for it, under today's configuration. A key outlasts a change of name.
    pub fn author<'a>(&self, site: &'a Site) -> Option<&'a Person> {
        match &self.by_key {
            Some(key) => site.holder_of(key),
            None => site.people.get(self.by.as_ref()?),
        }
    }

    /// Why it cannot be approved. A key or a loan that has merely run out since then is no reason.
    pub fn objection_to_author(&self, site: &Site) -> Option<String> {
        let (id, name) = (self.id, self.by.as_ref()?);
        let did = id.kind.authors_verb();
        let Some(person) = self.author(site) else {
            return Some(match site.people.contains_key(name) {
                true => format!("the key with which {name} {did} {id} is no longer declared"),
                false => format!("{name}, who {did} {id}, is no longer declared"),
            });
        };
        if self.by_key.and_then(|key| person.find_key(&key)).is_some_and(|held| held.revoked) {
            return Some(format!("the key that signed {id} was revoked"));
        }
        if !self.is_within_role_of(person, site) {
            return Some(match self.feed() {
                Some(feed) if id.kind == Kind::Import => format!("{name}, who sent {id}, no longer signs for {feed}"),
                _ => format!("{name}, who asked for {id}, no longer has a role that may"),
            });
        }
        let is_cleared = self.label.as_ref().is_some_and(|label| site.labels.covers(&person.clearance, label));
        (id.kind == Kind::Export && !is_cleared)
            .then(|| format!("{name}, who asked for {id}, is no longer cleared for it"))
    }

    fn is_within_role_of(&self, person: &Person, site: &Site) -> bool {
        let has_any = |roles: &[Role]| roles.iter().any(|role| person.was(*role, self.created_at));
        match &self.body {
            RequestBody::Import(import) => {
                let feed = import.feed.as_ref().and_then(|feed| site.feeds.get(feed));
                feed.is_some_and(|feed| feed.has_signer(person, self.created_at))
            }
            RequestBody::Export(export) if export.is_whole_table => has_any(&[Role::Analyst, Role::Auditor]),
            RequestBody::Export(export) if !export.metrics.is_empty() => {
                let has_tool =
                    site.agents.get(&person.name).is_some_and(|agent| agent.tools.contains(&Tool::RequestExport));
                has_any(&[Role::Analyst]) || (has_any(&[Role::Agent]) && has_tool)
            }
            RequestBody::Export(_) | RequestBody::Change(_) => {
                has_any(&[Role::Operator, Role::Reviewer, Role::Auditor])
            }
        }
    }
}
