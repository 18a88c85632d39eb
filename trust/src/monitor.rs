use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::{Error, Result};

type Display = dyn Fn(Progress<'_>) + Send + Sync;

/// How long work reports its progress, and learns that it should stop.
#[derive(Clone, Default)]
pub struct Monitor {
    display: Option<Arc<Display>>,
    stopping: Arc<AtomicBool>,
}

pub enum Progress<'a> {
    Started { doing: &'a str, bytes: u64 },
    Advanced { bytes: u64 },
    Finished,
}

impl Monitor {
    pub fn showing(display: impl Fn(Progress<'_>) + Send + Sync + 'static) -> Self {
        Self { display: Some(Arc::new(display)), ..Self::default() }
    }

    pub fn task(&self, doing: &str, bytes: u64) -> Task {
        self.show(Progress::Started { doing, bytes });
        Task(self.clone())
    }

    pub fn stop(&self) {
        self.stopping.store(true, Ordering::Relaxed);
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::Relaxed)
    }

    /// Fails once a stop was asked for. Callers unwind as from any fault, so the work is taken up again later.
    pub fn go_on(&self) -> Result<()> {
        if self.is_stopping() {
            Err(Error::fault("icelock was stopped; the next run takes this up again"))
        } else {
            Ok(())
        }
    }

    fn show(&self, progress: Progress<'_>) {
        if let Some(display) = &self.display {
            display(progress);
        }
    }
}

/// One piece of long work. It ends when dropped.
pub struct Task(Monitor);

impl Task {
    pub fn unwatched() -> Self {
        Self(Monitor::default())
    }

    pub fn advance(&self, bytes: u64) -> Result<()> {
        self.0.show(Progress::Advanced { bytes });
        self.0.go_on()
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.0.show(Progress::Finished);
    }
}
