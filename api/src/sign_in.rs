//! What a client and a server exchange to sign someone in with a key.
//!
//! These calls come before anyone is known, and only a server has sessions, so they are not
//! operations.

use std::time::Duration;

use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD as BASE64;
use icelock_base::{Result, clock, random_hex};
use icelock_trust::{Namespace, PersonalKey};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub const CHALLENGE_PATH: &str = "/sign-in/challenge";
pub const TOKEN_PATH: &str = "/sign-in";
/// The longest time for which a sign-in link can be valid.
pub const MAX_LINK_LIFETIME: Duration = Duration::from_secs(3600);

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Challenge {
    /// The name of the site's ledger, which is part of all that is signed.
    pub site: String,
    pub challenge: String,
    /// The exact text to sign, in the namespace `icelock-sign-in`.
    pub statement: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct SignInBody {
    pub challenge: String,
    /// The signature of the statement, as `ssh-keygen -Y sign` writes it.
    pub signature: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Token {
    /// The token to send in the header `Authorization: Bearer`.
    pub token: String,
    pub person: String,
    /// The number of seconds until the token expires.
    pub expires_in: u64,
}

/// Returns the text that is signed. `kind` is `challenge` or `link`.
pub fn statement(site: &str, kind: &str, ticket: &str) -> String {
    format!("icelock sign-in 1\nsite: {site}\n{kind}: {ticket}\n")
}

/// Makes a link that signs a browser in once. The link is its own proof, so it needs no other
/// service, and making it needs only the key.
pub fn sign_in_link(
    url: &str,
    site: &str,
    key: &PersonalKey,
    lifetime: Duration,
) -> Result<String> {
    let expires_at =
        clock::now().timestamp() + lifetime.min(MAX_LINK_LIFETIME).as_secs().cast_signed();
    let ticket = format!("{expires_at}.{}", random_hex::<16>()?);
    let signature = key.sign(
        Namespace::SignIn,
        statement(site, "link", &ticket).as_bytes(),
    )?;
    Ok(format!(
        "{url}/sign-in/link?token={ticket}.{}",
        BASE64.encode(signature)
    ))
}
