//! The arguments that `convert` and `merge` share.

use std::path::PathBuf;

use ckpt::{ConvertOptions, DType, ExportAs, Format, Rename};
use clap::{Args, ValueEnum, ValueHint};

use super::{Delivery, Filter, parse};

/// What is done to a model on its way out.
#[derive(Args)]
pub struct Exporting {
    /// Write what this library would have saved, and refuse what it would not load
    #[arg(long = "as", value_enum, ignore_case = true, value_name = "LIBRARY")]
    export_as: Option<Library>,

    /// Take this config.json, or this folder's config and tokenizer, in place of the source's
    #[arg(long, value_name = "PATH", value_hint = ValueHint::AnyPath)]
    config: Option<PathBuf>,

    /// Take this folder's tokenizer, or this tokenizer.json or tokenizer.model, in place of the source's
    #[arg(long, value_name = "PATH", value_hint = ValueHint::AnyPath)]
    tokenizer: Option<PathBuf>,

    /// For a GGUF, one of llama-quantize's mixes, such as Q4_K_M. For a folder, fp8, fp8-block, int8, int4, nvfp4 or mxfp4
    #[arg(long, value_name = "NAME", help_heading = "Quantizing")]
    quantize: Option<String>,

    /// Weigh each column by this importance matrix, from llama-imatrix
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath, help_heading = "Quantizing")]
    imatrix: Option<PathBuf>,

    /// Give this type to the tensors whose GGUF names match a regular expression. Repeatable
    #[arg(long, value_name = "PATTERN=TYPE", value_parser = parse::tensor_type, help_heading = "Quantizing")]
    tensor_type: Vec<(String, DType)>,

    /// Cast F64, F32, F16 and BF16 tensors to one of those or to an FP8 type, rounding to nearest even
    #[arg(long, value_parser = parse::float_dtype)]
    dtype: Option<DType>,

    /// Fold a LoRA adapter into the weights. Repeatable
    #[arg(long, value_name = "ADAPTER", value_hint = ValueHint::AnyPath)]
    merge_lora: Vec<PathBuf>,

    /// Multiply the adapters' updates by this. Give it once, or once for each adapter
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    lora_scale: Vec<f64>,

    /// Keep these layers, in this order, such as 0..3,7. A range includes both ends
    #[arg(long, value_name = "LIST")]
    layers: Option<String>,

    /// Trim the embedding and the head to N rows, or grow them with rows that are the mean
    #[arg(long, value_name = "N")]
    vocab_size: Option<u64>,

    #[command(flatten)]
    filter: Filter,

    /// Take this off the front of the names that have it. Repeatable
    #[arg(long, value_name = "PREFIX")]
    strip_prefix: Vec<String>,

    /// Replace matches in names; $1 is the first group. Repeatable
    #[arg(long, value_name = "REGEX=>TEXT")]
    rename: Vec<Rename>,

    /// Store equal tensors once. From safetensors, only ckpt restores their other names
    #[arg(long)]
    dedup: bool,

    /// The format [default: by the file's extension; for a folder, safetensors]
    #[arg(long, value_enum, ignore_case = true, help_heading = "Output")]
    format: Option<FormatName>,

    /// The largest shard of a folder or part of a GGUF, such as 2GiB [default: 5GB; a GGUF stays whole]
    #[arg(long, value_name = "SIZE", value_parser = parse::shard_size, help_heading = "Output")]
    max_shard_size: Option<u64>,

    #[command(flatten)]
    pub delivery: Delivery,
}

#[derive(Clone, Copy, ValueEnum)]
enum Library {
    /// A model as transformers saves it: no wrappers' prefixes, experts apart, a tied weight once
    Hf,
    /// Only the LoRA in an adapted model's state dict, as PEFT saves it
    Adapter,
    /// A GGUF that llama.cpp runs, with the model's settings and tokenizer
    #[value(name = "llama.cpp")]
    LlamaCpp,
    /// A run that Megatron starts training from, at any parallelism
    Megatron,
    /// A distributed checkpoint that torchtitan starts training from
    Torchtitan,
}

#[derive(Clone, Copy, ValueEnum)]
enum FormatName {
    Safetensors,
    Pytorch,
    Gguf,
    Npz,
    Dcp,
}

impl Exporting {
    pub fn options(&self) -> ConvertOptions {
        let mut options = self.delivery.options();
        options.config = self.config.clone();
        options.tokenizer = self.tokenizer.clone();
        options.merge_lora = self.merge_lora.clone();
        options.lora_scales = self.lora_scale.clone();
        options.layers = self.layers.clone();
        options.vocab_size = self.vocab_size;
        options.export_as = self.export_as.map(|library| match library {
            Library::Hf => ExportAs::HuggingFace,
            Library::Adapter => ExportAs::Adapter,
            Library::LlamaCpp => ExportAs::LlamaCpp,
            Library::Megatron => ExportAs::Megatron,
            Library::Torchtitan => ExportAs::Torchtitan,
        });
        options.quantize = self.quantize.clone();
        options.imatrix = self.imatrix.clone();
        options.tensor_types = self.tensor_type.clone();
        self.filter.apply(&mut options);
        options.strip_prefixes = self.strip_prefix.clone();
        options.renames = self.rename.clone();
        options.dedup = self.dedup;
        options.dtype = self.dtype;
        options.format = self.format.map(|name| match name {
            FormatName::Safetensors => Format::Safetensors,
            FormatName::Pytorch => Format::PyTorch,
            FormatName::Gguf => Format::Gguf,
            FormatName::Npz => Format::Npz,
            FormatName::Dcp => Format::Dcp,
        });
        options.max_shard_size = self.max_shard_size;
        options
    }
}
