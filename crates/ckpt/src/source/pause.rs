//! Telling the program that a request is waiting to be tried again. The library never prints.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::lock;

type Listener = dyn Fn(&str, Duration) + Send + Sync;

static LISTENER: Mutex<Option<Arc<Listener>>> = Mutex::new(None);

/// Has `listener` called with a message and a length, as each long pause for a server begins.
///
/// It takes the place of any earlier one. It runs on the network's threads, and must not block.
pub fn on_pause(listener: impl Fn(&str, Duration) + Send + Sync + 'static) {
    *lock(&LISTENER) = Some(Arc::new(listener));
}

#[cfg(feature = "remote")]
pub(super) fn announce(cause: &str, pause: Duration) {
    let listener = lock(&LISTENER).clone();
    if let Some(listener) = listener {
        listener(&format!("{cause}; waiting {:.0} s to try again", pause.as_secs_f64()), pause);
    }
}
