//! The options that a message can refer to, and what each front end calls them.

use std::fmt::Display;

/// Whether an option is only on or off.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Arity {
    Switch,
    Valued,
}

macro_rules! settings {
    ($($name:ident: $kind:ident, $flag:literal, $keyword:literal;)*) => {
        /// An option that the user can give.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
        pub enum Setting {
            $(#[doc = concat!("`", $flag, "`")] $name,)*
        }

        /// In the order of the variants.
        const TABLE: &[(Setting, Arity, &str, &str)] =
            &[$((Setting::$name, Arity::$kind, $flag, $keyword),)*];
    };
}

// A conversion's ledger stores options under their flags, so a flag is never spelled anew.
settings! {
    Add:          Switch, "--add",            "add";
    As:           Valued, "--as",             "as_";
    Base:         Valued, "--base",           "base";
    Config:       Valued, "--config",         "config";
    Context:      Valued, "--context",        "context";
    Dedup:        Switch, "--dedup",          "dedup";
    Delete:       Valued, "--delete",         "delete";
    Density:      Valued, "--density",        "density";
    Dequantize:   Switch, "--dequantize",     "dequantize";
    DType:        Valued, "--dtype",          "dtype";
    Ema:          Valued, "--ema",            "ema";
    Eos:          Valued, "--eos",            "eos";
    Exclude:      Valued, "--exclude",        "exclude";
    Force:        Switch, "--force",          "force";
    Imatrix:      Valued, "--imatrix",        "imatrix";
    Include:      Valued, "--include",        "include";
    InPlace:      Switch, "--in-place",       "in_place";
    Int8As:       Valued, "--int8-as",        "int8_as";
    Keep:         Valued, "--keep",           "keep";
    Last:         Valued, "--last",           "last";
    LearningRate: Valued, "--lr",             "lr";
    Layers:       Valued, "--layers",         "layers";
    LoraScale:    Valued, "--lora-scale",     "lora_scale";
    MaxShardSize: Valued, "--max-shard-size", "max_shard_size";
    MergeLora:    Valued, "--merge-lora",     "merge_lora";
    MergeRules:   Valued, "--merge-rules",    "merge_rules";
    Method:       Valued, "--method",         "method";
    Output:       Valued, "-o",               "output";
    Part:         Valued, "--part",           "part";
    Quantize:     Valued, "--quantize",       "quantize";
    Rank:         Valued, "--rank",           "rank";
    Ratio:        Valued, "--ratio",          "ratio";
    Recipe:       Valued, "--recipe",         "recipe";
    Rename:       Valued, "--rename",         "rename";
    Resume:       Switch, "--resume",         "resume";
    Root:         Valued, "--root",           "root";
    Salvage:      Switch, "--salvage",        "salvage";
    StripPrefix:  Valued, "--strip-prefix",   "strip_prefix";
    Tag:          Valued, "--tag",            "tag";
    Template:     Valued, "--template",       "template";
    Tokenizer:    Valued, "--tokenizer",      "tokenizer";
    TensorType:   Valued, "--tensor-type",    "tensor_type";
    Transpose:    Valued, "--transpose",      "transpose";
    Variant:      Valued, "--variant",        "variant";
    View:         Valued, "--view",           "view";
    VocabSize:    Valued, "--vocab-size",     "vocab_size";
    Weights:      Valued, "--weights",        "weights";
}

impl Setting {
    pub(crate) fn flag(self) -> &'static str {
        TABLE[self as usize].2
    }

    pub(crate) fn from_flag(flag: &str) -> Option<Self> {
        TABLE.iter().map(|row| row.0).find(|setting| setting.flag() == flag)
    }

    /// With a value, as in `--view stored`.
    pub fn to(self, value: impl Display) -> Mention {
        Mention { value: Some(value.to_string()), ..self.into() }
    }

    /// With a value that a shell needs in quotes, as in `--exclude '*.bias'`.
    pub(crate) fn to_pattern(self, pattern: impl Display) -> Mention {
        Mention { is_quoted: true, ..self.to(pattern) }
    }
}

/// A setting as a message names it: alone, or with a value.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Mention {
    setting: Setting,
    value: Option<String>,
    is_quoted: bool,
}

impl From<Setting> for Mention {
    fn from(setting: Setting) -> Self {
        Self { setting, value: None, is_quoted: false }
    }
}

impl Mention {
    /// As it is typed on a command line.
    pub fn as_flag(&self) -> String {
        let flag = self.setting.flag();
        match &self.value {
            None => flag.to_owned(),
            Some(value) if self.is_quoted => format!("{flag} '{value}'"),
            Some(value) => format!("{flag} {value}"),
        }
    }

    /// As it is written in a Python call.
    pub fn as_keyword(&self) -> String {
        let (_, kind, _, keyword) = TABLE[self.setting as usize];
        match &self.value {
            None if kind == Arity::Switch => format!("{keyword}=True"),
            None => format!("{keyword}="),
            Some(value) => {
                format!("{keyword}='{}'", value.replace('\\', r"\\").replace('\'', r"\'"))
            }
        }
    }
}
