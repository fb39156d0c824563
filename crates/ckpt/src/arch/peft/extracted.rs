//! The config of an adapter that is made from a fine-tune's weights.

use indexmap::IndexSet;

use crate::arch::json::object;
use crate::arch::{Anatomy, Config, names};
use crate::model::{Value, key};

/// Modules with a matrix for a weight that are no `nn.Linear`, or that are best kept exact.
const OTHER_MODULES: &[&str] = &[
    "gate",
    "router",
    "relative_attention_bias",
    "classifier",
    "score",
    "audio_bos_eos_token",
    "bias_values",
];
/// How the names of classes end, and PEFT's names for their tasks. For its other tasks, PEFT wants
/// a head saved whether it changed or not.
const TASKS: &[(&str, &str)] = &[("ForCausalLM", "CAUSAL_LM"), ("LMHeadModel", "CAUSAL_LM")];

/// How a layer that PEFT can adapt stores its weight.
#[derive(Clone, Copy, PartialEq)]
pub enum Layer {
    OutputsFirst,
    /// transformers' `Conv1D`.
    InputsFirst,
}

impl Layer {
    /// That of `module`, whose weight is a matrix, unless it is an embedding, a head, a norm or a router.
    pub fn of(module: &str, anatomy: Option<&Anatomy>) -> Option<Self> {
        let weight = format!("{module}.weight");
        let last = key::split_leaf(module).1;
        let embedding = anatomy.and_then(|anatomy| anatomy.class()?.embedding.as_deref());
        let is_other = last.contains("embed")
            || last.ends_with("_emb")
            || last.contains("norm")
            || embedding == Some(module)
            || OTHER_MODULES.contains(&last)
            || names::is_token_embedding(&weight)
            || names::is_position_embedding(&weight)
            || names::is_head(&weight)
            || anatomy.and_then(Anatomy::head) == Some(weight);
        match anatomy.and_then(|anatomy| anatomy.is_conv1d(module)) {
            _ if is_other => None,
            Some(true) => Some(Self::InputsFirst),
            _ => Some(Self::OutputsFirst),
        }
    }
}

#[derive(Default)]
pub struct Extracted {
    rank: u64,
    base: String,
    task: Option<&'static str>,
    targets: IndexSet<String>,
    has_conv1d: bool,
    /// The modules that are saved whole.
    pub copies: IndexSet<String>,
    /// Whether the targets' biases are saved.
    pub has_biases: bool,
    /// Those of them that share a tensor with another.
    pub tied: IndexSet<String>,
    /// Whether one of those has a bias, which PEFT would drop if it tied them.
    pub has_a_tied_bias: bool,
}

impl Extracted {
    pub fn new(rank: u64, base: &str, anatomy: Option<&Anatomy>) -> Self {
        let class = anatomy.and_then(Anatomy::class_name).unwrap_or_default();
        let task = TASKS.iter().find(|(end, _)| class.ends_with(end)).map(|(_, task)| *task);
        Self { rank, base: base.to_owned(), task, ..Self::default() }
    }

    pub fn add_target(&mut self, module: &str, is_conv1d: bool) {
        self.targets.insert(module.to_owned());
        self.has_conv1d |= is_conv1d;
    }

    /// `lora_alpha` is the rank, so the factors' product is added as it is.
    pub fn config(&self) -> Config {
        let list = |names: &IndexSet<String>| match names.is_empty() {
            true => Value::None,
            false => Value::List(names.iter().map(|name| Value::text(name)).collect()),
        };
        let mut settings = vec![
            ("peft_type", Value::text("LORA")),
            ("task_type", self.task.map_or(Value::None, Value::text)),
            ("base_model_name_or_path", Value::text(&self.base)),
            ("r", Value::integer(self.rank.into())),
            ("lora_alpha", Value::integer(self.rank.into())),
            ("target_modules", list(&self.targets)),
            ("modules_to_save", list(&self.copies)),
            ("bias", Value::text(if self.has_biases { "lora_only" } else { "none" })),
            ("fan_in_fan_out", Value::Bool(self.has_conv1d)),
            ("inference_mode", Value::Bool(true)),
        ];
        // PEFT 0.22 ties only a head of the usual name, and releases before 0.18 do not know the key.
        let keeps_ties = !self.has_a_tied_bias
            && self.tied.iter().map(|module| format!("{module}.weight")).eq([names::HEAD]);
        settings.extend(keeps_ties.then_some(("ensure_weight_tying", Value::Bool(true))));
        Config::derived(Some(&object(settings)))
    }
}
