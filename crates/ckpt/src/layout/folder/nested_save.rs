//! A training save that has its state at the top, and a subfolder for each model.
//!
//! The scripts in diffusers' `examples/` save so, through a hook of accelerate's: `unet/`, and
//! perhaps `unet_ema/` or `text_encoder/`, beside `optimizer.bin`.

use foldhash::HashSet;

use super::{Openable, candidates, open_best, subfolders};
use crate::error::{Error, ErrorKind, Note, Result};
use crate::layout::assembly::Assembly;
use crate::layout::{Layout, OpenOptions, Tensors, step_number};
use crate::source::{Listing, Location};
use crate::text::skeleton;

const CONFIG: &str = "config.json";
const DIFFUSERS_STEM: &str = "diffusion_pytorch_model";

/// `None` if `folder` is no such save. `state` is all that it has at the top.
pub fn open(
    folder: &Location,
    listing: &Listing,
    state: &[Openable],
    options: &OpenOptions,
) -> Result<Option<Assembly>> {
    // A folder of `optimizer_100.pt` and `optimizer_200.pt` is no one save.
    let kinds: HashSet<String> = state.iter().map(|file| skeleton(&file.name).0).collect();
    let has_state = kinds.len() > 1;
    let is_stripped = state.is_empty() && step_number(&folder.name()).is_some();
    let names = Vec::from_iter(subfolders(listing));
    if !(has_state || is_stripped) || names.iter().any(|name| step_number(name).is_some()) {
        return Ok(None);
    }
    let [only] = names[..] else { return open_several(folder, &names, options) };
    let home = folder.join(only);
    if is_stripped && !home.join(CONFIG).is_file() {
        return Ok(None);
    }
    match options.folder(&home) {
        Err(error) if error.kind() == ErrorKind::NotACheckpoint => Ok(None),
        opened => {
            Ok(Some(opened?.with_notes([Note::choice(format!("the weights are in {only}"))])))
        }
    }
}

/// Opens the models as those of a pipeline, each under its subfolder's name.
fn open_several(
    folder: &Location,
    names: &[&String],
    options: &OpenOptions,
) -> Result<Option<Assembly>> {
    let mut models = Vec::new();
    let mut problems = Vec::new();
    for name in names {
        let home = folder.join(name);
        let listing = home.list()?;
        let weights = candidates(&home, &listing, options)?;
        if !weights.iter().all(Openable::is_training_state) {
            models.push((name.as_str(), weights));
        } else if listing.has_file(CONFIG) {
            let error = Error::missing_file("it has a config, and no weights").in_file(&home);
            problems.push(error.with_help("the save may be unfinished"));
        }
    }
    let mut all_weights = models.iter().flat_map(|(_, weights)| weights);
    if !all_weights.any(|weights| weights.stem() == DIFFUSERS_STEM) {
        return Ok(None);
    }
    let names = Vec::from_iter(models.iter().map(|(name, _)| *name)).join(", ");
    let description = format!("a training save of {names}");
    let mut save =
        Assembly::new(Layout::Diffusers, description, Vec::new(), Ok(Tensors::default()))
            .at_home(folder, "model");
    for (name, weights) in models {
        let home = folder.join(name);
        save.mount(name, open_best(&home, weights, options).map_err(|error| error.in_file(&home))?);
    }
    Ok(Some(save.with_problems(problems)))
}
