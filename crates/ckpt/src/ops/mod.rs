//! What users ask of a checkpoint. None of it knows one layout from another.

pub mod convert;
pub mod get;
pub mod list;
pub mod outline;
mod save_npy;
pub mod summary;
