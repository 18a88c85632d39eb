//! The second scanner. Files are streamed to clamd unread, so this runs outside the sandbox.

use std::collections::BTreeSet;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use std::path::{Path, PathBuf};

use icelock_trust::{Check, Context, Digest, Error, Finding, Monitor, Result, Task, text};

use crate::InputFile;
use crate::scan::MATCH_HINT;

/// A signed database begins with a header that names its version and holds its digest.
const SIGNED_HEADER_BYTES: u64 = 512;

pub struct Clamd<'a> {
    socket: PathBuf,
    database: PathBuf,
    timeout: Duration,
    monitor: &'a Monitor,
}

impl<'a> Clamd<'a> {
    /// From its own configuration file, which alone shows whether it would own up to skipping part of a file.
    pub fn configured(config: &Path, timeout: Duration, monitor: &'a Monitor) -> Result<Self> {
        let content = fs_err::read_to_string(config).or_invalid("cannot read the `config` under [clamav]")?;
        let value = |key: &str| {
            let mut settings = content.lines().filter_map(|line| line.trim().split_once(char::is_whitespace));
            settings.rfind(|(name, _)| *name == key).map(|(_, value)| value.trim().trim_matches('"'))
        };
        let lacks = |what: &str, line: &str| {
            Error::invalid(format!("{}: {what}", config.display())).hint(format!("add `{line}`, and restart clamd"))
        };
        if !value("AlertExceedsMax").is_some_and(|flag| ["yes", "true", "1"].contains(&&*flag.to_lowercase())) {
            return Err(lacks("clamd would call a file clean that is beyond its limits", "AlertExceedsMax yes"));
        }
        let socket = value("LocalSocket")
            .ok_or_else(|| lacks("clamd has no local socket", "LocalSocket /run/clamav/clamd.ctl"))?;
        Ok(Self {
            socket: socket.into(),
            database: value("DatabaseDirectory").unwrap_or("/var/lib/clamav").into(),
            timeout,
            monitor,
        })
    }

    /// Its version, and one digest over its signature files.
    pub fn identity(&self) -> Result<(String, Digest)> {
        match &self.ask(b"zVERSION\0", |_| Ok(()))?[..] {
            [version] if version.starts_with("ClamAV ") => Ok((version.clone(), self.database_digest()?)),
            _ => Err(self.silent("it does not say its version")),
        }
    }

    /// A daemon that is away is our fault, and is tried again. A file that it will not scan whole is a finding.
    pub fn scan(&self, file: &InputFile) -> Result<Vec<Finding>> {
        let (mut source, task) =
            (fs_err::File::open(&file.path)?, self.monitor.task("scanning with ClamAV", file.bytes));
        let answer = self.ask(b"zINSTREAM\0", |stream| {
            loop {
                let mut piece = vec![0; 4];
                let length = Read::by_ref(&mut source).take(1 << 20).read_to_end(&mut piece)?;
                piece[..4].copy_from_slice(&(length as u32).to_be_bytes());
                task.advance(length as u64)?;
                // It hangs up on a stream that is too long, after saying so.
                if stream.write_all(&piece).is_err() || length == 0 {
                    return Ok(());
                }
            }
        })?;
        let first = match answer[0].strip_prefix("stream: ").map(|verdict| (verdict, verdict.strip_suffix(" FOUND"))) {
            Some(("OK", _)) => return Ok(Vec::new()),
            Some((_, Some(name))) => matched(file, name),
            _ if answer[0].contains("size limit exceeded") => unscanned(file, "it is beyond clamd's StreamMaxLength"),
            _ => return Err(self.silent(text::clipped(&answer[0]))),
        };
        if first.is_error() {
            return Ok(vec![first]);
        }
        // A stream is scanned only up to its first match, and that one is waived. Only a path is scanned to its end.
        let answers = self.ask(format!("zALLMATCHSCAN {}\0", file.path.display()).as_bytes(), |_| Ok(()))?;
        let names: Option<BTreeSet<_>> =
            answers.iter().map(|line| Some(line.strip_suffix(" FOUND")?.rsplit_once(": ")?.1)).collect();
        Ok(match names {
            Some(names) => names.into_iter().map(|name| matched(file, name)).collect(),
            None => vec![unscanned(file, "it may not read the file itself, to look past the waived match").hint(
                "run clamd under icelock's account, or list the file's digest in an .sfp file among its signatures",
            )],
        })
    }

    /// The lines of its answer, of which there is at least one.
    fn ask(&self, command: &[u8], send: impl FnOnce(&mut UnixStream) -> Result<()>) -> Result<Vec<String>> {
        let connect = || -> io::Result<UnixStream> {
            let (mut stream, timeout) =
                (UnixStream::connect(&self.socket)?, Some(self.timeout.max(Duration::from_secs(1))));
            stream.set_read_timeout(timeout).and(stream.set_write_timeout(timeout)).and(stream.write_all(command))?;
            Ok(stream)
        };
        let (mut stream, mut answer) = (connect().map_err(|cause| self.silent(cause))?, Vec::new());
        send(&mut stream)?;
        let read = stream.take(1 << 20).read_to_end(&mut answer);
        // Only the closing zero shows that an answer is whole.
        match (answer.strip_suffix(&[0]), read) {
            (Some(whole), _) => Ok(String::from_utf8_lossy(whole).split('\0').map(str::to_owned).collect()),
            (None, Ok(_)) => Err(self.silent("it hung up")),
            (None, Err(cause)) => Err(self.silent(cause)),
        }
    }

    fn database_digest(&self) -> Result<Digest> {
        let mut lines = Vec::new();
        for entry in fs_err::read_dir(&self.database)? {
            let path = entry?.path();
            let extension = path.extension().unwrap_or_default();
            // freshclam keeps its own state in a .dat file.
            if path.is_file() && extension != "dat" {
                let length = if extension == "cvd" || extension == "cld" { SIGNED_HEADER_BYTES } else { u64::MAX };
                let (digest, _) =
                    Digest::copying(&mut fs_err::File::open(&path)?.take(length), &mut io::sink(), &Task::unwatched())?;
                lines.push(format!("{}  {}\n", digest.hex(), path.file_name().unwrap_or_default().display()));
            }
        }
        lines.sort();
        Ok(Digest::of(lines.concat()))
    }

    fn silent(&self, cause: impl std::fmt::Display) -> Error {
        Error::fault(format!("clamd at {} does not answer in full, so nothing passes: {cause}", self.socket.display()))
            .hint("start clamd; what is waiting then goes on by itself")
    }
}

fn matched(file: &InputFile, signature: &str) -> Finding {
    if signature.starts_with("Heuristics.Limits.Exceeded") {
        return unscanned(file, signature);
    }
    let finding = Finding::error(Check::Scan, format!("ClamAV's signature {signature} matches")).hint(MATCH_HINT);
    file.attribute(Finding { rule: Some(format!("clamav:{signature}")), ..finding })
}

fn unscanned(file: &InputFile, cause: &str) -> Finding {
    let finding =
        Finding::error(Check::Scan, format!("ClamAV did not scan all of this file ({cause}), so it is no pass"));
    finding.in_file(&file.name).hint("send smaller files, or raise the limits in clamd's configuration")
}
