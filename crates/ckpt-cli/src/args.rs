//! The top of the command line, and the arguments that commands share.

use std::ffi::OsString;
use std::num::NonZero;
use std::ops::Deref;
use std::path::{Path, PathBuf};

use ckpt::{
    Checkpoint, Engine, Int8, Matching, OpenOptions, Patterns, Scope, Tensors, View, Weights,
    WritePolicy,
};
use clap::{Args, CommandFactory, Parser, ValueEnum, ValueHint};

use crate::commands::Command;

const EXAMPLES: &str = "\
Examples:
  ckpt model.safetensors                  What is this? (short for `ckpt info`)
  ckpt hf://openai-community/gpt2         The same on the Hub, with no download
  ckpt ls model.gguf attn_q               List some tensors
  ckpt tree checkpoint.pt                 See everything that it holds
  ckpt get run/ global_steps              Read one value
  ckpt stats model/ --sort max            Look for trouble in the numbers
  ckpt check run/                         Is it whole and safe? Which step is?
  ckpt diff model/ model.gguf             What did quantizing cost?
  ckpt report run/ -o run.html            A page with pictures
  ckpt set run/ global_steps=900 -o new/  Change it
  ckpt prune run/ --keep best,last        Free the space of old saves
  ckpt convert run/ model/ --dtype bf16   Export a DeepSpeed run

Exit codes: 0 fine; 1 a difference, a failed check or a pattern that matches nothing; 2 trouble.";

/// Open any model checkpoint, see what is inside, check it, edit it and convert it. Nothing from a file ever runs.
#[derive(Parser)]
#[command(name = "ckpt", version, after_help = EXAMPLES, max_term_width = 100, arg_required_else_help = true)]
#[command(override_usage = "ckpt <PATH>\n       ckpt <COMMAND> [OPTIONS]")]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,

    /// Print the result as JSON
    #[arg(long, global = true, help_heading = "Output")]
    pub json: bool,

    /// Print no notes and no progress; warnings and errors still show
    #[arg(short, long, global = true, help_heading = "Output")]
    pub quiet: bool,

    /// Report the requests and bytes that crossed the network
    #[arg(short, long, global = true, help_heading = "Output")]
    pub verbose: bool,
}

impl Cli {
    /// Parses the arguments, taking `ckpt PATH` for `ckpt info PATH`.
    pub fn from_args(args: Vec<OsString>) -> Result<Self, clap::Error> {
        Self::try_parse_from(&args).or_else(|error| {
            let command = Self::command();
            let words = args.get(1..).unwrap_or_default();
            let names_a_command =
                words.iter().any(|word| word == "help" || command.find_subcommand(word).is_some());
            if !error.use_stderr() || words.is_empty() || names_a_command {
                return Err(error);
            }
            let as_info = Self::try_parse_from([&args[..1], &["info".into()], words].concat());
            // `ckpt lss model.pt` is a mistyped command, and not a path with something after it.
            as_info.map_err(|as_info| if is_a_path(Path::new(&words[0])) { as_info } else { error })
        })
    }
}

fn is_a_path(word: &Path) -> bool {
    word.exists() || word.to_string_lossy().contains("://")
}

/// What to open, and which of its tensors to look at.
#[derive(Args)]
pub struct Input {
    /// A file, an index or a folder, by its path or its URL (hf://, https://, s3://, gs://, az://)
    #[arg(value_hint = ValueHint::AnyPath)]
    pub path: PathBuf,

    #[command(flatten)]
    reading: Reading,
}

/// How to open a checkpoint, and which of its tensors to look at.
#[derive(Args)]
pub struct Reading {
    /// Which tensors to look at [default: model; for tree, stored]
    #[arg(long, value_enum, ignore_case = true, help_heading = "Input")]
    view: Option<ViewName>,

    /// Take this subtree as the whole, such as `ema`
    #[arg(long, value_name = "KEY", help_heading = "Input")]
    root: Option<String>,

    /// Of a DeepSpeed run, which copy of the weights to take [default: master, under ZeRO]
    #[arg(long, value_enum, ignore_case = true, help_heading = "Input")]
    weights: Option<WeightsName>,

    #[command(flatten)]
    opening: Opening,
}

/// How to open it, whichever tensors are wanted.
#[derive(Args)]
pub struct Opening {
    /// In a folder, the variant of the weights to open, such as `fp16`
    #[arg(long, value_name = "NAME", help_heading = "Input")]
    variant: Option<String>,

    /// In a run's folder, the save to open [default: the one that training resumes from; for
    /// check and report, each]
    #[arg(long, help_heading = "Input")]
    tag: Option<String>,

    /// JSON from patterns to how tensor-parallel pieces merge: an axis, "replicated", "summed",
    /// "first", or {"axis": A, "parts": N}
    #[arg(long, value_name = "FILE", help_heading = "Input")]
    merge_rules: Option<PathBuf>,

    /// Threads to read with [default: one for each core, up to 8]
    #[arg(long, value_name = "N", help_heading = "Input")]
    threads: Option<NonZero<usize>>,
}

impl Opening {
    pub fn engine(&self) -> Engine {
        engine(self.threads)
    }

    pub fn options(&self) -> OpenOptions {
        let mut options = OpenOptions::default();
        options.variant = self.variant.clone();
        options.tag = self.tag.clone();
        options.merge_rules = self.merge_rules.clone();
        options.engine = self.engine();
        options
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum ViewName {
    /// The state dict: shards joined, ranks reassembled
    Model,
    /// Optimizer state, in the shape of each parameter
    Optimizer,
    /// Every tensor in the files
    Stored,
}

#[derive(Clone, Copy, ValueEnum)]
enum WeightsName {
    /// The optimizer's fp32 master weights
    Master,
    /// The stored 16-bit copy, which needs no optimizer files
    Half,
}

impl Input {
    pub fn open(&self) -> ckpt::Result<Checkpoint> {
        self.options().open(&self.path)
    }
}

impl Deref for Input {
    type Target = Reading;

    fn deref(&self) -> &Reading {
        &self.reading
    }
}

impl Reading {
    pub fn engine(&self) -> Engine {
        self.opening.engine()
    }

    pub fn options(&self) -> OpenOptions {
        let mut options = self.opening.options();
        options.weights = self.weights.map(|name| match name {
            WeightsName::Master => Weights::Master,
            WeightsName::Half => Weights::Half,
        });
        options
    }

    /// Whether the path alone says what to open.
    pub fn is_unqualified(&self) -> bool {
        let Opening { variant, tag, merge_rules, .. } = &self.opening;
        variant.is_none() && tag.is_none() && merge_rules.is_none() && self.weights.is_none()
    }

    pub fn scope(&self) -> Scope {
        self.scope_or(View::Model)
    }

    pub fn scope_or(&self, default: View) -> Scope {
        let mut scope = Scope::from(match self.view {
            Some(ViewName::Model) => View::Model,
            Some(ViewName::Optimizer) => View::Optimizer,
            Some(ViewName::Stored) => View::Stored,
            None => default,
        });
        scope.root = self.root.clone();
        scope
    }
}

/// The flags of every command that can read quantized weights as numbers.
#[derive(Args)]
pub struct Decoding {
    /// Read quantized weights (FP8, int8, GPTQ, AWQ, bitsandbytes, …) as the numbers they stand for
    #[arg(long, help_heading = "Input")]
    dequantize: bool,

    /// What I8 weights are; implies --dequantize [default: as the config or their values say]
    #[arg(long, value_enum, ignore_case = true, value_name = "KIND", help_heading = "Input")]
    int8_as: Option<Int8Name>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Int8Name {
    /// Integers
    Int8,
    /// The bits of FP8 E4M3 floats
    Fp8,
}

impl Decoding {
    pub fn scope(&self, input: &Reading) -> Scope {
        let mut scope = input.scope();
        scope.int8_as = self.int8_as.map(|name| match name {
            Int8Name::Int8 => Int8::Integer,
            Int8Name::Fp8 => Int8::Fp8,
        });
        scope.dequantize = self.dequantize || scope.int8_as.is_some();
        scope
    }
}

/// The tensors that a listing is of.
#[derive(Args)]
pub struct Selection {
    #[command(flatten)]
    pub input: Input,

    #[command(flatten)]
    decoding: Decoding,

    /// Only the tensors that match: a name, any part of one, or a glob
    #[arg(value_name = "PATTERN")]
    patterns: Vec<String>,

    /// Read the patterns as regular expressions
    #[arg(long)]
    regex: bool,
}

impl Selection {
    pub fn scope(&self) -> Scope {
        self.decoding.scope(&self.input)
    }

    /// With an error for each pattern that matches nothing.
    pub fn of(&self, checkpoint: &Checkpoint) -> ckpt::Result<(Tensors, Vec<ckpt::Error>)> {
        let mut tensors = checkpoint.tensors(self.scope())?;
        let patterns = Patterns::new(&self.patterns, matching(self.regex, Matching::Substring));
        let misses = tensors.keep(&patterns)?;
        Ok((tensors, misses))
    }
}

/// The flags of every command that writes files.
#[derive(Args)]
pub struct Writing {
    /// Replace files that exist, once the new ones are safely on disk
    #[arg(short, long, help_heading = "Output")]
    force: bool,

    /// Wait until new files are on disk too
    #[arg(long, help_heading = "Output")]
    sync: bool,
}

impl Writing {
    pub fn policy(&self) -> WritePolicy {
        let mut policy = WritePolicy::default();
        (policy.force, policy.sync) = (self.force, self.sync);
        policy
    }
}

pub fn engine(threads: Option<NonZero<usize>>) -> Engine {
    threads.into_iter().fold(Engine::default(), Engine::threads)
}

pub fn matching(regex: bool, otherwise: Matching) -> Matching {
    if regex { Matching::Regex } else { otherwise }
}
