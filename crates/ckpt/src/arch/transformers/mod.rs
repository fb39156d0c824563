//! transformers' namings: on disk, as `save_pretrained` writes a model, and in memory, as
//! `state_dict` and PEFT see it.
//!
//! The tables are facts about transformers' classes, which `scripts/tables/transformers_facts.py`
//! takes from the library itself.

mod blueprint;
mod naming;
mod order;
mod rule;
mod steps;
mod tables;

pub use self::blueprint::{Blueprint, Need, Unmet, Wanted};
pub use self::naming::{Link, Naming};
pub use self::order::parameter_orders;
pub use self::steps::{Step, stack, unstack};
pub use self::tables::{Class, Part, TieDefault, known_settings, look_up};
