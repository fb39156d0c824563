//! What the passes that respell a model for another program start from.

use crate::arch::Config;
use crate::error::{Error, Result};
use crate::export::Export;
use crate::wording::{Setting, text};

impl Export {
    /// The config, if this is one model whose weights are not quantized.
    pub(super) fn plain_model(&self) -> Result<&Config> {
        let [model] = &self.models[..] else {
            return Err(Error::invalid("a pipeline is several models")
                .with_help(text!("pick one with {}", Setting::Root)));
        };
        if let Some(item) = self.items.iter().find(|item| item.is_quantized) {
            return Err(Error::invalid("it is quantized")
                .at_key(&item.entry.name)
                .with_help(text!("add {}", Setting::Dequantize)));
        }
        model.config.as_ref().ok_or_else(|| Error::invalid("it has no config.json"))
    }
}
