//! Compressed bytes as sources: a record or a chunk of a known length, and a whole file.

mod file;
mod frames;
mod gzip;
mod inflate;
mod spill;

use std::io::{self, Read};

use flate2::bufread::{DeflateDecoder, ZlibDecoder};

pub use self::file::{decompressed, require_modest_expansion};
pub use self::inflate::Inflater;
pub use self::spill::Spill;
use super::{Reader, Span};
use crate::error::{Error, ErrorKind, Result};

#[derive(Clone, Copy, PartialEq)]
pub enum Codec {
    Deflate,
    Zlib,
    Gzip,
    Zstd,
}

impl Codec {
    /// What a file that starts with `head` is compressed with.
    pub fn of(head: &[u8]) -> Option<Self> {
        match head {
            [0x1f, 0x8b, 8, ..] => Some(Self::Gzip),
            // pzstd starts with a skippable frame. The other fifteen magics of those can start a pickle.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50, 0x2a, 0x4d, 0x18, ..] => Some(Self::Zstd),
            _ => None,
        }
    }

    /// All that `body` stands for, or its first `limit` bytes.
    pub fn decode(self, body: &Span, limit: u64) -> Result<Vec<u8>> {
        let mut stream = Stream::new(self, body)?;
        let mut bytes = Vec::new();
        (&mut stream.decoder).take(limit).read_to_end(&mut bytes).map_err(|it| self.explain(it))?;
        Ok(bytes)
    }

    fn explain(self, error: io::Error) -> Error {
        let name = match self {
            Self::Deflate => "a compressed record",
            Self::Zlib => "its zlib stream",
            Self::Gzip => "its gzip stream",
            Self::Zstd => "its zstd stream",
        };
        error.downcast().unwrap_or_else(|error| match error.kind() {
            // A zip archive that is cut short has lost its directory, and never gets here.
            io::ErrorKind::UnexpectedEof if self != Self::Deflate => {
                Error::truncated(format!("{name} ends too soon"))
            }
            // The zstd crate gives only the text of the library's error.
            _ if error.to_string().contains("too much memory") => {
                Error::unsupported(format!("{name} needs a window over the limit of 128 MiB"))
                    .with_help("unpack it first, with `zstd -d --long=31`")
            }
            _ => Error::damaged(format!("{name} is corrupt: {error}")),
        })
    }
}

/// A decoder, which only goes forward.
struct Stream {
    codec: Codec,
    decoder: Box<dyn Read + Send>,
    position: u64,
}

impl Stream {
    fn new(codec: Codec, body: &Span) -> Result<Self> {
        let input = Reader::buffered(body.clone());
        let decoder: Box<dyn Read + Send> = match codec {
            Codec::Deflate => Box::new(DeflateDecoder::new(input)),
            Codec::Zlib => Box::new(ZlibDecoder::new(input)),
            Codec::Gzip => Box::new(gzip::GzipMembers::new(input)),
            #[cfg(feature = "zstd")]
            Codec::Zstd => Box::new(zstd::Decoder::with_buffer(input).map_err(Error::io)?),
            #[cfg(not(feature = "zstd"))]
            Codec::Zstd => {
                return Err(Error::unsupported("this build of ckpt does not read zstd")
                    .with_help("build ckpt with the feature `zstd`"));
            }
        };
        Ok(Self { codec, decoder, position: 0 })
    }

    /// Passes over `len` bytes, or as many as are left.
    fn skip(&mut self, len: u64) -> Result<()> {
        let skipped = io::copy(&mut (&mut self.decoder).take(len), &mut io::sink());
        self.position += skipped.map_err(|error| self.codec.explain(error))?;
        Ok(())
    }

    /// Fills `buffer`, unless the stream ends first, and returns how much of it is filled.
    fn read(&mut self, buffer: &mut [u8]) -> Result<usize> {
        let mut filled = 0;
        while filled < buffer.len() {
            match self.decoder.read(&mut buffer[filled..]).map_err(|it| self.codec.explain(it))? {
                0 => break,
                len => filled += len,
            }
        }
        self.position += filled as u64;
        Ok(filled)
    }

    /// `offset` must not lie behind.
    fn read_at(&mut self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.skip(offset - self.position)?;
        self.read(buffer)?;
        if self.position < offset + buffer.len() as u64 {
            return Err(self.wrong_length(format!("it ends after {} bytes", self.position)));
        }
        Ok(())
    }

    /// Goes to the end, where the checksum is, and fails unless that is after `len` bytes.
    fn finish(&mut self, len: u64) -> Result<()> {
        self.skip(len - self.position + 1)?;
        if self.position != len {
            return Err(self.wrong_length(format!("it does not hold exactly {len} bytes")));
        }
        Ok(())
    }

    fn wrong_length(&self, detail: String) -> Error {
        self.codec.explain(io::Error::other(detail))
    }
}

fn spill_error(error: io::Error) -> Error {
    Error::new(ErrorKind::Io, format!("cannot inflate to a temporary file: {error}"))
        .with_help("set TMPDIR to a folder with enough room")
}
