//! The rest of a checkpoint's folder, at any depth: the pickles and the code in it, and what of it
//! was not examined.

use std::collections::VecDeque;
use std::path::PathBuf;

use foldhash::HashSet;
use indexmap::IndexMap;

use super::finding::{FindingKind, Findings};
use crate::engine::Engine;
use crate::error::{Error, ErrorKind, Result, Severity};
use crate::format::{Scan, Vetted, json, vet};
use crate::layout::{FileRole, is_data_file};
use crate::source::Location;
use crate::text::{count, some_of};
use crate::wording::text;

/// The most files and folders to look at. On a server, each takes a request.
const MAX_LOCAL_ENTRIES: usize = 100_000;
const MAX_REMOTE_ENTRIES: usize = 500;
const MAX_NAMED: usize = 5;
/// The keys by which a config has transformers import a module.
const CODE_KEYS: [&str; 2] = ["auto_map", "custom_pipelines"];

/// What was found in the rest of a folder, besides its findings.
#[derive(Default)]
pub struct Rest {
    /// Each file with pickles, by its path.
    pub scans: Vec<(String, Scan)>,
    /// Why a file or a folder could not be read, if the reason says nothing of it.
    pub obstacle: Option<Error>,
}

/// Goes through `root`, but for the files and folders in `known`, which are examined elsewhere.
pub fn examine(
    root: &Location,
    known: impl IntoIterator<Item = Location>,
    findings: &mut Findings,
    engine: &Engine,
) -> Result<Rest> {
    let seen = known.into_iter().filter_map(|location| location.canonical()).collect();
    let mut search =
        FolderSearch { root, seen, findings, passed_over: IndexMap::new(), rest: Rest::default() };
    let files = search.files(engine)?;
    let looks = engine.map(&files, |file| Ok(look_at(file)))?;
    for (file, look) in files.iter().zip(looks) {
        match look {
            Ok(look) => search.take(file, look),
            Err(error) => search.failed(file, error),
        }
    }
    search.mention_code(&files);
    Ok(search.finish())
}

struct Look {
    vetted: Vetted,
    /// For a config that names code to import, the key that does, and what it says.
    code: Option<(&'static str, String)>,
}

fn look_at(file: &Location) -> Result<Look> {
    let bytes = file.open()?;
    let vetted = vet(&bytes)?;
    if !file.name().ends_with("config.json") {
        return Ok(Look { vetted, code: None });
    }
    let code = match json::parse(&bytes) {
        Ok(config) => CODE_KEYS.into_iter().find_map(|key| {
            let named = config.child(key).filter(|named| named.children().next().is_some())?;
            Some((key, named.to_string()))
        }),
        Err(error) if error.is_circumstantial() => return Err(error),
        // No loader gets code from it either.
        Err(_) => None,
    };
    Ok(Look { vetted, code })
}

struct FolderSearch<'a> {
    root: &'a Location,
    /// Paths with their links resolved, so that nothing is gone through twice.
    seen: HashSet<PathBuf>,
    findings: &'a mut Findings,
    /// For each reason, the names of what was not examined.
    passed_over: IndexMap<String, Vec<String>>,
    rest: Rest,
}

impl FolderSearch<'_> {
    /// The files to look at, the shallowest first.
    fn files(&mut self, engine: &Engine) -> Result<Vec<Location>> {
        let limit = if self.root.is_remote() { MAX_REMOTE_ENTRIES } else { MAX_LOCAL_ENTRIES };
        let top = self.root.canonical().unwrap_or_default();
        self.seen.insert(top.clone());
        let mut folders = VecDeque::from([self.root.clone()]);
        let mut files = Vec::new();
        let mut listed = 0;
        while files.len() + listed <= limit
            && let Some(folder) = folders.pop_front()
        {
            engine.require_running()?;
            listed += 1;
            let listing = folder.list().unwrap_or_else(|error| {
                self.failed(&folder, error);
                Default::default()
            });
            let inside = listing.files.iter().map(|name| folder.join(name));
            files.extend(inside.filter(|file| self.is_new(file)));
            for name in &listing.folders {
                let inner = folder.join(name);
                if name == ".git" {
                    self.pass_over("Git's own files were not examined", &inner);
                } else if inner.canonical().is_some_and(|path| !path.starts_with(&top)) {
                    self.pass_over("links to folders outside it were not followed", &inner);
                } else if self.is_new(&inner) {
                    folders.push_back(inner);
                }
            }
        }
        if files.len() + listed > limit {
            files.truncate(limit);
            let error = Error::invalid(format!(
                "it has more than {limit} other files and folders, and the deepest were not examined"
            ));
            let error = error.in_file(self.root).with_help("check its subfolders one by one");
            self.findings.warning(FindingKind::Unchecked, error);
        }
        Ok(files)
    }

    fn is_new(&mut self, location: &Location) -> bool {
        location.canonical().is_none_or(|path| self.seen.insert(path))
    }

    fn name_of(&self, location: &Location) -> String {
        location.relative_to(self.root).unwrap_or_else(|| location.to_string())
    }

    fn pass_over(&mut self, reason: impl Into<String>, location: &Location) {
        let name = self.name_of(location);
        self.passed_over.entry(reason.into()).or_default().push(name);
    }

    fn take(&mut self, file: &Location, Look { vetted, code }: Look) {
        let name = self.name_of(file);
        if is_data_file(&file.name()) && name.contains('/') {
            self.pass_over("these were searched for pickles, and not checked for damage", file);
        }
        match vetted {
            Vetted::NoPickle => {}
            Vetted::Sealed(what) => {
                self.pass_over(format!("what is {what} was not examined"), file)
            }
            // `torch.load` is asked only for the checkpoint's own files.
            Vetted::Pickles(scan) => {
                self.rest.scans.push((file.to_string(), Scan { weights_only: None, ..scan }))
            }
        }
        if let Some((key, named)) = code {
            let error = Error::invalid(format!(
                "loading it with trust_remote_code=True runs code, which is not examined: {named}"
            ));
            let error = error.in_file(file).at_key(key);
            let error = error.with_help("unless you trust its source, read that code first");
            self.findings.warning(FindingKind::NotShownSafe, error);
        }
    }

    fn failed(&mut self, location: &Location, error: Error) {
        // A name that is not UTF-8 is listed with a replacement, and so seems not to be there.
        let has_no_bytes = match error.kind() {
            ErrorKind::MissingFile => !location.name().contains(char::REPLACEMENT_CHARACTER),
            kind => kind == ErrorKind::NotACheckpoint,
        };
        if has_no_bytes {
            return self.pass_over("links to nothing, pipes and the like were not read", location);
        }
        let unread = Error::invalid(text!("it was not examined: {}", error.message()));
        self.findings.warning(FindingKind::Unchecked, unread.in_file(location));
        if error.is_circumstantial() {
            self.rest.obstacle.get_or_insert(error.in_file(location));
        }
    }

    fn mention_code(&mut self, files: &[Location]) {
        let is_code =
            |name: String| name.ends_with(".py") && FileRole::of(&name) != Some(FileRole::Script);
        let code = files.iter().filter(|file| is_code(file.name()));
        let names: Vec<String> = code.map(|file| self.name_of(file)).collect();
        if !names.is_empty() {
            let error = Error::invalid(format!(
                "it has {}, whose code is not examined: {}",
                count(names.len(), "Python file"),
                some_of(&names, MAX_NAMED)
            ));
            self.findings.add(Severity::Note, FindingKind::NotShownSafe, error.in_file(self.root));
        }
    }

    fn finish(self) -> Rest {
        for (reason, names) in self.passed_over {
            let error = Error::invalid(format!("{reason}: {}", some_of(names, MAX_NAMED)));
            self.findings.add(Severity::Note, FindingKind::Unchecked, error.in_file(self.root));
        }
        self.rest
    }
}
