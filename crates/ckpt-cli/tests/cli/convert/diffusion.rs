//! LoRAs of diffusion models. `tests/interop` holds these against diffusers.

use std::fs;
use std::path::Path;

use safetensors::Dtype;
use safetensors::tensor::TensorView;

use crate::support::{ckpt, read_floats};

/// A name, the number of rows, and the values.
type Matrix<'a> = (&'a str, usize, &'a [f32]);

fn write(path: &Path, matrices: &[Matrix<'_>]) {
    let bytes = |values: &[f32]| values.iter().flat_map(|value| value.to_le_bytes()).collect();
    let data: Vec<Vec<u8>> = matrices.iter().map(|(_, _, values)| bytes(values)).collect();
    let views = matrices.iter().zip(&data).map(|((name, rows, values), data)| {
        (*name, TensorView::new(Dtype::F32, vec![*rows, values.len() / rows], data).unwrap())
    });
    fs::write(path, safetensors::serialize(views, None).unwrap()).unwrap();
}

fn scratch_with(base: &[Matrix<'_>], lora: &[Matrix<'_>]) -> tempfile::TempDir {
    let scratch = tempfile::tempdir().unwrap();
    write(&scratch.path().join("base.safetensors"), base);
    write(&scratch.path().join("lora.safetensors"), lora);
    scratch
}

const MERGE: &[&str] =
    &["convert", "base.safetensors", "out.safetensors", "--merge-lora", "lora.safetensors"];

#[test]
fn factors_go_to_their_rows_of_a_fused_weight() {
    let qkv = "double_blocks.0.img_attn.qkv.weight";
    let modulation = "final_layer.adaLN_modulation.1.weight";
    let scratch = scratch_with(
        &[(qkv, 3, &[1.0; 3]), (modulation, 2, &[0.0; 2])],
        &[
            ("lora_transformer_transformer_blocks_0_attn_to_k.lora_down.weight", 1, &[2.0]),
            ("lora_transformer_transformer_blocks_0_attn_to_k.lora_up.weight", 1, &[3.0]),
            ("lora_transformer_transformer_blocks_0_attn_to_k.alpha", 1, &[4.0]),
            ("transformer.norm_out.linear.lora_A.weight", 1, &[2.0]),
            ("transformer.norm_out.linear.lora_B.weight", 2, &[5.0, 7.0]),
            ("lora_te1_text_model_encoder_layers_0_mlp_fc1.lora_down.weight", 1, &[1.0]),
            ("lora_te1_text_model_encoder_layers_0_mlp_fc1.lora_up.weight", 1, &[1.0]),
        ],
    );
    ckpt(&scratch, &[MERGE, &["--lora-scale", "0.5"]].concat())
        .ok()
        .says(&["into 2 weights", "warning: the base has no first text encoder"]);
    let merged = read_floats(scratch.path().join("out.safetensors"));
    assert_eq!(merged[qkv].1, [1.0, 13.0, 1.0]);
    assert_eq!(merged[modulation].1, [7.0, 5.0]);
}

#[test]
fn a_language_models_transformer_still_needs_the_adapters_config() {
    let scratch = scratch_with(
        &[("transformer.h.0.attn.c_proj.weight", 1, &[1.0])],
        &[
            ("transformer.h.0.attn.c_proj.lora_A.weight", 1, &[1.0]),
            ("transformer.h.0.attn.c_proj.lora_B.weight", 1, &[1.0]),
        ],
    );
    ckpt(&scratch, MERGE).fails(2, &["adapter_config.json is missing"]);
}
