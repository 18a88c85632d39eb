//! The people that a site knows, with their roles, keys and clearances.

use std::collections::BTreeSet;

use chrono::{DateTime, Utc};
use icelock_base::{clock, text, word_enum};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Label, PublicKey, VerifyingKey};

word_enum! {
    /// A job that decides what a person may see and do.
    Role {
        Operator = "operator",
        Reviewer = "reviewer",
        Analyst = "analyst",
        Auditor = "auditor",
        Agent = "agent",
 Reader = "reader",
    }
}

/// Someone whom the site knows.
#[derive(Debug, Clone)]
pub struct Person {
    pub name: String,
    pub keys: Vec<HeldKey>,
    /// The same keys, as their files have them.
    pub verifying_keys: Vec<VerifyingKey>,
    /// The person's identity at the site's OpenID Connect provider.
    pub oidc: Option<String>,
    /// The roles that the person has with no time limit.
    pub roles: BTreeSet<Role>,
    /// The roles that the person has for a limited time.
    pub lent: Vec<Lent>,
    pub clearance: Label,
}

/// A role that someone has for a limited time.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Lent {
    pub role: Role,
    pub from: Option<DateTime<Utc>>,
    /// The first moment at which the person no longer has the role.
    pub until: DateTime<Utc>,
}

impl Lent {
    /// Returns whether this gives its holder `role` at the time `at`.
    pub fn gives(&self, role: Role, at: DateTime<Utc>) -> bool {
        self.role == role && self.from.is_none_or(|from| from <= at) && at < self.until
    }
}

/// One of a person's keys, and when it may sign.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct HeldKey {
    pub key: PublicKey,
    pub from: Option<DateTime<Utc>>,
    /// The first moment at which the key may no longer sign.
    pub until: Option<DateTime<Utc>>,
    /// Whether the key is revoked. A revoked key may be in other hands, so nothing that it signed
    /// is acted on any more.
    pub revoked: bool,
}

impl Person {
    /// Returns whether the person has a role now.
    pub fn is(&self, role: Role) -> bool {
        self.was(role, clock::now())
    }

    /// Returns whether the person has any role now. Someone whose only role was lent, and has
    /// ended, has none.
    pub fn has_a_role(&self) -> bool {
        Role::ALL.iter().any(|role| self.is(*role))
    }

    /// Returns whether the person had a role at the time `at`.
    pub fn was(&self, role: Role, at: DateTime<Utc>) -> bool {
        self.roles.contains(&role) || self.lent.iter().any(|lent| lent.gives(role, at))
    }

    /// Returns one of this person's keys as its file has it.
    pub fn find_verifying_key(&self, key: &PublicKey) -> Option<&VerifyingKey> {
        self.verifying_keys
            .iter()
            .find(|found| found.public() == *key)
    }

    /// Returns whether the person has a key with which they can sign in and decide at the time
    /// `at`.
    pub fn has_personal_key(&self, at: DateTime<Utc>) -> bool {
        self.keys
            .iter()
            .any(|held| held.key.is_ssh() && held.objection(at).is_none())
    }

    /// Returns the record of a key, if it is one of this person's.
    pub fn find_key(&self, key: &PublicKey) -> Option<&HeldKey> {
        self.keys.iter().find(|held| held.key == *key)
    }
}

impl HeldKey {
    /// Returns the reason why a signature that the key made at the time `at` does not count, if
    /// there is one. The reason continues a sentence that begins with the key.
    pub fn objection(&self, at: DateTime<Utc>) -> Option<String> {
        if self.revoked {
            return Some("was revoked".to_owned());
        }
        if let Some(from) = self.from
            && at < from
        {
            return Some(format!("is not valid before {}", text::time(from)));
        }
        if let Some(until) = self.until
            && at >= until
        {
            return Some(format!("expired at {}", text::time(until)));
        }
        None
    }
}
