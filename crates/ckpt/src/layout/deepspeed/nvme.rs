//! Saves from stage 3 with the optimizer offloaded to NVMe.
//!
//! A group that is swapped out leaves an empty tensor in its rank's file (`_create_fp32_partitions`
//! in `runtime/zero/stage3.py`). `DeepSpeedEngine.save_checkpoint`, in 0.20, copies the swap files
//! to `offloaded_tensors/rankNN/`.

use super::model::ModelState;
use super::ranks::Rank;
use crate::error::{Error, Result};
use crate::model::Value;
use crate::source::Location;

const FOLDER: &str = "offloaded_tensors";

/// Fails if the masters of `ranks`, whose files are in `save`, were swapped out.
pub fn require_in_files(save: &Location, model: &ModelState<'_>, ranks: &[Rank<'_>]) -> Result<()> {
    let is_hollow = |group: &Value| {
        group.as_tensor().is_none_or(|flat| flat.has_shape() && flat.element_count() == 0)
    };
    if !ranks.iter().flat_map(Rank::masters).any(is_hollow) {
        return Ok(());
    }
    let folder = save.join(FOLDER);
    if folder.kind()?.is_some() {
        let error = Error::unsupported(
            "the run offloaded its weights and moments to NVMe, and this version cannot read the swap files",
        );
        return Err(error.in_file(folder).with_help(
            "load the save in DeepSpeed, and export the model with `save_16bit_model`",
        ));
    }
    let device = model.file.root().at("ds_config.zero_optimization.offload_optimizer.device");
    if device.and_then(Value::as_str) == Some("nvme") {
        let error = Error::missing_file("the run offloaded its weights to NVMe, and it is missing");
        return Err(error.in_file(folder).with_help("copy it into the save's folder"));
    }
    Ok(())
}
