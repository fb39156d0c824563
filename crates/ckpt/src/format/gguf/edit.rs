//! Editing a header. What is not edited keeps its bytes, and the file its version and byte order.
//!
//! The data starts at the first multiple of the alignment after the header, and ggml allows no
//! other gap. So a header that grows past that point moves all the data. One that shrinks can be
//! filled out with the key `ckpt.pad`, whose text is `v1` and then spaces.

use ckpt_numeric::DType;
use foldhash::HashMap;

use super::cursor::Cursor;
use super::encoder::{Dialect, TypedKey, kind_of};
use super::types::{self, STRING};
use super::{PADDING, TensorRow, fits_ggml, read_row};
use crate::error::{Error, Note, Result};
use crate::format::writer::Image;
use crate::format::{Body, Revision};
use crate::model::edit::{Action, Edit, Typing};
use crate::model::{Entry, Key, Tensor, Value};
use crate::source::{Overlay, Span};
use crate::transform::{elementwise, fit};

/// A smaller file is rewritten in a moment, which is better than leaving a key of ours in it.
const MIN_PADDED_FILE_BYTES: u64 = 64 << 20;

/// A row with its bytes, unless its size is unknown.
type RowWithBytes = (TensorRow, Option<Span>);

struct Header {
    dialect: Dialect,
    fields: HeaderList<TypedKey>,
    rows: HeaderList<RowWithBytes>,
    /// Whether the data can no longer stay as it lies.
    is_rearranged: bool,
}

/// A header's fields or rows in their order, which are found by the keys that they had.
struct HeaderList<T> {
    /// `None` once removed.
    items: Vec<Option<T>>,
    positions: HashMap<String, usize>,
}

impl<T> HeaderList<T> {
    fn new(items: impl Iterator<Item = T>, key_of: impl Fn(&T) -> &Key) -> Self {
        let mut table = Self { items: Vec::new(), positions: HashMap::default() };
        for (at, item) in items.enumerate() {
            table.positions.entry(key_of(&item).as_key().into_owned()).or_insert(at);
            table.items.push(Some(item));
        }
        table
    }

    fn position(&self, key: &Key) -> Result<usize> {
        self.positions.get(&*key.as_key()).copied().ok_or_else(gone)
    }
}

pub fn revise(file: &Span, root: &Value, edits: &[Edit], in_place: bool) -> Result<Revision> {
    let mut cursor = Cursor::after_version(file)?;
    let dialect = Dialect { version: cursor.version, big_endian: cursor.big_endian };
    let row_count = cursor.size()?;
    let key_count = cursor.size()?;
    let fields = dialect.fields(&mut cursor, key_count)?;
    let rows = (0..row_count).map(|_| read_row(&mut cursor)).collect::<Result<Vec<_>>>()?;
    let old_alignment = dialect.alignment(&fields)?;
    let start = cursor.position().next_multiple_of(old_alignment);
    let data = file.tail(start.min(file.len()))?;
    let with_bytes = |row: TensorRow| {
        let bytes = row.byte_len().and_then(|len| data.slice(row.offset, len).ok());
        (row, bytes)
    };
    let mut header = Header {
        dialect,
        fields: HeaderList::new(fields.into_iter(), |(key, _)| key),
        rows: HeaderList::new(rows.into_iter().map(with_bytes), |(row, _)| &row.name),
        is_rearranged: false,
    };
    let mut root = root.clone();
    for edit in edits {
        header.apply(&mut root, edit).map_err(|error| error.at_key(&edit.name(&root)))?;
    }

    let fields = header.fields.items.into_iter().flatten();
    let mut fields: Vec<TypedKey> = fields.filter(|(key, _)| key.as_key() != PADDING).collect();
    let (mut rows, bytes): (Vec<TensorRow>, Vec<_>) =
        header.rows.items.into_iter().flatten().unzip();
    let alignment = dialect.alignment(&fields)?;
    if header.is_rearranged || alignment != old_alignment {
        let image = rearranged(dialect, &fields, &mut rows, bytes, alignment)?;
        return Ok(Body::Rewritten(image, "its tensors have to move".to_owned()).into());
    }

    let mut new = dialect.header(&fields, &rows)?;
    let new_start = (new.len() as u64).next_multiple_of(old_alignment);
    let mut notes = Vec::new();
    if new_start < start && in_place && file.len() >= MIN_PADDED_FILE_BYTES {
        fields.push(dialect.padding(0)?);
        if let Some(spaces) = (start as usize).checked_sub(dialect.header(&fields, &rows)?.len()) {
            fields.pop();
            fields.push(dialect.padding(spaces)?);
            new = dialect.header(&fields, &rows)?;
            notes.push(Note::new(format!(
                "the key {PADDING} fills out the shorter header, so that no tensor has to move"
            )));
        }
    }
    let new_start = (new.len() as u64).next_multiple_of(old_alignment);
    let body = if new_start == start && start <= file.len() {
        new.resize(start as usize, 0);
        Body::Patched(Overlay::after(
            file,
            Overlay::difference(&file.slice(0, start)?, &Span::new_bytes(new))?,
        )?)
    } else {
        let why = format!(
            "its header takes {new_start} bytes and not {start}, so the tensors have to move"
        );
        let len = new_start + data.len();
        Body::Rewritten(Image::placed([(0, Span::new_bytes(new)), (new_start, data)], len)?, why)
    };
    Ok(Revision { notes, ..body.into() })
}

fn rearranged(
    dialect: Dialect,
    fields: &[TypedKey],
    rows: &mut [TensorRow],
    bytes: Vec<Option<Span>>,
    alignment: u64,
) -> Result<Image> {
    let mut parts = Vec::new();
    let mut end = 0;
    for (row, bytes) in rows.iter_mut().zip(bytes) {
        let unsized_row = || {
            Error::unsupported("its size is not known, so it cannot be moved")
                .at_key(&row.name.as_key())
        };
        let bytes = bytes.ok_or_else(unsized_row)?;
        (row.offset, end) = (end, (end + bytes.len()).next_multiple_of(alignment));
        parts.push((row.offset, bytes));
    }
    let header = Span::new_bytes(dialect.header(fields, rows)?);
    let start = header.len().next_multiple_of(alignment);
    let parts = parts.into_iter().map(|(offset, bytes)| (start + offset, bytes));
    Image::placed([(0, header)].into_iter().chain(parts), start + end)
}

impl Header {
    /// `root` follows the edits to arrays, since several can be to one.
    fn apply(&mut self, root: &mut Value, edit: &Edit) -> Result<()> {
        let Some((key, old)) = edit.path.first().and_then(|&at| root.entries().get(at)).cloned()
        else {
            return match &edit.action {
                Action::Insert(key, Value::Tensor(tensor), _) => {
                    self.is_rearranged = true;
                    self.row(key, tensor).map(|row| self.rows.items.push(Some(row)))
                }
                Action::Insert(key, value, typing) => self
                    .field(key, value, *typing, &[])
                    .map(|field| self.fields.items.push(Some(field))),
                _ => Err(Error::invalid("the whole file cannot be set")),
            };
        };
        if old.as_tensor().is_some() {
            let at = self.rows.position(&key)?;
            self.is_rearranged |= !matches!(edit.action, Action::Rename(_));
            self.rows.items[at] = match (&edit.action, self.rows.items[at].take()) {
                (Action::Remove, _) | (_, None) => None,
                (Action::Rename(name), Some((row, bytes))) => {
                    require_fit(name, &old)?;
                    Some((TensorRow { name: name.clone(), ..row }, bytes))
                }
                (Action::Put(Value::Tensor(tensor), _), Some((row, _))) => {
                    Some(self.row(&row.name, tensor)?)
                }
                _ => return Err(Error::invalid("a GGUF's tensor can only become another tensor")),
            };
            return Ok(());
        }

        let at = self.fields.position(&key)?;
        let Some((name, encoded)) = self.fields.items[at].take() else { return Ok(()) };
        self.fields.items[at] = match (&edit.action, &edit.path[1..]) {
            (Action::Remove, []) => None,
            (Action::Rename(name), []) => Some((name.clone(), encoded)),
            (Action::Put(value, typing), []) => Some(self.field(&name, value, *typing, &encoded)?),
            (Action::Put(value, _), &[position]) => {
                let list =
                    root.replace_item(edit.path[0], position, value.clone()).ok_or_else(gone)?;
                Some(self.field(&name, list, Typing::Kept, &encoded)?)
            }
            _ => {
                return Err(Error::unsupported("this cannot be done to a GGUF's key")
                    .with_help("set the whole key"));
            }
        };
        Ok(())
    }

    fn field(&self, key: &Key, value: &Value, typing: Typing, old: &[u8]) -> Result<TypedKey> {
        let kind = match typing {
            Typing::Kept => self.dialect.item_kind(old),
            Typing::Number(dtype) => kind_of(dtype)?,
            Typing::Usual => usual_kind(value)?,
        };
        Ok((key.clone(), self.dialect.value(value, kind)?))
    }

    fn row(&self, name: &Key, tensor: &Tensor) -> Result<RowWithBytes> {
        require_fit(name, &Value::Tensor(tensor.clone()))?;
        let dtype = tensor.dtype();
        let type_id =
            types::id(dtype).ok_or_else(|| Error::unsupported(format!("GGUF has no {dtype}")))?;
        let stored =
            if self.dialect.big_endian { elementwise::swap_bytes(tensor)? } else { tensor.clone() };
        Ok((
            TensorRow { name: name.clone(), shape: tensor.shape().to_vec(), type_id, offset: 0 },
            Some(stored.bytes()),
        ))
    }
}

fn require_fit(name: &Key, tensor: &Value) -> Result<()> {
    match tensor
        .as_tensor()
        .is_some_and(|tensor| fits_ggml(&Entry::new(name.as_key(), tensor.clone())))
    {
        true => Ok(()),
        false => Err(Error::invalid(
            "ggml loads no tensor with a name of 64 bytes, or with more than 4 axes",
        )),
    }
}

/// The type that llama.cpp expects of most such values.
fn usual_kind(value: &Value) -> Result<u32> {
    let items = value.one_or_more();
    let candidates: &[DType] = match (items.first(), value.as_list()) {
        (None | Some(Value::Str(_) | Value::Bytes(_)), _) => return Ok(STRING),
        (Some(Value::Bool(_)), _) => &[DType::BOOL],
        _ if items.iter().any(|item| matches!(item, Value::Float(_))) => &[DType::F32, DType::F64],
        (_, None) => &[DType::U32, DType::I32, DType::I64, DType::U64],
        (_, Some(_)) => &[DType::I32, DType::I64, DType::U64],
    };
    let holds = |dtype: &&DType| items.iter().all(|item| fit::number(item, **dtype).is_ok());
    kind_of(
        *candidates
            .iter()
            .find(holds)
            .ok_or_else(|| Error::invalid(format!("GGUF has no type for {value}")))?,
    )
}

fn gone() -> Error {
    Error::invalid("it is not in the file")
}
