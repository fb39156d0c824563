//! From a path to a checkpoint: which files belong together, and how they make one model.
//!
//! A layout does arithmetic on names, shapes and offsets. It may read a small tensor, such as a
//! step counter, and never bulk data.

pub mod archive;
mod assembly;
mod belongings;
mod checkpoint;
mod configs;
mod consolidated;
mod consumer;
mod dcp;
mod decode;
mod deepspeed;
mod file;
mod folder;
mod index;
mod inventory;
mod keras;
pub mod megatron;
mod merge;
mod meta;
mod newest;
mod ollama;
mod open;
pub mod optimizer;
mod orbax;
mod per_rank;
mod pipeline;
mod reindex;
mod revise;
mod row;
mod shard_name;
mod sharded;
mod shards;
mod single;
mod split_gguf;
mod step_name;
mod tensor_parallel;
mod tensorflow;
mod tracker;
mod translation;
mod unzipped;
mod weights;

pub use self::assembly::{Component, Distribution, Tensors};
pub use self::checkpoint::{Checkpoint, Piece, Scope, View};
pub use self::configs::TRAINER_STATE;
pub use self::consumer::Consumer;
pub use self::deepspeed::reshard::Resharding;
pub use self::file::File;
pub use self::inventory::{Discovery, Inventory};
pub use self::open::{OpenOptions, Weights, by_prefix, open, unfinished_conversion};
pub use self::orbax::is_uncommitted;
pub use self::per_rank::ACTOR;
pub use self::revise::Revised;
pub use self::row::{FileRole, is_rank_file};
use self::row::{LayoutRow, layouts};
pub use self::shard_name::{ShardName, is_data_file, is_looked_for};
pub use self::step_name::{epoch_number, has_false_step, step_number, step_word_at};
pub use self::tracker::Tracker;
pub use self::translation::{Foreign, Recognized, Translation};

layouts! {
    /// One file.
    Single => single::ROW,
    /// Files that each hold some of the tensors, whole.
    Sharded => sharded::ROW,
    /// A diffusers pipeline: a folder for each model.
    Diffusers => pipeline::ROW,
    /// What a DeepSpeed engine saves.
    #[serde(rename = "deepspeed")]
    DeepSpeed => deepspeed::ROW,
    /// Weights that are cut along an axis, a piece for each device.
    TensorParallel => tensor_parallel::ROW,
    /// What `torch.distributed.checkpoint` saves.
    Dcp => dcp::ROW,
    /// A `torch.save` from each rank, of DTensors or ShardedTensors.
    PerRank => per_rank::ROW,
    /// Keras's weights in several files, with a map of them.
    KerasShards => keras::ROW,
    /// A SavedModel, or a folder of TensorFlow's checkpoints.
    #[serde(rename = "tensorflow")]
    TensorFlow => tensorflow::ROW,
    /// Megatron's file for each rank. Its `torch_dist` saves are [`Self::Dcp`].
    Megatron => megatron::ROW,
    /// A save of Orbax's, or a folder of them.
    Orbax => orbax::ROW,
    /// What `torch.save` wrote, unzipped into a folder.
    Unzipped => unzipped::ROW,
}
