//! Each way of changing files, in tests that run on every system. `scripts/check-platforms` runs
//! them for Windows, where the calls that they come down to are all different.

mod support;

use std::fs::{self, File};
use std::time::{Duration, SystemTime};

use serde_json::json;
use support::{ckpt, corpus, files_in, hashes, read_safetensors, scratch_copy, write_floats};
use tempfile::TempDir;

const ZERO_RUN: &str = "deepspeed/stage1-bf16-dp2-two-tags";

fn with_a_model() -> TempDir {
    let scratch = tempfile::tempdir().unwrap();
    write_floats(scratch.path().join("m.safetensors"), &[("a", &[1.0; 8]), ("b", &[2.0; 8])]);
    scratch
}

#[test]
fn a_file_is_replaced_only_by_force() {
    let scratch = with_a_model();
    ckpt(&scratch, &["convert", "m.safetensors", "new/deep/out.pt", "--include", "a"]).ok();
    ckpt(&scratch, &["convert", "m.safetensors", "new/deep/out.pt"]).fails(2, &["--force"]);
    ckpt(&scratch, &["convert", "m.safetensors", "new/deep/out.pt", "--force"]).ok();
    assert_eq!(hashes(&scratch, "new/deep/out.pt", &[]), hashes(&scratch, "m.safetensors", &[]));
    assert_eq!(files_in(&scratch), ["m.safetensors", "new/deep/out.pt"]);
}

#[test]
fn a_folder_is_replaced_whole() {
    let scratch = with_a_model();
    let out = format!("out.v2{}", std::path::MAIN_SEPARATOR);
    ckpt(&scratch, &["convert", "m.safetensors", &out, "--max-shard-size", "32B"]).ok();
    assert_eq!(files_in(scratch.path().join(&out)).len(), 3);
    for _ in 0..2 {
        ckpt(&scratch, &["convert", "m.safetensors", &out, "--force"]).ok();
        assert_eq!(files_in(&scratch), ["m.safetensors", "out.v2/model.safetensors"]);
    }
    assert_eq!(hashes(&scratch, &out, &[]), hashes(&scratch, "m.safetensors", &[]));
}

#[test]
fn files_in_subfolders_are_superseded() {
    let (scratch, run) = (tempfile::tempdir().unwrap(), corpus(ZERO_RUN));
    ckpt(&scratch, &["reshard", &run, "out", "--world-size", "3"]).ok();
    ckpt(&scratch, &["reshard", &run, "out", "--world-size", "1", "--force"]).ok();
    let ranks = files_in(&scratch).into_iter().filter(|name| name.ends_with("optim_states.pt"));
    assert_eq!(ranks.count(), 1);
    assert_eq!(hashes(&scratch, "out", &[]), hashes(&scratch, &run, &[]));
}

#[test]
fn the_parts_of_a_job_make_one_folder() {
    let scratch = with_a_model();
    for part in ["1/2", "2/2"] {
        ckpt(
            &scratch,
            &["convert", "m.safetensors", "out/", "--max-shard-size=32B", "--part", part],
        )
        .ok();
    }
    assert_eq!(files_in(scratch.path().join("out")).len(), 3);
    assert_eq!(hashes(&scratch, "out", &[]), hashes(&scratch, "m.safetensors", &[]));
}

#[test]
fn an_edit_patches_a_file_or_rewrites_it() {
    let scratch = with_a_model();
    let value = |path: &str| ckpt(&scratch, &["get", path, "a[0]", "--json"]).json();
    ckpt(&scratch, &["set", "m.safetensors", "a[...]=3", "--in-place"]).ok();
    assert_eq!(value("m.safetensors"), json!(3.0));

    // A file with a second name is rewritten, while it is open as the input.
    fs::hard_link(scratch.path().join("m.safetensors"), scratch.path().join("backup")).unwrap();
    ckpt(&scratch, &["set", "m.safetensors", "a[...]=4", "--in-place"]).ok();
    assert_eq!(["m.safetensors", "backup"].map(value), [json!(4.0), json!(3.0)]);
    assert_eq!(files_in(&scratch), ["backup", "m.safetensors"]);
}

#[test]
fn a_journal_is_taken_over_only_once_its_lock_is_gone() {
    let scratch = with_a_model();
    let journal = File::create_new(scratch.path().join(".ckpt-journal")).unwrap();
    journal.lock().unwrap();
    ckpt(&scratch, &["set", "m.safetensors", "a[...]=3", "--in-place"])
        .fails(2, &["still running"]);
    ckpt(&scratch, &["set", "--recover", "."]).fails(2, &["still running"]);
    drop(journal);
    ckpt(&scratch, &["set", "m.safetensors", "a[...]=3", "--in-place"]).fails(2, &["cut short"]);
    ckpt(&scratch, &["set", "--recover", "."]).ok();
    assert_eq!(files_in(&scratch), ["m.safetensors"]);
}

#[test]
fn a_run_is_pruned() {
    let scratch = scratch_copy(ZERO_RUN);
    let mut kept = files_in(&scratch);
    let yesterday = SystemTime::now() - Duration::from_secs(24 * 3600);
    for name in &kept {
        let file = File::options().write(true).open(scratch.path().join(name)).unwrap();
        file.set_modified(yesterday).unwrap();
    }
    ckpt(&scratch, &["prune", "case", "--keep", "last", "--yes"]).ok();
    kept.retain(|name| !name.contains("global_step9"));
    assert_eq!(files_in(&scratch), kept);
}

#[test]
fn an_input_is_not_replaced_under_a_name_in_another_case() {
    let scratch = with_a_model();
    let before = read_safetensors(scratch.path().join("m.safetensors"));
    let code = if ignores_case(&scratch) { 2 } else { 0 };
    ckpt(&scratch, &["convert", "m.safetensors", "M.safetensors", "--include", "a", "--force"])
        .fails(code, &[]);
    assert_eq!(read_safetensors(scratch.path().join("m.safetensors")), before);
}

#[test]
fn two_outputs_never_become_one_file() {
    let scratch = with_a_model();
    let model = fs::read(scratch.path().join("m.safetensors")).unwrap();
    let members = [("model.safetensors", &model[..]), ("code.py", b"1"), ("Code.py", b"2")];
    let mut zip =
        rawzip::ZipArchiveWriter::new(File::create(scratch.path().join("m.zip")).unwrap());
    for (name, bytes) in members {
        let (mut entry, config) = zip.new_file(name).start().unwrap();
        let mut writer = config.wrap(&mut entry);
        std::io::Write::write_all(&mut writer, bytes).unwrap();
        let (_, descriptor) = writer.finish().unwrap();
        entry.finish(descriptor).unwrap();
    }
    zip.finish().unwrap();

    let run = ckpt(&scratch, &["convert", "m.zip", "out/", "--resume"]);
    if ignores_case(&scratch) {
        run.fails(2, &["are one name on this disk"]);
        assert_eq!(files_in(&scratch), ["m.safetensors", "m.zip"]);
    } else {
        run.ok();
        assert_eq!(
            files_in(scratch.path().join("out")),
            ["Code.py", "code.py", "model.safetensors"]
        );
    }
}

fn ignores_case(with_a_model: &TempDir) -> bool {
    with_a_model.path().join("M.SAFETENSORS").exists()
}
