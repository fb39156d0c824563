//! `scan`, over ordinary folders and caches.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use serde_json::{Value, json};

use crate::support::{ckpt, corpus, repository, scratch_copy, write_floats};

fn put(root: &Path, path: &str, bytes: impl AsRef<[u8]>) {
    fs::create_dir_all(root.join(path).parent().unwrap()).unwrap();
    fs::write(root.join(path), bytes).unwrap();
}

fn column(scanned: &Value, field: &str) -> Value {
    scanned["models"].as_array().unwrap().iter().map(|model| model[field].clone()).collect()
}

#[test]
fn each_model_is_listed_once_and_nothing_else_is() {
    let scratch = scratch_copy("hf-and-gguf/llama");
    let root = scratch.path();
    let read = |path| fs::read(root.join("case").join(path)).unwrap();
    let (weights, gguf) = (read("hf/model.safetensors"), read("f16.gguf"));
    put(root, ".cache/models--a--b/blobs/0a", &weights);
    for commit in ["1", "2"] {
        let snapshot = format!(".cache/models--a--b/snapshots/{commit}");
        put(root, &format!("{snapshot}/config.json"), read("hf/config.json"));
        symlink("../../blobs/0a", root.join(snapshot).join("model.safetensors")).unwrap();
    }
    let layer = json!({"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:0b"});
    put(root, "ollama/blobs/sha256-0b", &gguf);
    put(root, "ollama/manifests/host/library/tiny/latest", json!({"layers": [layer]}).to_string());
    put(root, "odd/cut.gguf", &gguf[..gguf.len() - 100]);
    put(root, "odd/run.pt", "cos\nsystem\n(S'true'\ntR.");
    put(root, "odd/firmware.bin", [7; 100]);
    put(root, "odd/notes.txt", "notes");
    for step in ["1", "2"] {
        write_floats(root.join(format!("odd/step_{step}.safetensors")), &[("w", &[1.0])]);
    }
    symlink("..", root.join("odd/loop")).unwrap();

    let scanned = ckpt(root, &["scan", ".", "--json"]).says(&["odd/loop"]).json();
    let paths = json!([
        ".cache/models--a--b/snapshots/1",
        ".cache/models--a--b/snapshots/2",
        "case/f16.gguf",
        "case/hf",
        "odd/cut.gguf",
        "odd/run.pt",
        "odd/step_1.safetensors",
        "odd/step_2.safetensors",
        "ollama/manifests/host/library/tiny/latest",
    ]);
    assert_eq!(column(&scanned, "path"), paths);
    let models = &scanned["models"];
    assert_eq!(
        [&models[0]["kind"], &models[0]["name"], &models[0]["safety"]],
        ["model", "llama", "inert"]
    );
    assert_eq!([&models[0]["bytes"], &models[8]["bytes"]], [weights.len(), gguf.len()]);
    assert_eq!(models[1]["same_files_as"], paths[0]);
    assert!(models[4]["problem"].as_str().unwrap().contains("truncated"));
    assert_eq!(models[5]["safety"], "unsafe");
    assert_eq!(scanned["duplicates"], json!([]));
    assert!(ckpt(root, &["scan", "."]).ok().stdout.contains("9 models in"));
    ckpt(root, &["scan", "absent"]).fails(2, &["absent"]);
}

#[test]
fn a_distributed_save_or_a_set_of_shards_is_one_model() {
    let scanned = ckpt(repository(), &["scan", "examples", "--json"]).json();
    assert_eq!(column(&scanned, "path"), json!(["examples/tiny-llama-zero2"]));
    let scanned = ckpt(corpus("deepspeed/trainer-stage3-dp2"), &["scan", ".", "--json"]).json();
    assert_eq!(column(&scanned, "path"), json!(["checkpoint-3"]));
    assert_ne!(scanned["models"][0]["training_bytes"], 0);
    let scanned = ckpt(corpus("safetensors/diffusers-pipeline"), &["scan", ".", "--json"]).json();
    assert_eq!([&scanned["models"][0]["path"], &scanned["models"][0]["kind"]], [".", "diffusion"]);
    assert!(column(&scanned, "path")[1].as_str().unwrap().starts_with("unet/"));
    let scratch = tempfile::tempdir().unwrap();
    for to in ["shards/", "parts/m.gguf"] {
        let from = corpus("hf-and-gguf/llama/f16.gguf");
        ckpt(&scratch, &["convert", &from, to, "--max-shard-size", "30kB"]).ok();
    }
    let scanned = ckpt(&scratch, &["scan", ".", "--json"]).json();
    assert_eq!(column(&scanned, "problem"), json!([null, null]));
}

#[test]
fn equal_weights_are_found_across_formats() {
    let scratch = scratch_copy("hf-and-gguf/llama");
    fs::create_dir(scratch.path().join("all")).unwrap();
    let convert =
        |from, to, flags: &[&str]| ckpt(&scratch, &[&["convert", from, to], flags].concat()).ok();
    convert("case/hf", "all/a", &["--dtype", "f16"]);
    convert("all/a", "all/b.pt", &["--rename", "^=>module."]);
    convert("all/a", "all/c.gguf", &["--as", "llama.cpp"]);
    convert("all/a", "all/d.npz", &[]);
    convert("all/a", "all/reordered", &["--layers", "1,0"]);
    convert("all/a", "all/wider", &["--dtype", "f32"]);
    // Far past the start of a tensor, where only a full read finds it.
    ckpt(&scratch, &["set", "all/a", "model.embed_tokens.weight[-1, -1]=9", "-o", "all/tuned"])
        .ok();
    symlink("b.pt", scratch.path().join("all/link.pt")).unwrap();
    let scanned = ckpt(&scratch, &["scan", "all", "--duplicates", "--json"]).json();
    assert_eq!(scanned["duplicates"], json!([["all/a", "all/b.pt", "all/c.gguf", "all/d.npz"]]));
}

#[test]
fn what_else_a_duplicate_holds_is_warned_of() {
    let scratch = tempfile::tempdir().unwrap();
    let save = corpus("runs/lightning/last.ckpt");
    put(scratch.path(), "whole.ckpt", fs::read(&save).unwrap());
    for folder in ["bare/", "with-head/"] {
        ckpt(&scratch, &["convert", &save, folder]).ok();
    }
    put(scratch.path(), "with-head/config.json", "{}");
    write_floats(scratch.path().join("with-head/value_head.safetensors"), &[("v.weight", &[1.0])]);
    let warned = ["whole.ckpt also has", "other tensors", "compared: value_head.safetensors"];
    let scanned = ckpt(&scratch, &["scan", ".", "--duplicates"]).ok().says(&warned);
    assert!(!scanned.stderr.contains("bare"), "{}", scanned.stderr);
}

#[test]
fn a_models_size_has_the_files_that_only_hold_its_values() {
    let folder = corpus("onnx/external-one-file");
    let size = |name| fs::metadata(Path::new(&folder).join(name)).unwrap().len();
    let scanned = ckpt(&folder, &["scan", ".", "--json"]).json();
    assert_eq!(column(&scanned, "bytes"), json!([size("model.onnx") + size("model.onnx.data")]));
}
