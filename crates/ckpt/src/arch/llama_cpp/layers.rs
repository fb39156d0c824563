//! What a GGUF's keys say of each layer, and what llama.cpp takes for granted of it.
//!
//! The facts are from each `load_arch_hparams` in `src/models`, as vendored in llama-cpp-python 0.3.38.

use ckpt_numeric::DType;
use indexmap::IndexMap;

use super::{Keys, architecture};
use crate::arch::layers::{Sheet, Stack, select};
use crate::error::{Error, Result};
use crate::model::{Entry, Value, key};

/// A flag for each layer that has a sliding window, or else the period of the layers that have none.
pub(super) const PATTERN: &str = "attention.sliding_window_pattern";
/// Where a [`Sheet`] keeps that period once it has the flags. No file has this key.
const PERIOD: &str = "attention.period";
pub(super) const WINDOW: &str = "attention.sliding_window";

/// Of so many layers, all but the last have linear attention.
const INTERVAL: &str = "full_attention_interval";

#[derive(Clone, Copy, PartialEq)]
enum Full {
    First,
    Last,
}

/// The architectures that have a pattern if the file has none: its period, which layer of each
/// period has full attention, and the window if the file has none.
const PATTERNS: &[(&[&str], u64, Full, u64)] = &[
    (&["gemma2"], 2, Full::Last, 4096),
    (&["gpt-oss"], 2, Full::Last, 0),
    (&["gemma3"], 6, Full::Last, 0),
    (&["gemma3n"], 5, Full::Last, 0),
    (&["plamo3"], 8, Full::Last, 0),
    (&["cohere2", "olmo2", "exaone4", "exaone-moe", "afmoe", "mellum"], 4, Full::Last, 0),
    (&["llama4"], 4, Full::Last, 8192),
    (&["cohere2moe", "laguna", "smallthinker"], 4, Full::First, 0),
];
/// Architectures whose every fourth layer has no rotary embedding, whatever the keys say.
const SKIPPING_ROTARY: &[&str] = &["smollm3", "llama4", "afmoe"];
/// Architectures whose every fourth layer has attention, unless the keys say otherwise.
const MOSTLY_RECURRENT: &[&str] = &["qwen3next", "qwen35", "qwen35moe"];
/// The numbers of layers by which llama.cpp knows a model that it computes differently.
const KNOWN_BY_DEPTH: &[(&str, &[u64])] = &[
    ("gemma2", &[46]),
    ("gemma3", &[62]),
    ("exaone4", &[64]),
    ("baichuan", &[32, 40]),
    ("deepseek2", &[26, 27]),
];

/// The keys of the model's architecture, without its name. `None` if they count no layers.
pub(super) fn sheet(keys: &Value) -> Result<Option<Sheet>> {
    let Some(architecture) = architecture(keys) else {
        return Ok(None);
    };
    let own = keys.entries().iter().filter_map(|(name, value)| {
        Some((key::under(name.as_str()?, architecture)?.to_owned(), value.clone()))
    });
    let settings = IndexMap::from_iter(own);
    let whole = |name: &str| settings.get(name).and_then(Value::as_u64);
    let Some(blocks) = whole("block_count") else { return Ok(None) };
    let predicting = whole("nextn_predict_layers").unwrap_or(0).min(blocks);
    let mut sheet = Sheet::new(architecture, blocks - predicting, predicting, settings)?;

    if sheet.list(PATTERN).is_none()
        && let Some(windows) = Windows::of(&sheet)
    {
        sheet.settings.insert(WINDOW.to_owned(), Value::integer(windows.size.into()));
        sheet.settings.insert(PERIOD.to_owned(), Value::integer(windows.period.into()));
        sheet.set_each(PATTERN, |_, layer| Value::Bool(windows.slides(layer)));
    }
    if SKIPPING_ROTARY.contains(&architecture) {
        sheet.settings.insert("rope.skip_interval".to_owned(), Value::Int(4));
    }
    if MOSTLY_RECURRENT.contains(&architecture) && !sheet.is_on("attention.recurrent_layers") {
        sheet.settings.entry(INTERVAL.to_owned()).or_insert(Value::Int(4));
    }
    if architecture == "gemma3n" {
        let shared = Value::integer(sheet.count.saturating_sub(20).into());
        sheet.settings.insert("attention.shared_kv_layers".to_owned(), shared);
    }
    Ok(Some(sheet))
}

/// What a list of flags has for `layer`.
pub(super) fn flag(sheet: &Sheet, name: &str, layer: u64) -> Option<bool> {
    let flag = sheet.list(name)?.get(layer as usize)?;
    Some(matches!(flag, Value::Bool(true) | Value::Int(1..)))
}

/// Whether the keys give `layer` linear attention.
pub(super) fn is_recurrent(sheet: &Sheet, layer: u64) -> bool {
    let by_interval = sheet.whole(INTERVAL).map(|interval| !(layer + 1).is_multiple_of(interval));
    flag(sheet, "attention.recurrent_layers", layer).or(by_interval) == Some(true)
}

/// Whether `layer` has full attention. It is `false` only in the architectures that need one such
/// layer. Without it their cache has no buffer, and `set_input_k_idxs` in `src/llama-kv-cache.cpp` aborts.
fn attends_in_full(sheet: &Sheet, layer: u64) -> bool {
    match (Windows::of(sheet), &*sheet.family) {
        (Some(windows), _) => !windows.slides(layer),
        (None, "gemma4") => flag(sheet, PATTERN, layer) != Some(true),
        (None, "lfm2" | "lfm2moe") => {
            sheet.in_layer("attention.head_count_kv", layer).and_then(Value::as_u64) != Some(0)
        }
        (None, family) => !MOSTLY_RECURRENT.contains(&family) || !is_recurrent(sheet, layer),
    }
}

/// Of how many layers one has full attention, where that goes by their numbers.
fn period(sheet: &Sheet) -> Option<u64> {
    let period = Windows::of(sheet).map(|windows| windows.period).or(sheet.whole(INTERVAL));
    period.filter(|period| *period > 0)
}

/// What to say of a model with these keys, if it needs a layer with full attention and has none.
pub(super) fn lack_of_full_attention(keys: &Value) -> Option<String> {
    let sheet = sheet(keys).ok()??;
    if sheet.count == 0 || (0..sheet.count).any(|layer| attends_in_full(&sheet, layer)) {
        return None;
    }
    let least = period(&sheet).map(|period| format!("; it takes at least {period} layers"));
    Some(format!(
        "no layer has full attention, and builds of llama.cpp such as b9222 abort on that{}",
        least.unwrap_or_default()
    ))
}

/// The sliding windows that llama.cpp gives a model by its layers' numbers.
struct Windows {
    size: u64,
    period: u64,
    /// Which layer of each period has none.
    full: u64,
}

impl Windows {
    fn of(sheet: &Sheet) -> Option<Self> {
        let &(_, period, full, size) =
            PATTERNS.iter().find(|row| row.0.contains(&&*sheet.family))?;
        let size = sheet.whole(WINDOW).unwrap_or(size);
        let period = sheet.whole(PATTERN).or(sheet.whole(PERIOD)).unwrap_or(period);
        let full = if full == Full::First { 0 } else { period.saturating_sub(1) };
        let has_none = size == 0 || sheet.family == "exaone4" && sheet.count != 64;
        (!has_none).then_some(Self { size, period, full })
    }

    fn slides(&self, layer: u64) -> bool {
        layer.checked_rem(self.period) != Some(self.full)
    }
}

/// Fails unless each of `picks` keeps its kind of attention, and one with full attention stays.
fn require_attention_kept(sheet: &Sheet, picks: &[u64]) -> Result<()> {
    let is_full = |layer: u64| attends_in_full(sheet, layer);
    // Only the newest releases read a list for such windows. The others would compute something else.
    let goes_by_number = Windows::of(sheet).is_some();
    let moved = (0..).zip(picks).find(|(place, layer)| is_full(*place) != is_full(**layer));
    let fault = match moved {
        Some((place, layer)) if goes_by_number => {
            format!("layer {layer} cannot become layer {place}")
        }
        _ if (0..sheet.count).any(is_full) && !picks.iter().copied().any(is_full) => {
            "one of those must stay".to_owned()
        }
        _ => return Ok(()),
    };
    Err(match period(sheet) {
        Some(period) => Error::unsupported(format!(
            "llama.cpp gives one layer in every {period} full attention, so {fault}"
        ))
        .with_help(format!("drop or repeat whole groups of {period} layers")),
        None => {
            Error::unsupported(format!("llama.cpp needs a layer with full attention, so {fault}"))
        }
    })
}

/// The layers of a GGUF with the keys `source` that `list` names. The keys that change go in `keys`.
pub fn rearrange_layers(
    source: &Value,
    entries: &[Entry],
    list: &str,
    keys: &mut Keys,
) -> Result<(Stack, Vec<u64>)> {
    let sheet = sheet(source)?.ok_or_else(|| Error::invalid("its keys have no block_count"))?;
    let stack = Stack::counted_by(Some(&sheet), entries)?;
    let picks = select(list, stack.count)?;
    stack.require_movable(entries, &picks, sheet.tells_layers_apart())?;
    require_attention_kept(&sheet, &picks)?;

    let count = picks.len() as u64;
    let depths = KNOWN_BY_DEPTH.iter().filter(|row| row.0 == sheet.family).flat_map(|row| row.1);
    if let Some(depth) = depths.into_iter().find(|it| (**it == count) != (**it == sheet.count)) {
        return Err(Error::unsupported(format!(
            "llama.cpp computes a {} of {depth} layers unlike any other, so this one cannot have {count}",
            sheet.family
        )));
    }
    let full_name = |name: &str| key::join(&sheet.family, name);
    keys.count(full_name("block_count"), count + sheet.predicting);
    for (name, value) in sheet.rearranged(&Vec::from_iter(picks.iter().map(|it| (&sheet, *it))))? {
        // What llama.cpp takes for granted gets no key, and a period stays one.
        let stated = source.child(&full_name(&name));
        if stated.is_none_or(|stated| stated.is_container() != value.is_container()) {
            continue;
        }
        let dtype = match value.as_list().and_then(<[_]>::first) {
            None => Some(DType::U32),
            Some(Value::Bool(_)) => Some(DType::BOOL),
            Some(Value::Int(_)) => Some(DType::I32),
            Some(Value::Float32(_) | Value::Float(_)) => Some(DType::F32),
            Some(_) => None,
        };
        keys.set(full_name(&name), value, dtype);
    }
    Ok((stack, picks))
}
