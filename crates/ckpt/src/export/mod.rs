//! An export is a value. An [`Origin`] makes it, each [`Pass`] changes it, and a [`Target`] turns it
//! into the description of files. Nothing here writes.

mod adapters;
mod extraction;
mod fingerprint;
mod given;
mod losses;
mod members;
mod merge;
mod one_model;
mod origin;
pub mod passes;
mod side_files;
mod source;
mod targets;
mod untie;
mod value;

pub use self::adapters::MergeAdapters;
pub use self::extraction::{Extract, TUNED};
pub use self::fingerprint::Fingerprint;
pub use self::given::Given;
pub use self::members::{Member, Members};
pub use self::merge::{BaseUse, Merge, MergeMethod, MergeRecipe};
pub use self::origin::Origin;
pub use self::side_files::{SideFiles, is_side_file};
pub use self::source::ExportSource;
pub use self::targets::{Content, Output, Target};
pub use self::value::{Export, Item, Model};
use crate::engine::Engine;
use crate::error::Result;

/// One change to an export: to its tensors and, where they must follow, its config and side files.
pub trait Pass {
    fn apply(&self, export: &mut Export, engine: &Engine) -> Result<()>;

    /// Records the options and files that the result depends on, so that a resumed export is not
    /// finished with others.
    fn fingerprint(&self, _fingerprint: &mut Fingerprint) -> Result<()> {
        Ok(())
    }
}
