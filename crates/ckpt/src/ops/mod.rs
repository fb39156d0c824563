//! What users ask of a checkpoint. None of it knows one layout from another.

pub mod check;
pub mod convert;
pub mod diff;
pub mod edit;
pub mod get;
pub mod heat_map;
pub mod history;
mod index;
pub mod list;
pub mod merge;
mod metadata;
mod mirror;
mod obsolete;
pub mod outline;
pub mod output_file;
mod replace;
pub mod reshard;
pub mod run;
pub mod save;
mod save_npy;
pub mod scan;
pub mod stats;
pub mod summary;
mod write;
