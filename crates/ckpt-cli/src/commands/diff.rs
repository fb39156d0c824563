use std::path::{Path, PathBuf};

use ckpt::{Checkpoint, Diff, DiffOptions, ErrorKind, Matching, Note, Patterns, Rename, Transpose};
use clap::{Args, ValueHint};

use crate::args::{By, Decoding, Input, matching, parse};
use crate::console::Console;
use crate::progress;
use crate::render::diff;
use crate::sides::{open_both, open_suited};

/// Names and plain values beyond this many are counted, unless all are asked for.
const MAX_LISTED: usize = 20;

/// Compare checkpoints: names, shapes, values and metadata
///
/// They may be of any formats and layouts. The first is the reference for relative figures. A GGUF,
/// or a training framework's save, is compared under Hugging Face's names. With more than two, each
/// gets a row of its size and its error. The exit code is 0 if they are the same, and 1 if they differ.
#[derive(Args)]
#[command(mut_arg("path", |path| path.index(1).value_name("A").help("The first checkpoint")), after_help = "\
Examples:
  ckpt diff run/ export/
  ckpt diff run/global_step1000 run/global_step2000
  ckpt diff model/ model.Q4_K_M.gguf          The error of each tensor
  ckpt diff model/ *.gguf                     Size against error
  ckpt diff base/ tuned/ --by layer
  ckpt diff base/ tuned/ --same               What was frozen?
  ckpt diff model/ gptq/ --dequantize
  ckpt diff model.pt flax.msgpack --rename 'kernel$=>weight' --transpose kernel
  ckpt diff a.pt b.safetensors --rename '^module\\.=>' --rtol 1e-2")]
pub struct DiffCommand {
    #[command(flatten)]
    input: Input,

    /// The second
    #[arg(index = 2, value_name = "B", value_hint = ValueHint::AnyPath)]
    other: PathBuf,

    #[command(flatten)]
    decoding: Decoding,

    /// Compare only the tensors that match: a name, a prefix that ends at a dot, or a glob.
    /// A path that matches no tensor is a further checkpoint
    #[arg(index = 3, value_name = "PATTERN")]
    patterns: Vec<String>,

    /// Read the patterns as regular expressions
    #[arg(long)]
    regex: bool,

    /// Take values as the same if |a - b| <= ATOL + RTOL * |a|. Dtypes may then differ
    #[arg(long, default_value_t = 0.0, value_parser = parse::tolerance)]
    atol: f64,

    /// The relative part of that tolerance
    #[arg(long, default_value_t = 0.0, value_parser = parse::tolerance)]
    rtol: f64,

    /// Compare only what the headers say, and read no tensor
    #[arg(long, visible_alias = "quick")]
    structure: bool,

    /// Pair up tensors whose names differ; it goes to the side where it pairs the most. Repeatable
    #[arg(long, value_name = "REGEX=>TEXT")]
    rename: Vec<Rename>,

    /// Take these kernels, [..., in, out] in Keras and Flax, as PyTorch's [out, in, ...]; or with their axes
    /// in a given order, as in 'depthwise=>2,3,0,1'. Repeatable
    #[arg(long, value_name = "REGEX[=>AXES]")]
    transpose: Vec<Transpose>,

    /// Compare only tensors, and no plain values or configs
    #[arg(long)]
    no_metadata: bool,

    /// Sum the differences up in groups
    #[arg(long, value_enum, ignore_case = true, value_name = "GROUP", help_heading = "Output")]
    by: Option<By>,

    /// List the tensors whose values are the same, in place of those that differ
    #[arg(long, conflicts_with = "structure", help_heading = "Output")]
    same: bool,

    /// List every name and value that differs, however many there are
    #[arg(long, help_heading = "Output")]
    all: bool,
}

impl DiffCommand {
    pub fn run(self, console: &mut Console) -> anyhow::Result<()> {
        let mut options = DiffOptions::default();
        options.scope = self.decoding.scope(&self.input);
        options.atol = self.atol;
        options.rtol = self.rtol;
        options.structure_only = self.structure;
        options.skip_metadata = self.no_metadata;
        options.renames = self.rename.clone();
        options.transposes = self.transpose.clone();
        options.group_by = self.by.map(Into::into);
        options.list_same = self.same;
        let paths = [&*self.input.path, &*self.other];
        let [a, b] =
            open_both(paths, &self.input.options(), |path, options| Ok(options.open(path)?))?;
        let (paths, patterns): (Vec<&String>, Vec<&String>) =
            self.patterns.iter().partition(|word| self.is_a_checkpoint(word, [&a, &b], &options));
        options.include = self.patterns_of(patterns);
        match paths.is_empty() {
            true => self.compare_two([&a, &b], &options, console),
            false => self.compare_each([&a, &b], &paths, &options, console),
        }
    }

    fn patterns_of<'a>(&self, words: impl IntoIterator<Item = &'a String>) -> Patterns {
        Patterns::new(words, matching(self.regex, Matching::Strict))
    }

    /// `model` may be both a folder and the start of the tensors' names, and is then a pattern.
    fn is_a_checkpoint(
        &self,
        word: &String,
        sides: [&Checkpoint; 2],
        options: &DiffOptions,
    ) -> bool {
        let matches_in = |side: &Checkpoint| {
            let misses = side
                .tensors(options.scope.clone())
                .and_then(|mut tensors| tensors.keep(&self.patterns_of([word])));
            misses.is_ok_and(|misses| misses.is_empty())
        };
        (word.contains("://") || Path::new(word).exists()) && !sides.into_iter().any(matches_in)
    }

    fn compare_two(
        &self,
        [a, b]: [&Checkpoint; 2],
        options: &DiffOptions,
        console: &mut Console,
    ) -> anyhow::Result<()> {
        let found =
            progress::with_bar(self.input.engine(), console, |engine| a.diff(b, options, engine))?;
        let limit = if self.all { usize::MAX } else { MAX_LISTED };
        if console.json {
            console.print_json(&found)?;
        } else if !matches_nothing(&found) {
            diff::print(console, &found, limit, self.structure)?;
        }
        console.notes(&found.notes);
        conclude(console, &found);
        Ok(())
    }

    /// A file that does not open is reported, and the others still get their rows.
    fn compare_each(
        &self,
        [a, b]: [&Checkpoint; 2],
        paths: &[&String],
        options: &DiffOptions,
        console: &mut Console,
    ) -> anyhow::Result<()> {
        anyhow::ensure!(
            console.json || self.by.is_none() && !self.same,
            "--by and --same are for two checkpoints, or for --json"
        );
        let mut further = Vec::new();
        for path in paths {
            match open_suited(Path::new(path), &self.input.options()) {
                Ok(checkpoint) => further.push(checkpoint),
                Err(error) => console.error(&error),
            }
        }
        let others = Vec::from_iter([b].into_iter().chain(&further));
        let candidates = progress::with_bar(self.input.engine(), console, |engine| {
            a.diff_each(&others, options, engine)
        })?;
        match console.json {
            true => console.print_json(&serde_json::json!({ "candidates": candidates }))?,
            false => diff::print_candidates(console, &candidates)?,
        }
        let mut notes = Vec::<&Note>::new();
        for note in candidates.iter().flat_map(|candidate| &candidate.diff.notes) {
            if !notes.contains(&note) {
                notes.push(note);
            }
        }
        console.notes(notes);
        candidates.iter().for_each(|candidate| conclude(console, &candidate.diff));
        Ok(())
    }
}

/// Whether the patterns left nothing to compare, so that the error says all that there is to say.
fn matches_nothing(diff: &Diff) -> bool {
    diff.errors.iter().any(|error| error.kind() == ErrorKind::NoMatch)
        && diff.same == 0
        && diff.changed.is_empty()
        && diff.metadata.is_empty()
        && [&diff.only_a, &diff.only_b, &diff.uncompared].into_iter().all(Vec::is_empty)
}

fn conclude(console: &mut Console, diff: &Diff) {
    diff.errors.iter().for_each(|error| console.error(error));
    if !diff.equal {
        console.answer_no();
    }
}
