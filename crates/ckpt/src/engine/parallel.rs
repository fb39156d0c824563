//! Scoped threads that share one queue. No pool outlives a call, so a fork cannot strand one.

use std::sync::Mutex;

use crate::error::{Error, Result};
use crate::source::lock;

/// Does the jobs until one fails. The error is that of the earliest job to fail, whatever the
/// timing, because jobs start in order and those that have started are seen through.
pub fn for_each<J: Send>(
    threads: usize,
    jobs: impl Iterator<Item = J> + Send,
    work: impl Fn(J) -> Result<()> + Sync,
) -> Result<()> {
    let queue = Mutex::new(jobs.enumerate());
    let failure = Mutex::new(None::<(usize, Error)>);
    let next = || lock(&failure).is_none().then(|| lock(&queue).next()).flatten();
    let drain = || {
        while let Some((order, job)) = next() {
            if let Err(error) = work(job) {
                let mut failure = lock(&failure);
                if failure.as_ref().is_none_or(|(earliest, _)| order < *earliest) {
                    *failure = Some((order, error));
                }
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 1..threads {
            // Recursion over nested values needs as much stack here as on the main thread.
            // If the system refuses a thread, the others do its share.
            let _ = std::thread::Builder::new().stack_size(8 << 20).spawn_scoped(scope, drain);
        }
        drain();
    });
    lock(&failure).take().map_or(Ok(()), |(_, error)| Err(error))
}

pub fn map<T: Sync, R: Send>(
    threads: usize,
    items: &[T],
    work: impl Fn(&T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let mut results: Vec<Option<R>> = items.iter().map(|_| None).collect();
    for_each(threads.min(items.len()), items.iter().zip(&mut results), |(item, result)| {
        work(item).map(|value| *result = Some(value))
    })?;
    Ok(results.into_iter().flatten().collect())
}
