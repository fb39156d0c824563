mod diffusion;
mod for_llama_cpp;
mod from_llama_cpp;
mod models;
mod serving;
mod side_files;
mod surgery;

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::json;

use crate::support::{
    ckpt, command, corpus, files_in, read_json, read_safetensors, repository, safetensors_header,
    scratch_copy, table, write_floats,
};

fn names(path: impl AsRef<Path>) -> Vec<String> {
    read_safetensors(path).into_keys().collect()
}

#[test]
fn a_folder_gets_shards_an_index_and_a_corrected_config() {
    let scratch = scratch_copy("tensor-parallel/llama-2-shards");
    let at = scratch.path();
    fs::write(at.join("case/tokenizer.model"), "pieces").unwrap();
    ckpt(at, &["convert", "case", "a/b", "--dtype", "f32", "--max-shard-size", "16KB"]).ok();
    let shards = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"];
    let others = ["model.safetensors.index.json", "tokenizer.model"];
    assert_eq!(
        files_in(at.join("a/b")),
        [["config.json", "generation_config.json"], shards, others].concat()
    );

    let (index, config) =
        (read_json(at.join("a/b").join(others[0])), read_json(at.join("a/b/config.json")));
    for shard in shards {
        assert!(
            names(at.join("a/b").join(shard)).iter().all(|name| index["weight_map"][name] == shard)
        );
    }
    assert_eq!(index["metadata"]["total_size"], ckpt(at, &["a/b", "--json"]).json()["bytes"]);
    assert_eq!(
        (&config["torch_dtype"], &config["architectures"]),
        (&json!("float32"), &json!(["LlamaForCausalLM"]))
    );
}

#[test]
fn a_pipeline_keeps_its_folders() {
    let (scratch, source) =
        (tempfile::tempdir().unwrap(), corpus("safetensors/diffusers-pipeline"));
    ckpt(scratch.path(), &["convert", &source, "out", "--variant", "fp16"]).ok();
    let expected = files_in(&source)
        .into_iter()
        .filter(|file| !file.contains("fp16") && file != "expected.json");
    assert_eq!(files_in(scratch.path().join("out")), expected.collect::<Vec<_>>());
    let half = read_safetensors(format!("{source}/unet/diffusion_pytorch_model.fp16.safetensors"));
    assert_eq!(
        read_safetensors(scratch.path().join("out/unet/diffusion_pytorch_model.safetensors")),
        half
    );

    ckpt(scratch.path(), &["convert", &source, "unet", "--root", "unet"]).ok();
    assert_eq!(
        files_in(scratch.path().join("unet")),
        ["config.json", "diffusion_pytorch_model.safetensors"]
    );
}

#[test]
fn tensors_are_filtered_and_then_renamed() {
    let (scratch, source) =
        (tempfile::tempdir().unwrap(), corpus("pytorch/torch-1-1-checkpoint/model_best.pth.tar"));
    let flags = [
        "--include",
        "*.weight",
        "--exclude",
        "module.1",
        "--strip-prefix",
        "module.",
        "--rename",
        r"^(\d)=>fc$1",
    ];
    ckpt(scratch.path(), &[&["convert", &source, "o.safetensors"], &flags[..]].concat())
        .ok()
        .says(&["leave out 7 of 9"]);
    assert_eq!(names(scratch.path().join("o.safetensors")), ["fc0.weight", "fc3.weight"]);
    ckpt(scratch.path(), &["convert", &source, "p.safetensors", "--include", "weight"])
        .fails(1, &["'*weight*'"]);
}

#[test]
fn root_picks_another_subtree() {
    let (scratch, source) =
        (tempfile::tempdir().unwrap(), corpus("pytorch/training-checkpoint/checkpoint.pth.tar"));
    ckpt(scratch.path(), &["convert", &source, "o.safetensors", "--root", "rng"]).ok();
    assert_eq!(names(scratch.path().join("o.safetensors")), ["numpy.1", "torch"]);
    ckpt(scratch.path(), &["ls", &source, "--root", "modle"]).fails(2, &["did you mean model"]);
}

#[test]
fn colliding_names_are_an_error() {
    let scratch = tempfile::tempdir().unwrap();
    let convert = |case, flags: &[&str]| {
        ckpt(scratch.path(), &[&["convert", &corpus(case), "o.safetensors"], flags].concat())
    };
    convert("pytorch/state-dict/model.pt", &["--rename", r"^\d=>x"])
        .fails(2, &["0.weight and 1.weight"]);
    convert("pytorch/colliding-keys/model.pt", &[]).fails(2, &["names collide"]);
    assert_eq!(files_in(scratch.path()), [""; 0]);
    convert("pytorch/colliding-keys/model.pt", &["--rename", r#"^\["(.*)"\]=>flat.$1"#]).ok();
    assert_eq!(names(scratch.path().join("o.safetensors")), ["0", "a.b", "flat.0", "flat.a.b"]);
}

#[test]
fn overflows_are_reported() {
    let scratch = tempfile::tempdir().unwrap();
    write_floats(
        scratch.path().join("in"),
        &[("big", &[1e5, -7e4, 1.0, f32::INFINITY]), ("fine", &[65504.0])],
    );
    ckpt(scratch.path(), &["convert", "in", "o.safetensors", "--dtype", "half"])
        .ok()
        .says(&["2 values overflowed F16", "big (2)"]);
    let values = ckpt(scratch.path(), &["get", "o.safetensors", "big", "--json"]).json();
    assert_eq!(values, json!(["Infinity", "-Infinity", 1.0, "Infinity"]));
}

#[test]
fn a_cast_leaves_quantized_weights_and_their_scales() {
    for file in files_in(corpus("quantized")).iter().filter(|file| file.ends_with("expected.json"))
    {
        let (scratch, expected) =
            (tempfile::tempdir().unwrap(), read_json(corpus(&format!("quantized/{file}"))));
        let source = corpus(&format!("quantized/{file}"))
            .replace("expected.json", expected["open"].as_str().unwrap());
        ckpt(scratch.path(), &["convert", &source, "o.safetensors", "--dtype", "f64"])
            .ok()
            .says(&["untouched"]);
        for (name, tensor) in read_safetensors(scratch.path().join("o.safetensors")) {
            let before = &expected["stored"][&name];
            let is_plain = ["weight", "bias", "sinks"]
                .iter()
                .any(|end| name.ends_with(end) && !name.ends_with("biases"));
            let is_float = matches!(before["dtype"].as_str().unwrap(), "F32" | "F16" | "BF16");
            assert!(
                if is_plain && is_float { tensor["dtype"] == "F64" } else { tensor == *before },
                "{file}: {name}"
            );
        }
    }
}

#[test]
fn metadata_carries_over() {
    let scratch = tempfile::tempdir().unwrap();
    let metadata =
        |path: &str| ckpt(scratch.path(), &["get", path, "__metadata__", "--json"]).json();
    let source = corpus("safetensors/metadata/model.safetensors");
    ckpt(scratch.path(), &["convert", &source, "a.safetensors"]).ok();
    assert_eq!(metadata("a.safetensors"), metadata(&source));
    ckpt(
        scratch.path(),
        &[
            "convert",
            &corpus("gguf/version-2/model.gguf"),
            "b.safetensors",
            "--include",
            "output.weight",
        ],
    )
    .ok();
    assert_eq!(metadata("b.safetensors")["llama.context_length"], "2048");
}

#[test]
fn aliases_survive_sharding_and_can_be_written_out_again() {
    let (scratch, source) = (tempfile::tempdir().unwrap(), corpus("weight-map/neox-reward-model"));
    let listing =
        |path: &str| table(&ckpt(scratch.path(), &["ls", path, "--sha256", "--json"]).json());
    ckpt(scratch.path(), &["convert", &source, "small", "--dedup", "--max-shard-size", "4KB"]).ok();
    assert_eq!(listing("small"), listing(&source));
    ckpt(scratch.path(), &["convert", "small", "full.safetensors"]).ok();
    assert_eq!(read_safetensors(scratch.path().join("full.safetensors")), listing(&source));
}

/// Written by hand, so that a change to the writer cannot hide a change to the reader.
#[test]
fn version_1_of_the_aliases_stays_readable() {
    let scratch = tempfile::tempdir().unwrap();
    let list = |record: &str| {
        let header = json!({"__metadata__": {"ckpt.aliases": record}, "a": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}}).to_string();
        fs::write(scratch.path().join("m"), [safetensors_header(&header), vec![7]].concat())
            .unwrap();
        ckpt(scratch.path(), &["get", "m", "b", "--json"])
    };
    assert_eq!(list(r#"{"version":1,"aliases":{"b":"a"}}"#).json(), json!([7]));
    list(r#"{"version":2}"#).fails(2, &["later ckpt"]);
}

#[test]
fn nothing_is_replaced_without_force_and_an_input_never_is() {
    let scratch = scratch_copy("safetensors/transformers-sharded");
    let at = scratch.path();
    fs::write(at.join("o.safetensors"), "precious").unwrap();
    ckpt(at, &["convert", "case", "o.safetensors"]).fails(2, &["--force"]);
    assert_eq!(fs::read(at.join("o.safetensors")).unwrap(), b"precious");
    ckpt(at, &["convert", "case", "o.safetensors", "--force"]).ok();
    ckpt(at, &["convert", "o.safetensors", "./o.safetensors", "--force"])
        .fails(2, &["part of the input"]);
    ckpt(at, &["convert", "case", "case", "--force"]).fails(2, &["part of the input"]);
}

#[test]
fn force_removes_the_shards_of_an_earlier_export() {
    let scratch = scratch_copy("safetensors/transformers-sharded");
    let at = scratch.path();
    ckpt(at, &["convert", "case", "out", "--max-shard-size", "4KB"]).ok();
    fs::write(at.join("out/notes.txt"), "mine").unwrap();
    ckpt(at, &["convert", "case", "out", "--force"]).ok();
    assert_eq!(
        files_in(at.join("out")),
        ["config.json", "generation_config.json", "model.safetensors", "notes.txt"]
    );
}

#[test]
fn ctrl_c_leaves_nothing_behind() {
    let scratch = tempfile::tempdir().unwrap();
    let (elements, input) = (1u64 << 28, scratch.path().join("in"));
    let header =
        json!({"w": {"dtype": "F64", "shape": [elements], "data_offsets": [0, elements * 8]}})
            .to_string();
    fs::write(&input, safetensors_header(&header)).unwrap();
    fs::File::options()
        .write(true)
        .open(&input)
        .unwrap()
        .set_len(8 + header.len() as u64 + elements * 8)
        .unwrap();

    let args = ["convert", "in", "out/", "--dtype", "bf16", "--threads", "1"];
    let mut child = command(scratch.path(), &args).stderr(Stdio::null()).spawn().unwrap();
    while fs::read_dir(scratch.path()).unwrap().count() == 1 {
        assert!(child.try_wait().unwrap().is_none(), "it ended before it wrote anything");
    }
    assert!(
        Command::new("sh")
            .args(["-c", &format!("kill -INT {}", child.id())])
            .status()
            .unwrap()
            .success()
    );
    assert_eq!(child.wait().unwrap().code(), Some(130));
    assert_eq!(files_in(scratch.path()), ["in"]);
}

#[test]
fn a_training_checkpoint_carries_over_its_counters_and_no_text() {
    let (scratch, source) =
        (tempfile::tempdir().unwrap(), corpus("pytorch/torch-1-1-checkpoint/model_best.pth.tar"));
    ckpt(scratch.path(), &["convert", &source, "o.safetensors"]).ok();
    let metadata = ckpt(scratch.path(), &["get", "o.safetensors", "__metadata__", "--json"]).json();
    assert_eq!(metadata, json!({"epoch": "90", "format": "pt"}));
}

#[test]
fn what_is_not_copied_and_what_is_left_over_is_named() {
    let scratch = scratch_copy("safetensors/transformers-sharded");
    let at = scratch.path();
    for folder in ["case/2_Dense", "out"] {
        fs::create_dir(at.join(folder)).unwrap();
    }
    fs::write(at.join("out/tokenizer.model"), "another model's").unwrap();
    ckpt(at, &["convert", "case", "out"])
        .ok()
        .says(&["not copied: 2_Dense/", "also has tokenizer.model"]);
}

#[test]
fn intact_tensors_can_be_picked_from_a_damaged_checkpoint() {
    let (scratch, source) = (
        tempfile::tempdir().unwrap(),
        corpus("damaged/truncated-safetensors-data/model.safetensors"),
    );
    ckpt(scratch.path(), &["convert", &source, "o.safetensors", "--include", "head"])
        .fails(2, &["truncated"]);
    ckpt(scratch.path(), &["convert", &source, "o.safetensors", "--include", "encoder"])
        .ok()
        .says(&["warning: ", "truncated"]);
    assert_eq!(names(scratch.path().join("o.safetensors")), ["encoder.weight"]);
}

#[test]
fn many_tensors_of_a_few_stored_bytes_are_not_written_out() {
    let source = repository().join("crates/ckpt-cli/tests/cli/convert/inputs/zero-strides.pt");
    let convert = ["convert", source.to_str().unwrap(), "out.safetensors", "--dry-run"];
    ckpt(tempfile::tempdir().unwrap(), &convert).fails(2, &["stored"]);
}

#[test]
fn some_layers_of_a_model_may_not_shadow_it() {
    let scratch = scratch_copy("hf-and-gguf/llama/hf");
    ckpt(&scratch, &["convert", "case", "old/", "--format", "pytorch"]).ok();
    ckpt(&scratch, &["convert", "old", "old/", "--layers", "0", "--force"])
        .fails(2, &["only a part"]);
}
