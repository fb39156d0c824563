//! The settings of a language model as one flat table, from a config or from a GGUF's keys.

use indexmap::IndexMap;

use super::defaults;
use crate::arch::sizes::{Size, whole_number};
use crate::arch::{Config, Family};
use crate::error::{Error, Result};
use crate::model::Value;

/// A config of a few bytes can state any number.
pub const MAX_LAYERS: u64 = 4096;

pub struct Sheet {
    /// The `model_type`, or llama.cpp's architecture.
    pub family: String,
    pub count: u64,
    /// How many more layers there may be, which predict further tokens.
    pub predicting: u64,
    /// Those that are not null, and the lists that a loader works out where they are left out.
    pub settings: IndexMap<String, Value>,
}

impl Sheet {
    pub fn new(
        family: &str,
        count: u64,
        predicting: u64,
        settings: IndexMap<String, Value>,
    ) -> Result<Self> {
        if count.saturating_add(predicting) > MAX_LAYERS {
            return Err(Error::invalid(format!(
                "it is said to have more than {MAX_LAYERS} layers"
            )));
        }
        Ok(Self { family: family.to_owned(), count, predicting, settings })
    }

    /// `None` if the config does not say how many layers there are.
    pub fn of_config(config: &Config) -> Result<Option<Self>> {
        let Some(section) = config.get(config.text_section().unwrap_or("")) else {
            return Ok(None);
        };
        let family = config.get_for_text("model_type").and_then(Value::as_str).unwrap_or_default();
        let stated = section.entries().iter().filter(|(_, value)| !matches!(value, Value::None));
        let stated = stated.map(|(name, value)| (name.as_key().into_owned(), value.clone()));
        let settings = IndexMap::from_iter(stated);

        let usual = || Family::named(family)?.settings(section, "").ok()?.size("layers").ok();
        let listed = || {
            let kinds = settings.get("layer_types").or(settings.get("layers_block_type"))?;
            Some(kinds.as_list()?.len() as u64)
        };
        let stated = Size::named("layers").and_then(|size| size.in_section(section));
        let Some(count) = stated.or_else(listed).or_else(usual) else { return Ok(None) };
        let predicting = ["num_nextn_predict_layers", "num_mtp_layers"]
            .iter()
            .find_map(|name| whole_number(settings.get(*name)?));
        let mut sheet = Self::new(family, count, predicting.unwrap_or(0), settings)?;
        defaults::spell_out(&mut sheet);
        Ok(Some(sheet))
    }

    pub fn whole(&self, name: &str) -> Option<u64> {
        whole_number(self.settings.get(name)?)
    }

    pub fn list(&self, name: &str) -> Option<&[Value]> {
        self.settings.get(name)?.as_list().filter(|items| !items.is_empty())
    }

    /// Whether the setting is there, and is not false, zero or empty.
    pub fn is_on(&self, name: &str) -> bool {
        self.settings.get(name).is_some_and(|value| match value {
            Value::Bool(flag) => *flag,
            Value::List(_) | Value::Map(_) => value.children().next().is_some(),
            _ => value.number() != Some(0.0),
        })
    }

    /// A setting for one layer: its own, its item of a list, or else the model's.
    pub fn in_layer(&self, name: &str, layer: u64) -> Option<&Value> {
        let own = self.overrides(layer).and_then(|overrides| overrides.child(name));
        let value = own.or(self.settings.get(name))?;
        value.as_list().map_or(Some(value), |items| items.get(layer as usize))
    }

    /// What transformers' `per_layer_config` has for a layer.
    pub(super) fn overrides(&self, layer: u64) -> Option<&Value> {
        let all = self.settings.get("per_layer_config")?.entries();
        all.iter().find(|(number, _)| whole_number(number) == Some(layer)).map(|(_, own)| own)
    }

    /// Gives `name` an item for each layer.
    pub fn set_each(&mut self, name: &str, item: impl Fn(&Self, u64) -> Value) {
        let items = (0..self.count).map(|layer| item(self, layer)).collect();
        self.settings.insert(name.to_owned(), Value::List(items));
    }
}
