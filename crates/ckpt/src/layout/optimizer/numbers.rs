//! Which parameter each number of an optimizer's state stands for.
//!
//! An optimizer counts through its groups, and each group has its parameters in the model's order.
//! So what is left to find is the rule that put them in groups. It must explain every shape.

use ckpt_numeric::Class;
use foldhash::{HashMap, HashSet};

use super::state::{OptimizerState, Parameter};
use crate::arch::names;
use crate::model::{Entry, Role};

pub type NamesByNumber = HashMap<String, String>;

/// The names that every one of `orders` which fits agrees on.
pub fn names(state: OptimizerState<'_>, orders: &[Vec<Entry>]) -> Option<NamesByNumber> {
    let groups = state.members();
    let mut fitting = orders.iter().filter_map(|order| in_order(&groups, &parameters(order)));
    let first = fitting.next()?;
    fitting.all(|other| other == first).then_some(first)
}

/// A state dict less its buffers and second names.
pub fn parameters(entries: &[Entry]) -> Vec<&Entry> {
    let mut seen = HashSet::default();
    let is_parameter = |entry: &&Entry| {
        matches!(entry.tensor.dtype().class(), Class::Float | Class::Complex)
            && entry.role != Some(Role::Buffer)
            && !names::is_buffer(entry)
            && seen.insert(entry.tensor.identity())
    };
    entries.iter().filter(is_parameter).collect()
}

fn in_order(groups: &[Vec<Parameter>], parameters: &[&Entry]) -> Option<NamesByNumber> {
    let groups: Vec<&[Parameter]> =
        groups.iter().map(Vec::as_slice).filter(|group| !group.is_empty()).collect();
    let grouped_by = |rule: &dyn Fn(&Entry) -> Option<usize>| paired(&groups, parameters, rule);
    if groups.len() == 1 {
        return grouped_by(&|_| Some(0));
    }
    let mut by_shape = HashMap::<&[u64], Option<usize>>::default();
    for (at, group) in groups.iter().enumerate() {
        for shape in group.iter().filter_map(|member| member.shape.as_deref()) {
            let only = by_shape.entry(shape).or_insert(Some(at));
            *only = only.filter(|only| *only == at);
        }
    }
    let decay_first = |entry: &Entry| Some(usize::from(is_spared_decay(&entry.name)));
    grouped_by(&|entry| *by_shape.get(entry.tensor.shape())?)
        .or_else(|| grouped_by(&decay_first))
        .or_else(|| grouped_by(&|entry| Some(1 - decay_first(entry)?)))
}

/// As `Trainer.get_decay_parameter_names` has it in transformers 5.27, and most scripts too.
fn is_spared_decay(name: &str) -> bool {
    let name = name.to_lowercase();
    let is_a_norm = |step: &str| step.ends_with("norm") || step.starts_with("ln_");
    name.contains("bias") || name.contains("layernorm") || name.split('.').any(is_a_norm)
}

fn paired(
    groups: &[&[Parameter]],
    parameters: &[&Entry],
    group_of: &dyn Fn(&Entry) -> Option<usize>,
) -> Option<NamesByNumber> {
    let mut waiting: Vec<_> = groups.iter().map(|group| group.iter()).collect();
    let mut names = NamesByNumber::default();
    for parameter in parameters {
        let member = waiting.get_mut(group_of(parameter)?)?.next()?;
        if member.shape.as_ref().is_some_and(|shape| shape != parameter.tensor.shape()) {
            return None;
        }
        names.insert(member.number.clone(), parameter.name.clone());
    }
    let is_shown = groups.iter().copied().flatten().any(|member| member.shape.is_some());
    (is_shown && waiting.iter().all(|rest| rest.len() == 0)).then_some(names)
}
