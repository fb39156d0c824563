//! Folding a PEFT LoRA adapter into its base model's weights.

use ckpt_numeric::{Class, DType};
use indexmap::IndexMap;

use super::elementwise::cast;
use super::low_rank;
use crate::error::{Error, Note, Result};
use crate::model::{Entry, Pattern, Tensor, Value, key};
use crate::text::{count, some_of};

/// The settings that are followed here, or that have no bearing on the merged weights.
#[rustfmt::skip]
const KNOWN_SETTINGS: &[&str] = &[
    "peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "fan_in_fan_out",
    "modules_to_save", "bias", "lora_bias", "init_lora_weights", "ensure_weight_tying",
    "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "lora_dropout",
    "auto_mapping", "base_model_name_or_path", "revision", "task_type", "inference_mode", "peft_version",
    "megatron_core", "qalora_group_size", "eva_config", "runtime_config", "merge_weights",
];
/// The other initialisations change the base weights too, which the adapter then presumes.
const PLAIN_STARTS: &[&str] = &["gaussian", "eva", "orthogonal"];
const EMBEDDINGS: &[&str] = &["embed_tokens.weight", "wte.weight", "word_embeddings.weight"];
const HEAD: &str = "lm_head.weight";

/// What an adapter has for one module.
#[derive(Default)]
struct Factors<'a> {
    a: Option<&'a Tensor>,
    b: Option<&'a Tensor>,
    bias: Option<&'a Tensor>,
    is_embedding: bool,
}

pub struct Merger<'a> {
    pub weights: IndexMap<String, Entry>,
    /// What merged weights are rounded to, if not to their own dtype.
    pub dtype: Option<DType>,
    /// Whether the config has the head be the embedding.
    pub ties_head: bool,
    pub notes: &'a mut Vec<Note>,
}

impl Merger<'_> {
    pub fn merge(&mut self, adapter: &[Entry], config: &Value) -> Result<()> {
        require_plain_lora(config)?;
        let (mut modules, mut whole) = (IndexMap::<String, Factors<'_>>::new(), Vec::new());
        for Entry { name, tensor, .. } in adapter {
            let parts = name.strip_prefix("base_model.model.").unwrap_or(name).split('.');
            let parts: Vec<&str> = parts
                .filter(|part| !matches!(*part, "default" | "base_layer" | "modules_to_save"))
                .collect();
            let Some(at) = parts.iter().position(|part| part.starts_with("lora_")) else {
                whole.push((parts.join("."), tensor));
                continue;
            };
            let factors = modules.entry(parts[..at].join(".")).or_default();
            factors.is_embedding = parts[at].starts_with("lora_embedding");
            match parts[at..] {
                ["lora_A", "weight"] | ["lora_embedding_A"] => factors.a = Some(tensor),
                ["lora_B", "weight"] | ["lora_embedding_B"] => factors.b = Some(tensor),
                ["lora_B", "bias"] => factors.bias = Some(tensor),
                _ => {
                    return Err(Error::unsupported(format!(
                        "{} is no part of a plain LoRA",
                        parts[at]
                    ))
                    .at_key(name));
                }
            }
        }
        if modules.is_empty() {
            return Err(Error::invalid("it has no lora_A and lora_B, as PEFT names them"));
        }

        let changed = modules
            .keys()
            .map(|module| key::join(module, "weight"))
            .chain(whole.iter().map(|(name, _)| name.clone()));
        let keeps_tie = matches!(config.child("ensure_weight_tying"), Some(Value::Bool(true)))
            && self.ties_head;
        let is_tied =
            |name: &str| name == HEAD || EMBEDDINGS.iter().any(|end| key::ends_with(name, end));
        if !keeps_tie && changed.into_iter().any(|name| is_tied(&name)) {
            self.untie_head();
        }
        let is_moot = |name: &str, weights: &IndexMap<_, _>| {
            keeps_tie && name == HEAD && !weights.contains_key(HEAD)
        };
        for (name, tensor) in
            whole.iter().filter(|(name, _)| !is_moot(name, &self.weights)).collect::<Vec<_>>()
        {
            self.replace(name, tensor)?;
        }
        for (module, factors) in &modules {
            if !is_moot(&key::join(module, "weight"), &self.weights) {
                self.fold(module, factors, config).map_err(|error| error.at_key(module))?;
            }
        }
        let replaced = (!whole.is_empty()).then(|| {
            format!(", and took {} from it whole", some_of(whole.iter().map(|(name, _)| name), 3))
        });
        self.notes.push(Note::new(format!(
            "merged the adapter into {}{}",
            count(modules.len(), "weight"),
            replaced.unwrap_or_default()
        )));
        Ok(())
    }

    /// An adapter changes the embedding and the head apart, though the base model has them as one.
    fn untie_head(&mut self) {
        let embedding = self
            .weights
            .values()
            .find(|entry| EMBEDDINGS.iter().any(|end| key::ends_with(&entry.name, end)))
            .cloned();
        if let Some(embedding) = embedding.filter(|_| std::mem::take(&mut self.ties_head)) {
            self.weights.entry(HEAD.to_owned()).or_insert_with(|| embedding.renamed(HEAD));
            self.notes.push(Note::new(format!(
                "the adapter unties {HEAD} from {}; a config that is written with it says so",
                embedding.name
            )));
        }
    }

    /// A model is saved with or without the name of its trunk, such as `transformer`.
    fn find(&self, name: &str) -> Option<String> {
        let shorter = name.split_once('.').map(|(_, rest)| rest);
        let trunk = self
            .weights
            .keys()
            .filter_map(|own| own.split_once('.'))
            .find(|(_, rest)| *rest == name);
        [
            Some(name.to_owned()),
            shorter.map(str::to_owned),
            trunk.map(|(trunk, _)| key::join(trunk, name)),
        ]
        .into_iter()
        .flatten()
        .find(|name| self.weights.contains_key(name))
    }

    fn replace(&mut self, name: &str, tensor: &Tensor) -> Result<()> {
        let name = self
            .find(name)
            .filter(|found| found.len() >= name.len() || found.contains('.'))
            .unwrap_or_else(|| name.to_owned());
        let old = self.weights.get(&name).map(|old| &old.tensor);
        if let Some(old) = old.filter(|old| old.shape() != tensor.shape()) {
            self.notes.push(Note::warning(format!(
                "{name} is now {:?} and not {:?}; the config must follow",
                tensor.shape(),
                old.shape()
            )));
        }
        let dtype = self.dtype.or(old.map(Tensor::dtype)).filter(|dtype| {
            dtype.class() == Class::Float && tensor.dtype().class() == Class::Float
        });
        self.weights
            .insert(name.clone(), Entry::new(name, cast(tensor, dtype.unwrap_or(tensor.dtype()))?));
        Ok(())
    }

    fn fold(&mut self, module: &str, factors: &Factors<'_>, config: &Value) -> Result<()> {
        let (Some(a), Some(b)) = (factors.a, factors.b) else {
            return Err(Error::damaged("it has only one of its two factors"));
        };
        let rank = a.shape().first().copied().unwrap_or(0);
        let stated = setting(config, "rank_pattern", "r", module)?;
        if stated != rank as f64 || rank == 0 {
            return Err(Error::damaged(format!(
                "the config gives it the rank {stated}, and it is {a}"
            )));
        }
        let is_stabilised = matches!(config.child("use_rslora"), Some(Value::Bool(true)));
        let scale = setting(config, "alpha_pattern", "lora_alpha", module)?
            / if is_stabilised { stated.sqrt() } else { stated };

        // A convolution's factors are matrices once their kernels are flattened.
        let (a, b) = (
            a.cut(0, &[rank, a.element_count() / rank])?,
            b.cut(0, &[b.element_count() / rank, rank])?,
        );
        let (inputs, outputs, name) = (a.shape()[1], b.shape()[0], self.require(module, "weight")?);
        let shape = self.weights[&name].tensor.shape();
        let is_transposed = match shape == [inputs, outputs] {
            true if inputs == outputs => factors.is_embedding || self.is_conv1d(&name, config),
            differently => differently,
        };
        let (left, right) =
            if is_transposed { (a.permuted(&[1, 0])?, b.permuted(&[1, 0])?) } else { (b, a) };
        self.add(&name, &left, &right, scale)?;
        if let Some(bias) = factors.bias {
            let one =
                Tensor::flat(DType::F32, &crate::source::Span::new_bytes(1f32.to_le_bytes()))?
                    .cut(0, &[1, 1])?;
            self.add(
                &self.require(module, "bias")?,
                &bias.cut(0, &[bias.element_count(), 1])?,
                &one,
                scale,
            )?;
        }
        Ok(())
    }

    /// Of a square weight, only the config tells. PEFT overrules it for GPT-2's layers, so we do.
    fn is_conv1d(&self, name: &str, config: &Value) -> bool {
        let beside = name
            .strip_suffix("c_proj.weight")
            .and_then(|block| self.weights.get(&format!("{block}c_attn.weight")));
        beside.map_or(matches!(config.child("fan_in_fan_out"), Some(Value::Bool(true))), |fused| {
            fused.tensor.shape().is_sorted()
        })
    }

    fn require(&self, module: &str, leaf: &str) -> Result<String> {
        let name = key::join(module, leaf);
        let found = self.find(&name).filter(|found| {
            self.weights[found].tensor.dtype().class() == Class::Float
                && !self.weights.contains_key(&format!("{found}.absmax"))
        });
        found.ok_or_else(|| {
            let is_quantized = [leaf, "qweight", "weight_packed"]
                .iter()
                .any(|leaf| self.find(&key::join(module, leaf)).is_some());
            match is_quantized {
                true => Error::invalid("the base model's weight is quantized")
                    .with_help("add --dequantize"),
                false => key::unknown(
                    format!("the base model has no {name}"),
                    &name,
                    self.weights.keys(),
                ),
            }
        })
    }

    fn add(&mut self, name: &str, left: &Tensor, right: &Tensor, scale: f64) -> Result<()> {
        let base = &mut self.weights[name].tensor;
        *base = cast(
            &low_rank::add(base, left, right, scale as f32)?,
            self.dtype.unwrap_or(base.dtype()),
        )?;
        Ok(())
    }
}

fn require_plain_lora(config: &Value) -> Result<()> {
    let refuse = |kind: String| {
        Err(Error::unsupported(format!("an adapter with {kind} cannot be merged"))
            .with_help("merge it with PEFT's merge_and_unload"))
    };
    let is_set = |value: &Value| {
        !matches!(value, Value::None | Value::Bool(false))
            && (!value.is_container() || value.children().next().is_some())
    };
    let word = |key| config.child(key).and_then(Value::as_str);
    if let Some(kind) = word("peft_type").filter(|kind| !kind.eq_ignore_ascii_case("lora")) {
        return refuse(format!("the peft_type {kind}"));
    }
    if let Some(start) =
        word("init_lora_weights").filter(|start| !PLAIN_STARTS.contains(&&*start.to_lowercase()))
    {
        return refuse(format!("the init_lora_weights {start}, which changes the base weights,"));
    }
    match config
        .entries()
        .iter()
        .find(|(key, value)| is_set(value) && !KNOWN_SETTINGS.contains(&&*key.as_key()))
    {
        Some((key, _)) if key.as_key() == "use_dora" => refuse("use_dora (DoRA)".to_owned()),
        Some((key, _)) => refuse(key.as_key().into_owned()),
        None => Ok(()),
    }
}

/// The number in the first of `patterns` that matches the end of `module`, or else under `default`.
fn setting(config: &Value, patterns: &str, default: &str, module: &str) -> Result<f64> {
    let mut found = config.child(default);
    for (pattern, value) in config.child(patterns).map(Value::entries).unwrap_or_default() {
        let pattern = pattern.as_key();
        // Most are plain names, and there can be one for every module.
        let is_a_name = pattern.chars().all(|c| c.is_alphanumeric() || matches!(c, '_' | '.'));
        if if is_a_name {
            key::ends_with(module, &pattern)
        } else {
            Pattern::regex(&format!(r"^(.*\.)?({pattern})$"))?.is_match(module)
        } {
            found = Some(value);
            break;
        }
    }
    found.and_then(Value::number).ok_or_else(|| {
        Error::damaged(format!("the config has no number for {default}"))
            .with_help("mend adapter_config.json")
    })
}
