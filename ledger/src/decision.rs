//! A reviewer's decision, the text that is signed for it, and the ways in which people sign in.

use icelock_base::{Digest, Result, Salt, text, word_enum};
use icelock_site::Site;
use icelock_trust::{Namespace, Person, PublicKey, Signed};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::RequestId;
use crate::store::to_json;

word_enum! {
    Verdict { Approve = "approve", Reject = "reject" }
}

/// A reviewer's signed verdict on one digest.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Decision {
    pub verdict: Verdict,
    pub digest: Digest,
    /// The salted digest of an annex with the reason. The signature covers only this digest, so it
    /// still verifies after the reason is erased.
    pub reason: Digest,
    /// The key that signed, which is the reviewer's own, or the site's if the decision is
    /// countersigned.
    pub key: PublicKey,
    pub signature: String,
    /// The person for whom the site signed, if they decided in a browser.
    pub countersigned: Option<Countersigned>,
    /// The version of the configuration that let this person decide.
    pub configuration: Digest,
    /// The ledger positions of the reviewer's queries that are attached to the decision.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub queries: Vec<u64>,
    /// The salted digest of an annex with a rejection's message for the sender.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message: Option<Digest>,
}

/// The person for whom the site signed a decision, and how they had signed in.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Countersigned {
    pub person: String,
    pub sign_in: SignIn,
}

/// How someone showed who they are.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "method", rename_all = "snake_case")]
pub enum SignIn {
    /// They used their key on the site's own machine.
    Local { key: PublicKey },
    /// They used their key to sign in to the API.
    Challenge { key: PublicKey },
    /// They signed in to a browser with a link that their key made.
    Link { key: PublicKey },
    /// They signed in to a browser through an OpenID Connect provider.
    Oidc { issuer: String, subject: String },
}

/// The statement that is signed for a decision.
pub struct Statement<'a> {
    /// The ledger's origin.
    pub site: &'a str,
    pub request: RequestId,
    pub verdict: Verdict,
    pub digest: Digest,
    pub reason: Digest,
    pub queries: &'a [u64],
    pub message: Option<Digest>,
    pub countersigned: Option<&'a Countersigned>,
}

/// Returns the digest that a reason will have as an annex, so that a decision can be signed away
/// from the site.
pub fn reason_digest(salt: &Salt, reason: &str) -> Result<Digest> {
    Ok(salt.digest(&to_json(&reason)?))
}

/// Returns the salt of a rejection's message, which follows from the salt of its reason.
pub fn message_salt(reason_salt: &Salt) -> Salt {
    Salt(reason_salt.digest("message").hex())
}

impl Countersigned {
    /// Returns the lines that a countersigned statement has beyond a personal one.
    pub(crate) fn lines(countersigned: Option<&Self>) -> String {
        match countersigned {
            Some(Self { person, sign_in }) => format!("for: {person}\nsigned-in: {sign_in}\n"),
            None => String::new(),
        }
    }

    /// Returns the credential that shows who signed with `key`, or `None` if the signature claims
    /// to be a countersignature and the key is not the site's.
    pub(crate) fn credential(
        countersigned: Option<&Self>,
        key: PublicKey,
        site_key: &PublicKey,
    ) -> Option<SignIn> {
        match countersigned {
            Some(countersigned) if key == *site_key => Some(countersigned.sign_in.clone()),
            Some(_) => None,
            None => Some(SignIn::Local { key }),
        }
    }
}

impl Statement<'_> {
    /// Returns the exact text that is signed.
    pub fn text(&self) -> String {
        let Self {
            site,
            request,
            verdict,
            digest,
            reason,
            queries,
            message,
            countersigned,
        } = self;
        let attached = if queries.is_empty() {
            String::new()
        } else {
            format!("queries: {}\n", text::list(*queries))
        };
        let message = text::or_blank(message.map(|message| format!("message: {message}\n")));
        let on_behalf_of = Countersigned::lines(*countersigned);
        format!(
            "icelock decision 1\nsite: {site}\nrequest: {request}\nverdict: {verdict}\ndigest: \
             {digest}\nreason: {reason}\n{attached}{message}{on_behalf_of}"
        )
    }
}

impl Decision {
    /// Returns whether the decision's key signed it for this request. `site` is the ledger's
    /// origin.
    pub fn is_signed(&self, site: &str, request: RequestId) -> bool {
        let Self {
            verdict,
            digest,
            reason,
            ..
        } = *self;
        let statement = Statement {
            site,
            request,
            verdict,
            digest,
            reason,
            queries: &self.queries,
            message: self.message,
            countersigned: self.countersigned.as_ref(),
        };
        let signed = Signed::verify(
            Namespace::Decision,
            statement.text().into_bytes(),
            self.signature.as_bytes(),
        );
        signed.is_ok_and(|signed| *signed.key() == self.key)
    }

    /// Returns the credential that shows who decided, or `None` if the decision is countersigned
    /// with a key that is not the site's.
    pub fn credential(&self, site_key: &PublicKey) -> Option<SignIn> {
        Countersigned::credential(self.countersigned.as_ref(), self.key, site_key)
    }
}

impl SignIn {
    pub fn key(&self) -> Option<PublicKey> {
        match self {
            Self::Local { key } | Self::Challenge { key } | Self::Link { key } => Some(*key),
            Self::Oidc { .. } => None,
        }
    }

    /// Returns the person who signed in, under today's configuration, whether or not their key is
    /// valid.
    pub fn person<'a>(&self, site: &'a Site) -> Option<&'a Person> {
        match self {
            Self::Oidc { issuer, subject } => {
                let provider = site.console.oidc.as_ref()?;
                if provider.issuer != *issuer {
                    return None;
                }
                site.people
                    .values()
                    .find(|person| person.oidc.as_ref() == Some(subject))
            }
            Self::Local { key } | Self::Challenge { key } | Self::Link { key } => {
                site.holder_of(key)
            }
        }
    }

    pub fn is_browser(&self) -> bool {
        match self {
            Self::Link { .. } | Self::Oidc { .. } => true,
            Self::Local { .. } | Self::Challenge { .. } => false,
        }
    }
}

/// This text is part of signed statements, so it must never change.
impl std::fmt::Display for SignIn {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Local { key } => write!(f, "key {}", key.fingerprint()),
            Self::Challenge { key } => write!(f, "challenge to the key {}", key.fingerprint()),
            Self::Link { key } => write!(f, "link from the key {}", key.fingerprint()),
            Self::Oidc { issuer, subject } => write!(f, "OpenID Connect as {subject} at {issuer}"),
        }
    }
}
