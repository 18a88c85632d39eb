use icelock_base::{Digest, Error, Result, Salt};
use icelock_ledger::{Transaction, reason_digest};
use icelock_trust::{Namespace, PersonalKey, PublicKey, Signed};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Caller;

/// Where the signature on a decision or a waiver comes from.
#[derive(Clone, Copy)]
pub enum Signing<'a> {
    Key(&'a PersonalKey),
    Presigned(&'a Presigned),
    /// For someone who is signed in to a browser.
    Site,
}

/// A signature that was made on another machine.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Presigned {
    /// 64 random hex digits, with which the reason was hashed.
    pub salt: String,
    /// As `ssh-keygen -Y sign` writes it.
    pub signature: String,
}

impl Presigned {
    /// `statement` gives what is to be signed, from the reason's digest.
    pub fn new(
        key: &PersonalKey,
        namespace: Namespace,
        reason: &str,
        statement: impl FnOnce(Digest) -> String,
    ) -> Result<Self> {
        let salt = Salt::fresh()?;
        Ok(Self { signature: key.sign(namespace, statement(reason_digest(&salt, reason)?).as_bytes())?, salt: salt.0 })
    }
}

impl Signing<'_> {
    pub(crate) fn salt(self) -> Result<Salt> {
        match self {
            Self::Presigned(Presigned { salt, .. }) if Digest::from_hex(salt).is_some() => Ok(Salt(salt.clone())),
            Self::Presigned(_) => {
                Err(Error::invalid("the salt is not 64 hex digits").hint("make it of 32 random bytes"))
            }
            Self::Key(_) | Self::Site => Salt::fresh(),
        }
    }

    pub(crate) fn sign(
        self,
        transaction: &Transaction<'_>,
        caller: &Caller<'_>,
        namespace: Namespace,
        statement: &str,
    ) -> Result<(PublicKey, String)> {
        match self {
            Self::Key(key) => Ok((key.public(), key.sign(namespace, statement.as_bytes())?)),
            Self::Site if caller.sign_in.is_browser() && matches!(namespace, Namespace::Decision) => {
                transaction.countersign(statement)
            }
            Self::Site => Err(Error::refused("this needs your own signature")
                .hint("use the icelock command, with --server and --key")),
            Self::Presigned(Presigned { signature, .. }) => {
                match Signed::verify(namespace, statement.into(), signature.as_bytes()) {
                    Ok(signed) if Some(*signed.key()) == caller.sign_in.key() => Ok((*signed.key(), signature.clone())),
                    _ => Err(Error::refused(
                        "the signature is not over this statement, or not by the key with which you signed in",
                    )
                    .hint("sign it again")),
                }
            }
        }
    }
}
