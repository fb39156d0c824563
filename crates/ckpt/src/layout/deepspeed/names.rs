//! The names of the files in a tag folder.

use std::collections::BTreeMap;

use crate::error::{Error, Result};
use crate::source::Location;
use crate::text::skeleton;

const MODEL_FILE: &str = "mp_rank_00_model_states.pt";

pub fn is_state_file(name: &str) -> bool {
    name.contains("mp_rank_")
        && (name.ends_with("_model_states.pt") || name.ends_with("_optim_states.pt"))
}

pub struct Names {
    pub folder: Location,
    pub model: String,
    /// By the number of the rank, never as text.
    pub optimizers: BTreeMap<u64, String>,
    bf16: bool,
}

impl Names {
    pub fn of(folder: &Location) -> Result<Self> {
        let listing = folder.list()?;
        let mut names = Self {
            folder: folder.clone(),
            model: MODEL_FILE.to_owned(),
            optimizers: BTreeMap::new(),
            bf16: false,
        };
        for name in
            listing.files.iter().filter(|name| name.ends_with("_states.pt") && *name != MODEL_FILE)
        {
            let (shape, numbers) = skeleton(name.trim_start_matches("bf16_"));
            match (&*shape, &numbers[..]) {
                ("zero_pp_rank_#_mp_rank_#_optim_states.pt", [rank, "00"]) => {
                    names.bf16 = name.starts_with("bf16_");
                    if let Some(other) = rank
                        .parse()
                        .ok()
                        .and_then(|rank| names.optimizers.insert(rank, name.clone()))
                    {
                        return Err(Error::damaged(format!(
                            "{other} and {name} are both rank {rank}"
                        ))
                        .with_help("move the older one away"));
                    }
                }
                _ => {
                    let error = Error::unsupported(
                        "only ZeRO stages 1 and 2 can be put together by this version",
                    );
                    return Err(error
                        .in_file(folder.join(name))
                        .with_help("each of the files opens by itself"));
                }
            }
        }
        if !listing.has_file(MODEL_FILE) {
            return Err(names.missing(
                MODEL_FILE,
                "the model file, which has the parameters' names and shapes,",
            ));
        }
        Ok(names)
    }

    pub fn optimizer_files(&self) -> Vec<String> {
        self.optimizers.values().cloned().collect()
    }

    /// Fails unless the optimizer files are those of ranks 0 to `world_size` - 1.
    pub fn require_ranks(&self, world_size: u64) -> Result<()> {
        if let Some(rank) = (0..world_size).find(|rank| !self.optimizers.contains_key(rank)) {
            let prefix = if self.bf16 { "bf16_" } else { "" };
            let name = format!("{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt");
            return Err(self
                .missing(&name, &format!("the optimizer file of rank {rank}, of {world_size},")));
        }
        match self.optimizers.range(world_size..).next() {
            Some((_, stray)) => Err(Error::damaged(format!("the run had only {world_size} ranks"))
                .in_file(self.folder.join(stray))
                .with_help("it is left from an earlier run; move it away")),
            None => Ok(()),
        }
    }

    fn missing(&self, name: &str, what: &str) -> Error {
        let error =
            Error::missing_file(format!("{what} is missing")).in_file(self.folder.join(name));
        error.with_help("each node writes its own ranks' files; gather them in one folder")
    }
}
