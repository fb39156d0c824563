//! Commands under the limits that a shell or a scheduler sets.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::support::{Run, ckpt, contents, corpus, files_in, run, write_floats};

/// Runs ckpt with the words of `line`, in a shell that has first run `limit`.
fn under(limit: &str, folder: &Path, line: &str) -> Run {
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("{limit} && exec \"$@\""), "sh", env!("CARGO_BIN_EXE_ckpt")]);
    run(shell.args(line.split(' ')).current_dir(folder))
}

#[test]
fn hundreds_of_files_need_few_descriptors() {
    let scratch = tempfile::tempdir().unwrap();
    let names: Vec<String> = (0..200).map(|number| format!("layers.{number}.w")).collect();
    let tensors: Vec<(&str, &[f32])> = names.iter().map(|name| (&**name, &[1.0][..])).collect();
    write_floats(scratch.path().join("one"), &tensors);
    fs::create_dir(scratch.path().join("run")).unwrap();
    for line in [
        "convert one run/checkpoint-1/ --max-shard-size 4B",
        "convert run/checkpoint-1 run/checkpoint-2/ --max-shard-size 4B --format pytorch --resume",
        "convert run/checkpoint-2 run/checkpoint-1/ --max-shard-size 4B --force",
        "convert run/checkpoint-1 split/m.gguf --max-shard-size 4B",
        "set run/checkpoint-1 *.w=2 -o run/checkpoint-3/",
        "set run/checkpoint-2 *.w=3 --in-place",
        "set split --rename layers=>blk --in-place",
        "index run/checkpoint-3 --force",
        "ls split --sha256",
        "get run/checkpoint-2 *.w",
        "stats run/checkpoint-1 --threads 64",
        "diff run/checkpoint-1 run/checkpoint-2 --atol 9 --no-metadata",
        "check run",
        "report run -o run.html",
        &format!("reshard {} ranks --world-size 100", corpus("deepspeed/stage2-bf16-dp2-aligned")),
        "reshard ranks fewer --world-size 70",
        "convert fewer model.pt",
    ] {
        let run = under("ulimit -n 48", scratch.path(), line);
        assert!(run.code == 0 && !(run.stdout + &run.stderr).contains("open files"), "{line}");
    }
}

#[test]
fn a_limit_on_the_size_of_files_leaves_nothing_behind() {
    let scratch = tempfile::tempdir().unwrap();
    write_floats(scratch.path().join("m.safetensors"), &[("w", &[1.0; 9000])]);
    ckpt(&scratch, &["convert", "m.safetensors", "out/"]).ok();
    let before = contents(&scratch);
    for line in [
        "convert m.safetensors new/",
        "convert m.safetensors out/ --force --dtype f16",
        "get m.safetensors w -o w.npy",
        "report m.safetensors -o m.html",
        "set m.safetensors w[0]=2 -o copy.safetensors",
        "set m.safetensors w[0]=2 w[-1]=2 --in-place",
    ] {
        under("ulimit -f 4", scratch.path(), line).fails(2, &["too large"]);
        assert!(contents(&scratch) == before, "{line}: {:?}", files_in(&scratch));
    }
}
