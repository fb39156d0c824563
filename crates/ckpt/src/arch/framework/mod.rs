//! What the namings of all training frameworks have in common.
//!
//! A [`Naming`] is a table from the roles of slots to a framework's names, and is followed in both
//! directions. A [`Decoder`] stands between a framework's settings and a Hugging Face config.

mod choice;
mod decoder;
mod naming;
mod row;

pub use self::choice::choose_config;
pub use self::decoder::{Decoder, Experts, no_counterpart, take_linear_factor, take_llama3_band};
pub use self::naming::Naming;
pub use self::row::{Join, Row};
