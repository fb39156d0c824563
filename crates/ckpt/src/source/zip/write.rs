//! Laying out an uncompressed zip archive exactly as torch's own writer does.
//!
//! When it maps a file, torch may *compute* where each record is instead of reading it, so one
//! byte of difference here would make it load wrong numbers in silence. That is why no zip crate
//! is used. Every position is known from the sizes alone, so records can be filled in any order.

/// Sizes and offsets from here on need zip64 fields.
const WIDE: u64 = 0xFFFF_FFFF;
const LOCAL_HEADER_BYTES: u64 = 30;
const UTF8_NAME: u16 = 0x0800;
const HAS_DESCRIPTOR: u16 = 0x0008;
/// 1980-01-01, the earliest that the format can say.
const DATE: u16 = 33;

pub const ALIGNMENT: u64 = 64;

pub struct ZipLayout {
    records: Vec<NewRecord>,
    directory_offset: u64,
}

pub(super) struct NewRecord {
    name: String,
    len: u64,
    header_offset: u64,
    pub data_offset: u64,
}

/// Appends integers in little-endian order.
macro_rules! put {
    ($bytes:expr, $($value:expr),+) => {{ $($bytes.extend($value.to_le_bytes());)+ }};
}

impl ZipLayout {
    /// Places records of these names and sizes one after another.
    pub fn new(records: impl IntoIterator<Item = (String, u64)>, alignment: u64) -> Self {
        let mut position = 0;
        let place = |(name, len): (String, u64)| {
            let record = NewRecord::new(name, len, position, alignment);
            position = record.end();
            record
        };
        let records = records.into_iter().map(place).collect();
        Self { records, directory_offset: position }
    }

    pub fn data_offset(&self, record: usize) -> u64 {
        self.records[record].data_offset
    }

    pub fn len(&self) -> u64 {
        self.directory_offset + self.directory(&vec![0; self.records.len()]).len() as u64
    }

    /// Everything but the records' data, as bytes and where they go.
    pub fn frame(&self, crcs: &[u32]) -> Vec<(u64, Vec<u8>)> {
        let records = self.records.iter().zip(crcs);
        let around = records.flat_map(|(record, &crc)| record.frame(crc));
        around.chain([(self.directory_offset, self.directory(crcs))]).collect()
    }

    fn directory(&self, crcs: &[u32]) -> Vec<u8> {
        let entries =
            self.records.iter().zip(crcs).map(|(record, &crc)| record.directory_entry(crc));
        directory(entries.collect(), self.directory_offset, &[])
    }
}

/// The central directory that is to lie at `offset`, with the records that end an archive.
pub(super) fn directory(entries: Vec<Vec<u8>>, offset: u64, comment: &[u8]) -> Vec<u8> {
    let mut bytes = entries.concat();
    let count = entries.len() as u64;
    let len = bytes.len() as u64;
    bytes.extend(b"PK\x06\x06");
    put!(bytes, 44u64, 0x031Eu16, 45u16, 0u32, 0u32, count, count, len, offset);
    bytes.extend(b"PK\x06\x07");
    put!(bytes, 0u32, offset + len, 1u32);
    bytes.extend(b"PK\x05\x06");
    let count = count.min(0xFFFF) as u16;
    put!(bytes, 0u16, 0u16, count, count, narrow(len), narrow(offset), comment.len() as u16);
    [&bytes, comment].concat()
}

impl NewRecord {
    pub fn new(name: String, len: u64, header_offset: u64, alignment: u64) -> Self {
        let record = Self { name, len, header_offset, data_offset: 0 };
        // The padding is an extra field, with four bytes of its own.
        let header =
            LOCAL_HEADER_BYTES + (record.name.len() + record.zip64_field().len()) as u64 + 4;
        Self { data_offset: (header_offset + header).next_multiple_of(alignment), ..record }
    }

    pub fn end(&self) -> u64 {
        self.data_offset + self.len + self.descriptor(0).len() as u64
    }

    /// What goes before and after the data, and where.
    pub fn frame(&self, crc: u32) -> [(u64, Vec<u8>); 2] {
        [
            (self.header_offset, self.local_header()),
            (self.data_offset + self.len, self.descriptor(crc)),
        ]
    }

    fn flags(&self) -> u16 {
        if self.len == 0 { UTF8_NAME } else { UTF8_NAME | HAS_DESCRIPTOR }
    }

    fn zip64_field(&self) -> Vec<u8> {
        let sizes = [self.len, self.len].into_iter().filter(|&len| len >= WIDE);
        let values: Vec<u8> = sizes
            .chain(Some(self.header_offset).filter(|&offset| offset >= WIDE))
            .flat_map(u64::to_le_bytes)
            .collect();
        let mut bytes = Vec::new();
        if !values.is_empty() {
            put!(bytes, 1u16, values.len() as u16);
        }
        [bytes, values].concat()
    }

    fn local_header(&self) -> Vec<u8> {
        let len = (self.data_offset - self.header_offset) as usize;
        let extra = len - LOCAL_HEADER_BYTES as usize - self.name.len();
        let mut bytes = b"PK\x03\x04".to_vec();
        put!(
            bytes,
            0u16,
            self.flags(),
            0u16,
            0u16,
            DATE,
            0u32,
            0u32,
            0u32,
            self.name.len() as u16,
            extra as u16
        );
        bytes.extend([self.name.as_bytes(), &self.zip64_field(), b"FB"].concat());
        put!(bytes, (len - bytes.len() - 2) as u16);
        bytes.resize(len, b'Z');
        bytes
    }

    /// An empty record has none. It is wide if the size *or* the offset is.
    fn descriptor(&self, crc: u32) -> Vec<u8> {
        let mut bytes = b"PK\x07\x08".to_vec();
        match self.len {
            0 => bytes.clear(),
            len if len.max(self.header_offset) >= WIDE => put!(bytes, crc, len, len),
            len => put!(bytes, crc, len as u32, len as u32),
        }
        bytes
    }

    pub fn directory_entry(&self, crc: u32) -> Vec<u8> {
        let mut bytes = b"PK\x01\x02".to_vec();
        let extra = self.zip64_field();
        put!(
            bytes,
            0u16,
            0u16,
            self.flags(),
            0u16,
            0u16,
            DATE,
            crc,
            narrow(self.len),
            narrow(self.len)
        );
        put!(
            bytes,
            self.name.len() as u16,
            extra.len() as u16,
            0u16,
            0u16,
            0u16,
            0u32,
            narrow(self.header_offset)
        );
        [&bytes, self.name.as_bytes(), &extra].concat()
    }
}

fn narrow(value: u64) -> u32 {
    value.min(WIDE) as u32
}
