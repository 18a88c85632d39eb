//! Who is told what the site does.

use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;

use icelock_trust::Result;

use crate::config_reader::Reader;
use crate::settings_file::{self as file, Text};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Monitoring {
    pub listen: Option<SocketAddr>,
    pub ledger_file: Option<PathBuf>,
    pub syslog: Option<Syslog>,
    /// A program, and its arguments.
    pub notify: Option<(PathBuf, Vec<String>)>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Syslog {
    /// `host:port`, as is the next.
    Tcp(String),
    Udp(String),
    Unix(PathBuf),
}

impl Reader<'_> {
    pub(crate) fn monitoring(&self, written: &file::Monitoring) -> Result<Monitoring> {
        let has_port = |peer: &str| {
            peer.rsplit_once(':').is_some_and(|(host, port)| !host.is_empty() && port.parse::<u16>().is_ok())
        };
        let syslog = |written: &Text| match written
            .get_ref()
            .split_once(':')
            .map(|(how, to)| (how, to.trim_start_matches("//")))
        {
            Some(("tcp", peer)) if has_port(peer) => Ok(Syslog::Tcp(peer.to_owned())),
            Some(("udp", peer)) if has_port(peer) => Ok(Syslog::Udp(peer.to_owned())),
            Some(("unix", path)) if !path.is_empty() => Ok(Syslog::Unix(self.layout.root().join(path))),
            _ => self.refuse(
                written,
                "this is not the address of a syslog".into(),
                "write tcp://HOST:PORT, udp://HOST:PORT or unix:/dev/log",
            ),
        };
        let notify = written.notify.as_ref().map(|words| match words.get_ref().split_first() {
            Some((program, arguments)) if program.contains('/') => {
                Ok((self.layout.root().join(program), arguments.to_vec()))
            }
            Some((program, arguments)) => Ok((program.into(), arguments.to_vec())),
            None => self.refuse(words, "this names no program".into(), "list the program, and then its arguments"),
        });
        Ok(Monitoring {
            listen: written.listen.as_ref().map(|written| self.address(written)).transpose()?,
            ledger_file: written.ledger_file.as_ref().map(|path| self.door(path)).transpose()?,
            syslog: written.syslog.as_ref().map(syslog).transpose()?,
            notify: notify.transpose()?,
        })
    }
}

impl fmt::Display for Syslog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(peer) => write!(f, "tcp://{peer}"),
            Self::Udp(peer) => write!(f, "udp://{peer}"),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}
