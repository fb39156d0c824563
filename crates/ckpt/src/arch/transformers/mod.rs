//! transformers' namings: on disk, as `save_pretrained` writes a model, and in memory, as
//! `state_dict` and PEFT see it.
//!
//! The tables are facts about transformers' classes, which the scripts in `scripts/tables` take from
//! the library itself.

mod naming;
mod order;
mod rule;
mod steps;
mod tables;
mod trace;

pub use self::naming::{Link, Naming};
pub use self::order::parameter_orders;
pub use self::steps::{Operation, stack, unstack};
pub use self::tables::{Class, ConfigClass, Submodel, TieDefault, known_settings};
pub use self::trace::{Need, Trace, TracedNeed, Unmet};
