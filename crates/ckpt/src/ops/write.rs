//! Filling in a file whose every byte has been given its place.

use super::share::{self, CanShare};
use crate::engine::{Engine, Meter};
use crate::error::Result;
use crate::format::Body;
use crate::format::writer::{Blueprint, Frame, Image};
use crate::model::Entry;
use crate::source::zip::Crc;
use crate::source::{Location, Overlay, Sink, Span};

impl Body {
    /// The file as it is, or with `bytes` in place of its own.
    pub(super) fn copy_of(original: &Location, bytes: Option<&Span>) -> Result<Self> {
        Ok(match bytes {
            Some(bytes) => {
                Self::Rewritten(Image::joined([bytes.clone()])?, "it names the save".to_owned())
            }
            None => Self::Patched(Overlay::new(original.open()?)),
        })
    }

    pub(super) fn len(&self) -> u64 {
        match self {
            Self::Patched(overlay) => overlay.len(),
            Self::Rewritten(image, _) => image.blueprint.len,
        }
    }

    /// Writes the whole revision of the file at `original`.
    pub(super) fn write(
        &self,
        original: &Location,
        sink: &Sink,
        engine: &Engine,
        meter: &Meter,
    ) -> Result<()> {
        match self {
            Self::Patched(overlay) => {
                sink.copy(original, &|bytes| engine.advance(meter, bytes))?;
                overlay.base().require_current()?;
                sink.patch(overlay, &|_| engine.require_running())
            }
            Self::Rewritten(Image { entries, blueprint }, _) => {
                tensors(entries, blueprint, sink, engine, meter)
            }
        }
    }
}

pub fn tensors(
    entries: &[Entry],
    blueprint: &Blueprint,
    sink: &Sink,
    engine: &Engine,
    meter: &Meter,
) -> Result<()> {
    sharing(entries, blueprint, sink, &|bytes| sink.can_share(bytes), engine, meter)
}

/// Writes the file, but for the tensors whose blocks it can share.
pub(super) fn sharing(
    entries: &[Entry],
    blueprint: &Blueprint,
    sink: &Sink,
    can_share: CanShare<'_>,
    engine: &Engine,
    meter: &Meter,
) -> Result<()> {
    let put = |offset: u64, bytes: &[u8]| sink.write_at(offset, bytes);
    let runs = share::shared_runs(entries, blueprint, can_share);
    if runs.is_empty() {
        sink.allocate(blueprint.len)?;
        return each_piece(entries, blueprint, &put, engine, meter);
    }
    sink.set_len(blueprint.len)?;
    let mut is_shared = vec![false; entries.len()];
    for run in runs {
        sink.share(run.offset, &run.bytes, &|bytes| engine.advance(meter, bytes))?;
        run.entries.iter().for_each(|&at| is_shared[at] = true);
    }
    let rest = (0..entries.len()).filter(|&at| !is_shared[at]);
    let (rest, offsets): (Vec<Entry>, Vec<u64>) =
        rest.map(|at| (entries[at].clone(), blueprint.offsets[at])).unzip();
    blueprint.frame.patches(&[]).iter().try_for_each(|(offset, bytes)| put(*offset, bytes))?;
    engine.scatter(&rest, meter, |at, offset, bytes| put(offsets[at] + offset, bytes))
}

/// Hands `put` the bytes of the file, but for its padding, each piece with its offset.
pub fn each_piece(
    entries: &[Entry],
    blueprint: &Blueprint,
    put: &(dyn Fn(u64, &[u8]) -> Result<()> + Sync),
    engine: &Engine,
    meter: &Meter,
) -> Result<()> {
    let offsets = &blueprint.offsets;
    let write = |at: usize, offset: u64, bytes: &[u8]| put(offsets[at] + offset, bytes);
    match &blueprint.frame {
        Frame::Fixed(header) => put(0, header).and_then(|()| engine.scatter(entries, meter, write)),
        Frame::Checksummed(frame) => {
            let crcs: Vec<Crc> =
                entries.iter().map(|entry| Crc::new(entry.tensor.byte_len())).collect();
            engine.scatter(entries, meter, |at, offset, bytes| {
                crcs[at].observe(offset, bytes);
                write(at, offset, bytes)
            })?;
            // Only an empty tensor has had nothing observed, and its CRC is zero.
            let crcs: Vec<u32> = crcs.iter().map(|crc| crc.value().unwrap_or(0)).collect();
            frame(&crcs).iter().try_for_each(|(offset, bytes)| put(*offset, bytes))
        }
    }
}
