//! `check`, on sound cases that are spoiled one way at a time. The corpus has the damaged files,
//! and the interop tests have the pickles.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::Path;

use serde_json::Value;

use crate::support::{
    ckpt, corpus, corrupt_views, files_in, read_json, safetensors_header, scratch_copy,
    write_floats,
};

const SHARDS: &str = "safetensors/transformers-sharded";
const ZERO: &str = "deepspeed/stage2-bf16-dp2-aligned";

fn report(folder: impl AsRef<Path>, args: &[&str]) -> Value {
    let run = ckpt(folder, &[&["check", "--json"], args].concat());
    let report: Value = serde_json::from_str(&run.stdout).unwrap();
    let is_sound = |checked: &Value| checked["sound"] == true;
    assert_eq!(
        run.code,
        i32::from(!report["checkpoints"].as_array().unwrap().iter().all(is_sound))
    );
    report
}

/// Fails unless there is a finding of this severity and kind, with all of `words` in it.
#[track_caller]
fn finds(report: &Value, severity: &str, kind: &str, words: &[&str]) {
    let is_it = |finding: &Value| {
        let message = finding["message"].as_str().unwrap();
        finding["severity"] == severity
            && finding["kind"] == kind
            && words.iter().all(|word| message.contains(word))
    };
    assert!(report["findings"].as_array().unwrap().iter().any(is_it), "{report:#}");
}

fn edited(case: &str, path: &str, edit: &[&str]) -> Value {
    let scratch = scratch_copy(case);
    ckpt(&scratch, &[&["set", path, "--in-place"], edit].concat()).ok();
    report(&scratch, &[path])
}

fn with_json(file: &str, change: impl Fn(&mut Value)) -> tempfile::TempDir {
    let scratch = scratch_copy(SHARDS);
    let path = scratch.path().join("case").join(file);
    let mut json = read_json(&path);
    change(&mut json);
    fs::write(path, json.to_string()).unwrap();
    scratch
}

#[test]
fn every_finding_comes_at_once() {
    let scratch = scratch_copy(SHARDS);
    ckpt(&scratch, &["set", "case", "model.norm.weight[0]=nan", "--in-place"]).ok();
    let shard = scratch.path().join("case/model-00001-of-00003.safetensors");
    let bytes = fs::read(&shard).unwrap();
    fs::write(&shard, &bytes[..bytes.len() - 10]).unwrap();
    fs::remove_file(scratch.path().join("case/model-00002-of-00003.safetensors")).unwrap();
    fs::copy(corpus("unsafe/os-system/model.pt"), scratch.path().join("case/training_args.bin"))
        .unwrap();
    let run = ckpt(&scratch, &["check", "case"]);
    assert_eq!(run.code, 1);
    insta::assert_snapshot!(run.stdout);
}

#[test]
fn quick_reads_no_values_and_strict_fails_on_a_warning() {
    let flipped = corpus("damaged/flipped-storage-byte/model.pt");
    assert_eq!(report(".", &[&flipped, "--quick"])["checkpoints"][0]["sound"], true);
    let module = corpus("pytorch/whole-module/model.pt");
    assert_eq!(report(".", &[&module])["checkpoints"][0]["sound"], true);
    assert_eq!(report(".", &[&module, "--strict"])["checkpoints"][0]["sound"], false);
    ckpt(".", &["check", &module, "absent.pt"]).fails(2, &["absent.pt"]);
}

#[test]
fn the_config_is_held_against_the_tensors() {
    let scratch = with_json("config.json", |config| config["intermediate_size"] = 1000.into());
    finds(&report(&scratch, &["case"]), "error", "shape", &["gate_proj", "1000"]);
    let scratch = with_json("config.json", |config| config["num_hidden_layers"] = 3.into());
    finds(&report(&scratch, &["case"]), "error", "missing-layer", &["lacks number 2"]);
    let report = edited(SHARDS, "case", &["--delete", "model.layers.0"]);
    finds(&report, "error", "missing-layer", &["lacks number 0"]);
    let report = edited(SHARDS, "case", &["--delete", "model.layers.1.mlp"]);
    finds(&report, "error", "missing-layer", &["model.layers.1", "mlp.down_proj.weight"]);
    finds(
        &edited(SHARDS, "case", &["--delete", "model.layers"]),
        "error",
        "missing-layer",
        &["none"],
    );
}

#[test]
fn the_index_is_held_against_the_shards() {
    let scratch = with_json("model.safetensors.index.json", |index| {
        index["metadata"]["total_size"] = 5.into();
        index["weight_map"].as_object_mut().unwrap().remove("model.norm.weight").unwrap();
    });
    write_floats(scratch.path().join("case/model-00001-of-00009.safetensors"), &[("w", &[1.0])]);
    let report = report(&scratch, &["case"]);
    finds(&report, "warning", "index", &["total_size is 5"]);
    finds(&report, "warning", "index", &["model-00001-of-00009"]);
    finds(&report, "warning", "remark", &["model.norm.weight", "does not list"]);
}

#[test]
fn a_quantized_weight_needs_its_scale() {
    let report =
        edited("quantized/fp8-per-channel", "case/model", &["--delete", "*q_proj.weight_scale"]);
    finds(&report, "error", "quantization", &["q_proj.weight", "scale"]);
    let disguised = corpus("quantized/flux-fp8-bits-in-int8/transformer");
    finds(&self::report(".", &[&disguised]), "warning", "quantization", &["FP8"]);
}

#[test]
fn training_state_must_fit_together() {
    let report = edited(ZERO, "case", &["--view", "optimizer", "embed.weight.exp_avg_sq[0,0]=-1"]);
    finds(&report, "error", "training-state", &["embed.weight.exp_avg_sq", "negative"]);
    // Far from the start of any rank's part, which is all that opening samples.
    let report = edited(ZERO, "case", &["--view", "stored", "module.norm.weight[-1]=7"]);
    finds(&report, "warning", "training-state", &["do not round", "norm.weight (1 of"]);
    finds(&edited(ZERO, "case", &["global_steps=900"]), "warning", "training-state", &["900"]);
    finds(&edited(ZERO, "case", &["norm.weight[0]=nan"]), "error", "non-finite", &["norm.weight"]);
}

#[test]
fn placeholders_are_no_weights_and_a_mask_is_no_error() {
    let scratch = tempfile::tempdir().unwrap();
    write_floats(scratch.path().join("hollow"), &[("l.weight", &[]), ("l.bias", &[1.0])]);
    finds(&report(&scratch, &["hollow"]), "error", "placeholder", &["l.weight"]);
    write_floats(scratch.path().join("masked"), &[("attn.causal_mask", &[0.0, f32::NEG_INFINITY])]);
    finds(&report(&scratch, &["masked"]), "note", "non-finite", &["causal_mask"]);
}

#[test]
fn the_newest_sound_step_is_named() {
    for name in ["run/checkpoint-N/model.safetensors", "run/epochN.safetensors"] {
        let scratch = tempfile::tempdir().unwrap();
        for (step, value) in [("9", 1.0), ("10", 1.0), ("11", f32::NAN)] {
            let path = scratch.path().join(name.replace('N', step));
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            write_floats(path, &[("w", &[value, 2.0])]);
        }
        let report = report(&scratch, &["run"]);
        assert_eq!(report["checkpoints"].as_array().unwrap().len(), 3);
        assert_eq!(
            report["newest_sound"][0],
            name.replace('N', "10").trim_end_matches("/model.safetensors")
        );
    }
    let scratch = scratch_copy("deepspeed/stage1-bf16-dp2-two-tags");
    fs::remove_file(scratch.path().join("case/global_step10/mp_rank_00_model_states.pt")).unwrap();
    assert_eq!(report(&scratch, &["case"])["newest_sound"][0], "case/global_step9");
}

#[test]
fn a_step_that_was_cut_short_is_not_the_one_to_resume_from() {
    let scratch = tempfile::tempdir().unwrap();
    for file in ["step_1/model", "step_1/optimizer", "step_2/model", "step_3/optimizer"] {
        let path = scratch.path().join(format!("run/{file}.safetensors"));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        write_floats(path, &[("w", &[1.0])]);
    }
    let lenient = report(&scratch, &["run"]);
    finds(&lenient, "error", "missing-file", &["step_3", "no weights"]);
    finds(&lenient, "warning", "missing-file", &["step_2", "optimizer"]);
    assert_eq!(lenient["newest_sound"][0], "run/step_2");
    assert_eq!(report(&scratch, &["run", "--strict"])["newest_sound"][0], "run/step_1");
}

fn report_on(bytes: &[u8]) -> Value {
    let scratch = tempfile::tempdir().unwrap();
    fs::write(scratch.path().join("file"), bytes).unwrap();
    report(&scratch, &["file"])
}

#[test]
fn a_record_that_the_pickle_never_names_is_unused() {
    let mut zip = Vec::new();
    let mut archive = rawzip::ZipArchiveWriter::new(&mut zip);
    // Storage 0 is named, and then dropped.
    let pickle = b"\x80\x02(U\x07storagectorch\nByteStorage\nU\x010U\x03cpuK\x03tQ0}.";
    for (name, bytes) in [("a/data.pkl", &pickle[..]), ("a/data/0", b"abc"), ("a/data/1", b"defg")]
    {
        let (mut entry, config) = archive.new_file(name).start().unwrap();
        let mut data = config.wrap(&mut entry);
        std::io::Write::write_all(&mut data, bytes).unwrap();
        let (_, descriptor) = data.finish().unwrap();
        entry.finish(descriptor).unwrap();
    }
    archive.finish().unwrap();
    finds(&report_on(&zip), "warning", "unused-bytes", &["never names a/data/1, of 4 bytes"]);
}

#[test]
fn salvage_is_offered_for_a_cut_zip_and_not_for_a_cut_rank() {
    let offers_salvage = |case: &str, suffix: &str| {
        let scratch = scratch_copy(case);
        let file = files_in(&scratch).into_iter().find(|file| file.ends_with(suffix)).unwrap();
        fs::File::options()
            .write(true)
            .open(scratch.path().join(file))
            .unwrap()
            .set_len(900)
            .unwrap();
        let report = report(&scratch, &["case"]);
        finds(&report, "error", "truncated", &[suffix]);
        report.to_string().contains("--salvage")
    };
    assert!(offers_salvage("pytorch/state-dict", "model.pt"));
    assert!(!offers_salvage(ZERO, "optim_states.pt"));
    assert!(!offers_salvage(ZERO, "model_states.pt"));
}

#[test]
fn a_quantized_weight_may_have_a_name_that_ends_in_a_dot() {
    let header = r#"{"l.weight":{"dtype":"F8_E4M3","shape":[1,1],"data_offsets":[0,1]},
        "l.weight_scale":{"dtype":"F32","shape":[1],"data_offsets":[1,5]},
        "odd.":{"dtype":"F8_E4M3","shape":[1,1],"data_offsets":[5,6]}}"#;
    let report = report_on(&[safetensors_header(header), vec![0; 6]].concat());
    finds(&report, "error", "quantization", &["odd", "scale"]);
}

#[test]
fn blocks_too_many_to_count_as_floats_are_a_finding() {
    let sizes = |sizes: &[u64]| -> Vec<u8> { sizes.iter().flat_map(|n| n.to_le_bytes()).collect() };
    // One Q4_0 tensor of 2^62 elements.
    let gguf = [
        &b"GGUF\x03\0\0\0"[..],
        &sizes(&[1, 0, 1]),
        b"w\x01\0\0\0",
        &sizes(&[1 << 62]),
        b"\x02\0\0\0",
        &sizes(&[0]),
    ];
    finds(&report_on(&gguf.concat()), "error", "truncated", &["1 tensor cut off"]);
}

const MIXTRAL: &str = "gguf/mixtral-q3-k-l";
const MIXTRAL_FILE: &str = "case/tiny-mixtral.Q3_K_L.gguf";

/// The report on `case`, after `spoil` has had the copy's folder.
fn spoiled(case: &str, spoil: impl Fn(&Path) -> std::io::Result<()>) -> Value {
    let scratch = scratch_copy(case);
    spoil(&scratch.path().join("case")).unwrap();
    report(&scratch, &["case"])
}

#[test]
fn a_ggufs_keys_are_held_against_its_tensors() {
    for (edit, kind, words) in [
        (&["llama.expert_count=7"][..], "shape", ["ffn_gate_inp", "experts is given as 7"]),
        (&["llama.feed_forward_length=128"], "shape", ["ffn_down_exps", "given as 128"]),
        (&["llama.attention.head_count_kv=2"], "shape", ["attn_k", "imply [128, 256]"]),
        (&["--delete", "output_norm.weight"], "missing-layer", ["output_norm", "needs it"]),
    ] {
        finds(&edited(MIXTRAL, MIXTRAL_FILE, edit), "error", kind, &words);
    }
}

#[test]
fn a_gguf_that_is_too_long_or_ends_in_zeros_is_doubted() {
    let bytes = fs::read(corpus(MIXTRAL_FILE.replace("case", MIXTRAL).as_str())).unwrap();
    let longer = [&bytes[..], &[1; 5000]].concat();
    finds(&report_on(&longer), "warning", "unused-bytes", &["5000 bytes follow"]);
    let mut unfinished = bytes.clone();
    unfinished[bytes.len() / 2..].fill(0);
    finds(&report_on(&unfinished), "warning", "truncated", &["zeros", "ffn_gate_exps"]);
}

#[test]
fn a_part_that_does_not_open_is_no_stray() {
    let part = "tiny-mixtral.Q3_K_L-00002-of-00003.gguf";
    let report = spoiled("gguf/mixtral-split", |case| fs::write(case.join(part), "GGUF"));
    assert_eq!(report["findings"].as_array().unwrap().len(), 1, "{report:#}");
}

#[test]
fn ranks_that_are_swapped_or_missing_are_all_named() {
    const STAGE_3: &str = "deepspeed/stage3-fp16-dp3-subgroups";
    let rank = |case: &Path, rank| {
        case.join(format!("global_step3/zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"))
    };
    let report = spoiled(STAGE_3, |case| {
        [(0, 9), (1, 0), (9, 1)]
            .into_iter()
            .try_for_each(|(from, to)| fs::rename(rank(case, from), rank(case, to)))
    });
    finds(&report, "error", "damaged", &["saved as zero_pp_rank_0"]);
    finds(&report, "error", "damaged", &["saved as zero_pp_rank_1"]);
    let report = spoiled(STAGE_3, |case| (1..3).try_for_each(|at| fs::remove_file(rank(case, at))));
    finds(&report, "error", "missing-file", &["rank 1, of 3", "rank 2"]);

    let scratch = tempfile::tempdir().unwrap();
    ckpt(&scratch, &["reshard", &corpus(STAGE_3), "out", "--world-size", "4"]).ok();
    ckpt(&scratch, &["check", "out"]).ok();
}

#[test]
fn a_step_that_does_not_open_is_reported_once() {
    let scratch = scratch_copy("deepspeed/stage2-fp16-dp3-frozen-tied");
    let run = scratch.path().join("case");
    fs::remove_file(run.join("global_step3/mp_rank_00_model_states.pt")).unwrap();
    assert_eq!(report(run, &["."])["checkpoints"].as_array().unwrap().len(), 1);
}

#[test]
fn a_distcp_file_is_named_for_what_it_is() {
    let file = |case: &Path, rank| case.join(format!("step-3/__{rank}_0.distcp"));
    let pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:aa\nsize 54368\n";
    let report = spoiled("dcp/fsdp2-tp-2x2", |case| fs::write(file(case, 1), pointer));
    finds(&report, "error", "not-a-checkpoint", &["__1_0", "LFS"]);
    let report =
        spoiled("dcp/fsdp2-tp-2x2", |case| fs::copy(file(case, 1), file(case, 2)).map(drop));
    finds(&report, "error", "damaged", &["param_groups.0.lr", "where .metadata has it"]);
}

#[test]
fn a_mistyped_tag_is_not_damage() {
    let scratch = scratch_copy("deepspeed/stage1-bf16-dp2-two-tags");
    ckpt(&scratch, &["check", "case", "--tag", "typo"]).fails(2, &["there is no save typo"]);
}

#[test]
fn ranks_that_are_cut_short_hide_no_missing_one() {
    let scratch = scratch_copy("deepspeed/stage2-bf16-dp11");
    let rank = |rank: u32| {
        let name = format!("case/global_step2/bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt");
        scratch.path().join(name)
    };
    fs::remove_file(rank(4)).unwrap();
    for cut in [2, 7] {
        fs::write(rank(cut), &fs::read(rank(cut)).unwrap()[..500]).unwrap();
    }
    let report = report(&scratch, &["case"]);
    finds(&report, "error", "missing-file", &["rank 4"]);
    finds(&report, "error", "truncated", &["rank_2_"]);
    finds(&report, "error", "truncated", &["rank_7_"]);
    assert!(!report.to_string().contains("--salvage"), "{report:#}");
    assert_eq!(report["checkpoints"][0]["pickles"]["weights_only"], false);
}

#[test]
fn one_corrupt_record_is_one_finding() {
    let report = report(corrupt_views(), &["case/model.pt"]);
    finds(&report, "error", "damaged", &["corrupt", "transposed"]);
    assert_eq!(report["findings"].as_array().unwrap().len(), 1, "{report:#}");
}

const CALL: &[u8] = b"\x80\x04cos\nsystem\n(S'true'\ntR.";

/// A scratch folder with these files. One that is given no bytes is a sound safetensors file.
fn folder_of(files: &[(&str, &[u8])]) -> tempfile::TempDir {
    let scratch = tempfile::tempdir().unwrap();
    for (name, bytes) in files {
        let path = scratch.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        if bytes.is_empty() {
            write_floats(path, &[("w", &[1.0])]);
        } else {
            fs::write(path, bytes).unwrap();
        }
    }
    scratch
}

#[test]
fn a_pickle_is_found_under_any_name_at_any_depth() {
    let mut zlib = flate2::write::ZlibEncoder::new(Vec::new(), Default::default());
    std::io::Write::write_all(&mut zlib, CALL).unwrap();
    let zlib = zlib.finish().unwrap();
    let torch = fs::read(corpus("unsafe/os-system/model.pt")).unwrap();
    for (name, bytes) in [
        ("scaler.joblib", CALL),
        ("packed.joblib", &zlib),
        ("packed.pkl", &zlib),
        ("a/b/c/extra.pt", &torch),
        (".hidden/notes.txt", &CALL[2..]),
        ("a/checkpoint-5/state", CALL),
    ] {
        for model in ["model.safetensors", "checkpoint-1/model.safetensors"] {
            let scratch = folder_of(&[(model, b""), (name, bytes)]);
            finds(&report(&scratch, &["."]), "error", "unsafe", &[name, "system"]);
        }
    }
}

#[test]
fn a_steps_pickle_counts_against_that_step_alone() {
    let scratch = folder_of(&[
        ("run/step_1/model.safetensors", b""),
        ("run/step_2/model.safetensors", b""),
        ("run/step_2/a/b/x.joblib", CALL),
        ("run/train.py", b"import torch"),
    ]);
    let report = report(&scratch, &["run"]);
    assert_eq!(report["checkpoints"].as_array().unwrap().len(), 2);
    assert_eq!(report["newest_sound"][0], "run/step_1");
    finds(&report, "note", "not-shown-safe", &["train.py"]);
}

#[test]
fn code_and_what_was_not_examined_are_named() {
    let xz = b"\xfd7zXZ\0\0\x04";
    let scratch = folder_of(&[
        ("m/model.safetensors", b""),
        ("m/tokenizer_config.json", br#"{"auto_map": {"AutoTokenizer": "tok.Mine"}}"#),
        ("m/tok.py", b"import os"),
        ("m/data.xz", xz),
        ("m/scaler.joblib", xz),
        ("m/old/fp16/model.safetensors", b""),
        ("m/.git/HEAD", b"ref"),
        ("outside/x.pkl", CALL),
    ]);
    symlink("..", scratch.path().join("m/old/loop")).unwrap();
    symlink("../../../outside", scratch.path().join("m/old/fp16/link")).unwrap();
    let report = report(&scratch, &["m"]);
    assert_eq!(report["checkpoints"][0]["sound"], true, "{report:#}");
    finds(&report, "warning", "not-shown-safe", &["auto_map", "tok.Mine"]);
    finds(&report, "warning", "not-shown-safe", &["scaler.joblib", "xz"]);
    finds(&report, "note", "not-shown-safe", &["tok.py"]);
    for name in ["data.xz", "old/fp16/model.safetensors", ".git", "old/fp16/link"] {
        finds(&report, "note", "unchecked", &[name]);
    }
}

/// The exit code and the output of `check` in `folder`, for a user to whom `closed` is closed.
fn check_without_access(folder: &Path, closed: &str, args: &[&str]) -> (i32, String) {
    const NOBODY: u32 = 65534;
    let set_mode = |path: &Path, mode| fs::set_permissions(path, PermissionsExt::from_mode(mode));
    // That user may not be able to reach the build folder.
    let bin = tempfile::tempdir().unwrap();
    let program = bin.path().join("ckpt");
    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_ckpt"));
    if fs::metadata(folder).unwrap().uid() == 0 {
        let copy =
            std::process::Command::new("cp").arg(command.get_program()).arg(&program).status();
        assert!(copy.unwrap().success());
        set_mode(bin.path(), 0o755).and_then(|()| set_mode(folder, 0o755)).unwrap();
        command = std::process::Command::new(program);
        command.uid(NOBODY).gid(NOBODY);
    }
    set_mode(&folder.join(closed), 0).unwrap();
    let output = command.arg("check").args(args).current_dir(folder).output().unwrap();
    set_mode(&folder.join(closed), 0o755).unwrap();
    let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    (output.status.code().unwrap(), said)
}

#[test]
fn a_permission_error_is_no_verdict() {
    let run = folder_of(&[
        ("case/step_1/model.safetensors", b""),
        ("case/step_2/model.safetensors", b""),
        ("case/step_2/config.json", b"{}"),
        ("case/step_2/optimizer.safetensors", b""),
        ("case/step_2/logs/out.txt", b"loss"),
    ]);
    let zero = scratch_copy("deepspeed/stage1-bf16-dp2-two-tags");
    let shards = scratch_copy(SHARDS);
    for (scratch, closed) in [
        (&run, "case/step_2"),
        (&run, "case/step_2/model.safetensors"),
        (&run, "case/step_2/config.json"),
        (&run, "case/step_2/optimizer.safetensors"),
        (&zero, "case/global_step10"),
        (&zero, "case/global_step10/bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"),
        (&shards, "case/model-00002-of-00003.safetensors"),
    ] {
        let (code, said) = check_without_access(scratch.path(), closed, &["case"]);
        assert!(
            code == 2 && said.contains("denied") && !said.contains("sound"),
            "{closed}: {said}"
        );
    }
    // What no loader needs is only a warning, from which no verdict is drawn.
    let (code, said) = check_without_access(run.path(), "case/step_2/logs", &["case"]);
    assert!(code == 0 && said.contains("logs: it was not examined"), "{said}");
    assert_eq!(check_without_access(run.path(), "case/step_2/logs", &["case", "--strict"]).0, 2);
}

#[test]
fn a_missing_temporary_folder_is_no_verdict() {
    // Views of a deflated storage, from its end to its start, have it inflated to a file.
    let view = |number: u8| {
        let call = b"ctorch._utils\n_rebuild_tensor\n((U\x07storagectorch\nByteStorage\nU\x010U\x03cpuJ\0\0\x10\0tQ";
        [&[b'U', 1, b'a' + number][..], call, b"J\0\0", &[15 - number], b"\0K\x08\x85K\x01\x85tRs"]
            .concat()
    };
    let views: Vec<u8> = (0..12).flat_map(view).collect();
    let pickle = [b"\x80\x02}", &views[..], b"."].concat();
    let zip = crate::bad_input::deflated_records(&[
        ("a/data.pkl", &pickle),
        ("a/data/0", &vec![1; 1 << 20]),
    ]);
    let scratch = folder_of(&[("model.pt", &zip)]);
    ckpt(&scratch, &["check", "model.pt"]).ok();
    let mut command =
        crate::support::command(scratch.path(), &["check", "model.pt", "--threads", "1"]);
    let output = command.env("TMPDIR", scratch.path().join("absent")).output().unwrap();
    assert_eq!((output.status.code(), &output.stdout[..]), (Some(2), &b""[..]), "{output:?}");
    assert!(String::from_utf8_lossy(&output.stderr).contains("TMPDIR"));
}

#[test]
fn no_older_step_is_named_in_place_of_one_that_could_not_be_checked() {
    let header = r#"{"w":{"dtype":"F3_NEW","shape":[1],"data_offsets":[0,1]}}"#;
    let newer = [safetensors_header(header), vec![0]].concat();
    let scratch =
        folder_of(&[("step_1/model.safetensors", b""), ("step_2/model.safetensors", &newer)]);
    assert_eq!(report(&scratch, &["."])["newest_sound"], Value::Array(Vec::new()));
    assert!(ckpt(&scratch, &["check", "."]).stdout.contains("step_2: could not be checked"));
}

#[test]
fn a_save_that_was_offloaded_to_nvme_is_not_called_damaged() {
    let scratch = scratch_copy("deepspeed/stage3-fp16-dp3-subgroups");
    let empty = scratch.path().join("empty.safetensors");
    write_floats(&empty, &[("w", &[])]);
    ckpt(&scratch, &["get", "empty.safetensors", "w", "-o", "empty.npy"]).ok();
    for file in files_in(&scratch).iter().filter(|file| file.ends_with("optim_states.pt")) {
        let (source, edit) = ("rank.pt", "optimizer_state_dict.fp32_flat_groups.0:F32=@empty.npy");
        fs::rename(scratch.path().join(file), scratch.path().join(source)).unwrap();
        ckpt(&scratch, &["set", source, edit, "--view", "stored", "--in-place"]).ok();
        fs::rename(scratch.path().join(source), scratch.path().join(file)).unwrap();
    }
    fs::create_dir_all(scratch.path().join("case/global_step3/offloaded_tensors/rank00")).unwrap();
    let report = report(&scratch, &["case"]);
    finds(&report, "error", "unchecked", &["offloaded_tensors", "NVMe"]);
    assert!(!report.to_string().contains("damaged"), "{report:#}");
    ckpt(&scratch, &["convert", "case", "out.safetensors"]).fails(2, &["NVMe"]);
}

#[test]
fn what_is_only_not_understood_is_not_called_damaged() {
    for (bytes, word) in [
        (&b"\x80\x04cjoblib.numpy_pickle\nNumpyArrayWrapper\n)\x81}b\x01\xff\0\0."[..], "joblib"),
        (b"\x80\x05\x97.", "buffers"),
        (b"\x93NUMPY\x04\0\0\0\0\0", "version 4"),
    ] {
        let report = report_on(bytes);
        finds(&report, "error", "unchecked", &[word]);
        assert!(!report["findings"].to_string().contains("damaged"), "{report:#}");
    }
}

#[test]
fn salvage_takes_a_bent_header_and_no_spoiled_values() {
    let entry = |name, [begin, end]: [u8; 2]| {
        format!(r#""{name}":{{"dtype":"U8","shape":[2],"data_offsets":[{begin},{end}]}}"#)
    };
    let salvage = |entries: &[String], data: &[u8]| {
        let file = [&safetensors_header(&format!("{{{}}}", entries.join(",")))[..], data].concat();
        let scratch = folder_of(&[("in", &file)]);
        ckpt(&scratch, &["convert", "in", "out.safetensors", "--salvage"])
    };
    salvage(&[entry("a", [0, 2]), entry("b", [4, 6])], b"ab..cd").ok().says(&["no tensor"]);
    salvage(&[entry("a", [0, 2]), entry("a", [0, 2])], b"ab").ok().says(&["twice"]);
    salvage(&[entry("a", [0, 2]), entry("b", [1, 3])], b"abcd").fails(2, &["overlap"]);
    salvage(&[entry("a", [0, 2])], b"\r\nb").fails(2, &["text-mode"]);
}
