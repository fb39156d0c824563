//! Whether a save resumes, and the table of a run. `tests/interop/test_runs.py` asks the real trainers.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::support::{ckpt, corpus, files_in, hashes, scratch_copy, write_floats};

const TRAINER: &str = "runs/trainer";

fn checked(folder: impl AsRef<Path>, path: &str) -> Value {
    serde_json::from_str(&ckpt(folder, &["check", path, "--json"]).stdout).unwrap()
}

#[track_caller]
fn does_not_resume(folder: impl AsRef<Path>, save: &str, words: &str) {
    let resumes = &checked(&folder, save)["checkpoints"][0]["resumes"];
    assert_eq!(resumes["possible"], false, "{resumes}");
    assert!(resumes["reason"].as_str().unwrap().contains(words), "{resumes}");
    assert_eq!(ckpt(&folder, &["check", save, "--strict"]).code, 1);
}

pub fn cut(file: impl AsRef<Path>) {
    fs::File::options().write(true).open(file).unwrap().set_len(200).unwrap();
}

#[test]
fn healthy_saves_resume_and_pass_a_strict_check() {
    for (save, trainer, step) in [
        ("runs/trainer/checkpoint-4", json!("Trainer"), 4),
        ("runs/accelerate/step_2", json!("accelerate"), 2),
        ("runs/lightning/last.ckpt", json!("Lightning"), 10),
        ("deepspeed/trainer-stage3-dp2/checkpoint-3", json!("Trainer"), 3),
        ("deepspeed/stage1-bf16-dp2-two-tags/global_step9", json!("DeepSpeed"), 9),
        ("trainers/torchtitan-llama3-with-optimizer/checkpoint", Value::Null, 10),
    ] {
        let report = ckpt(corpus(""), &["check", save, "--strict", "--json"]).json();
        let wanted = json!({"trainer": trainer, "possible": true, "step": step, "reason": null, "condition": null});
        assert_eq!(report["checkpoints"][0]["resumes"], wanted, "{save}");
    }
    let model = checked(corpus(""), "safetensors/transformers-sharded");
    assert_eq!(model["checkpoints"][0]["resumes"], Value::Null);
}

#[test]
fn a_step_that_does_not_resume_is_never_recommended() {
    fn from_step(step: u32, save: &Path, names: &[&str]) {
        for name in names {
            let other = save.with_file_name(format!("checkpoint-{step}"));
            fs::copy(other.join(name), save.join(name)).unwrap();
        }
    }
    type Break = fn(&Path);
    let breaks: [(Break, &str); 10] = [
        (
            |save| fs::rename(save.join("model.safetensors"), save.join("w.safetensors")).unwrap(),
            "find no weights",
        ),
        (|save| cut(save.join("trainer_state.json")), "trainer_state.json"),
        (|save| cut(save.join("rng_state.pth")), "rng_state.pth"),
        (|save| cut(save.join("optimizer.pt")), "optimizer.pt"),
        (|save| fs::remove_file(save.join("trainer_state.json")).unwrap(), "from step 0"),
        (|save| fs::remove_file(save.join("optimizer.pt")).unwrap(), "no optimizer.pt"),
        (|save| fs::remove_file(save.join("scheduler.pt")).unwrap(), "no scheduler.pt"),
        (|save| from_step(6, save, &["optimizer.pt", "scheduler.pt"]), "optimizer is at step 6"),
        (|save| from_step(6, save, &["scheduler.pt"]), "scheduler is at step 6"),
        (|save| from_step(6, save, &["trainer_state.json"]), "at step 8, and the run at 6"),
    ];
    for (spoil, words) in breaks {
        let scratch = scratch_copy(TRAINER);
        spoil(&scratch.path().join("case/checkpoint-8"));
        does_not_resume(&scratch, "case/checkpoint-8", words);
        assert_eq!(
            checked(&scratch, "case")["newest_sound"],
            json!(["case/checkpoint-6"]),
            "{words}"
        );
        let run = ckpt(&scratch, &["case", "--json"]).json();
        assert_eq!(run["resume_from"], "case/checkpoint-6", "{words}");
        assert_eq!(run["saves"][3]["loads"], true, "{words}");
    }
}

#[test]
fn what_no_resume_reads_does_not_stop_one() {
    let scratch = scratch_copy(TRAINER);
    cut(scratch.path().join("case/checkpoint-8/training_args.bin"));
    fs::remove_file(scratch.path().join("case/checkpoint-8/rng_state.pth")).unwrap();
    let report = checked(&scratch, "case/checkpoint-8");
    assert_eq!(report["checkpoints"][0]["resumes"]["possible"], true);
    assert!(report["findings"].to_string().contains("other random numbers"));
}

#[test]
fn an_optimizer_needs_its_weights() {
    for (case, save, weight) in [
        (TRAINER, "case/checkpoint-8", "model.norm.weight"),
        ("runs/accelerate", "case/step_4", "0.weight"),
        ("runs/lightning", "case/last.ckpt", "net.0.weight"),
    ] {
        let scratch = scratch_copy(case);
        ckpt(&scratch, &["set", save, "--delete", weight, "--in-place"]).ok();
        let words = if case == TRAINER { "" } else { "1 parameter that the model does not have" };
        does_not_resume(&scratch, save, words);
    }
}

#[test]
fn names_that_trainer_would_pass_over_are_a_condition() {
    let scratch = scratch_copy(TRAINER);
    let weights = "case/checkpoint-8/model.safetensors";
    ckpt(
        &scratch,
        &["set", weights, "--rename", r"^(model\.|lm_head)=>_orig_mod.$1", "--in-place"],
    )
    .ok();
    let run = ckpt(&scratch, &["case", "--json"]).json();
    assert_eq!(run["saves"][3]["condition"], "the model is wrapped as it was");
    let save = &checked(&scratch, "case/checkpoint-8")["checkpoints"][0];
    assert_eq!(save["loads"]["verdict"], "no");
    assert_eq!(save["resumes"]["condition"], "the model is wrapped as it was");
}

#[test]
fn what_the_script_may_explain_is_a_condition() {
    let state = "case/checkpoint-8/trainer_state.json";
    let last = "case/last.ckpt";
    for (case, save, edit, condition) in [
        (TRAINER, "case/checkpoint-8", [state, "--add", "mine=1"], "its Trainer knows mine"),
        (
            "runs/lightning",
            last,
            [last, "--", "global_step=12"],
            "the script has skipped 2 of its steps",
        ),
    ] {
        let scratch = scratch_copy(case);
        ckpt(&scratch, &[&["set", "--in-place"], &edit[..]].concat()).ok();
        assert_eq!(checked(&scratch, save)["checkpoints"][0]["resumes"]["condition"], condition);
        assert_eq!(ckpt(&scratch, &["check", save, "--strict"]).code, 1);
    }
}

#[test]
fn what_only_from_pretrained_reads_does_not_stop_a_resume() {
    let scratch = scratch_copy(TRAINER);
    let run = scratch.path().join("case");
    let model = corpus("unloadable/healthy-model/model");
    fs::remove_file(run.join("checkpoint-8/config.json")).unwrap();
    fs::copy(format!("{model}/tokenizer.json"), run.join("checkpoint-6/tokenizer.json")).unwrap();
    let edit = ["set", "checkpoint-6/tokenizer.json", "--add", "model.vocab.new=500", "--in-place"];
    ckpt(&run, &edit).ok();
    for args in [&["checkpoint-8"][..], &["checkpoint-6"], &["checkpoint-4", "--config", &model]] {
        let report = ckpt(&run, &[&["check", "--json"], args].concat()).stdout;
        let save = &serde_json::from_str::<Value>(&report).unwrap()["checkpoints"][0];
        assert_eq!(save["loads"]["verdict"], "no", "{save}");
        assert_eq!(save["resumes"]["possible"], true, "{save}");
    }
}

#[test]
fn a_save_that_has_lost_its_weights_is_not_sound() {
    let scratch = scratch_copy(TRAINER);
    fs::remove_file(scratch.path().join("case/checkpoint-8/model.safetensors")).unwrap();
    does_not_resume(&scratch, "case/checkpoint-8", "no weights");
    assert_eq!(checked(&scratch, "case")["newest_sound"], json!(["case/checkpoint-6"]));
}

#[test]
fn the_weights_may_be_in_a_subfolder() {
    let scratch = scratch_copy("runs/accelerate");
    let save = scratch.path().join("case/step_4");
    let weights = save.join("unet/diffusion_pytorch_model.safetensors");
    fs::create_dir(save.join("unet")).unwrap();
    fs::rename(save.join("model.safetensors"), &weights).unwrap();
    assert_eq!(
        ckpt(&scratch, &["check", "case", "--json"]).json()["newest_sound"][0],
        "case/step_4"
    );
    assert_eq!(ckpt(&scratch, &["case", "--json"]).json()["resume_from"], "case/step_4");
    for name in ["optimizer.bin", "scheduler.bin", "random_states_0.pkl"] {
        fs::remove_file(save.join(name)).unwrap();
    }
    fs::write(save.join("unet/config.json"), "{}").unwrap();
    ckpt(&scratch, &["check", "case/step_4"]).ok();
    cut(weights);
    assert_eq!(ckpt(&scratch, &["case", "--json"]).json()["saves"][1]["loads"], false);
}

/// A run of accelerate's, with the weights of each save in `unet/` and `unet_ema/`.
fn diffusers_run() -> tempfile::TempDir {
    let scratch = scratch_copy("runs/accelerate");
    for save in ["step_2", "step_4"].map(|name| scratch.path().join("case").join(name)) {
        for model in ["unet", "unet_ema"].map(|name| save.join(name)) {
            fs::create_dir(&model).unwrap();
            fs::write(model.join("config.json"), "{}").unwrap();
            let weights = model.join("diffusion_pytorch_model.safetensors");
            fs::copy(save.join("model.safetensors"), weights).unwrap();
        }
        fs::remove_file(save.join("model.safetensors")).unwrap();
    }
    scratch
}

#[test]
fn a_save_of_several_models_resumes_and_can_be_stripped() {
    let scratch = diffusers_run();
    let report = ckpt(&scratch, &["check", "case", "--strict", "--json"]).json();
    assert_eq!(report["newest_sound"], json!(["case/step_4"]));
    assert_eq!(ckpt(&scratch, &["case", "--json"]).json()["resume_from"], "case/step_4");
    ckpt(&scratch, &["report", "case", "-o", "report.html"]).ok();

    let before = hashes(&scratch, "case/step_2", &[]);
    let one_model = hashes(&scratch, "case/step_2/unet", &[]);
    assert_eq!(before.len(), 2 * one_model.len());
    ckpt(&scratch, &["prune", "case", "--strip-optimizer", "--yes"]).ok();
    assert!(!scratch.path().join("case/step_2/optimizer.bin").exists());
    assert_eq!(hashes(&scratch, "case/step_2", &[]), before);
}

#[test]
fn a_save_of_several_models_needs_each_of_them() {
    let scratch = diffusers_run();
    let model = scratch.path().join("case/step_4/unet_ema");
    let weights = model.join("diffusion_pytorch_model.safetensors");
    cut(&weights);
    assert_eq!(ckpt(&scratch, &["case", "--json"]).json()["resume_from"], "case/step_2");
    fs::remove_file(weights).unwrap();
    does_not_resume(&scratch, "case/step_4", "unet_ema: it has a config, and no weights");
    fs::remove_dir_all(model).unwrap();
    let said = ckpt(&scratch, &["check", "case"]).stdout;
    assert!(said.contains("it lacks unet_ema/, which step_2 has"), "{said}");
}

#[test]
fn what_was_put_into_a_save_afterwards_is_not_missed_in_the_next() {
    let scratch = scratch_copy("runs/trainer");
    let save = scratch.path().join("case/checkpoint-6");
    fs::write(save.join("eval_results.json"), "{}").unwrap();
    fs::copy(corpus("hf-and-gguf/llama/f16.gguf"), save.join("final.gguf")).unwrap();
    ckpt(&save, &["convert", ".", "../../merged/"]).ok();
    fs::rename(scratch.path().join("merged"), save.join("merged")).unwrap();
    let report = ckpt(&scratch, &["check", "case", "--strict", "--json"]).json();
    assert_eq!(report["newest_sound"][0], "case/checkpoint-8");
}

#[test]
fn verl_needs_the_critic_and_each_ranks_extra_state() {
    let scratch = scratch_copy("dcp/per-rank-dtensor-2-ranks");
    let step = scratch.path().join("global_step_20");
    let file = |model: &str, kind: &str, rank: u32| {
        step.join(format!("{model}/{kind}_world_size_2_rank_{rank}.pt"))
    };
    fs::create_dir_all(step.join("critic")).unwrap();
    fs::rename(scratch.path().join("case"), step.join("actor")).unwrap();
    for rank in 0..2 {
        for kind in ["model", "optim", "extra_state"] {
            fs::copy(file("actor", kind, rank), file("critic", kind, rank)).unwrap();
        }
    }
    assert_eq!(checked(&scratch, "global_step_20")["checkpoints"][0]["resumes"]["possible"], true);
    cut(file("critic", "model", 1));
    does_not_resume(&scratch, "global_step_20", "critic/model_world_size_2_rank_1.pt");
    fs::remove_file(file("actor", "extra_state", 0)).unwrap();
    does_not_resume(&scratch, "global_step_20", "no actor/extra_state_world_size_2_rank_0.pt");
}

#[test]
fn trainer_heeds_no_tracker() {
    let scratch = scratch_copy("runs/trainer");
    let without = ckpt(&scratch, &["case"]).ok().stdout;
    fs::write(scratch.path().join("case/latest"), "checkpoint-2").unwrap();
    assert_eq!(ckpt(&scratch, &["case"]).ok().stdout, without);
}

#[test]
fn a_run_resumes_from_the_save_that_its_tracker_names() {
    const TRACKER: &str = "latest_checkpointed_iteration.txt";
    let scratch = scratch_copy("trainers/megatron-distributed-optimizer-dp2/checkpoints");
    let run = scratch.path().join("case");
    fs::create_dir(run.join("iter_0000200")).unwrap();
    for name in files_in(run.join("iter_0000100")) {
        fs::copy(run.join("iter_0000100").join(&name), run.join("iter_0000200").join(name))
            .unwrap();
    }
    let conditional = json!(format!("{TRACKER} is changed to name it"));
    for (says, resume_from, conditions) in [
        ("100", "case/iter_0000100", [&Value::Null, &conditional]),
        ("200", "case/iter_0000200", [&Value::Null, &Value::Null]),
        ("300", "case/iter_0000200", [&conditional, &conditional]),
    ] {
        fs::write(run.join(TRACKER), says).unwrap();
        let table = ckpt(&scratch, &["info", "case", "--saves", "--json"]).json();
        assert_eq!(table["resume_from"], resume_from, "{table:#}");
        assert_eq!([0, 1].map(|at| &table["saves"][at]["condition"]), conditions);
    }

    // Newer releases go by this pickle, which has `{"step": 100}`.
    fs::write(run.join("latest_train_state.pt"), b"\x80\x02}U\x04stepKds.").unwrap();
    let table = ckpt(&scratch, &["info", "case", "--saves", "--json"]).json();
    assert_eq!(table["resume_from"], "case/iter_0000100");
    let plan = ckpt(&scratch, &["prune", "case", "--keep", "last", "--json"]).json();
    assert_eq!(plan["saves"][0]["reason"], "latest_train_state.pt names it");
}

#[test]
fn steps_that_a_gradient_scaler_skipped_are_allowed_for() {
    let scratch = scratch_copy(TRAINER);
    let save = "case/checkpoint-8";
    ckpt(&scratch, &["set", save, "state.*.step=6", "last_epoch=6", "--in-place"]).ok();
    does_not_resume(&scratch, save, "optimizer is at step 6");
    let (model, scaler) = (format!("{save}/scheduler.pt"), format!("{save}/scaler.pt"));
    ckpt(
        &scratch,
        &["set", &model, "--add", "scale=16384.0", "growth_interval=2000", "-o", &scaler],
    )
    .ok();
    ckpt(&scratch, &["check", save, "--strict"]).ok();
    ckpt(&scratch, &["set", &scaler, "scale=32768", "--in-place"]).ok();
    does_not_resume(&scratch, save, "optimizer is at step 6");
}

#[test]
fn the_engines_saves_need_their_own_files() {
    for (gone, words) in [("latest", "latest"), ("scheduler.pt", "scheduler.pt")] {
        let scratch = scratch_copy("deepspeed/trainer-stage3-dp2");
        fs::remove_file(scratch.path().join("case/checkpoint-3").join(gone)).unwrap();
        does_not_resume(&scratch, "case/checkpoint-3", words);
    }
    let scratch = scratch_copy("deepspeed/stage1-bf16-dp2-two-tags");
    let rank = "case/global_step10/bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt";
    fs::remove_file(scratch.path().join(rank)).unwrap();
    does_not_resume(&scratch, "case/global_step10", "rank");
}

#[test]
fn a_save_that_fsdp_left_sharded_is_read() {
    let scratch = scratch_copy(TRAINER);
    let save = scratch.path().join("case/checkpoint-8");
    ckpt(&save, &["convert", ".", "../../weights", "--format", "dcp"]).ok();
    fs::rename(scratch.path().join("weights"), save.join("pytorch_model_fsdp_0")).unwrap();
    ckpt(&save, &["convert", "optimizer.pt", "../../state", "--view", "stored", "--format", "dcp"])
        .ok();
    fs::rename(scratch.path().join("state"), save.join("optimizer_0")).unwrap();
    for name in ["model.safetensors", "optimizer.pt"] {
        fs::remove_file(save.join(name)).unwrap();
    }
    assert_eq!(checked(&save, ".")["checkpoints"][0]["resumes"]["possible"], true);
    let data =
        files_in(save.join("optimizer_0")).into_iter().find(|name| name.ends_with(".distcp"));
    cut(save.join("optimizer_0").join(data.unwrap()));
    does_not_resume(&save, ".", "optimizer_0");
}

#[test]
fn the_optimizer_of_fsdp_needs_the_weights_of_fsdp() {
    let scratch = scratch_copy(TRAINER);
    let save = scratch.path().join("case/checkpoint-8");
    fs::rename(save.join("optimizer.pt"), save.join("optimizer.bin")).unwrap();
    does_not_resume(&save, ".", "pytorch_model_fsdp.bin");
    ckpt(&save, &["convert", "model.safetensors", "../../weights.pt"]).ok();
    fs::rename(scratch.path().join("weights.pt"), save.join("pytorch_model_fsdp.bin")).unwrap();
    assert_eq!(checked(&save, ".")["checkpoints"][0]["resumes"]["possible"], true);
}

#[test]
fn a_warning_of_every_step_is_said_once() {
    let scratch = scratch_copy(TRAINER);
    for step in [2, 4, 6, 8] {
        fs::remove_file(scratch.path().join(format!("case/checkpoint-{step}/rng_state.pth")))
            .unwrap();
    }
    let said = ckpt(&scratch, &["check", "case"]).ok().stdout;
    assert_eq!(said.matches("no rng_state.pth").count(), 1, "{said}");
    assert!(said.contains("(and so in 3 more steps)"), "{said}");
}

#[test]
fn the_optimizers_groups_are_named_by_parameter() {
    let save = corpus("runs/trainer/checkpoint-2");
    let value = |key: &str, file: &str, view: &str| {
        ckpt(&save, &["get", file, key, "--view", view, "--json"]).json()
    };
    // Of the same shapes, and in neither the file's order nor that of the computation.
    for (name, number) in [
        ("model.layers.0.self_attn.v_proj", 3),
        ("model.layers.0.self_attn.o_proj", 4),
        ("lm_head", 8),
        ("model.layers.0.post_attention_layernorm", 10),
    ] {
        let named = value(&format!("{name}.weight.exp_avg"), ".", "optimizer");
        assert_eq!(named, value(&format!("state.{number}.exp_avg"), "optimizer.pt", "stored"));
    }
    let state = ckpt(corpus("runs/accelerate"), &["ls", "step_2", "--view", "optimizer", "--json"]);
    assert_eq!(state.json()["tensors"].as_array().unwrap().len(), 12);
}

#[test]
fn a_run_is_a_table() {
    let scratch = scratch_copy("runs");
    cut(scratch.path().join("case/trainer/checkpoint-6/optimizer.pt"));
    let table = |run: &&str| ckpt(scratch.path().join("case"), &[run]).ok().stdout;
    insta::assert_snapshot!(
        ["trainer", "accelerate", "lightning"].iter().map(table).collect::<String>()
    );
}

#[test]
fn the_best_is_the_next_best_when_it_is_damaged() {
    let scratch = scratch_copy(TRAINER);
    cut(scratch.path().join("case/checkpoint-2/model.safetensors"));
    assert_eq!(ckpt(&scratch, &["case", "--json"]).json()["best"], "case/checkpoint-4");
}

#[test]
fn a_finished_run_shows_its_model_and_its_saves() {
    let scratch = scratch_copy(TRAINER);
    write_floats(scratch.path().join("case/model.safetensors"), &[("w", &[1.0])]);
    let said = ckpt(&scratch, &["case"]).ok().stdout;
    assert!(
        said.contains("parameters") && said.contains("resume from case/checkpoint-8"),
        "{said}"
    );
    assert_eq!(ckpt(&scratch, &["case", "--json"]).json()["parameters"], 1);
    assert_eq!(ckpt(&scratch, &["case", "--saves", "--json"]).json()["saves"][3]["step"], 8);
}

#[test]
fn a_class_of_arguments_is_inert_only_if_it_is_never_called() {
    let class = b"\x80\x02ctransformers.training_args\nTrainingArguments\nq\x00";
    let uses: [(&[u8], &str); 4] = [
        (b")\x81}b.", "inert"),
        (b")R.", "unknown"),
        (b"K\x01\x85\x81.", "unknown"),
        // As the factory of a defaultdict, which calls it later.
        (b")\x81ccollections\ndefaultdict\nh\x00\x85R\x86.", "unknown"),
    ];
    let scratch = tempfile::tempdir().unwrap();
    for (rest, verdict) in uses {
        fs::write(scratch.path().join("args.pkl"), [&class[..], rest].concat()).unwrap();
        assert_eq!(checked(&scratch, "args.pkl")["checkpoints"][0]["pickles"]["verdict"], verdict);
    }
}
