//! Saves of torchtitan, Meta, Mistral, verl and GPT-NeoX, and the writer of distributed checkpoints.
//! The corpus has the right answers for `--as hf`, and `tests/interop` the real loaders.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::support::{ckpt, contents, corpus, files_in, hashes, read_json, scratch_copy};

const TITAN: &str = "trainers/torchtitan-llama3-fused";
const NEOX: &str = "trainers/neox-sequential-mp2-pp2";
const PARALLEL_NEOX: &str = "trainers/neox-parallel-residual-mp2";
const META: &str = "trainers/meta-llama2-mp2";
const TITAN_CONFIG: &str = "case/hf-config/config.json";
const NEOX_SAVE: &str = "case/checkpoints/global_step100";

fn set_in_json(path: impl AsRef<Path>, key: &str, value: Value) {
    let mut root = read_json(&path);
    root[key] = value;
    fs::write(path, root.to_string()).unwrap();
}

fn copy_folder(from: &Path, to: &Path) {
    for (name, bytes) in contents(from) {
        fs::create_dir_all(to.join(&name).parent().unwrap()).unwrap();
        fs::write(to.join(name), bytes).unwrap();
    }
}

#[test]
fn there_and_back_is_byte_equal_and_has_torchtitans_own_tensors() {
    for case in [TITAN, "trainers/torchtitan-qwen3-fused-tied"] {
        let scratch = scratch_copy(case);
        let run = |args: &[&str]| ckpt(&scratch, &[&["convert"], args].concat()).ok();
        run(&["case/checkpoint", "hf/", "--as", "hf", "--config", TITAN_CONFIG]);
        run(&["hf", "titan/", "--as", "torchtitan", "--max-shard-size", "2kB"]).says(&[
            "torchtitan.models.",
            "n_kv_heads=2",
            "initial_load_path",
        ]);
        assert_eq!(hashes(&scratch, "titan", &[]), hashes(&scratch, "case/checkpoint", &[]));
        run(&["titan", "back/", "--as", "hf"]);
        assert_eq!(contents(scratch.path().join("back")), contents(scratch.path().join("hf")));
        ckpt(&scratch, &["diff", "case/checkpoint", "hf", "--no-metadata"]).ok();
    }
}

#[test]
fn diff_pairs_a_save_with_its_export() {
    for (case, save) in [
        (META, "case/model"),
        (NEOX, "case/checkpoints"),
        ("trainers/verl-qwen3-moe-fsdp2", "case/checkpoints"),
    ] {
        let scratch = scratch_copy(case);
        ckpt(&scratch, &["convert", save, "hf/", "--as", "hf"]).ok();
        ckpt(&scratch, &["diff", save, "hf", "--no-metadata"]).ok();
        ckpt(&scratch, &["convert", save, "double/", "--as", "hf", "--dtype", "f64"]).ok();
        ckpt(&scratch, &["diff", "double", save, "--no-metadata"]).fails(1, &[]);
    }
}

#[test]
fn torchtitan_needs_a_config_that_fits() {
    let convert = ["convert", "case/checkpoint", "out/", "--as", "hf", "--config", TITAN_CONFIG];
    ckpt(scratch_copy(TITAN), &convert[..5]).fails(2, &["number of heads", "--config"]);
    for (key, value, words) in [
        ("num_key_value_heads", json!(3), ["wqkv", "the config implies"]),
        ("num_key_value_heads", json!(4), ["6 heads", "4 key heads"]),
        ("num_hidden_layers", json!(1), ["no place", "layers.1."]),
        ("num_hidden_layers", json!(3), ["random values", "layers.2."]),
        ("tie_word_embeddings", json!(true), ["lm_head", "values differ"]),
        ("model_type", json!("gemma"), ["gemma", "not known"]),
    ] {
        let scratch = scratch_copy(TITAN);
        set_in_json(scratch.path().join(TITAN_CONFIG), key, value);
        ckpt(&scratch, &convert).fails(2, &words);
    }
}

#[test]
fn what_torchtitan_cannot_compute_is_refused_by_name() {
    let scratch = scratch_copy(TITAN);
    ckpt(&scratch, &["convert", "case/checkpoint", "hf/", "--as", "hf", "--config", TITAN_CONFIG])
        .ok();
    for (key, value, word) in [
        ("hidden_act", json!("gelu"), "hidden_act"),
        ("rope_parameters", json!({"rope_type": "linear", "factor": 2.0}), "linear"),
        ("partial_rotary_factor", json!(0.5), "partial_rotary_factor"),
    ] {
        let config = scratch.path().join("config.json");
        fs::copy(scratch.path().join("hf/config.json"), &config).unwrap();
        set_in_json(config, key, value);
        ckpt(&scratch, &["convert", "hf", "out/", "--as", "torchtitan", "--config", "config.json"])
            .fails(2, &[word, "no counterpart in torchtitan"]);
    }
    let bare = scratch.path().join("bare.json");
    fs::copy(scratch.path().join("hf/config.json"), &bare).unwrap();
    set_in_json(bare, "architectures", json!(["LlamaModel"]));
    let flags = ["--as", "torchtitan", "--config", "bare.json", "--exclude", "lm_head"];
    ckpt(&scratch, &[&["convert", "hf", "out/"], &flags[..]].concat()).fails(2, &["causal"]);
    ckpt(&scratch, &["convert", "hf", "out.pt", "--as", "torchtitan"]).fails(2, &["is a folder"]);
}

#[test]
fn a_setting_that_would_be_lost_is_refused_by_name() {
    let neox = format!("{NEOX_SAVE}/configs/tiny.yml");
    for (case, source, file, key, value) in [
        (META, "case/model", "case/model/params.json", "lora_args", json!({"rank": 4})),
        (META, "case/model", "case/model/params.json", "yarn", json!({"factor": 4})),
        (NEOX, "case/checkpoints", &neox, "pos_emb", json!("alibi")),
        (PARALLEL_NEOX, "case/checkpoints", &neox, "gpt_j_tied", json!(true)),
        (NEOX, "case/checkpoints", &neox, "soft_prompt_tuning", json!({"enabled": true})),
        (NEOX, "case/checkpoints", &neox, "attention_config", json!([[["global", "local"], 1]])),
    ] {
        let scratch = scratch_copy(case);
        set_in_json(scratch.path().join(file), key, value);
        ckpt(&scratch, &["convert", source, "out/", "--as", "hf"]).fails(2, &[key, "computes"]);
    }
}

#[test]
fn a_given_config_is_held_against_the_saves_own_settings() {
    let scratch = scratch_copy(META);
    ckpt(&scratch, &["convert", "case/model", "hf/", "--as", "hf"]).ok();
    assert_eq!(files_in(scratch.path().join("hf")), ["config.json", "model.safetensors"]);
    let convert = ["convert", "case/model", "out/", "--as", "hf", "--config", "hf"];
    let config = scratch.path().join("hf/config.json");
    set_in_json(&config, "rope_theta", json!(500.0));
    ckpt(&scratch, &convert).ok().says(&["warning: the config's rope_theta is 500"]);
    // Every shape stays the same.
    for (key, size) in [("num_attention_heads", 2), ("num_key_value_heads", 2), ("head_dim", 16)] {
        set_in_json(&config, key, json!(size));
    }
    ckpt(&scratch, &convert).fails(2, &["number of heads is 2, but the save's is 4"]);
}

#[test]
fn info_has_the_architecture_the_step_and_the_parallelism() {
    let info = |path: &str| ckpt(corpus("trainers"), &["info", path, "--json"]).json();
    let neox = info("neox-sequential-mp2-pp2/checkpoints");
    assert_eq!(neox["architecture"]["family"], "gpt_neox");
    assert_eq!(neox["architecture"]["heads"], 4);
    assert_eq!(neox["training"]["step"], 100);
    assert_eq!(neox["distribution"]["tensor_parallel"], 2);
    assert_eq!(neox["distribution"]["pipeline_parallel"], 2);
    let mistral = info("mistral-consolidated-moe/model");
    assert_eq!(mistral["architecture"]["family"], "mixtral");
    assert_eq!(mistral["architecture"]["experts_used"], 2);
    let titan = info("torchtitan-llama3-with-optimizer/checkpoint");
    assert_eq!(titan["training"]["step"], 10);
    assert_eq!(titan["training"]["learning_rate"], 0.01);
    assert_eq!(info("torchtitan-qwen3-fused-tied/checkpoint")["architecture"]["family"], "qwen3");
    let verl = info("verl-qwen3-moe-fsdp2/checkpoints");
    assert_eq!(verl["architecture"]["family"], "qwen3_moe");
    assert_eq!(verl["training"]["step"], 20);
}

#[test]
fn a_missing_rank_layer_or_stage_is_named() {
    let of_rank_1 = [0, 2, 3, 5, 6].map(|layer| format!("layer_0{layer}-model_01-model_states.pt"));
    let of_layer_3 = [0, 1].map(|rank| format!("layer_03-model_0{rank}-model_states.pt"));
    let of_stage_1 = [2, 3].map(|rank| format!("mp_rank_0{rank}_model_states.pt"));
    for (files, word) in [
        (&of_rank_1[..], "layer 0 on rank 1"),
        (&of_layer_3[..], "layer 3 on rank 0"),
        (&of_stage_1[..], "mp_rank_02"),
    ] {
        let scratch = scratch_copy(NEOX);
        for file in files {
            fs::remove_file(scratch.path().join(NEOX_SAVE).join(file)).unwrap();
        }
        let checked = ckpt(&scratch, &["check", "case/checkpoints"]).fails(1, &[]);
        assert!(checked.stdout.contains(word), "{}", checked.stdout);
        ckpt(&scratch, &["convert", "case/checkpoints", "out/", "--as", "hf"]).fails(2, &[word]);
    }
}

#[test]
fn a_run_opens_at_its_newest_finished_step() {
    let scratch = scratch_copy("trainers/torchtitan-llama3-with-optimizer");
    let run = scratch.path().join("case/checkpoint");
    for step in ["step-9", "step-200"] {
        copy_folder(&run.join("step-10"), &run.join(step));
    }
    fs::remove_file(run.join("step-200/.metadata")).unwrap();
    let step = |flags: &[&str]| {
        ckpt(&scratch, &[&["get", "case/checkpoint", "train_state.step", "--json"], flags].concat())
    };
    let set = ["set", "case/checkpoint", "train_state.step=100000", "*.lr=0.5", "--in-place"];
    ckpt(&scratch, &set).ok();
    assert_eq!(step(&[]).says(&["step-200, which may be unfinished"]).json(), 100_000);
    assert_eq!(step(&["--tag", "step-9"]).json(), 10);
    step(&["--tag", "step-8"]).fails(2, &["no save step-8"]);
    let info = ckpt(&scratch, &["info", "case/checkpoint/step-10", "--json"]).json();
    assert_eq!(info["training"]["learning_rate"], 0.5);
    let checked = ckpt(&scratch, &["check", "case/checkpoint"]).fails(1, &[]);
    assert!(checked.stdout.contains("step-200: not sound"), "{}", checked.stdout);
}

#[test]
fn a_distributed_checkpoint_is_the_same_in_parts_and_replaces_an_older_one() {
    let scratch = scratch_copy("safetensors/transformers-sharded");
    let convert = |to: &str, flags: &[&str]| {
        ckpt(&scratch, &[&["convert", "case", to, "--format", "dcp"], flags].concat()).ok()
    };
    let small = ["--max-shard-size", "500B"];
    convert("whole/", &[&small[..], &["--dry-run"]].concat());
    assert!(!scratch.path().join("whole").exists());
    convert("whole/", &small);
    assert_eq!(hashes(&scratch, "whole", &[]), hashes(&scratch, "case", &[]));
    ckpt(&scratch, &["check", "whole"]).ok();
    for part in ["2/3", "0/3", "1/3"] {
        assert!(!scratch.path().join("parts/.metadata").exists());
        convert("parts/", &[&small[..], &["--part", part]].concat());
    }
    assert_eq!(contents(scratch.path().join("parts")), contents(scratch.path().join("whole")));
    convert("whole/", &["--force"]);
    let mut files = files_in(scratch.path().join("whole"));
    files.retain(|name| name.ends_with(".distcp"));
    assert_eq!(files, ["__0_0.distcp"]);
}

#[test]
fn a_frameworks_save_makes_the_same_gguf_as_the_model_that_it_came_from() {
    for family in ["llama3", "qwen3"] {
        let scratch = scratch_copy(&format!("hf-and-gguf/{family}/hf"));
        ckpt(&scratch, &["convert", "case", "titan/", "--as", "torchtitan"]).ok();
        let [direct, through] = ["case", "titan"].map(|source| {
            let gguf = format!("{source}.gguf");
            ckpt(&scratch, &["convert", source, &gguf, "--as", "llama.cpp"]).ok();
            hashes(&scratch, &gguf, &[])
        });
        assert_eq!(direct, through);
    }
}

#[test]
fn what_transformers_saved_comes_back_as_the_same_files() {
    for framework in ["megatron", "torchtitan"] {
        let scratch = scratch_copy("hf-and-gguf/qwen3");
        ckpt(&scratch, &["convert", "case/hf", "there/", "--as", framework]).ok();
        ckpt(&scratch, &["convert", "there", "back/", "--as", "hf"]).ok();
        let [back, original] = ["back", "case/hf"].map(|name| scratch.path().join(name));
        assert!(contents(back) == contents(original), "{framework}");
    }
}

#[test]
fn neox_takes_idle_settings_and_not_those_of_two_runs() {
    let scratch = scratch_copy(NEOX);
    let configs = scratch.path().join(NEOX_SAVE).join("configs");
    for (key, value) in [
        ("gpt_j_tied", json!(true)),
        ("soft_prompt_tuning", json!({"enabled": false})),
        ("attention_config", json!([[["ring"], 2]])),
    ] {
        set_in_json(configs.join("tiny.yml"), key, value);
    }
    ckpt(&scratch, &["convert", "case/checkpoints", "out/", "--as", "hf"]).ok();
    fs::write(configs.join("other.yml"), r#"{"pos-emb": "alibi"}"#).unwrap();
    ckpt(&scratch, &["convert", "case/checkpoints", "two/", "--as", "hf"])
        .fails(2, &["tiny.yml", "alibi"]);
}
