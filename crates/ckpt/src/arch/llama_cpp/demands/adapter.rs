//! What llama.cpp demands of a LoRA, after `llama_adapter_lora_init_impl` in `src/llama-adapter.cpp`.

use foldhash::HashMap;
use indexmap::IndexMap;

use super::ARCHITECTURE;
use crate::arch::llama_cpp::architecture;
use crate::arch::review::{Editable, Review, Topic};
use crate::error::Error;
use crate::model::{Entry, Value};

const TYPE: &str = "adapter.type";
const CONVERT_AGAIN: &str = "convert the adapter again, with llama.cpp's convert_lora_to_gguf.py";

/// `base` has the keys and the tensors of the model that it is to be loaded with.
pub fn review_adapter(
    keys: &Value,
    entries: &[Entry],
    file: Editable<'_>,
    base: Option<(&Value, &[Entry])>,
    review: &mut Review,
) {
    review.checked.push("keys and factors");
    if keys.child(TYPE).and_then(Value::as_str) != Some("lora") {
        let help = format!("{} says so", file.set(TYPE, "lora", keys.child(TYPE).is_none()));
        let error = Error::invalid("llama.cpp takes only \"lora\"").at_key(TYPE);
        review.error(Topic::Settings, error.with_help(help));
    }
    let mut refuse = |name: &str, message: String, help: &'static str| {
        review.error(Topic::Adapter, Error::invalid(message).at_key(name).with_help(help));
    };
    let mut pairs = IndexMap::<&str, [Option<&[u64]>; 2]>::new();
    for Entry { name, tensor, .. } in entries {
        match name.rsplit_once('.') {
            Some((weight, end @ ("lora_a" | "lora_b"))) => {
                pairs.entry(weight).or_default()[usize::from(end == "lora_b")] =
                    Some(tensor.shape());
            }
            _ if name.ends_with("_norm.weight") => {}
            _ => refuse(name, "it is no factor of a LoRA".to_owned(), CONVERT_AGAIN),
        }
    }
    if let Some((weight, _)) = pairs.iter().find(|(_, pair)| pair.contains(&None)) {
        refuse(weight, "it has only one of its two factors".to_owned(), CONVERT_AGAIN);
    }
    let Some((base_keys, base_entries)) = base else { return };
    const OTHER: &str = "the adapter is for another model";
    let [own, theirs] = [keys, base_keys].map(|keys| architecture(keys).unwrap_or(""));
    if own != theirs {
        return refuse(
            ARCHITECTURE,
            format!("it is {own:?}, and the base model's is {theirs:?}"),
            OTHER,
        );
    }
    let shapes: HashMap<&str, &[u64]> =
        base_entries.iter().map(|it| (&*it.name, it.tensor.shape())).collect();
    let fault = |(weight, pair): (&&str, &[Option<&[u64]>; 2])| {
        let [Some(&[.., rows, inputs]), Some(&[.., outputs, _])] = *pair else { return None };
        // An embedding's first factor has a row for each token.
        let wanted =
            if weight.ends_with("token_embd.weight") { [rows, outputs] } else { [outputs, inputs] };
        let message = match shapes.get(weight) {
            None => "the base model does not have it".to_owned(),
            Some(shape) if !shape.ends_with(&wanted) => {
                format!("its factors make {wanted:?}, and the base model has {shape:?}")
            }
            Some(_) => return None,
        };
        Some(((*weight).to_owned(), message))
    };
    if let Some((weight, message)) = pairs.iter().find_map(fault) {
        refuse(&weight, message, OTHER);
    }
}
