//! Files that each hold some of the tensors, whole. `index` and `shards` assemble them.

use foldhash::HashSet;

use super::assembly::{Assembly, IndexFile};
use super::index::Index;
use super::{Checkpoint, File, LayoutRow, OpenOptions, ShardName};
use crate::error::{Error, Result};
use crate::format::Flaw;
use crate::model::{Entry, totals};
use crate::text::some_of;

pub static ROW: LayoutRow =
    LayoutRow { open_file: open_index, audit, is_shards: true, ..LayoutRow::ordinary(50) };

fn open_index(file: &File, options: &OpenOptions) -> Result<Option<Assembly>> {
    let Some(index) = Index::recognise(file) else { return Ok(None) };
    options.reassemble(index.open(&file.location.parent(), options)?).map(Some)
}

/// Whether the index and the folder agree with the shards that were opened.
fn audit(checkpoint: &Checkpoint, stored: &[Entry]) -> Result<Vec<Flaw>> {
    let mut flaws = Vec::new();
    let Some(first) = checkpoint.files().first() else { return Ok(flaws) };
    let folder = first.location.parent();
    let tensors = || stored.iter().map(|entry| &entry.tensor);
    let with_ties = tensors().map(|tensor| i128::from(tensor.byte_len())).sum();
    let sizes = [totals(tensors())[0], with_ties];
    if let Some(IndexFile { name, total_size: Some(stated) }) = checkpoint.assembly.index()
        && !sizes.contains(&i128::from(*stated))
        && stored.iter().all(|entry| entry.tensor.has_shape())
    {
        let error = Error::invalid(format!(
            "its total_size is {stated}, and the tensors take {} bytes",
            sizes[0]
        ));
        let error =
            error.in_file(folder.join(name)).with_help("`ckpt index --force` writes a true one");
        flaws.push(Flaw::StaleIndex(error));
    }

    let own: HashSet<String> = checkpoint.files().iter().map(|file| file.location.name()).collect();
    let set = |name: &str| {
        let parsed = ShardName::parse(name);
        parsed.position.map(|_| (parsed.stem, parsed.variant, parsed.format))
    };
    let wanted = set(&first.location.name());
    // One of its own that did not open has been reported.
    let problems = checkpoint.problems();
    let has_failed = |name: &str| {
        problems.iter().any(|problem| problem.file() == Some(&folder.join(name).to_string()))
    };
    let mut strays = folder.list()?.files;
    strays.retain(|name| {
        wanted.is_some() && !own.contains(name) && set(name) == wanted && !has_failed(name)
    });
    if !strays.is_empty() {
        let error = Error::invalid(format!(
            "it also has {}, named as shards of this model",
            some_of(strays, 3)
        ));
        let error =
            error.in_file(&folder).with_help("if they are left from another save, delete them");
        flaws.push(Flaw::StaleIndex(error));
    }
    Ok(flaws)
}
