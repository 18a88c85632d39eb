//! Data goes to standard output; progress, prompts and messages to standard error.

use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use console::Style;
use icelock_trust::text::printable;
use icelock_trust::{Error, Monitor, Progress, Result};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

static LOGS_JSON: AtomicBool = AtomicBool::new(false);

/// A reader that has had enough, such as `head`, is no failure.
pub fn print(text: &str) -> Result<()> {
    let mut output = io::stdout().lock();
    match output.write_all(text.as_bytes()).and_then(|()| output.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(Error::from(error).at("standard output")),
        _ => Ok(()),
    }
}

/// For text that is already safe to print.
pub fn say(text: &str) {
    let _ = io::stderr().write_all(text.as_bytes());
}

/// From here on, each message is one line of JSON.
pub fn log_as_json() {
    LOGS_JSON.store(true, Ordering::Relaxed);
}

/// Returns `false` if messages are text.
fn logged(level: &str, message: &str, details: &str, hint: Option<&str>) -> bool {
    let line = || {
        let mut line = serde_json::json!({ "time": chrono::Utc::now(), "level": level, "message": printable(message) });
        Some(details.trim_end())
            .filter(|details| !details.is_empty())
            .into_iter()
            .for_each(|details| line["details"] = details.into());
        hint.into_iter().for_each(|hint| line["hint"] = printable(hint).into());
        say(&format!("{line}\n"));
    };
    LOGS_JSON.load(Ordering::Relaxed).then(line).is_some()
}

pub fn note(message: &str) {
    if !logged("info", message, "", None) {
        say(&format!("{}\n", printable(message)));
    }
}

pub fn error(error: &Error) {
    error_with_details(&error.message, "", error.hint.as_deref());
}

pub fn error_with_details(message: &str, details: &str, hint: Option<&str>) {
    labelled("error", Style::new().red(), message, details, hint);
}

pub fn warning(message: &str, details: &str, hint: Option<&str>) {
    labelled("warning", Style::new().yellow(), message, details, hint);
}

fn labelled(label: &str, style: Style, message: &str, details: &str, hint: Option<&str>) {
    if logged(label, message, details, hint) {
        return;
    }
    let head = |label: &str, style: Style| style.bold().for_stderr().apply_to(format!("{label}:"));
    let hint = hint.map(|hint| format!("{} {}\n", head("hint", Style::new().cyan()), printable(hint)));
    say(&format!("{} {}\n{details}{}", head(label, style), printable(message), hint.unwrap_or_default()));
}

/// From the terminal, unseen. Without a terminal, the next line of standard input.
pub fn ask_secret(prompt: &str) -> Result<String> {
    if let Ok(secret) = rpassword::prompt_password(printable(prompt)) {
        return Ok(secret);
    }
    let mut line = String::new();
    if io::stdin().is_terminal() || io::stdin().read_line(&mut line)? == 0 {
        return Err(Error::invalid("a passphrase is needed, and there is no terminal on which to ask for it")
            .hint("run this in a terminal, or give the passphrase on standard input (a new one twice, on two lines)"));
    }
    Ok(line.trim_end_matches(['\r', '\n']).to_owned())
}

/// With no one at a terminal to ask, the command itself was the consent.
pub fn confirm(question: &str) -> Result<bool> {
    if !io::stdin().is_terminal() {
        return Ok(true);
    }
    say(&format!("{question} [y/N] "));
    let mut line = String::new();
    io::stdin().read_line(&mut line)?;
    Ok(["y", "yes"].contains(&&*line.trim().to_lowercase()))
}

/// Shows a bar for work that turns out to be long, and only on a terminal.
pub fn progress_bars() -> Monitor {
    const PATIENCE: Duration = Duration::from_millis(300);
    if !io::stderr().is_terminal() {
        return Monitor::default();
    }
    let open = Mutex::new(Vec::<(ProgressBar, Instant)>::new());
    Monitor::showing(move |progress| {
        let mut open = open.lock().unwrap_or_else(PoisonError::into_inner);
        match progress {
            Progress::Started { doing, bytes } => {
                let template = if bytes == 0 {
                    "{spinner} {msg} {elapsed}"
                } else {
                    "{msg} [{bar:30}] {bytes}/{total_bytes}, {eta} left"
                };
                let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
                let bar = ProgressBar::with_draw_target(Some(bytes), ProgressDrawTarget::hidden());
                open.push((bar.with_style(style.progress_chars("=> ")).with_message(doing.to_owned()), Instant::now()));
            }
            Progress::Advanced { bytes } => {
                let Some((bar, started)) = open.last() else { return };
                if bar.is_hidden() && started.elapsed() > PATIENCE {
                    bar.set_draw_target(ProgressDrawTarget::stderr());
                }
                bar.inc(bytes);
            }
            Progress::Finished => open.pop().into_iter().for_each(|(bar, _)| bar.finish_and_clear()),
        }
    })
}
