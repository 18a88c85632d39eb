//! Narrowing an edit of the people and the agents: who may sign, in which roles, and up to which
//! label.

use icelock_base::text;
use icelock_site::{Agent, Site};
use icelock_trust::{HeldKey, Lent, Person};

use super::narrowing::Narrowing;

impl Narrowing {
    pub(super) fn narrow_people(&mut self, site: &mut Site, before: &Site) {
        for (name, person) in &mut site.people {
            match before.people.get(name) {
                Some(old) => self.narrow_person(person, old),
                None => self.record(describe_new_person(name, person)),
            }
        }
        site.people
            .retain(|name, _| before.people.contains_key(name));

        for (name, agent) in &mut site.agents {
            let old = before.agents.get(name).cloned().unwrap_or_default();
            self.narrow_agent(name, agent, &old);
        }
        site.agents.retain(|name, _| site.people.contains_key(name));
    }

    fn narrow_person(&mut self, new: &mut Person, old: &Person) {
        let name = &old.name;
        self.narrow_keys(new, old);

        if let Some(account) = new
            .oidc
            .take_if(|account| Some(&*account) != old.oidc.as_ref())
        {
            self.record(format!("{name} signs in as {account}"));
        }
        for role in new.roles.extract_if(.., |role| !old.roles.contains(role)) {
            self.record(format!("{name} gains the role {role}"));
        }

        // A temporary role that is new or lasts longer gives way to the old periods of that role.
        let wider_loans = Vec::from_iter(
            new.lent
                .extract_if(.., |lent| !had_role_throughout(old, lent)),
        );
        for lent in wider_loans {
            self.record(format!(
                "{name} is lent the role {} until {}",
                lent.role,
                text::time(lent.until)
            ));
            new.lent.extend(
                old.lent
                    .iter()
                    .filter(|old_lent| old_lent.role == lent.role)
                    .cloned(),
            );
        }

        self.revert_if(
            !old.clearance.covers(&new.clearance),
            &mut new.clearance,
            &old.clearance,
            |clearance| {
                format!(
                    "the clearance of {name} goes from {} to {clearance}",
                    old.clearance
                )
            },
        );
    }

    /// Leaves out each new key, and limits each other key to the time in which both versions say
    /// that it is valid.
    fn narrow_keys(&mut self, new: &mut Person, old: &Person) {
        let name = &old.name;
        for held in &mut new.keys {
            let fingerprint = held.key.fingerprint();
            let Some(old_held) = old.find_key(&held.key) else {
                self.record(format!("{name} has a new key, {fingerprint}"));
                continue;
            };

            if is_valid_for_longer(held, old_held) {
                self.record(format!(
                    "the key {fingerprint} of {name} is valid when it was not"
                ));
                let from = held.from.max(old_held.from);
                let until = match (held.until, old_held.until) {
                    (Some(new_end), Some(old_end)) => Some(new_end.min(old_end)),
                    (Some(end), None) | (None, Some(end)) => Some(end),
                    (None, None) => None,
                };
                *held = HeldKey {
                    from,
                    until,
                    ..old_held.clone()
                };
            }
        }
        new.keys.retain(|held| old.find_key(&held.key).is_some());

        // A key's own file can add subkeys or extend its life, and a CRL can be exchanged.
        new.verifying_keys
            .retain(|key| old.find_key(&key.public()).is_some());
        for key in &mut new.verifying_keys {
            let fingerprint = key.public().fingerprint();
            for widening in old
                .find_verifying_key(&key.public())
                .map(|old_key| key.narrow_to(old_key))
                .unwrap_or_default()
            {
                self.record(format!("the key {fingerprint} of {name}: {widening}"));
            }
        }
    }

    fn narrow_agent(&mut self, name: &str, new: &mut Agent, old: &Agent) {
        for tool in new.tools.extract_if(.., |tool| !old.tools.contains(tool)) {
            self.record(format!("the agent {name} may call {tool}"));
        }

        let has_higher_limit = new.cells > old.cells
            || new.calls_per_minute > old.calls_per_minute
            || new.pending_exports > old.pending_exports;
        if has_higher_limit {
            self.record(format!(
                "the agent {name} may have more cells, calls or pending exports"
            ));
            new.cells = new.cells.min(old.cells);
            new.calls_per_minute = new.calls_per_minute.min(old.calls_per_minute);
            new.pending_exports = new.pending_exports.min(old.pending_exports);
        }
    }
}

fn describe_new_person(name: &str, person: &Person) -> String {
    let temporary_roles = person.lent.iter().map(|lent| lent.role);
    let roles = text::list(person.roles.iter().copied().chain(temporary_roles));
    let fingerprints = person.keys.iter().map(|held| held.key.fingerprint());
    let credentials = text::list(fingerprints.chain(person.oidc.clone()));
    format!(
        "{name} is new: {roles}, cleared for {}, known by {credentials}",
        person.clearance
    )
}

/// Returns whether a key is valid at some time at which its old record says that it is not.
fn is_valid_for_longer(new: &HeldKey, old: &HeldKey) -> bool {
    if new.revoked {
        return false;
    }

    let begins_earlier = new.from < old.from;
    let ends_later = match (new.until, old.until) {
        (Some(new_end), Some(old_end)) => new_end > old_end,
        (None, Some(_)) => true,
        (_, None) => false,
    };
    old.revoked || begins_earlier || ends_later
}

/// Returns whether a person already had a temporary role for its whole period, either permanently
/// or temporarily.
fn had_role_throughout(person: &Person, lent: &Lent) -> bool {
    let covers_period =
        |old: &Lent| old.role == lent.role && old.from <= lent.from && old.until >= lent.until;
    person.roles.contains(&lent.role) || person.lent.iter().any(covers_period)
}
