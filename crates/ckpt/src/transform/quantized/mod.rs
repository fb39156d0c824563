//! Quantized weights that are spread over several tensors, as the plain weights they stand for.
//!
//! A scheme recognises its tensors by their names, and says how they make a field of codes and
//! the grid of scales over it. The result is a lazy F32 tensor, like any other.

mod bitsandbytes;
mod compress;
mod describe;
mod detect;
mod gptq;
mod int8;
mod packed;
mod plain;
mod scaled;
mod scheme;
mod settings;
pub mod torch;

use ckpt_numeric::{Class, DType};
use foldhash::{HashMap, HashSet};
use indexmap::IndexSet;

pub use self::compress::{Joined, MAX_WIDTH, Matrix};
pub use self::describe::describe;
pub use self::detect::Detection;
pub use self::int8::Int8;

pub use self::scheme::{EXPERTS, Scheme};
pub use self::settings::{CONFIG_FILES, CONFIG_KEYS, QuantizationSettings};
use super::elementwise;
use super::field::{self, misshapen};
use crate::error::{Error, Note, Result};
use crate::model::{Entry, Tensor, key};

/// Tensors that scale a layer's input or cache. They mean nothing to a plain model.
const ACTIVATION_SCALES: &[&str] = &[
    "in_scale",
    "scale_input",
    "input_scale",
    "input_zero_point",
    "input_global_scale",
    "output_scale",
    "k_scale",
    "v_scale",
    "q_scale",
    "prob_scale",
];

/// Tensors that tell ComfyUI that the model, or one layer, is quantized. It then looks for scales.
const MARKERS: &[&str] = &["scaled_fp8", "comfy_quant"];
/// The key of a safetensors file's metadata that tells it the same.
pub const METADATA_KEY: &str = "_quantization_metadata";

/// One quantized weight.
pub struct Weight {
    /// The scheme, in words.
    pub scheme: String,
    /// Its name as a plain weight.
    pub name: String,
    /// The stored tensors that it replaces, with the one that has its codes first.
    pub members: Vec<String>,
    pub values: Result<Tensor>,
    pub pitfall: Option<Pitfall>,
}

/// How a reader could take a weight for other values than it has.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pitfall {
    /// Its codes are stored as I8, and are FP8 bit patterns.
    Fp8AsI8,
    /// GPTQ has two versions, whose zero points differ by one. Only a config says which it is.
    GptqVersion,
}

/// The tensors of a model by name, as a scheme sees them from one of them.
struct ModuleTensors<'a> {
    all: &'a HashMap<&'a str, &'a Tensor>,
    /// The name up to its last dot.
    prefix: &'a str,
    leaf: &'a str,
    codes: &'a Tensor,
    settings: &'a QuantizationSettings<'a>,
    /// Whether the model has a bitsandbytes state anywhere. Looking for one by each tensor is slow.
    any_has_state: bool,
}

impl ModuleTensors<'_> {
    fn get(&self, leaf: &str) -> Option<&Tensor> {
        self.all.get(&*key::join(self.prefix, leaf)).copied()
    }

    fn require(&self, leaf: &str) -> Result<&Tensor> {
        self.get(leaf).ok_or_else(|| lacks(leaf))
    }

    /// A tensor that a scheme can do without, unless the config says that it `is_needed`.
    fn demand(&self, leaf: &str, is_needed: bool) -> Result<Option<&Tensor>> {
        if is_needed { self.require(leaf).map(Some) } else { Ok(self.get(leaf)) }
    }

    fn zero_points(&self, leaf: &str) -> Result<Option<&Tensor>> {
        self.demand(leaf, self.settings.is_asymmetric())
    }

    /// The weight `name` of this module, which uses up those of `companions` that are there.
    fn weight(
        &self,
        scheme: impl Into<String>,
        name: &str,
        companions: &[&str],
        values: Result<Tensor>,
    ) -> Weight {
        let present = companions.iter().filter(|leaf| self.get(leaf).is_some());
        let members =
            [&self.leaf].into_iter().chain(present).map(|leaf| key::join(self.prefix, leaf));
        Weight {
            scheme: scheme.into(),
            name: key::join(self.prefix, name),
            members: members.collect(),
            values,
            pitfall: None,
        }
    }
}

fn lacks(leaf: &str) -> Error {
    Error::damaged(format!("it is quantized, and its {leaf} is not here"))
        .with_help("if that is in another shard, open the folder with all of them")
}

/// The quantized weights among `entries`, and what had to be inferred about them.
pub fn weights(entries: &[Entry], settings: &QuantizationSettings<'_>) -> (Vec<Weight>, Vec<Note>) {
    let all: HashMap<&str, &Tensor> =
        entries.iter().map(|entry| (&*entry.name, &entry.tensor)).collect();
    let detection = Detection::of(entries);
    let module = |entry: &'_ Entry| {
        let (name, codes) = all.get_key_value(&*entry.name)?;
        let (prefix, leaf) = key::split_leaf(name);
        codes.has_shape().then_some(ModuleTensors {
            all: &all,
            prefix,
            leaf,
            codes,
            settings,
            any_has_state: detection.has_state,
        })
    };
    let modules: Vec<ModuleTensors<'_>> = entries.iter().filter_map(module).collect();
    let (readings, mut notes) = int8::Int8Readings::of(&modules, settings);
    let schemes = [torch::weight, bitsandbytes::weight, gptq::weight, packed::weight];
    let recognise = |module: &ModuleTensors<'_>| {
        schemes
            .iter()
            .find_map(|scheme| scheme(module))
            .or_else(|| plain::weight(module, &readings))
            .map(|weight| match module.get("pre_quant_scale") {
                Some(_) => Weight {
                    values: Err(Error::unsupported("its pre_quant_scale cannot be folded in")),
                    ..weight
                },
                None => weight,
            })
    };
    let candidates =
        modules.iter().filter(|module| detection.may_be_codes(module.leaf, module.codes));
    let mut weights: Vec<Weight> = candidates.filter_map(recognise).collect();

    weights.extend(unscaled(&modules, &weights, settings));
    if let Err(unknown) = settings.require_known() {
        for weight in &mut weights {
            (weight.scheme, weight.values) =
                (settings.method().unwrap_or_default(), Err(unknown.clone()));
        }
    }
    notes.extend(gptq::note(&weights, settings));
    (weights, notes)
}

/// The narrow weights that no scheme explains. One is a plain weight only if nothing suggests that
/// it had a scale.
fn unscaled(
    modules: &[ModuleTensors<'_>],
    known: &[Weight],
    settings: &QuantizationSettings<'_>,
) -> Vec<Weight> {
    let claimed: HashSet<&str> =
        known.iter().flat_map(|weight| &weight.members).map(String::as_str).collect();
    let with_scales = modules.iter().filter(|module| module.leaf.contains("scale"));
    let with_scales: HashSet<&str> = with_scales.map(|module| module.prefix).collect();
    let is_evident = settings.is_declared() || !claimed.is_empty() || settings.is_a_part;
    let is_bare = |module: &&ModuleTensors<'_>| {
        let codes = module.codes;
        let is_a_matrix = codes.dtype().class() == Class::Minifloat && codes.shape().len() > 1;
        (is_a_matrix || detect::is_narrow_weight(module.leaf, codes))
            && (is_evident || with_scales.contains(module.prefix))
            && !claimed.contains(&*key::join(module.prefix, module.leaf))
    };
    let weight = |module: &ModuleTensors<'_>| {
        let reason = match is_evident {
            true => lacks("scale"),
            false => Error::unsupported("it has a scale beside it, in no scheme that is known"),
        };
        module.weight("quantized, with no known scale", module.leaf, &[], Err(reason))
    };
    modules.iter().filter(is_bare).map(weight).collect()
}

/// The names of the tensors that scale a quantized model's activations or its cache.
pub fn activation_scales<'a>(entries: &'a [Entry], weights: &[Weight]) -> IndexSet<&'a str> {
    if weights.is_empty() {
        return IndexSet::new();
    }
    let module = |name: &str| key::split_leaf(name).0.to_owned();
    let quantized: HashSet<String> = weights.iter().map(|weight| module(&weight.name)).collect();
    let is_one = |entry: &&Entry| {
        ACTIVATION_SCALES.iter().any(|end| key::ends_with(&entry.name, end))
            && (entry.tensor.element_count() == 1 || quantized.contains(&module(&entry.name)))
    };
    entries.iter().filter(is_one).map(|entry| &*entry.name).collect()
}

/// `entries` with every quantized tensor as F32, and without the tensors that only served those.
/// A weight that cannot be decoded keeps its place, with a fault.
pub fn dequantize(entries: &[Entry], weights: &[Weight]) -> Result<Vec<Entry>> {
    let by_codes: HashMap<&str, &Weight> =
        weights.iter().map(|weight| (&*weight.members[0], weight)).collect();
    let used: HashSet<&str> =
        weights.iter().flat_map(|weight| &weight.members).map(String::as_str).collect();
    let for_activations = activation_scales(entries, weights);
    let mut plain = Vec::new();
    let mut decoded = HashMap::<usize, Tensor>::default();
    for entry in entries {
        let (name, tensor) = match (by_codes.get(&*entry.name), entry.tensor.dtype().class()) {
            (Some(Weight { name, values: Ok(tensor), .. }), _) => (name, tensor.clone()),
            (Some(Weight { name, values: Err(fault), .. }), _) => {
                (name, Tensor::undescribed(fault.clone()))
            }
            _ if used.contains(&*entry.name) || for_activations.contains(&*entry.name) => continue,
            _ if MARKERS.iter().any(|marker| key::ends_with(&entry.name, marker)) => continue,
            (_, Class::Block | Class::Minifloat) => {
                (&entry.name, elementwise::cast(&entry.tensor, DType::F32)?)
            }
            _ => {
                plain.push(
                    torch::plain_name(&entry.name)
                        .map_or_else(|| entry.clone(), |name| entry.renamed(name)),
                );
                continue;
            }
        };
        // Tied weights stay tied.
        let tensor = decoded.entry(entry.tensor.identity()).or_insert(tensor).clone();
        plain.push(Entry { tensor, ..entry.renamed(name) });
    }
    Ok(plain)
}
