//! `--as llama.cpp`: a model that llama.cpp runs, or an adapter that it applies.

mod adapter;
mod text_model;
mod tokenizer;

use ckpt_numeric::DType;

pub use self::text_model::SavedTextModel;
pub use self::tokenizer::add as add_tokenizer_keys;
use super::{Agree, VocabSize};
use crate::arch::Config;
use crate::arch::file_names::{CONFIG, GENERATION, STAGES};
use crate::arch::llama_cpp::{self, Converted, Mix, Stage};
use crate::engine::Engine;
use crate::error::Result;
use crate::export::side_files::SideFiles;
use crate::export::{Export, Fingerprint, Item, Pass};
use crate::model::Value;
use crate::transform::elementwise::{cast, cast_counting};
use crate::transform::mxfp4;
use crate::wording::Setting;

/// Comes after [`SavedTextModel`].
pub struct AsLlamaCpp {
    /// Whether a later pass gives the matrices their type. If not, a model's get 16 bits.
    pub is_typed_later: bool,
    /// Words the refusal of tensors that are not the config's.
    pub agree: Agree,
    /// How many rows the embedding is to have, if not its own number.
    pub vocab_size: Option<u64>,
}

impl Pass for AsLlamaCpp {
    fn apply(&self, export: &mut Export, engine: &Engine) -> Result<()> {
        let Some(rows) = self.vocab_size else { return self.convert(export, engine) };
        // Converting needs a row for each token. So rows are added before it, and dropped after it.
        let resize = VocabSize { rows, source_keys: None };
        if resize.trims(export)? {
            self.convert(export, engine)?;
            VocabSize { rows, source_keys: Some(&export.keys.to_value()) }.apply(export, engine)
        } else {
            resize.apply(export, engine)?;
            self.convert(export, engine)
        }
    }

    fn fingerprint(&self, fingerprint: &mut Fingerprint) -> Result<()> {
        fingerprint.option(Setting::As, "llama.cpp");
        fingerprint.option(Setting::VocabSize, self.vocab_size);
        Ok(())
    }
}

impl AsLlamaCpp {
    fn convert(&self, export: &mut Export, engine: &Engine) -> Result<()> {
        if export.only_model()?.is_an_adapter() {
            adapter::convert(export)?;
            return self.give_types(export, DType::F32);
        }
        // Only gpt-oss's experts are in a scheme that ggml has too.
        let config = export.plain_model_but(&mxfp4::ENDS)?.clone();
        let saved = export.entries();
        if let Some(misfit) = llama_cpp::misfit(&config, &saved)? {
            self.agree.apply(export, engine)?;
            return Err(misfit);
        }
        let Converted { mut keys, entries, vocabulary, notes } =
            llama_cpp::from_hugging_face(&config, &saved)?;
        export.notes.extend(notes);

        let files = &export.only_model()?.side_files;
        let generation = files.json(GENERATION)?;
        let mut notes = tokenizer::add(&mut keys, files, generation.as_ref(), &config, vocabulary)?;
        notes.extend(llama_cpp::add_pooling(&mut keys, &config, &stages(files)?)?);
        if let Some(generation) = &generation {
            llama_cpp::add_sampling(&mut keys, generation);
        }
        // The file is still the whole model's, where the config is now its text model's.
        if let Some(whole) = files.json(CONFIG)? {
            llama_cpp::set_within(&mut keys, &Config::new(whole));
        }
        export.notes.extend(notes);

        // BF16 has values that F16 lacks, so a model stays in it.
        let is_bf16 = entries
            .iter()
            .any(|it| it.tensor.dtype() == DType::BF16 && it.tensor.shape().len() > 1);
        let half = if is_bf16 { DType::BF16 } else { DType::F16 };
        let file_type = match entries.iter().any(|entry| entry.tensor.dtype() == DType::MXFP4) {
            true => Mix::named("MXFP4_MOE")?.file_type,
            false => llama_cpp::file_type_of(half).unwrap_or_default(),
        };
        keys.count(llama_cpp::FILE_TYPE, file_type);
        export.keys = keys;
        export.set_entries(entries);
        self.give_types(export, half)
    }

    fn give_types(&self, export: &mut Export, of_matrices: DType) -> Result<()> {
        for Item { entry, overflows, .. } in &mut export.items {
            if llama_cpp::needs_f32(&entry.name, entry.tensor.shape()) {
                entry.tensor = cast(&entry.tensor, DType::F32)?;
            } else if !self.is_typed_later && entry.tensor.dtype() != DType::MXFP4 {
                entry.tensor = cast_counting(&entry.tensor, of_matrices, overflows.clone())?;
            }
        }
        export.keys.set_quantization_version();
        Ok(())
    }
}

/// What sentence-transformers does with the model.
fn stages(files: &SideFiles) -> Result<Vec<Stage>> {
    let modules = files.json(STAGES)?.unwrap_or(Value::None);
    let stage = |module: &Value| {
        let field = |name| module.child(name).and_then(Value::as_str).unwrap_or_default();
        let settings = files.json(&format!("{}/{CONFIG}", field("path")))?;
        Ok(Stage { class: field("type").to_owned(), settings })
    };
    modules.as_list().unwrap_or_default().iter().map(stage).collect()
}
