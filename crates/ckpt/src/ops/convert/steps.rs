//! The source, passes and target that a conversion's options stand for.

use super::destination::Destination;
use super::{ConvertOptions, ExportAs, conflicts};
use crate::arch::llama_cpp::Mix;
use crate::engine::Engine;
use crate::error::{Error, Note, Result};
use crate::export::passes::{
    Agree, AsAdapter, AsLlamaCpp, AsMegatron, AsSaved, AsTorchtitan, Compress, Filter, Layers,
    Quantize, Renames, SavedTextModel, TakeTokenizer, VocabSize,
};
use crate::export::{Export, ExportSource, Fingerprint, MergeAdapters, Origin, Pass, Target};
use crate::wording::{Setting, text};

pub struct Steps<'a> {
    origin: &'a dyn Origin,
    source: ExportSource<'a>,
    passes: Vec<Box<dyn Pass + 'a>>,
    pub target: Target<'a>,
}

impl<'a> Steps<'a> {
    pub fn of(
        origin: &'a dyn Origin,
        options: &'a ConvertOptions,
        destination: &'a Destination,
    ) -> Result<Self> {
        let checkpoint = origin.lead();
        let target = Target {
            source: checkpoint,
            record: origin.record(),
            metadata: origin.metadata(),
            replaces_input: options.policy.replaces_input,
            writer: destination.writer,
            folder: &destination.location,
            file: destination.file.as_deref(),
            max_shard_size: options.max_shard_size,
            weights_only: options.weights_only,
            dtype: options.dtype,
            is_dequantized: options.scope.dequantize,
            begun: None,
        };
        let program = program(options, &target);
        conflicts::require_none(options, program, &target)?;
        let export_as = match program {
            Some(ExportAs::LlamaCpp) if checkpoint.llama_cpp_keys().is_some() => None,
            asked => asked,
        };
        let is_converted = export_as == Some(ExportAs::LlamaCpp);
        let has_adapters = !options.merge_lora.is_empty();
        let is_reshaped = options.layers.is_some() || options.vocab_size.is_some();
        let source = ExportSource {
            checkpoint,
            scope: &options.scope,
            config: options.config.as_deref(),
            with_side_files: target.has_side_files()
                || is_reshaped
                || has_adapters
                || export_as.is_some(),
            is_for_an_adapter: options.export_as == Some(ExportAs::Adapter),
            translates: export_as.is_some_and(|it| it != ExportAs::Adapter),
        };

        let mut passes: Vec<Box<dyn Pass>> = Vec::new();
        if has_adapters {
            passes.push(Box::new(MergeAdapters {
                paths: &options.merge_lora,
                scales: &options.lora_scales,
                is_cast_later: options.dtype.is_some(),
            }));
        }
        if let Some(path) = &options.tokenizer {
            if !target.has_side_files() && !is_converted {
                let error = Error::invalid("this output has no place for another tokenizer");
                let help = text!("write a folder, or leave out {}", Setting::Tokenizer);
                return Err(error.with_help(help));
            }
            passes.push(Box::new(TakeTokenizer::open(path)?));
        }
        passes.push(Box::new(Filter {
            include: &options.include,
            exclude: &options.exclude,
            excludes_frozen: options.exclude_frozen,
            salvages: options.salvage,
        }));
        passes
            .push(Box::new(Renames { prefixes: &options.strip_prefixes, rules: &options.renames }));
        match export_as {
            Some(ExportAs::Adapter) => {
                passes.push(Box::new(AsAdapter { scale: options.lora_scales.first().copied() }))
            }
            Some(ExportAs::LlamaCpp) => passes.push(Box::new(SavedTextModel)),
            Some(_) => passes.push(Box::new(AsSaved)),
            None => {}
        }
        let source_keys =
            if target.is_for_llama_cpp() { checkpoint.llama_cpp_keys() } else { None };
        if let Some(list) = &options.layers {
            passes.push(Box::new(Layers { list, source_keys }));
        }
        if !is_converted && let Some(rows) = options.vocab_size {
            passes.push(Box::new(VocabSize { rows, source_keys }));
        }
        let is_filtered = !options.include.is_empty() || !options.exclude.is_empty();
        let agree = Agree { is_strict: export_as.is_some(), is_filtered };
        if is_converted {
            let is_typed_later = options.dtype.is_some() || options.quantize.is_some();
            passes.push(Box::new(AsLlamaCpp {
                is_typed_later,
                agree,
                vocab_size: options.vocab_size,
            }));
        } else if target.has_side_files() || export_as.is_some() || options.config.is_some() {
            passes.push(Box::new(agree));
        }
        match export_as {
            Some(ExportAs::Megatron) => passes.push(Box::new(AsMegatron)),
            Some(ExportAs::Torchtitan) => passes.push(Box::new(AsTorchtitan)),
            _ => {}
        }
        match &options.quantize {
            Some(name) if target.is_for_llama_cpp() => passes.push(Box::new(Quantize {
                mix: Mix::named(name)?,
                imatrix: options.imatrix.as_deref(),
                tensor_types: &options.tensor_types,
                source_keys: checkpoint.llama_cpp_keys(),
            })),
            Some(name) => passes.push(Box::new(Compress::new(name, options.dtype)?)),
            None => {}
        }
        passes.extend(target.passes(options.dedup, is_converted));
        Ok(Self { origin, source, passes, target })
    }

    pub fn export(&self, engine: &Engine) -> Result<Export> {
        let location = &self.source.checkpoint.location;
        let mut export = self.origin.read(&self.source, engine)?;
        for pass in &self.passes {
            pass.apply(&mut export, engine).map_err(|error| error.in_file(location))?;
        }
        if self.source.scope.dequantize
            && self.target.dtype.is_none()
            && export.keys.is_empty()
            && !export.items.iter().any(|item| item.is_quantized)
        {
            let message = text!(
                "dequantized weights are written as F32, which is exact; {} halves them",
                Setting::DType.to("bf16")
            );
            export.notes.push(Note::new(message));
        }
        Ok(export)
    }

    pub fn fingerprint(&self) -> Result<Fingerprint> {
        let mut fingerprint = Fingerprint::default();
        self.source.fingerprint(&mut fingerprint)?;
        self.origin.fingerprint(&mut fingerprint)?;
        self.passes.iter().try_for_each(|pass| pass.fingerprint(&mut fingerprint))?;
        self.target.fingerprint(&mut fingerprint);
        Ok(fingerprint)
    }
}

/// What is to load the output. Quantizing implies it.
fn program(options: &ConvertOptions, target: &Target<'_>) -> Option<ExportAs> {
    let implied =
        if target.is_for_llama_cpp() { ExportAs::LlamaCpp } else { ExportAs::HuggingFace };
    options.export_as.or(options.quantize.as_ref().map(|_| implied))
}
