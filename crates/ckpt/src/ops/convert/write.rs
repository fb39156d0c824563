//! Filling in the planned files.

use super::plan::{Content, Output};
use crate::engine::{Engine, Meter};
use crate::error::Result;
use crate::format::writer::{Blueprint, Frame};
use crate::model::Entry;
use crate::source::output::{Sink, Staging};
use crate::source::zip::Crc;

pub fn all(outputs: &[Output], staging: &mut Staging, engine: &Engine) -> Result<()> {
    let meter = engine.meter("writing", outputs.iter().flat_map(Output::entries));
    for output in outputs {
        let sink = staging.create(&output.name, output.len())?;
        match &output.content {
            Content::Bytes(bytes) => sink.write_at(0, bytes)?,
            Content::Tensors { manifest, blueprint } => {
                tensors(&manifest.entries, blueprint, &sink, engine, &meter)?
            }
        }
    }
    engine.require_running()
}

fn tensors(
    entries: &[Entry],
    blueprint: &Blueprint,
    sink: &Sink,
    engine: &Engine,
    meter: &Meter,
) -> Result<()> {
    let offsets = &blueprint.offsets;
    let write = |at: usize, offset: u64, bytes: &[u8]| sink.write_at(offsets[at] + offset, bytes);
    match &blueprint.frame {
        Frame::Fixed(header) => {
            sink.write_at(0, header).and_then(|()| engine.scatter(entries, meter, write))
        }
        Frame::Checksummed(frame) => {
            let crcs: Vec<Crc> =
                entries.iter().map(|entry| Crc::new(entry.tensor.byte_len())).collect();
            engine.scatter(entries, meter, |at, offset, bytes| {
                crcs[at].observe(offset, bytes);
                write(at, offset, bytes)
            })?;
            // Only an empty tensor has had nothing observed, and its CRC is zero.
            let crcs: Vec<u32> = crcs.iter().map(|crc| crc.value().unwrap_or(0)).collect();
            frame(&crcs).iter().try_for_each(|(offset, bytes)| sink.write_at(*offset, bytes))
        }
    }
}
