//! Client credentials, with which a reader's engine signs in by itself. They can only read.

use std::time::Duration;

use chrono::{DateTime, Utc};
use icelock_base::{Digest, Error, Result, clock, random_hex, text, word_enum};
use icelock_ledger::{Client, Entry, Event};
use icelock_trust::Role;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Principal;
use super::permit::require_reader;
use crate::{Caller, Gate, Viewer};

const DEFAULT_LIFETIME: Duration = Duration::from_hours(90 * 24);
const MAX_LIFETIME: Duration = Duration::from_hours(366 * 24);

word_enum! {
    ClientState { Valid = "valid", Expired = "expired", Revoked = "revoked", Void = "void" }
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewClient {
    /// A name for the engine or the machine that will use the credentials.
    pub name: String,
    /// How long they last, such as `30d`. The default is 90 days, and the most is 366.
    #[serde(rename = "for")]
    pub length: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Renewal {
    /// How long the credentials last from now. The default is 90 days, and the most is 366.
    #[serde(rename = "for")]
    pub length: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct ClientView {
    pub client_id: String,
    /// The secret is given only once, when the credentials are made.
    pub client_secret: Option<String>,
    pub name: String,
    pub person: String,
    pub issued_at: DateTime<Utc>,
    pub until: DateTime<Utc>,
    /// It is `void` if the site has been restored since, or has replaced its key.
    pub state: ClientState,
}

pub fn create(gate: &Gate, caller: &Caller<'_>, body: &NewClient) -> Result<ClientView> {
    let person = caller.person;
    gate.record_if_refused("client create", person, require_reader(person), |entry| {
        entry
    })?;
    if !text::is_plain_name(&body.name) || body.name.len() > 100 {
        return Err(Error::invalid(format!(
            "{:?} cannot be a client's name",
            text::clipped(&body.name)
        ))
        .hint("begin with a letter or digit, and go on with those and `_ - . @`"));
    }

    let id = format!("client-{}", random_hex::<8>()?);
    let issued = Event::ClientIssued {
        client: id.clone(),
        name: body.name.clone(),
        sign_in: caller.sign_in.clone(),
        until: end_after(body.length.as_deref())?,
    };
    let view = append(gate, caller.viewer(), &id, issued)?;
    Ok(ClientView {
        client_secret: Some(client_secret(gate, &id)?),
        ..view
    })
}

/// Lists a person's own clients. An auditor and the administrator get everyone's.
pub fn list(gate: &Gate, viewer: Viewer<'_>) -> Result<Vec<ClientView>> {
    let clients = gate.ledger().read()?.clients(only_owner(viewer))?;
    Ok(clients.into_iter().map(ClientView::of).collect())
}

/// Gives a client a new end. Its secret stays, so the engine needs no change.
pub fn renew(gate: &Gate, caller: &Caller<'_>, id: &str, body: &Renewal) -> Result<ClientView> {
    let person = caller.person;
    let renewable = find(gate, Some(&person.name), id).and_then(|client| {
        require_reader(person)?;
        match state_of(&client) {
            ClientState::Valid | ClientState::Expired => Ok(()),
            state => Err(unusable(id, state)),
        }
    });
    gate.record_if_refused("client renew", person, renewable, |entry| entry)?;

    let renewed = Event::ClientRenewed {
        client: id.to_owned(),
        until: end_after(body.length.as_deref())?,
    };
    append(gate, caller.viewer(), id, renewed)
}

/// Ends a client for good. Its owner may do that, and so may an auditor and the administrator.
pub fn revoke(gate: &Gate, viewer: Viewer<'_>, id: &str) -> Result<ClientView> {
    match find(gate, only_owner(viewer), id) {
        Ok(client) if client.is_revoked => Ok(ClientView::of(client)),
        Ok(_) => append(
            gate,
            viewer,
            id,
            Event::ClientRevoked {
                client: id.to_owned(),
            },
        ),
        Err(refusal) => gate.refuse(viewer, "client revoke", refusal),
    }
}

/// Exchanges client credentials for a bearer token that lasts for `lifetime`.
pub fn issue_token(gate: &Gate, id: &str, secret: &str, lifetime: Duration) -> Result<String> {
    if Digest::of(secret) != Digest::of(client_secret(gate, id)?) {
        return Err(Error::refused("this is no client's id and secret")
            .hint("make some with `icelock client create`"));
    }
    recognise_client(gate, id)?;
    let claim = format!("{id}.{}", (clock::now() + lifetime).timestamp());
    let proof = gate.ledger().read()?.derive_secret("token", &claim)?;
    Ok(format!("{claim}.{proof}"))
}

/// Returns whether a bearer token has the form of a client's, and not that of a session's.
pub fn is_client_token(token: &str) -> bool {
    token.contains('.')
}

/// Returns in whose name a client's token reads.
pub fn recognise_token<'g>(gate: &'g Gate, token: &str) -> Result<Principal<'g>> {
    let (claim, proof) = token.rsplit_once('.').unwrap_or_default();
    let (id, end) = claim.rsplit_once('.').unwrap_or_default();
    let expected = gate.ledger().read()?.derive_secret("token", claim)?;
    let is_live = end
        .parse()
        .is_ok_and(|end: i64| clock::now().timestamp() < end);
    if Digest::of(proof) != Digest::of(expected) || !is_live {
        return Err(
            Error::refused("this token has expired, or is not one of this site's")
                .hint("get a new one with the client's credentials"),
        );
    }
    recognise_client(gate, id)
}

pub(super) fn client_secret(gate: &Gate, id: &str) -> Result<String> {
    gate.ledger().read()?.derive_secret("client", id)
}

/// Returns in whose name a client reads, under today's configuration. The caller has checked its
/// secret.
pub(super) fn recognise_client<'g>(gate: &'g Gate, id: &str) -> Result<Principal<'g>> {
    let client = find(gate, None, id)?;
    let state = state_of(&client);
    if state != ClientState::Valid {
        return Err(unusable(id, state));
    }
    let caller = gate.recognise_as(&client.sign_in, &client.person)?;
    Ok(Principal {
        caller,
        client: Some(client.id),
    })
}

impl ClientView {
    fn of(client: Client) -> Self {
        Self {
            state: state_of(&client),
            client_id: client.id,
            client_secret: None,
            name: client.name,
            person: client.person,
            issued_at: client.issued_at,
            until: client.until,
        }
    }
}

fn state_of(client: &Client) -> ClientState {
    if client.is_revoked {
        ClientState::Revoked
    } else if client.is_void {
        ClientState::Void
    } else if client.until <= clock::now() {
        ClientState::Expired
    } else {
        ClientState::Valid
    }
}

fn unusable(id: &str, state: ClientState) -> Error {
    let hint = match state {
        ClientState::Expired => format!("run `icelock client renew {id}`"),
        _ => "make new credentials with `icelock client create`".to_owned(),
    };
    Error::refused(format!("the client {id} is {state}")).hint(hint)
}

/// Returns the viewer's name, unless they may see everyone's clients.
fn only_owner(viewer: Viewer<'_>) -> Option<&str> {
    match viewer {
        Viewer::Person(person) if !person.is(Role::Auditor) => Some(&person.name),
        _ => None,
    }
}

fn find(gate: &Gate, owner: Option<&str>, id: &str) -> Result<Client> {
    let client = gate.ledger().read()?.client(id)?;
    let visible = client.filter(|client| owner.is_none_or(|owner| owner == client.person));
    visible.ok_or_else(|| {
        Error::unknown(format!("you have no client {:?}", text::clipped(id)))
            .hint("`icelock client list` shows their ids")
    })
}

fn append(gate: &Gate, viewer: Viewer<'_>, id: &str, event: Event) -> Result<ClientView> {
    let entry = Entry {
        actor: viewer.name().map(str::to_owned),
        ..Entry::new(event)
    };
    gate.recorder()?
        .write(|transaction| transaction.append(entry))?;
    Ok(ClientView::of(find(gate, None, id)?))
}

fn end_after(length: Option<&str>) -> Result<DateTime<Utc>> {
    match length.map_or(Ok(DEFAULT_LIFETIME), humantime::parse_duration) {
        Ok(lifetime) if lifetime <= MAX_LIFETIME => Ok(clock::now() + lifetime),
        _ => Err(
            Error::invalid("client credentials last for a time of up to 366 days")
                .hint("write it like 30d or 12h"),
        ),
    }
}
