//! TensorFlow's tensor bundle: the checkpoints of `tf.train`, and the variables of a SavedModel.
//!
//! ```text
//! PREFIX.index                 a table: "" -> the header, a name or a slice's key -> an entry
//! PREFIX.data-00000-of-00002   the tensors' bytes end to end, each with a CRC-32C in its entry
//! ```

mod entry;
mod table;

use ckpt_numeric::DType;
use indexmap::IndexMap;
use prost::Message;

use self::entry::{BundleEntry, Header, RESOURCE, STRING, VARIANT};
use super::data_files::{DataFiles, Extent};
use super::{Audited, Contents, Flaw, Format, FormatRow, Likeness, keras, require_tensor_count};
use crate::error::{Error, Note, Result};
use crate::model::{Bytes, Tensor, Value};
use crate::source::{Location, Span};
use crate::text::{count, some_of};

pub const INDEX_SUFFIX: &str = ".index";
/// What `tf.compat.v1`'s optimizers, and BERT's, put after a variable's name for their state.
const SLOTS: [&str; 8] =
    ["Adam", "Adam_1", "adam_m", "adam_v", "Momentum", "RMSProp", "RMSProp_1", "Adagrad"];
const COUNTERS: [&str; 3] = ["global_step", "beta1_power", "beta2_power"];

pub static ROW: FormatRow = FormatRow {
    sniff,
    read_in_folder: Some(read),
    implied_suffix: Some(INDEX_SUFFIX),
    audit: Some(audit),
    is_training_state,
    ..FormatRow::read_only("TensorFlow", &[])
};

/// The magic is at the end. Unless it is compressed, a table starts with the header's empty key.
fn sniff(file: &Span, head: &[u8]) -> Option<Likeness> {
    let is_named = file.file().ends_with(INDEX_SUFFIX);
    let starts_well = matches!(head, [0, 0, 2..=16, 0x08, ..]);
    if (is_named || starts_well) && table::has_footer(file) {
        return Some(Likeness::Certain);
    }
    (is_named && starts_well).then_some(Likeness::Likely)
}

fn is_training_state(name: &str) -> bool {
    // A variable is named by the shortest way to it from the root, which for the weights of a Keras 3
    // model is through its optimizer's list of them.
    if name.contains("/_trainable_variables/") {
        return false;
    }
    name.contains("/.OPTIMIZER_SLOT/")
        || name.split('/').any(|part| part == "save_counter" || keras::names_an_optimizer(part))
        || COUNTERS.contains(&name)
        || name.rsplit_once('/').is_some_and(|(_, last)| SLOTS.contains(&last))
}

fn read(file: &Span, location: &Location) -> Result<Contents> {
    let mut rows = table::entries(file)?.into_iter();
    require_tensor_count(rows.len() as u64)?;
    let header = rows.next().filter(|(key, _)| key.is_empty());
    let header = header.and_then(|(_, value)| Header::decode(&value[..]).ok());
    let header = header.ok_or_else(|| {
        Error::unsupported("this table is no tensor bundle, and may be a checkpoint of version 1")
            .with_help("load it with TensorFlow, and save it again")
    })?;
    let name = location.name();
    let prefix = name.strip_suffix(INDEX_SUFFIX).unwrap_or(&name);
    let mut entries = IndexMap::new();
    for (key, value) in rows {
        let name = tensor_name(&key);
        let entry = BundleEntry::decode(&value[..])
            .map_err(|_| Error::damaged("its entry in the index is malformed").at_key(&name))?;
        let file = format!("{prefix}.data-{:05}-of-{:05}", entry.shard, header.shard_count);
        let extent = Extent { file, offset: entry.offset, len: entry.len };
        entries.insert(key, Located { name, entry, extent });
    }
    let with_bytes = entries.values().filter(|located| located.entry.slices.is_empty());
    let files = DataFiles::open(location, with_bytes.map(|it| (&*it.name, &it.extent)))?;
    let bundle = Bundle { index: file, entries, files, is_big_endian: header.is_big_endian };

    let mut values = Vec::new();
    let mut left_out = Vec::new();
    for (key, located) in bundle.entries.iter().filter(|(key, _)| !key.starts_with(&[0])) {
        match bundle.value(key, located).map_err(|error| error.at_key(&located.name))? {
            Some(value) => values.push((Value::text(&located.name), value)),
            None => left_out.push(&located.name),
        }
    }
    let note = (!left_out.is_empty())
        .then(|| Note::new(format!("not numbers, and so left out: {}", some_of(left_out, 3))));
    let contents = Contents {
        notes: Vec::from_iter(note),
        ..Contents::new(Format::TensorFlow, Value::map(values))
    };
    let form = format!("an index and {}", count(header.shard_count as usize, "data file"));
    Ok(bundle.files.add_to(contents.in_form(form)))
}

/// A slice's key has its tensor's name between two zero bytes.
fn tensor_name(key: &[u8]) -> String {
    let of_slice = key.strip_prefix(&[0]).and_then(|rest| rest.split(|&byte| byte == 0).next());
    String::from_utf8_lossy(of_slice.unwrap_or(key)).into_owned()
}

struct Located {
    name: String,
    entry: BundleEntry,
    extent: Extent,
}

struct Bundle<'a> {
    index: &'a Span,
    entries: IndexMap<Vec<u8>, Located>,
    files: DataFiles,
    is_big_endian: bool,
}

impl Bundle<'_> {
    fn value(&self, key: &[u8], located: &Located) -> Result<Option<Value>> {
        let entry = &located.entry;
        let shape = entry.sizes();
        match entry.data_type {
            STRING if shape.is_empty() => return Ok(self.string(located)),
            STRING | RESOURCE | VARIANT => return Ok(None),
            _ => {}
        }
        let absent =
            |dtype, error: Error| Tensor::absent(dtype, &shape, error.in_file(self.index.file()));
        let tensor = match entry.element() {
            Ok(element) => {
                let dtype = element.stored;
                let tensor = match entry.slices.is_empty() {
                    true => self.whole(dtype, located),
                    false => self.sliced(dtype, key, entry),
                };
                let tensor = tensor.or_else(|error| absent(dtype, error))?;
                element.in_byte_order(self.is_big_endian).decode(tensor)
            }
            Err(error) => absent(DType::Unknown, error),
        };
        tensor.map(|tensor| Some(Value::Tensor(tensor)))
    }

    fn whole(&self, dtype: DType, Located { entry, extent, .. }: &Located) -> Result<Tensor> {
        let shape = entry.sizes();
        let needed = Tensor::size_of(dtype, &shape)?;
        if needed != entry.len {
            let has = entry.len;
            return Err(Error::damaged(format!(
                "{dtype} {shape:?} needs {needed} bytes, and has {has}"
            )));
        }
        let bytes = self.files.bytes(extent)?.with_crc32c(table::unmasked(entry.masked_crc));
        Tensor::stored(dtype, &shape, &bytes, 0)
    }

    fn sliced(&self, dtype: DType, key: &[u8], entry: &BundleEntry) -> Result<Tensor> {
        let mut boxes = Vec::new();
        for slice in &entry.slices {
            let origin = slice.origin();
            let lacking = || Error::damaged(format!("the index lacks its slice at {origin:?}"));
            let piece = self.entries.get(&slice.key(key));
            let piece = piece.filter(|piece| piece.entry.data_type == entry.data_type);
            let piece = self.whole(dtype, piece.ok_or_else(lacking)?)?;
            boxes.push((origin, piece));
        }
        Tensor::grid(dtype, &entry.sizes(), boxes)
    }

    /// One string, such as the object graph. It is stored as its length in a varint, 4 bytes that
    /// check the length, and its bytes. The entry's CRC is of the same, with the length as a u32.
    fn string(&self, Located { entry, extent, .. }: &Located) -> Option<Value> {
        let len_for = |width: usize| {
            let len = u32::try_from(entry.len.checked_sub(4 + width as u64)?).ok()?;
            (prost::length_delimiter_len(len as usize) == width).then_some((len, width))
        };
        let (len, width) = (1..=5).find_map(len_for)?;
        let bytes = self.files.bytes(extent).ok()?;
        let parts = [Span::new_bytes(len.to_le_bytes()), bytes.tail(width as u64).ok()?];
        let summed =
            Span::concat(bytes.file(), parts).with_crc32c(table::unmasked(entry.masked_crc));
        Some(Value::Bytes(Bytes(summed.tail(8).ok()?)))
    }
}

/// A check reads every tensor, and would pass over the strings.
fn audit(file: &Audited<'_>) -> Vec<Flaw> {
    let flaw = |(name, value): &(Value, Value)| {
        let Value::Bytes(Bytes(string)) = value else { return None };
        Some(Flaw::Damage(string.verify().err()?.at_key(&name.as_key())))
    };
    file.contents.root.entries().iter().filter_map(flaw).collect()
}
