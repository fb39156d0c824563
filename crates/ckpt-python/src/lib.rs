//! `ckpt._native`, on which `python/ckpt` is built.
//!
//! Options come in as dicts, and results go out as the JSON that the command prints. Nothing here
//! knows NumPy or torch: Python allocates the arrays, and the engine fills their buffers.

mod checkpoint;
mod command;
mod errors;
mod job;
mod keywords;
mod merge;
mod options;
mod pause;
mod pickle;
mod runs;
mod tensor;
mod values;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::checkpoint::{Checkpoint, check, history, recover, scan};
    #[pymodule_export]
    use crate::command::{perform, run};
    #[pymodule_export]
    use crate::merge::{extract_lora, merge};
    #[pymodule_export]
    use crate::pickle::{Node, Pickle};
    #[pymodule_export]
    use crate::runs::{prune, saves};
    #[pymodule_export]
    use crate::tensor::{Tensor, dtype_name, read};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn init(_module: &pyo3::Bound<'_, pyo3::types::PyModule>) -> pyo3::PyResult<()> {
        ckpt::on_pause(crate::pause::log);
        Ok(())
    }
}
