//! Which config a framework's save is read by: its own settings, or one that the user gives.

use super::decoder::{MODEL_TYPES, activation, rotary_number, rotary_type, window};
use crate::arch::{Config, Family};
use crate::error::{Error, ErrorKind, Note, Result};
use crate::wording::{Setting, text};

/// The config to read a framework's save by: the `given` one if there is one, or else its `own`.
///
/// A given config makes up for settings that are missing, but not for those with no counterpart.
pub fn choose_config(
    own: Result<Config>,
    given: Option<&Config>,
    notes: &mut Vec<Note>,
) -> Result<Config> {
    match (own, given) {
        (own, None) => own,
        (Err(error), _) if error.kind() == ErrorKind::Unsupported || error.is_circumstantial() => {
            Err(error)
        }
        (Err(_), Some(given)) => Ok(given.clone()),
        (Ok(own), Some(given)) => compare(&own, given, notes).map(|()| given.clone()),
    }
}

/// Finds where `given` departs from `own` in ways that no tensor's shape would show.
fn compare(own: &Config, given: &Config, notes: &mut Vec<Note>) -> Result<()> {
    let number = |config: &Config, name: &str| {
        let family = Family::named(config.model_type()?)?;
        let settings = family.settings(config.root(), "").ok()?;
        rotary_number(config, name).or_else(|| settings.float(name).ok())
    };
    let difference = |name: &'static str, label: &str| {
        let saved = number(own, name)?;
        let stated = number(given, name)?;
        (saved != stated)
            .then(|| format!("the config's {label} is {stated}, but the save's is {saved}"))
    };
    // Other heads would have the rows sorted wrongly, whatever the user means by them.
    if let Some(message) = difference("heads", "number of heads") {
        return Err(Error::invalid(message)
            .with_help(text!("give the config that fits, or leave out {}", Setting::Config)));
    }
    let others = [
        ("rope_theta", "rope_theta"),
        ("factor", "rotary scaling factor"),
        ("partial_rotary_factor", "partial_rotary_factor"),
        ("rms_norm_eps", "rms_norm_eps"),
        ("layer_norm_eps", "layer_norm_eps"),
        ("experts_used", "number of experts used"),
    ];
    let mut differences: Vec<String> =
        others.into_iter().filter_map(|(name, label)| difference(name, label)).collect();
    let in_words = |config: &Config| {
        let window = window(config).map_or("none".to_owned(), |size| size.to_string());
        [rotary_type(config).to_owned(), activation(config).to_owned(), window]
    };
    let pairs = in_words(own).into_iter().zip(in_words(given));
    for (name, (saved, stated)) in ["rope_type", "hidden_act", "sliding_window"].iter().zip(pairs) {
        if saved != stated {
            differences.push(format!("the config's {name} is {stated}, but the save's is {saved}"));
        }
    }
    // Gemma and Granite, for two, have Llama's tensors and scale what they compute.
    if let (Some(saved), Some(stated)) = (own.model_type(), given.model_type())
        && saved != stated
        && !MODEL_TYPES.contains(&stated)
    {
        differences.push(format!(
            "the config is of {stated}, which may compute otherwise than the {saved} that the save's settings describe"
        ));
    }
    for name in ["norm_topk_prob", "use_parallel_residual"] {
        if let (Some(saved), Some(stated)) = (own.flag(name), given.flag(name))
            && saved != stated
        {
            differences.push(format!("the config's {name} is {stated}, but the save's is {saved}"));
        }
    }
    notes.extend(differences.into_iter().map(Note::warning));
    Ok(())
}
