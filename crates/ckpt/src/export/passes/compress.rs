//! `--quantize`, for a folder: the linear layers in a scheme that vLLM and transformers load.

use std::sync::Arc;

use ckpt_numeric::{Class, DType};
use foldhash::HashMap;

use super::is_computed_with;
use super::quantize::quantized_already;
use crate::arch::{Anatomy, Config, linears, names};
use crate::engine::Engine;
use crate::error::{Error, Note, Result};
use crate::export::{Export, Fingerprint, Pass};
use crate::format::json;
use crate::model::{Entry, Tensor, key};
use crate::source::Span;
use crate::text::{count, some_of};
use crate::transform::quantized::{CONFIG_KEYS, EXPERTS, Joined, MAX_WIDTH, Matrix, Scheme};
use crate::wording::{Setting, text};

pub struct Compress {
    scheme: Scheme,
    /// What the other tensors are cast to.
    dtype: Option<DType>,
}

impl Compress {
    pub fn new(name: &str, dtype: Option<DType>) -> Result<Self> {
        let scheme = Scheme::named(name).ok_or_else(|| {
            let all = Scheme::ALL.map(|scheme| scheme.name).join(", ");
            Error::invalid(format!("{name} is no scheme for a folder, which takes {all}"))
                .with_help("for llama.cpp's mixes, name a .gguf file")
        })?;
        Ok(Self { scheme, dtype })
    }
}

impl Pass for Compress {
    fn apply(&self, export: &mut Export, _: &Engine) -> Result<()> {
        let config = unquantized_config(export)?;
        let entries = export.entries();
        if let Some(shared) = entries.iter().find(|entry| linears::is_shared_by_layers(entry)) {
            let error = Error::unsupported("several layers share it, so it cannot be quantized");
            return Err(error.at_key(&shared.name));
        }
        let anatomy = Anatomy::for_entries(config, &entries);
        let dtype = self.dtype.or(config.dtype()).filter(|dtype| is_computed_with(*dtype));
        let (scheme, is_chosen) = self.choose(&entries, &anatomy, &mut export.notes)?;

        let part = |wanted: bool| {
            let own = entries.iter().zip(&is_chosen).filter(|(_, is)| **is == wanted);
            Vec::from_iter(own.map(|(entry, _)| entry.clone()))
        };
        let chosen = part(true);
        let kept = part(false);
        let joined = joined(&chosen);
        let loaded_as = dtype.or(chosen.first().map(|entry| entry.tensor.dtype()));
        if scheme.decodes_to_bf16() && loaded_as != Some(DType::BF16) {
            export.notes.push(Note::warning(text!(
                "transformers runs {} only in a model that it loads as BF16; add {}",
                scheme.name,
                Setting::DType.to("bf16")
            )));
        }

        let mut items = Vec::new();
        for (item, is_chosen) in export.items.iter().zip(&is_chosen) {
            let module = if *is_chosen { linears::module_of(&item.entry) } else { None };
            let Some(module) = module else {
                items.push(item.clone());
                continue;
            };
            let Entry { name, tensor, .. } = &item.entry;
            let dtype = dtype.or(Some(tensor.dtype()).filter(|it| is_computed_with(*it)));
            let joined = joined.get(&linears::joined_name(module)).cloned().unwrap_or_default();
            let scheme = if names::is_expert(name) { scheme.for_experts() } else { scheme };
            let parts = Matrix::new(tensor, scheme, dtype.unwrap_or(DType::F32), joined)
                .and_then(|matrix| matrix.into_tensors(item.loss.clone()))
                .map_err(|error| error.at_key(name))?;
            for (at, (leaf, tensor)) in parts.into_iter().enumerate() {
                let mut part = item.with_entry(Entry::new(key::join(module, leaf), tensor));
                part.is_quantized = true;
                if at == 0 {
                    part.loss = item.loss.clone();
                    part.scheme = Some(scheme.name);
                }
                items.push(part);
            }
        }
        export.items = items;

        let has_experts = |entries: &[Entry]| entries.iter().any(|it| names::is_expert(&it.name));
        let mut ignored = linears::modules(&kept, &anatomy)?;
        if has_experts(&kept) && !has_experts(&chosen) {
            ignored.push(EXPERTS.to_owned());
        }
        let settings = scheme.config(&ignored, has_experts(&chosen)).to_string();
        let settings = json::parse(&Span::new_bytes(settings.into_bytes()))?;
        if let Some(config) = &mut export.models[0].config {
            config.set("quantization_config", settings);
        }
        Ok(())
    }

    fn fingerprint(&self, fingerprint: &mut Fingerprint) -> Result<()> {
        fingerprint.option(Setting::Quantize, self.scheme.name);
        Ok(())
    }
}

impl Compress {
    /// The scheme with its size of group, and for each entry whether it is quantized.
    fn choose(
        &self,
        entries: &[Entry],
        anatomy: &Anatomy,
        notes: &mut Vec<Note>,
    ) -> Result<(Scheme, Vec<bool>)> {
        let width_if_served = |(entry, is_rearranged): (&Entry, bool)| {
            let is_served = !is_rearranged && linears::is_served_quantized(entry, anatomy);
            let is_plain = entry.tensor.dtype().class() == Class::Float;
            let width = *entry.tensor.shape().last()?;
            (is_served && is_plain && (1..=MAX_WIDTH).contains(&width)).then_some(width)
        };
        let rearranged = linears::rearranged(entries, anatomy)?;
        let widths = Vec::from_iter(entries.iter().zip(rearranged).map(width_if_served));
        let scheme = self.scheme.fitted(&Vec::from_iter(widths.iter().flatten().copied()));
        let served = || entries.iter().zip(&widths).filter_map(|(it, width)| Some((it, (*width)?)));
        // Loaders take all of the experts' matrices in one scheme.
        let experts_fit = served().all(|(entry, width)| {
            !names::is_expert(&entry.name) || scheme.for_experts().takes(width)
        });
        let fits = |entry: &Entry, width| {
            if names::is_expert(&entry.name) { experts_fit } else { scheme.takes(width) }
        };

        let unfit = served().filter(|(entry, width)| !fits(entry, *width));
        let unfit = Vec::from_iter(unfit.map(|(entry, _)| &entry.name));
        let rule = format!("{} needs rows that are a multiple of {}", scheme.name, scheme.step());
        if served().next().is_none() {
            return Err(Error::unsupported("it has no linear layer that servers keep quantized")
                .with_help("for llama.cpp's mixes, name a .gguf file"));
        } else if unfit.len() == served().count() {
            let error = Error::invalid(format!("{rule}, and no layer has them"));
            return Err(error.with_help(text!("{} takes any", Setting::Quantize.to("fp8"))));
        } else if !unfit.is_empty() {
            notes.push(Note::warning(format!(
                "{rule}, so it leaves out {}: {}",
                count(unfit.len(), "weight"),
                some_of(unfit, 2)
            )));
        }
        let is_stacked = |it: &&Entry| names::is_expert(&it.name) && it.tensor.shape().len() > 2;
        if let Some(stacked) = entries.iter().find(is_stacked) {
            notes.push(Note::warning(format!(
                "experts that are stored as one tensor, such as {}, are not quantized",
                stacked.name
            )));
        }
        let is_chosen = |(entry, width): (_, &Option<u64>)| width.is_some_and(|it| fits(entry, it));
        Ok((scheme, entries.iter().zip(&widths).map(is_chosen).collect()))
    }
}

/// The matrices that share a global scale. transformers drops that of an expert, so theirs is 1.
fn joined(chosen: &[Entry]) -> HashMap<(&str, &str), Arc<Joined>> {
    let mut members = HashMap::<_, Vec<Tensor>>::default();
    for entry in chosen.iter().filter(|entry| !names::is_expert(&entry.name)) {
        let name = linears::joined_name(linears::module_of(entry).unwrap_or_default());
        members.entry(name).or_default().push(entry.tensor.clone());
    }
    members.into_iter().map(|(name, members)| (name, Joined::new(members))).collect()
}

/// The config of the one model, which must be transformers' and not quantized.
fn unquantized_config(export: &Export) -> Result<&Config> {
    let config = match &export.models[..] {
        [model] => model.config.as_ref().filter(|config| config.model_type().is_some()),
        _ => None,
    };
    let config = config
        .ok_or_else(|| Error::unsupported("only one model of transformers can be quantized"))?;
    let is_stated = CONFIG_KEYS.iter().any(|key| config.get_for_text(key).is_some());
    if is_stated || export.items.iter().any(|item| item.is_quantized) {
        return Err(quantized_already("quantized"));
    }
    Ok(config)
}
