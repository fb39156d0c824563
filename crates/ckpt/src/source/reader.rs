use std::io::{self, BufReader, Read, Seek, SeekFrom};

use super::Span;

/// A span as a stream, for parsers and decoders that want one.
pub struct Reader {
    span: Span,
    position: u64,
}

impl Reader {
    pub fn new(span: Span) -> Self {
        Self { span, position: 0 }
    }

    pub fn buffered(span: Span) -> BufReader<Self> {
        let capacity = span.len().clamp(1, 64 << 10) as usize;
        BufReader::with_capacity(capacity, Self::new(span))
    }
}

impl Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.span.read_some(self.position, buffer)?;
        self.position += len as u64;
        Ok(len)
    }
}

impl Seek for Reader {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::Current(step) => self.position.checked_add_signed(step),
            SeekFrom::End(step) => self.span.len().checked_add_signed(step),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}

impl Span {
    /// Reads as `std::io` does: what there is, up to the size of `buffer`.
    pub(super) fn read_some(&self, offset: u64, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.len().saturating_sub(offset).min(buffer.len() as u64) as usize;
        if len > 0 {
            self.read_at(offset, &mut buffer[..len]).map_err(io::Error::other)?;
        }
        Ok(len)
    }
}
