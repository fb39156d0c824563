//! What `--as llama.cpp` starts from.

use crate::arch::text_model;
use crate::engine::Engine;
use crate::error::{Note, Result};
use crate::export::passes::AsSaved;
use crate::export::{Export, Fingerprint, Item, Pass};

/// Leaves the model as `save_pretrained` writes it, or its text model if it also sees or hears.
/// An adapter stays as it is.
pub struct SavedTextModel;

impl Pass for SavedTextModel {
    fn apply(&self, export: &mut Export, engine: &Engine) -> Result<()> {
        let model = export.only_model()?;
        if model.is_an_adapter() {
            return Ok(());
        }
        if let Some(whole) = model.config.clone().filter(text_model::is_within)
            && let Some(text) = text_model::take(&whole, &export.entries())?
        {
            export.notes.push(Note::new(format!(
                "only the text model of this {} is written",
                whole.model_type().unwrap_or("model")
            )));
            export.items = Item::detecting_quantized(text.entries);
            export.models[0].config = Some(text.config);
        }
        AsSaved.apply(export, engine)
    }

    fn fingerprint(&self, fingerprint: &mut Fingerprint) -> Result<()> {
        AsSaved.fingerprint(fingerprint)
    }
}
