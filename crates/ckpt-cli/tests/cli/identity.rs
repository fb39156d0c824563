//! What `info` says a file is, and the memory that it needs.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::support::{ckpt, corpus, safetensors_header};

/// Writes a safetensors file of `BF16` zeros, which take no room on the disk.
fn write_zeros(path: impl AsRef<Path>, tensors: &[(&str, &[u64])], metadata: Value) {
    let mut header = json!({"__metadata__": metadata});
    let mut end = 0;
    for (name, shape) in tensors {
        let start = end;
        end += 2 * shape.iter().product::<u64>();
        header[name] = json!({"dtype": "BF16", "shape": shape, "data_offsets": [start, end]});
    }
    let header = safetensors_header(&header.to_string());
    fs::write(&path, &header).unwrap();
    fs::File::options().write(true).open(path).unwrap().set_len(header.len() as u64 + end).unwrap();
}

#[test]
fn a_lora_of_kohyas_is_named() {
    let scratch = tempfile::tempdir().unwrap();
    let module = "lora_unet_input_blocks_4_1_transformer_blocks_0_attn2_to_k";
    let [up, down] = ["up", "down"].map(|factor| format!("{module}.lora_{factor}.weight"));
    let tags = json!({"10_ohwx": {"smile": 3, " ohwx dog": 20, "park": 9}}).to_string();
    let metadata = json!({"ss_network_alpha": "4.0", "ss_sd_model_name": "base.safetensors", "ss_tag_frequency": tags});
    write_zeros(
        scratch.path().join("a.safetensors"),
        &[(&up, &[640, 8]), (&down, &[8, 2048])],
        metadata,
    );
    let words = [
        "LoRA for SDXL, rank 8, alpha 4",
        "attn2_to_k (1 module)",
        "base.safetensors",
        "ohwx dog, park, smile",
    ];
    let shown = ckpt(&scratch, &["a.safetensors"]).ok().stdout;
    assert!(words.iter().all(|words| shown.contains(words)), "{shown}");
    let summary = ckpt(&scratch, &["a.safetensors", "--json"]).json();
    assert_eq!(summary["adapter"]["trigger_words"], json!(["ohwx dog"]));
    ckpt(&scratch, &["a.safetensors", "--fit", "8GB"]).fails(2, &["base model"]);
}

#[test]
fn a_diffusion_model_is_named_in_its_original_naming() {
    let scratch = tempfile::tempdir().unwrap();
    let unet = "model.diffusion_model.input_blocks.1.1.transformer_blocks.0.attn2.to_k.weight";
    let vae: [(&str, &[u64]); 3] = [
        ("decoder.conv_in.weight", &[8, 4, 3, 3]),
        ("decoder.mid.block_1.conv1.bias", &[8]),
        ("decoder.up.0.block.0.conv1.bias", &[8]),
    ];
    let denoisers: [(&str, &[u64], _); 5] = [
        (unet, &[320, 768], "SD 1.5"),
        (unet, &[640, 2048], "SDXL"),
        ("model.diffusion_model.joint_blocks.0.x_block.attn.qkv.weight", &[24, 8], "SD3"),
        ("double_blocks.0.img_attn.qkv.weight", &[24, 8], "FLUX"),
        ("quant_conv.bias", &[8], "VAE"),
    ];
    for (name, shape, wanted) in denoisers {
        write_zeros(
            scratch.path().join("a.safetensors"),
            &[&vae[..], &[(name, shape)]].concat(),
            json!({}),
        );
        let diffusion = &ckpt(&scratch, &["a.safetensors", "--json"]).json()["diffusion"];
        assert_eq!(
            [&diffusion["name"], &diffusion["latent_channels"]],
            [&json!(wanted), &json!(4)]
        );
    }
}

/// What `info` with `flags` says of the memory of a model with `config` and 2 GB of weights.
fn memory(config: Value, flags: &[&str]) -> Value {
    let scratch = tempfile::tempdir().unwrap();
    fs::write(scratch.path().join("config.json"), config.to_string()).unwrap();
    let last = format!(
        "model.layers.{}.mlp.up_proj.weight",
        config["num_hidden_layers"].as_u64().unwrap_or(1) - 1
    );
    write_zeros(scratch.path().join("model.safetensors"), &[(&last, &[31_250, 32_000])], json!({}));
    ckpt(&scratch, &[&["info", ".", "--json"], flags].concat()).json()["memory"].take()
}

#[test]
fn the_cache_is_right_for_grouped_sliding_and_latent_attention() {
    let grouped = json!({"num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8});
    let with = |settings: Value| {
        let mut config = grouped.clone();
        config.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
        config
    };
    // Gemma 3 4B leaves its heads to transformers' defaults.
    let nested = json!({"model_type": "gemma3_text", "num_hidden_layers": 34, "hidden_size": 2560, "sliding_window": 1024});
    for (config, bytes) in [
        (grouped.clone(), 1u64 << 30),
        (with(json!({"sliding_window": 4096})), 1 << 29),
        (with(json!({"sliding_window": 4096, "use_sliding_window": false})), 1 << 30),
        (
            with(json!({"model_type": "gpt_oss", "sliding_window": 128, "head_dim": 64})),
            16 * 2048 * (8192 + 128),
        ),
        (with(json!({"kv_lora_rank": 512, "qk_rope_head_dim": 64})), 32 * 576 * 2 * 8192),
        (with(json!({"model_type": "bert"})), 0),
        (with(json!({"model_type": "step3p5", "architectures": ["Step3p5ForCausalLM"]})), 1 << 30),
        (with(json!({"attn_type_list": ([[0, 0, 0, 1]; 8].concat())})), 1 << 28),
        (with(json!({"linear_attn_config": {"full_attn_layers": [4, 32]}})), 1 << 26),
        (json!({"model_type": "gemma3", "text_config": nested}), 4096 * (5 * 8192 + 29 * 1024)),
    ] {
        let memory = memory(config.clone(), &["--context", "8192"]);
        assert_eq!([&memory["weights"], &memory["kv_cache"]], [2_000_000_000, bytes], "{config}");
    }
    assert_eq!(
        memory(grouped.clone(), &["--context", "8k", "--cache-dtype", "q8_0"])["kv_cache"],
        17 << 25
    );

    // A token takes 131,072 bytes.
    let fit = &memory(grouped.clone(), &["--fit", "3GB"])["fit"];
    assert_eq!([&fit["fits"], &fit["largest_context"]], [&json!(true), &json!(7629)]);
    let fit = &memory(with(json!({"max_position_embeddings": 5000})), &["--fit", "3GB"])["fit"];
    assert_eq!(fit["largest_context"], 5000);
    let fit = &memory(grouped, &["--fit", "1.5GB"])["fit"];
    assert_eq!([&fit["largest_context"], &fit["best_quantization"]], [&json!(0), &json!("Q6_K")]);
}

#[test]
fn a_gguf_has_the_cache_of_its_folder_and_llama_cpps_padding() {
    let case = corpus("hf-and-gguf/llama");
    let [folder, gguf] = ["hf", "f16.gguf"].map(|path| {
        ckpt(&case, &["info", path, "--context", "64", "--json"]).json()["memory"].take()
    });
    assert_eq!(folder["kv_cache"], gguf["kv_cache"]);
    assert_eq!(gguf["kv_padding"], 3 * gguf["kv_cache"].as_u64().unwrap());
    let bare = tempfile::tempdir().unwrap();
    write_zeros(bare.path().join("a.safetensors"), &[("w", &[2])], json!({}));
    ckpt(&bare, &["a.safetensors", "--context", "64"]).fails(2, &["no config"]);
}

#[test]
fn no_rotary_factors_are_made_for_a_head_of_any_size() {
    let config = json!({
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "head_dim": 1u64 << 40,
        "rope_scaling": {"rope_type": "llama3", "factor": 8.0},
    });
    assert_eq!(memory(config, &["--fit", "1GB"])["fit"]["fits"], false);
}
