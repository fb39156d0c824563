//! Options of a conversion that contradict each other, or the program that is to load the output.

use ckpt_numeric::DType;

use super::{ConvertOptions, ExportAs};
use crate::error::{Error, Result};
use crate::export::Target;
use crate::export::passes::is_computed_with;
use crate::wording::{Setting, Text, text};

pub fn require_none(
    options: &ConvertOptions,
    program: Option<ExportAs>,
    target: &Target<'_>,
) -> Result<()> {
    match program {
        Some(ExportAs::LlamaCpp) => for_llama_cpp(options, target)?,
        _ if options.quantize.is_some() => for_a_quantized_folder(options, program, target)?,
        // llama.cpp has no use for F64, but a GGUF that only holds tensors may have it.
        _ if target.is_for_llama_cpp() && options.dtype != Some(DType::F64) => {
            require_computable(options.dtype, "llama.cpp")?;
        }
        _ => {}
    }
    let has_a_mix = program == Some(ExportAs::LlamaCpp) && options.quantize.is_some();
    if !has_a_mix && (options.imatrix.is_some() || !options.tensor_types.is_empty()) {
        return refuse(
            text!(
                "there is no mix for {} or {} to apply to",
                Setting::Imatrix,
                Setting::TensorType
            ),
            text!("name one with {}, and write a .gguf file", Setting::Quantize),
        );
    }
    match program {
        Some(ExportAs::HuggingFace) => for_hugging_face(options, target)?,
        Some(ExportAs::Adapter) => for_peft(options, target)?,
        _ => {}
    }
    of_lora_scales(options)
}

fn for_llama_cpp(options: &ConvertOptions, target: &Target<'_>) -> Result<()> {
    if !target.is_for_llama_cpp() {
        return refuse("llama.cpp loads only a GGUF", "name a .gguf file");
    }
    if options.quantize.is_some() && options.dtype.is_some() {
        return refuse(
            "the mix gives each tensor its type",
            text!("leave out {}; {} sets exceptions", Setting::DType, Setting::TensorType),
        );
    }
    require_computable(options.dtype, "llama.cpp")
}

fn for_a_quantized_folder(
    options: &ConvertOptions,
    program: Option<ExportAs>,
    target: &Target<'_>,
) -> Result<()> {
    if program != Some(ExportAs::HuggingFace) {
        return refuse(
            "only a model for llama.cpp or for transformers can be quantized",
            text!("leave out {} or {}", Setting::As, Setting::Quantize),
        );
    }
    if !target.has_side_files() && !target.is_for_llama_cpp() {
        return refuse(
            "quantized weights do not load without the config that describes them",
            "write a whole folder, or a .gguf file",
        );
    }
    require_computable(options.dtype, "a quantized model")
}

fn for_hugging_face(options: &ConvertOptions, target: &Target<'_>) -> Result<()> {
    if !target.is_for_hugging_face() {
        return refuse(
            "Hugging Face's libraries do not load this format",
            text!("write safetensors or PyTorch, or leave out {}", Setting::As),
        );
    }
    if options.dedup {
        return refuse(
            text!("Hugging Face's libraries would miss the names that {} drops", Setting::Dedup),
            text!("leave it out; {} stores a tied weight once", Setting::As.to("hf")),
        );
    }
    Ok(())
}

fn for_peft(options: &ConvertOptions, target: &Target<'_>) -> Result<()> {
    for_hugging_face(options, target)?;
    if target.file.is_some() {
        return refuse("PEFT loads an adapter from a folder, with its config", "name a folder");
    }
    if !options.merge_lora.is_empty() {
        return refuse(
            "an adapter that has been merged is no adapter any more",
            text!("leave out {} or {}", Setting::MergeLora, Setting::As.to("adapter")),
        );
    }
    Ok(())
}

fn of_lora_scales(options: &ConvertOptions) -> Result<()> {
    let has_an_adapter =
        !options.merge_lora.is_empty() || options.export_as == Some(ExportAs::Adapter);
    if !has_an_adapter && !options.lora_scales.is_empty() {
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

fn require_computable(dtype: Option<DType>, program: &str) -> Result<()> {
    match dtype {
        Some(dtype) if !is_computed_with(dtype) => refuse(
            format!("{program} does not compute with {dtype}"),
            text!("use {}", Setting::DType.to("bf16")),
        ),
        _ => Ok(()),
    }
}

fn refuse(message: impl Into<Text>, help: impl Into<Text>) -> Result<()> {
    Err(Error::invalid(message).with_help(help))
}
