//! `--as llama.cpp`: a model that llama.cpp runs, from one as transformers saves it.

use ckpt_numeric::DType;
use indexmap::IndexMap;

use crate::arch::llama_cpp::{self, TokenizerFiles};
use crate::arch::tokenizer;
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::export::side_files::{GENERATION, SideFiles};
use crate::export::{Export, Fingerprint, Item, Pass};
use crate::format::json;
use crate::transform::elementwise::{cast, cast_counting};
use crate::wording::{Setting, text};

pub struct AsLlamaCpp {
    /// Whether a later pass gives the matrices their type. If not, they get 16 bits.
    pub is_typed_later: bool,
}

impl Pass for AsLlamaCpp {
    fn apply(&self, export: &mut Export, _: &Engine) -> Result<()> {
        let [model] = &export.models[..] else {
            return Err(Error::invalid("a pipeline is several models")
                .with_help(text!("pick one with {}", Setting::Root)));
        };
        let Some(config) = &model.config else {
            return Err(Error::invalid("it has no config.json"));
        };
        if let Some(item) = export.items.iter().find(|item| item.is_quantized) {
            return Err(Error::invalid("it is quantized already")
                .at_key(&item.entry.name)
                .with_help(text!("add {}", Setting::Dequantize)));
        }
        let mut converted = llama_cpp::from_hugging_face(config, &export.entries())?;

        let files = &model.side_files;
        let pieces = files.iter().find(|(name, _)| *name == tokenizer::SENTENCEPIECE);
        let pieces = pieces.map(|(_, file)| file.open()?.to_vec()).transpose()?;
        let generation = files.json(GENERATION)?;
        let files = TokenizerFiles {
            json: &files.tokenizer_json()?,
            generation: generation.as_ref(),
            sentencepiece: pieces.as_deref(),
            templates: &chat_templates(files)?,
        };
        let notes =
            llama_cpp::add_tokenizer(&mut converted.keys, &files, config, converted.vocabulary)?;
        converted.notes.extend(notes);

        // BF16 has values that F16 lacks, so a model stays in it.
        let is_bf16 = converted
            .entries
            .iter()
            .any(|it| it.tensor.dtype() == DType::BF16 && it.tensor.shape().len() > 1);
        let half = if is_bf16 { DType::BF16 } else { DType::F16 };
        export.items = converted.entries.into_iter().map(|entry| Item::new(entry, 0)).collect();
        for Item { entry, overflows, .. } in &mut export.items {
            if llama_cpp::needs_f32(&entry.name, entry.tensor.shape()) {
                entry.tensor = cast(&entry.tensor, DType::F32)?;
            } else if !self.is_typed_later {
                entry.tensor = cast_counting(&entry.tensor, half, overflows.clone())?;
            }
        }
        converted
            .keys
            .count(llama_cpp::FILE_TYPE, llama_cpp::file_type_of(half).unwrap_or_default());
        converted.keys.count(llama_cpp::QUANTIZATION_VERSION.0, llama_cpp::QUANTIZATION_VERSION.1);
        export.keys = converted.keys;
        export.notes.extend(converted.notes);
        Ok(())
    }

    fn fingerprint(&self, fingerprint: &mut Fingerprint) -> Result<()> {
        fingerprint.option(Setting::As, "llama.cpp");
        Ok(())
    }
}

/// By their names. The default one's is empty.
fn chat_templates(files: &SideFiles) -> Result<IndexMap<String, String>> {
    let mut templates = IndexMap::from_iter(files.template()?.map(|it| (String::new(), it)));
    let settings = files.json(tokenizer::SETTINGS)?;
    for (name, template) in settings.iter().flat_map(tokenizer::named_templates_in) {
        templates.insert(name.to_owned(), template.to_owned());
    }
    for (path, file) in files.iter() {
        let inside =
            path.strip_prefix(tokenizer::MORE_TEMPLATES).and_then(|it| it.strip_prefix('/'));
        if let Some(name) = inside.and_then(|it| it.strip_suffix(".jinja")) {
            templates.insert(name.to_owned(), json::text(&file.open()?)?);
        }
    }
    Ok(templates)
}
