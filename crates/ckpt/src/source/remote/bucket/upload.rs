//! Output to a bucket, of which nothing appears until all of it has been sent.
//!
//! Each file is a multipart upload, which nobody sees until [`Uploads::commit`] completes it.
//! Dropping them instead aborts them, since a bucket keeps and bills unfinished parts for ever.

use std::collections::VecDeque;
use std::mem;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use object_store::multipart::PartId;
use object_store::{MultipartId, ObjectStoreExt};

use super::{Bucket, Objects, parse};
use crate::error::{Error, ErrorKind, Result};
use crate::source::interrupt::Watch;
use crate::source::remote::path_of;
use crate::source::remote::session::{Task, Workers, wait};
use crate::source::url;
use crate::wording::text;

/// S3 wants at least 5 MiB, and at most this many.
const MIN_PART_BYTES: u64 = 8 << 20;
const MAX_PARTS: u64 = 10_000;
const MAX_BYTES_IN_FLIGHT: u64 = 48 << 20;

/// Files on their way into one folder of a bucket.
pub struct Uploads {
    root: String,
    folder: String,
    bucket: Arc<Bucket>,
    /// The files that have been started and not completed.
    files: VecDeque<Upload>,
    sending: VecDeque<PartInFlight>,
    /// The buffer of the last part that arrived.
    spare: Vec<u8>,
    workers: Workers,
}

struct PartInFlight {
    /// Its file's place in `files`.
    file: usize,
    bytes: Bytes,
    task: Task<PartId>,
}

#[derive(Clone)]
struct Upload {
    key: Arc<str>,
    /// An empty file has no parts, and is put whole.
    id: Option<MultipartId>,
    parts: Vec<PartId>,
}

impl Uploads {
    pub fn new(folder: &Path) -> Result<Self> {
        let (scheme, rest) = url::split(folder).unwrap_or_default();
        let (cloud, name, folder) = parse(&scheme.to_ascii_lowercase(), rest)?;
        let bucket = Arc::new(Bucket::new(cloud, &name)?);
        let (root, (files, sending, spare)) = (cloud.root(&name), Default::default());
        Ok(Self { root, folder, bucket, files, sending, spare, workers: Workers::start()? })
    }

    /// Starts a file of `len` bytes, and returns the size of its parts.
    pub fn create(&mut self, name: &str, len: u64) -> Result<u64> {
        // Only the reply says what there is to abort.
        let _watch = Watch::uninterruptible();
        let key = self.key(name);
        let create =
            |objects: Arc<dyn Objects>, path| async move { objects.create_multipart(&path).await };
        let id = (len > 0).then(|| wait(self.start(&key, create))).transpose()?;
        self.files.push_back(Upload { key, id, parts: Vec::new() });
        Ok(len.div_ceil(MAX_PARTS).max(MIN_PART_BYTES))
    }

    /// Sends the next part of the newest file, once there is room for it.
    ///
    /// It leaves `part` empty, with the capacity of an earlier one if it can. A buffer of this
    /// size stays resident for a while after it is freed.
    pub fn send(&mut self, part: &mut Vec<u8>) -> Result<()> {
        let room = MAX_BYTES_IN_FLIGHT / (part.len() as u64).max(MIN_PART_BYTES);
        self.settle(room.saturating_sub(1) as usize)?;
        let bytes = Bytes::from(mem::replace(part, mem::take(&mut self.spare)));
        part.clear();
        let Some(Upload { key, id: Some(id), parts }) = self.files.back() else { return Ok(()) };
        let file = self.files.len() - 1;
        let id = id.clone();
        let part = bytes.clone();
        let number = parts.len() + self.sending.iter().filter(|part| part.file == file).count();
        let task = self.start(key, move |objects, path| {
            let id = id.clone();
            let part = part.clone();
            async move { objects.put_part(&path, &id, number, part.into()).await }
        });
        self.sending.push_back(PartInFlight { file, bytes, task });
        Ok(())
    }

    /// Waits until the bucket has every part. Nothing that a reader can see has changed yet.
    pub fn flush(&mut self) -> Result<()> {
        self.settle(0)
    }

    /// Removes the `old` files, and then gives the new ones their names, each in its order.
    pub fn commit(mut self, old: &[String]) -> Result<()> {
        self.flush()?;
        let _watch = Watch::uninterruptible();
        let Some((first, rest)) = old.split_first() else { return self.complete() };
        self.remove(first)?;
        let removed = rest.iter().try_for_each(|name| self.remove(name));
        removed.and_then(|()| self.complete()).map_err(|error| {
            error.with_help(
                "the folder may now hold no whole model; mend the cause, and run the same command again",
            )
        })
    }

    fn remove(&self, name: &str) -> Result<()> {
        let delete = |objects: Arc<dyn Objects>, path| async move { objects.delete(&path).await };
        match wait(self.start(&self.key(name), delete)) {
            // An attempt whose reply was lost has removed it.
            Err(error) if error.kind() == ErrorKind::MissingFile => Ok(()),
            removed => removed,
        }
    }

    fn complete(&mut self) -> Result<()> {
        while let Some(file) = self.files.front().cloned() {
            wait(self.start(&file.key.clone(), move |objects, path| {
                let Upload { id, parts, .. } = file.clone();
                async move {
                    match id {
                        Some(id) => objects.complete_multipart(&path, &id, parts).await,
                        None => objects.put(&path, Bytes::new().into()).await,
                    }
                }
            }))?;
            self.files.pop_front();
        }
        Ok(())
    }

    fn key(&self, name: &str) -> Arc<str> {
        format!("{}/{name}", self.folder).trim_start_matches('/').into()
    }

    /// Waits until at most `left` parts are being sent.
    fn settle(&mut self, left: usize) -> Result<()> {
        while self.sending.len() > left
            && let Some(PartInFlight { file, bytes, task }) = self.sending.pop_front()
        {
            self.files[file].parts.push(wait(task)?);
            self.spare = bytes.try_into_mut().map(Vec::from).unwrap_or_default();
        }
        Ok(())
    }

    fn start<T: Send + 'static, F: Future<Output = object_store::Result<T>> + Send>(
        &self,
        key: &Arc<str>,
        work: impl Fn(Arc<dyn Objects>, object_store::path::Path) -> F + Send + Sync + 'static,
    ) -> Task<T> {
        let (bucket, key, url) = (self.bucket.clone(), key.clone(), path_of(&self.root, key));
        let failed = move |error: Error| {
            let message = text!("cannot write: {}", error.message());
            error.with_message(message).in_file(url.display())
        };
        self.workers.spawn(async move { bucket.at(&key, work).await.map_err(failed) })
    }
}

impl Drop for Uploads {
    fn drop(&mut self) {
        let _watch = Watch::uninterruptible();
        self.sending.clear();
        let abort = |Upload { key, id, .. }: &Upload| {
            let id = id.clone()?;
            Some(self.start(key, move |objects, path| {
                let id = id.clone();
                async move { objects.abort_multipart(&path, &id).await }
            }))
        };
        // The error that led here is the one to report.
        let aborts: Vec<_> = self.files.iter().filter_map(abort).collect();
        aborts.into_iter().for_each(|task| drop(wait(task)));
    }
}
