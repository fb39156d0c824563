//! Which program a checkpoint's files are laid out for.

use super::{Checkpoint, File};
use crate::arch::llama_cpp::demands::Demands;
use crate::arch::review::Review;
use crate::error::Result;
use crate::format::{Format, gguf, safetensors};
use crate::model::Value;

pub enum Consumer<'a> {
    /// transformers, PEFT or diffusers.
    HuggingFace,
    /// With the file that has the keys.
    LlamaCpp(&'a File),
}

impl Checkpoint {
    pub(crate) fn consumer(&self) -> Option<Consumer<'_>> {
        let first = self.files().first()?;
        let row = self.layout_row();
        if first.format() == Format::Gguf {
            return Some(Consumer::LlamaCpp(first));
        }
        // MLX keeps Hugging Face's config beside weights with names and shapes of its own.
        let framework = first.root().child(safetensors::METADATA).and_then(|it| it.child("format"));
        let is_for_mlx = framework.and_then(Value::as_str) == Some("mlx");
        let is_ordinary = row.is_one_file || row.is_shards || row.has_several_models;
        (is_ordinary && first.format().row().is_for_hugging_face && !is_for_mlx)
            .then_some(Consumer::HuggingFace)
    }
}

impl File {
    /// Adds what llama.cpp refuses in the way that this GGUF is stored.
    pub(crate) fn review_for_llama_cpp(
        &self,
        demands: &Demands<'_>,
        review: &mut Review,
    ) -> Result<()> {
        match &self.bytes {
            Some(bytes) => gguf::review(bytes, self.root(), &self.stored(), demands, review),
            None => Ok(()),
        }
    }
}
