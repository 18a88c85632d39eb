//! Named points before and after each durable write, at which a test can have this process die or
//! fail. They do nothing without the feature `failpoints`, which only the tests turn on.
//!
//! `ICELOCK_FAILPOINT_LOG` names a file that gets each point's name as it is passed.
//! `ICELOCK_FAILPOINT` is an action, a space, and then the number of a line of that log, or part of
//! a name:
//!
//! - `kill` and `stop` send this process SIGKILL and SIGSTOP;
//! - `lose` gives an error there, as when a reply is lost;
//! - `full` gives an error there and at every later point, as on a full disk.
//!
//! `ICELOCK_FAILPOINT=unmask` switches masking off, so that the test for leaks can show that it
//! would find one.

use std::fmt::Display;

use icelock_base::Result;

/// Runs `write` between the failpoints `before NAME` and `after NAME`.
pub fn around<T>(name: impl Display, write: impl FnOnce() -> Result<T>) -> Result<T> {
    at(format_args!("before {name}"))?;
    let outcome = write()?;
    at(format_args!("after {name}"))?;
    Ok(outcome)
}

/// Returns whether a test has switched masking off.
pub fn is_unmasked() -> bool {
    cfg!(feature = "failpoints")
        && std::env::var_os("ICELOCK_FAILPOINT").is_some_and(|action| action == "unmask")
}

/// Does nothing, because this build has no failpoints.
#[cfg(not(feature = "failpoints"))]
pub fn at(_name: impl Display) -> Result<()> {
    Ok(())
}

/// Passes the failpoint `name`: logs it, and carries out the action of `ICELOCK_FAILPOINT` if that
/// applies here.
#[cfg(feature = "failpoints")]
pub fn at(name: impl Display) -> Result<()> {
    use std::io::{self, Write};
    use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

    use rustix::process::{Signal, getpid, kill_process};

    static POINTS_PASSED: AtomicUsize = AtomicUsize::new(0);
    static HAS_TRIGGERED: AtomicBool = AtomicBool::new(false);

    let name = name.to_string();
    let number = POINTS_PASSED.fetch_add(1, Ordering::SeqCst) + 1;
    if let Some(log_path) = std::env::var_os("ICELOCK_FAILPOINT_LOG") {
        let mut log = fs_err::OpenOptions::new()
            .create(true)
            .append(true)
            .open(log_path)?;
        log.write_all(format!("{name}\n").as_bytes())?;
    }

    let setting = std::env::var("ICELOCK_FAILPOINT").unwrap_or_default();
    let Some((action, target)) = setting.split_once(' ') else {
        return Ok(());
    };
    let is_target = match target.parse::<usize>() {
        Ok(target_number) => target_number == number,
        Err(_) => name.contains(target),
    };
    // Only the first point that matches triggers the action.
    let triggers = is_target && !HAS_TRIGGERED.swap(true, Ordering::SeqCst);

    let outcome = match action {
        "kill" if triggers => kill_process(getpid(), Signal::KILL),
        "stop" if triggers => kill_process(getpid(), Signal::STOP),
        "lose" if triggers => Err(rustix::io::Errno::CONNRESET),
        "full" if HAS_TRIGGERED.load(Ordering::SeqCst) => Err(rustix::io::Errno::NOSPC),
        _ => Ok(()),
    };
    outcome.map_err(|errno| icelock_base::Error::from(io::Error::from(errno)).at(name))
}
