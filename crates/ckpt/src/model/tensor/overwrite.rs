//! A recipe run backwards: from new values for a tensor, to writes to where its bytes are stored.

use std::sync::Arc;

use ckpt_numeric::DType;

use super::{Recipe, Tensor, links, with_scratch};
use crate::error::Result;
use crate::source::{Source, Span, Write};

impl Tensor {
    /// The writes after which `bytes` would be read from `offset`. Nothing is read or written yet.
    pub(crate) fn overwrite(&self, offset: u64, bytes: &Span) -> Result<Vec<Write>> {
        let mut writes = Vec::new();
        match &self.0.recipe {
            _ if bytes.len() == 0 => {}
            Recipe::Absent(reason) => return Err(reason.clone()),
            Recipe::Stored(span) => writes
                .push(Write { target: span.slice(offset, bytes.len())?, bytes: bytes.clone() }),
            Recipe::Window { base, offset: start } => {
                writes = base.overwrite(start + offset, bytes)?
            }
            Recipe::Strided(view) => view.scatter(offset, bytes, &mut |offset, run| {
                view.base.overwrite(offset, &run).map(|more| writes.extend(more))
            })?,
            Recipe::Chain(parts) => {
                for (part, range, at) in links(parts, offset..offset + bytes.len()) {
                    writes.extend(
                        part.overwrite(range.start, &bytes.slice(at, range.end - range.start)?)?,
                    );
                }
            }
            Recipe::Grid(grid) => writes = grid.overwrite(self.dtype(), offset, bytes)?,
            Recipe::Computed(computed) => writes = computed.overwrite(offset, bytes)?,
        }
        Ok(writes)
    }

    /// The stored ranges that it is read from.
    pub(crate) fn targets(&self) -> Result<Vec<Span>> {
        let writes = self.overwrite(0, &Span::zeros(self.byte_len()))?;
        Ok(writes.into_iter().map(|write| write.target).collect())
    }

    /// Its logical bytes, which can be read from any offset.
    pub(crate) fn bytes(&self) -> Span {
        match &self.0.recipe {
            Recipe::Stored(span) => span.clone(),
            _ => Span::whole(Arc::new(Logical(self.clone()))),
        }
    }

    /// All of `bytes` as a tensor with one axis.
    pub(crate) fn flat(dtype: DType, bytes: &Span) -> Result<Self> {
        Self::stored(
            dtype,
            &[bytes.len() / dtype.block_bytes().max(1) * dtype.block_elements()],
            bytes,
            0,
        )
    }
}

struct Logical(Tensor);

impl Source for Logical {
    fn file(&self) -> &str {
        ""
    }

    fn len(&self) -> u64 {
        self.0.byte_len()
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let block = self.0.dtype().block_bytes().max(1);
        let skip = (offset % block) as usize;
        match (skip + buffer.len()).next_multiple_of(block as usize) {
            padded if padded == buffer.len() => self.0.read(offset, buffer),
            padded => with_scratch(padded, |whole| {
                self.0.read(offset - skip as u64, whole)?;
                buffer.copy_from_slice(&whole[skip..][..buffer.len()]);
                Ok(())
            }),
        }
    }
}
