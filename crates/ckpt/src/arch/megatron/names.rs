//! Megatron's names for whole tensors, as `sharded_state_dict` has them.

use foldhash::HashSet;
use indexmap::IndexSet;

use super::config;
use super::pieces::{EMBEDDING, HEAD, LAYERS, is_extra_state};
use super::settings::MegatronSettings;
use super::unsupported;
use crate::arch::Config;
use crate::arch::config::TIE_SETTING;
use crate::arch::framework::{Join, Naming, Row, choose_config};
use crate::error::{Note, Result};
use crate::model::{Entry, key};
use crate::text::count;
use crate::transform::elementwise::mapped;

/// The table, for what the names of a layer's tensors start with.
macro_rules! rows {
    ($layer:literal) => {
        rows!($layer:
            "attention_norm" => ["self_attention.linear_qkv.layer_norm_weight", "input_layernorm.weight"],
            "query_norm" => ["self_attention.q_layernorm.weight"],
            "key_norm" => ["self_attention.k_layernorm.weight"],
            "attention_output" => ["self_attention.linear_proj.{leaf}"],
            "feed_forward_norm" => ["mlp.linear_fc1.layer_norm_weight", "pre_mlp_layernorm.weight"],
            "down" => ["mlp.linear_fc2.{leaf}"],
            "router" => ["mlp.router.weight"],
            "expert_down" => ["mlp.experts.experts.linear_fc2.weight", "mlp.experts.experts.{expert}.linear_fc2.weight"],
            "shared_router" => ["mlp.shared_experts.gate_weight"],
            "shared_down" => ["mlp.shared_experts.linear_fc2.weight"],
            // With `singleton_local_shards`, the halves of `linear_fc1` are apart.
            "gate" => ["mlp.linear_fc1.{leaf}_w"],
            "up" => ["mlp.linear_fc1.{leaf}_v"],
            "expert_gate" => ["mlp.experts.experts.{expert}.linear_fc1.weight_w"],
            "expert_up" => ["mlp.experts.experts.{expert}.linear_fc1.weight_v"],
            "shared_gate" => ["mlp.shared_experts.linear_fc1.weight_w"],
            "shared_up" => ["mlp.shared_experts.linear_fc1.weight_v"];
            Grouped ["query", "key", "value"] => ["self_attention.linear_qkv.{leaf}"],
            Rows ["gate", "up"] => ["mlp.linear_fc1.{leaf}"],
            Rows ["expert_gate", "expert_up"] => ["mlp.experts.experts.linear_fc1.weight", "mlp.experts.experts.{expert}.linear_fc1.weight"],
            Rows ["shared_gate", "shared_up"] => ["mlp.shared_experts.linear_fc1.weight"]
        )
    };
    (
        $layer:literal:
        $($role:literal => [$($name:literal),*]),*;
        $($join:ident $roles:tt => [$($fused:literal),*]),*
    ) => {
        &[
            Row::plain("embedding", &[EMBEDDING]),
            Row::plain("final_norm", &["decoder.final_layernorm.weight"]),
            Row::plain("head", &[HEAD]),
            $(Row::fused(Join::$join, &$roles, &[$(concat!($layer, $fused)),*]),)*
            $(Row::plain($role, &[$(concat!($layer, $name)),*]),)*
        ]
    };
}

/// Where all layers are alike, each name stands for all of them, stacked.
const STACKED: &[Row] = rows!("decoder.layers.");
const NUMBERED: &[Row] = rows!("decoder.layers.{layer}.");

/// The norm before experts: as the local layers name it, and as Transformer Engine's do.
const EXPERTS_NORM: [&str; 2] = ["mlp.linear_fc1.layer_norm_weight", "pre_mlp_layernorm.weight"];
/// The layers that predict further tokens. The model's own logits do not depend on them.
const MULTI_TOKEN: &str = "mtp.";

fn naming(is_numbered: bool, pairs_rotary_rows: bool) -> Naming<'static> {
    let rows = if is_numbered { NUMBERED } else { STACKED };
    Naming { framework: "Megatron", rows, pairs_rotary_rows, pads_vocabulary: true }
}

pub fn is_in_its_naming(entries: &[Entry]) -> bool {
    let is_of_a_layer =
        |name: &str| name.starts_with(LAYERS) && name.contains("self_attention.linear_");
    entries.iter().any(|entry| is_of_a_layer(&entry.name))
}

fn is_numbered(name: &str) -> bool {
    name.strip_prefix(LAYERS).and_then(|rest| rest.split('.').next()).is_some_and(key::is_number)
}

/// The config, and the tensors as `save_pretrained` has them.
pub fn to_hugging_face(
    settings: Option<&MegatronSettings<'_>>,
    given: Option<&Config>,
    entries: &[Entry],
) -> Result<(Config, Vec<Entry>, Vec<Note>)> {
    let embedding = entries.iter().find(|entry| entry.name == EMBEDDING);
    let rows = embedding.and_then(|entry| entry.tensor.shape().first().copied());
    let own = match (settings, rows) {
        (_, None) => Err(config::needs_a_config(format!("there is no {EMBEDDING}"))),
        (None, _) => {
            Err(config::needs_a_config("the save has no args and no run_config.yaml".into()))
        }
        (Some(settings), Some(rows)) if given.is_some() => config::of(settings, rows),
        (Some(settings), Some(rows)) => config::of(settings, rows)
            .and_then(|own| unsupported::require_stock_code(settings).map(|()| own)),
    };
    let mut notes = Vec::new();
    let config = choose_config(own, given, &mut notes)?;
    if let (Some(settings), Some(rows), None) = (settings, rows, given) {
        notes.extend(config::notes(settings, rows));
    }

    let is_on = |name| settings.is_some_and(|settings| settings.is_on(name));
    let mut entries = weights(entries, settings.is_some_and(MegatronSettings::is_tied), &mut notes);
    if is_on("layernorm_zero_centered_gamma") {
        let is_a_gain =
            |name: &str| name.ends_with("layernorm.weight") || name.ends_with("layer_norm_weight");
        for entry in entries.iter_mut().filter(|entry| is_a_gain(&entry.name)) {
            entry.tensor = mapped(&entry.tensor, |gain| gain + 1.0)?;
        }
        notes.push(Note::new("the norms' gains are saved less one, which is added back in F32"));
    }
    let is_numbered = entries.iter().any(|entry| is_numbered(&entry.name));
    let (entries, more) =
        naming(is_numbered, is_on("rotary_interleaved")).read(&config, &entries)?;
    Ok((config, entries, [notes, more].concat()))
}

/// `entries` less second copies, and what the model's logits do not depend on.
fn weights(entries: &[Entry], is_tied: bool, notes: &mut Vec<Note>) -> Vec<Entry> {
    let names: HashSet<&str> = entries.iter().map(|entry| &*entry.name).collect();
    let is_a_copy = |name: &str| match name.strip_suffix(EXPERTS_NORM[0]) {
        Some(layer) => names.contains(&*format!("{layer}{}", EXPERTS_NORM[1])),
        None => is_tied && name == HEAD,
    };
    let kept =
        entries.iter().filter(|entry| !is_extra_state(&entry.name) && !is_a_copy(&entry.name));
    let (further, own): (Vec<Entry>, _) =
        kept.cloned().partition(|entry| entry.name.starts_with(MULTI_TOKEN));
    if !further.is_empty() {
        notes.push(Note::warning(format!(
            "left out the {} of multi-token prediction, which the next token does not depend on",
            count(further.len(), "tensor")
        )));
    }
    own
}

/// The other way round from [`to_hugging_face`].
pub fn from_hugging_face(config: &Config, entries: &[Entry]) -> Result<Vec<Entry>> {
    let is_numbered = super::flags::layer_pattern(config)?.is_some();
    let mut written = naming(is_numbered, false).write(config, entries)?;
    if config.is_on(TIE_SETTING) {
        written.retain(|entry| entry.name != HEAD);
    }
    // Megatron passes over what it does not ask for, so with both names either kind of layer loads.
    let names: HashSet<&str> = written.iter().map(|entry| &*entry.name).collect();
    let twin = |entry: &Entry| {
        let layer = entry.name.strip_suffix(EXPERTS_NORM[0])?;
        let has_experts = names.contains(&*format!("{layer}mlp.router.weight"));
        has_experts.then(|| entry.renamed(format!("{layer}{}", EXPERTS_NORM[1])))
    };
    let twins: Vec<Entry> = written.iter().filter_map(twin).collect();
    written.extend(twins);
    Ok(written)
}

/// The items that Megatron's modules ask for beside the `written` tensors. Each may be empty.
///
/// One is named for its place among the layers and experts that its module is stacked over, as
/// `ShardedObject.unique_key` has it. The linear layers need theirs. Under Transformer Engine, so do
/// the norms and the attention.
pub fn extra_states(written: &[Entry]) -> Vec<String> {
    let mut items = IndexSet::new();
    for entry in written.iter().filter(|entry| entry.name.starts_with("decoder.")) {
        let Some(module) = entry.name.strip_suffix(".weight") else { continue };
        let own_axes = if module.ends_with("layernorm") { 1 } else { 2 };
        let shape = entry.tensor.shape();
        let stack = match &shape[..shape.len().saturating_sub(own_axes)] {
            [] => &[1],
            stack => stack,
        };
        let attention = module.strip_suffix("linear_proj").map(|it| format!("{it}core_attention"));
        let own = (!module.ends_with("router")).then(|| module.to_owned());
        for module in own.into_iter().chain(attention) {
            items.extend(places(stack).map(|place| format!("{module}._extra_state/shard_{place}")));
        }
    }
    items.into_iter().collect()
}

/// `0.0_2.4` to `1.3_2.4`, for the sizes 2 and 4.
fn places(sizes: &[u64]) -> impl Iterator<Item = String> {
    let dotted = |numbers: &[u64]| Vec::from_iter(numbers.iter().map(u64::to_string)).join(".");
    (0..sizes.iter().product()).map(move |mut number: u64| {
        let mut place = vec![0; sizes.len()];
        for (index, size) in place.iter_mut().zip(sizes).rev() {
            (*index, number) = (number % size, number / size);
        }
        format!("{}_{}", dotted(&place), dotted(sizes))
    })
}
