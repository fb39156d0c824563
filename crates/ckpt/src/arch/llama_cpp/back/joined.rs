//! The weights that the converter may join, since they take the same input.

use foldhash::HashMap;

use crate::arch::Place;
use crate::arch::llama_cpp::changes::unblocked;
use crate::arch::llama_cpp::tensors::{GgufLink, Links};
use crate::error::Result;
use crate::model::{Entry, Tensor};

/// Each such module, and those whose rows it has one after another.
const JOINED: &[(&str, &[&str])] = &[
    ("attn_qkv", &["attn_q", "attn_k", "attn_v"]),
    ("attn_qkv_gate", &["attn_qkv", "attn_gate"]),
    ("ffn_gate_up_exps", &["ffn_gate_exps", "ffn_up_exps"]),
    ("ssm_beta_alpha", &["ssm_beta", "ssm_alpha"]),
];

/// The modules that may have `module` in them, itself first.
pub fn holders_of(module: &str) -> impl Iterator<Item = &str> {
    let holders = JOINED.iter().filter(move |(_, parts)| parts.contains(&module));
    [module].into_iter().chain(holders.map(|(holder, _)| *holder))
}

/// `entries`, with each joined weight as its parts where the model has those.
pub fn parted(entries: &[Entry], links: &Links) -> Result<Vec<Entry>> {
    let whole = links.all.iter().filter(|link| link.names.len() == 1);
    let by_name: HashMap<&str, &GgufLink> = whole.map(|link| (&*link.names[0], link)).collect();
    let mut parted = Vec::new();
    for entry in entries {
        let parts = links_in(&entry.name, &by_name);
        match parts.map(|parts| part(&entry.tensor, &parts)).transpose()?.flatten() {
            Some(parts) => parted.extend(parts),
            None => parted.push(entry.clone()),
        }
    }
    Ok(parted)
}

fn links_in<'a>(name: &str, by_name: &HashMap<&str, &'a GgufLink>) -> Option<Vec<&'a GgufLink>> {
    let (stack, layer, rest) = Place::split(name)?;
    let (module, leaf) = rest.split_once('.')?;
    let (_, parts) = JOINED.iter().find(|(holder, _)| *holder == module)?;
    parts
        .iter()
        .map(|part| by_name.get(&*format!("{stack}.{layer}.{part}.{leaf}")).copied())
        .collect()
}

/// `None` unless `joined` has just the rows of `parts`.
fn part(joined: &Tensor, parts: &[&GgufLink]) -> Result<Option<Vec<Entry>>> {
    let axis = usize::from(parts[0].is_stacked());
    let rows_of = |link: &GgufLink| link.slots[0].shape[0];
    let rows = parts.iter().map(|link| rows_of(link)).fold(0, u64::saturating_add);
    if joined.shape().get(axis) != Some(&rows) {
        return Ok(None);
    }
    let numbers = unblocked(joined)?;
    let mut entries = Vec::new();
    let mut start = 0;
    for link in parts {
        entries.push(Entry::new(&link.names[0], numbers.narrow(axis, start, rows_of(link))?));
        start += rows_of(link);
    }
    Ok(Some(entries))
}
