//! The sender's log of packed deliveries, from which the next sequence number is taken.

use std::io::{Read, Write};
use std::path::Path;
use std::time::SystemTime;

use icelock_base::{Context, Digest, Error, Result, refuse_newer};
use serde::{Deserialize, Serialize};

const FORMAT: i64 = 1;

/// A sender's record of what was packed, one JSON object to a line. It is locked while it is open,
/// so that two senders never take the same number.
pub struct SentLog {
    file: fs_err::File,
    sent: Vec<Sent>,
}

/// One line of the log.
#[derive(Serialize, Deserialize)]
pub struct Sent {
    format: i64,
    pub feed: String,
    pub sequence: u64,
    pub manifest: Digest,
    pub packed_at: String,
}

impl SentLog {
    /// Opens or creates the log, and waits for its lock.
    pub fn open(path: &Path) -> Result<Self> {
        let with_hint = |error: Error| error.hint("mend the log, or name another with --log");
        let opened = fs_err::OpenOptions::new()
            .create(true)
            .read(true)
            .append(true)
            .open(path);
        let mut file = opened
            .or_invalid("cannot keep the log of what was sent")
            .map_err(with_hint)?;
        file.file().lock()?;

        let mut text = String::new();
        file.read_to_string(&mut text)?;
        let sent = Self::parse(path, &text).map_err(with_hint)?;
        Ok(Self { file, sent })
    }

    /// Returns the entries, oldest first, without locking or changing the log.
    pub fn read(path: &Path) -> Result<Vec<Sent>> {
        Self::parse(
            path,
            &fs_err::read_to_string(path).or_invalid("cannot read the log of what was sent")?,
        )
    }

    fn parse(path: &Path, text: &str) -> Result<Vec<Sent>> {
        let mut sent = Vec::new();
        for (line, number) in text
            .lines()
            .zip(1..)
            .filter(|(line, _)| !line.trim().is_empty())
        {
            let entry: Sent = serde_json::from_str(line)
                .or_invalid(format_args!("{}:{number}", path.display()))?;
            refuse_newer(path.display(), entry.format, FORMAT)?;
            sent.push(entry);
        }
        Ok(sent)
    }

    /// Returns the number after the highest one that was packed for this feed.
    pub fn next_sequence(&self, feed: &str) -> u64 {
        let highest = self
            .sent
            .iter()
            .filter(|sent| sent.feed == feed)
            .map(|sent| sent.sequence)
            .max();
        highest.unwrap_or(0).saturating_add(1)
    }

    /// Appends a delivery to the log durably, and releases the lock.
    pub fn record(mut self, feed: &str, sequence: u64, manifest: Digest) -> Result<()> {
        let packed_at = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        let entry = Sent {
            format: FORMAT,
            feed: feed.to_owned(),
            sequence,
            manifest,
            packed_at,
        };
        let line = serde_json::to_string(&entry).or_fault("cannot encode the log")? + "\n";

        self.file.write_all(line.as_bytes())?;
        Ok(self.file.sync_all()?)
    }
}
