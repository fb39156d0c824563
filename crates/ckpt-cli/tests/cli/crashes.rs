//! Commands that are stopped at every call that changes the disk. Here, an edit in place.

mod pruning;
mod replacing;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;

use crate::support::{Run, ckpt, command, contents, scratch_copy, write_floats};

static FAULTS: LazyLock<PathBuf> = LazyLock::new(|| {
    let library =
        Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("faults-{}.so", std::process::id()));
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cli/faults.c");
    let mut compile = Command::new("cc");
    assert!(
        compile
            .args(["-shared", "-fPIC", "-o"])
            .args([&library, &source])
            .arg("-ldl")
            .status()
            .unwrap()
            .success()
    );
    library
});

const ZERO: &str = "deepspeed/stage2-fp16-dp3-frozen-tied";
/// Every rank's pickle grows, and a weight is overwritten in two precisions.
const ZERO_EDIT: &[&str] =
    &["set", "case", "*.state.*.step=2600", "embed.weight[0]=1", "--in-place"];
const SHARDS: &str = "safetensors/transformers-sharded";
/// One shard is patched, and another and the index are replaced.
const SHARDS_EDIT: &[&str] =
    &["set", "case", "model.embed_tokens.weight[0]=1", "--delete", "model.norm", "--in-place"];

fn faulty(scratch: &Path, args: &[&str], fault: &str, at: usize) -> Command {
    let mut command = command(scratch, args);
    if !args.contains(&"--recover") && args[0] != "index" {
        command.args(["--threads", "1"]);
    }
    command
        .env("LD_PRELOAD", &*FAULTS)
        .env("FAULT", fault)
        .env("FAULT_AT", at.to_string())
        .env("FAULT_LOG", "log");
    command
}

/// Runs `args` with a fault. Returns the call that met it and whether the command said it had
/// succeeded, or `None` if the command makes fewer calls.
fn stopped(scratch: &Path, args: &[&str], fault: &str, at: usize) -> Option<(String, bool)> {
    let succeeded = faulty(scratch, args, fault, at).output().unwrap().status.success();
    let call = fs::read_to_string(scratch.join("log")).ok()?;
    fs::remove_file(scratch.join("log")).unwrap();
    Some((call, succeeded))
}

/// A command that has been suspended at one of its calls.
struct Suspended(Child);

impl Suspended {
    /// `None` if the command makes fewer calls, and so has run to its end.
    fn at(scratch: &Path, args: &[&str], at: usize) -> Option<(Self, String)> {
        Self::start(scratch, faulty(scratch, args, "stop", at))
    }

    fn start(scratch: &Path, mut command: Command) -> Option<(Self, String)> {
        let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let stat = format!("/proc/{}/stat", child.id());
        while !fs::read_to_string(&stat).unwrap().contains(") T ") {
            if child.try_wait().unwrap().is_some() {
                return None;
            }
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        let call = fs::read_to_string(scratch.join("log")).unwrap();
        fs::remove_file(scratch.join("log")).unwrap();
        Some((Self(child), call))
    }

    fn signal(&self, name: &str) {
        let kill = format!("kill -{name} {}", self.0.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }

    fn resume(mut self) -> Run {
        self.signal("CONT");
        let stderr = std::io::read_to_string(self.0.stderr.take().unwrap()).unwrap();
        Run { code: self.0.wait().unwrap().code().unwrap_or(-1), stdout: String::new(), stderr }
    }
}

/// A test that fails must leave no process behind.
impl Drop for Suspended {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

type State = BTreeMap<String, Vec<u8>>;

fn old_and_new(case: &str, edit: &[&str]) -> [State; 2] {
    let scratch = scratch_copy(case);
    let old = contents(&scratch);
    ckpt(&scratch, edit).ok();
    [old, contents(&scratch)]
}

fn is_all_or_none(case: &str, edit: &[&str], fault: &str, calls: &[&str]) {
    let states = old_and_new(case, edit);
    let (mut met, mut left) = (BTreeSet::new(), BTreeSet::new());
    for at in 1.. {
        let scratch = scratch_copy(case);
        let Some((call, succeeded)) = stopped(scratch.path(), edit, fault, at) else { break };
        if !states.contains(&contents(&scratch)) {
            assert!(!succeeded);
            ckpt(&scratch, &["ls", "case"]).fails(2, &[".ckpt-journal", "ckpt set --recover"]);
            let cut_short = contents(&scratch);
            let planned =
                ckpt(&scratch, &["set", "case", "--recover", "--json", "--dry-run"]).json();
            assert!(contents(&scratch) == cut_short, "a dry run recovered, after call {at}");
            assert_eq!(ckpt(&scratch, &["set", "case", "--recover", "--json"]).json(), planned);
        }
        let state = states.iter().position(|state| *state == contents(&scratch));
        assert!(
            state.is_some_and(|state| state == 1 || !succeeded),
            "after {fault} at {call}, call {at}"
        );
        met.insert(call);
        left.extend(state);
    }
    assert_eq!(
        (Vec::from_iter(met), left.len()),
        (calls.iter().map(|call| call.to_string()).collect(), 2)
    );
}

#[test]
fn patches_survive_a_kill() {
    is_all_or_none(ZERO, ZERO_EDIT, "kill", &["sync", "truncate", "unlink", "write"]);
}

#[test]
fn patches_survive_a_full_disk() {
    is_all_or_none(ZERO, ZERO_EDIT, "full", &["sync", "truncate", "unlink", "write"]);
}

#[test]
fn replacements_survive_a_kill() {
    is_all_or_none(SHARDS, SHARDS_EDIT, "kill", &["rename", "sync", "truncate", "unlink", "write"]);
}

#[test]
fn replacements_survive_a_full_disk() {
    is_all_or_none(SHARDS, SHARDS_EDIT, "full", &["rename", "sync", "truncate", "unlink", "write"]);
}

/// A scratch copy of the ZeRO case in which the edit was killed when it had changed two files.
fn half_edited() -> tempfile::TempDir {
    let old = contents(scratch_copy(ZERO));
    let changed = |scratch: &tempfile::TempDir| {
        contents(scratch)
            .iter()
            .filter(|(name, bytes)| old.get(*name).is_some_and(|old| old != *bytes))
            .count()
    };
    let killed = |at| {
        let scratch = scratch_copy(ZERO);
        stopped(scratch.path(), ZERO_EDIT, "kill", at).map(|_| scratch)
    };
    (1..).map_while(killed).find(|scratch| changed(scratch) == 2).unwrap()
}

#[test]
fn a_recovery_survives_a_kill() {
    let (scratch, recover) = (half_edited(), ["set", "case", "--recover"]);
    assert!(
        (1..).take_while(|&at| stopped(scratch.path(), &recover, "kill", at).is_some()).count() > 8
    );
    assert!(contents(&scratch) == contents(scratch_copy(ZERO)));
}

#[test]
fn every_way_of_opening_the_files_meets_the_journal() {
    let scratch = half_edited();
    let file = "case/global_step3/mp_rank_00_model_states.pt";
    for args in [
        &["case"][..],
        &["tree", "case/global_step3"],
        &["convert", file, "out.pt"],
        &["set", file, "iteration=1", "--in-place"],
    ] {
        ckpt(&scratch, args).fails(2, &["cut short", "ckpt set --recover"]);
    }
    assert!(ckpt(&scratch, &["set", file, "--recover"]).ok().stdout.contains("old state"));
}

#[test]
fn recovery_leaves_a_file_that_was_saved_anew_alone() {
    let scratch = half_edited();
    let [first, second] = [0, 1].map(|rank| {
        scratch
            .path()
            .join(format!("case/global_step3/zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"))
    });
    fs::copy(second, first).unwrap();
    let before = contents(&scratch);
    ckpt(&scratch, &["set", "case", "--recover"]).fails(2, &["no longer the file"]);
    assert!(contents(&scratch) == before);
}

#[test]
fn a_second_edit_cannot_start_while_one_runs() {
    let (scratch, [_, new]) = (scratch_copy(ZERO), old_and_new(ZERO, ZERO_EDIT));
    let (first, _) = Suspended::at(scratch.path(), ZERO_EDIT, 3).unwrap();
    let others =
        [&["set", "case", "global_steps=9", "--in-place"][..], &["set", "case", "--recover"]]
            .map(|args| ckpt(&scratch, args));
    first.resume().ok();
    others.into_iter().for_each(|other| drop(other.fails(2, &["still running"])));
    assert!(contents(&scratch) == new);
}

#[test]
fn recovery_leaves_a_file_that_was_saved_anew() {
    let edit = ["set", "m.safetensors", "--delete", "a", "--in-place"];
    let scratch = (1..).find_map(|at| {
        let scratch = tempfile::tempdir().unwrap();
        write_floats(scratch.path().join("m.safetensors"), &[("a", &[1.0]), ("b", &[2.0])]);
        let (call, _) = stopped(scratch.path(), &edit, "kill", at).unwrap();
        (call == "rename").then_some(scratch)
    });
    let scratch = scratch.unwrap();
    write_floats(scratch.path().join("m.safetensors"), &[("a", &[3.0]), ("b", &[4.0])]);
    let saved = contents(&scratch);
    ckpt(&scratch, &["set", "m.safetensors", "--recover"]).fails(2, &["no longer the file"]);
    assert_eq!(contents(&scratch), saved);
}

#[test]
fn an_edit_leaves_a_file_that_a_trainer_rewrites_while_it_syncs() {
    let shard = |scratch: &Path, number: u32| {
        scratch.join(format!("case/model-0000{number}-of-00002.safetensors"))
    };
    let patches = ["set", "case", "a[0]=9", "b[0]=9", "--in-place"];
    let patches_and_replaces = ["set", "case", "a[0]=9", "--delete", "c", "--in-place"];
    for edit in [&patches[..], &patches_and_replaces] {
        let mut refusals = 0;
        for at in 1.. {
            let scratch = tempfile::tempdir().unwrap();
            fs::create_dir(scratch.path().join("case")).unwrap();
            let [first, second] = [1, 2].map(|number| shard(scratch.path(), number));
            write_floats(&first, &[("a", &[1.0, 2.0])]);
            write_floats(&second, &[("b", &[3.0, 4.0]), ("c", &[5.0])]);
            let Some((editing, call)) = Suspended::at(scratch.path(), edit, at) else { break };
            if call != "sync" {
                continue;
            }
            // It differs only where the edit writes, so no sample of the rest tells them apart.
            write_floats(&second, &[("b", &[7.0, 4.0]), ("c", &[5.0])]);
            let saved = fs::read(&second).unwrap();
            let run = editing.resume();
            assert_eq!(fs::read(&second).unwrap(), saved, "call {at}");
            let a = crate::support::read_floats(&first)["a"].1[0];
            assert_eq!((a, contents(&scratch).len()), (if run.code == 0 { 9.0 } else { 1.0 }, 2));
            refusals += usize::from(run.code == 2);
        }
        assert!(refusals >= 4);
    }
}
