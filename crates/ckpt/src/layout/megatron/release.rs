//! What makes a DCP in `release/` a run that Megatron starts from.

use super::run::{RELEASE, TRACKER};
use super::{common, torch_dist};
use crate::error::Result;
use crate::format::pytorch;
use crate::model::Value;

/// The files, by their paths from the run's folder. The tracker is last, as it vouches for the rest.
pub fn release_files() -> Result<Vec<(String, Vec<u8>)>> {
    let backend = r#"{"sharded_backend": "torch_dist", "sharded_backend_version": 1}"#;
    // Megatron holds any `args` against its own, and fails on one that is left out.
    let state = [("checkpoint_version", Value::Float(3.0)), ("iteration", Value::Int(0))];
    let state = Value::map(state.map(|(key, value)| (Value::text(key), value)));
    Ok(vec![
        (format!("{RELEASE}/{}", torch_dist::BACKEND), backend.into()),
        (format!("{RELEASE}/{}", common::FILE), pytorch::save(&state)?),
        (TRACKER.to_owned(), RELEASE.into()),
    ])
}
