//! What transformers refuses in a `config.json`, whatever the weights are.

use super::{Editable, Review, Topic};
use crate::arch::formula::Formula;
use crate::arch::sizes::{SIZES, Size};
use crate::arch::transformers::{ConfigClass, Trace, Unmet, known_settings};
use crate::arch::{Anatomy, Architecture, Config, Family};
use crate::error::Error;
use crate::model::{Entry, Value, key};
use crate::text::some_of;

/// Kinds of rotary embedding that single classes read, or turn into another.
const OWN_ROPE_TYPES: [&str; 5] = ["mrope", "su", "xdrope", "axial", "original"];
/// The settings that each kind of rotary embedding has no default for.
const ROPE_NEEDS: [(&str, &[&str]); 4] = [
    ("linear", &["factor"]),
    ("dynamic", &["factor"]),
    ("llama3", &["factor", "low_freq_factor", "high_freq_factor"]),
    ("longrope", &["short_factor", "long_factor"]),
];
/// The sizes that no model with slots can do without.
pub(super) const POSITIVE: [&str; 6] =
    ["layers", "width", "heads", "kv_heads", "feed_forward", "vocabulary"];

pub struct ConfigReview<'a> {
    pub config: &'a Config,
    pub file: Editable<'a>,
    pub entries: &'a [Entry],
}

impl ConfigReview<'_> {
    /// Returns whether the sizes are fit to be held against the weights.
    pub fn review(&self, review: &mut Review) -> bool {
        let model_type = self.config.model_type().unwrap_or_default();
        let Some(class) = ConfigClass::of(model_type) else {
            let error =
                self.error("model_type", format!("transformers does not know {model_type:?}"));
            let help = format!(
                "a newer release may; if not, {}",
                self.file.set("model_type", "NAME", false)
            );
            review.warning(Topic::Settings, error.with_help(help));
            return true;
        };
        review.checked.push("config");
        let mut are_sizes_usable = self.types(&class, review);
        for section in [""].into_iter().chain(self.config.text_section()) {
            are_sizes_usable = are_sizes_usable && self.sizes(section, review);
            self.activations(section, review);
            self.rotary(section, review);
            self.layer_types(section, review);
        }
        if are_sizes_usable
            && let Some(trace) = Trace::of(&Anatomy::for_entries(self.config, self.entries))
        {
            for unmet in &trace.unmet {
                self.unmet(unmet, review);
            }
        }
        are_sizes_usable
    }

    pub(super) fn error(&self, key: &str, message: String) -> Error {
        Error::invalid(message).in_file(self.file.0).at_key(key)
    }

    fn size(&self, section: &str, name: &str) -> Option<(String, u64)> {
        let paths = Size::named(name)?.config_keys.iter().map(|name| key::join(section, name));
        paths.into_iter().find_map(|path| Some((path.clone(), self.config.get(&path)?.as_u64()?)))
    }

    fn sizes(&self, section: &str, review: &mut Review) -> bool {
        let mut are_usable = true;
        let model_type = self.config.text(&key::join(section, "model_type"));
        if model_type.and_then(Family::named).is_some_and(Family::has_slots) {
            let found = Architecture::of(None, None, self.entries);
            for size in SIZES.iter().filter(|size| POSITIVE.contains(&size.name)) {
                for path in size.config_keys.iter().map(|name| key::join(section, name)) {
                    let Some(&Value::Int(stated @ ..=0)) = self.config.get(&path) else { continue };
                    let error = self.error(&path, format!("the {} cannot be {stated}", size.label));
                    let value =
                        (size.get)(&found).map_or("N".to_owned(), |value| value.to_string());
                    review.error(
                        Topic::Settings,
                        error.with_help(format!("{} mends it", self.file.set(&path, value, false))),
                    );
                    are_usable = false;
                }
            }
        }
        let pair = |first, second| self.size(section, first).zip(self.size(section, second));
        if let Some(((path, used), (_, all @ 1..))) = pair("experts_used", "experts")
            && used > all
        {
            let error = self.error(&path, format!("a token cannot use {used} of {all} experts"));
            review.error(
                Topic::Settings,
                error.with_help(format!("{} mends it", self.file.set(&path, "N", false))),
            );
        }
        are_usable
    }

    fn activations(&self, section: &str, review: &mut Review) {
        let text = |name: &str| {
            let path = key::join(section, name);
            self.config.text(&path).map(|text| (path.clone(), text))
        };
        let activations: Vec<String> = known_settings("activations");
        for (path, name) in
            ["hidden_act", "hidden_activation", "activation_function"].into_iter().filter_map(text)
        {
            // The classes that have a gated one know it themselves.
            if !activations.iter().any(|known| known == name) && !name.contains("glu") {
                self.unknown(&path, "activation", name, &activations, review);
            }
        }
    }

    fn unknown(&self, path: &str, what: &str, name: &str, known: &[String], review: &mut Review) {
        let error = self.error(path, format!("transformers does not know the {what} {name:?}"));
        let help = self.file.replace_unknown(path, name, known);
        review.warning(Topic::Settings, error.with_help(help));
    }

    fn rotary(&self, section: &str, review: &mut Review) {
        let known: Vec<String> = known_settings("rope_types");
        for group in ["rope_parameters", "rope_scaling"].map(|name| key::join(section, name)) {
            let paths = ["rope_type", "type"].map(|name| key::join(&group, name));
            let Some((path, kind)) =
                paths.iter().find_map(|path| Some((path, self.config.text(path)?)))
            else {
                continue;
            };
            let needs = ROPE_NEEDS.iter().filter(|row| row.0 == kind).flat_map(|row| row.1);
            let mut needs = needs.map(|name| (name, key::join(&group, name)));
            if !known.iter().any(|known| known == kind) && !OWN_ROPE_TYPES.contains(&kind) {
                self.unknown(path, "rotary embedding", kind, &known, review);
            } else if let Some((name, factor)) = needs.find(|it| self.config.get(&it.1).is_none()) {
                let error = self.error(&group, format!("the rope_type {kind} needs a {name}"));
                review.error(
                    Topic::Settings,
                    error.with_help(format!(
                        "{} gives it one",
                        self.file.set_in(self.config, &factor, "X")
                    )),
                );
            }
        }
    }

    fn layer_types(&self, section: &str, review: &mut Review) {
        let path = key::join(section, "layer_types");
        let listed = self.config.get(&path).and_then(Value::as_list).map(|list| list.len() as u64);
        let count_path = key::join(section, "num_hidden_layers");
        let Some((listed, layers)) =
            listed.zip(self.config.get(&count_path).and_then(Value::as_u64))
        else {
            return;
        };
        let drafts = self
            .config
            .get(&key::join(section, "num_nextn_predict_layers"))
            .and_then(Value::as_u64);
        if listed != layers && Some(listed) != drafts.and_then(|drafts| drafts.checked_add(layers))
        {
            let error = self.error(
                &path,
                format!("it lists {listed} layers, and num_hidden_layers is {layers}"),
            );
            let help = match Architecture::of(None, None, self.entries).layers == Some(listed) {
                true => format!("{} makes them agree", self.file.set(&count_path, listed, false)),
                false => format!(
                    "{} lists one kind for each layer",
                    self.file.set(&format!("{path}:json"), "[...]", false)
                ),
            };
            review.error(Topic::Settings, error.with_help(help));
        }
    }

    fn unmet(&self, Unmet { section, formula }: &Unmet, review: &mut Review) {
        let paths = Formula(formula).names().map(|name| key::join(section, name));
        let paths = indexmap::IndexSet::<String>::from_iter(paths);
        let stated =
            paths.iter().filter_map(|path| Some(format!("{path} is {}", self.config.get(path)?)));
        let plain = formula.strip_prefix("not (").and_then(|inner| inner.strip_suffix(')'));
        let plain =
            plain.filter(|inner| inner.contains(" != ")).map(|inner| inner.replace(" != ", " == "));
        let error = Error::invalid(format!(
            "transformers requires {}, and {}",
            plain.as_ref().unwrap_or(formula),
            some_of(stated, 4)
        ));
        let is_the_likeliest =
            |path: &&String| path.ends_with("_token_id") || path.contains("head");
        let Some(path) = paths.iter().find(is_the_likeliest).or(paths.first()) else { return };
        let help = format!("{} mends it", self.file.set(path, "N", false));
        review.error(Topic::Settings, error.in_file(self.file.0).with_help(help));
        review.blamed.extend(paths.into_iter().map(|path| (self.file.0.to_owned(), path)));
    }
}
