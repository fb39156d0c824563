//! All that a config says of a model, before any tensor is looked at.

use foldhash::{HashMap, HashSet};

use super::config::TIE_SETTING;
use super::slots::Slot;
use super::transformers::{Class, Naming, Submodel, TieDefault};
use super::{Config, Family, Fit, names};
use crate::error::{Error, Result};
use crate::model::{Entry, Value, key};

/// Configs nest as deep as a file likes, and real models are three deep.
const MAX_DEPTH: usize = 8;

pub struct Anatomy {
    pub config: Config,
    class_name: Option<String>,
    /// The model and every model inside it, where transformers has their classes.
    models: Vec<InnerModel>,
    pub naming: Naming,
}

struct InnerModel {
    /// What its names start with, in memory.
    path: String,
    /// Where its settings are in the config.
    section: String,
    class: Class,
}

/// Two names, in memory, that may be of one tensor.
pub struct Tie {
    pub copy: String,
    pub original: String,
    pub tying: Tying,
    /// The section of the config that decides it.
    section: String,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Tying {
    Untied,
    /// The config's sections disagree, or the class is not known. A missing copy settles it.
    Unsure,
    Tied,
    /// The config has no say. Copies that differ are loaded apart, by transformers 5 alone.
    Always,
}

impl Anatomy {
    pub fn of(config: &Config) -> Self {
        Self::as_class(config, config.class())
    }

    /// The model that `class` makes of the config, whichever class that names.
    pub fn as_class(config: &Config, class_name: Option<&str>) -> Self {
        let mut models = Vec::new();
        if let Some(class) = class_name.and_then(Class::named) {
            let root = InnerModel { path: String::new(), section: String::new(), class };
            add_with_submodels(root, config, MAX_DEPTH, &mut models);
        }
        let naming = naming(&models, class_name, config);
        Self { config: config.clone(), class_name: class_name.map(str::to_owned), models, naming }
    }

    /// The first class of the config's `model_type` that `entries` make, with none left over.
    pub fn fitting(config: &Config, entries: &[Entry]) -> Option<Self> {
        let model_type = config.model_type()?;
        let classes = match Family::named(model_type).filter(|family| family.has_slots()) {
            Some(family) => {
                family.classes.iter().map(|end| format!("{}{end}", family.class_prefix)).collect()
            }
            None => {
                // An encoder's causal class has the tensors of its masked one.
                let causal = Class::for_task(model_type, Class::CAUSAL);
                let is_encoder = config.flag("is_decoder") == Some(false);
                let mut all = Class::all_of(model_type);
                all.sort_by_key(|class| is_encoder && Some(class) == causal.as_ref());
                all
            }
        };
        let candidates = classes.iter().map(|class| Self::as_class(config, Some(class)));
        let mut fitting =
            candidates.filter(|it| Fit::of(it, entries).is_ok_and(|fit| fit.is_exact()));
        // A bare model's save also loads into a class whose only head is tied, and the other way round.
        fitting.find(|it| it.is_spelled_like(entries))
    }

    /// Whether `entries` have the trunk's name in theirs just if the class has.
    fn is_spelled_like(&self, entries: &[Entry]) -> bool {
        let trunk = self.class().map(|class| &*class.trunk).or(self.family().map(|it| &*it.trunk));
        let has_it =
            |entry: &Entry| trunk.is_some_and(|trunk| key::under(&entry.name, trunk).is_some());
        entries.iter().any(has_it) != self.trunk().is_empty()
    }

    /// The class that the config names, or else one that fits `entries`, or else the likeliest.
    pub fn for_entries(config: &Config, entries: &[Entry]) -> Self {
        if config.class().is_some() {
            return Self::of(config);
        }
        let likeliest = || {
            let for_task = |task| Class::for_task(config.model_type()?, task);
            let class = [Class::CAUSAL, Class::SEQUENCE_TO_SEQUENCE, Class::BARE]
                .into_iter()
                .find_map(for_task);
            Self::as_class(config, class.as_deref())
        };
        Self::fitting(config, entries).unwrap_or_else(likeliest)
    }

    pub fn class_name(&self) -> Option<&str> {
        self.class_name.as_deref()
    }

    pub fn class(&self) -> Option<&Class> {
        self.models.first().map(|model| &model.class)
    }

    /// The class of the model inside it whose names start with `path`.
    pub(super) fn class_at(&self, path: &str) -> Option<&Class> {
        self.models.iter().find(|model| model.path == path).map(|model| &model.class)
    }

    pub fn family(&self) -> Option<&'static Family> {
        Family::named(self.config.model_type()?).filter(|family| family.has_slots())
    }

    fn trunk(&self) -> &str {
        match (self.class(), self.family()) {
            (Some(class), _) => class.trunk_module().unwrap_or(""),
            (None, Some(family)) if self.class_end() != Some("Model") => &family.trunk,
            (None, _) => "",
        }
    }

    fn class_end(&self) -> Option<&str> {
        let family = self.family()?;
        let end = self.class_name()?.strip_prefix(&family.class_prefix)?;
        family.classes.iter().any(|known| known == end).then_some(end)
    }

    /// The slots, if the family and the class are known.
    pub(super) fn slots(&self) -> Result<Option<Vec<Slot>>> {
        let known = self.family().zip(self.class_end());
        known
            .map(|(family, class)| family.slots_of(self.config.root(), class, self.trunk()))
            .transpose()
    }

    /// The modules that only other classes of the family have, such as their heads.
    pub(super) fn other_classes_modules(&self) -> Vec<String> {
        let Some(family) = self.family() else { return Vec::new() };
        let in_trunk = family.slots.values().map(|module| (self.trunk(), module));
        let modules = in_trunk.chain(family.heads.values().map(|module| ("", module)));
        let is_others =
            |classes: &Vec<String>| !classes.iter().any(|it| Some(&**it) == self.class_end());
        let others = modules.filter(|(_, module)| module.classes.as_ref().is_some_and(is_others));
        others.map(|(prefix, module)| key::join(prefix, &module.name)).collect()
    }

    /// The weight of the tokens' embedding, among the `names` that the model has in memory.
    pub fn embedding<'a>(
        &self,
        mut names: impl Iterator<Item = &'a str> + Clone,
    ) -> Option<&'a str> {
        let known = self.class().and_then(|class| class.embedding.as_deref());
        let known = known.map(|module| key::join(module, "weight"));
        let guess = names::token_embedding(names.clone());
        names.find(|name| Some(*name) == known.as_deref()).or(guess)
    }

    /// The name in memory of the weight that makes the logits, if the class has one.
    pub fn head(&self) -> Option<String> {
        match self.class() {
            Some(class) => class.head.as_deref().map(|module| key::join(module, "weight")),
            None => Some(names::HEAD.to_owned()),
        }
    }

    /// `names` are those that the model has in memory.
    pub fn ties<'a>(&self, names: impl Iterator<Item = &'a str> + Clone) -> Vec<Tie> {
        if self.models.is_empty() {
            let tying = match self.config.flag(TIE_SETTING) {
                Some(false) => Tying::Untied,
                _ => Tying::Unsure,
            };
            let tie = |original: &str| Tie {
                copy: names::HEAD.to_owned(),
                original: original.to_owned(),
                tying,
                section: String::new(),
            };
            return Vec::from_iter(self.embedding(names).map(tie));
        }
        let of_model = |model: &InnerModel| {
            let tie = |(copy, original): (&String, &String)| Tie {
                copy: key::join(&model.path, copy),
                original: key::join(&model.path, original),
                tying: self.tying(model),
                section: model.section.clone(),
            };
            Vec::from_iter(model.class.ties.iter().map(tie))
        };
        self.models.iter().flat_map(of_model).collect()
    }

    /// Those of [`Self::ties`] that the config does not rule out.
    pub fn possible_ties<'a>(&self, names: impl Iterator<Item = &'a str> + Clone) -> Vec<Tie> {
        self.ties(names).into_iter().filter(|tie| tie.tying != Tying::Untied).collect()
    }

    fn tying(&self, model: &InnerModel) -> Tying {
        let section = Config::new(self.config.get(&model.section).cloned().unwrap_or(Value::None));
        let of_text =
            section.text_section().and_then(|text| section.flag(&key::join(text, TIE_SETTING)));
        let by_default = model.class.tying.is_some();
        match (section.flag(TIE_SETTING), of_text) {
            _ if model.class.tying == Some(TieDefault::Always) => Tying::Always,
            (Some(true), _) => Tying::Tied,
            (Some(false), Some(true)) => Tying::Unsure,
            (Some(false), _) => Tying::Untied,
            (None, Some(of_text)) if of_text != by_default => Tying::Unsure,
            // The language model's own default may be passed up.
            (None, None) if !by_default && section.text_section().is_some() => Tying::Unsure,
            (None, _) if by_default => Tying::Tied,
            (None, _) => Tying::Untied,
        }
    }

    /// The tensors that the model has in memory, given those on disk. Each tie has one name.
    pub fn in_memory(&self, stored: &[Entry]) -> Result<Vec<Entry>> {
        let by_name: HashMap<&str, &Entry> = stored.iter().map(|it| (&*it.name, it)).collect();
        let tensor = |name: &str| {
            let entry = by_name.get(name).ok_or_else(|| Error::invalid("it is not stored"))?;
            Ok(entry.tensor.clone())
        };
        let mut loaded = Vec::new();
        for link in self.naming.links(stored.iter().map(|entry| &*entry.name))? {
            let named = link.loaded.iter().zip(link.load(tensor)?);
            loaded.extend(named.map(|(name, tensor)| Entry::new(name, tensor)));
        }
        for tie in self.ties(loaded.iter().map(|entry| &*entry.name)) {
            let is_tied = matches!(tie.tying, Tying::Tied | Tying::Always);
            if is_tied && loaded.iter().any(|entry| entry.name == tie.original) {
                loaded.retain(|entry| entry.name != tie.copy);
            }
        }
        Ok(loaded)
    }

    /// Whether the layer `module` stores its weight with the inputs first, if its class is known.
    pub fn is_conv1d(&self, module: &str) -> Option<bool> {
        let owner = self.owner_of(module)?;
        Some(owner.class.conv1d.iter().any(|name| key::ends_with(module, name)))
    }

    /// The same of the fused experts in `module`.
    pub fn transposes_experts(&self, module: &str) -> Option<bool> {
        Some(self.owner_of(module)?.class.transposes_experts)
    }

    /// The section of the config that has the settings of the model that `name` is in.
    pub fn section_of(&self, name: &str) -> &str {
        self.owner_of(name).map_or("", |model| &model.section)
    }

    fn owner_of(&self, name: &str) -> Option<&InnerModel> {
        let is_around =
            |model: &&InnerModel| model.path.is_empty() || key::under(name, &model.path).is_some();
        self.models.iter().filter(is_around).max_by_key(|model| model.path.len())
    }

    /// The path in memory and the `model_type` of the language model, if it is a model by itself.
    pub fn text_model(&self) -> Option<(&str, &str)> {
        let makes_logits = self.class().is_some_and(|class| class.head.is_some());
        let is_it = |model: &&InnerModel| {
            key::ends_with(&model.path, super::text_model::ROOT)
                || makes_logits && Some(&*model.section) == self.config.text_section()
        };
        self.models.iter().find(is_it).map(|model| (&*model.path, &*model.class.model_type))
    }
}

impl Tie {
    /// Has `config` say that the two are apart.
    pub fn undo(&self, config: &mut Config) {
        if self.tying == Tying::Always {
            return;
        }
        config.set(&key::join(&self.section, TIE_SETTING), Value::Bool(false));
        if self.section.is_empty()
            && let Some(text) = config.text_section()
        {
            config.set(&key::join(text, TIE_SETTING), Value::Bool(false));
        }
    }

    /// Whether undoing one undoes the other too.
    pub fn goes_with(&self, other: &Self) -> bool {
        self.section == other.section
    }
}

fn add_with_submodels(
    model: InnerModel,
    config: &Config,
    depth: usize,
    models: &mut Vec<InnerModel>,
) {
    let submodel = |submodel: &Submodel| {
        let section = key::join(&model.section, submodel.section.as_deref().unwrap_or(""));
        let usual = Class::named(&submodel.class)?;
        let stated = if submodel.section.is_some() {
            config.text(&key::join(&section, "model_type"))
        } else {
            None
        };
        // A section may name any `model_type`, which gets the class for the same task.
        let other = stated.filter(|stated| *stated != usual.model_type).and_then(|stated| {
            let is_causal =
                Class::for_task(&usual.model_type, Class::CAUSAL).as_ref() == Some(&usual.name);
            Class::named(&Class::for_task(
                stated,
                if is_causal { Class::CAUSAL } else { Class::BARE },
            )?)
        });
        Some(InnerModel {
            path: key::join(&model.path, &submodel.path),
            section,
            class: other.unwrap_or(usual),
        })
    };
    let submodels: Vec<InnerModel> = model.class.submodels.iter().filter_map(submodel).collect();
    models.push(model);
    if depth > 0 {
        submodels
            .into_iter()
            .for_each(|submodel| add_with_submodels(submodel, config, depth - 1, models));
    }
}

/// Gathers the rules as `get_model_conversion_mapping` does in transformers 5.27: a model has those
/// of its class, or else of its `model_type`, unless a model around it has had the same.
fn naming(models: &[InnerModel], class_name: Option<&str>, config: &Config) -> Naming {
    let Some(root) = models.first() else {
        let mut naming = Naming::of_class(None, None);
        for key in [class_name, config.model_type()].into_iter().flatten() {
            if naming.add_rules(key, None) {
                break;
            }
        }
        return naming;
    };
    let trunk =
        models.iter().find(|model| model.path == root.class.trunk && !model.path.is_empty());
    let mut naming = Naming::of_class(Some(&root.class), trunk.map(|model| model.class.clone()));
    let mut claims = HashSet::<(&str, &str)>::default();
    for InnerModel { path, class, .. } in models {
        let is_around = |outer: &str| outer.is_empty() || key::under(path, outer).is_some();
        let is_claimed =
            |key: &str| claims.iter().any(|(own, outer)| *own == key && is_around(outer));
        let scope = Some(&**path).filter(|path| !path.is_empty());
        if is_claimed(&class.name) {
            continue;
        } else if naming.add_rules(&class.name, scope) {
            claims.insert((&class.name, path));
        } else if !is_claimed(&class.model_type) && naming.add_rules(&class.model_type, scope) {
            claims.extend([(&*class.name, &**path), (&class.model_type, path)]);
        }
    }
    naming
}
