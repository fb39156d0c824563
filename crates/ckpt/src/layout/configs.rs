//! The small JSON files that lie beside a model's weights.

use super::{Checkpoint, Component};
use crate::arch::Config;
use crate::error::{Error, Result};
use crate::format;
use crate::model::Value;
use crate::source::Location;

/// Trainer's record of a save, which it writes last.
pub const TRAINER_STATE: &str = "trainer_state.json";

impl Checkpoint {
    pub(crate) fn components(&self) -> &[Component] {
        self.assembly.components()
    }

    /// The folder with the config and the tokenizer, if one is known to belong to it.
    pub(crate) fn home(&self) -> Option<&Location> {
        self.components()[0].home.as_ref()
    }

    /// What Trainer has recorded beside the weights, if that can be read.
    pub(crate) fn trainer_state(&self) -> Option<Value> {
        self.components()[0].json(TRAINER_STATE).ok()?
    }

    /// Its config, if that can be read and is one of transformers'.
    pub(crate) fn transformers_config(&self) -> Option<Config> {
        let config = Config::new(self.config().ok()??.clone());
        config.model_type().is_some().then_some(config)
    }

    /// The `config.json` beside the weights, or Meta's `params.json`.
    pub(crate) fn config(&self) -> Result<Option<&Value>> {
        let config = self.config.get_or_init(|| self.components()[0].config());
        config.as_ref().map(Option::as_ref).map_err(Error::clone)
    }
}

impl Component {
    pub fn config(&self) -> Result<Option<Value>> {
        self.json("config.json")?
            .map_or_else(|| self.json("params.json"), |config| Ok(Some(config)))
    }

    /// A JSON file in the component's folder, if it is there.
    pub fn json(&self, name: &str) -> Result<Option<Value>> {
        let Some(file) = self.home.as_ref().map(|home| home.join(name)) else { return Ok(None) };
        file.unless_cut_off(|| {
            file.is_file().then(|| format::json::parse(&file.open()?)).transpose()
        })
    }
}
