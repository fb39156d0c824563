//! What a fine-tune changed in its base, as a LoRA adapter that PEFT loads.

use std::sync::{Arc, OnceLock};

use ckpt_numeric::{Class, DType};
use foldhash::{HashMap, HashSet};
use indexmap::{IndexMap, IndexSet};

use super::members::Members;
use super::passes::Filter;
use super::{Export, Fingerprint, Item, Origin, Pass, Source};
use crate::arch::names::{self, PEFT_WRAPPER};
use crate::arch::peft::extracted::{Extracted, Layer};
use crate::arch::{Anatomy, Tying, peft, tokenizer};
use crate::engine::Engine;
use crate::error::{Error, Note, Result};
use crate::layout::Checkpoint;
use crate::model::{Entry, Tensor, key};
use crate::text::some_of;
use crate::transform::alike::{Likeness, are_alike};
use crate::transform::combine::Crew;
use crate::transform::factored::Factored;
use crate::wording::{Setting, text};

pub const BASE: usize = 0;
pub const TUNED: usize = 1;

pub struct Extract<'a> {
    /// The base and the fine-tune.
    pub members: Members,
    /// It goes by the models' names, so it cannot wait for the adapter's.
    pub filter: Filter<'a>,
    pub rank: u64,
    /// What the adapter's config calls the base.
    pub base_name: String,
    pub record: String,
    /// Once it has been read, each tensor that changed, and its factors unless it is saved whole.
    pub changes: OnceLock<Vec<(String, Option<Arc<Factored>>)>>,
}

/// One tensor of both models.
struct Pair {
    /// As it is saved.
    name: String,
    /// In memory, the module that has it, and its name there.
    module: String,
    leaf: String,
    before: Tensor,
    after: Tensor,
    has_changed: bool,
}

impl Origin for Extract<'_> {
    fn lead(&self) -> &Checkpoint {
        self.members.lead()
    }

    fn others(&self) -> Vec<&Checkpoint> {
        self.members.others()
    }

    fn read(&self, source: &Source<'_>, engine: &Engine) -> Result<Export> {
        let members = &self.members;
        let exports = members.read(&Source { translates: true, ..*source }, true, engine)?;
        let mut export = members.blank(&exports);
        if export.models.len() > 1 {
            let error = Error::invalid("a pipeline is several models");
            return Err(error.with_help(text!("pick one with {}", Setting::Root)));
        }
        members.require_like_settings(&mut export, &exports, false)?;
        export.items = self.paired(&exports);
        self.filter.apply(&mut export, engine)?;

        // A module that is saved whole needs all of its tensors, so those left out are the base's.
        let mut entries = export.entries();
        let taken: HashSet<&str> = export.items.iter().map(|item| &*item.entry.name).collect();
        entries.extend(exports[BASE].entries().into_iter().filter(|it| !taken.contains(&*it.name)));
        let anatomy = export.models[0].config.as_ref().map(|it| Anatomy::for_entries(it, &entries));
        let pairs = pairs(&exports[BASE], entries, anatomy.as_ref(), &engine.alone())?;
        let mut adapter = Adapter {
            extract: self,
            anatomy: anatomy.as_ref(),
            crew: Crew::new(engine),
            settings: Extracted::new(self.rank, &self.base_name, anatomy.as_ref()),
            entries: Vec::new(),
            changes: Vec::new(),
        };
        adapter.fill(&pairs, &mut export.notes)?;

        let model = &mut export.models[0];
        model.stem = peft::STEM;
        model.config = None;
        model.side_files.remove_where(|name| !tokenizer::is_file_of_one(name));
        model.side_files.passed_over = Default::default();
        model.side_files.write(peft::CONFIG, &adapter.settings.config());
        export.items = adapter.entries.into_iter().map(|entry| Item::new(entry, 0)).collect();
        self.changes.get_or_init(|| adapter.changes);
        Ok(export)
    }

    fn record(&self) -> Option<&str> {
        Some(&self.record)
    }

    fn fingerprint(&self, fingerprint: &mut Fingerprint) -> Result<()> {
        fingerprint.option(Setting::Rank, self.rank);
        // The filter that follows in the export has no patterns, and would record that in their place.
        let Filter { include, exclude, .. } = self.filter;
        fingerprint.fact(
            "the choice of tensors",
            format!("{:?}", [include, exclude].map(|it| Vec::from_iter(it.each()))),
        );
        self.members.fingerprint(fingerprint)
    }
}

impl Extract<'_> {
    /// The fine-tune's tensors, and a refusal in place of each that the two do not have alike.
    fn paired(&self, exports: &[Export]) -> Vec<Item> {
        let mut both = IndexMap::<&str, [Option<&Item>; 2]>::new();
        for at in [TUNED, BASE] {
            for item in &exports[at].items {
                both.entry(&item.entry.name).or_default()[at] = Some(item);
            }
        }
        let checked = |name: &str, items: &[Option<&Item>; 2]| {
            let items = self.members.paired(&[BASE, TUNED], items)?;
            for (at, item) in items.iter().enumerate() {
                item.require_unquantized().map_err(|error| error.in_file(self.members.name(at)))?;
            }
            let [before, after] = [BASE, TUNED].map(|at| &items[at].entry.tensor);
            let may_grow = names::is_token_embedding(name) || names::is_head(name);
            match before.shape() == after.shape()
                || may_grow && before.shape().get(1..) == after.shape().get(1..)
            {
                true => Ok(items[TUNED].clone()),
                false => Err(Error::invalid(format!(
                    "it is {before} in the base, and {after} in the fine-tune"
                ))),
            }
        };
        let item = |(name, items): (&&str, &[Option<&Item>; 2])| {
            let either = items[TUNED].or(items[BASE])?;
            Some(checked(name, items).unwrap_or_else(|reason| either.refused(name, reason)))
        };
        both.iter().filter_map(item).collect()
    }
}

fn pairs(
    base: &Export,
    tuned: Vec<Entry>,
    anatomy: Option<&Anatomy>,
    engine: &Engine,
) -> Result<Vec<Pair>> {
    let base: HashMap<&str, &Tensor> =
        base.items.iter().map(|it| (&*it.entry.name, &it.entry.tensor)).collect();
    let saved = Vec::from_iter(tuned.iter().map(|entry| &*entry.name));
    let loaded = match anatomy {
        Some(anatomy) => anatomy.naming.loaded_names(&saved)?,
        None => saved.iter().map(|name| Some((*name).to_owned())).collect(),
    };
    engine.map(&Vec::from_iter(tuned.iter().zip(loaded)), |(Entry { name, tensor, .. }, loaded)| {
        let before = base[&**name];
        let has_changed =
            !are_alike(before, tensor, Likeness::Exact, engine).map_err(|it| it.at_key(name))?;
        // One that is joined with others in memory has no module of its own.
        let (module, leaf) =
            loaded.as_ref().and_then(|name| name.rsplit_once('.')).unwrap_or_default();
        Ok(Pair {
            name: name.clone(),
            module: module.to_owned(),
            leaf: leaf.to_owned(),
            before: before.clone(),
            after: tensor.clone(),
            has_changed,
        })
    })
}

struct Adapter<'a> {
    extract: &'a Extract<'a>,
    anatomy: Option<&'a Anatomy>,
    crew: Arc<Crew>,
    settings: Extracted,
    entries: Vec<Entry>,
    changes: Vec<(String, Option<Arc<Factored>>)>,
}

impl Adapter<'_> {
    fn fill(&mut self, pairs: &[Pair], notes: &mut Vec<Note>) -> Result<()> {
        let mut modules = HashMap::<&str, Vec<&Pair>>::default();
        pairs.iter().for_each(|pair| modules.entry(&pair.module).or_default().push(pair));
        let around = |module: &&'_ str| {
            Vec::from_iter(module.match_indices('.').map(|(at, _)| module[..at].to_owned()))
        };
        let parents: HashSet<String> =
            modules.keys().flat_map(around).chain([String::new()]).collect();
        let changed = || pairs.iter().filter(|pair| pair.has_changed);
        if let unfit @ [_, ..] =
            &Vec::from_iter(changed().filter(|it| parents.contains(&it.module)))[..]
        {
            return Err(Error::unsupported(format!(
                "an adapter has no place for a change to fused experts, or to a tensor that is in no layer of its own: {}",
                some_of(unfit.iter().map(|pair| &pair.name), 3)
            ))
            .with_help(text!("{} leaves them as the base has them", Setting::Exclude)));
        }
        let changed_modules: IndexSet<&str> = changed().map(|pair| &*pair.module).collect();
        let is_linear = |module: &str| {
            Layer::of(module, self.anatomy).is_some() && is_a_matrix_with_its_bias(&modules[module])
        };
        let (linear, whole): (Vec<&str>, Vec<&str>) =
            changed_modules.into_iter().partition(|it| is_linear(it));
        if linear.is_empty() {
            return Err(Error::invalid("no linear layer of the fine-tune differs from the base's"));
        }
        self.settings.has_biases =
            linear.iter().flat_map(|it| &modules[it]).any(|it| it.leaf == "bias" && it.has_changed);
        for module in linear {
            self.add_factors(module, &modules[module])?;
        }
        for module in &whole {
            self.add_whole(module, &modules[module], notes);
        }
        self.add_ties(pairs);
        if !whole.is_empty() {
            notes.push(Note::new(text!(
                "saved whole, since they are no linear layers: {}; {} leaves any out",
                some_of(whole, 3),
                Setting::Exclude
            )));
        }
        Ok(())
    }

    fn add_factors(&mut self, module: &str, own: &[&Pair]) -> Result<()> {
        let is_transposed = Layer::of(module, self.anatomy) == Some(Layer::InputsFirst);
        self.settings.add_target(module, is_transposed);
        for pair in own {
            let factored = (pair.leaf == "weight").then(|| {
                let inputs = [pair.before.clone(), pair.after.clone()];
                Factored::new(inputs, is_transposed, self.extract.rank, &self.crew)
            });
            match &factored {
                Some(factored) => {
                    let [up, down] = factored.tensors()?;
                    self.add(module, "lora_A.weight", down);
                    self.add(module, "lora_B.weight", up);
                }
                None if self.settings.has_biases => {
                    self.add(module, "base_layer.bias", pair.after.clone())
                }
                None => {}
            }
            self.changes.extend(pair.has_changed.then(|| (pair.name.clone(), factored)));
        }
        Ok(())
    }

    fn add_whole(&mut self, module: &str, own: &[&Pair], notes: &mut Vec<Note>) {
        self.settings.copies.insert(module.to_owned());
        for pair in own {
            self.add(module, &pair.leaf, pair.after.clone());
            self.changes.extend(pair.has_changed.then(|| (pair.name.clone(), None)));
            if pair.before.shape() != pair.after.shape() {
                notes.push(Note::warning(format!(
                    "{} has {} rows in place of {}, so PEFT loads the adapter only after resize_token_embeddings",
                    pair.name,
                    pair.after.shape()[0],
                    pair.before.shape()[0]
                )));
            }
        }
    }

    /// A module that shares a tensor with one that is saved whole is saved too.
    fn add_ties(&mut self, pairs: &[Pair]) {
        let Some(anatomy) = self.anatomy else { return };
        let loaded: HashMap<String, &Pair> =
            pairs.iter().map(|it| (key::join(&it.module, &it.leaf), it)).collect();
        let mut ties = anatomy.ties(loaded.keys().map(String::as_str));
        ties.retain(|tie| tie.tying != Tying::Untied && !loaded.contains_key(&tie.copy));
        let shared = Vec::from_iter(
            ties.iter()
                .filter_map(|tie| Some((tie.copy.rsplit_once('.')?, *loaded.get(&tie.original)?))),
        );
        let copies = &mut self.settings.copies;
        for ((module, _), original) in &shared {
            if copies.contains(&original.module) {
                self.settings.tied.insert((*module).to_owned());
                copies.insert((*module).to_owned());
            }
        }
        for ((module, leaf), original) in shared {
            if self.settings.copies.contains(module) {
                self.add(module, leaf, original.after.clone());
            }
        }
    }

    fn add(&mut self, module: &str, part: &str, tensor: Tensor) {
        self.entries.push(Entry::new(format!("{PEFT_WRAPPER}{module}.{part}"), tensor));
    }
}

fn is_a_matrix_with_its_bias(own: &[&Pair]) -> bool {
    let is_a_matrix = |pair: &&Pair| {
        let Pair { leaf, before, after, .. } = pair;
        let dtypes: [DType; 2] = [before.dtype(), after.dtype()];
        leaf == "weight"
            && after.shape().len() == 2
            && after.element_count() > 0
            && before.shape() == after.shape()
            && dtypes.iter().all(|dtype| dtype.class() == Class::Float)
    };
    own.iter().any(is_a_matrix) && own.iter().all(|pair| is_a_matrix(pair) || pair.leaf == "bias")
}
