//! A model's weights against its config, as `from_pretrained` would load them.

use foldhash::HashSet;

use super::{Editable, MIXED, Review, Topic, mending};
use crate::arch::config::TIE_SETTING;
use crate::arch::names::Wrappers;
use crate::arch::sizes::{SIZES, config_keys};
use crate::arch::transformers::{Class, Trace};
use crate::arch::{Anatomy, Config, Fit, Place, Tying, names};
use crate::error::{Error, Severity};
use crate::model::{Entry, Value, key};
use crate::text::{count, some_of};

/// Modules that only training or one task uses, and that much-used models have or lack.
const DISPENSABLE: [&str; 3] = ["pooler", "masked_spec_embed", "mask_token"];
/// How the classes that encoders are trained as end.
const MASKED: [&str; 3] = ["ForMaskedLM", "ForPreTraining", "WithLMHeadModel"];
/// The settings of sizes, besides the usual ones, that a remedy may change.
const MORE_SIZES: [&str; 2] = ["head_dim", "moe_intermediate_size"];

pub struct WeightsReview<'a> {
    pub config: &'a Config,
    pub config_file: Editable<'a>,
    pub model: Editable<'a>,
    /// With each quantized weight in its true shape.
    pub entries: &'a [Entry],
    pub is_quantized: bool,
    /// Whether its loader takes the model without a head, as sentence-transformers does.
    pub is_for_embeddings: bool,
}

impl WeightsReview<'_> {
    /// Returns the class that the weights were held against.
    pub fn review(&self, review: &mut Review) -> Option<String> {
        let wrappers = self.wrappers(review);
        let unwrapped = self.entries.iter().map(|entry| entry.renamed(wrappers.strip(&entry.name)));
        WeightsReview { entries: &Vec::from_iter(unwrapped), ..*self }.review_unwrapped(review)
    }

    /// What the names show by themselves, for a class that is not known.
    pub fn review_by_names(&self, review: &mut Review) {
        self.wrappers(review);
        let has = |is_one: fn(&str) -> bool| self.entries.iter().any(|entry| is_one(&entry.name));
        let is_untied = self.config.flag(TIE_SETTING) == Some(false)
            && self.config.class().is_some_and(|class| class.contains("CausalLM"));
        let may_be_a_head = |name: &str| {
            names::is_head(name) || name.contains("head") || name.contains("output_layer")
        };
        let has_usual_names =
            self.entries.iter().any(|entry| entry.name == "model.embed_tokens.weight");
        if is_untied && has_usual_names && !has(may_be_a_head) {
            let error = Error::invalid(format!(
                "it has no {}, and the config does not tie one",
                names::HEAD
            ));
            review.warning(Topic::Missing, error.with_help(self.tie_help()));
        }
    }

    fn tie_help(&self) -> String {
        let command = self.config_file.set_in(self.config, TIE_SETTING, true);
        format!("if the head is the embedding, {command} says so; if not, export the model again")
    }

    fn wrappers(&self, review: &mut Review) -> Wrappers {
        let wrappers = Wrappers::of(self.entries.iter().map(|entry| &*entry.name));
        if let Some(error) = wrappers.refusal() {
            let help = match names::are_of_an_adapter(self.entries) {
                true => {
                    format!("`ckpt convert {} OUT/ --as adapter` takes its adapter out", self.model)
                }
                false => format!("`ckpt convert {} OUT/ --as hf` takes it off", self.model),
            };
            review.error(Topic::Names, error.with_help(help));
        }
        wrappers
    }

    fn review_unwrapped(&self, review: &mut Review) -> Option<String> {
        let anatomy = self.anatomy();
        let is_known = anatomy.class().is_some() || anatomy.family().is_some();
        let class = if is_known { anatomy.class_name() } else { None };
        let mut fit = match Fit::closely(&anatomy, self.entries) {
            Ok(fit) => fit,
            Err(error) => {
                review.leave_open(format!("the weights, since {error}"));
                return class.map(str::to_owned);
            }
        };
        let untraced = Trace::of(&anatomy).map(|trace| trace.untraced);
        review.knows_shapes |= fit.is_thorough || untraced.is_some();
        if class.is_none() {
            self.review_by_names(review);
        }
        match (fit.is_thorough, untraced) {
            (true, _) => review.checked.push("weights"),
            (false, untraced) => {
                review.checked.push("the main weights");
                let class = class.or(self.config.model_type()).unwrap_or_default();
                review.leave_open(match untraced.filter(|settings| !settings.is_empty()) {
                    Some(settings) => {
                        format!("the weights that depend on {}", some_of(settings, 3))
                    }
                    None => {
                        format!("the other weights, since ckpt does not know all that {class} has")
                    }
                });
            }
        }
        if self.is_quantized {
            self.allow_for_quantization(&mut fit);
        }
        // A subclass of the user's own has modules of its own.
        if let Some(own) = self.config.class().filter(|own| Class::named(own).is_none())
            && !fit.extra.is_empty()
            && !fit.missing.is_empty()
        {
            let error = Error::invalid(format!(
                "transformers has no class {own}, and its own would get random values for {}",
                some_of(&fit.missing, 3)
            ));
            let help = format!("load it with the code that defines {own}");
            review.warning(Topic::Missing, error.with_help(help));
            return Some(own.to_owned());
        }
        if let Some(error) = self.misplaced(&anatomy, &fit) {
            review.error(Topic::Names, error);
            return class.map(str::to_owned);
        }
        self.extra(&anatomy, &mut fit, review);
        self.missing(&anatomy, &mut fit, review);
        self.misshapen(&fit, review);
        class.map(str::to_owned)
    }

    /// transformers' `Auto` classes go by `model_type`, and pass over a class that is not of it.
    fn anatomy(&self) -> Anatomy {
        let mut config = self.config.clone();
        let model_type = self.config.model_type().unwrap_or_default();
        let all = Class::all_of(model_type);
        if !all.is_empty() && config.class().is_some_and(|class| !all.iter().any(|it| it == class))
        {
            config.remove("architectures");
        }
        let stated = Anatomy::for_entries(&config, self.entries);
        // An encoder that is published for its embeddings often names the class that it was trained as.
        let is_masked =
            stated.class().is_some_and(|class| MASKED.iter().any(|end| class.name.ends_with(end)));
        let trunk = stated.class().and_then(Class::trunk_module).unwrap_or_default();
        let is_bare = !self.entries.iter().any(|entry| key::under(&entry.name, trunk).is_some());
        match Class::for_task(model_type, Class::BARE) {
            Some(bare) if is_bare && (is_masked || self.is_for_embeddings) && !trunk.is_empty() => {
                Anatomy::as_class(&config, Some(&bare))
            }
            _ => stated,
        }
    }

    /// Each scheme has tensors of its own in the modules that it quantizes.
    fn allow_for_quantization(&self, fit: &mut Fit) {
        let module = |name: &str| key::split_leaf(name).0.to_owned();
        let strange = fit.extra.iter().map(|at| &*self.entries[*at].name);
        let around: HashSet<&str> =
            strange.flat_map(|name| name.match_indices('.').map(|(at, _)| &name[..at])).collect();
        fit.missing.retain(|name| !around.contains(&*module(name)) && !names::is_expert(name));
        let surplus = self.surplus_layers(fit);
        fit.extra.retain(|at| surplus.contains(at));
        fit.misshapen.retain(|misfit| {
            let name = &self.entries[misfit.at].name;
            !around.contains(&*module(name)) && !names::is_expert(name)
        });
    }

    /// Every name starts otherwise than the class has it.
    fn misplaced(&self, anatomy: &Anatomy, fit: &Fit) -> Option<Error> {
        let first = &self.entries[*fit.extra.first()?].name;
        if fit.extra.len() * 2 <= self.entries.len() {
            return None;
        }
        let fits_without = |start: &&str| {
            let strip = |entry: &Entry| {
                entry.renamed(entry.name.strip_prefix(start).unwrap_or(&entry.name))
            };
            let stripped: Vec<Entry> = self.entries.iter().map(strip).collect();
            Fit::closely(anatomy, &stripped)
                .is_ok_and(|fit| fit.missing.is_empty() && fit.extra.is_empty())
        };
        let start =
            first.match_indices('.').take(3).map(|(at, _)| &first[..=at]).find(fits_without)?;
        let error =
            Error::invalid(format!("transformers loads no name that starts with `{start}`"));
        Some(error.with_help(format!("{} takes it off", self.model.rename_start(start, ""))))
    }

    /// The extra tensors that are in layers after the last that the class has.
    fn surplus_layers(&self, fit: &Fit) -> HashSet<usize> {
        let extra: HashSet<usize> = fit.extra.iter().copied().collect();
        let place = |at: usize| {
            Place::split(&self.entries[at].name).map(|(stack, layer, _)| (stack, layer))
        };
        let mut last = foldhash::HashMap::<&str, u64>::default();
        for (stack, layer) in
            (0..self.entries.len()).filter(|at| !extra.contains(at)).filter_map(place)
        {
            last.entry(stack).and_modify(|known| *known = layer.max(*known)).or_insert(layer);
        }
        let is_surplus = |at: &usize| {
            place(*at)
                .is_some_and(|(stack, layer)| last.get(stack).is_some_and(|last| layer > *last))
        };
        extra.into_iter().filter(is_surplus).collect()
    }

    fn extra(&self, anatomy: &Anatomy, fit: &mut Fit, review: &mut Review) {
        let class = anatomy.class_name().unwrap_or("the model");
        let name = |at: &usize| &*self.entries[*at].name;
        let surplus = self.surplus_layers(fit);
        fit.extra.retain(|at| !surplus.contains(at));
        let mut layers: Vec<(&str, u64)> = surplus
            .iter()
            .filter_map(|at| Place::split(name(at)))
            .map(|(stack, layer, _)| (stack, layer))
            .collect();
        layers.sort_unstable();
        layers.dedup();
        // Layers that draft further tokens follow the last, and transformers has no use for them.
        let drafts = self.config.get_for_text("num_nextn_predict_layers").and_then(Value::as_u64);
        if let Some(&(stack, last)) = layers.last()
            && layers.len() as u64 > drafts.unwrap_or(0)
        {
            let error = Error::invalid(format!(
                "it has {} more than the config states, which {class} would leave out: number {}",
                count(layers.len(), "layer"),
                some_of(layers.iter().map(|(_, layer)| layer), 5)
            ));
            let keys = config_keys("layers");
            let stated =
                self.settings(keys.iter().copied().chain(["decoder_layers", "num_decoder_layers"]));
            let is_its = |(key, stated): &(String, u64)| {
                *stated == layers[0].1 && (!stack.contains("decoder") || !key.contains("encoder"))
            };
            let help = stated.into_iter().find(is_its).map_or(MIXED.to_owned(), |(key, _)| {
                format!(
                    "{} has them loaded",
                    self.config_file.set(&key, last.saturating_add(1), false)
                )
            });
            review.error(Topic::Extra, error.at_key(stack).with_help(help));
        }

        let siblings = Class::each_of(self.config.model_type().unwrap_or_default());
        let is_spare = |at: &mut usize| {
            let is_a_head =
                |class: &Class| class.has_module(name(at)) && class.is_in_a_head(name(at));
            is_dispensable(name(at))
                || !anatomy.class().is_some_and(is_a_head) && siblings.iter().any(is_a_head)
        };
        fit.spare.extend(fit.extra.extract_if(.., is_spare));
        if !fit.spare.is_empty() {
            let names = some_of(fit.spare.iter().map(name), 3);
            review.note(
                Topic::Extra,
                Error::invalid(format!("{class} does not use {names}, which are for another task")),
            );
        }
        if let Some(error) = fit.no_place(anatomy, self.entries) {
            let first = name(&fit.extra[0]);
            let kinds: HashSet<String> = fit.extra.iter().map(|at| key::kind(name(at))).collect();
            let pattern = if kinds.len() == 1 { key::kind(first) } else { "NAME".to_owned() };
            let help = match self.setting_that_adds(fit) {
                Some(key) => {
                    format!("{} has them loaded", self.config_file.set_in(self.config, &key, true))
                }
                None => format!(
                    "transformers passes over them; if that is meant, {} drops them",
                    self.model.delete(&pattern)
                ),
            };
            review.warning(Topic::Extra, error.with_help(help));
        }
    }

    /// The flag that gives the extra tensors their places, such as that for biases.
    fn setting_that_adds(&self, fit: &Fit) -> Option<String> {
        let is_off = |(_, value): &&(Value, Value)| matches!(value, Value::Bool(false));
        let flags =
            self.config.root().entries().iter().filter(is_off).filter_map(|(key, _)| key.as_str());
        let adds = |key: &&str| {
            self.with_setting(key, Value::Bool(true))
                .is_some_and(|new| new.extra.is_empty() && new.missing.len() <= fit.missing.len())
        };
        flags
            .filter(|key| key.contains("bias") || key.contains("norm"))
            .find(adds)
            .map(str::to_owned)
    }

    fn missing(&self, anatomy: &Anatomy, fit: &mut Fit, review: &mut Review) {
        review.drop_absent_layers(&mut fit.missing, self.entries);
        let is_harmless = fit.missing.iter().all(|name| is_dispensable(name));
        let Some(error) = fit.random_values(anatomy) else { return };
        if is_harmless {
            let help = "only training and pooled outputs use them";
            return review.note(Topic::Missing, error.with_help(help));
        }
        let names = self.entries.iter().map(|entry| &*entry.name);
        let is_the_untied_copy = anatomy.ties(names).iter().any(|tie| {
            tie.tying == Tying::Untied && fit.missing == [anatomy.naming.saved_name(&tie.copy)]
        });
        let help = match is_the_untied_copy {
            true => self.tie_help(),
            false => "if the config is this model's, export it again with `ckpt convert SAVE OUT/ --as hf`".to_owned(),
        };
        review.error(Topic::Missing, error.with_help(help));
    }

    fn misshapen(&self, fit: &Fit, review: &mut Review) {
        let mut misfits = fit.misshapen.clone();
        // Placeholders have a finding of their own.
        misfits.retain(|misfit| self.entries[misfit.at].tensor.shape() != [0]);
        let keys = SIZES.iter().flat_map(|size| size.config_keys).chain(&MORE_SIZES).copied();
        let fits = |key: &String, value: u64| {
            self.with_setting(key, Value::integer(value.into())).is_some_and(|new| {
                new.misshapen.is_empty()
                    && new.missing.len() <= fit.missing.len()
                    && new.extra.len() <= fit.extra.len() + fit.spare.len()
            })
        };
        let help = mending(&misfits, self.settings(keys), fits).map_or(
            MIXED.to_owned(),
            |(key, value)| {
                format!(
                    "{} makes the config fit the weights",
                    self.config_file.set(&key, value, false)
                )
            },
        );
        review.misfits(&misfits, self.entries, Severity::Error, &help);
    }

    /// The paths and values of those of `keys` that the language model's settings have.
    fn settings<'k>(&self, keys: impl Iterator<Item = &'k str>) -> Vec<(String, u64)> {
        let section = self.config.text_section().unwrap_or("");
        let stated = |path: String| Some((path.clone(), self.config.get(&path)?.as_u64()?));
        keys.filter_map(|name| stated(key::join(section, name))).collect()
    }

    fn with_setting(&self, key: &str, value: Value) -> Option<Fit> {
        let mut config = self.config.clone();
        config.set(key, value);
        Fit::closely(&WeightsReview { config: &config, ..*self }.anatomy(), self.entries).ok()
    }
}

pub(super) fn is_dispensable(name: &str) -> bool {
    name.split('.').any(|part| DISPENSABLE.contains(&part))
}
