//! Windows 10 and later.

pub mod files;
pub mod locks;
pub mod names;
pub mod process;
pub mod signals;

const ERROR_ACCESS_DENIED: i32 = 5;
const ERROR_SHARING_VIOLATION: i32 = 32;
