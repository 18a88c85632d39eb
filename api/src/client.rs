//! Calling operations on a site's server, from another machine.

use std::cell::RefCell;
use std::io::{self, Cursor, Read};
use std::path::Path;
use std::time::{Duration, Instant};

use icelock_base::{Context, Error, Result, random_hex, text};
use icelock_review::submissions::{Upload, require_safe_name};
use icelock_store::http;
use icelock_trust::{Namespace, PersonalKey};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use ureq::Agent;
use ureq::SendBody;
use ureq::http::Response;

use crate::output::MAX_PAGE_SIZE;
use crate::sign_in::{CHALLENGE_PATH, Challenge, SignInBody, TOKEN_PATH, Token, statement};
use crate::{Method, NoInput, Operation, Output, PREFIX, Parameter};

/// A connection to a site's server, in the name of the person who holds `key`.
pub struct Client {
    /// The server's address, without a slash at the end.
    pub(crate) url: String,
    /// The name of the site's ledger.
    pub(crate) site: String,
    pub(crate) key: PersonalKey,
    agent: Agent,
    /// The present token, and the time at which to renew it.
    token: RefCell<Option<(String, Instant)>>,
}

/// One call of an operation, as it goes over HTTP.
pub struct RemoteRequest {
    method: Method,
    path: String,
    input: Value,
}

impl Client {
    /// Contacts the server to learn which site it serves. Signing in waits until a token is needed.
    pub fn connect(
        url: &str,
        key: PersonalKey,
        ca: Option<&Path>,
        allow_plain_http: bool,
    ) -> Result<Self> {
        if !url.starts_with("https://") && !url.starts_with("http://") {
            return Err(
                Error::invalid(format!("{url:?} is not the address of a server"))
                    .hint("write it like https://host.example:8470"),
            );
        }
        if !http::is_private(url) && !allow_plain_http {
            return Err(
                Error::invalid(format!("{url} is beyond this machine, and has no TLS"))
                    .hint("use https, or accept the risk with --allow-plain-http"),
            );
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

    /// Runs an operation on the server.
    pub fn call<P: Parameter, I: Serialize, O: Output>(
        &self,
        operation: &Operation<P, I, O>,
        parameter: P,
        input: I,
    ) -> Result<O::Value> {
        let input = serde_json::to_value(input).or_fault("cannot encode the request")?;
        O::fetch(
            self,
            RemoteRequest {
                method: operation.method,
                path: operation.path_for(&parameter),
                input,
            },
        )
    }

    /// Returns a bearer token. It signs in again well before the last one ends.
    pub fn token(&self) -> Result<String> {
        if let Some((token, renew_at)) = &*self.token.borrow()
            && Instant::now() < *renew_at
        {
            return Ok(token.clone());
        }

        // The statement is put together here, so that a server cannot make us sign a text of its
        // own choosing.
        let challenge = self.challenge()?.challenge;
        let signature = self.key.sign(
            Namespace::SignIn,
            statement(&self.site, "challenge", &challenge).as_bytes(),
        )?;
        let answer = self.post(
            TOKEN_PATH,
            &SignInBody {
                challenge,
                signature,
            },
            None,
        )?;
        let Token {
            token, expires_in, ..
        } = self.parse(&answer)?;

        let renew_at = Instant::now() + Duration::from_secs(expires_in.min(3600) / 2);
        self.token.replace(Some((token.clone(), renew_at)));
        Ok(token)
    }

    /// Sends a request with a token, and returns the body of the answer.
    pub(crate) fn send(&self, request: &RemoteRequest) -> Result<Vec<u8>> {
        match request.method {
            Method::Post => self.post(&request.path, &request.input, Some(&self.token()?)),
            Method::Upload => self.upload(&request.path, &request.input, &[]),
            Method::Get => {
                let (body, _) = self.get(&request.path_and_query()?)?;
                Ok(body)
            }
        }
    }

    /// Posts the input together with files, which are read as they are sent. Returns the body of
    /// the answer.
    pub(crate) fn upload(
        &self,
        path: &str,
        input: &impl Serialize,
        files: &[Upload],
    ) -> Result<Vec<u8>> {
        let boundary = random_hex::<24>()?;
        let json = serde_json::to_string(input).or_fault("cannot encode the request")?;
        let mut text = format!(
            "--{boundary}\r\ncontent-disposition: form-data; name=\"request\"\r\n\r\n{json}"
        );
        let mut body: Box<dyn Read> = Box::new(io::empty());
        let mut length = 0;
        for Upload { name, path } in files {
            let file = std::fs::File::open(path)
                .or_invalid(format_args!("cannot read {}", path.display()))?;
            let bytes = file.metadata()?.len();
            require_safe_name(name)?;
            text += &format!(
                "\r\n--{boundary}\r\ncontent-disposition: form-data; name=\"file\"; filename=\"{name}\"\r\n\r\n"
            );
            length += text.len() as u64 + bytes;
            body = Box::new(
                body.chain(Cursor::new(std::mem::take(&mut text)))
                    .chain(file.take(bytes)),
            );
        }
        text += &format!("\r\n--{boundary}--\r\n");

        // A refusal then comes before the files are sent, and is not lost in a broken connection.
        let request = self
            .agent
            .post(format!("{}{PREFIX}{path}", self.url))
            .content_type(format!("multipart/form-data; boundary={boundary}"))
            .header("authorization", format!("Bearer {}", self.token()?))
            .header("content-length", length + text.len() as u64)
            .header("expect", "100-continue");
        let answer = request.send(SendBody::from_reader(&mut body.chain(Cursor::new(text))));
        self.read_body(answer.map_err(|cause| self.connection_error(cause))?)
    }

    /// Sends a GET request with a token, and returns a reader of the answer's body.
    pub(crate) fn open(&self, request: &RemoteRequest) -> Result<impl Read + Send + use<>> {
        let answer = self.begin_get(&request.path_and_query()?)?;
        if !answer.status().is_success() {
            return Err(self.failure(answer));
        }
        Ok(answer.into_body().into_reader())
    }

    /// Returns the items of every page, oldest first. If the request has a `limit`, it returns only
    /// that many of the newest.
    pub(crate) fn all_pages<T: DeserializeOwned>(
        &self,
        mut request: RemoteRequest,
    ) -> Result<Vec<T>> {
        let limit = request.input["limit"].as_u64();
        let wanted = limit.map_or(usize::MAX, |limit| limit as usize);
        request.input["limit"] = limit
            .unwrap_or(MAX_PAGE_SIZE)
            .clamp(1, MAX_PAGE_SIZE)
            .into();

        let mut newest_first = Vec::new();
        let mut next_page = Some(request.path_and_query()?);
        while let Some(target) = next_page
            && newest_first.len() < wanted
        {
            let (body, older) = self.get(&target)?;
            newest_first.extend(self.parse::<Vec<T>>(&body)?.into_iter().rev());
            next_page = older;
        }

        newest_first.truncate(wanted);
        newest_first.reverse();
        Ok(newest_first)
    }

    pub(crate) fn parse<T: DeserializeOwned>(&self, body: &[u8]) -> Result<T> {
        serde_json::from_slice(body).map_err(|cause| {
            Error::invalid(format!(
                "the answer of {} cannot be read: {}",
                self.url,
                text::clipped(&cause.to_string())
            ))
            .hint("use an icelock as new as the server's")
            .caused_by(cause)
        })
    }

    fn challenge(&self) -> Result<Challenge> {
        self.parse(&self.post(CHALLENGE_PATH, &NoInput {}, None)?)
    }

    /// Returns the body of the answer, and the path and query of the next page if there is one.
    fn get(&self, target: &str) -> Result<(Vec<u8>, Option<String>)> {
        let answer = self.begin_get(target)?;
        let next_page = next_page_of(&answer);
        Ok((self.read_body(answer)?, next_page))
    }

    fn begin_get(&self, target: &str) -> Result<Response<ureq::Body>> {
        let request = self.agent.get(format!("{}{PREFIX}{target}", self.url));
        let answer = request
            .header("authorization", format!("Bearer {}", self.token()?))
            .call();
        answer.map_err(|cause| self.connection_error(cause))
    }

    fn post(&self, path: &str, body: &impl Serialize, token: Option<&str>) -> Result<Vec<u8>> {
        let mut request = self
            .agent
            .post(format!("{}{PREFIX}{path}", self.url))
            .content_type("application/json");
        if let Some(token) = token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let json = serde_json::to_vec(body).or_fault("cannot encode the request")?;
        self.read_body(
            request
                .send(json)
                .map_err(|cause| self.connection_error(cause))?,
        )
    }

    /// Returns the body of an answer that succeeded, or else the server's own error.
    fn read_body(&self, mut answer: Response<ureq::Body>) -> Result<Vec<u8>> {
        if !answer.status().is_success() {
            return Err(self.failure(answer));
        }
        let body = answer
            .body_mut()
            .with_config()
            .limit(u64::MAX)
            .read_to_vec();
        body.map_err(|cause| self.connection_error(cause))
    }

    /// Returns the server's own error in an answer that did not succeed.
    fn failure(&self, mut answer: Response<ureq::Body>) -> Error {
        #[derive(Deserialize)]
        struct Failure {
            error: Error,
        }

        match serde_json::from_slice(&answer.body_mut().read_to_vec().unwrap_or_default()) {
            Ok(Failure { error }) => error,
            Err(_) => Error::fault(format!("{} answered {}", self.url, answer.status()))
                .hint("check that this is an icelock server"),
        }
    }

    fn connection_error(&self, cause: ureq::Error) -> Error {
        let error = if http::is_untrusted(&cause) {
            Error::invalid(format!("{} is not trusted: {cause}", self.url))
                .hint("give the certificate of your site's authority with --ca")
        } else {
            Error::fault(format!("{} does not answer: {cause}", self.url))
                .hint("check the address, and that `icelock serve` runs there")
        };
        error.caused_by(cause)
    }
}

impl RemoteRequest {
    fn path_and_query(&self) -> Result<String> {
        let mut fields = self.input.as_object().cloned().unwrap_or_default();
        fields.retain(|_, value| !value.is_null());
        let query = serde_urlencoded::to_string(fields).or_fault("cannot encode the query")?;
        Ok(format!("{}?{query}", self.path))
    }
}

/// Returns the path and query of the next page, from a header like
/// `Link: </api/v1/requests?before=I-7>; rel="next"`.
fn next_page_of(answer: &Response<ureq::Body>) -> Option<String> {
    let link = answer.headers().get("link")?.to_str().ok()?;
    let (target, _) = link
        .strip_prefix('<')?
        .strip_prefix(PREFIX)?
        .split_once('>')?;
    Some(target.to_owned())
}
