//! What `flax.serialization` writes: MessagePack, with arrays as extensions. It has no magic and no checksum.
//!
//! ```text
//! extension 1, an array; 3, a NumPy scalar     [shape, the dtype's name, the bytes]
//! extension 2, a complex; 4, Orbax's tuple     a list
//! an array over 1 GiB                          {"__msgpack_chunked_array__": true, "shape": …, "chunks": …}
//! ```

use std::io::{BufReader, Read};

use super::ml_dtypes::Element;
use super::{Contents, Format, FormatRow, Likeness};
use crate::error::{Error, ErrorKind, Result};
use crate::model::{Bytes, Entry, Tensor, Value, element_count, key};
use crate::source::{Reader, Span};

const CHUNKED: &str = "__msgpack_chunked_array__";
const MAX_DEPTH: usize = 128;
const MAX_VALUES: u64 = 1 << 24;
/// A longer string stays in the file, as bytes.
const MAX_TEXT_BYTES: u64 = 1 << 20;
const SNIFFED_BYTES: u64 = 4 << 10;

pub static ROW: FormatRow = FormatRow {
    sniff,
    read,
    is_training_state,
    nests_modules: true,
    ..FormatRow::read_only("Flax", &["msgpack"])
};

/// Where optax's state is in a `TrainState` and in NNX's optimizer, or saved as an item of its own.
pub fn is_training_state(name: &str) -> bool {
    // A chain of transformations is a tuple. Under other keys, an `optimizer` can hold the model.
    let in_optimizer = name.strip_prefix("optimizer.");
    in_optimizer.is_some_and(|rest| rest.starts_with(|first: char| first.is_ascii_digit()))
        || name.split('.').any(|part| matches!(part, "opt_state" | "optimizer_state"))
}

/// A map whose first key is a word, and whose start parses.
fn sniff(file: &Span, head: &[u8]) -> Option<Likeness> {
    let key = match head {
        [0x81..=0x8f, rest @ ..] | [0xde, _, _, rest @ ..] | [0xdf, _, _, _, _, rest @ ..] => rest,
        _ => return None,
    };
    let word = match key {
        [marker @ 0xa1..=0xbf, rest @ ..] => rest.get(..usize::from(marker & 31))?,
        [0xd9, len @ 32..=255, rest @ ..] => rest.get(..usize::from(*len))?,
        _ => return None,
    };
    if str::from_utf8(word).ok()?.contains(char::is_control) {
        return None;
    }
    let start = file.slice(0, file.len().min(SNIFFED_BYTES)).ok()?;
    // One letter says little, since raw values can start so.
    (word.len() > 2 || Parser::new(&start).value(0).is_ok()).then_some(Likeness::Likely)
}

fn read(file: &Span) -> Result<Contents> {
    let mut parser = Parser::new(file);
    let root = parser.value(0)?.unwrap_or(Value::None);
    let problem = match (parser.cut, file.len().saturating_sub(parser.position)) {
        (Some(cut), _) => {
            let faults = Vec::from_iter(key::tensors(&root).iter().filter_map(Entry::fault));
            Some(faults.into_iter().find(|it| it.kind() == ErrorKind::Truncated).unwrap_or(cut))
        }
        (None, 0) => None,
        (None, extra) => Some(Error::damaged(format!("{extra} bytes follow its last value"))),
    };
    Ok(Contents { problem, ..Contents::new(Format::Flax, root) }.in_form("MessagePack"))
}

struct Parser<'a> {
    file: &'a Span,
    input: BufReader<Reader>,
    position: u64,
    values: u64,
    text_left: u64,
    /// Set once the file has ended too soon. What came before is kept.
    cut: Option<Error>,
}

impl<'a> Parser<'a> {
    fn new(file: &'a Span) -> Self {
        let input = BufReader::with_capacity(SNIFFED_BYTES as usize, Reader::new(file.clone()));
        Self { file, input, position: 0, values: 0, text_left: file.metadata_limit(), cut: None }
    }

    fn fill(&mut self, buffer: &mut [u8]) -> Result<()> {
        self.file.require(self.position, buffer.len() as u64)?;
        self.position += buffer.len() as u64;
        self.input.read_exact(buffer).map_err(Error::io)
    }

    fn unsigned(&mut self, width: usize) -> Result<u64> {
        let mut bytes = [0; 8];
        self.fill(&mut bytes[8 - width..])?;
        Ok(u64::from_be_bytes(bytes))
    }

    fn skip(&mut self, len: u64) -> Result<Span> {
        let skipped = self.file.slice(self.position, len)?;
        self.position += len;
        self.input.seek_relative(len as i64).map_err(Error::io)?;
        Ok(skipped)
    }

    /// The next value, or `None` if the file has ended before it.
    fn value(&mut self, depth: usize) -> Result<Option<Value>> {
        self.values += 1;
        if depth > MAX_DEPTH || self.values > MAX_VALUES {
            return Err(Error::unsupported(format!(
                "it is past the limit of {MAX_DEPTH} levels or {MAX_VALUES} values"
            )));
        }
        if self.cut.is_some() {
            return Ok(None);
        }
        match self.marked(depth + 1) {
            Err(error) if error.kind() == ErrorKind::Truncated => {
                self.cut.get_or_insert(error);
                Ok(None)
            }
            value => value.map(Some),
        }
    }

    fn marked(&mut self, depth: usize) -> Result<Value> {
        let marker = self.unsigned(1)? as u8;
        // Within a kind, each marker has a field twice as wide as the one before.
        let mut field = |first: u8, width: usize| self.unsigned(width << (marker - first));
        match marker {
            0x00..=0x7f | 0xe0..=0xff => Ok(Value::Int(marker.cast_signed().into())),
            0x80..=0x8f => self.map((marker & 15).into(), depth),
            0x90..=0x9f => self.list((marker & 15).into(), depth),
            0xa0..=0xbf => self.text((marker & 31).into()),
            0xc0 => Ok(Value::None),
            0xc1 => Err(self.malformed("a marker that MessagePack does not have")),
            0xc2 | 0xc3 => Ok(Value::Bool(marker == 0xc3)),
            0xc4..=0xc6 => {
                field(0xc4, 1).and_then(|len| self.skip(len)).map(Bytes).map(Value::Bytes)
            }
            0xc7..=0xc9 => field(0xc7, 1).and_then(|len| self.extension(len, depth)),
            0xca => Ok(Value::Float32(f32::from_bits(field(0xca, 4)? as u32))),
            0xcb => Ok(Value::Float(f64::from_bits(field(0xcb, 8)?))),
            0xcc..=0xcf => Ok(Value::integer(field(0xcc, 1)?.into())),
            0xd0..=0xd3 => {
                let unused = 64 - (8 << (marker - 0xd0));
                Ok(Value::Int((field(0xd0, 1)? << unused).cast_signed() >> unused))
            }
            0xd4..=0xd8 => self.extension(1 << (marker - 0xd4), depth),
            0xd9..=0xdb => field(0xd9, 1).and_then(|len| self.text(len)),
            0xdc | 0xdd => field(0xdc, 2).and_then(|count| self.list(count, depth)),
            0xde | 0xdf => field(0xde, 2).and_then(|count| self.map(count, depth)),
        }
    }

    fn text(&mut self, len: u64) -> Result<Value> {
        if len > MAX_TEXT_BYTES {
            return self.skip(len).map(Bytes).map(Value::Bytes);
        }
        self.text_left =
            self.text_left.checked_sub(len).ok_or_else(|| self.file.too_much_metadata())?;
        let mut bytes = vec![0; len as usize];
        self.fill(&mut bytes)?;
        Ok(Value::text_or_bytes(&self.file.file().into(), &bytes))
    }

    fn list(&mut self, count: u64, depth: usize) -> Result<Value> {
        let items = (0..count).map_while(|_| self.value(depth).transpose());
        items.collect::<Result<_>>().map(Value::List)
    }

    fn map(&mut self, count: u64, depth: usize) -> Result<Value> {
        let mut entries = Vec::new();
        for _ in 0..count {
            let Some(key) = self.value(depth)? else { break };
            if !matches!(key, Value::Str(_) | Value::Int(_)) {
                return Err(self.malformed("a key that is no string"));
            }
            let Some(value) = self.value(depth)? else { break };
            entries.push((key, value));
        }
        let map = Value::map(entries);
        if map.child(CHUNKED).is_some() { self.joined(&map).map(Value::Tensor) } else { Ok(map) }
    }

    fn extension(&mut self, len: u64, depth: usize) -> Result<Value> {
        let kind = self.unsigned(1)?;
        let end = self.position + len;
        let value = match kind {
            1 => Value::Tensor(self.array(depth)?),
            3 => {
                let scalar = self.array(depth)?;
                let only = (scalar.element_count() == 1).then(|| scalar.values(0..1).ok()?.pop());
                only.flatten().map_or(Value::Tensor(scalar), Value::from)
            }
            2 => {
                let parts = self.inside(depth)?;
                Value::object(
                    "complex",
                    parts.children().map(|(at, it)| (at.into_owned(), it.clone())),
                )
            }
            4 => self.inside(depth)?,
            _ => Value::Bytes(Bytes(self.skip(len)?)),
        };
        if self.cut.is_none() && self.position != end {
            return Err(self.malformed("an extension that is not as long as it says"));
        }
        Ok(value)
    }

    /// A value that is of no use unless it is whole.
    fn inside(&mut self, depth: usize) -> Result<Value> {
        let value = self.value(depth)?;
        self.cut.clone().map_or(Ok(value.unwrap_or(Value::None)), Err)
    }

    fn array(&mut self, depth: usize) -> Result<Tensor> {
        let is_a_triple = self.unsigned(1)? == 0x93;
        let shape = self.inside(depth)?.as_sizes();
        let name = self.inside(depth)?;
        let marker = self.unsigned(1)?;
        let (true, Some(shape), Some(name), 0xc4..=0xc6) =
            (is_a_triple, shape, name.as_str(), marker)
        else {
            return Err(self.malformed("an array that is not a shape, a type and bytes"));
        };
        let len = self.unsigned(1 << (marker - 0xc4))?;
        let start = self.position;
        if let Err(error) = self.skip(len) {
            self.cut = Some(error);
        }
        let element = match Element::parse(name) {
            Ok(element) => element,
            Err(error) => {
                return Tensor::absent(
                    ckpt_numeric::DType::Unknown,
                    &shape,
                    error.in_file(self.file.file()),
                );
            }
        };
        if Tensor::size_of(element.stored, &shape)? != len {
            return Err(self.malformed(&format!("{len} bytes for {name} {shape:?}")));
        }
        element.decode(Tensor::stored(element.stored, &shape, self.file, start)?)
    }

    /// The array that Flax cut into flat chunks. Its lists are maps with the keys `"0"`, `"1"`, ….
    fn joined(&self, map: &Value) -> Result<Tensor> {
        let items = |name: &str| {
            let mut items = Vec::from_iter(map.child(name)?.children());
            items.sort_by_cached_key(|(key, _)| key.as_key().parse::<u64>().ok());
            Some(items.into_iter().map(|(_, item)| item))
        };
        let shape: Option<Vec<u64>> = items("shape").and_then(|it| it.map(Value::as_u64).collect());
        let chunks: Option<Vec<Tensor>> =
            items("chunks").and_then(|it| it.map(|chunk| chunk.as_tensor().cloned()).collect());
        let (Some(shape), Some(chunks @ [_, ..])) = (shape, chunks.as_deref()) else {
            return Err(self
                .cut
                .clone()
                .unwrap_or_else(|| self.malformed("a chunked array with no chunks")));
        };
        let whole = Tensor::chain(chunks)?;
        match &self.cut {
            Some(cut) => Tensor::absent(whole.dtype(), &shape, cut.clone()),
            None if whole.element_count() != element_count(&shape)?
                || whole.byte_len() != chunks.iter().map(Tensor::byte_len).sum::<u64>() =>
            {
                Err(self.malformed(&format!("chunks that do not make the shape {shape:?}")))
            }
            None => whole.cut(0, &shape),
        }
    }

    fn malformed(&self, what: &str) -> Error {
        Error::damaged(format!("it has {what}, before byte {}", self.position))
    }
}
