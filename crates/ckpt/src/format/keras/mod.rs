//! What Keras adds to HDF5: the `.keras` archive, and a config that can carry code.
//!
//! ```text
//! model.keras    a zip of metadata.json, config.json and model.weights.h5, or a folder of them
//! model.h5       Keras 2's whole model, with the config as JSON in the attribute model_config
//! ```

mod weights_record;

use std::sync::Arc;

use self::weights_record::WeightsRecord;
use super::safetensors::METADATA;
use super::{Audited, Contents, Flaw, Format, FormatRow, ZipReader, hdf5, json};
use crate::error::{Error, Result};
use crate::model::{Value, key, untied};
use crate::source::zip::Records;
use crate::source::{Location, Span};
use crate::wording::text;

const WEIGHTS: &str = "model.weights.h5";
const CONFIG: &str = "config.json";
const FACTS: &str = "metadata.json";
/// The attribute in which Keras 2 has the config. An archive's is shown under the same key.
const MODEL_CONFIG: &str = "model_config";
/// Layers that load a program of another kind when they are made.
const LOADERS: [(&str, &str); 2] =
    [("TFSMLayer", "loads a SavedModel"), ("TorchModuleWrapper", "unpickles a torch module")];

pub static ROW: FormatRow = FormatRow {
    zip: Some(ZipReader { claims: is_archive, read: read_archive }),
    audit: Some(audit),
    metadata_section: Some(METADATA),
    is_training_state,
    ..FormatRow::read_only("Keras", &["keras"])
};

/// A model inside another has its optimizer under its own path, as in `generator/optimizer/vars/0`.
pub fn is_training_state(name: &str) -> bool {
    let mut owners = name.split('/').zip(name.split('/').skip(1));
    name.starts_with("optimizer/")
        || name.starts_with("optimizer_weights/")
        || owners.any(|(owner, member)| names_an_optimizer(owner) && member == "vars")
}

/// Whether an object's attribute of this name holds an optimizer, as `d_optimizer` does in a GAN.
pub fn names_an_optimizer(attribute: &str) -> bool {
    attribute == "optimizer" || attribute.ends_with("_optimizer")
}

fn is_archive(records: &Records) -> bool {
    records.contains_key(WEIGHTS) && records.contains_key(CONFIG)
}

fn read_archive(_: &Span, records: &Records) -> Result<Contents> {
    let facts = records.get(FACTS).map(|facts| json::parse(&facts.loaded()?)).transpose()?;
    let config = json::text(&records[CONFIG].loaded()?)?;
    let record = Arc::new(WeightsRecord::new(records[WEIGHTS].clone()));
    let weights = hdf5::read(&Span::whole(record.clone()))?;
    let stored = key::tensors(&weights.root);
    let model = untied(stored.iter().filter(|entry| !is_training_state(&entry.name)));
    record.verify_after(model.iter().map(|it| it.tensor.byte_len()).fold(0, u64::saturating_add));
    let own = [facts.as_ref(), weights.root.child(METADATA)].into_iter().flatten();
    let plain = [(Value::text(MODEL_CONFIG), Value::text(&config))].into_iter();
    let plain = Value::map(plain.chain(own.flat_map(Value::entries).cloned()));
    let version = plain.child("keras_version").and_then(Value::as_str);
    let form = version.map(|version| format!("saved by {version}"));
    let tensors = weights.root.entries().iter().filter(|(_, value)| value.as_tensor().is_some());
    let root = Value::map([(Value::text(METADATA), plain)].into_iter().chain(tensors.cloned()));
    Ok(Contents { format: Format::Keras, form, root, ..weights })
}

/// Finds the layers that run code when Keras loads the model.
pub fn audit(file: &Audited<'_>) -> Vec<Flaw> {
    let own = file.contents.root.child(METADATA).and_then(|plain| plain.child(MODEL_CONFIG));
    let folder = file.location.parent();
    let (holder, bytes) = match own.and_then(Value::as_str) {
        Some(text) => (file.location.clone(), Ok(Span::new_bytes(text.as_bytes()))),
        None if is_unzipped_model(&folder, &file.location.name()) => {
            (folder.join(CONFIG), folder.join(CONFIG).open())
        }
        None => return Vec::new(),
    };
    let mut flaws = Vec::new();
    match bytes.and_then(|bytes| json::parse(&bytes)) {
        Ok(config) => find_code(&config, &holder, &mut flaws),
        Err(error) if error.is_circumstantial() => flaws.push(Flaw::Damage(error)),
        Err(error) => {
            let message = text!("the model's config cannot be read: {}", error.message());
            flaws.push(Flaw::Damage(Error::damaged(message).in_file(&holder)));
        }
    }
    flaws
}

fn is_unzipped_model(folder: &Location, weights: &str) -> bool {
    weights.starts_with("model")
        && weights.ends_with(".weights.h5")
        && folder.join(CONFIG).is_file()
}

fn find_code(config: &Value, file: &Location, flaws: &mut Vec<Flaw>) {
    let class = config.child("class_name").and_then(Value::as_str).unwrap_or_default();
    let about = |what: &str| {
        let name = config.at("config.name").and_then(Value::as_str).unwrap_or("with no name");
        let error = Error::invalid(format!("the {class} layer {name} {what}")).in_file(file);
        error.with_help("unless you trust its source, load only what `ckpt convert` exports of it")
    };
    // A registered class is spelled `package>Class`.
    match class.rsplit('>').next().unwrap_or(class) {
        "Lambda" if has_bytecode(config) => {
            return flaws.push(Flaw::RunsCode(about("holds Python bytecode, which Keras runs")));
        }
        "Lambda" => flaws.push(Flaw::MayRunCode(about("calls a function that the file names"))),
        "__lambda__" => {
            let error =
                about("").with_message("its config holds Python bytecode, which Keras runs");
            flaws.push(Flaw::RunsCode(error));
        }
        class => {
            let loader = LOADERS.iter().find(|(name, _)| *name == class);
            flaws.extend(loader.map(|(_, what)| Flaw::MayRunCode(about(what))));
        }
    }
    config.branches().for_each(|inner| find_code(inner, file, flaws));
}

/// Keras 3 wraps marshalled code as `__lambda__`, and Keras 2 gives its type as `lambda`.
fn has_bytecode(config: &Value) -> bool {
    let says = |key: &str, word: &str| config.child(key).and_then(Value::as_str) == Some(word);
    says("class_name", "__lambda__")
        || ["function_type", "output_shape_type", "mask_type"].iter().any(|key| says(key, "lambda"))
        || config.branches().any(has_bytecode)
}
