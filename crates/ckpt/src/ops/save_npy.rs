//! Saving one tensor for NumPy.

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
        let (saved, note) = self.prepare_npy(tensor, path, policy)?;
        let header = numpy::header(saved.dtype(), saved.shape())?;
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
        let _watch = engine.watch();
        // A member of an archive has one checksum, which also covers its other tensors.
        let files = self.spans();
        let read = tensor.bytes_by_file();
        files.iter().filter(|it| read.contains_key(it.file())).try_for_each(|it| it.verify())?;
        staging.commit(&files)?;
        Ok(note)
    }

    /// Fails where [`Self::save_npy`] would before it reads, and gives its note. It writes nothing.
    #[doc(hidden)]
    pub fn plan_npy(
        &self,
        tensor: &Tensor,
        path: &Path,
        policy: WritePolicy,
    ) -> Result<Option<Note>> {
        Ok(self.prepare_npy(tensor, path, policy)?.1)
    }

    /// The tensor in a dtype that NumPy has, once `path` is known to be free.
    fn prepare_npy(
        &self,
        tensor: &Tensor,
        path: &Path,
        policy: WritePolicy,
    ) -> Result<(Tensor, Option<Note>)> {
        tensor.require_data()?;
        self.require_not_input(path)?;
        output::require_vacant(path, policy)?;
        let dtype = tensor.dtype();
        if numpy::can_hold(dtype) {
            return Ok((tensor.clone(), None));
        }
        let note = Note::new(format!("NumPy has no {dtype}, so the values are saved as F32"));
        Ok((elementwise::cast(tensor, DType::F32)?, Some(note)))
    }
}
