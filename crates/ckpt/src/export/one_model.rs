//! The one model of an export, for the steps that cannot take a pipeline.

use super::{Export, Item, Model};
use crate::arch::Config;
use crate::error::{Error, Result};
use crate::wording::{Setting, text};

impl Export {
    pub(super) fn only_model(&self) -> Result<&Model> {
        if let [model] = &self.models[..] { Ok(model) } else { Err(several_models()) }
    }

    /// The config, if this is one model whose weights are not quantized.
    pub(super) fn plain_model(&self) -> Result<&Config> {
        self.plain_model_but(&[])
    }

    /// Likewise, where the tensors whose names have one of these `ends` may be.
    pub(super) fn plain_model_but(&self, ends: &[&str]) -> Result<&Config> {
        let model = self.only_model()?;
        let may_be = |item: &Item| ends.iter().any(|end| item.entry.name.ends_with(end));
        if let Some(item) = self.items.iter().find(|item| item.is_quantized && !may_be(item)) {
            return Err(Error::invalid("it is quantized")
                .at_key(&item.entry.name)
                .with_help(text!("add {}", Setting::Dequantize)));
        }
        model.config.as_ref().ok_or_else(|| Error::invalid("it has no config.json"))
    }
}

pub fn only_model_mut(models: &mut [Model]) -> Result<&mut Model> {
    if let [model] = models { Ok(model) } else { Err(several_models()) }
}

fn several_models() -> Error {
    Error::invalid("a pipeline is several models")
        .with_help(text!("pick one with {}", Setting::Root))
}
