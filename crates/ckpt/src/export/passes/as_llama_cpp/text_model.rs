//! What `--as llama.cpp` starts from.

use crate::arch::file_names::STAGES;
use crate::arch::transformers::Class;
use crate::arch::{Anatomy, Fit, names, text_model};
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
        if let Some(bare) = class_for_embeddings(export)?
            && let Some(config) = &mut export.models[0].config
        {
            config.set_class(&bare);
        }
        AsSaved.apply(export, engine)
    }

    fn fingerprint(&self, fingerprint: &mut Fingerprint) -> Result<()> {
        AsSaved.fingerprint(fingerprint)
    }
}

/// A decoder that is published for its embeddings often names its class with a head, and has none.
fn class_for_embeddings(export: &Export) -> Result<Option<String>> {
    let model = export.only_model()?;
    let Some(config) = &model.config else { return Ok(None) };
    if !model.side_files.has(STAGES) {
        return Ok(None);
    }
    let entries = export.entries();
    let fit = Fit::of(&Anatomy::for_entries(config, &entries), &entries);
    let lacks_its_head = fit.is_ok_and(|fit| fit.missing == [names::HEAD]);
    let bare = config.model_type().and_then(|model_type| Class::for_task(model_type, Class::BARE));
    Ok(bare.filter(|_| lacks_its_head))
}
