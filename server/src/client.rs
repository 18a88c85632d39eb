//! The API from another machine.

use std::cell::RefCell;
use std::path::Path;
use std::time::{Duration, Instant};

use icelock_store::http;
use icelock_trust::{Context, Error, Namespace, PersonalKey, Result, text};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use ureq::Agent;
use ureq::http::Response;

use crate::api::{Challenge, LARGEST_PAGE, SignInBody, Token};
use crate::proof;

pub struct Client {
    /// Without a slash at the end.
    pub url: String,
    /// The name of the site's ledger.
    pub site: String,
    pub key: PersonalKey,
    agent: Agent,
    /// And when to renew it.
    token: RefCell<Option<(String, Instant)>>,
}

impl Client {
    pub fn connect(url: &str, key: PersonalKey, ca: Option<&Path>, allow_plain_http: bool) -> Result<Self> {
        if !url.starts_with("https://") && !url.starts_with("http://") {
            return Err(Error::invalid(format!("{url:?} is not the address of a server"))
                .hint("write it like https://host.example:8470"));
        } else if !http::is_private(url) && !allow_plain_http {
            return Err(Error::invalid(format!("{url} is beyond this machine, and has no TLS"))
                .hint("use https, or accept the risk with --allow-plain-http"));
        }
        let mut client = Self {
            url: url.trim_end_matches('/').to_owned(),
            site: String::new(),
            key,
            agent: http::agent(ca, None)?,
            token: RefCell::default(),
        };
        client.site = client.challenge()?.site;
        Ok(client)
    }

    /// `path` is what follows `/api/v1`.
    pub fn get<T: DeserializeOwned>(&self, path: &str, query: &impl Serialize) -> Result<T> {
        self.parse(&self.download(path, query)?)
    }

    pub fn download(&self, path: &str, query: &impl Serialize) -> Result<Vec<u8>> {
        Ok(self.fetch(&with_query(path, query)?)?.0)
    }

    /// Every page, or as many as hold the newest `limit`. Oldest first.
    pub fn pages<T: DeserializeOwned>(&self, path: &str, query: &impl Serialize, limit: Option<u64>) -> Result<Vec<T>> {
        let mut query = serde_json::to_value(query).or_fault("cannot encode the query")?;
        query["limit"] = limit.unwrap_or(LARGEST_PAGE).clamp(1, LARGEST_PAGE).into();
        query.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
        let (mut next, mut newest_first, wanted) =
            (Some(with_query(path, &query)?), Vec::new(), limit.map_or(usize::MAX, |limit| limit as usize));
        while let Some(target) = next.filter(|_| newest_first.len() < wanted) {
            let (body, older) = self.fetch(&target)?;
            newest_first.extend(self.parse::<Vec<T>>(&body)?.into_iter().rev());
            next = older;
        }
        Ok(newest_first.into_iter().take(wanted).rev().collect())
    }

    pub fn post<T: DeserializeOwned>(&self, path: &str, body: &impl Serialize) -> Result<T> {
        self.send(path, body, Some(&self.authorization()?))
    }

    fn challenge(&self) -> Result<Challenge> {
        self.send("/sign-in/challenge", &json!({}), None)
    }

    /// `Bearer` and a token, which is renewed in good time.
    pub fn authorization(&self) -> Result<String> {
        if let Some((token, _)) = self.token.borrow().as_ref().filter(|(_, renew_at)| Instant::now() < *renew_at) {
            return Ok(token.clone());
        }
        // The statement is put together here, so that a server cannot have us sign a text of its choosing.
        let challenge = self.challenge()?.challenge;
        let signature =
            self.key.sign(Namespace::SignIn, proof::statement(&self.site, "challenge", &challenge).as_bytes())?;
        let Token { token, expires_in, .. } = self.send("/sign-in", &SignInBody { challenge, signature }, None)?;
        let renew_at = Instant::now() + Duration::from_secs(expires_in.min(3600) / 2);
        Ok(self.token.borrow_mut().insert((format!("Bearer {token}"), renew_at)).0.clone())
    }

    /// Also gives the next page's path and query, if there is one.
    fn fetch(&self, target: &str) -> Result<(Vec<u8>, Option<String>)> {
        let answer = self
            .agent
            .get(format!("{}/api/v1{target}", self.url))
            .header("authorization", self.authorization()?)
            .call();
        let link = answer.as_ref().ok().and_then(|answer| answer.headers().get("link")?.to_str().ok());
        let next = link.and_then(|link| Some(link.strip_prefix("</api/v1")?.split_once('>')?.0.to_owned()));
        Ok((self.body(answer)?, next))
    }

    fn send<T: DeserializeOwned>(&self, path: &str, body: &impl Serialize, authorization: Option<&str>) -> Result<T> {
        let request = self.agent.post(format!("{}/api/v1{path}", self.url)).content_type("application/json");
        let request = authorization.into_iter().fold(request, |request, token| request.header("authorization", token));
        self.parse(&self.body(request.send(serde_json::to_vec(body).or_fault("cannot encode the request")?))?)
    }

    fn body(&self, answer: Result<Response<ureq::Body>, ureq::Error>) -> Result<Vec<u8>> {
        let read = answer.and_then(|mut answer| {
            Ok((answer.status(), answer.body_mut().with_config().limit(u64::MAX).read_to_vec()?))
        });
        let (status, body) = read.map_err(|cause| match cause.to_string() {
            cause if cause.contains("certificate") => Error::invalid(format!("{} is not trusted: {cause}", self.url))
                .hint("give the certificate of your site's authority with --ca"),
            cause => Error::fault(format!("{} does not answer: {cause}", self.url))
                .hint("check the address, and that `icelock serve` runs there"),
        })?;
        if status.is_success() {
            return Ok(body);
        }
        let stated = serde_json::from_slice::<Value>(&body)
            .ok()
            .and_then(|mut body| serde_json::from_value(body.get_mut("error")?.take()).ok());
        Err(stated.unwrap_or_else(|| {
            Error::fault(format!("{} answered {status}", self.url)).hint("check that this is an icelock server")
        }))
    }

    fn parse<T: DeserializeOwned>(&self, body: &[u8]) -> Result<T> {
        serde_json::from_slice(body).map_err(|cause| {
            Error::invalid(format!("the answer of {} cannot be read: {}", self.url, text::clipped(&cause.to_string())))
                .hint("use an icelock as new as the server's")
        })
    }
}

fn with_query(path: &str, query: &impl Serialize) -> Result<String> {
    Ok(format!("{path}?{}", serde_urlencoded::to_string(query).or_fault("cannot encode the query")?))
}

/// A name as one part of a path, whatever is in it.
pub fn path_part(name: impl ToString) -> String {
    let escape =
        |byte: u8| if byte.is_ascii_alphanumeric() { char::from(byte).to_string() } else { format!("%{byte:02X}") };
    name.to_string().bytes().map(escape).collect()
}
