//! Diffusion models and their LoRAs: Stable Diffusion, SDXL and FLUX.
//!
//! Each model has two namings, diffusers' and that of its original code, and a LoRA in either can
//! go into a base in either. `namings` pairs them, [`Base`] finds a module's rows by both, and
//! `lora` reads the many ways to spell a pair of factors.

mod base;
mod components;
mod identify;
pub mod lora;
mod namings;

pub use self::base::{Base, Rows};
pub use self::components::ComponentKind;
pub use self::identify::Diffusion;
