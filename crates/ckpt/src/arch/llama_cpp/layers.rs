//! What a GGUF's keys say of each layer, and what llama.cpp takes for granted of it.
//!
//! The facts are from each `load_arch_hparams` in `src/models`, as vendored in llama-cpp-python 0.3.38.

use ckpt_numeric::DType;
use indexmap::IndexMap;

use super::{ARCHITECTURE, Keys};
use crate::arch::layers::{Sheet, Stack, select};
use crate::error::{Error, Note, Result};
use crate::model::{Entry, Value, key};

/// A flag for each layer that has a sliding window, or else the period of the layers that have none.
pub(super) const PATTERN: &str = "attention.sliding_window_pattern";
pub(super) const WINDOW: &str = "attention.sliding_window";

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
    let Some(architecture) = keys.child(ARCHITECTURE).and_then(Value::as_str) else {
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

    if let Some(windows) = usual_windows(&sheet) {
        let slides = windows.slides;
        sheet.settings.insert(WINDOW.to_owned(), Value::integer(windows.size.into()));
        sheet.set_each(PATTERN, |_, layer| Value::Bool(slides(layer)));
    }
    if SKIPPING_ROTARY.contains(&architecture) {
        sheet.settings.insert("rope.skip_interval".to_owned(), Value::Int(4));
    }
    if MOSTLY_RECURRENT.contains(&architecture) && !sheet.is_on("attention.recurrent_layers") {
        sheet.settings.entry("full_attention_interval".to_owned()).or_insert(Value::Int(4));
    }
    if architecture == "gemma3n" {
        let shared = Value::integer(sheet.count.saturating_sub(20).into());
        sheet.settings.insert("attention.shared_kv_layers".to_owned(), shared);
    }
    Ok(Some(sheet))
}

struct Windows<F> {
    size: u64,
    slides: F,
}

/// The sliding windows that llama.cpp gives a model whose keys do not list them.
fn usual_windows(sheet: &Sheet) -> Option<Windows<impl Fn(u64) -> bool + use<>>> {
    let &(_, period, full, window) = PATTERNS.iter().find(|row| row.0.contains(&&*sheet.family))?;
    let size = sheet.whole(WINDOW).unwrap_or(window);
    let has_none = size == 0 || sheet.family == "exaone4" && sheet.count != 64;
    if has_none || sheet.list(PATTERN).is_some() {
        return None;
    }
    let period = sheet.whole(PATTERN).unwrap_or(period);
    let of_full = if full == Full::First { 0 } else { period.saturating_sub(1) };
    Some(Windows { size, slides: move |layer: u64| layer.checked_rem(period) != Some(of_full) })
}

/// The layers of a GGUF with the keys `source` that `list` names. The keys that change go in `keys`.
pub fn rearrange_layers(
    source: &Value,
    entries: &[Entry],
    list: &str,
    keys: &mut Keys,
    notes: &mut Vec<Note>,
) -> Result<(Stack, Vec<u64>)> {
    let sheet = sheet(source)?.ok_or_else(|| Error::invalid("its keys have no block_count"))?;
    let stack = Stack::counted_by(Some(&sheet), entries)?;
    let picks = select(list, stack.count)?;
    stack.require_movable(entries, &picks, sheet.tells_layers_apart())?;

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
        let stated = source.child(&full_name(&name));
        if name == PATTERN && stated.and_then(Value::as_list).is_none() {
            let mut unlisted = Sheet::new(&sheet.family, count, 0, sheet.settings.clone())?;
            unlisted.settings.shift_remove(PATTERN);
            unlisted.settings.extend(stated.map(|period| (name.clone(), period.clone())));
            let is_usual = usual_windows(&unlisted).is_some_and(|Windows { slides, .. }| {
                (0..).zip(&picks).all(|(place, layer)| slides(place) == slides(*layer))
            });
            if is_usual {
                continue;
            }
            notes.push(Note::warning(format!(
                "the layers with a sliding window are no longer where llama.cpp expects them, so {} lists them; older releases of llama.cpp do not read that list",
                full_name(PATTERN)
            )));
        } else if stated.is_none() {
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
