use std::collections::BTreeSet;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use crate::{Label, PublicKey, word_enum};

word_enum! {
    Role { Operator = "operator", Reviewer = "reviewer", Analyst = "analyst", Auditor = "auditor", Agent = "agent" }
}

#[derive(Debug, Clone)]
pub struct Person {
    pub name: String,
    pub keys: Vec<HeldKey>,
    pub roles: BTreeSet<Role>,
    pub clearance: Label,
}

/// One of a person's keys, and when it may sign.
#[derive(Debug, Clone, Serialize, Deserialize)]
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
        self.roles.contains(&role)
    }

    pub fn held(&self, key: &PublicKey) -> Option<&HeldKey> {
        self.keys.iter().find(|held| held.key == *key)
    }
}

impl HeldKey {
    /// Why what it signed at that time does not count, as the rest of a sentence that begins with the key.
    pub fn objection(&self, at: DateTime<Utc>) -> Option<String> {
        let shown = |time: DateTime<Utc>| time.format("%Y-%m-%d %H:%M:%SZ");
        match (self.from.filter(|from| at < *from), self.until.filter(|until| at >= *until)) {
            _ if self.revoked => Some("was revoked".to_owned()),
            (Some(from), _) => Some(format!("is not valid before {}", shown(from))),
            (_, Some(until)) => Some(format!("expired at {}", shown(until))),
            (None, None) => None,
        }
    }
}
