//! `--as megatron`: a checkpoint to start training from, of a model as transformers saves it.

use crate::arch::megatron;
use crate::engine::Engine;
use crate::error::{Note, Result};
use crate::export::value::Distributed;
use crate::export::{Export, Fingerprint, Pass};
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
        export.distributed = Distributed {
            subfolder: format!("{RELEASE}/"),
            values: megatron::extra_states(&entries).into_iter().map(empty).collect(),
            files: release_files()?,
        };
        export.set_entries(entries);
        export.notes.push(Note::new(format!("Megatron's arguments for this model are: {flags}")));
        Ok(())
    }

    fn fingerprint(&self, fingerprint: &mut Fingerprint) -> Result<()> {
        fingerprint.option(Setting::As, "megatron");
        Ok(())
    }
}
