//! Sending lines to a syslog server, in messages that are short enough for it not to cut them.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream, ToSocketAddrs, UdpSocket};
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::time::Duration;

use chrono::{Local, SecondsFormat, Utc};
use icelock_base::{Digest, Error, Result};
use icelock_site::Syslog;
use serde_json::json;

/// The facility `log audit`, at the severity `informational`.
const PRIORITY: u8 = 13 * 8 + 6;
/// The length up to which a line is sent whole. On every transport, rsyslog by default cuts a
/// message at 8,096 bytes and does not tell the sender. This leaves room for our header and for
/// what a relay adds.
const LONGEST_TEXT: usize = 7_500;
/// The length of each part of a longer line. A line is JSON, so it has no control characters, and
/// quoting it at most doubles its length.
const LONGEST_PART: usize = 3_600;
const TIMEOUT: Duration = Duration::from_secs(10);

/// Sends each line as one message, or as several if it is long.
pub(super) fn send(syslog: &Syslog, lines: &[String]) -> Result<()> {
    let header = header(syslog);
    let texts = lines.iter().flat_map(|line| split_line(line));
    let messages = Vec::from_iter(texts.map(|text| format!("{header}{text}")));

    let sent = match syslog {
        Syslog::Tcp(peer) => send_by_tcp(peer, &messages),
        Syslog::Udp(peer) => send_by_udp(peer, &messages),
        Syslog::Unix(path) => send_to_socket(path, &messages),
    };
    sent.map_err(|cause| {
        Error::fault(format!("cannot ship the ledger to {syslog}: {cause}"))
            .hint("mend that; the entries wait, and none is lost")
            .caused_by(cause)
    })
}

fn header(syslog: &Syslog) -> String {
    match syslog {
        // On a local socket, rsyslog and journald read only the header that the C library writes.
        Syslog::Unix(_) => {
            format!(
                "<{PRIORITY}>{} icelock[{}]: ",
                Local::now().format("%b %e %H:%M:%S"),
                std::process::id()
            )
        }
        Syslog::Tcp(_) | Syslog::Udp(_) => {
            format!(
                "<{PRIORITY}>1 {} - icelock - ledger - ",
                Utc::now().to_rfc3339_opts(SecondsFormat::Millis, true)
            )
        }
    }
}

/// Returns the line itself or, if that is too long, its numbered parts. Each part has the digest of
/// the whole line.
fn split_line(line: &str) -> Vec<String> {
    if line.len() <= LONGEST_TEXT {
        return vec![line.to_owned()];
    }

    let mut parts = Vec::new();
    let mut rest = line;
    while !rest.is_empty() {
        let (part, after) = rest.split_at(rest.floor_char_boundary(LONGEST_PART));
        parts.push(part);
        rest = after;
    }

    let digest = Digest::of(line).to_string();
    let mut texts = Vec::new();
    for (index, part) in parts.iter().enumerate() {
        texts.push(
            json!({ "part": index + 1, "parts": parts.len(), "digest": digest, "text": part })
                .to_string(),
        );
    }
    texts
}

fn send_by_tcp(peer: &str, messages: &[String]) -> io::Result<()> {
    let mut stream = TcpStream::connect_timeout(&resolve(peer)?, TIMEOUT)?;
    stream.set_write_timeout(Some(TIMEOUT))?;
    stream.set_read_timeout(Some(TIMEOUT))?;

    let mut framed = String::new();
    for message in messages {
        framed += &format!("{} {message}", message.len());
    }
    stream.write_all(framed.as_bytes())?;

    // The protocol has no receipt. The nearest thing to one is that the server closes the
    // connection in good order.
    stream.shutdown(Shutdown::Write)?;
    match stream.read(&mut [0]) {
        Ok(_) => Ok(()),
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(()),
        Err(error) => Err(error),
    }
}

fn send_by_udp(peer: &str, messages: &[String]) -> io::Result<()> {
    let peer = resolve(peer)?;
    let socket = UdpSocket::bind(if peer.is_ipv4() {
        "0.0.0.0:0"
    } else {
        "[::]:0"
    })?;
    socket.connect(peer)?;

    for message in messages {
        socket.send(message.as_bytes())?;
    }
    Ok(())
}

fn send_to_socket(path: &Path, messages: &[String]) -> io::Result<()> {
    let socket = UnixDatagram::unbound()?;
    socket.set_write_timeout(Some(TIMEOUT))?;

    for message in messages {
        socket.send_to(message.as_bytes(), path)?;
    }
    Ok(())
}

fn resolve(peer: &str) -> io::Result<SocketAddr> {
    peer.to_socket_addrs()?
        .next()
        .ok_or_else(|| io::Error::other("the name has no address"))
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::{LONGEST_TEXT, split_line};

    #[test]
    fn the_parts_of_a_long_line_fit_and_join_to_it() {
        for line in [
            "\"\\".repeat(9_000),
            format!("a{}", "\u{1f9ca}".repeat(4_000)),
        ] {
            let mut joined = String::new();
            for text in split_line(&line) {
                assert!(text.len() <= LONGEST_TEXT);
                joined += serde_json::from_str::<Value>(&text).unwrap()["text"]
                    .as_str()
                    .unwrap();
            }
            assert_eq!(joined, line);
        }
    }
}
