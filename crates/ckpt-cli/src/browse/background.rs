//! One piece of work on a thread of its own, which is cancelled when it is no longer wanted.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};
use std::thread::{self, JoinHandle};

use ckpt::{Engine, Error, Progress, Result};

/// Recursion over nested values needs as much stack as on the main thread.
const STACK_BYTES: usize = 8 << 20;

/// The answer to the latest question, `K`. A new question waits for the old one's thread to stop,
/// so holding a key down cannot pile threads up.
pub struct Background<K, T> {
    wanted: Option<K>,
    running: Option<Running<K, T>>,
    done: Option<(K, Result<T>)>,
}

struct Running<K, T> {
    key: K,
    thread: JoinHandle<Result<T>>,
    cancelled: Arc<AtomicBool>,
    percent: Arc<AtomicU8>,
}

/// What the work is given.
pub struct Job {
    pub engine: Engine,
    cancelled: Arc<AtomicBool>,
}

pub enum Answer<'a, T> {
    /// With how far the pass over the data has come.
    Waiting {
        percent: u8,
    },
    Ready(&'a T),
    Failed(&'a Error),
}

impl Job {
    /// For work that does not go through the engine. What it then returns is thrown away.
    pub fn is_cancelled(&self) -> bool {
        self.cancelled.load(Ordering::Relaxed)
    }
}

impl<K, T> Default for Background<K, T> {
    fn default() -> Self {
        Self { wanted: None, running: None, done: None }
    }
}

impl<K: Clone + PartialEq, T: Send + 'static> Background<K, T> {
    /// Makes this key the question, or withdraws it. The work runs unless it has or is running.
    pub fn want(
        &mut self,
        engine: &Engine,
        wish: Option<(K, impl FnOnce(&Job) -> Result<T> + Send + 'static)>,
    ) -> std::io::Result<()> {
        let work;
        (self.wanted, work) = wish.unzip();
        if let Some(running) = self.running.take_if(|running| running.thread.is_finished()) {
            let result = running.thread.join().unwrap_or_else(|it| std::panic::resume_unwind(it));
            if !running.cancelled.load(Ordering::Relaxed) {
                self.done = Some((running.key, result));
            }
        }
        match (&self.running, self.wanted.clone().zip(work)) {
            (Some(running), _) if Some(&running.key) != self.wanted.as_ref() => {
                running.cancelled.store(true, Ordering::Relaxed)
            }
            (None, Some((key, work))) if self.answer().is_none() => {
                self.running = Some(Running::start(key, engine, work)?)
            }
            _ => {}
        }
        Ok(())
    }

    pub fn is_busy(&self) -> bool {
        self.running.is_some()
    }

    pub fn outcome(&self) -> Answer<'_, T> {
        let running = self.running.as_ref().filter(|it| Some(&it.key) == self.wanted.as_ref());
        match self.answer() {
            Some(Ok(result)) => Answer::Ready(result),
            Some(Err(error)) => Answer::Failed(error),
            None => Answer::Waiting {
                percent: running.map_or(0, |running| running.percent.load(Ordering::Relaxed)),
            },
        }
    }

    pub fn ready(&self) -> Option<&T> {
        self.answer()?.as_ref().ok()
    }

    pub fn error(&self) -> Option<&Error> {
        self.answer()?.as_ref().err()
    }

    /// The last result, though it may be the answer to an earlier question.
    pub fn latest(&self) -> Option<(&K, &T)> {
        let (key, result) = self.done.as_ref()?;
        Some((key, result.as_ref().ok()?))
    }

    fn answer(&self) -> Option<&Result<T>> {
        let (key, result) = self.done.as_ref()?;
        (Some(key) == self.wanted.as_ref()).then_some(result)
    }
}

impl<K, T: Send + 'static> Running<K, T> {
    fn start(
        key: K,
        engine: &Engine,
        work: impl FnOnce(&Job) -> Result<T> + Send + 'static,
    ) -> std::io::Result<Self> {
        let cancelled = Arc::new(AtomicBool::new(false));
        let percent = Arc::new(AtomicU8::new(0));
        let shared = percent.clone();
        let report = move |Progress { done, total, .. }| {
            shared.store((done as f64 / total as f64 * 100.0) as u8, Ordering::Relaxed)
        };
        let engine = engine.clone().cancel_on(cancelled.clone()).on_progress(report);
        let job = Job { engine, cancelled: cancelled.clone() };
        let thread = thread::Builder::new().stack_size(STACK_BYTES).spawn(move || work(&job))?;
        Ok(Self { key, thread, cancelled, percent })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Question 1 never ends by itself.
    fn ask(background: &mut Background<u8, u8>, question: u8) {
        let work = move |job: &Job| {
            while question == 1 && !job.is_cancelled() {
                thread::yield_now();
            }
            Ok(question)
        };
        background.want(&Engine::default(), Some((question, work))).unwrap();
    }

    #[test]
    fn a_new_question_cancels_the_old_one_whose_answer_never_shows() {
        let mut background = Background::default();
        ask(&mut background, 1);
        while background.is_busy() {
            assert!(background.latest().is_none());
            ask(&mut background, 2);
        }
        assert_eq!(background.ready(), Some(&2));
    }
}
