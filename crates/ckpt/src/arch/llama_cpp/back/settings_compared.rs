//! A GGUF's settings, held against those that a config implies.

use indexmap::IndexSet;

use super::rotary::{BANDED, LONG, ONLY_RECORDED, SHORT, factors_in};
use super::stated::{
    DRAFT_LAYERS, LINEAR_SCALE, ORIGINAL_CONTEXT, SCALING_FACTOR, SCALING_TYPE, Stated,
};
use super::{Comparison, Mismatch, Stored};
use crate::arch::llama_cpp::model::Convertible;
use crate::arch::llama_cpp::rotary::SECTIONS_KEY;
use crate::arch::llama_cpp::{ARCHITECTURE, multimodal};
use crate::arch::{Anatomy, Config};
use crate::error::{Note, Result};
use crate::model::Value;

/// The keys that have no bearing on the last layer's states for a text, or none of their own.
const WITHOUT_BEARING: &[&str] = &[
    "classifier.output_labels",
    "n_deepstack_layers",
    "pooling_type",
    "rope.scaling.finetuned",
    "rope.scaling.yarn_ext_factor",
    "tensor_data_layout",
    DRAFT_LAYERS,
    LINEAR_SCALE,
    SECTIONS_KEY,
];

/// Two ways of working a number out in F32 differ by less.
const TOLERANCE: f64 = 1e-6;
/// Llama 3's factors magnify that.
const FACTORS_TOLERANCE: f64 = 1e-3;

impl Stored<'_> {
    /// `config` names its class.
    pub fn compare_settings(self, config: &Config) -> Result<Comparison> {
        let mismatches = mismatches(self, config)?;
        let Convertible { counterpart, mut settings, .. } = Convertible::of(&Anatomy::of(config))?;
        let met = counterpart.require_the_same_computation(config, &mut settings);
        let notes = met.and_then(|()| counterpart.compare_windows(config, &settings));
        let notes = notes.unwrap_or_else(|error| vec![Note::warning(error.text())]);
        Ok(Comparison { mismatches, notes })
    }
}

pub fn mismatches(gguf: Stored<'_>, config: &Config) -> Result<Vec<Mismatch>> {
    let Convertible { counterpart, mut settings, .. } = Convertible::of(&Anatomy::of(config))?;
    let described = counterpart.describe(config, &mut settings)?;
    let keys = described.keys.to_value();
    let [implied, found] = [&keys, gguf.keys].map(Stated::of);
    let mut comparison = Comparison::default();
    if !multimodal::is_or_holds(found.architecture, implied.architecture) {
        let [implied, found] = [&implied, &found].map(|it| Some(Value::text(it.architecture)));
        comparison.add(ARCHITECTURE, implied, found);
    }

    let is_stretched = described.entries.iter().any(|entry| entry.name == LONG)
        || implied.get(SCALING_TYPE).is_some_and(|kind| kind.as_str() == Some("yarn"))
        || implied.has("attention.temperature_scale");
    let counts = |name: &&str| match *name {
        ORIGINAL_CONTEXT => is_stretched,
        // The embedding shows it, and older files have no list for what llama.cpp assumes anyway.
        "vocab_size" => implied.has(name) && found.has(name),
        _ if counterpart.layer_keys.contains_key(*name) => found.has(name),
        // The converter copies any epsilon that a config has, and a family reads only one.
        _ if name.ends_with("_epsilon") => implied.has(name),
        _ => !WITHOUT_BEARING.contains(name) && ONLY_RECORDED.iter().all(|(_, own)| own != name),
    };
    let names = implied.names().chain(found.names()).chain([SCALING_TYPE, SCALING_FACTOR]);
    for name in names.filter(counts).collect::<IndexSet<_>>() {
        let [a, b] = [&implied, &found].map(|side| side.get(name));
        if !agree(a.as_ref(), b.as_ref()) {
            comparison.add(found.key(name), a, b);
        }
    }

    for name in [BANDED, LONG, SHORT] {
        let [a, b] = [factors_in(&described.entries, name)?, factors_in(gguf.entries, name)?];
        if !factors_agree(a.as_deref(), b.as_deref()) {
            let listed = |all: Vec<f64>| Value::List(all.into_iter().map(Value::Float).collect());
            comparison.add(name, a.map(listed), b.map(listed));
        }
    }
    Ok(comparison.mismatches)
}

/// To llama.cpp, a key that is absent and has no default is 0.
fn agree(a: Option<&Value>, b: Option<&Value>) -> bool {
    match (a, b) {
        (None, None) => true,
        (Some(only), None) | (None, Some(only)) => only.number() == Some(0.0),
        (Some(Value::List(a)), Some(Value::List(b))) => {
            a.len() == b.len() && a.iter().zip(b.iter()).all(|(a, b)| agree(Some(a), Some(b)))
        }
        (Some(Value::Bool(a)), Some(Value::Bool(b))) => a == b,
        (Some(Value::Int(a)), Some(Value::Int(b))) => a == b,
        (Some(Value::Str(a)), Some(Value::Str(b))) => a == b,
        (Some(a), Some(b)) => {
            a.number().zip(b.number()).is_some_and(|(a, b)| is_near(a, b, TOLERANCE))
        }
    }
}

fn factors_agree(a: Option<&[f64]>, b: Option<&[f64]>) -> bool {
    match (a, b) {
        (Some(a), Some(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| is_near(*a, *b, FACTORS_TOLERANCE))
        }
        (a, b) => a.or(b).unwrap_or_default().iter().all(|divisor| *divisor == 1.0),
    }
}

fn is_near(a: f64, b: f64, tolerance: f64) -> bool {
    (a - b).abs() <= tolerance * a.abs().min(b.abs())
}
