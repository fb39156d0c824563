//! One tensor from the copies that several ranks hold.

use crate::error::{Error, Result};
use crate::model::{Computed, Tensor, with_scratch};

/// The tensor that all `copies` should be. Whatever is read of it is read from each and compared,
/// so copies that have drifted apart are an error and never a silent choice.
pub fn agreed(copies: &[Tensor]) -> Result<Tensor> {
    let first = copies.iter().find(|copy| !copy.has_shape()).or(copies.first());
    let first = first.ok_or_else(|| Error::damaged("there is no copy of it"))?;
    if !first.has_shape() || copies.iter().all(|copy| copy.is_tied_to(first)) {
        return Ok(first.clone());
    }
    if let Some(other) =
        copies.iter().find(|copy| (copy.dtype(), copy.shape()) != (first.dtype(), first.shape()))
    {
        return Err(Error::damaged(format!(
            "its copies should be alike, but are {first} and {other}"
        )));
    }
    Tensor::computed(first.dtype(), first.shape(), Agreed(copies.to_vec()))
}

struct Agreed(Vec<Tensor>);

impl Computed for Agreed {
    fn inputs(&self) -> &[Tensor] {
        &self.0
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.0[0].read(offset, out)?;
        with_scratch(out.len(), |other| {
            for (number, copy) in self.0.iter().enumerate().skip(1) {
                copy.read(offset, other)?;
                if other != out {
                    let file = |copy: &Tensor| {
                        copy.pieces().first().map(|piece| piece.file.clone()).unwrap_or_default()
                    };
                    let error = Error::damaged(format!(
                        "its replicas disagree: copy {number} is not copy 0, in {}",
                        file(&self.0[0])
                    ));
                    return Err(error.in_file(file(copy)).with_help(
                        "the files may come from different saves; --view stored shows each copy",
                    ));
                }
            }
            Ok(())
        })
    }
}
