//! OpenID Connect's code flow with PKCE, against the one provider that the site declares.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use base64::Engine as _;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use icelock_ledger::SignIn;
use icelock_site::Oidc;
use icelock_store::http;
use icelock_trust::{Context, Digest, Error, Result, random_hex, text};
use jsonwebtoken::jwk::JwkSet;
use jsonwebtoken::{Algorithm, DecodingKey, Validation};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use ureq::http::{Response, Uri};

use crate::call::Call;

pub const CALLBACK: &str = "/sign-in/oidc/callback";
const TIMEOUT: Duration = Duration::from_secs(10);
const REDISCOVER_AFTER: Duration = Duration::from_secs(300);

/// Kept for a while, so that anonymous callers cannot have us ask the provider again and again.
#[derive(Default)]
pub struct Discovery(Mutex<Option<(Oidc, Instant, Endpoints)>>);

#[derive(Clone, Deserialize)]
struct Endpoints {
    issuer: String,
    authorization_endpoint: String,
    token_endpoint: String,
    jwks_uri: String,
}

/// Where to send the browser, and the secret that it must bring back in a cookie. The state, the nonce and
/// PKCE's verifier all follow from that secret, so nothing is stored for someone who is not signed in.
pub fn begin(call: &Call<'_>) -> Result<(String, String)> {
    let ((provider, endpoints), secret) = (discover(call)?, random_hex::<32>()?);
    let scope = match provider.claim.as_str() {
        "sub" => "openid",
        "email" => "openid email",
        _ => "openid profile",
    };
    let query = serde_urlencoded::to_string([
        ("response_type", "code"),
        ("client_id", &provider.client_id),
        ("redirect_uri", &format!("{}{CALLBACK}", call.app.url)),
        ("scope", scope),
        ("state", &derived(&secret, "state")),
        ("nonce", &derived(&secret, "nonce")),
        ("code_challenge", &URL_SAFE_NO_PAD.encode(Digest::of(derived(&secret, "verifier")).bytes())),
        ("code_challenge_method", "S256"),
    ]);
    let joint = if endpoints.authorization_endpoint.contains('?') { '&' } else { '?' };
    Ok((format!("{}{joint}{}", endpoints.authorization_endpoint, query.or_fault("cannot encode the request")?), secret))
}

pub fn finish(call: &Call<'_>) -> Result<SignIn> {
    let pairs = call.query_pairs();
    let given = |name: &str| pairs.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str());
    let secret = call.cookie("oidc").filter(|secret| given("state") == Some(&derived(secret, "state")));
    let secret = secret.ok_or_else(|| refusal("this sign-in was not begun in this browser"))?;
    let code = given("code").ok_or_else(|| {
        refusal(format!("the provider answered {:?}", text::clipped(given("error").unwrap_or_default())))
    })?;

    let (provider, endpoints) = discover(call)?;
    let agent = http::agent(provider.ca.as_deref(), Some(TIMEOUT))?;
    let mut request = agent.post(&endpoints.token_endpoint);
    if let Some(path) = &provider.client_secret_file {
        let secret = fs_err::read_to_string(path).or_invalid("cannot read `client_secret_file`")?;
        let encoded = |text: &str| serde_urlencoded::to_string([("", text)]).unwrap_or_default().split_off(1);
        request = request.header(
            "authorization",
            format!(
                "Basic {}",
                STANDARD.encode(format!("{}:{}", encoded(&provider.client_id), encoded(secret.trim())))
            ),
        );
    }
    let (redirect, verifier) = (format!("{}{CALLBACK}", call.app.url), derived(secret, "verifier"));
    let form = [
        ("grant_type", "authorization_code"),
        ("code", code),
        ("client_id", &provider.client_id),
        ("redirect_uri", &redirect),
        ("code_verifier", &verifier),
    ];
    let tokens: Value = json(request.send_form(form))?;
    let id_token = tokens["id_token"].as_str().ok_or_else(|| {
        refusal(format!("the provider gave no identity: {}", text::clipped(&tokens["error"].to_string())))
    })?;
    let claims = verified_claims(id_token, &json(agent.get(&endpoints.jwks_uri).call())?, provider)?;

    let is_for_this_sign_in = claims["nonce"] == derived(secret, "nonce")
        && claims.get("azp").is_none_or(|party| *party == provider.client_id);
    if !is_for_this_sign_in {
        return Err(refusal("the ID token is for another sign-in"));
    }
    let subject = subject(&claims, &provider.claim)?;
    Ok(SignIn::Oidc { issuer: provider.issuer.clone(), subject: subject.to_owned() })
}

/// The value of `claim`, unless its holder could have chosen it.
fn subject<'a>(claims: &'a Value, claim: &str) -> Result<&'a str> {
    let subject = claims[claim].as_str().filter(|subject| !subject.contains(char::is_control));
    let subject = subject.ok_or_else(|| refusal(format!("the ID token has no claim `{claim}`")))?;
    // Anyone can type an address into their own account. The names of a guest in an Entra tenant (`tid`) come from
    // the guest's own provider (`idp`), so they are no better.
    let is_entra_guest = claims.get("tid").is_some() && claims.get("idp").is_some_and(|idp| *idp != claims["iss"]);
    let needs_proof = match claim {
        "email" => true,
        "preferred_username" | "unique_name" | "upn" => is_entra_guest,
        _ => false,
    };
    if needs_proof && verified_email(claims) != Some(subject) {
        return Err(Error::refused(format!("the provider has not verified the claim `{claim}` of this account")).hint(
            "verify the address there; with Microsoft Entra, set claim = \"oid\" under [console.oidc], \
             or add the optional claims `email` and `xms_edov` to the ID token",
        ));
    }
    Ok(subject)
}

/// Entra sends no `email_verified`. Its `xms_edov` says that the owner of the address's domain vouches for it.
fn verified_email(claims: &Value) -> Option<&str> {
    let verdict = claims.get("email_verified").or(claims.get("xms_edov"))?;
    if verdict.as_bool() == Some(true) { claims["email"].as_str() } else { None }
}

fn verified_claims(id_token: &str, keys: &JwkSet, provider: &Oidc) -> Result<Value> {
    let header = jsonwebtoken::decode_header(id_token)
        .map_err(|cause| refusal(format!("the ID token cannot be read: {cause}")))?;
    let mut validation = Validation::new(header.alg);
    validation.set_issuer(&[&provider.issuer]);
    validation.set_audience(&[&provider.client_id]);
    validation.set_required_spec_claims(&["exp", "iss", "aud", "sub"]);
    // A published key is no secret, so a token that is only keyed with one proves nothing.
    let is_signature = !matches!(header.alg, Algorithm::HS256 | Algorithm::HS384 | Algorithm::HS512);
    let candidates =
        keys.keys.iter().filter(|key| is_signature && (header.kid.is_none() || key.common.key_id == header.kid));
    let mut decoded = candidates
        .filter_map(|key| jsonwebtoken::decode(id_token, &DecodingKey::from_jwk(key).ok()?, &validation).ok());
    decoded
        .next()
        .map(|token| token.claims)
        .ok_or_else(|| refusal("the ID token has expired, is not for this site, or is not signed by the provider"))
}

fn discover<'a>(call: &Call<'a>) -> Result<(&'a Oidc, Endpoints)> {
    let provider = call
        .gate
        .site()
        .console
        .oidc
        .as_ref()
        .ok_or_else(|| Error::unknown("this site has no identity provider").hint("sign in with `icelock login`"))?;
    let known = || call.app.discovery.0.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((.., endpoints)) =
        known().as_ref().filter(|(of, at, _)| of == provider && at.elapsed() < REDISCOVER_AFTER)
    {
        return Ok((provider, endpoints.clone()));
    }
    if !http::is_private(&provider.issuer) && !call.gate.site().console.allow_plain_http {
        return Err(Error::invalid("the identity provider would be reached by plain HTTP")
            .hint("give an https `issuer` under [console.oidc]"));
    }
    let url = format!("{}/.well-known/openid-configuration", provider.issuer.trim_end_matches('/'));
    let endpoints: Endpoints = json(http::agent(provider.ca.as_deref(), Some(TIMEOUT))?.get(url).call())?;
    let server = |url: &str| url.parse::<Uri>().ok().map(|uri| (uri.scheme().cloned(), uri.authority().cloned()));
    if endpoints.issuer != provider.issuer
        || [&endpoints.token_endpoint, &endpoints.jwks_uri].iter().any(|url| server(url) != server(&provider.issuer))
    {
        return Err(Error::invalid(format!(
            "the provider calls itself {:?}, or has endpoints on another server",
            text::clipped(&endpoints.issuer)
        ))
        .hint("set `issuer` under [console.oidc] to exactly that; icelock contacts no server that is not declared"));
    }
    *known() = Some((provider.clone(), Instant::now(), endpoints.clone()));
    Ok((provider, endpoints))
}

fn json<T: DeserializeOwned>(answer: Result<Response<ureq::Body>, ureq::Error>) -> Result<T> {
    let body = answer
        .and_then(|mut answer| answer.body_mut().read_to_vec())
        .or_fault("the identity provider does not answer")?;
    serde_json::from_slice(&body).or_fault("the identity provider's answer cannot be read")
}

fn derived(secret: &str, purpose: &str) -> String {
    Digest::of(format!("{purpose} {secret}")).hex()
}

fn refusal(problem: impl Into<String>) -> Error {
    Error::refused(problem).hint("begin again from the sign-in page")
}
