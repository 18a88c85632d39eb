use icelock_trust::{Digest, Namespace, PersonalKey, PublicKey, Result, Signed, word_enum};
use serde::{Deserialize, Serialize};

use crate::RequestId;

word_enum! {
    Verdict { Approve = "approve", Reject = "reject" }
}

/// A reviewer's signed verdict on one digest.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Decision {
    pub verdict: Verdict,
    pub digest: Digest,
    /// An annex. The signature covers its salted digest, so it outlives an erased reason.
    pub reason: Digest,
    pub key: PublicKey,
    pub signature: String,
    /// The version of the configuration that let this person decide.
    pub configuration: Digest,
}

/// What a reviewer signs.
pub struct Statement<'a> {
    /// The ledger's origin.
    pub site: &'a str,
    pub request: RequestId,
    pub verdict: Verdict,
    pub digest: Digest,
    pub reason: Digest,
}

impl Statement<'_> {
    pub fn sign(&self, key: &PersonalKey, configuration: Digest) -> Result<Decision> {
        let signature = key.sign(Namespace::Decision, self.text().as_bytes())?;
        let Self { verdict, digest, reason, .. } = *self;
        Ok(Decision { verdict, digest, reason, key: key.public(), signature, configuration })
    }

    fn text(&self) -> String {
        let Self { site, request, verdict, digest, reason } = self;
        format!(
            "icelock decision 1\nsite: {site}\nrequest: {request}\nverdict: {verdict}\ndigest: {digest}\nreason: {reason}\n"
        )
    }
}

impl Decision {
    pub fn is_signed(&self, site: &str, request: RequestId) -> bool {
        let statement = Statement { site, request, verdict: self.verdict, digest: self.digest, reason: self.reason };
        let signed = Signed::verify(Namespace::Decision, statement.text().into_bytes(), self.signature.as_bytes());
        signed.is_ok_and(|signed| *signed.key() == self.key)
    }
}
