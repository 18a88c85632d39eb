//! The open connections. When there is no room for a new one, one that keeps us waiting is closed,
//! so that slow clients cannot lock others out.

use std::collections::HashMap;
use std::net::IpAddr;
use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use hyper::body::{Body, Bytes, Frame, Incoming, SizeHint};
use tokio::task::{AbortHandle, JoinSet};

const MAX_CONNECTIONS: usize = 512;
/// The time for which a client may keep us waiting before it can lose its connection. It ensures
/// that a burst of ordinary requests only queues.
const GRACE_PERIOD: Duration = Duration::from_millis(500);

/// The open connections of one listener. They are closed when this is dropped.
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

/// A connection on which we are waiting for the client.
struct WaitingConnection {
    /// The index in `Connections::open`.
    position: usize,
    peer: IpAddr,
    waited: Duration,
}

/// The moment since which we have waited for a client to send or to read. It is `None` while we
/// work on its request.
#[derive(Clone)]
pub struct Activity(Arc<Mutex<Option<Instant>>>);

/// A request's body, which notes when all of it has arrived.
pub struct WatchedBody {
    body: Incoming,
    activity: Activity,
}

impl Connections {
    /// Runs the future that serves a new connection.
    pub fn spawn(
        &mut self,
        peer: IpAddr,
        activity: Activity,
        serving: impl Future<Output = ()> + Send + 'static,
    ) {
        let task = self.tasks.spawn(serving);
        self.open.push(Connection {
            peer,
            activity,
            task,
        });
    }

    /// Returns once there is room for one more connection.
    pub async fn make_room(&mut self) {
        loop {
            while self.tasks.try_join_next().is_some() {}
            self.open
                .retain(|connection| !connection.task.is_finished());

            if self.open.len() < MAX_CONNECTIONS {
                return;
            }
            if let Some(slowest) = self.slowest() {
                self.open.swap_remove(slowest).task.abort();
                return;
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    /// Returns the position of the connection to close. Among the addresses with the most waiting
    /// connections, it is the one that has kept us waiting longest. There is none while that
    /// connection is within its grace period.
    fn slowest(&self) -> Option<usize> {
        let mut waiting = Vec::new();
        let mut waiting_per_peer: HashMap<IpAddr, usize> = HashMap::new();
        for (position, connection) in self.open.iter().enumerate() {
            if let Some(since) = connection.activity.waiting_since() {
                waiting.push(WaitingConnection {
                    position,
                    peer: connection.peer,
                    waited: since.elapsed(),
                });
                *waiting_per_peer.entry(connection.peer).or_default() += 1;
            }
        }

        let slowest = waiting
            .iter()
            .max_by_key(|connection| (waiting_per_peer[&connection.peer], connection.waited))?;
        if slowest.waited >= GRACE_PERIOD {
            Some(slowest.position)
        } else {
            None
        }
    }
}

impl Activity {
    pub fn waiting() -> Self {
        Self(Arc::new(Mutex::new(Some(Instant::now()))))
    }

    pub fn begin_waiting(&self) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = Some(Instant::now());
    }

    /// Wraps a request's body, so that the wait for the client ends when all of the body has
    /// arrived.
    pub fn watch(&self, body: Incoming) -> WatchedBody {
        if body.is_end_stream() {
            self.begin_working();
        }
        WatchedBody {
            body,
            activity: self.clone(),
        }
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
