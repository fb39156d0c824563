use std::path::{Path, PathBuf};

use bytesize::ByteSize;
use ckpt::{
    Checkpoint, Conversion, ConvertOptions, DType, Engine, ExportAs, Format, Matching, Part,
    Patterns, Rename, Written,
};
use clap::{Args, ValueEnum, ValueHint};

use crate::args::{Decoding, Input, Writing, matching};
use crate::cluster::{Cluster, Host};
use crate::console::Console;
use crate::progress;
use crate::render::style;
use crate::render::table::{self, Column};
use crate::render::units::{counted, size};

/// Export as safetensors, PyTorch, GGUF or .npz: one file, or a folder that transformers loads
///
/// A folder gets Hugging Face's file names and index, and the source's config and tokenizer
/// files. Tensors are filtered by their names in the source, then renamed, then cast. The output
/// appears only when it is complete, so Ctrl-C leaves nothing behind.
#[derive(Args)]
#[command(mut_arg("path", |path| path.value_name("SRC").index(1)), after_help = "\
Examples:
  ckpt convert pytorch_model.bin model.safetensors
  ckpt convert run/ model/ --dtype bf16 --max-shard-size 2GB
  ckpt convert last.ckpt ema.safetensors --root ema --strip-prefix module
  ckpt convert model/ trunk.safetensors --exclude lm_head --rename 'layers\\.(\\d+)=>h.$1'
  ckpt convert model.gguf parts/model.gguf --max-shard-size 40GB
  ckpt convert gptq/ plain/ --dequantize --dtype bf16 --merge-lora adapter/
  ckpt convert state_dict.pt model/ --as hf --config base/
  ckpt convert vision-language/ text/ --root language_model
  ckpt convert run/ model.gguf --merge-lora adapter/ --quantize Q4_K_M
  ckpt convert model/ shallow/ --layers 0..19,31
  ckpt convert run/ adapter/ --as adapter
  ckpt convert reward/ out/ --dedup --dry-run")]
pub struct Convert {
    #[command(flatten)]
    input: Input,

    #[command(flatten)]
    decoding: Decoding,

    /// A .safetensors, .bin, .pt, .pth, .gguf or .npz file, or a folder
    #[arg(index = 2, value_name = "DST", value_hint = ValueHint::AnyPath)]
    destination: PathBuf,

    #[command(flatten)]
    exporting: Exporting,

    /// Export the intact tensors of a truncated or corrupt checkpoint, and list those that are lost
    #[arg(long)]
    salvage: bool,
}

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
    #[arg(long, value_name = "PATTERN=TYPE", value_parser = tensor_type, help_heading = "Quantizing")]
    tensor_type: Vec<(String, DType)>,

    /// Cast F64, F32, F16 and BF16 tensors to one of those or to an FP8 type, rounding to nearest even
    #[arg(long, value_parser = dtype)]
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

    /// Keep only the tensors that match: a name, a prefix that ends at a dot, or a glob. Repeatable
    #[arg(long, value_name = "PATTERN")]
    include: Vec<String>,

    /// Leave out the tensors that match. Repeatable
    #[arg(long, value_name = "PATTERN")]
    exclude: Vec<String>,

    /// Read --include and --exclude as regular expressions
    #[arg(long)]
    regex: bool,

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
    #[arg(long, value_name = "SIZE", value_parser = shard_size, help_heading = "Output")]
    max_shard_size: Option<u64>,

    #[command(flatten)]
    pub delivery: Delivery,
}

/// By whom the files are written, and whether at all.
#[derive(Args)]
pub struct Delivery {
    /// Keep each shard once it is finished, and skip those that an earlier run with --resume finished
    #[arg(long, help_heading = "Large jobs")]
    resume: bool,

    /// Write share I of N of the shards, with I from 0 or from 1; implies --resume
    #[arg(long, value_name = "I/N", help_heading = "Large jobs")]
    part: Option<Part>,

    #[command(flatten)]
    cluster: Cluster,

    /// List what would be written, and write nothing
    #[arg(short = 'n', long, help_heading = "Output")]
    pub dry_run: bool,

    #[command(flatten)]
    writing: Writing,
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

pub fn dtype(name: &str) -> Result<DType, &'static str> {
    DType::parse(name).filter(|dtype| ckpt_numeric::can_cast_to(*dtype)).ok_or(
        "the choices are F64, F32, F16, BF16, F8_E4M3, F8_E5M2 and their FNUZ forms, or torch's names for them",
    )
}

fn tensor_type(text: &str) -> Result<(String, DType), &'static str> {
    let typed = text
        .rsplit_once('=')
        .and_then(|(pattern, name)| Some((pattern.to_owned(), DType::parse(name)?)));
    typed.ok_or("it is written as attn_v=Q6_K")
}

pub fn shard_size(text: &str) -> Result<u64, &'static str> {
    // A bare `5` is far likelier to be meant as gigabytes than as bytes.
    let least = if text.ends_with(|c: char| c.is_ascii_digit()) { 100 } else { 1 };
    text.parse()
        .ok()
        .map(|ByteSize(bytes)| bytes)
        .filter(|&bytes| bytes >= least)
        .ok_or("a size is written as 5GB, 500MB or 2GiB")
}

impl Convert {
    pub fn run(self, console: &mut Console, host: &Host) -> anyhow::Result<()> {
        let checkpoint = self.open()?;
        let delivery = &self.exporting.delivery;
        let engine = delivery.engine(self.input.engine(), host)?;
        export(console, &checkpoint, &self.destination, &self.options(), engine, delivery.dry_run)
    }

    pub fn call(&self, engine: &Engine) -> ckpt::Result<()> {
        self.open()?.convert(&self.destination, &self.options(), engine).map(drop)
    }

    fn open(&self) -> ckpt::Result<Checkpoint> {
        let mut opening = self.input.options();
        opening.salvage = self.salvage;
        opening.open(&self.input.path)
    }

    fn options(&self) -> ConvertOptions {
        let mut options = self.exporting.options();
        options.scope = self.decoding.scope(&self.input);
        options.salvage = self.salvage;
        options
    }
}

impl Delivery {
    pub fn engine(&self, engine: Engine, host: &Host) -> anyhow::Result<Engine> {
        match self.cluster.is_used() {
            // Nothing needs clearing away, so Ctrl-C can end the wait for the workers at once.
            true => self.cluster.engine(engine, host, 0),
            false => Ok(progress::interruptible(engine)?),
        }
    }

    pub fn options(&self) -> ConvertOptions {
        let mut options = ConvertOptions::default();
        options.resume = self.resume;
        options.part = self.part;
        options.dry_run = self.dry_run;
        options.policy = self.writing.policy();
        options
    }
}

impl Exporting {
    pub fn options(&self) -> ConvertOptions {
        let matching = matching(self.regex, Matching::Strict);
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
        options.include = Patterns::new(&self.include, matching);
        options.exclude = Patterns::new(&self.exclude, matching);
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

/// Converts with a progress bar, and says what was written.
pub fn export(
    console: &mut Console,
    checkpoint: &Checkpoint,
    to: &Path,
    options: &ConvertOptions,
    engine: Engine,
    lists_tensors: bool,
) -> anyhow::Result<()> {
    let conversion =
        progress::with_bar(engine, console, |engine| checkpoint.convert(to, options, engine))?;
    Ok(report(console, &conversion, verb(options.dry_run), lists_tensors)?)
}

pub fn verb(is_a_dry_run: bool) -> &'static str {
    if is_a_dry_run { "would write" } else { "wrote" }
}

pub fn report(
    console: &mut Console,
    conversion: &Conversion,
    verb: &str,
    lists_tensors: bool,
) -> std::io::Result<()> {
    if console.json {
        console.print_json(conversion)?;
    } else {
        let mut rows = Vec::new();
        for Written { path, bytes, tensors, .. } in &conversion.files {
            let contents =
                if tensors.is_empty() { String::new() } else { counted(tensors.len(), "tensor") };
            rows.push([format!("{verb} {path}"), size(*bytes), contents]);
            let listed = tensors.iter().filter(|_| lists_tensors);
            rows.extend(listed.map(|entry| {
                [
                    format!("  {}", entry.name),
                    size(entry.tensor.byte_len()),
                    entry.tensor.to_string(),
                ]
            }));
        }
        table::print(
            console,
            [Column::Left(style::PLAIN), Column::Right(style::PLAIN), Column::Left(style::TENSOR)],
            &rows,
        )?;
    }
    console.notes(&conversion.notes);
    Ok(())
}
