//! Python's buffers, which tensors are read into and made from, with no copy in between.

use std::num::NonZero;
use std::sync::LazyLock;

use ckpt::Engine;
use pyo3::buffer::PyBuffer;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::errors::Result;
use crate::job::Job;
use crate::options::dtype;
use crate::tensor::Tensor;

/// A read of this little is over before a thread for it could start.
const BRIEF_BYTES: usize = 1 << 20;
/// Made once, since counting the cores takes longer than such a read.
static BRIEF: LazyLock<Engine> = LazyLock::new(|| Engine::default().threads(NonZero::<usize>::MIN));

/// Fills each buffer with its tensor's bytes.
#[pyfunction]
pub fn read(py: Python<'_>, reads: Vec<(Py<Tensor>, PyBuffer<u8>)>, job: Job) -> Result<()> {
    let mut places = Vec::new();
    for (tensor, buffer) in reads.iter().filter(|(_, buffer)| buffer.len_bytes() > 0) {
        if buffer.readonly() || !buffer.is_c_contiguous() {
            return Err(PyValueError::new_err("a buffer must be writable and contiguous").into());
        }
        #[expect(unsafe_code)]
        // SAFETY: `reads` keeps the buffer alive and in place, and it is writable and contiguous.
        // `ckpt._arrays` has just allocated it, and lets nothing else see it until this returns.
        let bytes = unsafe {
            std::slice::from_raw_parts_mut(buffer.buf_ptr().cast::<u8>(), buffer.len_bytes())
        };
        places.push((&tensor.get().0, bytes));
    }
    match places.iter().map(|(_, bytes)| bytes.len()).sum::<usize>() {
        ..BRIEF_BYTES => Ok(py.detach(|| BRIEF.read(places))?),
        _ => job.run(py, |engine| engine.read(places)),
    }
}

/// A tensor that is a view of `memory`. `offset` and `strides` count elements.
#[pyfunction]
pub fn lend(
    memory: PyBuffer<u8>,
    dtype_name: &str,
    shape: Vec<u64>,
    offset: u64,
    strides: Vec<i64>,
) -> Result<Tensor> {
    if !memory.is_c_contiguous() {
        return Err(PyValueError::new_err("a buffer must be contiguous").into());
    }
    let tensor = ckpt::Tensor::lent(Lent(memory), dtype(dtype_name)?, &shape, offset, &strides)?;
    Ok(Tensor::unnamed(&tensor))
}

/// A buffer that is contiguous.
struct Lent(PyBuffer<u8>);

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        if self.0.len_bytes() == 0 {
            return &[];
        }
        #[expect(unsafe_code)]
        // SAFETY: the buffer is contiguous, and holding it keeps its memory alive and in place. As
        // with any call that releases the GIL, other threads must not change the array meanwhile.
        unsafe {
            std::slice::from_raw_parts(self.0.buf_ptr().cast::<u8>(), self.0.len_bytes())
        }
    }
}
