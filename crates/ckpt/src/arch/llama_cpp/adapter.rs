//! A PEFT LoRA as llama.cpp's adapter file. The rules are those of `src/llama-adapter.cpp`.

use foldhash::HashMap;
use indexmap::IndexMap;

use super::keys::{ADAPTER, KIND};
use super::model::Convertible;
use super::tensors::{GgufLink, Links, of_one_dtype};
use super::{ARCHITECTURE, Keys, set_within};
use crate::arch::peft::{AdapterTensors, Factors, PeftSettings};
use crate::arch::slots::Slot;
use crate::arch::transformers::stack;
use crate::arch::{Anatomy, Config, text_model};
use crate::error::{Error, Note, Result};
use crate::model::{Entry, Tensor, key};
use crate::text::some_of;
use crate::transform::elementwise::mapped;
use crate::wording::{Setting, text};

/// The roles whose weights llama.cpp uses without looking for factors, in any family.
const WITHOUT_LORA: &[&str] =
    &["positions", "token_types", "pooler", "classifier", "convolution", "linear_convolution"];

pub struct GgufAdapter {
    pub keys: Keys,
    pub entries: Vec<Entry>,
    pub notes: Vec<Note>,
}

/// `whole` is the config of the base model, and `saved` are the adapter's tensors as PEFT saves them.
pub fn from_peft(whole: &Config, settings: &PeftSettings, saved: &[Entry]) -> Result<GgufAdapter> {
    let tensors = AdapterTensors::of(saved, settings)?;
    tensors.require_described_by(settings)?;
    let base = BaseTextModel::of(whole)?;
    let counterpart = Convertible::of(&base.anatomy)?.counterpart;
    let mut notes = Vec::from_iter(base.require_only_factors(&tensors, settings)?);

    let mut by_link = IndexMap::<usize, Vec<(usize, &Factors)>>::new();
    let mut of_other_towers = Vec::new();
    for factors in &tensors.factors {
        match base.find(&key::join(&factors.module, "weight")) {
            Some((link, expert)) => by_link.entry(link).or_default().push((expert, factors)),
            None if base.is_of_another_tower(&factors.module) => {
                of_other_towers.push(&factors.module)
            }
            None => return Err(not_in_the_base(&factors.module)),
        }
    }
    if by_link.is_empty() {
        return Err(Error::invalid("it has no lora_A and lora_B for the text model"));
    } else if !of_other_towers.is_empty() {
        let modules = some_of(of_other_towers, 3);
        notes.push(Note::warning(format!("left out the factors beside the text model: {modules}")));
    }

    let alpha = settings.alpha()?;
    let mut entries = Vec::new();
    for (at, mut experts) in by_link {
        let link = &base.links.all[at];
        let module = &experts[0].1.module;
        let is_lacking = |role: &str| role == link.role;
        if WITHOUT_LORA.iter().copied().any(is_lacking)
            || counterpart.without_lora.iter().any(|role| is_lacking(role))
        {
            return Err(only_by_merging("llama.cpp would ignore its factors").at_key(module));
        } else if link.names.len() > 1 {
            return Err(only_by_merging("llama.cpp has its weight in two parts").at_key(module));
        } else if base.is_tied && matches!(link.role, "embedding" | "head") {
            let reason = "llama.cpp cannot adapt an embedding that is also the head";
            return Err(only_by_merging(reason).at_key(module));
        } else if experts.len() != link.slots.len() {
            let reason = "llama.cpp adapts all the experts of a layer, or none";
            return Err(only_by_merging(reason).at_key(module));
        }
        experts.sort_by_key(|(expert, _)| *expert);
        let (mut downs, mut ups) = (Vec::new(), Vec::new());
        for (slot, (_, factors)) in link.slots.iter().zip(experts) {
            let made = base.factors_for(link, slot, factors, settings, alpha);
            let [down, up] = made.map_err(|error| error.at_key(&factors.module))?;
            downs.push(down);
            ups.push(up);
        }
        for (end, parts) in [("lora_a", downs), ("lora_b", ups)] {
            let tensor =
                if link.is_stacked() { stack(&of_one_dtype(&parts)?)? } else { parts[0].clone() };
            entries.push(Entry::new(key::join(&link.names[0], end), tensor));
        }
    }

    let mut keys = Keys::default();
    keys.text(ARCHITECTURE, &counterpart.architecture);
    set_within(&mut keys, whole);
    keys.retain(|name| name == ARCHITECTURE);
    keys.text(KIND, ADAPTER);
    keys.text("adapter.type", "lora");
    keys.float("adapter.lora.alpha", alpha);
    Ok(GgufAdapter { keys, entries, notes })
}

/// The text model that the adapter is for.
struct BaseTextModel {
    anatomy: Anatomy,
    links: Links,
    /// The index of the link and of the slot in it, by the slot's name [`within_the_model`].
    places: HashMap<String, (usize, usize)>,
    trunk: &'static str,
    /// Whether a GGUF of it has one tensor as its embedding and its head.
    is_tied: bool,
    is_part_of_a_whole: bool,
}

impl BaseTextModel {
    fn of(whole: &Config) -> Result<Self> {
        let text = text_model::config_within(whole);
        let is_part_of_a_whole = text.is_some();
        let mut config = text.unwrap_or_else(|| whole.clone());
        let family = Anatomy::of(&config).family();
        if let Some(family) = family
            && (is_part_of_a_whole || config.class().is_none())
        {
            config.set_class(&family.causal_class());
        }
        let anatomy = Anatomy::of(&config);
        let counterpart = Convertible::of(&anatomy)?.counterpart;
        let links = Links::of(&anatomy)?;
        let trunk = family.map_or("", |family| &family.trunk);
        let mut places = HashMap::default();
        for (link, GgufLink { slots, .. }) in links.all.iter().enumerate() {
            let place =
                |(at, slot): (usize, &Slot)| (within_the_model(&slot.name, trunk), (link, at));
            places.extend(slots.iter().enumerate().map(place));
        }
        let ties = Anatomy::of(if is_part_of_a_whole { whole } else { &config })
            .possible_ties([].into_iter());
        let is_tied = counterpart.is_causal() && !counterpart.needs_head && !ties.is_empty();
        Ok(Self { anatomy, links, places, trunk, is_tied, is_part_of_a_whole })
    }

    /// `name` is as the model has it in memory, or on disk.
    fn find(&self, name: &str) -> Option<(usize, usize)> {
        let get = |name: &str| self.places.get(&within_the_model(name, self.trunk)).copied();
        get(name).or_else(|| get(&self.anatomy.naming.saved_name(name)))
    }

    fn is_of_another_tower(&self, module: &str) -> bool {
        self.is_part_of_a_whole
            && !module.contains(text_model::ROOT)
            && !within_the_model(module, self.trunk).starts_with("layers.")
    }

    /// PEFT saves an embedding or a head that it adapts, though it does not train them. Nothing else
    /// may be beside the factors.
    fn require_only_factors(
        &self,
        tensors: &AdapterTensors,
        settings: &PeftSettings,
    ) -> Result<Option<Note>> {
        let with_bias = tensors.factors.iter().find(|factors| factors.bias.is_some());
        let trained = tensors.copies.keys().chain(tensors.rows.keys());
        let bias = match settings.bias() {
            "none" => None,
            _ => tensors.shared.keys().rfind(|name| key::ends_with(name, "bias")),
        };
        let mut trained = trained.chain(with_bias.map(|factors| &factors.module));
        if settings.uses_dora() {
            return Err(only_by_merging("llama.cpp has no DoRA"));
        } else if settings.has_target_parameters() {
            return Err(only_by_merging(
                "this version cannot write target_parameters for llama.cpp",
            ));
        } else if let Some(name) = trained.next().or(bias) {
            let reason = "it was trained, and llama.cpp takes only factors from an adapter";
            return Err(only_by_merging(reason).at_key(name));
        }
        for (name, tensor) in &tensors.shared {
            let (link, at) = self.find(name).ok_or_else(|| not_in_the_base(name))?;
            let GgufLink { role, slots, .. } = &self.links.all[link];
            if !matches!(*role, "embedding" | "head") || tensor.shape() != slots[at].shape {
                let reason =
                    format!("llama.cpp would keep the base model's in place of this {tensor}");
                return Err(only_by_merging(&reason).at_key(name));
            }
        }
        Ok((!tensors.shared.is_empty()).then(|| {
            let names = some_of(tensors.shared.keys(), 3);
            Note::warning(format!("left out the adapter's copies of the base model's {names}"))
        }))
    }

    fn factors_for(
        &self,
        link: &GgufLink,
        slot: &Slot,
        Factors { module, down, up, is_embedding, .. }: &Factors,
        settings: &PeftSettings,
        alpha: f64,
    ) -> Result<[Tensor; 2]> {
        let family = self.anatomy.family();
        let is_transposed =
            family.and_then(|it| it.slots.get(slot.role)).is_some_and(|it| it.is_transposed);
        let rank = match (down.shape(), up.shape(), &slot.shape[..]) {
            (&[rank, inputs], &[outputs, same], &[rows, columns]) if rank == same => {
                let stored = if *is_embedding || is_transposed {
                    [inputs, outputs]
                } else {
                    [outputs, inputs]
                };
                (stored == [rows, columns]).then_some(rank)
            }
            _ => None,
        };
        let rank = rank.ok_or_else(|| {
            let shape = &slot.shape;
            Error::invalid(format!(
                "its factors, {down} and {up}, do not fit a weight of {shape:?}"
            ))
            .with_help(text!("name the base model's config with {}", Setting::Config))
        })?;
        // llama.cpp has one alpha for all, and divides it by the rank. The factor makes up the rest.
        let applied = if alpha == 0.0 { 1.0 } else { alpha / rank as f64 };
        let rest = (settings.scale(module)? / applied) as f32;
        let up = if rest == 1.0 { up.clone() } else { mapped(up, move |number| number * rest)? };
        let down = if *is_embedding { down.permuted(&[1, 0])? } else { down.clone() };
        self.links.make_factors(link, [down, up])
    }
}

/// A name without the modules around the layers, which differ from one class to the next.
fn within_the_model(name: &str, trunk: &str) -> String {
    let is_around = |part: &&str| ["model", text_model::ROOT, trunk].contains(part);
    Vec::from_iter(name.split('.').skip_while(is_around)).join(".")
}

fn not_in_the_base(name: &str) -> Error {
    Error::invalid("the base model has nothing of this name that llama.cpp uses")
        .at_key(name)
        .with_help(text!("name the base model's config with {}", Setting::Config))
}

fn only_by_merging(reason: &str) -> Error {
    Error::unsupported(reason).with_help(text!(
        "convert the base model, and name the adapter with {}",
        Setting::MergeLora
    ))
}
