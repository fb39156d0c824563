use std::path::Path;

use ckpt_numeric::DType;

use super::write;
use crate::engine::Engine;
use crate::error::{Note, Result};
use crate::format::numpy;
use crate::format::writer::{Blueprint, Frame};
use crate::layout::Checkpoint;
use crate::model::{Entry, Tensor};
use crate::source::output::{self, Staging, WritePolicy};
use crate::transform::elementwise;

impl Checkpoint {
    /// Writes one of this checkpoint's tensors as a `.npy` file.
    ///
    /// Floats and blocks that NumPy has no type for are widened to `F32`, which loses nothing, and a note says so.
    pub fn save_npy(
        &self,
        tensor: &Tensor,
        path: &Path,
        policy: WritePolicy,
        engine: &Engine,
    ) -> Result<Option<Note>> {
        tensor.require_data()?;
        let (dtype, shape) = (tensor.dtype(), tensor.shape());
        let is_native = numpy::can_hold(dtype);
        let saved = if is_native { tensor.clone() } else { elementwise::cast(tensor, DType::F32)? };
        let header = numpy::header(saved.dtype(), shape)?;

        self.require_not_input(path)?;
        output::require_vacant(path, policy)?;
        let ((folder, name), start) = (output::split(path)?, header.len() as u64);
        let mut staging = Staging::new(folder, start + saved.byte_len(), policy)?;
        let blueprint = Blueprint {
            offsets: vec![start],
            len: start + saved.byte_len(),
            frame: Frame::Fixed(header),
        };
        let entries = [Entry::new("", saved)];
        write::tensors(
            &entries,
            &blueprint,
            &staging.create(&name)?,
            engine,
            &engine.meter("writing", &entries),
        )?;
        staging.commit(&self.spans())?;
        Ok((!is_native)
            .then(|| Note::new(format!("NumPy has no {dtype}, so the values are saved as F32"))))
    }
}
