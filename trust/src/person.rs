use std::collections::BTreeSet;

use chrono::{DateTime, Utc};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Label, PublicKey, clock, text, word_enum};

word_enum! {
    Role { Operator = "operator", Reviewer = "reviewer", Analyst = "analyst", Auditor = "auditor", Agent = "agent" }
}

#[derive(Debug, Clone)]
pub struct Person {
    pub name: String,
    pub keys: Vec<HeldKey>,
    /// Who they are to the site's OpenID Connect provider.
    pub oidc: Option<String>,
    pub roles: BTreeSet<Role>,
    pub lent: Vec<Lent>,
    pub clearance: Label,
}

/// A role that someone has for a while.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Lent {
    pub role: Role,
    pub from: Option<DateTime<Utc>>,
    /// Excluded.
    pub until: DateTime<Utc>,
}

impl Lent {
    pub fn gives(&self, role: Role, at: DateTime<Utc>) -> bool {
        self.role == role && self.from.is_none_or(|from| from <= at) && at < self.until
    }
}

/// One of a person's keys, and when it may sign.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct HeldKey {
    pub key: PublicKey,
    pub from: Option<DateTime<Utc>>,
    /// Excluded.
    pub until: Option<DateTime<Utc>>,
    /// It may be in other hands, so nothing that it signed is acted on any more.
    pub revoked: bool,
}

impl Person {
    pub fn is(&self, role: Role) -> bool {
        self.was(role, clock::now())
    }

    /// Someone whose only role was lent, and has ended, has none.
    pub fn has_a_role(&self) -> bool {
        Role::ALL.iter().any(|role| self.is(*role))
    }

    pub fn was(&self, role: Role, at: DateTime<Utc>) -> bool {
        self.roles.contains(&role) || self.lent.iter().any(|lent| lent.gives(role, at))
    }

    pub fn held(&self, key: &PublicKey) -> Option<&HeldKey> {
        self.keys.iter().find(|held| held.key == *key)
    }
}

impl HeldKey {
    /// Why what it signed at that time does not count, as the rest of a sentence that begins with the key.
    pub fn objection(&self, at: DateTime<Utc>) -> Option<String> {
        match (self.from.filter(|from| at < *from), self.until.filter(|until| at >= *until)) {
            _ if self.revoked => Some("was revoked".to_owned()),
            (Some(from), _) => Some(format!("is not valid before {}", text::time(from))),
            (_, Some(until)) => Some(format!("expired at {}", text::time(until))),
            (None, None) => None,
        }
    }
}
