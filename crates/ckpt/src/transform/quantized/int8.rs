//! Telling I8 weights that are integers from those that are the bits of FP8.
//!
//! Trained weights are symmetric about zero. FP8 is a sign and a magnitude, so its bytes under 128
//! and over 128 are spread alike. In two's complement, the one spread is the other reversed.

use std::ops::Range;

use foldhash::HashMap;

use super::{ModuleTensors, QuantizationSettings};
use crate::error::{Error, Note, Result};
use crate::model::{Tensor, Value};
use crate::text::count;
use crate::wording::{Setting, Text, text};

const SAMPLES: u64 = 4;
const SAMPLE_BYTES: u64 = 1 << 10;
/// Their samples are asked of a server together.
const WEIGHTS_AT_ONCE: usize = 128;
/// With fewer values of either sign, chance alone makes two spreads differ.
const MIN_VALUES: u64 = 200;
/// For trained weights, the right reading is about 0.1 from symmetric, and the wrong one 0.7.
const MAX_DISTANCE: f64 = 0.3;
const MIN_MARGIN: f64 = 0.25;

/// What the bytes of an `I8` weight are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Int8 {
    /// Integers.
    Integer,
    /// The bits of `F8_E4M3` floats.
    Fp8,
}

/// For each sign, how many bytes have each of 16 magnitudes.
#[derive(Clone, Copy, Default)]
struct Magnitudes {
    bins: [[u64; 16]; 2],
    /// 0x7F and 0xFF, which are NaN as FP8.
    nans: u64,
}

fn samples(weight: &Tensor) -> impl Iterator<Item = Range<u64>> {
    let len = weight.byte_len();
    let starts = (0..len).step_by(len.div_ceil(SAMPLES).max(SAMPLE_BYTES) as usize);
    starts.map(move |start| start..len.min(start + SAMPLE_BYTES))
}

impl Magnitudes {
    fn of_each(weights: &[&Tensor]) -> Vec<Self> {
        let batches = weights.chunks(WEIGHTS_AT_ONCE).inspect(|batch| {
            batch.iter().for_each(|weight| samples(weight).for_each(|range| weight.expect(range)));
        });
        batches.flatten().map(|weight| Self::of(weight)).collect()
    }

    fn of(weight: &Tensor) -> Self {
        let mut evidence = Self::default();
        for Range { start, end } in samples(weight) {
            let mut bytes = vec![0; (end - start) as usize];
            // What cannot be read is no evidence, and is reported when it is needed.
            let sample = weight.read(start, &mut bytes).map_or(&[][..], |()| &bytes);
            // Zero has no sign, and a pruned weight is full of it.
            for &byte in sample.iter().filter(|&&byte| byte != 0) {
                evidence.bins[usize::from(byte >> 7)][usize::from(byte & 127) >> 3] += 1;
                evidence.nans += u64::from(byte & 127 == 127);
            }
        }
        evidence
    }

    fn add(mut self, other: &Self) -> Self {
        self.bins
            .as_flattened_mut()
            .iter_mut()
            .zip(other.bins.as_flattened())
            .for_each(|(sum, count)| *sum += count);
        Self { nans: self.nans + other.nans, ..self }
    }

    /// How far from symmetric the values are as integers, and as FP8, from 0 to 1.
    fn distances(&self) -> Option<[f64; 2]> {
        let totals = self.bins.map(|bins| bins.iter().sum::<u64>());
        let share = |sign: usize, bin: usize| self.bins[sign][bin] as f64 / totals[sign] as f64;
        let distance = |mirror: fn(usize) -> usize| {
            (0..16).map(|bin| (share(0, bin) - share(1, mirror(bin))).abs()).sum::<f64>() / 2.0
        };
        totals
            .iter()
            .all(|&total| total >= MIN_VALUES)
            .then(|| [distance(|bin| 15 - bin), distance(|bin| bin)])
    }

    fn verdict(&self) -> Option<Int8> {
        let [integer, fp8] = self.distances()?;
        let wins = |own: f64, other: f64| own < MAX_DISTANCE && other > own + MIN_MARGIN;
        (wins(integer, fp8).then_some(Int8::Integer))
            .or((wins(fp8, integer) && self.nans == 0).then_some(Int8::Fp8))
    }
}

pub struct Int8Readings {
    /// By the tensor's identity, where its own bytes settle it.
    own: HashMap<usize, Int8>,
    others: Result<Int8>,
}

impl Int8Readings {
    pub(super) fn of(
        modules: &[ModuleTensors<'_>],
        settings: &QuantizationSettings<'_>,
    ) -> (Self, Vec<Note>) {
        let is_open = |module: &&ModuleTensors<'_>| {
            module.codes.dtype() == ckpt_numeric::DType::I8 && module.scale_leaf().is_some()
        };
        let weights: Vec<&Tensor> =
            modules.iter().filter(is_open).map(|module| module.codes).collect();
        let flagged = match settings.config.and_then(|config| config.child("use_fp8_e4m3")) {
            Some(Value::Bool(true)) => {
                Some((Int8::Fp8, "as the config's use_fp8_e4m3 says".into()))
            }
            _ => settings
                .method()
                .filter(|method| method == "compressed-tensors")
                .map(|_| (Int8::Integer, "as the config says".into())),
        };
        let note = |reading, weights: usize, why: &Text| {
            let kind = if reading == Int8::Fp8 { "FP8 bit patterns" } else { "integers" };
            (weights > 0).then(|| {
                Note::new(text!("{} read as {kind}, {}", count(weights, "I8 weight"), why))
            })
        };
        if let Some((reading, why)) =
            settings.int8.map(|reading| (reading, text!("as {} says", Setting::Int8As))).or(flagged)
        {
            return (
                Self { own: HashMap::default(), others: Ok(reading) },
                Vec::from_iter(note(reading, weights.len(), &why)),
            );
        }

        let each = Magnitudes::of_each(&weights);
        let own: HashMap<usize, Int8> = weights
            .iter()
            .zip(&each)
            .filter_map(|(weight, own)| Some((weight.identity(), own.verdict()?)))
            .collect();
        let pooled = each.iter().fold(Magnitudes::default(), Magnitudes::add);
        let measure = pooled.distances().map_or(
            "there are too few values of each sign".to_owned(),
            |[integer, fp8]| {
                format!("their asymmetry is {integer:.2} as integers, and {fp8:.2} as FP8")
            },
        );
        let others = pooled.verdict().filter(|pooled| own.values().all(|own| own == pooled)).ok_or_else(|| {
            Error::invalid(format!("its I8 values may be integers or FP8 bit patterns, and they do not tell which: {measure}"))
                .with_help(text!("say which with {} or {}", Setting::Int8As.to("int8"), Setting::Int8As.to("fp8")))
        });
        let readings = Self { own, others };
        let read_as = |reading| {
            weights.iter().filter(|weight| readings.of_tensor(weight) == Ok(reading)).count()
        };
        let why = text!("since {measure} ({} overrides this)", Setting::Int8As);
        let notes = [Int8::Fp8, Int8::Integer]
            .into_iter()
            .filter_map(|reading| note(reading, read_as(reading), &why))
            .collect();
        (readings, notes)
    }

    fn of_tensor(&self, weight: &Tensor) -> Result<Int8> {
        self.own.get(&weight.identity()).map_or_else(|| self.others.clone(), |&own| Ok(own))
    }

    pub(super) fn of_weight(&self, module: &ModuleTensors<'_>) -> Result<Int8> {
        self.of_tensor(module.codes)
    }
}
