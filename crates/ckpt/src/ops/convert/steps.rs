//! The source, passes and target that a conversion's options stand for.

use ckpt_numeric::DType;

use super::destination::Destination;
use super::{ConvertOptions, ExportAs};
use crate::arch::llama_cpp::Mix;
use crate::engine::Engine;
use crate::error::{Error, Note, Result};
use crate::export::passes::{
    Agree, AsAdapter, AsLlamaCpp, AsMegatron, AsSaved, AsTorchtitan, Compress, Filter, Layers,
    Quantize, Renames, SavedTextModel, TakeTokenizer, TrimConverted, VocabSize,
};
use crate::export::{Export, Fingerprint, MergeAdapters, Origin, Pass, Source, Target};
use crate::wording::{Setting, Text, text};

pub struct Steps<'a> {
    origin: &'a dyn Origin,
    source: Source<'a>,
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
        require_consistent(options, &target)?;
        let export_as = match program(options, &target) {
            Some(ExportAs::LlamaCpp) if checkpoint.llama_cpp_keys().is_some() => None,
            asked => asked,
        };
        let is_converted = export_as == Some(ExportAs::LlamaCpp);
        let has_adapters = !options.merge_lora.is_empty();
        let is_reshaped = options.layers.is_some() || options.vocab_size.is_some();
        let source = Source {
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
            passes.push(Box::new(TakeTokenizer(path)));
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
        let source_keys = checkpoint.llama_cpp_keys().filter(|_| target.is_for_llama_cpp());
        if let Some(list) = &options.layers {
            passes.push(Box::new(Layers { list, source_keys }));
        }
        if let Some(rows) = options.vocab_size {
            passes.push(Box::new(VocabSize { rows, source_keys, only_grows: is_converted }));
        }
        let is_filtered = !options.include.is_empty() || !options.exclude.is_empty();
        let agree = Agree { is_strict: export_as.is_some(), is_filtered };
        if is_converted {
            let is_typed_later = options.dtype.is_some() || options.quantize.is_some();
            passes.push(Box::new(AsLlamaCpp { is_typed_later, agree }));
            if let Some(rows) = options.vocab_size {
                passes.push(Box::new(TrimConverted { rows }));
            }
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
            && export.keys.iter().next().is_none()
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

fn require_consistent(options: &ConvertOptions, target: &Target<'_>) -> Result<()> {
    fn refuse(message: impl Into<Text>, help: impl Into<Text>) -> Result<()> {
        Err(Error::invalid(message).with_help(help))
    }

    let is_an_adapter = options.export_as == Some(ExportAs::Adapter);
    let program = program(options, target);
    let is_for_llama_cpp = program == Some(ExportAs::LlamaCpp);
    let is_mixed = options.quantize.is_some() && is_for_llama_cpp;
    let is_served = options.quantize.is_some() && !is_for_llama_cpp;
    let is_for_hugging_face = is_an_adapter || program == Some(ExportAs::HuggingFace);
    let is_computed_with = |dtype| matches!(dtype, DType::F32 | DType::F16 | DType::BF16);
    if is_for_llama_cpp && !target.is_for_llama_cpp() {
        return refuse("llama.cpp loads only a GGUF", "name a .gguf file");
    } else if is_served && program != Some(ExportAs::HuggingFace) {
        return refuse(
            "only a model for llama.cpp or for transformers can be quantized",
            text!("leave out {} or {}", Setting::As, Setting::Quantize),
        );
    } else if is_served && !target.has_side_files() && !target.is_for_llama_cpp() {
        return refuse(
            "quantized weights do not load without the config that describes them",
            "write a whole folder, or a .gguf file",
        );
    } else if is_mixed && options.dtype.is_some() {
        return refuse(
            "the mix gives each tensor its type",
            text!("leave out {}; {} sets exceptions", Setting::DType, Setting::TensorType),
        );
    } else if let Some(dtype) = options.dtype.filter(|dtype| !is_computed_with(*dtype))
        && (is_for_llama_cpp || is_served || target.is_for_llama_cpp() && dtype != DType::F64)
    {
        let program = if is_served { "a quantized model" } else { "llama.cpp" };
        return refuse(
            format!("{program} does not compute with {dtype}"),
            text!("use {}", Setting::DType.to("bf16")),
        );
    } else if !is_mixed && (options.imatrix.is_some() || !options.tensor_types.is_empty()) {
        return refuse(
            text!(
                "there is no mix for {} or {} to apply to",
                Setting::Imatrix,
                Setting::TensorType
            ),
            text!("name one with {}, and write a .gguf file", Setting::Quantize),
        );
    } else if is_for_hugging_face && !target.is_for_hugging_face() {
        return refuse(
            "Hugging Face's libraries do not load this format",
            text!("write safetensors or PyTorch, or leave out {}", Setting::As),
        );
    } else if is_for_hugging_face && options.dedup {
        return refuse(
            text!("Hugging Face's libraries would miss the names that {} drops", Setting::Dedup),
            text!("leave it out; {} stores a tied weight once", Setting::As.to("hf")),
        );
    } else if is_an_adapter && target.file.is_some() {
        return refuse("PEFT loads an adapter from a folder, with its config", "name a folder");
    } else if is_an_adapter && !options.merge_lora.is_empty() {
        return refuse(
            "an adapter that has been merged is no adapter any more",
            text!("leave out {} or {}", Setting::MergeLora, Setting::As.to("adapter")),
        );
    } else if !options.lora_scales.is_empty() && options.merge_lora.is_empty() && !is_an_adapter {
        return refuse(
            text!("there is no adapter for {} to scale", Setting::LoraScale),
            text!("name one with {}", Setting::MergeLora),
        );
    }
    match options.lora_scales.iter().find(|scale| !scale.is_finite()) {
        Some(scale) => {
            refuse(format!("{scale} is no scale"), text!("{} takes a number", Setting::LoraScale))
        }
        None => Ok(()),
    }
}
