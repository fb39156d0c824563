//! `--executor`. The scheduler is the host program's: the Python package brings Ray.
//!
//! A worker gets the driver's own command line, and makes the library call that it stands for.

use std::error::Error;
use std::sync::Arc;

use anyhow::Context;
use ckpt::{Engine, Executor};
use clap::{Args, ValueEnum};

pub type Host = Option<Arc<dyn Executor>>;

/// The flag of every command that can run on many machines.
#[derive(Args)]
pub struct Cluster {
    /// Run on the nodes of a cluster that shares these files; needs the Python package's ray extra
    #[arg(long, value_enum, ignore_case = true, help_heading = "Large jobs")]
    executor: Option<ExecutorName>,
}

#[derive(Clone, Copy, ValueEnum)]
enum ExecutorName {
    /// The Ray cluster that RAY_ADDRESS names or that runs here, or else a new local one
    Ray,
}

impl Cluster {
    pub fn is_used(&self) -> bool {
        self.executor.is_some()
    }

    /// `engine`, for the command's call number `call`.
    pub fn engine(&self, engine: Engine, host: &Host, call: usize) -> anyhow::Result<Engine> {
        if !self.is_used() {
            return Ok(engine);
        }
        let host = host.clone().context(
            "--executor ray needs the Python package: install ckpt-rs[ray], and run `python -m ckpt`",
        )?;
        Ok(engine.executor(Arc::new(Numbered { host, call })))
    }
}

/// Puts the number of the call before each task, since `check` makes one for each path.
struct Numbered {
    host: Arc<dyn Executor>,
    call: usize,
}

impl Executor for Numbered {
    fn run(&self, task: &[u8]) -> Result<Vec<Vec<u8>>, Box<dyn Error + Send + Sync>> {
        self.host.run(&[&(self.call as u64).to_le_bytes(), task].concat())
    }
}

/// The number of the call, and the library's task.
pub fn split(task: &[u8]) -> anyhow::Result<(usize, &[u8])> {
    let (call, task) = task.split_first_chunk().context("the task is garbled")?;
    Ok((u64::from_le_bytes(*call) as usize, task))
}
