//! The order of a model's `parameters()`, by which an optimizer numbers its state. A safetensors
//! file does not keep it. `scripts/tables/parameter_orders.py` takes the table from transformers.

use foldhash::HashMap;
use serde::Deserialize;

use crate::arch::names::{PEFT_WRAPPER, Wrappers};
use crate::model::{Entry, key};

const ORDERS: &str = include_str!("tables/orders.jsonl");
/// What follows a path of the table in a parameter's name, in order.
const LEAVES: [&str; 8] = [
    "",
    "weight",
    "bias",
    "lora_A.weight",
    "lora_B.weight",
    "lora_embedding_A",
    "lora_embedding_B",
    "lora_magnitude_vector",
];

#[derive(Deserialize)]
#[serde(untagged)]
enum OrderRow {
    /// With `*` for each number.
    Paths(Vec<String>),
    SameAs(String),
}

fn rows() -> impl Iterator<Item = (String, OrderRow)> {
    ORDERS.lines().skip(1).map(|line| serde_json::from_str(line).expect("the table is valid"))
}

/// The parameters among `entries`, which have their names in memory, in each order that they may
/// have. That is one order for a known `class`. Without one, as for an adapter, it is that of
/// each class which has all the names.
pub fn parameter_orders(class: Option<&str>, entries: &[Entry]) -> Vec<Vec<Entry>> {
    let wrappers = Wrappers::of(entries.iter().map(|entry| &*entry.name));
    let is_an_adapter = wrappers.list().iter().any(|wrapper| wrapper.contains(PEFT_WRAPPER));
    let owner = match class {
        Some(class) if !is_an_adapter => match rows().find(|(name, _)| name == class) {
            Some((_, OrderRow::SameAs(owner)) | (owner, OrderRow::Paths(_))) => Some(owner),
            None => return Vec::new(),
        },
        _ => None,
    };
    let names: Vec<String> = entries.iter().map(|entry| wrappers.strip(&entry.name)).collect();
    let order = |(class, row): (String, OrderRow)| {
        let OrderRow::Paths(paths) = row else { return None };
        if owner.as_ref().is_some_and(|owner| *owner != class) {
            return None;
        }
        let ranks = Ranks::of(&paths);
        let mut ranked = Vec::new();
        for (name, entry) in names.iter().zip(entries) {
            match ranks.sort_key(name) {
                Some(rank) => ranked.push((rank, entry)),
                None if owner.is_none() => return None,
                // A buffer.
                None => {}
            }
        }
        ranked.sort_by(|a, b| a.0.cmp(&b.0));
        Some(ranked.into_iter().map(|(_, entry)| entry.clone()).collect())
    };
    rows().filter_map(order).collect()
}

/// For each start of a path, where the first path with it is, and whether it is a whole path.
struct Ranks<'a>(HashMap<&'a str, (u64, bool)>);

impl<'a> Ranks<'a> {
    fn of(paths: &'a [String]) -> Self {
        let mut ranks = HashMap::default();
        for (path, rank) in paths.iter().zip(0..) {
            for (end, _) in path.match_indices('.') {
                ranks.entry(&path[..end]).or_insert((rank, false));
            }
            ranks.insert(&**path, (rank, true));
        }
        Self(ranks)
    }

    fn sort_key(&self, name: &str) -> Option<Vec<u64>> {
        let mut path = String::new();
        let mut ranks = Vec::new();
        let mut steps = name.split('.');
        while let Some(step) = steps.next() {
            path = key::join(&path, &key::kind(step));
            let &(rank, is_whole) = self.0.get(&*path)?;
            ranks.push(step.parse().unwrap_or(rank));
            if is_whole {
                let leaf = Vec::from_iter(steps).join(".");
                ranks.push(LEAVES.iter().position(|known| *known == leaf)? as u64);
                return Some(ranks);
            }
        }
        None
    }
}
