//! Sends a file of any size from the vault, without holding it in memory.

use std::io::{self, Write};

use axum::body::{Body, Bytes};
use axum::http::{StatusCode, header};
use axum::response::Response;
use icelock_review::reading::Fetched;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use tokio::sync::mpsc;

use crate::route::{response, with_header};

/// People submit these files, so nothing in one may run, or reach the console. An SVG image needs
/// its own styles.
const CONTENT_POLICY: &str =
    "default-src 'none'; style-src 'unsafe-inline'; img-src data:; sandbox";

struct ChannelWriter(mpsc::Sender<io::Result<Bytes>>);

/// A browser saves the file if someone goes to its address, and draws it only as the source of an
/// image.
pub fn respond(file: Fetched) -> Response {
    let (sender, mut receiver) = mpsc::channel(4);
    // A slow client must not keep one of the threads that answer requests.
    std::thread::spawn(move || {
        let mut writer = ChannelWriter(sender);
        if let Err(error) = (file.write_to)(&mut writer) {
            // This breaks the connection off, so that no one takes a damaged file for a whole one.
            let _ = writer.0.blocking_send(Err(io::Error::other(error.message)));
        }
    });
    let body = Body::from_stream(futures::stream::poll_fn(move |context| {
        receiver.poll_recv(context)
    }));

    let name = utf8_percent_encode(
        file.name.rsplit('/').next().unwrap_or_default(),
        NON_ALPHANUMERIC,
    );
    let answer = response(StatusCode::OK, file.content_type, body);
    let answer = with_header(
        answer,
        header::CONTENT_DISPOSITION,
        &format!("attachment; filename*=UTF-8''{name}"),
    );
    with_header(answer, header::CONTENT_SECURITY_POLICY, CONTENT_POLICY)
}

impl Write for ChannelWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self.0.blocking_send(Ok(Bytes::copy_from_slice(bytes))) {
            Ok(()) => Ok(bytes.len()),
            Err(_) => Err(io::ErrorKind::BrokenPipe.into()),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
