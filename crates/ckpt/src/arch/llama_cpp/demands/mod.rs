//! What llama.cpp demands of a GGUF, for each of its architectures.
//!
//! `scripts/tables/llama_cpp_demands.py` takes the table from llama.cpp's loaders. Its formulas keep
//! their names for the sizes, and have `i` for the number of a layer. The rules that all
//! architectures share are from `load_hparams` in `src/llama-model.cpp`.

mod adapter;
mod tensors;
mod tokenizer;

use foldhash::HashMap;
use indexmap::IndexMap;
use serde::Deserialize;

pub use self::adapter::review_adapter;
use super::ARCHITECTURE;
use super::layers::lack_of_full_attention;
use crate::arch::formula::Formula;
use crate::arch::json::one_or_more_counts;
use crate::arch::llama_cpp::tokenizer_keys::TOKENS;
use crate::arch::review::{Editable, Review, Topic};
use crate::arch::table::look_up;
use crate::error::Error;
use crate::model::{Entry, Value, key};
use crate::text::some_of;

const TABLE: &str = include_str!("table.jsonl");
const MAX_LAYERS: u64 = 512;
const CONVERT_AGAIN: &str = "`ckpt convert MODEL/ OUT.gguf --as llama.cpp` makes it anew";

/// Each size that every loader has, its key, and what a message calls it. A remedy changes the first
/// that will do.
const SIZES: [(&str, &str, &str); 13] = [
    ("n_layer_all", "*.block_count", "number of layers"),
    ("n_layer_nextn", "*.nextn_predict_layers", "number of drafting layers"),
    ("n_ctx_train", "*.context_length", "context"),
    ("n_embd", "*.embedding_length", "width"),
    ("n_ff", "*.feed_forward_length", "feed-forward size"),
    ("n_head_kv", "*.attention.head_count_kv", "number of key heads"),
    ("n_head", "*.attention.head_count", "number of heads"),
    ("n_embd_head_k", "*.attention.key_length", "size of a key"),
    ("n_embd_head_v", "*.attention.value_length", "size of a value"),
    ("n_rot", "*.rope.dimension_count", "number of rotated values"),
    ("n_expert", "*.expert_count", "number of experts"),
    ("n_expert_used", "*.expert_used_count", "number of experts used"),
    ("n_token_types", "tokenizer.ggml.token_type_count", "number of token types"),
];
const REQUIRED: [&str; 3] = ["*.block_count", "*.context_length", "*.embedding_length"];
const REFUSALS: [&str; 4] = [
    "n_layer_all == 0 or n_layer_all > 512",
    "n_layer_nextn > n_layer_all",
    "n_expert_used > n_expert",
    "n_expert > 0 and n_expert_used == 0",
];

/// A `*` in a key stands for the architecture, and in a tensor's name for a layer's number.
#[derive(Default, Deserialize)]
#[serde(default)]
struct ArchitectureRow {
    /// The keys that it reads, each with whether that may be a list.
    reads: IndexMap<String, bool>,
    keys: Vec<NeededKey>,
    /// The further sizes that its formulas name.
    fields: IndexMap<String, DemandedKey>,
    /// It raises an error if all the conditions of one hold.
    refusals: Vec<Vec<String>>,
    tensors: Vec<tensors::Wanted>,
    /// Whether it takes no other tensors.
    is_complete: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NeededKey {
    key: String,
    when: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct DemandedKey {
    key: String,
    is_zero_by_default: bool,
}

/// The row for all architectures.
#[derive(Deserialize)]
struct Common {
    reads: IndexMap<String, bool>,
    token_ids: Vec<String>,
    tokenizers: Vec<String>,
    merging_tokenizers: Vec<String>,
    pre_tokenizers: Vec<String>,
    rope_scalings: Vec<String>,
}

pub struct Demands<'a> {
    root: &'a Value,
    keys: HashMap<&'a str, &'a Value>,
    file: Editable<'a>,
    architecture: &'a str,
    common: Common,
    own: Option<ArchitectureRow>,
}

/// By their names in the formulas, those that are known and the same in every layer.
type Sizes<'a> = HashMap<&'a str, u64>;

/// Whether `entries` are meant for llama.cpp, and not for another program that uses its format.
pub fn are_of_a_model(entries: &[Entry]) -> bool {
    let is_in_a_block = |entry: &Entry| entry.name.split('.').take(2).any(|part| part == "blk");
    let has_layers = entries.iter().any(is_in_a_block);
    has_layers || entries.iter().any(|entry| entry.name == "output_norm.weight")
}

impl<'a> Demands<'a> {
    pub fn of(root: &'a Value, file: Editable<'a>) -> Self {
        let keys = root.entries().iter().filter(|(_, value)| value.as_tensor().is_none());
        let keys: HashMap<_, _> =
            keys.filter_map(|(key, value)| Some((key.as_str()?, value))).collect();
        let architecture = keys.get(ARCHITECTURE).copied().and_then(Value::as_str).unwrap_or("");
        let common = look_up(TABLE, "*").expect("the table has that row");
        let own = if architecture == "*" { None } else { look_up(TABLE, architecture) };
        Self { root, keys, file, architecture, common, own }
    }

    pub fn architecture(&self) -> &str {
        self.architecture
    }

    /// Whether it is a vision or audio encoder, which another loader reads.
    pub fn is_a_projector(&self) -> bool {
        self.architecture == "clip"
    }

    /// Whether it has the keys of a model at all. Other programs keep bare tensors in the format.
    pub fn has_sizes(&self) -> bool {
        self.keys
            .keys()
            .any(|key| key.ends_with(".block_count") || key.ends_with(".embedding_length"))
    }

    /// Whether llama.cpp reads this key, and so minds its type.
    pub fn reads(&self, name: &str) -> bool {
        self.takes_a_list(name).is_some() || tokenizer::LISTS.contains(&name)
    }

    fn takes_a_list(&self, name: &str) -> Option<bool> {
        let pattern =
            key::under(name, self.architecture).map_or(name.to_owned(), |rest| format!("*.{rest}"));
        let own = self.own.as_ref().and_then(|row| row.reads.get(&pattern));
        own.max(self.common.reads.get(&pattern)).copied()
    }

    pub fn review(&self, entries: &[Entry], review: &mut Review) {
        self.review_tokenizer(review);
        let Some(row) = &self.own else { return self.unknown_architecture(review) };
        review.checked.push("keys");
        review.knows_shapes = true;
        let sizes = self.sizes(None);
        let are_keys_usable =
            self.has_needed_keys(row, &sizes, review) & self.has_usable_values(review);
        self.refusals(row, &sizes, review);
        if let Some(lack) = lack_of_full_attention(self.root) {
            let help =
                "if layers were dropped, cut the whole model again, and keep one that has it";
            review.warning(Topic::Settings, Error::invalid(lack).with_help(help));
        }
        match are_keys_usable
            && sizes.get("n_layer_all").is_some_and(|all| (1..=MAX_LAYERS).contains(all))
        {
            true => self.review_tensors(row, entries, review),
            false => review.leave_open("the tensors, until the keys are mended".to_owned()),
        }
    }

    fn unknown_architecture(&self, review: &mut Review) {
        if self.architecture.is_empty() {
            let error = Error::invalid("it is not there as text, and llama.cpp needs it")
                .at_key(ARCHITECTURE);
            let command =
                self.file.set(&format!("{ARCHITECTURE}:str"), self.likely_architecture(), true);
            review.error(Topic::Settings, error.with_help(format!("{command} gives it")));
        } else {
            let error = Error::invalid(format!("llama.cpp does not know {:?}", self.architecture));
            let command = self.file.set(ARCHITECTURE, self.likely_architecture(), false);
            review.warning(
                Topic::Settings,
                error
                    .at_key(ARCHITECTURE)
                    .with_help(format!("a newer release or a fork may; if not, {command}")),
            );
        }
        review.leave_open("the keys and tensors, since the architecture is not known".to_owned());
    }

    /// The one that its keys start with.
    fn likely_architecture(&self) -> &str {
        let starts = self.keys.keys().filter_map(|key| key.strip_suffix(".block_count"));
        starts.filter(|start| *start != self.architecture).min().unwrap_or("NAME")
    }

    fn spelled(&self, pattern: &str) -> String {
        pattern.replace('*', self.architecture)
    }

    fn get(&self, pattern: &str) -> Option<&'a Value> {
        self.keys.get(&*self.spelled(pattern)).copied()
    }

    /// The key of a size that a formula names.
    fn key_of(&self, size: &str) -> Option<String> {
        let usual = SIZES.iter().find(|row| row.0 == size).map(|row| row.1);
        Some(self.spelled(usual.or_else(|| Some(&*self.own.as_ref()?.fields.get(size)?.key))?))
    }

    /// `instead` is a size and another value than its key has.
    fn sizes(&self, instead: Option<(&str, u64)>) -> Sizes<'_> {
        // `None` if there is no such key, and `Some(None)` if it gives no one number.
        let stated = |size: &str| match instead {
            Some((name, value)) if name == size => Some(Some(value)),
            _ => self.get(&self.key_of(size)?).map(one_number),
        };
        let or_zero = |size: &str| stated(size).unwrap_or(Some(0));
        // Where sliding layers have sizes of their own, which layers slide is not known here.
        let in_every_layer = |size: &str, default: Option<u64>| {
            let own = stated(size).unwrap_or(default);
            let sliding = self.get(&format!("{}_swa", self.key_of(size)?)).map_or(own, one_number);
            if own == sliding { own } else { None }
        };
        let heads = or_zero("n_head");
        let width =
            if self.get("*.features_length").is_some() { None } else { stated("n_embd").flatten() };
        let head = width.zip(heads).map(|(width, heads)| width.checked_div(heads).unwrap_or(0));
        let key_size = in_every_layer("n_embd_head_k", head);
        let [all, drafts] = [stated("n_layer_all").flatten(), or_zero("n_layer_nextn")];
        // Some dense models state one expert.
        let is_dense = or_zero("n_expert") == Some(1);
        let of_experts = |size: &str| if is_dense { None } else { or_zero(size) };
        let tokens = self.get(TOKENS).and_then(Value::as_list).map(|tokens| tokens.len() as u64);
        let mut sizes = vec![
            ("n_layer_all", all),
            ("n_layer_nextn", drafts),
            ("n_layer", all.zip(drafts).and_then(|(all, drafts)| all.checked_sub(drafts))),
            ("n_ctx_train", stated("n_ctx_train").flatten()),
            ("n_embd", width),
            ("n_ff", or_zero("n_ff")),
            ("n_head", heads),
            ("n_head_kv", stated("n_head_kv").unwrap_or(heads)),
            ("n_embd_head_k", key_size),
            ("n_embd_head_v", in_every_layer("n_embd_head_v", head)),
            ("n_rot", in_every_layer("n_rot", key_size)),
            ("n_expert", of_experts("n_expert")),
            ("n_expert_used", of_experts("n_expert_used")),
            ("n_token_types", or_zero("n_token_types")),
            (
                "n_vocab",
                if self.has_no_vocabulary() {
                    self.get("*.vocab_size").and_then(Value::as_u64)
                } else {
                    tokens
                },
            ),
        ];
        for (name, field) in self.own.iter().flat_map(|row| &row.fields) {
            sizes.push((name, stated(name).unwrap_or(field.is_zero_by_default.then_some(0))));
        }
        sizes.into_iter().filter_map(|(name, size)| Some((name, size?))).collect()
    }

    fn has_needed_keys(
        &self,
        row: &ArchitectureRow,
        sizes: &Sizes<'_>,
        review: &mut Review,
    ) -> bool {
        let own = row.keys.iter().filter(|it| all_hold(&it.when, sizes, 0) == Some(true));
        let needed = REQUIRED.into_iter().chain(own.map(|it| &*it.key));
        let missing: indexmap::IndexSet<&str> =
            needed.filter(|key| self.get(key).is_none()).collect();
        for pattern in &missing {
            let key = self.spelled(pattern);
            let help = format!("{} gives it the model's", self.file.set(&key, "VALUE", true));
            let error = Error::invalid("it is not there, and llama.cpp needs it").at_key(&key);
            review.error(Topic::Settings, error.with_help(help));
        }
        let is_a_size = |key: &&str| {
            SIZES.iter().any(|row| row.1 == *key) || row.fields.values().any(|it| it.key == *key)
        };
        !missing.iter().any(is_a_size)
    }

    fn has_usable_values(&self, review: &mut Review) -> bool {
        let layers = self.get("*.block_count").and_then(Value::as_u64);
        let mut lists: Vec<(&str, u64)> = self
            .keys
            .iter()
            .filter_map(|(key, value)| Some((*key, value.as_list()?.len() as u64)))
            .collect();
        lists.sort_unstable();
        let mut are_usable = true;
        for (key, length) in lists {
            let is_for_each_layer = SIZES.iter().any(|row| self.spelled(row.1) == key);
            let fault = match self.takes_a_list(key) {
                Some(false) => "it is a list, and llama.cpp takes one value".to_owned(),
                Some(true)
                    if is_for_each_layer && layers.is_some_and(|layers| layers != length) =>
                {
                    format!(
                        "it lists {length} values, and llama.cpp takes one, or one for each layer"
                    )
                }
                _ => continue,
            };
            let help = format!("{}, and then add it anew", self.file.delete(key));
            review.error(Topic::Settings, Error::invalid(fault).at_key(key).with_help(help));
            are_usable = false;
        }
        let key = self.spelled("*.rope.scaling.type");
        if let Some(kind) = self.get(&key).and_then(Value::as_str)
            && !self.common.rope_scalings.iter().any(|known| known == kind)
        {
            let error = Error::invalid(format!(
                "llama.cpp knows only {}, and not {kind:?}",
                self.common.rope_scalings.join(", ")
            ));
            let help =
                format!("a newer release may; if not, {}", self.file.set(&key, "NAME", false));
            review.warning(Topic::Settings, error.at_key(&key).with_help(help));
        }
        are_usable
    }

    fn refusals(&self, row: &ArchitectureRow, sizes: &Sizes<'_>, review: &mut Review) {
        let shared = REFUSALS.map(|condition| vec![condition.to_owned()]);
        let layers = sizes.get("n_layer_all").map_or(1, |all| (*all).clamp(1, MAX_LAYERS));
        let is_met = |when: &&Vec<String>| {
            (0..layers).any(|layer| all_hold(when, sizes, layer) == Some(true))
        };
        // One cause, such as a count of 0, often breaks several.
        let Some(last) =
            shared.iter().chain(&row.refusals).find(is_met).and_then(|when| when.last())
        else {
            return;
        };
        let worded = Formula(last)
            .reworded(|size| Some(self.key_of(size).unwrap_or_else(|| size.to_owned())));
        let named: indexmap::IndexSet<&str> = Formula(last).names().collect();
        let stated = named
            .iter()
            .filter_map(|size| Some(format!("{} is {}", self.key_of(size)?, sizes.get(size)?)));
        let error = Error::invalid(format!(
            "llama.cpp refuses a model where {}, and {}",
            worded.unwrap_or_default(),
            some_of(stated, 4)
        ));
        let help = named
            .iter()
            .rev()
            .find_map(|size| self.key_of(size))
            .map_or(CONVERT_AGAIN.to_owned(), |key| {
                format!("{} mends it", self.file.set(&key, "N", self.get(&key).is_none()))
            });
        review.error(Topic::Settings, error.with_help(help));
    }
}

/// The number that a key has, if it has one for all layers.
fn one_number(value: &Value) -> Option<u64> {
    let all = one_or_more_counts(value)?;
    all.first().copied().filter(|first| all.iter().all(|own| own == first))
}

fn lookup<'s>(sizes: &'s Sizes<'_>, layer: u64) -> impl Fn(&str) -> Option<Value> + 's {
    move |name| Some(Value::integer((if name == "i" { layer } else { *sizes.get(name)? }).into()))
}

/// `None` if that depends on what is not known.
fn all_hold(conditions: &[String], sizes: &Sizes<'_>, layer: u64) -> Option<bool> {
    let each: Vec<_> =
        conditions.iter().map(|it| Formula(it).holds(&lookup(sizes, layer))).collect();
    if each.contains(&Some(false)) {
        Some(false)
    } else {
        each.iter().all(Option::is_some).then_some(true)
    }
}
