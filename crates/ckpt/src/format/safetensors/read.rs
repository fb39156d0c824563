use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use ckpt_numeric::DType;
use indexmap::IndexMap;
use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};

use super::{ALIASES, ALIASES_VERSION, METADATA, StoredAliases, can_hold};
use crate::error::{Error, Note, Result};
use crate::format::{Contents, Format, require_tensor_count};
use crate::model::{Tensor, Value};
use crate::source::Span;
use crate::text::some_of;
use crate::wording::{Setting, text};

const STRAIGHTEN: &str = "if its writer made it so, `ckpt convert --salvage` writes a clean file; \
    if a download was resumed or ran in text mode, the values are spoiled, so fetch it again";

pub fn read(file: &Span) -> Result<Contents> {
    let mut len = [0; 8];
    file.read_at(0, &mut len)?;
    let len = u64::from_le_bytes(len);
    let header = Header::read(&file.slice(8, len)?)?;

    let start = 8 + len;
    let mut bends = header.bends();
    let mut notes = Vec::new();
    let damage = require_tiling(&header, file, start, &mut bends).err();
    if let Some(twice) = header.repetition() {
        // With no bytes left over, the reference reader takes the file too.
        if header.repeats_exactly() {
            notes.push(Note::warning(twice))
        } else {
            bends.insert(0, twice)
        }
    }
    let is_only_bent = damage.is_none() && !bends.is_empty();
    let problem = match damage {
        None => is_only_bent.then(|| Error::damaged(bends.join("; ")).with_help(STRAIGHTEN)),
        damage => {
            notes.extend(bends.into_iter().map(Note::warning));
            damage
        }
    };
    let mut entries = Vec::with_capacity(1 + header.tensors.len());
    if let Some(metadata) = &header.metadata {
        let pairs = metadata.iter().map(|(key, text)| (Value::text(key), as_text(text)));
        entries.push((Value::text(METADATA), Value::map(pairs)));
    }
    let truncated = problem.as_ref().filter(|it| it.kind() == crate::ErrorKind::Truncated);
    for (name, entry) in header.tensors {
        let tensor = entry.tensor(file, start, truncated).map_err(|error| error.at_key(&name))?;
        entries.push((Value::Str(name), Value::Tensor(tensor)));
    }
    let root = Value::map(entries);
    Ok(Contents { problem, is_only_bent, notes, ..Contents::new(Format::Safetensors, root) })
}

/// The names that `--dedup` left out of this file, each with the name that it equals.
pub fn aliases(root: &Value) -> Result<IndexMap<String, String>> {
    let Some(text) = root.child(METADATA).and_then(|metadata| metadata.child(ALIASES)?.as_str())
    else {
        return Ok(IndexMap::new());
    };
    let record: StoredAliases = serde_json::from_str(text)
        .map_err(|error| Error::damaged(error.to_string()).at_key(ALIASES))?;
    if record.version != ALIASES_VERSION {
        let error = Error::unsupported(format!("version {} is from a later ckpt", record.version));
        return Err(error.at_key(ALIASES).with_help(text!(
            "upgrade ckpt, or leave the aliases out with {}",
            Setting::View.to("stored")
        )));
    }
    Ok(record.aliases)
}

/// Fails if tensors overlap or are cut off. Bytes that are in no tensor are added to `bends`.
fn require_tiling(header: &Header, file: &Span, start: u64, bends: &mut Vec<String>) -> Result<()> {
    let mut ranges: Vec<_> =
        header.tensors.iter().map(|(name, entry)| (entry.data_offsets, &**name)).collect();
    ranges.sort_unstable();
    let mut end = 0;
    let mut previous = "";
    let mut first_gap = None;
    for ([begin, next_end], name) in ranges {
        if begin < end {
            return Err(Error::damaged(format!(
                "its bytes overlap the last {} of {previous}",
                end - begin
            ))
            .at_key(name));
        }
        if begin > end {
            first_gap.get_or_insert((begin - end, name));
        }
        (end, previous) = (next_end.max(begin), name);
    }
    bends.extend(
        first_gap.map(|(len, name)| format!("{len} bytes before {name} belong to no tensor")),
    );
    file.require(start, end)?;
    if let extra @ 1.. = file.len() - start - end {
        let message = format!("{extra} bytes follow the last tensor");
        if has_line_ends_converted(&file.tail(start)?, extra)? {
            return Err(Error::damaged(format!("{message}, one for each line feed in the data"))
                .with_help("a text-mode transfer has spoiled the values; fetch the file again"));
        }
        bends.push(message);
    }
    Ok(())
}

/// Whether the `extra` bytes seem to be carriage returns, put before each line feed of `data`.
fn has_line_ends_converted(data: &Span, extra: u64) -> Result<bool> {
    const SAMPLE_BYTES: usize = 64 << 10;
    /// By chance, one line feed in 256 follows a carriage return.
    const BEYOND_CHANCE: u64 = 8;
    let sample = data.head(SAMPLE_BYTES)?;
    let line_feeds = memchr::memchr_iter(b'\n', &sample).count() as u64;
    let pairs = memchr::memmem::find_iter(&sample, b"\r\n").count() as u64;
    let is_a_part = data.len() > SAMPLE_BYTES as u64;
    Ok(pairs == line_feeds && (pairs == extra || is_a_part && pairs >= BEYOND_CHANCE))
}

#[derive(serde::Deserialize)]
struct TensorEntry {
    dtype: StatedType,
    shape: Box<[u64]>,
    data_offsets: [u64; 2],
}

/// A dtype, or a name that is none. It borrows nothing, so the JSON can be freed once it is parsed.
struct StatedType(Result<DType, Box<str>>);

impl<'de> Deserialize<'de> for StatedType {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let Name(name) = Name::deserialize(input)?;
        let known = DType::ALL.iter().find(|dtype| dtype.name() == name && can_hold(**dtype));
        Ok(Self(known.copied().ok_or_else(|| name.into())))
    }
}

/// A string that is copied only if it has an escape in it.
#[derive(serde::Deserialize)]
#[serde(transparent)]
struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

impl TensorEntry {
    fn tensor(&self, file: &Span, start: u64, truncated: Option<&Error>) -> Result<Tensor> {
        let absent =
            |dtype, reason: Error| Tensor::absent(dtype, &self.shape, reason.in_file(file.file()));
        let dtype = match &self.dtype.0 {
            Ok(dtype) => *dtype,
            Err(name) => {
                let reason = Error::unsupported(format!("the dtype {name:?} is unknown"));
                return absent(DType::Unknown, reason);
            }
        };
        let [begin, end] = self.data_offsets;
        let len = match Tensor::size_of(dtype, &self.shape) {
            Err(limit) if limit.kind() == crate::ErrorKind::Unsupported => {
                return Ok(Tensor::undescribed(limit.in_file(file.file())));
            }
            len => len?,
        };
        if end.checked_sub(begin) != Some(len) {
            let message = format!(
                "{dtype} {:?} takes {len} bytes, but its offsets are {begin} to {end}",
                self.shape
            );
            return absent(dtype, Error::damaged(message));
        }
        match truncated {
            Some(truncated) if start.saturating_add(end) > file.len() => {
                absent(dtype, truncated.clone())
            }
            _ => Tensor::stored(dtype, &self.shape, file, start.saturating_add(begin)),
        }
    }
}

/// The header in its own order. The last of a repeated name counts, as in the reference reader.
#[derive(Default)]
struct Header {
    metadata: Option<IndexMap<String, serde_json::Value>>,
    has_metadata_twice: bool,
    tensors: IndexMap<Arc<str>, TensorEntry, foldhash::fast::RandomState>,
    /// The entries whose name comes again.
    shadowed: Vec<(Arc<str>, TensorEntry)>,
}

impl Header {
    fn read(json: &Span) -> Result<Self> {
        let json = json.to_vec()?;
        // Counting takes a small part of the time and memory that parsing would. Within a string,
        // the closing quote would be escaped.
        let count = memchr::memmem::find_iter(&json, br#""data_offsets""#).count();
        require_tensor_count(count as u64)?;
        let mut header = Self::default();
        header.tensors.reserve(count);
        let mut input = serde_json::Deserializer::from_slice(&json);
        let header = input.deserialize_map(header).and_then(|header| input.end().map(|()| header));
        header.map_err(|error| Error::damaged(format!("the header is malformed: {error}")))
    }

    /// What the reference reader refuses in the metadata.
    fn bends(&self) -> Vec<String> {
        let mut bends = Vec::new();
        let not_text = self.metadata.iter().flatten().filter(|(_, value)| !value.is_string());
        let keys = some_of(not_text.map(|(key, _)| format!("{key:?}")), 5);
        if !keys.is_empty() {
            bends.push(format!("its metadata must be text, and is not under {keys}"));
        }
        if self.has_metadata_twice {
            bends.push(format!("it has {METADATA} twice"));
        }
        bends
    }

    fn repetition(&self) -> Option<String> {
        let names = some_of(self.shadowed.iter().map(|(name, _)| format!("{name:?}")), 5);
        (!names.is_empty()).then(|| format!("it names {names} twice, and the last entry counts"))
    }

    /// Whether each repeated name has the same bytes every time.
    fn repeats_exactly(&self) -> bool {
        let offsets = |name: &str| self.tensors[name].data_offsets;
        self.shadowed.iter().all(|(name, entry)| entry.data_offsets == offsets(name))
    }
}

/// A value of the metadata. One that is not text is kept as the JSON that it was written in.
fn as_text(value: &serde_json::Value) -> Value {
    value.as_str().map_or_else(|| Value::text(&value.to_string()), Value::text)
}

impl<'de> Visitor<'de> for Header {
    type Value = Self;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("a map from names to tensors")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut fields: A) -> Result<Self, A::Error> {
        while let Some(Name(name)) = fields.next_key()? {
            if name == METADATA {
                let metadata: Option<IndexMap<_, _>> = fields.next_value()?;
                self.has_metadata_twice |= self.metadata.is_some();
                if let Some(metadata) = metadata {
                    self.metadata.get_or_insert_default().extend(metadata);
                }
            } else {
                let name: Arc<str> = name.into();
                let earlier = self.tensors.insert(name.clone(), fields.next_value()?);
                self.shadowed.extend(earlier.map(|earlier| (name, earlier)));
            }
        }
        Ok(self)
    }
}
