//! Making a test that hangs fail.

use std::io::Write;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;

/// Far more than any one command takes on a busy machine.
const PATIENCE: Duration = Duration::from_secs(300);

thread_local! {
    static SIGNS_OF_LIFE: Sender<()> = watch();
}

/// Says that this thread's test is getting on. From now until the thread ends, it must do so again
/// and again, or the test binary fails.
pub fn feed() {
    SIGNS_OF_LIFE.with(|signs| signs.send(()).unwrap());
}

fn watch() -> Sender<()> {
    let (sender, signs) = mpsc::channel();
    let test = std::thread::current().name().unwrap_or("a test").to_owned();
    std::thread::spawn(move || {
        let silence = std::iter::repeat_with(|| signs.recv_timeout(PATIENCE)).find_map(Result::err);
        if silence == Some(RecvTimeoutError::Timeout) {
            // Not `eprintln!`, whose text the harness would keep back.
            let _ = writeln!(std::io::stderr(), "{test} has hung for {PATIENCE:?}");
            super::sys::kill_children();
            std::process::exit(101);
        }
    });
    sender
}
