//! Averaging and merging models.

mod extract;
mod given;
mod record;

use std::path::{Path, PathBuf};

pub use self::extract::{ExtractOptions, Extraction, KeptChange, extract_lora};
use super::convert::{self, Conversion, ConvertOptions};
use crate::engine::Engine;
use crate::error::{Error, Note, Result};
pub use crate::export::MergeMethod;
use crate::export::{Member, Members, Merge, MergeRecipe};
use crate::format::yaml;
use crate::layout::OpenOptions;
use crate::model::Value;
use crate::source::{Location, url};
use crate::wording::{Setting, text};

/// How to merge, and how to write the result.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct MergeOptions {
    /// A YAML file in mergekit's terms. It takes the place of the models, and of the fields from
    /// `method` to `ema`.
    pub recipe: Option<PathBuf>,
    /// By default, [`MergeMethod::Linear`].
    pub method: Option<MergeMethod>,
    /// A weight for each model. By default they are equal, and add up to 1.
    pub ratios: Vec<f64>,
    /// The model that the others were tuned from.
    pub base: Option<PathBuf>,
    /// The share of each change that a method which prunes keeps. By default, all.
    pub density: Option<f64>,
    /// Take only this many models, from the end. One path is then a run, and its saves are the models.
    pub last: Option<usize>,
    /// Weigh the models as a moving average with this decay does. One path is then a run.
    pub ema: Option<f64>,
    /// For the methods that draw at random.
    pub seed: u64,
    /// How each model is opened.
    pub open: OpenOptions,
    /// How each model is read, and what is done with the result.
    pub output: ConvertOptions,
}

/// What options or a file ask for.
struct MergeRequest {
    recipe: MergeRecipe,
    /// The recipe as it was written.
    written: Value,
    /// Each of the recipe's models, with its adapter.
    paths: Vec<(PathBuf, Option<PathBuf>)>,
    main: usize,
    notes: Vec<Note>,
}

/// Merges `models`, which may be of any formats, layouts and namings, and writes the result as
/// [`Checkpoint::convert`](crate::Checkpoint::convert) does.
///
/// The result has the config and the tokenizer of the base, or of a run's last save, or else of
/// the first model.
pub fn merge(
    models: &[impl AsRef<Path>],
    to: impl AsRef<Path>,
    options: &MergeOptions,
    engine: &Engine,
) -> Result<Conversion> {
    let models = Vec::from_iter(models.iter().map(|path| path.as_ref().to_owned()));
    let MergeRequest { recipe, written, paths, main, notes } = match &options.recipe {
        Some(file) => from_file(file, &models, options)?,
        None => given::order(models, options)?,
    };
    let mut output = options.output.clone();
    if output.quantize.is_none() {
        output.dtype = output.dtype.or(recipe.dtype);
    }
    let members = open(paths, main, to.as_ref(), &options.open, &output)?;
    let record = record::of_merge(&written, recipe.method.is_random().then_some(options.seed));
    let merge = Merge { recipe, members, seed: options.seed, record, notes };
    convert::export(&merge, to.as_ref(), &output, engine)
}

fn open(
    paths: Vec<(PathBuf, Option<PathBuf>)>,
    main: usize,
    to: &Path,
    opening: &OpenOptions,
    output: &ConvertOptions,
) -> Result<Members> {
    if output.salvage {
        return Err(Error::invalid("only whole models are taken together")
            .with_help(text!("convert a damaged one with {} first", Setting::Salvage)));
    }
    let folder = Location::parse(to)?.canonical();
    let member = |(path, adapter): (PathBuf, Option<PathBuf>)| {
        let checkpoint = opening.open(path)?;
        // Its config and tokenizer would be replaced, even where the weights have other names.
        if folder.is_some() && checkpoint.location.canonical() == folder {
            return Err(Error::replaces_input(to));
        }
        Ok(Member { checkpoint, adapters: Vec::from_iter(adapter) })
    };
    let all = paths.into_iter().map(member).collect::<Result<_>>()?;
    Ok(Members { all, main, is_cast_later: output.dtype.is_some() })
}

fn from_file(file: &Path, models: &[PathBuf], options: &MergeOptions) -> Result<MergeRequest> {
    let stated = [
        (Setting::Method, options.method.is_some()),
        (Setting::Ratio, !options.ratios.is_empty()),
        (Setting::Base, options.base.is_some()),
        (Setting::Density, options.density.is_some()),
        (Setting::Last, options.last.is_some()),
        (Setting::Ema, options.ema.is_some()),
    ];
    if let Some((setting, _)) = stated.into_iter().find(|(_, is_stated)| *is_stated) {
        return Err(
            Error::invalid("a recipe says how to merge").with_help(text!("leave out {}", setting))
        );
    } else if !models.is_empty() {
        return Err(Error::invalid("a recipe names its own models")
            .with_help(text!("leave out the models, or {}", Setting::Recipe)));
    }
    let location = Location::parse(file)?;
    let written = yaml::parse(&location.open()?)?;
    let recipe = MergeRecipe::parse(&written).map_err(|error| error.in_file(&location))?;
    let paths =
        recipe.models.iter().map(|it| (path_of(&it.model), it.adapter.as_deref().map(path_of)));
    Ok(MergeRequest {
        paths: paths.collect(),
        main: recipe.base.unwrap_or(0),
        recipe,
        written,
        notes: Vec::new(),
    })
}

/// In a recipe, `owner/name` is on the Hub, unless there is a folder `owner` here.
fn path_of(name: &str) -> PathBuf {
    let is_on_the_hub = url::split(Path::new(name)).is_none()
        && name.split('@').next().is_some_and(|repository| repository.matches('/').count() == 1)
        && name.starts_with(char::is_alphanumeric)
        && name.split_once('/').is_some_and(|(owner, rest)| {
            !rest.is_empty() && !Location::local(Path::new(owner)).is_folder()
        });
    if is_on_the_hub { format!("hf://{name}").into() } else { name.into() }
}
