//! Input and output at the terminal. Data goes to standard output. Progress, prompts and messages
//! go to standard error.

use std::io::{self, IsTerminal, Write};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use icelock_base::text::printable;
use icelock_base::{Error, Monitor, Progress, Result};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

/// How long work must take before its progress bar appears.
const PROGRESS_BAR_DELAY: Duration = Duration::from_millis(300);

/// Writes to standard output. It is not an error if the reader, such as `head`, has closed the
/// pipe.
pub fn print(text: &str) -> Result<()> {
    match write_and_flush(text) {
        Ok(()) => Ok(()),
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        Err(error) => Err(Error::from(error).at("standard output")),
    }
}

fn write_and_flush(text: &str) -> io::Result<()> {
    let mut output = io::stdout().lock();
    output.write_all(text.as_bytes())?;
    output.flush()
}

/// Writes to standard error, whatever the log's level and format. The text must already be safe to
/// print.
pub fn print_to_stderr(text: &str) {
    let _ = io::stderr().write_all(text.as_bytes());
}

/// Logs a message for the user's information.
pub fn note(message: &str) {
    tracing::info!("{message}");
}

/// Logs an error with its hint.
pub fn error(error: &Error) {
    error_with_details(&error.message, "", error.hint.as_deref());
}

/// Logs an error. `details` are further lines, which must already be safe to print.
pub fn error_with_details(message: &str, details: &str, hint: Option<&str>) {
    tracing::error!(details, hint, "{message}");
}

/// Logs a warning. `details` are further lines, which must already be safe to print.
pub fn warning(message: &str, details: &str, hint: Option<&str>) {
    tracing::warn!(details, hint, "{message}");
}

/// Logs an error that does not stop the command, as a warning with the error's hint.
pub fn warn_of_error(error: &Error) {
    warning(&error.message, "", error.hint.as_deref());
}

/// Reads a secret from the terminal without showing it. Without a terminal, reads the next line of
/// standard input.
pub fn ask_secret(prompt: &str) -> Result<String> {
    if let Ok(secret) = rpassword::prompt_password(printable(prompt)) {
        return Ok(secret);
    }

    let mut line = String::new();
    if io::stdin().is_terminal() || io::stdin().read_line(&mut line)? == 0 {
        return Err(Error::invalid(
            "a passphrase is needed, and there is no terminal on which to ask for it",
        )
        .hint(
            "run this in a terminal, or give the passphrase on standard input (a new one \
                 twice, on two lines)",
        ));
    }
    Ok(line.trim_end_matches(['\r', '\n']).to_owned())
}

/// Asks a yes-or-no question. Without a terminal there is no one to ask, and running the command
/// counts as a yes.
pub fn confirm(question: &str) -> Result<bool> {
    if !io::stdin().is_terminal() {
        return Ok(true);
    }

    print_to_stderr(&format!("{question} [y/N] "));
    let mut line = String::new();
    io::stdin().read_line(&mut line)?;
    let answer = line.trim().to_lowercase();
    Ok(answer == "y" || answer == "yes")
}

/// Returns a monitor that shows a progress bar for work that turns out to be long. It shows bars
/// only on a terminal.
pub fn progress_bars() -> Monitor {
    if !io::stderr().is_terminal() {
        return Monitor::default();
    }

    // Tasks can be nested. The last bar is that of the innermost task, and each bar is kept with
    // its starting time.
    let bars = Mutex::new(Vec::<(ProgressBar, Instant)>::new());
    Monitor::with_display(move |progress| {
        let mut bars = bars.lock().unwrap_or_else(PoisonError::into_inner);
        match progress {
            Progress::Started { doing, bytes } => {
                bars.push((hidden_bar(doing, bytes), Instant::now()))
            }
            Progress::Advanced { bytes } => {
                let Some((bar, started)) = bars.last() else {
                    return;
                };
                if bar.is_hidden() && started.elapsed() > PROGRESS_BAR_DELAY {
                    bar.set_draw_target(ProgressDrawTarget::stderr());
                }
                bar.inc(bytes);
            }
            Progress::Finished => {
                if let Some((bar, _)) = bars.pop() {
                    bar.finish_and_clear();
                }
            }
        }
    })
}

/// Makes a progress bar that is not drawn yet. It is a spinner if `total_bytes` is 0.
fn hidden_bar(message: &str, total_bytes: u64) -> ProgressBar {
    let template = if total_bytes == 0 {
        "{spinner} {msg} {elapsed}"
    } else {
        "{msg} [{bar:30}] {bytes}/{total_bytes}, {eta} left"
    };
    let style =
        ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());

    let bar = ProgressBar::with_draw_target(Some(total_bytes), ProgressDrawTarget::hidden());
    bar.with_style(style.progress_chars("=> "))
        .with_message(message.to_owned())
}
