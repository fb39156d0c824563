use std::fmt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use super::archive::Archive;
use super::local::Disk;
#[cfg(feature = "remote")]
use super::remote::locate;
use super::{Kind, Span, Store, name, sys, url};
use crate::error::{Error, Result};
use crate::text::natural_order;

/// A path in a store. It is all that a layout needs in order to find and open files.
#[derive(Clone)]
pub struct Location {
    store: Arc<dyn Store>,
    /// Empty for the current folder, so that its files are named with no `./`. On every system it
    /// has `/` between its parts, as the names in an index, an archive or a URL have.
    path: PathBuf,
}

/// The names in a folder, in natural order.
#[derive(Clone, Default)]
pub struct Listing {
    pub files: Vec<String>,
    pub folders: Vec<String>,
}

impl Listing {
    pub fn has_file(&self, name: &str) -> bool {
        self.files.iter().any(|file| file == name)
    }

    pub fn has_folder(&self, name: &str) -> bool {
        self.folders.iter().any(|folder| folder == name)
    }
}

impl Location {
    pub fn local(path: &Path) -> Self {
        let path = path.components().filter(|part| *part != Component::CurDir).collect();
        Self { store: Arc::new(Disk::default()), path: sys::with_slashes(path) }
    }

    /// A URL or a local path. Nothing is asked of a server yet.
    pub fn parse(path: &Path) -> Result<Self> {
        let path = &sys::with_slashes(path.to_owned());
        let Some((scheme, rest)) = url::split(path) else { return Ok(Self::local(path)) };
        let found = locate(scheme, rest).map_err(|error| error.in_file(url::display_path(path)));
        found.map(|(store, path)| Self { store, path: sys::with_slashes(path) })
    }

    pub fn is_remote(&self) -> bool {
        url::split(&self.path).is_some()
    }

    /// The same path as a folder, if `file`, which is what lies here, is an archive.
    pub fn as_archive(&self, file: &Span) -> Result<Option<Self>> {
        let archive =
            Archive::open(&self.store, &self.path, file).map_err(|it| it.in_file(self))?;
        Ok(archive.map(|archive| Self { store: Arc::new(archive), path: self.path.clone() }))
    }

    pub fn is_in_an_archive(&self) -> bool {
        self.store.is_in_an_archive(&self.path)
    }

    pub fn pinned_url(&self) -> Option<String> {
        self.store.pinned_url(&self.path)
    }

    /// What `work` gives, unless a server failed it on the way. To code that tries one reading and
    /// then another, a file that cannot be fetched looks like one that is missing or damaged.
    pub fn unless_cut_off<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let before = self.store.last_failure();
        let result = work();
        match self.store.last_failure() {
            Some(failure) if Some(&failure) != before.as_ref() => Err(failure.1),
            _ => result,
        }
    }

    fn at(&self, path: PathBuf) -> Self {
        Self { store: self.store.clone(), path: sys::with_slashes(path) }
    }

    pub fn path(&self) -> &Path {
        if self.path.as_os_str().is_empty() { Path::new(".") } else { &self.path }
    }

    /// The last part of the path.
    pub fn name(&self) -> String {
        name::to_text(self.path.file_name().unwrap_or_default())
    }

    /// The path from `folder`, if this was reached from there.
    pub fn relative_to(&self, folder: &Self) -> Option<String> {
        self.path.strip_prefix(&folder.path).ok().map(name::to_text)
    }

    /// A name that is ours, or that came from listing this folder.
    pub fn join(&self, name: &str) -> Self {
        match self.is_remote() {
            true => self.at(self.path.join(name)),
            false => self.at(self.path.join(name::to_path(name))),
        }
    }

    /// A name read from a file, which must not lead out of this folder.
    ///
    /// Only the spelling is checked. A link in the folder is the user's own doing, and the
    /// Hugging Face cache is made of links that lead out.
    pub fn join_untrusted(&self, name: &str) -> Result<Self> {
        let stays_inside = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        if name.is_empty() || !Path::new(name).components().all(stays_inside) {
            return Err(Error::damaged(format!("the file name {name:?} leads outside its folder"))
                .with_help("put the file in the folder, or a link to it, and name that"));
        }
        Ok(self.join(name))
    }

    /// The folder that this is in. A link to a file is in the folder of the link.
    pub fn parent(&self) -> Self {
        match self.path.file_name().and(self.path.parent()) {
            Some(parent) => self.at(parent.to_owned()),
            None => self.join(".."),
        }
    }

    pub fn kind(&self) -> Result<Option<Kind>> {
        self.store.kind(self.path()).map_err(|error| error.in_file(self))
    }

    pub fn is_file(&self) -> bool {
        matches!(self.kind(), Ok(Some(Kind::File)))
    }

    pub fn is_folder(&self) -> bool {
        matches!(self.kind(), Ok(Some(Kind::Folder)))
    }

    /// The path with links resolved, if it exists.
    pub fn canonical(&self) -> Option<PathBuf> {
        self.store.canonical(self.path())
    }

    pub fn list(&self) -> Result<Listing> {
        let mut entries = self.store.list(self.path()).map_err(|error| error.in_file(self))?;
        entries.sort_by(|a, b| natural_order(&a.0, &b.0));
        let mut listing = Listing::default();
        for (name, kind) in entries {
            if kind == Kind::File { &mut listing.files } else { &mut listing.folders }.push(name);
        }
        Ok(listing)
    }

    pub fn open(&self) -> Result<Span> {
        self.store.open(self.path()).map(Span::whole).map_err(|error| error.in_file(self))
    }

    /// The one line in a file that points at something, such as DeepSpeed's `latest`.
    pub fn read_line(&self) -> Result<String> {
        let bytes = self.open()?.head(4096)?;
        Ok(String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').trim().to_owned())
    }
}

#[cfg(not(feature = "remote"))]
fn locate(_: &str, _: &str) -> Result<(Arc<dyn Store>, PathBuf)> {
    Err(Error::unsupported("this build of ckpt opens only local paths")
        .with_help("download the checkpoint, or build ckpt with the feature `remote`"))
}

impl fmt::Display for Location {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path().display().fmt(formatter)
    }
}
