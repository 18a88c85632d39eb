//! Runs the icelock binary, in the foreground or the background, and asserts on what it prints.

use std::fs;
use std::path::Path;
use std::process::{Child, Command, Output, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::NamedTempFile;

use super::{eventually, wait_until};

/// Builds a command that runs icelock in `folder`. `line` is split into arguments at spaces, except
/// between backticks.
pub fn icelock(folder: &Path, line: &str) -> Command {
    let mut words = Vec::new();
    for (index, piece) in line.split('`').enumerate() {
        let is_quoted = index % 2 == 1;
        if is_quoted {
            words.push(piece);
        } else {
            words.extend(piece.split_whitespace());
        }
    }

    let mut command = Command::new(env!("CARGO_BIN_EXE_icelock"));
    command
        .args(words)
        .current_dir(folder)
        .env_remove("ICELOCK_SITE")
        .env_remove("ICELOCK_KEY")
        .env_remove("ICELOCK_SERVER")
        .stdin(Stdio::null());
    command
}

/// The outcome of a finished command. The methods that assert return it again, so that they can be
/// chained.
#[derive(Debug)]
pub struct Ran {
    /// The exit status, or `None` if a signal ended the command.
    pub status: Option<i32>,
    pub out: String,
    pub err: String,
}

impl Ran {
    /// Runs `command` and waits for it to finish.
    pub fn of(command: &mut Command) -> Self {
        command.output().unwrap().into()
    }

    /// Asserts that the command exited with `status`.
    #[track_caller]
    pub fn exits(self, status: i32) -> Self {
        assert_eq!(self.status, Some(status), "\n{}\n{}", self.out, self.err);
        self
    }

    /// Asserts that standard error contains `text`.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(self.err.contains(text), "{text:?} is not in:\n{}", self.err);
        self
    }

    /// Asserts that standard output contains `text`.
    #[track_caller]
    pub fn prints(self, text: &str) -> Self {
        assert!(self.out.contains(text), "{text:?} is not in:\n{}", self.out);
        self
    }

    /// Asserts that neither standard output nor standard error contains `text`.
    #[track_caller]
    pub fn hides(self, text: &str) -> Self {
        assert!(
            !self.out.contains(text) && !self.err.contains(text),
            "{text:?} is in:\n{}\n{}",
            self.out,
            self.err
        );
        self
    }

    /// Asserts the same as [`Ran::hides`], but ignores long words that could be Base64. Use it for
    /// a text so short that a signature or a fingerprint can contain it by chance.
    #[track_caller]
    pub fn hides_outside_base64(self, text: &str) -> Self {
        const SHORTEST_BASE64: usize = 16;
        let all = format!("{}\n{}", self.out, self.err);
        let words = all.split(|c: char| !c.is_ascii_alphanumeric() && !"+/".contains(c));
        let is_shown = words
            .filter(|word| word.len() < SHORTEST_BASE64)
            .any(|word| word.contains(text));
        assert!(!is_shown, "{text:?} is in:\n{all}");
        self
    }

    /// Parses standard output as JSON.
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.out)
            .unwrap_or_else(|_| panic!("not JSON:\n{}\n{}", self.out, self.err))
    }
}

impl From<Output> for Ran {
    fn from(output: Output) -> Self {
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self {
            status: output.status.code(),
            out: text(output.stdout),
            err: text(output.stderr),
        }
    }
}

/// A command that is running in the background. It is killed if the test ends first.
pub struct Running {
    child: Child,
    out: NamedTempFile,
    err: NamedTempFile,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let out = NamedTempFile::new().unwrap();
        let err = NamedTempFile::new().unwrap();
        let child = command
            .stdout(out.reopen().unwrap())
            .stderr(err.reopen().unwrap())
            .spawn()
            .unwrap();
        Self { child, out, err }
    }

    /// Waits until standard output or standard error contains `text`, and returns all of that
    /// stream so far.
    #[track_caller]
    pub fn wait_for(&self, text: &str) -> String {
        eventually(text, || {
            [&self.out, &self.err]
                .iter()
                .map(|file| fs::read_to_string(file).unwrap())
                .find(|all| all.contains(text))
        })
    }

    /// Waits until the command's inspection worker is scanning, and returns the worker's process
    /// id.
    pub fn busy_worker(&self) -> Pid {
        eventually("a worker that is scanning", || self.find_busy_worker())
    }

    fn find_busy_worker(&self) -> Option<Pid> {
        for entry in fs::read_dir("/proc").unwrap() {
            // Not every entry is a process, and a process can end at any moment.
            let Ok(entry) = entry else { continue };
            let Ok(pid) = entry.file_name().to_string_lossy().parse::<i32>() else {
                continue;
            };
            let Ok(status) = fs::read_to_string(entry.path().join("status")) else {
                continue;
            };

            let is_child = status.contains(&format!("\nPPid:\t{}\n", self.child.id()));
            // The scanner starts a second thread to enforce its time limit.
            let is_scanning = !status.contains("\nThreads:\t1\n");
            if is_child && is_scanning {
                return Pid::from_raw(pid);
            }
        }
        None
    }

    /// Waits until the process has been suspended by SIGSTOP.
    pub fn wait_until_stopped(&self) {
        let status = || fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        wait_until("SIGSTOP", || status().contains("State:\tT"));
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Sends `signal` and waits for the command to end.
    pub fn stop(self, signal: Signal) -> Ran {
        self.signal(signal);
        self.finish()
    }

    /// Waits for the command to end.
    pub fn finish(mut self) -> Ran {
        let status = eventually("the end of the command", || self.child.try_wait().unwrap());
        Output {
            status,
            stdout: fs::read(&self.out).unwrap(),
            stderr: fs::read(&self.err).unwrap(),
        }
        .into()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
