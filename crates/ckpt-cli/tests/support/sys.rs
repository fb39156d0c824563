//! What the tests that run everywhere know of the operating system.

use std::fs;
use std::process::Command;

/// The binary, behind the emulator that `CKPT_TEST_EMULATOR` names, if it is for another processor.
pub fn binary() -> Command {
    let binary = env!("CARGO_BIN_EXE_ckpt");
    let Some(emulator) = std::env::var_os("CKPT_TEST_EMULATOR") else {
        return Command::new(binary);
    };
    let mut command = Command::new(emulator);
    command.arg(binary);
    command
}

/// Linux lists them. Elsewhere they are left.
pub fn kill_children() {
    for thread in fs::read_dir("/proc/self/task").into_iter().flatten().flatten() {
        let children = fs::read_to_string(thread.path().join("children")).unwrap_or_default();
        if !children.is_empty() {
            let _ = Command::new("sh").args(["-c", &format!("kill -KILL {children}")]).status();
        }
    }
}
