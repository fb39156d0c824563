//! The signals that would end the process with its output half written.
//!
//! Only a program may catch them, so the library itself calls none of this.

use std::io::{self, IsTerminal};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use rustix::process::{Signal, kill_current_process_group};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGXFSZ};
use signal_hook::flag;

/// A flag that Ctrl-C, `kill` and a hang-up set. A second Ctrl-C ends the process after all.
pub fn catch_interrupts() -> io::Result<Arc<AtomicBool>> {
    let interrupted = Arc::new(AtomicBool::new(false));
    flag::register_conditional_default(SIGINT, interrupted.clone())?;
    let hang_up = (!is_under_nohup()).then_some(SIGHUP);
    for signal in [SIGINT, SIGTERM].into_iter().chain(hang_up) {
        flag::register(signal, interrupted.clone())?;
    }
    Ok(interrupted)
}

/// A flag that every request to end sets, for a program that must first restore the terminal.
pub fn catch_endings() -> io::Result<Arc<AtomicBool>> {
    let is_over = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM, SIGHUP, SIGQUIT] {
        flag::register(signal, is_over.clone())?;
    }
    Ok(is_over)
}

/// Stops, as after Ctrl-Z, and returns when the shell lets it go on.
pub fn suspend() -> io::Result<()> {
    // The shell takes the terminal back only when a wrapper, such as a script, has stopped too.
    Ok(kill_current_process_group(Signal::TSTP)?)
}

/// Makes a write past `ulimit -f` fail as one to a full disk does.
pub fn survive_size_limit() -> io::Result<()> {
    flag::register(SIGXFSZ, Arc::default()).map(drop)
}

/// Only Linux tells safe code which signals are ignored. Elsewhere, the sign of nohup is that no
/// stream is a terminal.
fn is_under_nohup() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    match ignored.and_then(|mask| u128::from_str_radix(mask.trim(), 16).ok()) {
        Some(mask) => mask >> (SIGHUP - 1) & 1 == 1,
        None => {
            !(io::stdin().is_terminal() || io::stdout().is_terminal() || io::stderr().is_terminal())
        }
    }
}
