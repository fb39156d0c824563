//! What the commands print. `INSTA_UPDATE=always cargo test` renews the files in `snapshots/`.

use crate::support::{ckpt, repository, write_floats};

/// Runs each line of `script`, in the corpus unless it names the example.
fn transcript(script: &[&[&str]]) -> String {
    let run = |args: &&[&str]| {
        let is_example = args.iter().any(|arg| arg.starts_with("examples/"));
        let run = ckpt(repository().join(if is_example { "" } else { "tests/corpus" }), args);
        let code = if run.code == 0 { String::new() } else { format!("[exit {}]\n", run.code) };
        format!("$ ckpt {}\n{}{}{code}", args.join(" "), run.stdout, run.stderr)
    };
    script.iter().map(run).collect::<Vec<_>>().join("\n")
}

const RUN: &str = "examples/tiny-llama-zero2";
const TRAINING: &str = "pytorch/training-checkpoint/checkpoint.pth.tar";

#[test]
fn info() {
    let printed = transcript(&[
        &[RUN],
        &["info", "deepspeed/stage1-bf16-dp2-two-tags"],
        &["info", "deepspeed/pipeline-stage1-pp2-dp2"],
        &["info", "dcp/fsdp2-tp-2x2/step-3"],
        &["info", "gguf/mixtral-split"],
        &["info", "gguf/ollama-store"],
        &["info", "pytorch/torch-1-1-checkpoint/model_best.pth.tar"],
        &["info", "quantized/gptq-int3/model"],
        &["info", "safetensors/diffusers-pipeline", "--variant", "fp16"],
        &["info", "safetensors/transformers-sharded/model-00002-of-00003.safetensors"],
        &["info", "tensor-parallel/llama-2-shards"],
        &["info", "weight-map/neox-reward-model"],
        &["info", "pytorch/tied/model.pt", "--json"],
    ]);
    insta::assert_snapshot!(printed);
}

#[test]
fn ls() {
    let printed = transcript(&[
        &["ls", RUN, "layers.1", "--values", "3"],
        &["ls", RUN, "--view", "optimizer", "embed_tokens"],
        &["ls", RUN, "--view", "stored", "exp_avg"],
        &["ls", "pytorch/dtypes/model.pt", "--values", "2", "--sort", "dtype"],
        &["ls", "deepspeed/stage2-bf16-dp11", "--files", "weight"],
        &["ls", "dcp/fsdp2-2-ranks/step-3", "--view", "stored", "lm_head"],
        &["ls", "pytorch/colliding-keys/model.pt"],
        &["ls", "pytorch/tied/model.pt", "--values", "1", "--json"],
        &["ls", "gguf/big-endian/model.gguf", "--values", "2", "--sort", "size"],
        &["ls", "pytorch/state-dict/model.pt", "--regex", r"^\d\.(w|b)"],
        &["ls", "pytorch/state-dict/model.pt", "1.runing_mean"],
    ]);
    insta::assert_snapshot!(printed);
}

#[test]
fn tree() {
    let printed = transcript(&[
        &["tree", RUN, "--view", "model"],
        &["tree", RUN, "--depth", "2"],
        &["tree", TRAINING],
        &["tree", "pytorch/whole-module/model.pt", "_modules.blocks"],
        &["tree", "pytorch/self-reference/model.pt"],
        &["tree", "quantized/flux-true-int8/transformer", "single_transformer_blocks"],
        &["tree", "gguf/non-utf8-tokens/model.gguf", "--no-fold"],
    ]);
    insta::assert_snapshot!(printed);
}

#[test]
fn tree_says_which_layers_differ() {
    let scratch = tempfile::tempdir().unwrap();
    let names: Vec<String> = (0..12)
        .flat_map(|layer| ["a", "b", "c"].map(|leaf| format!("blocks.{layer}.{leaf}")))
        .collect();
    let shape = |name: &str| -> &[f32] {
        if matches!(name, "blocks.3.a" | "blocks.7.a") { &[0.0; 2] } else { &[0.0; 4] }
    };
    let mut tensors: Vec<(&str, &[f32])> =
        names.iter().map(|name| (&**name, shape(name))).collect();
    tensors.push(("blocks.0.extra", &[0.0]));
    write_floats(scratch.path().join("m"), &tensors);
    insta::assert_snapshot!(ckpt(scratch.path(), &["tree", "m"]).ok().stdout);
}

#[test]
fn get() {
    let printed = transcript(&[
        &["get", RUN, "global_steps"],
        &["get", RUN, "*.state.*.step"],
        &["get", RUN, "hidden_size"],
        &["get", RUN, "lm_head.weight"],
        &["get", RUN, "lm_head.weight[0:2, -3:]"],
        &["get", RUN, "lm_head.weight[-1, -1]", "--json"],
        &["get", RUN, "optimizer_state_dict.single_partition_of_fp32_groups.0[:2]"],
        &["get", RUN, "lm_head.weight[64]"],
        &["get", RUN, "global_step"],
        &["get", TRAINING, "args"],
        &["get", TRAINING, "best", "--json"],
        &["get", TRAINING, "tokens", "--json"],
        &["get", "gguf/vocab-only/model.gguf", "tokenizer.chat_template"],
        &["get", "gguf/vocab-only/model.gguf", "tokenizer.ggml.tokens[:3]"],
        &["get", "gguf/types-k-quants/model.gguf", "q4_k.weight"],
        &["get", "numpy/npy-fortran/array.npy", "[0]"],
        &["get", "pytorch/odd-keys/model.pt", "a[0]*"],
        &["get", "pytorch/scalars-and-empty/model.pt", "empty_3d", "--json"],
    ]);
    insta::assert_snapshot!(printed);
}

#[test]
fn convert_dry_run() {
    let printed = transcript(&[
        &["convert", TRAINING, "out.safetensors", "--dtype", "bf16", "--dry-run"],
        &[
            "convert",
            RUN,
            "out/",
            "--include",
            "model.layers.0",
            "--max-shard-size",
            "4KB",
            "--dry-run",
        ],
    ]);
    insta::assert_snapshot!(printed);
}

#[test]
fn damaged_input() {
    let printed = transcript(&[
        &["damaged/lfs-pointer"],
        &["damaged/html-page/model.safetensors"],
        &["damaged/zero-bytes/model.pt"],
        &["damaged/truncated-zip/model.pt"],
        &["ls", "damaged/truncated-safetensors-data/model.safetensors", "--values", "1"],
        &["ls", "damaged/missing-safetensors-shard", "layers.0.mlp"],
        &["ls", "damaged/flipped-storage-byte/model.pt", "--sha256"],
        &["ls", "damaged-gguf/unknown-tensor-type/model.gguf"],
        &["ls", "damaged-sharded/deepspeed-rank-missing"],
        &["ls", "damaged-sharded/deepspeed-steps-mixed"],
        &["ls", "damaged-sharded/deepspeed-latest-dangling"],
        &["ls", "pytorch/tied/modle.pt"],
    ]);
    insta::assert_snapshot!(printed);
}
