//! Data goes to standard output; progress, prompts and messages to standard error.

use std::io::{
    IsTerminal, Write, {self},
};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use icelock_base::text::printable;
use icelock_base::{Error, Monitor, Progress, Result};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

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

pub fn note(message: &str) {
    tracing::info!("{message}");
}

pub fn error(error: &Error) {
    error_with_details(&error.message, "", error.hint.as_deref());
}

/// `details` are further lines that are already safe to print.
pub fn error_with_details(message: &str, details: &str, hint: Option<&str>) {
    tracing::error!(details, hint, "{message}");
}

/// `details` are further lines that are already safe to print.
pub fn warning(message: &str, details: &str, hint: Option<&str>) {
    tracing::warn!(details, hint, "{message}");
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
    Monitor::with_display(move |progress| {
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
