//! The S3 endpoint from which engines fetch the files of the tables that they have loaded. It has
//! only `GetObject` and `HeadObject`, with the bucket in the path.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use axum::body::{Body, Bytes};
use axum::extract::Request;
use axum::http::request::Parts;
use axum::http::{Method, StatusCode, header};
use axum::response::Response;
use futures::{Stream, StreamExt, stream};
use icelock_base::{Digest, Error, ErrorKind, Result};
use icelock_review::Gate;
use icelock_review::reading::catalog::{FileCredentials, PublishedFile, open_file};
use icelock_store::SignedRequest;
use percent_encoding::percent_decode_str;

use super::{FILES_PATH, in_one_line};
use crate::dispatch::{App, peer_address};
use crate::lanes::Lane;
use crate::route::{response, with_header};

/// A folder's file is read in parts that stay in the processor's cache. Each part of an object is a
/// request to S3, so those are larger.
const FOLDER_PART_BYTES: u64 = 512 << 10;
const BUCKET_PART_BYTES: u64 = 4 << 20;
const MAX_SPARE_BUFFERS: usize = 32;
/// No published file ever changes, and some clients insist on a date.
const LAST_MODIFIED: &str = "Thu, 01 Jan 2015 00:00:00 GMT";

pub async fn serve(app: &Arc<App>, request: Request) -> Response {
    let (request, _) = request.into_parts();
    let answered = app.run(Lane::Engine, move |app, gate| {
        match open(app, gate, &request) {
            Ok(file) => Ok(respond(&request, file)),
            Err(error) => {
                if error.kind != ErrorKind::Fault
                    && app.file_throttle.count_failure(peer_address(&request))
                {
                    gate.deny_anonymous(
                        "fetch a file",
                        &Error::refused("an engine was refused a file"),
                    )?;
                }
                Err(error)
            }
        }
    });
    answered
        .await
        .flatten()
        .unwrap_or_else(|error| match error.kind {
            ErrorKind::Fault => failure(
                StatusCode::SERVICE_UNAVAILABLE,
                "ServiceUnavailable",
                &error,
            ),
            _ => failure(StatusCode::FORBIDDEN, "AccessDenied", &error),
        })
}

fn open(app: &App, gate: &Gate, request: &Parts) -> Result<PublishedFile> {
    gate.require_people()?;
    if request.method != Method::GET && request.method != Method::HEAD {
        return Err(Error::refused("this endpoint only reads")
            .hint("rows come in as a signed delivery, which `icelock pack` makes for the inbox"));
    }
    let Some(signed) = SignedRequest::parse(request) else {
        return Err(
            Error::refused("the request is not signed").hint("load the table through /iceberg")
        );
    };

    let path = request
        .uri
        .path()
        .strip_prefix(FILES_PATH)
        .unwrap_or_default();
    let bucket_and_key = percent_decode_str(path.trim_start_matches('/')).decode_utf8_lossy();
    let credentials = FileCredentials {
        access_key: signed.access_key,
        session_token: signed.session_token(),
    };
    open_file(
        gate,
        &app.tables,
        credentials,
        |secret| signed.is_signed_with(secret),
        &bucket_and_key,
    )
}

fn respond(request: &Parts, file: PublishedFile) -> Response {
    let size = file.size();
    let asked = request
        .headers
        .get(header::RANGE)
        .and_then(|range| range.to_str().ok());
    let (status, range) = match asked.map(|asked| parse_range(asked, size)) {
        None => (StatusCode::OK, 0..size),
        Some(Some(range)) => (StatusCode::PARTIAL_CONTENT, range),
        Some(None) => {
            let error = Error::invalid(format!("the range is not within the file's {size} bytes"));
            return failure(StatusCode::RANGE_NOT_SATISFIABLE, "InvalidRange", &error);
        }
    };

    let body = if request.method == Method::HEAD {
        Body::empty()
    } else {
        Body::from_stream(parts_of(file, range.clone()))
    };
    let tag = Digest::of(format!("{} {size}", request.uri.path())).hex();
    let mut answer = response(status, "application/octet-stream", body);
    answer = with_header(
        answer,
        header::CONTENT_LENGTH,
        &(range.end - range.start).to_string(),
    );
    answer = with_header(answer, header::ACCEPT_RANGES, "bytes");
    answer = with_header(answer, header::LAST_MODIFIED, LAST_MODIFIED);
    // With a suffix, the tag says that it is not the MD5 of the content.
    answer = with_header(answer, header::ETAG, &format!("\"{}-1\"", &tag[..32]));
    if status == StatusCode::PARTIAL_CONTENT {
        answer = with_header(
            answer,
            header::CONTENT_RANGE,
            &format!("bytes {}-{}/{size}", range.start, range.end - 1),
        );
    }
    answer
}

/// Streams a range of a file. The next part is read while one is sent.
fn parts_of(file: PublishedFile, range: Range<u64>) -> impl Stream<Item = Result<Bytes>> {
    let part_bytes = if file.is_remote() {
        BUCKET_PART_BYTES
    } else {
        FOLDER_PART_BYTES
    };
    let file = Arc::new(file);
    let starts = range.clone().step_by(part_bytes as usize);
    let read = move |start: u64| {
        let file = file.clone();
        let part = start..range.end.min(start + part_bytes);
        async move {
            let outcome = tokio::task::spawn_blocking(move || read_part(&file, part)).await;
            outcome.map_err(|_| Error::fault("a file could not be read"))?
        }
    };
    stream::iter(starts).map(read).buffered(2)
}

fn read_part(file: &PublishedFile, part: Range<u64>) -> Result<Bytes> {
    let length = (part.end - part.start) as usize;
    let mut buffer = Buffer(spare_buffers().pop().unwrap_or_default());
    if buffer.0.len() < length {
        buffer.0.resize(length, 0);
    }
    file.read_into(part.start, &mut buffer.0[..length])?;
    Ok(Bytes::from_owner(buffer).slice(..length))
}

/// Memory that is used again once its bytes have been sent. The kernel takes longer to provide
/// fresh memory than to fill it from a cached file.
struct Buffer(Vec<u8>);

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let mut spare = spare_buffers();
        if spare.len() < MAX_SPARE_BUFFERS {
            spare.push(std::mem::take(&mut self.0));
        }
    }
}

fn spare_buffers() -> MutexGuard<'static, Vec<Vec<u8>>> {
    static SPARE: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());
    SPARE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Parses `bytes=FIRST-LAST`, `bytes=FIRST-` or `bytes=-LENGTH`. Returns `None` if that selects
/// nothing.
fn parse_range(header: &str, size: u64) -> Option<Range<u64>> {
    let range = match header.strip_prefix("bytes=")?.split_once('-')? {
        ("", length) => size.saturating_sub(length.parse().ok()?)..size,
        (first, "") => first.parse().ok()?..size,
        (first, last) => first.parse().ok()?..size.min(last.parse::<u64>().ok()?.saturating_add(1)),
    };
    if range.is_empty() { None } else { Some(range) }
}

fn failure(status: StatusCode, code: &str, error: &Error) -> Response {
    let message = in_one_line(error)
        .replace('&', "&amp;")
        .replace('<', "&lt;");
    let body = format!(
        "<?xml version=\"1.0\" \
         encoding=\"UTF-8\"?>\n<Error><Code>{code}</Code><Message>{message}</Message></Error>"
    );
    response(status, "application/xml", body)
}

#[cfg(test)]
mod tests {
    use super::parse_range;

    #[test]
    fn a_range_never_reaches_beyond_its_file() {
        assert_eq!(parse_range("bytes=2-4", 10), Some(2..5));
        assert_eq!(parse_range("bytes=2-18446744073709551615", 10), Some(2..10));
        assert_eq!(parse_range("bytes=7-", 10), Some(7..10));
        assert_eq!(parse_range("bytes=-30", 10), Some(0..10));
        for header in [
            "bytes=10-",
            "bytes=5-4",
            "bytes=-0",
            "bytes=-",
            "bytes=0-1,3-4",
            "2-4",
        ] {
            assert_eq!(parse_range(header, 10), None, "{header}");
        }
    }
}
