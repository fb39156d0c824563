//! `--quantize`: the matrices of a model for llama.cpp, in one of `llama-quantize`'s mixes.

use std::fmt::Display;
use std::path::Path;

use ckpt_numeric::{Class, DType};
use foldhash::HashMap;

use super::is_computed_with;
use crate::arch::llama_cpp::{self, Mix};
use crate::engine::Engine;
use crate::error::{Error, Note, Result};
use crate::export::{Export, Fingerprint, Item, Pass};
use crate::layout::{self, View};
use crate::model::{Entry, Pattern, Tensor, Value};
use crate::source::Location;
use crate::text::some_of;
use crate::transform::elementwise::cast_counting;
use crate::transform::encode::encoded;
use crate::wording::{Setting, text};

/// What `llama-imatrix` puts after a weight's name, for the sums of the squares of its inputs.
const IMPORTANCE: &str = ".in_sum2";

pub struct Quantize<'a> {
    pub mix: Mix,
    pub imatrix: Option<&'a Path>,
    /// Regular expressions, each with the type of the tensors that it matches. The first counts.
    pub tensor_types: &'a [(String, DType)],
    /// The source's keys, if it is a model for llama.cpp already.
    pub source_keys: Option<&'a Value>,
}

impl Pass for Quantize<'_> {
    fn apply(&self, export: &mut Export, _: &Engine) -> Result<()> {
        let changed = export.keys.to_value();
        if llama_cpp::is_an_adapter(&changed) {
            let error = Error::invalid("an adapter's factors are too narrow to quantize");
            let help = text!(
                "use {}, or its base with {}",
                Setting::As.to("llama.cpp"),
                Setting::MergeLora
            );
            return Err(error.with_help(help));
        }
        let importance = self.importance()?;
        let entries = export.entries();
        // The first of a name counts, and an earlier pass may have changed one of the source's.
        let of_source = self.source_keys.map(Value::entries).unwrap_or_default();
        let keys = Value::map([changed.entries(), of_source].concat());
        let sizes = llama_cpp::sizes_for_mixes(&keys, &entries);
        let chosen = self.chosen(&entries, &mut export.notes)?;
        let types = self.mix.types(&entries, &chosen, &sizes, self.imatrix.is_some())?;
        if types.iter().all(Option::is_none) {
            return Err(Error::invalid("it has no matrix that can be quantized"));
        }

        let mut unweighted = Vec::new();
        let mut unfit = Vec::new();
        for ((item, dtype), chosen) in export.items.iter_mut().zip(types).zip(chosen) {
            let Item { entry: Entry { name, tensor, .. }, overflows, loss, .. } = item;
            let Some(dtype) =
                dtype.filter(|dtype| *dtype != tensor.dtype() || dtype.class() == Class::Float)
            else {
                continue;
            };
            if tensor.dtype().class() != Class::Float {
                return Err(quantized_already(tensor.dtype()).at_key(name));
            }
            let weights = importance.get(&**name);
            *tensor = match dtype.class() {
                Class::Float => cast_counting(tensor, dtype, overflows.clone()),
                _ => encoded(tensor, dtype, weights, loss.clone()),
            }
            .map_err(|error| error.at_key(name))?;
            if dtype.class() == Class::Float && chosen != Some(dtype) {
                unfit.push(&*name);
            } else if dtype.class() != Class::Float && weights.is_none() && name.starts_with("blk.")
            {
                unweighted.push(&*name);
            }
        }
        if !unfit.is_empty() {
            export.notes.push(Note::warning(format!(
                "what has rows that are not whole blocks stays F16: {}",
                some_of(unfit, 3)
            )));
        }
        if self.imatrix.is_some() && !unweighted.is_empty() {
            export.notes.push(Note::warning(format!(
                "the importance matrix has nothing for {}",
                some_of(unweighted, 3)
            )));
        }
        export.keys.count(llama_cpp::FILE_TYPE, self.mix.file_type);
        export.keys.set_quantization_version();
        Ok(())
    }

    fn fingerprint(&self, fingerprint: &mut Fingerprint) -> Result<()> {
        fingerprint.option(Setting::Quantize, self.mix.name);
        let types = self.tensor_types.iter().map(|(pattern, dtype)| (pattern, dtype.name()));
        fingerprint.option(Setting::TensorType, Vec::from_iter(types));
        if let Some(path) = self.imatrix {
            fingerprint.option_file(Setting::Imatrix, Location::parse(path)?);
        }
        Ok(())
    }
}

impl Quantize<'_> {
    /// By the name of the weight. Only the ratios within one matter, so the counts are not needed.
    fn importance(&self) -> Result<HashMap<String, Tensor>> {
        let Some(path) = self.imatrix else {
            return match self.mix.needs_importance() {
                true => Err(Error::invalid(format!(
                    "{} loses too much without an importance matrix",
                    self.mix.name
                ))
                .with_help(text!(
                    "make one with llama-imatrix, and name it with {}",
                    Setting::Imatrix
                ))),
                false => Ok(HashMap::default()),
            };
        };
        let help = "name the GGUF that llama-imatrix writes; it also converts the older .dat files";
        let matrix = layout::open(path).map_err(|error| error.with_help(help))?;
        matrix.problems().into_iter().next().map_or(Ok(()), Err)?;
        let sums = matrix.tensors(View::Model)?.entries.into_iter();
        let sums = sums.filter_map(|entry| {
            Some((entry.name.strip_suffix(IMPORTANCE)?.to_owned(), entry.tensor))
        });
        Some(HashMap::from_iter(sums)).filter(|sums| !sums.is_empty()).ok_or_else(|| {
            Error::invalid("it is no importance matrix").in_file(&matrix.location).with_help(help)
        })
    }

    /// For each entry, the type that the user has given it.
    fn chosen(&self, entries: &[Entry], notes: &mut Vec<Note>) -> Result<Vec<Option<DType>>> {
        let mut chosen = vec![None; entries.len()];
        for (pattern, dtype) in self.tensor_types {
            if !ckpt_numeric::can_encode(*dtype) && !is_computed_with(*dtype) {
                return Err(Error::unsupported(format!("this version cannot quantize to {dtype}")));
            }
            let regex = Pattern::regex(pattern)?;
            let matches = entries.iter().zip(&mut chosen).filter(|(entry, _)| {
                llama_cpp::may_be_quantized(entry) && regex.is_match(&entry.name)
            });
            if matches.map(|(_, chosen)| chosen.get_or_insert(*dtype)).count() == 0 {
                notes.push(Note::warning(text!(
                    "{} matches no tensor that is quantized",
                    Setting::TensorType.to_pattern(pattern)
                )));
            }
        }
        Ok(chosen)
    }
}

/// The refusal to quantize what is in `state` already.
pub(super) fn quantized_already(state: impl Display) -> Error {
    Error::invalid(format!("it is {state} already, and would lose precision twice"))
        .with_help(text!("start from the unquantized model, or add {}", Setting::Dequantize))
}
