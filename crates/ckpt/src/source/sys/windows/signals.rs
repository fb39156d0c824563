//! The console's events that would end the process with its output half written.
//!
//! Only a program may catch them, so the library itself calls none of this.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use signal_hook::consts::{SIGBREAK, SIGINT};
use signal_hook::flag;

/// A flag that Ctrl-C and Ctrl-Break set. A second Ctrl-C ends the process after all.
pub fn catch_interrupts() -> io::Result<Arc<AtomicBool>> {
    let interrupted = Arc::new(AtomicBool::new(false));
    flag::register_conditional_default(SIGINT, interrupted.clone())?;
    set_on_either_key(interrupted)
}

/// A flag that every request to end sets, for a program that must first restore the terminal.
pub fn catch_endings() -> io::Result<Arc<AtomicBool>> {
    set_on_either_key(Arc::default())
}

/// A console has no job control, so this returns at once.
pub fn suspend() -> io::Result<()> {
    Ok(())
}

/// A process has no limit on the size of its files here.
pub fn survive_size_limit() -> io::Result<()> {
    Ok(())
}

fn set_on_either_key(is_set: Arc<AtomicBool>) -> io::Result<Arc<AtomicBool>> {
    for signal in [SIGINT, SIGBREAK] {
        flag::register(signal, is_set.clone())?;
    }
    Ok(is_set)
}
