//! Output that several processes write, and that outlives any of them.
//!
//! A hidden folder in the destination holds the job's state:
//!
//! ```text
//! plan.json        {"version": 1, "replaces": false, "plan": …}
//! 7                file number 7, complete and synced, until it gets its name
//! 7.json           its receipt: its length and time, and whatever its writer had to say
//! claim            an empty file, made by the part that goes on to finish the job
//! ```
//!
//! A file gets its name as soon as it has its receipt, if the name is free. If the job replaces
//! anything, all wait for the end, where one swap names them and removes this folder. Each step
//! can be repeated, and none needs a lock, which cluster file systems often lack.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tempfile::{Builder, NamedTempFile};

use super::journal::{Move, Swap};
use super::output::{
    exists, move_into_place, remove_hidden, rename, require_room, unless_gone, write_error,
};
use super::sys::{self, Identity, Stat, sync_path};
use super::{Kind, Sink, Tick, name};
use crate::error::{Error, ErrorKind, Result};
use crate::wording::{Setting, text};

/// The name of the hidden folder, for a job that writes a whole folder.
pub const NAME: &str = ".ckpt-resume";
const VERSION: u64 = 1;
const PLAN: &str = "plan.json";
/// What ckpt 0.1.0 renames the plan to when it starts to name the files, one by one.
pub const FINISHING: &str = "finishing.json";
const CLAIM: &str = "claim";
/// The longest file name that common file systems take.
const MAX_NAME_BYTES: usize = 255;

/// The name of the hidden folder, for a job that writes one file, or a GGUF in parts.
pub fn name_for(file: &str) -> PathBuf {
    let plain = name::to_path(&format!("{NAME}-{file}"));
    if plain.as_os_str().len() <= MAX_NAME_BYTES {
        return plain;
    }
    format!("{NAME}-{:032x}", xxhash_rust::xxh3::xxh3_128(file.as_bytes())).into()
}

#[derive(Serialize, Deserialize)]
struct Header {
    version: u64,
    replaces: bool,
    plan: Value,
}

#[derive(Serialize, Deserialize)]
struct Receipt<T> {
    bytes: u64,
    modified: std::time::SystemTime,
    remarks: T,
}

pub struct Ledger {
    /// The hidden folder.
    path: PathBuf,
    header: Header,
    /// That of the plan's file, which tells this job from a later one in the same folder.
    identity: Identity,
    /// Whether some process had set out to finish the job when this one joined it.
    is_finishing: bool,
}

impl Ledger {
    /// The job that is under way in the hidden folder `path`, if there is one.
    pub fn find(path: &Path) -> Result<Option<Self>> {
        let open = |name| match File::open(path.join(name)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            file => Some((name, file)),
        };
        let Some((name, file)) = [PLAN, FINISHING].into_iter().find_map(open) else {
            return Ok(None);
        };
        let mut bytes = Vec::new();
        let read = file.and_then(|mut file| file.read_to_end(&mut bytes).and(Stat::of(&file)));
        let stat = read.map_err(|error| Error::io(error).in_file(path.join(name).display()))?;
        let header: Value =
            serde_json::from_slice(&bytes).map_err(|error| unreadable(error, &path.join(name)))?;
        if header["version"].as_u64() > Some(VERSION) {
            let error = Error::unsupported("a later version of ckpt started this conversion");
            return Err(error.in_file(path.display()).with_help("go on with that version"));
        }
        let header = serde_json::from_value(header).map_err(|error| unreadable(error, path))?;
        Ok(Some(Self {
            path: path.to_owned(),
            header,
            identity: stat.identity(),
            is_finishing: name == FINISHING || exists(&path.join(CLAIM)),
        }))
    }

    /// Starts a job, or joins the one that another process has just started.
    pub fn start(path: &Path, plan: Value, replaces: bool) -> Result<Self> {
        let header = Header { version: VERSION, replaces, plan };
        let written = fs::create_dir_all(path)
            .and_then(|()| json_file(path, &header))
            .and_then(|file| Stat::of(&file.persist_noclobber(path.join(PLAN))?));
        match written.map(|stat| stat.identity()) {
            Ok(identity) => {
                Ok(Self { path: path.to_owned(), header, identity, is_finishing: false })
            }
            Err(error) => Self::find(path)?.ok_or_else(|| write_error(error, path)),
        }
    }

    /// Forgets a job whose files have been written by other means.
    pub fn discard(path: &Path) -> Result<()> {
        remove_hidden(path).map_err(|error| write_error(error, path))
    }

    /// Fails if another process has finished or discarded the job.
    pub fn require_standing(&self) -> Result<()> {
        let is_ours =
            |name| Stat::at(&self.path.join(name)).is_ok_and(|now| now.identity() == self.identity);
        if [PLAN, FINISHING].into_iter().any(is_ours) {
            return Ok(());
        }
        let message = "another process has finished or replaced the conversion";
        Err(Error::new(ErrorKind::Io, message).in_file(self.folder().display()))
    }

    pub fn plan(&self) -> &Value {
        &self.header.plan
    }

    pub fn replaces(&self) -> bool {
        self.header.replaces
    }

    pub fn require_room(&self, bytes: u64) -> Result<()> {
        require_room(&self.path, self.folder(), bytes)
    }

    fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    fn staged(&self, number: usize) -> PathBuf {
        self.path.join(number.to_string())
    }

    fn target(&self, name: &str) -> PathBuf {
        self.folder().join(name::to_path(name))
    }

    /// The remarks on a file, if it is finished and has not been touched since.
    pub fn finished<T: DeserializeOwned>(&self, number: usize, name: &str) -> Result<Option<T>> {
        let staged = self.staged(number);
        let receipt = read::<Receipt<T>>(&staged.with_extension("json"))?;
        // In this order, a file that is being renamed is seen in one place or the other.
        let found = fs::metadata(staged).or_else(|_| fs::metadata(self.target(name))).ok();
        let found = found.and_then(|found| Some((found.len(), found.modified().ok()?)));
        let receipt = receipt.filter(|receipt| found == Some((receipt.bytes, receipt.modified)));
        Ok(receipt.map(|receipt| receipt.remarks))
    }

    /// Has `fill` write a file, and gives it a receipt with the remarks that `fill` returns.
    pub fn write<T: Serialize>(
        &self,
        number: usize,
        name: &str,
        fill: impl FnOnce(&Sink) -> Result<T>,
    ) -> Result<()> {
        let (staged, target) = (self.staged(number), self.target(name));
        let fail = |error| write_error(error, &target);
        let scratch = partial(Kind::Folder).tempdir_in(&self.path).map_err(fail)?;
        // From here on, a later job's folder cannot get the file, as it lacks `scratch`.
        self.require_standing()?;
        let partial = scratch.path().join("file");
        let remarks = fill(&Sink::create(&partial, target.clone())?)?;
        let seal = || {
            sync_path(&partial)?;
            let metadata = fs::metadata(&partial)?;
            let receipt =
                Receipt { bytes: metadata.len(), modified: metadata.modified()?, remarks };
            let receipt = json_file(&self.path, &receipt)?;
            rename(&partial, &staged)?;
            // The job may be finished, and this folder removed, the moment that the receipt is in.
            drop(scratch);
            receipt.persist(staged.with_extension("json")).map_err(io::Error::from)
        };
        seal().map_err(fail)?;
        if self.replaces() || exists(&target) {
            return Ok(());
        }
        self.require_standing()?;
        unless_gone(move_into_place(&staged, &target)).map_err(fail)
    }

    /// Whether this process is the one to finish. Several can find at once that all is written.
    pub fn claim_finish(&self) -> Result<bool> {
        match File::create_new(self.path.join(CLAIM)) {
            Ok(_) => Ok(true),
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(self.is_finishing),
            Err(error) => Err(write_error(error, &self.path)),
        }
    }

    /// Names the job's one file, if it still waits, and removes the ledger.
    pub fn finish_one(&self, name: &str) -> Result<()> {
        self.require_standing()?;
        let target = self.target(name);
        unless_gone(move_into_place(&self.staged(0), &target))
            .and_then(|()| sync_path(self.folder()))
            .map_err(|error| write_error(error, &target))?;
        self.require_standing().and_then(|()| Self::discard(&self.path))
    }

    /// Names the files that still wait, all or none, and removes the ledger.
    ///
    /// `names` has the job's files by their numbers. `survey` lists them in the order that they
    /// must arrive, with those that they supersede.
    pub fn finish_set(
        &self,
        names: &[&str],
        survey: &dyn Fn() -> Result<Vec<String>>,
        tick: Tick<'_>,
    ) -> Result<()> {
        let numbers: foldhash::HashMap<&str, usize> = names.iter().copied().zip(0..).collect();
        let moves = || {
            self.require_standing()?;
            let mut moves = Vec::new();
            for name in survey()? {
                let new = match numbers.get(&*name) {
                    Some(&number) if exists(&self.staged(number)) => {
                        Some(number.to_string().into())
                    }
                    Some(&number) if self.finished::<IgnoredAny>(number, &name)?.is_some() => {
                        continue;
                    }
                    Some(_) => {
                        let error =
                            Error::new(ErrorKind::Io, "it has changed since it was written");
                        return Err(error.in_file(self.target(&name).display()).with_help(text!(
                            "run the conversion again with {}",
                            Setting::Resume
                        )));
                    }
                    None => None,
                };
                moves.push(Move { name: name::to_path(&name), new });
            }
            Ok(moves)
        };
        Swap { folder: self.folder(), room: &self.path, sync: true }.run(&moves, tick)
    }
}

/// With the usual permissions, so that a colleague can go on with the job.
fn partial(kind: Kind) -> Builder<'static, 'static> {
    let mut builder = sys::ordinary_temporary(kind);
    builder.prefix("partial-");
    builder
}

/// A synced file in `folder`, which has yet to get its name.
fn json_file(folder: &Path, value: &impl Serialize) -> io::Result<NamedTempFile> {
    let mut file = partial(Kind::File).tempfile_in(folder)?;
    file.write_all(&serde_json::to_vec(value)?)?;
    sys::sync(file.as_file()).map(|()| file)
}

fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    match fs::read(path) {
        Ok(bytes) => serde_json::from_slice(&bytes).map_err(|error| unreadable(error, path)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(Error::io(error).in_file(path.display())),
    }
}

fn unreadable(error: serde_json::Error, path: &Path) -> Error {
    Error::new(ErrorKind::Damaged, format!("the record of the conversion is damaged: {error}"))
        .in_file(path.display())
        .with_help(text!("remove its folder, and start again with {}", Setting::Force))
}
