//! The client of ClamAV, which is the second scanner. Files are streamed to clamd unread, so this
//! runs outside the sandbox.

use std::collections::BTreeSet;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use icelock_base::{Check, Context, Digest, Error, Finding, Monitor, Result, Task, text};

use crate::InputFile;
use crate::scan::MATCH_HINT;

/// A signed database begins with a header that names its version and holds its digest.
const SIGNED_HEADER_BYTES: u64 = 512;

/// A ClamAV daemon that listens on a local socket.
pub struct Clamd<'a> {
    socket: PathBuf,
    database: PathBuf,
    /// The size of the largest file that it scans whole.
    max_bytes: u64,
    timeout: Duration,
    monitor: &'a Monitor,
}

impl<'a> Clamd<'a> {
    /// Reads clamd's own configuration file, which alone shows whether clamd would report that it
    /// has skipped part of a file.
    pub fn from_config(config: &Path, timeout: Duration, monitor: &'a Monitor) -> Result<Self> {
        let content =
            fs_err::read_to_string(config).or_invalid("cannot read the `config` under [clamav]")?;
        let missing_line = |what: &str, line: &str| {
            Error::invalid(format!("{}: {what}", config.display()))
                .hint(format!("add `{line}`, and restart clamd"))
        };

        let reports_skipped_parts = config_value(&content, "AlertExceedsMax")
            .is_some_and(|flag| ["yes", "true", "1"].contains(&flag.to_lowercase().as_str()));
        if !reports_skipped_parts {
            return Err(missing_line(
                "clamd would call a file clean that is beyond its limits",
                "AlertExceedsMax yes",
            ));
        }

        let Some(socket) = config_value(&content, "LocalSocket") else {
            return Err(missing_line(
                "clamd has no local socket",
                "LocalSocket /run/clamav/clamd.ctl",
            ));
        };
        let database = config_value(&content, "DatabaseDirectory").unwrap_or("/var/lib/clamav");
        Ok(Self {
            socket: socket.into(),
            database: database.into(),
            max_bytes: max_file_size(&content),
            timeout,
            monitor,
        })
    }

    /// Returns clamd's version, and one digest over its signature files.
    pub fn identity(&self) -> Result<(String, Digest)> {
        let response = self.request(b"zVERSION\0", |_| Ok(()))?;
        match response.as_slice() {
            [version] if version.starts_with("ClamAV ") => {
                Ok((version.clone(), self.database_digest()?))
            }
            _ => Err(self.unavailable("it does not say its version")),
        }
    }

    /// Scans one file. An unreachable daemon is an error, so the inspection is tried again. A file
    /// that the daemon will not scan whole is a finding.
    pub fn scan(&self, file: &InputFile) -> Result<Vec<Finding>> {
        let task = self.monitor.task("scanning with ClamAV", file.bytes);
        self.scan_stream(file, fs_err::File::open(&file.path)?, &task)
    }

    pub fn takes_whole(&self, file: &InputFile) -> bool {
        file.bytes <= self.max_bytes
    }

    /// Scans a file that is beyond clamd's limits, as most models are, in overlapping pieces. A
    /// piece of an archive could not be unpacked, so a packed file does not pass.
    pub fn scan_large(&self, file: &InputFile, is_packed: bool) -> Result<Vec<Finding>> {
        if is_packed {
            return Ok(vec![unscanned_finding(
                file,
                "it is an archive beyond clamd's limits on size",
            )]);
        }
        let task = self.monitor.task("scanning with ClamAV", file.bytes);
        let piece = (self.max_bytes / 2).max(1024);
        let mut source = fs_err::File::open(&file.path)?;
        for start in (0..file.bytes).step_by((piece - piece / 16) as usize) {
            source.seek(SeekFrom::Start(start))?;
            let findings = self.scan_stream(file, Read::by_ref(&mut source).take(piece), &task)?;
            if !findings.is_empty() {
                return Ok(findings);
            }
        }
        let problem = "it is beyond clamd's limits on size, so ClamAV scanned it in pieces";
        Ok(vec![
            Finding::warning(Check::Scan, problem).in_file(&file.name),
        ])
    }

    fn scan_stream(
        &self,
        file: &InputFile,
        mut source: impl Read,
        task: &Task,
    ) -> Result<Vec<Finding>> {
        let response = self.request(b"zINSTREAM\0", |stream| {
            send_in_chunks(&mut source, stream, task)
        })?;

        let line = &response[0];
        let verdict = line.strip_prefix("stream: ");
        if verdict == Some("OK") {
            return Ok(Vec::new());
        }

        let first =
            if let Some(signature) = verdict.and_then(|verdict| verdict.strip_suffix(" FOUND")) {
                match_finding(file, signature)
            } else if line.contains("size limit exceeded") {
                unscanned_finding(file, "it is beyond clamd's StreamMaxLength")
            } else {
                return Err(self.unavailable(text::clipped(line)));
            };
        if first.is_error() {
            return Ok(vec![first]);
        }

        // A stream is scanned only up to its first match, and that one is waived. Only a path is
        // scanned to its end.
        self.scan_for_all_matches(file)
    }

    /// Has clamd open the file by its path, and report every signature that matches.
    fn scan_for_all_matches(&self, file: &InputFile) -> Result<Vec<Finding>> {
        let command = format!("zALLMATCHSCAN {}\0", file.path.display());
        let response = self.request(command.as_bytes(), |_| Ok(()))?;

        let signatures: Option<BTreeSet<&str>> =
            response.iter().map(|line| signature_in(line)).collect();
        let Some(signatures) = signatures else {
            let finding = unscanned_finding(
                file,
                "it may not read the file itself, to look past the waived match",
            );
            let hint = "run clamd under icelock's account, or list the file's digest in an \
                 .sfp file among its signatures";
            return Ok(vec![finding.hint(hint)]);
        };
        Ok(signatures
            .into_iter()
            .map(|signature| match_finding(file, signature))
            .collect())
    }

    /// Sends a command and its body. Returns the lines of the response, of which there is at least
    /// one.
    fn request(
        &self,
        command: &[u8],
        send_body: impl FnOnce(&mut UnixStream) -> Result<()>,
    ) -> Result<Vec<String>> {
        let mut stream = self
            .send_command(command)
            .map_err(|cause| self.unavailable(&cause).caused_by(cause))?;
        send_body(&mut stream)?;

        let mut response = Vec::new();
        let read = stream.take(1 << 20).read_to_end(&mut response);

        // Only the closing zero shows that a response is complete.
        if let Some(complete) = response.strip_suffix(&[0]) {
            return Ok(String::from_utf8_lossy(complete)
                .split('\0')
                .map(str::to_owned)
                .collect());
        }
        match read {
            Ok(_) => Err(self.unavailable("it hung up")),
            Err(cause) => Err(self.unavailable(&cause).caused_by(cause)),
        }
    }

    /// Opens a new connection and writes the command to it.
    fn send_command(&self, command: &[u8]) -> io::Result<UnixStream> {
        let mut stream = UnixStream::connect(&self.socket)?;
        let timeout = Some(self.timeout.max(Duration::from_secs(1)));
        stream.set_read_timeout(timeout)?;
        stream.set_write_timeout(timeout)?;
        stream.write_all(command)?;
        Ok(stream)
    }

    fn database_digest(&self) -> Result<Digest> {
        let mut lines = Vec::new();
        for entry in fs_err::read_dir(&self.database)? {
            let path = entry?.path();
            let extension = path.extension().unwrap_or_default();
            // freshclam keeps its own state in a .dat file.
            if !path.is_file() || extension == "dat" {
                continue;
            }

            let is_signed = extension == "cvd" || extension == "cld";
            let length = if is_signed {
                SIGNED_HEADER_BYTES
            } else {
                u64::MAX
            };
            let mut content = fs_err::File::open(&path)?.take(length);
            let (digest, _) =
                Digest::copy_and_hash(&mut content, &mut io::sink(), &Task::unwatched())?;
            lines.push(format!(
                "{}  {}\n",
                digest.hex(),
                path.file_name().unwrap_or_default().display()
            ));
        }

        lines.sort();
        Ok(Digest::of(lines.concat()))
    }

    /// Returns the error for a daemon that gave no usable response.
    fn unavailable(&self, cause: impl std::fmt::Display) -> Error {
        Error::fault(format!(
            "clamd at {} does not answer in full, so nothing passes: {cause}",
            self.socket.display()
        ))
        .hint("start clamd; what is waiting then goes on by itself")
    }
}

/// Returns the lowest of clamd's limits on the size of a file. None of its defaults is below 25
/// MiB, 0 is no limit, and it scans nothing beyond 2 GiB.
fn max_file_size(content: &str) -> u64 {
    let limit = |key| {
        let written = config_value(content, key).unwrap_or("25M").to_uppercase();
        let unit = if written.ends_with(['K', 'M', 'G']) {
            "iB"
        } else {
            ""
        };
        let size = format!("{written}{unit}").parse::<bytesize::ByteSize>();
        size.map_or(25 << 20, |size| size.as_u64())
    };
    let limits = ["StreamMaxLength", "MaxFileSize", "MaxScanSize"].map(limit);
    limits
        .into_iter()
        .filter(|bytes| *bytes > 0)
        .fold((2 << 30) - 3, u64::min)
}

/// Returns the last value that clamd's configuration gives to `key`.
fn config_value<'a>(content: &'a str, key: &str) -> Option<&'a str> {
    let mut settings = content
        .lines()
        .filter_map(|line| line.trim().split_once(char::is_whitespace));
    let (_, value) = settings.rfind(|(name, _)| *name == key)?;
    Some(value.trim().trim_matches('"'))
}

/// Sends a file as `INSTREAM` expects it: each chunk follows its length in four bytes, and an empty
/// chunk ends the file.
fn send_in_chunks(source: &mut impl Read, stream: &mut UnixStream, task: &Task) -> Result<()> {
    loop {
        let mut chunk = vec![0; 4];
        let length = Read::by_ref(source).take(1 << 20).read_to_end(&mut chunk)?;
        chunk[..4].copy_from_slice(&(length as u32).to_be_bytes());
        task.advance(length as u64)?;

        // clamd hangs up on a stream that is too long, after saying so in its response.
        let has_hung_up = stream.write_all(&chunk).is_err();
        if has_hung_up || length == 0 {
            return Ok(());
        }
    }
}

/// Returns the signature that a line of the form `PATH: SIGNATURE FOUND` names.
fn signature_in(line: &str) -> Option<&str> {
    let (_, signature) = line.strip_suffix(" FOUND")?.rsplit_once(": ")?;
    Some(signature)
}

fn match_finding(file: &InputFile, signature: &str) -> Finding {
    if signature.starts_with("Heuristics.Limits.Exceeded") {
        return unscanned_finding(file, signature);
    }
    let finding = Finding::error(
        Check::Scan,
        format!("ClamAV's signature {signature} matches"),
    )
    .hint(MATCH_HINT);
    file.attribute(Finding {
        rule: Some(format!("clamav:{signature}")),
        ..finding
    })
}

fn unscanned_finding(file: &InputFile, cause: &str) -> Finding {
    let finding = Finding::error(
        Check::Scan,
        format!("ClamAV did not scan all of this file ({cause}), so it is no pass"),
    );
    finding
        .in_file(&file.name)
        .hint("send smaller files, or raise the limits in clamd's configuration")
}
