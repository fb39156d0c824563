//! Exports that know what model they are. `tests/interop` holds these against transformers and PEFT.

use std::fs;

use serde_json::json;

use super::side_files::edit_json;
use crate::support::{ckpt, corpus, files_in, hashes, read_floats, read_json, scratch_copy};

const MODEL: &str = "safetensors/transformers-sharded";
const LORA: &str = "safetensors/peft-lora";

#[test]
fn a_wrapper_is_warned_of_and_taken_off() {
    let scratch = scratch_copy(MODEL);
    let wrap = ["convert", "case", "wrapped", "--rename", "^=>_orig_mod."];
    ckpt(&scratch, &wrap).ok().says(&[
        "warning: the tensors contradict config.json",
        "_orig_mod.",
        "--as hf",
    ]);
    ckpt(&scratch, &["convert", "wrapped", "out", "--as", "hf"]).ok().says(&["took _orig_mod."]);
    assert_eq!(hashes(&scratch, "out", &[]), hashes(&scratch, "case", &[]));
}

#[test]
fn a_contradiction_is_a_warning_and_under_as_a_refusal() {
    for (setting, value, flags, words) in [
        (
            "tie_word_embeddings",
            json!(false),
            &[][..],
            ["random values for lm_head.weight", "--config"],
        ),
        ("num_hidden_layers", json!(1), &[], ["no place for 9 tensors", "--exclude"]),
        ("vocab_size", json!(65), &[], ["vocabulary is given as 65", "--config"]),
        ("head_dim", json!(8), &[], ["the config implies", "--config"]),
        ("hidden_size", json!("16"), &[], ["a string where a number must be", "--config"]),
        (
            "use_cache",
            json!(true),
            &["--exclude", "model.norm"],
            ["model.norm.weight", "--exclude"],
        ),
    ] {
        let scratch = scratch_copy(MODEL);
        edit_json(scratch.path().join("case/config.json"), |config| config[setting] = value);
        let convert = [&["convert", "case", "out"], flags].concat();
        ckpt(&scratch, &[&convert[..], &["--as", "hf"]].concat()).fails(2, &words);
        assert!(!scratch.path().join("out").exists());
        ckpt(&scratch, &convert).ok().says(&["warning"]).says(&words);
    }
}

#[test]
fn a_config_of_any_size_costs_little() {
    for setting in ["num_hidden_layers", "num_local_experts"] {
        let scratch = scratch_copy("hf-and-gguf/mixtral/hf");
        edit_json(scratch.path().join("case/config.json"), |config| {
            config[setting] = (1u64 << 60).into()
        });
        ckpt(&scratch, &["convert", "case", "out", "--as", "hf"]).fails(2, &["more than"]);
        ckpt(&scratch, &["check", "case"]).fails(1, &[]);
    }
}

#[test]
fn a_config_and_a_tokenizer_come_from_another_folder() {
    let scratch = scratch_copy(MODEL);
    let at = scratch.path();
    fs::write(at.join("case/tokenizer.model"), "pieces").unwrap();
    edit_json(at.join("case/config.json"), |config| config["architectures"] = json!(null));
    ckpt(at, &["convert", "case", "state.pt", "--strip-prefix", "model"]).ok();
    ckpt(at, &["convert", "state.pt", "out", "--as", "hf"]).fails(2, &["--config"]);
    ckpt(at, &["convert", "state.pt", "out", "--as", "hf", "--config", "case"]).ok();
    assert_eq!(
        files_in(at.join("out")),
        ["config.json", "generation_config.json", "model.safetensors", "tokenizer.model"]
    );
    assert_eq!(read_json(at.join("out/config.json"))["architectures"], json!(["LlamaModel"]));
}

#[test]
fn a_config_with_strings_for_numbers_loses_nothing() {
    let scratch = scratch_copy(MODEL);
    let before = ckpt(&scratch, &["info", "case", "--json"]).json();
    edit_json(scratch.path().join("case/config.json"), |config| {
        for value in config.as_object_mut().unwrap().values_mut().filter(|value| value.is_u64()) {
            *value = value.to_string().into();
        }
    });
    let after = ckpt(&scratch, &["info", "case", "--json"]).says(&["has a string for"]).json();
    assert_eq!(after["architecture"], before["architecture"]);
}

#[test]
fn scales_multiply_each_adapters_update() {
    let scratch = scratch_copy(LORA);
    let merged = |flags: &[&str]| {
        let convert =
            ["convert", "case/base", "out.safetensors", "--force", "--merge-lora", "case/adapter"];
        ckpt(&scratch, &[&convert, flags].concat()).ok();
        read_floats(scratch.path().join("out.safetensors"))
    };
    let once = merged(&[]);
    assert_ne!(merged(&["--lora-scale", "0"]), once);
    let in_two =
        merged(&["--merge-lora", "case/adapter", "--lora-scale", "1.5", "--lora-scale", "-0.5"]);
    for (name, (_, values)) in &once {
        assert!(values.iter().zip(&in_two[name].1).all(|(a, b)| (a - b).abs() < 1e-6), "{name}");
    }
}

#[test]
fn flags_that_do_not_go_together_are_refused() {
    let scratch = tempfile::tempdir().unwrap();
    let (base, adapter) = (corpus(&format!("{LORA}/base")), corpus(&format!("{LORA}/adapter")));
    for (flags, word) in [
        (&["out", "--lora-scale", "2"][..], "--merge-lora"),
        (&["out", "--merge-lora", &adapter, "--lora-scale", "nan"], "no scale"),
        (
            &["out", "--merge-lora", &adapter, "--lora-scale", "1", "--lora-scale", "2"],
            "2 scales for 1",
        ),
        (&["out.gguf", "--as", "hf"], "do not load this format"),
        (&["out", "--as", "hf", "--dedup"], "--dedup"),
        (
            &["out", "--as", "hf", "--config", &format!("{adapter}/adapter_config.json")],
            "no model_type",
        ),
        (&["out", "--as", "adapter"], "no lora_A"),
    ] {
        ckpt(&scratch, &[&["convert", &base], flags].concat()).fails(2, &[word]);
    }
}
