//! The names of the files in a tag folder.

use crate::error::{Error, Result};
use crate::source::{Listing, Location};
use crate::text::{skeleton, some_of};
use crate::wording::text;

const MAX_COUNTED: usize = 1 << 20;

/// What a file is. `mp` is a model-parallel rank, and `dp` a data-parallel one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FileKind {
    /// Only stage 3 has one for each data-parallel rank.
    Model {
        mp: u64,
        dp: Option<u64>,
    },
    /// One layer of a pipeline, or one tensor-parallel slice of it.
    Layer {
        slice: u64,
        layer: u64,
    },
    /// Old releases keep an expert of all layers in one file.
    Expert {
        mp: u64,
        layer: Option<u64>,
        expert: u64,
    },
    Optimizer {
        mp: u64,
        dp: u64,
    },
    /// The optimizer of an expert-parallel rank, without ZeRO.
    ExpertOptimizer,
}

impl FileKind {
    pub fn of(name: &str) -> Option<Self> {
        let (shape, numbers) =
            skeleton(name.strip_suffix("_states.pt")?.trim_start_matches("bf16_"));
        let numbers: Vec<u64> = numbers
            .iter()
            .map(|digits| digits.parse::<u32>().ok().map(u64::from))
            .collect::<Option<_>>()?;
        Some(match (&*shape, &numbers[..]) {
            ("mp_rank_#_model", &[mp]) => Self::Model { mp, dp: None },
            ("zero_pp_rank_#_mp_rank_#_model", &[dp, mp]) => Self::Model { mp, dp: Some(dp) },
            ("layer_#-model", &[layer]) => Self::Layer { slice: 0, layer },
            ("layer_#-model_#-model", &[layer, slice]) => Self::Layer { slice, layer },
            ("layer_#_expert_#_mp_rank_#_model", &[layer, expert, mp]) => {
                Self::Expert { mp, layer: Some(layer), expert }
            }
            ("expert_#_mp_rank_#_model", &[expert, mp]) => Self::Expert { mp, layer: None, expert },
            ("zero_pp_rank_#_mp_rank_#_optim" | "zero_pp_rank_#_mp_rank_#optim", &[dp, mp]) => {
                Self::Optimizer { mp, dp }
            }
            ("expp_rank_#_mp_rank_#_optim", _) => Self::ExpertOptimizer,
            _ => return None,
        })
    }

    pub fn is_optimizer(self) -> bool {
        matches!(self, Self::Optimizer { .. } | Self::ExpertOptimizer)
    }
}

/// Whether `name` is that of a rank's model or optimizer file, of which resharding writes new ones.
pub fn is_deepspeed_rank(name: &str) -> bool {
    matches!(FileKind::of(name), Some(FileKind::Model { .. } | FileKind::Optimizer { .. }))
}

pub struct Names {
    pub folder: Location,
    /// Sorted by kind, and so by the numbers of ranks, never as text.
    pub files: Vec<(FileKind, String)>,
}

impl Names {
    pub fn of(folder: &Location, listing: &Listing) -> Result<Self> {
        let mut files: Vec<_> = listing
            .files
            .iter()
            .filter_map(|name| Some((FileKind::of(name)?, name.clone())))
            .collect();
        files.sort_by_key(|(kind, _)| *kind);
        if let Some([(_, a), (_, b)]) =
            files.array_windows().find(|[a, b]| a.0 == b.0 && a.0 != FileKind::ExpertOptimizer)
        {
            return Err(Error::damaged(format!("{a} and {b} are of the same rank"))
                .with_help("move the older one away"));
        }
        Ok(Self { folder: folder.clone(), files })
    }

    fn kinds(&self) -> impl Iterator<Item = FileKind> {
        self.files.iter().map(|(kind, _)| *kind)
    }

    pub fn model_parallel_ranks(&self) -> u64 {
        let rank = |kind| {
            if let FileKind::Model { mp, .. } | FileKind::Optimizer { mp, .. } = kind {
                mp
            } else {
                0
            }
        };
        self.kinds().map(rank).max().unwrap_or(0) + 1
    }

    /// In a pipeline, how many slices each layer is in.
    pub fn tensor_parallel_ranks(&self) -> Option<u64> {
        self.kinds()
            .filter_map(|kind| {
                if let FileKind::Layer { slice, .. } = kind { Some(slice + 1) } else { None }
            })
            .max()
    }

    pub fn has_experts(&self) -> bool {
        self.kinds().any(|kind| matches!(kind, FileKind::Expert { .. }))
    }

    pub fn has_optimizer_files(&self) -> bool {
        self.kinds().any(|kind| matches!(kind, FileKind::Optimizer { .. }))
    }

    pub fn has_model_file_for_each_rank(&self) -> bool {
        self.kinds().any(|kind| matches!(kind, FileKind::Model { dp: Some(_), .. }))
    }

    /// Fails unless `found`, which is sorted, is the ranks 0 to `world_size` - 1 of `kind`.
    pub fn require_ranks(
        &self,
        found: &[u64],
        world_size: u64,
        kind: impl Fn(u64) -> FileKind,
    ) -> Result<()> {
        // The world size is from a file, and so may be anything.
        let mut absent =
            (0..world_size).filter(|rank| found.binary_search(rank).is_err()).take(MAX_COUNTED);
        if let Some(rank) = absent.next() {
            let error =
                self.missing(kind(rank), &format!("the file of rank {rank}, of {world_size},"));
            let message = match some_of(absent, 8) {
                others if others.is_empty() => return Err(error),
                others => text!("{}, and so for rank {others}", error.message()),
            };
            return Err(error.with_message(message));
        }
        match found.get(world_size as usize) {
            Some(&stray) => Err(Error::damaged(format!("the run had only {world_size} ranks"))
                .in_file(self.path(kind(stray)))
                .with_help("it is left from an earlier run; move it away")),
            None => Ok(()),
        }
    }

    pub fn missing(&self, kind: FileKind, what: &str) -> Error {
        let error = Error::missing_file(format!("{what} is missing")).in_file(self.path(kind));
        error.with_help("each node writes its own ranks' files, so gather them in one folder")
    }

    fn path(&self, kind: FileKind) -> Location {
        let prefix =
            if self.files.iter().any(|(_, name)| name.starts_with("bf16_")) { "bf16_" } else { "" };
        let name = match kind {
            FileKind::Model { mp, dp: None } => format!("mp_rank_{mp:02}_model"),
            FileKind::Model { mp, dp: Some(dp) } => {
                format!("zero_pp_rank_{dp}_mp_rank_{mp:02}_model")
            }
            FileKind::Layer { layer, .. } => format!("layer_{layer:02}-*model"),
            FileKind::Expert { mp, layer, expert } => {
                format!(
                    "{}expert_{expert}_mp_rank_{mp:02}_model",
                    layer.map(|layer| format!("layer_{layer}_")).unwrap_or_default()
                )
            }
            FileKind::Optimizer { mp, dp } => {
                format!("{prefix}zero_pp_rank_{dp}_mp_rank_{mp:02}_optim")
            }
            FileKind::ExpertOptimizer => "expp_rank_*_optim".to_owned(),
        };
        self.folder.join(&format!("{name}_states.pt"))
    }
}
