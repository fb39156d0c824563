//! GGUF, versions 1 to 3, in either byte order.
//!
//! ```text
//! "GGUF" | u32 version | count of tensors | count of keys
//! each key:    string | u32 type | value
//! each tensor: string | u32 rank | dimensions, innermost first | u32 type | u64 offset in the data
//! padding to general.alignment | data
//! ```
//! Counts, dimensions and the lengths of strings are u32 in version 1 and u64 after it. A
//! big-endian file has no flag: its version reads as a multiple of 65,536.

mod audit;
mod cursor;
mod edit;
mod encoder;
mod key_types;
mod listing;
mod review;
mod types;
mod write;

use ckpt_numeric::{Class, DType};
use foldhash::HashSet;

use self::cursor::Cursor;
pub use self::review::review;
pub use self::write::{Measure, ModelKeys, can_hold, fits_ggml};
use super::writer::{Aliasing, Writer};
use super::{Contents, Format, FormatRow, Likeness, PlainValues};
use crate::error::{Error, Result};
use crate::model::{Key, Tensor, Value};
use crate::source::Span;
use crate::transform::elementwise;

pub static ROW: FormatRow = FormatRow {
    sniff: |_, head| head.starts_with(b"GGUF").then_some(Likeness::Certain),
    read: |file| read(file, false),
    read_packed: Some(|file| read(file, true)),
    read_json: listing::read_listing,
    writer: Some(Writer {
        format: Format::Gguf,
        extensions: &["gguf"],
        aliasing: Aliasing::Impossible,
        can_hold,
        widens: false,
        model_stem: "model",
        plan: write::plan,
        plan_padded: Some(write::plan_padded),
    }),
    revise: edit::revise,
    audit: Some(audit::gaps),
    carries_over: |_, value| value.as_tensor().is_none(),
    plain_values: PlainValues::Typed,
    needed_type: key_types::needed,
    warning_for_key,
    stated_quantization: |root| types::mix_name(root.child("general.file_type")?.as_u64()?),
    has_own_split: true,
    can_end_blank: true,
    ..FormatRow::new("GGUF", &["gguf"])
};

const ALIGNMENT: &str = "general.alignment";
const DEFAULT_ALIGNMENT: u64 = 32;
/// The key that fills out a header so that tensors can stay where they are.
const PADDING: &str = "ckpt.pad";

/// A row of the tensor table.
struct TensorRow {
    name: Key,
    shape: Vec<u64>,
    type_id: u32,
    offset: u64,
}

fn read(file: &Span, packs_lists: bool) -> Result<Contents> {
    let mut cursor = Cursor::after_version(file)?;
    cursor.packs_lists = packs_lists;
    // The smallest row and the smallest key, in version 1.
    let tensor_count = cursor.count(20)?;
    let key_count = cursor.count(9)?;
    super::require_tensor_count(tensor_count)?;
    let mut entries = Vec::new();
    for _ in 0..key_count {
        let key = cursor.string()?;
        let value = cursor.typed_value().map_err(|error| error.at_key(&key.as_key()))?;
        entries.push((key, value));
    }
    let rows = (0..tensor_count).map(|_| read_row(&mut cursor)).collect::<Result<Vec<_>>>()?;
    require_distinct(entries.iter().map(|(key, _)| key), "key")?;
    require_distinct(rows.iter().map(|row| &row.name), "tensor")?;

    let alignment = alignment(&entries)?;
    let data = Data::new(
        file,
        cursor.position().next_multiple_of(alignment),
        alignment,
        &rows,
        cursor.big_endian,
    );
    for row in &rows {
        let tensor = data.tensor(row).map_err(|error| error.at_key(&row.name.as_key()))?;
        entries.push((row.name.clone(), Value::Tensor(tensor)));
    }
    let form = format!(
        "version {}{}",
        cursor.version,
        if cursor.big_endian { ", big-endian" } else { "" }
    );
    Ok(Contents {
        problem: data.truncated,
        ..Contents::new(Format::Gguf, Value::map(entries)).in_form(form)
    })
}

fn warning_for_key(key: &str) -> Option<&'static str> {
    let is_of_the_split = key.split('.').next() == Some("split");
    is_of_the_split.then_some("the parts of a split GGUF are found and counted by these keys")
}

fn read_row(cursor: &mut Cursor) -> Result<TensorRow> {
    let name = cursor.string()?;
    let rank = cursor.u32()?;
    let mut shape =
        (0..cursor.claim(rank.into(), 4)?).map(|_| cursor.size()).collect::<Result<Vec<_>>>()?;
    shape.reverse();
    Ok(TensorRow { name, shape, type_id: cursor.u32()?, offset: cursor.u64()? })
}

fn require_distinct<'a>(mut names: impl Iterator<Item = &'a Key>, what: &str) -> Result<()> {
    let mut seen = HashSet::default();
    match names.find(|name| name.as_str().is_some_and(|name| !seen.insert(name))) {
        Some(name) => {
            Err(Error::damaged(format!("the {what} occurs twice")).at_key(&name.as_key()))
        }
        None => Ok(()),
    }
}

fn alignment(entries: &[(Key, Value)]) -> Result<u64> {
    let Some((_, value)) = entries.iter().find(|(key, _)| key.as_str() == Some(ALIGNMENT)) else {
        return Ok(DEFAULT_ALIGNMENT);
    };
    let alignment = value.as_u64().filter(|value| value.is_power_of_two());
    alignment
        .ok_or_else(|| Error::damaged(format!("{value} is not a power of two")).at_key(ALIGNMENT))
}

impl TensorRow {
    fn byte_len(&self) -> Option<u64> {
        Tensor::size_of(types::dtype(self.type_id)?, &self.shape).ok()
    }
}

/// The data section.
struct Data<'a> {
    file: &'a Span,
    start: u64,
    alignment: u64,
    big_endian: bool,
    /// Where the tensors that take up room start, sorted.
    offsets: Vec<u64>,
    truncated: Option<Error>,
}

impl<'a> Data<'a> {
    fn new(
        file: &'a Span,
        start: u64,
        alignment: u64,
        rows: &[TensorRow],
        big_endian: bool,
    ) -> Self {
        let mut offsets: Vec<u64> =
            rows.iter().filter(|row| row.byte_len() != Some(0)).map(|row| row.offset).collect();
        offsets.sort_unstable();
        let end =
            rows.iter().filter_map(|row| Some(row.offset.saturating_add(row.byte_len()?))).max();
        let truncated = end.and_then(|end| file.require(start, end).err());
        Self { file, start, alignment, big_endian, offsets, truncated }
    }

    fn tensor(&self, row: &TensorRow) -> Result<Tensor> {
        let absent = |dtype, reason: Error| {
            Tensor::absent(dtype, &row.shape, reason.in_file(self.file.file()))
        };
        let Some(dtype) = types::dtype(row.type_id) else {
            return absent(DType::Unknown, types::unknown(row.type_id));
        };
        if !row.shape.last().unwrap_or(&1).is_multiple_of(dtype.block_elements()) {
            let message =
                format!("its rows are not whole {dtype} blocks of {}", dtype.block_elements());
            return absent(DType::Unknown, Error::damaged(message));
        }
        let (len, start) =
            (Tensor::size_of(dtype, &row.shape)?, self.start.saturating_add(row.offset));
        if len > 0
            && let Some(room) = self.room(row.offset)
        {
            // Forks give the newest ids other meanings, and only the size gives that away.
            let loose = row.type_id >= types::FIRST_DISPUTED_ID
                && room > len.next_multiple_of(self.alignment);
            if room < len || loose {
                let message = format!(
                    "as {dtype} it takes {len} bytes, but the next tensor starts after {room}"
                );
                let mut error = Error::damaged(message);
                if row.type_id >= types::FIRST_DISPUTED_ID {
                    error = error.with_help(format!(
                        "a fork of llama.cpp may have written it, in which type {} is another",
                        row.type_id
                    ));
                }
                return absent(dtype, error);
            }
        }
        if let Some(truncated) = self.truncated.as_ref()
            && self.file.require(start, len).is_err()
        {
            return absent(dtype, truncated.clone());
        }
        let stored = Tensor::stored(dtype, &row.shape, self.file, start)?;
        match (self.big_endian, dtype.class(), types::scale_offsets(dtype)) {
            (false, ..) => Ok(stored),
            (true, Class::Block, Some(scales)) => {
                elementwise::in_place(&stored, move |dtype, bytes| {
                    for block in bytes.chunks_exact_mut(dtype.block_bytes() as usize) {
                        scales.iter().for_each(|&at| block.swap(at, at + 1));
                    }
                })
            }
            (true, Class::Block, None) => {
                absent(dtype, Error::unsupported(format!("{dtype} has no defined big-endian form")))
            }
            (true, ..) => elementwise::swap_bytes(&stored),
        }
    }

    /// The distance from the tensor at `offset` to the next, unless it is the last.
    fn room(&self, offset: u64) -> Option<u64> {
        self.offsets
            .get(self.offsets.partition_point(|&other| other < offset) + 1)
            .map(|next| next - offset)
    }
}
