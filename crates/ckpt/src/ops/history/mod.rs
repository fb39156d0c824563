//! How the weights move from one save of a run to the next, and where that goes wrong.
//!
//! `read` gets each weight's figures. `tracks` follows all the layers, `layer` one of them and
//! `tensor` one tensor, and `pace` says what a jump is. A layer is compared with its *baseline*: its
//! tensors in the last save that had all of them readable and finite. So a damaged save hides nothing.

mod alarm;
mod layer;
mod pace;
mod read;
mod tensor;
mod tracks;

use std::path::{Path, PathBuf};

use serde::Serialize;

pub use self::alarm::{Alarm, AlarmKind};
use self::layer::Moment;
use self::read::Condition;
use self::tracks::{SaveFigures, Tracks};
use super::check::{CheckOptions, Checked, check};
use super::steps::Step;
use crate::engine::Engine;
use crate::error::{Error, ErrorKind, Result};
use crate::layout::{Checkpoint, OpenOptions, Scope};
use crate::source::url::display_path;

/// What [`history`] reads of each save.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct HistoryOptions {
    /// What to open.
    pub open: OpenOptions,
    /// The view or subtree.
    pub scope: Scope,
    /// Only check the headers, so that there are no figures, no alarms and no `last_sound`.
    #[doc(hidden)]
    pub quick: bool,
}

/// The result of [`history`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct History {
    /// The saves, the oldest first.
    pub saves: Vec<Save>,
    /// Each layer, and each module outside the layers.
    pub layers: Vec<LayerHistory>,
    /// The gravest alarm of the first save that has any.
    pub alarm: Option<Alarm>,
    /// The first NaN or Inf, which may come later than `alarm`.
    pub diverged: Option<Alarm>,
    /// The path of the save to go back to: the last before any alarm that is sound and complete.
    pub last_sound: Option<String>,
    /// Whether the saves' names have step numbers.
    #[doc(hidden)]
    #[serde(skip)]
    pub is_numbered: bool,
    /// What else the folder holds, which was only checked.
    #[doc(hidden)]
    #[serde(skip)]
    pub others: Vec<Checked>,
}

/// One save of a [`History`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Save {
    /// The number in its name. If the saves have none, this counts them from 1.
    pub step: u64,
    /// Its path, and what [`check`] says of it.
    #[serde(flatten)]
    pub checked: Checked,
    /// Whether all its weights could be read.
    pub complete: bool,
    /// The L2 norm of all the layers together, if it is complete and finite.
    pub norm: Option<f64>,
    /// The update of all the layers together, likewise. See [`LayerHistory::updates`].
    pub update: Option<f64>,
    /// One for each layer that stands out, the gravest first.
    pub alarms: Vec<Alarm>,
    /// What to open. A URL here may have secrets, which `checked` leaves out.
    #[doc(hidden)]
    #[serde(skip)]
    pub source: PathBuf,
}

/// One layer of a [`History`]. Each list has an item for each save, which is `None` where the layer
/// is absent, cannot all be read, or is not finite.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LayerHistory {
    /// Such as `model.layers.7`, or `lm_head`.
    pub name: String,
    /// The L2 norm of its float and block-quantized tensors.
    pub norms: Vec<Option<f64>>,
    /// `‖w - w_before‖ / ‖w_before‖`, against the last save at which it has a norm. A tensor counts
    /// once it has moved, so that a large constant, such as a mask, hides nothing.
    pub updates: Vec<Option<f64>>,
    /// The norm of the tensors that move at some time in the run.
    #[doc(hidden)]
    #[serde(skip)]
    pub moving_norms: Vec<Option<f64>>,
}

impl Save {
    /// Whether it is sound and complete. Its weights may have blown up all the same.
    #[doc(hidden)]
    pub fn is_intact(&self) -> bool {
        self.checked.sound && self.complete
    }
}

/// Follows each layer through the saves of a run, and finds the first save at which one stands out.
///
/// `paths` is one folder of steps, or several saves. Those are sorted by their step numbers if each
/// has its own, and else stay in their order. Damage is part of the result, as it is for [`check`].
/// All the reading is done on this machine, whatever executor `engine` has.
///
/// ```
/// # fn main() -> ckpt::Result<()> {
/// # std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../..")).unwrap();
/// let run = "tests/corpus/deepspeed/stage1-bf16-dp2-two-tags";
/// let history = ckpt::history(&[run], &Default::default(), &Default::default())?;
/// assert!(history.alarm.is_none() && history.saves[1].update > Some(0.0));
/// assert_eq!(history.last_sound.as_ref(), Some(&history.saves[1].checked.path));
/// # Ok(())
/// # }
/// ```
pub fn history(
    paths: &[impl AsRef<Path>],
    options: &HistoryOptions,
    engine: &Engine,
) -> Result<History> {
    let engine = &engine.alone();
    let steps = steps(paths, &options.open)?;
    let mut checking =
        CheckOptions { quick: options.quick, open: options.open.clone(), ..Default::default() };
    // A folder is checked as a whole, which shows what a save lacks that the one before it has.
    let mut others = match paths {
        [folder] => check(folder, &checking, engine)?.checkpoints,
        _ => Vec::new(),
    };

    let mut tracks = Tracks::default();
    let mut saves = Vec::new();
    let mut failures = Vec::new();
    for (at, Step { path, number, .. }) in steps.iter().enumerate() {
        let opened = options.open.open(path);
        let checked = match others.iter().position(|other| path == Path::new(&other.path)) {
            Some(found) => others.remove(found),
            None => {
                checking.open.tag = options.open.tag.clone().or_else(|| chosen_tag(&opened));
                check_one(path, &opened, &checking, engine)?
            }
        };
        let step = number.unwrap_or(at as u64 + 1);
        let weights = opened.and_then(|checkpoint| {
            let condition = Condition::of(&checkpoint, &checked);
            Ok((read::weights(&checkpoint, &options.scope)?, condition))
        });
        let SaveFigures { complete, norm, update, alarms } = match weights {
            Ok((_, condition)) if options.quick => {
                SaveFigures { complete: !condition.has_problems, ..SaveFigures::default() }
            }
            Ok((weights, condition)) => {
                tracks.follow(Moment { save: at, step }, &weights, &condition, engine)?
            }
            Err(error) if error.is_remote() => return Err(error),
            Err(error) => {
                failures.push(error);
                SaveFigures::default()
            }
        };
        saves.push(Save { step, checked, complete, norm, update, alarms, source: path.clone() });
    }
    // An option such as the optimizer's view need not suit every save, but it must suit one.
    if failures.len() == saves.len()
        && let Some(error) = failures.into_iter().find(is_unsuited)
    {
        return Err(error);
    }

    let alarms = || saves.iter().flat_map(|save| &save.alarms);
    let calm = saves.iter().take_while(|save| save.alarms.is_empty());
    let last_sound = if options.quick { None } else { calm.filter(|it| it.is_intact()).last() };
    Ok(History {
        layers: tracks.into_layers(saves.len()),
        alarm: alarms().next().cloned(),
        diverged: alarms().find(|alarm| alarm.kind == AlarmKind::NonFinite).cloned(),
        last_sound: last_sound.map(|save| save.checked.path.clone()),
        is_numbered: steps.iter().all(|step| step.number.is_some()),
        saves,
        others,
    })
}

/// At least one.
fn steps(paths: &[impl AsRef<Path>], options: &OpenOptions) -> Result<Vec<Step>> {
    let help = "give a folder of steps, or the paths of several saves";
    if paths.is_empty() {
        return Err(Error::invalid("a run needs at least one path").with_help(help));
    }
    let mut steps = options.steps(paths)?;
    if let [folder] = paths {
        steps.retain(|step| step.number.is_some());
        // Steps that start again in each epoch are no measure of how far training had come.
        if !steps.is_sorted_by_key(|step| step.number) {
            steps.iter_mut().for_each(|step| step.number = None);
        }
        if steps.is_empty() {
            let error = Error::invalid("it holds no numbered steps").with_help(help);
            return Err(error.in_file(display_path(folder.as_ref())));
        }
    }
    Ok(steps)
}

/// Which save was opened, of a folder that has several.
fn chosen_tag(opened: &Result<Checkpoint>) -> Option<String> {
    let distribution = opened.as_ref().ok()?.distribution();
    if distribution.tags.len() > 1 { distribution.tag.clone() } else { None }
}

/// Checks a path that stands for one save.
fn check_one(
    path: &Path,
    opened: &Result<Checkpoint>,
    options: &CheckOptions,
    engine: &Engine,
) -> Result<Checked> {
    let mut all = check(path, options, engine)?.checkpoints;
    if let Err(error) = opened
        && all.len() > 1
        && matches!(error.kind(), ErrorKind::NotACheckpoint | ErrorKind::InvalidRequest)
    {
        return Err(error.clone());
    }
    // A folder's own weights come after the steps in it.
    let vanished = || Error::missing_file("it vanished while it was being read");
    all.pop().ok_or_else(|| vanished().in_file(display_path(path)))
}

/// Whether it is the options that keep a save from being read, and not damage.
fn is_unsuited(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::InvalidRequest | ErrorKind::UnknownKey)
}
