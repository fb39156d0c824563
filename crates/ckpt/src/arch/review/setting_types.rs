//! The types of the settings in a `config.json`, which transformers checks from version 5 on.

use super::kinds::{Kinds, meant_number};
use super::settings::{ConfigReview, POSITIVE};
use super::{Review, Topic};
use crate::arch::Architecture;
use crate::arch::config::DTYPE_KEYS;
use crate::arch::sizes::{SIZES, Size};
use crate::arch::transformers::{ConfigClass, known_settings};
use crate::error::Severity;
use crate::model::{Value, key};

/// Other programs' names for dtypes, which torch does not have.
const FOREIGN_DTYPES: [(&str, &str); 3] =
    [("bf16", "bfloat16"), ("fp16", "float16"), ("fp32", "float32")];
/// Those that torch takes as its default, under which a model is built.
const MODEL_DTYPES: [&str; 7] =
    ["bfloat16", "float16", "float32", "float64", "half", "float", "double"];
/// The sizes that no release works out if they are null.
const NEVER_DERIVED: [&str; 4] = ["layers", "width", "heads", "vocabulary"];

impl ConfigReview<'_> {
    /// Reviews the config and each of its sections. Returns whether the sizes can be made out.
    pub(super) fn types(&self, class: &ConfigClass, review: &mut Review) -> bool {
        let mut are_sizes_usable = self.kinds("", class, review);
        self.dtype("", review);
        for (section, usual) in &class.sections {
            let stated = self.config.text(&key::join(section, "model_type"));
            let class = stated.and_then(ConfigClass::of).or_else(|| ConfigClass::of(usual));
            are_sizes_usable &= self.kinds(section, &class.unwrap_or_default(), review);
            self.dtype(section, review);
        }
        are_sizes_usable
    }

    fn kinds(&self, section: &str, class: &ConfigClass, review: &mut Review) -> bool {
        let mut are_sizes_usable = true;
        for (name, value) in self.config.get(section).map(Value::entries).unwrap_or_default() {
            let name = name.as_key();
            let size = SIZES.iter().find(|size| size.config_keys.contains(&&*name));
            let kinds = class.kinds_of(&name).or_else(|| undeclared_kinds(class, size?, value));
            let Some(kinds) = kinds.map(Kinds).filter(|kinds| !kinds.admit(value)) else {
                continue;
            };

            let path = key::join(section, &name);
            let mut error = kinds.refusal("transformers", self.file, &path, value);
            let is_null = matches!(value, Value::None);
            if let Some(size) = size.filter(|_| is_null) {
                error = error.with_help(self.restoring(size, section, &path));
            }
            let is_fatal = size.is_some_and(|size| !is_null || NEVER_DERIVED.contains(&size.name));
            let severity = if is_fatal { Severity::Error } else { Severity::Warning };
            review.add(severity, Topic::Settings, error);
            are_sizes_usable &= !is_fatal || meant_number(value).is_some();
        }
        are_sizes_usable
    }

    /// The remedy for a size that is null. Its default would be another model's.
    fn restoring(&self, size: &Size, section: &str, path: &str) -> String {
        let found = (size.get)(&Architecture::of(None, None, self.entries));
        let found = found.filter(|_| section.is_empty());
        let value = found.map_or("VALUE".to_owned(), |found| found.to_string());
        format!("{} mends it", self.file.set(&format!("{path}:int"), value, false))
    }

    fn dtype(&self, section: &str, review: &mut Review) {
        let paths = DTYPE_KEYS.map(|name| key::join(section, name));
        let Some((path, name)) =
            paths.iter().find_map(|path| Some((path, self.config.text(path)?)))
        else {
            return;
        };
        let known: Vec<String> = known_settings("dtypes");
        let is_known = |name: &str| known.iter().any(|known| known == name);
        let to_the_weights = format!("{} leaves it to the weights", self.file.delete(path));
        if !is_known(name) {
            let plain = name.trim_start_matches("torch.").to_lowercase();
            let foreign = FOREIGN_DTYPES.iter().find(|(foreign, _)| *foreign == plain);
            let help = match foreign.map_or(&*plain, |row| row.1) {
                meant if is_known(meant) => {
                    format!("{} mends it", self.file.set(path, meant, false))
                }
                _ => to_the_weights,
            };
            let error = self.error(path, format!("torch has no dtype {name:?}"));
            review.error(Topic::Settings, error.with_help(help));
        } else if section.is_empty() && !MODEL_DTYPES.contains(&name) {
            let message = format!(
                "transformers builds no model in {name}, so the caller must name another dtype"
            );
            review.warning(Topic::Settings, self.error(path, message).with_help(to_the_weights));
        }
    }
}

/// A class that declares none of the keys of a size hands it on to a section, or has its own name for it.
fn undeclared_kinds(class: &ConfigClass, size: &Size, value: &Value) -> Option<&'static str> {
    let is_plain = !matches!(value, Value::None) && !value.is_container();
    let is_undeclared = size.config_keys.iter().all(|name| class.kinds_of(name).is_none());
    (is_plain && is_undeclared && POSITIVE.contains(&size.name)).then_some("integer")
}
