//! What is at a remote path. Layouts ask again and again, so each answer is fetched once.

use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, Mutex};

use foldhash::HashMap;

use super::file::{LocalCopy, RemoteFile};
use super::session::Connection;
use super::{Address, Folder, absent, path_of};
use crate::error::{Error, ErrorKind, Result};
use crate::source::local::Disk;
use crate::source::{Kind, Source, Store, lock};

type Answers<T> = Mutex<HashMap<String, Result<Arc<T>>>>;

pub struct Remote {
    root: String,
    /// The key that the user named, and whether with a slash after it.
    named: (String, bool),
    connection: Arc<Connection>,
    folders: Answers<Folder>,
    files: Answers<dyn Source>,
    disk: Disk,
}

/// What a listing says of a key.
enum Sighting {
    Listed(Kind, Option<u64>),
    Absent,
    Unknown,
}

impl Remote {
    pub(super) fn new(Address { root, key, connect }: Address, names_a_folder: bool) -> Self {
        let (folders, files, disk) = Default::default();
        let connection = Arc::new(Connection::new(connect));
        let named = (key, names_a_folder);
        Self { root, named, connection, folders, files, disk }
    }

    /// `None` for a path that has climbed out of the store.
    fn key(&self, path: &Path) -> Option<String> {
        let parts = path.strip_prefix(&self.root).ok()?.components();
        let names = parts.filter(|part| *part != Component::CurDir).map(|part| match part {
            Component::Normal(name) => name.to_str(),
            _ => None,
        });
        Some(names.collect::<Option<Vec<_>>>()?.join("/"))
    }

    fn folder(&self, key: &str) -> Result<Arc<Folder>> {
        remembered(&self.folders, key, || {
            let session = self.connection.session()?;
            let service = session.service.clone();
            let key = key.to_owned();
            session.workers.run(async move { service.list(&key).await.map(Arc::new) })
        })
    }

    fn sight(&self, key: &str) -> Result<Sighting> {
        let (parent, name) = key.rsplit_once('/').unwrap_or(("", key));
        let listing = match self.connection.session()?.service.finds_by_listing() {
            true => Some(self.folder(parent)),
            false => lock(&self.folders).get(parent).cloned().filter(Result::is_ok),
        };
        Ok(match listing {
            None => Sighting::Unknown,
            Some(Err(error)) if error == absent() => Sighting::Absent,
            Some(Err(error)) => return Err(error),
            Some(Ok(_)) if key.is_empty() => Sighting::Listed(Kind::Folder, None),
            Some(Ok(folder)) => match folder.entries.get(name) {
                Some(&(kind, len)) => Sighting::Listed(kind, len),
                None if folder.is_complete => Sighting::Absent,
                None => Sighting::Unknown,
            },
        })
    }

    fn file(&self, key: &str) -> Result<Arc<dyn Source>> {
        remembered(&self.files, key, || {
            let name = path_of(&self.root, key).display().to_string();
            let len = match self.sight(key)? {
                Sighting::Listed(Kind::File, Some(len)) => len,
                Sighting::Listed(Kind::Folder, _) | Sighting::Absent => return Err(absent()),
                _ if key.is_empty() => return Err(absent()),
                _ => return Ok(Arc::new(RemoteFile::probe(&self.connection, name, key)?)),
            };
            let copy = self.connection.session()?.service.local_copy(key);
            Ok(match copy.map(|(path, version)| (self.disk.open(&path), version)) {
                Some((Ok(file), version)) if file.len() == len => {
                    Arc::new(LocalCopy { name, version, file })
                }
                _ => Arc::new(RemoteFile::listed(&self.connection, name, key, len)),
            })
        })
    }

    fn find(&self, key: &str) -> Result<Option<Kind>> {
        let named = &self.named.0;
        let names_a_folder = self.named.1;
        match self.sight(key)? {
            Sighting::Listed(kind, _) => return Ok(Some(kind)),
            Sighting::Absent => return Ok(None),
            Sighting::Unknown if key != named && Path::new(named).starts_with(key) => {
                return Ok(Some(Kind::Folder));
            }
            Sighting::Unknown => {}
        }
        let file = if key == named && names_a_folder { Err(absent()) } else { self.file(key) };
        // A bucket may refuse to say that a file is missing, and may mark a folder with an empty one.
        let may_be_a_folder = file.as_ref().map_or_else(is_an_answer, |file| file.len() == 0);
        // Any other folder is found through the listing that it is in.
        if may_be_a_folder && key == named {
            match self.folder(key) {
                Ok(_) => return Ok(Some(Kind::Folder)),
                Err(error) if !is_an_answer(&error) => return Err(error),
                Err(error) if error != absent() && file.as_ref().err() == Some(&absent()) => {
                    return Err(error);
                }
                Err(_) => {}
            }
        }
        match file {
            Ok(_) => Ok(Some(Kind::File)),
            Err(error) if error == absent() => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Being refused a look is no failure: a link may be signed for one file, and none beside it.
    fn record_unless_refused(&self, path: &Path, error: &Error) {
        if !is_an_answer(error) {
            self.connection.record(&error.clone().in_file(path.display()));
        }
    }
}

impl Store for Remote {
    fn kind(&self, path: &Path) -> Result<Option<Kind>> {
        let found = self.key(path).map_or(Ok(None), |key| self.find(&key));
        found.inspect_err(|error| self.record_unless_refused(path, error))
    }

    fn list(&self, path: &Path) -> Result<Vec<(String, Kind)>> {
        let folder = self.folder(&self.key(path).ok_or_else(absent)?);
        let folder = folder.inspect_err(|error| self.record_unless_refused(path, error))?;
        Ok(folder.entries.iter().map(|(name, (kind, _))| (name.clone(), *kind)).collect())
    }

    fn open(&self, path: &Path) -> Result<Arc<dyn Source>> {
        let file = self.file(&self.key(path).ok_or_else(absent)?);
        file.inspect_err(|error| self.connection.record(&error.clone().in_file(path.display())))
    }

    fn canonical(&self, path: &Path) -> Option<PathBuf> {
        Some(path_of(&self.root, &self.key(path)?))
    }

    fn pinned_url(&self, path: &Path) -> Option<String> {
        let root = self.connection.session().ok()?.service.pinned_root()?;
        Some(path_of(&root, &self.key(path)?).display().to_string())
    }

    fn last_failure(&self) -> Option<(u64, Error)> {
        self.connection.last_failure()
    }
}

/// Whether the server said so, and would say so again.
fn is_an_answer(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::MissingFile | ErrorKind::AccessDenied)
}

fn remembered<T: ?Sized>(
    answers: &Answers<T>,
    key: &str,
    ask: impl FnOnce() -> Result<Arc<T>>,
) -> Result<Arc<T>> {
    if let Some(known) = lock(answers).get(key) {
        return known.clone();
    }
    match ask() {
        Err(error) if !is_an_answer(&error) => Err(error),
        answer => lock(answers).entry(key.to_owned()).or_insert(answer).clone(),
    }
}
