//! What an operation consists of.

use std::fmt::Write;

use icelock_base::{Error, Result, text};
use icelock_ledger::RequestId;
use icelock_site::TableName;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::openapi::Description;
use crate::{Call, Output, Reply};

/// One thing that can be asked of a site. `P` is the part of its path that varies, `I` is its query
/// or its body, and `O` is the form of its answer.
pub struct Operation<P, I, O: Output> {
    pub method: Method,
    /// The path after [`PREFIX`](crate::PREFIX). It may have one parameter, in braces.
    pub path: &'static str,
    /// One line about the operation, for the OpenAPI document.
    pub summary: &'static str,
    /// A function that names the command that runs the operation. The ledger records a refusal
    /// under this name.
    pub command: fn(&I) -> &'static str,
    pub who: Who,
    /// The function that does the work. Call it through [`Operation::execute`], which first checks
    /// `who`.
    pub run: fn(&Call<'_>, P, I) -> Result<O::Value>,
}

/// The HTTP method of an operation.
#[derive(Clone, Copy, PartialEq)]
pub enum Method {
    /// The input is sent as the query.
    Get,
    /// The input is sent as a JSON body.
    Post,
    /// The input is sent as JSON in the part `request` of a multipart body, and each file as a part
    /// `file`.
    Upload,
}

/// Who may call an operation at all. What they then see or may change depends on the request, the
/// feed or the table, and is for the `review` crate to say.
#[derive(Clone, Copy)]
pub enum Who {
    /// Any declared person may, and so may the administrator, who works on the site's own machine
    /// without a key.
    Anyone,
    /// Any declared person may. The operation acts in their name, so the administrator cannot.
    Person,
    /// An auditor may, and so may the administrator.
    AuditorOrAdministrator,
    /// An auditor may. The operation acts in their name, so the administrator cannot.
    Auditor,
}

/// The input of an operation that takes none.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct NoInput {}

/// The part of a path that varies.
pub trait Parameter: Sized {
    fn parse(text: &str) -> Result<Self>;
    fn to_text(&self) -> String;
}

/// The input of an HTTP request, before it is parsed.
pub enum Input<'a> {
    Query(&'a str),
    Json(&'a [u8]),
}

/// An operation whose types are hidden, so that all operations fit into one list.
pub trait Endpoint: Sync {
    /// Returns what the OpenAPI document says about the operation.
    fn describe(&self) -> Description;

    /// Parses the parameter and the input, runs the operation, and encodes its answer.
    fn serve(&self, call: &Call<'_>, parameter: &str, input: Input<'_>) -> Result<Reply>;
}

impl<P: Parameter, I, O: Output> Operation<P, I, O> {
    /// Runs the operation at the site, if the caller may.
    pub fn execute(&self, call: &Call<'_>, parameter: P, input: I) -> Result<O::Value> {
        call.authorize(self.who, (self.command)(&input))?;
        (self.run)(call, parameter, input)
    }

    /// Returns the path with its parameter filled in. The parameter stays one segment, whatever
    /// characters it has.
    pub(crate) fn path_for(&self, parameter: &P) -> String {
        let Some((before, rest)) = self.path.split_once('{') else {
            return self.path.to_owned();
        };
        let (_, after) = rest.split_once('}').unwrap_or_default();

        let mut path = before.to_owned();
        for byte in parameter.to_text().bytes() {
            if byte.is_ascii_alphanumeric() || byte == b'-' {
                path.push(char::from(byte));
            } else {
                let _ = write!(path, "%{byte:02X}");
            }
        }
        path + after
    }
}

impl<P: Parameter, I: DeserializeOwned + JsonSchema, O: Output> Endpoint for Operation<P, I, O> {
    fn describe(&self) -> Description {
        Description::new::<I, O>(self.method, self.path, self.summary)
    }

    fn serve(&self, call: &Call<'_>, parameter: &str, input: Input<'_>) -> Result<Reply> {
        let input = input.parse()?;
        // A path that cannot name anything is answered like one that names nothing.
        let parameter = P::parse(parameter).map_err(|error| Error::unknown(error.message))?;
        O::encode(self.execute(call, parameter, input)?)
    }
}

impl Input<'_> {
    /// Parses the input. An empty body counts as an empty JSON object.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        match *self {
            Self::Query(query) => serde_urlencoded::from_str(query).map_err(|cause| {
                Error::invalid(format!(
                    "the query cannot be read: {}",
                    text::clipped(&cause.to_string())
                ))
                .hint("correct that field")
                .caused_by(cause)
            }),
            Self::Json(body) => serde_json::from_slice(if body.is_empty() { b"{}" } else { body })
                .map_err(|cause| {
                    Error::invalid(format!(
                        "the body cannot be read: {}",
                        text::clipped(&cause.to_string())
                    ))
                    .hint("send JSON as /api/v1/openapi.json describes it")
                    .caused_by(cause)
                }),
        }
    }
}

impl Parameter for () {
    fn parse(_: &str) -> Result<Self> {
        Ok(())
    }

    fn to_text(&self) -> String {
        String::new()
    }
}

impl Parameter for String {
    fn parse(text: &str) -> Result<Self> {
        Ok(text.to_owned())
    }

    fn to_text(&self) -> String {
        self.clone()
    }
}

impl Parameter for RequestId {
    fn parse(text: &str) -> Result<Self> {
        text.parse()
    }

    fn to_text(&self) -> String {
        self.to_string()
    }
}

impl Parameter for TableName {
    fn parse(text: &str) -> Result<Self> {
        text.parse()
    }

    fn to_text(&self) -> String {
        self.to_string()
    }
}
