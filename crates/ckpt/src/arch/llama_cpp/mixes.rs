//! Which type each tensor gets in one of `llama-quantize`'s mixes.
//!
//! The choices are those of `src/llama-quant.cpp`, as vendored in llama-cpp-python 0.3.38.

use ckpt_numeric::DType::{self, *};

use crate::arch::{Architecture, Place};
use crate::error::{Error, Result};
use crate::model::{Entry, Value};
use crate::text::natural_order;

#[derive(Clone, Copy)]
pub struct Mix {
    pub name: &'static str,
    /// Its `general.file_type`.
    pub file_type: u64,
    /// The type of the tensors that no rule singles out.
    usual: DType,
}

#[rustfmt::skip]
const MIXES: &[(&str, u64, DType)] = &[
    ("Q8_0", 7, Q8_0), ("Q6_K", 18, Q6_K), ("Q5_K_M", 17, Q5_K), ("Q5_K_S", 16, Q5_K), ("Q5_1", 9, Q5_1),
    ("Q5_0", 8, Q5_0), ("Q4_K_M", 15, Q4_K), ("Q4_K_S", 14, Q4_K), ("Q4_1", 3, Q4_1), ("Q4_0", 2, Q4_0),
    ("IQ4_NL", 25, IQ4_NL), ("IQ4_XS", 30, IQ4_XS), ("MXFP4_MOE", 38, MXFP4), ("Q3_K_L", 13, Q3_K),
    ("Q3_K_M", 12, Q3_K), ("Q3_K_S", 11, Q3_K), ("Q2_K", 10, Q2_K), ("Q2_K_S", 21, Q2_K),
];
const ALIASES: &[(&str, &str)] =
    &[("Q3_K", "Q3_K_M"), ("Q4_K", "Q4_K_M"), ("Q5_K", "Q5_K_M"), ("MXFP4", "MXFP4_MOE")];

/// Parts of the names of matrices that are never quantized, beside those that must be F32.
#[rustfmt::skip]
const KEPT: &[&str] = &[
    "ffn_gate_tid2eid", "engram_gate", "altup", "laurel", "per_layer_model_proj", "ssm_conv1d", "conv2d_spatial",
    "a.conv1d.", "conv_dw", "a.gen.wav.quant.", "indexer.k_proj", "indexer.q_proj", "time_mix_w0", "time_mix_v0",
    "time_mix_v1", "time_mix_v2", "time_mix_a0", "time_mix_a1", "time_mix_a2", "time_mix_g1", "time_mix_g2",
    "attn_rel_b.", "sam.pos_embd", "sam.neck.", "sam.net_", ".rel_pos", ".patch_embd", ".patch_merger",
    "a.rvq.codebook", "mm.a.code_embd",
];
/// Architectures that `llama-quantize` has further exceptions for, by the letters and digits of their names.
const WITH_RULES_OF_THEIR_OWN: &[&str] = &[
    "limite",
    "inkling2",
    "inkling2loop",
    "zaya1",
    "metis16",
    "kimik31",
    "glm5next",
    "xing40",
    "vllmdecision2",
    "musespark",
];

#[derive(Clone, Copy, PartialEq)]
enum MixRole {
    Head,
    Value,
    Key,
    AttentionOutput,
    Down,
    Other,
}

/// A tensor, as the rules see it.
struct MixSubject<'a> {
    name: &'a str,
    columns: u64,
    kind: MixRole,
    /// Its position among the tensors of its kind, and how many layers those are spread over.
    at: u64,
    layers: u64,
}

impl Mix {
    pub fn named(name: &str) -> Result<Self> {
        let name = ALIASES
            .iter()
            .find(|(alias, _)| alias.eq_ignore_ascii_case(name))
            .map_or(name, |row| row.1);
        let row = MIXES.iter().find(|row| row.0.eq_ignore_ascii_case(name));
        row.map(|&(name, file_type, usual)| Self { name, file_type, usual }).ok_or_else(|| {
            let known = Vec::from_iter(MIXES.iter().map(|row| row.0)).join(", ");
            Error::unsupported(format!("this version cannot quantize to {name}"))
                .with_help(format!("a GGUF takes {known}; for vLLM's schemes, name a folder"))
        })
    }

    /// It loses too much without one.
    pub fn needs_importance(self) -> bool {
        self.name == "Q2_K_S"
    }

    /// For each of `entries`, its type if it is to be quantized. `chosen` has those that the user has set.
    pub fn types(
        self,
        entries: &[Entry],
        chosen: &[Option<DType>],
        sizes: &Architecture,
        has_importance: bool,
    ) -> Result<Vec<Option<DType>>> {
        let architecture = sizes.family.as_deref().unwrap_or_default();
        if WITH_RULES_OF_THEIR_OWN.contains(&&*architecture.replace(['-', '_', '.'], "")) {
            let error = Error::unsupported(format!(
                "the rules for quantizing a {architecture} model are not known"
            ));
            return Err(error.with_help("use llama-quantize"));
        }
        let is_tied = !entries.iter().any(|entry| entry.name == "output.weight");
        let kinds: Vec<MixRole> =
            entries.iter().map(|entry| kind_of(&entry.name, is_tied)).collect();
        let values = kinds.iter().filter(|kind| **kind == MixRole::Value).count() as u64;
        let mut order: Vec<usize> = (0..entries.len()).collect();
        order.sort_by(|&a, &b| natural_order(&entries[a].name, &entries[b].name));

        let mut types = vec![None; entries.len()];
        let mut seen = [0; 2];
        for at in order.into_iter().filter(|&at| may_be_quantized(&entries[at])) {
            let Entry { name, tensor, .. } = &entries[at];
            let columns = tensor.shape().last().copied().unwrap_or(0);
            let mut matrix = MixSubject {
                name,
                columns,
                kind: kinds[at],
                at: 0,
                layers: sizes.layers.unwrap_or(0),
            };
            let dtype = chosen[at].unwrap_or_else(|| {
                if let Some(counter) =
                    [MixRole::Value, MixRole::Down].iter().position(|kind| *kind == matrix.kind)
                {
                    matrix.at = seen[counter];
                    seen[counter] += 1;
                }
                match (matrix.kind, Place::split(name)) {
                    (MixRole::Value, _) => matrix.layers = values,
                    (MixRole::Down, Some((_, layer, _))) if sizes.experts > Some(1) => {
                        matrix.at = layer
                    }
                    _ => {}
                }
                self.choose(&matrix, sizes, has_importance)
            });
            types[at] = Some(that_fits(dtype, columns));
        }
        Ok(types)
    }

    fn choose(self, matrix: &MixSubject<'_>, sizes: &Architecture, has_importance: bool) -> DType {
        let MixSubject { name, columns, kind, at, layers } = *matrix;
        let is_falcon = sizes.family.as_deref() == Some("falcon");
        let has_eight_experts = sizes.experts == Some(8);
        let is_early = at < layers / 8;
        // The first and the last eighth, and every third layer between.
        let is_favoured =
            is_early || at >= layers.saturating_mul(7) / 8 || (at - layers / 8) % 3 == 2;
        match (kind, self.name) {
            (MixRole::Head, "Q8_0" | "MXFP4_MOE") => Q8_0,
            (MixRole::Head, _)
                if is_falcon || !columns.is_multiple_of(self.usual.block_elements()) =>
            {
                Q8_0
            }
            (MixRole::Head, _) => Q6_K,
            (_, "MXFP4_MOE") if name.contains("_exps.") || name.contains("_chexps.") => MXFP4,
            (_, "MXFP4_MOE") => Q8_0,
            (MixRole::Value | MixRole::Key, _) if has_eight_experts => Q8_0,
            (MixRole::Value, _) => self.for_values(at, is_favoured, sizes),

            (MixRole::Down, "Q2_K") => Q3_K,
            (MixRole::Down, "Q2_K_S") if is_early => Q4_K,
            (MixRole::Down, "Q3_K_M") if at < layers / 16 => Q5_K,
            (MixRole::Down, "Q3_K_M") if !is_falcon || is_favoured => Q4_K,
            (MixRole::Down | MixRole::AttentionOutput, "Q3_K_L") if is_falcon => Q4_K,
            (MixRole::Down, "Q3_K_L") => Q5_K,
            (MixRole::Down, "Q4_K_M") if is_falcon && is_favoured && at >= layers / 16 => Q5_K,
            (MixRole::Down, "Q4_K_M" | "Q5_K_M") if is_favoured => Q6_K,
            (MixRole::Down, "IQ4_NL" | "IQ4_XS") if is_early && !has_importance => Q5_K,
            (MixRole::Down, "Q4_K_S") if is_early && !is_falcon => Q5_K,
            (MixRole::Down, "Q4_0") if is_early && has_importance => Q4_1,
            (MixRole::Down, "Q5_0") if is_early && has_importance => Q5_1,

            (MixRole::AttentionOutput, _) if is_falcon => self.usual,
            (
                MixRole::AttentionOutput,
                "Q2_K" | "Q3_K_S" | "Q3_K_M" | "Q4_K_S" | "Q4_K_M" | "IQ4_NL" | "IQ4_XS",
            ) if has_eight_experts => Q5_K,
            (MixRole::AttentionOutput, _) if has_eight_experts => self.usual,
            (MixRole::AttentionOutput, "Q2_K") => Q3_K,
            (MixRole::AttentionOutput, "Q3_K_M") => Q4_K,
            (MixRole::AttentionOutput, "Q3_K_L") => Q5_K,
            _ => self.usual,
        }
    }

    /// The fewer heads the values have, the less their precision costs.
    fn for_values(self, at: u64, is_favoured: bool, sizes: &Architecture) -> DType {
        let queries_to_a_key =
            sizes.heads.zip(sizes.kv_heads).map_or(1, |(heads, kv_heads)| heads / kv_heads);
        let dtype = match self.name {
            "Q2_K" | "Q2_K_S" if queries_to_a_key >= 4 => Q4_K,
            "Q2_K" => Q3_K,
            "Q3_K_M" if at < 2 => Q5_K,
            "Q3_K_M" => Q4_K,
            "Q3_K_L" => Q5_K,
            "IQ4_NL" | "IQ4_XS" if queries_to_a_key >= 4 => Q5_K,
            "Q4_K_M" | "Q5_K_M" if is_favoured => Q6_K,
            "Q4_K_S" if at < 4 => Q5_K,
            _ => self.usual,
        };
        let is_70b = matches!(
            (sizes.family.as_deref(), sizes.layers, queries_to_a_key),
            (Some("llama"), Some(80), 2..)
                | (Some("qwen2" | "deci" | "olmo"), Some(80), _)
                | (Some("jais2"), Some(68), _)
        );
        if is_70b && matches!(dtype, Q3_K | Q4_K) { Q5_K } else { dtype }
    }
}

/// Where each layer has its own number of heads, the rules go by the first layer's.
pub fn sizes_for_mixes(keys: &Value, entries: &[Entry]) -> Architecture {
    let mut sizes = Architecture::of(Some(keys), None, entries);
    let architecture = sizes.family.as_deref().unwrap_or_default();
    let [heads, kv_heads] = ["head_count", "head_count_kv"].map(|name| {
        let counts = keys.child(&format!("{architecture}.attention.{name}"))?.as_list()?;
        counts.first()?.as_u64().filter(|count| *count > 0)
    });
    sizes.heads = sizes.heads.or(heads);
    sizes.kv_heads = sizes.kv_heads.or(kv_heads);
    sizes
}

fn kind_of(name: &str, is_tied: bool) -> MixRole {
    let has = |parts: &[&str]| parts.iter().any(|part| name.contains(part));
    match name {
        "output.weight" => MixRole::Head,
        "token_embd.weight" | "per_layer_token_embd.weight" if is_tied => MixRole::Head,
        _ if has(&[
            "attn_v.weight",
            "attn_qkv.weight",
            "attn_qkv_gate.weight",
            "attn_kv_b.weight",
        ]) =>
        {
            MixRole::Value
        }
        _ if has(&["attn_k.weight"]) => MixRole::Key,
        _ if has(&["attn_output.weight"]) => MixRole::AttentionOutput,
        _ if has(&["ffn_down"]) => MixRole::Down,
        _ => MixRole::Other,
    }
}

pub fn may_be_quantized(Entry { name, tensor, .. }: &Entry) -> bool {
    name.ends_with(".weight")
        && tensor.element_count() > 0
        && !super::needs_f32(name, tensor.shape())
        && !KEPT.iter().any(|part| name.contains(part))
}

/// A type at least as precise as `dtype` of which a row of `columns` is whole blocks.
fn that_fits(dtype: DType, columns: u64) -> DType {
    let with_small_blocks = match dtype {
        IQ4_XS => IQ4_NL,
        Q2_K | Q3_K => Q4_0,
        Q4_K => Q5_0,
        Q5_K => Q5_1,
        Q6_K => Q8_0,
        other => other,
    };
    [dtype, with_small_blocks]
        .into_iter()
        .find(|it| columns.is_multiple_of(it.block_elements()))
        .unwrap_or(F16)
}
