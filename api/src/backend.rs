//! Where the command line runs an operation: on the site's own files, or through its server.

use std::time::Duration;

use icelock_base::{Digest, Error, Result};
use icelock_ledger::{RequestId, SignIn, Verdict, Waiver, reason_digest};
use icelock_review::decide::{DecisionRequest, decide};
use icelock_review::view::{self, RequestView};
use icelock_review::waive::{WaiverRequest, waive};
use icelock_review::{Caller, Gate, Presigned, Signing};
use icelock_trust::{Namespace, PersonalKey};
use serde::Serialize;

use crate::operations::requests::{self, DecisionBody, WaiverBody};
use crate::operations::{files, people};
use crate::sign_in::sign_in_link;
use crate::{Call, Client, NoInput, Operation, Output, Parameter, missing_key_error};
use icelock_review::submissions::{SubmissionBody, Upload};

/// The place where the command line runs its operations.
pub enum Backend {
    /// The site is on this machine. Without a key, the caller is the site's administrator.
    Local {
        gate: Box<Gate>,
        key: Option<Box<PersonalKey>>,
    },
    /// The site is reached through its server.
    Remote(Box<Client>),
}

/// A reviewer's verdict, before it is signed. The fields are those of a [`DecisionRequest`].
pub struct Ruling<'a> {
    pub request: RequestId,
    pub verdict: Verdict,
    pub reason: &'a str,
    pub digest: Option<Digest>,
    pub queries: &'a [u64],
    pub message: Option<&'a str>,
}

impl Backend {
    /// Runs an operation, at the site or through its server.
    pub fn call<P: Parameter, I: Serialize, O: Output>(
        &self,
        operation: &Operation<P, I, O>,
        parameter: P,
        input: I,
    ) -> Result<O::Value> {
        match self {
            Self::Remote(client) => client.call(operation, parameter, input),
            Self::Local { gate, key: None } => {
                operation.execute(&Call::local(gate, None), parameter, input)
            }
            Self::Local {
                gate,
                key: Some(key),
            } => {
                let caller = gate.identify(key, (operation.command)(&input))?;
                operation.execute(&Call::local(gate, Some(&caller)), parameter, input)
            }
        }
    }
}

/// These methods use the caller's private key, which never leaves their machine. At the site, the
/// key signs inside the ledger's transaction. For a server, the statement is put together and
/// signed here first, so that the key signs nothing of the server's choosing.
impl Backend {
    /// Approves or rejects a request.
    pub fn decide(&self, ruling: &Ruling<'_>) -> Result<RequestView> {
        let Ruling {
            request: id,
            verdict,
            reason,
            digest: seen_digest,
            queries,
            message,
        } = *ruling;
        let decision = |signing| DecisionRequest {
            request: id,
            verdict,
            reason,
            digest: seen_digest,
            queries,
            message,
            signing,
        };
        let client = match self {
            Self::Remote(client) => client,
            Self::Local { gate, key } => {
                let (caller, key) = identify(gate, key.as_deref(), verdict.as_str())?;
                decide(gate, &caller, &decision(Signing::Key(key)))?;
                return Call::local(gate, Some(&caller)).request_view(id);
            }
        };

        let digest = match seen_digest {
            Some(digest) => digest,
            None => fetch_digest(client, id)?,
        };
        let decision = decision(Signing::Key(&client.key));
        let signed = Presigned::new(&client.key, Namespace::Decision, |salt| {
            decision.statement(&client.site, digest, salt, None)
        })?;
        let body = DecisionBody {
            verdict,
            digest,
            was_shown: seen_digest.is_some(),
            reason: reason.to_owned(),
            queries: queries.to_vec(),
            message: message.map(str::to_owned),
            signed: Some(signed),
        };
        client.call(&requests::DECIDE, id, body)
    }

    /// Signs a waiver of one rule's match in one file of a delivery.
    pub fn waive(&self, waiver: &WaiverRequest<'_>) -> Result<RequestView> {
        let id = waiver.request;
        let client = match self {
            Self::Remote(client) => client,
            Self::Local { gate, key } => {
                let (caller, key) = identify(gate, key.as_deref(), "waive")?;
                waive(gate, &caller, waiver, Signing::Key(key))?;
                return Call::local(gate, Some(&caller)).request_view(id);
            }
        };

        let delivery = client.call(&requests::SUMMARY, id, NoInput {})?;
        let (rule, file) = waiver.match_in(&delivery)?;
        let feed = delivery.feed.as_deref().unwrap_or_default();
        let signed = Presigned::new(&client.key, Namespace::Waiver, |salt| {
            Ok(Waiver::text(
                &client.site,
                feed,
                rule,
                file,
                reason_digest(salt, waiver.reason)?,
                None,
            ))
        })?;

        let body = WaiverBody {
            rule: rule.to_owned(),
            file,
            reason: waiver.reason.to_owned(),
            signed: Some(signed),
        };
        client.call(&requests::WAIVE, id, body)
    }

    /// Submits files for release.
    pub fn submit(&self, body: SubmissionBody, uploads: Vec<Upload>) -> Result<RequestView> {
        match self {
            Self::Remote(client) => {
                client.parse(&client.upload(files::SUBMIT.path, &body, &uploads)?)
            }
            Self::Local { gate, key } => {
                let (caller, _) = identify(gate, key.as_deref(), "submit")?;
                files::SUBMIT.execute(
                    &Call::local(gate, Some(&caller)).with_uploads(uploads),
                    (),
                    body,
                )
            }
        }
    }

    /// Makes a link that signs a browser in once. `local_url` gives the console's address for a
    /// site on this machine.
    pub fn sign_in_link(
        &self,
        lifetime: Duration,
        local_url: impl FnOnce(&Gate) -> String,
    ) -> Result<String> {
        match self {
            Self::Local { gate, key } => {
                let (_, key) = identify(gate, key.as_deref(), "login")?;
                sign_in_link(&local_url(gate), gate.origin(), key, lifetime)
            }
            Self::Remote(client) => {
                // A key that the site does not know is refused now, while its owner can still be
                // told why.
                client.call(&people::ME, (), NoInput {})?;
                sign_in_link(&client.url, &client.site, &client.key, lifetime)
            }
        }
    }

    /// Returns as much of a request as may be shown after a decision on it was refused.
    pub fn view_after_refusal(&self, id: RequestId) -> Option<RequestView> {
        match self {
            Self::Remote(client) => client.call(&requests::SUMMARY, id, NoInput {}).ok(),
            Self::Local { gate, key } => {
                // The refusal is on the ledger already, so an unknown key is not recorded a second
                // time.
                let caller = gate
                    .recognise(&SignIn::Local {
                        key: key.as_ref()?.public(),
                    })
                    .ok();
                view::summary_or_state(gate, caller.as_ref().map(Caller::viewer), id).ok()?
            }
        }
    }
}

/// Asks the server for the digest that a request has now.
fn fetch_digest(client: &Client, id: RequestId) -> Result<Digest> {
    let view = client.call(&requests::SUMMARY, id, NoInput {})?;
    view.digest.ok_or_else(|| {
        Error::refused(format!(
            "{id} is still being checked, and only a pending request can be decided"
        ))
        .hint(format!("see `icelock show {id}`"))
    })
}

/// Returns the person who holds `key`, and the key itself. Fails if no key was given, or if the
/// site refuses it.
fn identify<'a>(
    gate: &'a Gate,
    key: Option<&'a PersonalKey>,
    command: &str,
) -> Result<(Caller<'a>, &'a PersonalKey)> {
    let key = key.ok_or_else(|| missing_key_error(&format!("run `{command}`")))?;
    Ok((gate.identify(key, command)?, key))
}
