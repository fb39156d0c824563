//! `convert --part` and `--resume`.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::support::{Run, ckpt, command, contents, files_in, scratch_copy, write_floats};

const CASE: &str = "deepspeed/stage2-bf16-dp2-aligned";
const INDEX: &str = "out/model.safetensors.index.json";

fn convert(folder: impl AsRef<Path>, to: &str, flags: &[&str]) -> Run {
    ckpt(folder, &[&["convert", "case", to, "--max-shard-size", "300B"], flags].concat())
}

#[track_caller]
fn assert_as_at_once(folder: &Path, flags: &[&str]) {
    convert(folder, "whole/", flags).ok();
    assert!(files_in(folder.join("whole")).len() > 3);
    assert_eq!(contents(folder.join("out")), contents(folder.join("whole")));
}

fn first_shard(folder: &Path) -> std::path::PathBuf {
    let shard = files_in(folder.join("out")).into_iter().find(|name| name.starts_with("model-"));
    folder.join("out").join(shard.unwrap())
}

#[test]
fn parts_make_the_same_folder_and_the_last_writes_the_index() {
    for (numbers, format) in
        [(["3/3", "1/3", "2/3"], "safetensors"), (["0/3", "1/3", "2/3"], "pytorch")]
    {
        let scratch = scratch_copy(CASE);
        for number in numbers {
            let files =
                scratch.path().join("out").exists().then(|| files_in(scratch.path().join("out")));
            assert!(!files.unwrap_or_default().iter().any(|name| name.contains("index")));
            convert(&scratch, "out/", &["--format", format, "--part", number]).ok();
        }
        assert_as_at_once(scratch.path(), &["--format", format]);
    }
}

#[test]
fn parts_can_run_side_by_side_and_outnumber_the_shards() {
    let scratch = scratch_copy(CASE);
    let start = |number: u32| {
        let part = format!("{number}/24");
        let args = ["convert", "case", "out/", "--max-shard-size", "300B", "--part", &part, "-q"];
        command(scratch.path(), &args).stdout(std::process::Stdio::null()).spawn().unwrap()
    };
    for mut part in Vec::from_iter((1..=24).map(start)) {
        assert!(part.wait().unwrap().success());
    }
    assert_as_at_once(scratch.path(), &[]);
}

#[test]
fn resuming_keeps_finished_shards_and_redoes_one_that_was_touched() {
    for is_touched in [false, true] {
        let scratch = scratch_copy(CASE);
        convert(&scratch, "out/", &["--part", "1/2"]).ok();
        let shard = first_shard(scratch.path());
        if is_touched {
            fs::write(&shard, b"cut").unwrap();
        }
        let inode = fs::metadata(&shard).unwrap().ino();
        convert(&scratch, "out/", &[]).fails(2, &["already exists", "--resume"]);
        convert(&scratch, "out/", &["--resume"]).ok();
        assert_eq!(fs::metadata(&shard).unwrap().ino() == inode, !is_touched);
        assert_as_at_once(scratch.path(), &[]);
        convert(&scratch, "out/", &["--part", "2/2"]).ok().says(&["nothing was written"]);
        let mut bytes = fs::read(&shard).unwrap();
        *bytes.last_mut().unwrap() ^= 1;
        fs::write(&shard, bytes).unwrap();
        convert(&scratch, "out/", &["--resume"]).fails(2, &["already exists"]);
    }
}

#[test]
fn resuming_refuses_other_options_and_another_source() {
    let scratch = scratch_copy(CASE);
    convert(&scratch, "out/", &["--part", "1/2", "--dtype", "bf16"]).ok();
    ckpt(&scratch, &["index", "out"]).fails(2, &["has not finished", "--resume"]);
    convert(&scratch, "out/", &["--resume", "--dtype", "f16"]).fails(2, &["--dtype has changed"]);
    let flags = ["--resume", "--dtype", "bf16"];
    convert(&scratch, "out/", &[&flags[..], &["--weights", "half"]].concat())
        .fails(2, &["--weights"]);

    let case = scratch.path().join("case");
    let rank = files_in(&case).into_iter().find(|name| name.contains("optim_states")).unwrap();
    let file = fs::File::options().write(true).open(case.join(rank)).unwrap();
    file.set_modified(std::time::UNIX_EPOCH).unwrap();
    convert(&scratch, "out/", &flags).fails(2, &["the source has changed", "optim_states"]);
    assert!(!scratch.path().join(INDEX).exists());

    convert(&scratch, "out/", &["--force"]).ok();
    assert_as_at_once(scratch.path(), &[]);
}

#[test]
fn resuming_refuses_another_step_whose_files_have_the_same_sizes_and_times() {
    let scratch = scratch_copy("deepspeed/stage1-bf16-dp2-two-tags");
    for name in files_in(&scratch) {
        let file = fs::File::options().write(true).open(scratch.path().join(name)).unwrap();
        file.set_modified(std::time::UNIX_EPOCH).unwrap();
    }
    convert(&scratch, "out/", &["--part", "1/2", "--tag", "global_step10"]).ok();
    let other = convert(&scratch, "out/", &["--part", "2/2", "--tag", "global_step9"]);
    other.fails(2, &["the source has changed"]);
    ckpt(&scratch, &["ls", "out"]).says(&["--resume"]);
}

#[test]
fn an_old_model_stays_whole_until_the_last_part() {
    let scratch = scratch_copy(CASE);
    convert(&scratch, "out/", &["--dtype", "f64"]).ok();
    let old = contents(scratch.path().join("out"));
    convert(&scratch, "out/", &["--part", "1/2"]).fails(2, &["already exists"]);
    convert(&scratch, "out/", &["--part", "1/2", "--force"]).ok();
    let mut meanwhile = contents(scratch.path().join("out"));
    meanwhile.retain(|name, _| !name.starts_with(".ckpt-resume/"));
    assert_eq!(meanwhile, old);
    convert(&scratch, "out/", &["--part", "2/2", "--force"]).ok();
    assert_as_at_once(scratch.path(), &[]);
}

#[test]
fn the_last_part_tells_of_overflows_in_the_others() {
    let scratch = tempfile::tempdir().unwrap();
    write_floats(scratch.path().join("case"), &[("a", &[1e9; 200]), ("b", &[1.0; 200])]);
    convert(&scratch, "out/", &["--dtype", "f16", "--part", "1/2"]).ok();
    let last = convert(&scratch, "out/", &["--dtype", "f16", "--part", "2/2"]);
    last.ok().says(&["200 values overflowed F16"]);
}

#[test]
fn a_checksum_holds_across_parts() {
    let scratch = scratch_copy(CASE);
    let case = scratch.path().join("case");
    let rank = files_in(&case).into_iter().find(|name| name.contains("optim_states")).unwrap();
    let weights = ckpt::open(&case).unwrap().tensors(ckpt::View::Model).unwrap().entries;
    let (mut bytes, mut first) = (fs::read(case.join(&rank)).unwrap(), [0; 16]);
    weights[0].tensor.read(0, &mut first).unwrap();
    let at = bytes.windows(16).position(|window| window == first).unwrap();
    bytes[at] ^= 1;
    fs::write(case.join(&rank), bytes).unwrap();

    let part = |number| convert(&scratch, "out/", &["--part", &format!("{number}/24")]);
    let runs = Vec::from_iter((1..=24).map(part));
    assert_eq!(runs[0].code, 0);
    assert!(runs.iter().any(|run| run.code == 2 && run.stderr.contains("CRC")));
    assert!(!scratch.path().join(INDEX).exists());
}

#[test]
fn a_ledger_of_version_1_still_resumes() {
    let scratch = tempfile::tempdir().unwrap();
    let (source, shard) = (scratch.path().join("case"), "out/model-00001-of-00002.safetensors");
    write_floats(&source, &[("a", &[1.0; 70]), ("b", &[2.0; 70])]);
    convert(&scratch, "whole/", &[]).ok();
    fs::create_dir_all(scratch.path().join("out/.ckpt-resume")).unwrap();
    fs::copy(scratch.path().join(shard.replace("out", "whole")), scratch.path().join(shard))
        .unwrap();
    for path in [source, scratch.path().join(shard)] {
        let file = fs::File::options().write(true).open(path).unwrap();
        file.set_modified(std::time::UNIX_EPOCH).unwrap();
    }
    let ledger = scratch.path().join("out/.ckpt-resume");
    fs::write(ledger.join("plan.json"), include_str!("ledger-v1/plan.json")).unwrap();
    fs::write(ledger.join("0.json"), include_str!("ledger-v1/0.json")).unwrap();
    convert(&scratch, "out/", &["--resume"]).ok().says(&["kept 1 finished file"]);
    assert_eq!(contents(scratch.path().join("out")), contents(scratch.path().join("whole")));
}

#[test]
fn the_binary_by_itself_says_where_ray_comes_from() {
    convert(scratch_copy(CASE), "out/", &["--executor", "ray"]).fails(2, &["ckpt-rs[ray]"]);
}
