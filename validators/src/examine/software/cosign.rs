//! Verifies the signatures that cosign makes with a key pair. Nothing is asked of a transparency
//! log.

use base64::Engine;
use base64::prelude::BASE64_STANDARD as BASE64;
use icelock_base::{Digest, Result};
use icelock_trust::CosignKey;
use serde_json::Value;

/// What a statement says if it is a signature of its subject, and not an attestation about it.
const SIGNATURE_PREDICATE: &str = "https://sigstore.dev/cosign/sign/v1";

/// The keys of which one must have signed.
pub struct Keys(Vec<CosignKey>);

impl Keys {
    pub fn parse(files: &[Vec<u8>]) -> Result<Self> {
        let keys = files.iter().map(|file| CosignKey::parse(file));
        Ok(Self(keys.collect::<Result<_>>()?))
    }

    pub fn have_signed_file(&self, digest: &Digest, signature: &[u8]) -> bool {
        self.0
            .iter()
            .any(|key| key.has_signed_file(digest, signature))
    }

    /// Returns the digest of the image that a payload of "simple signing" names, if one of the keys
    /// signed that payload.
    pub fn image_in_payload(&self, payload: &[u8], signature: &str) -> Option<String> {
        self.verify(payload, signature)?;
        let payload: Value = serde_json::from_slice(payload).ok()?;
        let critical = &payload["critical"];
        if critical["type"] != "cosign container image signature" {
            return None;
        }
        Some(
            critical["image"]["docker-manifest-digest"]
                .as_str()?
                .to_owned(),
        )
    }

    /// Returns the digest of the image that a Sigstore bundle names, if one of the keys signed its
    /// envelope.
    pub fn image_in_bundle(&self, bundle: &[u8]) -> Option<String> {
        let bundle: Value = serde_json::from_slice(bundle).ok()?;
        let envelope = &bundle["dsseEnvelope"];
        let payload = BASE64.decode(envelope["payload"].as_str()?).ok()?;
        let payload_type = envelope["payloadType"].as_str()?;
        let prefix = format!(
            "DSSEv1 {} {payload_type} {} ",
            payload_type.len(),
            payload.len()
        );
        let signed = [prefix.as_bytes(), &payload].concat();
        let mut signatures = envelope["signatures"].as_array()?.iter();
        signatures.find_map(|signature| self.verify(&signed, signature["sig"].as_str()?))?;

        let statement: Value = serde_json::from_slice(&payload).ok()?;
        if statement["predicateType"] != SIGNATURE_PREDICATE {
            return None;
        }
        let hex = statement["subject"][0]["digest"]["sha256"].as_str()?;
        Some(format!("sha256:{hex}"))
    }

    fn verify(&self, message: &[u8], signature: &str) -> Option<()> {
        let signature = BASE64.decode(signature).ok()?;
        self.0
            .iter()
            .find(|key| key.has_signed(message, &signature))
            .map(drop)
    }
}

/// Returns the signature in a file that `cosign sign-blob` wrote: a bundle of either generation,
/// or the signature alone in Base64.
pub fn detached_signature(content: &str) -> Option<Vec<u8>> {
    let content = content.trim();
    if content.len() > 1 << 16 {
        return None;
    }
    let Ok(bundle) = serde_json::from_str::<Value>(content) else {
        let signature = BASE64.decode(content).ok()?;
        return Some(signature).filter(|signature| (64..=1024).contains(&signature.len()));
    };
    let signature = bundle["messageSignature"]["signature"].as_str();
    BASE64
        .decode(signature.or(bundle["base64Signature"].as_str())?)
        .ok()
}
