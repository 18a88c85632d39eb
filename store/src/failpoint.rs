//! Named points before and after each durable write, at which a test can have this process die or fail.
//! They do nothing without the feature `failpoints`, which only the tests turn on.
//!
//! `ICELOCK_FAILPOINT_LOG` names a file that gets each point's name as it is passed. `ICELOCK_FAILPOINT` is an action,
//! a space, and then the number of a line of that log, or part of a name:
//!
//! - `kill` and `stop` send this process SIGKILL and SIGSTOP;
//! - `lose` gives an error there, as when a reply is lost;
//! - `full` gives an error there and at every later point, as on a full disk.
//!
//! `ICELOCK_FAILPOINT=unmask` switches masking off, so that the test for leaks can show that it would find one.

use std::fmt::Display;

use icelock_trust::Result;

pub fn around<T>(name: impl Display, write: impl FnOnce() -> Result<T>) -> Result<T> {
    at(format_args!("before {name}"))?;
    let outcome = write()?;
    at(format_args!("after {name}")).map(|()| outcome)
}

pub fn is_unmasked() -> bool {
    cfg!(feature = "failpoints") && std::env::var_os("ICELOCK_FAILPOINT").is_some_and(|action| action == "unmask")
}

#[cfg(not(feature = "failpoints"))]
pub fn at(_name: impl Display) -> Result<()> {
    Ok(())
}

#[cfg(feature = "failpoints")]
pub fn at(name: impl Display) -> Result<()> {
    use std::io::{self, Write};
    use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

    use rustix::process::{Signal, getpid, kill_process};

    static PASSED: AtomicUsize = AtomicUsize::new(0);
    static HAS_STRUCK: AtomicBool = AtomicBool::new(false);
    let (name, number) = (name.to_string(), PASSED.fetch_add(1, Ordering::SeqCst) + 1);
    if let Some(log) = std::env::var_os("ICELOCK_FAILPOINT_LOG") {
        fs_err::OpenOptions::new().create(true).append(true).open(log)?.write_all(format!("{name}\n").as_bytes())?;
    }
    let wanted = std::env::var("ICELOCK_FAILPOINT").unwrap_or_default();
    let Some((action, place)) = wanted.split_once(' ') else { return Ok(()) };
    let is_here = place.parse().map_or_else(|_| name.contains(place), |wanted: usize| wanted == number);
    let strikes = is_here && !HAS_STRUCK.swap(true, Ordering::SeqCst);
    let outcome = match action {
        "kill" if strikes => kill_process(getpid(), Signal::KILL),
        "stop" if strikes => kill_process(getpid(), Signal::STOP),
        "lose" if strikes => Err(rustix::io::Errno::CONNRESET),
        "full" if HAS_STRUCK.load(Ordering::SeqCst) => Err(rustix::io::Errno::NOSPC),
        _ => Ok(()),
    };
    outcome.map_err(|errno| icelock_trust::Error::from(io::Error::from(errno)).at(name))
}
