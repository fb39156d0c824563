//! Staying within the process's limit on open files, however many checkpoints it has open.

use std::fs::File;
use std::io;
use std::ops::Deref;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::sys;

/// The rest of the limit is for outputs, sockets and the program that we are a part of.
const SHARE_OF_LIMIT: u64 = 4;
const MAX_WAITS: u32 = 200;
const PAUSE: Duration = Duration::from_millis(5);

static OPEN: AtomicU64 = AtomicU64::new(0);
/// As of the last file that was opened, since a program can change its limit.
static BUDGET: AtomicU64 = AtomicU64::new(u64::MAX);

/// A file that is open for reading, and counted.
pub struct Handle(File);

impl Handle {
    /// If none can be had, it waits for other threads to end their reads.
    pub fn open(path: &Path, mut make_room: impl FnMut()) -> io::Result<Self> {
        let limit = sys::open_file_limit().unwrap_or(u64::MAX);
        BUDGET.store(limit / SHARE_OF_LIMIT, Relaxed);
        let mut waits = 0;
        let file = loop {
            match File::open(path) {
                Err(error) if sys::is_over_open_file_limit(&error) && waits < MAX_WAITS => {
                    make_room();
                    std::thread::sleep(PAUSE);
                    waits += 1;
                }
                opened => break opened?,
            }
        };
        OPEN.fetch_add(1, Relaxed);
        Ok(Self(file))
    }
}

impl Deref for Handle {
    type Target = File;

    fn deref(&self) -> &File {
        &self.0
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        OPEN.fetch_sub(1, Relaxed);
    }
}

/// Whether files that are open only in case they are read again must be closed.
pub fn are_scarce() -> bool {
    OPEN.load(Relaxed) > BUDGET.load(Relaxed)
}
