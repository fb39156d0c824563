//! Summing tensors up, on all threads, to results whose every bit is the same each time.
//!
//! A float sum depends on how it is grouped. So the groups are fixed, whatever the threads and the
//! chunk size are: pieces add up to a part, and the parts are merged in order.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use ckpt_numeric::DType;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Engine, Meter, parallel, steps};
use crate::error::{Error, Result};
use crate::model::{Access, Budget, Entry, with_scratch};
use crate::source::lock;

/// The same elements of each of `N` tensors.
type ChunkSet<'a, const N: usize> = [(DType, &'a [u8]); N];

/// Whole blocks of every dtype, and few enough to stay in a core's cache.
const PIECE_ELEMENTS: u64 = 64 << 10;
const PART_ELEMENTS: u64 = 32 * PIECE_ELEMENTS;

impl Engine {
    /// Reads the tensors of each of `sets`, which have as many elements, side by side. `add` gets
    /// the set's index and a piece of each. A set that cannot be read spoils only its own result.
    pub(crate) fn fold<const N: usize, R: Default + Send + Serialize + DeserializeOwned>(
        &self,
        task: &'static str,
        sets: &[[&Entry; N]],
        add: impl Fn(usize, &mut R, [(DType, &[u8]); N]) + Sync,
        merge: impl Fn(&mut R, &R) + Sync,
    ) -> Result<Vec<Result<R>>> {
        let mut budget = Budget::of(sets.iter().flatten().map(|entry| &entry.tensor));
        let mut checked = |set: &[&Entry; N]| {
            set.iter().try_for_each(|entry| {
                budget.admit(&entry.tensor).map_err(|error| error.at_key(&entry.name))
            })
        };
        let recalled = self.recall(task, sets);
        let is_ours: Vec<bool> = recalled.iter().map(Option::is_none).collect();
        let start = |(set, sum): (_, Option<R>)| checked(set).map(|()| sum.unwrap_or_default());
        let results: Vec<Result<R>> = sets.iter().zip(recalled).map(start).collect();
        let readable =
            || sets.iter().enumerate().filter(|(at, _)| is_ours[*at] && results[*at].is_ok());
        let meter = self.meter(task, readable().flat_map(|(_, set)| *set));
        let jobs: Vec<_> = readable()
            .flat_map(|(at, set)| {
                let count = set[0].tensor.element_count();
                let step =
                    if access(set) == Access::Sequential { count.max(1) } else { PART_ELEMENTS };
                steps(0..count, step).map(move |range| (at, range))
            })
            .collect();

        let totals: Vec<_> = results.into_iter().map(Total::new).map(Mutex::new).collect();
        parallel::for_each(self.threads, jobs.into_iter(), |(at, range)| {
            let _watch = self.watch();
            for part in steps(range, PART_ELEMENTS) {
                let mut sum = R::default();
                let read = self.pieces(&sets[at], part.clone(), &meter, &mut |pieces| {
                    add(at, &mut sum, pieces)
                });
                if read.as_ref().is_err_and(Error::is_remote) {
                    return read;
                }
                let has_failed = read.is_err();
                lock(&totals[at]).take(part.start, read.map(|()| sum), &merge);
                if has_failed {
                    break;
                }
            }
            self.require_running()
        })?;
        let result = |total: Mutex<Total<R>>| {
            total.into_inner().unwrap_or_else(PoisonError::into_inner).result
        };
        let results: Vec<Result<R>> = totals.into_iter().map(result).collect();
        for (at, result) in results.iter().enumerate().filter(|(at, _)| is_ours[*at]) {
            result.iter().try_for_each(|sum| self.report(task, at, &sets[at], sum))?;
        }
        Ok(results)
    }

    fn pieces<const N: usize>(
        &self,
        set: &[&Entry; N],
        part: std::ops::Range<u64>,
        meter: &Meter,
        add: &mut dyn FnMut(ChunkSet<'_, N>),
    ) -> Result<()> {
        let widened = |entry: &&Entry| Ok(Entry::new(&entry.name, entry.tensor.widened()?));
        let widened = set.iter().map(widened).collect::<Result<Vec<_>>>()?;
        let set: &[&Entry; N] = &std::array::from_fn(|at| &widened[at]);
        let dtypes = set.map(|entry| entry.tensor.dtype());
        let bytes = |at: usize, elements: u64| {
            (elements / dtypes[at].block_elements() * dtypes[at].block_bytes()) as usize
        };
        let step = if access(set) == Access::Scattered { PART_ELEMENTS } else { PIECE_ELEMENTS };
        let mut ahead: [_; N] = std::array::from_fn(|at| {
            let range = bytes(at, part.start) as u64..bytes(at, part.end) as u64;
            self.lookahead(&set[at].tensor, range, N - 1)
        });
        steps(part, step).try_for_each(|range| {
            (0..N).for_each(|at| ahead[at].reach(bytes(at, range.start) as u64));
            let count = range.end - range.start;
            // Each tensor starts on a cache line of its own.
            let start = |at: usize| {
                (0..at).map(|before| bytes(before, count).next_multiple_of(64)).sum::<usize>()
            };
            with_scratch(start(N), |buffer| {
                for (at, entry) in set.iter().enumerate() {
                    let out = &mut buffer[start(at)..][..bytes(at, count)];
                    entry
                        .tensor
                        .read(bytes(at, range.start) as u64, out)
                        .map_err(|error| error.at_key(&entry.name))?;
                }
                for piece in steps(0..count, PIECE_ELEMENTS) {
                    add(std::array::from_fn(|at| {
                        (
                            dtypes[at],
                            &buffer[start(at)..][bytes(at, piece.start)..bytes(at, piece.end)],
                        )
                    }));
                }
                self.advance(meter, (0..N).map(|at| bytes(at, count) as u64).sum())
            })
        })
    }
}

/// The sum of one set's parts, in order. Only those that come early are kept apart.
struct Total<R> {
    result: Result<R>,
    next: u64,
    early: BTreeMap<u64, Result<R>>,
}

impl<R> Total<R> {
    fn new(result: Result<R>) -> Self {
        Self { result, next: 0, early: BTreeMap::new() }
    }

    fn take(&mut self, start: u64, part: Result<R>, merge: impl Fn(&mut R, &R)) {
        self.early.insert(start, part);
        while let Some(part) = self.early.remove(&self.next) {
            self.next += PART_ELEMENTS;
            match (&mut self.result, part) {
                (Ok(sum), Ok(part)) => merge(sum, &part),
                (result @ Ok(_), Err(error)) => *result = Err(error),
                (Err(_), _) => {}
            }
        }
        if self.early.is_empty() {
            // An emptied map keeps its node, and there can be millions of sets.
            self.early = BTreeMap::new();
        }
    }
}

fn access(set: &[&Entry]) -> Access {
    set.iter().map(|entry| entry.tensor.access()).max().unwrap_or(Access::Direct)
}
