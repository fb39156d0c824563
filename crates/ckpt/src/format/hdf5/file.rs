//! The superblock, and reads of metadata that are held to a limit.

use std::sync::atomic::{AtomicU64, Ordering};

use super::checksum::is_lookup3;
use crate::error::{Error, Result};
use crate::source::Span;

pub const MAGIC: &[u8] = b"\x89HDF\r\n\x1a\n";
/// Structures may point at each other in circles, so all reads of them together may take this
/// much, plus [`READS_PER_BYTE`] for each byte of the file.
const READ_ALLOWANCE: u64 = 4 << 20;
const READS_PER_BYTE: u64 = 8;
/// What a read counts as beyond its length, so that there cannot be very many small ones.
const READ_COST: u64 = 64;
const MAX_STRUCTURE_BYTES: u64 = 256 << 20;

pub struct Hdf5 {
    pub bytes: Span,
    /// Where the superblock is. Addresses count from there.
    base: u64,
    pub address_width: u64,
    pub length_width: u64,
    allowance: AtomicU64,
}

pub struct Superblock {
    pub version: u8,
    pub root: u64,
    /// How long the file was when it was closed.
    pub file_len: u64,
}

/// Where the superblock is: at the start, or after a user block of 512 bytes, 1,024 and so on.
pub fn find_superblock(file: &Span) -> Option<u64> {
    let places = [0].into_iter().chain((9..40).map(|power| 1 << power));
    places.take_while(|&at| at < file.len()).find(|&at| {
        file.tail(at).and_then(|rest| rest.head(MAGIC.len())).is_ok_and(|head| head == MAGIC)
    })
}

impl Hdf5 {
    pub fn open(bytes: &Span) -> Result<(Self, Superblock)> {
        let base = find_superblock(bytes).ok_or_else(|| malformed("superblock"))?;
        let head = bytes.slice(base, 16)?.to_vec()?;
        let (version, address_width, length_width) = match head[8] {
            version @ (0 | 1) => (version, head[13], head[14]),
            version @ (2 | 3) => (version, head[9], head[10]),
            other => return Err(unknown("superblock", other)),
        };
        if ![address_width, length_width].iter().all(|width| matches!(width, 2 | 4 | 8)) {
            return Err(malformed("superblock"));
        }
        let allowance = bytes.len().saturating_mul(READS_PER_BYTE).saturating_add(READ_ALLOWANCE);
        let file = Self {
            bytes: bytes.clone(),
            base,
            address_width: address_width.into(),
            length_width: length_width.into(),
            allowance: allowance.into(),
        };
        let superblock = file.superblock(version)?;
        Ok((file, superblock))
    }

    fn superblock(&self, version: u8) -> Result<Superblock> {
        let width = self.address_width;
        let (mut fields, before_root) = match version {
            0 | 1 => {
                let len = 5 * width + self.length_width;
                let fields = self.read(24 + 4 * u64::from(version), len, "superblock")?;
                (fields, width + self.length_width)
            }
            _ => {
                let mut fields = self.read_summed(0, 12 + 4 * width, "superblock")?;
                fields.skip(12)?;
                (fields, 0)
            }
        };
        let stated_base = fields.number(width)?;
        fields.skip(width)?;
        let end = fields.number(width)?;
        fields.skip(before_root)?;
        let file_len = end.saturating_sub(stated_base).saturating_add(self.base);
        Ok(Superblock { version, root: fields.number(width)?, file_len })
    }

    /// The bytes at an address, unread.
    pub fn span(&self, address: u64, len: u64) -> Result<Span> {
        self.bytes.slice(self.base.saturating_add(address), len)
    }

    /// Values that were found among the metadata.
    pub fn in_memory(&self, bytes: &[u8]) -> Span {
        Span::memory(&self.bytes.file().into(), bytes)
    }

    /// Counts `len` bytes against the limit.
    pub fn spend(&self, len: u64) -> Result<()> {
        let rest = |left: u64| Some(left.saturating_sub(len.saturating_add(READ_COST)));
        match self.allowance.fetch_update(Ordering::Relaxed, Ordering::Relaxed, rest) {
            Ok(left) if left > len => Ok(()),
            _ => Err(Error::unsupported(format!(
                "its metadata unfolds to more than the limit of {READS_PER_BYTE} times its size"
            ))),
        }
    }

    /// Reads a structure. `what` names it in errors.
    pub fn read(&self, address: u64, len: u64, what: &'static str) -> Result<Structure> {
        if len > MAX_STRUCTURE_BYTES {
            return Err(malformed(what));
        }
        let span = self.span(address, len)?;
        self.spend(len)?;
        Ok(self.fields(span.to_vec()?, what))
    }

    /// As [`Self::read`], for one whose `len` bytes are followed by their checksum.
    pub fn read_summed(&self, address: u64, len: u64, what: &'static str) -> Result<Structure> {
        let mut fields = self.read(address, len.saturating_add(4), what)?;
        let saved = fields.bytes.split_off(len as usize);
        if !<[u8; 4]>::try_from(saved).is_ok_and(|saved| is_lookup3(saved, &fields.bytes)) {
            return Err(Error::damaged(format!("the {what} at {address} fails its checksum")));
        }
        Ok(fields)
    }

    pub fn fields(&self, bytes: Vec<u8>, what: &'static str) -> Structure {
        let address_width = self.address_width;
        let length_width = self.length_width;
        Structure { bytes, position: 0, address_width, length_width, what }
    }
}

/// One structure in memory, taken field by field.
#[derive(Clone)]
pub struct Structure {
    bytes: Vec<u8>,
    position: usize,
    address_width: u64,
    length_width: u64,
    what: &'static str,
}

impl Structure {
    pub fn rest(&self) -> &[u8] {
        &self.bytes[self.position..]
    }

    pub fn left(&self) -> u64 {
        self.rest().len() as u64
    }

    pub fn take(&mut self, len: u64) -> Result<&[u8]> {
        if len > self.left() {
            return Err(self.malformed());
        }
        self.position += len as usize;
        Ok(&self.bytes[self.position - len as usize..self.position])
    }

    pub fn skip(&mut self, len: u64) -> Result<()> {
        self.take(len).map(drop)
    }

    /// The next `len` bytes, as a structure of their own.
    pub fn part(&mut self, len: u64) -> Result<Self> {
        let bytes = self.take(len)?.to_vec();
        Ok(Self { bytes, position: 0, ..*self })
    }

    /// A little-endian number of `width` bytes.
    pub fn number(&mut self, width: u64) -> Result<u64> {
        Ok(self.take(width)?.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    pub fn byte(&mut self) -> Result<u8> {
        Ok(self.take(1)?[0])
    }

    pub fn length(&mut self) -> Result<u64> {
        self.number(self.length_width)
    }

    /// An address, or `None` for the one of all ones, which leads nowhere.
    pub fn address(&mut self) -> Result<Option<u64>> {
        let undefined = u64::MAX >> (64 - 8 * self.address_width);
        Ok(Some(self.number(self.address_width)?).filter(|&address| address != undefined))
    }

    pub fn required_address(&mut self) -> Result<u64> {
        self.address()?.ok_or_else(|| self.malformed())
    }

    /// Passes over the four letters that the structure must start with.
    pub fn signed(mut self, signature: &[u8; 4]) -> Result<Self> {
        if self.take(4)? == signature { Ok(self) } else { Err(self.malformed()) }
    }

    pub fn malformed(&self) -> Error {
        malformed(self.what)
    }
}

/// The text up to the first zero byte.
pub fn text(bytes: &[u8]) -> String {
    let end = memchr::memchr(0, bytes).unwrap_or(bytes.len());
    String::from_utf8_lossy(&bytes[..end]).into_owned()
}

/// How many bytes a field has that must hold numbers up to `most`.
pub fn width_for(most: u64) -> u64 {
    u64::from(most.max(1).ilog2()) / 8 + 1
}

pub fn malformed(what: &str) -> Error {
    Error::damaged(format!("its HDF5 {what} is malformed"))
}

pub fn unknown(what: &str, version: u8) -> Error {
    Error::unsupported(format!("version {version} of HDF5's {what} is not read"))
}
