//! An archive as a folder, whose files are read where they lie in it.
//!
//! `model.nemo/model_weights/.metadata` is a path like any other, on a disk or behind a URL.

mod compressed;
mod tar;
mod zip;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use super::{Kind, Source, Span, Store, name};
use crate::error::{Error, Result};

/// Each takes a file, and gives its members if it is an archive of that kind.
type Lister = fn(&Span) -> Result<Option<Members>>;
/// A folder has no content.
type Members = Vec<(PathBuf, Option<Content>)>;

#[derive(Clone)]
enum Content {
    Bytes(Span),
    /// A symbolic link. It is followed only to another member, as in a cache of Hugging Face's.
    Link(Arc<Path>),
}

const LISTERS: &[Lister] = &[zip::members, compressed::members, tar::members];
/// Deeper than any checkpoint, and a bound on the folders that one name can ask for.
const MAX_DEPTH: usize = 32;
const MAX_LINKS_IN_A_ROW: usize = 8;
/// Where macOS puts the files that it adds to a zip archive.
const FINDERS_FOLDER: &str = "__MACOSX";

/// The store that the archive is in, with a folder in the archive's place.
pub struct Archive {
    outer: Arc<dyn Store>,
    path: PathBuf,
    root: Folder,
}

#[derive(Default)]
struct Folder {
    files: BTreeMap<String, Content>,
    folders: BTreeMap<String, Folder>,
}

impl Folder {
    /// The folder that `names` lead to, which is made if it is not there.
    fn made(&mut self, names: &[String]) -> &mut Self {
        names.iter().fold(self, |folder, name| folder.folders.entry(name.clone()).or_default())
    }
}

enum AtPath<'a> {
    File(&'a Content),
    Folder(&'a Folder),
    Nothing,
    Outside,
}

impl Archive {
    /// `None` if `file`, which is at `path` in `outer`, is no archive.
    pub fn open(outer: &Arc<dyn Store>, path: &Path, file: &Span) -> Result<Option<Self>> {
        let Some(members) = LISTERS.iter().find_map(|list| list(file).transpose()) else {
            return Ok(None);
        };
        let mut root = Folder::default();
        for (member, content) in members? {
            let names = names_along(&member)?;
            let Some((last, folders)) = names.split_last() else { continue };
            match content {
                None if names[0] == FINDERS_FOLDER => {}
                None => _ = root.made(&names),
                Some(Content::Bytes(bytes)) if is_finders(last, &bytes)? => {}
                // Of two with one name, unpacking leaves the later.
                Some(content) => _ = root.made(folders).files.insert(last.clone(), content),
            }
        }
        Ok(Some(Self { outer: outer.clone(), path: path.to_owned(), root }))
    }

    fn find(&self, path: &Path) -> AtPath<'_> {
        let Ok(inside) = path.strip_prefix(&self.path) else { return AtPath::Outside };
        inside.iter().map(name::to_text).fold(AtPath::Folder(&self.root), |found, name| {
            let AtPath::Folder(folder) = found else { return AtPath::Nothing };
            let file = || folder.files.get(&name).map(AtPath::File);
            folder.folders.get(&name).map(AtPath::Folder).or_else(file).unwrap_or(AtPath::Nothing)
        })
    }

    /// The bytes of the member at `path`, which has `content`.
    fn follow<'a>(&'a self, path: &Path, mut content: &'a Content) -> Result<&'a Span> {
        let mut path = path.to_owned();
        for _ in 0..MAX_LINKS_IN_A_ROW {
            let target = match content {
                Content::Bytes(bytes) => return Ok(bytes),
                Content::Link(target) => target,
            };
            path.pop();
            for part in target.components() {
                match part {
                    Component::ParentDir => _ = path.pop(),
                    Component::CurDir => {}
                    part => path.push(part),
                }
            }
            let AtPath::File(linked) = self.find(&path) else {
                let message = format!("it links to {target:?}, which is no file of the archive");
                return Err(Error::missing_file(message).with_help("pack it again with `tar -h`"));
            };
            content = linked;
        }
        Err(Error::damaged("its links lead in a circle"))
    }
}

/// Whether macOS added it. The twin that it gives each file has that file's extension.
fn is_finders(name: &str, bytes: &Span) -> Result<bool> {
    Ok(name.starts_with("._") && bytes.head(4)? == b"\0\x05\x16\x07"
        || name == ".DS_Store" && bytes.head(8)? == b"\0\0\0\x01Bud1")
}

fn names_along(member: &Path) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for part in member.components() {
        match part {
            Component::Normal(name) if names.len() < MAX_DEPTH => names.push(name::to_text(name)),
            Component::CurDir | Component::RootDir => {}
            _ => {
                return Err(Error::damaged(format!(
                    "its member {member:?} leads outside it, or is more than {MAX_DEPTH} folders deep"
                )));
            }
        }
    }
    Ok(names)
}

impl Store for Archive {
    fn kind(&self, path: &Path) -> Result<Option<Kind>> {
        match self.find(path) {
            AtPath::File(_) => Ok(Some(Kind::File)),
            AtPath::Folder(_) => Ok(Some(Kind::Folder)),
            AtPath::Nothing => Ok(None),
            AtPath::Outside => self.outer.kind(path),
        }
    }

    fn list(&self, path: &Path) -> Result<Vec<(String, Kind)>> {
        match self.find(path) {
            AtPath::Folder(Folder { files, folders }) => {
                let files = files.keys().map(|name| (name.clone(), Kind::File));
                Ok(files.chain(folders.keys().map(|name| (name.clone(), Kind::Folder))).collect())
            }
            AtPath::Outside => self.outer.list(path),
            _ => Err(Error::missing_file("the archive has no such folder")),
        }
    }

    fn open(&self, path: &Path) -> Result<Arc<dyn Source>> {
        match self.find(path) {
            AtPath::File(content) => {
                let bytes = self.follow(path, content)?.clone();
                Ok(Arc::new(ArchivedFile { name: path.display().to_string(), bytes }))
            }
            AtPath::Outside => self.outer.open(path),
            _ => Err(Error::missing_file("the archive has no such file")),
        }
    }

    fn canonical(&self, path: &Path) -> Option<PathBuf> {
        match self.find(path) {
            AtPath::Nothing => None,
            AtPath::Outside => self.outer.canonical(path),
            _ => Some(self.outer.canonical(&self.path)?.join(path.strip_prefix(&self.path).ok()?)),
        }
    }

    fn is_in_an_archive(&self, path: &Path) -> bool {
        path.starts_with(&self.path)
    }

    fn pinned_url(&self, path: &Path) -> Option<String> {
        self.outer.pinned_url(path)
    }

    fn last_failure(&self) -> Option<(u64, Error)> {
        self.outer.last_failure()
    }
}

struct ArchivedFile {
    name: String,
    bytes: Span,
}

impl Source for ArchivedFile {
    fn file(&self) -> &str {
        &self.name
    }

    fn len(&self) -> u64 {
        self.bytes.len()
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.bytes.read_at(offset, buffer)
    }

    fn expect(&self, range: Range<u64>) {
        self.bytes.expect(range.start, range.end - range.start);
    }

    fn is_sequential(&self) -> bool {
        self.bytes.is_sequential()
    }

    fn compressed_len(&self) -> Option<u64> {
        self.bytes.source.compressed_len()
    }

    fn verify(&self) -> Result<()> {
        self.bytes.verify()
    }

    /// In a copy, which is a file of its own.
    fn is_writable(&self) -> bool {
        self.bytes.is_writable()
    }

    fn revision(&self) -> Option<String> {
        self.bytes.revision()
    }

    fn require_current(&self) -> Result<()> {
        self.bytes.require_current()
    }

    fn require_unchanged(&self) -> Result<()> {
        self.bytes.require_unchanged()
    }
}
