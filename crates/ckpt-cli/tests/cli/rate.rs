//! `set --lr`. `tests/interop/test_runs.py` resumes the result in the real trainers.

use serde_json::json;

use crate::support::{ckpt, contents, corpus, scratch_copy};

#[test]
fn the_whole_schedule_is_scaled() {
    let scratch = scratch_copy("runs/trainer/checkpoint-4");
    ckpt(&scratch, &["set", "case", "--lr", "0.005", "--in-place"]).ok();
    let get = |key: &str| ckpt(&scratch, &["get", "case", key, "--json"]).json();
    assert_eq!(get("*.lr"), json!({"param_groups.0.lr": 0.003, "param_groups.1.lr": 0.003}));
    assert_eq!(get("param_groups.1.initial_lr"), 0.005);
    assert_eq!((get("base_lrs"), get("_last_lr")), (json!([0.005, 0.005]), json!([0.003, 0.003])));
    assert_eq!(get("learning_rate"), 0.005);
    ckpt(&scratch, &["check", "case", "--strict"]).ok();
}

#[test]
fn groups_keep_their_ratios() {
    let scratch = scratch_copy("runs/lightning");
    let save = "case/last.ckpt";
    ckpt(&scratch, &["set", save, "*.param_groups.1.initial_lr=0.0025", "--in-place"]).ok();
    ckpt(&scratch, &["set", save, "--lr", "1", "--in-place"]).ok().says(&["keep their ratios"]);
    let get = |key: &str| ckpt(&scratch, &["get", save, key, "--json"]).json();
    assert_eq!(get("optimizer_states.0.param_groups.1.initial_lr"), 0.25);
    assert_eq!(get("hyper_parameters.learning_rate"), 1.0);
}

#[test]
fn every_rank_and_the_scheduler_beside_them_change() {
    let scratch = scratch_copy("deepspeed/trainer-stage3-dp2/checkpoint-3");
    let edited = ckpt(&scratch, &["set", "case", "--lr", "0.5", "--in-place", "--json"]).json();
    assert_eq!(edited["files"].as_array().unwrap().len(), 4);
    let rates = ckpt(&scratch, &["get", "case", "*.initial_lr", "--json"]).json();
    assert!(rates.as_object().unwrap().values().all(|rate| rate == 0.5), "{rates}");
}

#[test]
fn a_rate_that_was_set_by_hand_follows_the_scheduler_again() {
    let scratch = scratch_copy("runs/trainer/checkpoint-4");
    ckpt(&scratch, &["set", "case/optimizer.pt", "--lr", "0.005", "--in-place"])
        .fails(2, &["scheduler.pt beside it"]);
    ckpt(&scratch, &["set", "case", "*.lr=0.005", "--in-place"]).ok();
    ckpt(&scratch, &["set", "case", "--lr", "0.005", "--in-place"]).ok().says(&["now follows"]);
    assert_eq!(ckpt(&scratch, &["get", "case", "param_groups.1.lr", "--json"]).json(), 0.003);
    ckpt(&scratch, &["check", "case", "--strict"]).ok();
}

#[test]
fn a_rate_that_has_decayed_past_its_scheduler_is_only_scaled() {
    let scratch = scratch_copy("runs/trainer/checkpoint-4");
    ckpt(&scratch, &["set", "case", "*.lr=0.000625", "--delete", "lr_lambdas", "--in-place"]).ok();
    ckpt(&scratch, &["set", "case", "--lr", "0.02", "--in-place"]).ok();
    assert_eq!(ckpt(&scratch, &["get", "case", "param_groups.1.lr", "--json"]).json(), 0.00125);
}

#[test]
fn other_libraries_schedulers_are_scaled_and_their_counters_are_not() {
    let scheduler = |field: &str, rate: f64| json!({"param_name": field, "base_values": [rate]});
    let timm =
        |rate: f64| json!({"base_values": [rate], "warmup_steps": [rate / 4.0], "warmup_t": 4});
    let restarts = |rate: f64| json!({"max_lr": rate, "base_lrs": [rate / 8.0], "warmup_steps": 4});
    let mmengine = |rate: f64| json!([scheduler("lr", rate), scheduler("momentum", 0.9)]);
    let states: [&dyn Fn(f64) -> serde_json::Value; 3] = [&timm, &restarts, &mmengine];
    for state in states {
        let scratch = scratch_copy("runs/lightning");
        let save = "case/last.ckpt";
        let add = format!("sched={}", state(0.01));
        ckpt(&scratch, &["set", save, "--delete", "lr_schedulers", "--add", &add, "--in-place"])
            .ok();
        let edited = ckpt(&scratch, &["set", save, "--lr", "0.5", "--in-place"]).ok();
        assert!(!edited.stderr.contains("warning"), "{}", edited.stderr);
        assert_eq!(ckpt(&scratch, &["get", save, "sched", "--json"]).json(), state(0.5));
    }
}

#[test]
fn a_rate_that_a_resume_would_not_read_is_refused() {
    for (case, rate, words) in [
        ("deepspeed/stage1-bf16-dp2-two-tags", "1e-4", "DeepSpeed config"),
        ("safetensors/transformers-sharded", "1e-4", "none of its files"),
        ("runs/trainer/checkpoint-4", "0", "above 0"),
        ("runs/trainer/checkpoint-4", "nan", "above 0"),
    ] {
        let scratch = scratch_copy(case);
        ckpt(&scratch, &["set", "case", "--lr", rate, "--in-place"]).fails(2, &[words]);
        assert!(contents(scratch.path().join("case")) == contents(corpus(case)));
    }
}

#[test]
fn a_rate_that_is_set_in_only_one_place_gets_a_warning() {
    for (save, assignment, words) in [
        ("trainer/checkpoint-4", "learning_rate=3e-4", "only a record"),
        ("trainer/checkpoint-4/training_args.bin", "learning_rate=3e-4", "only a record"),
        ("lightning/last.ckpt", "hyper_parameters.learning_rate=3e-4", "only a record"),
        ("trainer/checkpoint-4", "*.lr=3e-4", "only one step"),
    ] {
        let run = ckpt(corpus("runs"), &["set", save, assignment, "--dry-run", "--quiet"]);
        run.ok().says(&["warning", words, "--lr"]);
    }
}
