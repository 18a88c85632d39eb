//! What every command needs: the global options, a way to reach the site, the user's key, and the
//! exit status.

use std::path::{Path, PathBuf};

use icelock_api::{Backend, Client, missing_key_error};
use icelock_base::{Context as _, Error, ErrorKind, Monitor, Result};
use icelock_review::Gate;
use icelock_trust::{PersonalKey, SecretKey};
use serde::Serialize;
use tokio::runtime::{Handle, Runtime};
use tokio::signal::unix::{SignalKind, signal};

use crate::cli::Global;
use crate::terminal;

/// The exit status of a command. Where several apply, the highest wins.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Status {
    Done = 0,
    Refused = 1,
    Invalid = 2,
    Fault = 3,
}

impl Status {
    pub fn refused_if(is_refused: bool) -> Self {
        if is_refused {
            Self::Refused
        } else {
            Self::Done
        }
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

/// The options and the services that every command is given.
pub struct Context {
    global: Global,
    runtime: Runtime,
    /// Shows the progress of long work, and tells that work when to stop.
    pub monitor: Monitor,
}

impl Context {
    pub fn new(global: Global) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .enable_all()
            .build()
            .or_fault("cannot start")?;
        Ok(Self {
            global,
            runtime,
            monitor: terminal::progress_bars(),
        })
    }

    pub fn runtime(&self) -> &Handle {
        self.runtime.handle()
    }

    pub fn site_folder(&self) -> &Path {
        self.global.site.as_deref().unwrap_or(Path::new("."))
    }

    /// Opens the site on this machine, for one of the administrator's commands. Fails if `--server`
    /// was given.
    pub fn gate(&self) -> Result<Gate> {
        self.require_no_server()?;
        Gate::open(self.site_folder(), self.runtime(), self.monitor.clone())
    }

    pub fn require_no_server(&self) -> Result<()> {
        if self.global.server.is_some() {
            return Err(
                Error::invalid("this command works only on the site's own machine")
                    .hint("run it there, without --server or ICELOCK_SERVER"),
            );
        }
        Ok(())
    }

    /// Connects to the server if `--server` was given, and otherwise opens the site on this
    /// machine. The commands that people run under their own key use this, so that they work both
    /// ways.
    pub fn backend(&self) -> Result<Backend> {
        self.connect(Gate::open)
    }

    /// Works like [`Self::backend`], for a command that only lists requests.
    pub fn backend_for_listing(&self) -> Result<Backend> {
        self.connect(Gate::open_for_listing)
    }

    fn connect(&self, open: fn(&Path, &Handle, Monitor) -> Result<Gate>) -> Result<Backend> {
        if let Some(client) = self.client()? {
            return Ok(Backend::Remote(Box::new(client)));
        }
        Ok(Backend::Local {
            gate: Box::new(open(
                self.site_folder(),
                self.runtime(),
                self.monitor.clone(),
            )?),
            key: self.personal_key()?.map(Box::new),
        })
    }

    /// Connects to the server that `--server` names, if any.
    pub fn client(&self) -> Result<Option<Client>> {
        let Some(url) = &self.global.server else {
            return Ok(None);
        };

        let key = self.require_key("use a server")?;
        let client = Client::connect(
            url,
            key,
            self.global.ca.as_deref(),
            self.global.allow_plain_http,
        )?;
        Ok(Some(client))
    }

    pub fn key_path(&self) -> Option<&Path> {
        self.global.key.as_deref()
    }

    /// Opens the key that `--key` names, for signing. If there is none, the error says that one is
    /// needed to do `action`.
    pub fn require_key(&self, action: &str) -> Result<PersonalKey> {
        self.personal_key()?
            .ok_or_else(|| missing_key_error(action))
    }

    /// Opens the key that `--key` names, if any, for signing. ssh-agent may hold its private half.
    fn personal_key(&self) -> Result<Option<PersonalKey>> {
        let Some(path) = self.key_path() else {
            return Ok(None);
        };

        let agent_socket = std::env::var_os("SSH_AUTH_SOCK")
            .filter(|socket| !socket.is_empty())
            .map(PathBuf::from);
        let key = PersonalKey::open(path, agent_socket.as_deref(), || ask_passphrase(path))?;
        Ok(Some(key))
    }

    /// Reads the private key that `--key` names, if any. Decrypting needs this, because ssh-agent
    /// can only sign.
    pub fn secret_key(&self) -> Result<Option<SecretKey>> {
        let Some(path) = self.key_path() else {
            return Ok(None);
        };

        let key = SecretKey::read(path, || ask_passphrase(path))?;
        Ok(Some(key))
    }

    /// Makes SIGTERM and Ctrl-C stop long work cleanly, so that it leaves no temporary file behind.
    pub fn stop_on_signals(&self) -> Result<()> {
        let _runtime_guard = self.runtime.enter();
        for kind in [SignalKind::terminate(), SignalKind::interrupt()] {
            let mut signals = signal(kind).or_fault("cannot listen for signals")?;
            let monitor = self.monitor.clone();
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

    /// Prints `value` as JSON if `--json` was given, and otherwise as the text that `render`
    /// returns for it.
    pub fn print<T: Serialize>(&self, value: &T, render: impl FnOnce(&T) -> String) -> Result<()> {
        let output = if self.global.json {
            serde_json::to_string_pretty(value).or_fault("cannot encode the result")? + "\n"
        } else {
            render(value)
        };
        terminal::print(&output)
    }

    /// Prints `value` as JSON if `--json` was given, and otherwise prints nothing.
    pub fn print_if_json<T: Serialize>(&self, value: &T) -> Result<()> {
        self.print(value, |_| String::new())
    }
}

fn ask_passphrase(path: &Path) -> Result<String> {
    terminal::ask_secret(&format!("Passphrase for {}: ", path.display()))
}
