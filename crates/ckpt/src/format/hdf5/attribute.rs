//! An object's attributes, as plain values.

use super::btree;
use super::file::{Hdf5, Structure, text};
use super::heap::{FractalHeap, GlobalHeap};
use super::object::{MessageKind, Object, shared};
use super::types::{Dataspace, Datatype};
use crate::error::Result;
use crate::model::{Tensor, Value, element_count};

/// The attributes that are text or numbers. An array of them is a flat list.
pub fn all(file: &Hdf5, object: &Object, strings: &mut GlobalHeap) -> Result<Vec<(Value, Value)>> {
    let mut messages = object.all(file, MessageKind::Attribute).collect::<Result<Vec<_>>>()?;
    if let Some(mut info) = object.get(file, MessageKind::AttributeInfo)? {
        let has_order = info.take(2)?[1] & 1 != 0;
        info.skip(if has_order { 2 } else { 0 })?;
        if let Some(heap) = info.address()? {
            let mut heap = FractalHeap::read(file, heap)?;
            for mut record in btree::records(file, info.required_address()?)? {
                messages.push(heap.object(record.part(8)?)?);
            }
        }
    }
    messages.into_iter().filter_map(|message| read(file, message, strings).transpose()).collect()
}

fn read(
    file: &Hdf5,
    mut message: Structure,
    strings: &mut GlobalHeap,
) -> Result<Option<(Value, Value)>> {
    let version = message.byte()?;
    let flags = message.byte()?;
    let lens = [message.number(2)?, message.number(2)?, message.number(2)?];
    message.skip(u64::from(version > 2))?;
    let [name, datatype, dataspace] =
        lens.map(|len| message.part(if version == 1 { len.next_multiple_of(8) } else { len }));
    let own_or_shared = |part: Structure, flag: u8, kind: MessageKind| {
        if version > 1 && flags & flag != 0 { shared(file, part, kind) } else { Ok(part) }
    };
    let datatype = own_or_shared(datatype?, 1, MessageKind::Datatype)?;
    let dataspace = own_or_shared(dataspace?, 2, MessageKind::Dataspace)?;
    let Some(Dataspace { shape, .. }) = Dataspace::read(dataspace, file.length_width)? else {
        return Ok(None);
    };
    let count = element_count(&shape)?;
    let mut items: Vec<Value> = match Datatype::read(datatype)? {
        Datatype::Text => {
            let string = |_| Ok(Value::text(&text(strings.string(file, &mut message)?)));
            (0..count).map(string).collect::<Result<_>>()?
        }
        Datatype::FixedText(len @ 1..) => {
            let string = |_| Ok(Value::text(&text(message.take(len)?)));
            (0..count).map(string).collect::<Result<_>>()?
        }
        Datatype::Number(number) => {
            let bytes = message.take(Tensor::size_of(number.dtype, &shape)?)?.to_vec();
            let tensor =
                number.to_little_endian(Tensor::from_bytes(number.dtype, &shape, bytes)?)?;
            tensor.values(0..count)?.into_iter().map(Value::from).collect()
        }
        _ => return Ok(None),
    };
    let value = if shape.is_empty() { items.remove(0) } else { Value::List(items.into()) };
    Ok(Some((Value::text(&text(name?.rest())), value)))
}
