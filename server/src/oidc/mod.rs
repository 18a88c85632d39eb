//! Signing in through the one identity provider that the site declares, by OpenID Connect's code
//! flow with PKCE.

mod claims;
mod provider;

use icelock_base::{Context, Digest, Error, Result, random_hex, text};
use icelock_ledger::SignIn;
use openidconnect::core::{CoreAuthenticationFlow, CoreTokenResponse};
use openidconnect::{
    AuthorizationCode, CsrfToken, Nonce, PkceCodeChallenge, PkceCodeVerifier, RequestTokenError,
    Scope, TokenResponse,
};

pub use self::provider::Discovery;
use self::provider::Provider;
use crate::call::HttpCall;

/// The path to which the provider sends the browser back.
pub const CALLBACK: &str = "/sign-in/oidc/callback";
/// The purpose of the cookie that holds the secret of a sign-in that has begun.
pub const COOKIE: &str = "oidc";

/// Returns where to send the browser, and the secret that the browser must bring back in a cookie.
/// The state, the nonce and the PKCE verifier are all derived from that secret, so nothing is
/// stored for someone who has not signed in.
pub fn begin(call: &HttpCall<'_>) -> Result<(String, String)> {
    let provider = Provider::discover(call)?;
    let secret = random_hex::<32>()?;
    let state = CsrfToken::new(derive_from(&secret, "state"));
    let nonce = Nonce::new(derive_from(&secret, "nonce"));
    let verifier = PkceCodeVerifier::new(derive_from(&secret, "verifier"));

    let client = provider.client(&call.app.url)?;
    let mut request = client
        .authorize_url(
            CoreAuthenticationFlow::AuthorizationCode,
            || state,
            || nonce,
        )
        .set_pkce_challenge(PkceCodeChallenge::from_code_verifier_sha256(&verifier));
    match provider.settings.claim.as_str() {
        "sub" => {}
        "email" => request = request.add_scope(Scope::new("email".to_owned())),
        _ => request = request.add_scope(Scope::new("profile".to_owned())),
    }

    let (url, _, _) = request.url();
    Ok((url.into(), secret))
}

/// Exchanges the code that the browser has brought back for an ID token, and returns who that token
/// names.
pub fn finish(call: &HttpCall<'_>) -> Result<SignIn> {
    let state = call.query_field("state");
    let secret = match call.cookie(COOKIE) {
        Some(secret) if state == Some(derive_from(secret, "state")) => secret,
        _ => return Err(refusal("this sign-in was not begun in this browser")),
    };
    let Some(code) = call.query_field("code") else {
        let problem = call.query_field("error").unwrap_or_default();
        return Err(refusal(format!(
            "the provider answered {:?}",
            text::clipped(&problem)
        )));
    };

    let provider = Provider::discover(call)?;
    let tokens = exchange_code(&provider, &call.app.url, code, secret)?;
    let Some(id_token) = tokens.id_token() else {
        return Err(refusal(
            "the provider gave no identity: its answer has no ID token",
        ));
    };

    let claims = claims::verify(
        &provider,
        id_token,
        &Nonce::new(derive_from(secret, "nonce")),
    )?;
    let subject = claims::subject(&claims, &provider.settings.claim)?;
    Ok(SignIn::Oidc {
        issuer: provider.settings.issuer.clone(),
        subject: subject.to_owned(),
    })
}

fn exchange_code(
    provider: &Provider<'_>,
    console_url: &str,
    code: String,
    secret: &str,
) -> Result<CoreTokenResponse> {
    let client = provider.client(console_url)?;
    let exchange = client
        .exchange_code(AuthorizationCode::new(code))
        .or_invalid("the identity provider has no token endpoint")?
        .set_pkce_verifier(PkceCodeVerifier::new(derive_from(secret, "verifier")));

    match exchange.request(&|request| provider::send(provider.settings, request)) {
        Ok(tokens) => Ok(tokens),
        Err(RequestTokenError::Request(fault)) => Err(fault),
        Err(RequestTokenError::ServerResponse(answer)) => Err(refusal(format!(
            "the provider gave no identity: {:?}",
            text::clipped(answer.error().as_ref())
        ))),
        Err(RequestTokenError::Parse(problem, _)) => Err(Error::fault(format!(
            "the identity provider's answer cannot be read: {}",
            text::clipped(&problem.to_string())
        ))
        .caused_by(problem)),
        Err(other) => Err(Error::fault(format!(
            "the identity provider's answer cannot be read: {other}"
        ))
        .caused_by(other)),
    }
}

/// Derives the value for one purpose from the secret in the browser's cookie.
fn derive_from(secret: &str, purpose: &str) -> String {
    Digest::of(format!("{purpose} {secret}")).hex()
}

fn refusal(problem: impl Into<String>) -> Error {
    Error::refused(problem).hint("begin again from the sign-in page")
}
