//! Output whose reader may leave, as `head` does.

use std::io::{self, Write};

/// More than any listing. What goes on beyond it is a dump of values, which could take hours.
const MAX_UNREAD_BYTES: usize = 32 << 20;

/// Once the reader has left, this drops what is written. So the command does all its work, and its
/// exit code is what it would have been.
pub struct Pipe<W> {
    inner: W,
    /// How much has been dropped, if the reader has left.
    unread: Option<usize>,
}

impl<W> Pipe<W> {
    pub fn new(inner: W) -> Self {
        Self { inner, unread: None }
    }
}

fn is_closed<T>(result: &io::Result<T>) -> bool {
    result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

impl<W: Write> Write for Pipe<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.unread.is_none() {
            let written = self.inner.write(bytes);
            if !is_closed(&written) {
                return written;
            }
        }
        let unread = self.unread.get_or_insert(0);
        *unread += bytes.len();
        match *unread > MAX_UNREAD_BYTES {
            true => Err(io::ErrorKind::BrokenPipe.into()),
            false => Ok(bytes.len()),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        let flushed = self.inner.flush();
        if is_closed(&flushed) { Ok(()) } else { flushed }
    }
}
