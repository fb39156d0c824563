//! This process, and the others on its machine.

use std::io;
use std::path::{Path, PathBuf};

use winapi_util::sysinfo::{ComputerNameKind, get_computer_name};

pub fn host_name() -> Option<String> {
    get_computer_name(ComputerNameKind::PhysicalDnsHostname).ok()?.into_string().ok()
}

/// A process may have millions of handles.
pub fn open_file_limit() -> Option<u64> {
    None
}

pub fn prepare_for_open_files(_: u64, _: u64) {}

pub fn is_over_open_file_limit(_: &io::Error) -> bool {
    false
}

/// They cannot be listed. But Windows refuses to rename a folder that has an open file in it.
pub fn files_being_written(_: &Path) -> Vec<PathBuf> {
    Vec::new()
}
