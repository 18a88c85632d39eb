use std::fs;
use std::path::Path;
use std::process::{Child, Command, Output, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::NamedTempFile;

use super::eventually;

/// The program, to be run in `folder`. Words are split at spaces, except between backticks.
pub fn icelock(folder: &Path, line: &str) -> Command {
    let words = line
        .split('`')
        .enumerate()
        .flat_map(|(n, piece)| if n % 2 == 1 { vec![piece] } else { piece.split_whitespace().collect() });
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

#[derive(Debug)]
pub struct Ran {
    pub status: Option<i32>,
    pub out: String,
    pub err: String,
}

impl Ran {
    pub fn of(command: &mut Command) -> Self {
        command.output().unwrap().into()
    }

    #[track_caller]
    pub fn exits(self, status: i32) -> Self {
        assert_eq!(self.status, Some(status), "\n{}\n{}", self.out, self.err);
        self
    }

    /// On standard error.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(self.err.contains(text), "{text:?} is not in:\n{}", self.err);
        self
    }

    #[track_caller]
    pub fn prints(self, text: &str) -> Self {
        assert!(self.out.contains(text), "{text:?} is not in:\n{}", self.out);
        self
    }

    #[track_caller]
    pub fn hides(self, text: &str) -> Self {
        assert!(!self.out.contains(text) && !self.err.contains(text), "{text:?} is in:\n{}\n{}", self.out, self.err);
        self
    }

    /// For a text so short that the Base64 of a signature or a fingerprint can have it by chance.
    #[track_caller]
    pub fn hides_outside_base64(self, text: &str) -> Self {
        const SHORTEST_BASE64: usize = 16;
        let all = format!("{}\n{}", self.out, self.err);
        let words = all.split(|c: char| !c.is_ascii_alphanumeric() && !"+/".contains(c));
        let is_shown = words.filter(|word| word.len() < SHORTEST_BASE64).any(|word| word.contains(text));
        assert!(!is_shown, "{text:?} is in:\n{all}");
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.out).unwrap_or_else(|_| panic!("not JSON:\n{}\n{}", self.out, self.err))
    }
}

impl From<Output> for Ran {
    fn from(output: Output) -> Self {
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self { status: output.status.code(), out: text(output.stdout), err: text(output.stderr) }
    }
}

/// A command in the background. It is killed if the test ends first.
pub struct Running {
    child: Child,
    out: NamedTempFile,
    err: NamedTempFile,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let (out, err) = (NamedTempFile::new().unwrap(), NamedTempFile::new().unwrap());
        let child = command.stdout(out.reopen().unwrap()).stderr(err.reopen().unwrap()).spawn().unwrap();
        Self { child, out, err }
    }

    #[track_caller]
    pub fn wait_for(&self, text: &str) -> String {
        eventually(text, || {
            [&self.out, &self.err].iter().map(|file| fs::read_to_string(file).unwrap()).find(|all| all.contains(text))
        })
    }

    /// Its inspection worker, once that is scanning. The scanner starts a second thread to keep its time.
    pub fn busy_worker(&self) -> Pid {
        let is_ours = |status: &str| {
            status.contains(&format!("\nPPid:\t{}\n", self.child.id())) && !status.contains("\nThreads:\t1\n")
        };
        eventually("a worker that is scanning", || {
            fs::read_dir("/proc").unwrap().find_map(|entry| {
                let entry = entry.ok()?;
                let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
                is_ours(&fs::read_to_string(entry.path().join("status")).ok()?).then_some(pid)
            })
        })
    }

    pub fn wait_until_stopped(&self) {
        let status = || fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        eventually("SIGSTOP", || status().contains("State:\tT").then_some(()));
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn stop(self, signal: Signal) -> Ran {
        self.signal(signal);
        self.finish()
    }

    pub fn finish(mut self) -> Ran {
        let status = eventually("the end of the command", || self.child.try_wait().unwrap());
        Output { status, stdout: fs::read(&self.out).unwrap(), stderr: fs::read(&self.err).unwrap() }.into()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
