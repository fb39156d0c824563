//! ONNX, Keras and TensorFlow, beyond the answers in the corpus.

use std::fs;

use serde_json::json;

use crate::support::{ckpt, contents, corpus, hashes, scratch_copy};

#[test]
fn info_shows_an_onnx_graph_and_counts_its_data_file() {
    let summary = ckpt(corpus("onnx/external-one-file"), &["info", "model.onnx", "--json"]).json();
    assert_eq!([&summary["file_count"], &summary["file_bytes"]], [2, 1066 + 9216]);
    let graph = &summary["graph"];
    assert_eq!(graph["opsets"], json!({"ai.onnx": 21}));
    assert_eq!(graph["inputs"], json!([{"name": "x", "dtype": "F32", "shape": ["batch", "24"]}]));
    assert_eq!(graph["operators"], json!({"MatMul": 4, "Add": 3, "Constant": 1}));
}

#[test]
fn a_format_that_is_only_read_is_never_changed() {
    for (case, path, change) in [
        ("onnx/external-one-file", "model.onnx", "layers.0.bias[0]=1"),
        ("keras/keras-archive", "model.keras", "layers/dense/vars/1[0]=1"),
        ("tensorflow/tf1-names", "model/bert_model.ckpt", "global_step=1"),
    ] {
        let scratch = scratch_copy(case);
        let folder = scratch.path().join("case");
        let before = contents(&folder);
        ckpt(&folder, &["set", path, change, "--in-place"]).fails(2, &["read, and not edited"]);
        assert!(contents(&folder) == before);
    }
}

#[test]
fn a_data_file_is_an_input() {
    let scratch = scratch_copy("onnx/external-one-file");
    let folder = scratch.path().join("case");
    let args = ["convert", "model.onnx", "model.onnx.data", "--format", "safetensors", "--force"];
    ckpt(&folder, &args).fails(2, &["a part of the input"]);
}

#[test]
fn each_save_of_a_tensorflow_run_opens_and_is_checked() {
    let scratch = scratch_copy("tensorflow/tf2-manager");
    let folder = scratch.path().join("case");
    assert_eq!(hashes(&folder, "run", &[]), hashes(&folder, "run/ckpt-10", &[]));
    assert_eq!(
        hashes(&folder, "run", &["--tag", "ckpt-9"]),
        hashes(&folder, "run/ckpt-9.index", &[])
    );
    assert_eq!(hashes(&folder, "run", &["--view", "optimizer"]).len(), 11);
    ckpt(&folder, &["check", "run", "--strict"]).ok();

    // The last bytes are those of the object graph, which is a string.
    let data = folder.join("run/ckpt-9.data-00000-of-00001");
    let mut bytes = fs::read(&data).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(data, bytes).unwrap();
    let said = ckpt(&folder, &["check", "run"]).fails(1, &[]).stdout;
    assert!(said.contains("_CHECKPOINTABLE_OBJECT_GRAPH: the data is corrupt"), "{said}");

    fs::remove_file(folder.join("run/ckpt-10.index")).unwrap();
    ckpt(&folder, &["ls", "run"]).fails(2, &["ckpt-10.index is missing", "--tag"]);
}

#[test]
fn tensorflow_files_named_like_pickles_pass_a_strict_check() {
    for path in ["model", "model/bert_model.ckpt"] {
        ckpt(corpus("tensorflow/tf1-names"), &["check", path, "--strict"]).ok();
    }
}

#[test]
fn no_shortened_header_is_sound() {
    for (case, name) in [
        ("onnx/external-one-file", "model.onnx"),
        ("keras/hdf5-latest", "arrays.h5"),
        ("tensorflow/tf2-size-sharded", "model/ckpt.index"),
    ] {
        let scratch = scratch_copy(case);
        let folder = scratch.path().join("case");
        let whole = fs::read(folder.join(name)).unwrap();
        for eighths in 1..8 {
            fs::write(folder.join(name), &whole[..whole.len() * eighths / 8]).unwrap();
            let said = ckpt(&folder, &["check", name]).fails(1, &[]).stdout;
            assert!(said.contains("truncated"), "{said}");
        }
    }
}

#[test]
fn a_transposition_is_applied_only_where_it_is_asked_for() {
    let diff = |rules: &[&str]| {
        let mut args = vec!["diff", "model.keras", "twin.safetensors", "--no-metadata"];
        args.extend(["--rename", r"layers/(\w+)/vars/0=>$1.weight"]);
        args.extend(["--rename", r"layers/(\w+)/vars/1=>$1.bias"]);
        args.extend(rules.iter().flat_map(|rule| ["--transpose", rule]));
        ckpt(corpus("keras/twin"), &args)
    };
    diff(&["layers/depthwise=>2,3,0,1", "vars/0"]).ok().says(&["applied to 2 tensors"]);
    let square_left = diff(&["layers/depthwise=>2,3,0,1", "conv2d"]).fails(1, &[]);
    assert!(square_left.stdout.contains("layers/dense/vars/0"));
    diff(&["nothing"]).fails(1, &["makes no tensor's shape"]);
    diff(&["vars=>0,0"]).fails(2, &["no order of axes"]);
}

#[test]
fn the_pointer_of_a_tensorflow_run_may_have_escapes() {
    let scratch = scratch_copy("tensorflow/tf2-manager");
    let run = scratch.path().join("case/run");
    for file in crate::support::files_in(&run) {
        fs::rename(run.join(&file), run.join(file.replace("ckpt", "é'"))).unwrap();
    }
    fs::write(run.join("checkpoint"), r#"model_checkpoint_path: "C:\\run\\\303\251\'-9""#).unwrap();
    assert_eq!(hashes(&run, ".", &[]), hashes(&run, "é'-9", &[]));
}
