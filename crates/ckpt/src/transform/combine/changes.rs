//! A base plus what its fine-tunes changed: task arithmetic (Ilharco et al., 2023), and the methods
//! that first prune each change.

use ckpt_numeric::combine::{self, Bracket, Census, Cut, Dice, Finding};

use super::Blend;
use super::tiles::{Inputs, Tile};
use crate::error::{Error, Result};
use crate::model::Access;

/// A sample is this many short runs, from all over a tensor.
const SAMPLE_RUNS: u64 = 128;
const SAMPLE_RUN_ELEMENTS: u64 = 64;
/// One that misses, and three that each settle 11 of a magnitude's 31 bits, with one to spare.
const MAX_PASSES: usize = 5;

#[derive(Clone)]
pub struct Changes {
    /// One for each input after the base.
    pub terms: Vec<Term>,
    /// Whether only the changes with the prevailing sign count.
    pub elects_signs: bool,
    /// Whether the sum is divided by that of the weights that count.
    pub normalizes: bool,
    /// Whether a pruned change is scaled back up to the sum of magnitudes that it had.
    pub rescales: bool,
    /// What the merged change is multiplied by.
    pub lambda: f32,
}

#[derive(Clone, Copy)]
pub struct Term {
    pub weight: f32,
    pub pruning: Sparsifier,
}

/// Which values of a change are kept. `density` is their share.
#[derive(Clone, Copy)]
pub enum Sparsifier {
    None,
    /// The largest, after the share `outliers` of the very largest.
    Magnitude {
        density: f64,
        outliers: f64,
    },
    Random {
        density: f32,
        dice: Dice,
    },
    /// At random, with a chance that rises by rank in the row from `spread` below to `spread` above.
    Ranked {
        density: f32,
        spread: f32,
        dice: Dice,
    },
}

struct Surveyed {
    changes: Changes,
    weights: Vec<f32>,
    cuts: Vec<(Search, Cut)>,
    /// What each pruned change is multiplied by, if they are rescaled.
    gains: Vec<f32>,
}

/// For the line below the `k` largest magnitudes of one run.
#[derive(Clone, Copy)]
struct Search {
    run: usize,
    k: u64,
    keeps_smaller: bool,
}

impl Changes {
    pub(super) fn needs_rows(&self) -> bool {
        self.terms.iter().any(|term| matches!(term.pruning, Sparsifier::Ranked { .. }))
    }

    pub(super) fn surveyed(&self, inputs: &Inputs) -> Result<Box<dyn Blend>> {
        let mut surveyed = Surveyed {
            changes: self.clone(),
            weights: self.terms.iter().map(|term| term.weight).collect(),
            cuts: cuts(&self.searches(inputs.len()), inputs)?,
            gains: Vec::new(),
        };
        if self.rescales && self.terms.iter().any(|term| !matches!(term.pruning, Sparsifier::None))
        {
            surveyed.gains = surveyed.gains(inputs)?;
        }
        let sum: f32 = surveyed.weights.iter().sum();
        if self.normalizes && !self.elects_signs && sum != 0.0 {
            surveyed.weights.iter_mut().for_each(|weight| *weight /= sum);
        }
        Ok(Box::new(surveyed))
    }

    fn searches(&self, len: u64) -> Vec<Search> {
        let mut searches = Vec::new();
        for (run, term) in self.terms.iter().enumerate() {
            let Sparsifier::Magnitude { density, outliers } = term.pruning else { continue };
            let kept = ((density * len as f64) as u64).clamp(1, len);
            let outliers = ((outliers * len as f64) as u64).min(len - kept);
            if outliers + kept < len {
                searches.push(Search { run, k: outliers + kept, keeps_smaller: false });
            }
            if outliers > 0 {
                searches.push(Search { run, k: outliers, keeps_smaller: true });
            }
        }
        searches
    }
}

/// All the searches share each pass.
fn cuts(searches: &[Search], inputs: &Inputs) -> Result<Vec<(Search, Cut)>> {
    if searches.is_empty() {
        return Ok(Vec::new());
    }
    let samples = samples(inputs)?;
    let guess = |it: &Search| Bracket::around(&samples[it.run], it.k as f64 / inputs.len() as f64);
    let mut open = Vec::from_iter(searches.iter().map(|search| (*search, guess(search))));
    let mut cuts = Vec::new();
    for _ in 0..MAX_PASSES {
        let parts = inputs.survey(
            || Vec::from_iter(open.iter().map(|(_, bracket)| Census::new(*bracket))),
            |censuses, tile| {
                for (census, (search, _)) in censuses.iter_mut().zip(&open) {
                    census.add(tile.run(search.run));
                }
            },
        )?;
        for (at, (search, bracket)) in std::mem::take(&mut open).into_iter().enumerate() {
            match bracket.find(&Vec::from_iter(parts.iter().map(|part| &part[at])), search.k) {
                Finding::Within(narrower) => open.push((search, narrower)),
                // Which zeros are kept makes no difference.
                Finding::Exactly { magnitude: 0, .. } => {
                    cuts.push((search, Cut { magnitude: 0, end: 0 }))
                }
                Finding::Exactly { magnitude, part, mut after } => {
                    let mut end = None;
                    inputs.tiles(inputs.parts().swap_remove(part), &mut |tile| {
                        end = end.or_else(|| {
                            let at = Cut::locate(tile.run(search.run), magnitude, &mut after)?;
                            Some(tile.first + at as u64 + 1)
                        });
                    })?;
                    cuts.push((search, Cut { magnitude, end: end.ok_or_else(changed)? }));
                }
            }
        }
        if open.is_empty() {
            return Ok(cuts);
        }
    }
    Err(changed())
}

fn changed() -> Error {
    Error::damaged("its values changed while they were read")
}

/// Some values of each run, or none where skipping about in the inputs costs more than it saves.
fn samples(inputs: &Inputs) -> Result<Vec<Vec<f32>>> {
    let mut samples = vec![Vec::new(); inputs.runs()];
    if inputs.access() != Access::Direct {
        return Ok(samples);
    }
    let mut take = |tile: &mut Tile<'_>| {
        samples.iter_mut().enumerate().for_each(|(run, sample)| sample.extend(tile.run(run)));
    };
    let step = inputs.len() / SAMPLE_RUNS;
    if step <= SAMPLE_RUN_ELEMENTS {
        inputs.tiles(0..inputs.len(), &mut take)?;
        return Ok(samples);
    }
    // Even steps could all fall on the same columns.
    let start = |at: u64| at * step + at * at * 67 % (step - SAMPLE_RUN_ELEMENTS);
    let ranges = (0..SAMPLE_RUNS).map(|at| start(at)..start(at) + SAMPLE_RUN_ELEMENTS);
    for range in ranges.clone() {
        inputs.tensors.iter().for_each(|tensor| tensor.expect_elements(range.clone()));
    }
    for range in ranges {
        inputs.tiles(range, &mut take)?;
    }
    Ok(samples)
}

impl Surveyed {
    fn prune(&self, tile: &mut Tile<'_>) {
        let first = tile.first;
        for (search, cut) in &self.cuts {
            cut.apply(tile.run_mut(search.run), first, search.keeps_smaller);
        }
        for (run, term) in self.changes.terms.iter().enumerate() {
            match term.pruning {
                Sparsifier::None | Sparsifier::Magnitude { .. } => {}
                Sparsifier::Random { density, dice } => {
                    dice.keep(tile.run_mut(run), first, density)
                }
                Sparsifier::Ranked { density, spread, dice } => {
                    dice.keep_by_rank(tile.run_mut(run), first, density, spread)
                }
            }
        }
    }

    fn gains(&self, inputs: &Inputs) -> Result<Vec<f32>> {
        let add = |sums: &mut Vec<[f64; 2]>, tile: &mut Tile<'_>| {
            for (run, [before, _]) in sums.iter_mut().enumerate() {
                *before += combine::absolute_sum(tile.run(run));
            }
            self.prune(tile);
            for (run, [_, after]) in sums.iter_mut().enumerate() {
                *after += combine::absolute_sum(tile.run(run));
            }
        };
        let parts = inputs.survey(|| vec![[0.0; 2]; inputs.runs()], add)?;
        let gain = |run: usize| {
            let [before, after] = [0, 1].map(|at| parts.iter().map(|it| it[run][at]).sum::<f64>());
            if after == 0.0 { 1.0 } else { (before / after) as f32 }
        };
        Ok((0..inputs.runs()).map(gain).collect())
    }
}

impl Blend for Surveyed {
    fn blend(&self, tile: &mut Tile<'_>, out: &mut [f32]) {
        let Changes { elects_signs, normalizes, lambda, .. } = self.changes;
        self.prune(tile);
        for (run, &gain) in self.gains.iter().enumerate() {
            combine::scale(tile.run_mut(run), gain);
        }
        match elects_signs {
            true => combine::elect(out, tile.runs, &self.weights, normalizes),
            false => tile.sum_into(&self.weights, out),
        }
        if lambda != 1.0 {
            combine::scale(out, lambda);
        }
        tile.add_base(out);
    }
}
