//! A progress bar, for the commands that read bulk data.

use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use ckpt::{Engine, Progress};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

use crate::console::Console;

/// Work that is done sooner than this shows no bar.
const PATIENCE: Duration = Duration::from_millis(250);
const TEMPLATE: &str =
    "{msg} {wide_bar} {decimal_bytes}/{decimal_total_bytes}  {decimal_bytes_per_sec}  {eta} left";

/// Runs `work` with a bar on stderr, if that is a terminal.
pub fn with_bar<T>(engine: Engine, console: &Console, work: impl FnOnce(&Engine) -> T) -> T {
    if console.quiet || !io::stderr().is_terminal() {
        return work(&engine);
    }
    let style =
        ProgressStyle::with_template(TEMPLATE).unwrap_or_else(|_| ProgressStyle::default_bar());
    let bar = ProgressBar::hidden().with_style(style);
    let started = Instant::now();
    let shown = bar.clone();
    let result = work(&engine.on_progress(move |Progress { task, done, total, .. }| {
        if shown.message() != task {
            shown.reset();
            shown.set_message(task);
            shown.set_length(total);
        }
        if shown.is_hidden() && started.elapsed() > PATIENCE {
            shown.set_draw_target(ProgressDrawTarget::stderr());
        }
        // Threads report out of order.
        shown.set_position(done.max(shown.position()));
    }));
    bar.finish_and_clear();
    result
}
