//! The members of a gzip file as one stream.

use std::io::{self, BufRead, Read};

use flate2::bufread::GzDecoder;

/// As flate2's `MultiGzDecoder`, but it ends where zeros follow a member, as `gzip` does. bsdtar pads
/// what it writes to a pipe so.
pub struct GzipMembers<R>(Option<GzDecoder<R>>);

impl<R: BufRead> GzipMembers<R> {
    pub fn new(input: R) -> Self {
        Self(Some(GzDecoder::new(input)))
    }
}

impl<R: BufRead> Read for GzipMembers<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(member) = &mut self.0 {
            let len = member.read(buffer)?;
            if len > 0 || buffer.is_empty() {
                return Ok(len);
            }
            self.0 = match member.get_mut().fill_buf()? {
                [] | [0, ..] => None,
                _ => self.0.take().map(|member| GzDecoder::new(member.into_inner())),
            };
        }
        Ok(0)
    }
}
