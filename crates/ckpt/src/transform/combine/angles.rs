//! Sums whose factors come from the angles between the models.

use std::f64::consts::PI;

use ckpt_numeric::combine;

use super::tiles::{Inputs, Tile};
use super::{Blend, Sum};
use crate::error::{Error, Result};
use crate::transform::field::rows;

/// Each part of a survey keeps three sums for each column.
const MAX_COLUMNS: u64 = 1 << 16;

#[derive(Clone, Copy)]
pub enum Angular {
    /// The share `t` of the way along the arc from the first of two runs to the second, or along
    /// the straight line if their cosine is beyond `straight`.
    Arc { t: f64, straight: f64 },
    /// Model Stock (Jang et al., 2024): of the mean change, the share that the changes agree on.
    Stock,
}

/// What is taken as one vector.
#[derive(Clone, Copy, PartialEq)]
pub enum VectorKind {
    Whole,
    /// Along the last axis.
    Rows,
    /// Along the first axis.
    Columns,
}

impl VectorKind {
    pub(super) fn on(self, shape: &[u64]) -> Self {
        if shape.len() < 2 { Self::Whole } else { self }
    }
}

/// The pairs of `runs` whose inner products are taken, each with itself too.
fn pairs(runs: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..runs).flat_map(|a| (0..=a).map(move |b| (a, b)))
}

fn add_products(products: &mut [f64], tile: &Tile<'_>) {
    for (sum, (a, b)) in products.iter_mut().zip(pairs(tile.runs.len() / tile.len)) {
        *sum += combine::dot(tile.run(a), tile.run(b));
    }
}

fn total(parts: Vec<Vec<f64>>) -> Vec<f64> {
    let add = |sums: Vec<f64>, part: Vec<f64>| sums.iter().zip(part).map(|(a, b)| a + b).collect();
    parts.into_iter().reduce(add).unwrap_or_default()
}

impl Angular {
    pub(super) fn surveyed(self, extent: VectorKind, inputs: &Inputs) -> Result<Box<dyn Blend>> {
        let shape = inputs.tensors[0].shape();
        let runs = inputs.runs();
        match extent.on(shape) {
            VectorKind::Whole => {
                let zeros = || vec![0.0; pairs(runs).count()];
                let parts = inputs.survey(zeros, |sums, tile| add_products(sums, tile))?;
                Ok(Box::new(Sum(self.factors(runs, &total(parts)))))
            }
            VectorKind::Rows => Ok(Box::new(ByRow(self))),
            VectorKind::Columns => {
                Ok(Box::new(ByColumn::of(self, inputs, inputs.len() / shape[0])?))
            }
        }
    }

    /// `products` are in the order of [`pairs`].
    fn factors(self, runs: usize, products: &[f64]) -> Vec<f32> {
        let product = |a: usize, b: usize| products[a * (a + 1) / 2 + b];
        // A vector of next to no length is at a right angle to any other.
        let cosine = |a: usize, b: usize, least_lengths: f64| {
            let lengths = (product(a, a) * product(b, b)).sqrt();
            (product(a, b) / lengths.max(least_lengths)).clamp(-1.0, 1.0)
        };
        match self {
            Self::Arc { t, straight } => {
                let cosine = cosine(1, 0, f64::MIN_POSITIVE);
                let factor = |share: f64| match cosine.abs() > straight {
                    true => share as f32,
                    false => (sine(share * angle(cosine)) / (1.0 - cosine * cosine).sqrt()) as f32,
                };
                vec![factor(1.0 - t), factor(t)]
            }
            Self::Stock => {
                let others = || pairs(runs).filter(|(a, b)| a != b);
                let sum: f64 = others().map(|(a, b)| cosine(a, b, 1e-6)).sum();
                let mean = sum / others().count() as f64;
                let divisor = 1.0 + (runs - 1) as f64 * mean;
                vec![if divisor.abs() < 1e-6 { 0.0 } else { (mean / divisor) as f32 }; runs]
            }
        }
    }
}

/// By its series. The system's `sin` rounds differently from one machine to another.
fn sine(angle: f64) -> f64 {
    let angle = angle - 2.0 * PI * (angle / (2.0 * PI)).round();
    let nested = |inner: f64, n: i32| 1.0 - inner * angle * angle / f64::from(2 * n * (2 * n + 1));
    angle * (1..16).rev().fold(1.0, nested)
}

/// The angle from 0 to π with this cosine, by Newton's method on the half angle.
fn angle(cosine: f64) -> f64 {
    let wanted = ((1.0 - cosine.abs()) / 2.0).sqrt();
    let step = |half: f64, _| half - (sine(half) - wanted) / sine(PI / 2.0 - half);
    let acute = 2.0 * (0..5).fold(wanted, step);
    if cosine < 0.0 { PI - acute } else { acute }
}

struct ByRow(Angular);

impl Blend for ByRow {
    fn blend(&self, tile: &mut Tile<'_>, out: &mut [f32]) {
        let runs = tile.runs.len() / tile.len;
        let mut products = vec![0.0; pairs(runs).count()];
        add_products(&mut products, tile);
        Sum(self.0.factors(runs, &products)).blend(tile, out);
    }
}

/// For each run, a factor for each column.
struct ByColumn(Vec<Vec<f32>>);

impl ByColumn {
    fn of(rule: Angular, inputs: &Inputs, columns: u64) -> Result<Self> {
        if columns > MAX_COLUMNS {
            return Err(Error::unsupported(format!(
                "the method takes up to {MAX_COLUMNS} columns apart, and it has {columns}"
            )));
        }
        let runs = inputs.runs();
        let width = columns as usize;
        let add = |sums: &mut Vec<f64>, tile: &mut Tile<'_>| {
            let mut at = 0;
            while at < tile.len {
                let column = ((tile.first + at as u64) % columns) as usize;
                for (sums, (a, b)) in sums.chunks_mut(width).zip(pairs(runs)) {
                    let [a, b] = [a, b].map(|run| &tile.run(run)[at..]);
                    combine::add_wide_products(&mut sums[column..], a, b);
                }
                at += width - column;
            }
        };
        let sums = total(inputs.survey(|| vec![0.0; pairs(runs).count() * width], add)?);
        let mut factors = vec![Vec::new(); runs];
        for column in 0..width {
            let products = Vec::from_iter(sums[column..].iter().step_by(width).copied());
            for (of_run, factor) in factors.iter_mut().zip(rule.factors(runs, &products)) {
                of_run.push(factor);
            }
        }
        Ok(Self(factors))
    }
}

impl Blend for ByColumn {
    fn blend(&self, tile: &mut Tile<'_>, out: &mut [f32]) {
        let columns = self.0[0].len() as u64;
        out.fill(0.0);
        for (first, sums) in rows(tile.first, columns, out) {
            for (run, factors) in self.0.iter().enumerate() {
                let values = &tile.run(run)[(first - tile.first) as usize..];
                combine::add_products(sums, &factors[(first % columns) as usize..], values);
            }
        }
        tile.add_base(out);
    }
}
