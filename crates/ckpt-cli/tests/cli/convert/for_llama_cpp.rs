//! `--as llama.cpp` and `--quantize`. `tests/interop` runs the results in llama.cpp.

mod tokenizers;

use std::fs;

use serde_json::{Value, json};

use super::side_files::edit_json;
use crate::support::{
    ckpt, command, corpus, files_in, hashes, read_json, run, safetensors_header, scratch_copy,
};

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
        let [ours, theirs] = ["out.gguf", "case/f16.gguf"].map(|file| hashes(&scratch, file, &[]));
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
        ("per_layer_config", json!({"0": {"sliding_window": 4}}), "per_layer_config"),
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
fn an_adapters_base_is_found_by_its_name_or_asked_for() {
    let scratch = scratch_copy("hf-and-gguf/llama/hf");
    let at = scratch.path();
    let width = read_json(at.join("case/config.json"))["hidden_size"].as_u64().unwrap();
    let factor = |name: &str, shape: [u64; 2], start: u64| {
        let name = format!("base_model.model.model.layers.0.self_attn.o_proj.{name}.weight");
        (name, json!({"dtype": "F32", "shape": shape, "data_offsets": [start, start + 8 * width]}))
    };
    let factors = [factor("lora_A", [2, width], 0), factor("lora_B", [width, 2], 8 * width)];
    let mut file = safetensors_header(&Value::from_iter(factors).to_string());
    file.resize(file.len() + 16 * width as usize, 0);
    fs::create_dir(at.join("adapter")).unwrap();
    fs::write(at.join("adapter/adapter_model.safetensors"), file).unwrap();

    let convert = |base: &str, flags: &[&str]| {
        let settings = json!({"r": 2, "lora_alpha": 4, "base_model_name_or_path": base});
        fs::write(at.join("adapter/adapter_config.json"), settings.to_string()).unwrap();
        let args = ["convert", "adapter", "lora.gguf", "--as", "llama.cpp", "--force"];
        let mut command = command(at, &[&args, flags].concat());
        run(command.env("HF_HUB_OFFLINE", "1").env("HF_HUB_CACHE", at.join("cache")))
    };
    convert("", &[]).fails(2, &["--config"]);
    convert("./moved", &[]).fails(2, &["./moved", "--config"]);
    convert("org/base", &[]).fails(2, &["org/base", "from the Hub", "--config"]);
    convert("./moved", &["--config", "case"]).ok();
    convert("case", &[]).ok().says(&["config.json"]);
    let names = Vec::from_iter(hashes(at, "lora.gguf", &[]).into_keys());
    assert_eq!(names, ["blk.0.attn_output.weight.lora_a", "blk.0.attn_output.weight.lora_b"]);
    let args = ["convert", "adapter", "out.gguf", "--as", "llama.cpp", "--config", "case"];
    for (flags, word) in
        [(["--max-shard-size", "1kB"], "one file"), (["--quantize", "Q8_0"], "--merge-lora")]
    {
        ckpt(at, &[&args[..], &flags].concat()).fails(2, &[word]);
    }

    if cfg!(feature = "remote") {
        let (cached, commit) = (at.join("cache/models--org--base"), "a".repeat(40));
        let snapshot = cached.join("snapshots").join(&commit);
        fs::create_dir_all(&snapshot).unwrap();
        fs::create_dir_all(cached.join("refs")).unwrap();
        fs::write(cached.join("refs/main"), commit).unwrap();
        fs::copy(at.join("case/config.json"), snapshot.join("config.json")).unwrap();
        convert("org/base", &[]).ok().says(&["org/base", "from the Hub"]);
    }
    edit_json(at.join("case/config.json"), |config| config["hidden_size"] = (2 * width).into());
    convert("case", &[]).fails(2, &["o_proj", "do not fit"]);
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
