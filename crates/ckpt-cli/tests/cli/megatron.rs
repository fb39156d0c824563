//! Megatron's, Megatron-Bridge's and NeMo's saves. The corpus has what `--as hf` makes of each.

use std::fs;

use serde_json::json;
use tempfile::TempDir;

use crate::support::*;

const RUN: &str = "case/checkpoints";
const SAVE: &str = "case/checkpoints/iter_0000100";
/// Its `args` are in `common.pt`.
const OLDER: &str = "megatron-llama-rotary-interleaved";
/// Its `args` are an item of the DCP.
const NEWER: &str = "megatron-llama3-tied-pp2";
const RANKS: &str = "megatron-legacy-tp2-pp2";
const BUCKETS: &str = "megatron-distributed-optimizer-dp2";

fn case(name: &str) -> TempDir {
    scratch_copy(&format!("trainers/{name}"))
}

fn set(scratch: &TempDir, assignments: &[&str]) {
    ckpt(scratch, &[&["set", RUN, "--in-place"], assignments].concat()).ok();
}

fn as_hf(scratch: &TempDir, flags: &[&str]) -> Run {
    ckpt(scratch, &[&["convert", RUN, "hf/", "--as", "hf", "--force"], flags].concat())
}

#[track_caller]
fn check_finds(scratch: &TempDir, words: &[&str]) {
    let run = ckpt(scratch, &["check", RUN]).fails(1, &[]);
    assert!(words.iter().all(|word| run.stdout.contains(word)), "{}", run.stdout);
}

#[test]
fn info_has_the_model_the_step_and_the_parallelism() {
    for (name, family, degrees) in [
        (RANKS, "llama", [2, 2, 1]),
        (BUCKETS, "llama", [1, 1, 1]),
        ("megatron-qwen3-moe-ep2-pp2", "qwen3_moe", [1, 2, 2]),
    ] {
        let info = ckpt(case(name), &["info", RUN, "--json"]).json();
        assert_eq!(info["architecture"]["family"], family);
        assert_eq!(info["training"]["step"], 100);
        assert_eq!(info["training"]["learning_rate"], 0.01);
        let stated = ["tensor", "pipeline", "expert"]
            .map(|kind| info["distribution"][format!("{kind}_parallel")].as_u64().unwrap());
        assert_eq!(stated, degrees);
    }
}

#[test]
fn buckets_are_no_parameters_and_their_padding_is_no_fault() {
    let scratch = case(BUCKETS);
    assert_eq!(ckpt(&scratch, &["info", RUN, "--json"]).json()["parameters"], 10_400);
    ckpt(&scratch, &["check", RUN, "--strict"]).ok();
    set(&scratch, &["--view", "stored", "*.exp_avg_sq[100]=-1"]);
    check_finds(&scratch, &["a second moment cannot be negative"]);
}

#[test]
fn a_stated_rate_is_no_optimizer() {
    ckpt(case(OLDER), &["set", RUN, "--lr", "1e-4", "--in-place"]).fails(2, &["an optimizer"]);
    let scratch = case(BUCKETS);
    set(&scratch, &["--lr", "1e-4"]);
    let info = ckpt(&scratch, &["info", RUN, "--json"]).json();
    assert_eq!(info["training"]["learning_rate"], 1e-4);
}

#[test]
fn flattened_state_gets_the_shape_of_its_weight() {
    let scratch = case("megatron-0-13-optimizer-dp2");
    // The weights are the masters, rounded.
    let masters =
        ["--view", "optimizer", "--include", "*.fp32_param", "--rename", r"\.fp32_param$=>"];
    let convert = ["convert", RUN, "masters.safetensors", "--dtype", "bf16"];
    ckpt(&scratch, &[&convert[..], &masters].concat()).ok();
    assert_eq!(hashes(&scratch, "masters.safetensors", &[]), hashes(&scratch, RUN, &[]));

    set(&scratch, &["decoder.layers.mlp.linear_fc1.weight[1, 9, 3]=2.5"]);
    let key = "decoder.layers.mlp.linear_fc1.weight.fp32_param[1, 9, 3]";
    assert_eq!(ckpt(&scratch, &["get", RUN, key, "--view", "optimizer", "--json"]).json(), 2.5);
    let weight = "decoder.final_layernorm.weight[0]=2";
    ckpt(case(BUCKETS), &["set", RUN, weight, "--in-place"]).fails(2, &["optimizer's copy"]);
}

#[test]
fn plain_values_are_read_and_set_in_every_form() {
    for name in [OLDER, NEWER, RANKS] {
        let scratch = case(name);
        let before = hashes(&scratch, RUN, &[]);
        set(&scratch, &["iteration=70000", "args.lr=2e-5", "args.save=somewhere/else"]);
        let get = |key| ckpt(&scratch, &["get", RUN, key, "--json"]).json();
        assert_eq!([get("iteration"), get("args.lr")], [json!(70000), json!(2e-5)]);
        assert_eq!(get("args.save"), "somewhere/else");
        if name == NEWER {
            assert_eq!(get("step"), 70000);
        }
        assert_eq!(hashes(&scratch, RUN, &[]), before);
        ckpt(&scratch, &["check", RUN, "--strict"]).ok();
    }
    let bridge = case("bridge-llama3-tp2");
    assert_eq!(ckpt(&bridge, &["get", RUN, "run_config.model.num_layers", "--json"]).json(), 2);
    ckpt(&bridge, &["set", RUN, "run_config.model.num_layers=3", "--in-place"]).fails(2, &["YAML"]);
}

#[test]
fn the_tracker_picks_the_save() {
    let scratch = case(OLDER);
    let run = scratch.path().join(RUN);
    fs::create_dir(run.join("iter_0000200")).unwrap();
    fs::copy(run.join("iter_0000100/common.pt"), run.join("iter_0000200/common.pt")).unwrap();
    as_hf(&scratch, &[]).ok().says(&["iter_0000200, which may be unfinished"]);
    check_finds(&scratch, &["iter_0000200", "no weights"]);

    fs::write(run.join("latest_checkpointed_iteration.txt"), "300\n").unwrap();
    as_hf(&scratch, &[]).fails(2, &["iter_0000300", "no such save", "--tag"]);
    ckpt(&scratch, &["set", RUN, "--tag", "100", "iteration=5", "-o", "copy/"]).ok();
    assert_eq!(ckpt(&scratch, &["get", "copy", "iteration", "--json"]).json(), 5);
}

#[test]
fn counters_never_pass_for_the_model() {
    let scratch = case(NEWER);
    for name in [".metadata", "__0_0.distcp", "__1_0.distcp"] {
        fs::remove_file(scratch.path().join(SAVE).join(name)).unwrap();
    }
    for path in [RUN, SAVE] {
        ckpt(&scratch, &["convert", path, "out/"]).fails(2, &["no weights"]);
    }
    fs::remove_dir_all(scratch.path().join(SAVE)).unwrap();
    ckpt(&scratch, &["convert", RUN, "out/"]).fails(2, &["no such save"]);
}

#[test]
fn what_is_missing_is_named() {
    for (name, gone, words) in [
        (RANKS, &["mp_rank_01_000"][..], "tensor rank 1 in pipeline stage 0"),
        (RANKS, &["mp_rank_00_001", "mp_rank_01_001"], "pipeline stage 1"),
        ("megatron-legacy-mixtral-ep2", &["mp_rank_00_001"], "expert rank 1"),
        (NEWER, &["__1_0.distcp"], "__1_0.distcp"),
        (OLDER, &["common.pt"], "common.pt"),
    ] {
        let scratch = case(name);
        for path in gone.iter().map(|name| scratch.path().join(SAVE).join(name)) {
            fs::remove_dir_all(&path).or_else(|_| fs::remove_file(&path)).unwrap();
        }
        check_finds(&scratch, &[words]);
        as_hf(&scratch, &[]).fails(2, &[]);
    }
    let scratch = case(RANKS);
    let one = format!("{SAVE}/mp_rank_01_001/model_optim_rng.pt");
    ckpt(&scratch, &["set", &one, "iteration=99", "--in-place"]).ok();
    check_finds(&scratch, &["different steps"]);
}

#[test]
fn a_setting_with_no_counterpart_is_refused_by_name() {
    let mixtral = "megatron-legacy-mixtral-ep2";
    for (name, setting) in [
        (OLDER, "args.rotary_percent=0.5"),
        (OLDER, "args.normalization=LayerNorm"),
        (OLDER, "args.swiglu=false"),
        (NEWER, "args.multi_latent_attention=true"),
        (NEWER, "args.mup_output_mult=0.25"),
        (mixtral, "args.moe_router_score_function=sigmoid"),
        (mixtral, "args.moe_router_pre_softmax=true"),
    ] {
        let scratch = case(name);
        as_hf(&scratch, &[]).ok();
        fs::rename(scratch.path().join("hf"), scratch.path().join("before")).unwrap();
        set(&scratch, &[setting]);
        let words = [setting.split('=').next().unwrap(), "no counterpart"];
        as_hf(&scratch, &[]).fails(2, &words);
        as_hf(&scratch, &["--config", "before"]).fails(2, &words);
        let info = ckpt(&scratch, &["info", RUN, "--json"]).json();
        assert_eq!(info["architecture"]["heads"], 4);
    }
}

#[test]
fn gains_that_are_saved_less_one_get_it_back() {
    let scratch = case(OLDER);
    set(
        &scratch,
        &["args.layernorm_zero_centered_gamma=true", "decoder.final_layernorm.weight[0]=0.25"],
    );
    as_hf(&scratch, &[]).ok();
    assert_eq!(ckpt(&scratch, &["get", "hf", "model.norm.weight[0]", "--json"]).json(), 1.25);
}

#[test]
fn a_given_config_is_held_against_the_shapes() {
    let scratch = case(OLDER);
    as_hf(&scratch, &[]).ok();
    let own = read_json(scratch.path().join("hf/config.json"));
    let with = |key: &str, value: u64| {
        let mut config = own.clone();
        config[key] = json!(value);
        fs::write(scratch.path().join("given.json"), config.to_string()).unwrap();
        as_hf(&scratch, &["--config", "given.json"])
    };
    with("intermediate_size", 48).fails(2, &["linear_fc", "the config implies"]);
    with("num_hidden_layers", 3).fails(2, &["the config implies"]);
    with("num_key_value_heads", 4).fails(2, &["linear_qkv"]);
    with("vocab_size", 50).ok();
    assert_eq!(hashes(&scratch, "hf", &[])["lm_head.weight"]["shape"], json!([50, 32]));
}

/// Writes the config that ckpt makes as `given.json`, with `changes`.
fn give_config(scratch: &TempDir, changes: serde_json::Value) {
    as_hf(scratch, &[]).ok();
    let mut config = read_json(scratch.path().join("hf/config.json"));
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    fs::write(scratch.path().join("given.json"), config.to_string()).unwrap();
}

#[test]
fn a_given_config_that_computes_otherwise_gets_a_warning() {
    let scratch = case(OLDER);
    for (changes, words) in [
        (json!({"hidden_act": "gelu"}), "hidden_act is gelu"),
        (
            json!({"model_type": "mistral", "architectures": ["MistralForCausalLM"]}),
            "sliding_window is 4096",
        ),
        (json!({"model_type": "gemma", "architectures": ["GemmaForCausalLM"]}), "is of gemma"),
    ] {
        give_config(&scratch, changes);
        as_hf(&scratch, &["--config", "given.json"]).ok().says(&["warning", words]);
    }
}

#[test]
fn code_of_its_own_needs_a_config_whose_heads_still_fit() {
    for (stock, own) in
        [(".GPTModelProvider", ".OtherProvider"), ("gpt_provider.local", "other.local")]
    {
        let scratch = case("bridge-llama3-tp2");
        give_config(&scratch, json!({}));
        let name = files_in(&scratch).into_iter().find(|name| name.ends_with("run_config.yaml"));
        let path = scratch.path().join(name.unwrap());
        fs::write(&path, fs::read_to_string(&path).unwrap().replace(stock, own)).unwrap();
        as_hf(&scratch, &[]).fails(2, &[own, "--config"]);
        as_hf(&scratch, &["--config", "given.json"]).ok();
        ckpt(&scratch, &["set", "given.json", "num_attention_heads=8", "--in-place"]).ok();
        as_hf(&scratch, &["--config", "given.json"]).fails(2, &["number of heads is 8"]);
    }
}

#[test]
fn no_row_that_the_tokenizer_uses_is_cut() {
    for (name, tokenizer, rows) in [
        (OLDER, "NullTokenizer", 60),
        (OLDER, "HuggingFaceTokenizer", 64),
        ("megatron-0-13-optimizer-dp2", "NullTokenizer", 11),
    ] {
        let scratch = case(name);
        let stated =
            if name == OLDER { "args.vocab_size:int=60" } else { "args.vocab_size:int=10" };
        set(&scratch, &[stated, &format!("args.tokenizer_type={tokenizer}")]);
        as_hf(&scratch, &[]).ok();
        assert_eq!(read_json(scratch.path().join("hf/config.json"))["vocab_size"], rows);
    }
}

#[test]
fn linear_scaling_goes_both_ways() {
    let scratch = case(OLDER);
    set(&scratch, &["args.rotary_seq_len_interpolation_factor:int=4"]);
    as_hf(&scratch, &[]).ok();
    let there = ckpt(&scratch, &["convert", "hf", "start/", "--as", "megatron"]).ok();
    there.says(&["--rotary-seq-len-interpolation-factor 4 "]);
}

#[test]
fn there_and_back_is_the_same_bytes() {
    for name in [OLDER, NEWER, "megatron-legacy-mixtral-ep2", "megatron-qwen3-moe-ep2-pp2"] {
        let scratch = case(name);
        as_hf(&scratch, &[]).ok();
        let there = ckpt(&scratch, &["convert", "hf", "start/", "--as", "megatron"]).ok();
        there.says(&["--hidden-size 32", "--num-query-groups 2", "--swiglu"]);
        ckpt(&scratch, &["check", "start", "--strict"]).ok();
        ckpt(&scratch, &["convert", "start", "back/", "--as", "hf"]).ok();
        let [back, original] = ["back", "hf"].map(|name| {
            let folder = scratch.path().join(name);
            (
                read_safetensors(folder.join("model.safetensors")),
                read_json(folder.join("config.json")),
            )
        });
        assert_eq!(back, original);
        ckpt(&scratch, &["diff", RUN, "hf", "--no-metadata"]).ok();
    }
}

#[test]
fn an_archive_is_a_folder_that_is_not_edited_in_place() {
    let scratch = case("nemo-llama-tp2");
    let nemo = "case/model.nemo";
    assert_eq!(ckpt(&scratch, &["get", nemo, "model_config.hidden_size", "--json"]).json(), 32);
    ckpt(&scratch, &["get", "case/model.nemo/model_weights/metadata.json", "sharded_backend"]).ok();
    ckpt(&scratch, &["check", nemo, "--strict"]).ok();

    let weight = "model.decoder.final_layernorm.weight[0]";
    let assignment = format!("{weight}=3");
    ckpt(&scratch, &["set", nemo, &assignment, "--in-place"]).fails(2, &["archive", "-o"]);
    ckpt(&scratch, &["set", nemo, &assignment, "-o", "unpacked/"]).ok();
    assert_eq!(ckpt(&scratch, &["get", "unpacked", weight, "--json"]).json(), 3.0);
    ckpt(&scratch, &["convert", nemo, nemo, "--force", "--format", "pytorch"]).fails(2, &[]);

    let bytes = fs::read(scratch.path().join(nemo)).unwrap();
    for len in [600, 1536, 3000, 70_000] {
        fs::write(scratch.path().join("cut.nemo"), &bytes[..len]).unwrap();
        ckpt(&scratch, &["convert", "cut.nemo", "out/"]).fails(2, &["cut.nemo"]);
    }
}

#[test]
fn torch_dist_is_still_a_distributed_checkpoint_with_its_own_keys() {
    let scratch = case(NEWER);
    assert_eq!(ckpt(&scratch, &["info", SAVE, "--json"]).json()["layout"], "dcp");
    assert_eq!(ckpt(case(RANKS), &["info", SAVE, "--json"]).json()["layout"], "megatron");
    set(&scratch, &["common_state/shard_0_1.0.args.lr=0.5"]);
    for key in ["args.lr", "common_state/shard_0_1.0.args.lr"] {
        assert_eq!(ckpt(&scratch, &["get", SAVE, key, "--json"]).json(), 0.5);
    }
}

#[test]
fn a_save_and_a_tokenizer_make_a_model_for_llama_cpp() {
    let scratch = case(NEWER);
    let tokenizer = scratch.path().join("tokenizer");
    fs::create_dir(&tokenizer).unwrap();
    let model = corpus("hf-and-gguf/qwen3/hf/tokenizer.model");
    fs::copy(model, tokenizer.join("tokenizer.model")).unwrap();
    as_hf(&scratch, &["--tokenizer", "case"]).fails(2, &["no tokenizer"]);
    as_hf(&scratch, &["--tokenizer", "tokenizer"]).ok();
    ckpt(&scratch, &["convert", "hf", "by-hf.gguf", "--quantize", "Q8_0"]).ok();
    let flags = ["--quantize", "Q8_0", "--tokenizer", "tokenizer/tokenizer.model"];
    ckpt(&scratch, &[&["convert", RUN, "direct.gguf"], &flags[..]].concat()).ok();
    assert_eq!(hashes(&scratch, "direct.gguf", &[]), hashes(&scratch, "by-hf.gguf", &[]));
}
