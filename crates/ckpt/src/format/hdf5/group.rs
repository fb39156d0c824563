//! The members of a group, in each of the three ways that HDF5 keeps them.

use super::btree;
use super::file::{Hdf5, Structure, malformed, text};
use super::heap::FractalHeap;
use super::object::{MessageKind, Object};
use crate::error::Result;
use crate::text::natural_order;

pub struct GroupMember {
    pub name: String,
    /// `None` for a link by path, or to another file.
    pub object: Option<u64>,
}

pub fn links(file: &Hdf5, group: &Object) -> Result<Vec<GroupMember>> {
    let mut links = group
        .all(file, MessageKind::Link)
        .map(|message| link(message?))
        .collect::<Result<Vec<_>>>()?;
    if let Some(table) = group.get(file, MessageKind::SymbolTable)? {
        links.extend(symbols(file, table)?);
    }
    if let Some(mut info) = group.get(file, MessageKind::LinkInfo)? {
        let has_order = info.take(2)?[1] & 1 != 0;
        info.skip(if has_order { 8 } else { 0 })?;
        if let Some(heap) = info.address()? {
            let mut heap = FractalHeap::read(file, heap)?;
            for mut record in btree::records(file, info.required_address()?)? {
                record.skip(4)?;
                links.push(link(heap.object(record)?)?);
            }
        }
    }
    links.sort_by(|a, b| natural_order(&a.name, &b.name));
    Ok(links)
}

fn link(mut message: Structure) -> Result<GroupMember> {
    let flags = message.take(2)?[1];
    let is_hard = flags & 8 == 0 || message.byte()? == 0;
    let order_width = if flags & 4 != 0 { 8 } else { 0 };
    message.skip(order_width + u64::from(flags & 0x10 != 0))?;
    let len = message.number(1 << (flags & 3))?;
    let name = text(message.take(len)?);
    Ok(GroupMember { name, object: is_hard.then(|| message.required_address()).transpose()? })
}

/// The original form: a B-tree of symbol nodes, with the names in a local heap.
fn symbols(file: &Hdf5, mut table: Structure) -> Result<Vec<GroupMember>> {
    const WHAT: &str = "symbol table";
    let addresses = file.address_width;
    let lengths = file.length_width;
    let tree = table.required_address()?;
    let heap = table.required_address()?;
    let mut heap = file.read(heap, 8 + 2 * lengths + addresses, WHAT)?.signed(b"HEAP")?;
    heap.skip(4)?;
    let names_len = heap.length()?;
    heap.skip(lengths)?;
    let names = file.read(heap.required_address()?, names_len, WHAT)?;
    let mut links = Vec::new();
    for (_, node) in btree::leaves(file, tree, lengths)? {
        let mut head = file.read(node, 8, WHAT)?.signed(b"SNOD")?;
        head.skip(2)?;
        let count = head.number(2)?;
        let mut entries = file.read(node + 8, count * (lengths + addresses + 24), WHAT)?;
        for _ in 0..count {
            let name = names.rest().get(entries.length()? as usize..);
            let name = text(name.ok_or_else(|| malformed(WHAT))?);
            file.spend(name.len() as u64)?;
            links.push(GroupMember { name, object: entries.address()? });
            entries.skip(24)?;
        }
    }
    Ok(links)
}
