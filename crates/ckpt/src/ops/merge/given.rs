//! The recipe that a merge's options stand for.

use std::path::PathBuf;

use super::{MergeMethod, MergeOptions, MergeRequest};
use crate::arch::json::object;
use crate::error::{Error, Note, Result};
use crate::export::{BaseUse, MergeRecipe};
use crate::model::Value;
use crate::source::url::display_path;
use crate::text::{count, some_of};
use crate::wording::{Setting, text};

pub fn order(given: Vec<PathBuf>, options: &MergeOptions) -> Result<MergeRequest> {
    let method = options.method.unwrap_or_default();
    require_used(method, options)?;
    let mut notes = Vec::new();
    let is_a_series = options.last.is_some() || options.ema.is_some();
    let mut models = if is_a_series { saves(given, options, &mut notes)? } else { given };
    if models.len() < 2 && method == MergeMethod::Linear && !is_a_series {
        return Err(Error::invalid("a mean takes at least two models").with_help(text!(
            "name more, or take the saves of a run with {} or {}",
            Setting::Last,
            Setting::Ema
        )));
    }
    let mut weights = weights(models.len(), options)?;
    let mut base = options.base.clone();
    let mut shared = Vec::new();
    if method == MergeMethod::Slerp {
        if let (None, &[first, second]) = (&base, &weights[..]) {
            if first + second == 0.0 {
                return Err(Error::invalid(text!("{} adds up to 0", Setting::Ratio)));
            }
            base = Some(models.remove(0));
            weights = vec![second / (first + second)];
        } else if options.ratios.is_empty() {
            weights.fill(0.5);
        }
        shared.extend(weights.first().map(|t| ("t", Value::Float(*t))));
    } else if base.is_none() && method.base_use() == BaseUse::Required {
        return Err(Error::invalid(format!(
            "{} merges what the models changed in their base",
            method.name()
        ))
        .with_help(text!("name it with {}", Setting::Base)));
    }
    shared.extend(options.density.map(|density| ("density", Value::Float(density))));
    if method.takes("density") && options.density.is_none() {
        notes.push(Note::new(text!("nothing is pruned, since there is no {}", Setting::Density)));
    }

    // Paths need not be text, so the recipe that runs has their indices, and its record has their names.
    let paths = Vec::from_iter(base.iter().chain(&models).cloned());
    let spelled = |name: &dyn Fn(usize) -> String| {
        let model = |(at, weight): (usize, &f64)| {
            let parameters = ("parameters", object([("weight", Value::Float(*weight))]));
            let name = ("model", Value::text(&name(usize::from(base.is_some()) + at)));
            object([name].into_iter().chain(method.takes("weight").then_some(parameters)))
        };
        let mut fields = vec![("merge_method", Value::text(method.name()))];
        fields.extend(base.as_ref().map(|_| ("base_model", Value::text(&name(0)))));
        fields.push(("models", Value::List(weights.iter().enumerate().map(model).collect())));
        if !shared.is_empty() {
            fields.push(("parameters", object(shared.clone())));
        }
        object(fields)
    };
    Ok(MergeRequest {
        recipe: MergeRecipe::parse(&spelled(&|at| at.to_string()))?,
        written: spelled(&|at| display_path(&paths[at])),
        main: if is_a_series && options.base.is_none() { paths.len() - 1 } else { 0 },
        paths: paths.iter().map(|path| (path.clone(), None)).collect(),
        notes,
    })
}

fn require_used(method: MergeMethod, options: &MergeOptions) -> Result<()> {
    let is_weighted = method.takes("weight") || method.takes("t");
    let idle = [
        (Setting::Ratio, !options.ratios.is_empty() && !is_weighted),
        (Setting::Ema, options.ema.is_some() && !is_weighted),
        (Setting::Base, options.base.is_some() && method.base_use() == BaseUse::None),
        (Setting::Density, options.density.is_some() && !method.takes("density")),
    ];
    if let Some((setting, _)) = idle.into_iter().find(|(_, is_idle)| *is_idle) {
        return Err(Error::invalid(text!("{} has no use for {}", method.name(), setting))
            .with_help(text!("leave it out, or name another {}", Setting::Method)));
    }
    match options.density {
        Some(density) if !(0.0..=1.0).contains(&density) => {
            Err(Error::invalid(text!("{} is from 0 to 1", Setting::Density)))
        }
        _ => Ok(()),
    }
}

/// The oldest first.
fn saves(
    given: Vec<PathBuf>,
    options: &MergeOptions,
    notes: &mut Vec<Note>,
) -> Result<Vec<PathBuf>> {
    let steps = options.open.steps(&given)?;
    let mut saves = match &given[..] {
        [run] => {
            let numbered = steps.into_iter().filter(|step| step.number.is_some());
            let saves = Vec::from_iter(numbered.map(|step| step.path));
            if saves.is_empty() {
                let error = Error::invalid("it has no saves with step numbers");
                return Err(error
                    .in_file(display_path(run))
                    .with_help("name the saves, the oldest first"));
            }
            saves
        }
        _ => steps.into_iter().map(|step| step.path).collect(),
    };
    let wanted = options.last.unwrap_or(saves.len());
    if !(1..=saves.len()).contains(&wanted) {
        let there = count(saves.len(), "save");
        return Err(Error::invalid(text!(
            "{} cannot be taken of {there}",
            Setting::Last.to(wanted)
        )));
    }
    saves.drain(..saves.len() - wanted);
    notes.push(Note::new(format!("took {}", some_of(saves.iter().map(display_path), 8))));
    Ok(saves)
}

fn weights(models: usize, options: &MergeOptions) -> Result<Vec<f64>> {
    match (options.ema, &options.ratios[..]) {
        (None, []) => Ok(vec![1.0 / models as f64; models]),
        (None, ratios) if ratios.len() != models => Err(Error::invalid(text!(
            "{} has {} for {}",
            Setting::Ratio,
            count(ratios.len(), "number"),
            count(models, "model")
        ))),
        (None, ratios) if ratios.iter().all(|ratio| (*ratio as f32).is_finite()) => {
            Ok(ratios.to_vec())
        }
        (None, _) => Err(Error::invalid(text!("{} takes numbers that F32 holds", Setting::Ratio))),
        // The average starts as the first save, and then each takes the share `1 - decay`.
        (Some(decay @ 0.0..1.0), []) => {
            let mut weights = vec![1.0];
            for _ in 1..models {
                weights.iter_mut().for_each(|weight| *weight *= decay);
                weights.push(1.0 - decay);
            }
            Ok(weights)
        }
        (Some(_), []) => {
            Err(Error::invalid(text!("{} is at least 0, and less than 1", Setting::Ema)))
        }
        (Some(_), _) => {
            Err(Error::invalid(text!("give either {} or {}", Setting::Ema, Setting::Ratio)))
        }
    }
}
