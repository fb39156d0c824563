//! Whether every layer is there, with all its weights.

use std::collections::{BTreeMap, BTreeSet};

use indexmap::IndexMap;

use super::finding::{FindingKind, Findings};
use crate::arch::{Place, names, sizes};
use crate::error::{Error, Severity};
use crate::model::{Entry, Value};
use crate::source::Location;
use crate::text::{count, some_of};

const MAX_COUNTED: usize = 1000;

/// What a config or a GGUF says of the layers.
pub struct Stated<'a> {
    pub layers: Option<u64>,
    pub config: Option<&'a Value>,
    /// Whether the model's family has the same weights in every layer.
    pub is_uniform: bool,
}

/// By their numbers, the layers with the names within each.
type Stack = BTreeMap<u64, BTreeSet<String>>;

pub fn examine(at: &Location, entries: &[Entry], stated: &Stated<'_>, findings: &mut Findings) {
    let mut report = |severity, name: &str, message: String| {
        let error = Error::invalid(message).in_file(at).at_key(name);
        let help = "a shard or a pipeline stage may have been left out";
        findings.add(severity, FindingKind::MissingLayer, error.with_help(help));
    };
    let stacks = stacks(entries);
    let is_numbered = |entry: &Entry| Place::split(&entry.name).is_some();
    let has_embedding = entries.iter().any(|entry| names::is_token_embedding(&entry.name));
    if let Some(layers) = stated.layers
        && stated.is_uniform
        && has_embedding
        && !entries.iter().any(is_numbered)
    {
        report(
            Severity::Error,
            "",
            format!("it has none of the {layers} layers that it should have"),
        );
    }
    for (name, stack) in &stacks {
        let wanted =
            stated.of_stack(name, stacks.len() == 1).filter(|wanted| *wanted > stack.len() as u64);
        let end = stack.keys().copied().chain(wanted).max().unwrap_or(0);
        let missing: Vec<u64> =
            (0..end).filter(|number| !stack.contains_key(number)).take(MAX_COUNTED).collect();
        if !missing.is_empty() {
            let of = wanted
                .map(|wanted| format!(" of the {wanted} that it should have"))
                .unwrap_or_default();
            let message = format!(
                "it has {}{of}, and lacks number {}",
                count(stack.len(), "layer"),
                some_of(missing, 5)
            );
            report(
                if wanted.is_some() { Severity::Error } else { Severity::Warning },
                name,
                message,
            );
        }
        if !stated.is_uniform {
            continue;
        }
        for (number, lacking) in incomplete(stack) {
            let message = format!("it lacks {}, which every other layer has", some_of(lacking, 3));
            report(Severity::Error, &format!("{name}.{number}"), message);
        }
    }
}

impl Stated<'_> {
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

fn stacks(entries: &[Entry]) -> IndexMap<String, Stack> {
    let mut stacks = IndexMap::<String, Stack>::new();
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

/// The layers that alone lack a weight.
fn incomplete(stack: &Stack) -> Vec<(u64, Vec<&str>)> {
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
