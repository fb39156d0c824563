//! A `config.json`, edited as data.

use std::sync::Arc;

use ckpt_numeric::DType;

use super::json::to_json;
use crate::model::{Value, key};

/// Where a model that also sees or hears keeps the settings of its language model.
const TEXT_SECTIONS: &[&str] = &["text_config", "llm_config", "language_config"];

/// The key for the dtype of the weights, and its spelling before transformers 4.56.
pub const DTYPE_KEYS: [&str; 2] = ["dtype", "torch_dtype"];
/// Whether the head is the embedding.
pub const TIE_SETTING: &str = "tie_word_embeddings";

#[derive(Clone, Debug)]
pub struct Config {
    root: Value,
    is_edited: bool,
}

impl Config {
    pub fn new(root: Value) -> Self {
        Self { root, is_edited: false }
    }

    /// One that no file has yet.
    pub fn derived(root: Option<&Value>) -> Self {
        Self { root: root.cloned().unwrap_or_else(|| Value::map([])), is_edited: true }
    }

    pub fn root(&self) -> &Value {
        &self.root
    }

    /// Whether it differs from the file that it was read from.
    pub fn is_edited(&self) -> bool {
        self.is_edited
    }

    /// The setting at a dotted path, unless it is null. The empty path is the whole.
    pub fn get(&self, path: &str) -> Option<&Value> {
        let found = if path.is_empty() { Some(&self.root) } else { self.root.at(path) };
        found.filter(|value| !matches!(value, Value::None))
    }

    pub fn text(&self, path: &str) -> Option<&str> {
        self.get(path)?.as_str()
    }

    pub fn flag(&self, path: &str) -> Option<bool> {
        self.root.flag(path)
    }

    /// Whether the setting at `path` is stated, and is true.
    pub fn is_on(&self, path: &str) -> bool {
        self.flag(path) == Some(true)
    }

    /// The dtype that it states for the weights.
    pub fn dtype(&self) -> Option<DType> {
        DTYPE_KEYS.iter().find_map(|key| DType::parse(self.text(key)?))
    }

    pub fn model_type(&self) -> Option<&str> {
        self.text("model_type")
    }

    pub fn class(&self) -> Option<&str> {
        self.text("architectures.0")
    }

    pub fn set_class(&mut self, class: &str) {
        if self.class() != Some(class) {
            self.set("architectures", Value::List([Value::text(class)].into()));
        }
    }

    /// The key of the language model's section, if it has one of its own.
    pub fn text_section(&self) -> Option<&'static str> {
        TEXT_SECTIONS.iter().copied().find(|key| matches!(self.get(key), Some(Value::Map(_))))
    }

    /// A setting of the language model.
    pub fn get_for_text(&self, name: &str) -> Option<&Value> {
        let own = self.text_section().and_then(|section| self.get(&key::join(section, name)));
        own.or_else(|| self.get(name))
    }

    /// Sets a setting of the language model: in its section, and at the top if it is there too.
    pub fn set_for_text(&mut self, name: &str, value: Value) {
        if let Some(section) = self.text_section() {
            self.set(&key::join(section, name), value.clone());
        }
        if self.text_section().is_none() || self.get(name).is_some() {
            self.set(name, value);
        }
    }

    /// A new key goes at the end of its section. Nothing is set in a section that is not there.
    pub fn set(&mut self, path: &str, value: Value) {
        if self.root.at(path).is_some_and(|old| to_json(old) == to_json(&value)) {
            return;
        }
        self.edit(path, |entries, name| {
            match entries.iter_mut().find(|(key, _)| key.as_str() == Some(name)) {
                Some((_, old)) => *old = value,
                None => entries.push((Value::text(name), value)),
            }
        });
    }

    pub fn remove(&mut self, path: &str) {
        if self.root.at(path).is_some() {
            self.edit(path, |entries, name| entries.retain(|(key, _)| key.as_str() != Some(name)));
        }
    }

    fn edit(&mut self, path: &str, change: impl FnOnce(&mut Vec<(Value, Value)>, &str)) {
        let (section, name) = key::split_leaf(path);
        let mut steps = section.split('.').filter(|step| !step.is_empty());
        let entries = entries_mut(&mut self.root).and_then(|top| {
            steps.try_fold(top, |entries, step| {
                entries_mut(&mut entries.iter_mut().find(|(key, _)| key.as_str() == Some(step))?.1)
            })
        });
        if let Some(entries) = entries {
            change(entries, name);
            self.is_edited = true;
        }
    }

    /// The paths of the top and of every section inside it that `accepts` takes by its key.
    pub fn sections(&self, accepts: impl Fn(&str) -> bool) -> Vec<String> {
        let mut paths = vec![String::new()];
        let mut next = 0;
        while let Some(path) = paths.get(next).cloned() {
            for (key, value) in self.get(&path).map(Value::entries).unwrap_or_default() {
                if matches!(value, Value::Map(_)) && accepts(&key.as_key()) {
                    paths.push(key::join(&path, &key.as_key()));
                }
            }
            next += 1;
        }
        paths
    }

    /// States the dtype of the weights, by torch's name for it. With `throughout`, it is corrected
    /// in the sections of sub-models too, such as `vision_config`, but never in a quantization's.
    pub fn set_dtype(&mut self, dtype: &str, throughout: bool) {
        let is_a_model =
            |key: &str| throughout && key.ends_with("_config") && !key.contains("quant");
        for section in self.sections(is_a_model) {
            for path in DTYPE_KEYS.map(|name| key::join(&section, name)) {
                if self.text(&path).is_some_and(is_a_wide_float) {
                    self.set(&path, Value::text(dtype));
                }
            }
        }
        let is_stated = DTYPE_KEYS.iter().any(|key| self.get(key).is_some());
        if !is_stated && dtype != "float32" && self.model_type().is_some() {
            // Every release of transformers reads this spelling.
            self.set("torch_dtype", Value::text(dtype));
        }
    }

    pub fn to_json(&self) -> String {
        to_json(&self.root) + "\n"
    }
}

fn is_a_wide_float(name: &str) -> bool {
    matches!(name.trim_start_matches("torch."), "float16" | "bfloat16" | "float32" | "float64")
}

fn entries_mut(value: &mut Value) -> Option<&mut Vec<(Value, Value)>> {
    if let Value::Map(map) = value { Some(&mut Arc::make_mut(map).entries) } else { None }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{dict, list};

    fn with_dtypes(top: &str, vision: &str) -> Config {
        let section = |dtype| dict([("dtype", Value::text(dtype))]);
        Config::new(dict([
            ("vision_config", section(vision)),
            ("quantization_config", section("float16")),
            ("dtype", Value::text(top)),
        ]))
    }

    #[test]
    fn only_models_sections_get_a_new_dtype() {
        for (throughout, vision) in [(true, "bfloat16"), (false, "float16")] {
            let mut config = with_dtypes("float16", "float16");
            config.set_dtype("bfloat16", throughout);
            assert_eq!(config.to_json(), with_dtypes("bfloat16", vision).to_json());
        }
    }

    #[test]
    fn a_setting_that_is_so_already_is_no_edit() {
        let mut config = with_dtypes("float16", "float16");
        config.set_dtype("float16", true);
        config.remove("vision_config.absent");
        config.set("absent.dtype", Value::None);
        assert!(!config.is_edited());
    }

    #[test]
    fn it_is_written_as_python_writes_it() {
        let limits = list([Value::Float(0.0), Value::Float(f64::INFINITY)]);
        let config = Config::new(dict([("a", limits), ("b", dict([])), ("c", Value::text("\n"))]));
        let expected =
            "{\n  \"a\": [\n    0.0,\n    Infinity\n  ],\n  \"b\": {},\n  \"c\": \"\\n\"\n}\n";
        assert_eq!(config.to_json(), expected);
    }
}
