//! The few calls of S3 that we need. The usual clients look for credentials at a metadata address when they have none,
//! and cannot have a catalog sign for them.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use icelock_trust::{Context, Error, Result, text};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::http::{Endpoint, Outgoing, Reply, encoded};
use crate::{KeyFiles, failpoint};

const ATTEMPTS: u32 = 4;
const MOST_PARTS: u64 = 10_000;

#[derive(Debug, Clone, PartialEq)]
pub struct S3Settings {
    pub endpoint: Endpoint,
    pub region: String,
    pub path_style: bool,
    pub keys: KeyFiles,
    pub encryption: Option<String>,
    pub kms_key: Option<String>,
    pub part_size: u64,
}

/// What vouches for a request to S3: the site's own keys, or a catalog.
pub trait Authority: Send + Sync {
    fn sign(&self, outgoing: &mut Outgoing, body: &[u8]) -> Result<()>;

    /// S3 has refused its signature. Returns whether the next could be a better one.
    fn renew(&self) -> bool;
}

/// One bucket.
#[derive(Clone)]
pub struct S3 {
    pub(crate) bucket: String,
    settings: Arc<S3Settings>,
    /// Without one, the site's own keys sign.
    catalog: Option<Arc<dyn Authority>>,
}

#[derive(Deserialize, Default)]
#[serde(default, rename_all = "PascalCase")]
struct Answer {
    code: String,
    message: String,
    upload_id: String,
}

#[derive(Deserialize, Default)]
#[serde(default, rename_all = "PascalCase")]
struct Page {
    contents: Vec<Object>,
    is_truncated: bool,
    next_continuation_token: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Object {
    key: String,
    size: u64,
}

impl Authority for S3Settings {
    fn sign(&self, outgoing: &mut Outgoing, body: &[u8]) -> Result<()> {
        self.keys.read()?.sign(outgoing, body, &self.region, "s3")
    }

    fn renew(&self) -> bool {
        false
    }
}

impl S3 {
    pub(crate) fn new(settings: &Arc<S3Settings>, bucket: &str, catalog: Option<Arc<dyn Authority>>) -> Self {
        Self { bucket: bucket.to_owned(), settings: settings.clone(), catalog }
    }

    pub(crate) fn part_size(&self) -> u64 {
        self.settings.part_size
    }

    /// A range that reaches past the end gives what there is.
    pub(crate) fn get(&self, key: &str, range: Option<Range<u64>>) -> Result<Option<Vec<u8>>> {
        let mut outgoing = self.request("GET", key, "");
        range.iter().for_each(|range| outgoing.set("range", format!("bytes={}-{}", range.start, range.end.max(1) - 1)));
        let reply = self.send(key, &outgoing, &[], &[404, 416])?;
        Ok(match (reply.status, range) {
            (404, _) => None,
            (416, _) => Some(Vec::new()),
            (200, Some(range)) => {
                Some(reply.body.into_iter().take(range.end as usize).skip(range.start as usize).collect())
            }
            _ => Some(reply.body),
        })
    }

    pub(crate) fn size(&self, key: &str) -> Result<Option<u64>> {
        let reply = self.send(key, &self.request("HEAD", key, ""), &[], &[404])?;
        Ok(reply.is_success().then(|| reply.header("content-length").and_then(|bytes| bytes.parse().ok()).unwrap_or(0)))
    }

    pub(crate) fn put(&self, key: &str, content: &[u8]) -> Result<()> {
        self.send(key, &self.encrypting(self.request("PUT", key, "")), content, &[]).map(drop)
    }

    pub(crate) fn upload(&self, key: &str, file: &File) -> Result<()> {
        let length = file.metadata()?.len();
        let size = self.part_size().max(length.div_ceil(MOST_PARTS));
        let part = |start: u64| -> Result<Vec<u8>> {
            let mut bytes = vec![0; size.min(length - start) as usize];
            Ok(file.read_exact_at(&mut bytes, start).map(|()| bytes)?)
        };
        if length <= size {
            return self.put(key, &part(0)?);
        }
        let begun: Answer = xml(&self.send(key, &self.encrypting(self.request("POST", key, "uploads=")), &[], &[])?)?;
        let upload = format!("uploadId={}", encoded(&begun.upload_id));
        let send_parts = || {
            let mut parts = String::new();
            for (start, number) in (0..length).step_by(size as usize).zip(1..) {
                let sent = self.send(
                    key,
                    &self.request("PUT", key, &format!("partNumber={number}&{upload}")),
                    &part(start)?,
                    &[],
                )?;
                let tag = sent.header("etag").unwrap_or_default();
                parts += &format!("<Part><PartNumber>{number}</PartNumber><ETag>{tag}</ETag></Part>");
            }
            let body = format!("<CompleteMultipartUpload>{parts}</CompleteMultipartUpload>");
            let reply = self.send(key, &self.request("POST", key, &upload), body.as_bytes(), &[])?;
            // This call can answer 200, and fail afterwards.
            if xml::<Answer>(&reply)?.code.is_empty() { Ok(()) } else { Err(self.failure(key, "POST", &reply)) }
        };
        send_parts().inspect_err(|_| _ = self.send(key, &self.request("DELETE", key, &upload), &[], &[404]))
    }

    pub(crate) fn delete(&self, key: &str) -> Result<()> {
        self.send(key, &self.request("DELETE", key, ""), &[], &[404]).map(drop)
    }

    pub(crate) fn list(&self, prefix: &str) -> Result<BTreeMap<String, u64>> {
        let (mut all, mut after) = (BTreeMap::new(), String::new());
        loop {
            let query = format!("{after}list-type=2&prefix={}", encoded(prefix));
            let page: Page = xml(&self.send_with_any_credentials(prefix, &self.request("GET", "", &query), &[])?)?;
            let files = page.contents.into_iter().filter(|object| !object.key.ends_with('/'));
            all.extend(files.filter_map(|object| Some((object.key.strip_prefix(prefix)?.to_owned(), object.size))));
            after = match (page.is_truncated, page.next_continuation_token) {
                (false, _) => return Ok(all),
                (true, Some(token)) => format!("continuation-token={}&", encoded(&token)),
                (true, None) => {
                    return Err(Error::fault(format!("S3 gave only part of s3://{}/{prefix}", self.bucket)));
                }
            };
        }
    }

    /// For a call that a catalog may not allow, such as a listing. The site's own keys are then tried.
    pub(crate) fn send_with_any_credentials(&self, key: &str, outgoing: &Outgoing, expected: &[u16]) -> Result<Reply> {
        let refusal = match self.send(key, outgoing, &[], expected) {
            Err(refusal) if self.catalog.is_some() => refusal,
            outcome => return outcome,
        };
        let own = Self::new(&self.settings, &self.bucket, None);
        own.send(key, outgoing, &[], expected).map_err(|cause| {
            Error::fault(format!("{refusal}; with the site's own credentials, {cause}")).hint(
                "if the catalog allows no listing, as Lakekeeper's signer up to 0.13.3 does not, give the credentials \
                 of [storage.s3] the right s3:ListBucket there; `icelock doctor` checks that",
            )
        })
    }

    pub(crate) fn request(&self, method: &'static str, key: &str, query: &str) -> Outgoing {
        let (url, path) = (&self.settings.endpoint.url, Vec::from_iter(key.split('/').map(encoded)).join("/"));
        let url = match self.settings.path_style {
            true => format!("{url}/{}{}{path}", self.bucket, if key.is_empty() { "" } else { "/" }),
            false => format!("{}/{path}", url.replacen("://", &format!("://{}.", self.bucket), 1)),
        };
        Outgoing::new(method, if query.is_empty() { url } else { format!("{url}?{query}") })
    }

    fn encrypting(&self, mut outgoing: Outgoing) -> Outgoing {
        let S3Settings { encryption, kms_key, .. } = &*self.settings;
        encryption.iter().for_each(|kind| outgoing.set("x-amz-server-side-encryption", kind));
        kms_key.iter().for_each(|key| outgoing.set("x-amz-server-side-encryption-aws-kms-key-id", key));
        outgoing
    }

    pub(crate) fn send(&self, key: &str, outgoing: &Outgoing, body: &[u8], expected: &[u16]) -> Result<Reply> {
        let send = || self.send_patiently(key, outgoing, body, expected);
        match outgoing.method {
            "GET" | "HEAD" => send(),
            method => failpoint::around(format_args!("{method} s3://{}/{key}", self.bucket), send),
        }
    }

    /// Every call of ours can be repeated, since no name is ever given to two contents.
    fn send_patiently(&self, key: &str, outgoing: &Outgoing, body: &[u8], expected: &[u16]) -> Result<Reply> {
        let authority: &dyn Authority = match &self.catalog {
            Some(catalog) => &**catalog,
            None => &*self.settings,
        };
        let mut tries = 0;
        let mut is_renewed = false;
        loop {
            let mut signed = outgoing.clone();
            authority.sign(&mut signed, body)?;
            let fault = match self.settings.endpoint.send(&signed, body) {
                Ok(reply) if reply.is_success() => return Ok(reply),
                Ok(reply)
                    if expected.contains(&reply.status)
                        && xml::<Answer>(&reply).unwrap_or_default().code != "NoSuchBucket" =>
                {
                    return Ok(reply);
                }
                Ok(Reply { status: 400 | 401 | 403, .. }) if !is_renewed && authority.renew() => {
                    is_renewed = true;
                    continue;
                }
                Ok(reply @ Reply { status: 408 | 429 | 500.., .. }) => self.failure(key, outgoing.method, &reply),
                Ok(reply) => return Err(self.failure(key, outgoing.method, &reply)),
                Err(silence) => silence,
            };
            tries += 1;
            if tries == ATTEMPTS {
                return Err(fault);
            }
            std::thread::sleep(Duration::from_millis(fastrand::u64(50..100) << tries));
        }
    }

    fn failure(&self, key: &str, method: &str, reply: &Reply) -> Error {
        let Answer { code, message, .. } = xml(reply).unwrap_or_default();
        let hint = match (reply.status, code.as_str()) {
            (_, "NoSuchBucket") => "create that bucket, or correct its name under [storage]",
            (_, "RequestTimeTooSkewed") => "set this machine's clock right",
            (300..=403, _) => "check the credentials, their rights, and the region under [storage.s3]",
            _ => "check that server with `icelock doctor`; nothing is lost",
        };
        // A refusal's text can repeat the credentials that it refuses.
        let message = if reply.status >= 500 { text::clipped(&message) } else { String::new() };
        let told = format!("S3 answered {method} s3://{}/{key} with {} {code} {message}", self.bucket, reply.status);
        Error::fault(told.trim_end()).hint(hint)
    }
}

pub(crate) fn xml<T: DeserializeOwned>(reply: &Reply) -> Result<T> {
    quick_xml::de::from_reader(reply.body.as_slice()).or_fault("cannot read the answer of S3")
}
