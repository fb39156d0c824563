use std::path::Path;

use ckpt_numeric::DType;

use crate::engine::Engine;
use crate::error::{Error, Note, Result};
use crate::format::numpy;
use crate::layout::Checkpoint;
use crate::model::{Entry, Tensor};
use crate::source::output::{self, Staging, WritePolicy};
use crate::transform::elementwise;

impl Checkpoint {
    /// Writes one of this checkpoint's tensors as a `.npy` file.
    ///
    /// Floats that NumPy has no type for are widened to `F32`, which loses nothing, and a note says so.
    pub fn save_npy(
        &self,
        tensor: &Tensor,
        path: &Path,
        policy: WritePolicy,
        engine: &Engine,
    ) -> Result<Option<Note>> {
        tensor.require_values()?;
        let (dtype, shape) = (tensor.dtype(), tensor.shape());
        let is_native = numpy::header(dtype, &[]).is_some();
        let saved = if is_native { tensor.clone() } else { elementwise::cast(tensor, DType::F32)? };
        let header = numpy::header(saved.dtype(), shape)
            .ok_or_else(|| Error::unsupported("it has too many axes for NumPy"))?;

        self.require_not_input(path)?;
        output::require_vacant(path, policy)?;
        let ((folder, name), start) = (output::split(path)?, header.len() as u64);
        let mut staging = Staging::new(folder, start + saved.byte_len(), policy)?;
        let sink = staging.create(name, start + saved.byte_len())?;
        sink.write_at(0, &header)?;
        let entries = [Entry::new("", saved)];
        engine.scatter(&entries, &engine.meter("writing", &entries), |_, offset, bytes| {
            sink.write_at(start + offset, bytes)
        })?;
        staging.commit(&[])?;
        Ok((!is_native)
            .then(|| Note::new(format!("NumPy has no {dtype}, so the values are saved as F32"))))
    }
}
