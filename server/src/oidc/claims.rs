//! Verifying an ID token, and choosing the claim that names a person.

use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use icelock_base::{Context, Error, Result, clock};
use openidconnect::core::{
    CoreIdToken, CoreIdTokenClaims, CoreIdTokenVerifier, CoreJsonWebKey, CoreJsonWebKeySet,
    CoreJsonWebKeyType, CoreJwsSigningAlgorithm as Algorithm,
};
use openidconnect::{ClaimsVerificationError, ClientId, JsonWebKey as _, Nonce};
use serde_json::Value;

use super::provider::Provider;
use super::refusal;

/// The algorithms that may sign an ID token. Those that use a shared key are left out, because a
/// published key is no secret.
const SIGNATURE_ALGORITHMS: [Algorithm; 9] = [
    Algorithm::RsaSsaPkcs1V15Sha256,
    Algorithm::RsaSsaPkcs1V15Sha384,
    Algorithm::RsaSsaPkcs1V15Sha512,
    Algorithm::RsaSsaPssSha256,
    Algorithm::RsaSsaPssSha384,
    Algorithm::RsaSsaPssSha512,
    Algorithm::EcdsaP256Sha256,
    Algorithm::EcdsaP384Sha384,
    Algorithm::EdDsa,
];

/// A shorter key could be factored, and tokens could then be forged.
const MIN_RSA_BITS: usize = 2048;

/// Returns all the claims of a token that the provider has signed for this site and this sign-in.
pub fn verify(provider: &Provider<'_>, token: &CoreIdToken, nonce: &Nonce) -> Result<Value> {
    let client_id = &provider.settings.client_id;
    let verified = verified_claims(provider, token, nonce)?;
    if verified
        .authorized_party()
        .is_some_and(|party| party.as_str() != client_id)
    {
        return Err(refusal("the ID token is for another sign-in"));
    }

    // The site may name any claim, so they are read as plain JSON from the token that has just been
    // verified.
    let unreadable = "the ID token cannot be read";
    let compact = token.to_string();
    let payload = URL_SAFE_NO_PAD
        .decode(compact.split('.').nth(1).unwrap_or_default())
        .or_fault(unreadable)?;
    serde_json::from_slice(&payload).or_fault(unreadable)
}

/// Tries each of the provider's keys in turn, because a token need not say which key signed it.
fn verified_claims<'a>(
    provider: &Provider<'_>,
    token: &'a CoreIdToken,
    nonce: &Nonce,
) -> Result<&'a CoreIdTokenClaims> {
    let not_valid = || {
        refusal("the ID token has expired, is not for this site, or is not signed by the provider")
    };

    for key in provider.keys()?.keys() {
        let verifier = CoreIdTokenVerifier::new_public_client(
            ClientId::new(provider.settings.client_id.clone()),
            provider.issuer(),
            CoreJsonWebKeySet::new(vec![key.clone()]),
        )
        .set_allowed_algs(SIGNATURE_ALGORITHMS)
        // A token may have further audiences. It must then have been issued to us, which the caller
        // checks.
        .set_other_audience_verifier_fn(|_| true)
        // The provider's clock may be a little behind ours.
        .set_time_fn(|| chrono::Utc::now() - clock::SKEW);

        match token.claims(&verifier, nonce) {
            Ok(_) if is_short_rsa_key(key)? => {
                return Err(Error::refused(format!(
                    "the provider signed the ID token with an RSA key of fewer than \
                     {MIN_RSA_BITS} bits"
                ))
                .hint(
                    "have the provider use a longer key; until then, sign in with `icelock \
                     login`",
                ));
            }
            Ok(claims) => return Ok(claims),
            Err(ClaimsVerificationError::SignatureVerification(_)) => {}
            Err(cause @ ClaimsVerificationError::InvalidNonce(_)) => {
                return Err(refusal("the ID token is for another sign-in").caused_by(cause));
            }
            Err(cause) => return Err(not_valid().caused_by(cause)),
        }
    }
    Err(not_valid())
}

/// The library accepts an RSA key of any length, and shows the modulus only in the key's JSON.
fn is_short_rsa_key(key: &CoreJsonWebKey) -> Result<bool> {
    if *key.key_type() != CoreJsonWebKeyType::RSA {
        return Ok(false);
    }
    let unreadable = "the provider's key cannot be read";
    let fields = serde_json::to_value(key).or_fault(unreadable)?;
    let modulus = URL_SAFE_NO_PAD
        .decode(fields["n"].as_str().unwrap_or_default())
        .or_fault(unreadable)?;
    let significant_bytes = modulus.iter().skip_while(|byte| **byte == 0).count();
    Ok(significant_bytes * 8 < MIN_RSA_BITS)
}

/// Returns the value of `claim`. Fails if the account's holder could have chosen that value.
pub fn subject<'a>(claims: &'a Value, claim: &str) -> Result<&'a str> {
    let subject = claims[claim]
        .as_str()
        .filter(|subject| !subject.contains(char::is_control));
    let subject = subject.ok_or_else(|| refusal(format!("the ID token has no claim `{claim}`")))?;

    // Anyone can type an address into their own account. The names of a guest in an Entra tenant
    // (`tid`) come from the guest's own provider (`idp`), so they are no better.
    let is_entra_guest =
        claims.get("tid").is_some() && claims.get("idp").is_some_and(|idp| *idp != claims["iss"]);
    let needs_proof = match claim {
        "email" => true,
        "preferred_username" | "unique_name" | "upn" => is_entra_guest,
        _ => false,
    };
    if needs_proof && verified_email(claims) != Some(subject) {
        return Err(Error::refused(format!(
            "the provider has not verified the claim `{claim}` of this account"
        ))
        .hint(
            "verify the address there; with Microsoft Entra, set claim = \"oid\" under \
             [console.oidc], or add the optional claims `email` and `xms_edov` to the ID token",
        ));
    }
    Ok(subject)
}

/// Returns the email address, if the provider has verified it.
///
/// Entra sends no `email_verified`. Its `xms_edov` says that the owner of the address's domain
/// vouches for it.
fn verified_email(claims: &Value) -> Option<&str> {
    let is_verified = claims.get("email_verified").or(claims.get("xms_edov"))?;
    if is_verified.as_bool() == Some(true) {
        claims["email"].as_str()
    } else {
        None
    }
}
