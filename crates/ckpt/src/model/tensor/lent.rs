//! Tensors whose bytes stay in another program's arrays.

use std::sync::Arc;

use ckpt_numeric::DType;

use super::Tensor;
use crate::error::{Error, Result};
use crate::source::{Source, Span};

impl Tensor {
    /// The tensor whose element `[i, j, …]` is number `offset + i * strides[0] + j * strides[1] + …`
    /// in `memory`, which is not copied. A value of 4 bits takes a whole byte there.
    #[doc(hidden)]
    pub fn lent(
        memory: impl AsRef<[u8]> + Send + Sync + 'static,
        dtype: DType,
        shape: &[u64],
        offset: u64,
        strides: &[i64],
    ) -> Result<Self> {
        let memory = Span::whole(Arc::new(Lent(memory)));
        let view = |dtype| Self::flat(dtype, &memory)?.strided(shape, offset, strides);
        match dtype {
            DType::F4 | DType::I4 | DType::U4 => view(DType::U8)?.packed_in_pairs(dtype),
            _ if dtype.block_elements() == 1 => view(dtype),
            _ => Err(Error::unsupported(format!("an array cannot be packed as {dtype}"))
                .with_help("cast it to a wider type")),
        }
    }
}

struct Lent<M>(M);

impl<M: AsRef<[u8]> + Send + Sync> Source for Lent<M> {
    fn file(&self) -> &str {
        ""
    }

    fn len(&self) -> u64 {
        self.0.as_ref().len() as u64
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        buffer.copy_from_slice(&self.0.as_ref()[offset as usize..][..buffer.len()]);
        Ok(())
    }
}
