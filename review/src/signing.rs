//! Signs decisions and waivers, or verifies a signature that was made elsewhere.

use icelock_base::{Digest, Error, Result, Salt, clock};
use icelock_ledger::{Countersigned, Transaction};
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
    /// Signs a statement with a fresh salt. `statement` builds the text to sign from that
    /// salt.
    pub fn new(
        key: &PersonalKey,
        namespace: Namespace,
        statement: impl FnOnce(&Salt) -> Result<String>,
    ) -> Result<Self> {
        let salt = Salt::fresh()?;
        let text = statement(&salt)?;
        let signature = key.sign(namespace, text.as_bytes())?;
        Ok(Self {
            salt: salt.0,
            signature,
        })
    }
}

impl Caller<'_> {
    /// A program signs with the key with which it signed in. A browser cannot, and may use any
    /// valid key of its person, which is how a passkey signs.
    fn may_sign_with(&self, key: &PublicKey) -> bool {
        if self.sign_in.is_browser() {
            return self
                .person
                .find_key(key)
                .is_some_and(|held| held.objection(clock::now()).is_none());
        }
        self.sign_in.key() == Some(*key)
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

    /// Returns the person for whom the site signs, if it does.
    pub(crate) fn countersigned(self, caller: &Caller<'_>) -> Option<Countersigned> {
        match self {
            Self::Site => Some(Countersigned {
                person: caller.person.name.clone(),
                sign_in: caller.sign_in.clone(),
            }),
            Self::Key(_) | Self::Presigned(_) => None,
        }
    }

    /// Returns a signature over `statement`, and the key that made it. The site countersigns only
    /// for someone in a browser.
    pub(crate) fn sign(
        self,
        transaction: &Transaction<'_>,
        caller: &Caller<'_>,
        namespace: Namespace,
        statement: &str,
    ) -> Result<(PublicKey, String)> {
        match self {
            Self::Key(key) => Ok((key.public(), key.sign(namespace, statement.as_bytes())?)),
            Self::Site if caller.sign_in.is_browser() => {
                transaction.countersign(namespace, statement)
            }
            Self::Site => Err(Error::refused("this needs your own signature")
                .hint("use the icelock command, with --server and --key")),
            Self::Presigned(Presigned { signature, .. }) => {
                match Signed::verify(namespace, statement.into(), signature.as_bytes()) {
                    Ok(signed) if caller.may_sign_with(signed.key()) => {
                        Ok((*signed.key(), signature.clone()))
                    }
                    _ => Err(Error::refused(
                        "the signature is not over this statement, or not by the key with which \
                         you signed in, or that key is no longer valid",
                    )
                    .hint("sign it again")),
                }
            }
        }
    }
}
