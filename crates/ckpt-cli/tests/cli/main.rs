//! The command as users meet it.

mod bad_input;
mod convert;
mod distributed;
mod folders;
mod snapshots;
#[path = "../support/mod.rs"]
mod support;
mod terminal;
