//! Both versions of HDF5's B-trees. They are only ever gone through whole.

use super::file::{Hdf5, Structure, malformed, width_for};
use crate::error::Result;

const WHAT: &str = "B-tree";
const MAX_LEVELS: u64 = 32;
/// A node of version 2 has a signature, a version and a type, and ends in a checksum.
const NODE_PREFIX: u64 = 6;
const NODE_OVERHEAD: u64 = NODE_PREFIX + 4;

/// The leaves of a tree of version 1: each key, with the address that follows it.
pub fn leaves(file: &Hdf5, root: u64, key_len: u64) -> Result<Vec<(Structure, u64)>> {
    let mut nodes = vec![root];
    let mut leaves = Vec::new();
    while let Some(address) = nodes.pop() {
        let head_len = 8 + 2 * file.address_width;
        let mut head = file.read(address, head_len, WHAT)?.signed(b"TREE")?;
        let is_leaf = head.take(2)?[1] == 0;
        let count = head.number(2)?;
        let mut body =
            file.read(address + head_len, count * (key_len + file.address_width), WHAT)?;
        let entries = (0..count).map(|_| Ok((body.part(key_len)?, body.required_address()?)));
        let entries = entries.collect::<Result<Vec<_>>>()?;
        if is_leaf {
            leaves.extend(entries);
        } else {
            nodes.extend(entries.iter().rev().map(|(_, child)| child));
        }
    }
    Ok(leaves)
}

/// The records of a tree of version 2, in no order.
pub fn records(file: &Hdf5, header: u64) -> Result<Vec<Structure>> {
    let len = 18 + file.address_width + file.length_width;
    let mut header = file.read_summed(header, len, WHAT)?.signed(b"BTHD")?;
    header.skip(2)?;
    let node_len = header.number(4)?;
    let record_len = header.number(2)?;
    let depth = header.number(2)?;
    header.skip(2)?;
    let Some(root) = header.address()? else { return Ok(Vec::new()) };
    if record_len < 8 || depth > MAX_LEVELS {
        return Err(malformed(WHAT));
    }
    let widths = Widths::of(file, node_len, record_len, depth);
    let mut nodes = vec![(root, header.number(2)?, depth as usize)];
    let mut records = Vec::new();
    while let Some((address, count, depth)) = nodes.pop() {
        let (signature, children, total_width) = match depth {
            0 => (b"BTLF", 0, 0),
            _ => (b"BTIN", count + 1, widths.totals[depth - 1]),
        };
        let pointer_len = file.address_width + widths.count + total_width;
        let len = NODE_PREFIX + count * record_len + children * pointer_len;
        let mut node = file.read_summed(address, len, WHAT)?.signed(signature)?;
        node.skip(2)?;
        for _ in 0..count {
            records.push(node.part(record_len)?);
        }
        for _ in 0..children {
            nodes.push((node.required_address()?, node.number(widths.count)?, depth - 1));
            node.skip(total_width)?;
        }
    }
    Ok(records)
}

/// The widths of the two counts beside a child's address, which follow from what a node can hold.
struct Widths {
    count: u64,
    /// Of all the records under a child, by that child's depth.
    totals: Vec<u64>,
}

impl Widths {
    fn of(file: &Hdf5, node_len: u64, record_len: u64, depth: u64) -> Self {
        let room = node_len.saturating_sub(NODE_OVERHEAD);
        let mut most_below = room / record_len;
        let mut widths = Self { count: width_for(most_below), totals: vec![0] };
        for level in 0..depth as usize {
            let pointer_len = file.address_width + widths.count + widths.totals[level];
            let most = room.saturating_sub(pointer_len) / (record_len + pointer_len);
            most_below = most_below.saturating_mul(most + 1).saturating_add(most);
            widths.totals.push(width_for(most_below));
        }
        widths
    }
}
