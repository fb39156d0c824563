//! The keys and values that llama.cpp keeps of each token.
//!
//! The rules are those of `llama-hparams.cpp`, `llama-kv-cache*.cpp` and `create_memory`, as vendored
//! in llama-cpp-python 0.3.38.

use super::layers::{PATTERN, WINDOW, flag, is_recurrent, sheet};
use crate::arch::cache::{Cache, CachedLayer, unstated};
use crate::arch::layers::Sheet;
use crate::error::{Error, Result};
use crate::model::Value;

/// A cache has room for a multiple of so many tokens.
const GRAIN: u64 = 256;
/// The tokens that are computed at once by default, which a sliding window has room for too.
const BATCH: u64 = 512;

/// Parts of the names of architectures that keep nothing.
const KEEPING_NOTHING: &[&str] =
    &["bert", "t5encoder", "gemma-embedding", "clip", "dream", "llada"];
/// Architectures whose cache is compressed in ways of their own.
const COMPRESSING: &[&str] = &["deepseek4", "deepseek41", "minimax-m3"];

/// How many tokens llama.cpp has room for, in a layer that needs `tokens` of the `context`.
pub fn allocates(tokens: u64, context: u64) -> u64 {
    let needed = tokens.saturating_add(BATCH).min(context);
    needed.checked_next_multiple_of(GRAIN).unwrap_or(u64::MAX)
}

/// The cache of a GGUF with these keys, or `None` if they are no model's.
pub fn cache(keys: &Value) -> Result<Option<Cache>> {
    let Some(sheet) = sheet(keys)? else { return Ok(None) };
    let mut cache = Cache { allocates: Some(allocates), ..Cache::default() };
    if KEEPING_NOTHING.iter().any(|part| sheet.family.contains(part)) {
        return Ok(Some(cache));
    } else if COMPRESSING.contains(&&*sheet.family) {
        return Err(Error::unsupported(format!("the cache of {} is not known", sheet.family)));
    }
    let sharing = sheet.whole("attention.shared_kv_layers").unwrap_or(0);
    for layer in 0..sheet.count.saturating_sub(sharing) {
        match width(&sheet, layer)? {
            0 => cache.recurrent += 1,
            width => {
                let window = sheet.whole(WINDOW).filter(|size| *size > 0 && slides(&sheet, layer));
                cache.layers.push(CachedLayer { width, window });
            }
        }
    }
    Ok(Some(cache))
}

fn slides(sheet: &Sheet, layer: u64) -> bool {
    flag(sheet, PATTERN, layer).unwrap_or(sheet.family == "lfm2")
}

/// How many numbers a layer keeps of a token.
fn width(sheet: &Sheet, layer: u64) -> Result<u64> {
    let whole = |name: &str| sheet.in_layer(&format!("attention.{name}"), layer)?.as_u64();
    if is_recurrent(sheet, layer) || sheet.is_on("wkv.head_size") {
        return Ok(0);
    }
    let heads = whole("head_count").ok_or_else(|| unstated("its heads"))?;
    let kv_heads = whole("head_count_kv").unwrap_or(heads);
    if kv_heads == 0 {
        return Ok(0);
    }
    // The first layer's heads give the size of every layer's.
    let first_heads = sheet.in_layer("attention.head_count", 0).and_then(Value::as_u64);
    let usual = sheet.whole("embedding_length").and_then(|it| it.checked_div(first_heads?));
    let length = |name: &str| {
        let of_window = if slides(sheet, layer) { whole(&format!("{name}_swa")) } else { None };
        of_window.or(whole(name)).or(usual).ok_or_else(|| unstated("the size of its heads"))
    };
    // Latent attention reads its values out of its keys.
    let value = if whole("key_length_mla").is_some() { 0 } else { length("value_length")? };
    let has_index = flag(sheet, "attention.indexer.types", layer) != Some(false);
    let index = if has_index { whole("indexer.key_length").unwrap_or(0) } else { 0 };
    Ok(kv_heads.saturating_mul(length("key_length")?.saturating_add(value)).saturating_add(index))
}
