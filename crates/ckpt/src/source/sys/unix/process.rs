//! This process, and the others on its machine.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::io::{Errno, fcntl_dupfd_cloexec};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub fn host_name() -> Option<String> {
    rustix::system::uname().nodename().to_str().ok().map(str::to_owned)
}

pub fn open_file_limit() -> Option<u64> {
    getrlimit(Resource::Nofile).current
}

/// Raises the limit on open files towards `limit`, and makes room for `expected` of them.
/// Either may be refused, which only costs speed.
pub fn prepare_for_open_files(limit: u64, expected: u64) {
    let now = getrlimit(Resource::Nofile);
    let allowed = now.maximum.map_or(limit, |maximum| maximum.min(limit));
    if now.current.is_some_and(|current| current < allowed) {
        let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(allowed), ..now });
    }
    // Once there are threads, Linux waits for milliseconds each time that it doubles the table.
    let _ = fcntl_dupfd_cloexec(io::stderr(), expected.min(allowed).saturating_sub(1) as i32);
}

pub fn is_over_open_file_limit(error: &io::Error) -> bool {
    Errno::from_io_error(error) == Some(Errno::MFILE)
}

/// The files under `folder`, which has no links in it, that a process has open for writing. This
/// sees only the user's own processes, and only where there is a `/proc`.
pub fn files_being_written(folder: &Path) -> Vec<PathBuf> {
    let entries = |path: PathBuf| fs::read_dir(path).into_iter().flatten().flatten();
    let descriptors =
        entries("/proc".into()).flat_map(|process| entries(process.path().join("fd")));
    let written = |descriptor: fs::DirEntry| {
        let path = fs::read_link(descriptor.path()).ok().filter(|it| it.starts_with(folder))?;
        // The link's own mode says how the file was opened.
        (descriptor.metadata().ok()?.mode() & 0o200 != 0).then_some(path)
    };
    descriptors.filter_map(written).collect()
}
