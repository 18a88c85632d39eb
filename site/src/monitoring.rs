//! The `[monitoring]` of `icelock.toml`, which says who is told what the site does.

use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;

use icelock_base::Result;
use toml::Spanned;

use crate::config_reader::Reader;
use crate::settings_file::{self as file, Text};

/// The places to which a site sends its metrics, its ledger and its notices.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Monitoring {
    /// The address at which metrics are served.
    pub listen: Option<SocketAddr>,
    /// The file to which the ledger's entries are copied.
    pub ledger_file: Option<PathBuf>,
    pub syslog: Option<Syslog>,
    /// The program that is run for notices, and its arguments.
    pub notify: Option<(PathBuf, Vec<String>)>,
}

/// The address of a syslog.
#[derive(Debug, Clone, PartialEq)]
pub enum Syslog {
    /// A TCP address, as `host:port`.
    Tcp(String),
    /// A UDP address, as `host:port`.
    Udp(String),
    Unix(PathBuf),
}

impl Reader<'_> {
    pub(crate) fn monitoring(&self, written: &file::Monitoring) -> Result<Monitoring> {
        let listen = self.listen_address(&written.listen)?;
        let ledger_file = match &written.ledger_file {
            Some(path) => Some(self.external_path(path)?),
            None => None,
        };
        let syslog = match &written.syslog {
            Some(address) => Some(self.syslog(address)?),
            None => None,
        };
        let notify = match &written.notify {
            Some(words) => Some(self.command(words)?),
            None => None,
        };
        Ok(Monitoring {
            listen,
            ledger_file,
            syslog,
            notify,
        })
    }

    fn syslog(&self, written: &Text) -> Result<Syslog> {
        let (scheme, target) = written.get_ref().split_once(':').unwrap_or_default();
        let target = target.trim_start_matches("//");
        match scheme {
            "tcp" if is_host_and_port(target) => Ok(Syslog::Tcp(target.to_owned())),
            "udp" if is_host_and_port(target) => Ok(Syslog::Udp(target.to_owned())),
            "unix" if !target.is_empty() => Ok(Syslog::Unix(self.layout.root().join(target))),
            _ => {
                let hint = "write tcp://HOST:PORT, udp://HOST:PORT or unix:/dev/log";
                self.refuse(written, "this is not the address of a syslog".into(), hint)
            }
        }
    }

    /// Reads a program and its arguments. A program with a slash in it is resolved against the
    /// site's folder.
    fn command(&self, words: &Spanned<Vec<String>>) -> Result<(PathBuf, Vec<String>)> {
        let Some((program, arguments)) = words.get_ref().split_first() else {
            return self.refuse(
                words,
                "this names no program".into(),
                "list the program, and then its arguments",
            );
        };
        let program = if program.contains('/') {
            self.layout.root().join(program)
        } else {
            PathBuf::from(program)
        };
        Ok((program, arguments.to_vec()))
    }
}

fn is_host_and_port(text: &str) -> bool {
    let Some((host, port)) = text.rsplit_once(':') else {
        return false;
    };
    !host.is_empty() && port.parse::<u16>().is_ok()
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
