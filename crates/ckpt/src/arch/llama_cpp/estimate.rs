//! How large a model would be in each of the usual mixes.

use ckpt_numeric::DType;

use super::names::LAYERS;
use super::{Mix, from_hugging_face, needs_f32};
use crate::arch::config::TIE_SETTING;
use crate::arch::layers::Stack;
use crate::arch::{Architecture, Config, names};
use crate::model::{Entry, Tensor, Value, key, untied};

/// The mixes that are worth choosing among, from the one that loses least.
const LADDER: &[&str] = &[
    "Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q4_K_M", "Q4_K_S", "IQ4_XS", "Q3_K_L", "Q3_K_M", "Q3_K_S",
    "Q2_K",
];

/// The modules that a mix treats apart, each with what models commonly call it.
const LOOKS: &[(&str, &[&str])] = &[
    (
        "attn_v",
        &["v_proj", "wv", "value", "kv_b_proj", "qkv_proj", "query_key_value", "c_attn", "Wqkv"],
    ),
    ("attn_k", &["k_proj", "wk", "key"]),
    ("attn_output", &["o_proj", "wo", "out_proj", "dense"]),
    ("ffn_down", &["down_proj", "w2", "fc2", "dense_4h_to_h", "c_proj"]),
    ("ffn_gate_inp", &["gate", "router"]),
    ("ssm_conv1d", &["conv1d"]),
];

/// A model's tensors under llama.cpp's names.
pub struct Estimate {
    entries: Vec<Entry>,
    sizes: Architecture,
    /// The keys of its GGUF, if `convert` can write one. Otherwise the names are guessed.
    pub keys: Option<Value>,
}

impl Estimate {
    pub fn of_keys(keys: &Value, entries: &[Entry]) -> Self {
        let sizes = super::sizes_for_mixes(keys, entries);
        Self { entries: entries.to_vec(), sizes, keys: Some(keys.clone()) }
    }

    /// `entries` have transformers' names, and are not quantized.
    pub fn of_config(config: &Config, entries: &[Entry]) -> Option<Self> {
        let is_tied = config.is_on(TIE_SETTING);
        let mut entries = Vec::from_iter(untied(entries).into_iter().cloned());
        entries.retain(|entry| !(names::is_buffer(entry) || is_tied && entry.name == names::HEAD));
        // The converter passes over a tensor that has another name than its slot.
        let matrices = |entries: &[Entry]| -> u64 {
            let matrices = entries.iter().filter(|entry| entry.tensor.shape().len() > 1);
            matrices.map(|entry| entry.tensor.element_count()).fold(0, u64::saturating_add)
        };
        if let Ok(converted) = from_hugging_face(config, &entries)
            && matrices(&converted.entries) >= matrices(&entries)
        {
            return Some(Self::of_keys(&converted.keys.to_value(), &converted.entries));
        }
        let stack = Stack::of(Some(config), &entries).ok()?;
        let sizes = Architecture::of(None, Some(config.root()), &entries);
        let entries = entries.iter().map(|entry| entry.renamed(guess(&entry.name, &stack)));
        Some(Self { entries: entries.collect(), sizes, keys: None })
    }

    /// The name of each mix and the size of the tensors in it, with 16-bit floats first.
    pub fn sizes(&self) -> Vec<(&'static str, u64)> {
        let unchosen = vec![None; self.entries.len()];
        let mixed = LADDER.iter().filter_map(|name| {
            let types = Mix::named(name).ok()?.types(&self.entries, &unchosen, &self.sizes, false);
            Some((*name, self.bytes(&types.ok()?)))
        });
        [("BF16", self.bytes(&unchosen))].into_iter().chain(mixed).collect()
    }

    fn bytes(&self, types: &[Option<DType>]) -> u64 {
        let bytes = |(Entry { name, tensor, .. }, dtype): (&Entry, &Option<DType>)| {
            let is_wide = needs_f32(name, tensor.shape()) && !name.ends_with(UNQUANTIZED);
            let dtype = dtype.unwrap_or(if is_wide { DType::F32 } else { DType::BF16 });
            Tensor::size_of(dtype, tensor.shape()).unwrap_or(tensor.byte_len())
        };
        self.entries.iter().zip(types).map(bytes).fold(0, u64::saturating_add)
    }
}

/// The end of a name that no mix applies to. A vision tower, for one, stays in 16 bits.
const UNQUANTIZED: &str = ".unquantized";

/// A name that a mix treats as it would the tensor's real name in a GGUF.
fn guess(name: &str, stack: &Stack) -> String {
    let module = name.trim_end_matches(".weight");
    match stack.layer_of(name) {
        Some(layer) if name.ends_with("bias") => format!("{LAYERS}.{layer}.bias"),
        Some(layer) => {
            let is_it = |ends: &[&str]| ends.iter().any(|end| key::ends_with(module, end));
            let known = LOOKS.iter().find(|(_, ends)| is_it(ends)).map_or("other", |row| row.0);
            format!("{LAYERS}.{layer}.{known}.weight")
        }
        None if names::is_token_embedding(name) => "token_embd.weight".to_owned(),
        None if names::is_head(name) => "output.weight".to_owned(),
        None => format!("{module}{UNQUANTIZED}"),
    }
}
