//! The slots that a config implies.

use std::collections::BTreeMap;

use indexmap::IndexMap;
use minijinja::value::Serde;
use minijinja::{Environment, Value as Term};

use super::family::{Family, Formula, Module};
use super::sizes::{self, SIZES, Size};
use crate::error::{Error, Result};
use crate::model::{Value, key};

/// A config of a few bytes can state any number of layers and experts.
const MAX_SLOTS: u64 = 200_000;
pub(super) const MAX_LAYERS: u64 = 1_000;

/// One tensor that a model must have.
pub struct Slot {
    pub role: &'static str,
    pub layer: Option<u64>,
    /// As `save_pretrained` writes it.
    pub name: String,
    pub shape: Vec<u64>,
    /// The size that each axis is, where it is one of the usual ones and no more.
    pub sizes: Vec<Option<&'static Size>>,
}

/// What formulas can name.
pub(super) struct Variables {
    /// The config's own.
    stated: Term,
    /// What has been worked out from those, which comes first.
    terms: BTreeMap<String, Term>,
    in_each_layer: &'static IndexMap<String, Formula>,
}

impl Family {
    /// The config's settings, and the defaults of those that it leaves out.
    pub(super) fn settings(&'static self, config: &Value, class: &str) -> Result<Variables> {
        let mut settings = Variables::of(config, class, &self.in_each_layer);
        for (name, formula) in &self.defaults {
            if settings.get(name).is_none() {
                settings.set(name, settings.work_out(formula)?);
            }
        }
        for (name, formula) in &self.derived {
            settings.set(name, settings.work_out(formula)?);
        }
        Ok(settings)
    }

    /// The slots of the class that ends in `class`, whose trunk is the module `trunk`.
    pub(super) fn slots_of(
        &'static self,
        config: &Value,
        class: &str,
        trunk: &str,
    ) -> Result<Vec<Slot>> {
        let mut settings = self.settings(config, class)?;
        let in_trunk = self.slots.iter().map(|(role, module)| ((trunk, &**role), module));
        let beside = self.heads.iter().map(|(role, module)| (("", &**role), module));
        let is_in_class = |module: &Module| {
            module.classes.as_ref().is_none_or(|classes| classes.iter().any(|own| own == class))
        };
        let modules: Vec<_> = in_trunk.chain(beside).filter(|row| is_in_class(row.1)).collect();

        let mut slots = Vec::new();
        for ((prefix, role), module) in
            modules.iter().filter(|(_, module)| !module.name.contains('{'))
        {
            settings.add_slots(
                module,
                (role, None),
                &key::join(prefix, &module.name),
                &mut slots,
            )?;
        }
        for (number, count) in [("{layer}", "layers"), ("{decoder_layer}", "decoder_layers")] {
            let in_stack = || modules.iter().filter(|(_, module)| module.name.contains(number));
            let layers =
                if in_stack().next().is_some() { settings.layer_count(count)? } else { 0 };
            for layer in 0..layers {
                settings.enter(layer)?;
                for ((prefix, role), module) in in_stack() {
                    let name = key::join(prefix, &module.name.replace(number, &layer.to_string()));
                    settings.add_slots(module, (role, Some(layer)), &name, &mut slots)?;
                }
            }
        }
        Ok(slots)
    }
}

impl Variables {
    fn of(config: &Value, class: &str, in_each_layer: &'static IndexMap<String, Formula>) -> Self {
        let term = |value: &Value| match sizes::whole_number(value) {
            Some(number) => Term::from(number),
            None => Term::from(Serde(value)),
        };
        let is_plain = |value: &Value| !matches!(value, Value::Map(_));
        let stated = config.entries().iter().filter(|(_, value)| is_plain(value));
        let stated =
            Term::from_pairs(stated.map(|(key, value)| (key.as_key().into_owned(), term(value))));
        let mut terms = BTreeMap::new();
        for size in SIZES {
            terms.insert(size.name.to_owned(), size.in_section(config).into());
        }
        let named = config.child("id2label").map(|names| names.entries().len() as u64);
        let counted = config.child("num_labels").and_then(sizes::whole_number);
        let labels = counted.or(named.filter(|&count| count > 0)).unwrap_or(2);
        terms.insert("labels".to_owned(), labels.into());
        terms.insert("class".to_owned(), class.into());
        terms.insert("config".to_owned(), stated.clone());
        // The layers' numbers are written as strings, some with zeros before them.
        let by_number = |(layer, own): &(Value, Value)| {
            Some((sizes::whole_number(layer)?, Term::from(Serde(own))))
        };
        let per_layer = config.child("per_layer_config").filter(|it| it.is_container());
        let per_layer =
            per_layer.map(|it| Term::from_pairs(it.entries().iter().filter_map(by_number)));
        terms.insert("per_layer".to_owned(), per_layer.into());
        Self { stated, terms, in_each_layer }
    }

    fn layer_count(&self, formula: &str) -> Result<u64> {
        Some(self.size(formula)?).filter(|layers| *layers <= MAX_LAYERS).ok_or_else(too_large)
    }

    fn enter(&mut self, layer: u64) -> Result<()> {
        self.set("layer", layer.into());
        for (name, formula) in self.in_each_layer {
            self.set(name, self.work_out(formula)?);
        }
        Ok(())
    }

    pub fn holds_in_each_layer(&mut self, formula: &str) -> Result<Vec<bool>> {
        Ok(self.work_out_for_each_layer(formula)?.iter().map(Term::is_true).collect())
    }

    pub fn work_out_for_each_layer(&mut self, formula: &str) -> Result<Vec<Term>> {
        let layers = self.layer_count("layers")?;
        (0..layers).map(|layer| self.enter(layer).and_then(|()| self.work_out(formula))).collect()
    }

    fn set(&mut self, name: &str, term: Term) {
        self.terms.insert(name.to_owned(), term);
    }

    /// Unless it is null.
    fn get(&self, name: &str) -> Option<Term> {
        let term = self.terms.get(name).cloned().or_else(|| self.stated.get_attr(name).ok());
        term.filter(|term| !term.is_none() && !term.is_undefined())
    }

    pub fn work_out(&self, formula: &str) -> Result<Term> {
        if formula.chars().all(|letter| letter.is_ascii_lowercase() || letter == '_')
            && !["true", "false"].contains(&formula)
        {
            return Ok(self.get(formula).unwrap_or_default());
        }
        let context = minijinja::value::merge_maps([
            self.stated.clone(),
            Term::from_pairs(self.terms.clone()),
        ]);
        let formulas = Environment::empty();
        let result = formulas.compile_expression(formula).and_then(|it| it.eval(context));
        result.map_err(|_| unworkable(formula))
    }

    fn holds(&self, formula: Option<&str>) -> Result<Option<bool>> {
        formula.map(|formula| Ok(self.work_out(formula)?.is_true())).transpose()
    }

    pub fn float(&self, formula: &str) -> Result<f64> {
        f64::try_from(self.work_out(formula)?).map_err(|_| unworkable(formula))
    }

    pub fn size(&self, formula: &str) -> Result<u64> {
        let size = self.work_out(formula)?.as_i64().and_then(|size| size.try_into().ok());
        size.ok_or_else(|| unworkable(formula))
    }

    /// Adds the tensors of `module` in one layer, for each expert if it has experts.
    fn add_slots(
        &self,
        module: &Module,
        (role, layer): (&'static str, Option<u64>),
        name: &str,
        slots: &mut Vec<Slot>,
    ) -> Result<()> {
        if self.holds(module.when.as_deref())? == Some(false) {
            return Ok(());
        }
        let axis = |formula: &String| Ok((self.size(formula)?, Size::named(formula)));
        let mut axes: Vec<_> = module.shape.iter().map(axis).collect::<Result<_>>()?;
        let outputs = Vec::from_iter(axes.first().copied());
        if module.is_transposed {
            axes.reverse();
        }
        let has_bias = self.holds(module.bias.as_deref())? == Some(true);
        let experts = if name.contains("{expert}") { self.size("experts")? } else { 1 };
        if experts.saturating_add(slots.len() as u64) > MAX_SLOTS {
            return Err(too_large());
        }
        for expert in 0..experts {
            let name = name.replace("{expert}", &expert.to_string());
            let slot = |leaf: &str, axes: &[(u64, Option<&'static Size>)]| {
                let (shape, sizes) = axes.iter().copied().unzip();
                Slot { role, layer, name: key::join(&name, leaf), shape, sizes }
            };
            slots.push(slot(module.leaf.as_deref().unwrap_or("weight"), &axes));
            if has_bias {
                slots.push(slot("bias", &outputs));
            }
        }
        Ok(())
    }
}

fn unworkable(formula: &str) -> Error {
    Error::invalid(format!("the config's settings give no value to `{formula}`"))
        .with_help("mend config.json")
}

fn too_large() -> Error {
    let limits = format!("{MAX_LAYERS} layers or {MAX_SLOTS} tensors");
    Error::invalid(format!("the config states a model of more than {limits}"))
        .with_help("mend config.json")
}
