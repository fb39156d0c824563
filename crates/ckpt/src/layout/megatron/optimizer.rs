//! The optimizer's state in `torch_dist`: a tensor for each weight and field, or else flat buckets.

use foldhash::HashMap;

use super::{common, ranks, torch_dist};
use crate::error::{Error, Note, Result};
use crate::layout::{File, Tensors};
use crate::model::{Entry, Tensor, key};
use crate::source::Span;
use crate::wording::{Setting, text};

/// The field and the weight's name follow it.
const BY_WEIGHT: &str = "optimizer.state.";
const MASTERS: [&str; 2] = ["param", "fp32_param"];
/// Each weight starts at a multiple of this in its bucket, by `pad_param_start` of Megatron-Core 0.21.
const ALIGNMENT: u64 = 64;

/// With several optimizers, a name may start with `chained_0.`.
pub fn is_state(name: &str) -> bool {
    name.starts_with("optimizer.") || name.starts_with("chained_")
}

fn state(files: &[File]) -> impl Iterator<Item = Entry> {
    let catalogue = files.first().filter(|file| file.describes_others);
    let tensors = catalogue.into_iter().flat_map(|file| torch_dist::tensors(file.root()));
    tensors.filter(|entry| is_state(&entry.name))
}

fn field_and_weight(name: &str) -> Option<(&str, &str)> {
    let (field, weight) = name.split_once(BY_WEIGHT)?.1.split_once('.')?;
    Some((field, torch_dist::unwrapped(weight)))
}

/// `None` if the save has no such state.
pub fn view(files: &[File], model: &[Entry]) -> Option<Result<Tensors>> {
    let weights: HashMap<&str, &Entry> =
        model.iter().map(|entry| (torch_dist::unwrapped(&entry.name), entry)).collect();
    let (buckets, by_weight): (Vec<Entry>, Vec<Entry>) =
        state(files).partition(|entry| field_and_weight(&entry.name).is_none());
    if buckets.is_empty() && by_weight.is_empty() {
        return None;
    }
    let named = |entry: &Entry| {
        let (field, weight) = field_and_weight(&entry.name)?;
        let own = weights.get(weight);
        let tensor = own.and_then(|own| unflattened(&entry.tensor, own.tensor.shape()));
        let name = key::join(own.map_or(weight, |own| own.name.as_str()), field);
        Some(Entry::new(name, tensor.unwrap_or_else(|| entry.tensor.clone())))
    };
    let mut tensors = Tensors::from(Vec::from_iter(by_weight.iter().filter_map(named)));
    if buckets.is_empty() {
        return Some(Ok(tensors));
    }
    // Optimizers that need whole matrices pad their buckets in other ways.
    let optimizer = common::settings(files).and_then(|settings| settings.text("optimizer"));
    if optimizer.is_some_and(|name| !matches!(name, "adam" | "sgd")) {
        tensors.notes.push(Note::new(text!(
            "left out the flat buckets, whose padding cannot be told from their values ({} has them)",
            Setting::View.to("stored")
        )));
        return Some(Ok(tensors));
    }
    tensors.notes.push(Note::new(
        "the optimizer's state is in flat buckets, and nothing says which weight is where; their padding is shown as zeros",
    ));
    let blanked = |entry: &Entry| Ok(Entry::new(&entry.name, without_padding(&entry.tensor)?));
    Some(buckets.iter().map(blanked).collect::<Result<Vec<_>>>().map(|buckets| {
        tensors.entries.extend(buckets);
        tensors
    }))
}

/// `stored` in the `shape` of its weight.
///
/// Up to 0.13, it has an axis that counts the pieces along each of the weight's, and a last one
/// with each piece flat.
fn unflattened(stored: &Tensor, shape: &[u64]) -> Option<Tensor> {
    if stored.shape() == shape {
        return Some(stored.clone());
    }
    let (flat, counts) =
        stored.shape().split_last().filter(|(_, counts)| counts.len() == shape.len())?;
    let sizes: Vec<u64> = shape
        .iter()
        .zip(counts)
        .map(|(size, count)| size.checked_div(*count))
        .collect::<Option<_>>()?;
    if sizes.iter().product::<u64>() != *flat {
        return None;
    }
    let rank = shape.len() as u64;
    let axes: Vec<u64> = (0..rank).flat_map(|axis| [axis, rank + axis]).collect();
    stored.cut(0, &[counts, &sizes].concat()).ok()?.permuted(&axes).ok()?.cut(0, shape).ok()
}

/// A bucket with zeros for the gaps between its weights, where Megatron saves uninitialized memory.
///
/// Each gap is saved as a chunk of its own, which is short and starts where no weight can.
fn without_padding(bucket: &Tensor) -> Result<Tensor> {
    let mut pieces = bucket.runs();
    let mut start = 0u64;
    for piece in &mut pieces {
        let len = piece.element_count();
        if !start.is_multiple_of(ALIGNMENT) && start + len <= start.next_multiple_of(ALIGNMENT) {
            *piece = Tensor::stored(piece.dtype(), &[len], &Span::zeros(piece.byte_len()), 0)?;
        }
        start += len;
    }
    Tensor::chain(&pieces)?.cut(0, bucket.shape())
}

/// The master copies of a weight. Training resumes from them, so an edit must reach them too.
pub fn masters(files: &[File], name: &str, weight: &Tensor) -> Result<Vec<Tensor>> {
    let unplaced = || {
        Error::unsupported("training resumes from the optimizer's copy of it, which cannot be found in the flat buffers")
            .with_help(text!("set the stored tensor alone, with {}", Setting::View.to("stored")))
    };
    if files.iter().any(ranks::has_masters) {
        return Err(unplaced());
    }
    let name = torch_dist::unwrapped(name);
    let mut masters = Vec::new();
    for entry in state(files) {
        match field_and_weight(&entry.name) {
            None if key::ends_with(&entry.name, MASTERS[0]) => return Err(unplaced()),
            Some((field, own)) if own == name && MASTERS.contains(&field) => {
                masters.push(unflattened(&entry.tensor, weight.shape()).ok_or_else(unplaced)?);
            }
            _ => {}
        }
    }
    Ok(masters)
}
