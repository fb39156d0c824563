//! Whether every layer is there, with all its weights.

use std::collections::{BTreeMap, BTreeSet};

use indexmap::IndexMap;

use super::finding::{FindingKind, Findings};
use super::loading::GivenConfig;
use crate::arch::review::{Editable, MIXED};
use crate::arch::{Architecture, Place, names, sizes};
use crate::error::{Error, Severity};
use crate::layout::{Checkpoint, Consumer};
use crate::model::{Entry, Value, key};
use crate::source::Location;
use crate::text::{count, some_of};

const MAX_COUNTED: usize = 1000;

/// What a config or a GGUF says of the layers.
pub struct StatedLayers<'a> {
    pub layers: Option<u64>,
    pub config: Option<&'a Value>,
    /// Whether the model's family has the same weights in every layer.
    pub is_uniform: bool,
    /// The file that states the number of layers, and its key there.
    pub source: Option<(String, String)>,
    /// The lists of layers that its class builds, if only a trace knows the class.
    pub traced: Option<IndexMap<String, Option<u64>>>,
}

/// The file that states the number of layers, and its key there.
pub fn source(
    checkpoint: &Checkpoint,
    given: Option<&GivenConfig>,
    config: Option<&Value>,
    sizes: &Architecture,
) -> Option<(String, String)> {
    let size = sizes::Size::named("layers")?;
    if let Some(Consumer::LlamaCpp(file)) = checkpoint.consumer() {
        return Some((file.location.to_string(), size.key_in(sizes.family.as_deref()?)));
    }
    let own = || Some(checkpoint.home()?.join("config.json"));
    let file = given.map(|given| given.file.clone()).or_else(own)?;
    config?.child("model_type")?;
    let paths = ["text_config", ""]
        .into_iter()
        .flat_map(|section| size.config_keys.iter().map(move |name| key::join(section, name)));
    let key = paths.into_iter().find(|path| config.and_then(|config| config.at(path)).is_some())?;
    Some((file.to_string(), key))
}

/// The names within each layer, by the layer's number.
type NamesByLayer = BTreeMap<u64, BTreeSet<String>>;

const LEFT_OUT: &str = "a shard or a pipeline stage may have been left out";

/// Reports the layers that have no tensor, and returns whether that is an error.
pub fn absent(
    at: &Location,
    entries: &[Entry],
    stated: &StatedLayers<'_>,
    findings: &mut Findings,
) -> bool {
    let mut is_an_error = false;
    let mut report = |severity, name: &str, message: String, help: String| {
        let error = Error::invalid(message).in_file(at).at_key(name);
        findings.add(severity, FindingKind::MissingLayer, error.with_help(help));
        is_an_error |= severity == Severity::Error;
    };
    let stacks = stacks(entries);
    let is_numbered = |entry: &Entry| Place::split(&entry.name).is_some();
    // One tensor may stand for the same weight of every layer.
    let is_stacked = |entry: &Entry| !is_numbered(entry) && entry.name.contains(".layers.");
    let has_stacked = entries.iter().any(is_stacked);
    let has_embedding = entries.iter().any(|entry| names::is_token_embedding(&entry.name));
    if let Some(layers) = stated.layers
        && stated.is_uniform
        && has_embedding
        && !has_stacked
        && !entries.iter().any(is_numbered)
    {
        report(
            Severity::Error,
            "",
            format!("it has none of the {layers} layers that it should have"),
            LEFT_OUT.to_owned(),
        );
    }
    for (name, stack) in &stacks {
        let wanted = stated
            .of_stack(name, stacks.len() == 1 && !has_stacked)
            .filter(|wanted| *wanted > stack.len() as u64 && stated.may_build(name, *wanted));
        if wanted.is_none() && !are_alike(stack) {
            continue;
        }
        let end = stack.keys().copied().chain(wanted).max().unwrap_or(0);
        let missing: Vec<u64> =
            (0..end).filter(|number| !stack.contains_key(number)).take(MAX_COUNTED).collect();
        if !missing.is_empty() {
            let of = wanted
                .map(|wanted| format!(" of the {wanted} that it should have"))
                .unwrap_or_default();
            let are_the_last = missing[0] == stack.len() as u64 && wanted == stated.layers;
            let help = match stated.restatement(stack.len() as u64) {
                Some(command) if are_the_last => {
                    format!("{LEFT_OUT}; if it is meant to be this short, {command} says so")
                }
                _ => LEFT_OUT.to_owned(),
            };
            let message = format!(
                "it has {}{of}, and lacks number {}",
                count(stack.len(), "layer"),
                some_of(missing, 5)
            );
            report(
                if wanted.is_some() { Severity::Error } else { Severity::Warning },
                name,
                message,
                help,
            );
        }
    }
    is_an_error
}

/// Reports the layers that alone lack a weight, unless a missing weight has been reported.
pub fn uneven(
    at: &Location,
    entries: &[Entry],
    stated: &StatedLayers<'_>,
    findings: &mut Findings,
) {
    if !stated.is_uniform
        || findings
            .all
            .iter()
            .any(|it| it.kind == FindingKind::MissingLayer && it.severity == Severity::Error)
    {
        return;
    }
    for (name, stack) in &stacks(entries) {
        for (number, lacking) in incomplete(stack) {
            let message = format!("it lacks {}, which every other layer has", some_of(lacking, 3));
            let error = Error::invalid(message).in_file(at).at_key(&format!("{name}.{number}"));
            findings.add(Severity::Error, FindingKind::MissingLayer, error.with_help(LEFT_OUT));
        }
    }
}

/// Reports layers after the last that is stated. Those that draft further tokens are counted apart.
pub fn surplus(
    at: &Location,
    entries: &[Entry],
    stated: &StatedLayers<'_>,
    findings: &mut Findings,
) {
    let drafts =
        stated.config.and_then(|config| config.child("num_nextn_predict_layers")?.as_u64());
    let stacks = stacks(entries);
    let ([(name, stack)], Some(layers)) = (&Vec::from_iter(&stacks)[..], stated.layers) else {
        return;
    };
    let found = stack.len() as u64;
    if found > layers.saturating_add(drafts.unwrap_or(0)) {
        let error = Error::invalid(format!("it has {found} layers, and states only {layers}"));
        let help = stated.restatement(found).map_or(MIXED.to_owned(), |command| {
            format!("unless that is by design, {command} mends it")
        });
        findings.warning(FindingKind::ExtraWeight, error.in_file(at).at_key(name).with_help(help));
    }
}

impl StatedLayers<'_> {
    /// The command that states another number of layers.
    fn restatement(&self, layers: u64) -> Option<String> {
        self.source.as_ref().map(|(file, key)| Editable(file).set(key, layers, false))
    }

    /// Whether the class may give a stack that many layers. Some count theirs otherwise.
    fn may_build(&self, name: &str, layers: u64) -> bool {
        let Some(lists) = &self.traced else { return true };
        let fits = |length: &Option<u64>| length.is_none_or(|length| length == layers);
        match lists.iter().find(|(list, _)| key::ends_with(list, name)) {
            Some((_, length)) => fits(length),
            None => lists.values().any(fits),
        }
    }

    fn of_stack(&self, name: &str, is_alone: bool) -> Option<u64> {
        let is_in = |part: &str| name.split('.').any(|own| own == part);
        let keys = ["decoder_layers", "num_decoder_layers"];
        let of_decoder = keys.iter().find_map(|key| sizes::whole_number(self.config?.child(key)?));
        let is_the_models =
            is_alone || is_in("language_model") && !is_in("encoder") && !is_in("decoder");
        match of_decoder {
            Some(layers) if is_in("decoder") => Some(layers),
            _ if is_the_models => self.layers,
            _ => None,
        }
    }
}

fn stacks(entries: &[Entry]) -> IndexMap<String, NamesByLayer> {
    let mut stacks = IndexMap::<String, NamesByLayer>::new();
    for (stack, layer, rest) in entries.iter().filter_map(|entry| Place::in_a_layer(&entry.name)) {
        stacks
            .entry(stack.to_owned())
            .or_default()
            .entry(layer)
            .or_default()
            .insert(rest.to_owned());
    }
    stacks
}

/// A sequence of unlike modules skips the numbers of those with no weights, such as activations.
fn are_alike(stack: &NamesByLayer) -> bool {
    let in_all = |name: &String| stack.values().all(|names| names.contains(name));
    stack.values().next().is_some_and(|first| first.iter().any(in_all))
}

/// The layers that alone lack a weight.
fn incomplete(stack: &NamesByLayer) -> Vec<(u64, Vec<&str>)> {
    let mut holders = BTreeMap::<&str, usize>::new();
    stack.values().flatten().for_each(|name| *holders.entry(name).or_default() += 1);
    holders.retain(|name, holders| *holders + 1 == stack.len() && name.ends_with(".weight"));
    let lacking = |(number, own): (&u64, &BTreeSet<String>)| {
        let names: Vec<&str> =
            holders.keys().copied().filter(|name| !own.contains(*name)).collect();
        (!names.is_empty()).then_some((*number, names))
    };
    stack.iter().filter_map(lacking).collect()
}
