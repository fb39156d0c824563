//! Long calls. The work runs on a thread of its own, with no GIL. The caller's thread waits for it,
//! and meanwhile does what only it can: notices Ctrl-C, shows progress and talks to the executor.

use std::error::Error;
use std::num::NonZero;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use ckpt::{Engine, Executor, Progress};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use serde::Serialize;

use crate::errors::{Result, exception};

/// What [`Job::outcome`] gives.
pub type Outcome<'py> = Result<Bound<'py, PyAny>>;

const POLL: Duration = Duration::from_millis(50);
/// Recursion over nested values needs as much stack here as on a main thread.
const STACK_BYTES: usize = 8 << 20;

/// How a call is run: `ckpt._job.Job`.
#[derive(Default, FromPyObject)]
pub struct Job {
    threads: Option<NonZero<usize>>,
    progress: Option<Py<PyAny>>,
    executor: Option<Py<PyAny>>,
    /// In a worker, the executor's task and the part to do.
    assignment: Option<(Vec<u8>, String)>,
}

enum Message {
    Task(Vec<u8>, Sender<Vec<Vec<u8>>>),
    Done,
}

/// Hands tasks to the waiting thread.
struct Relay(Sender<Message>);

impl Executor for Relay {
    fn run(&self, task: &[u8]) -> std::result::Result<Vec<Vec<u8>>, Box<dyn Error + Send + Sync>> {
        let (reply, answers) = mpsc::channel();
        self.0.send(Message::Task(task.to_vec(), reply)).map_err(|_| "nobody is waiting")?;
        Ok(answers.recv()?)
    }
}

impl Job {
    pub fn run<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&Engine) -> ckpt::Result<T> + Send,
    ) -> Result<T> {
        let (sender, messages) = mpsc::channel();
        let cancelled = Arc::new(AtomicBool::new(false));
        let latest = Arc::new(Mutex::new(None));
        let noted = latest.clone();
        let mut engine =
            Engine::default().cancel_on(cancelled.clone()).on_progress(move |progress| {
                *noted.lock().unwrap_or_else(PoisonError::into_inner) = Some(progress);
            });
        if let Some(threads) = self.threads {
            engine = engine.threads(threads);
        }
        if self.executor.is_some() {
            engine = engine.executor(Arc::new(Relay(sender.clone())));
        }
        let latest = || latest.lock().unwrap_or_else(PoisonError::into_inner).take();

        py.detach(move || {
            std::thread::scope(|scope| {
                let builder = std::thread::Builder::new().stack_size(STACK_BYTES);
                let worker = builder.spawn_scoped(scope, move || {
                    let result = work(&engine);
                    let _ = sender.send(Message::Done);
                    result
                });
                let worker = worker.map_err(PyErr::from)?;
                let mut waited = Ok(());
                while waited.is_ok() {
                    waited = match messages.recv_timeout(POLL) {
                        Ok(Message::Task(task, reply)) => self.delegate(&task, &reply),
                        Err(RecvTimeoutError::Timeout) => self.attend(latest()),
                        Ok(Message::Done) | Err(RecvTimeoutError::Disconnected) => break,
                    };
                    cancelled.store(waited.is_err(), Ordering::Relaxed);
                }
                // A task that is sent from now on fails, and does not wait for ever.
                drop(messages);
                let result = worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
                waited?;
                self.show(latest())?;
                Ok(result?)
            })
        })
    }

    fn attend(&self, progress: Option<Progress>) -> PyResult<()> {
        Python::attach(|py| py.check_signals()).and_then(|()| self.show(progress))
    }

    fn show(&self, progress: Option<Progress>) -> PyResult<()> {
        let Some((show, Progress { task, done, total, .. })) = self.progress.as_ref().zip(progress)
        else {
            return Ok(());
        };
        Python::attach(|py| show.call1(py, (task, done, total)).map(drop))
    }

    fn delegate(&self, task: &[u8], reply: &Sender<Vec<Vec<u8>>>) -> PyResult<()> {
        if let Some(executor) = &self.executor {
            let _ = reply.send(call_executor(executor, task)?);
        }
        Ok(())
    }

    /// As [`Self::outcome_with_errors`], for work that any error stops.
    pub fn outcome<'py, T: Serialize>(
        &self,
        py: Python<'py>,
        work: impl FnOnce(&Engine) -> ckpt::Result<T> + Send,
    ) -> Outcome<'py> {
        self.outcome_with_errors(py, |engine| Ok((work(engine)?, Vec::new())))
    }

    /// The result as JSON, with the errors that did not stop it. In a worker, the answer instead.
    pub fn outcome_with_errors<'py, T: Serialize>(
        &self,
        py: Python<'py>,
        work: impl FnOnce(&Engine) -> ckpt::Result<(T, Vec<ckpt::Error>)> + Send,
    ) -> Outcome<'py> {
        if let Some((task, part)) = &self.assignment {
            let answer = self.run(py, |engine| engine.perform(task, part.parse()?, work))?;
            return Ok(PyBytes::new(py, &answer).into_any());
        }
        let (json, errors) = self.run(py, |engine| {
            work(engine).map(|(result, errors)| (serde_json::to_string(&result), errors))
        })?;
        let json = json.map_err(|error| PyValueError::new_err(error.to_string()))?;
        let errors: PyResult<Vec<_>> = errors.iter().map(|error| exception(py, error)).collect();
        Ok((json, errors?).into_pyobject(py)?.into_any())
    }
}

pub fn call_executor(executor: &Py<PyAny>, task: &[u8]) -> PyResult<Vec<Vec<u8>>> {
    Python::attach(|py| executor.call1(py, (PyBytes::new(py, task),))?.extract(py))
}
