//! The records of a zip archive, as sources.
//!
//! Opening an archive reads its central directory and nothing else. Where a record's data starts
//! is known only from its local header, which is read when the record first is.

mod amend;
mod audit;
mod crc;
mod prefetch;
mod salvage;
mod write;

use std::io;
use std::sync::{Arc, OnceLock};

use indexmap::IndexMap;
use rawzip::{CompressionMethod, ZipArchive, ZipArchiveEntryWayfinder, ZipFileHeaderRecord};

pub use self::amend::amend;
pub use self::audit::ambiguity;
pub use self::crc::{Algorithm, Crc, combine};
pub use self::prefetch::expect_heads;
pub use self::salvage::salvage;
pub use self::write::{ALIGNMENT, ZipLayout};
use super::compressed::{Inflater, Spill};
use super::{Overlay, Source, Span, Write};
use crate::error::{Error, Result};

/// No deflate stream expands by more than this.
const MAX_DEFLATE_RATIO: u64 = 1032;
/// The end record, and the longest comment that can follow it.
const MAX_END_RECORD_BYTES: u64 = 22 + 0xFFFF;
/// How much is read at a time in search of the end record.
const SEARCH_STEP: usize = 8 << 10;
/// An entry of the central directory, up to its name.
const ENTRY_BYTES: u64 = 46;
/// One for each of the most tensors that a file may hold, and those that describe them.
const MAX_RECORDS: u64 = 10_001_000;

/// Records by name, in the directory's order.
pub type Records = IndexMap<String, Span, foldhash::fast::RandomState>;

/// The records of `file`. Folders are left out.
pub fn records(file: &Span) -> Result<Records> {
    records_and_folders(file).map(|(records, _)| records)
}

/// Its records, and the names of the folders that have an entry of their own.
pub fn records_and_folders(file: &Span) -> Result<(Records, Vec<String>)> {
    let mut buffer = vec![0; SEARCH_STEP];
    prefetch::directory(file, &mut buffer)?;
    let zip = locate(file, &mut buffer)?;
    let room = file.len().saturating_sub(zip.directory_offset());
    // A DCP save is thousands of small archives, and clearing the largest buffer for each adds up.
    buffer.resize((room as usize).clamp(SEARCH_STEP, rawzip::MAX_CENTRAL_DIRECTORY_RECORD_SIZE), 0);
    let count = zip.entries_hint().min(room / ENTRY_BYTES);
    if count > MAX_RECORDS {
        return Err(Error::unsupported("it has more records than the limit of 10 million"));
    }
    let archive = Arc::new(ZipFile { file: file.clone(), zip, spill: Spill::default() });

    let mut records = Records::with_capacity_and_hasher(count as usize, Default::default());
    let mut folders = Vec::new();
    let mut entries = archive.zip.entries(&mut buffer);
    while let Some(entry) = entries.next_entry().map_err(zip_error)? {
        if entry.is_dir() {
            folders.push(name_of(&entry));
            continue;
        }
        let record = Record::new(&archive, &entry)?;
        let name = record.name.clone();
        if let (index, Some(_)) = records.insert_full(name, Span::whole(Arc::new(record))) {
            // Readers disagree on which of the two counts, so neither can be trusted.
            let name = records.keys().nth(index).map_or("", String::as_str);
            return Err(Error::damaged(format!("the archive has two records named {name}")));
        }
    }
    Ok((records, folders))
}

fn name_of(entry: &ZipFileHeaderRecord<'_>) -> String {
    String::from_utf8_lossy(entry.file_path().as_ref()).into_owned()
}

fn locate(file: &Span, buffer: &mut [u8]) -> Result<ZipArchive<Span>> {
    locate_in(file.clone(), file.len(), buffer)
}

fn locate_in<R: rawzip::ReaderAt>(file: R, len: u64, buffer: &mut [u8]) -> Result<ZipArchive<R>> {
    rawzip::ZipLocator::new()
        .max_search_space(MAX_END_RECORD_BYTES)
        .locate_in_reader(file, &mut buffer[..SEARCH_STEP], len)
        .map_err(|(_, error)| zip_error(error))
}

struct ZipFile {
    file: Span,
    zip: ZipArchive<Span>,
    spill: Spill,
}

struct Record {
    archive: Arc<ZipFile>,
    name: String,
    len: u64,
    wayfinder: ZipArchiveEntryWayfinder,
    header_offset: u64,
    /// Where its entry in the central directory is.
    entry_offset: u64,
    inflater: Option<Box<Inflater>>,
    body: OnceLock<Span>,
    saved_crc: u32,
    crc: Crc,
}

impl Record {
    fn new(archive: &Arc<ZipFile>, entry: &ZipFileHeaderRecord<'_>) -> Result<Self> {
        let name = name_of(entry);
        let (len, stored_len) = (entry.uncompressed_size_hint(), entry.compressed_size_hint());
        archive.file.require(entry.local_header_offset(), stored_len)?;
        let (inflater, plausible) = match entry.compression_method() {
            _ if entry.flags().is_encrypted() => return Err(unpack_first(&name, "encrypted")),
            CompressionMethod::STORE => (None, len == stored_len),
            CompressionMethod::DEFLATE => {
                (Some(Box::new(Inflater::of_a_record())), len / MAX_DEFLATE_RATIO <= stored_len)
            }
            other => return Err(unpack_first(&name, &format!("compressed with method {other}"))),
        };
        if !plausible {
            let message = format!("record {name} claims {len} bytes, but stores {stored_len}");
            return Err(Error::damaged(message));
        }
        Ok(Self {
            archive: archive.clone(),
            name,
            len,
            wayfinder: entry.wayfinder(),
            header_offset: entry.local_header_offset(),
            entry_offset: entry.central_directory_offset(),
            body: OnceLock::new(),
            inflater,
            saved_crc: entry.crc32(),
            crc: Crc::new(len),
        })
    }

    /// The data as the archive stores it.
    fn body(&self) -> Result<&Span> {
        if let Some(body) = self.body.get() {
            return Ok(body);
        }
        // A failure is not kept, since it may be a server's.
        let entry = self.archive.zip.get_entry(self.wayfinder).map_err(zip_error)?;
        let (start, end) = entry.compressed_data_range();
        self.archive.file.slice(start, end - start).map(|body| self.body.get_or_init(|| body))
    }

    fn read_unverified(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let body = self.body()?;
        match &self.inflater {
            Some(inflater) => inflater.read_at(body, self.len, &self.archive.spill, offset, buffer),
            None => body.read_at(offset, buffer),
        }
    }
}

impl Source for Record {
    fn file(&self) -> &str {
        self.archive.file.file()
    }

    fn len(&self) -> u64 {
        self.len
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        // With CRCs switched off, torch writes zeros.
        if self.saved_crc == 0 {
            return self.read_unverified(offset, buffer);
        }
        let found =
            self.crc.read_through(offset, buffer, |at, out| self.read_unverified(at, out))?;
        let expected = self.saved_crc;
        found.filter(|&found| found != expected).map_or(Ok(()), |found| {
            let message = format!(
                "the data is corrupt: record {} has CRC {found:08x}, and was saved with {expected:08x}",
                self.name
            );
            Err(Error::damaged(message).with_help("copy or download the file again"))
        })
    }

    fn verify(&self) -> Result<()> {
        match self.saved_crc {
            0 => self.read_at(0, &mut []),
            _ => self.crc.read_gaps(|at, out| self.read_at(at, out)),
        }
    }

    fn checksum(&self) -> Option<(u64, &Crc)> {
        // DCP has many archives in one file.
        Some((self.archive.file.place().1 + self.header_offset, &self.crc))
    }

    fn expect(&self, range: std::ops::Range<u64>) {
        // Enough for the local header, and for the tiny records that torch puts after its pickle.
        const SLACK: u64 = 4 << 10;
        let file = &self.archive.file;
        let len = range.end - range.start;
        match &self.inflater {
            None => file.expect(self.header_offset + range.start, len + SLACK),
            // Where a part of a stream lies is not known.
            Some(_) if len == self.len => {
                file.expect(self.header_offset, self.wayfinder.compressed_size_hint() + SLACK)
            }
            Some(_) => {}
        }
    }

    fn is_sequential(&self) -> bool {
        self.inflater.is_some()
    }

    fn compressed_len(&self) -> Option<u64> {
        self.inflater.is_some().then(|| self.wayfinder.compressed_size_hint())
    }

    fn is_writable(&self) -> bool {
        self.inflater.is_none()
    }

    fn pass_on(&self, changes: &Overlay) -> Result<Option<Vec<Write>>> {
        self.overwrite(changes).map(Some)
    }
}

impl rawzip::ReaderAt for Span {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        self.read_some(offset, buffer)
    }
}

fn unpack_first(record: &str, state: &str) -> Error {
    Error::unsupported(format!("record {record} is {state}")).with_help("unpack the archive first")
}

fn zip_error(error: rawzip::Error) -> Error {
    match error.into_kind() {
        rawzip::ErrorKind::MissingEndOfCentralDirectory => Error::truncated(
            "it starts as a zip archive, but the directory that ends one is missing",
        )
        .with_help(
            "a download, copy or save was cut short; fetch it again, \
             or export what is intact with `ckpt convert --salvage`",
        ),
        rawzip::ErrorKind::IO(error) if error.kind() != io::ErrorKind::UnexpectedEof => {
            Error::io(error)
        }
        other => Error::damaged(format!("the zip archive is malformed: {other}")),
    }
}
