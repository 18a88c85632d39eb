use std::collections::BTreeSet;

use crate::{Label, PublicKey, word_enum};

word_enum! {
    Role { Operator = "operator", Reviewer = "reviewer", Analyst = "analyst", Auditor = "auditor", Agent = "agent" }
}

#[derive(Debug, Clone)]
pub struct Person {
    pub name: String,
    pub key: PublicKey,
    pub roles: BTreeSet<Role>,
    pub clearance: Label,
}

impl Person {
    pub fn is(&self, role: Role) -> bool {
        self.roles.contains(&role)
    }
}
