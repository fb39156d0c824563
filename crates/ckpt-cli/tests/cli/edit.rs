//! `set`, as ckpt itself reads the result. The interop tests have the real loaders read it.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

use serde_json::{Value, json};

use crate::support::{
    ckpt, contents, corpus, corrupt_views, files_in, hashes, read_json, read_safetensors,
    scratch_copy, write_floats,
};

const ZERO: &str = "deepspeed/stage2-fp16-dp3-frozen-tied";
const GGUF: &str = "case/tiny-mixtral.Q3_K_L.gguf";

fn methods(edited: &Value) -> Vec<&str> {
    edited["files"]
        .as_array()
        .unwrap()
        .iter()
        .map(|file| file["method"].as_str().unwrap())
        .collect()
}

#[test]
fn a_step_is_set_on_every_rank() {
    for case in [
        ZERO,
        "deepspeed/stage3-bf16-dp2",
        "deepspeed/v0-10-stage3-fp16-dp2",
        "dcp/per-rank-dtensor-2-ranks",
    ] {
        let scratch = scratch_copy(case);
        let path = format!(
            "case/{}",
            read_json(scratch.path().join("case/expected.json"))["open"].as_str().unwrap()
        );
        let weights = hashes(&scratch, &path, &[]);
        let edited =
            ckpt(&scratch, &["set", &path, "*state.*.step=2600", "--in-place", "--json"]).json();
        assert!(
            methods(&edited).len() > 1
                && methods(&edited).iter().all(|method| *method == "patched"),
            "{case}"
        );
        let steps = ckpt(&scratch, &["get", &path, "*state.*.step", "--json"]).json();
        assert!(
            steps
                .as_object()
                .unwrap()
                .iter()
                .all(|(key, step)| step.as_f64() == Some(2600.0) && !key.contains(".pt")),
            "{steps}"
        );
        assert_eq!(hashes(&scratch, &path, &[]), weights);
    }
}

#[test]
fn what_does_not_follow_is_named() {
    let scratch = scratch_copy(ZERO);
    let run =
        ckpt(&scratch, &["set", "case", "*.state.*.step=2600", "global_steps=2600", "--in-place"])
            .ok();
    assert!(run.stdout.contains("state.0.step  3 → 2600  in 3 files"), "{}", run.stdout);
    assert!(
        !run.says(&["global_samples (9)", "last_batch_iteration (2)", "cur_iter (3)"])
            .stderr
            .contains("global_steps")
    );
    let rank = "case/global_step3/zero_pp_rank_1_mp_rank_00_optim_states.pt";
    ckpt(&scratch, &["set", rank, "*.state.*.step=7", "--in-place"])
        .ok()
        .says(&["disagrees with its 2 siblings"]);
    ckpt(&scratch, &["convert", "case", "out.pt"]).fails(2, &["different steps"]);
    assert!(
        !ckpt(&scratch, &["set", rank, "*.state.*.step=2600", "--in-place"])
            .ok()
            .stderr
            .contains("disagrees")
    );
}

/// Turns the most scattered weight upside down and back again, in every layout of the corpus.
#[test]
fn a_weight_reaches_all_its_pieces_and_nothing_else() {
    let cases =
        ["deepspeed", "dcp", "tensor-parallel", "weight-map"].into_iter().flat_map(|family| {
            fs::read_dir(corpus(family))
                .unwrap()
                .map(move |case| format!("{family}/{}", case.unwrap().file_name().display()))
        });
    for case in cases.filter(|case| !case.ends_with("flat-shards") && !case.contains("opt-auto")) {
        let scratch = scratch_copy(&case);
        let path = format!(
            "case/{}",
            read_json(scratch.path().join("case/expected.json"))["open"].as_str().unwrap()
        );
        let listing = ckpt(&scratch, &["ls", &path, "--json"]).json();
        let rows =
            listing["tensors"].as_array().unwrap().iter().filter(|row| row["tied_to"].is_null());
        let widest = rows
            .filter(|row| row["shape"].as_array().unwrap().len() == 2)
            .max_by_key(|row| row["pieces"].as_array().unwrap().len());
        let name = widest.unwrap()["name"].as_str().unwrap();
        ckpt(&scratch, &["get", &path, name, "-o", "old.npy"]).ok();
        ckpt(&scratch, &["get", &path, &format!("{name}[::-1]"), "-o", "new.npy"]).ok();
        let before = contents(scratch.path().join("case"));

        ckpt(&scratch, &["set", &path, &format!("{name}=@new.npy"), "--in-place"]).ok();
        let values = |args: &[&str]| ckpt(&scratch, &[&["get", "--json"], args].concat()).json();
        assert_eq!(values(&[&path, name]), values(&["new.npy"]), "{case}");
        ckpt(&scratch, &["ls", &path, "--view", "stored", "--sha256"]).ok();
        if case.starts_with("deepspeed") && !case.contains("stage3") {
            let half = |key: &str| values(&[&path, key, "--weights", "half"]);
            let dtype = ckpt(&scratch, &["ls", &path, name, "--weights", "half", "--json"]).json()
                ["tensors"][0]["dtype"]
                .clone();
            ckpt(&scratch, &["convert", "new.npy", "half.pt", "--dtype", dtype.as_str().unwrap()])
                .ok();
            assert_eq!(half(name), values(&["half.pt"]), "{case}");
        }
        ckpt(&scratch, &["set", &path, &format!("{name}=@old.npy"), "--in-place"]).ok();
        // Without ZeRO the view is the 16-bit weights, so the masters have lost their last digits.
        let is_lossy = case.contains("stage0");
        assert!(is_lossy || contents(scratch.path().join("case")) == before, "{case}");
    }
}

#[test]
fn a_request_that_fails_changes_nothing() {
    let scratch = scratch_copy(ZERO);
    ckpt(&scratch, &["get", "case", "layers.1.up.weight", "-o", "w.npy"]).ok();
    let before = contents(&scratch);
    let mistakes: [(&[&str], i32, &str); 11] = [
        (&["global_step=1"], 2, "did you mean global_steps"),
        (&["*.stpe=1"], 1, "nothing matches"),
        (&["global_steps=1.5"], 2, "KEY:float=VALUE"),
        (&["ds_config=1"], 2, "holds other values"),
        (&["embed.weight=1"], 2, "not one number"),
        (&["embed.weight=@w.npy"], 2, "[13, 9]"),
        (&["embed.weight[0]=1e9"], 2, "does not fit F16"),
        (&["embed.weight=@absent.npy"], 2, "absent.npy"),
        (&["--delete", "embed.weight"], 2, "cannot be deleted"),
        (&["--delete", "iteration"], 2, "both set and deleted"),
        (&["--rename", "^skipped=>global"], 2, "collide"),
    ];
    for (mistake, code, words) in mistakes {
        ckpt(&scratch, &[&["set", "case", "iteration=5", "--in-place"], mistake].concat())
            .fails(code, &[words]);
    }
    ckpt(&scratch, &["set", "case", "iteration=5"]).fails(2, &["--in-place"]);
    ckpt(&scratch, &["set", "case", "iteration=5", "--in-place", "--dry-run"]).ok();
    assert!(contents(&scratch) == before);
    fs::remove_file(
        scratch.path().join("case/global_step3/zero_pp_rank_1_mp_rank_00_optim_states.pt"),
    )
    .unwrap();
    ckpt(&scratch, &["set", "case", "*.state.*.step=5", "--in-place"])
        .fails(2, &["rank 1, of 3, is missing"]);
}

#[test]
fn a_copy_is_complete_and_has_only_the_save_that_was_edited() {
    let scratch = scratch_copy("deepspeed/stage1-bf16-dp2-two-tags");
    let (before, args) = (
        contents(scratch.path().join("case")),
        ["set", "case", "--tag", "global_step9", "iteration=1", "-o", "out"],
    );
    ckpt(&scratch, &args).ok().says(&["global_step10"]);
    assert!(contents(scratch.path().join("case")) == before);
    let wanted: Vec<String> =
        before.into_keys().filter(|name| !name.starts_with("global_step10")).collect();
    assert_eq!(files_in(scratch.path().join("out")), wanted);
    assert_eq!(ckpt(&scratch, &["get", "out", "iteration"]).ok().stdout, "1\n");
    ckpt(&scratch, &args).fails(2, &["--force"]);
    ckpt(&scratch, &["set", "case", "iteration=1", "-o", "case", "--force"])
        .fails(2, &["--in-place"]);
}

#[test]
fn an_archive_does_not_grow_with_every_edit_or_keep_what_was_taken_out() {
    let scratch = scratch_copy("pytorch/state-dict");
    let set = |args: &[&str]| {
        assert_eq!(
            methods(
                &ckpt(
                    &scratch,
                    &[&["set", "case/model.pt", "--in-place", "--json"], args].concat()
                )
                .json()
            ),
            ["patched"]
        );
        fs::read(scratch.path().join("case/model.pt")).unwrap()
    };
    let first = set(&["--add", "token=a secret"]);
    set(&["token=a much longer secret"]);
    assert!(set(&["token=a secret"]) == first);
    assert!(!set(&["--delete", "token"]).windows(6).any(|bytes| bytes == b"secret"));
}

#[test]
fn an_index_stays_true() {
    let scratch = scratch_copy("safetensors/transformers-sharded");
    ckpt(&scratch, &["get", "case", "model.norm.weight", "-o", "w.npy"]).ok();
    ckpt(
        &scratch,
        &[
            "set",
            "case",
            "--delete",
            "model.layers.0",
            "--rename",
            "^model\\.=>",
            "--add",
            "extra=@w.npy",
            "--in-place",
        ],
    )
    .ok();
    ckpt(
        &scratch,
        &[
            "set",
            "case/model-00001-of-00003.safetensors",
            "--rename",
            "embed_tokens=>wte",
            "--in-place",
        ],
    )
    .ok();
    let (folder, mut stored, mut total) = (scratch.path().join("case"), serde_json::Map::new(), 0);
    for file in files_in(&folder).into_iter().filter(|file| file.ends_with(".safetensors")) {
        stored.extend(
            read_safetensors(folder.join(&file)).into_keys().map(|name| (name, json!(file))),
        );
        total += ckpt(&folder, &["info", &file, "--json"]).json()["bytes"].as_u64().unwrap();
    }
    assert!(["wte.weight", "extra", "norm.weight"].iter().all(|name| stored.contains_key(*name)));
    let index = read_json(folder.join("model.safetensors.index.json"));
    assert_eq!(
        (&index["weight_map"], &index["metadata"]["total_size"]),
        (&json!(stored), &json!(total))
    );
    ckpt(&scratch, &["set", "case", "--rename", "^wte=>norm", "--in-place"]).fails(2, &["collide"]);
}

#[test]
fn aliases_follow_a_rename() {
    let scratch = tempfile::tempdir().unwrap();
    write_floats(scratch.path().join("in.safetensors"), &[("a", &[1.0]), ("b", &[1.0])]);
    ckpt(&scratch, &["convert", "in.safetensors", "m.safetensors", "--dedup"]).ok();
    ckpt(&scratch, &["set", "m.safetensors", "--delete", "a", "--in-place"])
        .fails(2, &["b is stored only as an alias"]);
    ckpt(&scratch, &["set", "m.safetensors", "--rename", "a=>c", "--in-place"]).ok();
    assert_eq!(Vec::from_iter(hashes(&scratch, "m.safetensors", &[]).into_keys()), ["b", "c"]);
}

#[test]
fn a_header_that_fits_is_patched_and_any_other_says_why_not() {
    for (case, path, key) in [
        ("gguf/mixtral-q3-k-l", GGUF, "general.name"),
        ("safetensors/metadata", "case/model.safetensors", "__metadata__.format"),
    ] {
        let scratch = scratch_copy(case);
        let (tensors, old) =
            (hashes(&scratch, path, &[]), ckpt(&scratch, &["get", path, key]).ok().stdout);
        fs::set_permissions(scratch.path().join(path), PermissionsExt::from_mode(0o640)).unwrap();
        for (text, method) in
            [(old.trim().to_uppercase(), "patched"), ("x".repeat(500), "rewritten")]
        {
            fs::write(scratch.path().join("text"), format!("\u{feff}{text}")).unwrap();
            let edited =
                ckpt(&scratch, &["set", path, &format!("{key}=@text"), "--in-place", "--json"])
                    .json();
            assert_eq!(
                (methods(&edited), edited["files"][0]["reason"].is_string()),
                (vec![method], method == "rewritten")
            );
            assert_eq!(
                (ckpt(&scratch, &["get", path, key, "--json"]).json(), hashes(&scratch, path, &[])),
                (json!(text), tensors.clone())
            );
        }
        assert_eq!(fs::metadata(scratch.path().join(path)).unwrap().mode() & 0o777, 0o640);
    }
}

#[test]
fn a_gguf_keeps_its_types_its_version_and_its_byte_order() {
    for case in ["gguf/version-1", "gguf/big-endian", "gguf/alignment-256"] {
        let scratch = scratch_copy(case);
        let (before, set) = (contents(&scratch), |args: &[&str]| {
            ckpt(&scratch, &[&["set", "case/model.gguf", "--in-place"], args].concat())
        });
        set(&["--add", "n:u8=5", "list=[1.5, 2]"]).ok();
        set(&["n=256"]).fails(2, &["256 does not fit U8"]);
        set(&["list.0=0.25", "list.1=3"]).ok();
        assert_eq!(
            ckpt(&scratch, &["get", "case/model.gguf", "list", "--json"]).json(),
            json!([0.25, 3.0])
        );
        set(&["--delete", "n", "--delete", "list"]).ok();
        assert!(contents(&scratch) == before, "{case}");
    }
}

#[test]
fn every_part_of_a_split_gguf_follows_a_deletion() {
    let (scratch, first) =
        (scratch_copy("gguf/mixtral-split"), "case/tiny-mixtral.Q3_K_L-00001-of-00003.gguf");
    let mut tensors = hashes(&scratch, first, &[]);
    ckpt(&scratch, &["set", first, "--delete", "*ffn_up*", "-o", "out"]).ok();
    tensors.retain(|name, _| !name.contains("ffn_up"));
    assert_eq!(hashes(&scratch, "out", &[]), tensors);
    let last = "out/tiny-mixtral.Q3_K_L-00003-of-00003.gguf";
    assert_eq!(
        ckpt(&scratch, &["get", last, "split.tensors.count", "--json"]).json(),
        json!(tensors.len())
    );
}

#[test]
fn a_blob_is_only_ever_copied() {
    let scratch = scratch_copy("gguf/ollama-store");
    let blob = scratch.path().join("repo/blobs").join("ab".repeat(32));
    fs::create_dir_all(blob.parent().unwrap()).unwrap();
    write_floats(&blob, &[("w", &[1.0])]);
    symlink(&blob, scratch.path().join("model.safetensors")).unwrap();
    for (path, edit, out) in
        [("case", "general.name=x", "out.gguf"), ("model.safetensors", "w=2", "out.safetensors")]
    {
        ckpt(&scratch, &["set", path, edit, "--in-place"]).fails(2, &["named by its hash", "-o"]);
        ckpt(&scratch, &["set", path, edit, "-o", out]).ok();
    }
    assert_eq!(
        ["model.safetensors", "out.safetensors"].map(|path| ckpt(
            &scratch,
            &["get", path, "w", "--json"]
        )
        .json()),
        [json!([1.0]), json!([2.0])]
    );
}

#[test]
fn a_hard_link_keeps_the_old_contents() {
    let scratch = tempfile::tempdir().unwrap();
    write_floats(scratch.path().join("a"), &[("w", &[1.0])]);
    fs::hard_link(scratch.path().join("a"), scratch.path().join("backup")).unwrap();
    assert!(ckpt(&scratch, &["set", "a", "w=2", "--in-place"]).ok().stdout.contains("hard links"));
    assert_eq!(
        ["a", "backup"].map(|path| ckpt(&scratch, &["get", path, "w", "--json"]).json()),
        [json!([2.0]), json!([1.0])]
    );
}

#[test]
fn a_call_that_can_run_code_is_named_while_it_is_kept() {
    let scratch = scratch_copy("unsafe/os-system");
    let root = ckpt(&scratch, &["get", "case/model.pt", "--json"]).json();
    let (payload, _) = root
        .as_object()
        .unwrap()
        .iter()
        .find(|(_, value)| value["__class__"] == "posix.system")
        .unwrap();
    ckpt(&scratch, &["set", "case/model.pt", "--add", "x=1", "-o", "kept.pt"])
        .ok()
        .says(&["can run code", "posix.system"]);
    assert_eq!(
        ckpt(&scratch, &["set", "case/model.pt", "--delete", payload, "-o", "clean.pt", "-q"])
            .ok()
            .stderr,
        ""
    );
    let nested_class = corpus("dcp/per-rank-fsdp1");
    assert!(
        !ckpt(&scratch, &["set", &nested_class, "--add", "x=1", "-o", "out"])
            .ok()
            .stderr
            .contains("can run code")
    );
}

#[test]
fn a_copy_over_an_older_one_removes_what_would_be_loaded_instead() {
    let scratch = scratch_copy("safetensors/transformers-sharded");
    fs::create_dir(scratch.path().join("out")).unwrap();
    write_floats(scratch.path().join("out/model.safetensors"), &[("old", &[1.0])]);
    let edit = ["set", "case", "model.norm.weight[0]=4", "-o", "out"];
    ckpt(&scratch, &edit).fails(2, &["model.safetensors", "--force"]);
    ckpt(&scratch, &[&edit[..], &["--force"]].concat()).ok();
    assert_eq!(files_in(scratch.path().join("out")), files_in(scratch.path().join("case")));
}

#[test]
fn a_step_that_is_a_file_of_its_own_is_found() {
    let scratch = scratch_copy("deepspeed/universal-from-stage2");
    ckpt(&scratch, &["set", "case", "*/step.pt=7", "--in-place"]).ok();
    let step = "case/global_step3_universal/zero/embed.weight/step.pt";
    assert_eq!(ckpt(&scratch, &["stats", step, "--json"]).json()["tensors"][0]["max"], 7.0);
}

#[test]
fn the_master_is_rounded_from_the_value_given() {
    let scratch = scratch_copy(ZERO);
    let edit = ["set", "case", "--weights", "half", "embed.weight[0,0]=0.1234567", "--in-place"];
    ckpt(&scratch, &edit).ok();
    let master = ckpt(&scratch, &["get", "case", "embed.weight[0,0]", "--json"]).json();
    assert_eq!(master.as_f64().unwrap() as f32, 0.1234567);
}

#[test]
fn text_that_looks_like_a_number_stays_text() {
    let scratch = scratch_copy("gguf/mixtral-q3-k-l");
    ckpt(&scratch, &["set", GGUF, "--add", "general.version=1.10", "run=2024_01", "--in-place"])
        .ok();
    for (key, text) in [("general.version", "1.10"), ("run", "2024_01")] {
        assert_eq!(ckpt(&scratch, &["get", GGUF, key, "--json"]).json(), text);
    }
    ckpt(&scratch, &["set", GGUF, "--add", "epoch:flaot=3", "-n"]).fails(2, &["not a type"]);
}

#[test]
fn a_new_list_with_a_dtype_is_a_tensor() {
    let scratch = tempfile::tempdir().unwrap();
    write_floats(scratch.path().join("a.safetensors"), &[("w", &[1.0])]);
    ckpt(&scratch, &["convert", "a.safetensors", "a.pt"]).ok();
    for file in ["a.safetensors", "a.pt"] {
        ckpt(&scratch, &["set", file, "--add", "new:F16=[1,2]", "--in-place"]).ok();
        let listed = ckpt(&scratch, &["ls", file, "new", "--json"]).json();
        assert_eq!(listed["tensors"][0]["dtype"], "F16");
    }
}

#[test]
fn a_view_of_a_corrupt_storage_gets_no_fresh_checksum() {
    ckpt(corrupt_views(), &["set", "case/model.pt", "window[0]=0", "--in-place"])
        .fails(2, &["corrupt"]);
}

#[test]
fn a_new_dtype_that_breaks_a_tie_says_so() {
    let set = ["set", "model.pt", "head.weight:F16=[1,2]", "--dry-run"];
    ckpt(corpus("pytorch/tied"), &set).ok().says(&["no longer the same tensor as embed.weight"]);
}

#[test]
fn a_glob_with_a_slice_passes_over_plain_values() {
    let scratch = tempfile::tempdir().unwrap();
    write_floats(scratch.path().join("a.safetensors"), &[("w", &[1.0, 2.0])]);
    ckpt(&scratch, &["set", "a.safetensors", "--add", "note=hello", "--in-place"]).ok();
    ckpt(&scratch, &["set", "a.safetensors", "*[...]=0", "--in-place"]).ok();
    assert_eq!(ckpt(&scratch, &["get", "a.safetensors", "w[1]", "--json"]).json(), 0.0);
}

#[test]
fn numbers_can_be_multiplied_and_added_to() {
    let scratch = scratch_copy(ZERO);
    let all = |key: &str| {
        let found = ckpt(&scratch, &["get", "case", key, "--json"]).json();
        Vec::from_iter(found.as_object().unwrap().values().map(|value| value.as_f64().unwrap()))
    };
    let (rates, steps) = (all("*param_groups.*.lr"), all("*.state.*.step"));
    let edit = ["*param_groups.*.lr*=0.1", "*.state.*.step+=7", "global_steps *= 10"];
    ckpt(&scratch, &[&["set", "case", "--in-place"], &edit[..]].concat()).ok();
    assert_eq!(all("*param_groups.*.lr"), Vec::from_iter(rates.iter().map(|rate| rate * 0.1)));
    assert_eq!(all("*.state.*.step"), Vec::from_iter(steps.iter().map(|step| step + 7.0)));

    let set = |edit: &str| ckpt(&scratch, &["set", "case", edit, "--add", "-n", "--json"]);
    assert_eq!(set("global_steps*=0.1").json()["changes"][0]["new"], json!(3));
    set("global_steps*=0.11").fails(2, &["an integer"]);
    set("global_steps+=x").fails(2, &["a number"]);
    set("global_stops+=1").fails(2, &["no key"]);
    set("ds_version*=2").fails(2, &["works on numbers"]);
    set("embed.weight*=2").fails(2, &["works on numbers"]);
}

#[test]
fn a_glob_that_ends_in_a_star_is_never_taken_for_a_product_unawares() {
    let scratch = tempfile::tempdir().unwrap();
    let tensors = ["g.lr", "g.lr_decay", "h*", "h", "c+"].map(|name| (name, &[4.0][..]));
    write_floats(scratch.path().join("m"), &tensors);
    let set = |edit: &str| ckpt(&scratch, &["set", "m", edit, "-n", "--json"]);
    set("g.lr*=2").fails(2, &["g.lr_decay", "'g.lr *= NUMBER'", "'g.lr{*}=NUMBER'"]);
    set("g.l*=2").ok().says(&["taken as a glob"]);
    for (edit, expected) in [
        ("g.lr *= 2", &[8.0][..]),
        ("g.lr_decay*=2", &[8.0]),
        ("g.lr[0]*=2", &[8.0]),
        ("g.**=2", &[8.0, 8.0]),
        ("g.lr{*}=2", &[2.0, 2.0]),
        ("g.*=2", &[2.0, 2.0]),
        ("g.l*=2", &[2.0, 2.0]),
        ("h*=2", &[2.0]),
        ("c+=2", &[2.0]),
    ] {
        let edited = set(edit).json();
        let new = edited["changes"].as_array().unwrap().iter().map(|change| change["new"].clone());
        assert_eq!(Value::from_iter(new), json!(expected), "{edit}");
    }
}

#[test]
fn a_gguf_key_that_llama_cpp_knows_gets_its_type() {
    let scratch = tempfile::tempdir().unwrap();
    write_floats(scratch.path().join("m"), &[("w", &[1.0])]);
    ckpt(&scratch, &["convert", "m", "m.gguf"]).ok();
    let add =
        |edit: &str| ckpt(&scratch, &["set", "m.gguf", "--add", edit, "-o", "o.gguf", "--force"]);
    // What follows the key in the file: the type's number, and then the value or the items' type.
    for (edit, kind, start) in [
        ("llama.rope.scaling.factor=4", 6, &4f32.to_le_bytes()[..]),
        ("other.rope.freq_base=1000000", 6, &1e6f32.to_le_bytes()),
        ("other.context_length=8e3", 4, &8000u32.to_le_bytes()),
        ("general.sampling.top_k=40", 5, &[40]),
        ("tokenizer.ggml.add_bos_token=1", 7, &[1]),
        ("tokenizer.ggml.scores=[0, -1]", 9, &[6]),
        ("general.base_model.0.version=1.10", 8, &[4]),
        ("llama.rope.scaling.factor:u8=4", 0, &[4]),
        ("my.factor=4", 4, &[4]),
    ] {
        add(edit).ok();
        let key = edit.split([':', '=']).next().unwrap();
        let expected = [key.as_bytes(), &[kind, 0, 0, 0], start].concat();
        let bytes = fs::read(scratch.path().join("o.gguf")).unwrap();
        assert!(bytes.windows(expected.len()).any(|window| window == expected), "{edit}");
    }
    add("llama.context_length=-1").fails(2, &["llama.cpp needs it to be u32"]);
}

#[test]
fn many_globs_pick_what_each_does_by_itself() {
    let globs =
        ["*_steps", "*.param_groups", "ds_v*", "*_size", "*.loss_scaler", "ds_c*", "*.state"];
    let case = corpus(ZERO);
    let deleted = |globs: &[&str]| {
        let flags = globs.iter().flat_map(|glob| ["--delete", glob]);
        let args = Vec::from_iter(["set", &case, "-n", "--json"].into_iter().chain(flags));
        ckpt(".", &args).json()["changes"].as_array().unwrap().clone()
    };
    let (first, later) = globs.split_at(4);
    let named = |changes: Vec<Value>| {
        let names = changes.iter().map(|change| format!("{} {}", change["file"], change["key"]));
        names.collect::<std::collections::BTreeSet<_>>()
    };
    let mut apart = named(deleted(first));
    apart.extend(later.iter().flat_map(|glob| named(deleted(&[glob]))));
    assert_eq!(named(deleted(&globs)), apart);
}

#[test]
fn a_huge_tensor_of_a_few_stored_bytes_is_not_written_out() {
    let scratch = tempfile::tempdir().unwrap();
    fs::write(scratch.path().join("in.pt"), include_bytes!("convert/inputs/zero-strides.pt"))
        .unwrap();
    for assignment in ["w0[...]=0", "w0[0]=2"] {
        ckpt(&scratch, &["set", "in.pt", assignment, "-o", "out.pt"])
            .fails(2, &["w0", "the limit is"]);
        assert!(!scratch.path().join("out.pt").exists());
    }
    ckpt(&scratch, &["set", "in.pt", "w0:f32=[1, 2]", "-o", "out.pt"]).ok();
}
