//! Progress reports and cancellation for work that takes long.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::{Error, Result};

type ProgressCallback = dyn Fn(Progress<'_>) + Send + Sync;

/// The handle through which long-running work reports its progress, and learns that it should stop.
/// Its clones share one request to stop.
#[derive(Clone, Default)]
pub struct Monitor {
    display: Option<Arc<ProgressCallback>>,
    stopping: Arc<AtomicBool>,
}

/// An event in the life of a [`Task`].
pub enum Progress<'a> {
    /// The task has begun, and expects to process this many bytes.
    Started {
        doing: &'a str,
        bytes: u64,
    },
    /// The task has processed this many more bytes.
    Advanced {
        bytes: u64,
    },
    Finished,
}

impl Monitor {
    /// Makes a monitor that passes each event to `display`.
    pub fn with_display(display: impl Fn(Progress<'_>) + Send + Sync + 'static) -> Self {
        Self {
            display: Some(Arc::new(display)),
            ..Self::default()
        }
    }

    /// Starts a task that is described by `doing`, and that expects to process this many bytes.
    pub fn task(&self, doing: &str, bytes: u64) -> Task {
        self.show(Progress::Started { doing, bytes });
        Task(self.clone())
    }

    /// Asks all work under this monitor to stop at its next check.
    pub fn stop(&self) {
        self.stopping.store(true, Ordering::Relaxed);
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::Relaxed)
    }

    /// Fails once a stop has been requested. Callers unwind as they do from any fault, so the work
    /// is resumed later.
    pub fn check_cancelled(&self) -> Result<()> {
        if self.is_stopping() {
            return Err(Error::fault(
                "icelock was stopped; the next run takes this up again",
            ));
        }
        Ok(())
    }

    fn show(&self, progress: Progress<'_>) {
        if let Some(display) = &self.display {
            display(progress);
        }
    }
}

/// One piece of long-running work. It is reported as finished when it is dropped.
pub struct Task(Monitor);

impl Task {
    /// Makes a task whose progress is not shown, and that cannot be stopped.
    pub fn unwatched() -> Self {
        Self(Monitor::default())
    }

    /// Reports that this many more bytes were processed. Fails if a stop has been requested.
    pub fn advance(&self, bytes: u64) -> Result<()> {
        self.0.show(Progress::Advanced { bytes });
        self.0.check_cancelled()
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.0.show(Progress::Finished);
    }
}
