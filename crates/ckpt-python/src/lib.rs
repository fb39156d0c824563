//! `ckpt._native`, on which `python/ckpt` is built.
//!
//! Options come in as dicts, and results go out as the JSON that the command prints. Nothing here
//! knows NumPy or torch: Python allocates the arrays, and the engine fills or reads their buffers.

mod buffers;
mod check;
mod checkpoint;
mod command;
mod errors;
mod job;
mod keywords;
mod merge;
mod options;
mod pause;
mod pickle;
mod recover;
mod runs;
mod save;
mod scan;
mod tensor;
mod values;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::buffers::{lend, read};
    #[pymodule_export]
    use crate::check::check;
    #[pymodule_export]
    use crate::checkpoint::Checkpoint;
    #[pymodule_export]
    use crate::command::{perform, run};
    #[pymodule_export]
    use crate::merge::{extract_lora, merge};
    #[pymodule_export]
    use crate::pickle::{Node, Pickle};
    #[pymodule_export]
    use crate::recover::recover;
    #[pymodule_export]
    use crate::runs::{history, prune, saves};
    #[pymodule_export]
    use crate::save::save;
    #[pymodule_export]
    use crate::scan::scan;
    #[pymodule_export]
    use crate::tensor::{Tensor, dtype_name};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn init(_module: &pyo3::Bound<'_, pyo3::types::PyModule>) -> pyo3::PyResult<()> {
        ckpt::on_pause(crate::pause::log);
        Ok(())
    }
}
