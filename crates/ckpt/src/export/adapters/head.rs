//! An adapter can change what a model puts out: its class, its labels, its vocabulary. The config
//! follows.

use ckpt_numeric::DType;
use indexmap::IndexMap;

use super::peft::Merger;
use super::weights::{BaseTensor, BaseTensors};
use crate::arch::file_names::CONFIG;
use crate::arch::peft::{AdapterTensors, PeftSettings};
use crate::arch::transformers::Class;
use crate::arch::{Anatomy, Config, Fit, names};
use crate::error::{Error, Note, Result};
use crate::export::side_files::SideFiles;
use crate::model::{Tensor, Value, key};
use crate::text::some_of;
use crate::transform::elementwise::cast;
use crate::transform::rows;

/// The model that was adapted. If that has another head than the base, the base becomes it.
pub fn adapted_model(
    tensors: &AdapterTensors,
    settings: &PeftSettings,
    weights: &mut BaseTensors,
    config: &mut Option<Config>,
    notes: &mut Vec<Note>,
) -> Result<Anatomy> {
    let Some(config) = config else {
        let anatomy = Anatomy::as_class(&Config::derived(None), settings.class());
        return weights.use_naming(&anatomy.naming).map(|()| anatomy);
    };
    let base = Anatomy::for_entries(config, &weights.entries());
    let trained = settings.adapted_class(config);
    let brings_a_head = |class: &Class| {
        let mut whole = tensors.copies.keys().chain(tensors.shared.keys());
        let is_of_a_head =
            |name: &String| class.has_module(name) && key::under(name, &class.trunk).is_none();
        class.trunk_module().is_some() && whole.any(is_of_a_head)
    };
    let is_another = |class: &Class| {
        Some(&*class.name) != base.class_name() && Some(&*class.model_type) == config.model_type()
    };
    let Some(class) = trained.filter(|class| is_another(class) && brings_a_head(class)) else {
        return weights.use_naming(&base.naming).map(|()| base);
    };

    config.set_class(&class.name);
    let anatomy = Anatomy::of(config);
    weights.use_naming(&anatomy.naming)?;
    // A head of the same name, with the same shape, is another head all the same.
    let is_replaced =
        |name: &str| tensors.copies.contains_key(name) && key::under(name, &class.trunk).is_none();
    let foreign =
        weights.loaded_names().filter(|name| !class.has_module(name) || is_replaced(name));
    let foreign: Vec<String> = foreign.map(str::to_owned).collect();
    let mut dropped: Vec<String> = foreign.iter().flat_map(|name| weights.remove(name)).collect();
    weights.respell(&anatomy.naming)?;
    let entries = weights.entries();
    let fit = Fit::of(&anatomy, &entries)?;
    for at in fit.spare.into_iter().chain(fit.obsolete) {
        dropped.extend(weights.remove(&entries[at].name));
    }
    let without = if dropped.is_empty() {
        String::new()
    } else {
        format!(", without the base's {}", some_of(dropped, 3))
    };
    notes.push(Note::new(format!("the adapter makes it a {}{without}", class.name)));
    Ok(anatomy)
}

/// Whether a tensor that the base model lacks can be of a head that the adapter brings.
pub fn may_gain(anatomy: &Anatomy, settings: &PeftSettings, name: &str) -> bool {
    match anatomy.class() {
        Some(class) => class.has_module(name) && class.trunk_module().is_some(),
        None => settings.classifies() && name.split('.').count() <= 3,
    }
}

/// `reshaped` has the old shape of each tensor that has a new one.
pub fn follow(
    merger: &mut Merger<'_>,
    reshaped: &IndexMap<BaseTensor, Vec<u64>>,
    config: Option<&mut Config>,
    adapters_files: &SideFiles,
) -> Result<()> {
    let mut explained = grow_vocabulary(merger, reshaped)?;
    let labels = merger
        .anatomy
        .class()
        .and_then(|class| merger.weights.by_loaded_name(class.labels.as_ref()?));
    if let Some(labels) = &labels {
        let module = labels.name().trim_end_matches(".weight");
        explained.extend([labels.name().to_owned(), key::join(module, "bias")]);
    }
    if let Some((site, old)) =
        reshaped.iter().find(|(site, _)| !explained.iter().any(|name| name == site.name()))
    {
        let new = merger.weights.get(site)?;
        let error = Error::invalid(format!(
            "it is {:?} in the adapter, and {old:?} in the base model",
            new.shape()
        ));
        if merger.anatomy.class().is_some() {
            return Err(error.at_key(site.name()).with_help("the adapter is for another model"));
        }
        merger
            .notes
            .push(Note::warning(format!("{}; the config must follow", error.at_key(site.name()))));
    }

    let Some(config) = config else { return Ok(()) };
    if let Some((name, rows)) = grown_embedding(merger, reshaped)? {
        let rows = Value::integer(rows.into());
        let section = merger.anatomy.section_of(&name);
        config.set(&key::join(section, "vocab_size"), rows.clone());
        if config.get("vocab_size").is_some() || config.get(section).is_none() {
            config.set("vocab_size", rows);
        }
    }
    match labels {
        Some(labels) => name_labels(
            merger.weights.get(&labels)?.row_count(),
            config,
            adapters_files,
            merger.notes,
        ),
        None => Ok(()),
    }
}

/// The name of the embedding and its new number of rows, if that has changed.
fn grown_embedding(
    merger: &Merger<'_>,
    reshaped: &IndexMap<BaseTensor, Vec<u64>>,
) -> Result<Option<(String, u64)>> {
    let Some(name) = merger.anatomy.embedding(merger.weights.loaded_names()) else {
        return Ok(None);
    };
    let site = BaseTensor::Loaded(name.to_owned());
    let Some(old) = reshaped.get(&site) else { return Ok(None) };
    let new = merger.weights.get(&site)?;
    Ok((new.shape().get(1..) == old.get(1..)).then(|| (name.to_owned(), new.row_count())))
}

/// Makes sure that all that has a row for each token has grown with the embedding, and names it.
fn grow_vocabulary(
    merger: &mut Merger<'_>,
    reshaped: &IndexMap<BaseTensor, Vec<u64>>,
) -> Result<Vec<String>> {
    let Some((embedding, rows)) = grown_embedding(merger, reshaped)? else { return Ok(Vec::new()) };
    let head = merger.anatomy.head().unwrap_or_default();
    let mut all =
        vec![embedding.clone(), key::join(head.trim_end_matches(".weight"), "bias"), head];
    for tie in merger.anatomy.ties(merger.weights.loaded_names()) {
        if all.contains(&tie.copy) || all.contains(&tie.original) {
            all.extend([tie.copy, tie.original]);
        }
    }
    for site in all.iter().filter_map(|name| merger.weights.by_loaded_name(name)) {
        let own = merger.weights.get(&site)?.row_count();
        if own != rows {
            let error = Error::invalid(format!(
                "it has {own} rows, and the adapter gives {embedding} {rows}"
            ));
            return Err(error
                .at_key(site.name())
                .with_help("save the adapter again, with save_embedding_layers=True"));
        }
    }
    if let Some(site) = merger.weights.by_loaded_name(names::LOGITS_BIAS) {
        let bias = cast(&merger.weights.get(&site)?, DType::F32)?;
        let kept = bias.element_count().min(rows);
        let zeros = rows::zeros(&[rows - kept])?;
        merger
            .weights
            .put(&site, Tensor::chain(&[bias.cut(0, &[kept])?, zeros])?.cut(0, &[1, rows])?)?;
    }
    merger.notes.push(Note::new(format!("the adapter makes the vocabulary {rows} tokens")));
    Ok(all)
}

/// An adapter has no names for its labels, but a config that was saved beside it may.
fn name_labels(
    count: u64,
    config: &mut Config,
    adapters_files: &SideFiles,
    notes: &mut Vec<Note>,
) -> Result<()> {
    const MAX_LABELS: u64 = 1 << 20;
    let named = |config: &Config| config.get("id2label").map(|names| names.entries().len() as u64);
    let theirs =
        adapters_files.json(CONFIG)?.map(Config::new).filter(|theirs| named(theirs) == Some(count));
    if let Some(theirs) = theirs {
        for name in ["id2label", "label2id", "problem_type"] {
            if let Some(value) = theirs.get(name) {
                config.set(name, value.clone());
            }
        }
    } else if named(config).unwrap_or(2) != count && count <= MAX_LABELS {
        let label = |id: u64| Value::text(&format!("LABEL_{id}"));
        config.set(
            "id2label",
            Value::map((0..count).map(|id| (Value::text(&id.to_string()), label(id)))),
        );
        config.set(
            "label2id",
            Value::map((0..count).map(|id| (label(id), Value::integer(id.into())))),
        );
        notes.push(Note::new(format!(
            "the adapter does not name its {count} labels, so they are LABEL_0 and so on"
        )));
    }
    if config.get("num_labels").is_some() {
        config.set("num_labels", Value::integer(count.into()));
    }
    Ok(())
}
