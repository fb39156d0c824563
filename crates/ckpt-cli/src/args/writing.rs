//! The arguments that say how files are written.

use ckpt::{ConvertOptions, Engine, Part, WritePolicy};
use clap::Args;

use crate::cluster::{Cluster, Host};
use crate::interrupt::interruptible;

/// The flags of every command that writes files.
#[derive(Args)]
pub struct Writing {
    /// Show what would be done, and change nothing
    #[arg(short = 'n', long, help_heading = "Output")]
    pub dry_run: bool,

    /// Replace files that exist, once the new ones are safely on disk
    #[arg(short, long, help_heading = "Output")]
    force: bool,

    /// Wait until new files are on disk too
    #[arg(long, help_heading = "Output")]
    sync: bool,
}

impl Writing {
    pub fn policy(&self) -> WritePolicy {
        let mut policy = WritePolicy::default();
        policy.force = self.force;
        policy.sync = self.sync;
        policy
    }

    /// The word before a file's name, once the work is done.
    pub fn verb(&self) -> &'static str {
        if self.dry_run { "would write" } else { "wrote" }
    }
}

/// The flags of an export, which can be resumed or shared among machines.
#[derive(Args)]
pub struct Delivery {
    /// Keep each shard once it is finished, and skip those that an earlier run with --resume finished
    #[arg(long, help_heading = "Large jobs")]
    resume: bool,

    /// Write share I of N of the shards, with I from 0 or from 1; implies --resume
    #[arg(long, value_name = "I/N", help_heading = "Large jobs")]
    part: Option<Part>,

    #[command(flatten)]
    cluster: Cluster,

    #[command(flatten)]
    pub writing: Writing,
}

impl Delivery {
    pub fn engine(&self, engine: Engine, host: &Host) -> anyhow::Result<Engine> {
        match self.cluster.is_used() {
            // Nothing needs clearing away, so Ctrl-C can end the wait for the workers at once.
            true => self.cluster.engine(engine, host, 0),
            false => Ok(interruptible(engine)?),
        }
    }

    pub fn options(&self) -> ConvertOptions {
        let mut options = ConvertOptions::default();
        options.resume = self.resume;
        options.part = self.part;
        options.dry_run = self.writing.dry_run;
        options.policy = self.writing.policy();
        options
    }
}
