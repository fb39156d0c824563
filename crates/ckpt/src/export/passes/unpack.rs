//! Giving a byte to each value of 4 bits that no format that is written can hold packed.

use crate::engine::Engine;
use crate::error::{Note, Result};
use crate::export::{Export, Pass};
use crate::text::some_of;

pub struct Unpack;

impl Pass for Unpack {
    fn apply(&self, export: &mut Export, _: &Engine) -> Result<()> {
        let mut unpacked = Vec::new();
        for entry in export.items.iter_mut().map(|item| &mut item.entry) {
            let wide = entry.tensor.widened()?;
            if wide.dtype() != entry.tensor.dtype() {
                unpacked.push(format!(
                    "{} ({} as {})",
                    entry.name,
                    entry.tensor.dtype(),
                    wide.dtype()
                ));
                entry.tensor = wide;
            }
        }
        if !unpacked.is_empty() {
            let names = some_of(unpacked, 3);
            export.notes.push(Note::new(format!("written with a byte for each value: {names}")));
        }
        Ok(())
    }
}
