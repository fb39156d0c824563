//! A universal checkpoint: `zero/PARAMETER/{fp32,exp_avg,…}.pt`, beside the original model files.
//!
//! From stages 1 and 2, each file is `{"param": tensor}`. From stage 3, it is a bare flat tensor.

use foldhash::HashMap;

use super::RankFiles;
use super::model::{Masters, ModelState};
use super::names::Names;
use crate::error::{Error, Note, Result};
use crate::layout::assembly::Assembly;
use crate::layout::{File, Layout, OpenOptions, Tensors, Weights, shards};
use crate::model::{Entry, Role, Tensor, element_count, key};

pub const FOLDER: &str = "zero";
const MASTER: &str = "fp32";

pub fn open(names: &Names, options: &OpenOptions) -> Result<Assembly> {
    let model_files = RankFiles::open(names, options)?;
    let state = ModelState::of(&model_files, 0)?;
    let shapes: indexmap::IndexMap<String, Vec<u64>> =
        state.groups()?.into_iter().flatten().collect();

    let listing = names.folder.join(FOLDER).list()?;
    let mut paths: Vec<String> =
        listing.files.iter().map(|name| format!("{FOLDER}/{name}")).collect();
    for parameter in &listing.folders {
        let inside = names.folder.join(FOLDER).join(parameter).list()?.files;
        paths.extend(inside.iter().map(|name| format!("{FOLDER}/{parameter}/{name}")));
    }
    paths.retain(|path| path.ends_with(".pt"));
    let files = shards::open_all(&names.folder, &paths, options)?;

    let mut found = HashMap::default();
    let mut moments = Vec::new();
    for file in &files {
        let Some((parameter, field)) =
            file.name()[FOLDER.len() + 1..].trim_end_matches(".pt").split_once('/')
        else {
            continue;
        };
        match field {
            "step" => {}
            MASTER => drop(found.insert(parameter, tensor(file, shapes.get(parameter))?)),
            _ => moments.extend(file.claim(vec![Entry::new(
                key::join(parameter, field),
                tensor(file, shapes.get(parameter))?,
            )])),
        }
    }
    let master = |name: &String| {
        let missing = || {
            shards::missing(
                &names.folder,
                &format!("{FOLDER}/{name}/{MASTER}.pt"),
                "the file of this parameter",
            )
        };
        Ok((name.clone(), found.get(name.as_str()).cloned().ok_or_else(missing)?))
    };
    let masters: Result<Masters> = shapes.keys().chain(&listing.folders).map(master).collect();

    let model = match (options.weights, names.model_parallel_ranks()) {
        (Some(Weights::Half), 1) => state.half(),
        (Some(Weights::Half), _) => Err(Error::unsupported("the 16-bit weights are still in model-parallel pieces")),
        (_, 1) => masters.and_then(|masters| state.with_masters(masters)),
        _ => masters.map(|masters| Tensors {
            entries: masters.into_iter().map(|(name, tensor)| Entry::new(name, tensor).with_role(Role::Trainable)).collect(),
            notes: vec![Note::warning("buffers and frozen parameters are left out, as they are still in model-parallel pieces")],
        }),
    };
    // Every parameter has the same files, so a name that only some have is missing from the rest.
    let fields: indexmap::IndexSet<&str> =
        moments.iter().filter_map(|moment| moment.name.rsplit('.').next()).collect();
    let present: foldhash::HashSet<&String> = paths.iter().collect();
    let mut expected = listing.folders.iter().flat_map(|parameter| {
        fields.iter().map(move |field| format!("{FOLDER}/{parameter}/{field}.pt"))
    });
    let lost = expected
        .find(|path| !present.contains(path))
        .map(|path| shards::missing(&names.folder, &path, "this part of the optimizer's state"));
    let optimizer = Some(lost.map_or_else(|| Ok(moments.into()), Err));
    let files = model_files.into_readable().into_iter().chain(files).collect();
    Ok(Assembly::new(Layout::DeepSpeed, "DeepSpeed universal checkpoint", files, model)
        .with_training_views(optimizer, None))
}

fn tensor(file: &File, shape: Option<&Vec<u64>>) -> Result<Tensor> {
    let shaped = file.root().child("param").and_then(|tensor| tensor.as_tensor());
    match (shaped, file.root().as_tensor(), shape) {
        (Some(shaped), ..) => Ok(shaped.clone()),
        (None, Some(flat), Some(shape)) if flat.element_count() == element_count(shape)? => {
            flat.cut(0, shape)
        }
        _ => {
            Err(file.damaged("it does not hold a parameter of the shape that the model file lists"))
        }
    }
}
