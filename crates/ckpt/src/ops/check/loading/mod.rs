//! Whether a checkpoint's consumer takes it. `arch::review` knows what each one demands: this finds
//! the consumer, reads the files that it would read, and makes a verdict of its objections.

mod adapter;
mod folder;
mod hugging_face;
mod llama_cpp;
mod weight_files;

use std::path::Path;

use serde::Serialize;

pub(super) use self::folder::read_object;
use super::finding::{Finding, FindingKind, Findings};
use crate::arch::review::{Review, Topic};
use crate::arch::{Config, file_names, names, peft};
use crate::engine::Engine;
use crate::error::{Error, Result, Severity};
use crate::layout::{Checkpoint, Consumer};
use crate::model::Entry;
use crate::source::Location;
use crate::wording::{Setting, text};

/// Whether the program that a checkpoint is for loads it as the model that was meant.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Loads {
    /// `transformers`, `PEFT`, `diffusers` or `llama.cpp`.
    pub by: &'static str,
    /// The class or the architecture that it was checked as.
    pub model: Option<String>,
    /// The answer.
    pub verdict: LoadVerdict,
    /// What was held against that program's demands.
    #[doc(hidden)]
    pub checked: Vec<&'static str>,
    /// What was not held against that program's demands, each with the reason.
    pub unchecked: Vec<String>,
}

/// The answer of a [`Loads`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum LoadVerdict {
    /// Every tensor is as the program demands, and nothing else speaks against it.
    Yes,
    /// Nothing speaks against it, but what the program demands of some tensors is not known.
    Unknown,
    /// There is a warning: something may do no harm, or a newer release may take it.
    Doubtful,
    /// The program refuses it, or would load another model than was meant.
    No,
}

/// A checkpoint's model, and what it is to be held against.
pub struct Subject<'a> {
    pub checkpoint: &'a Checkpoint,
    pub entries: &'a [Entry],
    /// With each quantized weight in its true shape.
    pub plain: &'a [Entry],
    pub given: Option<&'a GivenConfig>,
    /// The model that an adapter is to be loaded with.
    pub base: Option<&'a Path>,
    pub with_tokenizer: bool,
}

/// The config that the user has named in place of the checkpoint's own.
pub struct GivenConfig {
    pub config: Config,
    pub file: Location,
    /// If a folder was named, that folder.
    folder: Option<Location>,
}

const NO_BASE: &str = "the fit to its base model, since none was given";

/// The consumer, and the class or the architecture.
type Loader = (&'static str, Option<String>);

impl GivenConfig {
    pub fn read(path: Option<&Path>, checkpoint: &Checkpoint) -> Result<Option<Self>> {
        let Some(path) = path else { return Ok(None) };
        let given = Location::parse(path)?;
        let folder = given.unless_cut_off(|| Ok(given.is_folder()))?.then(|| given.clone());
        let name = if is_an_adapter(checkpoint) { peft::CONFIG } else { file_names::CONFIG };
        let file = folder.as_ref().map_or(given, |folder| folder.join(name));
        Ok(Some(Self { config: Config::new(folder::read_object(&file)?), file, folder }))
    }
}

fn is_an_adapter(checkpoint: &Checkpoint) -> bool {
    checkpoint.components()[0].stem == peft::STEM
}

impl Subject<'_> {
    /// Adds the consumer's objections to `findings`, if the checkpoint has a consumer that is known.
    pub fn examine(
        &self,
        review: &mut Review,
        findings: &mut Findings,
        engine: &Engine,
    ) -> Result<()> {
        let found = match self.checkpoint.consumer() {
            Some(Consumer::LlamaCpp(file)) => llama_cpp::review(self, file, review)?,
            _ if is_an_adapter(self.checkpoint) => adapter::review(self, review, findings, engine)?,
            _ if self.base.is_some() => adapter::review_any(self, review, engine)?,
            Some(Consumer::HuggingFace) => hugging_face::review(self, review, findings)?,
            None if self.given.is_some() => hugging_face::review_save(self, review, findings)?,
            None => None,
        };
        self.report(review, findings);
        findings.loads = found.map(|(by, model)| Loads {
            by,
            model,
            verdict: if review.is_partial { LoadVerdict::Unknown } else { LoadVerdict::Yes },
            checked: indexmap::IndexSet::<_>::from_iter(review.checked.drain(..))
                .into_iter()
                .collect(),
            unchecked: indexmap::IndexSet::<_>::from_iter(review.unchecked.drain(..))
                .into_iter()
                .collect(),
        });
        Ok(())
    }

    pub fn report(&self, review: &mut Review, findings: &mut Findings) {
        for (severity, topic, error) in review.objections.drain(..) {
            findings.add(severity, kind_of(topic), error.in_file(&self.checkpoint.location));
        }
    }

    fn require_an_adapter(&self) -> Result<()> {
        if names::are_of_an_adapter(self.entries) {
            return Ok(());
        }
        let error = Error::invalid("it is no adapter").in_file(&self.checkpoint.location);
        Err(error.with_help(text!("leave out {}", Setting::Base)))
    }
}

fn kind_of(topic: Topic) -> FindingKind {
    match topic {
        Topic::Missing => FindingKind::MissingLayer,
        Topic::Extra => FindingKind::ExtraWeight,
        Topic::Shape => FindingKind::Shape,
        Topic::Names => FindingKind::Names,
        Topic::Settings => FindingKind::Config,
        Topic::Quantization => FindingKind::Quantization,
        Topic::Tokenizer => FindingKind::Tokenizer,
        Topic::Template => FindingKind::ChatTemplate,
        Topic::Adapter => FindingKind::Adapter,
    }
}

impl Loads {
    /// Takes in what has been found in the model's own files.
    pub(super) fn conclude(&mut self, findings: &[Finding]) {
        use FindingKind::*;
        let is_about_loading = |kind| {
            matches!(
                kind,
                MissingLayer
                    | ExtraWeight
                    | Shape
                    | Names
                    | Config
                    | Tokenizer
                    | ChatTemplate
                    | Adapter
                    | Quantization
                    | Placeholder
            )
        };
        let is_damage = |kind| {
            matches!(kind, MissingFile | NotACheckpoint | Truncated | Damaged | UnfinishedEdit)
        };
        let has = |severity, is_of_kind: &dyn Fn(FindingKind) -> bool| {
            findings.iter().any(|it| it.severity == severity && is_of_kind(it.kind))
        };
        if has(Severity::Error, &is_about_loading) || has(Severity::Error, &is_damage) {
            self.verdict = LoadVerdict::No;
        } else if has(Severity::Warning, &is_about_loading) {
            self.verdict = LoadVerdict::Doubtful;
        } else if has(Severity::Error, &|kind| kind == Unchecked) {
            self.verdict = LoadVerdict::Unknown;
        }
    }
}
