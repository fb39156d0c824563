//! Whether the tensors make the model that they should: its shapes and scales.

use foldhash::HashSet;
use indexmap::IndexMap;

use super::CheckOptions;
use super::finding::{FindingKind, Findings};
use super::layers::{self, StatedLayers};
use super::loading::{GivenConfig, Subject};
use crate::arch::review::{MIXED, Review};
use crate::arch::transformers::Trace;
use crate::arch::{Anatomy, Architecture, Config, Family, Fit, Misfit, llama_cpp, loose, names};
use crate::engine::Engine;
use crate::error::{Error, ErrorKind, Result, Severity};
use crate::layout::{Checkpoint, File, View, is_rank_file};
use crate::model::{Entry, Value, key};
use crate::text::{count, some_of};
use crate::transform::quantized;

/// Without `options`, its tokenizer is not read.
pub fn examine(
    checkpoint: &Checkpoint,
    entries: &[Entry],
    options: Option<&CheckOptions>,
    findings: &mut Findings,
    engine: &Engine,
) -> Result<()> {
    // One shard or one rank's file is only a part, and says so.
    let is_one_rank = |file: &File| is_rank_file(file.name());
    let is_a_part = checkpoint.is_one_shard()
        || checkpoint.layout_row().is_one_file && checkpoint.files().iter().any(is_one_rank);
    let given =
        GivenConfig::read(options.and_then(|options| options.config.as_deref()), checkpoint)?;
    let config = match &given {
        Some(given) => Some(given.config.root()),
        None => checkpoint.config().unwrap_or_else(|error| {
            findings.error(error);
            None
        }),
    };
    let plain = decoded(checkpoint, entries, is_a_part, findings);
    if is_a_part {
        return Ok(());
    }
    let place = |error: Error, entry: &Entry| {
        let file = Some(entry.tensor.file()).filter(|file| !file.is_empty());
        error.in_file(file.map_or(checkpoint.location.to_string(), str::to_owned))
    };
    let is_hollow =
        |entry: &&Entry| entry.tensor.shape() == [0] && key::ends_with(&entry.name, "weight");
    let hollow: Vec<&Entry> = entries.iter().filter(is_hollow).collect();
    if let Some(first) = hollow.first() {
        let names = some_of(hollow.iter().map(|entry| &entry.name), 3);
        let error = Error::invalid(format!(
            "{} saved with no values, as ZeRO-3's placeholders are: {names}",
            count(hollow.len(), "weight")
        ));
        let help = "the values are only in the DeepSpeed save; export that with `ckpt convert`";
        findings.add(
            Severity::Error,
            FindingKind::Placeholder,
            place(error, first).with_help(help),
        );
    }

    let sizes = checkpoint.architecture(config, entries);
    let is_declared = !sizes.inferred && !checkpoint.layout_row().has_several_models;
    let family = match llama_cpp::is_naming_of(entries) {
        true => llama_cpp::family_of(&sizes),
        false => sizes.family.as_deref().and_then(Family::named),
    };
    let family = family.filter(|family| is_declared && family.has_slots());
    let trace = config
        .filter(|_| family.is_none() && !llama_cpp::is_naming_of(entries))
        .and_then(|config| Trace::of(&Anatomy::for_entries(&Config::new(config.clone()), &plain)));
    let stated = StatedLayers {
        traced: trace.map(|trace| trace.lists),
        layers: if is_declared { sizes.layers } else { None },
        config,
        is_uniform: family.is_some_and(Family::is_uniform),
        source: layers::source(checkpoint, given.as_ref(), config, &sizes),
    };
    let has_layers = !names::are_of_an_adapter(entries);
    let mut review = Review::default();
    if has_layers {
        review.knows_absent_layers =
            layers::absent(&checkpoint.location, &plain, &stated, findings);
    }
    let base = options.and_then(|options| options.base.as_deref());
    let subject = Subject {
        checkpoint,
        entries,
        plain: &plain,
        given: given.as_ref(),
        base,
        with_tokenizer: options.is_some(),
    };
    subject.examine(&mut review, findings, engine)?;

    // Without a consumer that knows the model, its sizes and the likeness of its layers still say much.
    if has_layers {
        layers::uneven(&checkpoint.location, &plain, &stated, findings);
    }
    if is_declared && !review.knows_shapes {
        if has_layers {
            layers::surplus(&checkpoint.location, &plain, &stated, findings);
        }
        let mut misfits = misfits(&plain, &sizes, config, family);
        misfits.retain(|misfit| !is_hollow(&&plain[misfit.at]));
        // In a family that is not known, layers may differ by design.
        let severity = if family.is_some() { Severity::Error } else { Severity::Warning };
        review.misfits(&misfits, &plain, severity, MIXED);
        subject.report(&mut review, findings);
    }
    Ok(())
}

fn misfits(
    entries: &[Entry],
    sizes: &Architecture,
    config: Option<&Value>,
    family: Option<&'static Family>,
) -> Vec<Misfit> {
    if let Some(unequal) = family.and_then(|family| loose::unequal_heads(entries, sizes, family)) {
        return [unequal].into_iter().chain(loose::misfits(entries, sizes, family)).collect();
    }
    // Code of the model's own may make other shapes of the same settings.
    let config = config.filter(|config| family.is_some() && config.child("auto_map").is_none());
    let fit = config.and_then(|config| {
        Fit::of(&Anatomy::for_entries(&Config::new(config.clone()), entries), entries).ok()
    });
    match fit {
        Some(fit) if fit.is_thorough && !llama_cpp::is_naming_of(entries) => fit.misshapen,
        _ => loose::misfits(entries, sizes, family),
    }
}

/// The entries with each quantized weight in its true shape.
fn decoded(
    checkpoint: &Checkpoint,
    entries: &[Entry],
    is_a_part: bool,
    findings: &mut Findings,
) -> Vec<Entry> {
    let (weights, _) =
        checkpoint.quantized_weights(entries, &View::Model.into()).unwrap_or_default();
    let mut by_cause = IndexMap::<String, (&Error, Vec<&str>)>::new();
    let faulty = entries.iter().filter(|entry| entry.tensor.fault().is_some());
    let faulty: HashSet<&String> = faulty.map(|entry| &entry.name).collect();
    for weight in
        weights.iter().filter(|weight| !weight.members.iter().any(|name| faulty.contains(name)))
    {
        if let Err(error) = &weight.values {
            by_cause.entry(error.to_string()).or_insert((error, Vec::new())).1.push(&weight.name);
        }
    }
    for (error, names) in by_cause.into_values() {
        let severity = if error.kind() == ErrorKind::Damaged && !is_a_part {
            Severity::Error
        } else {
            Severity::Warning
        };
        let error = error.clone().in_file(&checkpoint.location).at_key(&some_of(names, 3));
        findings.add(severity, FindingKind::Quantization, error);
    }
    let disguised =
        weights.iter().filter(|weight| weight.pitfall == Some(quantized::Pitfall::Fp8AsI8));
    if let disguised @ 1.. = disguised.count() {
        let message = format!(
            "{} stored as I8 are FP8 bit patterns; read as integers, they look plausible and are wrong",
            count(disguised, "weight")
        );
        let error = Error::invalid(message).in_file(&checkpoint.location);
        let error = error.with_help("`ckpt convert --dequantize` writes them as plain floats");
        findings.warning(FindingKind::Quantization, error);
    }
    quantized::dequantize(entries, &weights).unwrap_or_else(|error| {
        findings.error(error.in_file(&checkpoint.location));
        Vec::new()
    })
}
