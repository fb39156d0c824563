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
/// How many files a checkpoint keeps open within another program. `select` fails on a descriptor
/// past 1,023, so ours must not push that program's sockets there.
const FILES_AS_A_GUEST: u64 = 64;
const FILES_AS_THE_OWNER: u64 = 4096;
const MAX_WAITS: u32 = 200;
const PAUSE: Duration = Duration::from_millis(5);

static OPEN: AtomicU64 = AtomicU64::new(0);
/// As of the last file that was opened, since a program can change its limit.
static BUDGET: AtomicU64 = AtomicU64::new(u64::MAX);
static FILES_IN_A_POOL: AtomicU64 = AtomicU64::new(FILES_AS_A_GUEST);

/// Lets a checkpoint keep the files of thousands of ranks open. It raises the process's limit, so
/// only a program may call it, and it is quickest before there are threads.
pub fn keep_many_files_open() {
    sys::prepare_for_open_files(FILES_AS_THE_OWNER * SHARE_OF_LIMIT, FILES_AS_THE_OWNER);
    FILES_IN_A_POOL.store(FILES_AS_THE_OWNER, Relaxed);
}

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

/// Whether a checkpoint must close the `pooled` files that it keeps in case they are read again.
pub fn are_too_many(pooled: usize) -> bool {
    pooled as u64 > FILES_IN_A_POOL.load(Relaxed) || OPEN.load(Relaxed) > BUDGET.load(Relaxed)
}
