//! A model's tensors from a framework's names and arrangement to transformers', and back.

use foldhash::HashMap;
use indexmap::IndexMap;

use super::row::{Join, Row, end_to_end};
use crate::arch::slots::Slot;
use crate::arch::transformers::Operation;
use crate::arch::{Anatomy, Config, Family, Place};
use crate::error::{Error, Note, Result};
use crate::model::{Entry, Tensor};
use crate::wording::{Setting, text};

/// Grouping makes a recipe for each head, and a config of a few bytes can state any number.
const MAX_HEADS: u64 = 4096;
/// The roles that have a row for each channel of a rotated head.
const ROTATED: [&str; 4] = ["query", "key", "query_norm", "key_norm"];
/// The roles that have a row for each token.
const BY_TOKEN: [&str; 2] = ["embedding", "head"];

pub struct Naming<'a> {
    /// What messages call it.
    pub framework: &'a str,
    /// Reading takes the first row and name that is there. Writing takes the first that fits.
    pub rows: &'a [Row],
    /// Whether neighbouring channels of a head are rotated together. transformers pairs its halves.
    pub pairs_rotary_rows: bool,
    /// Whether the embedding and the head may have more rows than there are tokens.
    pub pads_vocabulary: bool,
}

/// What a config implies.
struct Implied {
    slots: Vec<Slot>,
    head_dim: u64,
    key_heads: u64,
}

/// One tensor of the framework's.
struct FrameworkTensor {
    name: String,
    join: Join,
    /// For each place that it is stacked over, the indices of the slots that are joined there.
    places: Vec<Vec<usize>>,
    shape: Vec<u64>,
}

impl Naming<'_> {
    /// `entries` as `save_pretrained` has them.
    ///
    /// A tensor that is no slot's keeps its name, and a slot that has no tensor stays empty. Holding
    /// the result against the config shows both.
    pub fn read(&self, config: &Config, entries: &[Entry]) -> Result<(Vec<Entry>, Vec<Note>)> {
        let model = self.model(config)?;
        let mut left: IndexMap<&str, Option<&Entry>> =
            entries.iter().map(|entry| (&*entry.name, Some(entry))).collect();
        let mut filled: Vec<Option<Entry>> = vec![None; model.slots.len()];
        let mut notes = Vec::new();
        for bundle in self.bundles(&model) {
            if bundle.slots().any(|at| filled[at].is_some()) {
                continue;
            }
            let Some(entry) = left.get_mut(&*bundle.name).and_then(Option::take) else { continue };
            let parts = self
                .fitted(entry, &bundle, &model, &mut notes)
                .and_then(|whole| self.split(&whole, &bundle, &model))
                .map_err(|error| error.at_key(&entry.name))?;
            for (at, tensor) in bundle.slots().zip(parts) {
                filled[at] = Some(Entry { tensor, ..entry.renamed(&model.slots[at].name) });
            }
        }
        let unknown = left.into_values().flatten().cloned();
        Ok((filled.into_iter().flatten().chain(unknown).collect(), notes))
    }

    /// The other way round from [`Self::read`]. Each of `entries` must have a place.
    pub fn write(&self, config: &Config, entries: &[Entry]) -> Result<Vec<Entry>> {
        let model = self.model(config)?;
        let mut left: HashMap<&str, &Entry> =
            entries.iter().map(|entry| (&*entry.name, entry)).collect();
        self.require_whole(&model, |name| left.contains_key(name))?;
        let mut written = Vec::new();
        for bundle in self.bundles(&model) {
            let names = || bundle.slots().map(|at| &*model.slots[at].name);
            if names().all(|name| left.contains_key(name)) {
                let parts: Vec<&Entry> = names().filter_map(|name| left.remove(name)).collect();
                let whole = self.join(&parts, &bundle, &model)?;
                written.push((bundle.places[0][0], Entry::new(bundle.name, whole)));
            }
        }
        if let Some(entry) = entries.iter().find(|entry| left.contains_key(&*entry.name)) {
            let message = format!("{}'s model has no place for it", self.framework);
            return Err(Error::unsupported(message).at_key(&entry.name));
        }
        written.sort_by_key(|(first_slot, _)| *first_slot);
        Ok(written.into_iter().map(|(_, entry)| entry).collect())
    }

    /// A framework trains a whole language model. Only a head may be absent, for it may be tied.
    fn require_whole(&self, model: &Implied, has: impl Fn(&str) -> bool) -> Result<()> {
        let framework = self.framework;
        if model.slots.iter().all(|slot| slot.role != "head") {
            let message = format!("{framework} trains causal language models, and this is not one");
            return Err(Error::unsupported(message));
        }
        match model.slots.iter().find(|slot| slot.role != "head" && !has(&slot.name)) {
            Some(slot) => Err(Error::invalid(format!("it is missing, and {framework} needs it"))
                .at_key(&slot.name)),
            None => Ok(()),
        }
    }

    fn model(&self, config: &Config) -> Result<Implied> {
        let unknown = || {
            let model = config.class().or(config.model_type()).unwrap_or("a model of no type");
            Error::unsupported(format!("how {} names {model} is not known", self.framework))
        };
        let family = config.model_type().and_then(Family::named).ok_or_else(unknown)?;
        let causal = family.causal_class();
        let anatomy = Anatomy::as_class(config, Some(config.class().unwrap_or(&causal)));
        let slots = anatomy.slots()?.ok_or_else(unknown)?;
        let settings = family.settings(config.root(), "")?;
        let heads = settings.size("heads")?;
        let key_heads = settings.size("kv_heads").unwrap_or(heads);
        if !(1..=MAX_HEADS).contains(&key_heads) || !heads.is_multiple_of(key_heads) {
            let message = format!("{heads} heads cannot share {key_heads} key heads");
            return Err(Error::invalid(message).with_help("mend the config"));
        }
        Ok(Implied { slots, head_dim: settings.size("head_dim")?, key_heads })
    }

    /// Every tensor that some row and name would make of the model's slots.
    fn bundles(&self, model: &Implied) -> Vec<FrameworkTensor> {
        let mut by_role = HashMap::<_, IndexMap<_, usize>>::default();
        for (at, slot) in model.slots.iter().enumerate() {
            let leaf = if slot.name.ends_with(".bias") { "bias" } else { "weight" };
            let place = (slot.layer, Place::expert(&slot.name));
            by_role.entry((slot.role, leaf)).or_default().insert(place, at);
        }
        let mut bundles = Vec::new();
        for row in self.rows {
            for template in row.names {
                let leaves = if template.contains("{leaf}") { 2 } else { 1 };
                for leaf in ["weight", "bias"].into_iter().take(leaves) {
                    let of_roles = row.roles().iter().map(|role| by_role.get(&(*role, leaf)));
                    if let Some(of_roles) = of_roles.collect::<Option<Vec<_>>>() {
                        let template = template.replace("{leaf}", leaf);
                        bundles.extend(FrameworkTensor::all(&template, row.join, &of_roles, model));
                    }
                }
            }
        }
        bundles
    }

    /// The entry's tensor, less any padding, if it has the bundle's shape.
    fn fitted(
        &self,
        entry: &Entry,
        bundle: &FrameworkTensor,
        model: &Implied,
        notes: &mut Vec<Note>,
    ) -> Result<Tensor> {
        let tensor = &entry.tensor;
        if !tensor.has_shape() {
            tensor.require_data()?;
        }
        let may_be_padded =
            self.pads_vocabulary && BY_TOKEN.contains(&model.slots[bundle.places[0][0]].role);
        match (tensor.shape(), &bundle.shape[..]) {
            (found, implied) if found == implied => Ok(tensor.clone()),
            ([rows, found], [tokens, width])
                if may_be_padded && found == width && rows > tokens =>
            {
                let name = &entry.name;
                notes.push(Note::new(format!(
                    "{name} is cut from {rows} rows to the vocabulary's {tokens}"
                )));
                tensor.cut(0, &bundle.shape)
            }
            (found, implied) => Err(misshapen(found, implied)),
        }
    }

    fn split(
        &self,
        whole: &Tensor,
        bundle: &FrameworkTensor,
        model: &Implied,
    ) -> Result<Vec<Tensor>> {
        let len = whole.element_count() / bundle.places.len() as u64;
        let mut parts = Vec::new();
        for (number, place) in (0..).zip(&bundle.places) {
            let joined = whole.cut(number * len, &[len])?;
            let split = bundle.join.split(&joined, &model.shapes(place), model.key_heads)?;
            for (&at, part) in place.iter().zip(split) {
                parts.push(self.rotated(
                    part,
                    &model.slots[at],
                    model,
                    Operation::Deinterleave(1),
                )?);
            }
        }
        Ok(parts)
    }

    fn join(
        &self,
        entries: &[&Entry],
        bundle: &FrameworkTensor,
        model: &Implied,
    ) -> Result<Tensor> {
        let part = |(at, entry): (usize, &&Entry)| {
            let slot = &model.slots[at];
            let part = match entry.tensor.shape() {
                found if found != slot.shape => Err(misshapen(found, &slot.shape)),
                _ if entry.tensor.dtype() != entries[0].tensor.dtype() => {
                    let message = format!(
                        "{} keeps it in one tensor with {}, which has another dtype",
                        self.framework, entries[0].name
                    );
                    Err(Error::invalid(message)
                        .with_help(text!("convert the model with {} first", Setting::DType)))
                }
                _ => self.rotated(entry.tensor.clone(), slot, model, Operation::Interleave(1)),
            };
            part.map_err(|error| error.at_key(&entry.name))
        };
        let parts: Vec<Tensor> = bundle.slots().zip(entries).map(part).collect::<Result<_>>()?;
        let mut runs = Vec::new();
        for of_place in parts.chunks(bundle.places[0].len()) {
            runs.extend(bundle.join.runs(of_place, model.key_heads)?);
        }
        end_to_end(&runs, &bundle.shape)
    }

    /// `tensor` after `step` has reordered the channels of each head, if the framework needs that.
    fn rotated(
        &self,
        tensor: Tensor,
        slot: &Slot,
        model: &Implied,
        step: Operation,
    ) -> Result<Tensor> {
        if !self.pairs_rotary_rows || !ROTATED.contains(&slot.role) {
            return Ok(tensor);
        }
        let heads = slot.shape[0] / model.head_dim.max(1);
        let by_head = tensor.cut(0, &[&[heads, model.head_dim], &slot.shape[1..]].concat())?;
        step.apply(vec![vec![by_head]], 1)?[0][0].cut(0, &slot.shape)
    }
}

impl Implied {
    fn shapes(&self, slots: &[usize]) -> Vec<&[u64]> {
        slots.iter().map(|&at| &self.slots[at].shape[..]).collect()
    }
}

type LayerAndExpert = (Option<u64>, Option<u64>);
/// The index of a role's slot at each place.
type ByPlace = IndexMap<LayerAndExpert, usize>;

impl FrameworkTensor {
    /// One for each name that `template` has at the places where all the roles have a slot.
    fn all(template: &str, join: Join, of_roles: &[&ByPlace], model: &Implied) -> Vec<Self> {
        let mut by_name = IndexMap::<String, Vec<_>>::new();
        for place @ (layer, expert) in of_roles[0].keys() {
            let slots = of_roles.iter().map(|of_role| of_role.get(place).copied());
            let Some(slots) = slots.collect::<Option<Vec<usize>>>() else { continue };
            let name = template
                .replace("{layer}", &layer.unwrap_or(0).to_string())
                .replace("{expert}", &expert.unwrap_or(0).to_string());
            by_name.entry(name).or_default().push((*place, slots));
        }
        let bundle = |(name, members): (String, Vec<(LayerAndExpert, Vec<usize>)>)| {
            let (layer, expert) = members[0].0;
            let experts = members.iter().take_while(|(place, _)| place.0 == layer).count() as u64;
            let mut shape = Vec::new();
            if layer.is_some() && !template.contains("{layer}") {
                shape.push(members.len() as u64 / experts);
            }
            if expert.is_some() && !template.contains("{expert}") {
                shape.push(experts);
            }
            shape.extend(join.shape(&model.shapes(&members[0].1)));
            Self { name, join, shape, places: members.into_iter().map(|(_, at)| at).collect() }
        };
        by_name.into_iter().map(bundle).collect()
    }

    fn slots(&self) -> impl Iterator<Item = usize> {
        self.places.iter().flatten().copied()
    }
}

fn misshapen(found: &[u64], implied: &[u64]) -> Error {
    Error::invalid(format!("its shape is {found:?}, but the config implies {implied:?}"))
        .with_help(text!("give the config that fits with {}", Setting::Config))
}
