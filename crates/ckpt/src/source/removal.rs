//! Removing a user's files: seeing exactly what is there, and taking that and nothing else.
//!
//! Nothing here follows a link. What is removed first moves into a hidden folder, with one rename.
//! So whenever the process dies, each save is whole or gone, and the next removal clears up.

use std::fs::{self, File, Metadata, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use foldhash::{HashMap, HashSet};
use rustix::fs::{CWD, Mode, OFlags};

use super::local::Identity;
use super::output::{PARTIAL, sync_path, unless_gone};
use super::{journal, ledger};
use crate::error::{Error, ErrorKind, Result};

/// Nothing in this folder is needed.
const BIN: &str = ".ckpt-pruned";

/// A file, a link, or a folder with all that is in it, at one moment.
#[derive(Clone, PartialEq)]
pub struct Tree {
    root: PathBuf,
    /// In the order of their paths, so the root is first.
    nodes: Vec<Node>,
}

#[derive(Clone, PartialEq)]
struct Node {
    path: PathBuf,
    kind: NodeKind,
    /// The device, and the number on it.
    inode: (u64, u64),
}

#[derive(Clone, PartialEq)]
enum NodeKind {
    Folder,
    Link,
    File { identity: Identity, len: u64, written: SystemTime },
}

impl Node {
    fn new(path: PathBuf, metadata: &Metadata) -> Self {
        let kind = if metadata.is_dir() {
            NodeKind::Folder
        } else if metadata.is_symlink() {
            NodeKind::Link
        } else {
            let written = metadata.modified().unwrap_or(SystemTime::UNIX_EPOCH);
            NodeKind::File { identity: Identity::of(metadata), len: metadata.len(), written }
        };
        Self { path, kind, inode: (metadata.dev(), metadata.ino()) }
    }
}

impl Tree {
    pub fn at(root: &Path) -> Result<Self> {
        let (mut nodes, mut waiting) = (Vec::new(), vec![root.to_owned()]);
        while let Some(path) = waiting.pop() {
            let failed = |error| Error::io(error).in_file(path.display());
            let metadata = fs::symlink_metadata(&path).map_err(failed)?;
            if metadata.is_dir() {
                for entry in fs::read_dir(&path).map_err(failed)? {
                    waiting.push(entry.map_err(failed)?.path());
                }
            }
            nodes.push(Node::new(path, &metadata));
        }
        nodes.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(Self { root: root.to_owned(), nodes })
    }

    pub fn is_a_link(&self) -> bool {
        self.nodes[0].kind == NodeKind::Link
    }

    fn files(&self) -> impl Iterator<Item = (&Node, u64, SystemTime)> {
        self.nodes.iter().filter_map(|node| match node.kind {
            NodeKind::File { len, written, .. } => Some((node, len, written)),
            _ => None,
        })
    }

    /// The sum of its files' sizes.
    pub fn bytes(&self) -> u64 {
        self.files().map(|(_, len, _)| len).fold(0, u64::saturating_add)
    }

    /// When a file of it was last written to.
    pub fn last_written(&self) -> Option<SystemTime> {
        self.files().map(|(.., written)| written).max()
    }

    /// Whether a part of it is on another device than the folder that it is in.
    pub fn has_a_mount(&self) -> bool {
        let home = fs::metadata(folder_of(&self.root)).map(|home| home.dev()).ok();
        let mut folders = self.nodes.iter().filter(|node| node.kind == NodeKind::Folder);
        folders.any(|node| Some(node.inode.0) != home)
    }

    /// Whether an edit or a conversion of ours has begun in it, and not ended.
    pub fn has_unfinished_work(&self) -> bool {
        let mut names = self.nodes.iter().filter_map(|node| node.path.file_name()?.to_str());
        names.any(|name| [journal::NAME, ledger::NAME].contains(&name) || name.starts_with(PARTIAL))
    }

    /// Its links, each with the places that it leads through. Those are resolved but for their last
    /// part, which may be a further link.
    pub fn links(&self) -> Vec<(&Path, Vec<PathBuf>)> {
        const MAX_HOPS: usize = 40;
        let next =
            |link: &PathBuf| Some(place_of(&folder_of(link).join(fs::read_link(link).ok()?)));
        let links = self.nodes.iter().filter(|node| node.kind == NodeKind::Link);
        let hops = |node: &Node| std::iter::successors(next(&node.path), next).take(MAX_HOPS);
        links.map(|node| (&*node.path, hops(node).collect())).collect()
    }

    /// Whether `place`, as [`Self::links`] spells one, is this or is in it.
    pub fn holds(&self, place: &Path) -> bool {
        place.starts_with(place_of(&self.root))
    }

    /// Whether it is still just as it was seen.
    pub fn is_current(&self) -> bool {
        Self::at(&self.root).is_ok_and(|now| now == *self)
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| *parent != "").unwrap_or(Path::new("."))
}

fn place_of(path: &Path) -> PathBuf {
    let resolved = match path.file_name() {
        Some(name) => fs::canonicalize(folder_of(path)).map(|folder| folder.join(name)),
        None => fs::canonicalize(path),
    };
    resolved.unwrap_or_else(|_| path.to_owned())
}

/// Counts the bytes that removals free. A file with several names frees its own with the last.
#[derive(Default)]
pub struct Tally(HashMap<(u64, u64), u64>);

impl Tally {
    pub fn add(&mut self, tree: &Tree) -> u64 {
        let mut freed = 0u64;
        for (node, len, _) in tree.files() {
            let names = fs::symlink_metadata(&node.path).map_or(1, |file| file.nlink());
            let removed = self.0.entry(node.inode).or_default();
            *removed += 1;
            if *removed == names {
                freed = freed.saturating_add(len);
            }
        }
        freed
    }
}

/// The files under a folder that a process has open for writing. This sees only the user's own
/// processes on this machine, and only where there is a `/proc`.
pub struct Writers(HashSet<(u64, u64)>);

impl Writers {
    pub fn under(folder: &Path) -> Self {
        let folder = fs::canonicalize(folder).unwrap_or_else(|_| folder.to_owned());
        let entries = |path: PathBuf| fs::read_dir(path).into_iter().flatten().flatten();
        let descriptors =
            entries("/proc".into()).flat_map(|process| entries(process.path().join("fd")));
        let written = |descriptor: fs::DirEntry| {
            let path = fs::read_link(descriptor.path()).ok()?;
            // The link's own mode says how the file was opened.
            if !path.starts_with(&folder) || descriptor.metadata().ok()?.mode() & 0o200 == 0 {
                return None;
            }
            fs::symlink_metadata(path).map(|file| (file.dev(), file.ino())).ok()
        };
        Self(descriptors.filter_map(written).collect())
    }

    pub fn are_in(&self, tree: &Tree) -> bool {
        tree.files().any(|(node, ..)| self.0.contains(&node.inode))
    }
}

/// The right to remove things from one folder, which one process has at a time.
pub struct Remover {
    folder: PathBuf,
    _lock: File,
}

impl Remover {
    /// This also clears up after one that was killed.
    pub fn new(folder: &Path) -> Result<Self> {
        let lock = File::open(folder).map_err(|error| failed(error, folder))?;
        // Some network file systems have no locks. Each removal looks again at what it keeps.
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            let error = Error::new(ErrorKind::UnfinishedEdit, "another process is pruning it");
            return Err(error.in_file(folder.display()).with_help("wait until it has finished"));
        }
        let remover = Self { folder: folder.to_owned(), _lock: lock };
        remover.empty_bin().map(|()| remover)
    }

    /// Removes `trees`, which lie in the folder or in one of its subfolders.
    pub fn remove(&self, trees: &[Tree]) -> Result<()> {
        let bin = self.folder.join(BIN);
        fs::create_dir(&bin).map_err(|error| failed(error, &bin))?;
        let moved = trees.iter().enumerate().try_for_each(|(at, tree)| {
            self.take(&tree.root, &bin.join(at.to_string()))
                .map_err(|error| failed(error, &tree.root))
        });
        // Else a crash could bring back the name, with half of the files.
        let synced = sync_path(&self.folder).map_err(|error| failed(error, &self.folder));
        let emptied = self.empty_bin();
        moved.and(synced).and(emptied)
    }

    fn take(&self, path: &Path, to: &Path) -> std::io::Result<()> {
        let (home, name) = (folder_of(path), path.file_name().unwrap_or_default());
        // The run's own folder may be a link, since the user named it. A save's may not become one.
        let flags = if home == self.folder { OFlags::empty() } else { OFlags::NOFOLLOW };
        let home =
            rustix::fs::open(home, flags | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        Ok(rustix::fs::renameat(home, name, CWD, to)?)
    }

    fn empty_bin(&self) -> Result<()> {
        let bin = self.folder.join(BIN);
        unless_gone(fs::remove_dir_all(&bin)).map_err(|error| failed(error, &bin))
    }
}

fn failed(error: std::io::Error, path: &Path) -> Error {
    Error::new(ErrorKind::Io, format!("cannot remove: {error}")).in_file(path.display())
}
