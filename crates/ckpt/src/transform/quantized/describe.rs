//! How a model is quantized, in words.

use ckpt_numeric::{Class, DType};
use indexmap::IndexSet;

use super::Weight;
use crate::model::{Entry, Value};
use crate::text::{count, some_of};

/// The best that is known: the schemes of `weights`, or what the file has `stated`, or what the
/// config declares, or the narrow dtypes among `entries`.
pub fn describe(
    entries: &[Entry],
    weights: &[Weight],
    stated: Option<&str>,
    config: Option<&Value>,
) -> Option<String> {
    schemes(weights)
        .or_else(|| stated.map(str::to_owned))
        .or_else(|| declared(config?))
        .or_else(|| narrow_dtypes(entries))
}

/// The schemes in words, the commonest first.
fn schemes(weights: &[Weight]) -> Option<String> {
    let mut counts = indexmap::IndexMap::<&str, usize>::new();
    weights.iter().for_each(|weight| *counts.entry(&weight.scheme).or_default() += 1);
    counts.sort_by_cached_key(|_, count| std::cmp::Reverse(*count));
    let each =
        counts.iter().map(|(scheme, weights)| format!("{scheme} ({})", count(*weights, "weight")));
    (!counts.is_empty()).then(|| some_of(each, 3))
}

fn declared(config: &Value) -> Option<String> {
    let section = config.child("quantization_config").or(config.child("quantization"))?;
    let method = section.child("quant_method").map(|method| method.as_key().into_owned());
    let bits = section.child("bits").map(|bits| format!("{bits} bits"));
    method.into_iter().chain(bits).reduce(|method, bits| format!("{method}, {bits}"))
}

fn narrow_dtypes(entries: &[Entry]) -> Option<String> {
    let is_narrow = |dtype: &DType| matches!(dtype.class(), Class::Block | Class::Minifloat);
    let dtypes: IndexSet<DType> =
        entries.iter().map(|entry| entry.tensor.dtype()).filter(is_narrow).collect();
    (!dtypes.is_empty()).then(|| some_of(dtypes, 4))
}
