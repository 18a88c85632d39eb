//! Signs decisions and waivers, or verifies a signature that was made elsewhere.

use icelock_base::{Digest, Error, Result, Salt};
use icelock_ledger::{Transaction, reason_digest};
use icelock_trust::{Namespace, PersonalKey, PublicKey, Signed};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Caller;

/// Where the signature on a decision or a waiver comes from.
#[derive(Clone, Copy)]
pub enum Signing<'a> {
    /// The person's own key signs on this machine.
    Key(&'a PersonalKey),
    /// The person has already signed on another machine.
    Presigned(&'a Presigned),
    /// The site countersigns for someone who is signed in to a browser.
    Site,
}

/// A signature that was made on another machine.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Presigned {
    /// The 64 random hex digits with which the reason was hashed.
    pub salt: String,
    /// The signature, in the form that `ssh-keygen -Y sign` writes.
    pub signature: String,
}

impl Presigned {
    /// Signs a statement with a fresh salt. `statement` builds the text to sign from the reason's
    /// digest.
    pub fn new(
        key: &PersonalKey,
        namespace: Namespace,
        reason: &str,
        statement: impl FnOnce(Digest) -> String,
    ) -> Result<Self> {
        let salt = Salt::fresh()?;
        let text = statement(reason_digest(&salt, reason)?);
        let signature = key.sign(namespace, text.as_bytes())?;
        Ok(Self {
            salt: salt.0,
            signature,
        })
    }
}

impl Signing<'_> {
    /// Returns the salt with which the reason is hashed. A signature from another machine brings
    /// its own.
    pub(crate) fn salt(self) -> Result<Salt> {
        match self {
            Self::Presigned(Presigned { salt, .. }) if Digest::from_hex(salt).is_some() => {
                Ok(Salt(salt.clone()))
            }
            Self::Presigned(_) => {
                Err(Error::invalid("the salt is not 64 hex digits")
                    .hint("make it of 32 random bytes"))
            }
            Self::Key(_) | Self::Site => Salt::fresh(),
        }
    }

    /// Returns a signature over `statement`, and the key that made it. The site countersigns only
    /// decisions, and only those that are made in a browser.
    pub(crate) fn sign(
        self,
        transaction: &Transaction<'_>,
        caller: &Caller<'_>,
        namespace: Namespace,
        statement: &str,
    ) -> Result<(PublicKey, String)> {
        match self {
            Self::Key(key) => Ok((key.public(), key.sign(namespace, statement.as_bytes())?)),
            Self::Site
                if caller.sign_in.is_browser() && matches!(namespace, Namespace::Decision) =>
            {
                transaction.countersign(statement)
            }
            Self::Site => Err(Error::refused("this needs your own signature")
                .hint("use the icelock command, with --server and --key")),
            Self::Presigned(Presigned { signature, .. }) => {
                match Signed::verify(namespace, statement.into(), signature.as_bytes()) {
                    Ok(signed) if Some(*signed.key()) == caller.sign_in.key() => {
                        Ok((*signed.key(), signature.clone()))
                    }
                    _ => Err(Error::refused(
                        "the signature is not over this statement, or not by the key with which \
                         you signed in",
                    )
                    .hint("sign it again")),
                }
            }
        }
    }
}
