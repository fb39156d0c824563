//! Letting a read that waits for a server see that the work it is part of has been cancelled.
//!
//! A source outlives any one piece of work, so the flag goes with the thread and not with it.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

thread_local! {
    static FLAG: RefCell<Option<Arc<AtomicBool>>> = const { RefCell::new(None) };
}

/// While this lives, waits on its thread end when the flag is set.
#[must_use]
pub struct Watch {
    outer: Option<Arc<AtomicBool>>,
}

impl Watch {
    pub fn on(flag: &Arc<AtomicBool>) -> Self {
        Self { outer: FLAG.replace(Some(flag.clone())) }
    }

    /// For work that must be seen through, whatever the thread was watching.
    #[cfg(feature = "remote")]
    pub fn uninterruptible() -> Self {
        Self { outer: FLAG.take() }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        FLAG.set(self.outer.take());
    }
}

pub(super) fn is_requested() -> bool {
    use std::sync::atomic::Ordering::Relaxed;
    FLAG.with_borrow(|flag| flag.as_ref().is_some_and(|flag| flag.load(Relaxed)))
}
