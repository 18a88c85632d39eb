use icelock_base::{Digest, Result, Salt, word_enum};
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
    /// An annex. The signature covers its salted digest, so it outlives an erased reason.
    pub reason: Digest,
    /// The reviewer's own, or the site's if it is countersigned.
    pub key: PublicKey,
    pub signature: String,
    /// Set where the site signed for someone who decided in a browser.
    pub countersigned: Option<Countersigned>,
    /// The version of the configuration that let this person decide.
    pub configuration: Digest,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Countersigned {
    pub person: String,
    pub sign_in: SignIn,
}

/// How someone showed who they are.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "method", rename_all = "snake_case")]
pub enum SignIn {
    /// With their key, on the site's own machine.
    Local {
        key: PublicKey,
    },
    /// With their key, to the API.
    Challenge {
        key: PublicKey,
    },
    /// In a browser, by a link that their key made.
    Link {
        key: PublicKey,
    },
    Oidc {
        issuer: String,
        subject: String,
    },
}

/// What is signed.
pub struct Statement<'a> {
    /// The ledger's origin.
    pub site: &'a str,
    pub request: RequestId,
    pub verdict: Verdict,
    pub digest: Digest,
    pub reason: Digest,
    pub countersigned: Option<&'a Countersigned>,
}

/// The name that a reason will have as an annex, so that it can be signed away from the site.
pub fn reason_digest(salt: &Salt, reason: &str) -> Result<Digest> {
    Ok(salt.digest(&to_json(&reason)?))
}

impl Statement<'_> {
    pub fn text(&self) -> String {
        let Self { site, request, verdict, digest, reason, countersigned } = self;
        let for_whom =
            countersigned.map(|Countersigned { person, sign_in }| format!("for: {person}\nsigned-in: {sign_in}\n"));
        format!(
            "icelock decision 1\nsite: {site}\nrequest: {request}\nverdict: {verdict}\ndigest: {digest}\nreason: {reason}\n{}",
            for_whom.unwrap_or_default()
        )
    }
}

impl Decision {
    pub fn is_signed(&self, site: &str, request: RequestId) -> bool {
        let Self { verdict, digest, reason, .. } = *self;
        let statement =
            Statement { site, request, verdict, digest, reason, countersigned: self.countersigned.as_ref() };
        let signed = Signed::verify(Namespace::Decision, statement.text().into_bytes(), self.signature.as_bytes());
        signed.is_ok_and(|signed| *signed.key() == self.key)
    }

    /// What shows who decided. `None` for a countersignature that is not the site's.
    pub fn credential(&self, site_key: &PublicKey) -> Option<SignIn> {
        match &self.countersigned {
            Some(countersigned) => (self.key == *site_key).then(|| countersigned.sign_in.clone()),
            None => Some(SignIn::Local { key: self.key }),
        }
    }
}

impl SignIn {
    pub fn key(&self) -> Option<PublicKey> {
        match self {
            Self::Local { key } | Self::Challenge { key } | Self::Link { key } => Some(*key),
            Self::Oidc { .. } => None,
        }
    }

    /// Who it is under today's configuration, whether or not their key is valid.
    pub fn person<'a>(&self, site: &'a Site) -> Option<&'a Person> {
        match self {
            Self::Oidc { issuer, subject } => {
                site.console.oidc.as_ref().filter(|provider| provider.issuer == *issuer)?;
                site.people.values().find(|person| person.oidc.as_ref() == Some(subject))
            }
            other => site.holder_of(&other.key()?),
        }
    }

    pub fn is_browser(&self) -> bool {
        matches!(self, Self::Link { .. } | Self::Oidc { .. })
    }
}

/// This is signed, so it never changes.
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
