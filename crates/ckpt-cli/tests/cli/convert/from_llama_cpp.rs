//! A GGUF back to Hugging Face, and against its source. `tests/interop` loads the results in transformers.

use std::fs;

use serde_json::{Value, json};

use super::side_files::edit_json;
use crate::support::{ckpt, contents, corpus, files_in, hashes, read_json, scratch_copy};

const CASES: [&str; 8] =
    ["llama", "llama3", "mistral", "mixtral", "qwen2", "qwen2-moe", "qwen3", "qwen3-moe"];

/// What transformers 5 makes of the keys that 4 reads too.
fn rope_parameters(config: &Value) -> Value {
    let mut parameters = match &config["rope_scaling"] {
        Value::Null => json!({"rope_type": "default"}),
        scaling => scaling.clone(),
    };
    parameters["rope_theta"] = config["rope_theta"].clone();
    parameters
}

#[test]
fn a_family_that_has_anothers_architecture_comes_back_as_itself() {
    let scratch = scratch_copy("hf-and-gguf/mistral/hf");
    let pieces = fs::read(corpus("hf-and-gguf/llama/hf/tokenizer.model")).unwrap();
    fs::write(scratch.path().join("case/tokenizer.model"), pieces).unwrap();
    ckpt(&scratch, &["convert", "case", "m.gguf", "--as", "llama.cpp"]).ok();
    ckpt(&scratch, &["convert", "m.gguf", "back", "--as", "hf"]).ok();
    assert_eq!(read_json(scratch.path().join("back/config.json"))["model_type"], "mistral");
}

#[test]
fn the_converters_files_give_back_their_sources() {
    for case in CASES {
        let scratch = scratch_copy(&format!("hf-and-gguf/{case}"));
        ckpt(&scratch, &["convert", "case/f16.gguf", "back", "--as", "hf", "--dtype", "f16"]).ok();
        assert_eq!(hashes(&scratch, "back", &[]), hashes(&scratch, "case/hf", &[]), "{case}");
        let [ours, theirs] = ["back", "case/hf"]
            .map(|folder| read_json(scratch.path().join(folder).join("config.json")));
        for (name, value) in ours.as_object().unwrap() {
            // llama.cpp has no sliding window for Mistral, and always renormalises Qwen 3's routing.
            if !["sliding_window", "norm_topk_prob"].contains(&&**name) {
                assert!(
                    theirs.get(name).is_none_or(|first| first.is_null() || first == value),
                    "{case}: {name} is {value}"
                );
            }
        }
        assert_eq!(rope_parameters(&ours), theirs["rope_parameters"], "{case}");
        ckpt(&scratch, &["diff", "back", "case/f16.gguf", "--atol", "1e-30"]).ok();
        let weights = fs::read(scratch.path().join("back/model.safetensors")).unwrap();
        assert!(!String::from_utf8_lossy(&weights).contains("tokenizer.ggml"));
    }
}

#[test]
fn any_band_of_llama_3s_scaling_is_found_again() {
    for (factor, low, high, context) in [
        (32.0, 1.0, 4.0, 8192),
        (8.0, 1.0, 4.0, 100),
        (5.5, 0.5, 30.0, 200),
        (3.0, 2.0, 2.5, 77),
        (16.0, 1.0, 1.0, 64),
        (6.0, 0.001, 9.0, 50),
    ] {
        let scratch = scratch_copy("hf-and-gguf/llama3/hf");
        edit_json(scratch.path().join("case/config.json"), |config| {
            let scaling = &mut config["rope_parameters"];
            scaling["factor"] = factor.into();
            scaling["low_freq_factor"] = low.into();
            scaling["high_freq_factor"] = high.into();
            scaling["original_max_position_embeddings"] = context.into();
        });
        ckpt(&scratch, &["convert", "case", "first.gguf", "--as", "llama.cpp"]).ok();
        ckpt(&scratch, &["convert", "first.gguf", "back", "--as", "hf"]).ok();
        ckpt(&scratch, &["convert", "back", "second.gguf", "--as", "llama.cpp"]).ok();
        ckpt(&scratch, &["diff", "first.gguf", "second.gguf", "rope_freqs", "--rtol", "1e-4"]).ok();
        if high == 4.0 {
            let [ours, theirs] = ["back", "case"]
                .map(|folder| read_json(scratch.path().join(folder).join("config.json")));
            assert_eq!(rope_parameters(&ours), theirs["rope_parameters"]);
        }
    }
}

#[test]
fn what_cannot_be_recovered_is_refused_by_name() {
    for (edit, word) in [
        (&["rope_freqs.weight[5]=1"][..], "rope_freqs"),
        (&["llama.rope.dimension_count=8"], "rope"),
        (&["llama.attention.value_length=8"], "llama.attention.value_length"),
        (&["llama.attention.head_count=0"], "head"),
        (&["llama.block_count=2"], "layers.1"),
        (&["llama.attention.clamp_kqv=8.0", "--add"], "llama.attention.clamp_kqv"),
        (&["--delete", "llama.attention.layer_norm_rms_epsilon"], "layer_norm_rms_epsilon"),
        (&["tokenizer.ggml.model=rwkv"], "rwkv"),
        (&["tokenizer.ggml.model=gpt2", "tokenizer.ggml.pre=novel"], "novel"),
        (&["general.architecture=mamba"], "mamba"),
    ] {
        let scratch = tempfile::tempdir().unwrap();
        let source = corpus("hf-and-gguf/llama3/f16.gguf");
        ckpt(&scratch, &[&["set", &source, "-o", "m.gguf"], edit].concat()).ok();
        ckpt(&scratch, &["convert", "m.gguf", "back", "--as", "hf"]).fails(2, &[word]);
        assert_eq!(files_in(&scratch), ["m.gguf"]);
    }
}

#[test]
fn a_config_counts_if_it_is_named_and_not_if_it_lies_beside() {
    let scratch = scratch_copy("hf-and-gguf/llama");
    let at = |path: &str| scratch.path().join(path);
    edit_json(at("case/hf/config.json"), |config| {
        config["rope_parameters"]["rope_theta"] = 7e5.into()
    });
    fs::create_dir(at("hub")).unwrap();
    fs::copy(at("case/f16.gguf"), at("hub/model.gguf")).unwrap();
    fs::copy(at("case/hf/config.json"), at("hub/config.json")).unwrap();
    let config = |folder: &str| read_json(at(folder).join("config.json"));

    ckpt(&scratch, &["convert", "hub/model.gguf", "own", "--as", "hf"]).ok();
    assert_eq!(config("own")["rope_theta"], 1e4);
    ckpt(&scratch, &["convert", "hub/model.gguf", "named", "--as", "hf", "--config", "case/hf"])
        .ok()
        .says(&["llama.rope.freq_base is 10000.0"]);
    assert_eq!(config("named")["rope_parameters"]["rope_theta"], 7e5);
    assert!(at("named/tokenizer.model").exists() && !at("named/tokenizer.json").exists());
}

#[test]
fn renaming_by_hand_gets_a_warning() {
    let scratch = scratch_copy("hf-and-gguf/llama");
    let renamed = ["convert", "case/f16.gguf", "m.safetensors", "--rename", "^blk=>model.layers"];
    ckpt(&scratch, &renamed).ok().says(&["order of rows", "--as hf"]);
}

#[test]
fn parts_and_a_resumed_run_bring_back_the_same_folder() {
    let scratch = scratch_copy("hf-and-gguf/mixtral");
    let back = |to, flags: &[&str]| {
        let args = ["convert", "case/f16.gguf", to, "--as", "hf", "--max-shard-size", "10KB"];
        ckpt(&scratch, &[&args, flags].concat()).ok();
    };
    back("whole", &[]);
    for part in ["2/2", "1/2"] {
        back("parts", &["--part", part, "--resume"]);
    }
    assert!(contents(scratch.path().join("parts")) == contents(scratch.path().join("whole")));
}

#[test]
fn blocks_are_decoded_with_a_note() {
    let scratch = scratch_copy("hf-and-gguf/mixtral");
    ckpt(&scratch, &["convert", "case/f16.gguf", "q.gguf", "--quantize", "Q8_0"]).ok();
    ckpt(&scratch, &["convert", "q.gguf", "back", "--as", "hf"]).ok().says(&["decoded", "Q8_0"]);
    ckpt(&scratch, &["diff", "case/hf", "back", "--no-metadata", "--atol", "2e-3"]).ok();
}

#[test]
fn a_wrong_setting_or_token_shows_against_the_source() {
    let source = corpus("hf-and-gguf/llama3/hf");
    for (edit, expected) in [
        (
            &["llama.rope.freq_base=10000"][..],
            json!({"key": "llama.rope.freq_base", "a": 5e5, "b": 1e4}),
        ),
        (
            &["tokenizer.ggml.eos_token_id=1"],
            json!({"key": "tokenizer.ggml.eos_token_id", "a": 2, "b": 1}),
        ),
        (
            &["tokenizer.ggml.tokens.3=eh"],
            json!({"key": "tokenizer.ggml.tokens.3", "a": "he", "b": "eh"}),
        ),
        (
            &["tokenizer.ggml.token_type.2=1"],
            json!({"key": "tokenizer.ggml.token_type.2", "a": 3, "b": 1}),
        ),
        (&["tokenizer.ggml.scores.3=-9"], json!({"key": "tokenizer.ggml.scores.3"})),
        (
            &["tokenizer.chat_template=x", "--add"],
            json!({"key": "tokenizer.chat_template", "b": "x"}),
        ),
        (&["--delete", "llama.rope.freq_base"], json!({"key": "llama.rope.freq_base", "b": 1e4})),
        (&["rope_freqs.weight[1]=7"], json!({"key": "rope_freqs.weight"})),
    ] {
        let scratch = tempfile::tempdir().unwrap();
        let converted = corpus("hf-and-gguf/llama3/f16.gguf");
        ckpt(&scratch, &[&["set", &converted, "-o", "m.gguf"], edit].concat()).ok();
        let run = ckpt(&scratch, &["diff", &source, "m.gguf", "--atol", "1e-30", "--json"]);
        let found = &serde_json::from_str::<Value>(&run.stdout).unwrap()["metadata"][0];
        let agrees =
            expected.as_object().unwrap().iter().all(|(field, value)| found[field] == *value);
        assert!(run.code == 1 && agrees, "{edit:?}: {found}");
    }
}

#[test]
fn with_no_tokenizer_beside_the_source_the_configs_eos_counts() {
    let scratch = scratch_copy("hf-and-gguf/llama");
    fs::remove_file(scratch.path().join("case/hf/tokenizer.model")).unwrap();
    let diff = ["diff", "case/f16.gguf", "case/hf", "--atol", "1e-30"];
    ckpt(&scratch, &diff).ok();
    edit_json(scratch.path().join("case/hf/config.json"), |config| {
        config["eos_token_id"] = 9.into()
    });
    assert!(ckpt(&scratch, &diff).stdout.contains("tokenizer.ggml.eos_token_id  2 → 9"));
}
