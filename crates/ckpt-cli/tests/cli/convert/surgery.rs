//! `--layers` and `--vocab-size`. `tests/interop` runs the results in transformers and llama.cpp.

use std::fs;

use serde_json::{Value, json};

use crate::support::{ckpt, hashes, read_floats, read_json, scratch_copy, write_floats};

/// A folder `in` with `config`, and four layers that each hold their number.
fn four_layers(mut config: Value) -> tempfile::TempDir {
    let scratch = tempfile::tempdir().unwrap();
    let folder = scratch.path().join("in");
    fs::create_dir(&folder).unwrap();
    config["num_hidden_layers"] = 4.into();
    fs::write(folder.join("config.json"), config.to_string()).unwrap();
    let names = [0, 1, 2, 3].map(|layer| format!("model.layers.{layer}.norm.weight"));
    let values = [[0.0], [1.0], [2.0], [3.0]];
    let mut tensors = Vec::from_iter(names.iter().zip(&values).map(|it| (&**it.0, &it.1[..])));
    tensors.push(("vision_tower.layers.3.norm.weight", &[9.0]));
    write_floats(folder.join("model.safetensors"), &tensors);
    scratch
}

#[test]
fn layers_are_dropped_repeated_and_reordered() {
    let scratch = four_layers(json!({}));
    for (list, wanted) in [
        ("0..1,3", &[0.0, 1.0, 3.0][..]),
        ("3..1,1", &[3.0, 2.0, 1.0, 1.0]),
        ("{0..3..2}", &[0.0, 2.0]),
        ("2..,..0", &[2.0, 3.0, 0.0]),
    ] {
        ckpt(&scratch, &["convert", "in", "out", "--layers", list, "--force"]).ok();
        let tensors = read_floats(scratch.path().join("out/model.safetensors"));
        assert_eq!(Vec::from_iter(tensors.values().map(|it| it.1[0])), [wanted, &[9.0]].concat());
        assert!(tensors.contains_key("vision_tower.layers.3.norm.weight"));
        let config = read_json(scratch.path().join("out/config.json"));
        assert_eq!(config["num_hidden_layers"], wanted.len());
    }
    for (list, words) in
        [("0..4", "no layer 4"), ("0-2", "0..3,7"), ("", "no range"), ("0..3..0", "no range")]
    {
        ckpt(&scratch, &["convert", "in", "bad", "--layers", list]).fails(2, &[words]);
    }
}

#[test]
fn each_setting_that_goes_by_layer_follows() {
    let (full, sliding) = ("full_attention", "sliding_attention");
    let skipped = |names: &[&str]| json!({"modules_to_not_convert": names});
    for (config, name, wanted) in [
        (json!({"layer_types": ["a", "b", "c", "d"]}), "layer_types", json!(["a", "d", "c"])),
        (json!({"model_type": "gpt_oss"}), "layer_types", json!([sliding, full, sliding])),
        (json!({"mlp_only_layers": [1, 3]}), "mlp_only_layers", json!([1])),
        (json!({"decoder_sparse_step": 2}), "mlp_only_layers", json!([0, 2])),
        (json!({"first_k_dense_replace": 2}), "first_k_dense_replace", json!(1)),
        (json!({"hybrid_override_pattern": "M-*E"}), "hybrid_override_pattern", json!("ME*")),
        (json!({"per_layer_config": {"03": {"a": 1}}}), "per_layer_config", json!({"1": {"a": 1}})),
        (json!({"eos_token_id": [1, 2, 3, 4]}), "eos_token_id", json!([1, 2, 3, 4])),
        (
            json!({"quantization_config": skipped(&["head", "model.layers.1", "model.layers.3.mlp"])}),
            "quantization_config",
            skipped(&["head", "model.layers.1.mlp"]),
        ),
    ] {
        let scratch = four_layers(config);
        ckpt(&scratch, &["convert", "in", "out", "--layers", "0,3,2"]).ok();
        assert_eq!(read_json(scratch.path().join("out/config.json"))[name], wanted);
    }
}

#[test]
fn what_no_config_could_say_is_refused() {
    for (config, word) in [
        (json!({"first_k_dense_replace": 1}), "first_k_dense_replace"),
        (json!({"attn_layer_period": 2, "attn_layer_offset": 1}), "groups of 2"),
        (json!({"scale_attn_by_inverse_layer_idx": true}), "inverse_layer_idx"),
        (json!({"num_kv_shared_layers": 1}), "num_kv_shared_layers"),
        (json!({"is_encoder_decoder": true}), "decoder"),
    ] {
        let scratch = four_layers(config);
        ckpt(&scratch, &["convert", "in", "out", "--layers", "1,0"]).fails(2, &[word]);
    }
}

#[test]
fn a_gemma_4_must_end_with_full_attention() {
    // transformers gives the last of the four layers full attention, though it is not the sixth.
    let scratch = four_layers(json!({"model_type": "gemma4_text"}));
    ckpt(&scratch, &["convert", "in", "out", "--layers", "0..2"]).fails(2, &["cannot be the last"]);
    ckpt(&scratch, &["convert", "in", "out", "--layers", "0,3"]).ok();
    let kinds = &read_json(scratch.path().join("out/config.json"))["layer_types"];
    assert_eq!(*kinds, json!(["sliding_attention", "full_attention"]));
}

#[test]
fn a_hybrid_gguf_keeps_a_layer_with_attention() {
    let scratch = scratch_copy("hf-and-gguf/llama");
    let keys = [
        "general.architecture=qwen35",
        "qwen35.block_count:u32=2",
        "qwen35.full_attention_interval:u32=2",
    ];
    ckpt(&scratch, &[&["set", "case/f16.gguf", "-o", "in.gguf", "--add"], &keys[..]].concat()).ok();
    ckpt(&scratch, &["convert", "in.gguf", "out.gguf", "--layers", "0"]).fails(2, &["must stay"]);
    ckpt(&scratch, &["convert", "in.gguf", "out.gguf", "--layers", "0,1,0"]).ok();
}

#[test]
fn a_gguf_is_cut_as_its_folder_is() {
    let scratch = scratch_copy("hf-and-gguf/llama");
    let rows =
        read_json(scratch.path().join("case/hf/config.json"))["vocab_size"].as_u64().unwrap();
    let more = (rows + 7).to_string();
    let convert = |from, to, flags: &[&str]| {
        let surgery = ["convert", from, to, "--layers", "1,0,1", "--vocab-size", &more];
        ckpt(&scratch, &[&surgery, flags].concat()).ok();
    };
    ckpt(&scratch, &["convert", "case/hf", "whole.gguf", "--as", "llama.cpp", "--dtype", "f16"])
        .ok();
    convert("whole.gguf", "cut.gguf", &[]);
    convert("case/hf", "direct.gguf", &["--as", "llama.cpp", "--dtype", "f16"]);
    ckpt(&scratch, &["diff", "cut.gguf", "direct.gguf", "--atol", "1e-3"]).ok();
    let [whole, cut] = ["whole.gguf", "cut.gguf"].map(|file| hashes(&scratch, file, &[]));
    assert_eq!(cut["blk.2.ffn_up.weight"], whole["blk.1.ffn_up.weight"]);
    let sizes = &ckpt(&scratch, &["info", "cut.gguf", "--json"]).json()["architecture"];
    assert_eq!([&sizes["layers"], &sizes["vocabulary"]], [3, rows + 7]);

    let cut_off = ["convert", "whole.gguf", "bad.gguf", "--vocab-size", "1"];
    ckpt(&scratch, &cut_off).fails(2, &["_token_id", "cut off"]);
}

#[test]
fn a_folder_loses_its_last_tokens_on_the_way_to_a_gguf() {
    let scratch = scratch_copy("hf-and-gguf/llama");
    let convert = |words: &str| {
        ckpt(&scratch, &Vec::from_iter(["convert"].into_iter().chain(words.split(' '))))
    };
    convert("case/hf whole.gguf --as llama.cpp").ok();
    convert("whole.gguf cut.gguf --vocab-size 30").ok();
    convert("case/hf direct.gguf --as llama.cpp --vocab-size 30").ok().says(&["loses 2 tokens"]);
    ckpt(&scratch, &["diff", "cut.gguf", "direct.gguf"]).ok();
}

#[test]
fn new_rows_are_the_mean() {
    let scratch = tempfile::tempdir().unwrap();
    let tensors: [(&str, &[f32]); 3] = [
        ("wte.weight", &[1.0, 2.0, 6.0]),
        ("lm_head.bias", &[0.0, 0.0, 3.0]),
        ("ln.bias", &[5.0; 3]),
    ];
    write_floats(scratch.path().join("in.safetensors"), &tensors);
    let resized = |rows| {
        ckpt(
            &scratch,
            &["convert", "in.safetensors", "out.safetensors", "-f", "--vocab-size", rows],
        )
        .ok();
        let tensors = read_floats(scratch.path().join("out.safetensors"));
        Vec::from_iter(tensors.into_values().map(|(_, values)| values))
    };
    assert_eq!(
        resized("5"),
        [&[0.0, 0.0, 3.0, 1.0, 1.0][..], &[5.0; 3], &[1.0, 2.0, 6.0, 3.0, 3.0]]
    );
    assert_eq!(resized("2"), [&[0.0, 0.0][..], &[5.0; 3], &[1.0, 2.0]]);
}
