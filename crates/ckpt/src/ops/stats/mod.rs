//! Statistics of tensors, and of groups of them.

mod flags;

use std::num::NonZero;

use ckpt_numeric::{Class, Moments};
use foldhash::HashMap;
use indexmap::IndexMap;
use serde::Serialize;

pub use self::flags::{Flag, FlagKind};
use crate::arch::Place;
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::model::{Entry, Tensor, key, serialize_float};

/// What to work out beyond each tensor's figures.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct StatsOptions {
    /// Also sum the tensors up in groups.
    pub group_by: Option<Grouping>,
    /// Count the values of each tensor, or of each group, in this many bins. It takes a second pass.
    pub histogram: Option<NonZero<u16>>,
}

/// Which tensors are summed up together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Grouping {
    /// Those whose names are the same up to their first number.
    Layer,
    /// Those whose names differ only in their numbers.
    Kind,
}

/// The result of [`Engine::stats`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Statistics {
    /// The tensors that could be read, in the order that they were given in.
    pub tensors: Vec<Stats>,
    /// The groups, if any were asked for. A tied tensor counts once in each.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub groups: Vec<Stats>,
    /// Why the others could not.
    #[serde(skip)]
    pub errors: Vec<Error>,
}

/// The figures of a tensor or a group. All but the counts are of its finite values.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// The tensor's name, or the group's.
    pub name: String,
    /// The tensor, unless this is a group.
    #[serde(flatten)]
    pub tensor: Option<Tensor>,
    /// How many values there are.
    pub count: u64,
    /// The least.
    pub min: Option<f64>,
    /// The greatest.
    pub max: Option<f64>,
    /// The mean.
    pub mean: Option<f64>,
    /// The population's standard deviation.
    pub std: Option<f64>,
    /// The square root of the sum of squares.
    #[serde(serialize_with = "serialize_float")]
    pub l2: f64,
    /// How many are zero.
    pub zeros: u64,
    /// How many are NaN.
    pub nan: u64,
    /// How many are infinite.
    pub inf: u64,
    /// What stands out.
    pub flags: Vec<Flag>,
    /// The histogram, if one was asked for and a value is finite.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub histogram: Option<Histogram>,
}

/// Counts of values in bins of one width.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Histogram {
    /// Where the first bin starts.
    pub low: f64,
    /// Where the last bin ends. It has that value too.
    pub high: f64,
    /// The counts.
    pub bins: Vec<u64>,
}

impl Stats {
    fn new(name: &str, tensor: Option<&Tensor>, moments: &Moments) -> Self {
        let inf = moments.positive_infinite() + moments.negative_infinite();
        Self {
            name: name.to_owned(),
            tensor: tensor.cloned(),
            count: moments.finite() + moments.nan() + inf,
            min: moments.min(),
            max: moments.max(),
            mean: moments.mean(),
            std: moments.std(),
            l2: moments.l2(),
            zeros: moments.zeros(),
            nan: moments.nan(),
            inf,
            flags: Vec::new(),
            histogram: None,
        }
    }

    /// The greatest magnitude.
    pub fn max_abs(&self) -> Option<f64> {
        Some(self.max?.max(-self.min?))
    }

    /// The root mean square: the L2 norm over √n.
    pub fn rms(&self) -> Option<f64> {
        Self::joint_rms(&[self])
    }

    /// The root mean square of the values of `all` together.
    pub fn joint_rms(all: &[&Self]) -> Option<f64> {
        let count: f64 = all.iter().map(|stats| (stats.count - stats.nan - stats.inf) as f64).sum();
        let l2 = all.iter().map(|stats| stats.l2).fold(0.0, f64::hypot);
        Some(l2 / count.sqrt()).filter(|rms| rms.is_finite())
    }

    /// The share of all the values that are zero, from 0 to 1.
    pub fn share_of_zeros(&self) -> f64 {
        self.zeros as f64 / self.count.max(1) as f64
    }
}

impl Grouping {
    /// For each group, the positions of its tensors among `entries`, by their identities.
    fn members<'a>(
        self,
        entries: impl Iterator<Item = &'a Entry>,
    ) -> IndexMap<String, IndexMap<usize, usize>> {
        let mut members = IndexMap::<_, IndexMap<_, _>>::new();
        for (at, Entry { name, tensor, .. }) in entries.enumerate() {
            // A counter such as `num_batches_tracked` would swamp its layer's weights.
            let is_a_counter = tensor.shape().is_empty() && tensor.dtype().class() == Class::Signed;
            if !is_a_counter {
                members.entry(self.of(name)).or_default().entry(tensor.identity()).or_insert(at);
            }
        }
        members
    }

    pub(super) fn of(self, name: &str) -> String {
        // An optimizer's moments are of unlike sizes, and are kept apart.
        if let Some((parameter, moment @ ("exp_avg" | "exp_avg_sq"))) = name.rsplit_once('.') {
            return key::join(&self.of(parameter), moment);
        }
        let module = || name.rsplit_once('.').map_or(name, |(module, _)| module);
        match self {
            Self::Kind => key::kind(name),
            Self::Layer => Place::layer_name(name).unwrap_or_else(module).to_owned(),
        }
    }
}

impl Engine {
    /// The statistics of `entries`, from one pass over their values.
    pub fn stats(&self, entries: &[Entry], options: &StatsOptions) -> Result<Statistics> {
        let mut read = Vec::new();
        let mut errors = Vec::new();
        let mut rounds = self.rounds();
        for (entry, moments) in entries.iter().zip(rounds.next(|engine| engine.moments(entries))?) {
            match moments {
                Ok(moments) => read.push((entry, moments)),
                Err(error) => errors.push(error),
            }
        }
        let mut tensors: Vec<Stats> = read
            .iter()
            .map(|(entry, moments)| Stats::new(&entry.name, Some(&entry.tensor), moments))
            .collect();
        flags::raise(&mut tensors);

        let members = options.group_by.map(|by| by.members(read.iter().map(|(entry, _)| *entry)));
        let members = members.unwrap_or_default();
        let sum = |(name, members): (&String, &IndexMap<usize, usize>)| {
            let mut moments = Moments::default();
            members.values().for_each(|&at| moments.merge(&read[at].1));
            let flags = members
                .values()
                .flat_map(|&at| tensors[at].flags.iter().map(move |flag| (at, flag)));
            let flags = flags.map(|(at, flag)| Flag {
                message: format!("{}: {}", tensors[at].name, flag.message),
                ..*flag
            });
            Stats { flags: flags.collect(), ..Stats::new(name, None, &moments) }
        };
        let mut groups: Vec<Stats> = members.iter().map(sum).collect();

        if let Some(bins) = options.histogram {
            let (rows, sources): (_, Vec<(usize, usize)>) = match options.group_by {
                Some(_) => (
                    &mut groups,
                    members
                        .values()
                        .enumerate()
                        .flat_map(|(row, members)| members.values().map(move |&at| (row, at)))
                        .collect(),
                ),
                None => (&mut tensors, (0..read.len()).map(|at| (at, at)).collect()),
            };
            let sources = Vec::from_iter(sources.into_iter().map(|(row, at)| (row, read[at].0)));
            rounds.next(|engine| engine.histograms(rows, &sources, bins.get().into()))?;
        }
        Ok(Statistics { tensors, groups, errors })
    }

    /// A tied tensor is read once.
    pub(crate) fn moments(&self, entries: &[Entry]) -> Result<Vec<Result<Moments>>> {
        let mut firsts = HashMap::default();
        let mut sets = Vec::new();
        let identity = |entry: &Entry| entry.tensor.identity();
        let place = |entry| {
            *firsts.entry(identity(entry)).or_insert_with(|| {
                sets.push([entry]);
                sets.len() - 1
            })
        };
        let places: Vec<usize> = entries.iter().map(place).collect();
        let sums = self.fold(
            "reading",
            &sets,
            |_, sum: &mut Moments, [(dtype, bytes)]| sum.add(dtype, bytes),
            Moments::merge,
        )?;
        Ok(places.into_iter().map(|at| sums[at].clone()).collect())
    }

    /// `sources` are the tensors, each with the row that it is counted in.
    fn histograms(
        &self,
        rows: &mut [Stats],
        sources: &[(usize, &Entry)],
        bins: usize,
    ) -> Result<()> {
        let count = |at: usize, counts: &mut Vec<u64>, [(dtype, bytes)]: [(_, &[u8]); 1]| {
            if let Stats { min: Some(low), max: Some(high), .. } = rows[sources[at].0] {
                counts.resize(bins, 0);
                ckpt_numeric::histogram(dtype, bytes, low, high, counts);
            }
        };
        let merge = |sums: &mut Vec<u64>, counts: &Vec<u64>| {
            sums.resize(bins, 0);
            sums.iter_mut().zip(counts).for_each(|(sum, count)| *sum += count);
        };
        let sets: Vec<[&Entry; 1]> = sources.iter().map(|(_, entry)| [*entry]).collect();
        for (&(row, _), counts) in sources.iter().zip(self.fold("counting", &sets, count, merge)?) {
            let row = &mut rows[row];
            let counts = counts?;
            if let (Some(low), Some(high)) = (row.min, row.max) {
                let empty = Histogram { low, high, bins: Vec::new() };
                merge(&mut row.histogram.get_or_insert(empty).bins, &counts);
            }
        }
        Ok(())
    }
}
