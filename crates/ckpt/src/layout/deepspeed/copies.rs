//! The places, beyond the model view and its other precision, where a save repeats a weight.

use super::RankFiles;
use super::names::FileKind;
use super::ranks::Rank;
use crate::error::{Error, Result};
use crate::layout::File;
use crate::model::Tensor;

/// Whether an optimizer without ZeRO has fp32 weights of its own.
pub(super) fn keeps_masters(files: &RankFiles<'_>) -> bool {
    let has_them =
        |file: &File| Rank::of(file).is_ok() || file.root().at("optimizer.fp32_groups").is_some();
    files.opened.iter().flatten().any(has_them)
}

/// Stage 3 has the buffers on every rank, and stage 2 has the frozen parameters twice.
pub fn of(files: &[File], name: &str, whole: &Tensor) -> Result<Vec<Tensor>> {
    let mut copies = Vec::new();
    for file in files {
        let is_stage_3 =
            matches!(FileKind::of(file.name()), Some(FileKind::Model { dp: Some(_), .. }));
        let stored = |section: &str| file.root().child(section)?.child(name)?.as_tensor().cloned();
        copies.extend(stored("module").filter(|copy| copy.shape() == whole.shape()));
        let whole_fragment = if is_stage_3 { None } else { stored("frozen_param_fragments") };
        match whole_fragment {
            Some(copy) if copy.shape() != whole.shape() => {
                let message = "it is frozen and cut over model-parallel ranks, so it cannot be set as a whole";
                return Err(
                    Error::unsupported(message).with_help("set each rank's piece in its own file")
                );
            }
            copy => copies.extend(copy),
        }
    }
    Ok(copies)
}
