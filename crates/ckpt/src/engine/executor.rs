//! Sharing a call's reading out among other processes.
//!
//! No description of a tensor travels. Each worker makes the *same call* as the driver, with an
//! engine that reads only its part, and answers with what it has summed up. The driver then goes
//! through the call with those sums in place of reads. Whatever no worker has read, such as a tensor
//! that failed, the driver reads by itself, so the result is that of a local run to the last bit.

use std::sync::{Arc, Mutex};

use foldhash::HashMap;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use super::{Coverage, Engine, Part};
use crate::error::{Details, Error, ErrorKind, Result};
use crate::model::Entry;
use crate::source::lock;

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Something that runs work on other machines, such as Ray. See [`Engine::executor`].
pub trait Executor: Send + Sync {
    /// Chooses a number of parts, has [`Engine::perform`] do `task` for each, and returns their
    /// answers. A part may be tried any number of times.
    fn run(&self, task: &[u8]) -> Result<Vec<Vec<u8>>, Box<dyn std::error::Error + Send + Sync>>;
}

#[derive(Clone, Default)]
pub(super) enum Duty {
    #[default]
    Alone,
    Driver(Arc<dyn Executor>),
    Worker(Arc<Worker>),
    /// Within a round that the workers have done.
    Recalling(Arc<Readings>),
    /// Within the round that this worker is to do.
    Reading(Arc<Worker>),
}

pub(super) struct Worker {
    part: Part,
    earlier_rounds: Vec<Arc<Readings>>,
    readings: Mutex<Readings>,
    is_done: Mutex<bool>,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Readings {
    /// By [`key`].
    sums: HashMap<u128, Vec<u8>>,
    coverage: Coverage,
}

type Answer = std::result::Result<Readings, Details>;

/// The passes of one call. Each can use the results of those before it.
pub struct Rounds<'a> {
    engine: &'a Engine,
    done: Vec<Arc<Readings>>,
}

impl Rounds<'_> {
    /// In a worker, this fails once its round is done, to end the call.
    pub fn next<T>(&mut self, work: impl FnOnce(&Engine) -> Result<T>) -> Result<T> {
        let readings = match &self.engine.role {
            Duty::Driver(executor) => Arc::new(self.gather(&**executor)?),
            Duty::Worker(worker) => match worker.earlier_rounds.get(self.done.len()) {
                Some(readings) => readings.clone(),
                None => {
                    work(&self.engine.in_role(Duty::Reading(worker.clone())))?;
                    *lock(&worker.is_done) = true;
                    return Err(Error::new(ErrorKind::Cancelled, "this part is done"));
                }
            },
            _ => return work(self.engine),
        };
        self.done.push(readings.clone());
        work(&self.engine.in_role(Duty::Recalling(readings)))
    }

    fn gather(&self, executor: &dyn Executor) -> Result<Readings> {
        let earlier: Vec<&Readings> = self.done.iter().map(|readings| &**readings).collect();
        let answers = executor.run(&encode(&(VERSION, earlier))?);
        self.engine.require_running()?;
        let mut all = Readings::default();
        for answer in answers.map_err(|error| Error::new(ErrorKind::Io, error.to_string()))? {
            let Readings { sums, coverage } = decode::<Answer>(&answer)?.map_err(Details::error)?;
            all.sums.extend(sums);
            all.coverage.extend(coverage);
        }
        Ok(all)
    }
}

impl Engine {
    /// Has `executor`'s workers do the bulk of [`stats`](Self::stats), [`check`](crate::check) and
    /// [`convert`](crate::Checkpoint::convert). They must see the same files under the same paths.
    pub fn executor(self, executor: Arc<dyn Executor>) -> Self {
        self.in_role(Duty::Driver(executor))
    }

    /// Does one part of an [`Executor`]'s task, and gives the answer to send back. `call` must
    /// make the driver's call, with the engine that it is given. Its failure travels in the answer.
    pub fn perform<T>(
        &self,
        task: &[u8],
        part: Part,
        call: impl FnOnce(&Self) -> Result<T>,
    ) -> Result<Vec<u8>> {
        let version: String = decode(task)?;
        if version != VERSION {
            let message = format!("the driver has ckpt {version}, and this worker has {VERSION}");
            return Err(Error::invalid(message));
        }
        let (_, earlier): (String, Vec<Readings>) = decode(task)?;
        let worker = Arc::new(Worker {
            part,
            earlier_rounds: earlier.into_iter().map(Arc::new).collect(),
            readings: Mutex::default(),
            is_done: Mutex::default(),
        });
        let answer: Answer = match call(&self.in_role(Duty::Worker(worker.clone()))) {
            Err(error) if !*lock(&worker.is_done) => Err(error.details()),
            _ => Ok(std::mem::take(&mut lock(&worker.readings))),
        };
        encode(&answer)
    }

    fn in_role(&self, role: Duty) -> Self {
        Self { role, ..self.clone() }
    }

    /// Without its executor, for a call whose reads depend on what the earlier ones found.
    pub(crate) fn alone(&self) -> Self {
        self.in_role(Duty::Alone)
    }

    pub(crate) fn rounds(&self) -> Rounds<'_> {
        Rounds { engine: self, done: Vec::new() }
    }

    /// Whether this is an executor's driver or one of its workers.
    pub(crate) fn is_shared(&self) -> bool {
        !matches!(self.role, Duty::Alone)
    }

    /// Within a worker's round, its part.
    pub(crate) fn part(&self) -> Option<Part> {
        if let Duty::Reading(worker) = &self.role { Some(worker.part) } else { None }
    }

    /// For each set, its sum if it need not be read here: a worker's, or for a worker, a blank.
    pub(super) fn recall<const N: usize, R: Default + DeserializeOwned>(
        &self,
        task: &str,
        sets: &[[&Entry; N]],
    ) -> Vec<Option<R>> {
        let sizes = sets.iter().map(|set| set[0].tensor.byte_len());
        let own = self.part().map(|part| part.of(sizes));
        let recall = |(at, set): (usize, &[&Entry; N])| match (&self.role, &own) {
            (Duty::Recalling(readings), _) => decode(readings.sums.get(&key(task, at, set))?).ok(),
            (_, Some(own)) => (!own.contains(&at)).then(R::default),
            _ => None,
        };
        sets.iter().enumerate().map(recall).collect()
    }

    /// Keeps the sum of set number `at` for a worker's answer.
    pub(super) fn report(
        &self,
        task: &str,
        at: usize,
        set: &[&Entry],
        sum: &impl Serialize,
    ) -> Result<()> {
        if let Duty::Reading(worker) = &self.role {
            lock(&worker.readings).sums.insert(key(task, at, set), encode(sum)?);
        }
        Ok(())
    }

    /// For each entry, how a record that it is read from fails its checksum, if one does. What has
    /// been read for other ends, by this process or by workers, is not read again.
    pub(crate) fn verify(&self, entries: &[Entry]) -> Result<Vec<Option<Error>>> {
        match &self.role {
            Duty::Reading(worker) => {
                lock(&worker.readings).coverage.extend(Coverage::of(entries));
                return Ok(vec![None; entries.len()]);
            }
            Duty::Recalling(readings) => drop(readings.coverage.apply(entries)),
            _ => {}
        }
        self.map(entries, |entry| Ok(entry.tensor.verify_storage().err()))
    }
}

/// The same in each process. A step that is saved meanwhile must not be taken for another.
fn key(task: &str, at: usize, set: &[&Entry]) -> u128 {
    let tensors = set.iter().map(|entry| (&entry.name, &entry.tensor, entry.tensor.file()));
    xxh3_128(format!("{:?}", (task, at, Vec::from_iter(tensors))).as_bytes())
}

fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    postcard::to_stdvec(value).map_err(garbled)
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    postcard::from_bytes(bytes).map_err(garbled)
}

fn garbled(error: postcard::Error) -> Error {
    Error::new(ErrorKind::Io, format!("a message between driver and worker is garbled: {error}"))
}
