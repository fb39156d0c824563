//! A model's tensors, held against the slots that its config implies.

use ckpt_numeric::Class;
use foldhash::{HashMap, HashSet};

use super::draft::Drafts;
use super::sizes::{self, Size};
use super::slots::Slot;
use super::transformers::{self, Link};
use super::{Anatomy, Place, names};
use crate::error::{Error, Result};
use crate::model::{Entry, Tensor, key};
use crate::text::{count, some_of};
use crate::transform::quantized;

/// Tensors are given by their indices, and what is missing by its name on disk.
#[derive(Default)]
pub struct Fit {
    /// Whether every slot is known. Otherwise only the head, the vocabulary and the layers are.
    pub is_thorough: bool,
    pub missing: Vec<String>,
    /// What the model has no place for.
    pub extra: Vec<usize>,
    /// Buffers and the like, which are no fault and which transformers no longer saves.
    pub obsolete: Vec<usize>,
    /// What only other classes have, beside this one's own head.
    pub spare: Vec<usize>,
    pub misshapen: Vec<Misfit>,
    /// Whether another class of the same `model_type` is likelier, though this one may load it.
    pub(super) has_other_modules: bool,
}

/// A tensor whose shape is not the stated one.
#[derive(Clone)]
pub struct Misfit {
    pub at: usize,
    pub reason: String,
    /// The first axis that differs: its size, and the one that the settings imply.
    pub axis: Option<(u64, u64)>,
}

impl Misfit {
    pub fn new(at: usize, reason: String) -> Self {
        Self { at, reason, axis: None }
    }

    /// `wanted` has each axis that is known. The reason is `subject`, the shape, `but`, `source` and the other.
    pub(super) fn between(
        at: usize,
        found: &[u64],
        wanted: &[Option<u64>],
        subject: &str,
        source: &str,
    ) -> Option<Self> {
        let has_rank = found.len() == wanted.len();
        let differs = |(found, wanted): (&u64, &Option<u64>)| {
            Some((*found, wanted.filter(|it| it != found)?))
        };
        let axis = if has_rank { found.iter().zip(wanted).find_map(differs) } else { None };
        if has_rank && axis.is_none() {
            return None;
        }
        let sizes = wanted.iter().map(|size| size.map_or("?".to_owned(), |size| size.to_string()));
        let reason =
            format!("{subject} {found:?}, but {source} [{}]", Vec::from_iter(sizes).join(", "));
        Some(Self { at, reason, axis })
    }
}

impl Fit {
    /// `entries` may have either of transformers' namings, but no wrapper's prefix.
    pub fn of(anatomy: &Anatomy, entries: &[Entry]) -> Result<Self> {
        let links = anatomy.naming.links(entries.iter().map(|entry| &*entry.name))?;
        let loaded = links.iter().flat_map(|link| &link.loaded).map(String::as_str);
        let supplied = supplied_by_ties(anatomy, loaded);
        if let Some(slots) = anatomy.slots()? {
            let supplied = supplied.iter().map(|name| anatomy.naming.saved_name(name)).collect();
            return Self::to_slots(anatomy, entries, &slots, &supplied);
        }

        Ok(Self::to_class(anatomy, entries, &links, &supplied))
    }

    /// With no slots, only what is so in every model of a class can be held against it.
    fn to_class<'a>(
        anatomy: &Anatomy,
        entries: &[Entry],
        links: &'a [Link],
        supplied: &[String],
    ) -> Self {
        let mut fit = Self::default();
        let Some(class) = anatomy.class() else { return fit };
        let index: HashMap<&str, usize> =
            entries.iter().enumerate().map(|(at, entry)| (&*entry.name, at)).collect();
        let indices = |link: &Link| Vec::from_iter(link.stored().map(|name| index[&**name]));
        let foreign = links.iter().filter(|link| !class.has_module(&link.loaded[0]));
        let foreign: Vec<usize> = foreign.flat_map(indices).collect();
        // A few may be of a module that a setting adds.
        if foreign.len() * 2 > entries.len() {
            fit.extra = foreign;
        }
        let first_part = |name: &'a String| name.split('.').next().unwrap_or(name);
        let stored: HashSet<&str> = links.iter().map(|link| first_part(&link.loaded[0])).collect();
        let heads = || {
            class
                .modules
                .iter()
                .filter(|module| class.is_in_a_head(module) && *module != names::LOGITS_BIAS)
        };
        if fit.extra.is_empty() && (class.head.is_some() || class.labels.is_some()) {
            let absent = heads().filter(|module| {
                let is_tied = supplied.iter().any(|name| key::under(name, module).is_some());
                !stored.contains(&***module) && !is_tied && Some(*module) != class.head.as_ref()
            });
            fit.missing.extend(absent.cloned());
            if heads().next().is_some() && !heads().any(|module| stored.contains(&**module)) {
                let siblings = transformers::Class::each_of(&class.model_type);
                let is_a_siblings = |name: &str| {
                    !class.has_module(name)
                        && siblings
                            .iter()
                            .any(|it| it.trunk_module().is_some() && it.has_module(name))
                };
                fit.extra.extend(
                    links.iter().filter(|link| is_a_siblings(&link.loaded[0])).flat_map(indices),
                );
            }
        }

        let loaded = links.iter().flat_map(|link| &link.loaded).chain(supplied);
        let modules: HashSet<&str> =
            loaded.clone().filter_map(|name| Some(name.rsplit_once('.')?.0)).collect();
        let head =
            class.head.as_deref().filter(|head| !head.contains('.') && !modules.contains(head));
        fit.missing.extend(head.map(|head| anatomy.naming.saved_name(&key::join(head, "weight"))));
        fit.missing.extend(missing_layers(anatomy, entries));

        let embedding = class.embedding.as_deref().map(|module| key::join(module, "weight"));
        let embedding = embedding.filter(|name| names::is_token_embedding(name));
        let embedding = links.iter().find(|link| Some(&link.loaded[0]) == embedding.as_ref());
        let stated = anatomy.config.get_for_text("vocab_size").and_then(sizes::whole_number);
        if let (Some(&[at]), Some(stated)) = (embedding.map(indices).as_deref(), stated) {
            // Some classes add a few rows of their own.
            let tensor = &entries[at].tensor;
            if is_comparable(tensor) && tensor.shape().first().is_some_and(|rows| *rows < stated) {
                fit.misshapen.push(Misfit::new(at, reason(tensor, "vocabulary", stated)));
            }
        }
        let filled: HashSet<&str> = loaded.filter_map(|name| name.split('.').next()).collect();
        fit.has_other_modules = filled != class.modules.iter().map(String::as_str).collect();
        fit
    }

    fn to_slots(
        anatomy: &Anatomy,
        entries: &[Entry],
        slots: &[Slot],
        supplied: &HashSet<String>,
    ) -> Result<Self> {
        let mut fit = Self { is_thorough: true, ..Self::default() };
        let by_name: HashMap<&str, &Slot> = slots.iter().map(|slot| (&*slot.name, slot)).collect();
        let is_quantized = quantized::Detection::of(entries).members();
        let others = anatomy.other_classes_modules();
        let obsolete = anatomy.family().map_or(&[][..], |family| &family.obsolete);
        let is_obsolete = |name: &str| obsolete.iter().any(|end| key::ends_with(name, end));
        let saved = anatomy.naming.saved(entries)?;
        let drafts = Drafts::among(entries);
        let mut quantized_modules = HashSet::default();
        for (at, entry) in &saved {
            let module = key::split_leaf(&entry.name).0;
            match by_name.get(&*entry.name) {
                _ if is_quantized[*at] => drop(quantized_modules.insert(module)),
                Some(slot) => fit.misshapen.extend(slot.misfit(*at, &entry.tensor)),
                None if drafts.have(&entry.name) => {}
                None if names::is_buffer(entry) || is_obsolete(&entry.name) => {
                    fit.obsolete.push(*at)
                }
                None if others.iter().any(|other| other == module) => {
                    fit.spare.push(*at);
                    fit.has_other_modules = true;
                }
                None => fit.extra.push(*at),
            }
        }
        // With none of its own heads, the model is of the other class.
        let is_a_head = |name: &str| anatomy.class().is_some_and(|class| class.is_in_a_head(name));
        let has_own_head =
            saved.iter().any(|(_, it)| by_name.contains_key(&*it.name) && is_a_head(&it.name));
        if !has_own_head && slots.iter().any(|slot| is_a_head(&slot.name)) {
            fit.extra.extend(fit.spare.extract_if(.., |at| is_a_head(&entries[*at].name)));
        }
        fit.extra.dedup();
        fit.misshapen.dedup_by_key(|misfit| misfit.at);
        let present: HashSet<&str> = saved.iter().map(|(_, entry)| &*entry.name).collect();
        let is_there = |name: &String| {
            present.contains(&**name)
                || supplied.contains(name)
                || name.rsplit_once('.').is_some_and(|(module, leaf)| {
                    !leaf.ends_with("bias") && quantized_modules.contains(module)
                })
        };
        fit.missing =
            slots.iter().map(|slot| &slot.name).filter(|name| !is_there(name)).cloned().collect();
        // GPTQ adds a bias of zeros to every layer.
        fit.extra.retain(|&at| {
            let name = &entries[at].name;
            !key::ends_with(name, "bias")
                || !quantized_modules.contains(name.trim_end_matches(".bias"))
        });
        Ok(fit)
    }

    /// What to say of the extra tensors among `entries`, if there are any.
    pub fn no_place(&self, anatomy: &Anatomy, entries: &[Entry]) -> Option<Error> {
        let class = anatomy.class_name().unwrap_or("the model");
        let names = some_of(self.extra.iter().map(|at| &entries[*at].name), 3);
        let message =
            format!("{class} has no place for {}: {names}", count(self.extra.len(), "tensor"));
        (!self.extra.is_empty()).then(|| Error::invalid(message))
    }

    /// What to say of the missing tensors, if there are any.
    pub fn random_values(&self, anatomy: &Anatomy) -> Option<Error> {
        let class = anatomy.class_name().unwrap_or("the model");
        let message = format!("{class} would get random values for {}", some_of(&self.missing, 3));
        (!self.missing.is_empty()).then(|| Error::invalid(message))
    }

    /// Whether nothing is missing, extra or misshapen, and no head of another class is there.
    pub(super) fn is_exact(&self) -> bool {
        self.missing.is_empty()
            && self.extra.is_empty()
            && self.misshapen.is_empty()
            && !self.has_other_modules
    }
}

/// Either name of a tied pair gives the other its values. All names are those in memory.
pub(super) fn supplied_by_ties<'a>(
    anatomy: &Anatomy,
    loaded: impl Iterator<Item = &'a str> + Clone,
) -> Vec<String> {
    let present: HashSet<&str> = loaded.clone().collect();
    let mut ties = anatomy.possible_ties(loaded);
    ties.retain(|tie| present.contains(&*tie.original) || present.contains(&*tie.copy));
    ties.into_iter().flat_map(|tie| [tie.copy, tie.original]).collect()
}

/// The layers that the config states and that have no tensor, where there is one stack of them.
fn missing_layers(anatomy: &Anatomy, entries: &[Entry]) -> Vec<String> {
    const MAX_NAMED: usize = 1000;
    let places = entries.iter().filter_map(|entry| Place::in_a_layer(&entry.name));
    let (stacks, layers): (HashSet<&str>, HashSet<u64>) =
        places.map(|(stack, layer, _)| (stack, layer)).unzip();
    let stated = Size::named("layers").and_then(|size| size.in_section(anatomy.config.root()));
    match (&Vec::from_iter(stacks)[..], stated) {
        ([stack], Some(stated)) => {
            let missing = (0..stated).filter(|layer| !layers.contains(layer)).take(MAX_NAMED);
            missing.map(|layer| format!("{stack}.{layer}")).collect()
        }
        _ => Vec::new(),
    }
}

impl Slot {
    fn misfit(&self, at: usize, tensor: &Tensor) -> Option<Misfit> {
        let shape = tensor.shape();
        if !is_comparable(tensor) || shape == self.shape {
            return None;
        }
        let wanted = Vec::from_iter(self.shape.iter().copied().map(Some));
        let mut misfit = Misfit::between(at, shape, &wanted, "its shape is", "the config implies")?;
        let axes = shape.iter().zip(&self.shape).zip(&self.sizes);
        let mut wrong = axes.filter(|((found, stated), _)| found != stated);
        if let Some((stated, size)) =
            wrong.find_map(|((_, stated), size)| Some((*stated, (*size)?)))
            && shape.len() == self.shape.len()
        {
            misfit.reason = reason(tensor, size.label, stated);
        }
        Some(misfit)
    }
}

/// Codes of a scheme that is not known may be packed in any shape.
pub(super) fn is_comparable(tensor: &Tensor) -> bool {
    tensor.has_shape() && !matches!(tensor.dtype().class(), Class::Unsigned | Class::Signed)
}

pub(super) fn reason(tensor: &Tensor, label: &str, stated: u64) -> String {
    format!("its shape is {:?}, but the model's {label} is given as {stated}", tensor.shape())
}
