//! The choices and the refusals of distributed checkpoints. `corpus.rs` has their values.

use std::fs;
use std::path::Path;

use serde_json::json;

use crate::support::{
    Run, ckpt, corpus, files_in, hashes, read_json, read_safetensors, scratch_copy,
};

const TWO_TAGS: &str = "deepspeed/stage1-bf16-dp2-two-tags";
const RANK_1: &str = "bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt";

/// Converts a copy of `case` that `harm` has been done to, and makes sure that nothing is written.
fn refusal(case: &str, open: &str, harm: impl Fn(&Path)) -> Run {
    let scratch = scratch_copy(case);
    let folder = scratch.path().join("case");
    harm(&folder);
    let run = ckpt(&folder, &["convert", open, "../out/"]).fails(2, &[]);
    assert_eq!(fs::read_dir(scratch.path()).unwrap().count(), 1);
    run
}

fn copy(from: &'static str, to: &'static str) -> impl Fn(&Path) {
    move |folder| fs::write(folder.join(to), fs::read(folder.join(from)).unwrap()).unwrap()
}

fn remove(name: &'static str) -> impl Fn(&Path) {
    move |folder| fs::remove_file(folder.join(name)).unwrap()
}

#[test]
fn a_save_is_chosen_by_latest_by_tag_or_by_its_folder() {
    let run = corpus(TWO_TAGS);
    assert_eq!(hashes(&run, ".", &["--tag", "global_step9"]), hashes(&run, "global_step9", &[]));
    assert_ne!(hashes(&run, ".", &[]), hashes(&run, "global_step9", &[]));
    assert_eq!(
        ckpt(&run, &[".", "--json"]).json()["distribution"]["tags"],
        json!(["global_step9", "global_step10"])
    );
    ckpt(&run, &[".", "--tag", "global_step8"]).fails(2, &["global_step10, global_step9"]);
    ckpt(corpus("pytorch/tied"), &[".", "--tag", "x"]).fails(2, &["--tag is for a run"]);
}

#[test]
fn the_half_weights_are_the_masters_rounded_and_outlive_the_optimizer_files() {
    let scratch = scratch_copy(TWO_TAGS);
    let at = scratch.path();
    ckpt(at, &["convert", "case", "rounded.safetensors", "--dtype", "bf16"]).ok();
    for rank in [RANK_1, &RANK_1.replace("rank_1", "rank_0")] {
        fs::remove_file(at.join("case/global_step10").join(rank)).unwrap();
        ckpt(at, &["ls", "case"]).fails(2, &["missing", "--weights half"]);
        assert_eq!(
            hashes(at, "case", &["--weights", "half"]),
            read_safetensors(at.join("rounded.safetensors"))
        );
    }
    ckpt(corpus("deepspeed/stage3-bf16-dp2"), &["ls", ".", "--weights", "half"])
        .fails(2, &["no 16-bit weights"]);
}

#[test]
fn mixed_precision_without_zero_has_masters_too() {
    let (scratch, run) = (tempfile::tempdir().unwrap(), corpus("deepspeed/stage0-fp16-dp2"));
    assert_eq!(hashes(&run, ".", &["--weights", "master"])["embed.weight"]["dtype"], "F32");
    ckpt(
        scratch.path(),
        &[
            "convert",
            &run,
            "o.safetensors",
            "--weights",
            "master",
            "--dtype",
            "f16",
            "--exclude",
            "norm.running_mean",
        ],
    )
    .ok();
    let halves = hashes(&run, ".", &[]);
    assert!(
        read_safetensors(scratch.path().join("o.safetensors"))
            .iter()
            .all(|(name, tensor)| halves[name] == *tensor)
    );
}

#[test]
fn root_never_changes_the_kind_of_tensor_in_silence() {
    ckpt(corpus(TWO_TAGS), &["ls", ".", "--view", "optimizer", "--root", "module"])
        .fails(2, &["no tensors under"]);
    ckpt(corpus(TWO_TAGS), &["ls", ".", "--root", "module"])
        .ok()
        .says(&["warning: module is taken as the files have it"]);
}

#[test]
fn one_ranks_file_says_that_it_is_one() {
    for file in [
        "deepspeed/stage3-bf16-dp2/global_step3/zero_pp_rank_0_mp_rank_00_model_states.pt",
        "dcp/per-rank-fsdp1/model_world_size_2_rank_0.pt",
        "tensor-parallel/meta-llama2-mp2/consolidated.00.pth",
    ] {
        ckpt(corpus(""), &[file]).ok().says(&["warning: ", "folder"]);
    }
    ckpt(corpus(""), &["dcp/fsdp2-2-ranks/step-3/__0_0.distcp"]).fails(2, &["open its folder"]);
}

#[test]
fn a_broken_deepspeed_save_is_refused_by_file() {
    refusal(TWO_TAGS, ".", |run| fs::write(run.join("global_step10").join(RANK_1), "").unwrap())
        .says(&[RANK_1, "empty"]);
    refusal(
        TWO_TAGS,
        ".",
        copy("global_step9/mp_rank_00_model_states.pt", "global_step10/mp_rank_00_model_states.pt"),
    )
    .says(&["mp_rank_00_model_states.pt", "another step"]);
    refusal(TWO_TAGS, ".", remove("latest")).says(&["--tag"]);
    let expert = "global_step3/layer_1_expert_2_mp_rank_00_model_states.pt";
    refusal("deepspeed/moe-stage0-ep2", ".", remove(expert)).says(&[expert]);
    refusal(
        "deepspeed/pipeline-stage1-pp2-dp2",
        ".",
        remove("global_step3/layer_04-model_states.pt"),
    )
    .says(&["layer_04"]);
    refusal(
        "deepspeed/pipeline-stage0-pp2",
        ".",
        remove("global_step3/mp_rank_01_model_states.pt"),
    )
    .says(&["mp_rank_01_model_states.pt"]);
    let master = "global_step3_universal/zero/norm.weight/fp32.pt";
    refusal("deepspeed/universal-from-stage2", ".", remove(master)).says(&[master]);
}

#[test]
fn gaps_and_repeated_ranks_are_refused() {
    refusal("dcp/uncoordinated", "save", remove("save/__1.metadata")).says(&["__1.metadata"]);
    refusal("dcp/uncoordinated", "save", copy("save/__0.metadata", "save/__1.metadata"))
        .says(&["gap"]);
    refusal("dcp/fsdp2-2-ranks", "step-3", remove("step-3/__1_0.distcp")).says(&["__1_0.distcp"]);
    refusal(
        "dcp/hugging-face-writer",
        "save",
        remove("save/shard-00002-model-00001-of-00001.safetensors"),
    )
    .says(&["shard-00002"]);
    let repeat = || copy("model_world_size_2_rank_0.pt", "model_world_size_2_rank_1.pt");
    refusal("dcp/per-rank-dtensor-2-ranks", ".", repeat())
        .says(&["model_world_size_2_rank_1.pt", "a copy of another's"]);
    refusal("dcp/per-rank-fsdp1", ".", repeat()).says(&["gap"]);
    refusal("tensor-parallel/meta-llama3-mp2", ".", remove("consolidated.01.pth"))
        .says(&["consolidated.01.pth"]);
}

#[test]
fn exporting_a_subtree_reads_no_other_bytes() {
    let scratch = scratch_copy("dcp/fsdp2-2-ranks");
    let (at, data) = (scratch.path(), scratch.path().join("case/step-3/__1_0.distcp"));
    let convert =
        |out, flags: &[&str]| ckpt(at, &[&["convert", "case/step-3", out], flags].concat());
    // Chunks are in the order of the state dict, so the last one is the optimizer's.
    let mut bytes = fs::read(&data).unwrap();
    let len = bytes.len();
    bytes[len - 1000..].fill(0);
    fs::write(data, bytes).unwrap();
    convert("a.safetensors", &["--root", "model"]).ok();
    convert("b.safetensors", &["--view", "stored"]).fails(2, &["__1_0.distcp"]);
}

#[test]
fn an_unknown_family_merges_by_the_users_rules() {
    let scratch = scratch_copy("tensor-parallel/opt-automatic-rules");
    let at = scratch.path().join("case");
    let expected = read_json(at.join("expected.json"));
    assert_eq!(json!(hashes(&at, ".", &["--merge-rules", "rules.json"])), expected["with_rules"]);
    fs::write(at.join("rules.json"), r#"{"*.fc1": "sideways"}"#).unwrap();
    ckpt(&at, &["ls", ".", "--merge-rules", "rules.json"])
        .fails(2, &["rules.json: *.fc1", "is not a rule"]);
}

#[test]
fn a_users_rules_can_say_all_that_the_built_in_ones_do() {
    let scratch = scratch_copy("tensor-parallel/gpt2-2-shards");
    let at = scratch.path().join("case");
    let built_in = hashes(&at, ".", &[]);
    fs::write(at.join("config.json"), r#"{"model_type": "unheard-of"}"#).unwrap();
    ckpt(&at, &["ls", "."]).fails(2, &["transformer.h.*.attn.c_attn.weight"]);
    let mut rules = json!({
        "*.c_attn.weight": {"axis": 1, "parts": 3}, "*.c_attn.bias": {"axis": 0, "parts": 3}, "*.c_proj.bias": "summed",
        "*.c_proj.weight": 0, "*.c_fc.bias": {"axis": 0}, "*.ln_*": "replicated", "*.weight": 1,
    });
    fs::write(at.join("rules.json"), rules.to_string()).unwrap();
    assert_eq!(hashes(&at, ".", &["--merge-rules", "rules.json"]), built_in);

    rules["*.c_attn.bias"] = json!("first");
    rules["*.weight"] = json!("replicated");
    fs::write(at.join("rules.json"), rules.to_string()).unwrap();
    ckpt(&at, &["ls", ".", "--merge-rules", "rules.json"]).fails(2, &["should be alike"]);
}

#[test]
fn model_parallel_deepspeed_needs_rules_and_one_step() {
    let scratch = scratch_copy(TWO_TAGS);
    let at = scratch.path().join("case");
    let add_a_slice_from = |tag: &str| {
        for file in files_in(at.join("global_step9")) {
            fs::copy(
                at.join(tag).join(&file),
                at.join("global_step10").join(file.replace("mp_rank_00", "mp_rank_01")),
            )
            .unwrap();
        }
    };
    let whole = ckpt(&at, &["get", ".", "embed.weight"]).ok().stdout;
    add_a_slice_from("global_step10");
    ckpt(&at, &["ls", "."]).fails(2, &["embed.weight (2 × [13, 9])", "--merge-rules"]);
    fs::write(at.join("rules.json"), r#"{"embed": 1, "*": "replicated"}"#).unwrap();
    assert_eq!(
        ckpt(&at, &["get", ".", "embed.weight[:, 9:]", "--merge-rules", "rules.json"]).ok().stdout,
        whole
    );
    add_a_slice_from("global_step9");
    ckpt(&at, &["ls", ".", "--merge-rules", "rules.json"])
        .fails(2, &["different steps", "mp_rank_01"]);
}

#[test]
fn replicas_must_agree() {
    let scratch = scratch_copy("tensor-parallel/meta-llama3-mp2");
    fs::write(scratch.path().join("rules.json"), r#"{"output": "replicated"}"#).unwrap();
    let run = ckpt(scratch.path(), &["convert", "case", "o.pt", "--merge-rules", "rules.json"]);
    run.fails(2, &["consolidated.01.pth: output.weight", "replicas disagree"]);
    assert!(!scratch.path().join("o.pt").exists());
}

#[test]
fn zero_to_fp32_writes_only_the_weights() {
    let (scratch, run) =
        (tempfile::tempdir().unwrap(), corpus("deepspeed/trainer-stage3-dp2/checkpoint-3"));
    ckpt(scratch.path(), &["zero-to-fp32", &run, "llama.fp32"]).ok();
    ckpt(scratch.path(), &["zero-to-fp32", &run, "old/style.bin"]).ok();
    assert_eq!(files_in(scratch.path()), ["llama.fp32/pytorch_model.bin", "old/style.bin"]);
    assert_eq!(hashes(scratch.path(), "llama.fp32", &[]), hashes(&run, ".", &[]));
    ckpt(scratch.path(), &["zero-to-fp32", "llama.fp32", "again"])
        .fails(2, &["not a DeepSpeed run"]);
}

#[test]
fn a_rank_that_is_a_copy_of_another_is_refused_unless_the_user_insists() {
    let (case, second) = (
        "deepspeed/stage2-fp16-dp3-frozen-tied",
        "global_step3/zero_pp_rank_1_mp_rank_00_optim_states.pt",
    );
    let harm = copy("global_step3/zero_pp_rank_0_mp_rank_00_optim_states.pt", second);
    refusal(case, ".", &harm).says(&[second, "--weights master"]);
    let scratch = scratch_copy(case);
    harm(&scratch.path().join("case"));
    ckpt(scratch.path(), &["ls", "case", "--weights", "master"])
        .ok()
        .says(&["warning: the master weights"]);
}

#[test]
fn a_latest_that_names_a_plain_model_is_not_deepspeeds() {
    let scratch = scratch_copy(TWO_TAGS);
    let at = scratch.path();
    ckpt(at, &["convert", "case", "run/checkpoint-2/"]).ok();
    let without = ckpt(at, &["run"]).ok().stdout;
    for named in ["checkpoint-2", "checkpoint-2/", "checkpoint-99"] {
        fs::write(at.join("run/latest"), named).unwrap();
        assert_eq!(ckpt(at, &["run"]).ok().stdout, without);
    }
    ckpt(at, &["check", "run", "--tag", "checkpoint-2"]).fails(2, &["open run/checkpoint-2"]);
}

#[test]
fn a_latest_that_lags_gets_a_warning() {
    let scratch = scratch_copy(TWO_TAGS);
    fs::write(scratch.path().join("case/latest"), "global_step9").unwrap();
    ckpt(scratch.path(), &["case", "--quiet"]).ok().says(&["there is also global_step10"]);
}
