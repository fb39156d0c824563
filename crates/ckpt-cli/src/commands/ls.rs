use ckpt::{Checkpoint, Entry, ErrorKind, Order, Tensors, View};
use clap::{Args, ValueEnum};

use crate::args::Selection;
use crate::console::Console;
use crate::progress;
use crate::render::listing::{self, Listing};
use crate::render::units::counted;

/// List tensors: name, dtype, shape and size
///
/// A pattern is a name, a part of one, or a glob whose * crosses dots.
#[derive(Args)]
#[command(after_help = "\
Examples:
  ckpt ls model.safetensors
  ckpt ls model/ layers.1 '*.norm.weight'   layers.1 does not match layers.10
  ckpt ls model/ --values 5                 Reads only those values
  ckpt ls model/ --sort size | head
  ckpt ls run/ --files                      Which ranks hold each tensor
  ckpt ls run/ --view optimizer --sha256")]
pub struct Ls {
    #[command(flatten)]
    selection: Selection,

    /// Show the first N values of each tensor
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(..=65536))]
    values: Option<u64>,

    /// Show the SHA-256 of each tensor's row-major, little-endian bytes
    #[arg(long)]
    sha256: bool,

    /// Show which files each tensor is in. The stored view of several files always does
    #[arg(long)]
    files: bool,

    /// The order
    #[arg(long, value_enum, ignore_case = true, default_value = "name")]
    sort: Sort,
}

#[derive(Clone, Copy, ValueEnum)]
enum Sort {
    /// By name, with numbers in their natural order
    Name,
    /// The largest first
    Size,
    /// By dtype
    Dtype,
    /// By file
    File,
    /// As the checkpoint has them
    None,
}

impl Ls {
    pub fn run(self, console: &mut Console) -> anyhow::Result<()> {
        let mut checkpoint = self.selection.input.open_for_a_glance()?;
        let mut tensors = checkpoint.take_tensors(self.selection.scope())?;
        let misses = self.selection.narrow(&mut tensors)?;
        match self.sort {
            Sort::Name => tensors.sort(Order::Name),
            Sort::Size => tensors.sort(Order::Size),
            Sort::Dtype => tensors.sort(Order::DType),
            Sort::File => tensors.sort(Order::File),
            Sort::None => {}
        }

        let is_about_files =
            self.selection.input.scope().view == View::Stored || matches!(self.sort, Sort::File);
        let shows_files = self.files || is_about_files && checkpoint.files().len() > 1;
        let pieces_of = (console.json || shows_files).then_some(&checkpoint);
        let listing = self.listing(&tensors, pieces_of, console)?;
        if console.json {
            console.print_json(&std::collections::BTreeMap::from([("tensors", &listing)]))?;
        } else {
            listing::print(console, &listing, shows_files)?;
            if misses.is_empty() || !tensors.entries.is_empty() {
                console.aside(&listing.total());
            }
        }

        console.notes(checkpoint.notes().iter().chain(&tensors.notes));
        if self.values.is_some() {
            console.notes(&checkpoint.quantization_note(&tensors.entries, &self.selection.scope()));
        }
        let (undecodable, failed): (Vec<_>, Vec<_>) =
            listing.errors().partition(|error| error.kind() == ErrorKind::Unsupported);
        if let Some(first) = undecodable.first() {
            console.note(&format!(
                "nothing was read of {}, such as {first}",
                counted(undecodable.len(), "tensor")
            ));
        }
        console.problems(&checkpoint);
        console.faults(&checkpoint, &tensors.entries);
        failed.into_iter().chain(&misses).for_each(|error| console.error(error));
        // The process is about to end, which frees a huge description far faster.
        std::mem::forget((checkpoint, tensors));
        Ok(())
    }

    /// Reads what is asked for.
    fn listing<'a>(
        &self,
        tensors: &'a Tensors,
        pieces_of: Option<&'a Checkpoint>,
        console: &Console,
    ) -> ckpt::Result<Listing<'a>> {
        let entries = &tensors.entries;
        let mut hashes = Vec::new();
        if self.sha256 {
            let engine = self.selection.input.engine();
            let digests = progress::with_bar(engine, console, |engine| engine.sha256(entries))?;
            hashes.extend(digests.into_iter().map(|digest| digest.map(hex::encode)));
        }
        let mut values = Vec::new();
        if let Some(count) = self.values {
            let first = |entry: &Entry| entry.values(0..count.min(entry.tensor.element_count()));
            values.extend(entries.iter().map(first));
        }
        Ok(Listing { entries, ties: tensors.ties(), pieces_of, hashes, values })
    }
}
