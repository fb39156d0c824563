//! Where an export's value comes from.

use super::{Export, ExportSource, Fingerprint};
use crate::engine::Engine;
use crate::error::Result;
use crate::format::writer::Metadata;
use crate::layout::Checkpoint;

/// One checkpoint, or what is worked out from several. All that follows is the same for each.
pub trait Origin {
    /// The checkpoint whose metadata carries over.
    fn lead(&self) -> &Checkpoint;

    /// The other checkpoints that are read.
    fn others(&self) -> Vec<&Checkpoint> {
        Vec::new()
    }

    /// `source` is the lead, with how the options ask for a checkpoint to be read.
    fn read(&self, source: &ExportSource<'_>, engine: &Engine) -> Result<Export>;

    /// How the output was made, for its metadata.
    fn record(&self) -> Option<&str> {
        None
    }

    /// The output's metadata, in place of the lead's.
    fn metadata(&self) -> Option<&Metadata> {
        None
    }

    /// Whether the output may take the place of the files of `input`, which is read for it.
    fn may_replace(&self, _input: &Checkpoint) -> bool {
        false
    }

    /// As [`Pass::fingerprint`](super::Pass::fingerprint), for all but the lead.
    fn fingerprint(&self, _fingerprint: &mut Fingerprint) -> Result<()> {
        Ok(())
    }
}

impl Origin for Checkpoint {
    fn lead(&self) -> &Checkpoint {
        self
    }

    fn read(&self, source: &ExportSource<'_>, _: &Engine) -> Result<Export> {
        source.read().map_err(|error| error.in_file(&self.location))
    }
}
