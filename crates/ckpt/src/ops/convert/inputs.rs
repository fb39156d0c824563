//! The files that a conversion reads, none of which may change before it ends.

use super::ConvertOptions;
use crate::layout::Checkpoint;
use crate::source::{Location, Span};

/// The checkpoint's files as it opened them, and its index, configs and adapters as they are now.
/// A store on a server pins its files' versions by itself.
pub fn of(checkpoint: &Checkpoint, options: &ConvertOptions) -> Vec<Span> {
    let homes = checkpoint.components().iter().filter_map(|component| component.home.as_ref());
    let mut others: Vec<Location> = homes.map(|home| home.join("config.json")).collect();
    others.push(checkpoint.location.clone());
    for adapter in options.merge_lora.iter().filter_map(|path| Location::parse(path).ok()) {
        if adapter.is_remote() {
            continue;
        }
        let folder = if adapter.is_folder() { adapter.clone() } else { adapter.parent() };
        let names = folder.list().unwrap_or_default().files;
        let names = names.iter().filter(|name| name.starts_with("adapter_"));
        others.extend(names.map(|name| folder.join(name)).chain([adapter]));
    }
    let others = others.iter().filter(|file| !file.is_remote()).filter_map(|file| file.open().ok());
    checkpoint.spans().into_iter().cloned().chain(others).collect()
}
