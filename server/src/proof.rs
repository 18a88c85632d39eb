//! Signing in with a key: by a one-time link for a browser, or by a challenge for a program.

use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD as BASE64;
use icelock_api::sign_in::{LONGEST_LINK, statement};
use icelock_base::{Digest, Error, Result, Salt, clock, random_hex};
use icelock_ledger::SignIn;
use icelock_trust::{Namespace, PublicKey, Signed};

const CHALLENGE_SECONDS: i64 = 300;
/// How far ahead of the site's the clock may be on the machine where a link is made.
const CLOCK_SKEW_SECONDS: i64 = 300;

/// A challenge carries its own seal, so handing one out stores nothing.
pub struct Challenges(Salt);

pub fn check_link(site: &str, token: &str) -> Result<(SignIn, Option<Digest>)> {
    let (ticket, signature) = token.rsplit_once('.').unwrap_or_default();
    let (key, once) = check(
        site,
        "link",
        ticket,
        &BASE64.decode(signature).unwrap_or_default(),
        LONGEST_LINK.as_secs().cast_signed() + CLOCK_SKEW_SECONDS,
    )?;
    Ok((SignIn::Link { key }, Some(once)))
}

impl Challenges {
    pub fn new() -> Result<Self> {
        Salt::fresh().map(Self)
    }

    pub fn issue(&self) -> Result<String> {
        let open = format!("{}.{}", clock::now().timestamp() + CHALLENGE_SECONDS, random_hex::<16>()?);
        Ok(format!("{open}.{}", self.seal(&open)))
    }

    pub fn check(&self, site: &str, challenge: &str, signature: &str) -> Result<(SignIn, Option<Digest>)> {
        if challenge.rsplit_once('.').is_none_or(|(open, seal)| Digest::of(self.seal(open)) != Digest::of(seal)) {
            return Err(Error::refused("this challenge is not one of this server's").hint("ask for a new one"));
        }
        let (key, once) = check(site, "challenge", challenge, signature.as_bytes(), CHALLENGE_SECONDS)?;
        Ok((SignIn::Challenge { key }, Some(once)))
    }

    /// Hashed twice, so that no one can extend it to a longer text.
    fn seal(&self, open: &str) -> String {
        self.0.digest(&self.0.digest(open).hex()).hex()
    }
}

/// A ticket begins with the second at which it expires.
fn check(site: &str, kind: &str, ticket: &str, signature: &[u8], longest: i64) -> Result<(PublicKey, Digest)> {
    let refuse = |problem: &str| {
        Error::refused(format!("this {kind} {problem}"))
            .hint("make a new link with `icelock login`, or run the command again")
    };
    let statement = statement(site, kind, ticket);
    let signed = Signed::verify(Namespace::SignIn, statement.clone().into(), signature)
        .map_err(|_| refuse("is cut short, or was not signed for this site"))?;
    let left = ticket
        .split('.')
        .next()
        .and_then(|expiry| expiry.parse::<i64>().ok())
        .map(|expiry| expiry.saturating_sub(clock::now().timestamp()));
    match left {
        Some(left) if left > longest => Err(refuse("lasts too long: check the clock of the machine that made it")),
        Some(1..) => Ok((*signed.key(), Digest::of(statement))),
        _ => Err(refuse("has expired")),
    }
}
