//! From a path to a checkpoint: which files belong together, and how they make one model.
//!
//! A layout does arithmetic on names, shapes and offsets. It may read a small tensor, such as a
//! step counter, and never bulk data.

mod assembly;
mod belongings;
mod checkpoint;
mod consolidated;
mod dcp;
mod decode;
mod deepspeed;
mod file;
mod folder;
mod index;
mod merge;
mod ollama;
mod open;
mod optimizer;
mod per_rank;
mod pipeline;
mod reindex;
mod revise;
mod shard_name;
mod shards;
mod split_gguf;
mod tensor_parallel;
mod weights;

pub use self::assembly::{Component, Distribution, Layout, Tensors};
pub use self::checkpoint::{Checkpoint, Piece, Scope, View};
pub use self::deepspeed::is_deepspeed_rank;
pub use self::deepspeed::reshard::Resharding;
pub use self::file::File;
pub use self::open::{OpenOptions, Weights, open};
pub use self::revise::Revised;
pub use self::shard_name::ShardName;
