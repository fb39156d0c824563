//! Changing dtypes, and having the config say so.

use ckpt_numeric::{Class, DType};
use foldhash::HashMap;
use indexmap::IndexMap;

use crate::arch::llama_cpp;
use crate::engine::Engine;
use crate::error::{Error, Note, Result};
use crate::export::{Export, Fingerprint, Item, Pass};
use crate::format::writer::Writer;
use crate::model::Entry;
use crate::text::{count, some_of};
use crate::transform::elementwise;
use crate::wording::{Setting, text};

/// Whether llama.cpp and the servers of quantized models compute with floats of this type.
pub fn is_computed_with(dtype: DType) -> bool {
    matches!(dtype, DType::F32 | DType::F16 | DType::BF16)
}

pub struct Cast {
    pub dtype: DType,
    /// Whether the result is a model for llama.cpp, which computes with some tensors only in F32.
    pub is_for_llama_cpp: bool,
}

impl Pass for Cast {
    fn apply(&self, export: &mut Export, _: &Engine) -> Result<()> {
        if !ckpt_numeric::can_cast_to(self.dtype) {
            return Err(Error::invalid(format!("tensors cannot be cast to {}", self.dtype))
                .with_help(text!("{} takes F64, F32, F16, BF16 or an FP8 type", Setting::DType)));
        } else if self.dtype.class() == Class::Minifloat {
            export.notes.push(Note::new(text!(
                "a cast has no scales, so small weights lose most of their digits; {} keeps them",
                Setting::Quantize.to("fp8")
            )));
        }
        let mut kept = IndexMap::<&str, Vec<&str>>::new();
        for Item { entry: Entry { name, tensor, .. }, is_quantized, overflows, .. } in
            &mut export.items
        {
            let reason = match tensor.dtype() {
                same if same == self.dtype => continue,
                _ if *is_quantized => "of quantized weights and their scales",
                other if other.class() != Class::Float => {
                    "of other types than F64, F32, F16 and BF16"
                }
                DType::F32
                    if self.is_for_llama_cpp && llama_cpp::needs_f32(name, tensor.shape()) =>
                {
                    "that llama.cpp needs in F32"
                }
                _ => {
                    *tensor = elementwise::cast_counting(tensor, self.dtype, overflows.clone())?;
                    continue;
                }
            };
            kept.entry(reason).or_default().push(name);
        }
        for (what, names) in kept {
            let tensors = count(names.len(), "tensor");
            export.notes.push(Note::new(format!(
                "the cast leaves untouched {tensors} {what}: {}",
                some_of(names, 2)
            )));
        }
        Ok(())
    }

    fn fingerprint(&self, fingerprint: &mut Fingerprint) -> Result<()> {
        fingerprint.option(Setting::DType, self.dtype.name());
        Ok(())
    }
}

/// Makes F32, which loses nothing, of the floats that the format has no type for.
pub struct Widen<'a>(pub &'a Writer);

impl Pass for Widen<'_> {
    fn apply(&self, export: &mut Export, _: &Engine) -> Result<()> {
        let mut widened = Vec::new();
        for Item { entry: Entry { name, tensor, .. }, .. } in &mut export.items {
            let is_a_float = matches!(tensor.dtype().class(), Class::Float | Class::Minifloat);
            if is_a_float && !(self.0.can_hold)(tensor.dtype()) {
                widened.push(format!("{name} ({})", tensor.dtype()));
                *tensor = elementwise::cast(tensor, DType::F32)?;
            }
        }
        if !widened.is_empty() {
            let names = some_of(widened, 3);
            export
                .notes
                .push(Note::new(format!("written as F32, since NumPy lacks their dtype: {names}")));
        }
        Ok(())
    }
}

/// Has each config state the dtype that most of its model's weights have.
pub struct StateDtype {
    pub is_cast: bool,
    /// Whether the source has all its weights in another dtype than the model was made with.
    pub is_a_training_copy: bool,
}

impl Pass for StateDtype {
    fn apply(&self, export: &mut Export, _: &Engine) -> Result<()> {
        for (at, model) in export.models.iter_mut().enumerate() {
            let own = export.items.iter().filter(|item| item.model == at);
            // A quantized model's dtype is what it computes in, which its stored tensors need not have.
            let follows_the_weights = self.is_cast || !own.clone().any(|item| item.is_quantized);
            if follows_the_weights
                && let Some(config) = &mut model.config
                && let Some(name) = main_dtype(own).and_then(DType::torch_name)
            {
                config.set_dtype(name, self.is_cast || self.is_a_training_copy);
            }
        }
        Ok(())
    }
}

/// The float type that most of the unquantized elements have.
fn main_dtype<'a>(items: impl Iterator<Item = &'a Item>) -> Option<DType> {
    let mut elements = HashMap::<DType, u128>::default();
    let plain = items.filter(|item| !item.is_quantized).map(|item| &item.entry.tensor);
    for tensor in plain.filter(|tensor| tensor.dtype().class() == Class::Float) {
        *elements.entry(tensor.dtype()).or_default() += u128::from(tensor.element_count());
    }
    elements.into_iter().max_by_key(|&(dtype, count)| (count, dtype)).map(|(dtype, _)| dtype)
}
