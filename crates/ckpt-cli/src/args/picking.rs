//! The arguments that pick or group tensors by their names.

use ckpt::{Checkpoint, ConvertOptions, Grouping, Matching, Patterns, Scope, Tensors};
use clap::{Args, ValueEnum};

use super::{Decoding, Input};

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
        let misses = self.narrow(&mut tensors)?;
        Ok((tensors, misses))
    }

    /// Keeps what the patterns match, and returns an error for each that matches nothing.
    pub fn narrow(&self, tensors: &mut Tensors) -> ckpt::Result<Vec<ckpt::Error>> {
        tensors.keep(&Patterns::new(&self.patterns, matching(self.regex, Matching::Substring)))
    }
}

/// The tensors that an export is made of.
#[derive(Args)]
pub struct Filter {
    /// Take only the tensors that match: a name, a prefix that ends at a dot, or a glob. Repeatable
    #[arg(long, value_name = "PATTERN")]
    include: Vec<String>,

    /// Leave out the tensors that match. Repeatable
    #[arg(long, value_name = "PATTERN")]
    exclude: Vec<String>,

    /// Read --include and --exclude as regular expressions
    #[arg(long)]
    regex: bool,
}

impl Filter {
    pub fn apply(&self, options: &mut ConvertOptions) {
        let matching = matching(self.regex, Matching::Strict);
        options.include = Patterns::new(&self.include, matching);
        options.exclude = Patterns::new(&self.exclude, matching);
    }
}

/// The groups of `--by`.
#[derive(Clone, Copy, ValueEnum)]
pub enum By {
    /// All the tensors of a layer
    Layer,
    /// The same tensor of all layers
    Kind,
}

impl From<By> for Grouping {
    fn from(by: By) -> Self {
        match by {
            By::Layer => Self::Layer,
            By::Kind => Self::Kind,
        }
    }
}

pub fn matching(regex: bool, otherwise: Matching) -> Matching {
    if regex { Matching::Regex } else { otherwise }
}
