//! An object's header: the messages that make it a group or a dataset.

use super::file::{Hdf5, Structure, malformed};
use crate::error::{Error, Result};

const WHAT: &str = "object header";
const CONTINUATION: u64 = 0x10;
const IS_SHARED: u8 = 2;

/// The types of message that are read.
#[derive(Clone, Copy)]
pub enum MessageKind {
    Dataspace = 0x01,
    LinkInfo = 0x02,
    Datatype = 0x03,
    FillValue = 0x05,
    Link = 0x06,
    ExternalFiles = 0x07,
    Layout = 0x08,
    Filters = 0x0B,
    Attribute = 0x0C,
    SymbolTable = 0x11,
    AttributeInfo = 0x15,
}

struct Message {
    kind: u64,
    flags: u8,
    body: Structure,
}

pub struct Object {
    messages: Vec<Message>,
}

/// How each message starts.
#[derive(Clone, Copy)]
struct Framing {
    kind_width: u64,
    /// The bytes between its flags and its body.
    gap: u64,
    has_checksums: bool,
}

impl Object {
    pub fn read(file: &Hdf5, address: u64) -> Result<Self> {
        let (first, framing) = first_block(file, address)?;
        let mut blocks = vec![first];
        let mut messages = Vec::new();
        while let Some(mut block) = blocks.pop() {
            while block.left() >= framing.kind_width + 3 + framing.gap {
                let kind = block.number(framing.kind_width)?;
                let len = block.number(2)?;
                let flags = block.byte()?;
                block.skip(framing.gap)?;
                let mut body = block.part(len)?;
                file.spend(0)?;
                if kind != CONTINUATION {
                    messages.push(Message { kind, flags, body });
                    continue;
                }
                let address = body.required_address()?;
                let len = body.length()?;
                blocks.push(match framing.has_checksums {
                    true => {
                        file.read_summed(address, len.saturating_sub(4), WHAT)?.signed(b"OCHK")?
                    }
                    false => file.read(address, len, WHAT)?,
                });
            }
        }
        Ok(Self { messages })
    }

    /// The messages of a kind.
    pub fn all(&self, file: &Hdf5, kind: MessageKind) -> impl Iterator<Item = Result<Structure>> {
        let messages = self.messages.iter().filter(move |message| message.kind == kind as u64);
        messages.map(move |message| match message.flags & IS_SHARED {
            0 => Ok(message.body.clone()),
            _ => shared(file, message.body.clone(), kind),
        })
    }

    pub fn get(&self, file: &Hdf5, kind: MessageKind) -> Result<Option<Structure>> {
        self.all(file, kind).next().transpose()
    }

    pub fn required(&self, file: &Hdf5, kind: MessageKind) -> Result<Structure> {
        self.get(file, kind)?.ok_or_else(|| malformed(WHAT))
    }
}

/// The message that `reference` stands for, which another object keeps, as a named datatype does.
pub fn shared(file: &Hdf5, mut reference: Structure, kind: MessageKind) -> Result<Structure> {
    if !matches!(reference.take(2)?, [2, _] | [3, 2]) {
        return Err(Error::unsupported("HDF5's tables of shared messages are not read"));
    }
    let mut messages = Object::read(file, reference.required_address()?)?.messages.into_iter();
    let own = messages.find(|it| it.kind == kind as u64 && it.flags & IS_SHARED == 0);
    own.map(|message| message.body).ok_or_else(|| malformed(WHAT))
}

fn first_block(file: &Hdf5, address: u64) -> Result<(Structure, Framing)> {
    let mut start = file.read(address, 16, WHAT)?;
    if start.rest()[0] == 1 {
        start.skip(8)?;
        let block = file.read(address + 16, start.number(4)?, WHAT)?;
        return Ok((block, Framing { kind_width: 2, gap: 3, has_checksums: false }));
    }
    let flags = start.signed(b"OHDR")?.take(2)?[1];
    let bytes_if = |flag: u8, len: u64| if flags & flag != 0 { len } else { 0 };
    let before_len = 6 + bytes_if(0x20, 16) + bytes_if(0x10, 4);
    let width = 1 << (flags & 3);
    let len = file.read(address + before_len, width, WHAT)?.number(width)?;
    let mut block = file.read_summed(address, len.saturating_add(before_len + width), WHAT)?;
    block.skip(before_len + width)?;
    Ok((block, Framing { kind_width: 1, gap: bytes_if(4, 2), has_checksums: true }))
}
