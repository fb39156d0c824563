//! One file, opened by its own name or through an Ollama store.

use super::assembly::Assembly;
use super::open::note_if_alone;
use super::{File, LayoutRow, OpenOptions, ShardName, ollama};
use crate::error::{Note, Result};

pub static ROW: LayoutRow = LayoutRow {
    open_folder: ollama::open_store,
    open_file: |file, _| ollama::open_manifest(file).transpose(),
    is_one_file: true,
    ..LayoutRow::ordinary(70)
};

/// Opens a file that no layout has claimed.
pub fn open(file: File, options: &OpenOptions) -> Result<Assembly> {
    let folder = file.location.parent();
    let name = file.name().to_owned();
    let parsed = ShardName::parse(&name);
    let alone = note_if_alone(&file);
    let mut assembly = Assembly::single(file).with_notes(alone);
    // Any other file may merely happen to lie beside a config.
    if parsed.is_conventional() {
        assembly = assembly.at_home(&folder, &name);
    }
    let Some((number, total)) = parsed.position.filter(|(_, total)| *total > 1) else {
        return options.reassemble(assembly);
    };
    let note = Note::new(format!(
        "this is shard {number} of {total}; open the folder with all of them for the whole model"
    ));
    Ok(assembly.described_as(format!("shard {number} of {total}, by itself")).with_notes([note]))
}
