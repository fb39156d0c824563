//! What holds for every command alike.

use std::collections::BTreeSet;
use std::fs;

use crate::support::{ckpt, contents, corpus, scratch_copy};

const RUN: &str = "deepspeed/stage1-bf16-dp2-two-tags";
const SHARDS: &str = "safetensors/transformers-sharded";
const TRAINER: &str = "runs/trainer";

/// A corpus case, and a line that changes the disk when it runs on a copy of that.
const WRITERS: &[(&str, &str)] = &[
    (SHARDS, "get case model.norm.weight -o w.npy"),
    #[cfg(not(feature = "no-report"))]
    (SHARDS, "report case -o page.html"),
    (RUN, "set case global_steps=900 --in-place"),
    (RUN, "set case global_steps=900 -o new/out"),
    (TRAINER, "prune case --keep last"),
    (RUN, "reshard case new/out --world-size 3"),
    (SHARDS, "index case"),
    (RUN, "convert case new/out/"),
    (RUN, "convert case new/out/ --resume"),
    (RUN, "convert case new/out/ --part 1/2"),
    (TRAINER, "merge case --last 2 -o new/out/"),
    (TRAINER, "extract-lora case/checkpoint-2 case/checkpoint-8 --rank 2 -o new/out"),
    (RUN, "zero-to-fp32 case new/out"),
];

fn words(line: &str) -> Vec<&str> {
    line.split(' ').collect()
}

#[test]
fn a_dry_run_leaves_the_disk_as_it_was() {
    for (case, line) in WRITERS {
        let scratch = scratch_copy(case);
        if line.starts_with("index") {
            fs::remove_file(scratch.path().join("case/model.safetensors.index.json")).unwrap();
        }
        // An empty folder that was left behind cannot be read as a file, and so fails too.
        let before = contents(&scratch);
        let dry = ckpt(&scratch, &words(&format!("{line} --dry-run"))).ok();
        assert!((dry.stdout + &dry.stderr).contains("would "), "{line}");
        assert!(contents(&scratch) == before, "{line} --dry-run changed the disk");

        let consent = if line.starts_with("prune") { " --yes" } else { "" };
        ckpt(&scratch, &words(&format!("{line}{consent}"))).ok();
        assert!(contents(&scratch) != before, "{line} changed nothing");
    }
}

#[test]
fn a_dry_run_refuses_to_replace_what_the_real_one_would_not() {
    for (case, line) in [
        (SHARDS, "get case model.norm.weight -o taken.npy"),
        (SHARDS, "convert case taken.npz"),
        (SHARDS, "index case"),
    ] {
        let scratch = scratch_copy(case);
        for taken in ["taken.npy", "taken.npz", "case/model.safetensors.index.json"] {
            if line.contains(taken) || line.starts_with("index") {
                fs::write(scratch.path().join(taken), "{}").unwrap();
            }
        }
        ckpt(&scratch, &words(&format!("{line} --dry-run"))).fails(2, &["--force"]);
    }
}

#[test]
fn every_command_that_writes_is_among_the_writers() {
    let help = ckpt(".", &["--help"]).ok().stdout;
    let (groups, _) = help.split_once("\nOptions:").unwrap();
    let listed = groups.lines().filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
    let writes = |name: &&str| {
        let help = ckpt(".", &["help", name]).ok().stdout;
        [" --force", " --output", " --yes", " --dry-run"].iter().any(|flag| help.contains(flag))
    };
    let writers = BTreeSet::from_iter(listed.filter(|name| !name.is_empty()).filter(writes));
    assert_eq!(writers, BTreeSet::from_iter(WRITERS.iter().map(|(_, line)| words(line)[0])));
}

#[test]
fn a_pattern_that_matches_nothing_prints_no_result_and_exits_with_1() {
    let scratch = scratch_copy(SHARDS);
    let tensors = r#"no tensor matches "x*y""#;
    let keys = r#"nothing matches "x*y""#;
    for (line, message) in [
        ("ls case x*y", tensors),
        ("stats case x*y", tensors),
        ("diff case case x*y", tensors),
        ("convert case out/ --include x*y", tensors),
        ("merge case case -o out/ --include x*y", tensors),
        ("extract-lora case case --rank 2 -o out --include x*y", tensors),
        ("get case x*y", keys),
        ("tree case x*y", keys),
        ("set case x*y=1 --in-place", keys),
        ("set case --delete x*y --in-place", keys),
    ] {
        let run = ckpt(&scratch, &words(line)).fails(1, &[message]);
        assert_eq!(run.stdout, "", "{line}");
        assert!(!run.stderr.contains("0 tensors"), "{line}");
    }
}

#[test]
fn info_says_which_kind_of_thing_its_json_is_about() {
    let info = |path: &str| ckpt(corpus(TRAINER), &["info", path, "--json"]).json();
    assert_eq!(info(".")["kind"], "run");
    assert_eq!(info("checkpoint-2")["kind"], "model");

    // Its tensors are numbered by parameter, and those numbers are no layers.
    let optimizer = info("checkpoint-2/optimizer.pt");
    assert_eq!(optimizer["kind"], "optimizer");
    assert!(optimizer["architecture"]["layers"].is_null());
    let text = ckpt(corpus(TRAINER), &["info", "checkpoint-2/optimizer.pt"]).ok().stdout;
    assert!(!text.contains("architecture") && !text.contains("parameters"), "{text}");
}
