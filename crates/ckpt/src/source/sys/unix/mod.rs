//! Linux and macOS.

pub mod files;
pub mod locks;
pub mod names;
pub mod process;
pub mod signals;
