//! The open connections. When there is no room for a new one, one that keeps us waiting makes way, so slow clients
//! cannot lock others out.

use std::collections::HashMap;
use std::net::IpAddr;
use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use hyper::body::{Body, Bytes, Frame, Incoming, SizeHint};
use tokio::task::{AbortHandle, JoinSet};

const MOST_CONNECTIONS: usize = 512;
/// A client has so long for its turn before it can lose its place, so that a burst of sound requests only queues.
const GRACE: Duration = Duration::from_millis(500);

/// They are closed when this is dropped.
#[derive(Default)]
pub struct Connections {
    tasks: JoinSet<()>,
    open: Vec<Connection>,
}

struct Connection {
    peer: IpAddr,
    activity: Activity,
    task: AbortHandle,
}

/// Since when we have waited for a client to send or to read. `None` while we work on its request.
#[derive(Clone)]
pub struct Activity(Arc<Mutex<Option<Instant>>>);

/// A request's body, which notes when all of it has arrived.
pub struct WatchedBody {
    body: Incoming,
    activity: Activity,
}

impl Connections {
    pub fn spawn(&mut self, peer: IpAddr, activity: Activity, conversation: impl Future<Output = ()> + Send + 'static) {
        let task = self.tasks.spawn(conversation);
        self.open.push(Connection { peer, activity, task });
    }

    /// Returns once there is room for one more.
    pub async fn make_room(&mut self) {
        loop {
            while self.tasks.try_join_next().is_some() {}
            self.open.retain(|connection| !connection.task.is_finished());
            if self.open.len() < MOST_CONNECTIONS {
                return;
            }
            if let Some(slowest) = self.slowest() {
                self.open.swap_remove(slowest).task.abort();
                return;
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    /// The longest wait at the address that has most connections waiting, if it is beyond the grace.
    fn slowest(&self) -> Option<usize> {
        let mut waiting = Vec::new();
        let mut counts: HashMap<IpAddr, usize> = HashMap::new();
        for (position, connection) in self.open.iter().enumerate() {
            if let Some(since) = connection.activity.waiting_since() {
                waiting.push((position, connection.peer, since.elapsed()));
                *counts.entry(connection.peer).or_default() += 1;
            }
        }
        let (position, _, waited) = waiting.into_iter().max_by_key(|(_, peer, waited)| (counts[peer], *waited))?;
        (waited >= GRACE).then_some(position)
    }
}

impl Activity {
    pub fn waiting() -> Self {
        Self(Arc::new(Mutex::new(Some(Instant::now()))))
    }

    pub fn begin_waiting(&self) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = Some(Instant::now());
    }

    pub fn watch(&self, body: Incoming) -> WatchedBody {
        if body.is_end_stream() {
            self.begin_working();
        }
        WatchedBody { body, activity: self.clone() }
    }

    fn begin_working(&self) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = None;
    }

    fn waiting_since(&self) -> Option<Instant> {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Body for WatchedBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, hyper::Error>>> {
        let frame = Pin::new(&mut self.body).poll_frame(context);
        if matches!(frame, Poll::Ready(None)) || self.body.is_end_stream() {
            self.activity.begin_working();
        }
        frame
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
