//! `--as adapter`: the adapter in an adapted model's state dict, as PEFT's `save_pretrained` writes it.

use foldhash::HashSet;
use indexmap::{IndexMap, IndexSet};

use crate::arch::json::object;
use crate::arch::names::{PEFT_WRAPPER, Wrappers, is_head};
use crate::arch::peft::{self, AdapterTensor, ParsedName, PeftSettings, STEM};
use crate::arch::{Config, tokenizer};
use crate::engine::Engine;
use crate::error::{Error, Note, Result};
use crate::export::one_model::only_model_mut;
use crate::export::{Export, Fingerprint, Item, Pass};
use crate::model::{Value, key};
use crate::text::{count, some_of};
use crate::wording::{Setting, text};

pub struct AsAdapter {
    /// `lora_alpha / r`, for an adapter that has no config.
    pub scale: Option<f64>,
}

impl Pass for AsAdapter {
    fn apply(&self, export: &mut Export, _: &Engine) -> Result<()> {
        let Export { models, items, notes, .. } = export;
        let model = only_model_mut(models)?;
        let wrappers = Wrappers::of(items.iter().map(|item| &*item.entry.name));
        let plain = |item: &Item| {
            let name = wrappers.strip(&item.entry.name);
            // A training script's own module may be around PEFT's.
            name.split_once(PEFT_WRAPPER).map_or(&*name, |(_, inside)| inside).to_owned()
        };
        let names: Vec<String> = items.iter().map(plain).collect();
        let parse = |name| {
            ParsedName::parse(name, model.is_an_adapter()).map_err(|error| error.at_key(name))
        };
        let spellings: Vec<ParsedName<'_>> =
            names.iter().map(|name| parse(name)).collect::<Result<_>>()?;
        require_one_adapter(&spellings)?;

        let config = match (model.side_files.json(peft::CONFIG)?, self.scale) {
            (Some(root), None) => Config::new(root),
            (None, Some(scale)) => config_from_tensors(items, &spellings, scale)?,
            (Some(_), Some(_)) => {
                return Err(Error::invalid("the adapter's config gives its scale")
                    .with_help(text!("leave out {}", Setting::LoraScale)));
            }
            (None, None) => {
                let help = text!(
                    "name its adapter_config.json with {}, or give lora_alpha / r with {}",
                    Setting::Config,
                    Setting::LoraScale
                );
                return Err(Error::invalid(
                    "the adapter's scale is not in its tensors, and no config gives it",
                )
                .with_help(help));
            }
        };
        let settings = PeftSettings::of(config.root().clone())?;
        let kept = saved_items(items, &names, &spellings, &settings, model.is_an_adapter());
        peft::AdapterTensors::of(&Item::entries(&kept), &settings)?
            .require_described_by(&settings)?;
        if self.scale.is_some() && names.iter().any(|name| name.ends_with("base_layer.bias")) {
            notes.push(Note::warning(text!("the base model's biases are left out; if they were trained, name the adapter's config with {}", Setting::Config)));
        }
        if kept.len() < items.len() {
            notes.push(Note::new(format!(
                "left out {} of the base model",
                count(items.len() - kept.len(), "tensor")
            )));
        }
        *items = kept;

        model.stem = STEM;
        model.config = None;
        // With a config.json beside it, transformers would look for a whole model.
        let is_for_an_adapter = |name: &str| {
            name == peft::CONFIG || name.contains("processor") || tokenizer::is_file_of_one(name)
        };
        model.side_files.remove_where(|name| !is_for_an_adapter(name));
        model.side_files.write(peft::CONFIG, &config);
        Ok(())
    }

    fn fingerprint(&self, fingerprint: &mut Fingerprint) -> Result<()> {
        fingerprint.option(Setting::As, "adapter");
        fingerprint.option(Setting::LoraScale, self.scale);
        Ok(())
    }
}

fn require_one_adapter(spellings: &[ParsedName<'_>]) -> Result<()> {
    if !spellings.iter().any(|spelled| matches!(spelled, ParsedName::Own { .. })) {
        return Err(Error::invalid("it has no lora_A and lora_B, as PEFT names them"));
    }
    let adapters: IndexSet<&str> = spellings.iter().filter_map(ParsedName::adapter).collect();
    match adapters.get_index(1) {
        Some(second) => {
            Err(Error::invalid(format!("it has several adapters: {}", some_of(&adapters, 5)))
                .with_help(text!(
                    "leave out all but one, as with {}",
                    Setting::Exclude.to_pattern(format!("*.{second}.*"))
                )))
        }
        None => Ok(()),
    }
}

/// What PEFT would save: the adapter's own tensors, and those of the base that it may have changed.
fn saved_items(
    items: &[Item],
    names: &[String],
    spellings: &[ParsedName<'_>],
    settings: &PeftSettings,
    is_saved: bool,
) -> Vec<Item> {
    let holders_of = |wanted: AdapterTensor| -> HashSet<String> {
        let holder = |spelled: &ParsedName<'_>| match spelled {
            ParsedName::Own { holder, piece, .. } if *piece == wanted => {
                Some(ParsedName::unwrapped(holder))
            }
            _ => None,
        };
        spellings.iter().filter_map(holder).collect()
    };
    let layers = holders_of(AdapterTensor::Down);
    let embeddings = holders_of(AdapterTensor::EmbeddingDown);
    let is_kept = |name: &str| {
        let unwrapped = ParsedName::unwrapped(name);
        match (unwrapped.rsplit_once('.'), settings.bias()) {
            (Some((_, "bias")), "all") => true,
            (Some((module, "bias")), "lora_only") => layers.contains(module),
            // An embedding that is adapted has often been resized.
            (Some((module, _)), _) => {
                is_saved
                    || embeddings.contains(module)
                    || layers.contains(module) && is_head(&unwrapped)
            }
            (None, _) => is_saved,
        }
    };
    let is_a_tied_heads_rows = |item: &Item, spelled: &ParsedName<'_>| {
        let is_a_twin = |other: &&Item| other.entry.tensor.is_tied_to(&item.entry.tensor);
        let ParsedName::Own { holder, piece: AdapterTensor::Rows, .. } = spelled else {
            return false;
        };
        is_head(&key::join(&ParsedName::unwrapped(holder), "weight"))
            && items.iter().filter(is_a_twin).count() > 1
    };
    let saved = |((item, name), spelled): ((&Item, &String), &ParsedName<'_>)| {
        if is_a_tied_heads_rows(item, spelled) {
            return None;
        }
        let of_base = || {
            (matches!(spelled, ParsedName::Base) && is_kept(name))
                .then(|| format!("{PEFT_WRAPPER}{name}"))
        };
        Some(item.with_entry(item.entry.renamed(spelled.saved_name().or_else(of_base)?)))
    };
    items.iter().zip(names).zip(spellings).filter_map(saved).collect()
}

fn config_from_tensors(items: &[Item], spellings: &[ParsedName<'_>], scale: f64) -> Result<Config> {
    let mut ranks = IndexMap::<String, u64>::new();
    let mut copies = IndexSet::<&str>::new();
    let mut pieces = Vec::new();
    for (item, spelled) in items.iter().zip(spellings) {
        match *spelled {
            ParsedName::Own { holder, piece, .. } => {
                let is_a_parameters =
                    ParsedName::unwrapped(holder) != holder || holder.ends_with("experts");
                if piece == AdapterTensor::Rows || is_a_parameters {
                    let error = Error::invalid("only the adapter's config says what it applies to");
                    return Err(error
                        .at_key(&item.entry.name)
                        .with_help(text!("name adapter_config.json with {}", Setting::Config)));
                }
                if let (AdapterTensor::Down | AdapterTensor::EmbeddingDown, Some(rank)) =
                    (piece, item.entry.tensor.shape().first())
                {
                    ranks.insert(holder.to_owned(), *rank);
                }
                pieces.push(piece);
            }
            ParsedName::Copy { module, .. } => drop(copies.insert(module)),
            ParsedName::Base | ParsedName::Bookkeeping => {}
        }
    }
    let rank = ranks.first().map_or(0, |(_, rank)| *rank);
    let unusual = |value: &dyn Fn(u64) -> Value| {
        let others = ranks.iter().filter(|(_, own)| **own != rank);
        Value::map(others.map(|(module, own)| (Value::text(&format!("^{module}")), value(*own))))
    };
    let alpha = |rank: u64| Value::Float(scale * rank as f64);
    let whole = |rank: u64| Value::integer(rank.into());
    let settings = [
        ("peft_type", Value::text("LORA")),
        ("r", whole(rank)),
        ("lora_alpha", alpha(rank)),
        ("rank_pattern", unusual(&whole)),
        ("alpha_pattern", unusual(&alpha)),
        ("target_modules", Value::List(ranks.keys().map(|module| Value::text(module)).collect())),
        (
            "modules_to_save",
            if copies.is_empty() {
                Value::None
            } else {
                Value::List(copies.into_iter().map(Value::text).collect())
            },
        ),
        ("use_dora", Value::Bool(pieces.contains(&AdapterTensor::Magnitude))),
        ("lora_bias", Value::Bool(pieces.contains(&AdapterTensor::UpBias))),
        ("inference_mode", Value::Bool(true)),
    ];
    Ok(Config::derived(Some(&object(settings))))
}
