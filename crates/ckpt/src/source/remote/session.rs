//! The runtime and the connections of one store in one process.
//!
//! A fork copies neither the runtime's threads nor the right to talk on its sockets. So a child
//! leaves its parent's session untouched, not even dropping it, and starts its own.

use std::pin::{Pin, pin};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use tokio::runtime::{Builder, Handle, Runtime};
use tokio::task::JoinHandle;

use super::cache::RangeCache;
use super::file::Download;
use super::{Connect, Service, network};
use crate::error::{Error, ErrorKind, Result};
use crate::source::{interrupt, lock};

/// They only decrypt and copy.
const MAX_WORKERS: usize = 4;
const INTERRUPT_INTERVAL: Duration = Duration::from_millis(50);

/// What a store and its files share.
pub struct Connection {
    connect: Box<Connect>,
    /// With the id of the process that it belongs to.
    session: Mutex<Option<(u32, Arc<Session>)>>,
    /// How many failures callers have been given, and the last.
    failures: Mutex<Option<(u64, Error)>>,
}

impl Connection {
    pub fn new(connect: Box<Connect>) -> Self {
        Self { connect, session: Mutex::default(), failures: Mutex::default() }
    }

    pub fn session(&self) -> Result<Arc<Session>> {
        let mut slot = lock(&self.session);
        forget_if_inherited(&mut slot);
        if let Some((_, session)) = &*slot {
            return Ok(session.clone());
        }
        let session = Arc::new(Session {
            service: (self.connect)()?,
            cache: Mutex::default(),
            workers: Workers::start()?,
        });
        *slot = Some((std::process::id(), session.clone()));
        Ok(session)
    }

    /// Remembers an error that says nothing about the checkpoint, in case its receiver drops it.
    pub fn record(&self, error: &Error) {
        if error.is_remote() || error.kind() == ErrorKind::Cancelled {
            let mut failures = lock(&self.failures);
            *failures = Some((failures.as_ref().map_or(1, |(count, _)| count + 1), error.clone()));
        }
    }

    pub fn last_failure(&self) -> Option<(u64, Error)> {
        lock(&self.failures).clone()
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        forget_if_inherited(&mut lock(&self.session));
    }
}

fn forget_if_inherited(slot: &mut Option<(u32, Arc<Session>)>) {
    std::mem::forget(slot.take_if(|(owner, _)| *owner != std::process::id()));
}

pub struct Session {
    pub service: Arc<dyn Service>,
    pub cache: Mutex<RangeCache<Download>>,
    pub workers: Workers,
}

/// Threads that run requests while their callers block, or do something else.
pub struct Workers {
    handle: Handle,
    runtime: Option<Runtime>,
}

impl Workers {
    pub fn start() -> Result<Self> {
        let count = thread::available_parallelism().map_or(1, |cores| cores.get().min(MAX_WORKERS));
        let runtime = Builder::new_multi_thread().worker_threads(count).enable_all().build();
        let runtime = runtime.map_err(Error::io)?;
        Ok(Self { handle: runtime.handle().clone(), runtime: Some(runtime) })
    }

    pub fn spawn<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Task<T> {
        Task(self.handle.spawn(work))
    }

    pub fn run<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        wait(self.spawn(work))
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        // A plain drop would wait for a slow name lookup, and panic inside a caller's own runtime.
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

/// Work under way, which stops when it is dropped.
pub struct Task<T>(JoinHandle<Result<T>>);

impl<T> Future for Task<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        let ended = Pin::new(&mut self.0).poll(context);
        ended.map(|ended| ended.unwrap_or_else(|error| Err(network(error.to_string()))))
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// Blocks until a task has ended, or the work that needs it is cancelled.
pub fn wait<T>(task: impl Future<Output = Result<T>>) -> Result<T> {
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    // If the caller is itself a tokio task, its budget would never be renewed here.
    let mut task = pin!(tokio::task::unconstrained(task));
    loop {
        match task.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(result) => return result,
            Poll::Pending if interrupt::is_requested() => {
                return Err(Error::new(ErrorKind::Cancelled, "interrupted"));
            }
            Poll::Pending => thread::park_timeout(INTERRUPT_INTERVAL),
        }
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}
