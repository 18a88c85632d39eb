//! One HTTP request as a handler sees it: its caller, its query, its form and its cookies.

use std::net::IpAddr;
use std::str::FromStr;

use axum::body::Bytes;
use axum::http::{HeaderMap, Uri, header};
use icelock_api::{Call, Input, Operation, Output, Parameter};
use icelock_base::{Error, Result};
use icelock_review::submissions::Upload;
use icelock_review::{Caller, Gate, Viewer};
use serde::de::DeserializeOwned;

use crate::dispatch::App;
use crate::sessions::Session;

/// One HTTP request, read in full, with the site as it is at this moment.
pub struct HttpCall<'a> {
    pub app: &'a App,
    pub gate: &'a Gate,
    pub peer: IpAddr,
    pub uri: &'a Uri,
    pub headers: &'a HeaderMap,
    pub body: &'a Bytes,
    /// The files of a form, each with the name of its field. `body` then has the other fields.
    pub uploads: &'a [(String, Upload)],
    /// The one part of the path that varies. It is empty if the route has none.
    pub parameter: &'a str,
    pub signed_in: Option<SignedIn<'a>>,
}

/// The person who sent a request, and the session in which they sent it.
pub struct SignedIn<'a> {
    pub caller: Caller<'a>,
    pub session: Session,
}

impl<'a> HttpCall<'a> {
    /// Returns the person who is signed in, or fails if no one is.
    pub fn caller(&self) -> Result<&Caller<'a>> {
        match &self.signed_in {
            Some(signed_in) => Ok(&signed_in.caller),
            None => Err(Error::refused("no one is signed in")),
        }
    }

    pub fn viewer(&self) -> Result<Viewer<'a>> {
        self.caller().map(Caller::viewer)
    }

    /// Runs an operation in the name of whoever is signed in. The console's pages get all that they
    /// show this way.
    pub fn run<P: Parameter, I, O: Output>(
        &self,
        operation: &Operation<P, I, O>,
        parameter: P,
        input: I,
    ) -> Result<O::Value> {
        operation.execute(&self.api_call()?, parameter, input)
    }

    /// Returns the site and the caller in the form that an operation takes. Fails if no one is
    /// signed in.
    pub fn api_call(&self) -> Result<Call<'_>> {
        let uploads = self.uploads.iter().map(|(_, upload)| upload.clone());
        Ok(Call::over_http(self.gate, self.caller()?).with_uploads(uploads.collect()))
    }

    /// Parses the part of the path that varies. A path that cannot name anything is answered like
    /// one that names nothing.
    pub fn parse_parameter<T: FromStr<Err = Error>>(&self) -> Result<T> {
        self.parameter
            .parse()
            .map_err(|error: Error| Error::unknown(error.message))
    }

    /// Returns the query's fields, apart from the empty ones. A search form sends its empty fields
    /// too, and they mean "any".
    pub fn query_pairs(&self) -> Vec<(String, String)> {
        let mut pairs = decode_pairs(self.uri.query().unwrap_or_default().as_bytes());
        pairs.retain(|(_, value)| !value.trim().is_empty());
        pairs
    }

    /// Returns the first value of a field of the query that is not empty.
    pub fn query_field(&self, name: &str) -> Option<String> {
        first_value(self.query_pairs(), name)
    }

    /// Returns the query without its empty fields.
    pub fn query_text(&self) -> String {
        serde_urlencoded::to_string(self.query_pairs()).unwrap_or_default()
    }

    pub fn parse_query<T: DeserializeOwned>(&self) -> Result<T> {
        Input::Query(&self.query_text()).parse()
    }

    /// Returns `path` with this call's query, in which the field `name` is set to `value`. An empty
    /// `value` removes the field.
    pub fn url_with(&self, path: &str, name: &str, value: &str) -> String {
        let mut pairs = self.query_pairs();
        pairs.retain(|(key, _)| key != name);
        if !value.is_empty() {
            pairs.push((name.to_owned(), value.to_owned()));
        }
        format!(
            "{path}?{}",
            serde_urlencoded::to_string(pairs).unwrap_or_default()
        )
    }

    /// Returns the first value of a field of the posted form, or an empty string if the form lacks
    /// it.
    pub fn form_field(&self, name: &str) -> String {
        first_value(self.form_pairs(), name).unwrap_or_default()
    }

    /// Returns the trimmed value of a field of the posted form, or `None` if it is missing or
    /// blank.
    pub fn optional_form_field(&self, name: &str) -> Option<String> {
        Some(self.form_field(name).trim().to_owned()).filter(|value| !value.is_empty())
    }

    /// Returns the fields of the posted form. A browser ends a text area's lines with CR LF, which
    /// no one typed, so those become line feeds.
    pub fn form_pairs(&self) -> Vec<(String, String)> {
        let pairs = decode_pairs(self.body).into_iter();
        pairs
            .map(|(name, value)| (name, value.replace("\r\n", "\n")))
            .collect()
    }

    /// Returns every value of a field that the posted form may repeat, such as a group of
    /// checkboxes.
    pub fn form_values(&self, name: &str) -> Vec<String> {
        self.form_pairs()
            .into_iter()
            .filter(|(key, _)| key == name)
            .map(|(_, value)| value)
            .collect()
    }

    pub fn header(&self, name: impl header::AsHeaderName) -> Option<&'a str> {
        self.headers.get(name)?.to_str().ok()
    }

    /// Returns the value of this site's cookie for `purpose`.
    pub fn cookie(&self, purpose: &str) -> Option<&'a str> {
        let prefix = format!("{}=", self.cookie_name(purpose));
        let lines = self
            .headers
            .get_all(header::COOKIE)
            .into_iter()
            .filter_map(|line| line.to_str().ok());
        let mut cookies = lines.flat_map(|line| line.split(';'));
        cookies.find_map(|cookie| cookie.trim().strip_prefix(&prefix))
    }

    /// Returns the value of a `Set-Cookie` header for this site's cookie for `purpose`. An empty
    /// `value` deletes the cookie.
    ///
    /// The cookie is `SameSite=Lax`, because a sign-in arrives by a link from elsewhere. That is
    /// safe, since no GET changes anything but the record of views.
    pub fn cookie_header(&self, purpose: &str, value: &str) -> String {
        let secure = if self.app.is_https() { "; Secure" } else { "" };
        let expiry = if value.is_empty() { "; Max-Age=0" } else { "" };
        format!(
            "{}={value}; Path=/; HttpOnly; SameSite=Lax{secure}{expiry}",
            self.cookie_name(purpose)
        )
    }

    /// Returns a name that is unique to this site. Browsers do not keep cookies apart by port, so
    /// two sites on one host need two names.
    fn cookie_name(&self, purpose: &str) -> String {
        let prefix = if self.app.is_https() { "__Host-" } else { "" };
        format!(
            "{prefix}{}-{purpose}",
            self.gate.origin()[..16].replace('/', "-")
        )
    }
}

fn decode_pairs(encoded: &[u8]) -> Vec<(String, String)> {
    serde_urlencoded::from_bytes(encoded).unwrap_or_default()
}

fn first_value(pairs: Vec<(String, String)>, name: &str) -> Option<String> {
    let (_, value) = pairs.into_iter().find(|(key, _)| key == name)?;
    Some(value)
}
