//! The warning that a server has made the command wait.

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use super::escape::escaped;
use super::style;

/// Runs on the network's threads, while the thread that has the console waits for them.
pub fn warn(message: &str, _: Duration) {
    // A progress bar may be on this line, and draws itself again on the next.
    if io::stderr().is_terminal() {
        let _ = io::stderr().write_all(b"\r\x1b[K");
    }
    let line = format!("{0}warning: {0:#}{1}\n", style::WARNING, escaped(message));
    let _ = anstream::stderr().write_all(line.as_bytes());
}
