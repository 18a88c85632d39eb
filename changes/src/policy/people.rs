//! Who may sign, in which roles, and up to which label.

use icelock_base::text;
use icelock_site::{Agent, Site};
use icelock_trust::{HeldKey, Lent, Person};

use super::Narrowing;

impl Narrowing {
    pub(super) fn people(&mut self, site: &mut Site, before: &Site) {
        site.people.retain(|name, person| {
            match before.people.get(name) {
                Some(old) => self.person(person, old),
                None => {
                    let roles =
                        text::list(person.roles.iter().copied().chain(person.lent.iter().map(|lent| lent.role)));
                    let signs =
                        text::list(person.keys.iter().map(|held| held.key.fingerprint()).chain(person.oidc.clone()));
                    self.note(format!("{name} is new: {roles}, cleared for {}, known by {signs}", person.clearance));
                }
            }
            before.people.contains_key(name)
        });
        site.agents.retain(|name, agent| {
            let old = before.agents.get(name).cloned().unwrap_or_default();
            self.agent(name, agent, &old);
            site.people.contains_key(name)
        });
    }

    fn person(&mut self, new: &mut Person, old: &Person) {
        let name = &old.name;
        new.keys.retain_mut(|held| {
            let (was, key) = (old.find_key(&held.key), held.key.fingerprint());
            match was {
                Some(was)
                    if !held.revoked
                        && (was.revoked
                            || held.from < was.from
                            || was.until.is_some_and(|end| held.until.is_none_or(|until| until > end))) =>
                {
                    self.note(format!("the key {key} of {name} is valid when it was not"));
                    *held = HeldKey {
                        from: held.from.max(was.from),
                        until: held.until.into_iter().chain(was.until).min(),
                        ..was.clone()
                    };
                }
                Some(_) => {}
                None => self.note(format!("{name} has a new key, {key}")),
            }
            was.is_some()
        });
        if let Some(account) = new.oidc.take_if(|account| Some(&*account) != old.oidc.as_ref()) {
            self.note(format!("{name} signs in as {account}"));
        }
        for role in new.roles.extract_if(.., |role| !old.roles.contains(role)) {
            self.note(format!("{name} gains the role {role}"));
        }
        let was_given = |lent: &Lent| {
            old.roles.contains(&lent.role)
                || old.lent.iter().any(|was| was.role == lent.role && was.from <= lent.from && was.until >= lent.until)
        };
        for lent in Vec::from_iter(new.lent.extract_if(.., |lent| !was_given(lent))) {
            self.note(format!("{name} is lent the role {} until {}", lent.role, text::time(lent.until)));
            new.lent.extend(old.lent.iter().filter(|was| was.role == lent.role).cloned());
        }
        self.undo(!old.clearance.covers(&new.clearance), &mut new.clearance, &old.clearance, |to| {
            format!("the clearance of {name} goes from {} to {to}", old.clearance)
        });
    }

    fn agent(&mut self, name: &str, new: &mut Agent, old: &Agent) {
        for tool in new.tools.extract_if(.., |tool| !old.tools.contains(tool)) {
            self.note(format!("the agent {name} may call {tool}"));
        }
        let allowance = |agent: &Agent| [agent.cells, agent.calls_per_minute.into(), agent.pending_exports as u64];
        if allowance(new).iter().zip(allowance(old)).any(|(new, old)| *new > old) {
            self.note(format!("the agent {name} may have more cells, calls or pending exports"));
            (new.cells, new.calls_per_minute) =
                (new.cells.min(old.cells), new.calls_per_minute.min(old.calls_per_minute));
            new.pending_exports = new.pending_exports.min(old.pending_exports);
        }
    }
}
