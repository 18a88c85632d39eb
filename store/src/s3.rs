//! A client for the few calls of S3 that we need. We have our own because the usual clients look
//! for credentials at a metadata address when they have none, and cannot have a catalog sign for
//! them.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use icelock_base::{Context, Error, Result, text};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::http::{Endpoint, HttpRequest, HttpResponse, url_encode};
use crate::{KeyFiles, failpoint};

const MAX_ATTEMPTS: u32 = 4;
/// The largest number of parts that S3 allows in one upload.
const MAX_PARTS: u64 = 10_000;

/// The settings under `[storage.s3]`.
#[derive(Debug, Clone, PartialEq)]
pub struct S3Settings {
    pub endpoint: Endpoint,
    pub region: String,
    /// This is set if the bucket's name goes in the URL's path, and not in its host name.
    pub path_style: bool,
    pub keys: KeyFiles,
    /// The kind of server-side encryption to ask for.
    pub encryption: Option<String>,
    pub kms_key: Option<String>,
    /// The number of bytes in each part of a large upload or download.
    pub part_size: u64,
}

/// The signer of requests to S3: either the site's own keys, or a catalog.
pub trait Authority: Send + Sync {
    fn sign(&self, request: &mut HttpRequest, body: &[u8]) -> Result<()>;

    /// Tells the signer that S3 has refused its signature. Returns whether signing again could give
    /// a better one.
    fn renew(&self) -> bool;
}

/// A client for one bucket.
#[derive(Clone)]
pub struct S3 {
    pub(crate) bucket: String,
    settings: Arc<S3Settings>,
    /// The catalog that signs the requests. Without one, the site's own keys sign.
    catalog: Option<Arc<dyn Authority>>,
}

/// The fields that we read from an error, or from the response that begins or completes a multipart
/// upload.
#[derive(Deserialize, Default)]
#[serde(default, rename_all = "PascalCase")]
struct ResponseBody {
    code: String,
    message: String,
    upload_id: String,
}

/// One page of a listing.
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

/// A local file that is read in parts for an upload.
struct UploadSource<'a> {
    file: &'a File,
    length: u64,
    part_size: u64,
}

impl UploadSource<'_> {
    fn read_part(&self, start: u64) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.part_size.min(self.length - start) as usize];
        self.file.read_exact_at(&mut bytes, start)?;
        Ok(bytes)
    }
}

impl Authority for S3Settings {
    fn sign(&self, request: &mut HttpRequest, body: &[u8]) -> Result<()> {
        self.keys.read()?.sign(request, body, &self.region, "s3")
    }

    fn renew(&self) -> bool {
        false
    }
}

impl S3 {
    pub(crate) fn new(
        settings: &Arc<S3Settings>,
        bucket: &str,
        catalog: Option<Arc<dyn Authority>>,
    ) -> Self {
        Self {
            bucket: bucket.to_owned(),
            settings: settings.clone(),
            catalog,
        }
    }

    pub(crate) fn part_size(&self) -> u64 {
        self.settings.part_size
    }

    /// Reads an object or a range of it, or returns `None` if it is missing. A range that reaches
    /// past the end gives the bytes that exist.
    pub(crate) fn get(&self, key: &str, range: Option<Range<u64>>) -> Result<Option<Vec<u8>>> {
        let mut request = self.request("GET", key, "");
        if let Some(range) = &range {
            let last_byte = range.end.max(1) - 1;
            request.set_header("range", format!("bytes={}-{last_byte}", range.start));
        }

        let response = self.send(key, &request, &[], &[404, 416])?;
        match (response.status, range) {
            (404, _) => Ok(None),
            // The range begins past the end of the object.
            (416, _) => Ok(Some(Vec::new())),
            // The server has ignored the range and sent the whole object.
            (200, Some(range)) => {
                let bytes = response
                    .body
                    .into_iter()
                    .take(range.end as usize)
                    .skip(range.start as usize);
                Ok(Some(bytes.collect()))
            }
            _ => Ok(Some(response.body)),
        }
    }

    /// Returns the size of an object, or `None` if it is missing.
    pub(crate) fn size(&self, key: &str) -> Result<Option<u64>> {
        let response = self.send(key, &self.request("HEAD", key, ""), &[], &[404])?;
        if !response.is_success() {
            return Ok(None);
        }
        let length = response
            .header("content-length")
            .and_then(|bytes| bytes.parse().ok());
        Ok(Some(length.unwrap_or(0)))
    }

    pub(crate) fn put(&self, key: &str, content: &[u8]) -> Result<()> {
        let request = self.with_encryption(self.request("PUT", key, ""));
        self.send(key, &request, content, &[])?;
        Ok(())
    }

    /// Uploads a file, in several parts if it is larger than one.
    pub(crate) fn upload(&self, key: &str, file: &File) -> Result<()> {
        let length = file.metadata()?.len();
        let part_size = self.part_size().max(length.div_ceil(MAX_PARTS));
        let source = UploadSource {
            file,
            length,
            part_size,
        };
        if length <= part_size {
            return self.put(key, &source.read_part(0)?);
        }

        let request = self.with_encryption(self.request("POST", key, "uploads="));
        let created: ResponseBody = parse_xml(&self.send(key, &request, &[], &[])?)?;
        let upload_query = format!("uploadId={}", url_encode(&created.upload_id));

        let result = self.upload_parts(key, &upload_query, &source);
        if result.is_err() {
            // This aborts the upload. The first error is the one to report, whether or not that
            // works.
            let _ = self.send(
                key,
                &self.request("DELETE", key, &upload_query),
                &[],
                &[404],
            );
        }
        result
    }

    /// Sends all parts of the multipart upload that `upload_query` names, and completes it.
    fn upload_parts(&self, key: &str, upload_query: &str, source: &UploadSource<'_>) -> Result<()> {
        let mut parts = String::new();
        for (start, number) in (0..source.length)
            .step_by(source.part_size as usize)
            .zip(1..)
        {
            let request = self.request("PUT", key, &format!("partNumber={number}&{upload_query}"));
            let response = self.send(key, &request, &source.read_part(start)?, &[])?;
            let tag = response.header("etag").unwrap_or_default();
            parts += &format!("<Part><PartNumber>{number}</PartNumber><ETag>{tag}</ETag></Part>");
        }

        let body = format!("<CompleteMultipartUpload>{parts}</CompleteMultipartUpload>");
        let response = self.send(
            key,
            &self.request("POST", key, upload_query),
            body.as_bytes(),
            &[],
        )?;
        // This call can answer with status 200 and then report a failure in its body.
        let completed: ResponseBody = parse_xml(&response)?;
        if !completed.code.is_empty() {
            return Err(self.response_error(key, "POST", &response));
        }
        Ok(())
    }

    /// Deletes an object. It is no error if the object is already gone.
    pub(crate) fn delete(&self, key: &str) -> Result<()> {
        self.send(key, &self.request("DELETE", key, ""), &[], &[404])?;
        Ok(())
    }

    /// Returns the size of every object under `prefix`, by the rest of its key.
    pub(crate) fn list(&self, prefix: &str) -> Result<BTreeMap<String, u64>> {
        let mut sizes = BTreeMap::new();
        let mut continuation = String::new();
        loop {
            let query = format!("{continuation}list-type=2&prefix={}", url_encode(prefix));
            let request = self.request("GET", "", &query);
            let page: Page = parse_xml(&self.send_with_any_credentials(prefix, &request, &[])?)?;

            for object in page.contents {
                let is_folder = object.key.ends_with('/');
                if !is_folder && let Some(name) = object.key.strip_prefix(prefix) {
                    sizes.insert(name.to_owned(), object.size);
                }
            }

            if !page.is_truncated {
                return Ok(sizes);
            }
            let Some(token) = page.next_continuation_token else {
                return Err(Error::fault(format!(
                    "S3 gave only part of s3://{}/{prefix}",
                    self.bucket
                )));
            };
            continuation = format!("continuation-token={}&", url_encode(&token));
        }
    }

    /// Sends a request that a catalog may not allow, such as a listing. If it fails with the
    /// catalog's credentials, the site's own keys are tried.
    pub(crate) fn send_with_any_credentials(
        &self,
        key: &str,
        request: &HttpRequest,
        expected: &[u16],
    ) -> Result<HttpResponse> {
        let refusal = match self.send(key, request, &[], expected) {
            Err(refusal) if self.catalog.is_some() => refusal,
            outcome => return outcome,
        };

        let with_site_keys = Self::new(&self.settings, &self.bucket, None);
        with_site_keys
            .send(key, request, &[], expected)
            .map_err(|cause| {
                Error::fault(format!("{refusal}; with the site's own credentials, {cause}")).hint(
                "if the catalog allows no listing, as Lakekeeper's signer up to 0.13.3 does not, \
                 give the credentials of [storage.s3] the right s3:ListBucket there; `icelock \
                 doctor` checks that",
            )
            })
    }

    /// Builds an unsigned request for the object `key`, or for the bucket itself if `key` is empty.
    pub(crate) fn request(&self, method: &'static str, key: &str, query: &str) -> HttpRequest {
        let endpoint = &self.settings.endpoint.url;
        let path = key.split('/').map(url_encode).collect::<Vec<_>>().join("/");

        let url = if self.settings.path_style {
            let separator = if key.is_empty() { "" } else { "/" };
            format!("{endpoint}/{}{separator}{path}", self.bucket)
        } else {
            let bucket_endpoint = endpoint.replacen("://", &format!("://{}.", self.bucket), 1);
            format!("{bucket_endpoint}/{path}")
        };
        HttpRequest::new(
            method,
            if query.is_empty() {
                url
            } else {
                format!("{url}?{query}")
            },
        )
    }

    /// Adds the headers that ask for server-side encryption, if the settings call for it.
    fn with_encryption(&self, mut request: HttpRequest) -> HttpRequest {
        if let Some(kind) = &self.settings.encryption {
            request.set_header("x-amz-server-side-encryption", kind);
        }
        if let Some(key) = &self.settings.kms_key {
            request.set_header("x-amz-server-side-encryption-aws-kms-key-id", key);
        }
        request
    }

    /// Signs and sends a request. Fails unless the status is a success or is among `expected`. A
    /// request that changes something is sent between two failpoints. `key` serves only to name
    /// those, and for messages.
    pub(crate) fn send(
        &self,
        key: &str,
        request: &HttpRequest,
        body: &[u8],
        expected: &[u16],
    ) -> Result<HttpResponse> {
        let send = || self.send_with_retries(key, request, body, expected);
        match request.method {
            "GET" | "HEAD" => send(),
            method => failpoint::around(format_args!("{method} s3://{}/{key}", self.bucket), send),
        }
    }

    /// Sends a request, and repeats it after a transient failure. Every call of ours is safe to
    /// repeat, since no name is ever given to two different contents.
    fn send_with_retries(
        &self,
        key: &str,
        request: &HttpRequest,
        body: &[u8],
        expected: &[u16],
    ) -> Result<HttpResponse> {
        let authority: &dyn Authority = match &self.catalog {
            Some(catalog) => &**catalog,
            None => &*self.settings,
        };
        let mut attempts = 0;
        let mut has_renewed = false;
        loop {
            let mut signed = request.clone();
            authority.sign(&mut signed, body)?;

            let transient_error = match self.settings.endpoint.send(&signed, body) {
                Ok(response) if is_acceptable(&response, expected) => return Ok(response),
                Ok(response) => match response.status {
                    400 | 401 | 403 if !has_renewed && authority.renew() => {
                        has_renewed = true;
                        continue;
                    }
                    408 | 429 | 500.. => self.response_error(key, request.method, &response),
                    _ => return Err(self.response_error(key, request.method, &response)),
                },
                Err(no_response) => no_response,
            };

            attempts += 1;
            if attempts == MAX_ATTEMPTS {
                return Err(transient_error);
            }
            // The pause is random, and doubles with each attempt.
            std::thread::sleep(Duration::from_millis(fastrand::u64(50..100) << attempts));
        }
    }

    fn response_error(&self, key: &str, method: &str, response: &HttpResponse) -> Error {
        let ResponseBody { code, message, .. } = parse_xml(response).unwrap_or_default();
        let hint = match (response.status, code.as_str()) {
            (_, "NoSuchBucket") => "create that bucket, or correct its name under [storage]",
            (_, "RequestTimeTooSkewed") => "set this machine's clock right",
            (403, _) if method == "PUT" && key.ends_with(".puffin") => {
                "if this is a table bucket that takes no Puffin files, as SeaweedFS's are, set \
                 `delete_files = false` on the feed"
            }
            (300..=403, _) => {
                "check the credentials, their rights, and the region under [storage.s3]"
            }
            _ => "check that server with `icelock doctor`; nothing is lost",
        };

        // The text of a refusal can repeat the credentials that it refuses, so only a server
        // error's text is shown.
        let message = if response.status >= 500 {
            text::clipped(&message)
        } else {
            String::new()
        };
        let description = format!(
            "S3 answered {method} s3://{}/{key} with {} {code} {message}",
            self.bucket, response.status
        );
        Error::fault(description.trim_end()).hint(hint)
    }
}

/// Returns whether the status is a success or is among `expected`. A missing bucket is never
/// acceptable, although it has the same status as a missing object.
fn is_acceptable(response: &HttpResponse, expected: &[u16]) -> bool {
    if response.is_success() {
        return true;
    }
    expected.contains(&response.status)
        && parse_xml::<ResponseBody>(response).unwrap_or_default().code != "NoSuchBucket"
}

pub(crate) fn parse_xml<T: DeserializeOwned>(response: &HttpResponse) -> Result<T> {
    quick_xml::de::from_reader(response.body.as_slice()).or_fault("cannot read the answer of S3")
}
