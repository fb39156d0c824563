//! The command as users meet it. These tests use links, modes and signals as Unix has them.

#![cfg(unix)]

mod agreement;
mod archives;
mod bad_input;
mod check;
mod convert;
#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod crashes;
mod distributed;
mod edit;
mod folders;
mod frameworks;
mod identity;
mod jax;
mod limits;
mod loading;
mod megatron;
mod mend;
mod merge;
mod numbers;
mod other_frameworks;
mod parts;
mod prune;
mod rate;
#[cfg(not(feature = "no-report"))]
mod report;
mod reshard;
mod resume;
mod scan;
mod settings;
mod snapshots;
#[path = "../support/mod.rs"]
mod support;
mod terminal;
