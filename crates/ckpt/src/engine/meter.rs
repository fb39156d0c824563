use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

pub type Callback = dyn Fn(Progress) + Send + Sync;

/// How far one pass over the data has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// What is being done, such as `writing`.
    pub task: &'static str,
    /// Bytes done so far.
    pub done: u64,
    /// Bytes in the whole pass.
    pub total: u64,
}

/// Adds up the progress of all threads.
pub struct Meter {
    task: &'static str,
    done: AtomicU64,
    total: u64,
    report: Option<Arc<Callback>>,
}

impl Meter {
    pub(super) fn new(task: &'static str, total: u64, report: Option<Arc<Callback>>) -> Self {
        Self { task, done: AtomicU64::new(0), total, report }
    }

    pub(super) fn advance(&self, bytes: u64) {
        if let Some(report) = &self.report {
            let done = self.done.fetch_add(bytes, Ordering::Relaxed) + bytes;
            report(Progress { task: self.task, done, total: self.total });
        }
    }
}
