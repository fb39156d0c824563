//! Opening two checkpoints with one set of flags.

use std::path::Path;

use ckpt::{Checkpoint, Error, ErrorKind, OpenOptions};

/// A flag such as `--weights` is for whichever side it suits, and must suit one.
pub fn open_both<T>(
    paths: [&Path; 2],
    options: &OpenOptions,
    open: impl Fn(&Path, &OpenOptions) -> anyhow::Result<T>,
) -> anyhow::Result<[T; 2]> {
    let plain = |path| open(path, &OpenOptions::default());
    let unsuited = |error: &anyhow::Error| {
        error.downcast_ref().map(Error::kind) == Some(ErrorKind::InvalidRequest)
    };
    match paths.map(|path| open(path, options)) {
        [Err(error), Ok(b)] if unsuited(&error) => Ok([plain(paths[0])?, b]),
        [Ok(a), Err(error)] if unsuited(&error) => Ok([a, plain(paths[1])?]),
        [a, b] => Ok([a?, b?]),
    }
}

/// Opens a further checkpoint, with those flags if they suit it.
pub fn open_suited(path: &Path, options: &OpenOptions) -> ckpt::Result<Checkpoint> {
    match options.open(path) {
        Err(error) if error.kind() == ErrorKind::InvalidRequest => ckpt::open(path),
        opened => opened,
    }
}
