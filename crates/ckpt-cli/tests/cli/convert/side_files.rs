//! What goes with the weights, and what a consumer would reject.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::support::{
    ckpt, contents, corpus, files_in, hashes, read_json, repository, safetensors_header,
    scratch_copy,
};

const MODEL: &str = "safetensors/transformers-sharded";

fn input(name: &str) -> String {
    repository().join("crates/ckpt-cli/tests/cli/convert/inputs").join(name).display().to_string()
}

pub fn edit_json(path: impl AsRef<Path>, edit: impl FnOnce(&mut Value)) {
    let mut root = read_json(&path);
    edit(&mut root);
    fs::write(path, root.to_string()).unwrap();
}

#[test]
fn a_pickle_that_runs_code_is_not_copied_and_code_is_announced() {
    let scratch = scratch_copy(MODEL);
    let at = scratch.path();
    for name in ["tokenizer.pkl", "spiece.model"] {
        fs::write(at.join("case").join(name), b"cos\nsystem\n(S'true'\ntR.").unwrap();
    }
    fs::write(at.join("case/tokenizer.words"), b"\x80\x02]q\x00.").unwrap();
    fs::write(at.join("case/hf_token.txt"), "secret").unwrap();
    fs::write(at.join("case/modeling_own.py"), "pass").unwrap();
    ckpt(at, &["convert", "case", "out"]).ok().says(&[
        "tokenizer.pkl is not copied",
        "spiece.model is not copied",
        "os.system",
        "copied Python code",
        "modeling_own.py",
    ]);
    let expected = [
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "modeling_own.py",
        "tokenizer.words",
    ];
    assert_eq!(files_in(at.join("out")), expected);
}

#[test]
fn a_sentence_transformer_keeps_its_stages() {
    let scratch = scratch_copy(MODEL);
    let at = scratch.path();
    let stages =
        json!([{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}, {"path": "../elsewhere"}]);
    fs::write(at.join("case/modules.json"), stages.to_string()).unwrap();
    for file in
        ["case/1_Pooling/config.json", "case/2_Dense/model.safetensors", "elsewhere/config.json"]
    {
        fs::create_dir_all(at.join(file).parent().unwrap()).unwrap();
        fs::write(at.join(file), "{}").unwrap();
    }
    ckpt(at, &["convert", "case", "deep/out"]).ok();
    let stages = ["1_Pooling/config.json", "2_Dense/model.safetensors"];
    let rest = ["config.json", "generation_config.json", "model.safetensors", "modules.json"];
    let expected: Vec<String> =
        stages.iter().chain(&rest).map(|name| format!("out/{name}")).collect();
    assert_eq!(files_in(at.join("deep")), expected);
}

#[test]
fn a_config_is_copied_as_it_is_unless_it_must_change() {
    let scratch = scratch_copy(MODEL);
    let (at, path) = (scratch.path(), scratch.path().join("case/config.json"));
    let text =
        fs::read_to_string(&path).unwrap().replacen('{', r#"{"limit":   [0.0, Infinity],"#, 1);
    fs::write(&path, &text).unwrap();
    ckpt(at, &["convert", "case", "same"]).ok();
    assert_eq!(fs::read_to_string(at.join("same/config.json")).unwrap(), text);

    fs::write(&path, text.replacen('{', r#"{"transformers_weights": "other.safetensors","#, 1))
        .unwrap();
    ckpt(at, &["convert", "case", "out"]).ok();
    let written = fs::read_to_string(at.join("out/config.json")).unwrap();
    assert!(
        !written.contains("transformers_weights") && written.contains("    Infinity\n"),
        "{written}"
    );
}

#[test]
fn a_config_that_python_cannot_read_is_written_anew() {
    let scratch = scratch_copy(MODEL);
    fs::write(scratch.path().join("case/generation_config.json"), "\u{feff}{\"top_k\": 1,}")
        .unwrap();
    ckpt(&scratch, &["convert", "case", "out"]).ok();
    assert_eq!(read_json(scratch.path().join("out/generation_config.json")), json!({"top_k": 1}));
}

#[test]
fn the_places_of_one_ranks_pieces_do_not_carry_over() {
    let scratch = tempfile::tempdir().unwrap();
    ckpt(&scratch, &["convert", &input("hf-writer"), "out"]).ok();
    let metadata =
        ckpt(&scratch, &["get", "out/model.safetensors", "__metadata__", "--json"]).json();
    assert_eq!(metadata, json!({"format": "pt"}));
}

#[test]
fn an_adapter_is_never_sharded() {
    let scratch = tempfile::tempdir().unwrap();
    let adapter = corpus("safetensors/peft-lora/adapter");
    ckpt(&scratch, &["convert", &adapter, "out", "--max-shard-size", "300B"])
        .ok()
        .says(&["PEFT loads no shards"]);
    assert_eq!(
        files_in(scratch.path().join("out")),
        ["adapter_config.json", "adapter_model.safetensors"]
    );
}

#[test]
fn a_cast_leaves_what_llama_cpp_needs_in_f32() {
    let scratch = tempfile::tempdir().unwrap();
    for (file, cast, kept) in [
        ("bert.gguf", "blk.0.ffn_up.weight", ["position_embd.weight", "token_types.weight"]),
        ("mamba.gguf", "blk.0.ssm_in.weight", ["blk.0.ssm_a", "blk.0.ssm_conv1d.weight"]),
    ] {
        ckpt(&scratch, &["convert", &input(file), file, "--dtype", "f16"])
            .ok()
            .says(&["needs in F32"]);
        let written = hashes(&scratch, file, &[]);
        assert_eq!(written[cast]["dtype"], "F16");
        assert_eq!(kept.map(|name| &written[name]["dtype"]), ["F32", "F32"]);
    }
}

#[test]
fn a_part_of_a_gguf_is_no_larger_than_the_limit_with_its_header() {
    let scratch = tempfile::tempdir().unwrap();
    let source = input("bert.gguf");
    for limit in (34_000..60_000).step_by(1_700) {
        let (out, size) = (format!("{limit}/m.gguf"), limit.to_string());
        let written =
            ckpt(&scratch, &["convert", &source, &out, "--max-shard-size", &size, "--json"]).json();
        let files = written["files"].as_array().unwrap();
        assert!(files.iter().all(|file| file["bytes"].as_u64() <= Some(limit)), "{written}");
        assert_eq!(
            hashes(&scratch, files[0]["path"].as_str().unwrap(), &[]),
            hashes(&scratch, &source, &[])
        );
    }
}

#[test]
fn dequantizing_drops_comfyuis_marks() {
    let scratch = tempfile::tempdir().unwrap();
    let header = r#"{"__metadata__":{"_quantization_metadata":"{}"},
        "m.l.scale_weight":{"dtype":"F32","shape":[],"data_offsets":[0,4]},
        "m.l.weight":{"dtype":"F8_E4M3","shape":[1,1],"data_offsets":[4,5]},
        "m.scaled_fp8":{"dtype":"F8_E4M3","shape":[2],"data_offsets":[5,7]}}"#;
    fs::write(scratch.path().join("in"), [safetensors_header(header), vec![0; 7]].concat())
        .unwrap();
    ckpt(&scratch, &["convert", "in", "out.safetensors", "--dequantize"]).ok();
    assert_eq!(
        Vec::from_iter(hashes(&scratch, "out.safetensors", &[]).into_keys()),
        ["m.l.weight"]
    );
    let metadata = ckpt(&scratch, &["get", "out.safetensors", "__metadata__", "--json"]).json();
    assert_eq!(metadata, json!({"format": "pt"}));
}

#[test]
fn an_mlx_modules_own_entry_with_no_mode_is_affine() {
    let scratch = scratch_copy("quantized/mlx-affine-mixed");
    let only = ["*down_proj.weight", "--dequantize"];
    let before = hashes(&scratch, "case/model", &only);
    edit_json(scratch.path().join("case/model/config.json"), |config| {
        config["quantization"]["mode"] = "mxfp4".into();
        config["quantization_config"]["mode"] = "mxfp4".into();
    });
    assert_eq!(hashes(&scratch, "case/model", &only), before);
}

/// The plans are those that the first release wrote, which copied and cut otherwise.
#[test]
fn what_the_first_release_began_is_finished_as_it_was_planned() {
    let scratch = scratch_copy(MODEL);
    let at = scratch.path();
    fs::write(at.join("case/modules.json"), "[]\n").unwrap();
    fs::write(at.join("in.gguf"), fs::read(input("bert.gguf")).unwrap()).unwrap();
    for file in files_in(at) {
        let file = fs::File::options().write(true).open(at.join(file)).unwrap();
        file.set_modified(std::time::UNIX_EPOCH).unwrap();
    }
    for (plan, ledger, [from, to, limit], opened) in [
        (include_str!("begun/folder.json"), "a/.ckpt-resume", ["case", "a/", "8KB"], "a"),
        (
            include_str!("begun/gguf.json"),
            "b/.ckpt-resume-m.gguf",
            ["in.gguf", "b/m.gguf", "38KB"],
            "b",
        ),
    ] {
        fs::create_dir_all(at.join(ledger)).unwrap();
        fs::write(at.join(ledger).join("plan.json"), plan).unwrap();
        ckpt(at, &["convert", from, to, "--max-shard-size", limit, "--resume", "--as", "hf"])
            .fails(2, &[]);
        ckpt(at, &["convert", from, to, "--max-shard-size", limit, "--resume"]).ok();
        assert_eq!(hashes(at, opened, &[]), hashes(at, from, &[]));
        ckpt(at, &["convert", from, &format!("now/{to}"), "--max-shard-size", limit]).ok();
        assert_ne!(contents(at.join("now").join(opened)), contents(at.join(opened)));
    }
}
