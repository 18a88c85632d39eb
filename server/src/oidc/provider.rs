//! The identity provider's endpoints, and the only way in which icelock contacts them.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use icelock_base::{Context, Error, Result, text};
use icelock_site::Oidc;
use icelock_store::http;
use openidconnect::core::{CoreClient, CoreJsonWebKeySet, CoreProviderMetadata};
use openidconnect::{
    ClientId, ClientSecret, DiscoveryError, EndpointMaybeSet, EndpointNotSet, EndpointSet,
    HttpRequest, HttpResponse, IssuerUrl, RedirectUrl,
};
use ureq::http::Uri;

use super::CALLBACK;
use crate::call::HttpCall;

const TIMEOUT: Duration = Duration::from_secs(10);
const REDISCOVER_AFTER: Duration = Duration::from_secs(300);
const ISSUER_HINT: &str = "\
    set `issuer` under [console.oidc] to exactly what the provider calls itself; icelock contacts \
    no server that is not declared";

/// The type of a client that was made from a provider's metadata.
type Client = CoreClient<
    EndpointSet,
    EndpointNotSet,
    EndpointNotSet,
    EndpointNotSet,
    EndpointMaybeSet,
    EndpointMaybeSet,
>;

/// A cache of the provider's metadata. It is kept for a while, so that anonymous callers cannot
/// make us ask for it again and again.
#[derive(Default)]
pub struct Discovery(Mutex<Option<Discovered>>);

struct Discovered {
    settings: Oidc,
    fetched_at: Instant,
    metadata: CoreProviderMetadata,
}

/// The site's identity provider: what the configuration declares, and what the provider says about
/// itself.
pub struct Provider<'a> {
    pub settings: &'a Oidc,
    metadata: CoreProviderMetadata,
}

impl<'a> Provider<'a> {
    /// Returns the site's provider, and fetches its metadata unless the cache has it.
    pub fn discover(call: &HttpCall<'a>) -> Result<Self> {
        let console = &call.gate.site().console;
        let Some(settings) = &console.oidc else {
            return Err(Error::unknown("this site has no identity provider")
                .hint("sign in with `icelock login`"));
        };
        if let Some(cached) = &*call.app.discovery.lock()
            && cached.settings == *settings
            && cached.fetched_at.elapsed() < REDISCOVER_AFTER
        {
            return Ok(Self {
                settings,
                metadata: cached.metadata.clone(),
            });
        }

        if !http::is_private(&settings.issuer) && !console.allow_plain_http {
            return Err(
                Error::invalid("the identity provider would be reached by plain HTTP")
                    .hint("give an https `issuer` under [console.oidc]"),
            );
        }
        let issuer = IssuerUrl::new(settings.issuer.clone())
            .or_invalid("`issuer` under [console.oidc] is not a URL")?;
        let metadata = CoreProviderMetadata::discover(&issuer, &|request| send(settings, request))
            .map_err(discovery_error)?;
        // This is refused now, and not only after the person has signed in at the provider.
        if let Some(endpoint) = metadata.token_endpoint() {
            require_issuers_server(settings, endpoint)?;
        }

        *call.app.discovery.lock() = Some(Discovered {
            settings: settings.clone(),
            fetched_at: Instant::now(),
            metadata: metadata.clone(),
        });
        Ok(Self { settings, metadata })
    }

    /// Makes a client for the provider. `console_url` is the address to which the provider sends
    /// the browser back.
    pub fn client(&self, console_url: &str) -> Result<Client> {
        let mut secret = None;
        if let Some(path) = &self.settings.client_secret_file {
            let text =
                fs_err::read_to_string(path).or_invalid("cannot read `client_secret_file`")?;
            secret = Some(ClientSecret::new(text.trim().to_owned()));
        }

        let callback = RedirectUrl::new(format!("{console_url}{CALLBACK}"))
            .or_invalid("`url` under [console] is not a URL")?;
        let client = CoreClient::from_provider_metadata(
            self.metadata.clone(),
            ClientId::new(self.settings.client_id.clone()),
            secret,
        );
        Ok(client.set_redirect_uri(callback))
    }

    pub fn issuer(&self) -> IssuerUrl {
        self.metadata.issuer().clone()
    }

    /// Fetches the signing keys anew, because a provider may change them at any time.
    pub fn keys(&self) -> Result<CoreJsonWebKeySet> {
        CoreJsonWebKeySet::fetch(self.metadata.jwks_uri(), &|request| {
            send(self.settings, request)
        })
        .map_err(discovery_error)
    }
}

impl Discovery {
    fn lock(&self) -> MutexGuard<'_, Option<Discovered>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Sends a request, provided that it goes to the declared issuer's own server. It follows no
/// redirect.
pub fn send(settings: &Oidc, request: HttpRequest) -> Result<HttpResponse> {
    require_issuers_server(settings, &request.uri().to_string())?;

    let no_answer = "the identity provider does not answer";
    let agent = http::agent(settings.ca.as_deref(), Some(TIMEOUT))?;
    let answer = if request.body().is_empty() {
        agent.run(request.map(drop))
    } else {
        agent.run(request)
    };
    let (head, mut body) = answer.or_fault(no_answer)?.into_parts();
    Ok(HttpResponse::from_parts(
        head,
        body.read_to_vec().or_fault(no_answer)?,
    ))
}

/// Fails unless `url` is on the same server as the declared issuer.
fn require_issuers_server(settings: &Oidc, url: &str) -> Result<()> {
    if server_of(url).is_some() && server_of(url) == server_of(&settings.issuer) {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "the provider has an endpoint on another server: {:?}",
        text::clipped(url)
    ))
    .hint(ISSUER_HINT))
}

/// Returns the scheme, the host and the port of a URL.
fn server_of(url: &str) -> Option<(String, String, u16)> {
    let uri: Uri = url.parse().ok()?;
    let scheme = uri.scheme_str()?;
    let default_port = if scheme == "https" { 443 } else { 80 };
    Some((
        scheme.to_owned(),
        uri.host()?.to_ascii_lowercase(),
        uri.port_u16().unwrap_or(default_port),
    ))
}

fn discovery_error(cause: DiscoveryError<Error>) -> Error {
    match cause {
        DiscoveryError::Request(error) => error,
        DiscoveryError::Validation(problem) => Error::invalid(format!(
            "the identity provider is not the one that is declared: {}",
            text::clipped(&problem)
        ))
        .hint(ISSUER_HINT),
        DiscoveryError::Parse(problem) => Error::fault(format!(
            "the identity provider's answer cannot be read: {problem}"
        ))
        .caused_by(problem),
        other => Error::fault(format!(
            "the identity provider's answer cannot be read: {other}"
        ))
        .caused_by(other),
    }
}

#[cfg(test)]
mod tests {
    use super::server_of;

    #[test]
    fn a_server_is_its_scheme_its_host_and_its_port() {
        let issuer = server_of("https://sso.enclave.example/realms/a");

        assert_eq!(server_of("https://SSO.enclave.example:443/token"), issuer);
        for other in [
            "http://sso.enclave.example/token",
            "https://sso.enclave.example:8443/token",
            "https://sso.enclave.example.other.example/token",
            "https://sso.enclave.example@other.example/token",
        ] {
            assert_ne!(server_of(other), issuer, "{other}");
        }
    }
}
