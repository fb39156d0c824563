//! Names that differ only in case, which most disks of macOS and Windows take for one.

use std::path::Path;

use foldhash::HashMap;

use super::output::{PARTIAL, exists, nearest_existing};
use super::sys::Stat;
use crate::error::{Error, Result};

/// Fails if two of `names` would be one file in `folder`, which need not exist yet.
pub fn require_distinct(folder: &Path, names: &[&str]) -> Result<()> {
    match twins(names) {
        Some([first, second]) if is_ignored_in(folder) => {
            let message = format!("{first} and {second} are one name on this disk");
            Err(Error::invalid(message)
                .in_file(folder.display())
                .with_help("rename one of them, or write to a disk that tells case apart"))
        }
        _ => Ok(()),
    }
}

/// Whether two paths differ at most in case, and lead to one file.
pub fn are_one_name(first: &Path, second: &Path) -> bool {
    let folded = |path: &Path| path.to_string_lossy().to_lowercase();
    let inode = |path| Stat::unfollowed(path).ok().map(|stat| stat.inode);
    folded(first) == folded(second) && inode(first).is_some_and(|it| Some(it) == inode(second))
}

fn twins<'a>(names: &[&'a str]) -> Option<[&'a str; 2]> {
    let mut seen = HashMap::default();
    names.iter().find_map(|&name| Some([seen.insert(name.to_lowercase(), name)?, name]))
}

/// It is found by trying, since it can differ from one folder to the next.
fn is_ignored_in(folder: &Path) -> bool {
    let Ok(folder) = std::path::absolute(folder) else { return false };
    tempfile::TempDir::with_prefix_in(PARTIAL, nearest_existing(&folder)).is_ok_and(|probe| {
        let name = probe.path().file_name().unwrap_or_default();
        exists(&probe.path().with_file_name(name.to_ascii_uppercase()))
    })
}
