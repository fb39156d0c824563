//! How `tensor_parallel` 2.0 cuts each family, from its `slicing_configs.py`.

use crate::layout::merge::Merge::{self, Axis, CodeGen, Fused, Summed};
use crate::model::{Entry, key};

pub struct Family {
    pub model_type: &'static str,
    /// The classes in transformers that its layers' names tell apart, each with the layers that
    /// give it away. The first that fits counts. A bare model has its embedding at the top.
    classes: &'static [(&'static [&'static str], &'static str)],
    /// Always cut along their width. The tokens' comes first.
    embeddings: &'static [&'static str],
    /// By the end of a name. What no rule names is replicated.
    rules: &'static [(Merge, &'static [&'static str])],
}

#[rustfmt::skip]
const FAMILIES: &[Family] = &[
    Family {
        model_type: "llama",
        classes: &[
            (&["lm_head"], "LlamaForCausalLM"),
            (&["score"], "LlamaForSequenceClassification"),
            (&["embed_tokens"], "LlamaModel"),
        ],
        embeddings: &["embed_tokens"],
        rules: &[
            (Axis(0), &["q_proj.weight", "k_proj.weight", "v_proj.weight", "gate_proj.weight", "up_proj.weight", "lm_head.weight"]),
            (Axis(1), &["o_proj.weight", "down_proj.weight"]),
        ],
    },
    Family {
        model_type: "gpt_neox",
        classes: &[
            (&["embed_out"], "GPTNeoXForCausalLM"),
            (&["embed_in"], "GPTNeoXModel"),
        ],
        embeddings: &["embed_in"],
        rules: &[
            // The fused q, k and v are laid out head by head, so they need no cutting apart.
            (Axis(0), &["query_key_value.weight", "query_key_value.bias", "dense_h_to_4h.weight", "dense_h_to_4h.bias"]),
            (Axis(0), &["embed_out.weight", "embed_out.bias"]),
            (Axis(1), &["attention.dense.weight", "dense_4h_to_h.weight"]),
            (Summed, &["attention.dense.bias", "dense_4h_to_h.bias"]),
        ],
    },
    Family {
        model_type: "bloom",
        classes: &[
            (&["lm_head"], "BloomForCausalLM"),
            (&["word_embeddings"], "BloomModel"),
        ],
        embeddings: &["word_embeddings"],
        rules: &[
            (Axis(0), &["query_key_value.weight", "query_key_value.bias", "dense_h_to_4h.weight", "dense_h_to_4h.bias"]),
            (Axis(1), &["self_attention.dense.weight", "dense_4h_to_h.weight", "lm_head.weight"]),
            (Summed, &["self_attention.dense.bias", "dense_4h_to_h.bias"]),
        ],
    },
    Family {
        model_type: "RefinedWeb",
        classes: &[
            (&["lm_head"], "RWForCausalLM"),
            (&["word_embeddings"], "RWModel"),
        ],
        embeddings: &["word_embeddings"],
        rules: &[
            (Axis(0), &["query_key_value.weight", "dense_h_to_4h.weight"]),
            (Axis(1), &["self_attention.dense.weight", "dense_4h_to_h.weight", "lm_head.weight"]),
        ],
    },
    Family {
        model_type: "gpt2",
        classes: &[
            (&["multiple_choice_head.summary"], "GPT2DoubleHeadsModel"),
            (&["lm_head"], "GPT2LMHeadModel"),
            (&["wte"], "GPT2Model"),
        ],
        embeddings: &["wte", "wpe"],
        rules: &[
            (Fused { axis: 1, parts: 3 }, &["c_attn.weight"]),
            (Fused { axis: 0, parts: 3 }, &["c_attn.bias"]),
            (Axis(0), &["c_proj.weight", "c_fc.bias", "q_attn.bias"]),
            (Axis(1), &["c_fc.weight", "q_attn.weight", "lm_head.weight"]),
            (Summed, &["c_proj.bias"]),
        ],
    },
    Family {
        model_type: "codegen",
        classes: &[
            (&["lm_head"], "CodeGenForCausalLM"),
            (&["wte"], "CodeGenModel"),
        ],
        embeddings: &["wte"],
        rules: &[
            // The config has the size of a head.
            (CodeGen { head_size: 0 }, &["qkv_proj.weight"]),
            (Axis(0), &["fc_in.weight", "fc_in.bias", "lm_head.weight", "lm_head.bias"]),
            (Axis(1), &["out_proj.weight", "fc_out.weight"]),
            (Summed, &["fc_out.bias"]),
        ],
    },
    Family {
        model_type: "t5",
        classes: &[
            (&["lm_head"], "T5ForConditionalGeneration"),
        ],
        embeddings: &["shared", "embed_tokens", "relative_attention_bias"],
        rules: &[
            (Axis(0), &["SelfAttention.q.weight", "SelfAttention.k.weight", "SelfAttention.v.weight"]),
            (Axis(0), &["wi.weight", "wi_0.weight", "wi_1.weight"]),
            (Axis(1), &["SelfAttention.o.weight", "wo.weight", "lm_head.weight"]),
        ],
    },
    Family {
        model_type: "bert",
        classes: &[
            (&["cls.seq_relationship", "cls.predictions.decoder"], "BertForPreTraining"),
            (&["cls.predictions.decoder"], "BertForMaskedLM"),
            (&["cls.seq_relationship"], "BertForNextSentencePrediction"),
            (&["qa_outputs"], "BertForQuestionAnswering"),
            (&["embeddings.word_embeddings"], "BertModel"),
        ],
        embeddings: &["word_embeddings", "position_embeddings", "token_type_embeddings"],
        rules: &[
            (Axis(0), &["query.weight", "query.bias", "key.weight", "key.bias", "value.weight", "value.bias"]),
            (Axis(0), &["intermediate.dense.weight", "intermediate.dense.bias"]),
            (Axis(1), &["output.dense.weight"]),
            (Summed, &["output.dense.bias"]),
        ],
    },
];

/// Relatives that have no rules, and are laid out as a Llama: their `model_type`, and how their
/// classes' names start.
const LLAMA_RELATIVES: &[(&str, &str)] =
    &[("mistral", "Mistral"), ("qwen2", "Qwen2"), ("gemma", "Gemma")];

fn is_weight_of(name: &str, module: &str) -> bool {
    name.strip_suffix(".weight").is_some_and(|name| key::ends_with(name, module))
}

impl Family {
    pub fn named(model_type: &str) -> Option<&'static Self> {
        FAMILIES.iter().find(|family| family.model_type == model_type)
    }

    pub fn of_relative(model_type: &str) -> Option<&'static Self> {
        LLAMA_RELATIVES
            .iter()
            .find(|(relative, _)| *relative == model_type)
            .and_then(|_| Self::named("llama"))
    }

    pub fn rule(&self, name: &str) -> Merge {
        Merge::listed(self.rules, name).unwrap_or(Merge::Replicated)
    }

    pub fn is_embedding(&self, name: &str) -> bool {
        self.embeddings.iter().any(|module| is_weight_of(name, module))
    }

    pub fn is_token_embedding(&self, name: &str) -> bool {
        is_weight_of(name, self.embeddings[0])
    }

    /// Whether its rules wrap whole blocks, which shows that they were used. BERT's wrap only layers.
    pub fn wraps_blocks(&self) -> bool {
        self.model_type != "bert"
    }

    /// The transformers class of a merged model whose config says `model_type`.
    pub fn class(&self, model_type: &str, entries: &[Entry]) -> Option<String> {
        let has = |layer: &&str| {
            entries.iter().any(|entry| entry.name.strip_suffix(".weight") == Some(layer))
        };
        let (_, class) = *self.classes.iter().find(|(layers, _)| layers.iter().all(has))?;
        match LLAMA_RELATIVES.iter().find(|(relative, _)| *relative == model_type) {
            Some((_, start)) => Some(format!("{start}{}", class.strip_prefix("Llama")?)),
            None => (model_type == self.model_type).then(|| class.to_owned()),
        }
    }
}
