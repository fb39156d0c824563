//! Every command that replaces files: killed, short of room, with renames failing, and run twice.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Stdio;

use tempfile::TempDir;

use super::{State, Suspended, stopped};
use crate::support::{ckpt, command, contents, files_in, scratch_copy, write_floats};

/// A command that replaces what earlier ones have put in `out`.
struct Case {
    /// A corpus case to have in `case`.
    corpus: Option<&'static str>,
    earlier: &'static [&'static str],
    command: &'static str,
    /// What loaders start from. With one of these there, all else must be.
    entries: &'static [&'static str],
}

const OLD_SHARDS: &str = "convert old out/ --max-shard-size 16B";
const SHARDS: Case = Case {
    corpus: None,
    earlier: &[OLD_SHARDS],
    command: "convert new out/ --max-shard-size 16B --force",
    entries: &["model.safetensors", "model.safetensors.index.json"],
};
const SHARDS_BY_ONE_FILE: Case = Case { command: "convert new out/ --force", ..SHARDS };
const ONE_FILE_BY_SHARDS: Case = Case { earlier: &["convert old out/"], ..SHARDS };
const WEIGHTS_ALONE: Case = Case {
    earlier: &["convert old/model.safetensors out/model.safetensors"],
    command: "set new/model.safetensors a[0]=7 -o out/ --force",
    ..SHARDS
};
const ONE_FILE: Case =
    Case { command: "convert new out/model.safetensors --force", ..WEIGHTS_ALONE };
const RESUMED: Case =
    Case { command: "convert new out/ --max-shard-size 16B --force --resume", ..SHARDS };
const LAST_PART: Case = Case {
    earlier: &[OLD_SHARDS, "convert new out/ --max-shard-size 16B --force --part 1/2"],
    command: "convert new out/ --max-shard-size 16B --force --part 2/2",
    ..SHARDS
};
const SPLIT_GGUF: Case = Case {
    corpus: None,
    earlier: &["convert old out/m.gguf --max-shard-size 16B"],
    command: "convert new out/m.gguf --max-shard-size 16B --force",
    entries: &["m-00001-of-00002.gguf"],
};
const PIPELINE: Case = Case {
    corpus: Some("safetensors/diffusers-pipeline"),
    earlier: &["convert case out/"],
    command: "convert case out/ --dtype bf16 --force",
    entries: &["model_index.json"],
};
const EDITED_COPY: Case = Case {
    earlier: &[OLD_SHARDS, "convert new sharded/ --max-shard-size 16B"],
    command: "set sharded a[0]=7 -o out/ --force",
    ..SHARDS
};
const RESHARDED: Case = Case {
    corpus: Some("deepspeed/stage2-bf16-dp2-aligned"),
    earlier: &["reshard case out --world-size 3"],
    command: "reshard case out --world-size 1 --force",
    entries: &["latest"],
};
const NPY: Case = Case {
    corpus: None,
    earlier: &["get old a -o out/a.npy"],
    command: "get new a -o out/a.npy --force",
    entries: &["a.npy"],
};
const REPORT: Case = Case {
    corpus: None,
    earlier: &["convert old out/", "report old -o out/r.html"],
    command: "report new -o out/r.html --force",
    entries: &["r.html"],
};

fn words(line: &str) -> Vec<&str> {
    line.split(' ').collect()
}

fn save(folder: &Path, value: f32) {
    fs::create_dir_all(folder).unwrap();
    write_floats(folder.join("model.safetensors"), &[("a", &[value; 4]), ("b", &[-value; 4])]);
    fs::write(folder.join("config.json"), format!("{{\"value\": {value}}}")).unwrap();
}

/// What a loader can see in `out`.
fn visible(scratch: &TempDir) -> State {
    let out = scratch.path().join("out");
    let is_visible = |name: &String| !name.contains(".ckpt-") && out.join(name).is_file();
    let read = |name: String| (name.clone(), fs::read(out.join(name)).unwrap());
    files_in(&out).into_iter().filter(is_visible).map(read).collect()
}

/// A scratch folder as it is before the case's command, which can be had again and again.
struct Bench(TempDir);

impl Bench {
    fn of(case: &Case) -> Self {
        let scratch = case.corpus.map_or_else(|| tempfile::tempdir().unwrap(), scratch_copy);
        for (name, value) in [("old", 1.0), ("new", 2.0), ("other", 3.0)] {
            save(&scratch.path().join(name), value);
        }
        for line in case.earlier {
            ckpt(&scratch, &words(line)).ok();
        }
        if scratch.path().join("out").exists() {
            fs::rename(scratch.path().join("out"), scratch.path().join("before")).unwrap();
        }
        Self(scratch)
    }

    fn fresh(&self) -> &TempDir {
        let [before, out] = ["before", "out"].map(|name| self.0.path().join(name));
        let _ = fs::remove_dir_all(&out);
        for name in if before.exists() { files_in(&before) } else { Vec::new() } {
            fs::create_dir_all(out.join(&name).parent().unwrap()).unwrap();
            // With its time, which a ledger's receipts state.
            fs::copy(before.join(&name), out.join(&name)).unwrap();
            let time = fs::metadata(before.join(&name)).unwrap().modified().unwrap();
            fs::File::open(out.join(&name)).unwrap().set_modified(time).unwrap();
        }
        &self.0
    }

    fn after(&self, line: &str) -> State {
        ckpt(self.fresh(), &words(line)).ok();
        contents(self.0.path().join("out"))
    }
}

fn is_all_or_none(bench: &Bench, case: &Case) {
    let args = words(case.command);
    let states = [visible(bench.fresh()), bench.after(case.command)];
    assert!(states[0] != states[1]);
    let is_resumable = args.contains(&"--resume") || args.contains(&"--part");
    for fault in ["kill", "full", "renames"] {
        for at in 1.. {
            let scratch = bench.fresh();
            let Some((call, succeeded)) = stopped(scratch.path(), &args, fault, at) else {
                assert!(at > 1);
                break;
            };
            let (found, moment) = (visible(scratch), format!("{fault} at {call}, call {at}"));
            let is_part_of = |state: &State| found.iter().all(|(k, v)| state.get(k) == Some(v));
            assert!(states.iter().any(is_part_of), "a mix after {moment}");
            assert!(!succeeded || found == states[1], "false success after {moment}");
            assert!(succeeded || fault != "renames" || found == states[0], "lost after {moment}");
            if !states.contains(&found) {
                assert_eq!(fault, "kill", "no model after {moment}");
                assert!(!case.entries.iter().any(|name| found.contains_key(*name)), "{moment}");
                ckpt(scratch, &["ls", "out"]).fails(2, &["cut short", "ckpt set --recover"]);
                let check = ckpt(scratch, &["check", "out"]);
                assert!(check.code != 0 && (check.stdout + &check.stderr).contains("--recover"));
            }
            if is_resumable {
                ckpt(scratch, &args).ok();
                assert!(visible(scratch) == states[1], "resumed after {moment}");
            } else if scratch.path().join("out/.ckpt-journal").exists() {
                ckpt(scratch, &["set", "out", "--recover"]).ok();
                assert!(states.contains(&visible(scratch)), "recovered after {moment}");
            }
            let left = files_in(scratch.path().join("out"));
            assert!(
                !left.iter().any(|name| name.contains(".ckpt-old") || name.contains("journal"))
            );
        }
    }
}

macro_rules! sweeps {
    ($($name:ident: $case:expr,)*) => {$(
        #[test]
        fn $name() {
            is_all_or_none(&Bench::of(&$case), &$case);
        }
    )*};
}

sweeps! {
    shards: SHARDS,
    shards_by_one_file: SHARDS_BY_ONE_FILE,
    one_file_by_shards: ONE_FILE_BY_SHARDS,
    weights_alone_in_a_folder: WEIGHTS_ALONE,
    one_file: ONE_FILE,
    a_resumable_conversion: RESUMED,
    the_last_part: LAST_PART,
    a_split_gguf: SPLIT_GGUF,
    a_pipeline: PIPELINE,
    an_edited_copy: EDITED_COPY,
    a_resharded_save: RESHARDED,
    an_npy: NPY,
    a_report: REPORT,
}

#[test]
fn an_index() {
    let case = Case { command: "index out --force", ..SHARDS };
    let bench = Bench::of(&case);
    fs::write(bench.0.path().join("before/model.safetensors.index.json"), "{").unwrap();
    is_all_or_none(&bench, &case);
}

/// Runs `second` at each call of the case's command. Both must succeed, and one's output be left.
fn can_run_beside(case: &Case, second: &str) {
    let bench = Bench::of(case);
    let states = [bench.after(case.command), bench.after(second)];
    for at in 1.. {
        let scratch = bench.fresh();
        let Some((first, _)) = Suspended::at(scratch.path(), &words(case.command), at) else {
            break;
        };
        let mut other = command(scratch.path(), &words(second));
        let mut other = other.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        // With the journal there, it waits for the first.
        if !scratch.path().join("out/.ckpt-journal").exists() {
            other.wait().unwrap();
        }
        let (first, other) = (first.resume(), other.wait_with_output().unwrap());
        assert!(first.code == 0 && other.status.success(), "call {at}: {first:?} {other:?}");
        assert!(states.contains(&contents(scratch.path().join("out"))), "call {at}");
    }
}

#[test]
fn two_conversions_at_once_leave_one_model() {
    can_run_beside(&SHARDS, "convert other out/ --max-shard-size 16B --force");
    can_run_beside(&SHARDS, "convert other out/ --force");
    can_run_beside(&Case { earlier: &[], ..SHARDS }, "convert other out/ --force");
}

#[test]
fn a_resumable_conversion_and_a_plain_one_leave_one_model() {
    can_run_beside(&RESUMED, "convert other out/ --max-shard-size 16B --force");
}

#[test]
fn identical_resumable_runs_both_succeed() {
    let command = "convert new out/ --max-shard-size 16B --resume";
    can_run_beside(&Case { earlier: &[], command, ..SHARDS }, command);
    can_run_beside(&RESUMED, RESUMED.command);
    let command = "convert new out/model.safetensors --resume";
    can_run_beside(&Case { earlier: &[], command, ..SHARDS }, command);
}

/// Kills the command when one new file has its name.
fn half_replaced(bench: &Bench, case: &Case) {
    let (old, args) = (visible(bench.fresh()), words(case.command));
    let has_a_new_file = |at| {
        stopped(bench.fresh().path(), &args, "kill", at).unwrap();
        visible(&bench.0).iter().any(|(name, bytes)| old.get(name) != Some(bytes))
    };
    assert!((1..).any(has_a_new_file));
}

#[test]
fn the_recovery_of_a_replacement_survives_a_kill() {
    let (bench, recover) = (Bench::of(&SHARDS), ["set", "out", "--recover"]);
    let old = visible(bench.fresh());
    half_replaced(&bench, &SHARDS);
    assert!((1..).map_while(|at| stopped(bench.0.path(), &recover, "kill", at)).count() > 3);
    assert!(contents(bench.0.path().join("out")) == old);
}

#[test]
fn a_file_that_is_away_leads_to_the_journal_and_the_next_run_settles_it() {
    let bench = Bench::of(&SPLIT_GGUF);
    let new = bench.after(SPLIT_GGUF.command);
    half_replaced(&bench, &SPLIT_GGUF);
    ckpt(&bench.0, &["ls", "out/m-00001-of-00002.gguf"]).fails(2, &["ckpt set --recover"]);
    ckpt(&bench.0, &words(SPLIT_GGUF.command)).ok();
    assert!(contents(bench.0.path().join("out")) == new);
}

#[test]
fn recovery_leaves_a_model_that_was_saved_anew() {
    let bench = Bench::of(&SHARDS);
    half_replaced(&bench, &SHARDS);
    save(&bench.0.path().join("out"), 5.0);
    let saved = contents(&bench.0);
    ckpt(&bench.0, &["set", "out", "--recover"]).fails(2, &["no longer the file"]);
    assert!(contents(&bench.0) == saved);
}

#[test]
fn a_journal_of_version_2_is_recovered_and_stays_in_its_folder() {
    let journal = include_str!("journal-v2");
    let scratch = tempfile::tempdir().unwrap();
    let out = scratch.path().join("out");
    fs::create_dir(&out).unwrap();
    let files = [(".ckpt-old-0000000000000007-0", "old"), (".ckpt-old-0000000000000007-1", "gone")];
    for (name, text) in files.into_iter().chain([("a", "new"), ("../a", "new")]) {
        fs::write(out.join(name), text).unwrap();
    }
    fs::write(out.join(".ckpt-journal"), journal.replace(r#""path":"a""#, r#""path":"../a""#))
        .unwrap();
    ckpt(&scratch, &["set", "out", "--recover"]).fails(2, &["outside its folder"]);
    fs::write(out.join(".ckpt-journal"), journal).unwrap();
    ckpt(&scratch, &["set", "out", "--recover"]).ok();
    let expected = [("a", "new"), ("out/a", "old"), ("out/b", "gone")];
    assert_eq!(contents(&scratch), expected.map(|(name, text)| (name.into(), text.into())).into());
}

#[test]
fn a_ledger_that_ckpt_0_1_0_was_finishing_still_finishes() {
    let bench = Bench::of(&LAST_PART);
    let new = bench.after(LAST_PART.command);
    let out = bench.fresh().path().join("out");
    fs::rename(out.join(".ckpt-resume/plan.json"), out.join(".ckpt-resume/finishing.json"))
        .unwrap();
    fs::remove_file(out.join("model.safetensors.index.json")).unwrap();
    let first = files_in(&out).into_iter().find(|name| name.ends_with("resume/1")).unwrap();
    fs::rename(out.join(first), out.join("model-00001-of-00002.safetensors")).unwrap();
    ckpt(&bench.0, &["ls", "out"]).fails(2, &["--resume"]);
    ckpt(&bench.0, &words(RESUMED.command)).ok();
    assert!(contents(out) == new);
}

#[test]
fn a_source_that_is_replaced_or_rewritten_is_noticed() {
    for case in [SHARDS, RESUMED, ONE_FILE] {
        for is_renamed in [true, false] {
            let bench = Bench::of(&case);
            let (scratch, args) = (bench.fresh(), words(case.command));
            let mut calls = (1..).map(|at| Suspended::at(bench.fresh().path(), &args, at).unwrap());
            let (converting, _) = calls.find(|(_, call)| call == "sync").unwrap();
            let old = visible(scratch);
            let [source, next] =
                ["new", "other"].map(|name| scratch.path().join(name).join("model.safetensors"));
            match is_renamed {
                true => fs::rename(next, source).unwrap(),
                false => drop(fs::copy(next, source).unwrap()),
            }
            converting.resume().fails(2, &["new/model.safetensors", "changed"]);
            assert!(visible(scratch) == old);
        }
    }
}

#[test]
fn a_part_of_a_model_may_not_shadow_it() {
    for format in ["safetensors", "pytorch"] {
        let bench = Bench::of(&Case { earlier: &[], ..SHARDS });
        ckpt(&bench.0, &words(&format!("{OLD_SHARDS} --format {format}"))).ok();
        let old = visible(&bench.0);
        ckpt(&bench.0, &words("convert out out/model.safetensors --include a --force"))
            .fails(2, &["in place of the input"]);
        assert!(visible(&bench.0) == old);
        ckpt(&bench.0, &words("convert out out/model.safetensors --dtype f16"))
            .ok()
            .says(&["in place of the input"]);
    }
}

#[test]
fn a_name_may_be_long_or_not_utf_8() {
    let bench = Bench::of(&Case { earlier: &[], ..SHARDS });
    let run = |line: &str, name: &[u8]| {
        let name = OsStr::from_bytes(name);
        let args = line.split(' ').map(|word| if word == "NAME" { name } else { word.as_ref() });
        let output = command(bench.0.path(), &[]).args(args).output().unwrap();
        assert!(output.status.success(), "{line}: {output:?}");
    };
    let has = |name: &[u8]| bench.0.path().join(OsStr::from_bytes(name)).is_file();
    let long = [&[b'x'; 243][..], b".safetensors"].concat();
    for name in [&long[..], b"caf\xe9.safetensors"] {
        run("convert old NAME --resume", name);
        run("convert new NAME --force", name);
        run("set old/model.safetensors a[0]=4 -o NAME --force", name);
        run("set NAME --delete b --in-place", name);
        run("report old -o NAME --force", name);
        assert!(has(name));
    }
    run("get old a -o NAME", b"caf\xe9.npy");
    for _ in 0..2 {
        run("convert old NAME --max-shard-size 16B --force", b"caf\xe9.gguf");
        run("convert old NAME --max-shard-size 16B --force", b"caf\xe9/");
    }
    run("ls NAME", b"caf\xe9-00001-of-00002.gguf");
    assert!(has(b"caf\xe9-00002-of-00002.gguf") && has(b"caf\xe9/config.json"));
}

#[test]
fn a_hang_up_cleans_up_unless_it_is_ignored() {
    let (bench, args) = (Bench::of(&SHARDS), words(SHARDS.command));
    let (old, new) = (contents(bench.0.path().join("before")), bench.after(SHARDS.command));
    for (disposition, code, state) in
        [("--default-signal=HUP", 130, old), ("--ignore-signal=HUP", 0, new)]
    {
        let scratch = bench.fresh().path();
        let ckpt = super::faulty(scratch, &args, "stop", 1);
        let mut env = std::process::Command::new("env");
        env.arg(disposition).arg(ckpt.get_program()).args(ckpt.get_args()).current_dir(scratch);
        env.envs(ckpt.get_envs().filter_map(|(name, value)| Some((name, value?))));
        let (converting, _) = Suspended::start(scratch, env).unwrap();
        converting.signal("HUP");
        assert_eq!(converting.resume().code, code);
        assert!(contents(scratch.join("out")) == state);
    }
}
