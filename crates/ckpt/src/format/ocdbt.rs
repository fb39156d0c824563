//! TensorStore's OCDBT: a B+tree from keys to ranges of data files. See its `kvstore/ocdbt/index.rst`.
//!
//! ```text
//! manifest, node   magic | u64 length | version | compression | body | CRC-32C
//! manifest's body  settings | data files | the newest versions, each with its root
//! node's body      height | data files | keys | children, or values
//! ```
//! Lists are stored column by column, and each path or key shares a prefix with the one before it.

use std::ops::Range;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::protobuf::take_varint;
use crate::error::{Error, Result};
use crate::source::compressed::Codec;
use crate::source::{Span, crc32c};

pub const MANIFEST: &str = "manifest.ocdbt";
const MANIFEST_MAGIC: [u8; 4] = [0x0c, 0xdb, 0x3a, 0x2a];
const NODE_MAGIC: [u8; 4] = [0x0c, 0xdb, 0x20, 0xde];
/// Orbax allows 100 MB.
const MAX_NODE_BYTES: u64 = 256 << 20;
/// Decoded, with its keys spelled out, a tree may take this, plus [`EXPANSION_FACTOR`] times its size.
const ALLOWANCE: u64 = 64 << 20;
const EXPANSION_FACTOR: u64 = 256;
/// What an entry of a list counts as beyond its text.
const ENTRY_BYTES: u64 = 64;

/// Where a key's value is.
pub enum ValuePlace {
    Inline(Span),
    InFile { path: Arc<str>, offset: u64, len: u64 },
}

pub type ValuesByKey = HashMap<String, ValuePlace>;

/// The keys of the newest version. `open` takes a path from the manifest's folder.
pub fn read(manifest: &Span, open: &dyn Fn(&str) -> Result<Span>) -> Result<ValuesByKey> {
    let mut tree =
        KeyTree { open, keys: ValuesByKey::default(), room: ALLOWANCE, seen: HashSet::default() };
    tree.manifest(manifest).map_err(|error| error.in_file(manifest.file()))?;
    Ok(tree.keys)
}

struct KeyTree<'a> {
    open: &'a dyn Fn(&str) -> Result<Span>,
    keys: ValuesByKey,
    /// How many more bytes may be spelled out.
    room: u64,
    /// The checksums of the nodes that have added to that. One that is reached again adds nothing.
    seen: HashSet<u32>,
}

#[derive(Clone)]
struct DataFile {
    path: Arc<str>,
    /// The start of `path`, which comes before the paths in any node that is in this file.
    base: Arc<str>,
}

/// A reference to a node.
struct NodeLink {
    file: u64,
    offset: u64,
    len: u64,
}

impl KeyTree<'_> {
    fn manifest(&mut self, file: &Span) -> Result<()> {
        const UUID_BYTES: u64 = 16;
        let mut body = self.unwrap(file, MANIFEST_MAGIC)?;
        body.take(UUID_BYTES)?;
        if body.varint()? != 0 {
            return Err(Error::unsupported("an OCDBT with numbered manifests is not read"));
        }
        // The limits on inline values and on nodes, and the arity of the tree of versions.
        body.varints(2)?;
        body.take(1)?;
        let has_compression_level = body.varint()? != 0;
        body.take(if has_compression_level { 4 } else { 0 })?;

        let files = self.data_files(&mut body, "")?;
        let count = self.count(&mut body)?;
        let _generations = body.varints(count)?;
        let heights = body.take(count)?;
        let root = body.links(count)?.pop().ok_or_else(malformed)?;
        let is_empty = root.offset == u64::MAX || root.len == 0;
        if is_empty { Ok(()) } else { self.follow(&root, &files, body.bytes[heights.end - 1], &[]) }
    }

    fn follow(
        &mut self,
        link: &NodeLink,
        files: &[DataFile],
        height: u8,
        prefix: &[u8],
    ) -> Result<()> {
        let DataFile { path, base } = files.get(link.file as usize).ok_or_else(malformed)?;
        let node = (self.open)(path)?.slice(link.offset, link.len)?;
        self.node(&node, base, height, prefix).map_err(|error| error.in_file(node.file()))
    }

    /// The height falls with each step down, so no link leads in a circle.
    fn node(&mut self, node: &Span, base: &str, height: u8, prefix: &[u8]) -> Result<()> {
        let mut body = self.unwrap(node, NODE_MAGIC)?;
        let stated_height = body.take(1)?;
        if body.bytes[stated_height] != [height] {
            return Err(malformed());
        }
        let files = self.data_files(&mut body, base)?;
        let count = self.count(&mut body)?;
        let shared_lens = body.varints(count.saturating_sub(1))?;
        let own_lens = body.varints(count)?;
        let inherited_lens = body.varints(if height > 0 { count } else { 0 })?;
        let keys = self.spell_out(&mut body, &shared_lens, &own_lens, prefix.len())?;
        if height == 0 {
            let values = body.values(count, &files, node.file())?;
            let whole =
                |key: &Vec<u8>| String::from_utf8_lossy(&[prefix, key].concat()).into_owned();
            self.keys.extend(keys.iter().map(whole).zip(values));
            return Ok(());
        }
        for ((link, key), len) in body.links(count)?.iter().zip(&keys).zip(inherited_lens) {
            let inherited = key.get(..len as usize).ok_or_else(malformed)?;
            self.follow(link, &files, height - 1, &[prefix, inherited].concat())?;
        }
        Ok(())
    }

    /// The body of a manifest or a node, once its checksum holds.
    fn unwrap(&mut self, stored: &Span, magic: [u8; 4]) -> Result<NodeBody> {
        const HEADER_BYTES: usize = 14;
        stored.require(0, HEADER_BYTES as u64 + 4)?;
        let too_large = || Error::unsupported("a node of its OCDBT is over the limit of 256 MiB");
        if stored.len() > MAX_NODE_BYTES {
            return Err(too_large());
        }
        let bytes = stored.to_vec()?;
        let (summed, saved) = bytes.split_last_chunk().ok_or_else(malformed)?;
        let len =
            summed.strip_prefix(&magic).and_then(<[u8]>::first_chunk).ok_or_else(malformed)?;
        stored.require(0, u64::from_le_bytes(*len))?;
        let found = crc32c::hash(summed);
        let saved = u32::from_le_bytes(*saved);
        if found != saved {
            return Err(Error::damaged(format!(
                "the data is corrupt: a part of the OCDBT has the checksum {found:08x}, and was saved with {saved:08x}"
            )));
        }
        if self.seen.insert(saved) {
            self.room += EXPANSION_FACTOR * stored.len();
        }
        let bytes = match summed[HEADER_BYTES - 2..].split_at(2) {
            ([0, 0], body) => body.to_vec(),
            ([0, 1], body) => {
                Codec::Zstd.decode(&Span::new_bytes(body), self.room.min(MAX_NODE_BYTES) + 1)?
            }
            _ => {
                return Err(Error::unsupported("its version or compression of OCDBT is not known"));
            }
        };
        if bytes.len() as u64 > MAX_NODE_BYTES {
            return Err(too_large());
        }
        self.spend(stored.len() + bytes.len() as u64)?;
        Ok(NodeBody { bytes, position: 0 })
    }

    fn spend(&mut self, len: u64) -> Result<()> {
        let too_much =
            || Error::unsupported("its OCDBT unfolds to more than the limit for its size");
        self.room = self.room.checked_sub(len).ok_or_else(too_much)?;
        Ok(())
    }

    /// The length of a list.
    fn count(&mut self, body: &mut NodeBody) -> Result<u64> {
        let count = body.varint()?;
        self.spend(count.saturating_mul(ENTRY_BYTES)).map(|()| count)
    }

    fn data_files(&mut self, body: &mut NodeBody, above: &str) -> Result<Vec<DataFile>> {
        let count = self.count(body)?;
        let shared_lens = body.varints(count.saturating_sub(1))?;
        let own_lens = body.varints(count)?;
        let base_lens = body.varints(count)?;
        let paths = self.spell_out(body, &shared_lens, &own_lens, 2 * above.len())?;
        let from_the_top = |path: &[u8]| format!("{above}{}", String::from_utf8_lossy(path)).into();
        let file = |(path, base_len): (&Vec<u8>, u64)| {
            let base = path.get(..base_len as usize).ok_or_else(malformed)?;
            Ok(DataFile { path: from_the_top(path), base: from_the_top(base) })
        };
        paths.iter().zip(base_lens).map(file).collect()
    }

    /// Strings that each start as the one before. Each will get `added_len` bytes put before it.
    fn spell_out(
        &mut self,
        body: &mut NodeBody,
        shared_lens: &[u64],
        own_lens: &[u64],
        added_len: usize,
    ) -> Result<Vec<Vec<u8>>> {
        let mut strings: Vec<Vec<u8>> = Vec::new();
        for (&shared_len, &own_len) in [0].iter().chain(shared_lens).zip(own_lens) {
            let before = strings.last().map_or(&[][..], Vec::as_slice);
            let shared = before.get(..shared_len as usize).ok_or_else(malformed)?;
            let own = body.take(own_len)?;
            self.spend((added_len + shared.len() + own.len()) as u64)?;
            strings.push([shared, &body.bytes[own]].concat());
        }
        Ok(strings)
    }
}

struct NodeBody {
    bytes: Vec<u8>,
    position: usize,
}

impl NodeBody {
    fn take(&mut self, len: u64) -> Result<Range<usize>> {
        if len > (self.bytes.len() - self.position) as u64 {
            return Err(malformed());
        }
        self.position += len as usize;
        Ok(self.position - len as usize..self.position)
    }

    fn varint(&mut self) -> Result<u64> {
        let mut rest = &self.bytes[self.position..];
        let number = take_varint(&mut rest).ok_or_else(malformed)?;
        self.position = self.bytes.len() - rest.len();
        Ok(number)
    }

    fn varints(&mut self, count: u64) -> Result<Vec<u64>> {
        (0..count).map(|_| self.varint()).collect()
    }

    fn links(&mut self, count: u64) -> Result<Vec<NodeLink>> {
        let files = self.varints(count)?;
        let offsets = self.varints(count)?;
        let lens = self.varints(count)?;
        let link = |((file, offset), len)| NodeLink { file, offset, len };
        Ok(files.into_iter().zip(offsets).zip(lens).map(link).collect())
    }

    /// The rest of a leaf, which is in the file `name`.
    fn values(mut self, count: u64, files: &[DataFile], name: &str) -> Result<Vec<ValuePlace>> {
        let lens = self.varints(count)?;
        let kinds = self.varints(count)?;
        let in_files = kinds.iter().filter(|kind| **kind == 1).count() as u64;
        let mut places = self.varints(in_files)?.into_iter().zip(self.varints(in_files)?);
        let mut inline = Span::memory(&name.into(), &self.bytes[self.position..]);
        let value = |(len, kind): (u64, u64)| match kind {
            0 => {
                let value = inline.slice(0, len).ok()?;
                inline = inline.tail(len).ok()?;
                Some(ValuePlace::Inline(value))
            }
            1 => {
                let (file, offset) = places.next()?;
                Some(ValuePlace::InFile {
                    path: files.get(file as usize)?.path.clone(),
                    offset,
                    len,
                })
            }
            _ => None,
        };
        lens.into_iter().zip(kinds).map(value).collect::<Option<_>>().ok_or_else(malformed)
    }
}

fn malformed() -> Error {
    Error::damaged("a part of the OCDBT in it is malformed")
}
