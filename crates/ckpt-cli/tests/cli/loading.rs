//! "Will it load?". The corpus has broken cases, and the interop tests have the real consumers.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{ckpt, corpus, read_json, repository, scratch_copy};

const MODEL: &str = "case/model";
const ADAPTER: &str = "case/adapter";
const GGUF: &str = "case/gguf/model.gguf";

fn case(name: &str) -> TempDir {
    scratch_copy(&format!("unloadable/{name}"))
}

fn report(folder: impl AsRef<Path>, args: &[&str]) -> Value {
    serde_json::from_str(&ckpt(folder, &[&["check", "--strict", "--json"], args].concat()).stdout)
        .unwrap()
}

fn verdict(report: &Value) -> &str {
    report["checkpoints"][0]["loads"]["verdict"].as_str().unwrap()
}

fn with_settings(scratch: &TempDir, file: &str, settings: Value) {
    let path = scratch.path().join(file);
    let mut root = read_json(&path);
    root.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
    fs::write(path, root.to_string()).unwrap();
}

fn model_with(settings: Value) -> TempDir {
    let scratch = case("healthy-model");
    with_settings(&scratch, "case/model/config.json", settings);
    scratch
}

fn edited(scratch: TempDir, path: &str, edit: &[&str]) -> TempDir {
    ckpt(&scratch, &[&["set", path, "--in-place"], edit].concat()).ok();
    scratch
}

/// The same tensors, as a family that has no file of its own.
fn helium() -> TempDir {
    model_with(json!({"model_type": "helium", "architectures": ["HeliumForCausalLM"]}))
}

/// The finding of this severity and kind that has `words` in its message.
#[track_caller]
fn finding<'a>(report: &'a Value, severity: &str, kind: &str, words: &str) -> &'a Value {
    let is_it = |it: &&Value| {
        it["severity"] == severity
            && it["kind"] == kind
            && it["message"].as_str().unwrap().contains(words)
    };
    report["findings"]
        .as_array()
        .unwrap()
        .iter()
        .find(is_it)
        .unwrap_or_else(|| panic!("{report:#}"))
}

/// Runs the command in the first finding's remedy, and requires that all is then well.
#[track_caller]
fn mend(scratch: &TempDir, path: &str) {
    let before = report(scratch, &[path]);
    assert!(matches!(verdict(&before), "no" | "doubtful"), "{before:#}");
    let help = before["findings"][0]["help"].as_str().unwrap();
    let command = help.split('`').find_map(|part| part.strip_prefix("ckpt ")).expect(help);
    let words: Vec<&str> = command.split(' ').map(|word| word.trim_matches('\'')).collect();
    ckpt(scratch, &words).ok();
    let after = report(scratch, &[if words.contains(&"OUT/") { "OUT" } else { path }]);
    assert_eq!((verdict(&after), &after["findings"]), ("yes", &json!([])), "after {command}");
}

#[test]
fn the_verdict_says_what_was_checked() {
    let loading = |name, path| report(case(name), &[path])["checkpoints"][0]["loads"].clone();
    let checked = ["config", "weights", "tokenizer", "token ids"];
    assert_eq!(
        loading("healthy-model", MODEL),
        json!({"by": "transformers", "model": "LlamaForCausalLM", "verdict": "yes", "checked": checked, "unchecked": []})
    );
    assert_eq!(loading("healthy-gguf", GGUF)["verdict"], "yes");
    assert!(
        loading("healthy-adapter", ADAPTER)["unchecked"][0]
            .as_str()
            .unwrap()
            .contains("base model")
    );
    assert_eq!(
        report(".", &[&corpus("pytorch/whole-module/model.pt")])["checkpoints"][0]["loads"],
        Value::Null
    );
}

#[test]
fn a_models_remedies_mend_it() {
    for name in [
        "compiled-prefix",
        "untied-without-head",
        "more-layers-than-stated",
        "vocabulary-of-zero",
        "tokens-past-embedding",
    ] {
        mend(&case(name), MODEL);
    }
    for settings in [
        json!({"intermediate_size": 32}),
        json!({"num_key_value_heads": 2}),
        json!({"num_hidden_layers": 3}),
        json!({"hidden_size": "8"}),
        json!({"dtype": "fp32"}),
        json!({"dtype": "torch.float32"}),
        json!({"quantization_config": {"bits": 4}}),
        json!({"hidden_act": "siluu"}),
    ] {
        mend(&model_with(settings), MODEL);
    }
    mend(&edited(case("healthy-model"), MODEL, &["--rename", "^=>student."]), MODEL);
}

#[test]
fn an_adapters_remedies_mend_it() {
    mend(&case("adapter-doubled-prefix"), ADAPTER);
    for settings in [
        json!({"r": 4}),
        json!({"target_modules": ["k_proj"]}),
        json!({"use_dora": true}),
        json!({"peft_type": "lora"}),
        json!({"task_type": "causal_lm"}),
    ] {
        let scratch = case("healthy-adapter");
        with_settings(&scratch, "case/adapter/adapter_config.json", settings);
        mend(&scratch, ADAPTER);
    }
    for rule in [r"\.weight$=>.default.weight", r"\.weight$=>.mine.weight"] {
        mend(&edited(case("healthy-adapter"), ADAPTER, &["--rename", rule]), ADAPTER);
    }
}

#[test]
fn a_ggufs_remedies_mend_it() {
    mend(&case("gguf-too-few-blocks"), GGUF);
    mend(&case("gguf-mistyped-key"), GGUF);
    for edit in [
        &["llama.block_count=3"][..],
        &["llama.feed_forward_length=64"],
        &["--delete", "llama.feed_forward_length"],
        &["llama.context_length:i32=64"],
        &["--add", "llama.attention.head_count_kv=1"],
        &["general.architecture=lama"],
    ] {
        mend(&edited(case("healthy-gguf"), GGUF, edit), GGUF);
    }
}

#[test]
fn a_gguf_needs_a_layer_with_full_attention() {
    for (architecture, key, lacks_one) in [
        ("olmo2", "attention.sliding_window:u32=8", true),
        ("olmo2", "attention.sliding_window:u32=0", false),
        ("gemma2", "attention.sliding_window_pattern:u32=3", true),
        ("gemma2", "attention.sliding_window_pattern:u32=2", false),
        ("qwen35", "full_attention_interval:u32=4", true),
        ("qwen35", "full_attention_interval:u32=2", false),
        ("lfm2", "attention.head_count_kv:u32=0", true),
        ("lfm2", "attention.sliding_window:u32=8", false),
    ] {
        let [name, layers, key] = [
            format!("general.architecture={architecture}"),
            format!("{architecture}.block_count:u32=2"),
            format!("{architecture}.{key}"),
        ];
        let scratch = edited(case("healthy-gguf"), GGUF, &["--add", &name, &layers, &key]);
        let findings = report(&scratch, &[GGUF])["findings"].to_string();
        assert_eq!(findings.contains("no layer has full attention"), lacks_one, "{key}");
    }
}

#[test]
fn a_sentencepiece_tokenizer_needs_tokens_for_bytes() {
    let without = report(corpus("hf-and-gguf/llama"), &["f16.gguf"]);
    finding(&without, "warning", "tokenizer", "single bytes");
    assert_eq!(verdict(&without), "doubtful");
    let with = report(corpus("gguf/mixtral-q3-k-l"), &["tiny-mixtral.Q3_K_L.gguf"]);
    assert_eq!(verdict(&with), "yes");
}

#[test]
fn only_a_key_that_llama_cpp_reads_needs_its_type() {
    let scratch = edited(
        case("healthy-gguf"),
        GGUF,
        &["--add", "general.author:u32=7", "qwen2.block_count:f32=2"],
    );
    assert_eq!(verdict(&report(&scratch, &[GGUF])), "yes");
}

#[test]
fn a_family_with_no_file_is_held_against_its_class() {
    assert_eq!(verdict(&report(helium(), &[MODEL])), "yes");
    let lacking = report(edited(helium(), MODEL, &["--delete", "*.mlp.*"]), &[MODEL]);
    finding(&lacking, "error", "missing-layer", "model.layers.0.mlp.gate_proj.weight");
    for settings in [
        json!({"num_hidden_layers": 1}),
        json!({"intermediate_size": 4}),
        json!({"vocab_size": 99}),
    ] {
        let scratch = helium();
        with_settings(&scratch, "case/model/config.json", settings);
        mend(&scratch, MODEL);
    }
}

#[test]
fn what_is_not_known_is_said_and_is_no_error() {
    let unknown = report(
        model_with(json!({"model_type": "mine", "architectures": ["MineForCausalLM"]})),
        &[MODEL],
    );
    finding(&unknown, "warning", "config", "\"mine\"");
    assert_eq!(unknown["findings"].as_array().unwrap().len(), 1);
    let own_code = model_with(json!({"auto_map": {"AutoModelForCausalLM": "mine.Mine"}}));
    let own_code = report(edited(own_code, MODEL, &["--delete", "*.mlp.*"]), &[MODEL]);
    assert_eq!(verdict(&own_code), "unknown");
    assert!(
        own_code["checkpoints"][0]["loads"]["unchecked"][0]
            .as_str()
            .unwrap()
            .contains("code of its own")
    );
}

#[test]
fn json_is_read_as_python_reads_it() {
    let scratch = case("healthy-model");
    let path = scratch.path().join("case/model/config.json");
    let text = fs::read_to_string(&path).unwrap();
    fs::write(&path, text.replace("\"use_cache\": true", "\"limits\": [NaN, -Infinity]")).unwrap();
    assert_eq!(verdict(&report(&scratch, &[MODEL])), "yes");
    fs::write(&path, text.replace("\n}", ",\n}")).unwrap();
    finding(&report(&scratch, &[MODEL]), "error", "config", "Python does not take it");
}

#[test]
fn special_tokens_exist_and_agree() {
    let scratch = case("healthy-model");
    with_settings(&scratch, "case/model/tokenizer_config.json", json!({"eos_token": "t5"}));
    finding(
        &report(&scratch, &[MODEL]),
        "warning",
        "tokenizer",
        "generation_config.json: eos_token_id",
    );
    with_settings(&scratch, "case/model/generation_config.json", json!({"eos_token_id": [2, 5]}));
    assert_eq!(verdict(&report(&scratch, &[MODEL])), "yes");
    with_settings(
        &scratch,
        "case/model/config.json",
        json!({"bos_token_id": 64, "pad_token_id": 64}),
    );
    let beyond = report(&scratch, &[MODEL]);
    finding(&beyond, "warning", "tokenizer", "bos_token_id: there is no token 64");
    finding(&beyond, "error", "config", "pad_token_id is 64");
}

#[test]
fn a_chat_template_must_parse() {
    let scratch = case("healthy-model");
    let with = |template: &str| {
        fs::write(scratch.path().join("case/model/chat_template.jinja"), template).unwrap();
        report(&scratch, &[MODEL])
    };
    let working = r#"{% macro f(x) %}{{ x.split('\d')[-1] | tojson(indent=4) }}{% endmacro %}
        {%- for m in messages[::-1] %}{%- generation -%}{{ f(m) }}{% endgeneration %}{% break %}{% endfor %}"#;
    assert_eq!(verdict(&with(working)), "yes");
    for broken in ["{% for m in messages %}", "{{ m", "{% if x %}{% endfor %}"] {
        finding(&with(broken), "error", "chat-template", "does not parse");
    }
}

#[test]
fn weights_are_held_against_a_given_config() {
    let other = format!("{}/model", corpus("unloadable/more-layers-than-stated"));
    let scratch = case("healthy-model");
    finding(
        &report(&scratch, &[MODEL, "--config", &other]),
        "error",
        "extra-weight",
        "1 layer more",
    );
    fs::rename(
        scratch.path().join("case/model/model.safetensors"),
        scratch.path().join("lone.safetensors"),
    )
    .unwrap();
    assert_eq!(
        verdict(&report(&scratch, &["lone.safetensors", "--config", "case/model/config.json"])),
        "yes"
    );
    ckpt(&scratch, &["check", "lone.safetensors", "--config", "absent.json"])
        .fails(2, &["absent.json"]);
    let run = repository().join("examples/tiny-llama-zero2").display().to_string();
    assert_eq!(verdict(&report(".", &[&run, "--config", &run])), "yes");
}

#[test]
fn an_adapter_is_held_against_its_base() {
    let adapter = format!("{}/adapter", corpus("unloadable/healthy-adapter"));
    let against = |base: TempDir| report(&base, &[&adapter, "--base", MODEL]);
    assert_eq!(verdict(&against(case("healthy-model"))), "yes");
    let shorter = edited(case("healthy-model"), MODEL, &["--delete", "model.layers.1"]);
    finding(&against(shorter), "error", "adapter", "model.layers.1");
    let wider = corpus("safetensors/transformers-sharded");
    assert_eq!(verdict(&report(".", &[&adapter, "--base", &wider])), "no");
    ckpt(".", &["check", &wider, "--base", &wider]).fails(2, &["no adapter"]);
}

#[test]
fn values_that_were_not_read_are_not_sound() {
    let file = repository().join("crates/ckpt-cli/tests/cli/convert/inputs/zero-strides.pt");
    let run = ckpt(".", &["check", file.to_str().unwrap()]);
    assert_eq!(run.code, 1);
    assert!(run.stdout.contains("could not be checked"), "{}", run.stdout);
}

#[test]
fn a_subclass_with_modules_of_its_own_is_only_in_doubt() {
    let scratch = model_with(json!({"architectures": ["RewardModel"]}));
    let scratch = edited(scratch, MODEL, &["--rename", "^model=>backbone"]);
    ckpt(&scratch, &["check", MODEL]).ok();
    let report = report(&scratch, &[MODEL]);
    assert_eq!(verdict(&report), "doubtful");
    finding(&report, "warning", "missing-layer", "no class RewardModel");
}
