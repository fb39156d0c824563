//! Where a checkpoint's bytes are, and in which dtypes.

use ckpt::{Entry, Tensors, Totals};
use indexmap::IndexSet;

use crate::render::units::{counted, listed, percent, size};
use crate::report::figure::{Cell, Grid, HeatMap, Swatch, Treemap};
use crate::report::page::{Block, Section};

pub fn bytes(tensors: &Tensors) -> Option<Section> {
    let untied = tensors.entries.iter().zip(tensors.ties()).filter(|(_, tie)| tie.is_none());
    let treemap = Treemap::of(untied.map(|(entry, _)| (&*entry.name, entry.tensor.byte_len())))?;
    let caption =
        "Area is size. A tile is one kind of tensor, and the lines divide it into layers.";
    Some(Section::new("bytes", "Where the bytes are", caption).with(Block::Treemap(treemap)))
}

pub fn dtypes(entries: &[Entry], totals: &[Totals]) -> Option<Section> {
    let all: f64 = totals.iter().map(|dtype| dtype.bytes as f64).sum();
    if all == 0.0 {
        return None;
    }
    let swatch = |(rank, dtype): (usize, &Totals)| {
        let share = percent(dtype.bytes as f64 / all);
        Swatch::category(rank, format!("{}: {}, {share}", dtype.name, size(dtype.bytes)))
    };
    let swatches: Vec<Swatch> = totals.iter().enumerate().map(swatch).collect();
    let cell = |members: &[&Entry]| {
        let names: IndexSet<&str> =
            members.iter().map(|entry| entry.tensor.dtype().name()).collect();
        let rank = totals.iter().position(|dtype| names.len() == 1 && dtype.name == names[0]);
        let what = match members {
            [only] => only.tensor.to_string(),
            _ => format!(
                "{} of {}",
                counted(members.len(), "tensor"),
                listed(names.iter().map(Some))
            ),
        };
        let bytes =
            members.iter().map(|entry| entry.tensor.byte_len()).fold(0, u64::saturating_add);
        let swatch =
            rank.map_or_else(|| Swatch::mark("mixed", "", "mixed"), |at| swatches[at].clone());
        Cell::of(swatch, format!("{what}, {}", size(bytes)))
    };
    let grid = Grid::of(entries, |entry| &entry.name, |entry| entry.tensor.byte_len() as f64);
    let map = HeatMap::by_layer(&grid, cell).keyed_first(swatches.clone());
    let caption = "The dtype or quantization type of each kind of tensor, layer by layer.";
    Some(
        Section::new("dtypes", "Dtypes", caption)
            .with(Block::HeatMap(map))
            .omitting(grid.omitted("smallest")),
    )
}
