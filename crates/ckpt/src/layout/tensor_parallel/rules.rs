//! How `tensor_parallel` cuts each family, from its `slicing_configs.py`.

use crate::model::Entry;

/// How the pieces of a tensor make the whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Merge {
    /// Side by side along an axis.
    Axis(usize),
    /// Every piece is the whole.
    Replicated,
}

pub struct Family {
    pub model_type: &'static str,
    /// What transformers' class names start with.
    class_prefix: &'static str,
    /// Always cut along their width.
    embeddings: &'static [&'static str],
    /// The output layers, each with how the class name ends for a model that has it.
    heads: &'static [(&'static str, &'static str)],
    /// By the end of a name. What no rule names is replicated.
    rules: &'static [(&'static str, Merge)],
}

const FAMILIES: &[Family] = &[Family {
    model_type: "llama",
    class_prefix: "Llama",
    embeddings: &["embed_tokens.weight"],
    heads: &[("lm_head.weight", "ForCausalLM"), ("score.weight", "ForSequenceClassification")],
    rules: &[
        ("q_proj.weight", Merge::Axis(0)),
        ("k_proj.weight", Merge::Axis(0)),
        ("v_proj.weight", Merge::Axis(0)),
        ("o_proj.weight", Merge::Axis(1)),
        ("gate_proj.weight", Merge::Axis(0)),
        ("up_proj.weight", Merge::Axis(0)),
        ("down_proj.weight", Merge::Axis(1)),
        ("lm_head.weight", Merge::Axis(0)),
    ],
}];

fn ends_with(name: &str, end: &str) -> bool {
    name.strip_suffix(end).is_some_and(|before| before.is_empty() || before.ends_with('.'))
}

impl Family {
    pub fn named(model_type: &str) -> Option<&'static Self> {
        FAMILIES.iter().find(|family| family.model_type == model_type)
    }

    pub fn rule(&self, name: &str) -> Merge {
        self.rules
            .iter()
            .find(|(end, _)| ends_with(name, end))
            .map_or(Merge::Replicated, |(_, rule)| *rule)
    }

    pub fn is_embedding(&self, name: &str) -> bool {
        self.embeddings.iter().any(|end| ends_with(name, end))
    }

    pub fn is_head(&self, name: &str) -> bool {
        self.heads.iter().any(|(end, _)| ends_with(name, end))
    }

    /// The transformers class of the merged model, unless the config says it is only a relative.
    pub fn class(&self, model_type: Option<&str>, entries: &[Entry]) -> Option<String> {
        let head = self
            .heads
            .iter()
            .find(|(end, _)| entries.iter().any(|entry| ends_with(&entry.name, end)));
        (model_type == Some(self.model_type))
            .then(|| format!("{}{}", self.class_prefix, head.map_or("Model", |head| head.1)))
    }
}
