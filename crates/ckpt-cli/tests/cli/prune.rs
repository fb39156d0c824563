//! `prune`, and each thing that it must never remove. `crashes/pruning.rs` kills it.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use ckpt::{Engine, PruneOptions};
use serde_json::Value;
use tempfile::TempDir;

use crate::resume::cut;
use crate::support::{ckpt, contents, corpus, files_in, scratch_copy, write_floats};

const TRAINER: &str = "runs/trainer";
const HOUR: Duration = Duration::from_secs(3600);

/// A copy of a run whose job ended a day ago. Its best is checkpoint-2.
struct Copy(TempDir);

impl Copy {
    fn of(case: &str) -> Self {
        let copy = Self(scratch_copy(case));
        copy.age("", 24 * HOUR);
        copy
    }

    fn empty() -> Self {
        let copy = Self(tempfile::tempdir().unwrap());
        fs::create_dir(copy.at("")).unwrap();
        copy
    }

    fn at(&self, path: &str) -> PathBuf {
        self.0.path().join("case").join(path)
    }

    fn age(&self, folder: &str, age: Duration) {
        let time = SystemTime::now() - age;
        for name in files_in(self.at(folder)) {
            fs::File::open(self.at(folder).join(name)).unwrap().set_modified(time).unwrap();
        }
    }

    fn names(&self) -> Vec<String> {
        let name = |entry: std::io::Result<fs::DirEntry>| entry.unwrap().file_name().into_string();
        let mut names: Vec<_> = fs::read_dir(self.at("")).unwrap().flat_map(name).collect();
        names.sort();
        names
    }

    #[track_caller]
    fn prune(&self, flags: &[&str]) -> Value {
        ckpt(&self.0, &[&["prune", "case", "--yes", "--json"], flags].concat()).json()
    }

    /// Prunes all that may be, and fails unless `save` is left as it was, for this reason.
    #[track_caller]
    fn spares(&self, save: &str, reason: &str) {
        let before = contents(self.at(save));
        let plan = self.prune(&["--keep", "last"]);
        let is_it = |row: &&Value| row["path"] == format!("case/{save}");
        let row = plan["saves"].as_array().unwrap().iter().find(is_it).unwrap();
        assert!(row["reason"].as_str().is_some_and(|said| said.contains(reason)), "{plan:#}");
        assert!(contents(self.at(save)) == before);
        assert!(plan["bytes_freed"].as_u64().unwrap() > 0, "{plan:#}");
    }

    #[track_caller]
    fn refuses(&self, flags: &[&str], words: &str) {
        let before = contents(&self.0);
        ckpt(&self.0, &[&["prune", "case", "--yes"], flags].concat()).fails(2, &[words]);
        assert!(contents(&self.0) == before);
    }

    fn duplicate(&self, from: &str, to: &str) {
        fs::create_dir(self.at(to)).unwrap();
        for name in files_in(self.at(from)) {
            fs::copy(self.at(from).join(&name), self.at(to).join(&name)).unwrap();
        }
        self.age(to, 24 * HOUR);
    }
}

fn bytes_in(folder: impl AsRef<Path>) -> u64 {
    contents(folder).values().map(|bytes| bytes.len() as u64).sum()
}

#[test]
fn each_rule_keeps_its_saves_and_the_bytes_freed_are_right() {
    for (rules, steps) in [
        ("best,last", &[2, 8][..]),
        ("best", &[2, 8]),
        ("last", &[8]),
        ("last:3", &[4, 6, 8]),
        ("every:3", &[6, 8]),
        ("steps:4", &[4, 8]),
    ] {
        let run = Copy::of(TRAINER);
        let before = bytes_in(run.at(""));
        let plan = run.prune(&["--keep", rules]);
        let wanted: Vec<String> = steps.iter().map(|step| format!("checkpoint-{step}")).collect();
        assert_eq!(run.names(), wanted, "{rules}");
        assert_eq!(plan["bytes_freed"], before - bytes_in(run.at("")));
        for name in wanted {
            assert!(contents(run.at(&name)) == contents(corpus(&format!("{TRAINER}/{name}"))));
        }
    }
}

#[test]
fn nothing_changes_without_a_yes() {
    let run = Copy::of(TRAINER);
    let plan = ckpt(&run.0, &["prune", "case", "--keep", "best,last"]).ok().stdout;
    insta::assert_snapshot!(plan);
    let plan = ckpt(&run.0, &["prune", "case", "--strip-optimizer", "--json"]).json();
    assert_eq!(plan["applied"], false);
    // Only a person at a terminal can confirm.
    let piped = format!("yes | '{}' prune case --keep last", env!("CARGO_BIN_EXE_ckpt"));
    crate::support::run(std::process::Command::new("sh").args(["-c", &piped]).current_dir(&run.0))
        .ok();
    assert!(contents(run.at("")) == contents(corpus(TRAINER)));
}

#[test]
fn the_newest_that_resumes_stays_and_so_do_later_ones() {
    let run = Copy::of(TRAINER);
    fs::remove_file(run.at("checkpoint-8/optimizer.pt")).unwrap();
    cut(run.at("checkpoint-6/trainer_state.json"));
    run.age("", 24 * HOUR);
    run.spares("checkpoint-4", "the newest that resumes");
    assert_eq!(run.names(), ["checkpoint-4", "checkpoint-6", "checkpoint-8"]);
}

#[test]
fn the_newest_is_read_in_full_before_anything_hangs_on_it() {
    let run = Copy::of(TRAINER);
    ckpt(&run.0, &["set", "case/checkpoint-8", "model.norm.weight[0]=nan", "--in-place"]).ok();
    // One bit of a moment, which only its checksum shows.
    let moment = ckpt(&run.0, &["get", "case/checkpoint-6", "state.0.exp_avg[0, 0]", "--json"]);
    let moment = (moment.json().as_f64().unwrap() as f32).to_le_bytes();
    let mut bytes = fs::read(run.at("checkpoint-6/optimizer.pt")).unwrap();
    let at = bytes.windows(4).position(|window| window == moment).unwrap();
    bytes[at] ^= 1;
    fs::write(run.at("checkpoint-6/optimizer.pt"), bytes).unwrap();
    run.age("", 24 * HOUR);
    run.spares("checkpoint-4", "the newest that resumes");
}

#[test]
fn a_save_whose_weights_a_resume_would_pass_over_is_no_anchor() {
    let run = Copy::of(TRAINER);
    let weights = "case/checkpoint-8/model.safetensors";
    ckpt(&run.0, &["set", weights, "--rename", "^model=>backbone", "--in-place"]).ok();
    run.age("", 24 * HOUR);
    run.spares("checkpoint-6", "the newest that resumes");
}

#[test]
fn the_best_weights_outlast_their_config() {
    let run = Copy::of(TRAINER);
    cut(run.at("checkpoint-2/config.json"));
    run.age("", 24 * HOUR);
    run.prune(&["--keep", "best"]);
    assert_eq!(run.names(), ["checkpoint-2", "checkpoint-8"]);
}

#[test]
fn and_a_moment_that_is_nan_in_their_own_file() {
    let run = Copy::of("runs/lightning");
    let best = "epoch=1-step=4.ckpt";
    let moment = "optimizer_states.0.state.0.exp_avg_sq[...]=nan";
    ckpt(run.at(""), &["set", best, moment, "--in-place"]).ok();
    run.age("", 24 * HOUR);
    run.prune(&["--keep", "best"]);
    assert!(run.at(best).exists() && !run.at("epoch=0-step=2.ckpt").exists());
}

#[test]
fn a_run_that_was_started_inside_a_save_stays() {
    let run = Copy::of(TRAINER);
    fs::create_dir(run.at("checkpoint-4/continued")).unwrap();
    run.duplicate("checkpoint-6", "checkpoint-4/continued/checkpoint-6");
    run.spares("checkpoint-4", "other saves in it");
}

#[test]
fn saves_that_were_made_side_by_side_are_no_run() {
    let [early, late] = ["epoch=0-step=2.ckpt", "epoch=1-step=4.ckpt"];
    for saves in [
        [(early, "checkpoint_rank0.pt"), (early, "checkpoint_rank1.pt")],
        [(early, "model_0.pt"), (early, "model_1.pt")],
        [(early, "step=2-fold=2.ckpt"), (late, "step=4-fold=1.ckpt")],
    ] {
        let run = Copy::empty();
        for (from, to) in saves {
            fs::copy(corpus(&format!("runs/lightning/{from}")), run.at(to)).unwrap();
        }
        run.refuses(&["--keep", "last"], "several runs");
    }
}

#[test]
fn steps_that_start_again_in_each_epoch_are_ordered_by_the_epoch() {
    let run = Copy::empty();
    for name in ["epoch1_step300", "epoch1_step900", "epoch2_step100", "epoch2_step200"] {
        write_floats(run.at(&format!("{name}.safetensors")), &[("w", &[1.0])]);
    }
    ckpt(&run.0, &["report", "case", "-o", "run.html"]).ok();
    let merge = ["merge", "case", "--last", "2", "-o", "mean.safetensors"];
    ckpt(&run.0, &merge).ok().says(&["epoch2_step100", "epoch2_step200"]);
    run.age("", 24 * HOUR);
    run.prune(&["--keep", "last"]);
    assert_eq!(run.names(), ["epoch2_step200.safetensors"]);
}

#[test]
fn a_score_in_a_name_is_no_epoch_and_no_rank() {
    for score in ["train_loss_epoch=", "epoch_loss_", "epoch", "val_rank="] {
        let run = Copy::empty();
        let names = [(4, 9.25), (8, 3.5), (12, 1.5)]
            .map(|(step, value)| format!("step={step}-{score}{value}.safetensors"));
        names.iter().for_each(|name| write_floats(run.at(name), &[("w", &[1.0])]));
        run.age("", 24 * HOUR);
        run.prune(&["--keep", "last"]);
        assert_eq!(run.names(), names[2..]);
    }
}

fn weights_named(names: &[&str]) -> Copy {
    let run = Copy::empty();
    for name in names {
        write_floats(run.at(&format!("{name}.safetensors")), &[("w", &[1.0])]);
    }
    run.age("", 24 * HOUR);
    run
}

#[test]
fn a_score_or_a_date_is_no_step() {
    for names in [
        &["ckpt_3.21", "ckpt_1.98"][..],
        &["checkpoint_12-30-2026", "checkpoint_01-02-2027"],
        &["epoch_1.0", "epoch_2.0", "epoch_2.5"],
    ] {
        let run = weights_named(names);
        run.refuses(&["--keep", "last"], "no numbered save");
        ckpt(&run.0, &["merge", "case", "--last", "1", "-o", "mean.safetensors"]).fails(2, &[]);
    }
    for names in [["step=100.0", "step=200.0"], ["ckpt_9_85_12", "ckpt_11_88_10"]] {
        let run = weights_named(&names);
        run.prune(&["--keep", "last"]);
        assert_eq!(run.names(), [format!("{}.safetensors", names[1])]);
    }
}

#[test]
fn the_weights_that_were_written_last_stay_whatever_their_number() {
    let run = weights_named(&["ckpt_1229", "ckpt_1230", "ckpt_0102"]);
    let newest = fs::File::open(run.at("ckpt_0102.safetensors")).unwrap();
    newest.set_modified(SystemTime::now() - HOUR).unwrap();
    run.prune(&["--keep", "last"]);
    assert_eq!(run.names(), ["ckpt_0102.safetensors", "ckpt_1230.safetensors"]);
}

#[test]
fn a_setting_that_comes_back_tells_of_several_runs() {
    weights_named(&["step100_bs32", "step150_bs64", "step200_bs32", "step250_bs64"])
        .refuses(&["--keep", "last"], "several runs");
    let run = weights_named(&["step100_acc91", "step150_acc93", "step200_acc91"]);
    run.prune(&["--keep", "last"]);
    assert_eq!(run.names(), ["step200_acc91.safetensors"]);
}

#[test]
fn an_optimizer_may_have_a_word_before_its_step() {
    let run = weights_named(&["model_step1", "optimizer_step1", "model_step2", "optimizer_step2"]);
    run.prune(&["--keep", "last"]);
    assert_eq!(run.names(), ["model_step2.safetensors", "optimizer_step2.safetensors"]);
}

#[test]
fn names_that_go_against_the_recorded_steps_are_refused() {
    let run = Copy::empty();
    for (from, to) in [("epoch=0-step=2", "loss_epoch=9"), ("epoch=1-step=4", "loss_epoch=3")] {
        let [from, to] = [corpus(&format!("runs/lightning/{from}.ckpt")), format!("{to}.ckpt")];
        ckpt(run.at(""), &["set", &from, "--delete", "optimizer_states", "-o", &to]).ok();
    }
    run.refuses(&["--keep", "last"], "several runs");
}

#[test]
fn a_damaged_best_gives_way_to_the_next_best() {
    let run = Copy::of(TRAINER);
    ckpt(&run.0, &["set", "case/checkpoint-2", "model.norm.weight[0]=nan", "--in-place"]).ok();
    run.age("", 24 * HOUR);
    run.prune(&["--keep", "best"]);
    assert_eq!(run.names(), ["checkpoint-4", "checkpoint-8"]);
}

#[test]
fn a_save_that_is_being_written_stays() {
    let run = Copy::of(TRAINER);
    fs::create_dir(run.at("checkpoint-10")).unwrap();
    run.spares("checkpoint-10", "being written");

    // A job that went back to an earlier step, on another machine.
    let run = Copy::of(TRAINER);
    cut(run.at("checkpoint-4/optimizer.pt"));
    run.spares("checkpoint-4", "being written");
    run.age("checkpoint-4", HOUR);
    run.prune(&["--keep", "last"]);
    assert_eq!(run.names(), ["checkpoint-8"]);

    let run = Copy::of(TRAINER);
    run.age("checkpoint-2", HOUR);
    fs::write(run.at("checkpoint-8/eval_results.json"), "{}").unwrap();
    run.spares("checkpoint-2", "written last");

    let run = Copy::of(TRAINER);
    fs::create_dir(run.at("checkpoint-4/.ckpt-resume")).unwrap();
    fs::write(run.at("checkpoint-4/.ckpt-resume/x"), "").unwrap();
    run.age("", 24 * HOUR);
    run.spares("checkpoint-4", "has not finished");
}

#[cfg(target_os = "linux")]
#[test]
fn a_save_with_a_file_open_for_writing_stays() {
    let run = Copy::of(TRAINER);
    let _reader = fs::File::open(run.at("checkpoint-2/optimizer.pt")).unwrap();
    let _writer =
        fs::File::options().append(true).open(run.at("checkpoint-4/optimizer.pt")).unwrap();
    run.spares("checkpoint-4", "it is being written");
    assert_eq!(run.names(), ["checkpoint-4", "checkpoint-8"]);
}

#[test]
fn a_plan_is_void_once_the_run_has_changed() {
    let changes: [fn(&Copy); 3] = [
        |run| fs::write(run.at("checkpoint-6/notes.txt"), "new").unwrap(),
        |run| cut(run.at("checkpoint-8/optimizer.pt")),
        |run| {
            fs::rename(run.at("checkpoint-4"), run.0.path().join("moved")).unwrap();
            symlink("../moved", run.at("checkpoint-4")).unwrap();
        },
    ];
    for change in changes {
        let (run, engine) = (Copy::of(TRAINER), Engine::default());
        let mut options = PruneOptions::default();
        options.keep.push("last".parse().unwrap());
        let mut plan = ckpt::prune(run.at(""), &options, &engine).unwrap();
        change(&run);
        let before = contents(&run.0);
        assert!(plan.apply(&engine).unwrap_err().to_string().contains("since the plan"));
        assert!(contents(&run.0) == before);
    }
}

#[test]
fn no_link_is_followed_out_of_the_run() {
    for flags in [&["--keep", "last"][..], &["--strip-optimizer"]] {
        let run = Copy::of(TRAINER);
        let outside = run.0.path().join("outside");
        fs::create_dir(&outside).unwrap();
        for (inside, name) in
            [("checkpoint-2", "save"), ("checkpoint-4/optimizer.pt", "optimizer.pt")]
        {
            fs::rename(run.at(inside), outside.join(name)).unwrap();
            symlink(outside.join(name), run.at(inside)).unwrap();
        }
        symlink(&outside, run.at("checkpoint-6/optimizer_0")).unwrap();
        let before = contents(&outside);
        run.prune(flags);
        assert!(contents(&outside) == before);
        assert!(run.at("checkpoint-2").is_symlink());
        assert!(!run.at("checkpoint-4/optimizer.pt").is_symlink());
        assert!(!run.at("checkpoint-6/optimizer_0").is_symlink());
    }
}

#[test]
fn a_linked_file_is_not_stripped() {
    let run = Copy::of("runs/lightning");
    let (inside, outside) = (run.at("epoch=0-step=2.ckpt"), run.0.path().join("kept.ckpt"));
    fs::rename(&inside, &outside).unwrap();
    symlink(&outside, &inside).unwrap();
    run.prune(&["--strip-optimizer"]);
    let original = corpus("runs/lightning/epoch=0-step=2.ckpt");
    assert!(fs::read(outside).unwrap() == fs::read(original).unwrap());
}

#[test]
fn what_a_link_or_a_pointer_leads_to_stays() {
    let run = Copy::of(TRAINER);
    symlink("checkpoint-4", run.at("best")).unwrap();
    run.spares("checkpoint-4", "links to it");

    let run = Copy::of(TRAINER);
    fs::create_dir(run.at("final")).unwrap();
    symlink("../checkpoint-4/model.safetensors", run.at("final/model.safetensors")).unwrap();
    run.spares("checkpoint-4", "links to it");

    // The newest needs one save, and that one needs another.
    let run = Copy::of(TRAINER);
    for (from, to) in [(8, 6), (6, 2)] {
        let link = run.at(&format!("checkpoint-{from}/config.json"));
        fs::remove_file(&link).unwrap();
        symlink(format!("../checkpoint-{to}/config.json"), link).unwrap();
    }
    run.spares("checkpoint-2", "links to it");
    assert_eq!(run.names(), ["checkpoint-2", "checkpoint-6", "checkpoint-8"]);

    for (pointer, says) in
        [("latest", "checkpoint-4"), ("latest_checkpointed_iteration.txt", "4\n")]
    {
        let run = Copy::of(TRAINER);
        fs::write(run.at(pointer), says).unwrap();
        run.spares("checkpoint-4", "names it");
    }
}

#[test]
fn a_save_that_lacks_state_does_not_replace_one_that_has_it() {
    let run = Copy::of("runs/accelerate");
    run.duplicate("step_2", "step_1");
    fs::remove_file(run.at("step_4/scheduler.bin")).unwrap();
    run.spares("step_2", "step_4 may be unfinished: it lacks scheduler.bin");
}

#[test]
fn nor_does_one_that_ends_in_zeros() {
    for is_all_blank in [false, true] {
        let run = Copy::of(TRAINER);
        let weights = run.at("checkpoint-8/model.safetensors");
        let mut bytes = fs::read(&weights).unwrap();
        let header_end = 8 + u64::from_le_bytes(*bytes.first_chunk().unwrap()) as usize;
        let start = if is_all_blank { header_end } else { bytes.len() / 2 };
        bytes[start..].fill(0);
        fs::write(weights, bytes).unwrap();
        run.spares("checkpoint-6", "nothing but zeros");
    }
}

#[test]
fn only_the_runs_own_saves_are_touched() {
    let run = Copy::of(TRAINER);
    run.duplicate("checkpoint-4", "checkpoint-4-backup");
    for folder in ["eval_step_2", "eval_step_4", "2024", "runs"] {
        fs::create_dir(run.at(folder)).unwrap();
        fs::write(run.at(folder).join("results.txt"), "0.9").unwrap();
    }
    write_floats(run.at("model.safetensors"), &[("w", &[1.0])]);
    let mut wanted = run.names();
    wanted.retain(|name| !["checkpoint-2", "checkpoint-4", "checkpoint-6"].contains(&&**name));
    run.prune(&["--keep", "last"]);
    assert_eq!(run.names(), wanted);
}

#[test]
fn doubt_is_a_refusal() {
    let run = Copy::of(TRAINER);
    run.refuses(&[], "--keep");
    run.refuses(&["--keep", "newest"], "not one of");
    run.refuses(&["--keep", "last:0"], "not one of");
    run.refuses(&["--keep", "last,steps:5"], "would keep nothing");
    Copy::of("runs/accelerate").refuses(&["--keep", "best,last"], "none is known to be best");
    Copy::of("safetensors/transformers-sharded").refuses(&["--keep", "last"], "not a folder of");
    Copy::of("runs/trainer/checkpoint-2").refuses(&["--keep", "last"], "not a folder of");
    ckpt(&run.0, &["prune", "s3://bucket/run", "--keep", "last", "--yes"])
        .fails(2, &["never removed"]);

    for (from, to) in
        [("2", "seed1_step2"), ("4", "seed1_step4"), ("6", "seed2_step6"), ("8", "seed2_step8")]
    {
        fs::rename(run.at(&format!("checkpoint-{from}")), run.at(to)).unwrap();
    }
    run.refuses(&["--keep", "last"], "several runs");

    let run = Copy::of(TRAINER);
    fs::rename(run.at("checkpoint-2"), run.at("checkpoint-20")).unwrap();
    run.refuses(&["--keep", "last"], "several runs");

    let run = Copy::of(TRAINER);
    run.names().iter().for_each(|save| cut(run.at(save).join("model.safetensors")));
    run.refuses(&["--keep", "last"], "whole weights");

    let models = Copy::empty();
    for name in ["fold_1.safetensors", "fold_2.safetensors"] {
        write_floats(models.at(name), &[("w", &[1.0])]);
    }
    models.refuses(&["--keep", "last"], "not a folder of");
}

#[test]
fn stripping_leaves_the_weights_and_a_sound_run() {
    for (case, stripped, whole) in [
        (TRAINER, "checkpoint-4", "checkpoint-8"),
        ("runs/accelerate", "step_2", "step_4"),
        ("runs/lightning", "epoch=1-step=4.ckpt", "epoch=4-step=10.ckpt"),
    ] {
        let run = Copy::of(case);
        let before = bytes_in(run.at(""));
        let plan = run.prune(&["--strip-optimizer"]);
        assert_eq!(plan["bytes_freed"], before - bytes_in(run.at("")), "{case}");
        let original = corpus(&format!("{case}/{stripped}"));
        ckpt(run.at(""), &["diff", stripped, &original, "--no-metadata"]).ok();
        ckpt(run.at(""), &["ls", stripped, "--view", "optimizer"]).fails(2, &["no optimizer"]);
        let report = ckpt(&run.0, &["check", "case", "--strict", "--json"]).json();
        assert_eq!(report["newest_sound"][0], format!("case/{whole}"));
        assert_eq!(run.prune(&["--strip-optimizer"])["bytes_freed"], 0);
    }
}

#[test]
fn ranks_that_hold_the_weights_are_not_stripped() {
    let case = "deepspeed/stage1-bf16-dp2-two-tags";
    let run = Copy::of(case);
    run.prune(&["--strip-optimizer"]);
    assert!(contents(run.at("")) == contents(corpus(case)));
    run.prune(&["--keep", "last"]);
    assert!(!run.at("global_step9").exists());
    ckpt(&run.0, &["check", "case"]).ok();
}

#[test]
fn a_step_of_several_files_goes_as_one() {
    let run = Copy::empty();
    for name in ["model_1", "optimizer_1", "model_2", "optimizer_2", "model_3"] {
        write_floats(run.at(&format!("{name}.safetensors")), &[("w", &[1.0])]);
    }
    run.prune(&["--keep", "last"]);
    assert_eq!(
        run.names(),
        ["model_2", "model_3", "optimizer_2"].map(|it| format!("{it}.safetensors"))
    );
}

#[test]
fn a_file_with_another_name_frees_nothing() {
    let run = Copy::of(TRAINER);
    let (shared, before) = (run.at("checkpoint-2/optimizer.pt"), bytes_in(run.at("")));
    let size = fs::metadata(&shared).unwrap().len();
    fs::hard_link(shared, run.0.path().join("elsewhere")).unwrap();
    let plan = run.prune(&["--keep", "last"]);
    assert_eq!(plan["bytes_freed"], before - bytes_in(run.at("")) - size);
}

#[test]
fn one_process_prunes_a_run_at_a_time() {
    let run = Copy::of(TRAINER);
    let other = fs::File::open(run.at("")).unwrap();
    other.lock().unwrap();
    run.refuses(&["--keep", "last"], "another process");
}
