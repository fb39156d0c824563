//! The arguments that say what to open, and how.

use std::num::NonZero;
use std::ops::Deref;
use std::path::PathBuf;

use ckpt::{Checkpoint, Engine, Int8, OpenOptions, Scope, View, Weights};
use clap::{Args, ValueEnum, ValueHint};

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

    /// The save to open in a distributed, Orbax or TensorFlow run [default: the one that training
    /// resumes from; for check and report, each]
    #[arg(long, help_heading = "Input")]
    tag: Option<String>,

    /// JSON from patterns to how tensor-parallel pieces merge: an axis, "replicated", "summed",
    /// "first", or {"axis": A, "parts": N}
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath, help_heading = "Input")]
    merge_rules: Option<PathBuf>,

    #[command(flatten)]
    threads: Threads,
}

/// The flag of every command that reads tensors.
#[derive(Args)]
pub struct Threads {
    /// Threads to read with [default: one for each core, up to 8]
    #[arg(long, value_name = "N", help_heading = "Input")]
    threads: Option<NonZero<usize>>,
}

impl Threads {
    pub fn engine(&self) -> Engine {
        match self.threads {
            Some(threads) => Engine::default().threads(threads),
            None => Engine::default(),
        }
    }
}

impl Opening {
    pub fn engine(&self) -> Engine {
        self.threads.engine()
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

    /// For a command that shows no list of values in full, such as a vocabulary.
    pub fn open_for_a_glance(&self) -> ckpt::Result<Checkpoint> {
        let mut options = self.options();
        options.packs_lists = true;
        options.open(&self.path)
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
    /// Read quantized weights (FP8, int8, GPTQ, AWQ and more) as the numbers they stand for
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
