//! Removing a user's files: seeing exactly what is there, and taking that and nothing else.
//!
//! Nothing here follows a link. What is removed first moves into a hidden folder, with one rename.
//! So whenever the process dies, each save is whole or gone, and the next removal clears up.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use foldhash::{HashMap, HashSet};

use super::output::{PARTIAL, folder_of, unless_gone};
use super::sys::{self, FolderLock, Identity, Inode, Stat, sync_path};
use super::{journal, ledger, local};
use crate::error::{Error, ErrorKind, Result};

/// Nothing in this folder is needed.
const BIN: &str = ".ckpt-pruned";

/// A file, a link, or a folder with all that is in it, at one moment.
#[derive(Clone, PartialEq)]
pub struct Tree {
    root: PathBuf,
    /// In the order of their paths, so the root is first.
    nodes: Vec<TreeNode>,
}

#[derive(Clone, PartialEq)]
struct TreeNode {
    path: PathBuf,
    kind: NodeKind,
    inode: Inode,
}

#[derive(Clone, PartialEq)]
enum NodeKind {
    Folder,
    Link,
    File { identity: Identity, written: SystemTime },
}

impl TreeNode {
    fn new(path: PathBuf, stat: &Stat) -> Self {
        let metadata = &stat.metadata;
        let kind = if metadata.is_dir() {
            NodeKind::Folder
        } else if metadata.is_symlink() {
            NodeKind::Link
        } else {
            let written = metadata.modified().unwrap_or(SystemTime::UNIX_EPOCH);
            NodeKind::File { identity: stat.identity(), written }
        };
        Self { path, kind, inode: stat.inode }
    }
}

impl Tree {
    pub fn at(root: &Path) -> Result<Self> {
        let mut nodes = Vec::new();
        let mut waiting = vec![root.to_owned()];
        while let Some(path) = waiting.pop() {
            let failed = |error| Error::io(error).in_file(path.display());
            let stat = Stat::unfollowed(&path).map_err(failed)?;
            if stat.metadata.is_dir() {
                for entry in fs::read_dir(&path).map_err(failed)? {
                    waiting.push(entry.map_err(failed)?.path());
                }
            }
            nodes.push(TreeNode::new(path, &stat));
        }
        nodes.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(Self { root: root.to_owned(), nodes })
    }

    pub fn is_a_link(&self) -> bool {
        self.nodes[0].kind == NodeKind::Link
    }

    fn files(&self) -> impl Iterator<Item = (&TreeNode, u64, SystemTime)> {
        self.nodes.iter().filter_map(|node| match node.kind {
            NodeKind::File { identity, written } => Some((node, identity.len, written)),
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

    /// When its largest file was last written to.
    pub fn largest_written(&self) -> Option<SystemTime> {
        self.files().map(|(_, len, written)| (len, written)).max().map(|(_, written)| written)
    }

    /// The names of all that is in it, at any depth.
    pub fn names_inside(&self) -> impl Iterator<Item = &str> {
        self.nodes[1..].iter().filter_map(|node| node.path.file_name()?.to_str())
    }

    /// Whether a part of it is on another device than the folder that it is in.
    pub fn has_a_mount(&self) -> bool {
        let home = Stat::at(folder_of(&self.root)).map(|home| home.inode.device).ok();
        let mut folders = self.nodes.iter().filter(|node| node.kind == NodeKind::Folder);
        folders.any(|node| Some(node.inode.device) != home)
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
        let hops = |node: &TreeNode| std::iter::successors(next(&node.path), next).take(MAX_HOPS);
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

fn place_of(path: &Path) -> PathBuf {
    let resolved = match path.file_name() {
        Some(name) => fs::canonicalize(folder_of(path)).map(|folder| folder.join(name)),
        None => fs::canonicalize(path),
    };
    resolved.unwrap_or_else(|_| path.to_owned())
}

/// Counts the bytes that removals free. A file with several names frees its own with the last.
#[derive(Default)]
pub struct Tally(HashMap<Inode, u64>);

impl Tally {
    pub fn add(&mut self, tree: &Tree) -> u64 {
        let mut freed = 0u64;
        for (node, len, _) in tree.files() {
            let names = Stat::unfollowed(&node.path).map_or(1, |file| file.links);
            let removed = self.0.entry(node.inode).or_default();
            *removed += 1;
            if *removed == names {
                freed = freed.saturating_add(len);
            }
        }
        freed
    }
}

/// The files under a folder that a process has open for writing, as far as the system tells.
pub struct Writers(HashSet<Inode>);

impl Writers {
    pub fn under(folder: &Path) -> Self {
        let folder = fs::canonicalize(folder).unwrap_or_else(|_| folder.to_owned());
        let paths = sys::files_being_written(&folder);
        Self(paths.iter().filter_map(|path| Some(Stat::unfollowed(path).ok()?.inode)).collect())
    }

    pub fn are_in(&self, tree: &Tree) -> bool {
        tree.files().any(|(node, ..)| self.0.contains(&node.inode))
    }
}

/// The right to remove things from one folder, which one process has at a time.
pub struct Remover {
    folder: PathBuf,
    _lock: FolderLock,
}

impl Remover {
    /// This also clears up after one that was killed.
    pub fn new(folder: &Path) -> Result<Self> {
        // Some network file systems have no locks. Each removal looks again at what it keeps.
        let Some(lock) = sys::lock_folder(folder).map_err(|error| failed(error, folder))? else {
            let error = Error::new(ErrorKind::UnfinishedEdit, "another process is pruning it");
            return Err(error.in_file(folder.display()).with_help("wait until it has finished"));
        };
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
        let home = folder_of(path);
        let name = path.file_name().unwrap_or_default();
        local::make_way_for_rename();
        // The run's own folder may be a link, since the user named it. A save's may not become one.
        match home == self.folder {
            true => sys::rename(&home.join(name), to),
            false => sys::rename_unfollowed(home, name, to),
        }
    }

    fn empty_bin(&self) -> Result<()> {
        let bin = self.folder.join(BIN);
        unless_gone(fs::remove_dir_all(&bin)).map_err(|error| failed(error, &bin))
    }
}

fn failed(error: std::io::Error, path: &Path) -> Error {
    Error::new(ErrorKind::Io, format!("cannot remove: {error}")).in_file(path.display())
}
