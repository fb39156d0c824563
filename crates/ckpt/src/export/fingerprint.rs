//! What must be the same for two processes' shards to belong to one conversion.
//!
//! It is stored in the ledger, and later releases compare it: add fields, and change none. It has
//! no absolute path and no inode, which differ from node to node.

use serde_json::{Map, Value, json};
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

use super::Output;
use crate::arch::file_names::CONFIG;
use crate::error::Result;
use crate::layout::{Checkpoint, Component};
use crate::source::{Location, Span};
use crate::wording::{Setting, Text, text};

/// The plans of the first release have none. That release copied fewer side files, and cut a GGUF
/// by the size of its tensors alone.
const REVISION: u64 = 2;

#[derive(Default)]
pub struct Fingerprint {
    options: Map<String, Value>,
    checkpoint_files: Vec<(String, Location)>,
    inputs: Vec<(String, Location)>,
}

impl Fingerprint {
    pub fn option(&mut self, setting: Setting, value: impl serde::Serialize) {
        self.options.insert(setting.flag().to_owned(), json!(value));
    }

    /// What no one option stands for. `name` is the subject of "has changed".
    pub fn fact(&mut self, name: &str, value: impl serde::Serialize) {
        self.options.insert(name.to_owned(), json!(value));
    }

    /// Takes in the files of another source, whose names may be those of this one's.
    pub fn take_files(&mut self, source: &str, other: Self) {
        let named = |(name, file)| (format!("{source}: {name}"), file);
        self.checkpoint_files.extend(other.checkpoint_files.into_iter().map(named));
        self.inputs.extend(other.inputs.into_iter().map(named));
    }

    /// Its files, and the configs beside them.
    pub(super) fn checkpoint(&mut self, checkpoint: &Checkpoint) {
        for file in checkpoint.files().iter().filter(|file| file.bytes.is_some()) {
            self.checkpoint_files.push((file.name().to_owned(), file.location.clone()));
        }
        for Component { prefix, home, .. } in checkpoint.components() {
            if let Some(home) = home {
                self.input(format!("{prefix}/{CONFIG}").trim_start_matches('/'), home.join(CONFIG));
            }
        }
    }

    /// The file that `setting` names.
    pub fn option_file(&mut self, setting: Setting, file: Location) {
        self.input(setting.flag(), file);
    }

    /// Another file, which need not exist.
    pub fn input(&mut self, name: impl Into<String>, file: Location) {
        self.inputs.push((name.into(), file));
    }

    pub fn other_inputs(&self) -> impl Iterator<Item = &Location> {
        self.inputs.iter().map(|(_, file)| file)
    }

    /// As it is stored.
    pub fn plan(&self, outputs: &[Output]) -> Result<Value> {
        let mut inputs = Map::new();
        for (name, file) in self.checkpoint_files.iter().chain(&self.inputs) {
            let stamped = || file.is_file().then(|| stamp(&file.open()?)).transpose();
            inputs.extend(file.unless_cut_off(stamped)?.map(|stamp| (name.clone(), stamp)));
        }
        let outputs = Map::from_iter(outputs.iter().map(digest));
        Ok(
            json!({"inputs": inputs, "options": self.options, "outputs": outputs, "revision": REVISION}),
        )
    }

    /// In words, the first thing in the plan `then` that is otherwise `now`.
    pub fn change(then: &Value, now: &Value) -> Option<Text> {
        let first = |part: &str| {
            let (then, now) = (then[part].as_object()?, now[part].as_object()?);
            let differs = |key: &&String| stated(then.get(*key)) != stated(now.get(*key));
            then.keys().chain(now.keys()).find(differs).cloned()
        };
        let named = |key: String| Setting::from_flag(&key).map_or_else(|| key.into(), Text::from);
        (first("options").map(|flag| text!("{} has changed", named(flag))))
            .or_else(|| {
                first("inputs").map(|file| text!("the source has changed ({})", named(file)))
            })
            .or_else(|| first("outputs").map(|file| text!("what goes in {file} has changed")))
    }

    /// The names of the files in `plan`, if the first release made it.
    pub fn first_release_outputs(plan: &Value) -> Option<Vec<String>> {
        let outputs = plan["outputs"].as_object()?;
        plan.get("revision").is_none().then(|| outputs.keys().cloned().collect())
    }
}

/// An option that is off is the same as one that a release did not have.
fn stated(value: Option<&Value>) -> Option<&Value> {
    value.filter(|value| !value.is_null() && **value != json!(false) && **value != json!([]))
}

/// Another step has files of the same sizes, and after a copy, perhaps of the same times. Its
/// counters are near the start of a file, and a zip's checksums at the end.
fn stamp(file: &Span) -> Result<Value> {
    const END_BYTES: usize = 16 << 10;
    let tail = file.tail(file.len().saturating_sub(END_BYTES as u64))?;
    let ends = [file.head(END_BYTES)?, tail.head(END_BYTES)?].concat();
    Ok(json!([file.len(), file.revision(), format!("{:032x}", xxh3_128(&ends))]))
}

/// A small file is written by the last process, so only its name matters.
fn digest(output: &Output) -> (String, Value) {
    let mut hasher = Xxh3::new();
    for entry in output.entries() {
        let described = json!([entry.name, entry.tensor.dtype().name(), entry.tensor.shape()]);
        hasher.update(described.to_string().as_bytes());
    }
    (output.name.clone(), format!("{:032x}", hasher.digest128()).into())
}
