//! A PEFT adapter, as `PeftModel.from_pretrained` would load it. PEFT only warns of what it does
//! not find, so most faults give an adapter that loads and does nothing.

use foldhash::HashSet;
use indexmap::IndexSet;

use super::kinds::Kinds;
use super::weights::is_dispensable;
use super::{Editable, Review, Topic};
use crate::arch::names::{PEFT_WRAPPER, Wrappers};
use crate::arch::peft::{AdapterTensors, Factors, PeftSettings, TASKS};
use crate::arch::transformers::{Need, Trace};
use crate::arch::{Anatomy, Config, Place};
use crate::error::{Error, ErrorKind};
use crate::model::{Entry, Value, key};
use crate::text::{count, some_of};

const SAVE_AGAIN: &str =
    "`ckpt convert SAVE OUT/ --as adapter` takes it out of the training save again";
/// The settings of a LoRA that PEFT uses with no check. Python takes a flag as a number.
const LORA_KINDS: [(&str, Kinds<'_>); 6] = [
    ("r", Kinds("integer")),
    ("lora_alpha", Kinds("flag float integer")),
    ("lora_dropout", Kinds("flag float integer")),
    ("bias", Kinds("text")),
    ("rank_pattern", Kinds("map")),
    ("alpha_pattern", Kinds("map")),
];
/// The same, for each value in these maps.
const PATTERN_KINDS: [(&str, Kinds<'_>); 2] =
    [("rank_pattern", Kinds("integer")), ("alpha_pattern", Kinds("flag float integer"))];
const BIASES: [&str; 3] = ["none", "all", "lora_only"];

pub struct AdapterReview<'a> {
    pub config: &'a Config,
    pub config_file: Editable<'a>,
    pub adapter: Editable<'a>,
    pub entries: &'a [Entry],
}

/// A LoRA whose config and tensors agree.
pub struct Lora {
    settings: PeftSettings,
    modules: Vec<String>,
    /// Those of `modules_to_save` that it has tensors of.
    copied: HashSet<String>,
}

impl AdapterReview<'_> {
    pub fn review(&self, review: &mut Review) -> Option<Lora> {
        let Some(kind) = self.config.text("peft_type") else {
            let error = Error::invalid("it has no peft_type").in_file(self.config_file.0);
            let help = format!(
                "{} says that it is a LoRA",
                self.config_file.set_in(self.config, "peft_type", "LORA")
            );
            review.error(Topic::Settings, error.with_help(help));
            return None;
        };
        self.names_of_kinds(kind, review);
        if self.entries.is_empty() {
            let help =
                format!("a sharded run saves it so unless the weights are gathered; {SAVE_AGAIN}");
            review.error(
                Topic::Adapter,
                Error::invalid("the adapter has no tensors").with_help(help),
            );
            return None;
        }
        // How the factors started has no bearing on whether they load.
        let mut config = self.config.clone();
        config.remove("init_lora_weights");
        let is_lora = kind.eq_ignore_ascii_case("lora");
        if is_lora && !(self.has_usable_settings(review) && self.has_pefts_names(review)) {
            return None;
        }
        let read = PeftSettings::of(config.root().clone())
            .and_then(|settings| Ok((AdapterTensors::of(self.entries, &settings)?, settings)));
        match read {
            Ok((tensors, settings)) => {
                review.checked.push("config and factors");
                self.factors(tensors, settings, review)
            }
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                let what = if is_lora {
                    "a LoRA with these settings".to_owned()
                } else {
                    format!("a {kind} adapter")
                };
                review.leave_open(format!("the tensors, since ckpt does not know those of {what}"));
                None
            }
            Err(error) => {
                let has_magnitudes =
                    self.entries.iter().any(|entry| entry.name.contains("lora_magnitude"));
                let help = match self.config.flag("use_dora").unwrap_or(false) == has_magnitudes {
                    true => SAVE_AGAIN.to_owned(),
                    false => format!(
                        "{} mends it",
                        self.config_file.set_in(self.config, "use_dora", has_magnitudes)
                    ),
                };
                review.error(Topic::Adapter, error.with_help(help));
                None
            }
        }
    }

    fn names_of_kinds(&self, kind: &str, review: &mut Review) {
        let unknown = |key: &str, name: &str| {
            let error = Error::invalid(format!("PEFT does not know {name:?}"));
            error.in_file(self.config_file.0).at_key(key)
        };
        let mended = |key, name: &str| {
            format!("{} mends it", self.config_file.set(key, name.to_uppercase(), false))
        };
        if kind.contains(char::is_lowercase) {
            let error = unknown("peft_type", kind).with_help(mended("peft_type", kind));
            review.error(Topic::Settings, error);
        }
        if let Some(task) = self.config.text("task_type").filter(|task| !TASKS.contains(task)) {
            let help = match TASKS.iter().any(|known| known.eq_ignore_ascii_case(task)) {
                true => mended("task_type", task),
                false => {
                    self.config_file.replace_unknown("task_type", task, &TASKS.map(str::to_owned))
                }
            };
            review.warning(Topic::Settings, unknown("task_type", task).with_help(help));
        }
    }

    fn has_usable_settings(&self, review: &mut Review) -> bool {
        let file = self.config_file;
        let mistyped = LORA_KINDS.iter().filter_map(|(name, kinds)| {
            let value = self.config.root().child(name).filter(|value| !kinds.admit(value))?;
            let error = kinds.refusal("PEFT", file, name, value);
            // PEFT's default would load, and scale the adapter wrongly.
            let is_lost = matches!((*name, value), ("r" | "lora_alpha", Value::None));
            let command = file.set(&format!("{name}:json"), "VALUE", false);
            let help = format!("{command} gives it the value that it was trained with");
            Some(if is_lost { error.with_help(help) } else { error })
        });
        let mut errors: Vec<Error> = mistyped.collect();
        for (name, kinds) in PATTERN_KINDS {
            let entries = self.config.get(name).map(Value::entries).unwrap_or_default();
            let mistyped = entries.iter().find(|(_, value)| !kinds.admit(value));
            errors.extend(mistyped.map(|(module, value)| {
                kinds.refusal("PEFT", file, &key::join(name, &module.as_key()), value)
            }));
        }
        let mut refuse = |name, message: String, mended: &str| {
            let help = format!("{} mends it", file.set(name, mended, false));
            errors.push(Error::invalid(message).in_file(file.0).at_key(name).with_help(help));
        };
        if let Some(bias) = self.config.text("bias").filter(|bias| !BIASES.contains(bias)) {
            let meant = BIASES.into_iter().find(|known| known.eq_ignore_ascii_case(bias));
            let message = format!("it is {bias:?}, and PEFT takes only: {}", BIASES.join(", "));
            refuse("bias", message, meant.unwrap_or("NAME"));
        }
        let dropout = self.config.get("lora_dropout").and_then(Value::number);
        if let Some(dropout) = dropout.filter(|dropout| *dropout > 1.0) {
            refuse("lora_dropout", format!("a probability cannot be {dropout}"), "0");
        }
        let is_usable = errors.is_empty();
        errors.into_iter().for_each(|error| review.error(Topic::Settings, error));
        is_usable
    }

    fn has_pefts_names(&self, review: &mut Review) -> bool {
        let names = || self.entries.iter().map(|entry| &*entry.name);
        let wrappers = Wrappers::of(names()).list();
        let outer = wrappers.first().map_or("", String::as_str);
        let outer = if outer.starts_with('.') { "" } else { outer };
        let rename = |old: &str| {
            format!(
                "`ckpt set {} --rename {} --in-place` mends them",
                self.adapter,
                Editable(&format!("{}=>.", fancy_regex::escape(old)))
            )
        };
        let own_name =
            names().find_map(|name| Some(name.split_once(".lora_A.")?.1.split_once('.')?.0));
        let (message, help) = if let Some(inner) = wrappers.iter().find(|it| it.starts_with('.')) {
            (format!("that has `{inner}` in it"), rename(inner))
        } else if outer != PEFT_WRAPPER {
            let found = if outer.is_empty() {
                format!("lacks `{PEFT_WRAPPER}`")
            } else {
                format!("has `{outer}`")
            };
            let is_mixed = outer.is_empty() && names().any(|name| name.starts_with(PEFT_WRAPPER));
            let help = format!("{} mends them", self.adapter.rename_start(outer, PEFT_WRAPPER));
            (
                format!("that {found} at its start"),
                if is_mixed { SAVE_AGAIN.to_owned() } else { help },
            )
        } else if own_name == Some("default") {
            let error = Error::invalid(
                "older releases of PEFT load no name that has the adapter's own, `default`, in it",
            );
            review.warning(Topic::Names, error.with_help(rename(".default.")));
            return true;
        } else if let Some(own) = own_name {
            (
                format!("that has the adapter's own name, `{own}`, in it"),
                rename(&format!(".{own}.")),
            )
        } else {
            return true;
        };
        let error =
            Error::invalid(format!("PEFT loads no name {message}, so the adapter has no effect"));
        review.error(Topic::Names, error.with_help(help));
        false
    }

    fn factors(
        &self,
        mut tensors: AdapterTensors,
        settings: PeftSettings,
        review: &mut Review,
    ) -> Option<Lora> {
        if tensors.is_empty() {
            review.error(
                Topic::Adapter,
                Error::invalid("it has no lora_A and lora_B").with_help(SAVE_AGAIN),
            );
            return None;
        }
        // Placeholders have a finding of their own.
        if tensors.factors.iter().any(|factors| factors.down.shape() == [0]) {
            return None;
        }
        let rank = |factors: &Factors| factors.down.shape().first().copied();
        if let Some(factors) =
            tensors.factors.iter().find(|it| it.up.shape().get(1).copied() != rank(it))
        {
            let error = Error::invalid(format!(
                "its factors differ in rank: they are {} and {}",
                factors.down, factors.up
            ));
            review.error(Topic::Shape, error.at_key(&factors.module).with_help(SAVE_AGAIN));
            return None;
        }
        let modules: Vec<String> = tensors.factors.iter().map(|it| it.module.clone()).collect();
        tensors.factors.retain(|factors| !settings.wraps_around(&factors.module));
        if let Err(error) = tensors.require_described_by(&settings) {
            let ranks: IndexSet<_> = tensors.factors.iter().filter_map(rank).collect();
            let is_targeted =
                error.key().is_none_or(|module| settings.targets(module) != Some(false));
            let ends: IndexSet<&str> =
                modules.iter().filter_map(|it| it.rsplit('.').next()).collect();
            let command = match (is_targeted, &Vec::from_iter(ranks)[..]) {
                (true, [rank]) => self.config_file.set_in(self.config, "r", rank),
                (true, _) => self.config_file.set("rank_pattern:json", "{...}", false),
                (false, _) => self.config_file.set(
                    "target_modules:json",
                    serde_json::Value::from_iter(ends),
                    false,
                ),
            };
            review.error(
                Topic::Adapter,
                error.with_help(format!("if it is this adapter's config, {command} mends it")),
            );
            return None;
        }
        if !modules.is_empty()
            && modules.iter().all(|module| settings.scale(module).is_ok_and(|scale| scale == 0.0))
        {
            let error =
                Error::invalid("it is 0, so the adapter has no effect").in_file(self.config_file.0);
            let help = format!(
                "{} gives it the value that it was trained with",
                self.config_file.set("lora_alpha", "N", false)
            );
            review.warning(Topic::Adapter, error.at_key("lora_alpha").with_help(help));
        }
        if settings.trains_rows() && tensors.rows.is_empty() {
            let error = Error::invalid("it has no rows for its trainable_token_indices");
            review.error(Topic::Adapter, error.with_help(SAVE_AGAIN));
        }
        let copied = self.entries.iter().flat_map(|entry| settings.copied_around(&entry.name));
        let copied: HashSet<String> = copied.cloned().collect();
        if settings.classifies() && copied.is_empty() && tensors.shared.is_empty() {
            let error =
                Error::invalid("its task has a head that is trained whole, and it has none");
            review.warning(Topic::Adapter, error.with_help(SAVE_AGAIN));
        }
        Some(Lora { settings, modules, copied })
    }
}

impl Lora {
    /// Without a base model, the class that PEFT recorded still says which modules there are.
    pub fn review_against_class(&self, review: &mut Review) {
        let anatomy = Anatomy::as_class(&Config::new(Value::map([])), self.settings.class());
        let Some((class, trace)) = self.settings.class().zip(Trace::of(&anatomy)) else {
            return;
        };
        let weights: Vec<String> =
            self.modules.iter().map(|module| key::join(module, "weight")).collect();
        let weights: Vec<&str> = weights.iter().map(String::as_str).collect();
        let Ok(loaded) = anatomy.naming.loaded_names(&weights) else { return };
        let Some(loaded) = loaded.into_iter().collect::<Option<Vec<String>>>() else { return };
        let patterns: Vec<(String, Option<u64>)> =
            loaded.iter().map(|name| trace.pattern_of(name)).collect();
        let is_known = |(pattern, _): &(String, Option<u64>)| trace.tensors.contains_key(pattern);
        if self.settings.has_target_parameters() || patterns.is_empty() {
            return;
        } else if patterns.iter().all(|it| !is_known(it) && !trace.is_open(&it.0)) {
            return self.misplaced(class, review);
        } else if !patterns.iter().all(is_known) {
            return;
        }
        let lists: HashSet<&str> =
            patterns.iter().filter_map(|(pattern, _)| Some(pattern.split_once('*')?.0)).collect();
        let layers = patterns
            .iter()
            .filter_map(|(_, layer)| *layer)
            .max()
            .map_or(0, |last| last.saturating_add(1));
        // Two lists of layers may differ in length.
        let layers = if lists.len() == 1 { layers.min(loaded.len() as u64 * 2) } else { 1 };
        let certain = trace.tensors.iter().filter(|(pattern, wanted)| {
            wanted.need == Need::Always && lists.iter().any(|list| pattern.starts_with(list))
        });
        let names = certain.flat_map(|(pattern, _)| {
            (0..layers).map(|layer| pattern.replace('*', &layer.to_string()))
        });
        let adapted: HashSet<&String> = loaded.iter().collect();
        let bare: Vec<String> = names
            .filter(|name| !adapted.contains(name) && !self.settings.copies(name))
            .filter_map(|name| Some(name.strip_suffix(".weight")?.to_owned()))
            .filter(|module| self.settings.targets(module) == Some(true))
            .collect();
        if !bare.is_empty() {
            let error = Error::invalid(format!(
                "it has no factors for {} of {class} that its target_modules name: {}",
                count(bare.len(), "module"),
                some_of(&bare, 3)
            ));
            review.warning(Topic::Adapter, error.with_help(SAVE_AGAIN));
        }
    }

    /// Merging finds the weights under another start of their names, and PEFT does not.
    pub fn review_names_against(&self, config: &Config, base: &[Entry], review: &mut Review) {
        let anatomy = match self.settings.adapted_class(config) {
            Some(class) if Some(&*class.model_type) == config.model_type() => {
                Anatomy::as_class(config, Some(&class.name))
            }
            Some(_) => return,
            None => Anatomy::for_entries(config, base),
        };
        let Ok(links) = anatomy.naming.links(base.iter().map(|entry| &*entry.name)) else { return };
        // The base may have been saved with modules that the adapted class lacks.
        let is_built = |name: &&String| {
            anatomy.class().is_some_and(|class| class.has_module(name)) && !is_dispensable(name)
        };
        let loaded = links.iter().flat_map(|link| &link.loaded).filter(is_built);
        let wanted = loaded.flat_map(|name| self.settings.copied_around(name));
        let absent: IndexSet<&String> = wanted.filter(|end| !self.copied.contains(*end)).collect();
        if !absent.is_empty() && !self.settings.keeps_ties() {
            let error = Error::invalid(format!(
                "it has no tensors for {}, which its modules_to_save name",
                some_of(absent, 3)
            ));
            review.error(Topic::Adapter, error.with_help(SAVE_AGAIN));
        }
        let names = links.iter().flat_map(|link| link.loaded.iter().chain(link.stored()));
        let layers: HashSet<&str> = names.filter_map(|name| Place::layer_name(name)).collect();
        let mut own = self.modules.iter().filter_map(|module| Place::layer_name(module)).peekable();
        if own.peek().is_some() && own.all(|layer| !layers.contains(layer)) {
            self.misplaced(anatomy.class_name().unwrap_or("the base model"), review);
        }
    }

    fn misplaced(&self, class: &str, review: &mut Review) {
        let error = Error::invalid(format!(
            "{class} has none of its modules, such as {}, so PEFT would load nothing",
            self.modules[0]
        ));
        let help = "`ckpt convert BASE OUT/ --merge-lora ADAPTER` finds them under another start of their names";
        review.warning(Topic::Names, error.with_help(help));
    }
}
