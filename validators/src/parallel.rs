//! Runs tasks on several threads, and collects their results in order.

use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Mutex, PoisonError};

use icelock_base::Result;

/// The number of results that a task may have ready while it waits for its turn.
const BUFFERED_RESULTS: usize = 8;

/// The tasks that no thread has started yet.
struct Backlog<I, R> {
    tasks: I,
    /// Each task has a channel for its results. This queue hands those channels to the collector,
    /// in order.
    result_channels: SyncSender<Receiver<R>>,
}

/// Runs `work` on the tasks on several threads, and gives `collect` the results in the order of the
/// tasks. `work` passes each result to its second argument, which returns whether more are wanted.
/// Every queue is bounded, so memory does not depend on the number of tasks.
pub fn in_order<T, R: Send>(
    threads: usize,
    tasks: impl Iterator<Item = T> + Send,
    work: impl Fn(T, &mut dyn FnMut(R) -> bool) + Sync,
    mut collect: impl FnMut(R) -> Result<()>,
) -> Result<()> {
    let (result_channels, queue) = sync_channel::<Receiver<R>>(threads * 2);
    let backlog = Mutex::new(Some(Backlog {
        tasks,
        result_channels,
    }));

    std::thread::scope(|scope| {
        for _ in 0..threads {
            scope.spawn(|| {
                while let Some((task, results)) = next_task(&backlog) {
                    work(task, &mut |result| results.send(result).is_ok());
                }
            });
        }

        // An error drops the queue and the channels in it, which stops the threads.
        for results in queue {
            for result in results {
                collect(result)?;
            }
        }
        Ok(())
    })
}

/// Takes the next task, with the channel for its results. Returns `None` when no task is left or
/// the collector has stopped.
fn next_task<I: Iterator, R>(
    backlog: &Mutex<Option<Backlog<I, R>>>,
) -> Option<(I::Item, SyncSender<R>)> {
    let mut guard = backlog.lock().unwrap_or_else(PoisonError::into_inner);
    let Backlog {
        tasks,
        result_channels,
    } = guard.as_mut()?;

    let (sender, receiver) = sync_channel(BUFFERED_RESULTS);
    if let Some(task) = tasks.next()
        && result_channels.send(receiver).is_ok()
    {
        return Some((task, sender));
    }

    // Dropping the backlog closes the queue, which tells the collector that no more tasks will
    // come.
    *guard = None;
    None
}

#[cfg(test)]
mod tests {
    use icelock_base::Error;

    use super::*;

    fn twenty_each(task: u32, emit: &mut dyn FnMut(u32) -> bool) {
        let _ = (task * 20..task * 20 + 20).all(emit);
    }

    #[test]
    fn results_keep_the_order_of_their_tasks() {
        let mut seen = Vec::new();
        let collect = |result| {
            seen.push(result);
            Ok(())
        };
        in_order(4, 0..100, twenty_each, collect).unwrap();
        assert_eq!(seen, Vec::from_iter(0..2000));
    }

    #[test]
    fn a_failing_collector_stops_endless_work() {
        assert!(in_order(4, 0.., twenty_each, |_| Err(Error::fault("enough"))).is_err());
    }
}
