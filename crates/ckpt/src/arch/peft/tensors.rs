//! What the name of a tensor says, in a saved adapter or in the state dict of an adapted model.

use indexmap::IndexMap;

use super::PeftSettings;
use crate::arch::names::{PEFT_WRAPPER, Wrappers};
use crate::error::{Error, Result};
use crate::model::{Entry, Tensor, key};
use crate::wording::{Setting, text};

/// PEFT's wrapper keeps the layer that it wraps under this name.
const WRAPPED: &str = "base_layer";
const TOKEN_WRAPPER: &str = "token_adapter";
const TRAINED_COPY: &str = "modules_to_save";
const FROZEN_COPY: &str = "original_module";

#[derive(Clone, Copy, PartialEq)]
pub enum AdapterTensor {
    Down,
    Up,
    UpBias,
    EmbeddingDown,
    EmbeddingUp,
    Magnitude,
    Rows,
}

/// Each piece's part of a name, and what follows the adapter's name in a saved adapter.
const PIECES: &[(AdapterTensor, &str, &str)] = &[
    (AdapterTensor::Down, "lora_A", "weight"),
    (AdapterTensor::Up, "lora_B", "weight"),
    (AdapterTensor::UpBias, "lora_B", "bias"),
    (AdapterTensor::EmbeddingDown, "lora_embedding_A", ""),
    (AdapterTensor::EmbeddingUp, "lora_embedding_B", ""),
    (AdapterTensor::Magnitude, "lora_magnitude_vector", ""),
    (AdapterTensor::Rows, "trainable_tokens_delta", ""),
];

/// A name, without the prefix that PEFT gives the whole model.
pub enum ParsedName<'a> {
    /// One of the adapter's own tensors. `holder` may end in the names of PEFT's wrappers.
    Own { holder: &'a str, piece: AdapterTensor, adapter: Option<&'a str> },
    /// A tensor of a module that was trained whole.
    Copy { module: &'a str, inside: &'a str, adapter: Option<&'a str> },
    /// A tensor of the base model.
    Base,
    /// PEFT's record of the rows that it replaced.
    Bookkeeping,
}

impl<'a> ParsedName<'a> {
    /// `is_saved` says that the name is from a saved adapter, which leaves the adapter's name out.
    pub fn parse(name: &'a str, is_saved: bool) -> Result<Self> {
        let is_pefts = |part: &str| {
            part.starts_with("lora_")
                || part.starts_with("trainable_tokens_")
                || part == TRAINED_COPY
        };
        let Some(part) = name.split('.').find(|part| is_pefts(part)) else { return Ok(Self::Base) };
        let start = part.as_ptr().addr() - name.as_ptr().addr();
        let holder = name[..start].trim_end_matches('.');
        let rest = name[start + part.len()..].trim_start_matches('.');
        let (first, after) = rest.split_once('.').unwrap_or((rest, ""));
        let is_named =
            if is_saved { first == "default" } else { !matches!(first, "" | "weight" | "bias") };
        let (adapter, leaf) = if is_named { (Some(first), after) } else { (None, rest) };
        let is_it = |(piece, known, end): &&(AdapterTensor, &str, &str)| {
            *known == part
                && (*end == leaf || *piece == AdapterTensor::Magnitude && leaf == "weight")
        };
        match PIECES.iter().find(is_it) {
            Some(&(piece, ..)) => Ok(Self::Own { holder, piece, adapter }),
            None if part == TRAINED_COPY => {
                Ok(Self::Copy { module: holder, inside: leaf, adapter })
            }
            None if part == "trainable_tokens_original" => Ok(Self::Bookkeeping),
            None => Err(Error::unsupported(format!("{part} is no part of a LoRA that ckpt knows"))),
        }
    }

    /// The name in a saved adapter, for what is not the base model's.
    pub fn saved_name(&self) -> Option<String> {
        let name = match *self {
            Self::Own { holder, piece, .. } => {
                let (_, part, leaf) = PIECES.iter().find(|row| row.0 == piece)?;
                key::join(&key::join(holder, part), leaf)
            }
            Self::Copy { module, inside, .. } => key::join(module, inside),
            Self::Base | Self::Bookkeeping => return None,
        };
        Some(format!("{PEFT_WRAPPER}{name}"))
    }

    pub fn adapter(&self) -> Option<&'a str> {
        match *self {
            Self::Own { adapter, .. } | Self::Copy { adapter, .. } => adapter,
            Self::Base | Self::Bookkeeping => None,
        }
    }

    /// `name` as the base model has it.
    pub fn unwrapped(name: &str) -> String {
        let is_a_wrapper = |part: &&str| [WRAPPED, TOKEN_WRAPPER, FROZEN_COPY].contains(part);
        Vec::from_iter(name.split('.').filter(|part| !is_a_wrapper(part))).join(".")
    }
}

/// What an adapter has for one module, or for one parameter of it.
pub struct Factors {
    pub module: String,
    pub down: Tensor,
    pub up: Tensor,
    pub bias: Option<Tensor>,
    pub magnitude: Option<Tensor>,
    pub is_embedding: bool,
}

/// The tensors of a saved adapter, under the names that the base model has in memory.
#[derive(Default)]
pub struct AdapterTensors {
    pub factors: Vec<Factors>,
    /// The base model's own tensors as they were in training, which ties share.
    pub shared: IndexMap<String, Tensor>,
    /// Copies that were trained, which no tie shares.
    pub copies: IndexMap<String, Tensor>,
    /// The trained rows of embeddings, by module.
    pub rows: IndexMap<String, Tensor>,
}

impl AdapterTensors {
    pub fn of(entries: &[Entry], settings: &PeftSettings) -> Result<Self> {
        let wrappers = Wrappers::of(entries.iter().map(|entry| &*entry.name));
        let mut all = Self::default();
        let mut holders = IndexMap::<String, Vec<(AdapterTensor, &Tensor)>>::new();
        for Entry { name: whole_name, tensor, .. } in entries {
            let name = wrappers.strip(whole_name);
            let unwrapped = ParsedName::unwrapped(&name);
            let (list, name) =
                match ParsedName::parse(&name, true).map_err(|error| error.at_key(whole_name))? {
                    ParsedName::Own { holder, piece: AdapterTensor::Rows, .. } => {
                        (&mut all.rows, ParsedName::unwrapped(holder))
                    }
                    ParsedName::Own { holder, piece, .. } => {
                        holders.entry(holder.to_owned()).or_default().push((piece, tensor));
                        continue;
                    }
                    ParsedName::Copy { module, inside, .. } => {
                        (&mut all.copies, ParsedName::unwrapped(&key::join(module, inside)))
                    }
                    ParsedName::Base if unwrapped == name && settings.copies(&name) => {
                        (&mut all.copies, unwrapped)
                    }
                    ParsedName::Base => (&mut all.shared, unwrapped),
                    ParsedName::Bookkeeping => continue,
                };
            list.insert(name, tensor.clone());
        }
        for (holder, pieces) in holders {
            let factors = Factors::of(&holder, &pieces, settings);
            all.factors.push(factors.map_err(|error| error.at_key(&holder))?);
        }
        Ok(all)
    }

    /// Fails if PEFT, given `settings`, would pass over some factors or refuse their ranks.
    pub fn require_described_by(&self, settings: &PeftSettings) -> Result<()> {
        if settings.has_target_parameters() {
            return Ok(());
        }
        for Factors { module, down, .. } in &self.factors {
            let rank = settings.rank(module)?;
            let fault = match down.shape().first() {
                _ if settings.targets(module) == Some(false) && !settings.keeps_ties() => {
                    "the config's target_modules leave it out".to_owned()
                }
                Some(&found) if found as f64 == rank => continue,
                _ => format!("the config gives it the rank {rank}, and it is {down}"),
            };
            return Err(Error::invalid(fault)
                .at_key(module)
                .with_help(text!("name this adapter's config with {}", Setting::Config)));
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.factors.is_empty() && self.rows.is_empty()
    }
}

impl Factors {
    fn of(
        holder: &str,
        pieces: &[(AdapterTensor, &Tensor)],
        settings: &PeftSettings,
    ) -> Result<Self> {
        let get =
            |wanted| pieces.iter().find(|(piece, _)| *piece == wanted).map(|(_, it)| (*it).clone());
        let of_embedding = get(AdapterTensor::EmbeddingDown).zip(get(AdapterTensor::EmbeddingUp));
        let is_embedding = of_embedding.is_some();
        let Some((down, up)) =
            of_embedding.or(get(AdapterTensor::Down).zip(get(AdapterTensor::Up)))
        else {
            return Err(Error::invalid("it has only one of its two factors"));
        };
        let magnitude = get(AdapterTensor::Magnitude);
        if magnitude.is_some() != settings.uses_dora() {
            let (stated, has) = if settings.uses_dora() { ("on", "no") } else { ("off", "a") };
            let error = Error::invalid(format!(
                "the config has use_dora {stated}, and it has {has} magnitude"
            ));
            return Err(error.with_help("mend adapter_config.json"));
        }
        let module = ParsedName::unwrapped(holder);
        Ok(Self { module, down, up, bias: get(AdapterTensor::UpBias), magnitude, is_embedding })
    }
}
