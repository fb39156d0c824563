//! `--quantize` to a folder, and FP8 casts. `tests/interop` loads the results in transformers.

use serde_json::json;

use crate::support::{ckpt, read_floats, read_json, scratch_copy, write_floats};

const MODEL: &str = "hf-and-gguf/llama/hf";

#[test]
fn each_scheme_decodes_to_near_its_source() {
    for (scheme, error) in
        [("fp8", 0.03), ("int8", 0.008), ("INT4", 0.11), ("nvfp4", 0.11), ("mxfp4", 0.13)]
    {
        let scratch = scratch_copy(MODEL);
        ckpt(&scratch, &["convert", "case", "out", "--quantize", scheme]).ok().says(&["% off"]);
        let config = read_json(scratch.path().join("out/config.json"));
        assert_eq!(
            config["quantization_config"]["ignore"],
            json!(["lm_head", "model.embed_tokens"])
        );
        let [source, decoded] = ["case", "out"].map(|from| {
            let to = format!("{from}.safetensors");
            ckpt(&scratch, &["convert", from, &to, "--dequantize", "--dtype", "f32"]).ok();
            read_floats(scratch.path().join(to))
        });
        assert!(source.keys().eq(decoded.keys()), "{scheme}");
        for ((name, (_, wanted)), (_, found)) in source.iter().zip(decoded.values()) {
            let off: f32 = wanted.iter().zip(found).map(|(a, b)| (a - b).powi(2)).sum();
            let off = (off / wanted.iter().map(|a| a * a).sum::<f32>().max(1e-9)).sqrt();
            assert!(
                off < error && (off > 0.0) == name.ends_with("_proj.weight"),
                "{scheme} {name}"
            );
        }
    }
}

#[test]
fn what_cannot_be_served_is_refused_and_leaves_nothing() {
    let scratch = scratch_copy(MODEL);
    let quantize = |from, to, flags: &[&str]| {
        ckpt(&scratch, &[&["convert", from, to, "--quantize"], flags].concat())
    };
    quantize("case", "out", &["Q4_K_M"]).fails(2, &["nvfp4", ".gguf"]);
    quantize("case", "out", &["fp8-block"]).fails(2, &["multiple of 128"]);
    quantize("case", "out", &["fp8", "--dtype", "fp8"]).fails(2, &["F8_E4M3"]);
    quantize("case", "out/model.safetensors", &["fp8"]).fails(2, &["config"]);
    quantize("case", "once", &["int8"]).ok();
    quantize("once", "out", &["int4"]).fails(2, &["--dequantize"]);
    let weight = "model.layers.1.mlp.up_proj.weight";
    ckpt(&scratch, &["set", "case", &format!("{weight}[1, 1]=inf"), "--in-place"]).ok();
    quantize("case", "out", &["nvfp4"]).fails(2, &["model.layers.1.mlp.up_proj", "NaN or Inf"]);
    assert!(!scratch.path().join("out").exists());
}

#[test]
fn gpt_2s_conv1d_layers_are_not_taken_for_linear_ones() {
    let scratch = scratch_copy("tensor-parallel/gpt2-2-shards");
    ckpt(&scratch, &["convert", "case", "out", "--quantize", "fp8"]).fails(2, &["no linear layer"]);
}

#[test]
fn fp4_in_a_model_that_is_not_bf16_gets_a_warning() {
    let scratch = scratch_copy(MODEL);
    for dtype in ["f32", "bf16"] {
        let args = ["convert", "case", dtype, "--quantize", "nvfp4", "--dtype", dtype];
        assert_eq!(ckpt(&scratch, &args).ok().stderr.contains("--dtype bf16"), dtype == "f32");
    }
}

#[test]
fn a_cast_to_fp8_saturates_and_says_so() {
    let scratch = tempfile::tempdir().unwrap();
    write_floats(scratch.path().join("in.safetensors"), &[("w", &[1.1, -500.0, 1e9])]);
    ckpt(&scratch, &["convert", "in.safetensors", "out.safetensors", "--dtype", "fp8"])
        .ok()
        .says(&["2 values overflowed F8_E4M3 and became its largest"]);
    let values = ckpt(&scratch, &["get", "out.safetensors", "w", "--json"]).json();
    assert_eq!(values, json!([1.125, -448.0, 448.0]));
    ckpt(&scratch, &["convert", "in.safetensors", "out.gguf", "--dtype", "fp8"])
        .fails(2, &["llama.cpp"]);
}
