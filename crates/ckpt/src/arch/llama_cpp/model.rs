//! A Hugging Face model as llama.cpp's converter writes it: its settings and its tensors.

use ckpt_numeric::Class;
use foldhash::{HashMap, HashSet};

use super::changes::Direction;
use super::layers::lack_of_full_attention;
use super::settings::Described;
use super::tensors::{GgufLink, Links};
use super::{Counterpart, Keys};
use crate::arch::draft::Drafts;
use crate::arch::slots::{Slot, Variables};
use crate::arch::{Anatomy, Config, Family, Fit};
use crate::error::{Error, Note, Result};
use crate::model::{Entry, Tensor};
use crate::text::some_of;
use crate::transform::mxfp4;

/// The end of the name of a class that has no head.
pub(super) const BARE: &str = "Model";

pub struct Converted {
    pub keys: Keys,
    pub entries: Vec<Entry>,
    pub vocabulary: u64,
    pub notes: Vec<Note>,
}

/// A model of a family and a class that can be written.
pub(super) struct Convertible {
    pub counterpart: &'static Counterpart,
    pub settings: Variables,
    /// The end of the class's name.
    pub class: &'static str,
}

impl Convertible {
    pub fn of(anatomy: &Anatomy) -> Result<Self> {
        let with_keys = |family: &'static Family| {
            Some((family, family.llama_cpp.as_ref().filter(|it| it.keys.is_some())?))
        };
        let (family, counterpart) = anatomy.family().and_then(with_keys).ok_or_else(|| {
            let known = Family::all().filter_map(with_keys).map(|(family, _)| family.model_type);
            Error::unsupported(format!(
                "this version cannot write {} for llama.cpp, only {}",
                anatomy.config.model_type().unwrap_or("a model with no model_type"),
                Vec::from_iter(known).join(", ")
            ))
            .with_help("use llama.cpp's convert_hf_to_gguf.py")
        })?;
        let classes = match &counterpart.classes {
            Some(listed) => Vec::from_iter(listed.iter().map(String::as_str)),
            None => vec![family.causal_end(), BARE],
        };
        let name = anatomy.class_name().unwrap_or("model");
        let is_it = |end: &&str| name.strip_prefix(&family.class_prefix) == Some(*end);
        let class = classes.into_iter().find(is_it).ok_or_else(|| {
            Error::unsupported(format!("it is a {name}, whose head llama.cpp does not have"))
        })?;
        Ok(Self { counterpart, settings: family.settings(anatomy.config.root(), class)?, class })
    }
}

/// `saved` are the model's tensors as `save_pretrained` writes them. What they lack is passed over,
/// so ask [`misfit`] first.
pub fn from_hugging_face(config: &Config, saved: &[Entry]) -> Result<Converted> {
    let anatomy = Anatomy::of(config);
    let Convertible { counterpart, mut settings, .. } = Convertible::of(&anatomy)?;
    counterpart.require_the_same_computation(config, &mut settings)?;
    let mut notes = counterpart.compare_windows(config, &settings)?;

    let Described { mut keys, mut entries, note } = counterpart.describe(config, &mut settings)?;
    // The architecture is another family's. llama.cpp does not read this key, as it does the name.
    if !counterpart.is_namesake
        && let Some(family) = anatomy.family()
    {
        keys.text("general.basename", &family.class_prefix);
    }
    notes.extend(lack_of_full_attention(&keys.to_value()).map(Note::warning));
    notes.extend(note);
    let links = Links::of(&anatomy)?;
    entries.extend(tensors(&links, saved, counterpart.needs_head)?);
    notes.extend(note_of_what_is_left_out(&links, saved));
    Ok(Converted { keys, entries, vocabulary: settings.size("vocabulary")?, notes })
}

/// Why `saved` are not the tensors that llama.cpp needs for the config, unless they are.
pub fn misfit(config: &Config, saved: &[Entry]) -> Result<Option<Error>> {
    let anatomy = Anatomy::of(config);
    let links = Links::of(&anatomy)?;
    let fit = Fit::of(&anatomy, saved)?;
    let is_needed = |name: &&String| links.left_out.iter().all(|slot| slot.name != **name);
    let missing = fit.missing.iter().find(is_needed).map(|name| (name, "it is missing"));
    let extra = fit.extra.first().map(|&at| (&saved[at].name, "llama.cpp has no place for it"));
    let misshapen = fit.misshapen.first().map(|misfit| (&saved[misfit.at].name, &*misfit.reason));
    // The shapes of integers are not held against the config, since they may be packed.
    let is_packed = |entry: &Entry| mxfp4::ENDS.iter().any(|end| entry.name.ends_with(end));
    let integers = saved.iter().find(|it| {
        matches!(it.tensor.dtype().class(), Class::Signed | Class::Unsigned) && !is_packed(it)
    });
    let integers =
        integers.map(|entry| (&entry.name, "it has integers, and no scheme that decodes them"));
    Ok(missing
        .or(extra)
        .or(misshapen)
        .or(integers)
        .map(|(name, reason)| Error::invalid(reason).at_key(name)))
}

fn tensors(links: &Links, saved: &[Entry], needs_head: bool) -> Result<Vec<Entry>> {
    let by_name: HashMap<&str, &Tensor> =
        saved.iter().map(|entry| (&*entry.name, &entry.tensor)).collect();
    let get = |name: &str| by_name.get(name).map(|tensor| (*tensor).clone());
    let stored_or_packed = |Slot { name, shape, .. }: &Slot| {
        let packed = || {
            let [codes, scales] = mxfp4::ENDS.map(|end| get(&format!("{name}{end}")));
            let blocks = mxfp4::as_ggml_blocks(&codes?, &scales?, shape);
            Some(blocks.map_err(|error| error.at_key(name)))
        };
        get(name).map(Ok).or_else(packed)
    };
    let mut entries = Vec::new();
    for link @ GgufLink { slots, names, .. } in &links.all {
        let given = slots.iter().map(stored_or_packed);
        let Some(given) = given.collect::<Option<Result<Vec<_>>>>() else { continue };
        let made = links.make(link, &given?, Direction::ToGguf)?;
        entries.extend(names.iter().zip(made).map(|(name, tensor)| Entry::new(name, tensor)));
    }
    // A tied head is absent. In most families, llama.cpp then takes the embedding.
    let named = |name: &str| entries.iter().find(|entry| entry.name == name);
    if needs_head && named("output.weight").is_none() {
        let head = named("token_embd.weight").map(|embedding| embedding.renamed("output.weight"));
        entries.extend(head);
    }
    Ok(entries)
}

fn note_of_what_is_left_out(links: &Links, saved: &[Entry]) -> Option<Note> {
    let unused: HashSet<&str> = links.left_out.iter().map(|slot| &*slot.name).collect();
    let drafts = Drafts::among(saved);
    let names = saved.iter().map(|entry| &*entry.name);
    let names = Vec::from_iter(names.filter(|name| unused.contains(name) || drafts.have(name)));
    (!names.is_empty())
        .then(|| Note::new(format!("left out what llama.cpp does not need: {}", some_of(names, 3))))
}
