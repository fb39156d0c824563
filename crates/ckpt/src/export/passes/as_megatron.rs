//! `--as megatron`: a checkpoint to start training from, of a model as transformers saves it.

use crate::arch::megatron;
use crate::engine::Engine;
use crate::error::{Note, Result};
use crate::export::side_files::Distributed;
use crate::export::{Export, Fingerprint, Item, Pass};
use crate::layout::megatron::{RELEASE, release_files};
use crate::model::Value;
use crate::wording::Setting;

pub struct AsMegatron;

impl Pass for AsMegatron {
    fn apply(&self, export: &mut Export, _: &Engine) -> Result<()> {
        let config = export.plain_model()?;
        let flags = megatron::flags(config)?;
        let entries = megatron::from_hugging_face(config, &export.entries())?;
        // An item is a list of what each rank saved under its name.
        let empty = |name: String| (name, Value::List([Value::None].into()));
        export.models[0].side_files.distributed = Distributed {
            subfolder: RELEASE.to_owned(),
            values: megatron::extra_states(&entries).into_iter().map(empty).collect(),
            files: release_files()?,
        };
        export.items = entries.into_iter().map(|entry| Item::new(entry, 0)).collect();
        export.notes.push(Note::new(format!("Megatron's arguments for this model are: {flags}")));
        Ok(())
    }

    fn fingerprint(&self, fingerprint: &mut Fingerprint) -> Result<()> {
        fingerprint.option(Setting::As, "megatron");
        Ok(())
    }
}
