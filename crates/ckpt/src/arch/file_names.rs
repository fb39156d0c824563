//! The files of settings in a model's folder. A tokenizer's are in [`super::tokenizer`].

pub const CONFIG: &str = "config.json";
pub const GENERATION: &str = "generation_config.json";
/// sentence-transformers lists the folders of a model's further stages in it.
pub const STAGES: &str = "modules.json";
