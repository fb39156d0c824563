//! What a model is for, as files: how its tokens are sampled, or its states pooled.

use serde_json::{Value as Json, json};

use super::stated::{Stated, as_in_a_config};
use super::vocabulary::StoredVocabulary;
use crate::arch::file_names::{GENERATION, STAGES};
use crate::arch::llama_cpp::purpose::{POOLINGS, SAMPLING};
use crate::model::Value;

/// The tokens whose ids a config has, as it calls them and as a GGUF does.
pub const TOKEN_IDS: [(&str, &str); 3] =
    [("bos_token_id", "bos"), ("eos_token_id", "eos"), ("pad_token_id", "padding")];

/// `generation_config.json`. It stops at each token that llama.cpp stops at.
pub fn generation(
    keys: &Value,
    vocabulary: Option<&StoredVocabulary<'_>>,
) -> (&'static str, String) {
    let mut settings = json!({});
    if let Some(vocabulary) = vocabulary {
        for (setting, role) in TOKEN_IDS {
            if let Some(id) = vocabulary.id(role) {
                settings[setting] = id.into();
            }
        }
        if let stops @ [_, _, ..] = &Vec::from_iter(vocabulary.stops())[..] {
            settings["eos_token_id"] = stops.into();
        }
    }
    for (setting, name, _) in SAMPLING {
        let Some(value) = keys.child(&format!("general.sampling.{name}")) else { continue };
        // transformers refuses a temperature of 0, which llama.cpp takes for no sampling.
        if setting == "temperature" && value.number() <= Some(0.0) {
            settings["do_sample"] = false.into();
            continue;
        } else if setting != "repetition_penalty" && settings["do_sample"].is_null() {
            settings["do_sample"] = true.into();
        }
        settings[setting] = json!(as_in_a_config(value.clone()));
    }
    (GENERATION, format!("{settings:#}\n"))
}

/// The files by which sentence-transformers pools and normalises as llama.cpp does, if it does.
pub fn pooling(stated: &Stated<'_>) -> Vec<(&'static str, String)> {
    let own = stated.count("pooling_type");
    if POOLINGS.iter().all(|(.., number)| own != Some(*number)) {
        return Vec::new();
    }
    let mut settings = json!({ "word_embedding_dimension": stated.count("embedding_length") });
    for (_, flag, number) in POOLINGS {
        settings[flag] = (own == Some(number)).into();
    }
    let stages = [("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "2_Normalize")];
    let stage = |(at, (class, path)): (usize, (&str, &str))| {
        let class = format!("sentence_transformers.models.{class}");
        json!({ "idx": at, "name": at.to_string(), "path": path, "type": class })
    };
    let stages: Json = stages.into_iter().enumerate().map(stage).collect();
    vec![(STAGES, format!("{stages:#}\n")), ("1_Pooling/config.json", format!("{settings:#}\n"))]
}
