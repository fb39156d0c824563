//! A wait for a server, kept for the last row, since a line on stderr would spoil the screen.

use std::sync::Mutex;
use std::time::Instant;

/// When the latest pause ends, and what was said of it.
static LATEST: Mutex<Option<(Instant, String)>> = Mutex::new(None);

pub fn listen() {
    ckpt::on_pause(|message, length| {
        if let Ok(mut latest) = LATEST.lock() {
            *latest = Some((Instant::now() + length, message.to_owned()));
        }
    });
}

pub fn current() -> Option<String> {
    let (end, message) = LATEST.lock().ok()?.clone()?;
    (Instant::now() < end).then_some(message)
}
