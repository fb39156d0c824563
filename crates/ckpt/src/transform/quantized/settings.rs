//! What a model's config says of its quantization.

use super::Int8;
use crate::error::{Error, Result};
use crate::model::Value;
use crate::wording::{Setting, text};

/// The keys of a `config.json` that describe it.
pub const CONFIG_KEYS: &[&str] =
    &["quantization", "quantization_config", "compression_config", "use_fp8_e4m3"];
/// The files that some tools describe it in.
pub const CONFIG_FILES: &[&str] =
    &["quantize_config.json", "quant_config.json", "hf_quant_config.json"];
const METHODS: &[&str] = &[
    "fp8",
    "fbgemm_fp8",
    "compressed-tensors",
    "bitsandbytes",
    "gptq",
    "awq",
    "mxfp4",
    "modelopt",
];

#[derive(Default)]
pub struct QuantizationSettings<'a> {
    pub config: Option<&'a Value>,
    /// The contents of one of [`CONFIG_FILES`].
    pub file: Option<&'a Value>,
    /// What the user says that I8 weights are.
    pub int8: Option<Int8>,
    /// Whether the tensors are only one shard's, so that a scale may be elsewhere.
    pub is_a_part: bool,
}

impl QuantizationSettings<'_> {
    fn sections(&self) -> impl Iterator<Item = &Value> {
        let configs = self
            .config
            .into_iter()
            .flat_map(|config| [Some(config), config.child("text_config")])
            .flatten();
        let stated =
            configs.flat_map(|config| CONFIG_KEYS.iter().filter_map(|key| config.child(key)));
        stated.chain(self.file).filter(|section| section.is_container())
    }

    pub(super) fn is_declared(&self) -> bool {
        self.sections().next().is_some()
    }

    pub(super) fn get(&self, key: &str) -> Option<&Value> {
        self.sections()
            .filter_map(|section| section.child(key))
            .find(|value| !matches!(value, Value::None))
    }

    pub(super) fn word(&self, key: &str) -> Option<String> {
        self.get(key)?.as_str().map(str::to_lowercase)
    }

    pub(super) fn method(&self) -> Option<String> {
        self.word("quant_method")
    }

    /// Another tool may well use the same names for tensors that it packs otherwise.
    pub fn require_known(&self) -> Result<()> {
        match self.method().filter(|method| !METHODS.contains(&&**method)) {
            Some(method) => Err(Error::unsupported(format!(
                "the quantization method {method} cannot be decoded"
            ))
            .with_help(text!(
                "without {}, the tensors are read as they are stored",
                Setting::Dequantize
            ))),
            None => Ok(()),
        }
    }

    /// Every value that compressed-tensors' groups of modules give for a key of their weights.
    pub(super) fn of_groups<'s>(&'s self, key: &'s str) -> impl Iterator<Item = &'s Value> {
        let groups = self.get("config_groups").map(Value::entries).unwrap_or_default();
        groups.iter().filter_map(move |(_, group)| group.child("weights")?.child(key))
    }

    /// Whether all of those groups give `key` a value that is `wanted`.
    fn all_groups(&self, key: &str, wanted: impl Fn(&Value) -> bool) -> bool {
        let groups = self.get("config_groups").map_or(0, |groups| groups.entries().len());
        groups > 0 && self.of_groups(key).filter(|value| wanted(value)).count() == groups
    }

    pub(super) fn is_asymmetric(&self) -> bool {
        self.all_groups("symmetric", |value| matches!(value, Value::Bool(false)))
    }

    /// Whether a column's group is not given by its position.
    pub(super) fn is_reordered(&self) -> bool {
        let is_true = |key| matches!(self.get(key), Some(Value::Bool(true)));
        is_true("desc_act") && !is_true("static_groups")
            || self.all_groups("actorder", |value| value.as_str() == Some("group"))
    }

    /// The sizes, along each axis of a matrix, that the config gives to what shares a scale.
    pub(super) fn blocks(&self) -> [Vec<u64>; 2] {
        let grids =
            self.get("weight_block_size").into_iter().chain(self.of_groups("block_structure"));
        let grids: Vec<Vec<u64>> =
            grids.filter_map(Value::as_sizes).filter(|sizes| sizes.len() == 2).collect();
        let groups = ["group_size", "q_group_size"]
            .into_iter()
            .filter_map(|key| self.get(key))
            .chain(self.of_groups("group_size"));
        // GPTQModel gives single layers other sizes, by regular expressions.
        let others = self.get("dynamic").map(Value::entries).unwrap_or_default().iter();
        let groups = groups.chain(others.filter_map(|(_, layers)| layers.child("group_size")));
        let along = |axis: usize| grids.iter().map(move |sizes| sizes[axis]);
        [along(0).collect(), along(1).chain(groups.filter_map(Value::as_u64)).collect()]
    }
}
