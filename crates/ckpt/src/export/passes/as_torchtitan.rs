//! `--as torchtitan`: a checkpoint to start training from, of a model as transformers saves it.

use crate::arch::meta::torchtitan;
use crate::engine::Engine;
use crate::error::{Note, Result};
use crate::export::{Export, Fingerprint, Pass};
use crate::wording::Setting;

pub struct AsTorchtitan;

impl Pass for AsTorchtitan {
    fn apply(&self, export: &mut Export, _: &Engine) -> Result<()> {
        let converted = torchtitan::from_hugging_face(export.plain_model()?, &export.entries())?;
        export.set_entries(converted.entries);
        export.notes.extend([
            Note::new(format!("the model is {}", converted.settings)),
            Note::new("to load it, set the checkpointer's initial_load_path to this folder"),
        ]);
        Ok(())
    }

    fn fingerprint(&self, fingerprint: &mut Fingerprint) -> Result<()> {
        fingerprint.option(Setting::As, "torchtitan");
        Ok(())
    }
}
