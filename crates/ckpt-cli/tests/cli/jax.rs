//! Orbax and Flax, beyond the answers in the corpus.

use std::fs;

use serde_json::json;

use crate::support::{ckpt, contents, corpus, hashes, scratch_copy};

const RUN: &str = "jax/orbax-manager-last-unfinished";

#[test]
fn the_model_is_the_parameters_and_the_optimizer_their_moments() {
    for (case, path) in [(RUN, "run"), ("jax/flax-train-state", "run/checkpoint_5")] {
        let view = |view| hashes(corpus(case), path, &["--view", view]);
        let (stored, model, optimizer) = (view("stored"), view("model"), view("optimizer"));
        assert_eq!(model.len(), 6);
        for (name, tensor) in &model {
            assert_eq!(*tensor, stored[&format!("params.{name}")]);
            assert_eq!(optimizer[&format!("{name}.nu")], stored[&format!("opt_state.0.nu.{name}")]);
        }
    }
}

#[test]
fn a_step_that_was_never_committed_is_passed_over() {
    let scratch = scratch_copy(RUN);
    let folder = scratch.path().join("case");
    let run = folder.join("run");
    for name in ["2", "4", "6.orbax-checkpoint-tmp"] {
        fs::rename(run.join(name), run.join(format!("step_{name}"))).unwrap();
    }
    assert_eq!(hashes(&folder, "run", &[]), hashes(&folder, "run/step_4", &[]));
    assert_eq!(
        hashes(&folder, "run", &["--tag", "step_2"]),
        hashes(&folder, "run/step_2/default", &[])
    );
    ckpt(&folder, &["check", "run"]).ok();
    ckpt(&folder, &["ls", "run/step_6.orbax-checkpoint-tmp"]).fails(2, &["never committed"]);
}

#[test]
fn a_chunk_that_is_cut_short_is_named_with_its_tensor() {
    let scratch = scratch_copy("jax/orbax-0-4-aggregated");
    let folder = scratch.path().join("case");
    let chunk = folder.join("ckpt/transformer_layer_0_mlp.linear/0.0");
    let bytes = fs::read(&chunk).unwrap();
    fs::write(chunk, &bytes[..bytes.len() / 2]).unwrap();
    let words = ["linear/0.0", "transformer_layer_0_mlp.linear: ", "truncated"];
    ckpt(&folder, &["convert", "ckpt", "out.safetensors"]).fails(2, &words);
}

#[test]
fn a_vast_array_of_absent_chunks_is_refused() {
    let scratch = scratch_copy("jax/orbax-0-4-aggregated");
    let folder = scratch.path().join("case");
    let array = json!({"zarr_format": 2, "dtype": "<f4", "shape": [1u64 << 50], "chunks": [1]});
    let path = folder.join("ckpt/transformer_layer_0_mlp.bias/.zarray");
    fs::remove_file(path.with_file_name("0")).unwrap();
    fs::write(path, array.to_string()).unwrap();
    ckpt(&folder, &["convert", "ckpt", "out.safetensors"]).fails(2, &["more chunks", "limit"]);
}

#[test]
fn a_placeholder_cannot_lead_out_of_its_folder() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("checkpoint"), b"\x81\xa3key\xb2PLACEHOLDER://../w").unwrap();
    ckpt(&folder, &["convert", ".", "out.safetensors"]).fails(2, &["leads outside"]);
}

#[test]
fn deeply_nested_messagepack_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("deep"), b"\x81\xa3key".repeat(100_000)).unwrap();
    ckpt(&folder, &["ls", "deep"]).fails(2, &["limit of 128 levels"]);
}

#[test]
fn neither_is_edited() {
    for (case, path) in [(RUN, "run"), ("jax/flax-train-state", "run/checkpoint_5")] {
        let scratch = scratch_copy(case);
        let folder = scratch.path().join("case");
        let before = contents(&folder);
        let args = ["set", path, "Dense_0.bias[0]=1", "--in-place"];
        ckpt(&folder, &args).fails(2, &["read, and not edited"]);
        assert!(contents(&folder) == before);
    }
}

#[test]
fn a_flax_model_of_transformers_keeps_its_head_and_follows_its_index() {
    let folder = tempfile::tempdir().unwrap();
    let module = b"\x81\xa6kernel\xc7\x0b\x01\x93\x91\x01\xa4int8\xc4\x01\x07";
    let shard = "flax_model-00001-of-00001.msgpack";
    let bytes = [&b"\x82\xa5model"[..], module, b"\xa4head", module].concat();
    fs::write(folder.path().join(shard), bytes).unwrap();
    let index = json!({"weight_map": {"model/kernel": shard, "head/kernel": shard}});
    fs::write(folder.path().join("flax_model.msgpack.index.json"), index.to_string()).unwrap();
    for path in [".", shard] {
        let names = Vec::from_iter(hashes(&folder, path, &[]).into_keys());
        assert_eq!(names, ["head.kernel", "model.kernel"]);
    }
}

#[test]
fn each_file_of_a_flax_run_is_checked() {
    let scratch = scratch_copy("jax/flax-train-state");
    let folder = scratch.path().join("case");
    let bytes = fs::read(folder.join("run/checkpoint_5")).unwrap();
    fs::write(folder.join("run/checkpoint_10"), &bytes).unwrap();
    let said = ckpt(&folder, &["check", "run"]).ok().stdout;
    assert!(said.contains("the newest sound step is run/checkpoint_10"), "{said}");
    assert_eq!(ckpt(&folder, &["run", "--json"]).json()["resume_from"], "run/checkpoint_10");
}

#[test]
fn an_empty_save_of_a_flax_run_is_not_passed_over() {
    let scratch = scratch_copy("jax/flax-train-state");
    let folder = scratch.path().join("case");
    fs::write(folder.join("run/checkpoint_10"), "").unwrap();
    ckpt(&folder, &["convert", "run", "out.safetensors"]).fails(2, &["checkpoint_10"]);
    let check = ckpt(&folder, &["check", "run"]);
    assert!(check.code == 1 && check.stdout.contains("empty"), "{}", check.stdout);
}

#[test]
fn an_optimizer_that_is_an_item_of_its_own_is_not_in_the_model() {
    let folder = tempfile::tempdir().unwrap();
    let module = b"\x81\xa6kernel\xc7\x0b\x01\x93\x91\x01\xa4int8\xc4\x01\x07";
    let bytes = [&b"\x82\xa5model"[..], module, b"\xa9optimizer\x81\xa10\x81\xa2mu", module];
    fs::write(folder.path().join("state"), bytes.concat()).unwrap();
    let names = |view| Vec::from_iter(hashes(&folder, "state", &["--view", view]).into_keys());
    assert_eq!([names("model"), names("optimizer")], [["kernel"], ["kernel.mu"]]);
}

#[test]
fn a_scan_lists_each_save_once_and_none_of_its_parts() {
    let scratch = scratch_copy(RUN);
    let models = scratch.path().join("models");
    for (step, name) in [("2", "llama2"), ("4", "llama3")] {
        fs::create_dir_all(models.join(name)).unwrap();
        fs::rename(scratch.path().join("case/run").join(step), models.join(name).join("save"))
            .unwrap();
    }
    let scanned = ckpt(&scratch, &["scan", "models", "--json"]).json();
    let paths = scanned["models"].as_array().unwrap().iter().map(|model| &model["path"]);
    assert_eq!(Vec::from_iter(paths), ["models/llama2/save", "models/llama3/save"]);
}
