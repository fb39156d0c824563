//! optax's state, which has a tree like the parameters' for each moment: `opt_state.0.mu.NAME`.

use foldhash::HashSet;

use crate::error::Result;
use crate::format::flax;
use crate::layout::Tensors;
use crate::model::{Entry, key};

/// The state among `stored`, with each moment as `NAME.mu`. Counts and the like keep their keys.
pub fn view(stored: &[Entry], model: &Result<Tensors>) -> Option<Tensors> {
    let state =
        Vec::from_iter(stored.iter().filter(|it| flax::is_training_state(&it.name)).cloned());
    if state.is_empty() {
        return None;
    }
    let parameters: HashSet<&str> =
        model.iter().flat_map(|it| &it.entries).map(|it| &*it.name).collect();
    let by_parameter = |entry: &Entry| {
        let mut cuts =
            entry.name.match_indices('.').map(|(at, _)| (&entry.name[..at], &entry.name[at + 1..]));
        let (above, parameter) = cuts.find(|(_, rest)| parameters.contains(rest))?;
        // Flax's variables have the parameters under a key of their own.
        let moment = above.rsplit('.').find(|part| *part != "params")?;
        Some(entry.renamed(key::join(parameter, moment)))
    };
    let renamed =
        Vec::from_iter(state.iter().map(|it| by_parameter(it).unwrap_or_else(|| it.clone())));
    // Two transformations in a chain can have moments of one name.
    let is_distinct =
        renamed.iter().map(|it| &it.name).collect::<HashSet<_>>().len() == state.len();
    Some(if is_distinct { renamed } else { state }.into())
}
