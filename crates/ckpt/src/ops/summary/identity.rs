//! What kind of thing a checkpoint is.

use serde::Serialize;

use crate::arch::adapter::Adapter;
use crate::arch::diffusion::Diffusion;
use crate::arch::llama_cpp::inside::Tokenizer;
use crate::arch::optimizer::Optimizer;
use crate::arch::peft;
use crate::error::Result;
use crate::layout::{Checkpoint, File};
use crate::model::{Entry, Value};

/// What a checkpoint holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ModelKind {
    /// Weights, of no other kind here.
    Model,
    /// An adapter, without the model that it adapts.
    Adapter,
    /// A diffusion model, or a whole pipeline.
    Diffusion,
    /// A diffusion model's autoencoder by itself.
    Vae,
    /// An optimizer's state, with no model.
    Optimizer,
    /// A GGUF with a tokenizer and no tensors.
    Tokenizer,
    /// No tensors, or none that could be listed.
    Other,
}

pub struct Identity {
    pub kind: ModelKind,
    pub adapter: Option<Adapter>,
    /// What it is, or what its adapter is for.
    pub diffusion: Option<Diffusion>,
    pub optimizer: Option<Optimizer>,
    pub tokenizer: Option<Tokenizer>,
}

impl Checkpoint {
    /// `entries` are those of a view.
    pub(in crate::ops) fn identity(&self, entries: &[Entry]) -> Result<Identity> {
        let first = self.files().first();
        let root = first.map_or(&Value::None, File::root);
        let adapter = self.adapter(entries)?;
        let diffusion = Diffusion::of(entries);
        let optimizer = match (entries, first) {
            ([], Some(file)) => Optimizer::of(&file.stored(), root),
            _ => Optimizer::of(entries, root),
        };
        let tokenizer = Tokenizer::of(root);
        let kind = match (&adapter, &diffusion) {
            _ if optimizer.is_some() => ModelKind::Optimizer,
            _ if entries.is_empty() && tokenizer.is_some() => ModelKind::Tokenizer,
            _ if entries.is_empty() => ModelKind::Other,
            (Some(adapter), _) if !adapter.includes_base => ModelKind::Adapter,
            _ if self.layout_row().has_several_models => ModelKind::Diffusion,
            (_, Some(diffusion)) if diffusion.is_only_a_vae() => ModelKind::Vae,
            (_, Some(_)) => ModelKind::Diffusion,
            _ => ModelKind::Model,
        };
        let adapter = if optimizer.is_some() { None } else { adapter };
        Ok(Identity { kind, adapter, diffusion, optimizer, tokenizer })
    }

    fn adapter(&self, entries: &[Entry]) -> Result<Option<Adapter>> {
        let component = &self.components()[0];
        if component.stem != peft::STEM && !Adapter::may_be_among(entries) {
            return Ok(None);
        }
        // The tensors say most of it, and `check` reports a config that does not parse.
        let config = match component.json(peft::CONFIG) {
            Err(error) if error.is_remote() => return Err(error),
            config => config.unwrap_or_default(),
        };
        let metadata = self.files().first().and_then(|file| {
            let section = file.format().row().metadata_section;
            section.map_or(Some(file.root()), |key| file.root().child(key))
        });
        Ok(Adapter::of(entries, metadata, config.as_ref()))
    }
}
