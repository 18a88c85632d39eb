//! Operations on the person who is calling.

use icelock_review::Unapplied;
use icelock_trust::Role;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Endpoint, Json, Method, NoInput, Operation, Who};

pub(super) const ALL: &[&dyn Endpoint] = &[&ME];

pub const ME: Operation<(), NoInput, Json<Me>> = Operation {
    method: Method::Get,
    path: "/me",
    summary: "Who is signed in",
    command: |_| "login",
    who: Who::Person,
    run: |call, (), _| {
        let person = call.caller()?.person;
        Ok(Me {
            person: person.name.clone(),
            roles: Role::ALL
                .iter()
                .copied()
                .filter(|role| person.is(*role))
                .collect(),
            clearance: person.clearance.to_string(),
            unapplied_edit: call.gate.unapplied(),
        })
    },
};

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Me {
    pub person: String,
    /// The person's roles, including the temporary roles that apply today.
    pub roles: Vec<Role>,
    pub clearance: String,
    /// The reason why an edit of the configuration is not in force, while there is such an edit.
    pub unapplied_edit: Option<Unapplied>,
}
