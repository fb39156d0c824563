//! What a tensor's name says by itself, in any naming, for when no config says more.

use super::Place;
use crate::error::Error;
use crate::model::{Entry, key};

/// The likeliest first.
const TOKEN_EMBEDDINGS: &[&str] = &[
    "embed_tokens",
    "tok_embeddings",
    "token_embd",
    "word_embeddings",
    "embed_in",
    "wte",
    "shared",
    "embedding",
    "embed",
    "emb",
];
const POSITION_EMBEDDINGS: &[&str] = &["wpe", "position_embeddings"];
/// What nearly every class in transformers calls the weight that makes the logits.
pub const HEAD: &str = "lm_head.weight";
/// BART and its kin add this buffer to the logits. It is [1, vocabulary].
pub const LOGITS_BIAS: &str = "final_logits_bias";
const HEADS: &[&str] = &["lm_head", "embed_out", "output", "head"];

/// Buffers that common layers register.
const BUFFERS: &[&str] = &[
    "inv_freq",
    "running_mean",
    "running_var",
    "num_batches_tracked",
    "position_ids",
    "masked_bias",
    "causal_mask",
];

/// What DataParallel, `torch.compile`, Lightning, FSDP and the like put before every name.
const OUTER_WRAPPERS: &[&str] = &[
    "module.",
    "_orig_mod.",
    "_forward_module.",
    "_fsdp_wrapped_module.",
    "_module.",
    "wrapped_model.",
    PEFT_WRAPPER,
];
pub const PEFT_WRAPPER: &str = "base_model.model.";
const INNER_WRAPPERS: &[&str] = &[
    "._orig_mod.",
    "._fsdp_wrapped_module.",
    "._checkpoint_wrapped_module.",
    ".tp_wrapped_module.",
];

/// The name of the module that has a tensor, without those around it.
fn module(name: &str) -> &str {
    name.rsplit('.').nth(1).unwrap_or("")
}

pub fn is_token_embedding(name: &str) -> bool {
    TOKEN_EMBEDDINGS.contains(&module(name))
}

pub fn is_position_embedding(name: &str) -> bool {
    POSITION_EMBEDDINGS.contains(&module(name))
}

/// Whether a tensor that is in no layer computes before the first, and not after the last.
pub fn is_before_the_layers(name: &str) -> bool {
    let is_of_an_embedding =
        is_token_embedding(name) || is_position_embedding(name) || name.contains("embed");
    is_of_an_embedding && !is_head(name)
}

pub fn is_head(name: &str) -> bool {
    HEADS.contains(&module(name)) && Place::split(name).is_none()
}

/// The one of `names` that is likeliest to be the weight of the tokens' embedding.
pub fn token_embedding<'a>(names: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let ranked = names.filter(|name| name.ends_with(".weight")).filter_map(|name| {
        Some((TOKEN_EMBEDDINGS.iter().position(|known| *known == module(name))?, name))
    });
    ranked.min_by_key(|(rank, _)| *rank).map(|(_, name)| name)
}

pub fn is_buffer(entry: &Entry) -> bool {
    let is_causal_mask = entry.name.ends_with(".bias") && entry.tensor.shape().len() == 4;
    is_causal_mask || BUFFERS.iter().any(|end| key::ends_with(&entry.name, end))
}

/// Whether it has the weights of one expert, or of all in a layer.
pub fn is_expert(name: &str) -> bool {
    name.contains(".experts.") || name.contains("_exps.") || Place::expert(name).is_some()
}

pub fn is_an_adapters(name: &str) -> bool {
    name.starts_with("lora_") || name.contains(".lora_")
}

/// The module that a factor of a LoRA is for, in PEFT's, kohya's or llama.cpp's naming.
pub fn module_of_a_factor(name: &str) -> Option<&str> {
    let (module, rest) = name.split_once(".lora_")?;
    let factors = ["A", "B", "a", "b", "down", "up", "embedding_A", "embedding_B"];
    (factors.contains(&rest.split('.').next()?) && !rest.ends_with(".bias")).then_some(module)
}

pub fn are_of_an_adapter(entries: &[Entry]) -> bool {
    entries.iter().any(|entry| is_an_adapters(&entry.name))
}

/// What wrappers have put in the names of a model.
pub struct Wrappers {
    /// What every name starts with.
    outer: String,
    inner: Vec<&'static str>,
}

impl Wrappers {
    pub fn of<'a>(names: impl Iterator<Item = &'a str> + Clone) -> Self {
        let mut outer = String::new();
        let is_next = |outer: &str, wrapper: &str| {
            let mut names = names.clone().peekable();
            names.peek().is_some() && names.all(|name| name[outer.len()..].starts_with(wrapper))
        };
        while let Some(wrapper) = OUTER_WRAPPERS.iter().find(|wrapper| is_next(&outer, wrapper)) {
            outer.push_str(wrapper);
        }
        let is_inside =
            |wrapper: &&str| names.clone().any(|name| name[outer.len()..].contains(*wrapper));
        Self { inner: INNER_WRAPPERS.iter().copied().filter(is_inside).collect(), outer }
    }

    /// The one in front, if any, and then those inside, which start with a dot.
    pub fn list(&self) -> Vec<String> {
        let outer = Some(&*self.outer).filter(|outer| !outer.is_empty());
        outer.iter().chain(&self.inner).map(|wrapper| (*wrapper).to_owned()).collect()
    }

    /// What transformers makes of them, if there are any.
    pub fn refusal(&self) -> Option<Error> {
        let first = self.list().into_iter().next()?;
        Some(Error::invalid(format!("transformers loads no name that has `{first}` in it")))
    }

    /// `name` as the model itself has it.
    pub fn strip(&self, name: &str) -> String {
        let mut name = name.strip_prefix(&self.outer).unwrap_or(name).to_owned();
        while let Some(wrapper) = self.inner.iter().find(|wrapper| name.contains(**wrapper)) {
            name = name.replace(wrapper, ".");
        }
        name
    }

    /// A name of the model's, beside the others.
    pub fn wrap(&self, name: &str) -> String {
        format!("{}{name}", self.outer)
    }
}

/// Whether it is one of the running means that torch's optimizers keep.
pub fn is_a_moment(name: &str) -> bool {
    name.contains("exp_avg") || name.ends_with("momentum_buffer")
}
