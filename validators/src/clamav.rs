//! The second scanner. Files are streamed to clamd unread, so this runs outside the sandbox.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use icelock_site::ClamAv;
use icelock_trust::{Check, Digest, Error, Finding, Monitor, Result, Task, text};

use crate::InputFile;
use crate::scan::MATCH_HINT;

/// A signed database begins with a header that names its version and holds its digest.
const SIGNED_HEADER_BYTES: u64 = 512;

pub struct Clamd<'a> {
    pub settings: &'a ClamAv,
    pub timeout: Duration,
    pub monitor: &'a Monitor,
}

impl Clamd<'_> {
    /// Its version, and one digest over its signature files.
    pub fn identity(&self) -> Result<(String, Digest)> {
        let version = self.ask(b"zVERSION\0", |_| Ok(()))?;
        if !version.starts_with("ClamAV ") {
            return Err(self.silent("it does not say its version"));
        }
        let unreadable = |error: Error| error.hint("set `database` under [clamav] to clamd's DatabaseDirectory");
        Ok((version, self.database_digest().map_err(unreadable)?))
    }

    /// A daemon that is away is our fault, and is tried again. A file that it will not scan whole is a finding.
    pub fn scan(&self, file: &InputFile) -> Result<Option<Finding>> {
        let unscanned = |cause: String| {
            let finding = Finding::error(
                Check::Scan,
                format!("ClamAV did not scan all of this file ({cause}), so it is no pass"),
            );
            Ok(Some(
                finding
                    .in_file(&file.name)
                    .hint("send smaller files, or raise clamd's limits and then `largest_file` under [clamav]"),
            ))
        };
        if file.bytes > self.settings.largest_file {
            return unscanned(format!("it is larger than {}", bytesize::ByteSize(self.settings.largest_file)));
        }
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
        match answer.strip_prefix("stream: ").map(|verdict| (verdict, verdict.strip_suffix(" FOUND"))) {
            Some(("OK", _)) => Ok(None),
            Some((_, Some(name))) if name.starts_with("Heuristics.Limits.Exceeded") => unscanned(text::clipped(name)),
            Some((_, Some(name))) => {
                let finding =
                    Finding::error(Check::Scan, format!("ClamAV's signature {name} matches")).hint(MATCH_HINT);
                Ok(Some(file.attribute(Finding { rule: Some(format!("clamav:{name}")), ..finding })))
            }
            _ if answer.contains("size limit exceeded") => unscanned("it is beyond clamd's StreamMaxLength".to_owned()),
            _ => Err(self.silent(text::clipped(&answer))),
        }
    }

    fn ask(&self, command: &[u8], send: impl FnOnce(&mut UnixStream) -> Result<()>) -> Result<String> {
        let connect = || -> io::Result<UnixStream> {
            let (mut stream, timeout) =
                (UnixStream::connect(&self.settings.socket)?, Some(self.timeout.max(Duration::from_secs(1))));
            stream.set_read_timeout(timeout).and(stream.set_write_timeout(timeout)).and(stream.write_all(command))?;
            Ok(stream)
        };
        let (mut stream, mut answer) = (connect().map_err(|cause| self.silent(cause))?, Vec::new());
        send(&mut stream)?;
        let read = stream.take(4096).read_to_end(&mut answer);
        // Only the closing zero shows that an answer is whole.
        match (answer.iter().position(|byte| *byte == 0), read) {
            (Some(end), _) => Ok(String::from_utf8_lossy(&answer[..end]).into_owned()),
            (None, Ok(_)) => Err(self.silent("it hung up")),
            (None, Err(cause)) => Err(self.silent(cause)),
        }
    }

    fn database_digest(&self) -> Result<Digest> {
        let mut lines = Vec::new();
        for entry in fs_err::read_dir(&self.settings.database)? {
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
        Error::fault(format!(
            "clamd at {} does not answer in full, so nothing passes: {cause}",
            self.settings.socket.display()
        ))
        .hint("start clamd, or correct `socket` under [clamav]; what is waiting then goes on by itself")
    }
}
