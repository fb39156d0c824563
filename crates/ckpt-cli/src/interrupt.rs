//! Ctrl-C, for the commands that write.

use std::io;

use ckpt::Engine;

/// Makes Ctrl-C cancel the engine's work instead of killing the process, so that partial output
/// is removed. A second one kills it after all.
pub fn interruptible(engine: Engine) -> io::Result<Engine> {
    Ok(engine.cancel_on(ckpt::signals::catch_interrupts()?))
}
