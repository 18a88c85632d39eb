use std::net::IpAddr;
use std::str::FromStr;

use axum::body::Bytes;
use axum::http::{HeaderMap, Uri, header};
use icelock_api::{Input, Operation, Output, Parameter};
use icelock_base::{Error, Result};
use icelock_review::{Caller, Gate, Viewer};
use serde::de::DeserializeOwned;

use crate::dispatch::App;
use crate::sessions::Session;

/// One HTTP request, read in full, with the site as it is at this moment.
pub struct Call<'a> {
    pub app: &'a App,
    pub gate: &'a Gate,
    pub peer: IpAddr,
    pub uri: &'a Uri,
    pub headers: &'a HeaderMap,
    pub body: &'a Bytes,
    /// The one part of the path that varies, if it has one.
    pub parameter: &'a str,
    pub signed_in: Option<(Caller<'a>, Session)>,
}

impl<'a> Call<'a> {
    pub fn caller(&self) -> Result<&Caller<'a>> {
        self.signed_in.as_ref().map(|(caller, _)| caller).ok_or_else(|| Error::refused("no one is signed in"))
    }

    pub fn viewer(&self) -> Result<Viewer<'a>> {
        self.caller().map(Caller::viewer)
    }

    pub fn parameter<T: FromStr<Err = Error>>(&self) -> Result<T> {
        self.parameter.parse().map_err(|error: Error| Error::unknown(error.message))
    }

    /// A form sends its empty fields too, and they mean "any".
    pub fn query_pairs(&self) -> Vec<(String, String)> {
        let mut pairs = pairs(self.uri.query().unwrap_or_default().as_bytes());
        pairs.retain(|(_, value)| !value.trim().is_empty());
        pairs
    }

    /// Returns the query without its empty fields.
    pub fn query_text(&self) -> String {
        serde_urlencoded::to_string(self.query_pairs()).unwrap_or_default()
    }

    pub fn query<T: DeserializeOwned>(&self) -> Result<T> {
        Input::Query(&self.query_text()).parse()
    }

    /// Runs an operation in the name of whoever is signed in. The console's pages get all that they show this way.
    pub fn run<P: Parameter, I, O: Output>(
        &self,
        operation: &Operation<P, I, O>,
        parameter: P,
        input: I,
    ) -> Result<O::Value> {
        operation.execute(&self.for_operation()?, parameter, input)
    }

    pub fn for_operation(&self) -> Result<icelock_api::Call<'_>> {
        Ok(icelock_api::Call::over_http(self.gate, self.caller()?))
    }

    pub fn form(&self) -> Vec<(String, String)> {
        pairs(self.body)
    }

    /// Empty if the form lacks it.
    pub fn field(&self, name: &str) -> String {
        self.form().into_iter().find(|(key, _)| key == name).map(|(_, value)| value).unwrap_or_default()
    }

    pub fn header(&self, name: impl header::AsHeaderName) -> Option<&'a str> {
        self.headers.get(name)?.to_str().ok()
    }

    pub fn cookie(&self, purpose: &str) -> Option<&'a str> {
        let (start, lines) =
            (format!("{}=", self.cookie_name(purpose)), self.headers.get_all(header::COOKIE).into_iter());
        lines
            .filter_map(|line| line.to_str().ok())
            .flat_map(|line| line.split(';'))
            .find_map(|cookie| cookie.trim().strip_prefix(&start))
    }

    /// Lax, because a sign-in arrives by a link from elsewhere. No GET changes anything but the record of views.
    pub fn set_cookie(&self, purpose: &str, value: &str) -> String {
        let (secure, expiry) = (
            if self.app.url.starts_with("https:") { "; Secure" } else { "" },
            if value.is_empty() { "; Max-Age=0" } else { "" },
        );
        format!("{}={value}; Path=/; HttpOnly; SameSite=Lax{secure}{expiry}", self.cookie_name(purpose))
    }

    /// `path` with this call's query, in which `name` has another value, or none if that is empty.
    pub fn url_with(&self, path: &str, name: &str, value: &str) -> String {
        let mut pairs = self.query_pairs();
        pairs.retain(|(key, _)| key != name);
        pairs.extend((!value.is_empty()).then(|| (name.to_owned(), value.to_owned())));
        format!("{path}?{}", serde_urlencoded::to_string(pairs).unwrap_or_default())
    }

    /// Cookies know no ports, so two sites on one host need two names.
    fn cookie_name(&self, purpose: &str) -> String {
        let prefix = if self.app.url.starts_with("https:") { "__Host-" } else { "" };
        format!("{prefix}{}-{purpose}", self.gate.origin()[..16].replace('/', "-"))
    }
}

fn pairs(encoded: &[u8]) -> Vec<(String, String)> {
    serde_urlencoded::from_bytes(encoded).unwrap_or_default()
}
