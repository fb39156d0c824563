//! `--as llama.cpp` and `--quantize`. `tests/interop` runs the results in llama.cpp.

use std::fs;

use serde_json::json;

use super::side_files::edit_json;
use crate::support::{ckpt, corpus, files_in, hashes, scratch_copy};

#[test]
fn the_tensors_are_those_of_llama_cpps_converter() {
    for case in
        ["llama", "llama3", "mistral", "mixtral", "qwen2", "qwen2-moe", "qwen3", "qwen3-moe"]
    {
        let scratch = scratch_copy(&format!("hf-and-gguf/{case}"));
        let pieces = fs::read(corpus("hf-and-gguf/llama/hf/tokenizer.model")).unwrap();
        fs::write(scratch.path().join("case/hf/tokenizer.model"), pieces).unwrap();
        if case == "qwen3-moe" {
            edit_json(scratch.path().join("case/hf/config.json"), |config| {
                config["norm_topk_prob"] = true.into()
            });
        }
        ckpt(&scratch, &["convert", "case/hf", "out.gguf", "--as", "llama.cpp", "--dtype", "f16"])
            .ok();
        let [mut ours, mut theirs] =
            ["out.gguf", "case/f16.gguf"].map(|file| hashes(&scratch, file, &[]));
        // The converter works these out in F32.
        if ours.remove("rope_freqs.weight").and(theirs.remove("rope_freqs.weight")).is_some() {
            ckpt(&scratch, &["diff", "out.gguf", "case/f16.gguf", "rope_freqs", "--rtol", "1e-5"])
                .ok();
        }
        assert_eq!(ours, theirs, "{case}");
    }
}

#[test]
fn what_cannot_be_carried_is_refused_by_name() {
    let yarn = |name: &str, value: u8| json!({"rope_type": "yarn", "factor": 4.0, name: value});
    for (setting, value, word) in [
        ("hidden_act", json!("gelu"), "hidden_act"),
        ("rope_scaling", json!({"rope_type": "dynamic", "factor": 2.0}), "dynamic"),
        ("partial_rotary_factor", json!(0.5), "partial_rotary_factor"),
        ("rope_scaling", yarn("attention_factor", 1), "attention_factor"),
        ("rope_scaling", yarn("beta_fast", 8), "beta_fast"),
        ("rope_scaling", yarn("mscale_all_dim", 1), "mscale_all_dim"),
        ("is_causal", json!(false), "is_causal"),
        ("model_type", json!("olmo"), "cannot write olmo"),
    ] {
        let scratch = scratch_copy("hf-and-gguf/llama/hf");
        edit_json(scratch.path().join("case/config.json"), |config| config[setting] = value);
        ckpt(&scratch, &["convert", "case", "out/m.gguf", "--as", "llama.cpp"]).fails(2, &[word]);
        assert!(!scratch.path().join("out").exists());
    }
}

#[test]
fn further_stops_and_named_templates_come_along() {
    let scratch = scratch_copy("hf-and-gguf/llama/hf");
    let templates = json!({"chat_template": [
        {"name": "default", "template": "plain"},
        {"name": "tool_use", "template": "with tools"},
    ]});
    let stops = json!({"eos_token_id": [2, 7, 8, 9]});
    for (name, settings) in [("tokenizer_config", templates), ("generation_config", stops)] {
        fs::write(scratch.path().join(format!("case/{name}.json")), settings.to_string()).unwrap();
    }
    ckpt(&scratch, &["convert", "case", "m.gguf", "--as", "llama.cpp"])
        .ok()
        .says(&["may not stop at"]);
    let get = |key| ckpt(&scratch, &["get", "m.gguf", key, "--json"]).json();
    assert_eq!(get("tokenizer.chat_template.tool_use"), "with tools");
    assert_eq!([get("tokenizer.ggml.eot_token_id"), get("tokenizer.ggml.eom_token_id")], [7, 8]);
}

#[test]
fn quantizing_reports_its_error_and_refuses_what_it_cannot_do() {
    let scratch = scratch_copy("hf-and-gguf/llama");
    let quantize = |from, flags: &[&str]| {
        ckpt(&scratch, &[&["convert", from, "out.gguf", "--quantize"], flags].concat())
    };
    quantize("case/hf", &["IQ1_S"]).fails(2, &["Q4_K_M"]);
    quantize("case/hf", &["Q2_K_S"]).fails(2, &["--imatrix"]);
    quantize("case/hf", &["Q8_0", "--imatrix", "case/f16.gguf"])
        .fails(2, &["no importance matrix"]);
    ckpt(&scratch, &["set", "case/f16.gguf", "blk.0.attn_q.weight[1, 1]=nan", "-o", "nan.gguf"])
        .ok();
    quantize("nan.gguf", &["Q8_0"]).fails(2, &["blk.0.attn_q.weight", "NaN"]);
    assert!(!files_in(&scratch).contains(&"out.gguf".to_owned()));

    quantize("case/hf", &["q4_0", "--tensor-type", "attn_k=Q8_0"]).ok().says(&[
        "attn_k.weight: ",
        "as Q8_0",
        "% off",
    ]);
    assert_eq!(ckpt(&scratch, &["info", "out.gguf", "--json"]).json()["quantization"], "Q4_0");
    ckpt(&scratch, &["convert", "out.gguf", "again.gguf", "--quantize", "Q5_0"])
        .fails(2, &["--dequantize"]);
}
