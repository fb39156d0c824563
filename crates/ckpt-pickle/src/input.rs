//! Reads that are checked against the bytes left before anything is allocated.

use std::io::{BufRead, Read, Seek};

use crate::{Error, Payload};

pub struct Input<R> {
    reader: R,
    position: u64,
    len: u64,
    defer_over: u64,
    limit: u64,
    /// What is left of `limit`.
    allowed: u64,
}

impl<R: BufRead + Seek> Input<R> {
    pub fn new(reader: R, len: u64, defer_over: u64, limit: u64) -> Self {
        Self { reader, position: 0, len, defer_over, limit, allowed: limit }
    }

    pub fn position(&self) -> u64 {
        self.position
    }

    pub fn left(&self) -> u64 {
        self.len - self.position
    }

    fn claim(&mut self, needed: u64) -> Result<(), Error> {
        if needed > self.left() {
            return Err(Error::Truncated { offset: self.position, needed, left: self.left() });
        }
        self.position += needed;
        Ok(())
    }

    fn spend(&mut self, bytes: u64) -> Result<(), Error> {
        let Some(allowed) = self.allowed.checked_sub(bytes) else {
            return Err(Error::TooLarge { limit: self.limit });
        };
        self.allowed = allowed;
        Ok(())
    }

    #[inline]
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], Error> {
        self.claim(N as u64)?;
        self.spend(N as u64)?;
        let mut bytes = [0; N];
        self.reader.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    /// A little-endian unsigned integer of `N` bytes.
    #[inline]
    pub fn unsigned<const N: usize>(&mut self) -> Result<u64, Error> {
        let mut wide = [0; 8];
        wide[..N].copy_from_slice(&self.array::<N>()?);
        Ok(u64::from_le_bytes(wide))
    }

    fn bytes(&mut self, len: u64) -> Result<Box<[u8]>, Error> {
        self.claim(len)?;
        self.spend(len)?;
        let mut bytes = vec![0; len as usize];
        self.reader.read_exact(&mut bytes)?;
        Ok(bytes.into())
    }

    /// A length of `N` bytes, then that many bytes.
    pub fn counted<const N: usize>(&mut self) -> Result<Box<[u8]>, Error> {
        let len = self.unsigned::<N>()?;
        self.bytes(len)
    }

    /// As [`Self::counted`], but a long run is stepped over.
    pub fn payload<const N: usize>(&mut self) -> Result<Payload, Error> {
        let len = self.unsigned::<N>()?;
        if len <= self.defer_over {
            return self.bytes(len).map(Payload::Inline);
        }
        let offset = self.position;
        self.claim(len)?;
        self.reader.seek_relative(len as i64)?;
        Ok(Payload::Deferred { offset, len })
    }

    /// The bytes up to a newline, which is consumed and left out.
    pub fn line(&mut self) -> Result<Vec<u8>, Error> {
        let mut line = Vec::new();
        let left = self.left().min(self.allowed.saturating_add(1));
        self.position += (&mut self.reader).take(left).read_until(b'\n', &mut line)? as u64;
        self.spend(line.len() as u64)?;
        match line.pop() {
            Some(b'\n') => Ok(line),
            _ => Err(Error::Truncated { offset: self.position, needed: 1, left: 0 }),
        }
    }
}
