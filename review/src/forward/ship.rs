//! Lines into a file that only grows, or to a syslog server.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream, ToSocketAddrs, UdpSocket};
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::time::Duration;

use chrono::{SecondsFormat, Utc};
use fs_err::os::unix::fs::{FileExt, OpenOptionsExt};
use icelock_site::{Syslog, durable};
use icelock_trust::{Error, Result};

/// The facility `log audit`, at the severity `informational`.
const PRIORITY: u8 = 13 * 8 + 6;
const LARGEST_DATAGRAM: usize = 8 << 10;
const PATIENCE: Duration = Duration::from_secs(10);

pub fn append(path: &Path, lines: &[String]) -> Result<()> {
    durable::create_folder(durable::parent(path))?;
    let (mut file, mut last) =
        (fs_err::OpenOptions::new().create(true).append(true).read(true).mode(0o640).open(path)?, [b'\n']);
    if let Some(end) = file.metadata()?.len().checked_sub(1) {
        file.read_exact_at(&mut last, end)?;
    }
    // A crash may have left half a line.
    file.write_all(format!("{}{}\n", if last == [b'\n'] { "" } else { "\n" }, lines.join("\n")).as_bytes())?;
    file.sync_all()?;
    durable::sync_folder(durable::parent(path))
}

pub fn send(syslog: &Syslog, lines: &[String]) -> Result<()> {
    let time = Utc::now().to_rfc3339_opts(SecondsFormat::Millis, true);
    let messages = Vec::from_iter(lines.iter().map(|line| format!("<{PRIORITY}>1 {time} - icelock - ledger - {line}")));
    let mut datagrams =
        messages.iter().map(|message| &message.as_bytes()[..message.floor_char_boundary(LARGEST_DATAGRAM)]);
    let mut transmit = || match syslog {
        Syslog::Tcp(peer) => {
            let mut stream = TcpStream::connect_timeout(&resolve(peer)?, PATIENCE)?;
            stream.set_write_timeout(Some(PATIENCE)).and(stream.set_read_timeout(Some(PATIENCE)))?;
            stream.write_all(
                String::from_iter(
                    messages.iter().map(|message| [message.len().to_string(), message.clone()].join(" ")),
                )
                .as_bytes(),
            )?;
            // The protocol has no receipt. That the server closes in good order is the nearest thing.
            stream.shutdown(Shutdown::Write)?;
            stream
                .read(&mut [0])
                .map(drop)
                .or_else(|error| if error.kind() == io::ErrorKind::WouldBlock { Ok(()) } else { Err(error) })
        }
        Syslog::Udp(peer) => {
            let peer = resolve(peer)?;
            let socket = UdpSocket::bind(if peer.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })?;
            socket.connect(peer)?;
            datagrams.try_for_each(|datagram| socket.send(datagram).map(drop))
        }
        Syslog::Unix(path) => {
            let socket = UnixDatagram::unbound()?;
            socket.set_write_timeout(Some(PATIENCE))?;
            datagrams.try_for_each(|datagram| socket.send_to(datagram, path).map(drop))
        }
    };
    transmit().map_err(|cause| {
        Error::fault(format!("cannot ship the ledger to {syslog}: {cause}"))
            .hint("mend that; the entries wait, and none is lost")
    })
}

fn resolve(peer: &str) -> io::Result<SocketAddr> {
    peer.to_socket_addrs()?.next().ok_or_else(|| io::Error::other("the name has no address"))
}
