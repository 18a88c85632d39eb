//! Runs work on a site away from the runtime's threads, because all of it blocks.
//!
//! Each kind of work waits in a lane of its own, so that no amount of reading keeps a reviewer or
//! an operator waiting. Every running call holds connections to the site's databases.

use std::sync::Arc;

use icelock_base::{Error, Monitor, Result};
use icelock_review::{Gate, GatePool};
use tokio::sync::Semaphore;

use crate::dispatch::App;

const MAX_GATE_CALLS: usize = 16;
const MAX_ENGINE_CALLS: usize = 8;

#[derive(Clone, Copy)]
pub enum Lane {
    /// The API, the console and MCP.
    Gate,
    /// SQL queries, by any interface.
    Query,
    /// The calls of readers' engines, other than queries.
    Engine,
}

pub struct Lanes {
    gates: GatePool,
    gate: Arc<Semaphore>,
    query: Arc<Semaphore>,
    engine: Arc<Semaphore>,
}

/// Stops some work when the future that waits for it is dropped, as it is if the client hangs up.
struct StopOnDrop(Monitor);

impl Lanes {
    pub fn new(gate: &Gate) -> Result<Self> {
        let lane = |width: usize| Arc::new(Semaphore::new(width.min(Semaphore::MAX_PERMITS)));
        Ok(Self {
            gates: GatePool::new(gate)?,
            gate: lane(MAX_GATE_CALLS),
            query: lane(gate.site().reading.queries),
            engine: lane(MAX_ENGINE_CALLS),
        })
    }
}

impl App {
    /// Waits for room in a lane, and then runs `work` under the present configuration.
    pub async fn run<T: Send + 'static>(
        self: &Arc<Self>,
        lane: Lane,
        work: impl FnOnce(&Self, &Gate) -> T + Send + 'static,
    ) -> Result<T> {
        let semaphore = match lane {
            Lane::Gate => &self.lanes.gate,
            Lane::Query => &self.lanes.query,
            Lane::Engine => &self.lanes.engine,
        };
        let permit = semaphore.clone().acquire_owned().await;

        let app = self.clone();
        let stopper = StopOnDrop(Monitor::default());
        let monitor = stopper.0.clone();
        let task = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            let gates = &app.lanes.gates;
            match lane {
                Lane::Query => gates.with_monitor(monitor, |gate| work(&app, gate)),
                Lane::Gate | Lane::Engine => gates.with(|gate| work(&app, gate)),
            }
        });
        task.await
            .map_err(|_| Error::fault("the request could not be finished"))?
    }
}

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.stop();
    }
}
