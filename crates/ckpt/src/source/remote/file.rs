//! One remote file.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{Shared, ready};

use super::cache::HEAD;
use super::session::{Connection, Session, Task, wait};
use super::{FetchedRange, Service, changed, network};
use crate::error::{ErrorKind, Result};
use crate::source::{Source, lock};

/// The most that one request is for. Almost any header fits.
const MAX_REQUEST_BYTES: usize = 32 << 20;

/// A range that has arrived, or is on its way.
pub type Download = Shared<Task<Bytes>>;

pub struct RemoteFile {
    name: String,
    /// Tells its pieces from other files' in the cache.
    number: usize,
    object: Arc<RemoteObject>,
    connection: Arc<Connection>,
}

/// What requests need, which may outlive the read that started them.
struct RemoteObject {
    key: String,
    len: u64,
    /// That of the first reply.
    version: OnceLock<Option<String>>,
}

impl RemoteFile {
    /// A file whose size a listing gave.
    pub fn listed(connection: &Arc<Connection>, name: String, key: &str, len: u64) -> Self {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        Self {
            name,
            number: COUNT.fetch_add(1, Ordering::Relaxed),
            object: Arc::new(RemoteObject { key: key.to_owned(), len, version: OnceLock::new() }),
            connection: connection.clone(),
        }
    }

    /// Learns the size by fetching the start, which is about to be read anyway.
    pub fn probe(connection: &Arc<Connection>, name: String, key: &str) -> Result<Self> {
        let session = connection.session()?;
        let service = session.service.clone();
        let asked = key.to_owned();
        let FetchedRange { bytes, file_len, version } =
            session.workers.run(async move { service.fetch(&asked, 0..HEAD).await })?;
        let file = Self::listed(connection, name, key, file_len);
        file.object.version.get_or_init(|| version);
        let len = bytes.len() as u64;
        let arrived = session.workers.spawn(ready(Ok(bytes))).shared();
        lock(&session.cache).insert_head(file.number, len, arrived);
        Ok(file)
    }

    fn start(&self, session: &Session, range: Range<u64>) -> Download {
        session.workers.spawn(self.object.clone().download(session.service.clone(), range)).shared()
    }

    fn read_part(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let session = self.connection.session()?;
        let end = offset + buffer.len() as u64;
        let start = |range| self.start(&session, range);
        let pieces = lock(&session.cache).read((self.number, self.len()), offset..end, start);
        for (at, download) in pieces {
            let bytes = wait(download).inspect_err(|error| {
                // A later read deserves requests of its own.
                if error.kind() != ErrorKind::Cancelled {
                    let has_arrived = |piece: &Download| matches!(piece.peek(), Some(Ok(_)));
                    lock(&session.cache).purge(|piece| !has_arrived(piece));
                }
            })?;
            let from = offset.max(at);
            let to = end.min(at + bytes.len() as u64);
            buffer[(from - offset) as usize..(to - offset) as usize]
                .copy_from_slice(&bytes[(from - at) as usize..(to - at) as usize]);
        }
        Ok(())
    }
}

impl RemoteObject {
    async fn download(
        self: Arc<Self>,
        service: Arc<dyn Service>,
        range: Range<u64>,
    ) -> Result<Bytes> {
        // Some servers send only so much at a time.
        let mut parts = Vec::new();
        let mut at = range.start;
        while at < range.end {
            let part = match (at..range.end) == (0..self.len) {
                true => service.fetch_whole(&self.key, self.len).await,
                false => service.fetch(&self.key, at..range.end).await,
            };
            let part = part.map_err(|error| {
                // It has been listed or read, so it was there.
                if error.kind() == ErrorKind::MissingFile { changed() } else { error }
            })?;
            let first = self.version.get_or_init(|| part.version.clone());
            if part.file_len != self.len || *first != part.version {
                return Err(changed());
            }
            if part.bytes.is_empty() {
                return Err(network("the server sent none of the bytes that were asked for"));
            }
            at += part.bytes.len() as u64;
            parts.push(part.bytes);
        }
        Ok(if parts.len() == 1 { parts.remove(0) } else { parts.concat().into() })
    }
}

impl Source for RemoteFile {
    fn file(&self) -> &str {
        &self.name
    }

    fn len(&self) -> u64 {
        self.object.len
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let offsets = (offset..).step_by(MAX_REQUEST_BYTES);
        (buffer.chunks_mut(MAX_REQUEST_BYTES).zip(offsets))
            .try_for_each(|(part, offset)| self.read_part(offset, part))
            .map_err(|error| error.in_file(&self.name))
            .inspect_err(|error| self.connection.record(error))
    }

    fn is_writable(&self) -> bool {
        true
    }

    fn revision(&self) -> Option<String> {
        if self.object.version.get().is_none() && self.len() > 0 {
            self.read_at(0, &mut [0]).ok()?;
        }
        self.object.version.get()?.clone()
    }

    fn expect(&self, range: Range<u64>) {
        // If there is no session to be had, the read will say so.
        if let Ok(session) = self.connection.session() {
            let range = range.start..range.end.min(range.start + MAX_REQUEST_BYTES as u64);
            lock(&session.cache)
                .expect((self.number, self.len()), range, |range| self.start(&session, range));
        }
    }
}

/// A file on the disk that stands in for a remote one, under that one's name.
pub struct LocalCopy {
    pub name: String,
    pub version: String,
    pub file: Arc<dyn Source>,
}

impl Source for LocalCopy {
    fn file(&self) -> &str {
        &self.name
    }

    fn len(&self) -> u64 {
        self.file.len()
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.file.read_at(offset, buffer)
    }

    fn revision(&self) -> Option<String> {
        Some(self.version.clone())
    }

    fn is_writable(&self) -> bool {
        true
    }
}
