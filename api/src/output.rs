//! The forms that an answer can have. Each says how the server writes it, how the client reads it,
//! and how OpenAPI describes it.

use std::marker::PhantomData;

use icelock_audit::documents::Bundle;
use icelock_base::{Context, Error, Result};
use icelock_review::reading::Fetched;
use icelock_review::view::Page;
use schemars::{JsonSchema, SchemaGenerator};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::client::{Client, RemoteRequest};

pub(crate) const DEFAULT_PAGE_SIZE: u64 = 100;
pub(crate) const MAX_PAGE_SIZE: u64 = 1000;

/// The form of an operation's answer.
pub trait Output {
    /// What the operation's function returns, and what its caller gets.
    type Value;

    /// Returns the OpenAPI description of a successful response.
    fn describe(generator: &mut SchemaGenerator) -> Value;

    /// Encodes a value for the server to send.
    fn encode(value: Self::Value) -> Result<Reply>;

    /// Sends a request from the client, and decodes the answer.
    fn fetch(client: &Client, request: RemoteRequest) -> Result<Self::Value>;
}

/// An answer that is ready to be sent over HTTP.
pub struct Reply {
    pub content_type: &'static str,
    pub body: Vec<u8>,
    /// The name under which a browser saves the answer, if the answer is a download.
    pub file_name: Option<String>,
    /// The value of `before` that gives the next older page.
    pub older: Option<String>,
    /// A file that is sent instead of `body`.
    pub stream: Option<Fetched>,
}

/// One JSON value.
pub struct Json<T>(PhantomData<fn() -> T>);

/// A JSON array, which comes in pages over HTTP.
pub struct Paged<T>(PhantomData<fn() -> T>);

/// A signed folder, which is a tar file over HTTP.
pub struct Tar;

/// A file of any size, which is never in memory as a whole.
pub struct Stream;

/// A file to be saved.
pub struct Download {
    pub name: &'static str,
    pub content_type: &'static str,
    pub content: Vec<u8>,
}

impl<T: Serialize + DeserializeOwned + JsonSchema> Output for Json<T> {
    type Value = T;

    fn describe(generator: &mut SchemaGenerator) -> Value {
        json!({
            "description": "Done",
            "content": { "application/json": { "schema": generator.subschema_for::<T>() } },
        })
    }

    fn encode(value: T) -> Result<Reply> {
        let body = serde_json::to_vec(&value).or_fault("cannot encode the answer")?;
        Ok(Reply {
            content_type: "application/json",
            body,
            file_name: None,
            older: None,
            stream: None,
        })
    }

    fn fetch(client: &Client, request: RemoteRequest) -> Result<T> {
        client.parse(&client.send(&request)?)
    }
}

impl<T: Serialize + DeserializeOwned + JsonSchema> Output for Paged<T> {
    type Value = Page<T>;

    fn describe(generator: &mut SchemaGenerator) -> Value {
        let mut described = Json::<Vec<T>>::describe(generator);
        described["description"] =
            "The newest that match, oldest first: 100 unless `limit` says otherwise, and at most \
             1,000"
                .into();
        described["headers"] = json!({
            "Link": { "description": "With `rel=\"next\"`, the next older page", "schema": { "type": "string" } },
        });
        described
    }

    fn encode(page: Page<T>) -> Result<Reply> {
        let mut reply = Json::<Vec<T>>::encode(page.items)?;
        reply.older = page.older;
        Ok(reply)
    }

    fn fetch(client: &Client, request: RemoteRequest) -> Result<Page<T>> {
        Ok(Page {
            items: client.all_pages(request)?,
            older: None,
        })
    }
}

impl Output for Tar {
    type Value = Bundle;

    fn describe(generator: &mut SchemaGenerator) -> Value {
        Download::describe(generator)
    }

    fn encode(bundle: Bundle) -> Result<Reply> {
        let file_name = Some(format!("{}.tar", bundle.name));
        Ok(Reply {
            content_type: "application/x-tar",
            body: bundle.to_tar()?,
            file_name,
            older: None,
            stream: None,
        })
    }

    fn fetch(client: &Client, request: RemoteRequest) -> Result<Bundle> {
        Bundle::from_tar(client.send(&request)?.as_slice())
    }
}

impl Output for Download {
    type Value = Self;

    fn describe(_: &mut SchemaGenerator) -> Value {
        json!({ "description": "A file", "content": { "*/*": {} } })
    }

    fn encode(file: Self) -> Result<Reply> {
        Ok(Reply {
            content_type: file.content_type,
            body: file.content,
            file_name: Some(file.name.to_owned()),
            older: None,
            stream: None,
        })
    }

    /// Fetches the content alone, because the command line chooses its own name for the file.
    fn fetch(client: &Client, request: RemoteRequest) -> Result<Self> {
        Ok(Self {
            name: "",
            content_type: "application/octet-stream",
            content: client.send(&request)?,
        })
    }
}

impl Output for Stream {
    type Value = Fetched;

    fn describe(generator: &mut SchemaGenerator) -> Value {
        Download::describe(generator)
    }

    fn encode(file: Fetched) -> Result<Reply> {
        Ok(Reply {
            content_type: file.content_type,
            body: Vec::new(),
            file_name: None,
            older: None,
            stream: Some(file),
        })
    }

    /// Fetches the content alone, because the command line knows which file it has asked for.
    fn fetch(client: &Client, request: RemoteRequest) -> Result<Fetched> {
        let mut content = client.open(&request)?;
        Ok(Fetched {
            name: String::new(),
            content_type: "application/octet-stream",
            write_to: Box::new(move |to| {
                match std::io::copy(&mut content, to) {
                Ok(_) => Ok(()),
                Err(cause) => Err(Error::fault(format!("the file did not arrive whole: {cause}"))
                    .hint("fetch it again; if that fails too, have `icelock audit verify` run at the site")),
            }
            }),
        })
    }
}
