use std::path::{Path, PathBuf};

use icelock_api::{Backend, Client, key_is_needed};
use icelock_base::{Context as _, Error, ErrorKind, Monitor, Result};
use icelock_review::Gate;
use icelock_trust::{PersonalKey, SecretKey};
use serde::Serialize;
use tokio::runtime::{Handle, Runtime};
use tokio::signal::unix::{SignalKind, signal};

use crate::cli::Global;
use crate::terminal;

/// The exit status. Where several apply, the highest wins.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Status {
    Done = 0,
    Refused = 1,
    Invalid = 2,
    Fault = 3,
}

/// What every command is given.
pub struct Context {
    global: Global,
    runtime: Runtime,
    pub monitor: Monitor,
}

impl Context {
    pub fn new(global: Global) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build().or_fault("cannot start")?;
        Ok(Self { global, runtime, monitor: terminal::progress_bars() })
    }

    pub fn runtime(&self) -> &Handle {
        self.runtime.handle()
    }

    pub fn site(&self) -> &Path {
        self.global.site.as_deref().unwrap_or(Path::new("."))
    }

    /// For the administrator's commands.
    pub fn gate(&self) -> Result<Gate> {
        self.require_no_server()?;
        Gate::open(self.site(), self.runtime(), self.monitor.clone())
    }

    pub fn require_no_server(&self) -> Result<()> {
        match self.global.server {
            Some(_) => Err(Error::invalid("this command works only on the site's own machine")
                .hint("run it there, without --server or ICELOCK_SERVER")),
            None => Ok(()),
        }
    }

    /// For people's commands.
    pub fn backend(&self) -> Result<Backend> {
        if let Some(client) = self.client()? {
            return Ok(Backend::Remote(Box::new(client)));
        }
        Ok(Backend::Local { gate: Box::new(self.gate()?), key: self.key()?.map(Box::new) })
    }

    pub fn client(&self) -> Result<Option<Client>> {
        let Global { server, ca, allow_plain_http, .. } = &self.global;
        server
            .as_ref()
            .map(|url| Client::connect(url, self.signing_key("use a server")?, ca.as_deref(), *allow_plain_http))
            .transpose()
    }

    pub fn key(&self) -> Result<Option<PersonalKey>> {
        let agent = std::env::var_os("SSH_AUTH_SOCK").filter(|socket| !socket.is_empty()).map(PathBuf::from);
        let read = |path: &PathBuf| PersonalKey::open(path, agent.as_deref(), || ask_passphrase(path));
        self.global.key.as_ref().map(read).transpose()
    }

    /// For decrypting, which ssh-agent cannot do.
    pub fn secret_key(&self) -> Result<Option<SecretKey>> {
        self.key_path().map(|path| SecretKey::read(path, || ask_passphrase(path))).transpose()
    }

    pub fn key_path(&self) -> Option<&Path> {
        self.global.key.as_deref()
    }

    pub fn signing_key(&self, to: &str) -> Result<PersonalKey> {
        self.key()?.ok_or_else(|| key_is_needed(to))
    }

    /// Has SIGTERM and Ctrl-C end long work in good order, so that it leaves no temporary file behind.
    pub fn stop_on_signals(&self) -> Result<()> {
        let _in_runtime = self.runtime.enter();
        for kind in [SignalKind::terminate(), SignalKind::interrupt()] {
            let (mut signals, monitor) = (signal(kind).or_fault("cannot listen for signals")?, self.monitor.clone());
            self.runtime.spawn(async move {
                signals.recv().await;
                monitor.stop();
            });
        }
        Ok(())
    }

    pub fn wants_json(&self) -> bool {
        self.global.json
    }

    /// Prints `value` as JSON if that was asked for, and otherwise what `render` makes of it.
    pub fn print<T: Serialize>(&self, value: &T, render: impl FnOnce(&T) -> String) -> Result<()> {
        if self.global.json {
            terminal::print(&(serde_json::to_string_pretty(value).or_fault("cannot encode the result")? + "\n"))
        } else {
            terminal::print(&render(value))
        }
    }
}

fn ask_passphrase(path: &Path) -> Result<String> {
    terminal::ask_secret(&format!("Passphrase for {}: ", path.display()))
}

impl Status {
    pub fn refused_if(is_refused: bool) -> Self {
        if is_refused { Self::Refused } else { Self::Done }
    }
}

impl From<ErrorKind> for Status {
    fn from(kind: ErrorKind) -> Self {
        match kind {
            ErrorKind::Refused | ErrorKind::Unknown => Self::Refused,
            ErrorKind::Invalid => Self::Invalid,
            ErrorKind::Fault => Self::Fault,
        }
    }
}
