use std::sync::mpsc::sync_channel;
use std::sync::{Mutex, PoisonError};

use icelock_trust::Result;

/// How many results a task may have ready while it waits for its turn.
const AHEAD: usize = 8;

/// Runs `work` on the tasks on several threads, and gives `collect` the results in the order of the tasks.
/// `work` passes each result to its second argument, which answers whether more are wanted.
/// Every queue is bounded, so memory does not depend on the number of tasks.
pub fn in_order<T, R: Send>(
    threads: usize,
    tasks: impl Iterator<Item = T> + Send,
    work: impl Fn(T, &mut dyn FnMut(R) -> bool) + Sync,
    mut collect: impl FnMut(R) -> Result<()>,
) -> Result<()> {
    let (turns, queue) = sync_channel(threads * 2);
    let source = Mutex::new(Some((tasks, turns)));
    let next = || {
        let mut source = source.lock().unwrap_or_else(PoisonError::into_inner);
        let (results, turn) = sync_channel(AHEAD);
        let task = source.as_mut().and_then(|(tasks, turns)| tasks.next().filter(|_| turns.send(turn).is_ok()));
        if task.is_none() {
            *source = None;
        }
        task.map(|task| (task, results))
    };
    std::thread::scope(|scope| {
        for _ in 0..threads {
            scope.spawn(|| {
                while let Some((task, results)) = next() {
                    work(task, &mut |result| results.send(result).is_ok());
                }
            });
        }
        queue.into_iter().flatten().try_for_each(&mut collect)
    })
}

#[cfg(test)]
mod tests {
    use icelock_trust::Error;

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
