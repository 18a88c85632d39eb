//! Signing in with a key: by a one-time link for a browser, or by a challenge for a program.
//!
//! Either way, the person signs a statement that names the site and a *ticket*. A ticket begins
//! with the second at which it expires, followed by a dot and random digits.

use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD as BASE64;
use icelock_api::sign_in::{MAX_LINK_LIFETIME, statement};
use icelock_base::{Digest, Error, Result, Salt, clock, random_hex};
use icelock_ledger::SignIn;
use icelock_trust::{Namespace, PublicKey, Signed};

const CHALLENGE_LIFETIME_SECONDS: i64 = 300;
/// The most by which the clock of the machine that makes a link may be ahead of the site's.
const CLOCK_SKEW_SECONDS: i64 = 300;

/// What someone has proved about themselves. Whether the site knows the key or the account is still
/// to be checked.
pub struct Proof {
    pub sign_in: SignIn,
    /// The digest of the statement that was signed, if any. The ledger records it, so that it works
    /// only once.
    pub single_use_digest: Option<Digest>,
}

/// Verifies the token of a sign-in link, which is a ticket, a dot and a signature.
pub fn verify_link(site: &str, token: &str) -> Result<Proof> {
    let (ticket, signature) = token.rsplit_once('.').unwrap_or_default();
    let signature = BASE64.decode(signature).unwrap_or_default();
    let max_seconds_left = MAX_LINK_LIFETIME.as_secs().cast_signed() + CLOCK_SKEW_SECONDS;

    let (key, digest) = verify_ticket(site, "link", ticket, &signature, max_seconds_left)?;
    Ok(Proof {
        sign_in: SignIn::Link { key },
        single_use_digest: Some(digest),
    })
}

/// The issuer and verifier of challenges. Each challenge ends with a message authentication code
/// (MAC) that only this process can compute, so handing one out stores nothing.
pub struct Challenges {
    secret: Salt,
}

impl Challenges {
    pub fn new() -> Result<Self> {
        Ok(Self {
            secret: Salt::fresh()?,
        })
    }

    pub fn issue(&self) -> Result<String> {
        let expires_at = clock::now().timestamp() + CHALLENGE_LIFETIME_SECONDS;
        let payload = format!("{expires_at}.{}", random_hex::<16>()?);
        Ok(format!("{payload}.{}", self.mac(&payload)))
    }

    /// Verifies that this server issued the challenge, that it has not expired, and that
    /// `signature` signs it.
    pub fn verify(&self, site: &str, challenge: &str, signature: &str) -> Result<Proof> {
        if !self.has_issued(challenge) {
            return Err(Error::refused("this challenge is not one of this server's")
                .hint("ask for a new one"));
        }

        let (key, digest) = verify_ticket(
            site,
            "challenge",
            challenge,
            signature.as_bytes(),
            CHALLENGE_LIFETIME_SECONDS,
        )?;
        Ok(Proof {
            sign_in: SignIn::Challenge { key },
            single_use_digest: Some(digest),
        })
    }

    fn has_issued(&self, challenge: &str) -> bool {
        let Some((payload, mac)) = challenge.rsplit_once('.') else {
            return false;
        };
        Digest::of(self.mac(payload)) == Digest::of(mac)
    }

    /// Returns the MAC of a payload. It is hashed twice, so that no one can extend it to a longer
    /// text.
    fn mac(&self, payload: &str) -> String {
        let inner = self.secret.digest(payload).hex();
        self.secret.digest(&inner).hex()
    }
}

/// Verifies a ticket's signature and its expiry. Returns the key that signed, and the digest of the
/// signed statement.
fn verify_ticket(
    site: &str,
    kind: &str,
    ticket: &str,
    signature: &[u8],
    max_seconds_left: i64,
) -> Result<(PublicKey, Digest)> {
    let refusal = |problem: &str| {
        Error::refused(format!("this {kind} {problem}"))
            .hint("make a new link with `icelock login`, or run the command again")
    };

    let statement = statement(site, kind, ticket);
    let signed = Signed::verify(Namespace::SignIn, statement.clone().into(), signature).map_err(
        |cause| refusal("is cut short, or was not signed for this site").caused_by(cause),
    )?;

    match seconds_left(ticket) {
        Some(seconds) if seconds > max_seconds_left => Err(refusal(
            "lasts too long: check the clock of the machine that made it",
        )),
        Some(seconds) if seconds > 0 => Ok((*signed.key(), Digest::of(statement))),
        _ => Err(refusal("has expired")),
    }
}

/// Returns the number of seconds until a ticket expires, or `None` if it does not begin with a
/// time.
fn seconds_left(ticket: &str) -> Option<i64> {
    let expires_at: i64 = ticket.split('.').next()?.parse().ok()?;
    Some(expires_at.saturating_sub(clock::now().timestamp()))
}
